//! Services that the first release deployed: by their tags, and with their anonymous volumes in their pods.

use octo_core::event::Reporter;
use octo_core::operator::{Prepare, PrepareMode, Prepared, PullPolicy, Unpinned};
use octo_core::text::dns_label;
use octo_core::{Error, ErrorKind, Result};

use super::tags::UNREADABLE_HINT;
use super::{Images, parse, pending};
use crate::api::Marks;
use crate::names::{ANONYMOUS_PATHS, STOPPED};
use crate::snapshot::Snapshot;
use crate::workload::PodState;

impl Images {
    /// An empty answer, unless the service's pods are due to be replaced anyway.
    pub async fn review_unpinned(
        &self,
        request: &Prepare,
        snapshot: &Snapshot,
        reporter: &Reporter,
    ) -> Result<Prepared> {
        let service = &request.service;
        let unit = service.network_owner().unwrap_or(&request.name);
        let is_gone = snapshot.workloads_of(unit).iter().all(|it| !it.annotation(STOPPED).is_empty());
        let Some(name) = service.image.as_ref().filter(|_| !is_gone) else { return Ok(pending("pull")) };
        let is_confined = self.store.scope.owner.is_some();
        // Going back to such a version keeps the claims that a later one has got.
        let has_claims = snapshot.workloads_of(unit).iter().any(|it| !it.annotation(ANONYMOUS_PATHS).is_empty());
        if !has_claims && service.octocompose.job.is_none() {
            self.guard_pod(name, request, reporter).await?;
        }
        if request.unpinned != Some(Unpinned::Kept) || is_confined || PullPolicy::of(service)? != PullPolicy::Always {
            return Ok(Prepared::default());
        }
        let digest = match self.registry.digest(&parse(name)?).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(Prepared::default()),
            digest => digest?,
        };
        let statuses = snapshot.pods_of(unit).iter().flat_map(PodState::statuses);
        let mut running = statuses.filter(|it| it.name == dns_label(&request.name) && it.image_id.contains('@'));
        let has_moved = running.any(|status| !status.image_id.ends_with(&digest));
        Ok(if has_moved { pending("pull") } else { Prepared::default() })
    }

    /// Tells of the volumes for which the service has no claims, and refuses to replace a pod that may have any.
    async fn guard_pod(&self, name: &str, request: &Prepare, reporter: &Reporter) -> Result<()> {
        // The controller reads no image, and a Stack's author has only its count and its deletion to end a pod with.
        let is_confined = self.store.scope.owner.is_some();
        let mut reading = request.clone();
        reading.mode = PrepareMode::Render;
        let image = if is_confined {
            None
        } else {
            self.shared_lookup(name, &reading, &Reporter::default()).await.ok().flatten()
        };
        // Of a tag that is gone, its successor tells best.
        let config = image.map(|image| image.config).or_else(|| request.previous.as_ref()?.config.clone());
        let mounts = &request.service.volumes;
        let declared = config.iter().flat_map(|config| &config.volumes);
        let declared = declared.filter(|path| mounts.iter().all(|mount| mount.target != path.trim_end_matches('/')));
        let anonymous = mounts.iter().filter(|mount| mount.is_anonymous_volume()).map(|mount| &mount.target);
        let paths = Vec::from_iter(declared.chain(anonymous).cloned()).join(", ");

        let service = &request.name;
        let way = if is_confined {
            "give it `scale: 0` once".to_owned()
        } else {
            format!("kill it with `octoctl stop --force {service}`")
        };
        let hint = format!("copy out what you need, then {way}; from its next start it lasts");
        let told =
            |what: &str| Error::config(format!("{service} has {paths} in its pod alone, {what}")).with_hint(hint);
        match request.unpinned.unwrap_or_default() {
            Unpinned::Replaced | Unpinned::Stopped if paths.is_empty() && config.is_none() && !is_confined => {
                let message =
                    format!("{service} may have data in its pod alone, and its image {name} can't be read to tell");
                // A stop goes by the revision, and not by what the files say of the image.
                let is_stop = request.unpinned == Some(Unpinned::Stopped);
                let remedy = if is_stop { "run `docker login`" } else { UNREADABLE_HINT };
                return Err(Error::config(message).with_hint(format!("{remedy}; or {way}")));
            }
            _ if paths.is_empty() => {}
            Unpinned::Stopped if is_confined => {}
            Unpinned::Kept => reporter.warn(told("so that goes with the pod")),
            _ => return Err(told("and this would end the pod")),
        }
        Ok(())
    }
}

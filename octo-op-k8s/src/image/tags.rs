//! What a tag stands for. The store's record of it does for the cluster what an engine's own copy does on Docker.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use oci_client::Reference;
use octo_core::event::Reporter;
use octo_core::operator::{Prepare, PrepareMode, PullPolicy};
use octo_core::store::Store;
use octo_core::text::sha256;
use octo_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::{Image, Images, names_place, parse};
use crate::locked;

/// Begins the key of the store's record of a tag.
const TAG: &str = "image.";
/// How long a registry gets to tell whether a tag has moved, when nothing depends on that.
const GLANCE: Duration = Duration::from_secs(2);
/// For how long services that share an image go by one look at it.
const SHARED_FOR: Duration = Duration::from_secs(1);

pub(super) const UNREADABLE_HINT: &str = "check its name and `docker login`, or have it on this machine's Docker engine; \
    if only the nodes can reach it, describe it in `octocompose.kubernetes.image_config`";

/// What a tag stood for when it was last pulled.
#[derive(Clone, Serialize, Deserialize)]
struct Pulled {
    image: Image,
    at: Timestamp,
    /// Its registry, repository and tag. Parsing the first name takes longer than the rest of a start with no change.
    parts: Option<[String; 3]>,
}

type Lookup = Arc<tokio::sync::Mutex<Option<(Instant, Result<Option<Image>>)>>>;

#[derive(Default)]
pub(super) struct Lookups {
    last: Mutex<BTreeMap<String, Lookup>>,
    /// Each warns if a tag has moved.
    glances: Mutex<JoinSet<()>>,
}

fn tag_key(name: &str, request: &Prepare) -> String {
    let platform = request.service.platform.as_deref().unwrap_or_default();
    format!("{TAG}{}", &sha256(format!("{name} {platform}"))[..20])
}

impl Images {
    /// The image that `name` stands for by the service's `pull_policy`. `None` if only a pull would tell.
    pub(super) async fn shared_lookup(
        &self,
        name: &str,
        request: &Prepare,
        reporter: &Reporter,
    ) -> Result<Option<Image>> {
        let service = &request.service;
        let key = format!("{name} {:?} {:?} {}", service.platform, service.pull_policy, request.mode);
        let lookup = locked(&self.lookups.last).entry(key).or_default().clone();
        let mut last = lookup.lock().await;
        let recent = last.as_ref().filter(|(at, _)| at.elapsed() < SHARED_FOR && request.mode != PrepareMode::Pull);
        if let Some((_, found)) = recent {
            return found.clone();
        }
        let found = self.look_up(name, request, reporter).await;
        last.insert((Instant::now(), found)).1.clone()
    }

    async fn look_up(&self, name: &str, request: &Prepare, reporter: &Reporter) -> Result<Option<Image>> {
        let policy = PullPolicy::of(&request.service)?;
        let known: Option<Pulled> =
            if request.mode == PrepareMode::Render { None } else { self.store.read(&tag_key(name, request)).await? };
        if policy == PullPolicy::Never {
            return self.without_pull(name, known.map(|known| known.image), request).await.map(Some);
        }
        let known = known.filter(|known| known.image.digest.is_some());
        let is_due = |known: &&Pulled| request.mode == PrepareMode::Pull || policy.is_due(|| Some(known.at));
        if let Some(known) = known.as_ref().filter(|known| !is_due(known)) {
            let reference = match known.parts.clone() {
                Some([registry, repository, tag]) => Reference::with_tag(registry, repository, tag),
                None => parse(name)?,
            };
            if reference.digest().is_none() {
                self.glance(name, reference, known.image.digest.clone(), reporter);
            }
            if request.mode != PrepareMode::Ensure {
                self.end_glances().await;
            }
            return Ok(Some(known.image.clone()));
        }
        let image = self.pull(name, known.map(|known| known.image), request, reporter).await?;
        if let Some(image) = &image {
            self.record(name, image, request).await?;
        }
        Ok(image)
    }

    /// The nodes have it under this name, which need not be what any registry has.
    async fn without_pull(&self, name: &str, known: Option<Image>, request: &Prepare) -> Result<Image> {
        let Some(local) = self.read_local(name).await? else {
            return known.ok_or_else(|| unreadable(name, "`pull_policy` forbids a pull"));
        };
        let image = Image { digest: None, ..local };
        if request.mode == PrepareMode::Ensure && known.as_ref() != Some(&image) {
            self.record(name, &image, request).await?;
        }
        Ok(image)
    }

    async fn pull(
        &self,
        name: &str,
        known: Option<Image>,
        request: &Prepare,
        reporter: &Reporter,
    ) -> Result<Option<Image>> {
        let reference = parse(name)?;
        let platform = request.service.platform.as_deref();
        let is_asked = request.mode == PrepareMode::Pull || PullPolicy::of(&request.service)? == PullPolicy::Always;
        let digest = match self.registry.digest(&reference).await {
            Ok(digest) => digest,
            Err(error) if is_asked || known.is_some() => return Err(error.context(format!("can't pull {name}"))),
            Err(error) => return self.local_instead(name, &error).await.map(Some),
        };
        let same = known.filter(|known| known.digest.as_ref() == Some(&digest));
        let read = same.or_else(|| self.cached(&digest, platform));
        if read.is_some() || request.mode == PrepareMode::Look {
            return Ok(read);
        }
        reporter.note(format!("reading {name}"));
        let image = self.registry.read(&reference.clone_with_digest(digest.clone()), platform).await;
        Ok(Some(self.cache(&digest, platform, image.map_err(|error| unreadable(name, error.message()))?)))
    }

    /// The engine's image, for one that its registry has answered with `error`.
    async fn local_instead(&self, name: &str, error: &Error) -> Result<Image> {
        let local = self.read_local(name).await?.ok_or_else(|| unreadable(name, error.message()))?;
        // An engine may tell a digest for an image that it has built. Docker Hub refuses a name that it lacks.
        let is_denied = error.kind() != ErrorKind::Unavailable && !names_place(name);
        let is_only_here = error.kind() == ErrorKind::NotFound || is_denied;
        Ok(Image { digest: local.digest.clone().filter(|_| !is_only_here), ..local })
    }

    /// Notes that `name` stands for `image` from now on, unless the request is to write nothing.
    pub(super) async fn record(&self, name: &str, image: &Image, request: &Prepare) -> Result<()> {
        if matches!(request.mode, PrepareMode::Look | PrepareMode::Render) {
            return Ok(());
        }
        let reference = parse(name)?;
        let tag = reference.tag().filter(|_| reference.digest().is_none());
        let parts = tag.map(|tag| [reference.registry(), reference.repository(), tag].map(str::to_owned));
        self.store.write(&tag_key(name, request), &Pulled { image: image.clone(), at: Timestamp::now(), parts }).await
    }

    /// Whether the store has a record of `name`.
    pub(super) async fn has_record(&self, name: &str, request: &Prepare) -> Result<bool> {
        Ok(self.store.get(&tag_key(name, request)).await?.is_some())
    }

    /// Asks the registry beside the rest of a change's preparation.
    fn glance(&self, name: &str, reference: Reference, known: Option<String>, reporter: &Reporter) {
        let (registry, reporter) = (self.registry.clone(), reporter.clone());
        let warning = Error::failed(format!("the tag {name} has moved, and the stack stays on the image that it had"))
            .with_hint("`octoctl pull`, then `octoctl start`, moves on; so does `pull_policy: always`");
        locked(&self.lookups.glances).spawn(async move {
            if matches!(timeout(GLANCE, registry.digest(&reference)).await, Ok(Ok(now)) if Some(&now) != known.as_ref())
            {
                reporter.warn(warning);
            }
        });
    }

    /// Returns when every tag that has moved has been told of.
    pub async fn end_glances(&self) {
        let glances = std::mem::take(&mut *locked(&self.lookups.glances));
        glances.join_all().await;
    }

    /// Without the stack's data nothing depends on its tags, and the next start pulls.
    pub async fn forget_tags(&self) -> Result<()> {
        for rest in self.store.keys_after(TAG).await? {
            self.store.delete(&format!("{TAG}{rest}")).await?;
        }
        Ok(())
    }
}

fn unreadable(name: &str, why: &str) -> Error {
    Error::failed(format!("can't read the image {name}: {why}")).with_hint(UNREADABLE_HINT)
}

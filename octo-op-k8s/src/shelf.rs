//! The project's files that revisions bind. The store has each version, or tells of the layer that does.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, PodSpec, PodTemplateSpec, Volume as PodVolume};
use octo_core::code::Parcel;
use octo_core::event::Reporter;
use octo_core::model::{InlineFile, Map, Volume};
use octo_core::operator::{Bound, HostPath, Parcels, Prepare, PrepareMode, Prepared, Retained, SentFile, UnitSpec};
use octo_core::store::Store;
use octo_core::text::random_id;
use octo_core::{Error, Result, files};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::{Kind, MANAGER, Marks, Object, until};
use crate::image::{Images, Layer, carried_path};
use crate::locked;
use crate::manifest::bound::{Content, Files, MAX_ENTRIES};
use crate::manifest::{members, setup};
use crate::names::{LAID, LAYS, ROLE, UNIT, VOLUME};
use crate::snapshot::Snapshot;
use crate::store::NamespaceStore;
use crate::workload::{Workload, verdict_of};

/// Begins the key of a parcel in the store.
const PARCEL: &str = "parcel.";
/// How much of a unit's Secret its bound files may take.
const ROOM: u64 = 900_000;

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    is_file: bool,
    bytes: u64,
    /// Set if they fit into a Secret.
    files: Option<Vec<InlineFile>>,
    layer: Option<Layer>,
}

pub(crate) struct Shelf {
    store: NamespaceStore,
    /// By id: what is on this machine.
    received: Mutex<Map<Arc<Parcel>>>,
    known: Mutex<Map<Arc<Stored>>>,
}

fn lost(id: &str) -> Error {
    Error::state(format!("the cluster no longer has the bound files {id}")).with_hint("`octoctl start` sends yours")
}

impl Shelf {
    pub fn new(store: NamespaceStore) -> Self {
        Self { store, received: Mutex::default(), known: Mutex::default() }
    }

    /// Makes the parcel known to [`Shelf::content_of`].
    pub async fn recall(&self, id: &str) -> Result<()> {
        if !locked(&self.known).contains_key(id) {
            let stored = self.store.read(&format!("{PARCEL}{id}")).await?.ok_or_else(|| lost(id))?;
            locked(&self.known).insert(id.to_owned(), Arc::new(stored));
        }
        Ok(())
    }

    /// What the unit's parcels hold, by the source of their mount.
    pub fn content_of(&self, unit: &UnitSpec) -> Result<Map<Content>> {
        let mut content = Map::new();
        for (member, (source, id)) in members(unit).flat_map(|it| it.parcels.iter().map(move |parcel| (it, parcel))) {
            let stored = locked(&self.known).get(id).cloned().ok_or_else(|| lost(id))?;
            let one = match member.prepared.parcels.get(id).cloned().flatten() {
                Some(image) => {
                    Content::Carried { image, path: carried_path(id) + if stored.is_file { "" } else { "/." } }
                }
                None => Content::Copied(Files::of(source, stored.files.as_ref().ok_or_else(|| lost(id))?)?),
            };
            content.insert(source.clone(), one);
        }
        Ok(content)
    }

    /// Stores the service's parcels, and notes in `prepared` how each reaches its pods.
    pub async fn stow(
        &self,
        request: &Prepare,
        prepared: &mut Prepared,
        images: &Images,
        reporter: &Reporter,
    ) -> Result<()> {
        let is_same =
            |before: &&Prepared| before.image_id == prepared.image_id && before.parcels.keys().eq(&request.parcels);
        if let Some(before) = request.previous.as_ref().filter(is_same).filter(|_| !request.parcels.is_empty()) {
            prepared.parcels.clone_from(&before.parcels);
            prepared.platform.clone_from(&before.platform);
            if request.mode == PrepareMode::Look || self.has_all(&request.parcels).await? {
                return Ok(());
            }
        }
        if !matches!(request.mode, PrepareMode::Ensure | PrepareMode::Render) {
            return Ok(());
        }
        let mut all = vec![];
        for id in &request.parcels {
            all.push((id, self.describe(id, request.mode).await?));
        }
        all.sort_by_key(|(_, stored)| stored.bytes);
        let mut used = 0;
        let mut carried = Map::new();
        for (id, mut stored) in all {
            used += stored.bytes;
            if used > ROOM || stored.files.is_none() {
                let parcel = locked(&self.received).get(id).cloned();
                if let Some(parcel) = parcel.filter(|_| stored.layer.is_none()) {
                    stored.layer = Some(images.push_layer(request, &parcel, reporter).await?);
                }
                carried.insert(id.clone(), stored.layer.clone().ok_or_else(|| lost(id))?);
            }
            if request.mode == PrepareMode::Ensure {
                self.store.write(&format!("{PARCEL}{id}"), &stored).await?;
            }
            locked(&self.known).insert(id.clone(), Arc::new(stored));
        }
        let layers = Vec::from_iter(carried.values().cloned());
        let carrier =
            if layers.is_empty() { None } else { Some(images.push_carrier(request, prepared, &layers).await?) };
        let way = |id: &String| (id.clone(), carrier.clone().filter(|_| carried.contains_key(id)));
        prepared.parcels = request.parcels.iter().map(way).collect();
        Ok(())
    }

    async fn has_all(&self, ids: &BTreeSet<String>) -> Result<bool> {
        for id in ids {
            let name = self.store.scope.own_name(&format!("{PARCEL}{id}"));
            if self.store.api.metadata(Kind::Secret, &name).await?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The store's record of a parcel, else a new one.
    async fn describe(&self, id: &str, mode: PrepareMode) -> Result<Stored> {
        if mode == PrepareMode::Ensure
            && let Some(stored) = self.store.read(&format!("{PARCEL}{id}")).await?
        {
            return Ok(stored);
        }
        let parcel = locked(&self.received).get(id).cloned().ok_or_else(|| lost(id))?;
        let own = parcel.items.iter().filter(|item| item.hash().is_some());
        let bytes =
            own.filter_map(|item| files::join(&parcel.root, &item.path).metadata().ok()).map(|it| it.len()).sum();
        let fits = bytes <= ROOM && parcel.items.len() <= MAX_ENTRIES;
        let is_file = parcel.items.first().is_some_and(|root| root.hash().is_some());
        Ok(Stored { is_file, bytes, files: fits.then(|| parcel.inline()).transpose()?, layer: None })
    }

    pub async fn retain(&self, kept: &[Retained]) -> Result<()> {
        let needed = BTreeSet::from_iter(kept.iter().flat_map(|service| &service.parcels));
        for id in self.store.keys_after(PARCEL).await?.iter().filter(|id| !needed.contains(id)).collect::<Vec<_>>() {
            self.store.delete(&format!("{PARCEL}{id}")).await?;
        }
        Ok(())
    }

    /// A Job that only does the set-up of `workload`'s pods, beside them.
    fn setup_job(&self, workload: &Workload) -> Option<Job> {
        let mut pod: PodSpec = workload.pod_spec()?.clone();
        pod.containers =
            pod.init_containers.take()?.into_iter().filter(|it| it.name.ends_with(setup::SUFFIX)).collect();
        pod.restart_policy = Some("Never".to_owned());
        pod.subdomain = None;
        let empty_dir = Some(EmptyDirVolumeSource::default());
        let stand_in =
            |name: &str| PodVolume { name: name.to_owned(), empty_dir: empty_dir.clone(), ..PodVolume::default() };
        pod.volumes
            .get_or_insert_default()
            .extend(workload.claim_templates().iter().map(|claim| stand_in(claim.name())));
        let mut labels = workload.template()?.marks().labels.clone()?;
        // With these it would be sent requests.
        labels.retain(|key, _| key != UNIT && key != ROLE);
        let marks = kube::api::ObjectMeta { labels: Some(labels), ..Default::default() };
        let template = PodTemplateSpec { metadata: Some(marks), spec: Some(pod) };
        let spec =
            JobSpec { template, backoff_limit: Some(1), ttl_seconds_after_finished: Some(60), ..JobSpec::default() };
        Some(Job {
            metadata: self.store.scope.meta(&format!("lay-{}", random_id()), None),
            spec: Some(spec),
            status: None,
        })
    }
}

#[async_trait]
impl Parcels for Shelf {
    /// Whether it needs a registry depends on what else its service binds, so it is stored when that is prepared.
    async fn receive(&self, parcel: &Parcel) -> Result<()> {
        locked(&self.received).insert(parcel.id.clone(), Arc::new(parcel.clone()));
        Ok(())
    }

    async fn lay(&self, volume: &Volume, id: &str) -> Result<()> {
        let NamespaceStore { api, scope } = &self.store;
        let kinds = [&Kind::WORKLOADS[..], &[Kind::PersistentVolumeClaim]].concat();
        let snapshot = Snapshot::take(api, scope, &kinds).await?;
        let claim =
            snapshot.claims().find(|claim| volume.name == format!("{}_{}", scope.project, claim.annotation(VOLUME)));
        let Some(claim) = claim.filter(|claim| claim.annotation(LAID) != id) else { return Ok(()) };
        let lays_it =
            |it: &&Workload| it.template().is_some_and(|pod| pod.annotation(LAYS).split(' ').any(|own| own == id));
        // Without such a workload, the pods that are to come lay it.
        let Some(job) = snapshot.workloads().find(lays_it).and_then(|it| self.setup_job(it)) else { return Ok(()) };
        let job = &api.create(&job).await?;
        until(Duration::from_secs(300), &format!("{} to lay the files", job.listed()), || async move {
            match api.get::<Job>(job.name()).await?.as_ref().and_then(verdict_of) {
                Some(verdict) if verdict.type_ == "Failed" => Err(Error::failed(format!("{} failed", job.listed()))),
                verdict => Ok(verdict.is_some()),
            }
        })
        .await?;
        api.patch(claim.listed(), MANAGER, &json!({"metadata": {"annotations": {LAID: id}}})).await?;
        Ok(api.delete(job.listed()).await?)
    }

    // A cluster has no one host, so no file is written in place, and no path stands for a source.

    async fn versions_of(&self, _name: &str) -> Result<Vec<SentFile>> {
        Ok(vec![])
    }

    async fn places(&self) -> Result<Map<PathBuf>> {
        Ok(Map::new())
    }

    async fn keep_place(&self, _name: &str, _path: &Path) -> Result<()> {
        Ok(())
    }

    async fn bound(&self) -> Result<Vec<Bound>> {
        Ok(vec![])
    }

    async fn look_at(&self, _path: &Path) -> Result<Option<HostPath>> {
        Ok(None)
    }
}

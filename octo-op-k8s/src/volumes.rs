//! Making, growing and deleting claims, none of which gives up data unasked.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use octo_core::model::Volume;
use octo_core::operator::{AnonymousVolume, UnitSpec};
use octo_core::{Error, Result};
use serde_json::json;

use crate::api::{Kind, MANAGER, Marks, Object, unless};
use crate::manifest::claims::{self, SUBFOLDER, size, written_size};
use crate::manifest::{members, security};
use crate::names::{ANONYMOUS, FOLDER, LAID, REPLICA, VOLUME, annotate};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::workload::PodState;

const CLAIMS: [Kind; 1] = [Kind::PersistentVolumeClaim];

impl Cluster {
    /// Sees to it that the unit's claims exist. Gives the keys of those whose data is in a subfolder.
    pub async fn put_claims(
        &self,
        unit: &UnitSpec,
        wanted: &[PersistentVolumeClaim],
        snapshot: &Snapshot,
    ) -> Result<BTreeSet<String>> {
        // A user who isn't root can't be given a volume's top folder, and many programs insist on owning theirs.
        let is_confined = self.is_restricted().await? || security::is_hardened(unit);
        let has_shells = members(unit).all(|member| member.prepared.config.as_ref().is_some_and(|image| image.shell));
        let put = async |wanted: &PersistentVolumeClaim| {
            let mut wanted = wanted.clone();
            let key = wanted.annotation(VOLUME).to_owned();
            let siblings = Vec::from_iter(snapshot.claims().filter(|claim| claim.annotation(VOLUME) == key));
            let has_subfolder = siblings.iter().any(|claim| !claim.annotation(FOLDER).is_empty());
            if has_subfolder || (siblings.is_empty() && is_confined && has_shells) {
                annotate(&mut wanted.metadata, FOLDER, SUBFOLDER);
            }
            let live = self.put_claim(unit, &wanted, snapshot).await?;
            self.note_laid(unit, &live).await?;
            Ok::<_, Error>((has_subfolder || !live.annotation(FOLDER).is_empty()).then_some(key))
        };
        Ok(try_join_all(Vec::from_iter(wanted.iter().map(put))).await?.into_iter().flatten().collect())
    }

    async fn put_claim(
        &self,
        unit: &UnitSpec,
        wanted: &PersistentVolumeClaim,
        snapshot: &Snapshot,
    ) -> Result<PersistentVolumeClaim> {
        let mut live = snapshot.claim(wanted.name());
        if let Some(old) = live.take_if(|old| is_spoilt(old, wanted)) {
            self.delete_and_wait(old.listed()).await?;
        }
        let Some(live) = live else {
            // Of two services that share a new volume, the first decides on its layout.
            return match unless(&[409], self.api.create(wanted).await)? {
                Some(created) => Ok(created),
                None => Ok(self.api.get(wanted.name()).await?.unwrap_or_else(|| wanted.clone())),
            };
        };
        if claims::has_size(unit, wanted) && size(wanted) > size(live) {
            let growth = json!({"spec": {"resources": spec(wanted).resources}});
            self.api.patch(live.listed(), MANAGER, &growth).await?;
        }
        Ok(live.clone())
    }

    async fn note_laid(&self, unit: &UnitSpec, claim: &PersistentVolumeClaim) -> Result<()> {
        let parcel = members(unit).find_map(|member| member.parcels.get(claim.annotation(VOLUME)));
        if let Some(id) = parcel.filter(|id| *id != claim.annotation(LAID)) {
            self.api.patch(claim.listed(), MANAGER, &json!({"metadata": {"annotations": {LAID: id}}})).await?;
        }
        Ok(())
    }

    /// The keys of the named volumes that have a claim.
    pub async fn volume_keys(&self) -> Result<BTreeSet<String>> {
        let all = Snapshot::take(&self.api, &self.scope, &CLAIMS).await?;
        let named = all.claims().filter(|claim| claim.annotation(ANONYMOUS).is_empty());
        Ok(named.map(|claim| claim.annotation(VOLUME).to_owned()).collect())
    }

    /// Deletes the claims of the volume `key`, and tells whether there were any.
    pub async fn remove_claims(&self, key: &str, volume: &Volume) -> Result<bool> {
        let all = Snapshot::take(&self.api, &self.scope, &CLAIMS).await?;
        let name = claims::claim_name(&self.scope, key, volume);
        let is_named = |claim: &&PersistentVolumeClaim| match claim.annotation(REPLICA) {
            "" => claim.name() == name,
            _ => claim.annotation(VOLUME) == key,
        };
        let deletions = Vec::from_iter(all.claims().filter(is_named).map(|claim| self.delete_and_wait(claim.listed())));
        Ok(!try_join_all(deletions).await?.is_empty())
    }

    /// The claims of anonymous volumes that no workload has.
    pub async fn unused_anonymous(&self) -> Result<Vec<AnonymousVolume>> {
        let snapshot = self.snapshot().await?;
        let unused = snapshot.claims().filter(|it| !it.annotation(ANONYMOUS).is_empty() && !is_used(it, &snapshot));
        let describe = |claim: &PersistentVolumeClaim| {
            let mut volume = AnonymousVolume::default();
            volume.name = claim.name().to_owned();
            volume.service = Some(claim.annotation(ANONYMOUS).to_owned());
            volume
        };
        Ok(unused.map(describe).collect())
    }

    pub async fn remove_anonymous(&self, name: &str) -> Result<bool> {
        let snapshot = self.snapshot().await?;
        let claim = snapshot.claim(name).filter(|it| !it.annotation(ANONYMOUS).is_empty() && !is_used(it, &snapshot));
        let Some(claim) = claim else { return Ok(false) };
        self.delete_and_wait(claim.listed()).await.map(|()| true)
    }
}

fn is_used(claim: &PersistentVolumeClaim, snapshot: &Snapshot) -> bool {
    let pods = snapshot.pods().filter(|pod| pod.is_live()).filter_map(|pod| pod.spec.as_ref());
    let specs = pods.chain(snapshot.workloads().filter_map(|workload| workload.pod_spec()));
    let mut mounted = specs.flat_map(|spec| spec.volumes.iter().flatten()).flat_map(|it| &it.persistent_volume_claim);
    let mut templates = snapshot.workloads().flat_map(|workload| workload.claim_templates());
    mounted.any(|source| source.claim_name == claim.name())
        || templates.any(|template| template.annotation(VOLUME) == claim.annotation(VOLUME))
}

fn spec(claim: &PersistentVolumeClaim) -> PersistentVolumeClaimSpec {
    claim.spec.clone().unwrap_or_default()
}

pub(crate) fn phase(claim: &PersistentVolumeClaim) -> &str {
    claim.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

/// A claim that never got a volume can be replaced freely.
fn holds_data(claim: &PersistentVolumeClaim) -> bool {
    spec(claim).volume_name.is_some_and(|name| !name.is_empty()) || phase(claim) != "Pending"
}

/// The setting that can't change in a claim and differs in these two, with both values.
fn fixed_difference(
    live: &PersistentVolumeClaim,
    wanted: &PersistentVolumeClaim,
) -> Option<(&'static str, String, String)> {
    let mode = |claim| spec(claim).access_modes.unwrap_or_default().join(", ");
    let class = |claim| spec(claim).storage_class_name;
    if mode(live) != mode(wanted) {
        return Some(("access_mode", mode(live), mode(wanted)));
    }
    let new = class(wanted).filter(|new| class(live).as_ref() != Some(new))?;
    Some(("storage_class", class(live).unwrap_or_default(), new))
}

/// Whether a claim must make way: it is being deleted, or it never got a volume and another kind is wanted now.
pub(crate) fn is_spoilt(live: &PersistentVolumeClaim, wanted: &PersistentVolumeClaim) -> bool {
    live.is_deleted() || (!holds_data(live) && (fixed_difference(live, wanted).is_some() || size(live) != size(wanted)))
}

/// Refuses a claim that could only be had by giving up the one that holds the data.
pub(crate) fn keeps_data(unit: &UnitSpec, wanted: &PersistentVolumeClaim, snapshot: &Snapshot) -> Result<()> {
    let key = wanted.annotation(VOLUME);
    let refuse = |what: String| {
        Err(Error::config(format!("the volume `{key}` can't change {what} without losing its data")).with_hint(
            "undo that; or copy the data to a volume with another name; or give the data up with `octoctl down --volumes`",
        ))
    };
    let Some(live) = snapshot.claim(wanted.name()) else {
        let is_other_sort = |claim: &PersistentVolumeClaim| {
            claim.annotation(VOLUME) == key
                && claim.annotation(REPLICA).is_empty() != wanted.annotation(REPLICA).is_empty()
        };
        let is_switch = wanted.annotation(ANONYMOUS).is_empty() && snapshot.claims().any(is_other_sort);
        return if is_switch { refuse("`per_replica`".into()) } else { Ok(()) };
    };
    let is_shrunk = claims::has_size(unit, wanted) && size(wanted) < size(live);
    let shrinking = is_shrunk.then(|| ("size", written_size(live).to_owned(), written_size(wanted).to_owned()));
    match fixed_difference(live, wanted).or(shrinking).filter(|_| holds_data(live)) {
        Some((name, old, new)) => refuse(format!("`{name}` from {old} to {new}")),
        None => Ok(()),
    }
}

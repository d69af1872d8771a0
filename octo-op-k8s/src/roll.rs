//! Replacing the pods of a StatefulSet of which one is down.
//!
//! Its controller goes by their numbers, and would end a sound replica first. Three that need a majority lose it then.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use octo_core::Result;
use octo_core::operator::{Health, Instance, State};
use serde_json::json;

use crate::api::{Kind, Listed, MANAGER, Marks, Object, until};
use crate::drift;
use crate::manifest::Manifest;
use crate::names::ROLLED_BY_HAND;
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::status::{Evidence, Observed};
use crate::workload::{PodState, Workload, set_spec};

const PATIENCE: Duration = Duration::from_secs(300);

impl Observed<'_> {
    /// Whether it is a StatefulSet with both sound replicas and others, or one that we have begun to roll.
    pub fn needs_hand(&self) -> bool {
        let sound = self.pods.iter().filter(|pod| is_sound(pod)).count();
        let is_weakened = self.workload.kind() == Kind::StatefulSet && (1..self.workload.desired()).contains(&sound);
        is_weakened || self.workload.is_rolled_by_hand()
    }

    fn has_failed_replica(&self) -> bool {
        let has_failed = |it: &Instance| it.stuck || it.state == State::Backoff || it.health == Health::Unhealthy;
        let fails = |instance: &Instance| !instance.outdated && has_failed(instance);
        self.units().iter().any(|unit| unit.problem.is_some() || unit.instances.iter().any(fails))
    }
}

fn is_sound(pod: &Pod) -> bool {
    pod.holds("Ready") && !pod.is_deleted()
}

impl Cluster {
    /// Replaces the replicas that are down, and hands the rest to the controller once all are up.
    ///
    /// If a new one fails, the others are left as they are, and the engine finds that failure.
    pub async fn roll_by_hand(&self, set: &Workload, new: &Manifest) -> Result<()> {
        self.set_strategy(set, Some("true"), "OnDelete").await?;
        // Its record of managers has just changed.
        let held = self.api.metadata(Kind::StatefulSet, set.name()).await?;
        drift::overwrite(&self.api, new, held.as_ref().map(|meta| Listed { kind: Kind::StatefulSet, meta })).await?;
        let what = format!("every pod of {} to be up, before a sound one is replaced", set.listed());
        until(PATIENCE, &what, || self.mend_set(set)).await
    }

    async fn set_strategy(&self, set: &Workload, mark: Option<&str>, strategy: &str) -> Result<()> {
        let spec = json!({"updateStrategy": {"type": strategy, "rollingUpdate": null}});
        let patch = json!({"metadata": {"annotations": {ROLLED_BY_HAND: mark}}, "spec": spec});
        Ok(self.api.patch(set.listed(), MANAGER, &patch).await?)
    }

    /// Tells whether there is no more to do.
    async fn mend_set(&self, set: &Workload) -> Result<bool> {
        let snapshot = self.snapshot().await?;
        let evidence = self.evidence().await?;
        let Some(now) = find(&snapshot, set, &evidence).filter(|now| !now.is_stopped()) else { return Ok(true) };
        if now.workload.is_stale() {
            return Ok(false);
        }
        let is_down = |pod: &&&Pod| now.is_outdated(pod) && !is_sound(pod) && !pod.is_deleted();
        self.api.delete_all(Vec::from_iter(now.pods.iter().filter(is_down).map(|pod| pod.listed()))).await?;
        if is_whole(&now) {
            return self.set_strategy(set, None, "RollingUpdate").await.map(|()| true);
        }
        Ok(now.has_failed_replica())
    }
}

fn find<'a>(snapshot: &'a Snapshot, old: &Workload, evidence: &'a Evidence) -> Option<Observed<'a>> {
    Observed::new(snapshot.workloads().find(|workload| workload.uid() == old.uid())?, snapshot, evidence)
}

/// Whether every replica is up, and has been for as long as an update waits.
fn is_whole(set: &Observed) -> bool {
    let Workload::StatefulSet(object) = set.workload else { return true };
    let wanted = set_spec(object).and_then(|spec| spec.replicas).unwrap_or_default();
    let available = object.status.as_ref().and_then(|status| status.available_replicas).unwrap_or_default();
    available >= wanted && set.pods.len() >= set.workload.desired() && set.pods.iter().all(|pod| is_sound(pod))
}

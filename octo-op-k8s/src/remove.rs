//! Stopping and removing units, and what is left after them.

use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use octo_core::Result;
use octo_core::model::Volume;
use serde_json::{Value, json};

use crate::api::{Kind, MANAGER, unless, until};
use crate::begin::QUOTA_KINDS;
use crate::drift::STOPPER;
use crate::json::Json;
use crate::manifest::{reference, storage};
use crate::names::{REPLICA, RETRIED, STOPPED, UNIT, VOLUME, tag};
use crate::operator::Cluster;
use crate::snapshot::{Snapshot, identities_on};
use crate::status::{Evidence, Workload, is_live, is_overdue};

/// How long the cluster may take beyond a pod's grace period.
const ALLOWANCE: Duration = Duration::from_secs(120);

impl Cluster {
    pub async fn stop_unit(&self, name: &str, snapshot: &Snapshot) -> Result<()> {
        for workload in snapshot.of_unit(name, &Kind::WORKLOADS) {
            self.stop_workload(workload, snapshot).await?;
        }
        Ok(())
    }

    /// The workload goes last, so that a removal which is cut short is still seen as a unit.
    pub async fn remove_unit(&self, name: &str, snapshot: &Snapshot) -> Result<()> {
        self.stop_unit(name, snapshot).await?;
        for kinds in [Kind::PARTS, Kind::WORKLOADS] {
            try_join_all(snapshot.of_unit(name, &kinds).into_iter().map(|object| self.api.delete(object))).await?;
        }
        if snapshot.of_unit(name, &[Kind::Pod]).is_empty() {
            Ok(())
        } else {
            self.await_pods_ended(name, snapshot).await
        }
    }

    pub async fn remove_workload(&self, workload: &Value, snapshot: &Snapshot) -> Result<()> {
        self.stop_workload(workload, snapshot).await?;
        self.delete_and_wait(workload).await
    }

    pub async fn remove_rest(&self) -> Result<()> {
        let selector = self.scope.selector();
        let (snapshot, quotas) =
            futures::try_join!(self.snapshot(), Snapshot::take(&self.api, &selector, &QUOTA_KINDS))?;
        let parts = Kind::PARTS.iter().flat_map(|kind| snapshot.all(*kind));
        let rest = snapshot.workloads().chain(parts).chain(QUOTA_KINDS.iter().flat_map(|kind| quotas.all(*kind)));
        try_join_all(rest.map(|object| self.api.delete(object))).await?;
        Ok(())
    }

    /// Deletes the claims of the volume `key`, and tells whether there were any.
    pub async fn remove_claims(&self, key: &str, volume: &Volume) -> Result<bool> {
        let claims = Snapshot::take(&self.api, &self.scope.selector(), &[Kind::PersistentVolumeClaim]).await?;
        let name = storage::claim_name(&self.scope, key, volume);
        let is_named = |claim: &&Value| match claim.annotation(REPLICA) {
            "" => claim.name() == name,
            _ => claim.annotation(VOLUME) == key,
        };
        let named: Vec<&Value> = claims.all(Kind::PersistentVolumeClaim).iter().filter(is_named).collect();
        try_join_all(named.iter().map(|claim| self.delete_and_wait(claim))).await?;
        Ok(!named.is_empty())
    }

    /// Has new pods take the place of these.
    ///
    /// A ReplicaSet replaces a deleted pod at once, while that may still be writing. A Deployment that recreates
    /// waits for its pods' end, so it is given a new template instead.
    pub async fn renew_pods(&self, workload: &Value, pods: &[&Value]) -> Result<()> {
        if pods.is_empty() || workload["spec"]["strategy"]["type"] != "Recreate" {
            try_join_all(pods.iter().map(|pod| self.api.delete(pod))).await?;
            return Ok(());
        }
        let renewed = json!({"metadata": {"annotations": {RETRIED: Timestamp::now().to_string()}}});
        let patch = json!({"spec": {"template": renewed}});
        unless(&[404], self.api.patch(Kind::of(workload), workload.name(), MANAGER, &patch).await)?;
        Ok(())
    }

    async fn stop_workload(&self, workload: &Value, snapshot: &Snapshot) -> Result<()> {
        let (kind, evidence) = (Kind::of(workload), Evidence::none(&self.api));
        let units = Workload::new(workload, snapshot, &evidence).map(|found| found.units()).unwrap_or_default();
        let spec = match kind {
            Kind::Job if units.first().is_some_and(|unit| unit.has_ended() && !unit.stopped) => return Ok(()),
            Kind::Job | Kind::CronJob => json!({"suspend": true}),
            // No node has this label.
            Kind::DaemonSet => json!({"template": {"spec": {"nodeSelector": {STOPPED: "true"}}}}),
            _ => json!({"replicas": 0}),
        };
        let patch = json!({"metadata": {"annotations": {STOPPED: "true"}}, "spec": spec});
        unless(&[404], self.api.patch(kind, workload.name(), STOPPER, &patch).await)?;
        if kind == Kind::CronJob {
            return Ok(());
        }
        // Until its controller has seen that, it may still create pods.
        until(ALLOWANCE, &format!("{} to stop", reference(workload)), || async {
            let Some(now) = self.api.get(kind, workload.name()).await? else { return Ok(true) };
            let is_seen = match kind {
                Kind::Job => {
                    ["Suspended", "Complete", "Failed"].iter().any(|end| now.condition(end)["status"] == "True")
                }
                _ => now["status"]["observedGeneration"].count() >= now["metadata"]["generation"].count(),
            };
            Ok(is_seen && (kind != Kind::Deployment || now["status"]["replicas"].count() == 0))
        })
        .await?;
        match identities_on(workload).first() {
            Some(unit) => self.await_pods_ended(&unit.name, snapshot).await,
            None => Ok(()),
        }
    }

    pub async fn await_pods_ended(&self, name: &str, snapshot: &Snapshot) -> Result<()> {
        let pods = snapshot.of_unit(name, &[Kind::Pod]);
        let grace = pods.iter().filter_map(|pod| pod["spec"]["terminationGracePeriodSeconds"].as_u64()).max();
        let selector = &format!("{},{UNIT}={}", self.scope.selector(), tag(name));
        until(
            ALLOWANCE + Duration::from_secs(grace.unwrap_or(0)),
            &format!("the pods of {name} to end"),
            || async move {
                let pods = self.api.list(Kind::Pod, selector).await?;
                Ok(pods.iter().all(|pod| !is_live(pod) || is_overdue(pod, self.api.now())))
            },
        )
        .await
    }
}

//! Stopping and removing units, and what is left after them.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use octo_core::Result;
use octo_core::operator::{Identity, Role};
use serde_json::json;

use crate::api::{Kind, MANAGER, Marks, Object, unless, until};
use crate::drift::STOPPER;
use crate::names::{RETRIED, STOPPED, UNIT, tag};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::status::{Evidence, Observed};
use crate::workload::{PodState, Workload, job_condition};

/// How long the cluster may take beyond a pod's grace period.
const ALLOWANCE: Duration = Duration::from_secs(120);

impl Cluster {
    pub async fn stop_unit(&self, name: &str, snapshot: &Snapshot) -> Result<()> {
        for workload in snapshot.workloads_of(name) {
            self.stop_workload(workload, snapshot).await?;
        }
        Ok(())
    }

    /// Leaves a one-off's pod no grace period. It goes first, as a kubelet doesn't shorten one that has begun. For any
    /// other unit that would have a new pod start beside the old one.
    pub async fn kill_unit(&self, unit: &Identity, snapshot: &Snapshot) -> Result<()> {
        for pod in snapshot.pods_of(&unit.name).iter().filter(|_| unit.role == Role::Run) {
            self.api.hurry(pod.listed()).await?;
        }
        self.stop_unit(&unit.name, snapshot).await
    }

    /// The workload goes last, so that a removal which is cut short is still seen as a unit.
    pub async fn remove_unit(&self, name: &str, snapshot: &Snapshot) -> Result<()> {
        self.stop_unit(name, snapshot).await?;
        self.api.delete_all(snapshot.parts_of(name)).await?;
        self.api.delete_all(Vec::from_iter(snapshot.workloads_of(name).into_iter().map(Workload::listed))).await?;
        if snapshot.pods_of(name).is_empty() { Ok(()) } else { self.await_pods_ended(name, snapshot).await }
    }

    pub async fn remove_workload(&self, workload: &Workload, snapshot: &Snapshot) -> Result<()> {
        self.stop_workload(workload, snapshot).await?;
        self.delete_and_wait(workload.listed()).await
    }

    pub async fn remove_rest(&self) -> Result<()> {
        let further = [&Kind::QUOTAS[..], &Kind::RIGHTS].concat();
        let (snapshot, further) =
            futures::try_join!(self.snapshot(), Snapshot::take(&self.api, &self.scope, &further))?;
        let rest = snapshot.workloads().map(Workload::listed).chain(snapshot.parts()).chain(further.parts());
        let rest = Vec::from_iter(rest);
        Ok(self.api.delete_all(rest).await?)
    }

    /// Has new pods take the place of these.
    ///
    /// A ReplicaSet replaces a deleted pod at once, while that may still be writing. A Deployment that recreates
    /// waits for its pods' end, so it is given a new template instead.
    pub async fn renew_pods(&self, workload: &Workload, pods: &[&Pod]) -> Result<()> {
        if pods.is_empty() || !workload.recreates() {
            return Ok(self.api.delete_all(Vec::from_iter(pods.iter().map(|pod| pod.listed()))).await?);
        }
        let renewed = json!({"metadata": {"annotations": {RETRIED: Timestamp::now().to_string()}}});
        unless(&[404], self.api.patch(workload.listed(), MANAGER, &json!({"spec": {"template": renewed}})).await)?;
        Ok(())
    }

    async fn stop_workload(&self, workload: &Workload, snapshot: &Snapshot) -> Result<()> {
        let evidence = Evidence::none(&self.api);
        let units = Observed::new(workload, snapshot, &evidence).map(|found| found.units()).unwrap_or_default();
        let spec = match workload.kind() {
            Kind::Job if units.first().is_some_and(|unit| unit.has_ended() && !unit.stopped) => return Ok(()),
            Kind::Job | Kind::CronJob => json!({"suspend": true}),
            // No node has this label.
            Kind::DaemonSet => json!({"template": {"spec": {"nodeSelector": {STOPPED: "true"}}}}),
            _ => json!({"replicas": 0}),
        };
        let patch = json!({"metadata": {"annotations": {STOPPED: "true"}}, "spec": spec});
        unless(&[404], self.api.patch(workload.listed(), STOPPER, &patch).await)?;
        if workload.kind() == Kind::CronJob {
            return Ok(());
        }
        // Until its controller has seen that, it may still create pods.
        until(ALLOWANCE, &format!("{} to stop", workload.listed()), || async {
            Ok(workload.again(&self.api).await?.is_none_or(|now| match now.as_job() {
                Some(job) => job_condition(job, &["Suspended", "Complete", "Failed"]).is_some(),
                None => !now.is_stale() && now.counted() == 0,
            }))
        })
        .await?;
        match workload.identities().first() {
            Some(unit) => self.await_pods_ended(&unit.name, snapshot).await,
            None => Ok(()),
        }
    }

    pub async fn await_pods_ended(&self, name: &str, snapshot: &Snapshot) -> Result<()> {
        let pods = snapshot.pods_of(name).iter();
        let grace = pods.filter_map(|pod| pod.spec.as_ref()?.termination_grace_period_seconds).max();
        let limit = ALLOWANCE + Duration::from_secs(grace.unwrap_or(0).unsigned_abs());
        let selector = &format!("{},{UNIT}={}", self.scope.selector(), tag(name));
        until(limit, &format!("the pods of {name} to end"), || async move {
            let pods = self.api.list::<Pod>(selector).await?;
            Ok(pods.iter().all(|pod| !pod.is_live() || pod.is_overdue(self.api.now())))
        })
        .await
    }
}

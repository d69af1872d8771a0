//! What comes before a change: refusing one that would do harm, and setting up what units share.

use std::time::Duration;

use futures::future::try_join_all;
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use crate::api::{Kind, MANAGER, unless, until};
use crate::json::{Json, merge, tidy};
use crate::manifest::{self, network, quantity, storage};
use crate::names::{REPLICA, RETRIED, VOLUME};
use crate::operator::Cluster;
use crate::snapshot::{Snapshot, identities_on};
use crate::status::{self, Evidence};

pub(crate) const QUOTA_KINDS: [Kind; 2] = [Kind::ResourceQuota, Kind::LimitRange];

impl Cluster {
    pub async fn begin_change(&self, units: &[UnitSpec]) -> Result<()> {
        let selector = self.scope.selector();
        let snapshot = async {
            // With nothing to write, the look that the plan was made from will do.
            match self.snapshots.last().await.filter(|_| units.is_empty()) {
                Some(last) => Ok(last),
                None => self.snapshot().await,
            }
        };
        let quotas = Snapshot::take(&self.api, &selector, &QUOTA_KINDS);
        let (snapshot, quotas, ()) = futures::try_join!(snapshot, quotas, self.api.ensure_namespace())?;
        let units: Vec<&UnitSpec> = units.iter().filter(|unit| !manifest::is_sidecar(unit)).collect();
        let claims = units
            .iter()
            .flat_map(|unit| storage::claims(&self.scope, unit).into_iter().map(move |claim| (unit, claim)));
        Error::all(claims.filter_map(|(unit, claim)| keeps_data(unit, &claim, &snapshot).err()))?;

        self.set_quota(&quotas).await?;
        if self.scope.instance.is_some() {
            // Pods of a named instance are given the addresses of its Services, so those come first.
            let services = units.iter().flat_map(|unit| network::objects(&self.scope, unit));
            let services = services.chain(manifest::shared(&self.scope)).map(tidy);
            let new: Vec<Value> =
                services.filter(|object| object["kind"] == "Service" && snapshot.live(object).is_none()).collect();
            try_join_all(new.iter().map(|service| self.refuse_foreign(service, &snapshot))).await?;
            try_join_all(new.iter().map(|service| self.put(service, &snapshot))).await?;
        }
        self.try_again(&units, &snapshot).await
    }

    async fn set_quota(&self, live: &Snapshot) -> Result<()> {
        let mut wanted = manifest::shared(&self.scope);
        wanted.retain(|object| QUOTA_KINDS.contains(&Kind::of(object)));
        if wanted.is_empty() {
            try_join_all(QUOTA_KINDS.iter().flat_map(|kind| live.all(*kind)).map(|old| self.api.delete(old))).await?;
            return Ok(());
        }
        try_join_all(wanted.iter().map(|object| self.api.apply(object))).await?;
        // Admission goes by the quota's status.
        let name = &self.scope.own_name("quota");
        until(Duration::from_secs(60), "the quota to take effect", || async move {
            let quota = self.api.get(Kind::ResourceQuota, name).await?.unwrap_or_default();
            let is_counted = |resource: &String| !quota["status"]["used"][resource].is_null();
            let hard = quota["spec"]["hard"].as_object();
            Ok(quota["status"]["hard"] == quota["spec"]["hard"] && hard.is_some_and(|hard| hard.keys().any(is_counted)))
        })
        .await
    }

    /// Ends the back-off of units that an earlier attempt left stuck: the cause may have been mended since.
    async fn try_again(&self, units: &[&UnitSpec], snapshot: &Snapshot) -> Result<()> {
        let evidence = Evidence::none(&self.api);
        for workload in status::workloads(snapshot, &evidence).filter(|workload| workload.is_unsettled()) {
            let identities = identities_on(workload.object);
            let Some(own) = identities.first().filter(|own| own.role.is_member()) else { continue };
            if units.iter().any(|unit| unit.identity.name == own.name && manifest::identities(unit) != identities) {
                continue;
            }
            let stuck: Vec<_> = workload.pods.iter().copied().filter(|pod| status::never_started(pod)).collect();
            if workload.kind == Kind::Job && !stuck.is_empty() {
                // A deleted pod would count as a failed attempt, so the Job is made anew.
                self.remove_workload(workload.object, snapshot).await?;
                self.api.apply(&unused_copy(workload.object)).await?;
                continue;
            }
            self.renew_pods(workload.object, &stuck).await?;
            if workload.is_short() {
                let nudge = json!({"metadata": {"annotations": {RETRIED: self.api.now().to_string()}}});
                unless(&[404], self.api.patch(workload.kind, workload.object.name(), MANAGER, &nudge).await)?;
            }
        }
        Ok(())
    }
}

/// A Job as it was applied, without what ties it to its pods.
fn unused_copy(job: &Value) -> Value {
    let mut copy = json!({"apiVersion": Kind::Job.version(), "kind": "Job", "metadata": {}, "spec": job["spec"]});
    for field in ["name", "namespace", "labels", "annotations", "ownerReferences"] {
        merge(&mut copy["metadata"], &json!({field: job["metadata"][field]}));
    }
    let labels = json!({"controller-uid": null, "batch.kubernetes.io/controller-uid": null});
    merge(&mut copy["spec"], &json!({"selector": null, "template": {"metadata": {"labels": labels}}}));
    copy
}

pub(crate) fn size(claim: &Value) -> Option<f64> {
    quantity(claim["spec"]["resources"]["requests"]["storage"].text())
}

/// Refuses a claim that could only be had by giving up the one that holds the data.
pub(crate) fn keeps_data(unit: &UnitSpec, wanted: &Value, snapshot: &Snapshot) -> Result<()> {
    let key = wanted.annotation(VOLUME);
    let refuse = |what: String| {
        Err(Error::config(format!("the volume `{key}` can't change {what} without losing its data")).with_hint(
            "undo that; or copy the data to a volume with another name; or give the data up with `octoctl down --volumes`",
        ))
    };
    let Some(live) = snapshot.live(wanted) else {
        let is_other_sort =
            |claim: &Value| claim.annotation(REPLICA).is_empty() != wanted.annotation(REPLICA).is_empty();
        let mut claims = snapshot.all(Kind::PersistentVolumeClaim).iter().filter(|claim| !claim.is_deleted());
        let is_switch = claims.any(|claim| claim.annotation(VOLUME) == key && is_other_sort(claim));
        return if is_switch { refuse("`per_replica`".into()) } else { Ok(()) };
    };
    if !holds_data(live) {
        return Ok(());
    }
    let (old, new) = (&live["spec"], &wanted["spec"]);
    let change =
        |name: &str, old: &Value, new: &Value| refuse(format!("`{name}` from {} to {}", old.text(), new.text()));
    if old["accessModes"] != new["accessModes"] {
        change("access_mode", &old["accessModes"][0], &new["accessModes"][0])
    } else if !new["storageClassName"].is_null() && old["storageClassName"] != new["storageClassName"] {
        change("storage_class", &old["storageClassName"], &new["storageClassName"])
    } else if storage::has_size(unit, wanted) && size(wanted) < size(live) {
        change("size", &old["resources"]["requests"]["storage"], &new["resources"]["requests"]["storage"])
    } else {
        Ok(())
    }
}

/// A claim that never got a volume can be replaced freely.
pub(crate) fn holds_data(claim: &Value) -> bool {
    !claim["spec"]["volumeName"].text().is_empty() || claim["status"]["phase"] != "Pending"
}

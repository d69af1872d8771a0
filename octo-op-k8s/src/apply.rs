//! Writing a unit's objects, and pruning those it no longer has.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use octo_core::model::Condition;
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::json;

use crate::api::{Kind, Listed, MANAGER, Marks, Object, until};
use crate::drift;
use crate::inputs::same_version;
use crate::manifest::{self, Manifest, Manifests, claims, files_name, network};
use crate::names::{PARTS, STACK, UNITS};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::status::{Evidence, Observed, is_looping, never_started};
use crate::volumes::{is_spoilt, keeps_data};
use crate::workload::{PodState, Workload};

impl Cluster {
    pub async fn apply_unit(&self, unit: &UnitSpec) -> Result<()> {
        let snapshot = &*self.snapshot().await?;
        let name = &unit.identity.name;
        if manifest::is_sidecar(unit) {
            // It may have been a workload of its own until now.
            return self.remove_unit(name, snapshot).await;
        }
        let (unit, kind) = &self.as_it_runs(unit, snapshot);
        let mut inputs = self.inputs(unit, *kind, snapshot).await?;
        let draft = manifest::translate(&self.scope, unit, &inputs)?;
        self.admit(unit, &draft, snapshot).await?;

        let evidence = Evidence::none(&self.api);
        let kept = self.make_way(unit, &draft, snapshot, &evidence).await?;
        inputs.in_subfolder.extend(self.put_claims(unit, &draft.claims, snapshot).await?);
        // They can't change, and the claims are ours to make anyway.
        inputs.claim_templates = kept.as_ref().map(|old| old.workload.claim_templates().to_vec());
        let made = manifest::translate(&self.scope, unit, &inputs)?;
        // A Service takes long to get its address, and a new workload's pods take longer to start.
        let is_new = snapshot.workloads_of(name).is_empty();
        let (later, first) = made.parts.iter().partition(|part| is_new && part.kind == Kind::Service);
        self.put_all(first, snapshot).await?;
        self.put_subdomain(snapshot).await?;
        tokio::time::sleep(until_routed(unit, snapshot, self.api.now())).await;

        let mut listed = made.workload.annotation(PARTS).to_owned();
        match &kept {
            None => drift::overwrite(&self.api, &made.workload, None).await?,
            Some(old) if old.workload.kind() == Kind::Job => {}
            Some(old) if is_as_applied(old, unit, snapshot) => {
                listed = format!("{listed} {}", old.workload.annotation(PARTS));
                self.set_count(old.workload, &made.workload).await?;
                self.replace_broken_pods(old, &made.workload).await?;
            }
            Some(old) if old.needs_hand() && made.workload.json["spec"]["updateStrategy"].is_null() => {
                self.roll_by_hand(old.workload, &made.workload).await?;
            }
            Some(old) => {
                drift::overwrite(&self.api, &made.workload, Some(old.workload.listed())).await?;
                self.replace_broken_pods(old, &made.workload).await?;
            }
        }
        self.put_all(later, snapshot).await?;
        self.prune(name, &listed, snapshot).await
    }

    /// All units share it, so it is a part of none.
    pub async fn put_subdomain(&self, snapshot: &Snapshot) -> Result<()> {
        let Some(wanted) = network::subdomain(&self.scope).as_ref().map(Manifest::of) else { return Ok(()) };
        if snapshot.find(Kind::Service, wanted.name()).is_some_and(|live| drift::of_object(live).is_none()) {
            return Ok(());
        }
        self.refuse_foreign(wanted.listed(), snapshot).await?;
        self.put(&wanted, snapshot).await
    }

    /// Refuses objects that the account can't see, that would cost data, or whose names are taken.
    async fn admit(&self, unit: &UnitSpec, made: &Manifests, snapshot: &Snapshot) -> Result<()> {
        let others = made.parts.iter().chain([&made.workload]).map(Manifest::listed);
        let all = Vec::from_iter(made.claims.iter().map(Object::listed).chain(others));
        all.iter().try_for_each(|object| snapshot.require(object.kind))?;
        made.claims.iter().try_for_each(|claim| keeps_data(unit, claim, snapshot))?;
        try_join_all(Vec::from_iter(all.into_iter().map(|object| self.refuse_foreign(object, snapshot))))
            .await
            .map(drop)
    }

    /// Removes the workloads that can't become `new` in place, and gives the one that can.
    async fn make_way<'a>(
        &self,
        unit: &UnitSpec,
        new: &Manifests,
        snapshot: &'a Snapshot,
        evidence: &'a Evidence,
    ) -> Result<Option<Observed<'a>>> {
        let has_spoilt =
            new.claims.iter().any(|claim| snapshot.claim(claim.name()).is_some_and(|it| is_spoilt(it, claim)));
        let mut kept = None;
        for old in snapshot.workloads_of(&unit.identity.name) {
            match Observed::new(old, snapshot, evidence).filter(|old| !has_spoilt && can_update(old, new)) {
                Some(old) => kept = Some(old),
                None => self.remove_workload(old, snapshot).await?,
            }
        }
        for sidecar in &unit.sidecars {
            self.remove_unit(&sidecar.identity.name, snapshot).await?;
        }
        if kept.is_none() && claims::has_single_writer(unit) {
            // The pods of a workload that someone deleted may still be writing.
            self.await_pods_ended(&unit.identity.name, snapshot).await?;
        }
        Ok(kept)
    }

    /// Changes nothing else, so no pod is replaced, however another release would have written its template.
    async fn set_count(&self, old: &Workload, new: &Manifest) -> Result<()> {
        if let Some(count) = new.json["spec"]["replicas"].as_u64().filter(|count| *count != old.desired() as u64) {
            self.api.patch(old.listed(), MANAGER, &json!({"spec": {"replicas": count}})).await?;
        }
        Ok(())
    }

    pub async fn put_all(&self, wanted: Vec<&Manifest>, snapshot: &Snapshot) -> Result<()> {
        try_join_all(Vec::from_iter(wanted.into_iter().map(|part| self.put(part, snapshot)))).await.map(drop)
    }

    /// Writes an object that a workload needs.
    async fn put(&self, wanted: &Manifest, snapshot: &Snapshot) -> Result<()> {
        let mut live = snapshot.find(wanted.kind, wanted.name());
        let gains_or_loses_address =
            wanted.kind == Kind::Service && snapshot.is_headless(wanted.name()) != wanted.is_headless();
        if let Some(old) = live.take_if(|_| gains_or_loses_address) {
            self.delete_and_wait(old).await?;
        }
        drift::overwrite(&self.api, wanted, live).await
    }

    /// Refuses to write over an object that isn't this deployment's.
    pub async fn refuse_foreign(&self, wanted: Listed<'_>, snapshot: &Snapshot) -> Result<()> {
        let is_ours = snapshot.find(wanted.kind, wanted.name()).is_some();
        let found = if is_ours { None } else { self.api.metadata(wanted.kind, wanted.name()).await? };
        if found.is_none_or(|found| found.label(STACK) == self.scope.id) {
            return Ok(());
        }
        let hint = match wanted.kind {
            Kind::PersistentVolumeClaim => "mark the volume `external` to use that claim, or set `octoctl.name`",
            _ => "set `octoctl.name` or `octoctl.namespace` to keep the two apart, or delete it",
        };
        let namespace = &self.scope.namespace;
        Err(Error::failed(format!("{wanted} exists in the namespace {namespace}, and is not this stack's"))
            .with_hint(hint))
    }

    pub async fn delete_and_wait(&self, object: Listed<'_>) -> Result<()> {
        self.api.delete(object).await?;
        until(Duration::from_secs(120), &format!("{object} to go"), || async {
            let found = self.api.metadata(object.kind, object.name()).await?;
            Ok(found.is_none_or(|found| found.uid() != object.uid()))
        })
        .await
    }

    /// Replaces pods that serve nobody and would hold the new attempt up: those of this version that are backing
    /// off, and a StatefulSet's broken ones of another version, which its controller may wait for without end.
    async fn replace_broken_pods(&self, old: &Observed<'_>, new: &Manifest) -> Result<()> {
        let is_broken = |pod: &&Pod| {
            if pod.annotation(UNITS) == new.annotation(UNITS) {
                is_looping(pod) || never_started(pod)
            } else {
                old.workload.kind() == Kind::StatefulSet && !pod.holds("Ready")
            }
        };
        let broken = old.pods.iter().copied().filter(|pod| pod.is_live() && !pod.is_deleted()).filter(is_broken);
        self.renew_pods(old.workload, &Vec::from_iter(broken)).await
    }

    /// Deletes the unit's objects that aren't `listed`, except the files of versions that still run or were the last to.
    async fn prune(&self, name: &str, listed: &str, snapshot: &Snapshot) -> Result<()> {
        let of_workloads = snapshot.workloads_of(name).into_iter().map(Marks::identities);
        let versions = of_workloads.chain(snapshot.pods_of(name).iter().map(Marks::identities));
        let in_use = BTreeSet::from_iter(versions.map(|identities| files_name(&self.scope, &identities)));
        let wanted = BTreeSet::from_iter(listed.split(' '));
        let mut old = snapshot.parts_of(name);
        old.retain(|object| !wanted.contains(object.to_string().as_str()) && !in_use.contains(object.name()));
        Ok(self.api.delete_all(old).await?)
    }
}

/// Whether `old` runs this version of `unit`, and nobody has changed it.
fn is_as_applied(old: &Observed, unit: &UnitSpec, snapshot: &Snapshot) -> bool {
    let is_same = same_version(unit, snapshot).is_some() && old.workload.kind() != Kind::CronJob;
    is_same && !old.is_stopped() && drift::of_itself(old.workload, snapshot).is_none()
}

/// How long until the dependencies that must be healthy are also reached through their Services.
///
/// Nothing tells when the nodes have learnt of a ready pod. They update their routes at most once a second.
fn until_routed(unit: &UnitSpec, snapshot: &Snapshot, now: Timestamp) -> Duration {
    /// That second, and the one which a pod's times are cut to.
    const ROUTING: Duration = Duration::from_secs(2);
    let needed = manifest::members(unit).flat_map(|member| &member.service.depends_on);
    let needed = needed.filter(|(_, dependency)| dependency.condition == Some(Condition::Healthy));
    let waits = needed.filter_map(|(name, _)| {
        let first = snapshot.pods_of(name).iter().filter_map(PodState::ready_since).min()?;
        Some(ROUTING.saturating_sub(now.duration_since(first).try_into().unwrap_or_default()))
    });
    waits.max().unwrap_or_default()
}

/// Whether `old` can become `new` in place. A Job never changes, so only the same one, still at work, is kept.
fn can_update(old: &Observed, new: &Manifests) -> bool {
    let is_same_job = || {
        let is_at_work = old.units().first().is_some_and(|unit| !unit.has_ended());
        let count = new.workload.json["spec"]["parallelism"].as_u64().unwrap_or(1);
        is_at_work
            && !old.pods.iter().any(|pod| never_started(pod))
            && old.workload.annotation(UNITS) == new.workload.annotation(UNITS)
            && old.workload.desired() as u64 == count
    };
    (old.workload.kind(), old.workload.name()) == (new.workload.kind, new.workload.name())
        && !old.workload.is_deleted()
        && old.workload.claim_templates().iter().map(Marks::name).eq(&new.claim_templates)
        && (old.workload.kind() != Kind::Job || is_same_job())
}

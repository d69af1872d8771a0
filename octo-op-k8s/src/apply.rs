//! Writing a unit's objects, and pruning those it no longer has.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;
use jiff::Timestamp;
use octo_core::model::Condition;
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use crate::api::{Kind, MANAGER, until};
use crate::begin::{holds_data, keeps_data, size};
use crate::drift;
use crate::json::Json;
use crate::manifest::{self, External, Inputs, Manifests, bound, files_name, reference, storage};
use crate::names::{HOSTS, STACK, UNITS};
use crate::operator::Cluster;
use crate::snapshot::{Snapshot, identities_on};
use crate::status::{Evidence, Workload, is_live, never_started};

impl Cluster {
    pub async fn apply_unit(&self, unit: &UnitSpec) -> Result<()> {
        let snapshot = &*self.snapshot().await?;
        let name = &unit.identity.name;
        if manifest::is_sidecar(unit) {
            // It may have been a workload of its own until now.
            return self.remove_unit(name, snapshot).await;
        }
        self.api.ensure_namespace().await?;
        let inputs = self.inputs(unit, snapshot).await?;
        let Manifests { claims, parts, mut workload } = manifest::translate(&self.scope, unit, &inputs)?;
        let all = || claims.iter().chain(&parts).chain([&workload]);
        all().try_for_each(|object| snapshot.require(Kind::of(object)))?;
        claims.iter().try_for_each(|claim| keeps_data(unit, claim, snapshot))?;
        try_join_all(all().map(|object| self.refuse_foreign(object, snapshot))).await?;

        let evidence = Evidence::none(&self.api);
        let spoilt: Vec<_> =
            claims.iter().filter(|claim| snapshot.live(claim).is_some_and(|live| is_spoilt(live, claim))).collect();
        let mut kept = None;
        for old in snapshot.of_unit(name, &Kind::WORKLOADS) {
            match Workload::new(old, snapshot, &evidence).filter(|old| spoilt.is_empty() && can_update(old, &workload))
            {
                Some(old) => kept = Some(old),
                None => self.remove_workload(old, snapshot).await?,
            }
        }
        for sidecar in &unit.sidecars {
            self.remove_unit(&sidecar.identity.name, snapshot).await?;
        }
        if kept.is_none() && storage::has_single_writer(unit) {
            // The pods of a workload that someone deleted may still be writing.
            self.await_pods_ended(name, snapshot).await?;
        }
        futures::try_join!(
            try_join_all(claims.iter().map(|claim| self.put_claim(unit, claim, snapshot))),
            try_join_all(parts.iter().map(|part| self.put(part, snapshot))),
        )?;
        tokio::time::sleep(until_routed(unit, snapshot, self.api.now())).await;
        match &kept {
            Some(old) if old.kind == Kind::Job => {}
            Some(old) => {
                if let Some(templates) = old.object["spec"].get("volumeClaimTemplates") {
                    // They can't change, and the claims are ours to make anyway.
                    workload["spec"]["volumeClaimTemplates"] = templates.clone();
                }
                drift::overwrite(&self.api, &workload, Some(old.object)).await?;
                self.replace_broken_pods(old, &workload).await?;
            }
            None => drop(drift::overwrite(&self.api, &workload, None).await?),
        }
        self.prune(name, &parts, snapshot).await
    }

    /// Writes an object that a workload needs.
    pub async fn put(&self, wanted: &Value, snapshot: &Snapshot) -> Result<()> {
        let mut live = snapshot.live(wanted);
        let is_headless = |service: &Value| service["spec"]["clusterIP"] == "None";
        if let Some(old) = live.take_if(|old| is_headless(old) != is_headless(wanted)) {
            self.delete_and_wait(old).await?;
        }
        drift::overwrite(&self.api, wanted, live).await.map(drop)
    }

    /// Refuses to write over an object that isn't this deployment's.
    pub async fn refuse_foreign(&self, wanted: &Value, snapshot: &Snapshot) -> Result<()> {
        let kind = Kind::of(wanted);
        let found = if snapshot.live(wanted).is_some() { None } else { self.api.metadata(kind, wanted.name()).await? };
        if found.is_none_or(|found| found.label(STACK) == self.scope.id) {
            return Ok(());
        }
        let hint = match kind {
            Kind::PersistentVolumeClaim => "mark the volume `external` to use that claim, or set `octoctl.name`",
            _ => "set `octoctl.name` or `octoctl.namespace` to keep the two apart, or delete it",
        };
        let namespace = &self.scope.namespace;
        Err(Error::failed(format!(
            "{} exists in the namespace {namespace}, and is not this stack's",
            reference(wanted)
        ))
        .with_hint(hint))
    }

    async fn inputs(&self, unit: &UnitSpec, snapshot: &Snapshot) -> Result<Inputs> {
        let mut inputs = Inputs { bound: self.bound_files(unit, snapshot).await?, ..Inputs::default() };
        let missing = |kind: Kind, name: &str| {
            let (kind, namespace) = (kind.as_str(), &self.scope.namespace);
            Error::failed(format!("the external {kind} {name} is not in the namespace {namespace}"))
                .with_hint("create it, or remove `external`")
        };
        for external in External::all(unit) {
            let found = self.api.metadata(external.kind, &external.name).await?;
            if let [only] = drift::data_keys(&found.ok_or_else(|| missing(external.kind, &external.name))?).as_slice() {
                inputs.only_keys.insert(external.name, only.clone());
            }
        }
        for name in storage::external_claims(&self.scope, unit) {
            let kind = Kind::PersistentVolumeClaim;
            self.api.metadata(kind, &name).await?.ok_or_else(|| missing(kind, &name))?;
        }
        inputs.hosts = hosts(unit, snapshot);
        Ok(inputs)
    }

    /// The copies that this version already has in the cluster, which a rollback needs, else this host's files.
    async fn bound_files(&self, unit: &UnitSpec, snapshot: &Snapshot) -> Result<bound::Bound> {
        let (name, mut copies) = (files_name(&self.scope, &manifest::identities(unit)), vec![]);
        for kind in [Kind::ConfigMap, Kind::Secret] {
            let is_sound = |live: &Value| !live.annotation(bound::INDEX).is_empty() && drift::of_object(live).is_none();
            if snapshot.named(kind, &name).is_some_and(is_sound) {
                copies.extend(self.api.get(kind, &name).await?);
            }
        }
        let is_whole = |copies: &bound::Bound| bound::sources(unit).all(|source| copies.contains_key(source));
        bound::recover(&copies).filter(is_whole).map_or_else(|| bound::read_all(&self.scope, unit), Ok)
    }

    async fn put_claim(&self, unit: &UnitSpec, wanted: &Value, snapshot: &Snapshot) -> Result<()> {
        let mut live = snapshot.live(wanted);
        if let Some(old) = live.take_if(|old| is_spoilt(old, wanted)) {
            self.delete_and_wait(old).await?;
        }
        match live {
            None => drop(self.api.apply(wanted).await?),
            Some(live) if storage::has_size(unit, wanted) && size(wanted) > size(live) => {
                let growth = json!({"spec": {"resources": wanted["spec"]["resources"]}});
                self.api.patch(Kind::PersistentVolumeClaim, wanted.name(), MANAGER, &growth).await?;
            }
            Some(_) => {}
        }
        Ok(())
    }

    pub async fn delete_and_wait(&self, object: &Value) -> Result<()> {
        self.api.delete(object).await?;
        until(Duration::from_secs(120), &format!("{} to go", reference(object)), || async {
            let found = self.api.metadata(Kind::of(object), object.name()).await?;
            Ok(found.is_none_or(|found| found.uid() != object.uid()))
        })
        .await
    }

    /// Replaces pods that serve nobody and would hold the new attempt up: those of this version that are backing
    /// off, and a StatefulSet's broken ones of another version, which its controller may wait for without end.
    async fn replace_broken_pods(&self, old: &Workload<'_>, new: &Value) -> Result<()> {
        let is_broken = |pod: &&&Value| {
            let mut statuses = pod["status"]["containerStatuses"].items().iter();
            let is_looping = statuses.any(|status| status["state"]["waiting"]["reason"] == "CrashLoopBackOff");
            if pod.annotation(UNITS) == new.annotation(UNITS) {
                is_looping || never_started(pod)
            } else {
                old.kind == Kind::StatefulSet && pod.condition("Ready")["status"] != "True"
            }
        };
        let broken = old.pods.iter().filter(|pod| is_live(pod) && !pod.is_deleted()).filter(is_broken);
        self.renew_pods(new, &broken.copied().collect::<Vec<_>>()).await
    }

    /// Deletes the unit's other objects, except the files of versions that still run or were the last to.
    async fn prune(&self, name: &str, parts: &[Value], snapshot: &Snapshot) -> Result<()> {
        let users = snapshot.of_unit(name, &[&Kind::WORKLOADS[..], &[Kind::Pod]].concat());
        let in_use: BTreeSet<_> = users.iter().map(|user| files_name(&self.scope, &identities_on(user))).collect();
        let wanted: BTreeSet<String> = parts.iter().map(reference).collect();
        let mut old = snapshot.of_unit(name, &Kind::PARTS);
        old.retain(|object| !wanted.contains(&reference(object)) && !in_use.contains(object.name()));
        try_join_all(old.into_iter().map(|object| self.api.delete(object))).await?;
        Ok(())
    }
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
        let pods = snapshot.of_unit(name, &[Kind::Pod]).into_iter().map(|pod| pod.condition("Ready"));
        let ready =
            pods.filter(|ready| ready["status"] == "True").filter_map(|ready| ready["lastTransitionTime"].time());
        Some(ROUTING.saturating_sub(now.duration_since(ready.min()?).try_into().unwrap_or_default()))
    });
    waits.max().unwrap_or_default()
}

/// Whether `old` can become `new` in place. A Job never changes, so only the same one, still at work, is kept.
fn can_update(old: &Workload, new: &Value) -> bool {
    let templates = |workload: &Value| -> Vec<String> {
        workload["spec"]["volumeClaimTemplates"].items().iter().map(|claim| claim.name().to_owned()).collect()
    };
    let is_same_job = || {
        let is_at_work = old.units().first().is_some_and(|unit| !unit.has_ended());
        let count = |job: &Value| job["spec"]["parallelism"].as_i64().unwrap_or(1);
        let is_stuck = old.pods.iter().any(|pod| never_started(pod));
        is_at_work
            && !is_stuck
            && old.object.annotation(UNITS) == new.annotation(UNITS)
            && count(old.object) == count(new)
    };
    reference(old.object) == reference(new)
        && !old.object.is_deleted()
        && templates(old.object) == templates(new)
        && (old.kind != Kind::Job || is_same_job())
}

/// Whether a claim must make way: it is being deleted, or it never got a volume and another kind is wanted now.
fn is_spoilt(live: &Value, wanted: &Value) -> bool {
    let differs = |field: &str| !wanted["spec"][field].is_null() && live["spec"][field] != wanted["spec"][field];
    live.is_deleted()
        || (!holds_data(live) && (differs("storageClassName") || differs("accessModes") || size(live) != size(wanted)))
}

/// The addresses of a named instance's other Services. A running version keeps the list it has while that is
/// right, since a new one would replace its pods.
fn hosts(unit: &UnitSpec, snapshot: &Snapshot) -> Vec<Value> {
    let own = snapshot.of_unit(&unit.identity.name, &Kind::WORKLOADS);
    let same = own.iter().find(|old| identities_on(old) == manifest::identities(unit) && Kind::of(old) != Kind::Job);
    let services = snapshot.all(Kind::Service).iter().filter(|service| !service.annotation(HOSTS).is_empty());
    let mut hosts = vec![];
    for service in services.filter(|service| service["spec"]["clusterIP"] != "None") {
        let names: Vec<&str> = service.annotation(HOSTS).split(' ').collect();
        let host = json!({"ip": service["spec"]["clusterIP"], "hostnames": names});
        let is_known = |old: &&Value| {
            let known = old["spec"]["template"]["spec"]["hostAliases"].items();
            known.iter().any(|alias| alias["hostnames"][0] == host["hostnames"][0])
        };
        if same.is_none_or(is_known) {
            hosts.push(host);
        }
    }
    hosts
}

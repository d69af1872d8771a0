//! Objects for another tool to apply: all at once, as kubectl does, or in Argo CD's waves.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use octo_core::deferred::MASK;
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::sha256;
use octo_core::{Error, Result};

use crate::admission::refuse_fleeting;
use crate::api::{Kind, Marks};
use crate::manifest::hosts::Host;
use crate::manifest::{self, Count, Inputs, Manifest, anonymous, bound, network};
use crate::names::{Scope, annotate, fit};
use crate::operator::Cluster;

const WAVE: &str = "argocd.argoproj.io/sync-wave";
const SYNC_OPTIONS: &str = "argocd.argoproj.io/sync-options";
/// For what holds data.
const LASTING: &str = "Prune=false,Delete=false";

pub(crate) fn namespace(name: &str) -> Namespace {
    let mut namespace = crate::api::namespace(name);
    annotate(&mut namespace.metadata, SYNC_OPTIONS, LASTING);
    namespace
}

impl Cluster {
    /// All that these units become, each object once. They come in the order of their waves.
    pub fn rendered(&self, units: &[UnitSpec]) -> Result<Vec<Manifest>> {
        let scope = &self.scope;
        let units = units.iter().filter(|unit| !manifest::is_sidecar(unit));
        let units = Vec::from_iter(units.map(|unit| anonymous::lasting(scope, unit, None)));
        let services = units.iter().flat_map(|unit| network::services(scope, unit, manifest::kind_of(unit)));
        let hosts = Vec::from_iter(services.filter_map(|service| Host::of(&service)));
        let mut objects = scope.quota.objects(scope);
        objects.extend(network::subdomain(scope).as_ref().map(Manifest::of));
        for unit in &units {
            refuse_fleeting(unit, None)?;
            let service = &unit.service;
            let is_counted = unit.replicas != 1 || service.deploy.replicas.or(service.scale).is_some();
            let is_own = is_counted && service.octocompose.kubernetes.autoscale.is_none();
            let inputs = Inputs {
                content: self.shelf.content_of(unit)?,
                hosts: hosts.clone(),
                count: if is_own { Count::Own } else { Count::Unsaid },
                is_rendered: true,
                ..Inputs::default()
            };
            let mut made = manifest::translate(scope, unit, &inputs)?;
            if made.workload.kind == Kind::Job {
                as_repeatable(&mut made.workload, unit);
            }
            // Argo CD waits for a claim to be bound, which may take a pod, so it is in that one's wave.
            for mut object in made.claims.iter().map(Manifest::of).chain(made.parts).chain([made.workload]) {
                let is_address = object.kind == Kind::Service && object.json["spec"]["type"] != "LoadBalancer";
                object.annotate(WAVE, &if is_address { 0 } else { unit.wave }.to_string());
                if object.kind == Kind::PersistentVolumeClaim {
                    object.annotate(SYNC_OPTIONS, LASTING);
                }
                objects.push(object);
            }
        }
        let mut seen = BTreeSet::new();
        objects.retain(|object| seen.insert(object.listed().to_string()));
        Ok(objects)
    }
}

/// For a unit whose kind goes by its count. kubectl leaves a workload of the other kind.
pub(crate) fn warning_of_kind(scope: &Scope, unit: &UnitSpec) -> Option<Error> {
    let is_numbered = manifest::kind_of(&anonymous::lasting(scope, unit, None)) == Kind::StatefulSet;
    (is_numbered && manifest::kind_of(unit) == Kind::Deployment).then(|| {
        let name = &unit.identity.service;
        Error::config(format!(
            "{name} is a StatefulSet with several replicas, and a Deployment on the same claims with one"
        ))
        .with_hint(
            "the pods of one wait until you delete the other; `octocompose.kubernetes.kind: StatefulSet` keeps it one",
        )
    })
}

/// A Job can't be changed, so each version has a name of its own, unless two would then run side by side.
fn as_repeatable(job: &mut Manifest, unit: &UnitSpec) {
    if unit.identity.role == Role::Service {
        return job.annotate(SYNC_OPTIONS, "Force=true,Replace=true");
    }
    let name = format!("{}-{}", fit(job.name(), 50), &sha256(job.json["spec"].to_string())[..8]);
    job.rename(&name);
    if unit.reruns {
        job.annotate("argocd.argoproj.io/hook", "Sync");
        job.annotate("argocd.argoproj.io/hook-delete-policy", "BeforeHookCreation");
    }
}

/// A Secret with masks in it would apply, and its pods would run with those as their passwords.
pub(crate) fn is_withheld(object: &Manifest, units: &[UnitSpec]) -> bool {
    object.kind == Kind::Secret && units.iter().any(|unit| unit.masked)
}

/// A Secret's name and keys, each with the secrets that it is made from.
pub(crate) fn describe_secret(secret: &Manifest) -> String {
    let data = serde_json::from_value::<Secret>(secret.json.clone()).unwrap_or_default().data.unwrap_or_default();
    let keys = data.iter().map(|(key, content)| {
        let masks = std::str::from_utf8(&content.0).into_iter().flat_map(|text| text.split(MASK).skip(1));
        let names: Vec<&str> = masks.filter_map(|rest| Some(rest.strip_prefix('[')?.split_once(']')?.0)).collect();
        match names.as_slice() {
            [] if key.starts_with(bound::KEY_PREFIX) => format!("{key} (a bound file)"),
            [] => key.clone(),
            names => format!("{key} (made from {})", names.join(", ")),
        }
    });
    format!("{} with the keys {}", secret.listed(), Vec::from_iter(keys).join(", "))
}

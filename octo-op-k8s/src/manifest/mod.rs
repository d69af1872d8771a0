//! Translation of a unit into objects. Nothing here contacts the cluster.

pub(crate) mod bound;
mod container;
pub(crate) mod network;
mod pod;
pub(crate) mod probes;
mod quota;
pub(crate) mod security;
pub(crate) mod storage;
#[cfg(test)]
mod tests;
mod text;
mod workload;

use octo_core::Result;
use octo_core::model::Map;
use octo_core::operator::{Identity, UnitSpec};
use serde_json::Value;

pub(crate) use quota::{Quota, quantity};
pub(crate) use storage::External;
pub(crate) use workload::{kind_for, kind_of};

use crate::api::Kind;
use crate::json::{Json, tidy};
use crate::names::{PARTS, Scope};

/// What a unit is made of.
pub(crate) struct Manifests {
    pub claims: Vec<Value>,
    /// Of the kinds in [`Kind::PARTS`].
    pub parts: Vec<Value>,
    pub workload: Value,
}

/// What translation needs from outside the unit.
#[derive(Default)]
pub(crate) struct Inputs {
    pub bound: bound::Bound,
    /// The only key of each external Secret or ConfigMap that has just one, by its name.
    pub only_keys: Map<String>,
    /// The addresses of a named instance's Services, as a pod's `hostAliases`.
    pub hosts: Vec<Value>,
}

/// A unit on its way to becoming objects.
struct Translation<'a> {
    scope: &'a Scope,
    unit: &'a UnitSpec,
    inputs: &'a Inputs,
    kind: Kind,
    /// The content of the unit's ConfigMap and Secret.
    plain: Map<Vec<u8>>,
    secret: Map<Vec<u8>>,
    /// The pod's volumes, by name.
    volumes: Map<Value>,
    /// For each container with a check, the seconds it has to pass it first.
    patience: Map<u64>,
}

pub(crate) fn translate(scope: &Scope, unit: &UnitSpec, inputs: &Inputs) -> Result<Manifests> {
    let mut translation = Translation {
        scope,
        unit,
        inputs,
        kind: kind_of(unit),
        plain: Map::new(),
        secret: Map::new(),
        volumes: Map::new(),
        patience: Map::new(),
    };
    let mut workload = translation.workload().map_err(|error| error.context(&unit.identity.service))?;
    scope.policy.iter().try_for_each(|policy| policy.admit(&unit.identity.service, &workload))?;
    let parts = [translation.file_objects()?, network::objects(scope, unit)].concat();
    let names: Vec<String> = parts.iter().map(reference).collect();
    workload["metadata"]["annotations"][PARTS] = names.join(" ").into();
    Ok(Manifests { claims: storage::claims(scope, unit), parts: parts.into_iter().map(tidy).collect(), workload })
}

/// An object's `Kind/name`.
pub(crate) fn reference(object: &Value) -> String {
    format!("{}/{}", object["kind"].text(), object.name())
}

/// The unit and its sidecars: a container each.
pub(crate) fn members(unit: &UnitSpec) -> impl Iterator<Item = &UnitSpec> {
    std::iter::once(unit).chain(&unit.sidecars)
}

pub(crate) fn identities(unit: &UnitSpec) -> Vec<Identity> {
    members(unit).map(|member| member.identity.clone()).collect()
}

/// The name of the ConfigMap and Secret of one version of a unit. Pods that a rollout has not reached keep theirs.
pub(crate) fn files_name(scope: &Scope, identities: &[Identity]) -> String {
    let hashes: String = identities.iter().map(|identity| identity.hash.as_str()).collect();
    let name = identities.first().map(|identity| scope.name(&identity.name)).unwrap_or_default();
    format!("{name}-{}", &octo_core::text::sha256(hashes)[..10])
}

/// Whether the unit runs inside another, and so has no objects of its own.
pub(crate) fn is_sidecar(unit: &UnitSpec) -> bool {
    unit.identity.role.is_member() && unit.service.network_owner().is_some()
}

/// What the whole deployment shares, apart from the namespace.
pub(crate) fn shared(scope: &Scope) -> Vec<Value> {
    scope.quota.objects(scope).into_iter().chain(network::subdomain(scope)).map(tidy).collect()
}

/// Whole seconds, rounded up, and at least one.
fn seconds(span: std::time::Duration) -> u64 {
    (span.as_secs_f64().ceil() as u64).clamp(1, i32::MAX as u64 / 2)
}

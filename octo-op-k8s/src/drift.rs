//! Telling that someone else changed an object, and undoing that.
//!
//! The server records who set each field. One that is changed or removed is no longer ours in that record, so each
//! object carries the shape that we gave it: its keys, without their values. A field that the server drops stays ours.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry};
use kube::api::ObjectMeta;
use octo_core::Result;
use serde_json::{Map, Value, json};

use crate::api::{Api, Kind, Listed, MANAGER, Marks, unless};
use crate::json::merge;
use crate::manifest::Manifest;
use crate::manifest::hosts::Host;
use crate::names::{PARTS, SUBDOMAIN};
use crate::snapshot::Snapshot;
use crate::workload::Workload;

/// The field manager of what `stop` changes.
pub(crate) const STOPPER: &str = "octocompose-stop";
const SHAPE: &str = "octocompose.dev/shape";
const CONTENT: [&str; 6] = ["spec", "data", "binaryData", "rules", "subjects", "roleRef"];
/// How the managers of people's tools begin. What a controller adds to an object is its own business.
const BY_HAND: [&str; 6] = ["kubectl", "k9s", "dashboard", "headlamp", "lens", "node-fetch"];

/// How the workload, or an object that it needs, differs from what was applied.
pub(crate) fn of_workload(workload: &Workload, snapshot: &Snapshot) -> Option<String> {
    of_itself(workload, snapshot).or_else(|| of_parts(workload, snapshot))
}

/// How the workload's own object differs from what applying it would give.
pub(crate) fn of_itself(workload: &Workload, snapshot: &Snapshot) -> Option<String> {
    let moved = || moved_host(workload, snapshot).map(|host| format!("`{host}` has a new address"));
    let cut_short = || workload.is_rolled_by_hand().then(|| "its update was cut short".to_owned());
    // A Job can't be changed, and applying it again would run it again.
    if workload.kind() == Kind::Job { None } else { of_object(workload.listed()).or_else(moved).or_else(cut_short) }
}

fn of_parts(workload: &Workload, snapshot: &Snapshot) -> Option<String> {
    let subdomain = workload.pod_spec().and_then(|pod| pod.subdomain.as_ref()).filter(|name| name.ends_with(SUBDOMAIN));
    let shared = subdomain.map(|name| format!("{}/{name}", Kind::Service));
    workload.annotation(PARTS).split(' ').chain(shared.as_deref()).find_map(|part| {
        let (kind, name) = part.split_once('/')?;
        let kind = Kind::named(kind).filter(|kind| snapshot.require(*kind).is_ok())?;
        snapshot.find(kind, name).map_or_else(|| Some(format!("{part} was deleted")), of_object)
    })
}

pub(crate) fn of_object(object: Listed<'_>) -> Option<String> {
    let is_rendered = object.annotation(SHAPE).is_empty() && !managers(object.meta).any(is_ours);
    if let Some(tool) = managers(object.meta).find(|entry| is_rendered && foreign_fields(entry).is_some()) {
        return Some(format!("{object} was applied by {}", manager(tool)));
    }
    let told = |entry: &ManagedFieldsEntry| {
        let path = first_path(&foreign_fields(entry)?);
        Some(format!("{path} of {object} was changed by {}", manager(entry)))
    };
    let edit = managers(object.meta).filter(|entry| is_by_hand(entry)).find_map(told);
    let lost = || managers(object.meta).find_map(told).unwrap_or_else(|| format!("a field of {object} was removed"));
    edit.or_else(|| (!is_whole(object.meta)).then(lost))
}

/// Whether every field that we gave it is still ours. Who counts the replicas is no matter here.
fn is_whole(meta: &ObjectMeta) -> bool {
    let Ok(mut shape) = serde_json::from_str::<Value>(meta.annotation(SHAPE)) else { return false };
    shape.get_mut("spec").and_then(Value::as_object_mut).map(|spec| spec.remove("replicas"));
    let mut ours = json!({"f:metadata": {}});
    let own = managers(meta).filter(|entry| manager(entry).starts_with(MANAGER));
    own.filter_map(fields_of).for_each(|fields| merge(&mut ours, fields));
    is_owned(&shape, &ours)
}

fn is_owned(shape: &Value, fields: &Value) -> bool {
    let Some(set) = fields.as_object() else { return false };
    match shape {
        // The server keeps some maps and lists as one field.
        _ if set.is_empty() => true,
        Value::Object(keys) => keys.iter().all(|(key, inner)| is_owned(inner, &fields[format!("f:{key}")])),
        // The shape has no values to tell a list's items apart, so they are counted.
        Value::Array(items) => items.iter().all(|item| {
            let owned = set.iter().filter(|(key, inner)| *key != "." && is_owned(item, inner)).count();
            owned >= items.iter().filter(|other| covers(other, item)).count()
        }),
        _ => true,
    }
}

/// Whether the shape `whole` has all that `part` has.
fn covers(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(keys)) => keys.iter().all(|(key, inner)| covers(&whole[key], inner)),
        (_, Value::Array(_)) => whole == part,
        _ => !whole.is_null(),
    }
}

/// A host name in the workload's pods that no longer leads to its Service.
fn moved_host(workload: &Workload, snapshot: &Snapshot) -> Option<String> {
    let aliases = workload.pod_spec()?.host_aliases.as_ref()?;
    let is_moved =
        |host: &Host| aliases.iter().any(|alias| host.is_meant_by(alias) && host.address.as_ref() != Some(&alias.ip));
    snapshot.services().filter_map(Host::of).find(is_moved).map(|host| host.name().to_owned())
}

/// The keys of a ConfigMap or Secret, told from its metadata alone.
pub(crate) fn data_keys(meta: &ObjectMeta) -> Vec<String> {
    let fields = managers(meta).filter_map(fields_of);
    let sets = fields.flat_map(|fields| ["f:data", "f:binaryData", "f:stringData"].map(|field| &fields[field]));
    let keys = sets.filter_map(Value::as_object).flat_map(Map::keys).filter_map(|key| key.strip_prefix("f:"));
    Vec::from_iter(keys.map(str::to_owned).collect::<std::collections::BTreeSet<_>>())
}

/// When we last changed the object.
pub(crate) fn applied_at(meta: &ObjectMeta) -> Option<Timestamp> {
    managers(meta).find(|entry| is_ours(entry))?.time.as_ref().map(|time| time.0)
}

/// Whether the cluster's autoscaler has set the workload's count. It tells where autoscalers may not be listed.
pub(crate) fn was_autoscaled(meta: &ObjectMeta) -> bool {
    managers(meta)
        .any(|entry| entry.subresource.as_deref() == Some("scale") && manager(entry) == "kube-controller-manager")
}

/// Applies `wanted` so that nothing is left of people's changes to `live`.
pub(crate) async fn overwrite(api: &Api, wanted: &Manifest, live: Option<Listed<'_>>) -> Result<()> {
    if let Some((live, managers)) = live.and_then(|live| Some((live, taken_over(live)?))) {
        // Without its shape the object counts as changed until the apply below has happened.
        let patch = json!({"metadata": {"managedFields": managers, "annotations": {SHAPE: null}}});
        unless(&[404], api.patch(live, MANAGER, &patch).await)?;
    }
    let shape = CONTENT.iter().filter_map(|field| Some(((*field).to_owned(), shape(wanted.json.get(field)?)?)));
    let mut wanted = wanted.clone();
    wanted.annotate(SHAPE, &Value::Object(shape.collect()).to_string());
    Ok(api.apply(&wanted).await?)
}

/// The record of managers with people's fields made ours, since an apply removes only fields that were ours.
fn taken_over(live: Listed<'_>) -> Option<Vec<ManagedFieldsEntry>> {
    let mut ours = managers(live.meta).find(|entry| is_ours(entry)).cloned().unwrap_or_else(|| ManagedFieldsEntry {
        manager: Some(MANAGER.to_owned()),
        operation: Some("Apply".to_owned()),
        api_version: Some(live.kind.resource().api_version),
        fields_type: Some("FieldsV1".to_owned()),
        ..ManagedFieldsEntry::default()
    });
    let mut kept = vec![];
    let mut took = false;
    for entry in managers(live.meta).filter(|entry| !is_ours(entry)) {
        let stopped = fields_of(entry).filter(|_| manager(entry) == STOPPER).cloned();
        match stopped.or_else(|| foreign_fields(entry).filter(|_| is_by_hand(entry))) {
            Some(fields) => {
                merge(&mut ours.fields_v1.get_or_insert(FieldsV1(json!({}))).0, &fields);
                took = true;
            }
            None => kept.push(entry.clone()),
        }
    }
    took.then(|| [vec![ours], kept].concat())
}

fn managers(meta: &ObjectMeta) -> impl Iterator<Item = &ManagedFieldsEntry> {
    meta.managed_fields.iter().flatten()
}

fn manager(entry: &ManagedFieldsEntry) -> &str {
    entry.manager.as_deref().unwrap_or_default()
}

fn fields_of(entry: &ManagedFieldsEntry) -> Option<&Value> {
    entry.fields_v1.as_ref().map(|fields| &fields.0)
}

fn is_ours(entry: &ManagedFieldsEntry) -> bool {
    manager(entry) == MANAGER && entry.operation.as_deref() == Some("Apply")
}

fn is_by_hand(entry: &ManagedFieldsEntry) -> bool {
    BY_HAND.iter().any(|tool| manager(entry).to_lowercase().starts_with(tool))
}

/// The content that this manager set, unless it is one of ours, or it only scaled or restarted the workload.
fn foreign_fields(entry: &ManagedFieldsEntry) -> Option<Value> {
    if manager(entry).starts_with(MANAGER) || entry.subresource.is_some() {
        return None;
    }
    let set = fields_of(entry)?.as_object()?.iter().filter(|(key, _)| CONTENT.contains(&key.trim_start_matches("f:")));
    let fields = Value::Object(set.map(|(key, set)| (key.clone(), set.clone())).collect());
    has_edit(&fields).then_some(fields)
}

fn has_edit(fields: &Value) -> bool {
    let is_edit = |(key, inner): (&String, &Value)| match inner.as_object() {
        _ if key == "." || key == "f:kubectl.kubernetes.io/restartedAt" => false,
        Some(set) if !set.is_empty() => has_edit(inner),
        _ => true,
    };
    fields.as_object().is_some_and(|set| set.iter().any(is_edit))
}

/// One field of a set, such as `spec.template.spec.containers.image`.
fn first_path(mut fields: &Value) -> String {
    let mut path = vec![];
    while let Some((key, inner)) = fields.as_object().and_then(|set| set.iter().find(|(key, _)| *key != ".")) {
        path.extend(key.strip_prefix("f:"));
        fields = inner;
    }
    path.join(".")
}

/// `value` with 0 for each scalar, and without what the server leaves out as empty.
fn shape(value: &Value) -> Option<Value> {
    match value {
        Value::Object(fields) => {
            let inner = fields.iter().filter_map(|(key, field)| Some((key.clone(), shape(field)?)));
            Some(inner.collect::<serde_json::Map<_, _>>()).filter(|inner| !inner.is_empty()).map(Value::Object)
        }
        Value::Array(items) if items.is_empty() => None,
        Value::Array(items) => Some(items.iter().map(|item| shape(item).unwrap_or(0.into())).collect()),
        _ => (!value.is_null() && *value != false && *value != 0 && *value != "").then(|| 0.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drift(shape: &Value, entries: &[(&str, Value)]) -> Option<String> {
        let entry =
            |(manager, fields): &(&str, Value)| json!({"manager": manager, "operation": "Apply", "fieldsV1": fields});
        let entries = Vec::from_iter(entries.iter().map(entry));
        let meta = json!({"name": "a", "annotations": {SHAPE: shape.to_string()}, "managedFields": entries});
        of_object(Listed { kind: Kind::Service, meta: &serde_json::from_value(meta).unwrap() })
    }

    #[test]
    fn a_secret_that_was_applied_as_text_has_its_keys() {
        let meta = json!({"managedFields": [{"fieldsV1": {"f:stringData": {".": {}, "f:password": {}}}}]});
        assert_eq!(data_keys(&serde_json::from_value(meta).unwrap()), ["password"]);
    }

    #[test]
    fn a_controller_may_add_fields_but_not_take_ours() {
        let shape = json!({"spec": {"ports": [{"port": 0, "name": 0}, {"port": 0, "name": 0}]}});
        let port = json!({".": {}, "f:port": {}, "f:name": {}});
        let ours = |second: Value| (MANAGER, json!({"f:spec": {"f:ports": {"k:1": port, "k:2": second}}}));
        let added = json!({"f:spec": {"f:externalIPs": {}}});
        assert_eq!(drift(&shape, &[ours(port.clone()), ("balancer", added.clone())]), None);
        assert_eq!(
            drift(&shape, &[ours(port.clone()), ("kubectl-edit", added)]).unwrap(),
            "spec.externalIPs of Service/a was changed by kubectl-edit"
        );

        let unnamed = || ours(json!({".": {}, "f:port": {}}));
        let renamed = json!({"f:spec": {"f:ports": {"k:2": {"f:name": {}}}}});
        assert_eq!(
            drift(&shape, &[unnamed(), ("mesh", renamed)]).unwrap(),
            "spec.ports.name of Service/a was changed by mesh"
        );
        assert_eq!(drift(&shape, &[unnamed()]).unwrap(), "a field of Service/a was removed");
    }
}

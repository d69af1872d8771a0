//! Telling that someone else changed an object, and undoing that.
//!
//! The server records who set each field, which shows changed and added ones. A removed field leaves no such
//! trace, so each object carries the shape that we gave it: its keys, without their values.

use octo_core::Result;
use serde_json::{Value, json};

use crate::api::{Api, Kind, MANAGER};
use crate::json::{Json, merge, tidy};
use crate::manifest::reference;
use crate::names::{HOSTS, PARTS};
use crate::snapshot::Snapshot;

/// The field manager of what `stop` changes.
pub(crate) const STOPPER: &str = "octocompose-stop";
const SHAPE: &str = "octocompose.dev/shape";
const CONTENT: [&str; 3] = ["spec", "data", "binaryData"];

/// How the workload, or an object that it needs, differs from what was applied.
pub(crate) fn of_workload(workload: &Value, snapshot: &Snapshot) -> Option<String> {
    let of_part = |part: &str| {
        let (kind, name) = part.split_once('/')?;
        let kind = Kind::named(kind).filter(|kind| snapshot.require(*kind).is_ok())?;
        snapshot.named(kind, name).map_or_else(|| Some(format!("{part} was deleted")), of_object)
    };
    let moved = || moved_host(workload, snapshot).map(|host| format!("`{host}` has a new address"));
    of_object(workload).or_else(|| workload.annotation(PARTS).split(' ').find_map(of_part)).or_else(moved)
}

pub(crate) fn of_object(object: &Value) -> Option<String> {
    if let Some((entry, fields)) = managers(object).find_map(|entry| Some((entry, foreign_fields(entry)?))) {
        return Some(format!(
            "{} of {} was changed by {}",
            first_path(&fields),
            reference(object),
            entry["manager"].text()
        ));
    }
    let shape = serde_json::from_str::<Value>(object.annotation(SHAPE)).ok();
    let is_whole = shape.is_some_and(|shape| {
        if !Kind::of(object).is_listed_briefly() {
            return has_shape(object, &shape);
        }
        let present = data_keys(object);
        let wanted = CONTENT.iter().filter_map(|field| shape[field].as_object()).flat_map(|keys| keys.keys());
        wanted.into_iter().all(|key| present.contains(key))
    });
    (!is_whole).then(|| format!("a field of {} was removed", reference(object)))
}

/// A host name in the workload's pods that no longer leads to its Service.
pub(crate) fn moved_host<'a>(workload: &'a Value, snapshot: &Snapshot) -> Option<&'a str> {
    let aliases = workload["spec"]["template"]["spec"]["hostAliases"].items().iter();
    aliases.filter(|_| Kind::of(workload) != Kind::Job).find_map(|alias| {
        let names: Vec<&str> = alias["hostnames"].items().iter().map(Json::text).collect();
        let service =
            snapshot.all(Kind::Service).iter().find(|service| service.annotation(HOSTS) == names.join(" "))?;
        names.first().copied().filter(|_| service["spec"]["clusterIP"] != alias["ip"])
    })
}

/// The keys of a ConfigMap or Secret, told from its metadata alone.
pub(crate) fn data_keys(object: &Value) -> Vec<String> {
    let sets = managers(object).flat_map(|entry| ["f:data", "f:binaryData"].map(|field| &entry["fieldsV1"][field]));
    let keys = sets.filter_map(Value::as_object).flat_map(|set| set.keys()).filter_map(|key| key.strip_prefix("f:"));
    keys.map(str::to_owned).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// When we last changed the object.
pub(crate) fn applied_at(object: &Value) -> Option<jiff::Timestamp> {
    managers(object).find(|entry| is_ours(entry)).and_then(|entry| entry["time"].time())
}

/// Applies `wanted` so that nothing is left of others' changes to `live`.
pub(crate) async fn overwrite(api: &Api, wanted: &Value, live: Option<&Value>) -> Result<Value> {
    if let Some(managers) = live.and_then(taken_over) {
        // Without its shape the object counts as changed until the apply below has happened.
        let patch = json!({"metadata": {"managedFields": managers, "annotations": {SHAPE: null}}});
        crate::api::unless(&[404], api.patch(Kind::of(wanted), wanted.name(), MANAGER, &patch).await)?;
    }
    let mut wanted = wanted.clone();
    let shape = CONTENT.iter().filter_map(|field| Some(((*field).to_owned(), shape(wanted.get(field)?)?)));
    wanted["metadata"]["annotations"][SHAPE] = Value::Object(shape.collect()).to_string().into();
    Ok(api.apply(&wanted).await?)
}

/// The record of managers with others' fields made ours, since an apply removes only fields that were ours.
fn taken_over(live: &Value) -> Option<Vec<Value>> {
    let mut ours = managers(live).find(|entry| is_ours(entry)).cloned().unwrap_or_else(|| {
        let version = Kind::of(live).version();
        json!({"manager": MANAGER, "operation": "Apply", "apiVersion": version, "fieldsType": "FieldsV1"})
    });
    let (mut kept, mut took) = (vec![], false);
    for entry in managers(live).filter(|entry| !is_ours(entry)) {
        match foreign_fields(entry).or((entry["manager"] == STOPPER).then(|| entry["fieldsV1"].clone())) {
            Some(fields) => {
                merge(&mut ours["fieldsV1"], &fields);
                took = true;
            }
            None => kept.push(entry.clone()),
        }
    }
    took.then(|| [vec![ours], kept].concat())
}

fn managers(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["managedFields"].items().iter()
}

fn is_ours(entry: &Value) -> bool {
    entry["manager"] == MANAGER && entry["operation"] == "Apply"
}

/// The content that this manager set, unless it is one of ours, or it only scaled or restarted the workload.
fn foreign_fields(entry: &Value) -> Option<Value> {
    if entry["manager"].text().starts_with(MANAGER) || !entry["subresource"].is_null() {
        return None;
    }
    let set = entry["fieldsV1"].as_object()?.iter().filter(|(key, _)| CONTENT.contains(&key.trim_start_matches("f:")));
    let fields = Value::Object(set.map(|(key, set)| (key.clone(), set.clone())).collect());
    let mut leaves = Some(marked(&fields)).filter(Value::is_object)?;
    if let Some(notes) = leaves.pointer_mut("/f:spec/f:template/f:metadata/f:annotations") {
        merge(notes, &json!({".": null, "f:kubectl.kubernetes.io/restartedAt": null}));
    }
    tidy(leaves).as_object().is_some_and(|rest| !rest.is_empty()).then_some(fields)
}

/// A set of fields with `true` at its leaves.
fn marked(fields: &Value) -> Value {
    match fields.as_object().filter(|inner| !inner.is_empty()) {
        Some(inner) => Value::Object(inner.iter().map(|(key, set)| (key.clone(), marked(set))).collect()),
        None if fields.is_object() => true.into(),
        None => Value::Null,
    }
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

/// Admission may add items to a list and reorder it, so each wanted item is looked for anywhere in it.
fn has_shape(live: &Value, shape: &Value) -> bool {
    match shape {
        Value::Object(fields) => fields.iter().all(|(key, inner)| has_shape(&live[key], inner)),
        Value::Array(items) => {
            let live = live.items();
            live.len() >= items.len() && items.iter().all(|inner| live.iter().any(|item| has_shape(item, inner)))
        }
        _ => !live.is_null(),
    }
}

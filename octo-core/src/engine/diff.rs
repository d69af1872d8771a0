//! What differs between two configurations, field by field.

use serde_json::Value as Json;

use super::FieldChange;
use super::revision::{Content, Entry};
use crate::model::Map;
use crate::{deferred, text};

/// The values that differ. Lists of plain values count as one.
pub(super) fn between(old: &Json, new: &Json) -> Vec<FieldChange> {
    let (mut before, mut after) = (Map::new(), Map::new());
    flatten(old, String::new(), &mut before);
    flatten(new, String::new(), &mut after);
    let paths: std::collections::BTreeSet<&String> = before.keys().chain(after.keys()).collect();
    let change = |path: &String| {
        let shown = |side: &Map<String>| side.get(path).map(|value| deferred::masked(value));
        (before.get(path) != after.get(path)).then(|| FieldChange {
            path: path.clone(),
            old: shown(&before),
            new: shown(&after),
        })
    };
    paths.into_iter().filter_map(change).collect()
}

fn flatten(value: &Json, path: String, leaves: &mut Map<String>) {
    let below = |key: &dyn std::fmt::Display| if path.is_empty() { key.to_string() } else { format!("{path}.{key}") };
    match value {
        Json::Object(fields) => fields.iter().for_each(|(key, value)| flatten(value, below(key), leaves)),
        Json::Array(items) if items.iter().any(Json::is_object) => {
            items.iter().enumerate().for_each(|(index, item)| flatten(item, below(&index), leaves))
        }
        Json::Null => {}
        Json::String(text) => drop(leaves.insert(path, text.clone())),
        other => drop(leaves.insert(path, other.to_string())),
    }
}

/// What differs between two versions of a service, with what was pinned for them.
pub(super) fn of_entries(old: &Entry, new: &Entry) -> Vec<FieldChange> {
    let mut changes = between(&pinned_form(old), &pinned_form(new));
    for (key, fingerprint) in &new.secrets {
        if old.secrets.get(key).is_some_and(|before| before != fingerprint) {
            let (old, new) = (Some(deferred::MASK.to_owned()), Some(format!("{} (another value)", deferred::MASK)));
            changes.push(FieldChange { path: format!("secret.{}", key.trim_start_matches('$')), old, new });
        }
    }
    changes
}

fn pinned_form(entry: &Entry) -> Json {
    let short = |hash: &str| hash.trim_start_matches("sha256:").chars().take(12).collect::<String>();
    let content = entry.files.iter().filter_map(|file| {
        let hash = match &file.content {
            Content::Text(content) => text::sha256(content),
            Content::Bytes(content) => text::sha256(content),
            Content::Secret | Content::External(_) => return None,
        };
        Some((file.reference.source.clone(), short(&hash)))
    });
    let inputs = entry.inputs.iter().map(|(path, hash)| (path.clone(), short(hash)));
    let mut form = serde_json::to_value(&entry.service).unwrap_or_default();
    form["content"] = serde_json::json!(content.chain(inputs).collect::<Map<String>>());
    form["image_id"] = entry.prepared.image_id.as_deref().map(short).into();
    form["program"] = entry.program.as_ref().map(|program| short(&program.sha256)).into();
    form["volume"] = serde_json::json!(entry.volumes);
    form["network"] = serde_json::json!(entry.networks);
    form["joined"] = serde_json::json!(entry.joined);
    form
}

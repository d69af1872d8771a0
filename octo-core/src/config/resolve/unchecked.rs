//! The merged files, each key read by itself: for showing a stack that doesn't resolve as a whole.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::{Value as Json, json};

use super::{context, select};
use crate::Error;
use crate::config::Loaded;
use crate::config::keys::{CONFIG, Kind, ROOT, SERVICE};
use crate::config::limits::Reports;
use crate::config::template::{Context, Scope};
use crate::config::tree::{Data, Node, Style, plain_value};
use crate::config::typed::Reader;
use crate::model::Map;
use crate::operator::Placement;

/// All services and resources.
pub(in crate::config) struct Unchecked {
    pub document: Json,
    /// Those of its paths that were written as relative ones.
    pub relative: BTreeSet<PathBuf>,
    /// Of the values that can't be read, and stay as they are written.
    pub errors: Vec<Error>,
}

pub(in crate::config) fn unchecked(loaded: &Loaded, placements: &Map<Placement>) -> Unchecked {
    let mut errors = vec![];
    let (slots, _) = select::place_services(loaded, placements, &Map::new(), &mut Reports::default());
    let context = context(loaded, slots, placements);
    let mut document = json!({"name": loaded.name, "services": {}});
    for section in ["networks", "volumes", "secrets", "configs"] {
        for (key, node) in loaded.merged.tree.entries_at(&[section]) {
            let kind = if section == "configs" { &CONFIG } else { ROOT.at(&[section, key]) };
            document[section][key] = record(&context, Scope::default(), node, kind, &mut errors);
        }
    }
    for (index, slot) in context.services.iter().enumerate() {
        let mut service = record(&context, Scope::of(index), &slot.node, &SERVICE, &mut errors);
        if service.get("networks").is_none() && service.get("network_mode").is_none() {
            service["networks"] = json!({"default": null});
        }
        if service["networks"].get("default").is_some() && document["networks"].get("default").is_none() {
            document["networks"]["default"] = json!({});
        }
        if let Some(Json::Object(build)) = service.get_mut("build").filter(|it| it.get("dockerfile_inline").is_none()) {
            build.entry("dockerfile").or_insert(json!("Dockerfile"));
        }
        document["services"][slot.name] = service;
    }
    for section in ["networks", "volumes", "secrets", "configs"] {
        for (key, resource) in document.get_mut(section).and_then(Json::as_object_mut).into_iter().flatten() {
            if resource.get("name").is_none() {
                let is_external = resource["external"] == true;
                resource["name"] = json!(if is_external { key.clone() } else { format!("{}_{key}", loaded.name) });
            }
        }
    }
    Unchecked { document, relative: context.relative.take(), errors }
}

fn record(context: &Context<'_>, scope: Scope, node: &Node, kind: &Kind, errors: &mut Vec<Error>) -> Json {
    let field = |(key, value): (&str, &Node)| {
        let mut reports = Reports::default();
        let read = Reader::new(context, scope, &mut reports).field(node, kind, key);
        // A variable may stand for several words, or for any part of a short form.
        let is_certain =
            reports.errors.is_empty() && !(context.merged.source.keeps_variables && may_differ(key, value));
        errors.extend(reports.errors);
        (key.to_owned(), read.filter(|_| is_certain).unwrap_or_else(|| verbatim(value)))
    };
    Json::Object(node.entries().map(field).collect())
}

/// Whether the long form of `node` may depend on a variable's value.
fn may_differ(key: &str, node: &Node) -> bool {
    let is_command = ["command", "entrypoint"].contains(&key);
    let has_path = ["build", "env_file", "file", "label_file", "volumes"].contains(&key);
    is_command || (has_path && verbatim(node).to_string().contains("\"$"))
}

/// `node` as it stands in the tree.
pub(in crate::config) fn verbatim(node: &Node) -> Json {
    match &node.data {
        Data::Null => Json::Null,
        Data::Scalar(text, Style::Plain) => plain_value(text),
        Data::Scalar(text, _) => json!(**text),
        Data::List(_) => node.items().map(verbatim).collect(),
        Data::Map(_) => node.entries().map(|(key, item)| (key, verbatim(item))).collect(),
    }
}

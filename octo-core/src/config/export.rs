//! The merged files as one file again, with their variables substituted and their templates kept.

use serde_json::Value as Json;

use super::tree::{Data, Node, Style, Tag, plain_value};
use super::variables::{BRACE, action_length};
use super::{Loaded, resolve};
use crate::model::Map;
use crate::operator::Placement;

impl Loaded {
    /// That file. Each service has its operator's own keys merged in. Paths are as they were written.
    pub(crate) fn export(&self, placements: &Map<Placement>) -> Json {
        let mut file = written(&self.merged.tree);
        file["services"] = resolve::placed(self, placements).map(|(name, node)| (name, written(&node))).collect();
        file
    }

    /// The source of the config template at `path`, as the value of a key.
    pub(crate) fn template_at(&self, path: &std::path::Path) -> Option<String> {
        let attachment = self.merged.attachments.get(path)?.as_ref().ok()?.as_ref()?;
        Some(template(&attachment.text))
    }
}

pub(super) fn written(node: &Node) -> Json {
    match &node.data {
        Data::Null => Json::Null,
        Data::Scalar(text, Style::Template) => template(text).into(),
        // `010` and `1.10` would come back as other text.
        Data::Scalar(text, Style::Plain)
            if let value @ (Json::Bool(_) | Json::Number(_)) = plain_value(text)
                && value.to_string().as_str() == &**text =>
        {
            value
        }
        Data::Scalar(text, _) => literal(text).into(),
        Data::List(_) => node.items().map(written).collect(),
        Data::Map(_) if node.entries().any(|(_, item)| item.tag == Tag::Unsplit) => {
            node.entries().map(|(key, item)| list_item(key, item)).collect()
        }
        Data::Map(_) => node.entries().map(|(key, item)| (key, written(item))).collect(),
    }
}

/// An entry of a mapping that was a list, and has keys that are known only once they are rendered.
fn list_item(key: &str, item: &Node) -> Json {
    match written(item) {
        whole if item.tag == Tag::Unsplit => whole,
        Json::Null => key.into(),
        Json::String(text) => format!("{key}={text}").into(),
        value => format!("{key}={value}").into(),
    }
}

/// What a file must say to mean exactly `text`.
pub(crate) fn literal(text: &str) -> String {
    text.replace('$', "$$").replace("{{", r#"{{"{{"}}"#)
}

/// `json` with each string made [`literal`].
pub(crate) fn literally(json: Json) -> Json {
    match json {
        Json::String(text) => literal(&text).into(),
        Json::Array(items) => items.into_iter().map(literally).collect(),
        Json::Object(fields) => fields.into_iter().map(|(key, value)| (key, literally(value))).collect(),
        other => other,
    }
}

/// What a file must say to mean the template `text`. Variables aren't substituted in its actions.
fn template(text: &str) -> String {
    map_outside_actions(text, |plain| plain.replace('$', "$$").replace(BRACE, r#"{{"{"}}"#))
}

pub(crate) fn replace_outside_actions(template: &str, from: &str, to: &str) -> String {
    map_outside_actions(template, |plain| plain.replace(from, to))
}

fn map_outside_actions(mut text: &str, change: impl Fn(&str) -> String) -> String {
    let mut out = String::new();
    while !text.is_empty() {
        let (plain, rest) = text.split_at(text.find("{{").unwrap_or(text.len()));
        let (action, rest) = rest.split_at(if rest.is_empty() { 0 } else { action_length(rest) });
        out += &change(plain);
        out += action;
        text = rest;
    }
    out
}

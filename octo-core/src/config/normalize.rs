//! Checks one file's tree against the table of keys, and writes out the forms that must agree before files can merge.

use std::sync::Arc;

use super::files::Files;
use super::keys::{Kind, Shape};
use super::limits::Reports;
use super::merge::merge;
use super::tree::{Data, Entries, Node, Style, Tag};
use super::variables::unescape;
use crate::text::{is_name, nearest};

pub(super) struct Normalizer<'a> {
    pub files: &'a Files,
    pub reports: &'a mut Reports,
}

pub(super) const NAME_RULE: &str = "use up to 128 letters, digits, `_`, `.` and `-`, and begin with a letter or digit";

impl Normalizer<'_> {
    /// `key` is what `node` stands under, for messages.
    pub fn run(&mut self, node: &mut Node, kind: &Kind, key: &str) {
        if node.is_null() || node.tag == Tag::Reset || node.tag == Tag::Unsplit || self.reports.is_full() {
            return;
        }
        match (kind, &node.data) {
            (Kind::Sensitive(inner) | Kind::Later(inner), _) => self.run(node, inner, key),
            (Kind::Lift(field, inner), data) => {
                if matches!(data, Data::Scalar(..)) {
                    node.data = Node::map([(*field, Node::new(node.data.clone(), node.at))], node.at).data;
                }
                self.run(node, inner, key);
            }
            (Kind::Shaped(shape, _), _) => self.shaped(node, *shape, kind, key),
            (Kind::Service, Data::Map(_)) => self.service(node, kind),
            (Kind::Any | Kind::Raw, _) => {}
            (Kind::Record(_) | Kind::Named(_) | Kind::Table(_) | Kind::Pairs | Kind::Hosts, Data::Map(_)) => {
                self.entries(node, kind);
            }
            (Kind::Pairs, Data::List(_)) => self.pairs(node, key),
            (Kind::Hosts, Data::List(_)) => self.hosts(node, key),
            (Kind::List(item), Data::List(_)) => self.items(node, item, key),
            (Kind::Args | Kind::Command, Data::List(_)) => self.items(node, &Kind::Text, key),
            (Kind::List(_) | Kind::Args, Data::Scalar(..)) => {
                node.data = Data::List(Arc::new(vec![Node::new(node.data.clone(), node.at)]));
                self.run(node, kind, key);
            }
            (Kind::List(_) | Kind::Args, _) => self.mismatch(node, key, "a list"),
            (Kind::Pairs | Kind::Hosts, _) => self.mismatch(node, key, "a mapping, or a list of NAME=VALUE"),
            (Kind::Record(_) | Kind::Named(_) | Kind::Table(_) | Kind::Service, _) => {
                self.mismatch(node, key, "a mapping");
            }
            (_, Data::Scalar(..)) => {}
            _ => self.mismatch(node, key, "a single value"),
        }
    }

    fn mismatch(&mut self, node: &mut Node, key: &str, wanted: &str) {
        let error = self.files.error(node.at, format!("`{key}` takes {wanted} here, not {}", node.describe()));
        let quote = node.is_map() && wanted == "a single value";
        self.reports.error(if quote { error.with_hint("text that holds `: ` needs quotes") } else { error });
        node.data = Data::Null;
    }

    fn items(&mut self, node: &mut Node, kind: &Kind, key: &str) {
        if let Data::List(items) = &mut node.data {
            for item in Arc::make_mut(items) {
                if item.is_null() && item.tag != Tag::Reset {
                    let error = self.files.error(item.at, format!("an item of `{key}` is empty"));
                    self.reports.error(error.with_hint("remove it, or put it in quotes if it is text"));
                }
                self.run(item, kind, key);
            }
        }
    }

    fn entries(&mut self, node: &mut Node, kind: &Kind) {
        node.entries_mut().retain(|key, value| {
            let Some(field) = kind.field(key) else {
                if !key.starts_with("x-") && !self.reports.is_full() {
                    self.unknown(key, value, kind);
                }
                return false;
            };
            if matches!(kind.core(), Kind::Named(_)) && !is_name(key) && value.tag != Tag::Unsplit {
                let error = self.files.error(value.at, format!("`{}` is not a valid name", super::brief(key)));
                self.reports.error(error.with_hint(NAME_RULE));
                return false;
            }
            self.run(value, field, key);
            true
        });
    }

    fn unknown(&mut self, key: &str, value: &Node, kind: &Kind) {
        let Kind::Record(fields) = kind.core() else { return };
        let names = || fields.iter().map(|(name, _)| *name);
        let extension = kind.field("octocompose").filter(|own| own.field(key).is_some());
        let hint = match nearest(key, names()) {
            _ if extension.is_some() => "it belongs under `octocompose`".to_owned(),
            Some(known) => format!("did you mean `{known}`?"),
            None if fields.len() <= 16 => format!("the keys here are: {}", names().collect::<Vec<_>>().join(", ")),
            None => "a key of your own must begin with `x-`".to_owned(),
        };
        self.reports.error(self.files.error(value.at, format!("unknown key `{}`", super::brief(key))).with_hint(hint));
    }

    fn shaped(&mut self, node: &mut Node, shape: Shape, kind: &Kind, key: &str) {
        let at = node.at;
        match (shape, &node.data) {
            // These short forms may be templates, so they are read once they are rendered.
            (Shape::Port | Shape::Mount | Shape::Device | Shape::Ulimit, Data::Scalar(..))
            | (Shape::Gpus | Shape::HealthTest | Shape::Generate, Data::Scalar(..)) => return,
            (Shape::Pools, Data::Scalar(..)) => return self.mismatch(node, key, "a list"),
            (Shape::Open, Data::Map(_)) => return self.entries(node, kind),
            (Shape::Names, Data::List(_)) => self.names(node, key, &|item| Node::new(Data::Null, item.at)),
            (Shape::Dependencies, Data::List(_)) => self.names(node, key, &|item| {
                let defaults = [("condition", "service_started"), ("required", "true")];
                Node::map(defaults.map(|(key, text)| (key, Node::scalar(text, Style::Plain, item.at))), item.at)
            }),
            (Shape::Resource | Shape::Secret, Data::Map(_)) => {
                if let Some(external) = node.get("external").filter(|external| external.is_map()).cloned() {
                    node.entries_mut().extend(external.get("name").map(|name| ("name".into(), name.clone())));
                    node.insert("external", Node::scalar("true", Style::Plain, external.at));
                }
                if shape == Shape::Secret && node.entry("generate").is_some_and(Node::is_null) {
                    node.insert("generate", Node::map([], at));
                }
            }
            (Shape::Repos, Data::Map(_)) => {
                for plural in ["services", "tools", "operators", "files"] {
                    if let Some(section) = node.remove(&plural[..plural.len() - 1]) {
                        merge(node, Node::map([(plural, section)], at), &Kind::Any);
                    }
                }
            }
            _ => {}
        }
        self.run(node, kind.core(), key);
    }

    /// Turns a list of scalars into a mapping. `entry` gives `None` where the key is a template.
    fn keyed(&mut self, node: &mut Node, key: &str, entry: impl Fn(&Node, &str) -> Option<(String, Node)>) {
        self.items(node, &Kind::Text, key);
        let mut entries = Entries::new();
        for (item, text) in node.items().filter_map(|item| Some((item, item.text()?))) {
            let (name, value) =
                entry(item, text).unwrap_or_else(|| (text.to_owned(), Node { tag: Tag::Unsplit, ..item.clone() }));
            entries.insert(name.into(), value);
        }
        node.data = Data::Map(Arc::new(entries));
    }

    fn names(&mut self, node: &mut Node, key: &str, value: &dyn Fn(&Node) -> Node) {
        self.keyed(node, key, |item, text| (!is_template(item)).then(|| (text.to_owned(), value(item))));
    }

    fn pairs(&mut self, node: &mut Node, key: &str) {
        self.keyed(node, key, |item, text| split(item, text, &['=']));
    }

    fn hosts(&mut self, node: &mut Node, key: &str) {
        self.items(node, &Kind::Text, key);
        let mut hosts = Node::map([], node.at);
        for (item, text) in node.items().filter_map(|item| Some((item, item.text()?))) {
            let separator = if text.contains('=') { '=' } else { ':' };
            let (name, addresses) = match split(item, text, &[separator]) {
                Some((name, address)) => (name, Node::list(vec![address], item.at)),
                None => (text.to_owned(), Node { tag: Tag::Unsplit, ..item.clone() }),
            };
            merge(&mut hosts, Node::map([(name.as_str(), addresses)], item.at), &Kind::Hosts);
        }
        node.data = hosts.data;
    }

    /// Also rewrites the other spellings of a service's keys to Compose's.
    fn service(&mut self, node: &mut Node, kind: &Kind) {
        for key in ["replicas", "depends", "enabled", "disabled"] {
            if let Some(value) = node.get_mut("octocompose").and_then(|own| own.remove(key)) {
                node.insert(key, value);
            }
        }
        self.entries(node, kind);
        if let Some(count) = node.remove("replicas") {
            node.insert("scale", count);
        }
        for item in node.remove("depends").iter().flat_map(Node::items) {
            let Some(name) = item.get("service") else {
                self.reports.error(self.files.error(item.at, "an item of `depends` needs `service`"));
                continue;
            };
            let condition = item.get("condition").map(|condition| ("condition", condition.clone()));
            let value = match is_template(name) {
                true => Node { tag: Tag::Unsplit, ..name.clone() },
                false => Node::map(condition, item.at),
            };
            let dependency = Node::map([(name.text().unwrap_or_default(), value)], item.at);
            merge(node, Node::map([("depends_on", dependency)], item.at), kind);
        }
    }
}

fn is_template(node: &Node) -> bool {
    matches!(node.data, Data::Scalar(_, Style::Template))
}

/// The name and value of `NAME=VALUE`, unless the name is a template.
fn split(item: &Node, text: &str, separators: &[char]) -> Option<(String, Node)> {
    let (name, value) = text.split_once(separators).map_or((text, None), |(name, value)| (name, Some(value)));
    if (is_template(item) && name.contains("{{")) || crate::deferred::is_deferred(name) {
        return None;
    }
    let style = if is_template(item) { Style::Template } else { Style::Text };
    Some((unescape(name), Node::new(value.map_or(Data::Null, |value| Data::Scalar(value.into(), style)), item.at)))
}

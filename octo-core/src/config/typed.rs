//! Renders a merged tree and gives each value its type: the JSON that the model is read from.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use serde_json::{Map as Object, Value as Json, json};

use super::keys::{Kind, Shape};
use super::limits::Reports;
use super::template::{Context, Scope};
use super::tree::{At, Data, Node, Style, Tag, plain_value};
use super::{brief, confine, words};
use crate::model::{ByteSize, Span};
use crate::text::{boolean, suggest};
use crate::{Error, Result, deferred};

/// Reads values for one scope. A value that is wrong is reported and left out.
pub(super) struct Reader<'r, 'a> {
    pub context: &'r Context<'a>,
    pub scope: Scope,
    pub reports: &'r mut Reports,
    /// Text made from a secret may stand here.
    pub sensitive: bool,
}

/// A whole number as YAML spells it.
fn integer(text: &str) -> Option<i64> {
    let digits = text.replace('_', "");
    match digits.split_at_checked(2) {
        Some(("0x", rest)) => i64::from_str_radix(rest, 16).ok(),
        Some(("0o", rest)) => i64::from_str_radix(rest, 8).ok(),
        _ => digits.parse().ok(),
    }
}

impl<'r, 'a> Reader<'r, 'a> {
    pub fn new(context: &'r Context<'a>, scope: Scope, reports: &'r mut Reports) -> Self {
        Self { context, scope, reports, sensitive: false }
    }

    /// The value at `path` under `node`, or the default.
    pub fn typed_at<T: DeserializeOwned + Default>(&mut self, node: &Node, kind: &'static Kind, path: &[&str]) -> T {
        let key = path.last().copied().unwrap_or_default();
        node.find(path).map(|node| self.typed(node, kind.at(path), key)).unwrap_or_default()
    }

    pub fn typed<T: DeserializeOwned + Default>(&mut self, node: &Node, kind: &Kind, key: &str) -> T {
        let json = self.read(node, kind, key);
        json.and_then(|json| self.keep(node.at, serde_json::from_value(json).map_err(Error::config)))
            .unwrap_or_default()
    }

    /// The value under `key` of a record.
    pub fn field(&mut self, node: &Node, kind: &Kind, key: &str) -> Option<Json> {
        self.read(node.get(key)?, kind.field(key)?, key)
    }

    pub fn keep<T>(&mut self, at: At, result: Result<T>) -> Option<T> {
        self.reports.keep(result.map_err(|error| self.context.merged.files.locate(at, error)))
    }

    /// A scalar's rendered text.
    pub fn text(&mut self, node: &Node, key: &str) -> Option<String> {
        let text =
            self.context.text(node, self.scope).and_then(|text| match !self.sensitive && deferred::is_secret(&text) {
                true => Err(Error::config(format!("`{}` can't hold text that is made from a secret", brief(key)))
                    .with_hint("secrets may stand in environment values, arguments, file content and relation data")),
                false => Ok(text),
            });
        self.keep(node.at, text)
    }

    /// As [`Reader::text`], for a value that is needed now.
    pub fn known(&mut self, node: &Node, key: &str) -> Option<String> {
        let text = self.text(node, key)?;
        if deferred::is_deferred(&text) {
            let error =
                Error::config(format!("`{}` can't hold a value that is known only when a replica starts", brief(key)));
            return self.keep(node.at, Err(error.with_hint("it must be the same for all replicas")));
        }
        Some(text)
    }

    /// `key` is what `node` stands under, for messages.
    pub fn read(&mut self, node: &Node, kind: &Kind, key: &str) -> Option<Json> {
        if self.reports.is_full() || (self.context.budget.is_spent() && !self.reports.errors.is_empty()) {
            return None;
        }
        match (kind, &node.data) {
            (Kind::Any | Kind::Raw, Data::Null) => Some(Json::Null),
            (_, Data::Null) => None,
            (Kind::Sensitive(inner), _) => {
                let outer = std::mem::replace(&mut self.sensitive, true);
                let json = self.read(node, inner, key);
                self.sensitive = outer;
                json
            }
            (Kind::Later(inner) | Kind::Lift(_, inner), _) => self.read(node, inner, key),
            (Kind::Shaped(shape, _), _) => self.shaped(node, *shape, kind, key),
            (Kind::Any, Data::Scalar(text, Style::Plain)) if !deferred::is_deferred(text) => {
                self.text(node, key).map(|text| plain_value(&text))
            }
            (Kind::Text | Kind::Any | Kind::Raw, Data::Scalar(..)) => self.text(node, key).map(Json::from),
            (Kind::Command, Data::Scalar(..)) => self.command(node, key),
            (_, Data::Scalar(..)) => {
                let text = self.known(node, key)?;
                self.keep(node.at, self.scalar(&text, kind, key, node.at))
            }
            (Kind::List(item), Data::List(_)) => Some(self.list(node, item, key)),
            (Kind::Any | Kind::Raw, Data::List(_)) => {
                Some(node.items().filter_map(|item| self.read(item, kind, key)).collect())
            }
            (_, Data::List(_)) => Some(node.items().filter_map(|item| self.read(item, &Kind::Text, key)).collect()),
            (Kind::Pairs, Data::Map(_)) => {
                let pairs = self.pairs(node, key).into_iter();
                Some(pairs.map(|(name, value, _)| (name, value.unwrap_or_default())).collect())
            }
            (Kind::Hosts, Data::Map(_)) => Some(self.hosts(node, key)),
            (_, Data::Map(_)) => Some(Json::Object(self.entries(node, kind))),
        }
    }

    pub fn scalar(&self, text: &str, kind: &Kind, key: &str, at: At) -> Result<Json> {
        let wrong = |wanted: &str| Error::config(format!("`{key}` takes {wanted}, not `{}`", brief(text)));
        let short = |error: Error, wanted| wrong(wanted).with_hint(error.hint().unwrap_or_default());
        Ok(match kind {
            Kind::Bool => boolean(text).ok_or_else(|| wrong("true or false"))?.into(),
            Kind::Int(least, most) => match integer(text) {
                Some(number) if (*least..=*most).contains(&number) => number.into(),
                Some(_) if *most < i64::MAX => return Err(wrong(&format!("a number from {least} to {most}"))),
                Some(_) => return Err(wrong(&format!("a number from {least} up"))),
                None => return Err(wrong("a whole number")),
            },
            Kind::Float => {
                let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
                number.ok_or_else(|| wrong("a number"))?.into()
            }
            Kind::Span => text.parse::<Span>().map(|_| text).map_err(|error| short(error, "a duration"))?.into(),
            Kind::Size => text.parse::<ByteSize>().map(|_| text).map_err(|error| short(error, "a size"))?.into(),
            Kind::Word(words) if !words.contains(&text) => {
                let error = Error::config(format!("`{}` is not a value of `{key}`", brief(text)));
                let known = words.iter().copied().find(|word| word.eq_ignore_ascii_case(text));
                known.ok_or_else(|| error.with_hint(suggest(text, words.iter().copied())))?.into()
            }
            Kind::Path => self.path(at, text)?.into(),
            Kind::Url => self.context.merged.files.location(at, text)?.as_text().into(),
            _ => text.into(),
        })
    }

    /// The absolute path of this host that `text` means at `at`.
    pub fn path(&self, at: At, text: &str) -> Result<String> {
        let merged = self.context.merged;
        if merged.source.confined {
            return Err(confine::refused("name a file or folder of the host"));
        }
        let is_repo_file = self.context.repo_files.borrow().values().any(|(path, _)| path.as_os_str() == text);
        let path = if is_repo_file { text.into() } else { merged.files.path(at, text)? };
        if is_repo_file || !text.starts_with(['/', '~']) {
            self.context.relative.borrow_mut().insert(path.clone());
        }
        if text.starts_with('~') {
            self.context.in_home.borrow_mut().insert(path.clone());
        }
        // An absolute path stays as it is written, as in Compose: `..` after a link can't be worked out from text.
        Ok(if text.starts_with('/') { text.to_owned() } else { path.to_string_lossy().into_owned() })
    }

    /// Reports what Compose lets pass: as a warning in a plain Compose file, and as an error elsewhere.
    pub fn tolerate(&mut self, at: At, fault: Error) {
        let files = &self.context.merged.files;
        let fault = files.locate(at, fault);
        if files.of(at).plain { self.reports.warn(fault) } else { self.reports.error(fault) }
    }

    fn command(&mut self, node: &Node, key: &str) -> Option<Json> {
        let line = self.text(node, key)?;
        let (words, cut_at) = self.keep(node.at, words::split(&line))?;
        self.context.note_parts(&line, &words);
        if let Some(mark) = cut_at {
            let fault = Error::config(format!("`{key}` is not run by a shell, so it ends at the unquoted `{mark}`"));
            self.tolerate(node.at, fault.with_hint("write it as sh -c '…', or quote that character"));
        }
        Some(words.into())
    }

    /// The items, each once. Of two that mean the same thing, the later takes the earlier one's position.
    fn list(&mut self, node: &Node, kind: &Kind, key: &str) -> Json {
        let (mut items, mut positions) = (vec![], HashMap::new());
        for node in node.items() {
            let read = match self.read(node, kind, key) {
                Some(Json::Array(several)) => several,
                one => Vec::from_iter(one),
            };
            for item in read {
                match identity(&item, kind, key).map(|same| *positions.entry(same).or_insert(items.len())) {
                    Some(position) if position < items.len() => items[position] = item,
                    _ => items.push(item),
                }
            }
        }
        items.into()
    }

    pub fn entries(&mut self, node: &Node, kind: &Kind) -> Object<String, Json> {
        let mut object = Object::new();
        for (key, value) in node.entries() {
            let Some(field) = kind.field(key).filter(|field| !matches!(field, Kind::Later(_))) else { continue };
            let is_empty = value.is_null() || value.tag == Tag::Unsplit;
            let json = match kind.core() {
                Kind::Named(_) if is_empty => self.read(&Node::map([], value.at), field, key),
                Kind::Table(_) if is_empty && kind.shape() == Some(Shape::Names) => Some(Json::Null),
                _ => self.read(value, field, key),
            };
            // As in Compose, empty text is as good as none: `user: ${OWNER:-}`. A default may well be empty.
            if json.as_ref().is_some_and(|json| json == "") && matches!(field.core(), Kind::Text) && key != "default" {
                continue;
            }
            let name = if value.tag == Tag::Unsplit { self.known(value, "a name") } else { Some(key.to_owned()) };
            object.extend(name.zip(json));
        }
        object
    }

    /// Each name, with its value if it has one.
    pub fn pairs(&mut self, node: &Node, key: &str) -> Vec<(String, Option<String>, At)> {
        let mut pairs = vec![];
        for (name, value) in node.entries() {
            let Some(text) = self.text(value, key) else { continue };
            let (name, text) = match (value.tag, text.split_once('=')) {
                (Tag::Unsplit, Some((name, rest))) => {
                    let rest = rest.to_owned();
                    self.context.note_parts(&text, [&rest]);
                    (name.to_owned(), Some(rest))
                }
                (Tag::Unsplit, None) if text.is_empty() => continue,
                (Tag::Unsplit, None) => (text, None),
                _ if name.is_empty() && value.is_null() => continue,
                _ => (name.to_owned(), (!value.is_null()).then_some(text)),
            };
            if name.is_empty() || name.contains(['=', '\n']) || deferred::is_deferred(&name) {
                let error =
                    Error::config(format!("a name in `{key}` is empty, or holds `=`, a line break or a late value"));
                self.keep::<()>(value.at, Err(error));
                continue;
            }
            pairs.push((name, text, value.at));
        }
        pairs
    }

    fn hosts(&mut self, node: &Node, key: &str) -> Json {
        let mut hosts = std::collections::BTreeSet::new();
        for (name, addresses) in node.entries() {
            let unsplit = (addresses.tag == Tag::Unsplit).then_some(addresses);
            for address in addresses.items().chain(unsplit) {
                let Some(text) = self.known(address, key) else { continue };
                let split = unsplit.and_then(|_| text.split_once('=').or(text.split_once(':')));
                let (name, ip) = split.unwrap_or((name, if unsplit.is_some() { "" } else { &text }));
                if ip.is_empty() || name.is_empty() || name.contains(char::is_control) || ip.contains(char::is_control)
                {
                    self.keep::<()>(address.at, Err(Error::config(format!("an entry of `{key}` is not HOST=ADDRESS"))));
                } else if self
                    .keep(address.at, self.context.budget.spend(1, name.len() * ip.split(',').count()))
                    .is_some()
                {
                    hosts.extend(ip.split(',').map(|ip| format!("{name}={}", ip.trim_matches(['[', ']']))));
                }
            }
        }
        json!(hosts)
    }
}

/// What makes two items of the list `key` the same. What is run may be meant to run twice, and so has nothing.
fn identity(item: &Json, kind: &Kind, key: &str) -> Option<String> {
    Some(match (kind.shape(), key) {
        (Some(Shape::Step), _) | (_, "pre_start" | "post_start" | "pre_stop") => return None,
        (Some(Shape::Port), _) => {
            let host = item["host_ip"].as_str().unwrap_or("0.0.0.0");
            format!("{host} {} {} {}", item["published"], item["target"], item["protocol"])
        }
        (Some(Shape::Mount | Shape::Device), _) => item["target"].to_string(),
        (_, "secrets" | "configs") => {
            let target = item["target"].as_str().or(item["source"].as_str()).unwrap_or_default();
            target.strip_prefix(if key == "secrets" { "/run/secrets/" } else { "/" }).unwrap_or(target).to_owned()
        }
        (_, "tmpfs") => item.as_str()?.split(':').next()?.to_owned(),
        _ => item.to_string(),
    })
}

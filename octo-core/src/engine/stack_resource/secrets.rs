//! The secrets of this machine: their values are in a Secret beside the Stack, which only names them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value as Json, json};

use super::{Beside, Export};
use crate::config::export::{literal, replace_outside_actions};
use crate::engine::repeats::{Repeats, text_of};
use crate::model::Map;
use crate::state::secrets::REPEATED;
use crate::{Result, checks, text};

/// The keys under which a service's text may name a secret.
const COMMANDS_AND_VALUES: [&str; 6] = ["environment", "env", "entrypoint", "command", "args", "test"];

impl Export<'_> {
    /// Makes the secrets that come from this machine keys of one Secret.
    pub(super) async fn secrets(&mut self) -> Result<()> {
        let stack = self.project.stack();
        let name = match stack.octoctl.keys.get("name").and_then(Json::as_str) {
            Some(instance) => format!("{}.{instance}-secrets", stack.name),
            None => format!("{}-secrets", stack.name),
        };
        if let Some(written) = self.spec.get_mut("secrets").and_then(Json::as_object_mut) {
            written.retain(|key, _| stack.secrets.contains_key(key));
        }
        let copies = self.name_repeats();
        let mut data = Map::new();
        for (own, _) in stack.secrets.iter().filter(|(_, secret)| secret.is_callers()) {
            let value = if self.reveal { self.project.secret(own).await? } else { vec![] };
            for key in copies.get(own).into_iter().flatten().chain([own]) {
                self.spec["secrets"][key] = json!({"kubernetes": format!("{name}/{key}")});
                data.insert(key.clone(), STANDARD.encode(&value));
            }
        }
        if !data.is_empty() {
            let what = format!("the keys {}", Vec::from_iter(data.keys().cloned()).join(", "));
            self.beside.insert(name, Beside { what, data });
        }
        Ok(())
    }

    /// Has variables, commands and configs name copies of the secrets whose values they hold. Gives each secret's.
    fn name_repeats(&mut self) -> Map<Vec<String>> {
        let mut naming = Naming { repeats: &self.repeats, copies: Map::new() };
        for (name, service) in self.spec["services"].as_object_mut().into_iter().flatten() {
            naming.visit(service, &format!("services.{name}"), false);
        }
        for (name, config) in self.spec.get_mut("configs").and_then(Json::as_object_mut).into_iter().flatten() {
            config.get_mut("content").into_iter().for_each(|text| naming.name(text, &format!("configs.{name}")));
        }
        naming.copies
    }

    /// An `x-` key that holds a secret's value has done its work where it was merged in.
    pub(super) fn drop_anchors(&mut self) {
        let repeats = self.repeats.as_written();
        let fields = self.spec.as_object_mut().into_iter();
        fields.for_each(|fields| {
            fields.retain(|key, field| !key.starts_with("x-") || repeats.found_in(field).is_empty())
        });
    }
}

struct Naming<'a> {
    repeats: &'a Repeats,
    copies: Map<Vec<String>>,
}

impl Naming<'_> {
    fn visit(&mut self, written: &mut Json, place: &str, may_name: bool) {
        let is_check = written.get("tool").and_then(Json::as_str).is_some_and(|tool| checks::NAMES.contains(&tool));
        match written {
            Json::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.visit(item, &format!("{place}.{index}"), may_name);
                }
            }
            Json::Object(fields) if !is_check => {
                for (key, field) in fields.iter_mut().filter(|(key, _)| may_name || *key != "kubernetes") {
                    let may_name = may_name || COMMANDS_AND_VALUES.contains(&key.as_str());
                    self.visit(field, &format!("{place}.{key}"), may_name);
                }
            }
            scalar if may_name => self.name(scalar, place),
            _ => {}
        }
    }

    /// Each place has a copy of its own. It may have the same word by chance, and then no later Secret has that key,
    /// so it never gets the secret's next value.
    fn name(&mut self, scalar: &mut Json, place: &str) {
        for (name, value) in &self.repeats.0 {
            let Some(written) = text_of(scalar) else { return };
            let copy = format!("{name}.{}{REPEATED}", &text::sha256(place)[..6]);
            let named = replace_outside_actions(&written, &literal(value), &format!("{{{{index .secrets `{copy}`}}}}"));
            if named != written {
                self.copies.entry(name.clone()).or_default().push(copy);
                *scalar = named.into();
            }
        }
    }
}

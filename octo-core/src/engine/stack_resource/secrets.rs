//! The secrets of this machine: their values are in a Secret beside the Stack, which only names them.

use std::collections::BTreeSet;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value as Json, json};

use super::{Beside, Export};
use crate::config::export::{literal, replace_outside_actions};
use crate::engine::repeats::Repeats;
use crate::model::{Map, Secret};
use crate::state::secrets::REPEATED;
use crate::{Result, checks};

/// The keys under which a service's text may name a secret.
const COMMANDS_AND_VALUES: [&str; 6] = ["environment", "env", "entrypoint", "command", "args", "test"];

impl Export<'_> {
    /// Makes the secrets that come from this machine keys of one Secret.
    pub(super) async fn secrets(&mut self) -> Result<()> {
        let stack = self.project.stack();
        let name = format!("{}-secrets", stack.name);
        if let Some(written) = self.spec.get_mut("secrets").and_then(Json::as_object_mut) {
            written.retain(|key, _| stack.secrets.contains_key(key));
        }
        let repeated = self.name_repeats();
        let mut data = Map::new();
        for (key, _) in stack.secrets.iter().filter(|(_, secret)| is_local(secret)) {
            let value = if self.reveal { self.project.secret(key).await? } else { vec![] };
            let copy = repeated.contains(key).then(|| format!("{key}{REPEATED}"));
            for key in copy.into_iter().chain([key.clone()]) {
                self.spec["secrets"][&key] = json!({"kubernetes": format!("{name}/{key}")});
                data.insert(key, STANDARD.encode(&value));
            }
        }
        if !data.is_empty() {
            let what = format!("the keys {}", Vec::from_iter(data.keys().cloned()).join(", "));
            self.beside.insert(name, Beside { what, data });
        }
        Ok(())
    }

    /// Has variables, commands and configs name the secrets whose values they hold, and gives those.
    ///
    /// They name a copy of each: it may be the same word by chance, and must not change with the secret.
    fn name_repeats(&mut self) -> BTreeSet<String> {
        let mut naming = Naming { repeats: &self.repeats, named: BTreeSet::new() };
        for (_, service) in self.spec["services"].as_object_mut().into_iter().flatten() {
            naming.visit(service, false);
        }
        let configs = self.spec.get_mut("configs").and_then(Json::as_object_mut).into_iter().flatten();
        configs.filter_map(|(_, config)| config.get_mut("content")).for_each(|content| naming.visit(content, true));
        naming.named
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

fn is_local(secret: &Secret) -> bool {
    secret.generate.is_none() && secret.kubernetes.is_none() && !secret.external
}

struct Naming<'a> {
    repeats: &'a Repeats,
    named: BTreeSet<String>,
}

impl Naming<'_> {
    fn visit(&mut self, written: &mut Json, may_name: bool) {
        let is_check = written.get("tool").and_then(Json::as_str).is_some_and(|tool| checks::NAMES.contains(&tool));
        match written {
            Json::String(text) if may_name => {
                for (name, value) in &self.repeats.0 {
                    let action = format!("{{{{index .secrets `{name}{REPEATED}`}}}}");
                    let replaced = replace_outside_actions(text, &literal(value), &action);
                    self.named.extend((replaced != *text).then(|| name.clone()));
                    *text = replaced;
                }
            }
            Json::Array(items) => items.iter_mut().for_each(|item| self.visit(item, may_name)),
            Json::Object(fields) if !is_check => {
                for (key, field) in fields.iter_mut().filter(|(key, _)| may_name || *key != "kubernetes") {
                    self.visit(field, may_name || COMMANDS_AND_VALUES.contains(&key.as_str()));
                }
            }
            _ => {}
        }
    }
}

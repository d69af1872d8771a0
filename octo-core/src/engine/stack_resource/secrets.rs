//! The secrets of this machine: their values are in a Secret beside the Stack, which only names them.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value as Json, json};

use super::{Beside, Export};
use crate::config::export::{literal, replace_outside_actions};
use crate::engine::repeats::Repeats;
use crate::model::{Map, Secret};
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
        let mut data = Map::new();
        for (key, _) in stack.secrets.iter().filter(|(_, secret)| is_local(secret)) {
            let value = if self.reveal { self.project.secret(key).await? } else { vec![] };
            data.insert(key.clone(), STANDARD.encode(value));
            self.spec["secrets"][key] = json!({"kubernetes": format!("{name}/{key}")});
        }
        if !data.is_empty() {
            let what = format!("the keys {}", Vec::from_iter(data.keys().cloned()).join(", "));
            self.beside.insert(name, Beside { what, data });
        }
        Ok(())
    }

    /// Has variables, commands and configs name the secrets whose values they hold.
    pub(super) fn name_repeats(&mut self) {
        for (_, service) in self.spec["services"].as_object_mut().into_iter().flatten() {
            name_in(&self.repeats, service, false);
        }
        let configs = self.spec.get_mut("configs").and_then(Json::as_object_mut).into_iter().flatten();
        for content in configs.filter_map(|(_, config)| config.get_mut("content")) {
            name_in(&self.repeats, content, true);
        }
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

fn name_in(repeats: &Repeats, written: &mut Json, may_name: bool) {
    let is_check = written.get("tool").and_then(Json::as_str).is_some_and(|tool| checks::NAMES.contains(&tool));
    match written {
        Json::String(text) if may_name => {
            for (name, value) in &repeats.0 {
                *text = replace_outside_actions(text, &literal(value), &format!("{{{{index .secrets `{name}`}}}}"));
            }
        }
        Json::Array(items) => items.iter_mut().for_each(|item| name_in(repeats, item, may_name)),
        Json::Object(fields) if !is_check => {
            for (key, field) in fields.iter_mut().filter(|(key, _)| may_name || *key != "kubernetes") {
                name_in(repeats, field, may_name || COMMANDS_AND_VALUES.contains(&key.as_str()));
            }
        }
        _ => {}
    }
}

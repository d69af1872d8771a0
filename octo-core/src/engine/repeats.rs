//! Text that holds a secret's value by another way than its name, as through `${NAME}` or `env_file: .env`.

use std::borrow::Cow;
use std::collections::BTreeSet;

use memchr::memmem;
use serde_json::{Value as Json, json};

use super::Project;
use super::secrets::local;
use crate::config::copies::secret_in;
use crate::config::export::literal;
use crate::deferred::{self, MASK, Value};
use crate::model::{Service, Stack, Step};
use crate::revision::content::Content;
use crate::revision::entry::Entry;
use crate::revision::text_digest;
use crate::state::mask::{SHORTEST, TELLING};
use crate::state::secrets::{REPEATED, Secrets, as_text};
use crate::{Error, checks};

/// The names and values of the secrets that come from files and variables, the longest value first.
pub(super) struct Repeats(pub Vec<(String, String)>);

impl Repeats {
    pub fn of(project: &Project) -> Self {
        let secrets = project.stack().secrets.iter();
        // A pipe gives its content once.
        let plain = secrets.filter(|(_, secret)| secret.file.as_ref().is_none_or(|path| path.is_file()));
        let read = plain.filter_map(|(name, secret)| {
            let value = local(name, secret, &project.loaded.environment).ok()??;
            // A copy has changed the ports in some of its repeats.
            let spellings = BTreeSet::from([
                secret_in(project.stack(), true, value.clone()),
                secret_in(project.stack(), false, value.clone()),
                value,
            ]);
            Some(spellings.into_iter().filter_map(|value| Some((name.clone(), as_text(name, value).ok()?))))
        });
        let mut values = Vec::from_iter(read.flatten().filter(|(_, value)| value.len() >= SHORTEST));
        values.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        Self(values)
    }

    /// `text`, with a placeholder for each value in it. `key` is given the secret's name and value.
    fn hidden(&self, text: &str, key: &mut dyn FnMut(&str, &str) -> String) -> String {
        let mut text = text.to_owned();
        for (name, value) in &self.0 {
            let mut hide = |known: &str| match known.contains(value) {
                true => known.replace(value, &Value::Secret(key(name, value)).placeholder()),
                false => known.to_owned(),
            };
            text = deferred::map_known(&text, &mut hide);
        }
        text
    }

    /// `stack` as it may be shown.
    pub fn hidden_in<'a>(&self, stack: &'a Stack) -> Cow<'a, Stack> {
        if self.0.is_empty() {
            return Cow::Borrowed(stack);
        }
        let mut stack = stack.clone();
        let own = stack.services.values_mut().flat_map(Service::commands_and_values_mut);
        let configs = stack.rendered.values_mut().flat_map(|rendered| rendered.configs.values_mut());
        let written = stack.configs.values_mut().filter_map(|config| config.content.as_mut());
        for text in own.chain(configs).chain(written) {
            *text = self.hidden(text, &mut |name, _| name.to_owned());
        }
        Cow::Owned(stack)
    }

    /// Masks the values in text that can't name a secret, such as a label. A short one may be there by chance.
    pub fn mask_rest(&self, json: &mut Json) {
        match json {
            Json::String(text) => {
                for (_, value) in self.0.iter().filter(|(_, value)| value.len() >= TELLING) {
                    *text = text.replace(value, MASK);
                }
            }
            Json::Array(items) => items.iter_mut().for_each(|item| self.mask_rest(item)),
            Json::Object(fields) => fields.values_mut().for_each(|field| self.mask_rest(field)),
            _ => {}
        }
    }

    /// The values as a stack file must spell them.
    pub fn as_written(&self) -> Self {
        Self(self.0.iter().map(|(name, value)| (name.clone(), literal(value))).collect())
    }

    /// Those that are in one of the strings or numbers of `json`.
    pub fn found_in(&self, json: &Json) -> Vec<&(String, String)> {
        self.0.iter().filter(|(_, value)| holds(json, value)).collect()
    }

    /// For a value in a place that can't refer to a secret. It may be the same word by chance.
    pub fn warning(&self, entry: &Entry) -> Option<Error> {
        let Service { labels, annotations, deploy, octocompose, .. } = &entry.service;
        let checks = Vec::from_iter(octocompose.health.iter().filter(|step| is_built_in(step)).map(|step| &step.args));
        let shown = json!([labels, annotations, deploy.labels, octocompose.kubernetes.patch, checks]);
        let (name, _) = self.found_in(&shown).pop()?;
        let message = format!(
            "a label, annotation, built-in check or patch of {} shows the value of the secret `{name}`",
            entry.name
        );
        Some(Error::config(message).with_hint("those are in clear at the backend; pass it in a variable or a file"))
    }

    /// Has the entry's text refer to secrets, and gives the digests of the texts that this has changed.
    ///
    /// With `secrets` each value is stored apart from its secret: it may be the same word by chance, and must not
    /// change with that.
    pub fn hide(&self, entry: &mut Entry, secrets: Option<&Secrets>) -> BTreeSet<String> {
        if self.0.is_empty() {
            return BTreeSet::new();
        }
        let mut pin = |name: &str, value: &str| {
            let key = format!("{name}{}", if secrets.is_some() { REPEATED } else { "" });
            entry.secrets.insert(key.clone(), secrets.map(|it| it.add(value.as_bytes())).unwrap_or_default());
            key
        };
        let mut changed = BTreeSet::new();
        // With a placeholder, a built-in check could be no probe of the backend.
        let checks = entry.service.octocompose.health.clone();
        let steps = entry.joined.values_mut().flatten().flat_map(|it| it.args.iter_mut().chain(it.env.values_mut()));
        for text in entry.service.commands_and_values_mut().chain(steps) {
            let hidden = self.hidden(text, &mut pin);
            changed.extend((hidden != *text).then(|| text_digest(&hidden)));
            *text = hidden;
        }
        for (step, before) in entry.service.octocompose.health.iter_mut().zip(checks).filter(|(it, _)| is_built_in(it))
        {
            *step = before;
        }
        for file in &mut entry.files {
            match &file.content {
                Content::Text(text) => file.content = Content::Text(self.hidden(text, &mut pin).into()),
                Content::Bytes(bytes) => {
                    file.holds_secret = self.0.iter().any(|(_, value)| memmem::find(bytes, value.as_bytes()).is_some());
                }
                _ => {}
            }
        }
        changed
    }
}

fn holds(json: &Json, value: &str) -> bool {
    match json {
        Json::Array(items) => items.iter().any(|item| holds(item, value)),
        Json::Object(fields) => fields.values().any(|field| holds(field, value)),
        scalar => text_of(scalar).is_some_and(|text| text.contains(value)),
    }
}

/// A variable that is all digits makes a number.
pub(super) fn text_of(scalar: &Json) -> Option<String> {
    scalar.as_str().map(str::to_owned).or_else(|| scalar.as_number().map(ToString::to_string))
}

fn is_built_in(step: &Step) -> bool {
    checks::NAMES.contains(&step.tool.as_str())
}

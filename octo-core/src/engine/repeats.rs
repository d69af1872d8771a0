//! Text that holds a secret's value by another way than its name, as through `${NAME}` or `env_file: .env`.

use std::collections::BTreeSet;

use serde_json::json;

use super::Project;
use super::secrets::local;
use crate::Error;
use crate::deferred::{self, Part, Value};
use crate::model::{Service, Stack};
use crate::revision::content::Content;
use crate::revision::entry::Entry;
use crate::revision::text_digest;
use crate::state::mask::SHORTEST;
use crate::state::secrets::{REPEATED, Secrets, as_text};

/// The names and values of the secrets that come from files and variables, the longest value first.
pub(super) struct Repeats(pub Vec<(String, String)>);

impl Repeats {
    pub fn of(project: &Project) -> Self {
        let secrets = project.stack().secrets.iter();
        // A pipe gives its content once.
        let plain = secrets.filter(|(_, secret)| secret.file.as_ref().is_none_or(|path| path.is_file()));
        let read = plain.filter_map(|(name, secret)| {
            let value = local(name, secret, &project.loaded.environment).ok()??;
            Some((name.clone(), as_text(name, value).ok()?))
        });
        let mut values = Vec::from_iter(read.filter(|(_, value)| value.len() >= SHORTEST));
        values.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
        Self(values)
    }

    /// `text`, with a placeholder for each value in it. `key` is given the secret's name and value.
    fn hidden(&self, text: &str, key: &mut dyn FnMut(&str, &str) -> String) -> String {
        let mut text = text.to_owned();
        for (name, value) in &self.0 {
            let hide = |part| match part {
                Part::Text(text) if text.contains(value) => {
                    text.replace(value, &Value::Secret(key(name, value)).placeholder())
                }
                Part::Text(text) | Part::Computed(text) => text.to_owned(),
                Part::Value(other) => other.placeholder(),
            };
            text = deferred::parts(&text).into_iter().map(hide).collect();
        }
        text
    }

    /// `stack` as it may be shown.
    pub fn hidden_in(&self, mut stack: Stack) -> Stack {
        let own = stack.services.values_mut().flat_map(Service::commands_and_values_mut);
        let configs = stack.rendered.values_mut().flat_map(|rendered| rendered.configs.values_mut());
        let written = stack.configs.values_mut().filter_map(|config| config.content.as_mut());
        for text in own.chain(configs).chain(written) {
            *text = self.hidden(text, &mut |name, _| name.to_owned());
        }
        stack
    }

    /// For a value in a place that can't refer to a secret. It may be the same word by chance.
    pub fn warning(&self, entry: &Entry) -> Option<Error> {
        let Service { labels, annotations, deploy, octocompose, .. } = &entry.service;
        let text = json!([labels, annotations, deploy.labels, octocompose.kubernetes.patch]).to_string();
        let (name, _) = self.0.iter().find(|(_, value)| text.contains(json!(value).to_string().trim_matches('"')))?;
        let message = format!("a label, annotation or patch of {} shows the value of the secret `{name}`", entry.name);
        Some(Error::config(message).with_hint("those are in clear at the backend; pass it in a variable or a file"))
    }

    /// Has the entry's text refer to secrets, and gives the digests of the texts that this has changed.
    ///
    /// With `secrets` each value is stored apart from its secret: it may be the same word by chance, and must not
    /// change with that.
    pub fn hide(&self, entry: &mut Entry, secrets: Option<&Secrets>) -> BTreeSet<String> {
        let mut pin = |name: &str, value: &str| {
            let key = format!("{name}{}", if secrets.is_some() { REPEATED } else { "" });
            entry.secrets.insert(key.clone(), secrets.map(|it| it.add(value.as_bytes())).unwrap_or_default());
            key
        };
        let mut changed = BTreeSet::new();
        let steps = entry.joined.values_mut().flatten().flat_map(|it| it.args.iter_mut().chain(it.env.values_mut()));
        for text in entry.service.commands_and_values_mut().chain(steps) {
            let hidden = self.hidden(text, &mut pin);
            changed.extend((hidden != *text).then(|| text_digest(&hidden)));
            *text = hidden;
        }
        for file in &mut entry.files {
            let text = match &file.content {
                Content::Text(text) => Some(&**text),
                Content::Bytes(bytes) => std::str::from_utf8(bytes).ok().filter(|text| !deferred::has_reserved(text)),
                _ => None,
            };
            if let Some(text) = text.filter(|text| self.0.iter().any(|(_, value)| text.contains(value))) {
                file.content = Content::Text(self.hidden(text, &mut pin).into());
                file.origin = None;
            }
        }
        changed
    }
}

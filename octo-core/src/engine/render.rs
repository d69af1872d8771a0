//! What the operators would create, as documents.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::pin::Depth;
use super::project::not_yet;
use super::runner::Runner;
use super::secrets::Secrets;
use super::{ApplyOptions, Project};
use crate::deferred::MASK;
use crate::{Error, Result};

impl Project {
    /// What the operators would create, one document each.
    ///
    /// Without `reveal` it needs no backend or secret, and gives nothing that would run with a mask in a secret's
    /// place. A warning says what is left out.
    pub async fn render(&self, reveal: bool) -> Result<Vec<Json>> {
        self.deployment.masked(async { self.documents(&self.rendering_runner(reveal).await?) }).await
    }

    async fn rendering_runner(&self, reveal: bool) -> Result<Runner> {
        self.validate()?;
        let options = ApplyOptions::default();
        let mut wish = self.wish(&Default::default(), &options)?;
        if !reveal {
            wish.stack = Cow::Owned(self.with_repeated_secrets_hidden(wish.stack.into_owned()));
        }
        let mut revision = self.pin(&wish, &Secrets::offline(&self.deployment), None, Depth::Offline).await?;
        let used = revision.entries.values().flat_map(|entry| entry.secrets.keys().cloned());
        let (secrets, pinned) = self.read_secrets(&used.filter(|_| reveal).collect()).await?;
        for entry in revision.entries.values_mut().filter(|_| reveal) {
            for (key, fingerprint) in &mut Arc::make_mut(entry).secrets {
                *fingerprint = pinned.get(key).cloned().ok_or_else(|| not_yet(key))?;
            }
        }
        Ok(Runner { masks: !reveal, ..Runner::new(&self.deployment, Arc::new(revision), Arc::new(secrets)) })
    }

    fn documents(&self, runner: &Runner) -> Result<Vec<Json>> {
        let mut documents = vec![];
        for (name, target) in &self.deployment.0.targets {
            let entries = || runner.revision.entries.values().filter(|entry| entry.target() == name);
            let mut units = vec![];
            for entry in entries() {
                for replica in 0..entry.replicas().min(if target.has_workloads() { 1 } else { u32::MAX }) {
                    units.push(runner.spec(entry, &runner.member(entry, replica)?)?);
                }
                units.extend(runner.schedules(entry)?);
            }
            if units.is_empty() {
                continue;
            }
            let mut rendered = target.operator.render(&units)?;
            if runner.masks {
                let mut withheld = target.operator.withheld(&units)?;
                if rendered.iter_mut().map(disarm).sum::<usize>() > 0 {
                    let secrets: BTreeSet<_> = entries().flat_map(|entry| entry.secrets.keys()).collect();
                    withheld
                        .extend(secrets.into_iter().map(|key| format!("the secret `{}`", key.trim_start_matches('$'))));
                }
                self.warn_of_withheld(withheld);
            }
            documents.extend(rendered);
        }
        Ok(documents)
    }

    fn warn_of_withheld(&self, withheld: Vec<String>) {
        if !withheld.is_empty() {
            let warning =
                Error::config("the output refers to secrets that it leaves out, and doesn't run without them");
            self.deployment.reporter().warn(warning.with_details(withheld).with_hint("--reveal prints them too"));
        }
    }
}

/// Turns each text that holds the mask into a mapping, which no backend takes in its place. Gives their number.
fn disarm(json: &mut Json) -> usize {
    match json {
        Json::String(text) if text.contains(MASK) => {
            *json = json!({"masked": text});
            1
        }
        Json::Array(items) => items.iter_mut().map(disarm).sum(),
        Json::Object(fields) => fields.values_mut().map(disarm).sum(),
        _ => 0,
    }
}

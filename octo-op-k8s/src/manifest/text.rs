//! Users' text in a container's variables and commands: kept literal, with secrets kept in Secrets.

use octo_core::deferred::{self, Part, Value as Late};
use octo_core::operator::{Role, UnitSpec};
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::{External, Translation, files_name, identities};
use crate::api::Kind;

/// The variable that holds a replica's number.
pub(super) const REPLICA: &str = "OCTO_REPLICA";

/// The variables of one container. Those that others refer to come first, as Kubernetes requires.
pub(super) struct Variables<'a> {
    pub member: &'a UnitSpec,
    helpers: Vec<Value>,
    own: Vec<Value>,
}

impl<'a> Variables<'a> {
    pub fn of(member: &'a UnitSpec) -> Self {
        Self { member, helpers: vec![], own: vec![] }
    }

    pub fn into_list(self) -> Vec<Value> {
        [self.helpers, self.own].concat()
    }

    /// The name of a variable that is read from `source`.
    fn helper(&mut self, source: Value) -> String {
        if let Some(known) = self.helpers.iter().find(|known| known["valueFrom"] == source) {
            return known["name"].as_str().unwrap_or_default().to_owned();
        }
        let is_replica = source.get("fieldRef").is_some();
        let name = if is_replica { REPLICA.to_owned() } else { format!("OCTO_SECRET_{}", self.helpers.len()) };
        self.helpers.push(json!({"name": name, "valueFrom": source}));
        name
    }
}

enum Piece {
    Text(String),
    /// A variable's `valueFrom`.
    From(Value),
}

/// Keeps Kubernetes from expanding `$(NAME)` and `$$`.
pub(super) fn escape(text: &str) -> String {
    text.replace('$', "$$")
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl Translation<'_> {
    pub(super) fn set_variable(&mut self, variables: &mut Variables, name: &str, value: &str) -> Result<()> {
        let pieces = self.pieces(variables.member, value).map_err(|error| error.context(format!("`{name}`")))?;
        let variable = match pieces.as_slice() {
            [Piece::From(source)] => json!({"name": name, "valueFrom": source}),
            _ => json!({"name": name, "value": join(variables, pieces)}),
        };
        variables.own.retain(|known| known["name"] != name);
        variables.own.push(variable);
        Ok(())
    }

    /// Words for a container's `command` or `args`.
    pub(super) fn words(&mut self, variables: &mut Variables, words: &[String]) -> Result<Vec<String>> {
        words.iter().map(|word| self.pieces(variables.member, word).map(|pieces| join(variables, pieces))).collect()
    }

    /// A shell command line. Probes and hooks need one to read a variable that comes from a Secret.
    pub(super) fn shell_line(&mut self, variables: &mut Variables, words: &[String]) -> Result<String> {
        let mut line = vec![];
        for word in words {
            let pieces = self.pieces(variables.member, word)?.into_iter().map(|piece| match piece {
                Piece::Text(text) => quote(&text),
                Piece::From(source) => format!("\"${}\"", variables.helper(source)),
            });
            line.push(if word.is_empty() { quote("") } else { pieces.collect() });
        }
        Ok(line.join(" "))
    }

    /// One command that runs `commands` in turn until one fails. It is a shell's only if it has to be.
    pub(super) fn all_of(&mut self, variables: &mut Variables, commands: &[Vec<String>]) -> Result<Vec<String>> {
        let is_plain = |word: &String| !deferred::is_deferred(word) && !is_sensitive(variables.member, word);
        if let [only] = commands
            && only.iter().all(is_plain)
        {
            return Ok(only.clone());
        }
        let lines = commands.iter().map(|words| self.shell_line(variables, words)).collect::<Result<Vec<_>>>()?;
        Ok(vec!["/bin/sh".into(), "-c".into(), lines.join(" && ")])
    }

    /// The number of the unit's only replica, unless each pod has its own.
    pub(super) fn fixed_replica(&self) -> Option<u32> {
        let is_indexed = self.unit.identity.role == Role::Job && self.unit.replicas > 1;
        (matches!(self.kind, Kind::Job | Kind::CronJob) && !is_indexed).then_some(self.unit.identity.replica)
    }

    /// Gives the container the variable [`REPLICA`].
    pub(super) fn need_replica(&self, variables: &mut Variables) -> Result<()> {
        self.replica_source().map(|source| drop(variables.helper(source)))
    }

    fn replica_source(&self) -> Result<Value> {
        let label = match self.kind {
            Kind::StatefulSet => "apps.kubernetes.io/pod-index",
            Kind::Job => "batch.kubernetes.io/job-completion-index",
            kind => {
                return Err(Error::config(format!("the pods of a {} have no `.service.replica`", kind.as_str()))
                    .with_hint("set `octocompose.kubernetes.kind: StatefulSet`"));
            }
        };
        Ok(json!({"fieldRef": {"apiVersion": "v1", "fieldPath": format!("metadata.labels['{label}']")}}))
    }

    fn pieces(&mut self, member: &UnitSpec, text: &str) -> Result<Vec<Piece>> {
        let sensitive = is_sensitive(member, text);
        let text = with_replica(text, self.fixed_replica())?;
        let mut pieces = vec![];
        for part in deferred::parts(&text) {
            pieces.push(match part {
                Part::Text(text) if sensitive => Piece::From(self.hide(text)),
                Part::Text(text) => Piece::Text(text.to_owned()),
                Part::Value(Late::Replica) => Piece::From(self.replica_source()?),
                Part::Value(Late::Secret(key)) if member.external_secrets.contains_key(&key) => {
                    let external = External::named(Kind::Secret, &member.external_secrets[&key]);
                    Piece::From(json!({"secretKeyRef": {"name": external.name, "key": external.key(self.inputs)}}))
                }
                // `render` shows a stack whose secrets and parameters aren't known.
                Part::Value(value) => Piece::Text(deferred::masked(&value.placeholder())),
                _ => {
                    return Err(Error::config(
                        "Kubernetes can't compute with a replica's number or an external secret",
                    )
                    .with_hint("pass the value as it is, and compute in the service's command or a config template"));
                }
            });
        }
        Ok(pieces)
    }

    /// Puts `text` into the unit's Secret.
    fn hide(&mut self, text: &str) -> Value {
        let known = self.secret.iter().find(|(key, content)| key.starts_with("text-") && *content == text.as_bytes());
        let key = known.map_or_else(|| format!("text-{}", self.secret.len()), |(key, _)| key.clone());
        self.secret.insert(key.clone(), text.into());
        json!({"secretKeyRef": {"name": files_name(self.scope, &identities(self.unit)), "key": key}})
    }
}

/// A check's command line is joined from the service's strings, so holding one of them counts too.
fn is_sensitive(member: &UnitSpec, text: &str) -> bool {
    let test = member.service.healthcheck.iter().flat_map(|check| &check.test);
    member.sensitive.contains(text)
        || test.filter(|word| member.sensitive.contains(*word)).any(|word| text.contains(word))
}

pub(super) fn with_replica(text: &str, replica: Option<u32>) -> Result<String> {
    deferred::expand(text, &|value| replica.filter(|_| *value == Late::Replica).map(|number| number.to_string()))
}

fn join(variables: &mut Variables, pieces: Vec<Piece>) -> String {
    let spell = |piece| match piece {
        Piece::Text(text) => escape(&text),
        Piece::From(source) => format!("$({})", variables.helper(source)),
    };
    pieces.into_iter().map(spell).collect()
}

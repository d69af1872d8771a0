//! Users' text in a container's variables and commands: kept literal, with secrets kept in Secrets.

use k8s_openapi::api::core::v1::{EnvVar, EnvVarSource, ObjectFieldSelector, SecretKeySelector};
use octo_core::deferred::{self, Part, Value as Late};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};

use super::{External, Translation, quote};
use crate::api::Kind;
use crate::fields::any_of;

/// The variable that holds a replica's number.
pub(super) const REPLICA: &str = "OCTO_REPLICA";

/// The variables of one container. Those that others refer to come first, as Kubernetes requires.
pub(super) struct Variables<'a> {
    pub member: &'a UnitSpec,
    helpers: Vec<EnvVar>,
    own: Vec<EnvVar>,
}

impl<'a> Variables<'a> {
    pub fn of(member: &'a UnitSpec) -> Self {
        Self { member, helpers: vec![], own: vec![] }
    }

    pub fn into_list(self) -> Option<Vec<EnvVar>> {
        any_of(self.helpers.into_iter().chain(self.own))
    }

    /// The name of a variable that is read from `source`.
    fn helper(&mut self, source: EnvVarSource) -> String {
        if let Some(known) = self.helpers.iter().find(|known| known.value_from.as_ref() == Some(&source)) {
            return known.name.clone();
        }
        let is_replica = source.field_ref.is_some();
        let name = if is_replica { REPLICA.to_owned() } else { format!("OCTO_SECRET_{}", self.helpers.len()) };
        self.helpers.push(EnvVar { name: name.clone(), value_from: Some(source), value: None });
        name
    }
}

enum Piece {
    Text(String),
    From(Box<EnvVarSource>),
}

fn from_secret(name: String, key: String) -> Piece {
    let secret_key_ref = Some(SecretKeySelector { name, key, optional: None });
    Piece::From(Box::new(EnvVarSource { secret_key_ref, ..EnvVarSource::default() }))
}

/// Keeps Kubernetes from expanding `$(NAME)` and `$$`.
pub(super) fn escape(text: &str) -> String {
    text.replace('$', "$$")
}

impl Translation<'_> {
    pub(super) fn set_variable(&mut self, variables: &mut Variables, name: &str, value: &str) -> Result<()> {
        let pieces = self.pieces(variables.member, value).map_err(|error| error.context(format!("`{name}`")))?;
        let variable = match pieces.as_slice() {
            [Piece::From(source)] => EnvVar { name: name.to_owned(), value_from: Some(*source.clone()), value: None },
            _ => EnvVar { name: name.to_owned(), value: Some(join(variables, pieces)), value_from: None },
        };
        variables.own.retain(|known| known.name != name);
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
                Piece::From(source) => format!("\"${}\"", variables.helper(*source)),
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
        let is_indexed = self.unit.identity.role.is_member() && self.unit.replicas > 1;
        (matches!(self.kind, Kind::Job | Kind::CronJob) && !is_indexed).then_some(self.unit.identity.replica)
    }

    /// Gives the container the variable [`REPLICA`].
    pub(super) fn need_replica(&self, variables: &mut Variables) -> Result<()> {
        self.replica_source().map(|source| drop(variables.helper(source)))
    }

    fn replica_source(&self) -> Result<EnvVarSource> {
        let label = match self.kind {
            Kind::StatefulSet => "apps.kubernetes.io/pod-index",
            Kind::Job => "batch.kubernetes.io/job-completion-index",
            kind => {
                return Err(Error::config(format!("the pods of a {} have no `.service.replica`", kind.as_str()))
                    .with_hint("set `octocompose.kubernetes.kind: StatefulSet`"));
            }
        };
        let field =
            ObjectFieldSelector { api_version: Some("v1".into()), field_path: format!("metadata.labels['{label}']") };
        Ok(EnvVarSource { field_ref: Some(field), ..EnvVarSource::default() })
    }

    fn pieces(&mut self, member: &UnitSpec, text: &str) -> Result<Vec<Piece>> {
        let sensitive = is_sensitive(member, text);
        let text = with_replica(text, self.fixed_replica())?;
        let mut pieces = vec![];
        for part in deferred::parts(&text) {
            pieces.push(match part {
                Part::Text(text) if sensitive => self.hide(text),
                Part::Text(text) => Piece::Text(text.to_owned()),
                Part::Value(Late::Replica) => Piece::From(self.replica_source()?.into()),
                Part::Value(Late::Secret(key)) if member.external_secrets.contains_key(&key) => {
                    let external = External::named(Kind::Secret, &member.external_secrets[&key]);
                    from_secret(external.name.clone(), external.key(self.inputs))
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
    fn hide(&mut self, text: &str) -> Piece {
        let known = self.secret.iter().find(|(key, content)| key.starts_with("text-") && *content == text.as_bytes());
        let key = known.map_or_else(|| format!("text-{}", self.secret.len()), |(key, _)| key.clone());
        self.secret.insert(key.clone(), text.into());
        from_secret(self.files_name(), key)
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
        Piece::From(source) => format!("$({})", variables.helper(*source)),
    };
    pieces.into_iter().map(spell).collect()
}

//! A stack with everything pinned, so that it runs again with no files and no network.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::model::{FileReference, Map, Network, Service, Stack, Step, Volume, is_default};
use crate::operator::{Origin, Prepared, as_base64};
use crate::plugin::Installed;
use crate::{Error, Result, deferred};

/// Stored under the key `revision-N`. It holds fingerprints of secrets, never their values.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Revision {
    #[serde(skip)]
    pub number: u32,
    /// Without its services, which are in `entries`.
    pub stack: Stack,
    pub entries: Map<Arc<Entry>>,
    /// The tools that services, secrets and notifications name, other than the built-in ones.
    pub tools: Map<FoundTool>,
    /// The fingerprints of the secrets that `octoctl.notify` uses.
    pub secrets: Map<String>,
    /// The counts of replicas that `scale` had set.
    pub scale: Map<crate::config::Scale>,
    /// Where its files came from. It is no part of the fingerprint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub origin: Option<Origin>,
    /// A digest of each text that was made from a variable or an env file. It is no part of the fingerprint, and
    /// unset where that isn't known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub from_variables: Option<BTreeSet<String>>,
    /// The services that run and that its files don't declare, while it is being applied.
    #[serde(skip)]
    pub undeclared: Undeclared,
    #[serde(skip)]
    pub shown: OnceLock<Arc<[u8]>>,
}

/// What becomes of the services that a change finds, and that its files don't declare.
#[derive(Clone, Debug, Default)]
pub(super) struct Undeclared {
    pub kept: BTreeSet<String>,
    /// The user asked for their removal, so they go even if another tool started them.
    pub evicted: BTreeSet<String>,
    /// The services outside the change that still have a volume which the files have taken from them, with its key.
    pub mounts: Vec<(String, String)>,
}

/// All that one service's units are built from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    pub name: String,
    pub service: Service,
    /// The unit's hash: one for all replicas, or one for each if templates tell them apart.
    pub hashes: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub files: Vec<PinnedFile>,
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: Map<Volume>,
    #[serde(skip_serializing_if = "is_default")]
    pub networks: Map<Network>,
    /// The fingerprint of each secret and prompt that it uses. A prompt's key is `$VAR`.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: Map<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub external_secrets: Map<String>,
    /// The provider's `joined` steps for each of its requirements.
    #[serde(skip_serializing_if = "is_default")]
    pub joined: Map<Vec<Step>>,
    #[serde(skip_serializing_if = "is_default")]
    pub prepared: Prepared,
    /// Its binary from `repos`.
    #[serde(skip_serializing_if = "is_default")]
    pub program: Option<Installed>,
    /// A hash of each of its `inputs`, and of each bound path that its operator copies.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Map<String>,
    /// The indexes of the health checks that its backend runs.
    #[serde(skip_serializing_if = "is_default")]
    pub backend_checks: Vec<usize>,
    /// How often it was replaced by force.
    #[serde(skip_serializing_if = "is_default")]
    pub generation: u32,
    /// What can't be pinned without changing something. Only a plan has any.
    #[serde(skip)]
    pub pending: Vec<String>,
}

/// A secret or config as one service mounts it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct PinnedFile {
    pub section: Section,
    pub reference: FileReference,
    pub content: Content,
    #[serde(default, skip_serializing_if = "is_default")]
    pub origin: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Section {
    Secrets,
    Configs,
    /// The file that `OCTO_CONFIG` names.
    Values,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Content {
    /// May hold placeholders.
    Text(String),
    Bytes(#[serde(with = "as_base64")] Vec<u8>),
    /// The secret of the reference's name.
    Secret,
    /// The backend's object of this name.
    External(String),
}

/// A tool's executable, its image, or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct FoundTool {
    pub executable: Option<PathBuf>,
    /// A service of only the image and its entrypoint.
    pub image: Option<Service>,
}

impl Entry {
    /// Its key in the deployment's targets.
    pub fn target(&self) -> &str {
        self.service.octocompose.target.as_deref().unwrap_or_default()
    }

    pub fn is_job(&self) -> bool {
        self.service.octocompose.job.is_some()
    }

    /// How many replicas should exist.
    pub fn replicas(&self) -> u32 {
        if self.service.octocompose.external { 0 } else { self.service.replicas() }
    }

    /// The named volumes that it writes to and that have one writer at a time, by key.
    pub fn single_writer_volumes(&self) -> impl Iterator<Item = (&String, &Volume)> {
        self.service.single_writer_volumes(&self.volumes)
    }

    pub fn hash(&self, replica: u32) -> &str {
        self.hashes.get(replica as usize).or(self.hashes.last()).map_or("", String::as_str)
    }
}

/// The error for a name that isn't one of a deployment's `known` services.
pub(super) fn unknown_service<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> Error {
    let hint = crate::text::suggest(name, known.into_iter().map(String::as_str));
    Error::usage(format!("there is no service `{name}` in this deployment")).with_hint(hint)
}

/// What stands for `text` in [`Revision::from_variables`].
pub(super) fn text_digest(text: &str) -> String {
    crate::text::sha256(deferred::masked(text))[..16].to_owned()
}

impl Revision {
    /// Equal for two revisions exactly when they run the same.
    pub fn fingerprint(&self) -> String {
        let bare = Self { origin: None, from_variables: None, ..self.clone() };
        crate::text::sha256(serde_json::to_vec(&bare).unwrap_or_default())[..32].to_owned()
    }

    /// Whether `text` is known to have been made from a variable or an env file.
    pub fn has_from_variable(&self, text: &str) -> bool {
        !text.is_empty() && self.from_variables.as_ref().is_some_and(|digests| digests.contains(&text_digest(text)))
    }

    /// Takes over those services of `previous` that `stays` accepts, as they are.
    pub fn carry(&mut self, previous: &Self, stays: impl Fn(&String) -> bool) {
        let carried: Vec<_> = previous.entries.values().filter(|entry| stays(&entry.name)).collect();
        if carried.is_empty() {
            return;
        }
        for (name, tool) in &previous.tools {
            self.tools.entry(name.clone()).or_insert_with(|| tool.clone());
        }
        let digests = self.from_variables.get_or_insert_default();
        for entry in carried {
            let texts = match previous.from_variables {
                Some(_) => {
                    super::diff::texts_of(entry).into_iter().filter(|text| previous.has_from_variable(text)).collect()
                }
                None => Vec::from_iter(entry.service.variables().map(|(_, value)| value.to_owned())),
            };
            digests.extend(texts.iter().map(|text| text_digest(text)));
            self.entries.insert(entry.name.clone(), entry.clone());
        }
    }

    pub fn entry(&self, name: &str) -> Result<&Arc<Entry>> {
        self.entries.get(name).ok_or_else(|| unknown_service(name, self.entries.keys()))
    }

    /// Its configuration as `config show` prints it, with secrets masked.
    pub fn show(&self) -> serde_json::Value {
        let mut stack = self.stack.clone();
        stack.services = self.entries.iter().map(|(name, entry)| (name.clone(), entry.service.clone())).collect();
        crate::config::show(&stack, &deferred::masked)
    }

    /// What a tool gets on stdin.
    pub fn tool_input(&self) -> Arc<[u8]> {
        self.shown.get_or_init(|| super::tool::input(self.show())).clone()
    }
}

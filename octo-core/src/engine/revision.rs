//! A stack with everything pinned, so that it runs again with no files and no network.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::model::{FileReference, Map, Network, Service, Stack, Step, Volume, is_default};
use crate::operator::{Prepared, as_base64};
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
    #[serde(skip)]
    pub shown: OnceLock<Arc<[u8]>>,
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

    pub fn hash(&self, replica: u32) -> &str {
        self.hashes.get(replica as usize).or(self.hashes.last()).map_or("", String::as_str)
    }
}

impl Revision {
    pub fn entry(&self, name: &str) -> Result<&Arc<Entry>> {
        self.entries.get(name).ok_or_else(|| {
            let hint = crate::text::suggest(name, self.entries.keys().map(String::as_str));
            Error::usage(format!("there is no service `{name}` in this deployment")).with_hint(hint)
        })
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

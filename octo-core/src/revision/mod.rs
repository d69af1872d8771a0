//! A stack with everything pinned, so that it runs again with no files and no network.

pub(crate) mod binds;
pub(crate) mod code;
pub(crate) mod content;
pub(crate) mod diff;
pub(crate) mod entry;
pub(crate) mod hash;
pub(crate) mod health;
pub(crate) mod order;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use self::diff::HIDDEN;
use self::entry::Entry;
use crate::model::{Map, Service, Stack, Step, is_default};
use crate::operator::Origin;
use crate::{Error, Result, deferred};

/// Stored under the key `revision-N`. It holds fingerprints of secrets, never their values.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Revision {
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
    /// What it brings to each target beside its services.
    #[serde(default, skip_serializing_if = "is_default")]
    pub objects: Map<Vec<serde_json::Value>>,
    /// Where its files came from. It is no part of the fingerprint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub origin: Option<Origin>,
    /// A digest of each text that was made from a variable or an env file. It is no part of the fingerprint, and
    /// unset where that isn't known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub from_variables: Option<BTreeSet<String>>,
    #[serde(skip)]
    pub shown: OnceLock<Arc<[u8]>>,
}

/// A tool's executable, its image, or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct FoundTool {
    pub executable: Option<PathBuf>,
    /// A service of only the image and its entrypoint.
    pub image: Option<Service>,
}

/// `value` with each path at or under `from` moved to `to`.
pub(crate) fn relocated<T: Clone + Serialize + serde::de::DeserializeOwned>(value: &T, from: &Path, to: &Path) -> T {
    let quoted = |path: &Path| serde_json::json!(path.to_string_lossy()).to_string().trim_matches('"').to_owned();
    let (from, to) = (quoted(from), quoted(to));
    let mut json = serde_json::to_string(value).unwrap_or_default();
    for end in ['/', '"'] {
        json = json.replace(&format!("{from}{end}"), &format!("{to}{end}"));
    }
    serde_json::from_str(&json).unwrap_or_else(|_| value.clone())
}

/// The error for a name that isn't one of a deployment's `known` services.
pub(crate) fn unknown_service<'a>(name: &str, known: impl IntoIterator<Item = &'a String>) -> Error {
    let hint = crate::text::suggest(name, known.into_iter().map(String::as_str));
    Error::usage(format!("there is no service `{name}` in this deployment")).with_hint(hint)
}

/// What stands for `text` in [`Revision::from_variables`].
pub(crate) fn text_digest(text: &str) -> String {
    crate::text::sha256(deferred::masked(text))[..16].to_owned()
}

impl Revision {
    pub fn has_other_version_of(&self, entry: &Entry) -> bool {
        self.entries.get(&entry.name).is_some_and(|own| own.hash(0) != entry.hash(0))
    }

    /// Equal for two revisions exactly when they run the same.
    pub fn fingerprint(&self) -> String {
        let bare = Self { origin: None, from_variables: None, ..content::pack(self).0 };
        crate::text::sha256(serde_json::to_vec(&bare).unwrap_or_default())[..32].to_owned()
    }

    /// Whether this is `other`, pinned in another checkout or by a caller that reaches the destination another way.
    pub fn is_twin_of(&self, other: &Self) -> bool {
        // What runs is compared as it is, since the folder's path may be one in a container too.
        let hashes = |revision: &Self| Vec::from_iter(revision.entries.values().map(|entry| entry.hashes.clone()));
        if hashes(self) != hashes(other) {
            return false;
        }
        let mut own: Self = relocated(&content::pack(self).0, &self.stack.dir, &other.stack.dir);
        let keys = &mut own.stack.octoctl.keys;
        keys.remove("host");
        keys.extend(other.stack.octoctl.keys.get("host").map(|host| ("host".to_owned(), host.clone())));
        own.fingerprint() == other.fingerprint()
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
                Some(_) => diff::texts_of(entry).into_iter().filter(|text| previous.has_from_variable(text)).collect(),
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
        self.shown.get_or_init(|| tool_input(self.show())).clone()
    }

    /// A step for a person, without what came from a variable.
    pub fn describe(&self, step: &Step) -> String {
        let args = step.args.iter().map(|arg| if self.has_from_variable(arg) { HIDDEN } else { arg });
        let words = [step.tool.as_str()].into_iter().chain(args).map(deferred::masked);
        let line = words.collect::<Vec<_>>().join(" ").split_whitespace().collect::<Vec<_>>().join(" ");
        line.char_indices().nth(100).map_or(line.clone(), |(end, _)| format!("{}…", &line[..end]))
    }
}

/// The configuration as a tool gets it: as `config show` has it, but with `$` single.
pub(crate) fn tool_input(shown: serde_json::Value) -> Arc<[u8]> {
    format!("{}\n", shown.to_string().replace("$$", "$")).into_bytes().into()
}

pub(crate) const RUN: &str = "run";

pub(crate) const VAULT: &str = "vault-client";

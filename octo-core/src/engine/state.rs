//! What is stored about a deployment besides its revisions: intent and history.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::revision::Entry;
use super::{ActionRun, Outcome, RevisionSummary};
use crate::config::Scale;
use crate::model::{Map, is_default};
use crate::operator::Origin;
use crate::{Error, Result};

/// The version of every stored document. A later release reads this one, and this one refuses a later one.
const FORMAT: u32 = 1;

/// Intent and history, under the key `state`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Intent {
    pub revisions: Vec<RevisionSummary>,
    /// The revision that should run. Unset before the first change, and after `down`.
    pub current: Option<u32>,
    /// The revision that a failed update returns to.
    pub good: Option<u32>,
    /// Stopped by hand, so not to be repaired.
    pub stopped: BTreeSet<String>,
    pub scale: Map<Scale>,
    /// For each service, how far its `init` steps got.
    pub initialised: Map<Initialised>,
    /// For each `CONSUMER/REQUIREMENT`, a hash of the `joined` steps that have run for it.
    pub joined: Map<String>,
    /// For each service with join or leave actions, the replicas that are members.
    pub members: Map<BTreeSet<u32>>,
    /// Where it was last started from.
    #[serde(skip_serializing_if = "is_default")]
    pub origin: Option<Origin>,
    /// The origin of each service that `origin` hasn't taken over from another one.
    #[serde(skip_serializing_if = "is_default")]
    pub orphans: Map<Origin>,
    /// Those of `stopped` that a `down` of some services has removed.
    #[serde(skip_serializing_if = "is_default")]
    pub removed: BTreeSet<String>,
    /// The services that were stopped for listening too widely.
    #[serde(skip_serializing_if = "is_default")]
    pub exposed: Map<Exposed>,
}

/// A version of a service that only a person may start again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Exposed {
    pub hash: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Initialised {
    /// The version of the service that they ran for.
    pub hash: String,
    pub done: usize,
}

/// The last runs of actions, under the key `actions`. They are apart because they run without the lock.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct ActionLog {
    pub runs: Vec<ActionRun>,
}

impl Intent {
    pub fn summary(&self, number: u32) -> Option<&RevisionSummary> {
        self.revisions.iter().find(|summary| summary.revision == number)
    }

    pub fn summary_mut(&mut self, number: u32) -> Option<&mut RevisionSummary> {
        self.revisions.iter_mut().find(|summary| summary.revision == number)
    }

    /// Why this version of the service was stopped, if it was for listening too widely.
    pub fn exposure_of(&self, entry: &Entry) -> Option<&str> {
        let exposed = self.exposed.get(&entry.name).filter(|exposed| exposed.hash == entry.hash(0))?;
        Some(&exposed.reason)
    }

    /// Forgets what kept the services that a person now starts from running.
    pub fn release(&mut self, is_started: impl Fn(&String) -> bool) {
        self.stopped.retain(|name| !is_started(name));
        self.removed.retain(|name| !is_started(name));
        self.exposed.retain(|name, _| !is_started(name));
    }

    /// How the change to the current revision ended.
    pub fn outcome(&self) -> Option<Outcome> {
        Some(self.summary(self.current?)?.outcome)
    }

    /// Whether the latest change was to these very inputs, and failed.
    pub fn has_rejected(&self, fingerprint: &str) -> bool {
        let failed = |last: &RevisionSummary| matches!(last.outcome, Outcome::Failed | Outcome::RolledBack);
        self.revisions.last().is_some_and(|last| failed(last) && last.fingerprint == fingerprint)
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    data: T,
}

/// `data` as a stored document.
pub(super) fn encode(data: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(&Envelope { format: FORMAT, data })
        .map_err(|cause| Error::state(format!("can't store state: {cause}")))
}

/// Reads a stored document. `name` says which, for the user.
pub(super) fn decode<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    let damaged = |cause: serde_json::Error| {
        // The parser's message may quote the content, which may be secret.
        Error::state(format!("{name} is damaged at byte {}", cause.column())).with_hint(
            "restore it from a backup, or remove it and run `octoctl start`; running services and volumes are kept",
        )
    };
    let Envelope { format, data } =
        serde_json::from_slice::<Envelope<&serde_json::value::RawValue>>(bytes).map_err(damaged)?;
    if format > FORMAT {
        return Err(Error::state(format!("{name} has format {format}, and this version reads up to {FORMAT}"))
            .with_hint("use the newer octoctl that wrote it"));
    }
    serde_json::from_str(data.get()).map_err(damaged)
}

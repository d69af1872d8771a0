//! What a deployment should be. Commands edit this, and nothing else.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use crate::model::{Map, is_default};
use crate::operator::Origin;
use crate::revision::entry::Entry;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Goal {
    /// The revision that should run. Unset before the first change, and after `down`.
    pub revision: Option<u32>,
    pub services: Map<ServiceGoal>,
    pub phase: Phase,
    /// It outlives its change, so that `rollback` finishes it even after a command for some other service.
    #[serde(skip_serializing_if = "is_default")]
    pub way_back: Option<WayBack>,
}

/// A rollback, or the undoing of a failed change, that `services` have not finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WayBack {
    pub to: u32,
    pub services: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ServiceGoal {
    /// The last revision whose version of this service was seen good. A failed update returns to it.
    pub proven: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub run: Run,
    /// It has left the revision, and its units go once the change is good.
    #[serde(skip_serializing_if = "is_default")]
    pub dropped: bool,
    /// The units that must start anew, by name. Starting one takes it off.
    #[serde(skip_serializing_if = "is_default")]
    pub restarts: Map<RestartCause>,
    /// The units of another tool, and ours beside them, that ran when the change began. They run again if it fails.
    #[serde(skip_serializing_if = "is_default")]
    pub displaced: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub exposed: Option<Exposed>,
    /// The hash of the version whose containers were started with other secret or config files than it has. They keep
    /// those until a command brings files.
    #[serde(skip_serializing_if = "is_default")]
    pub reread: Option<String>,
    /// It was last deployed as Compose does it: its containers bind the user's files whatever those hold, never a copy.
    #[serde(skip_serializing_if = "is_default")]
    pub binds_live: bool,
}

/// Whether a service should run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Run {
    #[default]
    Running,
    /// Its change failed or was put aside. What runs goes on, and only a command takes it further.
    Paused,
    /// Stopped by hand.
    Stopped,
    /// Stopped until the host has booted again.
    Suspended,
    /// Taken down.
    Removed,
    /// Its takeover from another tool failed, so that tool's units run again.
    HandedBack,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RestartCause {
    Asked,
    /// It is a job with `job: always`.
    EveryStart,
    /// This dependency, which has `restart: true`, starts anew.
    Follows(String),
    /// This service, whose network it shares, has started anew.
    LostNetwork(String),
    Unhealthy,
    /// It uses files that a later version has changed.
    FilesChanged,
}

/// A version of a service that listened too widely. Only a person may start it again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Exposed {
    pub hash: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    #[default]
    Settled,
    Changing(Change),
}

/// A change that has begun, and has neither committed nor been given up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Change {
    pub kind: ChangeKind,
    pub services: BTreeSet<String>,
    pub on_failure: OnFailure,
    /// What holds again if it is reverted.
    pub earlier_origins: Origins,
    /// The services that didn't run when it began, and that going back must not start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub idle: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ChangeKind {
    /// To what the files say.
    Update,
    /// To a copy of this earlier revision.
    Rollback { to: u32 },
    /// Back from this revision, which failed.
    Revert { failed: u32 },
    /// The wanted revision is started again, as by `restart` or a boot.
    Restart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnFailure {
    Revert,
    Pause,
}

/// Which files a deployment's services came from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Origins {
    /// Where it was last started from.
    pub origin: Option<Origin>,
    /// The origin of each service that `origin` hasn't taken over from another one.
    pub orphans: Map<Origin>,
    /// The revision of each service whose version comes from a user's rollback instead.
    #[serde(skip_serializing_if = "is_default")]
    pub rollbacks: Map<u32>,
}

impl Goal {
    pub fn service(&self, name: &str) -> &ServiceGoal {
        static UNKNOWN: LazyLock<ServiceGoal> = LazyLock::new(ServiceGoal::default);
        self.services.get(name).unwrap_or(&UNKNOWN)
    }

    pub fn service_mut(&mut self, name: &str) -> &mut ServiceGoal {
        self.services.entry(name.to_owned()).or_default()
    }

    pub fn change(&self) -> Option<&Change> {
        match &self.phase {
            Phase::Changing(change) => Some(change),
            Phase::Settled => None,
        }
    }

    /// Whether none of the service's own units should run.
    pub fn is_stopped(&self, name: &str) -> bool {
        match self.service(name).run {
            Run::Stopped | Run::Suspended | Run::Removed | Run::HandedBack => true,
            Run::Running | Run::Paused => false,
        }
    }

    pub fn is_removed(&self, name: &str) -> bool {
        self.service(name).run == Run::Removed
    }

    /// See [`ServiceGoal::reread`].
    pub fn has_reread(&self, entry: &Entry) -> bool {
        self.service(&entry.name).reread.as_deref() == Some(entry.hash(0))
    }

    /// Why this version of the service was stopped, if it was for listening too widely.
    pub fn exposure_of(&self, entry: &Entry) -> Option<&str> {
        let exposed = self.service(&entry.name).exposed.as_ref().filter(|exposed| exposed.hash == entry.hash(0))?;
        Some(&exposed.reason)
    }
}

//! What is stored about a deployment: its goal, receipts, history and secrets, and the lock that guards them.

pub(crate) mod format;
pub(crate) mod front;
pub(crate) mod goal;
pub(crate) mod history;
pub(crate) mod journal;
pub(crate) mod lock;
pub(crate) mod mask;
mod migrate;
pub(crate) mod receipts;
pub(crate) mod relocation;
pub(crate) mod repository;
pub(crate) mod secrets;
mod unescape;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use self::goal::{Goal, Origins};
use self::history::{Migration, Outcome, RevisionSummary};
use self::receipts::Receipts;
use crate::config::Scale;
use crate::model::{Map, is_default};
use crate::revision::entry::Entry;

/// The document `state`. Only the holder of the lock writes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DeploymentState {
    pub goal: Goal,
    /// By service.
    pub receipts: Map<Receipts>,
    /// Oldest first.
    pub revisions: Vec<RevisionSummary>,
    /// The hashes of the content that each kept revision refers to.
    pub content: BTreeMap<u32, BTreeSet<String>>,
    /// The fingerprint of the input that failed last. A control loop doesn't try it again.
    pub rejected: Option<String>,
    /// For each revision, the services whose `init` steps and run as a job were all done in it. One leaves when its
    /// data is deleted, or restored to an earlier state for a forced rollback.
    pub applied: BTreeMap<u32, BTreeSet<String>>,
    pub scale: Map<Scale>,
    pub origins: Origins,
    /// Who has the agent, of those that share the deployment. Unset is whoever has this store in their state folder.
    #[serde(skip_serializing_if = "is_default")]
    pub agent: Option<AgentPlace>,
    /// The agent at the backend restores the stack after a boot.
    #[serde(skip_serializing_if = "is_default")]
    pub autostart: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AgentPlace {
    Backend,
    /// The state folder with this id.
    Caller {
        id: String,
        host: String,
    },
}

impl DeploymentState {
    pub fn summary(&self, number: u32) -> Option<&RevisionSummary> {
        self.revisions.iter().find(|summary| summary.revision == number)
    }

    /// The revisions that changed the service, after the oldest that is kept, which stands for those that aren't.
    pub fn changes_of(&self, service: &str) -> impl DoubleEndedIterator<Item = &RevisionSummary> {
        let has_changed_it = move |summary: &&RevisionSummary| summary.changed.iter().any(|name| name == service);
        self.revisions.first().into_iter().chain(self.revisions.iter().filter(has_changed_it))
    }

    /// The rollback that has given the service its version, if one has.
    pub fn standing_rollback(&self, service: &str) -> Option<&RevisionSummary> {
        self.summary(*self.origins.rollbacks.get(service)?)
    }

    /// When the version of the service that last ran was taken from its files. A rollback only copies a revision.
    pub fn first_deployed(&self, service: &str) -> Option<crate::Timestamp> {
        let last = self.changes_of(service).rfind(|it| !matches!(it.outcome, Outcome::Failed | Outcome::RolledBack))?;
        self.revisions.iter().find(|summary| summary.fingerprint == last.fingerprint).map(|summary| summary.time)
    }

    pub fn summary_mut(&mut self, number: u32) -> Option<&mut RevisionSummary> {
        self.revisions.iter_mut().find(|summary| summary.revision == number)
    }

    /// How the change to the wanted revision ended.
    pub fn outcome(&self) -> Option<Outcome> {
        Some(self.summary(self.goal.revision?)?.outcome)
    }

    /// The revision that should run or, after `down`, the last that did.
    pub fn last_revision(&self) -> Option<u32> {
        let last_run = self.revisions.iter().rfind(|summary| summary.outcome != Outcome::RolledBack);
        self.goal.revision.or(last_run.map(|summary| summary.revision))
    }

    pub fn receipts(&self, service: &str) -> &Receipts {
        static NONE: LazyLock<Receipts> = LazyLock::new(Receipts::default);
        self.receipts.get(service).unwrap_or(&NONE)
    }

    pub fn receipts_mut(&mut self, service: &str) -> &mut Receipts {
        self.receipts.entry(service.to_owned()).or_default()
    }

    pub fn last_good(&self) -> Option<u32> {
        self.revisions.iter().rfind(|summary| summary.outcome == Outcome::Good).map(|summary| summary.revision)
    }

    /// The irreversible steps that were begun after `revision`, each with its own revision.
    pub fn irreversible_after(&self, revision: u32) -> impl Iterator<Item = (u32, &Migration)> {
        let later = self.revisions.iter().filter(move |summary| summary.revision > revision);
        let steps = later.flat_map(|summary| summary.migrations.iter().map(|step| (summary.revision, step)));
        steps.filter(|(_, step)| step.irreversible)
    }

    /// Makes the service's receipts those of revision `to`, in which it is `entry`.
    pub fn go_back(&mut self, name: &str, entry: Option<&Entry>, to: u32) {
        self.receipts.entry(name.to_owned()).and_modify(|receipts| receipts.go_back(entry, to));
        // Going back undoes no step, so a revision that is returned to finds its own still applied.
        if let Some(entry) = entry.filter(|_| self.applied.get(&to).is_some_and(|services| services.contains(name))) {
            self.receipts_mut(name).vouch_for(entry, to);
        }
    }
}

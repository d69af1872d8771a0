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
pub(crate) mod repository;
pub(crate) mod secrets;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use self::goal::{Goal, Origins};
use self::history::{Migration, Outcome, RevisionSummary};
use self::receipts::Receipts;
use crate::config::Scale;
use crate::model::Map;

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
    /// The revisions whose data is gone: restored to an earlier state for a forced rollback, or deleted.
    pub voided: BTreeSet<u32>,
    pub scale: Map<Scale>,
    pub origins: Origins,
}

impl DeploymentState {
    pub fn summary(&self, number: u32) -> Option<&RevisionSummary> {
        self.revisions.iter().find(|summary| summary.revision == number)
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

    /// The irreversible steps that were begun for a version which its service has not been seen good in.
    pub fn unproven_irreversible(&self) -> impl Iterator<Item = (u32, &Migration)> {
        let steps = self.revisions.iter().flat_map(|it| it.migrations.iter().map(|step| (it.revision, step)));
        steps.filter(|(revision, step)| {
            let proven = self.goal.service(&step.service).proven;
            step.irreversible && proven.is_some_and(|proven| proven < *revision)
        })
    }
}

//! Opens a `state` of format 1, which had one good revision for the whole stack, and receipts only for the last version.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use super::DeploymentState;
use super::goal::{Change, ChangeKind, Exposed, OnFailure, Origins, Phase, Run};
use super::history::{Outcome, RevisionSummary};
use crate::config::Scale;
use crate::model::{Map, is_default};
use crate::operator::Origin;
use crate::revision::Revision;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Format1 {
    pub revisions: Vec<RevisionSummary>,
    current: Option<u32>,
    good: Option<u32>,
    stopped: BTreeSet<String>,
    scale: Map<Scale>,
    initialised: Map<Initialised>,
    /// By `CONSUMER/REQUIREMENT`.
    joined: Map<String>,
    members: Map<BTreeSet<u32>>,
    origin: Option<Origin>,
    orphans: Map<Origin>,
    removed: BTreeSet<String>,
    exposed: Map<Exposed>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Initialised {
    hash: String,
    done: usize,
}

/// `kept` has those of its revisions that can be read.
pub(super) fn from_format_1(old: &Format1, kept: &BTreeMap<u32, Arc<Revision>>) -> DeploymentState {
    let mut state = DeploymentState {
        revisions: old.revisions.clone(),
        scale: old.scale.clone(),
        origins: Origins { origin: old.origin.clone(), orphans: old.orphans.clone(), ..Origins::default() },
        ..DeploymentState::default()
    };
    // Fingerprints now cover the hash of large content, and not the content.
    for summary in &mut state.revisions {
        if let Some(revision) = kept.get(&summary.revision) {
            summary.fingerprint = revision.fingerprint();
        }
    }
    let failed = state.revisions.last().filter(|last| matches!(last.outcome, Outcome::Failed | Outcome::RolledBack));
    state.rejected = failed.map(|last| last.fingerprint.clone());
    add_goal(&mut state, old, kept);
    add_receipts(&mut state, old, kept);
    state
}

fn add_goal(state: &mut DeploymentState, old: &Format1, kept: &BTreeMap<u32, Arc<Revision>>) {
    let entries =
        |number: Option<u32>| number.and_then(|it| kept.get(&it)).into_iter().flat_map(|it| it.entries.keys());
    state.goal.revision = old.current;
    for name in entries(old.good) {
        state.goal.service_mut(name).proven = old.good;
    }
    let outcome = state.outcome();
    for name in entries(old.current) {
        state.goal.service_mut(name).run = if outcome == Some(Outcome::Failed) { Run::Paused } else { Run::Running };
    }
    if let Some(current) = old.current.and_then(|number| kept.get(&number))
        && outcome == Some(Outcome::Unfinished)
    {
        for (name, service) in &mut state.goal.services {
            service.dropped = !current.entries.contains_key(name);
        }
        state.scale = current.scale.clone();
        state.goal.phase = Phase::Changing(Change {
            kind: unfinished_kind(state, current.number),
            services: state.goal.services.keys().cloned().collect(),
            on_failure: OnFailure::Revert,
            earlier_origins: state.origins.clone(),
            idle: Default::default(),
        });
    }
    for name in &old.stopped {
        state.goal.service_mut(name).run = if old.removed.contains(name) { Run::Removed } else { Run::Stopped };
    }
    for (name, exposed) in &old.exposed {
        state.goal.service_mut(name).exposed = Some(exposed.clone());
    }
}

/// Format 1 told a rollback from an update only by the spelling of its cause.
fn unfinished_kind(state: &DeploymentState, number: u32) -> ChangeKind {
    let target = state.summary(number).and_then(|summary| summary.cause.strip_prefix("rollback to ")?.parse().ok());
    target.map_or(ChangeKind::Update, |to| ChangeKind::Rollback { to })
}

fn add_receipts(state: &mut DeploymentState, old: &Format1, kept: &BTreeMap<u32, Arc<Revision>>) {
    let good = old.revisions.iter().filter(|summary| summary.outcome == Outcome::Good);
    for revision in good.filter_map(|summary| kept.get(&summary.revision)) {
        for entry in revision.entries.values().filter(|entry| entry.replicas() > 0) {
            let receipts = state.receipts_mut(&entry.name);
            receipts.good_in = Some(revision.number);
            receipts.hooks.clear();
            receipts.adopt(entry, revision.number);
            receipts.vouch_for(entry, revision.number);
            if receipts.has_applied(entry) {
                state.applied.entry(revision.number).or_default().insert(entry.name.clone());
            }
        }
    }
    let current = old.current.and_then(|number| kept.get(&number));
    for (name, entry) in current.iter().flat_map(|revision| &revision.entries) {
        let number = old.current.unwrap_or_default();
        let receipts = state.receipts_mut(name);
        match old.initialised.get(name).filter(|initialised| initialised.hash == entry.hash(0)) {
            Some(initialised) => receipts.version_mut(entry, number).steps = initialised.done,
            // A revision counted as good although its stopped services had run nothing. To repeat is the lesser harm.
            None if old.stopped.contains(name) => receipts.forget_units(),
            // Its unit tells how far it has got.
            None if entry.is_job() => _ = receipts.version_mut(entry, number),
            None => {}
        }
    }
    for (name, receipts) in &mut state.receipts {
        if old.current.is_none() || old.removed.contains(name) {
            receipts.forget_units();
            // Format 1 doesn't tell whether its data went with it.
            receipts.good_in = None;
        }
    }
    for (key, hash) in &old.joined {
        if let Some((consumer, requirement)) = key.split_once('/') {
            state.receipts_mut(consumer).joined.insert(requirement.to_owned(), hash.clone());
        }
    }
    for (name, members) in &old.members {
        state.receipts_mut(name).members = Some(members.clone());
    }
    state.receipts.retain(|_, receipts| !is_default(receipts));
}

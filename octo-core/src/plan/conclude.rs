//! The end of a change: it commits, or its goal is edited to go back or to pause.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::agenda::Agenda;
use super::progress::{Failure, FailureCause, Stage};
use super::snapshot::Seen;
use super::world::World;
use super::{edit, rotations, writers};
use crate::model::{FailureAction, Map};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::goal::{Change, ChangeKind, OnFailure, Phase, RestartCause, Run, WayBack};
use crate::state::history::{Migration, Outcome};
use crate::{ErrorKind, Timestamp};

/// What one service's failure means for the change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weight {
    /// All its dependants have `required: false`, so it is only a warning.
    Tolerated,
    /// The change didn't touch it. That is an error, but no reason to go back.
    Bystander,
    /// Its backend was lost, so nothing is known against the change.
    Outage,
    Fatal,
}

/// What follows a change that has failed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Recovery {
    /// The goal is now this revision.
    Reverting(u32),
    /// The goal is now that another tool's units run again.
    HandingBack,
    /// This step is irreversible.
    Barred(Migration),
    /// The earlier versions have a volume that has since passed to another service.
    HandedOver { volume: String, taker: String },
    /// It was asked not to go back.
    Paused,
    /// Nothing was good before.
    FirstStart,
    /// It was to nothing new.
    NothingToUndo,
    /// It was itself the way back.
    RevertFailed,
}

pub(crate) fn weigh(world: &World, agenda: &Agenda, name: &str) -> Weight {
    let progress = agenda.progress(name);
    let is_touched = progress.is_some_and(|progress| progress.reason.is_some());
    let failure = progress.and_then(|progress| progress.failure.as_ref());
    // The same failure in a version that replaces a good one would leave a working service broken.
    let breaks_nothing =
        |entry: &Arc<Entry>| entry.is_job() || world.proven(name).is_none() || world.is_version_proven(entry);
    match failure {
        Some(failure) if failure.error.kind() == ErrorKind::Unavailable => Weight::Outage,
        Some(Failure { cause: FailureCause::Exposed, .. }) if is_touched => Weight::Fatal,
        _ if agenda.node(name).is_optional && world.entry(name).is_some_and(breaks_nothing) => Weight::Tolerated,
        Some(Failure { cause: FailureCause::Blocked, .. }) => Weight::Fatal,
        _ if !is_touched && world.entry(name).is_some_and(|entry| world.is_version_proven(entry)) => Weight::Bystander,
        _ => Weight::Fatal,
    }
}

fn failure_action(world: &World, name: &str) -> FailureAction {
    world.entry(name).and_then(|entry| entry.service.update_config().failure_action).unwrap_or_default()
}

/// Whether the service's failure keeps the others from going on. A restart or a way back brings up all that it can.
pub(super) fn aborts(world: &World, agenda: &Agenda, name: &str) -> bool {
    world.is_changing(name)
        && world.change().is_some_and(|change| change.kind == ChangeKind::Update)
        && weigh(world, agenda, name) == Weight::Fatal
        && failure_action(world, name) != FailureAction::Continue
}

/// Ends a change in which nothing fatal has happened. It vouches only for the services that it has seen good.
pub(crate) fn commit(world: &mut World, agenda: &Agenda) {
    let Phase::Changing(change) = std::mem::take(&mut world.state.goal.phase) else { return };
    let Some(revision) = world.wanted().cloned() else { return };
    let is_accepted = |name: &String| {
        let is_good = agenda.progress(name).is_some_and(|progress| match progress.stage {
            Stage::Failed => weigh(world, agenda, name) == Weight::Tolerated,
            stage => stage == Stage::Ready,
        });
        (is_good && change.services.contains(name)) || world.is_proven(name)
    };
    let accepted: Vec<&String> = revision.entries.keys().filter(|name| is_accepted(name)).collect();
    let is_whole = accepted.len() == revision.entries.len();
    for name in accepted {
        world.state.goal.service_mut(name).proven = Some(revision.number);
        // A version of which nothing runs hasn't touched the data.
        if !world.state.goal.is_removed(name) && revision.entries[name].replicas() > 0 {
            world.state.receipts_mut(name).good_in = Some(revision.number);
        }
    }
    for name in &change.services {
        let service = world.state.goal.service_mut(name);
        service.restarts.clear();
        service.displaced.clear();
        service.reread.take_if(|hash| revision.entries.get(name).is_none_or(|entry| entry.hash(0) != hash));
        if !world.snapshot.all_of(name).iter().any(Seen::is_running_step) {
            world.state.receipts.entry(name.clone()).and_modify(|receipts| receipts.running = None);
        }
    }
    if let Some(summary) = world.state.summary_mut(revision.number) {
        if is_whole {
            summary.outcome = Outcome::Good;
        } else if summary.outcome == Outcome::Unfinished && change.kind != ChangeKind::Restart {
            summary.outcome = Outcome::Partial;
        }
    }
    let applied = revision.entries.values().filter(|entry| world.state.receipts(&entry.name).has_applied(entry));
    let applied = Vec::from_iter(applied.map(|entry| entry.name.clone()));
    world.state.applied.entry(revision.number).or_default().extend(applied);
    note_arrivals(world, &change);
    // Only now is it true.
    if let ChangeKind::Revert { failed } = change.kind
        && let Some(summary) = world.state.summary_mut(failed).filter(|_| failed != revision.number)
    {
        summary.outcome = Outcome::RolledBack;
    }
}

/// A way back is over once each of its services is there, or has been taken elsewhere by `change`.
fn note_arrivals(world: &mut World, change: &Change) {
    let Some(mut way) = world.state.goal.way_back.take() else { return };
    let has_arrived = |name: &String| {
        let entry = world.entry(name);
        let should_run =
            entry.is_some_and(|it| !it.is_job() && it.replicas() > 0) && !world.state.goal.is_stopped(name);
        let is_astray = |seen: &Seen| seen.has_processes() && entry.is_none_or(|entry| !seen.is_of(entry));
        world.is_proven(name)
            && !world.snapshot.members(name).any(is_astray)
            && (!should_run || world.snapshot.has_live_member(name))
    };
    way.services.retain(|name| !change.services.contains(name) && !has_arrived(name));
    world.state.goal.way_back = Some(way).filter(|way| !way.services.is_empty());
}

/// Ends a change in which `culprit` has failed with `message`, and sets the goal that follows.
pub(crate) fn give_up(world: &mut World, agenda: &Agenda, culprit: &str, message: &str, now: Timestamp) -> Recovery {
    let Phase::Changing(change) = std::mem::take(&mut world.state.goal.phase) else { return Recovery::NothingToUndo };
    for name in &change.services {
        let hash = world.entry(name).map(|entry| entry.hash(0).to_owned());
        let service = world.state.goal.service_mut(name);
        // It still has other files than its version, so the next apply must restart it.
        if std::mem::take(&mut service.restarts).into_values().any(|cause| cause == RestartCause::FilesChanged) {
            service.reread = hash;
        }
    }
    if matches!(change.kind, ChangeKind::Revert { .. }) {
        return Recovery::RevertFailed;
    }
    if matches!(change.kind, ChangeKind::Rollback { .. }) {
        world.state.goal.way_back = None;
    }
    let failed = world.state.goal.revision.unwrap_or_default();
    let is_news = change.kind != ChangeKind::Restart && world.state.outcome() != Some(Outcome::Good);
    if let Some(summary) = world.state.summary_mut(failed).filter(|_| is_news) {
        summary.outcome = Outcome::Failed;
        summary.error = Some(message.to_owned());
        world.state.rejected = Some(summary.fingerprint.clone());
    }
    let bar = bar(world, &change).cloned();
    let has_way_back = world.state.goal.services.keys().any(|name| world.proven(name).is_some());
    let may_go_back = change.on_failure == OnFailure::Revert && bar.is_none();
    let handed_back = if may_go_back { hand_back(world, &change) } else { BTreeSet::new() };
    let recovery = match bar {
        _ if !is_news => Recovery::NothingToUndo,
        _ if !has_way_back => Recovery::FirstStart,
        Some(step) => Recovery::Barred(step),
        None if !may_go_back || failure_action(world, culprit) != FailureAction::Rollback => Recovery::Paused,
        None => match writers::taken_since(world, &change.services) {
            Some((volume, taker)) => Recovery::HandedOver { volume, taker },
            None => return Recovery::Reverting(revert(world, agenda, change, now)),
        },
    };
    for name in &change.services {
        if is_news || !world.is_proven(name) {
            edit::pause(world, name);
        }
    }
    if handed_back.is_empty() {
        return recovery;
    }
    edit::begin(world, Change { kind: ChangeKind::Revert { failed }, services: handed_back, ..change });
    Recovery::HandingBack
}

/// An irreversible step that going back would pass. Whose step it is doesn't matter, as services share their data.
fn bar<'a>(world: &'a World, change: &Change) -> Option<&'a Migration> {
    let state = &world.state;
    // After a forced rollback even a proven version has steps to run, which its way back would only repeat.
    let has_steps_due = |name: &str| world.entry(name).is_some_and(|it| state.receipts(name).due_init(it).is_some());
    let returning = change.services.iter().filter(|name| !world.is_proven(name) || has_steps_due(name));
    let oldest = returning.map(|name| state.goal.service(name).proven.or(state.last_good()).unwrap_or(0)).min()?;
    state.irreversible_after(oldest).map(|(_, step)| step).next()
}

fn hand_back(world: &mut World, change: &Change) -> BTreeSet<String> {
    let mut services = change.services.clone();
    // That tool's units may be stopped, and still be later than our last version, whose data they have moved on.
    let is_theirs = |name: &String| {
        let is_ours = |seen: &Seen| world.proven(name).is_some_and(|proven| seen.is_of(proven));
        world.snapshot.members(name).any(|seen| seen.unit.foreign) && !world.snapshot.members(name).any(is_ours)
    };
    services.retain(|name| !world.state.goal.service(name).displaced.is_empty() || is_theirs(name));
    for name in &services {
        world.state.goal.service_mut(name).run = Run::HandedBack;
    }
    services
}

/// Whether an earlier revision has brought the service, which runs without fault though nobody has seen it good. Going
/// back would remove it, and it is none of what has `failed`.
fn is_earlier_newcomer(world: &World, agenda: &Agenda, failed: &Revision, name: &String) -> bool {
    let is_changed = world.state.summary(failed.number).is_none_or(|summary| summary.changed.contains(name));
    let runs = |entry: &Arc<Entry>| {
        let is_well = |seen: &Seen| seen.is_of(entry) && !seen.unit.has_ended() && !seen.was_stopped();
        world.snapshot.has_members(name) && world.snapshot.members(name).all(is_well)
    };
    let has_failed =
        agenda.failures().any(|(failing, failure)| failing == name && !matches!(failure.cause, FailureCause::Blocked));
    // It may have taken over a volume or port that the way back needs.
    let is_in_the_way = |entry: &Arc<Entry>| {
        world
            .state
            .goal
            .services
            .keys()
            .filter_map(|other| world.proven(other))
            .any(|other| have_in_common(entry, other))
    };
    let may_stay = failed.entries.get(name).is_some_and(|entry| runs(entry) && !is_in_the_way(entry));
    world.proven(name).is_none() && !is_changed && !has_failed && may_stay
}

/// Whether both have one volume, or publish one port.
fn have_in_common(one: &Entry, other: &Entry) -> bool {
    let has_volume = |name: &String| other.volumes.values().any(|volume| volume.name == *name);
    let has_port = |port: &String| other.service.ports.iter().any(|it| it.published.as_ref() == Some(port));
    one.volumes.values().any(|volume| has_volume(&volume.name))
        || one.service.ports.iter().flat_map(|port| &port.published).any(has_port)
}

/// Makes it the goal that each service of `change` is as it was last seen good. Gives the revision that says so.
pub(crate) fn revert(world: &mut World, agenda: &Agenda, mut change: Change, now: Timestamp) -> u32 {
    let Some(failed) = world.wanted().cloned() else { return 0 };
    change.services.retain(|name| !is_earlier_newcomer(world, agenda, &failed, name));
    let mut services = BTreeSet::new();
    for name in &change.services {
        let proven = world.proven(name).cloned();
        let is_touched = agenda.progress(name).is_some_and(|progress| progress.reason.is_some());
        let is_astray = |seen: &Seen| seen.was_stopped() || proven.as_ref().is_none_or(|entry| !seen.is_of(entry));
        if is_touched || !world.is_proven(name) || world.snapshot.members(name).any(is_astray) {
            services.insert(name.clone());
        }
        let has_unit = proven.as_ref().is_some_and(|entry| world.snapshot.members(name).any(|seen| seen.is_of(entry)));
        let service = world.state.goal.service_mut(name);
        // What the failed revision brought goes. What it was only going to remove stays.
        service.dropped = proven.is_none() && failed.entries.contains_key(name) && service.run != Run::HandedBack;
        if service.run == Run::Paused {
            service.run = Run::Running;
        }
        if change.idle.contains(name) && service.run == Run::Running && !service.dropped {
            service.run = if has_unit { Run::Stopped } else { Run::Removed };
            services.insert(name.clone());
        }
        let number = service.proven.unwrap_or_default();
        world.state.go_back(name, proven.as_deref(), number);
    }
    let target = want_proven(world, &failed, &change.services, now);
    world.state.scale.retain(|name, _| !change.services.contains(name));
    let scaled = change.services.iter().filter_map(|name| Some((name, world.proven_revision(name)?.scale.get(name)?)));
    let scaled: Vec<_> = scaled.map(|(name, scale)| (name.clone(), *scale)).collect();
    world.state.scale.extend(scaled);
    let origins = &mut world.state.origins;
    origins.origin.clone_from(&change.earlier_origins.origin);
    origins.rollbacks.clone_from(&change.earlier_origins.rollbacks);
    origins.orphans.retain(|name, _| !target.entries.contains_key(name));
    origins.orphans.extend(change.earlier_origins.orphans.clone());
    // The way back takes as long as it takes, and nothing of it goes unwatched.
    world.orders.timeout = None;
    world.orders.no_wait = false;
    world.orders.detach = false;
    world.orders.no_start = false;
    world.orders.renews_volumes.clear();
    world.orders.in_place.clear();
    world.orders.unordered.clear();
    world.state.goal.way_back = Some(WayBack { to: target.number, services: services.clone() });
    edit::mark_outdated_files(world, &services, &failed);
    edit::begin(world, Change { kind: ChangeKind::Revert { failed: failed.number }, services, ..change });
    target.number
}

/// Makes a revision the wanted one that has `services` as they were proven, and the others as they are in `failed`.
fn want_proven(world: &mut World, failed: &Revision, services: &BTreeSet<String>, now: Timestamp) -> Arc<Revision> {
    let mut entries = failed.entries.clone();
    entries.retain(|name, _| !services.contains(name));
    entries.extend(services.iter().filter_map(|name| Some((name.clone(), world.proven(name)?.clone()))));
    let proven: BTreeSet<u32> = world.state.goal.services.values().filter_map(|service| service.proven).collect();
    let mut candidates = proven.iter().rev().filter_map(|number| world.revisions.get(number));
    let latest = candidates.clone().next().map_or_else(|| failed.clone(), |latest| Revision::clone(latest));
    let lacks_actions = entries.iter().any(|(name, entry)| {
        failed.entries.get(name).is_some_and(|lender| rotations::needs_actions_of(&world.state, lender, entry))
    });
    if let Some(same) =
        candidates.find(|it| it.number != failed.number && it.entries == entries && !lacks_actions).cloned()
    {
        world.state.goal.revision = Some(same.number);
        return same;
    }
    // Services were proven apart, or must borrow an action, so no stored revision is what should run.
    let mut mixed = Revision { entries: Map::new(), scale: Map::new(), ..latest };
    for name in entries.keys() {
        let source = world.proven_revision(name).filter(|_| services.contains(name)).map_or(failed, AsRef::as_ref);
        mixed.carry(source, |other| other == name);
        mixed.scale.extend(source.scale.get(name).map(|scale| (name.clone(), *scale)));
    }
    rotations::lend_actions(&world.state, failed, &mut mixed);
    let rejected = world.state.rejected.clone();
    let mixed = edit::want(world, mixed, format!("undo of {}", failed.number), now);
    world.state.rejected = rejected;
    mixed
}

//! Edits of the goal that take units as they are, whichever tool made them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::edit::{begin_restart, mark_restart};
use super::snapshot::Seen;
use super::world::World;
use crate::operator::State;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::goal::{Phase, RestartCause, Run};

/// Whether the service has units, and another tool has made them all.
pub(crate) fn is_foreign(world: &World, name: &str) -> bool {
    world.snapshot.has_members(name) && !world.snapshot.has_own_member(name)
}

/// As [`is_foreign`], or if that tool has added replicas beside ours. Such units are started and restarted as they are.
pub(crate) fn is_as_found(world: &World, name: &str) -> bool {
    let (theirs, ours): (Vec<_>, Vec<_>) = world.snapshot.members(name).partition(|seen| seen.unit.foreign);
    // One of ours with the same number has taken its place.
    let is_replaced = |seen: &&Seen| ours.iter().any(|own| own.unit.identity.replica == seen.unit.identity.replica);
    !theirs.is_empty() && !theirs.iter().any(is_replaced)
}

/// Those of `services` that don't run, and not because a change that was cut short has stopped them.
pub(crate) fn idle(world: &World, revision: &Revision, services: &BTreeSet<String>) -> BTreeSet<String> {
    let is_idle = |name: &&String| match world.state.goal.change().filter(|change| change.services.contains(*name)) {
        Some(earlier) => earlier.idle.contains(*name),
        None => world.snapshot.members(name).all(|seen| seen.unit.has_ended() || seen.is_only_created()),
    };
    // Going back runs no job that has completed.
    let is_service = |name: &&String| revision.entries.get(*name).is_some_and(|entry| !entry.is_job());
    services.iter().filter(is_service).filter(is_idle).cloned().collect()
}

/// Has `services` run as they were last deployed. A job that has ended runs again.
pub(crate) fn start(world: &mut World, services: BTreeSet<String>) {
    for name in &services {
        let service = world.state.goal.service_mut(name);
        service.run = Run::Running;
        service.exposed = None;
        if let Some(job) = world.entry(name).filter(|entry| entry.is_job()).cloned() {
            mark_restart(world, &job, &RestartCause::Asked, |seen| seen.unit.has_ended());
        }
    }
    begin_restart(world, services);
}

/// Has the units of another tool run, as part of the change that this driver makes, if any. With `anew` those that run
/// are restarted.
pub(crate) fn resume(world: &mut World, services: &BTreeSet<String>, anew: bool) {
    for name in services {
        let is_due = |seen: &&Seen| anew || seen.unit.has_ended() || seen.is_only_created();
        let due = BTreeSet::from_iter(world.snapshot.members(name).filter(is_due).map(|seen| seen.name().clone()));
        let service = world.state.goal.service_mut(name);
        service.run = Run::HandedBack;
        service.restarts = due.iter().filter(|_| anew).map(|unit| (unit.clone(), RestartCause::Asked)).collect();
        service.displaced = due;
    }
    if world.change().is_some()
        && let Phase::Changing(change) = &mut world.state.goal.phase
    {
        change.services.extend(services.iter().cloned());
    }
    world.orders.resumed.extend(services.iter().cloned());
    world.orders.scope.get_or_insert_default().extend(services.iter().cloned());
}

/// Notes that the service's adopted units have been through their hooks, and that those which run are good.
pub(crate) fn vouch_for_adopted(world: &mut World, name: &str) {
    let Some((entry, number)) = world.entry(name).cloned().zip(world.state.goal.revision) else { return };
    let members = || world.snapshot.members(name);
    let has_run = members().any(|seen| seen.is_of(&entry) && !seen.is_only_created());
    // Going back to a version of ours from before that tool's would undo its deploy.
    if has_run && members().filter(|seen| seen.has_processes()).all(|seen| seen.is_of(&entry)) {
        world.state.goal.service_mut(name).proven = Some(number);
    }
    if has_run {
        world.state.receipts_mut(name).adopt(&entry, number);
    }
}

/// Sets [`binds_live`](crate::state::goal::ServiceGoal::binds_live) for `services`. The containers of `live` are known
/// to bind no copy. Any other that exists may have written to one, which its replacement must set aside.
pub(crate) fn keep_binds_live(
    world: &mut World,
    services: &BTreeSet<String>,
    before: Option<&Revision>,
    live: &BTreeSet<String>,
) {
    for name in services {
        let binds = |entry: &Arc<Entry>| !entry.bound().is_empty();
        let has_bound = before.and_then(|before| before.entries.get(name)).is_some_and(binds);
        let may_have_copy = has_bound && world.snapshot.has_own_member(name) && !live.contains(name);
        let has_binds = has_bound || world.entry(name).is_some_and(binds);
        world.state.goal.service_mut(name).binds_live = has_binds && !may_have_copy;
    }
}

/// Has containers start anew that have read an edit of a secret or config file which has since been undone.
pub(crate) fn undo_rereads(world: &mut World, services: &BTreeSet<String>) {
    for name in services {
        let Some(entry) = world.entry(name).filter(|entry| world.state.goal.has_reread(entry)).cloned() else {
            continue;
        };
        world.state.goal.service_mut(name).reread = None;
        if !entry.is_job() {
            mark_restart(world, &entry, &RestartCause::FilesChanged, |seen| seen.has_instance(State::Running));
        }
    }
}

/// In a change that starts nothing: a control loop must not start what it creates either.
pub(crate) fn hold_created(world: &mut World) {
    for name in world.change().map(|change| change.services.clone()).unwrap_or_default() {
        let Some(entry) = world.entry(&name) else { continue };
        let runs = |seen: &Seen| seen.is_of(entry) && !seen.unit.has_ended() && !seen.is_only_created();
        if !world.snapshot.members(&name).any(runs) {
            world.state.goal.service_mut(&name).run = Run::Stopped;
        }
    }
}

/// Has those of `units`, which are of `services`, removed that don't run. A service that keeps none is taken down.
pub(crate) fn remove_ended(world: &mut World, services: &BTreeSet<String>, units: &BTreeSet<String>) {
    let goes = |seen: &&Seen| units.contains(seen.name()) && (!seen.has_processes() || seen.is_only_created());
    let members = services.iter().flat_map(|name| world.snapshot.members(name));
    world.orders.sweep = members.filter(goes).map(|seen| seen.name().clone()).collect();
    let is_emptied = |name: &&String| world.snapshot.members(name).all(|seen| goes(&seen));
    let emptied = services.iter().filter(|name| world.snapshot.has_members(name)).filter(is_emptied).cloned().collect();
    super::edit::stop(world, &emptied, Run::Removed);
    for name in services {
        world.state.goal.service_mut(name);
    }
    world.orders.scope = Some(services.clone());
}

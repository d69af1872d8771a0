//! Turns decisions into progress and events.

use super::effects;
use super::listening::{Process, Sockets};
use super::site::Site;
use crate::event::{Phase, Wait};
use crate::model::EventKind;
use crate::operator::State;
use crate::plan::progress::{Expectation, ServiceProgress, Stage};
use crate::plan::reason::Reason;
use crate::plan::report::Action;
use crate::plan::snapshot::Seen;
use crate::plan::step::{Decision, Record, Step};
use crate::plan::world::World;
use crate::state::goal::{Change, ChangeKind};

pub(super) fn narrate(site: &Site, world: &World, name: &str, before: &ServiceProgress, decision: &Decision) {
    let after = &decision.progress;
    let revision = world.state.goal.revision;
    let emit = |kind, message| site.emit(kind, Some(name), revision, message);
    if let Some(drift) = after.repairs.drift.as_ref().filter(|_| before.repairs.drift.is_none()) {
        emit(EventKind::Drifted, format!("{name} has drifted: {drift}"));
    }
    let is_of_interest = |wait: &&Wait| after.stage != Stage::Stuck && !matches!(wait, Wait::Dependant(_));
    if let Some(wait) = after.wait.as_ref().filter(is_of_interest).filter(|_| after.wait != before.wait) {
        site.reporter.waiting(name, wait);
    }
    let was_awaited = |unit: &String| {
        before.trials.get(unit).is_some_and(|it| !it.is_good && it.expectation != Expectation::Unwatched)
    };
    for seen in world.snapshot.members(name) {
        if was_awaited(seen.name()) && after.trials.get(seen.name()).is_some_and(|trial| trial.is_good) {
            effects::tell_good(site, seen);
        }
    }
    if after.stage != before.stage {
        // A service is told of once it has got there, however many steps that took.
        match (after.stage, before.reason.as_ref()) {
            (Stage::Ready, Some(reason)) => tell_ready(site, world, name, reason, before),
            (Stage::Down, Some(_)) => tell(site, name, Phase::Stopped, EventKind::Stopped, None),
            (Stage::Failed, _) => site.reporter.phase(name, Phase::Failed, ""),
            _ => {}
        }
    }
    if decision.records.contains(&Record::Gone) && before.reason.is_some() {
        tell(site, name, Phase::Removed, EventKind::Removed, revision);
    }
    // Replicas that start or stop together are one piece of news.
    if let Some((phase, detail)) = decision.steps.first().and_then(|step| phase_of(world, name, step)) {
        site.reporter.phase(name, phase, detail);
    }
}

fn tell(site: &Site, name: &str, phase: Phase, kind: EventKind, revision: Option<u32>) {
    site.reporter.phase(name, phase, "");
    site.emit(kind, Some(name), revision, format!("{name} {kind}"));
}

fn tell_ready(site: &Site, world: &World, name: &str, reason: &Reason, before: &ServiceProgress) {
    let revision = world.state.goal.revision;
    let is_unwatched = before.trials.values().any(|trial| trial.expectation == Expectation::Unwatched);
    let members = || world.snapshot.members(name).filter(|seen| world.entry(name).is_some_and(|it| seen.is_of(it)));
    let has_completed = members().next().is_some() && members().all(|seen| seen.has_instance(State::Completed));
    match reason.action(world.entry(name).is_some_and(|entry| entry.is_job())) {
        _ if is_unwatched || members().any(|seen| is_silent(site, world, seen)) => {
            tell(site, name, Phase::Starting, EventKind::Started, revision);
        }
        Action::Remove => tell(site, name, Phase::Stopped, EventKind::Stopped, revision),
        Action::Run if before.trials.is_empty() => tell(site, name, Phase::Stopped, EventKind::Stopped, revision),
        Action::Run => tell(site, name, Phase::Completed, EventKind::Completed, revision),
        _ if has_completed => tell(site, name, Phase::Completed, EventKind::Started, revision),
        Action::Restart => tell(site, name, Phase::Ready, EventKind::Restarted, revision),
        Action::Finish => site.reporter.phase(name, Phase::Ready, ""),
        _ => tell(site, name, Phase::Ready, EventKind::Started, revision),
    }
    if before.repairs.drift.is_some() {
        site.emit(EventKind::Repaired, Some(name), revision, format!("{name} was repaired"));
    }
}

/// Whether it is a process that has passed without opening its port.
fn is_silent(site: &Site, world: &World, seen: &Seen) -> bool {
    let Some(entry) = world.entry(&seen.unit.identity.service) else { return false };
    let mut processes = seen.unit.instances.iter().filter_map(|it| Process::of(site, entry, &seen.unit.identity, it));
    processes.any(|process| process.held_port(&Sockets::default()).is_none())
}

fn phase_of(world: &World, name: &str, step: &Step) -> Option<(Phase, String)> {
    let entry = world.entry(name);
    let detail = match step {
        Step::Start(_) | Step::Resume(_) => return Some((Phase::Starting, String::new())),
        Step::Stop(_) => return Some((Phase::Stopping, String::new())),
        Step::Init { index, .. } => world.wanted()?.describe(&entry?.service.octocompose.init[*index]),
        Step::Join { requirement, .. } => {
            format!("joining {}", entry?.joins().find(|(own, ..)| *own == requirement)?.1)
        }
        Step::Rotate(rotation) => format!("rotating {}", rotation.secret),
        Step::AfterJoin(replica) => format!("replica {} joins", replica.replica),
        Step::BeforeLeave(replica) => format!("replica {} leaves", replica.replica),
        Step::Create(_)
        | Step::Remove(_)
        | Step::Hook(_)
        | Step::Hold { .. }
        | Step::Release
        | Step::Admit { .. }
        | Step::Schedule { .. } => return None,
    };
    Some((Phase::Initialising, detail))
}

/// Records it if `step` has stopped a unit that listened too widely. In a change, that one's failure tells of it.
pub(super) fn narrate_exposure(site: &Site, world: &World, step: &Step) {
    let Step::Stop(seen) = step else { return };
    let name = &seen.unit.identity.service;
    if let Some(error) = seen.exposure.as_ref().filter(|_| !world.is_changing(name)) {
        let message = format!("{}; {}", error.message(), error.hint().unwrap_or_default());
        site.emit(EventKind::Failed, Some(name), world.state.goal.revision, message);
    }
}

/// Records the events of a change that has committed.
pub(super) fn narrate_commit(site: &Site, world: &World, change: &Change) {
    let number = world.state.goal.revision.unwrap_or_default();
    let emit = |kind, message| site.emit(kind, None, Some(number), message);
    let stopped = Vec::from_iter(change.services.iter().filter(|it| world.state.goal.is_stopped(it)).cloned());
    let applied = if stopped.is_empty() {
        format!("revision {number} is ready")
    } else {
        format!("revision {number} is applied; stopped by hand, and left so: {}", stopped.join(", "))
    };
    match change.kind {
        ChangeKind::Update => emit(EventKind::Updated, applied),
        ChangeKind::Rollback { to } => {
            emit(EventKind::Updated, applied);
            emit(EventKind::RolledBack, format!("rolled back to revision {to}"));
        }
        ChangeKind::Revert { failed } if failed != number => {
            emit(EventKind::RolledBack, format!("revision {failed} failed, and revision {number} runs again"));
        }
        ChangeKind::Revert { .. } | ChangeKind::Restart => {}
    }
}

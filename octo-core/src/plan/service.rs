//! The one function that decides, and the order of its rules.

use std::time::Duration;

use super::agenda::Agenda;
use super::planner::{DECIDED, Flow, GO_ON, Planner};
use super::progress::{Batch, Call, Failure, FailureCause, ServiceProgress, Stage};
use super::reason::Reason;
use super::snapshot::Seen;
use super::step::{Decision, Record};
use super::units::Units;
use super::world::{Authority, World, later};
use super::{creation, foreign, gates, readiness, replicas, rotations, teardown, workload};
use crate::event::Wait;
use crate::model::OnUnhealthy;
use crate::operator::{Health, State};
use crate::state::goal::{Exposed, RestartCause, Run};
use crate::{ErrorKind, Timestamp};

/// How long a command bears with a backend that doesn't answer.
pub(crate) const OUTAGE: Duration = Duration::from_secs(10);
/// How many repairs of one service in a row come at once.
const PROMPT_REPAIRS: u32 = 3;

/// What happens next to the service `name`.
pub(crate) fn plan(world: &World, agenda: &Agenda, name: &str, now: Timestamp) -> Decision {
    let mut planner = Planner::new(world, agenda, name, now);
    let _ = decide(&mut planner);
    planner.into_decision()
}

fn decide(planner: &mut Planner<'_>) -> Flow {
    // First, since not even a slow hook or another's failure may leave a port open.
    close_exposed(planner)?;
    if planner.progress.in_flight > 0 {
        return DECIDED;
    }
    forget_shown_calls(planner);
    retry_or_stay_failed(planner)?;
    await_target(planner)?;
    if planner.is_changing && planner.agenda.is_aborted() {
        return DECIDED;
    }
    teardown::sweep(planner)?;
    let world = planner.world;
    let entry = world.entry(planner.name).and_then(|entry| Some((&**entry, world.targets.get(entry.target())?)));
    let units = entry.map(|(entry, target)| Units::survey(planner, entry, target));
    planner.reason = units.as_ref().and_then(|units| units.reason.clone());
    gates::stop_for_migrations(planner)?;
    match (planner.goal.run, units) {
        _ if planner.goal.dropped => teardown::drop_service(planner),
        (Run::HandedBack, _) => foreign::hand_back(planner),
        (_, Some(units)) if world.orders.no_start && planner.is_changing => creation::create(planner, &units),
        (Run::Stopped | Run::Suspended | Run::Removed, _) => teardown::take_down(planner),
        (Run::Running | Run::Paused, Some(units)) => keep_running(planner, &units),
        (Run::Running | Run::Paused, None) => planner.rest(Stage::Idle),
    }
}

/// Stops a version that listens too widely, and keeps control loops from starting it again.
fn close_exposed(planner: &mut Planner<'_>) -> Flow {
    let may_stop = planner.is_changing || planner.authority() == Authority::Supervise;
    let Some(entry) = planner.world.entry(planner.name).filter(|_| may_stop) else { return GO_ON };
    let is_open = |seen: &&Seen| seen.exposure.is_some() && seen.is_of(entry) && planner.progress.is_live(seen);
    // A stop that has failed is tried again as any failure is, and not at once.
    let untried = planner.members().filter(|seen| !planner.progress.unstoppable.contains(&seen.key()));
    let open: Vec<&Seen> = untried.filter(is_open).collect();
    let Some(error) = open.first().and_then(|seen| seen.exposure.clone()) else { return GO_ON };
    let is_known = planner.progress.failure.as_ref().is_some_and(|it| matches!(it.cause, FailureCause::Exposed));
    if is_known && planner.progress.in_flight > 0 {
        return DECIDED;
    }
    let _ = planner.record(Record::Exposed(Exposed { hash: entry.hash(0).to_owned(), reason: error.message().into() }));
    let _ = planner.fail(Failure { error, cause: FailureCause::Exposed });
    planner.stop(open)
}

/// Once the backend shows a call's effect, it is the observation that counts again.
fn forget_shown_calls(planner: &mut Planner<'_>) {
    let units = planner.world.snapshot.all_of(planner.name);
    planner.progress.calls.retain(|(call, key)| match call {
        Call::Stop => units.iter().any(|seen| seen.key() == *key && seen.has_processes()),
        Call::Remove => units.iter().any(|seen| seen.key() == *key),
        Call::Schedule => !units.iter().any(|seen| *seen.name() == key.1 && teardown::is_intact(seen, &key.0)),
    });
}

fn retry_or_stay_failed(planner: &mut Planner<'_>) -> Flow {
    let Some(failure) = planner.progress.failure.clone() else { return GO_ON };
    let has_waited =
        planner.progress.stage == Stage::Failed && planner.progress.repairs.attempts.pending(planner.now).is_none();
    if !(planner.is_background() && has_waited) {
        return planner.fail(failure);
    }
    planner.progress = ServiceProgress { repairs: planner.progress.repairs.clone(), ..ServiceProgress::default() };
    GO_ON
}

/// A target that doesn't answer never counts as empty.
fn await_target(planner: &mut Planner<'_>) -> Flow {
    let Some((target, error)) = planner.world.lost_target(planner.name) else { return GO_ON };
    planner.progress.wait = Some(Wait::Target(target.clone()));
    if planner.is_background() {
        return planner.rest(Stage::Stuck);
    }
    let limit = later(*planner.progress.lost_since.get_or_insert(planner.now), OUTAGE);
    if error.kind() != ErrorKind::Unavailable || limit <= planner.now {
        return planner
            .fail(Failure { error: error.clone().with_kind(ErrorKind::Unavailable), cause: FailureCause::Step });
    }
    planner.wake_at(limit);
    planner.rest(Stage::Pending)
}

fn keep_running<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    planner.progress.lost_since = None;
    if !planner.is_changing && !planner.is_background() {
        // The command's change has ended.
        teardown::tidy(planner, units)?;
        return planner.rest(Stage::Idle);
    }
    if planner.world.state.goal.exposure_of(entry).is_some() {
        return planner.rest(Stage::Idle);
    }
    note_drift(planner, units);
    mark_restarts(planner, units)?;
    readiness::watch(planner, units)?;
    gates::make_way(planner, units)?;
    if units.has_work {
        await_backoff(planner)?;
        gates::prepare(planner, units)?;
    } else if planner.progress.stage.is_final() && !units.are_good(planner) {
        planner.progress.stage = Stage::Started;
    }
    planner.progress.is_migrating = false;
    rotations::after_start(planner, units)?;
    if units.target.has_workloads() && entry.replicas() > 0 {
        workload::roll(planner, units)?;
    } else {
        replicas::roll(planner, units)?;
    }
    finish(planner, units)
}

fn note_drift(planner: &mut Planner<'_>, units: &Units<'_>) {
    let watches = matches!(planner.authority(), Authority::Report | Authority::Repair) && !planner.is_changing;
    let drift =
        units.reason.as_ref().filter(|reason| watches && planner.goal.run == Run::Running && !reason.is_supervision());
    // A repair under way passes through other states, which are no news.
    if planner.progress.reason.is_none() {
        planner.progress.repairs.drift = drift.cloned();
    }
}

/// Edits the goal for units that run and must start anew, so that a kill between their stop and start loses nothing.
fn mark_restarts(planner: &mut Planner<'_>, units: &Units<'_>) -> Flow {
    let entry = units.entry;
    let restarts_unhealthy = planner.authority() == Authority::Supervise
        && entry.service.octocompose.on_unhealthy == OnUnhealthy::Restart
        && entry.health_checks().iter().any(|check| !check.by_backend);
    let owner = entry.borrowed_network(units.target);
    let started =
        |seen: &Seen| seen.unit.instances.iter().filter(|it| it.state == State::Running).find_map(|it| it.started);
    // Docker ties a container to the namespace that its owner had when it started.
    let owner_started = owner.and_then(|owner| planner.world.snapshot.members(owner).filter_map(started).min());
    for seen in units.current() {
        let cause = match owner {
            Some(owner) if started(seen).is_some_and(|own| Some(own) < owner_started) => {
                RestartCause::LostNetwork(owner.to_owned())
            }
            _ if restarts_unhealthy && seen.health == Health::Unhealthy && planner.progress.is_good(seen) => {
                RestartCause::Unhealthy
            }
            _ => continue,
        };
        if !planner.goal.restarts.contains_key(seen.name()) && planner.may_act(&Reason::of_restart(&cause)) {
            await_backoff(planner)?;
            return planner.record(Record::Restart { unit: seen.name().clone(), cause });
        }
    }
    GO_ON
}

/// Keeps the background from racing whatever keeps breaking the service.
fn await_backoff(planner: &mut Planner<'_>) -> Flow {
    let is_new_attempt = planner.is_background() && planner.progress.reason.is_none();
    let Some(due) = planner.progress.repairs.attempts.pending(planner.now).filter(|_| is_new_attempt) else {
        return GO_ON;
    };
    planner.wake_at(due);
    planner.rest(Stage::Stuck)
}

/// Its units are as they should be.
fn finish<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    if planner.may_change() {
        // Left for one that has no instance, such as a job.
        rotations::run(planner, entry)?;
        if entry.is_job() && units.have_completed() && !planner.receipts.has_completed(entry) {
            return planner.record(Record::Completed);
        }
    }
    if planner.is_background() {
        if planner.progress.reason.take().is_some() {
            let free = if planner.authority() == Authority::Supervise { 0 } else { PROMPT_REPAIRS };
            planner.progress.repairs.attempts.note(free, planner.now);
            planner.progress.repairs.drift = None;
            // What has changed again in the meantime is looked at without the trials.
            planner.wake_at(planner.now);
        }
        planner.progress.trials.clear();
        planner.progress.batch = Batch::NoneYet;
        planner.progress.stage = Stage::Ready;
        planner.reason = None;
        if planner.may_change() {
            teardown::tidy(planner, units)?;
        }
    }
    planner.rest(Stage::Ready)
}

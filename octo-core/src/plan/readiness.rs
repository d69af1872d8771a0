//! Decides when a unit is good, and says why when it isn't.

use std::sync::Arc;
use std::time::Duration;

use super::planner::{Flow, GO_ON, Planner};
use super::progress::{Expectation, Failure, FailureCause, Probing, Trial, Up, runs_of};
use super::reason::Reason;
use super::snapshot::Seen;
use super::step::Probe;
use super::units::Units;
use super::world::{World, later};
use super::{rotations, routes};
use crate::model::{Restart, Span};
use crate::operator::{Health, Instance, State, Unit};
use crate::revision::entry::Entry;
use crate::revision::health::HealthCheck;
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(300);
/// How long a service with no check must stay up at its first start.
pub(crate) const FIRST_MONITOR: Duration = Duration::from_millis(500);
const UPDATE_MONITOR: Duration = Duration::from_secs(1);
/// A cluster notices an exit only at its next look, this much after the last.
const CLUSTER_PERIOD: Duration = Duration::from_secs(1);
/// How often a new service with a restart policy may crash, as one does that waits for another that way.
const EARLY_CRASHES: u32 = 3;
/// What a backend that probes by itself may need on top of a check's own time.
const BACKEND_SLACK: Duration = Duration::from_secs(10);

/// What one look at a unit says.
enum Sight {
    Waiting(String),
    /// Enough instances run, and the backend has nothing against them.
    Up(Vec<Instance>),
    /// It has ended, as it may.
    Done,
}

/// Judges each unit that is on trial. It breaks off only for a failure.
pub(super) fn watch(planner: &mut Planner<'_>, units: &Units<'_>) -> Flow {
    begin_trials(planner, units);
    let mut trials = std::mem::take(&mut planner.progress.trials);
    let checks = if trials.is_empty() { vec![] } else { units.entry.health_checks() };
    for (name, trial) in &mut trials {
        // Even an exit that has been seen already is no failure then.
        if planner.world.orders.detach && trial.expectation == Expectation::Unwatched {
            trial.is_good = !units.target.has_workloads() || planner.members().any(has_begun);
        }
        // Only a new unit is watched to the end. What becomes of an old one is not this change's doing.
        if trial.is_good && matches!(trial.expectation, Expectation::Unwatched | Expectation::Kept) {
            continue;
        }
        let Some(seen) = planner.members().find(|seen| seen.name() == name && seen.target == units.entry.target())
        else {
            let error = Error::failed(format!("{} was removed while it started", planner.name));
            return planner.fail(Failure { error, cause: FailureCause::Unready(None) });
        };
        if let Err(failure) = judge(planner, units, &checks, trial, seen) {
            return planner.fail(failure);
        }
    }
    planner.progress.trials = trials;
    GO_ON
}

/// A workload is applied well before any of its instances runs.
fn has_begun(seen: &Seen) -> bool {
    let mut instances = seen.unit.instances.iter().filter(|it| !it.outdated && it.state != State::Stopping);
    seen.unit.desired == Some(0) || instances.any(|it| it.started.is_some() || it.exit_code.is_some())
}

/// Puts the units on trial that this driver didn't start, and can't take for good.
fn begin_trials(planner: &mut Planner<'_>, units: &Units<'_>) {
    let entry = units.entry;
    for seen in units.slots.iter().filter(|slot| slot.need.is_none()).filter_map(|slot| slot.current) {
        if !planner.progress.is_live(seen) || planner.progress.trials.contains_key(seen.name()) {
            continue;
        }
        let is_left_out = routes::is_left_out(planner, units, seen) && planner.may_act(&Reason::Unrouted);
        let expectation = match units.expectation(planner) {
            // An interrupted change may have left a unit that was never seen to be good.
            expectation if planner.is_changing && is_new(planner, entry, seen) => expectation,
            Expectation::Unwatched => continue,
            _ if is_left_out || (entry.is_job() && planner.may_change()) => Expectation::Kept,
            _ if planner.is_changing && !is_sound(seen) => Expectation::Kept,
            _ => continue,
        };
        let trial = Trial::new(expectation, units.instances(), Some(seen), planner.now);
        planner.progress.trials.insert(seen.name().clone(), trial);
    }
}

fn is_new(planner: &Planner<'_>, entry: &Entry, seen: &Seen) -> bool {
    let was_counted = |proven: &Arc<Entry>| seen.unit.identity.replica < proven.replicas();
    !(planner.world.is_version_proven(entry) && planner.world.proven(planner.name).is_some_and(was_counted))
}

fn is_sound(seen: &Seen) -> bool {
    let unit = &seen.unit;
    let all_run = unit.instances.iter().all(|instance| instance.state == State::Running && !instance.outdated);
    all_run && !unit.rolling && !unit.instances.is_empty() && matches!(seen.health, Health::Healthy | Health::None)
}

fn judge(
    planner: &mut Planner<'_>,
    units: &Units<'_>,
    checks: &[HealthCheck],
    trial: &mut Trial,
    seen: &Seen,
) -> Result<(), Failure> {
    let name = planner.name;
    let unready = |error: Error| {
        let told = Error::failed(format!("{name} {}", error.message())).with_details(error.details().to_vec());
        let error = error.hint().into_iter().fold(told, Error::with_hint);
        Failure { error, cause: FailureCause::Unready(Some(Box::new(seen.clone()))) }
    };
    let was_good = std::mem::take(&mut trial.is_good);
    let mut waiting_for = None;
    match look(planner, units, checks, trial, &seen.unit).map_err(unready)? {
        Sight::Done => trial.is_good = true,
        Sight::Waiting(what) => {
            trial.up = None;
            waiting_for = Some(what);
        }
        Sight::Up(_) if units.lacks_hooks(planner, seen) || rotations::is_due(planner, units.entry) => trial.up = None,
        Sight::Up(_) if was_good && seen.health == Health::Unhealthy => {
            return Err(unready(Error::failed("became unhealthy")));
        }
        Sight::Up(instances) => {
            trial.is_good = prove(planner, units, checks, trial, seen, instances).map_err(unready)?
        }
    }
    if trial.is_good {
        return Ok(());
    }
    if was_good {
        trial.since = planner.now;
    }
    let Some(limit) = time_limit(planner.world, units.entry, checks, trial) else { return Ok(()) };
    if later(trial.since, limit) > planner.now {
        planner.wake_at(later(trial.since, limit));
        return Ok(());
    }
    let why = waiting_for.map(|what| format!(": {what}")).unwrap_or_default();
    let error = Error::failed(format!("{name} was not ready within {}{why}", Span(limit)));
    Err(Failure {
        error: error.with_hint("`--timeout` gives it longer"),
        cause: FailureCause::TimedOut(Box::new(seen.clone())),
    })
}

fn time_limit(world: &World, entry: &Entry, checks: &[HealthCheck], trial: &Trial) -> Option<Duration> {
    let patience = checks.iter().map(|check| check.patience().saturating_add(2 * BACKEND_SLACK)).max();
    let default = patience.unwrap_or_default().max(TIMEOUT).saturating_mul(trial.instances.max(1));
    world.timeout().or((!entry.is_job()).then_some(default))
}

/// Has the instances probed, and tells whether they have passed and stayed up for as long as they must.
fn prove(
    planner: &mut Planner<'_>,
    units: &Units<'_>,
    checks: &[HealthCheck],
    trial: &mut Trial,
    seen: &Seen,
    instances: Vec<Instance>,
) -> Result<bool> {
    let has_health = |health| planner.world.orders.awaits_backend && instances.iter().any(|it| it.health == health);
    let (is_undecided, is_unhealthy) = (has_health(Health::Starting), has_health(Health::Unhealthy));
    let runs = runs_of(&instances);
    trial.up.take_if(|up| up.runs != runs);
    // A process that has never been restarted has been up since its start returned.
    let is_first_run =
        trial.is_own_start && !units.target.has_workloads() && runs.iter().all(|(_, restarts)| *restarts == 0);
    let up = trial.up.get_or_insert_with(|| {
        let mut probing = Probing::Passed(if is_first_run { trial.since } else { planner.now });
        let must_listen = units.entry.must_listen(units.target) && instances.iter().any(|it| it.pid.is_some());
        if must_listen || checks.iter().any(|check| !check.by_backend) {
            planner.probe(Probe { unit: seen.unit.clone(), instances });
            probing = Probing::Running;
        }
        Up { runs, probing }
    });
    let passed = match &up.probing {
        Probing::Running => return Ok(false),
        Probing::Failed(error) => return Err(error.clone()),
        Probing::Passed(_) if is_undecided => return Ok(false),
        Probing::Passed(_) if is_unhealthy => return Err(Error::failed("is unhealthy")),
        Probing::Passed(time) => *time,
    };
    let without_checks = |length| if checks.is_empty() { length } else { Duration::ZERO };
    let monitor = match trial.expectation {
        Expectation::Unwatched | Expectation::Kept => Duration::ZERO,
        Expectation::First if units.target.has_workloads() => without_checks(FIRST_MONITOR + CLUSTER_PERIOD),
        Expectation::First => without_checks(FIRST_MONITOR),
        Expectation::Update => {
            units.entry.service.update_config().monitor.map_or(without_checks(UPDATE_MONITOR), |it| it.0)
        }
    };
    let due = later(passed, monitor);
    if due > planner.now {
        planner.wake_at(due);
    }
    Ok(due <= planner.now)
}

fn look(
    planner: &mut Planner<'_>,
    units: &Units<'_>,
    checks: &[HealthCheck],
    trial: &mut Trial,
    unit: &Unit,
) -> Result<Sight> {
    let entry = units.entry;
    if let Some(problem) = &unit.problem {
        return Err(Error::failed(format!("can't start: {problem}")));
    }
    let instances: Vec<&Instance> =
        unit.instances.iter().filter(|it| !it.outdated && it.state != State::Stopping).collect();
    if let Some(stuck) = instances.iter().find(|instance| instance.stuck) {
        let reason = stuck.reason.as_deref().unwrap_or("the backend gives no reason");
        return Err(Error::failed(format!("can't start: {reason}")));
    }
    let reason = instances.iter().find_map(|instance| instance.reason.clone());
    let waiting = |otherwise: String| Ok(Sight::Waiting(reason.clone().unwrap_or(otherwise)));
    if let Some(last) = instances.last().filter(|_| !unit.rolling && instances.iter().all(|it| it.state.has_ended())) {
        let ending = instances.iter().find(|instance| instance.state == State::Completed).unwrap_or(last);
        if ending.state == State::Completed && entry.must_listen(units.target) {
            return Err(ended(ending).with_hint("a service with a port must stay in the foreground, and not daemonize"));
        }
        let is_fine = ending.state == State::Completed && trial.expectation != Expectation::Update;
        return if is_fine { Ok(Sight::Done) } else { Err(ended(ending)) };
    }
    if entry.is_job() {
        return waiting("it is still running".to_owned());
    }
    count_crashes(entry, trial, &instances)?;

    let patience = checks.iter().filter(|check| check.by_backend).map(HealthCheck::patience).max();
    let passes = |instance: &Instance| patience.is_none() || instance.health == Health::Healthy;
    let is_failing =
        |it: &Instance| matches!(it.state, State::Starting | State::Running) && it.started.is_some() && !passes(it);
    trial.unready_since.retain(|id, _| instances.iter().any(|instance| instance.id == *id && !passes(instance)));
    for instance in instances.iter().filter(|instance| is_failing(instance)) {
        let since = *trial.unready_since.entry(instance.id.clone()).or_insert(planner.now);
        let limit = later(since, patience.unwrap_or_default().saturating_add(BACKEND_SLACK));
        if limit <= planner.now {
            let reason = instance.reason.as_deref().unwrap_or("its check doesn't pass");
            return Err(Error::failed(format!("is unhealthy: {reason}")));
        }
        planner.wake_at(limit);
    }

    let wanted = unit.desired.filter(|_| entry.is_counted_by_backend(units.target, unit)).unwrap_or(trial.instances);
    let up = instances.iter().filter(|instance| instance.state == State::Running && passes(instance));
    let up: Vec<Instance> = up.map(|instance| (*instance).clone()).collect();
    if unit.rolling || unit.identity.hash != entry.hash(unit.identity.replica) || (up.len() as u32) < wanted {
        let crashed = instances.iter().find(|it| it.state == State::Backoff).and_then(|it| it.exit_code);
        let crashed = crashed.map(|status| format!(", and one has exited with status {status}")).unwrap_or_default();
        return waiting(format!("{} of {wanted} instances are up{crashed}", up.len()));
    }
    Ok(Sight::Up(up))
}

/// In an update any exit is a failure.
fn count_crashes(entry: &Entry, trial: &Trial, instances: &[&Instance]) -> Result<()> {
    let is_lenient = trial.expectation != Expectation::Update && entry.service.restart_policy() != Restart::No;
    let allowed = if is_lenient { EARLY_CRASHES } else { 0 };
    for instance in instances {
        let restarts = instance.restarts.saturating_sub(trial.earlier_restarts.get(&instance.id).copied().unwrap_or(0));
        let crashes = restarts.saturating_add(u32::from(instance.state == State::Backoff));
        let has_given_up = instance.state == State::Failed && !trial.earlier_ended.contains(&instance.id);
        if has_given_up || crashes > allowed {
            return Err(ended(instance));
        }
    }
    Ok(())
}

fn ended(instance: &Instance) -> Error {
    let mut message = match (instance.state, instance.exit_code) {
        (State::Stopped, _) => "was stopped while it started".to_owned(),
        (_, Some(status)) => format!("exited with status {status}"),
        (_, None) => "ended".to_owned(),
    };
    if instance.restarts > 1 {
        message += &format!(", after {} restarts", instance.restarts);
    }
    if let Some(reason) = &instance.reason {
        message += &format!(" ({reason})");
    }
    Error::failed(message)
}

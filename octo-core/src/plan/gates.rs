//! What must be so before a service's units start: dependencies, handovers, rotations, joins and migrations.

use super::planner::{Flow, GO_ON, Planner};
use super::progress::Stage;
use super::reason::Reason;
use super::rotations;
use super::routes;
use super::snapshot::Seen;
use super::step::Step;
use super::units::Units;
use super::world::{Authority, later, stopped_by};
use crate::event::Wait;
use crate::model::Condition;
use crate::revision::entry::Entry;
use crate::state::goal::Run;

/// Passes once the service's units may be started.
pub(super) fn prepare<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    let was_migrating = std::mem::take(&mut planner.progress.is_migrating);
    planner.progress.stage = Stage::Pending;
    if units.slots.is_empty()
        && planner.receipts.due_init(entry).is_none()
        && planner.receipts.due_join(entry).is_none()
    {
        return GO_ON;
    }
    // Before its dependencies, since those that use the secret wait for this.
    rotations::before_start(planner, entry)?;
    for step in planner.world.snapshot.all_of(planner.name).iter().filter(|seen| seen.is_running_step()) {
        await_earlier_step(planner, step)?;
    }
    if !was_migrating {
        await_dependencies(planner, entry)?;
    }
    // Two that have started and are both yet to be told must not wait for each other.
    if units.slots.iter().any(|slot| slot.need.is_some()) {
        await_rotations(planner)?;
    }
    planner.progress.stage = Stage::Unblocked;
    await_handovers(planner)?;
    if planner.may_change() {
        join(planner, entry)?;
        initialise(planner, entry)?;
    }
    if was_migrating {
        // Those that its steps had stopped come first.
        await_dependencies(planner, entry)?;
    }
    await_migrations(planner)
}

fn await_dependencies(planner: &mut Planner<'_>, entry: &Entry) -> Flow {
    let due = planner.receipts.due_init(entry);
    for other in &planner.node.dependencies {
        if due.is_some_and(|index| stopped_by(entry, index).any(|stopped| stopped == other)) {
            continue;
        }
        let dependency = &entry.service.depends_on[other];
        if planner.world.orders.unordered.contains(planner.name) && !dependency.restart {
            continue;
        }
        let condition = dependency.condition.unwrap_or_default();
        let is_unfinished_job =
            || planner.world.entry(other).is_some_and(|it| planner.world.state.receipts(other).is_job_due(it));
        let is_met = match planner.stage_of(other) {
            Stage::Started if condition == Condition::Started => true,
            Stage::Pending | Stage::Unblocked | Stage::Started => return planner.wait(Wait::Dependency(other.clone())),
            // One that was stopped by hand is nobody's to wait for, unless its result is needed.
            Stage::Ready | Stage::Down | Stage::Idle => !(condition == Condition::Completed && is_unfinished_job()),
            Stage::Stuck | Stage::Failed => false,
        };
        if !is_met && dependency.is_required() {
            return planner.block(other, Wait::Dependency(other.clone()));
        }
    }
    GO_ON
}

fn await_rotations(planner: &mut Planner<'_>) -> Flow {
    let world = planner.world;
    for keeper in &planner.node.rotators {
        let is_due =
            world.entry(keeper).is_some_and(|it| world.state.receipts(keeper).due_rotations(it).next().is_some());
        if is_due && rotations::can_run_now(world, keeper) {
            // One that has come to rest untold will never be.
            let wait = Wait::Rotation(keeper.clone());
            return if planner.stage_of(keeper).is_final() { planner.block(keeper, wait) } else { planner.wait(wait) };
        }
    }
    GO_ON
}

/// Waits for `other` to do something, unless it has got as far as it will.
fn await_other(planner: &mut Planner<'_>, other: &str, wait: Wait) -> Flow {
    match planner.stage_of(other) {
        Stage::Failed | Stage::Stuck => planner.block(other, wait),
        _ => planner.wait(wait),
    }
}

/// Whether the service has, or may be about to have, a process that `counts`.
fn occupies(planner: &Planner<'_>, other: &str, counts: impl Fn(&Seen) -> bool) -> bool {
    let Some(progress) = planner.agenda.progress(other) else { return false };
    let has_process = planner.world.snapshot.members(other).any(|seen| progress.needs_stop(seen) && counts(seen));
    has_process || progress.in_flight > 0 || planner.world.lost_target(other).is_some()
}

fn await_handovers(planner: &mut Planner<'_>) -> Flow {
    let world = planner.world;
    for giver in &planner.node.givers {
        let contested = &planner.agenda.node(giver).contested_ports;
        let is_old = |seen: &Seen| seen.has_outdated() || world.entry(giver).is_none_or(|entry| !seen.is_of(entry));
        let is_held = occupies(planner, giver, is_old)
            || world.routing(giver).front.ports.iter().any(|port| contested.contains(&port.port));
        let goal = world.state.goal.service(giver);
        if is_held && goal.run == Run::Paused && !goal.dropped {
            return planner.block(giver, Wait::Handover(giver.clone()));
        }
        if is_held {
            await_other(planner, giver, Wait::Handover(giver.clone()))?;
        }
    }
    GO_ON
}

/// Whether a service that needs something of this one's old units is otherwise free to start.
pub(super) fn is_in_the_way(planner: &Planner<'_>) -> bool {
    planner.node.takers.iter().any(|taker| planner.stage_of(taker) == Stage::Unblocked)
}

/// Ends the old units ahead of their turn, if another service needs what they hold. So a swap orders itself.
pub(super) fn make_way<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    if !planner.may_change() || !is_in_the_way(planner) {
        return GO_ON;
    }
    planner.stop(planner.members().filter(|seen| !seen.is_of(units.entry)))?;
    routes::give_up_contested(planner)
}

fn join(planner: &mut Planner<'_>, entry: &Entry) -> Flow {
    let Some((requirement, provider)) = planner.receipts.due_join(entry) else { return GO_ON };
    if !matches!(planner.stage_of(provider), Stage::Ready | Stage::Idle | Stage::Down) {
        return await_other(planner, provider, Wait::Dependency(provider.to_owned()));
    }
    let hash = entry.join_hash(provider, &entry.joined[requirement]);
    planner.run([Step::Join { requirement: requirement.clone(), hash }])
}

fn initialise(planner: &mut Planner<'_>, entry: &Entry) -> Flow {
    let Some(index) = planner.receipts.due_init(entry) else { return GO_ON };
    planner.progress.is_migrating = true;
    for stopped in stopped_by(entry, index) {
        if stopped == planner.name {
            planner.stop(planner.members())?;
        } else if occupies(planner, stopped, |_| true) {
            await_other(planner, stopped, Wait::Handover(stopped.clone()))?;
        }
    }
    let unit = entry.init_unit(index);
    let mut leftover = planner.world.snapshot.all_of(planner.name).iter().find(|seen| *seen.name() == unit);
    // What it did may have been undone since, unless the receipts still wait for this very step.
    let is_awaited =
        planner.receipts.has_begun(entry) && planner.receipts.running.as_ref().is_some_and(|it| it.unit == unit);
    planner.remove(leftover.take_if(|_| !is_awaited))?;
    let timeout = entry.service.octocompose.init[index].timeout.map(|span| span.0).or(planner.world.timeout());
    planner.run([Step::Init { index, timeout, leftover: leftover.cloned() }])
}

/// What keeps a service down.
enum Hold<'a> {
    /// This driver is about to run, or is running, a step of that service.
    Migrating(&'a String),
    /// An earlier command began this step, and it goes on.
    EarlierStep(&'a Seen),
}

fn hold<'a>(planner: &Planner<'a>) -> Option<Hold<'a>> {
    let world = planner.world;
    planner.node.stoppers.iter().find_map(|other| {
        let receipts = world.state.receipts(other);
        let is_migrating = planner.agenda.progress(other).is_some_and(|progress| progress.is_migrating);
        if let Some(entry) = world.entry(other).filter(|_| is_migrating && other != planner.name)
            && let Some(index) = receipts.due_init(entry)
            && stopped_by(entry, index).any(|stopped| stopped == planner.name)
        {
            return Some(Hold::Migrating(other));
        }
        let running = receipts.running.as_ref().filter(|running| running.stops.contains(planner.name))?;
        let mut units = world.snapshot.all_of(other).iter();
        units.find(|seen| *seen.name() == running.unit && seen.is_running_step()).map(Hold::EarlierStep)
    })
}

/// `stops` holds for as long as its step runs, whoever started it.
pub(super) fn stop_for_migrations(planner: &mut Planner<'_>) -> Flow {
    let may_stop = planner.is_changing || planner.authority() == Authority::Repair;
    let migrating = match hold(planner).filter(|_| may_stop) {
        Some(Hold::Migrating(other)) => other,
        Some(Hold::EarlierStep(step)) => &step.unit.identity.service,
        None => return GO_ON,
    };
    if planner.members().any(|seen| planner.progress.needs_stop(seen)) {
        planner.reason.get_or_insert_with(|| Reason::Held(migrating.clone()));
        planner.progress.stage = Stage::Pending;
    }
    planner.stop(planner.members())
}

fn await_migrations(planner: &mut Planner<'_>) -> Flow {
    match hold(planner) {
        Some(Hold::Migrating(other)) => return planner.wait(Wait::Migration(other.clone())),
        Some(Hold::EarlierStep(step)) => return await_earlier_step(planner, step),
        None => {}
    }
    // Its new version may need the migration as much as the migrating service does.
    let world = planner.world;
    for other in &planner.node.migrates_after {
        let is_due = world.entry(other).is_some_and(|entry| world.state.receipts(other).due_init(entry).is_some());
        if is_due
            && (world.is_changing(other) || planner.is_background())
            && world.state.goal.service(other).run == Run::Running
        {
            await_other(planner, other, Wait::Migration(other.clone()))?;
        }
    }
    GO_ON
}

/// A migration isn't cut short because its command has gone, but timeouts bound it all the same.
pub(super) fn await_earlier_step<'a>(planner: &mut Planner<'a>, step: &'a Seen) -> Flow {
    let service = &step.unit.identity.service;
    let running = planner.world.state.receipts(service).running.as_ref().filter(|it| it.unit == *step.name());
    let since = planner.waiting_since();
    let own_limit = planner.world.timeout().map(|timeout| later(since, timeout));
    match running.and_then(|running| running.deadline).into_iter().chain(own_limit).min() {
        Some(deadline) if deadline > planner.now => planner.wake_at(deadline),
        Some(_) if planner.may_change() || planner.authority() == Authority::Stop => {
            planner.run([Step::Remove(step.clone())])?
        }
        _ => {}
    }
    planner.wait(Wait::EarlierStep(service.clone()))
}

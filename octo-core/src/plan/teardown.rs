//! Ends and removes what shouldn't be there: stopped and dropped services, and what a change has replaced.

use std::time::Duration;

use super::planner::{Flow, GO_ON, Planner};
use super::progress::{Call, Stage};
use super::reason::Reason;
use super::snapshot::Seen;
use super::step::{Record, Step};
use super::units::Units;
use super::world::{Authority, later};
use super::{gates, routes};
use crate::event::Wait;
use crate::operator::{Identity, Instance, Role};
use crate::state::goal::{ChangeKind, Run};

/// A user's one-off that ended this long ago has nobody waiting for its status.
const ABANDONED: Duration = Duration::from_secs(60);

pub(super) fn may_end(planner: &Planner<'_>) -> bool {
    matches!(planner.authority(), Authority::Repair | Authority::Change | Authority::Stop)
}

fn with_role<'a>(planner: &Planner<'a>, role: Role) -> impl Iterator<Item = &'a Seen> + use<'a> {
    planner.world.snapshot.all_of(planner.name).iter().filter(move |seen| seen.unit.identity.role == role)
}

/// Passes once none of `members` runs, and nothing would start or reach the service. Dependants end first.
fn stop_all<'a>(planner: &mut Planner<'a>, members: &[&'a Seen]) -> Flow {
    let unfinished = planner.node.stops_after.iter().find(|other| !planner.stage_of(other).is_final());
    planner.progress.stage = Stage::Pending;
    planner.remove(with_role(planner, Role::Schedule))?;
    if let Some(dependant) = unfinished {
        return planner.wait(Wait::Dependant(dependant.clone()));
    }
    if !members.iter().any(|seen| planner.progress.needs_stop(seen)) {
        planner.reason.take_if(|reason| *reason == Reason::ToStop);
    }
    planner.stop(members.iter().copied())?;
    routes::release(planner)?;
    planner.progress.stage = Stage::Down;
    GO_ON
}

/// A service that is stopped, or taken down.
pub(super) fn take_down(planner: &mut Planner<'_>) -> Flow {
    if !may_end(planner) {
        return planner.rest(Stage::Down);
    }
    // Another tool may have started it again since, and that is no drift of ours.
    let is_asked = planner.authority() == Authority::Stop;
    let mut members: Vec<&Seen> = planner.members().filter(|seen| is_asked || !seen.unit.foreign).collect();
    members.retain(|seen| is_asked || planner.goal.run == Run::Removed || !seen.is_only_created());
    planner.reason = members.iter().any(|seen| planner.progress.needs_stop(seen)).then_some(Reason::ToStop);
    if is_asked {
        end_migration(planner)?;
    }
    stop_all(planner, &members)?;
    match planner.goal.run {
        Run::Removed if is_asked => {
            planner.remove(planner.world.snapshot.all_of(planner.name).iter().filter(|seen| !seen.unit.kept))?
        }
        Run::Removed => planner.remove(members)?,
        // Compose's `start` would run the failed version beside the one that it was to replace.
        _ if planner
            .world
            .change()
            .is_some_and(|it| matches!(it.kind, ChangeKind::Revert { .. }) && it.idle.contains(planner.name)) =>
        {
            let entry = planner.world.entry(planner.name);
            planner.remove(members.into_iter().filter(|seen| entry.is_some_and(|entry| !seen.is_of(entry))))?
        }
        _ => {}
    }
    planner.rest(Stage::Down)
}

/// An `init` step that outlived its command may finish, unless the stop is by force. What it needs stays up meanwhile.
fn end_migration(planner: &mut Planner<'_>) -> Flow {
    let unit = planner.receipts.running.as_ref().map(|running| &running.unit);
    let Some(step) = with_role(planner, Role::Step).find(|seen| Some(seen.name()) == unit && seen.is_running_step())
    else {
        return GO_ON;
    };
    if planner.world.orders.kill {
        return planner.stop([step]);
    }
    gates::await_earlier_step(planner, step)
}

/// A service that has left the stack.
pub(super) fn drop_service(planner: &mut Planner<'_>) -> Flow {
    let world = planner.world;
    if planner.authority() == Authority::Stop {
        return take_down(planner);
    }
    if !may_end(planner) {
        return planner.rest(Stage::Idle);
    }
    planner.reason = world.snapshot.has_members(planner.name).then_some(Reason::Dropped);
    let change = world.change().filter(|_| planner.is_changing);
    let may_fail = change.is_some_and(|change| !matches!(change.kind, ChangeKind::Revert { .. }));
    // It serves until the change is good, unless it is in the way. Of an unknown one, that can't be told.
    if may_fail && !gates::is_in_the_way(planner) && world.last_entry(planner.name).is_some() {
        return planner.rest(Stage::Idle);
    }
    let members: Vec<&Seen> = planner.members().collect();
    stop_all(planner, &members)?;
    // Until then, going back has only to start it.
    if change.is_none() {
        planner
            .remove(members.into_iter().chain(with_role(planner, Role::Step).filter(|seen| seen.unit.has_ended())))?;
        let _ = planner.record(Record::Gone);
    }
    planner.rest(Stage::Down)
}

/// Removes the units that the command has named.
pub(super) fn sweep(planner: &mut Planner<'_>) -> Flow {
    let world = planner.world;
    planner.remove(world.snapshot.all_of(planner.name).iter().filter(|seen| world.orders.sweep.contains(seen.name())))
}

/// Whether a schedule's unit is as it was applied, with this hash.
pub(super) fn is_intact(schedule: &Seen, hash: &str) -> bool {
    schedule.unit.identity.hash == hash && schedule.unit.drift.is_none() && !schedule.unit.stopped
}

/// Removes the units that are no longer wanted, and brings the backend's schedules up to date.
///
/// It comes only after a change has committed, so that going back has only to start the old units.
pub(super) fn tidy<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    planner.reason = None;
    if planner.goal.run == Run::Paused {
        return GO_ON;
    }
    let schedules = entry.backend_schedules(units.target);
    let is_abandoned = |it: &Instance| it.started.is_none_or(|started| later(started, ABANDONED) < planner.now);
    // Until its successor exists, a unit holds anonymous volumes, and shows how a job ended.
    let has_successor = |old: &Seen| {
        let slot = units.slots.get(old.unit.identity.replica as usize).or(units.slots.last());
        slot.is_none_or(|slot| slot.current.is_some())
    };
    let is_unwanted = |seen: &&Seen| match seen.unit.identity.role {
        Role::Schedule => !schedules.iter().any(|(_, wanted)| wanted.name == *seen.name()),
        Role::Step => seen.unit.has_ended(),
        Role::Run if seen.unit.kept => false,
        Role::Run => !planner.is_background() && seen.unit.has_ended() && seen.unit.instances.iter().all(is_abandoned),
        Role::Service | Role::Job if entry.replicas() == 0 => true,
        Role::Service | Role::Job => !seen.is_of(entry) && seen.unit.has_ended() && has_successor(seen),
    };
    let all = planner.world.snapshot.all_of(planner.name);
    planner.remove(all.iter().filter(is_unwanted).collect::<Vec<_>>())?;
    let is_due = |(_, wanted): &(&String, Identity)| {
        let was_applied =
            planner.progress.calls.contains(&(Call::Schedule, (wanted.hash.clone(), wanted.name.clone())));
        !was_applied && !all.iter().any(|seen| *seen.name() == wanted.name && is_intact(seen, &wanted.hash))
    };
    let due = schedules.into_iter().filter(is_due);
    planner.run(due.map(|(action, identity)| Step::Schedule { action: action.clone(), identity }).collect::<Vec<_>>())
}

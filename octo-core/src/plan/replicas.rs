//! Brings a service's replicas to the wanted version and count, a batch at a time.

use super::overlap::{batch_size, obstacle};
use super::planner::{DECIDED, Flow, GO_ON, Planner};
use super::progress::{Batch, Stage};
use super::reason::Reason;
use super::routes;
use super::snapshot::Seen;
use super::step::{Start, Step};
use super::units::{Slot, Units};
use super::world::later;
use crate::event::Wait;
use crate::model::Span;
use crate::operator::State;

/// Passes once every replica is good, and no other runs.
pub(super) fn roll<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    let olds = || units.slots.iter().flat_map(|slot| slot.olds.iter().copied());
    let may_overlap = !entry.is_job() && (!units.has_work || obstacle(entry, units.target, olds()).is_none());
    // Without a front, a replica that is to go may hold what the ones that stay need.
    // So may one whose anonymous volumes a missing replica is about to get.
    let has_heir = units.slots.iter().any(|slot| slot.current.is_none() && slot.olds.is_empty())
        && units.extras.iter().any(|seen| !seen.unit.anonymous_volumes.is_empty());
    if units.front.is_none() || entry.has_membership() || !may_overlap || has_heir {
        dismiss(planner, units)?;
    }
    routes::hold_ports(planner, units)?;

    let (joining, members): (Vec<&Slot>, Vec<&Slot>) =
        units.slots.iter().partition(|slot| is_joining(planner, units, slot));
    let due = members.iter().filter(|slot| slot.need.is_some());
    let (occupied, free): (Vec<&Slot>, Vec<&Slot>) = due.partition(|slot| !occupants(planner, slot).is_empty());
    planner.run(free.iter().map(|slot| start(planner, units, slot)).collect::<Vec<_>>())?;
    run_hooks(planner, units)?;
    if occupied.is_empty() && units.front.is_none() && !units.is_update(planner) {
        planner.progress.stage = Stage::Started;
    }

    // The replicas that run as they should take over from those that they replace.
    let settled = members.iter().filter(|slot| slot.need.is_none());
    let (good, unproven): (Vec<&Slot>, Vec<&Slot>) =
        settled.partition(|slot| slot.current.is_none_or(|seen| planner.progress.is_good(seen)));
    routes::admit(planner, units, &Vec::from_iter(good.iter().filter_map(|slot| slot.current)))?;
    planner.stop(good.iter().flat_map(|slot| slot.olds.iter().copied()))?;
    if !unproven.is_empty() {
        return DECIDED;
    }

    if !occupied.is_empty() {
        // An old unit that holds the front's port goes on serving until its successor is good.
        let overlaps = may_overlap && (entry.service.starts_first() || routes::is_blocked(planner, units));
        return next_batch(planner, units, &occupied, overlaps);
    }
    dismiss(planner, units)?;
    joining.first().map_or(GO_ON, |slot| join(planner, units, slot))
}

fn is_joining(planner: &Planner<'_>, units: &Units<'_>, slot: &Slot<'_>) -> bool {
    let members = planner.receipts.members.as_ref().filter(|_| units.entry.has_membership() && planner.may_change());
    slot.olds.is_empty() && members.is_some_and(|members| !members.contains(&slot.replica))
}

/// The units that hold the place of the one that the slot needs. One that is to restart holds its own.
fn occupants<'a>(planner: &Planner<'_>, slot: &Slot<'a>) -> Vec<&'a Seen> {
    let goes_on = matches!(slot.need, Some(Reason::NeverStarted | Reason::Paused));
    let itself = slot.current.filter(|seen| planner.progress.is_live(seen) && !goes_on);
    slot.olds.iter().copied().chain(itself).collect()
}

fn start(planner: &Planner<'_>, units: &Units<'_>, slot: &Slot<'_>) -> Step {
    // A unit keeps the ports that it was given behind the front.
    let identity = slot.current.map(|seen| seen.unit.identity.clone());
    Step::Start(Box::new(Start {
        identity: identity.unwrap_or_else(|| units.entry.member(units.target, slot.replica)),
        instances: 1,
        expectation: units.expectation(planner),
        existing: slot.current.cloned(),
    }))
}

fn run_hooks(planner: &mut Planner<'_>, units: &Units<'_>) -> Flow {
    let staying = units.slots.iter().filter(|slot| slot.need.is_none()).filter_map(|slot| slot.current);
    let may_run = |seen: &Seen| planner.may_change() || planner.progress.trials.contains_key(seen.name());
    let due = staying.filter(|seen| units.lacks_hooks(planner, seen) && may_run(seen));
    planner.run(due.cloned().map(Step::Hook).collect::<Vec<_>>())
}

fn next_batch<'a>(planner: &mut Planner<'a>, units: &Units<'a>, occupied: &[&Slot<'a>], overlaps: bool) -> Flow {
    let config = units.entry.service.update_config();
    if planner.progress.batch == Batch::UnderWay {
        planner.progress.batch = Batch::EndedAt(planner.now);
    }
    if let Batch::EndedAt(ended) = planner.progress.batch
        && let due = later(ended, Span::or_seconds(config.delay, 0))
        && due > planner.now
    {
        planner.wake_at(due);
        return planner.wait(Wait::Delay);
    }
    planner.progress.batch = Batch::UnderWay;
    let mut steps = vec![];
    for slot in occupied.iter().take(batch_size(units.entry) as usize) {
        let occupants = occupants(planner, slot);
        match slot.current.filter(|current| occupants.contains(current)) {
            None if overlaps => steps.push(start(planner, units, slot)),
            // Once they have ended the slot is free, and is filled like any other.
            _ => steps.extend(occupants.into_iter().cloned().map(Step::Stop)),
        }
    }
    planner.run(steps)
}

/// Takes away the replicas that are too many. Members leave first, the last one first.
fn dismiss<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    let members = planner.receipts.members.as_ref().filter(|_| entry.has_membership() && planner.may_change());
    let leaving = members.and_then(|members| members.range(entry.replicas()..).next_back());
    let Some(leaving) = leaving.copied().filter(|_| entry.replicas() > 0) else {
        return planner.stop(units.extras.iter().copied());
    };
    planner.stop(units.extras.iter().copied().filter(|seen| seen.unit.identity.replica > leaving))?;
    let stays = |seen: &Seen| seen.unit.identity.replica < entry.replicas() && seen.has_instance(State::Running);
    if !planner.members().any(stays) {
        // The action runs in a replica that stays, so it waits until one does.
        return GO_ON;
    }
    let unit = planner.members().find(|seen| seen.unit.identity.replica == leaving);
    let identity = unit.map_or_else(|| entry.member(units.target, leaving), |seen| seen.unit.identity.clone());
    planner.run([Step::BeforeLeave(identity)])
}

/// Replicas join one at a time, once they have started and before they must be ready.
fn join<'a>(planner: &mut Planner<'a>, units: &Units<'a>, slot: &Slot<'a>) -> Flow {
    match slot.current.filter(|_| slot.need.is_none()) {
        Some(seen) => planner.run([Step::AfterJoin(seen.unit.identity.clone())]),
        None => {
            planner.stop(occupants(planner, slot))?;
            planner.run([start(planner, units, slot)])
        }
    }
}

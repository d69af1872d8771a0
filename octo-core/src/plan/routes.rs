//! Keeps the front in step with a service's units.

use std::collections::BTreeSet;

use super::planner::{Flow, GO_ON, Planner};
use super::snapshot::Seen;
use super::step::Step;
use super::units::Units;
use crate::operator::State;
use crate::operator::front::{Condition, Front, Routing};

fn is_admitted(planner: &Planner<'_>, seen: &Seen) -> bool {
    planner.world.routing(planner.name).admitted.get(seen.name()) == Some(&seen.target)
}

/// Whether the service has the front that it should have, or none if it should have none.
fn is_held(planner: &Planner<'_>, units: &Units<'_>) -> bool {
    match planner.world.routing.get(planner.name) {
        Some(routing) => units.front.as_ref() == Some(&routing.front) && routing.condition == Condition::Open,
        None => units.front.is_none(),
    }
}

/// Whether the unit runs behind the front, and gets no traffic.
pub(super) fn is_left_out(planner: &Planner<'_>, units: &Units<'_>, seen: &Seen) -> bool {
    units.front.is_some() && planner.progress.is_live(seen) && !is_admitted(planner, seen)
}

/// Whether the front leads to a unit that someone else has removed.
fn has_vanished_unit(planner: &Planner<'_>) -> bool {
    let members: BTreeSet<&String> = planner.members().map(Seen::name).collect();
    planner.world.routing(planner.name).admitted.keys().any(|unit| !members.contains(unit))
}

pub(super) fn are_amiss(planner: &Planner<'_>, units: &Units<'_>) -> bool {
    !is_held(planner, units)
        || has_vanished_unit(planner)
        || units.current().any(|seen| is_left_out(planner, units, seen))
}

/// Whether an old unit holds, itself, a port or a name that the front is to take over.
pub(super) fn is_blocked(planner: &Planner<'_>, units: &Units<'_>) -> bool {
    let Some(front) = &units.front else { return false };
    let has_port = |seen: &Seen| seen.held_ports().any(|port| front.ports.iter().any(|wanted| wanted.port == port));
    let has_name = |seen: &Seen| front.target() == Some(&seen.target) && !seen.unit.behind_front;
    let mut olds = planner.members().filter(|seen| planner.progress.is_live(seen) && !seen.is_of(units.entry));
    olds.any(|seen| has_port(seen) || has_name(seen))
}

pub(super) fn hold_ports(planner: &mut Planner<'_>, units: &Units<'_>) -> Flow {
    if !planner.may_change() || is_blocked(planner, units) {
        return GO_ON;
    }
    if !is_held(planner, units) || has_vanished_unit(planner) {
        return hold(planner, units.front.clone());
    }
    admit_predecessors(planner, units)
}

/// A front that is new leads to the version that was last good, until its successor is.
fn admit_predecessors(planner: &mut Planner<'_>, units: &Units<'_>) -> Flow {
    let is_empty = planner.world.routing(planner.name).admitted.is_empty();
    let Some(proven) = planner.world.proven(planner.name).filter(|_| is_empty) else { return GO_ON };
    let is_reached =
        |seen: &Seen| seen.unit.behind_front && units.front.as_ref().and_then(Front::target) == Some(&seen.target);
    let olds = units.slots.iter().flat_map(|slot| &slot.olds);
    let serving = olds.filter(|seen| seen.is_of(proven) && is_reached(seen) && seen.has_instance(State::Running));
    planner.run(serving.map(|seen| Step::Admit { unit: (*seen).clone(), predecessor: None }).collect::<Vec<_>>())
}

fn hold(planner: &mut Planner<'_>, front: Option<Front>) -> Flow {
    let live = planner.members().filter(|seen| planner.progress.is_live(seen));
    let kept = live.map(|seen| seen.name().clone()).collect();
    planner.run([front.map_or(Step::Release, |front| Step::Hold { front: Box::new(front), kept })])
}

/// Frees the ports that another service needs.
pub(super) fn give_up_contested(planner: &mut Planner<'_>) -> Flow {
    let mut front = planner.world.routing(planner.name).front.clone();
    if front.ports.extract_if(.., |held| planner.node.contested_ports.contains(&held.port)).count() == 0 {
        return GO_ON;
    }
    hold(planner, Some(front).filter(|front| !front.ports.is_empty()))
}

/// Gives those of `ready` their share of traffic that lack it.
pub(super) fn admit<'a>(planner: &mut Planner<'a>, units: &Units<'a>, ready: &[&'a Seen]) -> Flow {
    // The agent can't change the front, and makes do with the one that there is.
    let is_usable = |routing: &Routing| {
        let is_in_place = units.front.as_ref().is_some_and(|front| front.target() == routing.front.target());
        !planner.may_change() && is_in_place && routing.condition == Condition::Open
    };
    if !is_held(planner, units) && !planner.world.routing.get(planner.name).is_some_and(is_usable) {
        return GO_ON;
    }
    let may_admit = |seen: &Seen| planner.progress.trials.contains_key(seen.name()) || planner.may_change();
    let left_out = ready.iter().filter(|seen| is_left_out(planner, units, seen) && may_admit(seen));
    let predecessor = units.slots.iter().find_map(|slot| slot.olds.first());
    let step = |seen: &&Seen| Step::Admit {
        unit: (*seen).clone(),
        predecessor: predecessor.map(|old| Box::new((*old).clone())),
    };
    planner.run(left_out.map(step).collect::<Vec<_>>())
}

/// Frees all ports of a service that is down.
pub(super) fn release(planner: &mut Planner<'_>) -> Flow {
    planner.run(planner.world.routing.contains_key(planner.name).then_some(Step::Release))
}

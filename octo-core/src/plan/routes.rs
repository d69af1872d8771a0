//! Keeps the front in step with a service's units.

use super::planner::{Flow, Planner};
use super::snapshot::Seen;
use super::step::Step;
use super::units::Units;

fn is_admitted(planner: &Planner<'_>, seen: &Seen) -> bool {
    planner.world.routing(planner.name).admitted.get(seen.name()) == Some(&seen.target)
}

/// Whether the unit runs behind the front, and gets no connections.
pub(super) fn is_left_out(planner: &Planner<'_>, units: &Units<'_>, seen: &Seen) -> bool {
    !units.fronted.is_empty() && planner.progress.is_live(seen) && !is_admitted(planner, seen)
}

pub(super) fn are_amiss(planner: &Planner<'_>, units: &Units<'_>) -> bool {
    planner.world.routing(planner.name).ports != units.fronted
        || units.current().any(|seen| is_left_out(planner, units, seen))
}

/// Whether an old unit holds, itself, a port that the front is to take over.
pub(super) fn is_blocked(planner: &Planner<'_>, units: &Units<'_>) -> bool {
    let is_wanted = |port: u16| units.fronted.iter().any(|front| front.port == port);
    planner.members().any(|seen| planner.progress.is_live(seen) && seen.held_ports().any(is_wanted))
}

pub(super) fn hold_ports(planner: &mut Planner<'_>, units: &Units<'_>) -> Flow {
    let is_amiss = planner.world.routing(planner.name).ports != units.fronted;
    let is_due = is_amiss && planner.may_change() && !is_blocked(planner, units);
    planner.run(is_due.then(|| Step::HoldPorts(units.fronted.clone())))
}

/// Gives those of `ready` their share of connections that lack it.
pub(super) fn admit<'a>(planner: &mut Planner<'a>, units: &Units<'a>, ready: &[&'a Seen]) -> Flow {
    let may_admit = |seen: &Seen| planner.progress.trials.contains_key(seen.name()) || planner.may_change();
    let left_out = ready.iter().filter(|seen| is_left_out(planner, units, seen) && may_admit(seen));
    planner.run(left_out.map(|seen| Step::Admit((*seen).clone())).collect::<Vec<_>>())
}

/// Frees all ports of a service that is down.
pub(super) fn release(planner: &mut Planner<'_>) -> Flow {
    planner.run(planner.world.routing.contains_key(planner.name).then_some(Step::HoldPorts(vec![])))
}

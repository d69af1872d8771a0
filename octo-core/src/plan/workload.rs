//! Brings a workload to the wanted version and count. Its backend replaces the instances.

use super::planner::{DECIDED, Flow, GO_ON, Planner};
use super::progress::Stage;
use super::routes;
use super::snapshot::Seen;
use super::step::{Start, Step};
use super::units::Units;
use crate::operator::Identity;

/// Passes once the workload is good.
pub(super) fn roll<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    planner.stop(units.extras.iter().copied())?;
    let Some(slot) = units.slots.first() else { return GO_ON };
    // It may be asked to make way at any time. To stop it always keeps the steps the same as in the plan.
    let hands_over = !planner.node.takers.is_empty();
    planner.stop(slot.olds.iter().copied().filter(|seen| hands_over || seen.target != entry.target()))?;
    routes::hold_ports(planner, units)?;
    let own = planner.members().find(|seen| seen.target == entry.target());
    if let Some(current) =
        slot.current.filter(|seen| slot.need.is_some() && planner.goal.restarts.contains_key(seen.name()))
    {
        planner.stop([current])?;
    }
    if entry.has_membership() && planner.may_change() {
        change_members(planner, units, own)?;
    }
    if slot.need.is_some() {
        return planner.run([start(planner, units, own, units.instances())]);
    }
    if !units.is_update(planner) {
        planner.progress.stage = Stage::Started;
    }
    if is_good(planner) { GO_ON } else { DECIDED }
}

fn is_good(planner: &Planner<'_>) -> bool {
    planner.progress.trials.get(planner.name).is_none_or(|trial| trial.is_good)
}

fn start(planner: &Planner<'_>, units: &Units<'_>, own: Option<&Seen>, instances: u32) -> Step {
    Step::Start(Box::new(Start {
        identity: units.entry.member(units.target, 0),
        instances,
        expectation: units.expectation(planner),
        existing: own.cloned(),
    }))
}

/// Grows or shrinks it by one instance at a time, each with its action.
fn change_members(planner: &mut Planner<'_>, units: &Units<'_>, own: Option<&Seen>) -> Flow {
    let Some(members) = &planner.receipts.members else { return GO_ON };
    let wanted = units.entry.replicas();
    let applied = planner.progress.trials.get(planner.name).filter(|trial| trial.is_own_start).map(|it| it.instances);
    let running = own.filter(|seen| planner.progress.is_live(seen));
    let count = applied.or(running.and_then(|seen| seen.unit.desired)).unwrap_or(0);
    let replica = |replica| Identity { replica, ..units.entry.member(units.target, 0) };
    let settle = |planner: &Planner<'_>| if is_good(planner) { GO_ON } else { DECIDED };
    if let Some(leaving) = members.range(wanted..).next_back().copied() {
        if count != leaving + 1 {
            return planner.run([start(planner, units, own, leaving + 1)]);
        }
        settle(planner)?;
        return planner.run([Step::BeforeLeave(replica(leaving))]);
    }
    let Some(joining) = (0..wanted).find(|replica| !members.contains(replica)) else { return GO_ON };
    if count > joining {
        return planner.run([Step::AfterJoin(replica(joining))]);
    }
    settle(planner)?;
    // The action needs a member to run in, so those come first.
    planner.run([start(planner, units, own, if count < joining { joining } else { joining + 1 })])
}

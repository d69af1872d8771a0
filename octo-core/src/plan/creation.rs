//! Makes a service's units exist without starting them.

use super::planner::{Flow, Planner};
use super::progress::Stage;
use super::routes;
use super::step::Step;
use super::units::Units;
use crate::event::Wait;
use crate::state::goal::Run;

/// What runs in the wanted version goes on. Any other unit is stopped and replaced.
pub(super) fn create<'a>(planner: &mut Planner<'a>, units: &Units<'a>) -> Flow {
    let entry = units.entry;
    planner.progress.stage = Stage::Pending;
    // A container can only share the namespaces and volumes of one that exists.
    if let Some(other) = planner.node.dependencies.iter().find(|other| !planner.stage_of(other).is_final()) {
        return planner.wait(Wait::Dependency(other.clone()));
    }
    let outdated = Vec::from_iter(planner.members().filter(|seen| !seen.is_of(entry) || entry.replicas() == 0));
    planner.stop(outdated.iter().copied())?;
    let is_stopped = planner.goal.run != Run::Running;
    if is_stopped {
        routes::release(planner)?;
    }
    let missing = units.slots.iter().filter(|slot| slot.current.is_none());
    planner.run(Vec::from_iter(missing.map(|slot| Step::Create(entry.member(units.target, slot.replica)))))?;
    // Last, since their successors get their anonymous volumes.
    planner.remove(outdated)?;
    planner.rest(if is_stopped { Stage::Down } else { Stage::Idle })
}

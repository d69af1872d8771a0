//! Starts the units of another tool as they are: when their takeover has failed, or when that is all that is asked.

use super::planner::{DECIDED, Flow, GO_ON, Planner};
use super::progress::{Failure, FailureCause, Stage};
use super::reason::Reason;
use super::routes;
use super::snapshot::Seen;
use super::step::Step;
use super::teardown::may_end;
use super::world::later;
use crate::Error;
use crate::event::Wait;
use crate::model::Span;
use crate::operator::{Health, State};
use crate::state::goal::ChangeKind;

pub(super) fn hand_back(planner: &mut Planner<'_>) -> Flow {
    if !may_end(planner) {
        return planner.rest(Stage::Down);
    }
    // A way back brings up all that it can, and judges nothing.
    let is_revert = planner.world.change().is_some_and(|it| matches!(it.kind, ChangeKind::Revert { .. }));
    let is_going_back = planner.is_changing && is_revert;
    let is_asked = !is_going_back && planner.world.orders.resumed.contains(planner.name);
    let own = planner.members().filter(|seen| !seen.unit.foreign);
    let (staying, going): (Vec<&Seen>, _) = own.partition(|seen| may_stay(planner, seen, is_going_back));
    if staying.is_empty() {
        routes::release(planner)?;
    }
    planner.remove(going)?;
    let due = Vec::from_iter(planner.members().filter(|seen| planner.goal.displaced.contains(seen.name())));
    if is_asked && !due.is_empty() {
        planner.reason = Some(Reason::Asked);
        await_dependencies(planner)?;
    }
    planner.stop(due.iter().copied().filter(|seen| planner.goal.restarts.contains_key(seen.name())))?;
    planner.run(Vec::from_iter(due.into_iter().cloned().map(Step::Resume)))?;
    if is_asked && (planner.node.is_awaited || !planner.world.orders.detach) {
        await_readiness(planner)?;
    }
    planner.rest(if is_asked { Stage::Idle } else { Stage::Down })
}

/// Whether a unit of ours is one beside which that tool has only added replicas.
fn may_stay(planner: &Planner<'_>, own: &Seen, is_going_back: bool) -> bool {
    let has_its_place = |seen: &Seen| seen.unit.foreign && seen.unit.identity.replica == own.unit.identity.replica;
    let is_proven = planner.world.proven(planner.name).is_some_and(|proven| own.is_of(proven));
    !planner.members().any(has_its_place) && (is_proven || !is_going_back)
}

fn await_dependencies(planner: &mut Planner<'_>) -> Flow {
    for other in &planner.node.dependencies {
        match planner.stage_of(other) {
            Stage::Failed if !planner.agenda.node(other).is_optional => {
                return planner.block(other, Wait::Dependency(other.clone()));
            }
            stage if !stage.is_final() => return planner.wait(Wait::Dependency(other.clone())),
            _ => {}
        }
    }
    GO_ON
}

/// Only the backend's own checks are known of such a unit.
fn await_readiness(planner: &mut Planner<'_>) -> Flow {
    let mut waiting = None;
    for seen in planner.members() {
        for instance in &seen.unit.instances {
            match (instance.state, instance.health) {
                (State::Failed, _) => {
                    return fail(planner, seen, format!("exited with status {}", instance.exit_code.unwrap_or(1)));
                }
                (State::Running, Health::Unhealthy) => return fail(planner, seen, "is unhealthy".to_owned()),
                (State::Running, Health::Healthy | Health::None) if !planner.node.must_complete => {}
                (state, _) if state.has_ended() => {}
                _ => waiting = Some(seen),
            }
        }
    }
    let Some(seen) = waiting else { return GO_ON };
    if let Some(timeout) = planner.world.timeout() {
        let limit = later(planner.waiting_since(), timeout);
        if limit <= planner.now {
            return fail(planner, seen, format!("was not ready within {}", Span(timeout)));
        }
        planner.wake_at(limit);
    }
    planner.progress.stage = Stage::Started;
    DECIDED
}

fn fail(planner: &mut Planner<'_>, seen: &Seen, fault: String) -> Flow {
    let error = Error::failed(format!("{} {fault}", planner.name));
    planner.fail(Failure { error, cause: FailureCause::Unready(Some(Box::new(seen.clone()))) })
}

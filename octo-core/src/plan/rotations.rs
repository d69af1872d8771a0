//! Tells a service the new value of a secret, before anything that uses it is replaced if that can be done.

use std::time::Duration;

use super::planner::{Flow, GO_ON, Planner};
use super::progress::Retry;
use super::snapshot::Seen;
use super::step::Step;
use super::units::Units;
use super::world::{World, later};
use crate::event::Wait;
use crate::operator::{Health, State};
use crate::revision::entry::Entry;
use crate::revision::health::HealthCheck;
use crate::{Error, Result};

/// How long a service that has just started may refuse, unless its checks allow more.
const WARM_UP: Duration = Duration::from_secs(30);

/// Whether the service has a sound instance in which its `rotate` actions can run.
pub(super) fn can_run_now(world: &World, name: &str) -> bool {
    let is_sound =
        |seen: &Seen| seen.has_instance(State::Running) && matches!(seen.health, Health::Healthy | Health::None);
    world.snapshot.members(name).any(is_sound)
}

pub(super) fn is_due(planner: &Planner<'_>, entry: &Entry) -> bool {
    planner.may_change() && planner.receipts.due_rotations(entry).next().is_some()
}

pub(super) fn run(planner: &mut Planner<'_>, entry: &Entry) -> Flow {
    planner.run(planner.receipts.due_rotations(entry).take(1).map(Step::Rotate))
}

/// Tells the instances that ran before the change.
pub(super) fn before_start(planner: &mut Planner<'_>, entry: &Entry) -> Flow {
    if is_due(planner, entry) && planner.progress.trials.is_empty() && can_run_now(planner.world, planner.name) {
        return run(planner, entry);
    }
    GO_ON
}

/// With no sound instance before, the new ones are told. Their checks may need that, so it can't wait for those, and
/// is tried until they answer.
pub(super) fn after_start(planner: &mut Planner<'_>, units: &Units<'_>) -> Flow {
    let staying = Vec::from_iter(units.slots.iter().filter(|slot| slot.need.is_none()).filter_map(|slot| slot.current));
    let runs = |seen: &&Seen| {
        let running = seen.unit.instances.iter().filter(|it| it.state == State::Running && !it.outdated);
        running.count() >= units.instances() as usize
    };
    if !is_due(planner, units.entry) || staying.is_empty() || !staying.iter().all(runs) {
        return GO_ON;
    }
    let patience = units.entry.health_checks().iter().map(HealthCheck::patience).fold(WARM_UP, Duration::max);
    let deadline = later(planner.now, planner.world.timeout().map_or(patience, |limit| patience.min(limit / 2)));
    let retry = planner.progress.rotation_retry.get_or_insert(Retry { next: planner.now, deadline });
    if retry.next > planner.now {
        let next = retry.next;
        planner.wake_at(next);
        return planner.wait(Wait::Rotation(planner.name.to_owned()));
    }
    run(planner, units.entry)
}

/// Refuses to give one of `starting` a new value of a secret, if a service that must be told of it isn't in the change.
pub(crate) fn refuse_untold(world: &World, starting: &[&Entry]) -> Result<()> {
    let is_left_out = |name: &String| world.entry(name).is_some() && !world.is_changing(name);
    for (keeper, receipts) in world.state.receipts.iter().filter(|(name, _)| is_left_out(name)) {
        for (secret, known) in &receipts.secrets {
            let gets_new_value = |user: &&&Entry| {
                let had = world.proven(&user.name).and_then(|proven| proven.secrets.get(secret));
                user.secrets.get(secret).is_some_and(|value| *value != known.value && Some(value) != had)
            };
            if let Some(user) = starting.iter().find(gets_new_value) {
                let message =
                    format!("{} would get a new value of `{secret}`, of which {keeper} hasn't been told", user.name);
                return Err(Error::usage(message).with_hint(format!("run `octoctl start {keeper} {}`", user.name)));
            }
        }
    }
    Ok(())
}

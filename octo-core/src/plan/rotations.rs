//! Tells a service the new value of a secret, before anything that uses it is replaced if that can be done.

use std::sync::Arc;
use std::time::Duration;

use super::planner::{Flow, GO_ON, Planner};
use super::progress::Retry;
use super::snapshot::Seen;
use super::step::Step;
use super::units::{Slot, Units};
use super::world::{World, later};
use super::writers::Outsiders;
use crate::event::Wait;
use crate::model::{Action, Moment};
use crate::operator::{Health, State};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::revision::hash::keys_in;
use crate::revision::health::HealthCheck;
use crate::state::DeploymentState;
use crate::state::receipts::{KnownSecret, Rotation};
use crate::{Error, Result};

/// How long a service that has just started may refuse, unless its checks allow more.
const WARM_UP: Duration = Duration::from_secs(30);

/// Whether each replica that has data, and stays, has a sound instance in which the `rotate` actions can run.
pub(super) fn can_run_now(world: &World, name: &str) -> bool {
    let counts = [world.proven(name), world.entry(name)].into_iter().flatten().map(|entry| entry.replicas());
    // One that moves to another target leaves its data behind.
    let staying =
        world.snapshot.members(name).filter(|seen| world.entry(name).is_some_and(|it| it.target() == seen.target));
    let sound = staying.filter(|seen| matches!(seen.health, Health::Healthy | Health::None));
    sound.map(running).sum::<usize>() >= counts.min().unwrap_or_default().max(1) as usize
}

fn running(seen: &Seen) -> usize {
    seen.unit.instances.iter().filter(|instance| instance.state == State::Running).count()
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
    let has_started =
        units.slots.iter().any(|slot| slot.need.is_none() && slot.current.is_some_and(|it| running(it) > 0));
    let is_filled = |slot: &Slot<'_>| {
        slot.current.iter().chain(&slot.olds).map(|seen| running(seen)).sum::<usize>() >= units.instances() as usize
    };
    if !is_due(planner, units.entry) || !has_started || !units.slots.iter().all(is_filled) {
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
pub(crate) fn refuse_untold(world: &World, starting: &[&Entry], outsiders: &Outsiders) -> Result<()> {
    let is_known = |name: &String| world.entry(name).is_some() || outsiders.declared.contains(name);
    let is_left_out = |name: &String| is_known(name) && !world.is_changing(name);
    for (keeper, receipts) in world.state.receipts.iter().filter(|(name, _)| is_left_out(name)) {
        for (secret, known) in &receipts.secrets {
            let gets_new_value = |user: &&&Entry| {
                let had = world.good_version(&user.name).and_then(|(_, good)| good.secrets.get(secret));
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

/// The services of the change that must be told of a secret, and whose replicas each have a volume of their own.
pub(crate) fn keepers_per_replica(world: &World) -> Vec<(&Entry, Rotation)> {
    let entries = world.wanted().into_iter().flat_map(|revision| revision.entries.values());
    let has_own_data = |entry: &Entry| entry.volumes.values().any(|volume| volume.octocompose.per_replica);
    let keepers = entries.map(AsRef::as_ref).filter(|entry| has_own_data(entry) && world.is_changing(&entry.name));
    keepers
        .flat_map(|it| world.state.receipts(&it.name).due_rotations(it).map(move |rotation| (it, rotation)))
        .collect()
}

/// `rotate` actions reach only the replicas that there are. One that was scaled away would return with the old value.
pub(crate) fn refuse_absent_replicas(world: &World, history: &[Arc<Revision>]) -> Result<()> {
    for (keeper, Rotation { secret, old, .. }) in keepers_per_replica(world) {
        let name = &keeper.name;
        let versions = history.iter().filter_map(|revision| revision.entries.get(name));
        let with_old_value = versions.filter(|version| version.secrets.get(&secret) == Some(&old));
        let most = with_old_value.map(|version| version.replicas()).max().unwrap_or_default();
        let told =
            if can_run_now(world, name) { world.snapshot.running(name).len() } else { keeper.replicas() as usize };
        if told < most as usize {
            let message = format!(
                "{name} has had {most} replicas, and the volumes of those that are gone may hold the old value of `{secret}`"
            );
            return Err(Error::usage(message).with_hint(format!(
                "run `octoctl scale {name}={most}` with the old value first; or add --force if they won't return with that data"
            )));
        }
    }
    Ok(())
}

/// Gives the services of `earlier` the `rotate` actions that they have only in `present`, where going back changes a
/// secret that they know. Actions are no part of a unit, so they are the same versions still.
pub(crate) fn lend_actions(state: &DeploymentState, present: &Revision, earlier: &mut Revision) {
    for (name, entry) in &mut earlier.entries {
        let Some(lender) = present.entries.get(name).filter(|lender| needs_actions_of(state, lender, entry)) else {
            continue;
        };
        let entry = Arc::make_mut(entry);
        for action in lender.actions_on(Moment::Rotate) {
            let lent = Action { on: vec![Moment::Rotate], ..lender.service.octocompose.actions[action].clone() };
            for key in keys_in(&lent) {
                entry
                    .secrets
                    .entry(key.clone())
                    .or_insert_with(|| lender.secrets.get(&key).cloned().unwrap_or_default());
            }
            if let Some((name, tool)) = lent.tool.as_ref().and_then(|tool| present.tools.get_key_value(tool)) {
                earlier.tools.entry(name.clone()).or_insert_with(|| tool.clone());
            }
            entry.service.octocompose.actions.insert(action.clone(), lent);
        }
    }
}

/// Whether `earlier` has no `rotate` action, and the service must be told of a value that it has there.
pub(super) fn needs_actions_of(state: &DeploymentState, lender: &Entry, earlier: &Entry) -> bool {
    let has_actions = |entry: &Entry| entry.actions_on(Moment::Rotate).next().is_some();
    let differs = |(key, known): (&String, &KnownSecret)| {
        earlier.secrets.get(key).is_some_and(|value| *value != known.value || known.attempted.is_some())
    };
    has_actions(lender) && !has_actions(earlier) && state.receipts(&earlier.name).secrets.iter().any(differs)
}

//! All that commands do: they edit the goal. What follows from it is the planner's to say.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::snapshot::Seen;
use super::world::{World, stopped_by};
use crate::code::Kept;
use crate::model::{JobPolicy, Moment, Restart};
use crate::operator::State;
use crate::revision::entry::Entry;
use crate::revision::{Revision, order};
use crate::state::DeploymentState;
use crate::state::goal::{
    Change, ChangeKind, Goal, OnFailure, Origins, Phase, RestartCause, Run, ServiceGoal, WayBack,
};
use crate::state::history::{Outcome, RevisionSummary};
use crate::state::receipts::{KnownSecret, Receipts};
use crate::state::secrets::{INHERITED, REPEATED};
use crate::{Error, Result, Timestamp};

const HISTORY: u32 = 20;

/// A request to go to a revision.
pub(crate) struct Deploy {
    pub revision: Revision,
    /// For the history.
    pub cause: String,
    pub kind: ChangeKind,
    /// The services of the revision that it is about.
    pub services: BTreeSet<String>,
    /// The services that are to go.
    pub dropped: BTreeSet<String>,
    /// A person's `start`, after which all of `services` run. Others leave alone what was stopped by hand.
    pub starts_all: bool,
    pub on_failure: OnFailure,
    /// Set if the revision comes from files.
    pub origins: Option<Origins>,
    /// See [`Change::idle`].
    pub idle: BTreeSet<String>,
}

pub(crate) fn deploy(world: &mut World, request: Deploy, now: Timestamp) {
    let Deploy { revision, cause, kind, mut services, dropped, starts_all, on_failure, origins, idle } = request;
    let earlier_origins = origins_to_return_to(world);
    let last_has_failed = world.state.rejected.is_some();
    world.state.scale = revision.scale.clone();
    world.state.origins = origins.unwrap_or_else(|| world.state.origins.clone());
    let left = world.wanted().cloned();
    let revision = want(world, revision, cause, now);
    if !starts_all && kind == ChangeKind::Update && !last_has_failed {
        services.retain(|name| !has_ended_for_good(world, name) || !world.state.goal.service(name).restarts.is_empty());
    }
    let under_way = world.state.goal.change().map(|change| change.services.clone()).unwrap_or_default();
    for (name, service) in &mut world.state.goal.services {
        if service.dropped && revision.entries.contains_key(name) {
            service.dropped = false;
            // Its removal has committed, and only the tidying was cut short. So going back must not bring it back.
            service.proven.take_if(|_| !under_way.contains(name));
        }
    }
    for entry in services.iter().filter_map(|name| revision.entries.get(name)) {
        take_stock(world, entry);
        let service = world.state.goal.service_mut(&entry.name);
        service.binds_live = false;
        if starts_all {
            service.exposed = None;
        }
        if starts_all || !matches!(service.run, Run::Stopped | Run::Removed) {
            service.run = Run::Running;
        }
        if starts_all && entry.service.octocompose.job == Some(JobPolicy::Always) {
            mark_restart(world, entry, &RestartCause::EveryStart, |seen| seen.unit.has_ended());
        }
    }
    services.extend(dropped.iter().cloned());
    if let ChangeKind::Rollback { to } = kind {
        let is_replaced = |entry: &&Arc<Entry>| left.as_ref().is_some_and(|left| left.has_other_version_of(entry));
        for entry in services.iter().filter_map(|name| revision.entries.get(name)).filter(is_replaced) {
            world.state.origins.rollbacks.insert(entry.name.clone(), revision.number);
        }
        go_back(world, &services, to);
        left.inspect(|left| mark_outdated_files(world, &services, left));
        world.state.goal.way_back = Some(WayBack { to, services: services.clone() });
    }
    begin(world, Change { kind, services, on_failure, earlier_origins, idle });
    for name in &dropped {
        world.state.goal.service_mut(name).dropped = true;
    }
}

/// Files that fail have taken nothing over. An unfinished change may have recorded them already.
fn origins_to_return_to(world: &World) -> Origins {
    if let Some(change) = world.state.goal.change() {
        return change.earlier_origins.clone();
    }
    let mut origins = world.state.origins.clone();
    let last_proven = world.state.goal.services.values().filter_map(|service| service.proven).max();
    if last_proven != world.state.goal.revision
        && let Some(proven) = last_proven.and_then(|number| world.revisions.get(&number))
    {
        origins.origin.clone_from(&proven.origin);
    }
    origins
}

/// Makes `revision` the wanted one. The same input again goes on with its revision, unless that failed.
pub(super) fn want(world: &mut World, mut revision: Revision, cause: String, now: Timestamp) -> Arc<Revision> {
    let fingerprint = revision.fingerprint();
    let state = &mut world.state;
    let goes_on = |summary: &&RevisionSummary| {
        summary.fingerprint == fingerprint && !matches!(summary.outcome, Outcome::Failed | Outcome::RolledBack)
    };
    let resumed = state.goal.revision.and_then(|number| state.summary(number)).filter(goes_on).map(|it| it.revision);
    revision.number = resumed.unwrap_or(state.revisions.last().map_or(0, |last| last.revision) + 1);
    state.goal.revision = Some(revision.number);
    if resumed.is_none() {
        let versions = revision.stack.charts.iter().filter_map(|it| Some((it.include.clone(), it.version.clone()?)));
        let summary =
            RevisionSummary { revision: revision.number, time: now, cause, fingerprint, ..Default::default() };
        state.revisions.push(RevisionSummary { versions: versions.collect(), ..summary });
        state.rejected = None;
        prune_history(state, &revision);
    }
    // A value may have moved into a variable, and must be hidden from now on.
    let is_stored = |stored: &Arc<Revision>| resumed.is_some() && stored.from_variables == revision.from_variables;
    if !world.revisions.get(&revision.number).is_some_and(is_stored) {
        world.unsaved.insert(revision.number);
    }
    let revision = Arc::new(revision);
    world.revisions.insert(revision.number, revision.clone());
    revision
}

fn prune_history(state: &mut DeploymentState, latest: &Revision) {
    let limit = latest.stack.octoctl.engine.history.unwrap_or(HISTORY).max(1);
    let mut needed: BTreeSet<u32> = state.goal.services.values().filter_map(|service| service.proven).collect();
    needed.extend(state.last_good());
    // A service that is down or has no replicas is backed up as the version that last had its data.
    needed.extend(latest.entries.keys().filter_map(|name| state.receipts(name).good_in));
    needed.extend(state.goal.way_back.as_ref().map(|way| way.to));
    // Going back to any of those must still know of these.
    let oldest_needed = needed.first().copied().unwrap_or(latest.number);
    needed.extend(state.irreversible_after(oldest_needed).map(|(revision, _)| revision));
    state.revisions.retain(|it| it.revision.saturating_add(limit) > latest.number || needed.contains(&it.revision));
    let kept: BTreeSet<u32> = state.revisions.iter().map(|summary| summary.revision).collect();
    state.content.retain(|revision, _| kept.contains(revision));
    state.applied.retain(|revision, _| kept.contains(revision));
    let oldest = kept.first().copied().unwrap_or_default();
    for receipts in state.receipts.values_mut() {
        let out_of_reach = receipts.versions.iter().skip(1).take_while(|next| next.revision <= oldest).count();
        receipts.versions.drain(..out_of_reach);
    }
}

/// Whether the service is unchanged, and has ended as its own policy allows.
fn has_ended_for_good(world: &World, name: &str) -> bool {
    let Some(entry) = world.entry(name).filter(|entry| !entry.is_job() && world.is_proven(name)) else { return false };
    let has_ended = |seen: &Seen| seen.is_of(entry) && seen.unit.has_ended() && !seen.was_stopped();
    let may_end = matches!(entry.service.restart_policy(), Restart::No | Restart::OnFailure(_));
    may_end && world.snapshot.has_members(name) && world.snapshot.members(name).all(has_ended)
}

/// Notes how the service is before the change touches it, where its receipts don't tell.
fn take_stock(world: &mut World, entry: &Entry) {
    let name = &entry.name;
    let number = world.state.goal.revision.unwrap_or_default();
    let earlier = world.good_version(name).map(|(_, entry)| entry.clone());
    let has_run = |seen: &Seen| seen.is_of(entry) && seen.unit.instances.iter().any(|it| it.state != State::Pending);
    // With the state lost, a unit that has run is the only proof that its steps have.
    if !world.state.goal.services.contains_key(name) && world.snapshot.members(name).any(has_run) {
        let receipts = world.state.receipts_mut(name);
        receipts.adopt(entry, number);
        receipts.joined =
            entry.joins().map(|(key, provider, steps)| (key.clone(), entry.join_hash(provider, steps))).collect();
    }
    // A way back that was cut short has left it running, so it needn't begin again.
    if entry.is_job() && world.snapshot.members(name).any(|seen| seen.is_of(entry) && !seen.unit.has_ended()) {
        world.state.receipts_mut(name).version_mut(entry, number);
    }
    let is_as_found = super::as_is::is_as_found(world, name);
    let found =
        world.snapshot.members(name).filter(|seen| (seen.unit.foreign || is_as_found) && !seen.unit.has_ended());
    world.state.goal.service_mut(name).displaced.extend(found.map(|seen| seen.name().clone()));

    let mut receipts = world.state.receipts(name).clone();
    // The replicas that a service begins with need no action to join.
    let founders = earlier.as_deref().filter(|_| world.snapshot.has_live_member(name)).unwrap_or(entry).replicas();
    receipts.members =
        entry.has_membership().then(|| receipts.members.take().unwrap_or_else(|| (0..founders).collect()));
    // It may be in or out, so it gets the action that leads to where it should be now.
    if let (Some(replica), Some(members)) = (receipts.moving.take(), &mut receipts.members) {
        if replica < entry.replicas() {
            members.remove(&replica);
        } else {
            members.insert(replica);
        }
    }
    let has_rotate_actions = entry.actions_on(Moment::Rotate).next().is_some();
    receipts.secrets.retain(|key, _| has_rotate_actions && entry.secrets.contains_key(key));
    // An answer to a prompt is never stored, so its old value couldn't be given.
    let may_rotate = |key: &str| {
        has_rotate_actions && !key.starts_with('$') && ![REPEATED, INHERITED].iter().any(|end| key.ends_with(end))
    };
    for (key, own) in entry.secrets.iter().filter(|(key, _)| may_rotate(key)) {
        let value = earlier.as_ref().and_then(|earlier| earlier.secrets.get(key)).unwrap_or(own).clone();
        receipts.secrets.entry(key.clone()).or_insert(KnownSecret { value, attempted: None });
    }
    if receipts != *world.state.receipts(name) {
        *world.state.receipts_mut(name) = receipts;
    }
}

/// Takes away the receipts that `services` got after revision `to`, of which the wanted one is a copy.
fn go_back(world: &mut World, services: &BTreeSet<String>, to: u32) {
    let was_good = world.state.summary(to).is_some_and(|summary| summary.outcome == Outcome::Good);
    for name in services {
        let entry = world.entry(name).cloned();
        world.state.go_back(name, entry.as_deref(), to);
        // One that is stopped can't prove itself now, and has done so before.
        if was_good && entry.is_some() && world.state.goal.is_stopped(name) {
            world.state.goal.service_mut(name).proven = world.state.goal.revision;
        }
    }
}

/// Has those of the entry's present units start anew that `is_meant` accepts.
pub(super) fn mark_restart(world: &mut World, entry: &Entry, cause: &RestartCause, is_meant: impl Fn(&Seen) -> bool) {
    let meant = world.snapshot.members(&entry.name).filter(|seen| seen.is_of(entry) && is_meant(seen));
    let restarts = &mut world.state.goal.service_mut(&entry.name).restarts;
    restarts.extend(meant.map(|seen| (seen.name().clone(), cause.clone())));
    if entry.is_job() && world.state.receipts(&entry.name).has_completed(entry) {
        let number = world.state.goal.revision.unwrap_or_default();
        world.state.receipts_mut(&entry.name).version_mut(entry, number).completed = false;
    }
}

/// Marks the units that have run on through `left`, and would find that revision's files after a crash: containers
/// bind what they were created with, and a process has no copy of what it may write, or of anything if the first
/// release started it.
pub(super) fn mark_outdated_files(world: &mut World, services: &BTreeSet<String>, left: &Revision) {
    for name in services {
        let Some((entry, later)) = world.entry(name).cloned().zip(left.entries.get(name)) else { continue };
        // One that has started again since has read the files that were laid over its volume.
        if let Some(since) = world.state.summary(left.number).map(|summary| summary.time)
            && entry.has_other_overlay_than(later)
            && !entry.is_job()
        {
            let has_started = |seen: &Seen| seen.unit.instances.iter().any(|it| it.started > Some(since));
            mark_restart(world, &entry, &RestartCause::FilesChanged, |it| has_started(it) && !it.unit.has_ended());
        }
        let Some((code, later)) = entry.code.as_ref().zip(later.code.as_ref()) else { continue };
        let is_container = world.targets.get(entry.target()).is_some_and(|it| it.placement.capabilities.images);
        let has_changed = |own: Kept| later.kept().any(|other| other.path == own.path && other.id != own.id);
        let mut unguarded = code.kept().filter(|own| is_container || code.adopted.is_some() || entry.may_write(own));
        if !entry.is_job() && unguarded.any(has_changed) {
            mark_restart(world, &entry, &RestartCause::FilesChanged, |seen| !seen.unit.has_ended());
        }
    }
}

/// Marks the containers that started before a folder which they bind was `created`, and so still have its predecessor.
pub(crate) fn mark_stale_binds(world: &mut World, entry: &Entry, created: Timestamp) {
    let is_older =
        |seen: &Seen| seen.unit.instances.iter().any(|it| it.state == State::Running && it.started < Some(created));
    if world.is_changing(&entry.name) && !entry.is_job() {
        mark_restart(world, entry, &RestartCause::FilesChanged, is_older);
    }
}

/// Makes `change` the one under way, with the services that it draws in.
pub(super) fn begin(world: &mut World, mut change: Change) {
    let drawn_in = drawn_in(world, &change.services);
    change.services.extend(drawn_in);
    // What an interrupted change hasn't proven is not to be finished by a control loop, which would not roll it back.
    if let Phase::Changing(earlier) = std::mem::take(&mut world.state.goal.phase) {
        for name in earlier.services.difference(&change.services) {
            if !world.is_proven(name) && !matches!(earlier.kind, ChangeKind::Revert { .. }) {
                pause(world, name);
            }
        }
    }
    for name in &change.services {
        world.state.goal.service_mut(name);
    }
    mark_followers(world, &change.services);
    world.orders.scope.iter_mut().for_each(|scope| scope.clone_from(&change.services));
    world.state.goal.phase = Phase::Changing(change);
}

pub(super) fn pause(world: &mut World, name: &str) {
    let service = world.state.goal.service_mut(name);
    service.dropped = false;
    if service.run == Run::Running {
        service.run = Run::Paused;
    }
}

/// The services that `services` stop for a migration, or whose network they own.
fn drawn_in(world: &World, services: &BTreeSet<String>) -> Vec<String> {
    let entries = || world.wanted().into_iter().flat_map(|revision| revision.entries.values());
    let migrating =
        entries().filter(|it| services.contains(&it.name) && world.state.receipts(&it.name).due_init(it).is_some());
    let stopped = migrating.flat_map(|entry| stopped_by(entry, usize::MAX));
    let running = services.iter().filter_map(|name| world.state.receipts(name).running.as_ref());
    let sharing = entries().filter(|entry| entry.service.network_owner().is_some_and(|owner| services.contains(owner)));
    let all = stopped.chain(running.flat_map(|running| &running.stops)).chain(sharing.map(|entry| &entry.name));
    // On a target that doesn't answer it may run unseen.
    all.filter(|name| world.snapshot.has_members(name) || world.lost_target(name).is_some()).cloned().collect()
}

/// Marks the running dependants with `restart: true` of each service that starts anew.
fn mark_followers(world: &mut World, services: &BTreeSet<String>) {
    let Some(revision) = world.wanted().cloned() else { return };
    let follows_any = |entry: &&Arc<Entry>| entry.service.depends_on.values().any(|dependency| dependency.restart);
    let followers =
        revision.entries.values().filter(|it| services.contains(&it.name) && !it.is_job()).filter(follows_any);
    for name in order::start_order(followers.map(|entry| (&entry.name, &entry.service))) {
        let entry = &revision.entries[name];
        let mut followed =
            entry.service.depends_on.iter().filter(|(other, it)| it.restart && services.contains(*other));
        if let Some((other, _)) = followed.find(|(other, _)| starts_anew(world, other))
            && world.state.goal.service(name).restarts.is_empty()
            && !world.state.goal.is_stopped(name)
        {
            mark_restart(world, entry, &RestartCause::Follows(other.clone()), |seen| !seen.unit.has_ended());
        }
    }
}

fn starts_anew(world: &World, name: &str) -> bool {
    let Some(entry) = world.entry(name).filter(|it| !it.is_job() && !world.state.goal.is_stopped(name)) else {
        return false;
    };
    let members = || world.snapshot.members(name);
    let is_taken_over = |old: &Seen| {
        members().any(|new| {
            new.is_of(entry) && !new.unit.has_ended() && new.unit.identity.replica == old.unit.identity.replica
        })
    };
    let is_replaced = |seen: &Seen| {
        !seen.is_of(entry)
            && seen.unit.identity.replica < entry.replicas()
            && !(seen.unit.has_ended() && is_taken_over(seen))
    };
    !world.state.goal.service(name).restarts.is_empty() || members().any(is_replaced)
}

/// Has `named` start anew as they were last deployed. `services` also has those that they need, and their followers.
///
/// `refreshed` is that revision with the present content of their files, if this differs.
pub(crate) fn restart(
    world: &mut World,
    named: &BTreeSet<String>,
    mut services: BTreeSet<String>,
    refreshed: Option<Revision>,
    now: Timestamp,
) -> Result<()> {
    let Some(revision) = world.wanted().cloned() else { return Ok(()) };
    for entry in services.iter().filter_map(|name| revision.entries.get(name)) {
        let name = &entry.name;
        let is_named = named.contains(name);
        if !is_named && world.state.goal.is_stopped(name) {
            continue;
        }
        if let Some(owner) = awaited_steps(world, entry, is_uninitialised) {
            let number = revision.number;
            let message =
                format!("{name} can't be restarted: the init steps of {owner} for revision {number} have not all run");
            return Err(Error::usage(message).with_hint("`octoctl start` runs them, and `octoctl rollback` goes back"));
        }
        let service = world.state.goal.service_mut(name);
        service.run = Run::Running;
        if !is_named {
            continue;
        }
        service.exposed = None;
        // A new version starts anew by itself.
        if refreshed.as_ref().is_none_or(|refreshed| refreshed.entries[name].hashes == entry.hashes) {
            mark_restart(world, entry, &RestartCause::Asked, |_| true);
        }
    }
    let Some(refreshed) = refreshed else {
        begin_restart(world, services);
        return Ok(());
    };
    let replaced = refreshed.entries.iter().filter(|(name, entry)| revision.entries[*name].hashes != entry.hashes);
    services.extend(replaced.map(|(name, _)| name.clone()));
    let request = Deploy {
        revision: refreshed,
        cause: "restart".to_owned(),
        kind: ChangeKind::Update,
        services,
        dropped: BTreeSet::new(),
        starts_all: false,
        on_failure: OnFailure::Revert,
        origins: None,
        idle: BTreeSet::new(),
    };
    deploy(world, request, now);
    Ok(())
}

fn is_uninitialised(world: &World, entry: &Entry) -> bool {
    world.state.receipts(&entry.name).due_init(entry).is_some()
}

/// The service that `is_unfinished` and keeps `entry` from starting: itself or, if this version has never been good,
/// one that it requires or whose steps stop it.
fn awaited_steps(world: &World, entry: &Entry, is_unfinished: impl Fn(&World, &Entry) -> bool) -> Option<String> {
    if is_unfinished(world, entry) {
        return Some(entry.name.clone());
    }
    let entries = &world.wanted().filter(|_| !world.is_version_proven(entry))?.entries;
    let required = order::closure([entry.name.clone()], |name| {
        let dependencies = entries.get(name).into_iter().flat_map(|it| &it.service.depends_on);
        dependencies.filter(|(_, it)| it.is_required()).map(|(other, _)| other.clone())
    });
    let bears_on_it =
        |other: &Entry| required.contains(&other.name) || stopped_by(other, usize::MAX).any(|name| *name == entry.name);
    entries.values().find(|other| bears_on_it(other) && is_unfinished(world, other)).map(|other| other.name.clone())
}

pub(super) fn begin_restart(world: &mut World, services: BTreeSet<String>) {
    let earlier_origins = world.state.origins.clone();
    begin(
        world,
        Change {
            kind: ChangeKind::Restart,
            services,
            on_failure: OnFailure::Pause,
            earlier_origins,
            idle: BTreeSet::new(),
        },
    );
}

/// Has all run that wasn't stopped by hand, as after a boot. Gives the services that stay down, each with the one whose
/// `init` steps or run as a job it lacks.
pub(crate) fn restore(world: &mut World) -> Vec<(String, String)> {
    let Some(revision) = world.wanted().cloned() else { return vec![] };
    let unfinished = world.state.goal.change().cloned();
    let mut services = unfinished.as_ref().map(|change| change.services.clone()).unwrap_or_default();
    // A migration that has failed is not for a boot to try again. One that was interrupted is.
    let has_failed = |world: &World, entry: &Entry| {
        let is_incomplete = world.state.receipts(&entry.name).is_job_due(entry);
        let is_interrupted = unfinished.as_ref().is_some_and(|change| change.services.contains(&entry.name));
        !is_interrupted && (is_incomplete || is_uninitialised(world, entry))
    };
    let mut left = vec![];
    for (name, entry) in &revision.entries {
        if !matches!(world.state.goal.service(name).run, Run::Running | Run::Paused | Run::Suspended) {
            continue;
        }
        let awaited = awaited_steps(world, entry, has_failed).filter(|_| !services.contains(name));
        world.state.goal.service_mut(name).run = if awaited.is_some() { Run::Paused } else { Run::Running };
        match awaited {
            Some(owner) => left.push((name.clone(), owner)),
            None => _ = services.insert(name.clone()),
        }
    }
    world.orders.is_boot = true;
    match unfinished {
        Some(change) => begin(world, Change { services, ..change }),
        None => begin_restart(world, services),
    }
    left
}

/// Has `services` stop, or go. A change that is unfinished stays so for the others.
pub(crate) fn stop(world: &mut World, services: &BTreeSet<String>, run: Run) {
    for name in services {
        let was_stopped = world.state.goal.is_stopped(name);
        let service = world.state.goal.service_mut(name);
        service.restarts.clear();
        // Neither a shutdown nor a `stop` undoes what a person has done before.
        if run == Run::Removed || !was_stopped || matches!(service.run, Run::Suspended | Run::HandedBack) {
            service.run = run;
        }
        if run == Run::Removed {
            world.state.receipts.entry(name.clone()).and_modify(Receipts::forget_units);
        }
    }
    world.orders.scope = Some(services.clone());
}

/// Nothing should run. What describes the data stays.
pub(crate) fn forget_all(state: &mut DeploymentState) {
    state.goal = Goal::default();
    state.origins.orphans.clear();
    state.origins.rollbacks.clear();
    state.receipts.values_mut().for_each(Receipts::forget_units);
}

/// Forgets all that is known of the data of `services`.
pub(crate) fn forget_data(state: &mut DeploymentState, services: &BTreeSet<String>, last: Option<&Revision>) {
    state.applied.values_mut().for_each(|applied| applied.retain(|name| !services.contains(name)));
    for name in services {
        // A consumer's joins describe its provider's data, and not its own.
        state.receipts.entry(name.clone()).and_modify(|receipts| {
            *receipts = Receipts { joined: std::mem::take(&mut receipts.joined), ..Receipts::default() };
        });
    }
    forget_joins(state, services, last);
}

fn forget_joins(state: &mut DeploymentState, providers: &BTreeSet<String>, last: Option<&Revision>) {
    for entry in last.iter().flat_map(|revision| revision.entries.values()) {
        for (requirement, _, _) in entry.joins().filter(|(_, provider, _)| providers.contains(*provider)) {
            state.receipts_mut(&entry.name).joined.remove(requirement);
        }
    }
}

/// Makes the steps due again that filled the data of `services`: their own, and those of all that require them.
pub(crate) fn forget_steps(state: &mut DeploymentState, services: &BTreeSet<String>, last: Option<&Revision>) {
    let entries = || last.into_iter().flat_map(|revision| revision.entries.values());
    let dependants = order::dependants(entries().map(|entry| (&entry.name, &entry.service)));
    let fillers = order::closure(services.iter().cloned(), |name| dependants.get(name).cloned().unwrap_or_default());
    state.applied.values_mut().for_each(|applied| applied.retain(|name| !fillers.contains(name)));
    for entry in entries().filter(|entry| fillers.contains(&entry.name)) {
        state.receipts.entry(entry.name.clone()).and_modify(|receipts| receipts.forget_steps(entry));
    }
    forget_joins(state, services, last);
}

/// Writes off the services of a target that is gone for good, and gives them. Nothing is asked of it.
pub(crate) fn forget_target(world: &mut World, target: &str) -> Vec<String> {
    let is_there = |entry: &Arc<Entry>| entry.target() == target;
    let mut forgotten = vec![];
    for name in Vec::from_iter(world.state.goal.services.keys().cloned()) {
        let stays_there = world.last_entry(&name).is_some_and(is_there);
        if !stays_there && !world.proven(&name).is_some_and(is_there) {
            continue;
        }
        let service = world.state.goal.service_mut(&name);
        service.proven = None;
        if stays_there {
            *service = ServiceGoal { run: Run::Removed, ..ServiceGoal::default() };
            forgotten.push(name);
        }
    }
    let last = world.wanted().cloned();
    let services = forgotten.iter().cloned().collect();
    forget_data(&mut world.state, &services, last.as_deref());
    forget_steps(&mut world.state, &services, last.as_deref());
    forgotten
}

/// Goes on with the change that is under way.
pub(crate) fn resume(world: &mut World) {
    if let Some(change) = world.state.goal.change().cloned() {
        begin(world, change);
    }
}

/// The data of `services` is as it was in `revision`, so what later ones have done to it is due again.
pub(crate) fn void_since(state: &mut DeploymentState, services: &BTreeSet<String>, revision: u32) {
    state.applied.retain(|other, _| *other <= revision);
    // Going back keeps the receipt of the version that it goes to, which may have got its steps only later.
    for (_, receipts) in state.receipts.iter_mut().filter(|(name, _)| services.contains(*name)) {
        receipts.go_back(None, revision);
    }
}

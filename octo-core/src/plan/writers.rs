//! Keeps a volume with one writer from getting a second, where the other writer is no part of the change.
//!
//! Services that one stack gives the same volume share it on purpose. These rules are about those that never did.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::provenance::Provenance;
use super::world::World;
use crate::model::{Map, Restart, Volume};
use crate::operator::target::Target;
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::{Error, Result};

/// What a set of files means for the services that run and that it doesn't cover.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outsiders {
    /// Those that it doesn't declare, and that stay.
    pub kept: BTreeSet<String>,
    /// Those that the files declare.
    pub declared: BTreeSet<String>,
    /// Those that still have a volume which the files have taken from them, with its key.
    pub mounts: Vec<(String, String)>,
}

/// The writers that are about to start, among all others.
pub(crate) struct Writers<'a> {
    pub world: &'a World,
    /// The state before the command's edit.
    pub before: &'a DeploymentState,
    pub starting: &'a [&'a Entry],
    /// Set if the change comes from files, which then speak for every service that it covers.
    pub outsiders: Option<&'a Outsiders>,
}

/// `taker` is about to write to a volume with one writer that `rival` has too.
struct Conflict<'a> {
    taker: &'a Entry,
    volume: &'a str,
    rival: String,
}

impl<'a> Writers<'a> {
    /// Refuses to start a writer beside another, unless one set of files gave both the volume.
    ///
    /// It gives the ended services that lose a volume, each with a warning. They must be recorded as stopped, or a
    /// repair or a reboot would bring them back.
    pub fn check(&self) -> Result<Map<Error>> {
        let entries = self.world.wanted().into_iter().flat_map(|revision| revision.entries.values());
        let changing = Vec::from_iter(entries.map(AsRef::as_ref).filter(|entry| self.world.is_changing(&entry.name)));
        if self.starting.iter().chain(&changing).all(|entry| entry.single_writer_volumes().next().is_none()) {
            return Ok(Map::new());
        }
        let mut conflicts = self.conflicts();
        conflicts.extend(self.unfinished_handovers());
        let mut errors: BTreeMap<_, _> =
            conflicts.iter().filter_map(|it| Some((&it.taker.name, self.refusal(it)?))).collect();
        // Also one that runs already, or the revision would give the volume to both.
        for (taker, volume) in self.newly_written(&changing) {
            // Even a stopped one would have the volume again at its restart.
            if let Some((giver, key)) = self.outsiders.iter().flat_map(|it| &it.mounts).find(|(_, key)| key == volume.0)
            {
                let message = format!("{} would take the volume `{key}` while {giver} still has it", taker.name);
                errors.insert(&taker.name, Error::usage(message).with_hint(format!("name {giver} too")));
            }
        }
        Error::all(errors.into_values())?;
        let would_return = |name: &String| {
            let is_service = self.world.entry(name).is_some_and(|entry| entry.replicas() > 0 && !entry.is_job());
            is_service && !self.before.goal.is_stopped(name)
        };
        let warning = |Conflict { taker, volume, rival }: Conflict| {
            let message = format!("{rival} doesn't run, and stays stopped: {} takes its volume `{volume}`", taker.name);
            (rival, Error::usage(message))
        };
        Ok(conflicts.into_iter().filter(|conflict| would_return(&conflict.rival)).map(warning).collect())
    }

    /// The volumes with one writer that one of `entries` is to write to, and didn't when it was last good or before this edit.
    fn newly_written(&self, entries: &[&'a Entry]) -> Vec<(&'a Entry, (&'a String, &'a Volume))> {
        let all = entries.iter().flat_map(|entry| entry.single_writer_volumes().map(move |volume| (*entry, volume)));
        let before = self.before.goal.revision.and_then(|number| self.world.revisions.get(&number));
        let is_new = |(entry, volume): &(&Entry, _)| {
            let earlier = [self.world.proven(&entry.name), before.and_then(|it| it.entries.get(&entry.name))];
            !earlier.iter().all(|old| old.is_some_and(|old| writes(self.world, old, entry.target(), *volume)))
        };
        all.filter(is_new).collect()
    }

    /// Whether `service` has the volume that `taker` wants, to write to.
    fn has_volume(&self, service: &str, taker: &Entry, volume: (&String, &Volume)) -> bool {
        let is_recorded =
            self.world.entry(service).is_some_and(|entry| writes(self.world, entry, taker.target(), volume));
        let mut live =
            self.world.snapshot.members(service).filter(|it| it.target == taker.target() && !it.unit.has_ended());
        is_recorded || live.any(|seen| seen.unit.volumes.contains(&volume.1.name))
    }

    /// The volumes that this change gives a writer, and that a service from other files has too.
    fn conflicts(&self) -> Vec<Conflict<'a>> {
        let world = self.world;
        let Some(revision) = world.wanted() else { return vec![] };
        let mut conflicts = vec![];
        let mut add = |taker: &'a Entry, volume: (&'a String, &Volume), rival: &String| {
            if self.has_volume(rival, taker, volume) {
                conflicts.push(Conflict { taker, volume: volume.0, rival: rival.clone() });
            }
        };
        for (taker, volume) in self.newly_written(self.starting) {
            self.outsiders.iter().flat_map(|it| &it.kept).for_each(|rival| add(taker, volume, rival));
        }
        // Other files may have given the volume away while its writer didn't run.
        let provenance = Provenance { state: self.before, ..world.provenance() };
        let is_decided_here = |name: &String| {
            world.state.goal.service(name).dropped || (self.outsiders.is_some() && world.is_changing(name))
        };
        let others =
            world.snapshot.services.keys().chain(revision.entries.keys()).filter(|name| !is_decided_here(name));
        let others: BTreeMap<_, _> = others.map(|name| (name, provenance.of(name).files)).collect();
        let inactive: BTreeSet<&String> = revision.stack.inactive.iter().collect();
        let is_in_last_files = |name: &String| revision.entries.contains_key(name) && !inactive.contains(name);
        let writers = self.starting.iter().filter(|entry| entry.single_writer_volumes().next().is_some());
        for taker in writers.filter(|entry| self.may_have_lost_volumes(entry)) {
            let own = provenance.of(&taker.name).files;
            for (rival, files) in &others {
                // An empty set stands for files that aren't known.
                let is_nested = own.is_empty() == files.is_empty() && (own.is_subset(files) || files.is_subset(&own));
                if !(is_nested || (is_in_last_files(&taker.name) && is_in_last_files(rival))) {
                    taker.single_writer_volumes().for_each(|volume| add(taker, volume, rival));
                }
            }
        }
        conflicts
    }

    /// The volumes that an interrupted change was passing between two services, of which this one covers only one.
    fn unfinished_handovers(&self) -> Vec<Conflict<'a>> {
        let world = self.world;
        let Some(scope) = &world.orders.scope else { return vec![] };
        let outside = world.snapshot.units().filter(|seen| !scope.contains(&seen.unit.identity.service));
        let mut conflicts = vec![];
        for seen in outside.filter(|seen| seen.unit.identity.role.is_member() && seen.has_processes()) {
            let rival = &seen.unit.identity.service;
            let earlier = world.proven(rival).filter(|_| seen.has_outdated());
            let running = Vec::from_iter(world.owner(seen).map(|(_, entry)| entry).into_iter().chain(earlier));
            for taker in self.starting.iter().filter(|_| running.iter().any(|it| !it.volumes.is_empty())) {
                for volume in taker.single_writer_volumes() {
                    let has_it = |entry: &Arc<Entry>| writes(self.world, entry, taker.target(), volume);
                    if running.iter().copied().any(has_it) && !world.entry(rival).is_some_and(has_it) {
                        conflicts.push(Conflict { taker, volume: volume.0, rival: rival.clone() });
                    }
                }
            }
        }
        conflicts
    }

    /// One that has only crashed still has its volumes, or it would have been recorded as stopped.
    fn may_have_lost_volumes(&self, entry: &Entry) -> bool {
        let snapshot = &self.world.snapshot;
        let is_missing = !snapshot.has_members(&entry.name);
        !snapshot.has_live_member(&entry.name)
            && (is_missing || entry.is_job() || self.before.goal.is_stopped(&entry.name))
    }

    /// The error for a conflict, unless it is enough that the rival stays stopped.
    fn refusal(&self, Conflict { taker, volume, rival }: &Conflict) -> Option<Error> {
        let (danger, remedy) = if self.is_revived_by_engine(rival) && !taker.is_job() {
            let danger = format!("while {rival} still has it, with `restart: always`");
            (danger, format!("run `octoctl down {rival}` first, which keeps the volume"))
        } else if self.world.snapshot.has_live_member(rival) {
            (format!("while {rival} still does"), format!("stop {rival} first"))
        } else if self.starting.iter().any(|entry| entry.name == *rival) {
            (format!("together with {rival}"), "name only one of them".to_owned())
        } else {
            return None;
        };
        let hint = format!("{remedy}; to share the volume, start both from the same files, or mount it with `:ro`");
        Some(Error::usage(format!("{} would write to the volume `{volume}` {danger}", taker.name)).with_hint(hint))
    }

    /// Whether `service` has a container that its engine starts at every boot, even after a stop.
    fn is_revived_by_engine(&self, service: &str) -> bool {
        let Some(entry) = self.world.entry(service) else { return false };
        let is_engine = |target: &Target| target.placement.capabilities.images && !target.has_workloads();
        entry.service.restart_policy() == Restart::Always
            && self.world.snapshot.has_members(service)
            && self.world.targets.get(entry.target()).is_some_and(is_engine)
    }
}

fn writes(world: &World, entry: &Entry, target: &str, volume: (&String, &Volume)) -> bool {
    let Some(target) = world.targets.get(target).filter(|_| entry.target() == target) else { return false };
    entry.single_writer_volumes().any(|own| target.is_same_volume(own, volume))
}

/// A volume that would have two writers if `services` went back to their proven versions, with the one that has taken
/// it. That happens when a hand-over was proven on one side only.
pub(super) fn taken_since(world: &World, services: &BTreeSet<String>) -> Option<(String, String)> {
    let afterwards = |name: &String| if services.contains(name) { world.proven(name) } else { world.entry(name) };
    let writers = world.state.goal.services.keys().filter_map(afterwards);
    let writers = Vec::from_iter(writers.filter(|entry| entry.single_writer_volumes().next().is_some()));
    for giver in writers.iter().filter(|it| services.contains(&it.name) && !world.is_proven(&it.name)) {
        let source = world.proven_revision(&giver.name)?;
        for volume in giver.single_writer_volumes() {
            let has_it = |entry: &Arc<Entry>| writes(world, entry, giver.target(), volume);
            let is_taker = |other: &&&Arc<Entry>| has_it(other) && !source.entries.get(&other.name).is_some_and(has_it);
            if let Some(taker) = writers.iter().find(is_taker) {
                return Some((volume.0.clone(), taker.name.clone()));
            }
        }
    }
    None
}

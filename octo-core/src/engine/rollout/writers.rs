//! Keeps a volume with one writer from getting a second while it passes from one service to another.
//!
//! Services that one stack gives the same volume share it on purpose. These rules are about those that never did.

use std::collections::{BTreeMap, BTreeSet};

use super::Rollout;
use crate::engine::Action;
use crate::engine::deployment::Target;
use crate::engine::origin::Provenance;
use crate::engine::revision::Entry;
use crate::engine::state::Intent;
use crate::model::{Map, Restart, Volume};
use crate::{Error, Result};

/// `taker` is about to write to a volume with one writer that `rival` has too.
struct Conflict<'a> {
    taker: &'a Entry,
    volume: &'a str,
    rival: String,
}

impl<'a> Rollout<'a> {
    /// The volumes with one writer that a service is about to write to, and didn't in the previous revision.
    fn newly_written(&self) -> Vec<(&'a Entry, (&'a String, &'a Volume))> {
        let all =
            self.starting().flat_map(|(_, entry)| entry.single_writer_volumes().map(move |volume| (entry, volume)));
        let is_new = |(entry, volume): &(&Entry, _)| {
            !self.previous_entry(&entry.name).is_some_and(|old| self.writes(old, entry.target(), *volume))
        };
        all.filter(is_new).collect()
    }

    fn previous_entry(&self, service: &str) -> Option<&'a Entry> {
        self.previous?.revision.entries.get(service).map(AsRef::as_ref)
    }

    fn writes(&self, entry: &Entry, target: &str, volume: (&String, &Volume)) -> bool {
        let Some(target) = self.runner.target(entry).ok().filter(|_| entry.target() == target) else { return false };
        entry.single_writer_volumes().any(|own| target.is_same_volume(own, volume))
    }

    /// Whether the backend shows a running unit of `service` writing to the volume.
    fn is_seen_writing(&self, service: &str, target: &str, volume: &Volume) -> bool {
        let mut live = self.before.members(service).filter(|seen| seen.target == target && !seen.unit.has_ended());
        live.any(|seen| seen.unit.volumes.contains(&volume.name))
    }

    /// The services whose new version gives up a volume that another one takes. They must stop before that starts.
    pub(super) fn handing_over(&self) -> Vec<String> {
        let taken = self.newly_written();
        let gives_up = |entry: &Entry| {
            taken.iter().any(|(taker, volume)| {
                let wrote =
                    self.previous_entry(&entry.name).is_some_and(|old| self.writes(old, taker.target(), *volume));
                (wrote || self.is_seen_writing(&entry.name, taker.target(), volume.1))
                    && !self.writes(entry, taker.target(), *volume)
            })
        };
        let replaced = self.starting().filter(|(planned, _)| planned.action == Action::Replace);
        replaced.filter(|(_, entry)| gives_up(entry)).map(|(planned, _)| planned.name.clone()).collect()
    }

    /// Whether `service` has the volume that `taker` wants, to write to.
    fn has_volume(&self, service: &str, taker: &Entry, volume: (&String, &Volume)) -> bool {
        let entry = self.runner.revision.entries.get(service);
        let is_recorded = entry.is_some_and(|entry| self.writes(entry, taker.target(), volume));
        is_recorded || self.is_seen_writing(service, taker.target(), volume.1)
    }

    fn runs(&self, service: &str) -> bool {
        self.before.members(service).any(|seen| !seen.unit.has_ended())
    }

    /// Whether both services mount one volume, in any way.
    pub(super) fn share_a_volume(&self, one: &Entry, other: &Entry) -> bool {
        let Ok(target) = self.runner.target(one) else { return false };
        one.volumes.iter().any(|own| other.volumes.iter().any(|theirs| target.is_same_volume(own, theirs)))
    }

    /// The volumes that this change gives a writer, and that a service from other files has too.
    fn conflicts(&self, intent: &Intent) -> Vec<Conflict<'a>> {
        let revision = &*self.runner.revision;
        let mut conflicts = vec![];
        let mut add = |taker: &'a Entry, volume: (&'a String, &Volume), rival: &String| {
            if self.has_volume(rival, taker, volume) {
                conflicts.push(Conflict { taker, volume: volume.0, rival: rival.clone() });
            }
        };
        for (taker, volume) in self.newly_written() {
            revision.undeclared.kept.iter().for_each(|rival| add(taker, volume, rival));
        }

        // Other files may have given the volume away while its writer didn't run.
        let provenance = Provenance { intent, revision: Some(revision), snapshot: &self.before };
        let is_decided_here = |(action, _): &(Action, _)| self.mode.runs_steps() || *action == Action::Remove;
        let known = self.before.services.keys().chain(revision.entries.keys());
        let others = known.filter(|name| !self.stages.get(*name).is_some_and(is_decided_here));
        let others: BTreeMap<_, _> = others.map(|name| (name, provenance.of(name).files)).collect();
        let inactive: BTreeSet<&String> = revision.stack.inactive.iter().collect();
        let is_in_last_files = |name: &String| revision.entries.contains_key(name) && !inactive.contains(name);
        let writers = self.starting().filter(|(_, entry)| entry.single_writer_volumes().next().is_some());
        for (_, taker) in writers.filter(|(_, entry)| self.may_have_lost_volumes(entry, intent)) {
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

    /// One that has only crashed still has its volumes, or [`Self::retire_rivals`] would have recorded it as stopped.
    fn may_have_lost_volumes(&self, entry: &Entry, intent: &Intent) -> bool {
        let is_missing = !self.before.has_members(&entry.name);
        !self.runs(&entry.name) && (is_missing || entry.is_job() || intent.stopped.contains(&entry.name))
    }

    /// Refuses to start a writer beside another, unless one set of files gave both the volume.
    pub(in crate::engine) async fn refuse_second_writers(&self) -> Result<()> {
        let conflicts = self.conflicts(&self.change.intent().await);
        let refusals = conflicts.iter().filter_map(|conflict| Some((&conflict.taker.name, self.refusal(conflict)?)));
        let mut errors: BTreeMap<_, _> = refusals.collect();
        let mounts = &self.runner.revision.undeclared.mounts;
        for (taker, volume) in self.newly_written() {
            // Even a stopped one would have the volume again at its restart.
            if let Some((giver, key)) = mounts.iter().find(|(_, key)| key == volume.0) {
                let message = format!("{} would take the volume `{key}` while {giver} still has it", taker.name);
                errors.insert(&taker.name, Error::usage(message).with_hint(format!("name {giver} too")));
            }
        }
        Error::all(errors.into_values())
    }

    /// The error for a conflict, unless it is enough that the rival stays stopped.
    fn refusal(&self, Conflict { taker, volume, rival }: &Conflict) -> Option<Error> {
        let (danger, remedy) = if self.is_revived_by_engine(rival) && !taker.is_job() {
            let danger = format!("while {rival} still has it, with `restart: always`");
            (danger, format!("run `octoctl down {rival}` first, which keeps the volume"))
        } else if self.runs(rival) {
            (format!("while {rival} still does"), format!("stop {rival} first"))
        } else if self.starting().any(|(_, entry)| entry.name == *rival) {
            (format!("together with {rival}"), "name only one of them".to_owned())
        } else {
            return None;
        };
        let hint = format!("{remedy}; to share the volume, start both from the same files, or mount it with `:ro`");
        Some(Error::usage(format!("{} would write to the volume `{volume}` {danger}", taker.name)).with_hint(hint))
    }

    /// Whether `service` has a container that its engine starts at every boot, even after a stop.
    fn is_revived_by_engine(&self, service: &str) -> bool {
        let Some(entry) = self.runner.revision.entries.get(service) else { return false };
        let is_engine = |target: &Target| target.placement.capabilities.images && !target.has_workloads();
        entry.service.restart_policy() == Restart::Always
            && self.before.has_members(service)
            && self.runner.target(entry).is_ok_and(is_engine)
    }

    /// Records as stopped the ended services that lose a volume, or a repair or a reboot would bring them back.
    pub(in crate::engine) async fn retire_rivals(&self) -> Result<()> {
        let intent = self.change.intent().await;
        let is_due = |name: &String| {
            let entry = self.runner.revision.entries.get(name);
            entry.is_some_and(|entry| entry.replicas() > 0 && !entry.is_job()) && !intent.stopped.contains(name)
        };
        let conflicts = self.conflicts(&intent).into_iter().filter(|it| is_due(&it.rival) && !self.runs(&it.rival));
        let losers: Map<Conflict> = conflicts.map(|conflict| (conflict.rival.clone(), conflict)).collect();
        if losers.is_empty() {
            return Ok(());
        }
        self.change.update(|intent| intent.stopped.extend(losers.keys().cloned())).await?;
        for Conflict { taker, volume, rival } in losers.values() {
            let message = format!("{rival} doesn't run, and stays stopped: {} takes its volume `{volume}`", taker.name);
            self.deployment.reporter().warn(Error::usage(message));
        }
        Ok(())
    }
}

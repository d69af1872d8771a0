//! Keeps a volume with one writer from getting a second while it passes from one service to another.
//!
//! Services that one stack gives the same volume share it on purpose. These rules are about those that never did.

use std::collections::BTreeMap;

use super::Rollout;
use crate::engine::Action;
use crate::engine::origin::Provenance;
use crate::engine::revision::{Entry, Undeclared};
use crate::model::Volume;
use crate::{Error, Result};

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

    /// Whether a running instance of `service` writes to the volume that `taker` wants.
    fn is_writing(&self, service: &str, taker: &Entry, volume: (&String, &Volume)) -> bool {
        let entry = self.runner.revision.entries.get(service);
        let is_recorded = entry.is_some_and(|entry| self.writes(entry, taker.target(), volume));
        (is_recorded && self.runs(service)) || self.is_seen_writing(service, taker.target(), volume.1)
    }

    fn runs(&self, service: &str) -> bool {
        self.before.members(service).any(|seen| !seen.unit.has_ended())
    }

    /// Whether both services mount one volume, in any way.
    pub(super) fn share_a_volume(&self, one: &Entry, other: &Entry) -> bool {
        let Ok(target) = self.runner.target(one) else { return false };
        one.volumes.iter().any(|own| other.volumes.iter().any(|theirs| target.is_same_volume(own, theirs)))
    }

    /// Refuses to start a writer beside one that this change leaves alone, unless one set of files gave both the volume.
    pub(in crate::engine) async fn refuse_second_writers(&self) -> Result<()> {
        let revision = &*self.runner.revision;
        let intent = self.change.intent().await;
        let provenance = Provenance { intent: &intent, revision: Some(revision), snapshot: &self.before };
        let mut errors = BTreeMap::new();
        for (taker, volume) in self.newly_written() {
            let Undeclared { kept, mounts, .. } = &revision.undeclared;
            let writer = kept.iter().find(|name| self.is_writing(name, taker, volume));
            errors.extend(writer.map(|writer| (&taker.name, second_writer(taker, volume.0, writer))));
            // Even a stopped one would have the volume again at its restart.
            if let Some((giver, key)) = mounts.iter().find(|(_, key)| key == volume.0) {
                let message = format!("{} would take the volume `{key}` while {giver} still has it", taker.name);
                errors.insert(&taker.name, Error::usage(message).with_hint(format!("name {giver} too")));
            }
        }
        // Other files may have started a writer while this one was stopped.
        for (_, taker) in self.starting().filter(|(_, entry)| !self.runs(&entry.name)) {
            let is_stranger = |name: &&String| {
                let is_decided_here = |(action, _): &(Action, _)| self.mode.runs_steps() || *action == Action::Remove;
                let (own, other) = (provenance.of(&taker.name).files, provenance.of(name).files);
                !self.stages.get(*name).is_some_and(is_decided_here) && !own.is_subset(&other) && !other.is_subset(&own)
            };
            for volume in taker.single_writer_volumes() {
                let mut writers = self.before.services.keys().filter(|name| self.is_writing(name, taker, volume));
                let writer = writers.find(is_stranger);
                errors.extend(writer.map(|writer| (&taker.name, second_writer(taker, volume.0, writer))));
            }
        }
        Error::all(errors.into_values())
    }
}

fn second_writer(taker: &Entry, volume: &str, writer: &str) -> Error {
    let message = format!("{} would write to the volume `{volume}` while {writer} still does", taker.name);
    Error::usage(message).with_hint(format!(
        "stop {writer} first; to share the volume, start both from the same files, or mount it with `:ro`"
    ))
}

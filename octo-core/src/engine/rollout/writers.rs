//! Keeps a volume with one writer from getting a second while it passes from one service to another.
//!
//! Services that one stack gives the same volume share it on purpose. These rules are about those that never did.

use super::Rollout;
use crate::engine::Action;
use crate::engine::revision::Entry;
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

    /// Refuses a new writer for a volume that a service which this change leaves alone has, although the files don't
    /// give it that volume.
    pub(super) fn refuse_second_writers(&self) -> Result<()> {
        let revision = &self.runner.revision;
        let mut errors = vec![];
        for (taker, volume) in self.newly_written() {
            let is_writer = |name: &&String| {
                let runs = self.before.members(name).any(|seen| !seen.unit.has_ended());
                let recorded =
                    revision.entries.get(*name).is_some_and(|entry| self.writes(entry, taker.target(), volume));
                (runs && recorded) || self.is_seen_writing(name, taker.target(), volume.1)
            };
            let has_lost_it =
                revision.undeclared.mounts.iter().filter(|(_, key)| key == volume.0).map(|(name, _)| name);
            if let Some(writer) = revision.undeclared.kept.iter().chain(has_lost_it).find(is_writer) {
                let message =
                    format!("{} would write to the volume `{}` while {writer} still does", taker.name, volume.0);
                errors.push(Error::usage(message).with_hint(format!(
                    "stop {writer} first; to share the volume, start both from the same files, or mount it with `:ro`"
                )));
            }
        }
        Error::all(errors)
    }
}

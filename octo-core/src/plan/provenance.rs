//! Where a deployment's services came from.

use super::snapshot::Snapshot;
use crate::operator::Origin;
use crate::revision::Revision;
use crate::state::DeploymentState;

/// All that tells where a deployment's services came from.
#[derive(Clone, Copy)]
pub(crate) struct Provenance<'a> {
    pub state: &'a DeploymentState,
    pub revision: Option<&'a Revision>,
    pub snapshot: &'a Snapshot,
}

impl Provenance<'_> {
    /// The origin of the files that last declared `service`. It has no files if those aren't known.
    pub fn of(&self, service: &str) -> Origin {
        let is_recorded = self.revision.is_some_and(|revision| revision.entries.contains_key(service));
        let at_backend = self.snapshot.all_of(service).iter().find_map(|seen| seen.unit.origin.as_ref());
        let known = self.state.origins.orphans.get(service).or(at_backend.filter(|_| !is_recorded));
        let unknown =
            || Origin { dir: self.revision.map(|it| it.stack.dir.clone()).unwrap_or_default(), ..Origin::default() };
        known.or(self.state.origins.origin.as_ref()).cloned().unwrap_or_else(unknown)
    }

    /// Whether anything of `service` is deployed.
    pub fn exists(&self, service: &str) -> bool {
        self.snapshot.has_members(service) || self.is_only_scheduled(service) || self.is_out_of_sight(service)
    }

    /// Whether `service` is on a target that doesn't answer, which never counts as empty.
    pub fn is_out_of_sight(&self, service: &str) -> bool {
        let entry = self.revision.and_then(|revision| revision.entries.get(service));
        entry.is_some_and(|entry| self.snapshot.lost.contains_key(entry.target()))
            && !self.state.goal.is_removed(service)
    }

    /// Whether `service` has schedules and no instances, as an `external` database with a nightly backup has.
    pub fn is_only_scheduled(&self, service: &str) -> bool {
        let Some(entry) = self.revision.and_then(|revision| revision.entries.get(service)) else { return false };
        let has_schedule = entry.service.octocompose.actions.values().any(|action| action.schedule.is_some());
        entry.replicas() == 0 && has_schedule && !self.state.goal.is_removed(service)
    }
}

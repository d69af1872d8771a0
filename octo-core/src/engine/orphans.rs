//! What a start does with the services that it finds, and that its files don't declare.

use std::collections::BTreeSet;

use super::origin::{Caller, Provenance};
use super::revision::Revision;
use super::{ApplyOptions, Project};
use crate::model::Map;
use crate::operator::Origin;

/// What a start records about where the deployment's services came from.
#[derive(Clone)]
pub(super) struct Claim {
    pub origin: Origin,
    /// The services that stay another origin's.
    pub foreign: Map<Origin>,
    /// Those of them that the files don't declare.
    orphans: Vec<String>,
}

impl Project {
    /// Keeps the orphans in `revision`, or takes them out and into `scope` if their removal was asked for.
    ///
    /// A service that has left the very files that declared it is no orphan, and goes with a start of all services.
    pub(super) fn settle_orphans(
        &self,
        revision: &mut Revision,
        scope: &mut Option<BTreeSet<String>>,
        provenance: Provenance<'_>,
        options: &ApplyOptions,
    ) -> Claim {
        let caller = Caller::of(&self.loaded);
        let is_start = options.scale.is_empty() && options.rotate.is_empty();
        let evicts = is_start && self.deployment.removes_orphans(options.remove_orphans);
        let recorded = provenance.revision.into_iter().flat_map(|previous| previous.entries.keys());
        let found: BTreeSet<&String> = recorded.chain(provenance.snapshot.services.keys()).collect();
        // One that is disabled counts as having left these files.
        let declares = |name: &String| self.stack().services.contains_key(name) || self.stack().inactive.contains(name);
        // Declaring a service isn't enough to take it over: the change must cover it.
        let is_passed_over = |name: &String| {
            !self.stack().services.contains_key(name) || scope.as_ref().is_some_and(|scope| !scope.contains(name))
        };
        let passed_over = found.iter().filter(|name| declares(name) && is_passed_over(name));
        let mut foreign: Map<Origin> = passed_over.map(|name| ((*name).clone(), provenance.of(name))).collect();
        foreign.retain(|_, origin| !caller.has_files_of(origin));
        let mut orphans = Map::new();
        for name in found.into_iter().filter(|name| !declares(name)) {
            let (exists, origin) = (provenance.exists(name), provenance.of(name));
            let has_own_unit = provenance.snapshot.has_own_member(name);
            let has_left = caller.has_files_of(&origin) && (has_own_unit || provenance.is_only_scheduled(name));
            // Another tool may have started it again since its `down`.
            if evicts || (provenance.intent.removed.contains(name) && !exists) {
                revision.entries.remove(name);
                revision.undeclared.evicted.insert(name.clone());
                scope.iter_mut().for_each(|scope| _ = scope.insert(name.clone()));
            } else if exists && !has_left {
                revision.undeclared.kept.insert(name.clone());
                orphans.insert(name.clone(), origin);
            } else if exists && scope.is_some() {
                revision.undeclared.kept.insert(name.clone());
            }
        }
        for entry in
            revision.entries.values().filter(|entry| scope.as_ref().is_some_and(|it| !it.contains(&entry.name)))
        {
            let Some(now) = self.stack().services.get(&entry.name) else { continue };
            let lost =
                entry.volumes.keys().filter(|key| !now.volumes.iter().any(|mount| mount.named_volume() == Some(key)));
            revision.undeclared.mounts.extend(lost.map(|key| (entry.name.clone(), key.clone())));
        }
        // They stay as an inactive profile's services do: in the revision, and out of the change.
        revision.stack.inactive.extend(orphans.keys().cloned());
        if let Some(previous) = provenance.revision {
            revision.carry(previous, |name| orphans.contains_key(name));
        }
        let names = orphans.keys().cloned().collect();
        foreign.extend(orphans);
        Claim { origin: self.origin_to_record(provenance.intent.origin.as_ref()), foreign, orphans: names }
    }

    /// A start from behind a link, such as `current`, doesn't cost the origin that link.
    fn origin_to_record(&self, recorded: Option<&Origin>) -> Origin {
        let own = &self.loaded.origin;
        let is_real = own.dir.canonicalize().is_ok_and(|real| real == own.dir);
        let dir = recorded.filter(|recorded| is_real && recorded.is_in(&own.dir)).map_or(&own.dir, |it| &it.dir);
        Origin { dir: dir.clone(), files: own.files.clone() }
    }
}

impl Claim {
    pub fn warn(&self, project: &Project) {
        let hint = "add the files that they came from, or remove them with --remove-orphans";
        project.deployment.warn_of_orphans(&self.orphans, hint);
    }
}

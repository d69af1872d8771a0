//! What a start does with the services that it finds, and that its files don't declare.

use std::collections::BTreeSet;

use super::origin::{self, Caller};
use super::{ApplyOptions, Project};
use crate::model::Map;
use crate::operator::Origin;
use crate::plan::provenance::Provenance;
use crate::plan::writers::Outsiders;
use crate::revision::Revision;
use crate::state::goal::Origins;

/// What a start records about where the deployment's services came from.
#[derive(Clone)]
pub(super) struct Claim {
    pub origins: Origins,
    pub outsiders: Outsiders,
    /// The user asked for their removal, so they go even if another tool started them.
    pub evicted: BTreeSet<String>,
    /// The services that stay another origin's, and that the files don't declare.
    orphans: Vec<String>,
}

/// Keeps the orphans in `revision`, or takes them out and into `scope` if their removal was asked for.
///
/// A service that has left the very files that declared it is no orphan, and goes with a start of all services.
pub(crate) fn settle_orphans(
    project: &Project,
    revision: &mut Revision,
    scope: &mut Option<BTreeSet<String>>,
    provenance: Provenance<'_>,
    options: &ApplyOptions,
) -> Claim {
    let caller = Caller::of(&project.loaded);
    let evicts = options.is_start() && origin::removes_orphans(&project.deployment, options.remove_orphans);
    let recorded = provenance.revision.into_iter().flat_map(|previous| previous.entries.keys());
    let found: BTreeSet<&String> = recorded.chain(provenance.snapshot.services.keys()).collect();
    // One that is disabled counts as having left these files.
    let declares =
        |name: &String| project.stack().services.contains_key(name) || project.stack().inactive.contains(name);
    // Declaring a service isn't enough to take it over: the change must cover it.
    let is_passed_over = |name: &String| {
        !project.stack().services.contains_key(name) || scope.as_ref().is_some_and(|scope| !scope.contains(name))
    };
    let passed_over = found.iter().filter(|name| declares(name) && is_passed_over(name));
    let mut foreign: Map<Origin> = passed_over.map(|name| ((*name).clone(), provenance.of(name))).collect();
    foreign.retain(|_, origin| !caller.has_files_of(origin));
    let mut orphans = Map::new();
    let declared = project.stack().services.keys().filter(|name| is_passed_over(name)).cloned().collect();
    let mut outsiders = Outsiders { declared, ..Outsiders::default() };
    let mut evicted = BTreeSet::new();
    for name in found.into_iter().filter(|name| !declares(name)) {
        let exists = provenance.exists(name);
        let origin = provenance.of(name);
        let has_own_unit = provenance.snapshot.has_own_member(name) || provenance.is_out_of_sight(name);
        let is_ours = has_own_unit || provenance.is_only_scheduled(name);
        let has_left = !options.keep_orphans && caller.has_files_of(&origin) && is_ours;
        // Another tool may have started it again since its `down`.
        if evicts || (provenance.state.goal.is_removed(name) && !exists) {
            revision.entries.remove(name);
            evicted.insert(name.clone());
            scope.iter_mut().for_each(|scope| _ = scope.insert(name.clone()));
        } else if exists && !has_left {
            outsiders.kept.insert(name.clone());
            orphans.insert(name.clone(), origin);
        } else if exists && scope.is_some() {
            outsiders.kept.insert(name.clone());
        }
    }
    for entry in revision.entries.values().filter(|entry| scope.as_ref().is_some_and(|it| !it.contains(&entry.name))) {
        let Some(now) = project.stack().services.get(&entry.name) else { continue };
        let lost =
            entry.volumes.keys().filter(|key| !now.volumes.iter().any(|mount| mount.named_volume() == Some(key)));
        outsiders.mounts.extend(lost.map(|key| (entry.name.clone(), key.clone())));
    }
    // They stay as an inactive profile's services do: in the revision, and out of the change.
    revision.stack.inactive.extend(orphans.keys().cloned());
    if let Some(previous) = provenance.revision {
        revision.carry(previous, |name| orphans.contains_key(name));
    }
    let names = orphans.keys().cloned().collect();
    foreign.extend(orphans);
    let origin = Some(origin_to_record(project, provenance.state.origins.origin.as_ref()));
    let rollbacks = provenance.state.origins.rollbacks.clone();
    Claim { origins: Origins { origin, orphans: foreign, rollbacks }, outsiders, evicted, orphans: names }
}

/// A start from behind a link, such as `current`, doesn't cost the origin that link.
fn origin_to_record(project: &Project, recorded: Option<&Origin>) -> Origin {
    let own = &project.loaded.origin;
    let is_real = own.dir.canonicalize().is_ok_and(|real| real == own.dir);
    let dir = recorded.filter(|recorded| is_real && recorded.is_in(&own.dir)).map_or(&own.dir, |it| &it.dir);
    Origin { dir: dir.clone(), files: own.files.clone() }
}

impl Claim {
    pub fn warn(&self, project: &Project) {
        let hint = "add the files that they came from, or remove them with --remove-orphans";
        origin::warn_of_orphans(&project.deployment, &self.orphans, hint);
    }
}

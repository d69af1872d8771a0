//! The objects that a stack brings beside its services. They come before a change's units, and go after them.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value as Json;

use super::Project;
use crate::Result;
use crate::model::Map;
use crate::operator::{ObjectChange, Objects};
use crate::plan::world::World;

/// Those that the files name, by target.
pub(super) fn read(project: &Project) -> Result<Map<Vec<Json>>> {
    let mut found = Map::new();
    for (name, target) in project.deployment.site().targets.iter() {
        let Some(keeper) = target.operator.objects() else { continue };
        let objects = keeper.read().map_err(|error| error.at(project.loaded.place(&["octoctl", "manifests"])))?;
        found.extend((!objects.is_empty()).then(|| (name.clone(), objects)));
    }
    Ok(found)
}

/// Each target that has or had objects, with those that it should have. Those of a stack that is taken down are left
/// to its operator's teardown, which knows whether data is to go.
fn wanted(world: &World) -> Vec<(Arc<dyn Objects>, Vec<Json>)> {
    let is_concerned = |name: &String| {
        world.wanted().is_some()
            && world.revisions.values().any(|revision| revision.objects.contains_key(name))
            && !world.snapshot.lost.contains_key(name)
    };
    let own = |name: &String| world.wanted().and_then(|revision| revision.objects.get(name).cloned());
    let targets = world.targets.iter().filter(|(name, _)| is_concerned(name));
    targets.filter_map(|(name, target)| Some((target.operator.objects()?, own(name).unwrap_or_default()))).collect()
}

/// The backend's names of the existing secrets that the wanted services need.
fn secrets_in_use(world: &World) -> BTreeSet<String> {
    let entries = world.wanted().into_iter().flat_map(|revision| revision.entries.values());
    let named = entries.flat_map(|entry| {
        let files = entry.service.octocompose.kubernetes.files.values().flatten();
        entry.external_secrets.values().chain(files.flat_map(|file| &file.secret))
    });
    let sources = world.wanted().into_iter().flat_map(|revision| revision.stack.secrets.values());
    named.chain(sources.flat_map(|secret| &secret.kubernetes)).cloned().collect()
}

pub(super) async fn plan(world: &World) -> Result<Vec<ObjectChange>> {
    let mut changes = vec![];
    for (keeper, objects) in wanted(world) {
        changes.extend(keeper.plan(&objects, &secrets_in_use(world)).await?);
    }
    Ok(changes)
}

pub(super) async fn apply(world: &World) -> Result<Vec<ObjectChange>> {
    let mut changes = vec![];
    for (keeper, objects) in wanted(world) {
        changes.extend(keeper.apply(&objects).await?);
    }
    Ok(changes)
}

pub(super) async fn prune(world: &World) -> Result<Vec<ObjectChange>> {
    let mut changes = vec![];
    for (keeper, objects) in wanted(world) {
        changes.extend(keeper.prune(&objects, &secrets_in_use(world)).await?);
    }
    Ok(changes)
}

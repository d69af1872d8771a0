//! The objects that a stack brings beside its services. They come before a change's units, and go after them.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value as Json;

use super::Project;
use crate::Result;
use crate::model::{Map, Stack};
use crate::operator::{ObjectChange, Objects};
use crate::plan::world::World;
use crate::revision::entry::Entry;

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

/// `objects`, with the Secrets that `entries` need as the files have them now.
pub(super) fn with_secrets_of(
    project: &Project,
    entries: &[Entry],
    mut objects: Map<Vec<Json>>,
) -> Result<Map<Vec<Json>>> {
    let places = entries.iter().flat_map(|entry| secrets_of(entry, project.stack()));
    let needed = BTreeSet::from_iter(places.filter_map(|place| place.split('/').next()));
    if needed.is_empty() {
        return Ok(objects);
    }
    let name = |it: &Json| it["metadata"]["name"].as_str().filter(|_| it["kind"] == "Secret").map(str::to_owned);
    for (target, present) in read(project)? {
        for secret in present.into_iter().filter(|it| name(it).is_some_and(|name| needed.contains(name.as_str()))) {
            let own = objects.entry(target.clone()).or_default();
            match own.iter_mut().find(|old| name(old) == name(&secret)) {
                Some(old) => *old = secret,
                None => own.push(secret),
            }
        }
    }
    Ok(objects)
}

/// The backend's secrets that a service needs, each as `NAME` or `NAME/KEY`.
fn secrets_of<'a>(entry: &'a Entry, stack: &'a Stack) -> impl Iterator<Item = &'a String> {
    let files = entry.service.octocompose.kubernetes.files.values().flatten().flat_map(|file| &file.secret);
    let sources = entry.secrets.keys().filter_map(|key| stack.secrets.get(key)?.kubernetes.as_ref());
    entry.external_secrets.values().chain(files).chain(sources)
}

/// Those of the wanted services.
fn secrets_in_use(world: &World) -> BTreeSet<String> {
    let Some(revision) = world.wanted() else { return BTreeSet::new() };
    revision.entries.values().flat_map(|entry| secrets_of(entry, &revision.stack)).cloned().collect()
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

//! A volume that stands for a folder holds one version of its tracked files: that of the services which run.

use std::sync::Arc;

use super::under_running;
use crate::drive::driver::Driver;
use crate::drive::site::Site;
use crate::engine::pin::Pinning;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::{Error, Result};

/// The key of each of the entry's volumes that has files laid over it, with their parcel's id.
fn overlays(entry: &Entry) -> impl Iterator<Item = (&String, &String)> {
    entry.parcels.iter().filter(|(key, _)| entry.volumes.contains_key(*key))
}

/// Whether both have a volume, with different versions of its files.
fn clash(one: &Entry, other: &Entry) -> bool {
    let differs = |(key, id): (&String, &String)| other.parcels.get(key).is_some_and(|it| it != id);
    one.target() == other.target() && overlays(one).any(differs)
}

/// A volume holds one version of its files, so the services that share it change together.
pub(super) fn refuse_second_version(pinning: &Pinning<'_>, entry: &Entry) -> Result<()> {
    let Some((previous, selected)) = pinning.previous.zip(pinning.selected) else { return Ok(()) };
    let mut behind = previous.entries.values().filter(|other| !selected.contains(&other.name) && clash(entry, other));
    let Some(other) = behind.find(|other| pinning.stack.services.contains_key(&other.name)) else { return Ok(()) };
    Err(Error::usage(format!("{} and {} share a bound folder whose files have changed", entry.name, other.name))
        .with_hint(format!("update both: `octoctl start {} {}`", entry.name, other.name)))
}

/// A one-off has its service's volumes, and must not lay other files there while that runs.
pub(in crate::engine) async fn refuse_one_off(site: &Site, entry: &Entry, deployed: Option<&Revision>) -> Result<()> {
    let Some(own) = deployed.and_then(|it| it.entries.get(&entry.name)).filter(|own| clash(entry, own)) else {
        return Ok(());
    };
    let runs = site.snapshot().await?.members(&own.name).any(|seen| !seen.unit.has_ended());
    let changed = overlays(entry).map(|(key, _)| key).find(|key| own.parcels.get(*key) != entry.parcels.get(*key));
    let mount = entry.service.volumes.iter().find(|mount| mount.source.as_ref() == changed).filter(|_| runs);
    mount.map_or(Ok(()), |mount| Err(under_running(&format!("the folder bound at {}", mount.target), &own.name)))
}

/// For the end of a change: a version that has failed beside the one that runs has left its files in their volume.
pub(in crate::engine) async fn lay_running(driver: &Driver) -> Result<()> {
    let world = &driver.world;
    let running_version = |name: &String| {
        let live = Vec::from_iter(world.snapshot.members(name).filter(|seen| !seen.unit.has_ended()));
        let mut versions = [world.entry(name), world.proven(name)].into_iter().flatten();
        versions.find(|entry| !live.is_empty() && live.iter().all(|seen| seen.is_of(entry)))
    };
    let is_active = |name: &&String| world.wanted().is_none_or(|revision| !revision.stack.inactive.contains(name));
    let running: Vec<&Arc<Entry>> =
        world.snapshot.services.keys().filter(is_active).filter_map(running_version).collect();
    let with_overlays = Vec::from_iter(running.into_iter().filter(|entry| overlays(entry).next().is_some()));
    for entry in &with_overlays {
        let is_undisputed = !with_overlays.iter().any(|other| clash(entry, other));
        let backend = driver.site.target(entry.target())?.operator.parcels();
        let Some(backend) = backend.filter(|_| is_undisputed && world.lost_target(&entry.name).is_none()) else {
            continue;
        };
        for (key, id) in Vec::from_iter(overlays(entry)) {
            backend.lay(&entry.volumes[key], id).await.map_err(|error| error.context(&entry.name))?;
        }
    }
    Ok(())
}

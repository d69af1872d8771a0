//! A volume that stands for a folder holds one version of its tracked files: that of the services which run.

use std::sync::Arc;

use super::site::Site;
use crate::Result;
use crate::plan::world::World;
use crate::revision::entry::Entry;

/// Gives the services that run their own files back, which a step or a replica of another version may have replaced.
pub(crate) async fn lay_running(site: &Site, world: &World) -> Result<()> {
    let running_version = |name: &String| {
        let live = Vec::from_iter(world.snapshot.members(name).filter(|seen| !seen.unit.has_ended()));
        let mut versions = [world.entry(name), world.proven(name)].into_iter().flatten();
        versions.find(|entry| !live.is_empty() && live.iter().all(|seen| seen.is_of(entry)))
    };
    let is_active = |name: &&String| world.wanted().is_none_or(|revision| !revision.stack.inactive.contains(name));
    let running: Vec<&Arc<Entry>> =
        world.snapshot.services.keys().filter(is_active).filter_map(running_version).collect();
    let with_overlays = Vec::from_iter(running.into_iter().filter(|entry| entry.overlays().next().is_some()));
    for entry in &with_overlays {
        let is_undisputed = !with_overlays.iter().any(|other| entry.has_other_overlay_than(other));
        if is_undisputed && world.lost_target(&entry.name).is_none() {
            lay(site, entry).await?;
        }
    }
    Ok(())
}

/// Lays the entry's files over those of its volumes that exist.
pub(crate) async fn lay(site: &Site, entry: &Entry) -> Result<()> {
    let Some(backend) = site.target(entry.target())?.operator.parcels() else { return Ok(()) };
    for (key, id) in Vec::from_iter(entry.overlays()) {
        backend.lay(&entry.volumes[key], id).await.map_err(|error| error.context(&entry.name))?;
    }
    Ok(())
}

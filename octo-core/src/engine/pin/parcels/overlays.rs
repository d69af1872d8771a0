//! Refuses a second version of the tracked files in a volume that stands for a folder.

use super::under_running;
use crate::drive::site::Site;
use crate::engine::pin::Pinning;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::{Error, Result};

/// A volume holds one version of its files, so the services that share it change together.
pub(super) fn refuse_second_version(pinning: &Pinning<'_>, entry: &Entry) -> Result<()> {
    let Some((previous, selected)) = pinning.previous.zip(pinning.selected) else { return Ok(()) };
    let mut behind = previous
        .entries
        .values()
        .filter(|other| !selected.contains(&other.name) && entry.has_other_overlay_than(other));
    let Some(other) = behind.find(|other| pinning.stack.services.contains_key(&other.name)) else { return Ok(()) };
    Err(Error::usage(format!("{} and {} share a bound folder whose files have changed", entry.name, other.name))
        .with_hint(format!("update both: `octoctl start {} {}`", entry.name, other.name)))
}

/// A one-off has its service's volumes, and must not lay other files there while that runs.
pub(in crate::engine) async fn refuse_one_off(site: &Site, entry: &Entry, deployed: Option<&Revision>) -> Result<()> {
    let Some(own) = deployed.and_then(|it| it.entries.get(&entry.name)).filter(|own| entry.has_other_overlay_than(own))
    else {
        return Ok(());
    };
    let runs = site.snapshot().await?.members(&own.name).any(|seen| !seen.unit.has_ended());
    let changed = entry.overlays().map(|(key, _)| key).find(|key| own.parcels.get(*key) != entry.parcels.get(*key));
    let mount = entry.service.volumes.iter().find(|mount| mount.source.as_ref() == changed).filter(|_| runs);
    mount.map_or(Ok(()), |mount| Err(under_running(&format!("the folder bound at {}", mount.target), &own.name)))
}

//! Services that the first release deployed to a cluster by their tags. Pinning one replaces its instances, so that
//! waits until something else does.

use super::{Pinning, content};
use crate::Result;
use crate::operator::{Prepare, PrepareMode, Prepared};
use crate::revision::entry::Entry;
use crate::revision::hash::version_hash;

/// Takes the entries that are such services out of `entries`, if they haven't changed.
pub(super) async fn take_unchanged(pinning: &Pinning<'_>, entries: &mut Vec<Entry>) -> Result<Vec<Entry>> {
    let mut unchanged = vec![];
    for entry in std::mem::take(entries) {
        match as_before(pinning, &entry).await? {
            Some(same) => unchanged.push(same),
            None => entries.push(entry),
        }
    }
    Ok(unchanged)
}

async fn as_before(pinning: &Pinning<'_>, entry: &Entry) -> Result<Option<Entry>> {
    let site = pinning.project.deployment.site();
    let is_unpinned = |before: &&Entry| before.prepared == Prepared::default() && before.target() == entry.target();
    let Some(before) = pinning.before(&entry.name).filter(is_unpinned) else { return Ok(None) };
    if !pinning.has_registry(&entry.service) || entry.service.octocompose.external {
        return Ok(None);
    }
    // That release copied every bound path, and counted it as an input.
    let Ok(inputs) = content::inputs(&entry.service, true, site, || false) else { return Ok(None) };
    let same = Entry { inputs, ..entry.clone() };
    if version_hash(&same, &site.targets)? != version_hash(before, &site.targets)? {
        return Ok(None);
    }
    let request = Prepare {
        name: entry.name.clone(),
        service: entry.service.clone(),
        mode: PrepareMode::Look,
        unpinned: true,
        ..Prepare::default()
    };
    let found = site.target(entry.target())?.operator.prepare(&request, &site.reporter).await?;
    Ok((found == Prepared::default()).then_some(same))
}

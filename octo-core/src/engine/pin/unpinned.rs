//! Services that the first release deployed to a cluster by their tags. Pinning one replaces its instances, so that
//! waits until something else does.

use super::{Pinning, content};
use crate::Result;
use crate::drive::site::Site;
use crate::operator::{Prepare, PrepareMode, Prepared, State, Unpinned};
use crate::plan::snapshot::Seen;
use crate::plan::world::World;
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
    let before = pinning.before(&entry.name).filter(|before| is_unpinned(before) && before.target() == entry.target());
    let Some(before) = before else { return Ok(None) };
    if !pinning.has_registry(&entry.service) || entry.service.octocompose.external {
        return Ok(None);
    }
    // That release copied every bound path, and counted it as an input.
    let Ok(inputs) = content::inputs(&entry.service, true, site, || false) else { return Ok(None) };
    let same = Entry { inputs, ..entry.clone() };
    if version_hash(&same, &site.targets)? != version_hash(before, &site.targets)? {
        return Ok(None);
    }
    let found = site.target(entry.target())?.operator.prepare(&request(entry, Unpinned::Kept), &site.reporter).await?;
    Ok((found == Prepared::default()).then_some(same))
}

/// Lets the operators refuse to replace such instances, which may hold data that no volume has.
pub(in crate::engine) async fn review_replaced(site: &Site, world: &World, starting: &[&Entry]) -> Result<()> {
    for entry in starting {
        let restarts = &world.state.goal.service(&entry.name).restarts;
        let is_replaced = |seen: &&Seen| !seen.is_of(entry) || restarts.contains_key(seen.name());
        let running = world.snapshot.members(&entry.name).filter(|seen| seen.has_instance(State::Running));
        let Some((_, old)) = running.filter(is_replaced).find_map(|seen| world.owner(seen)) else { continue };
        let target = site.target(old.target())?;
        if target.placement.capabilities.registry && is_unpinned(old) {
            let request = Prepare { previous: Some(entry.prepared.clone()), ..request(old, Unpinned::Replaced) };
            target.operator.prepare(&request, &site.reporter).await?;
        }
    }
    Ok(())
}

fn is_unpinned(entry: &Entry) -> bool {
    entry.prepared == Prepared::default()
}

fn request(entry: &Entry, fate: Unpinned) -> Prepare {
    let (name, service) = (entry.name.clone(), entry.service.clone());
    Prepare { name, service, mode: PrepareMode::Look, unpinned: Some(fate), ..Prepare::default() }
}

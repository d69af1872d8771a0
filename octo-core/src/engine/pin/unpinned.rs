//! Services that the first release deployed to a cluster by their tags. Pinning one replaces its instances, so that
//! waits until something else does.

use std::collections::BTreeSet;

use super::{Pinning, content};
use crate::Result;
use crate::drive::site::Site;
use crate::model::Map;
use crate::operator::{Prepare, PrepareMode, Prepared, State, Unpinned};
use crate::plan::preview::Preview;
use crate::plan::snapshot::Seen;
use crate::plan::step::Step;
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
pub(in crate::engine) async fn review_replaced(site: &Site, world: &World, preview: &Preview) -> Result<()> {
    let replaces = |step: &Step| match step {
        Step::Start(start) => start.existing.as_ref().is_some_and(|old| old.unit.identity.hash != start.identity.hash),
        step => matches!(step, Step::Stop(_)),
    };
    let replaced = preview.services.iter().filter(|service| service.steps.iter().any(replaces));
    // One that leaves the stack is meant to go.
    let entries = replaced.filter_map(|service| world.entry(&service.name));
    let fate = |entry: &Entry| if entry.replicas() > 0 { Unpinned::Replaced } else { Unpinned::Stopped };
    review(site, world, entries.map(|entry| (entry.name.clone(), fate(entry))).collect()).await
}

/// The same for a command that stops `services`, and says that it keeps their data.
pub(in crate::engine) async fn review_stopped(site: &Site, world: &World, services: &BTreeSet<String>) -> Result<()> {
    review(site, world, services.iter().map(|name| (name.clone(), Unpinned::Stopped)).collect()).await
}

async fn review(site: &Site, world: &World, fates: Map<Unpinned>) -> Result<()> {
    let is_at_risk = |seen: &&Seen| {
        let has_registry = site.targets.get(&seen.target).is_some_and(|it| it.placement.capabilities.registry);
        has_registry && seen.unit.identity.role.is_member() && seen.has_instance(State::Running)
    };
    for (_, old) in Vec::from_iter(world.snapshot.units().filter(is_at_risk).filter_map(|seen| world.owner(seen))) {
        let fate = fates.get(&old.name).or_else(|| fates.get(old.service.network_owner()?));
        if let Some(fate) = fate.filter(|_| is_unpinned(old)) {
            let previous = world.entry(&old.name).map(|next| next.prepared.clone());
            let request = Prepare { previous, ..request(old, *fate) };
            site.target(old.target())?.operator.prepare(&request, &site.reporter).await?;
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

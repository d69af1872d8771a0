//! Takes over the units of another tool that already are what the files say, without touching them.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use crate::drive::driver::Driver;
use crate::drive::runner::Runner;
use crate::operator::Identity;
use crate::plan::snapshot::Seen;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::{Result, Timestamp};

/// Has the driver see such units of `services` as ours, and gives their services. Nothing is written yet.
pub(super) async fn find(
    driver: &mut Driver,
    revision: &Revision,
    services: &BTreeSet<String>,
    ignores_bound: bool,
) -> Result<BTreeSet<String>> {
    driver.world.orders.adoptions.clear();
    let snapshot = &driver.world.snapshot;
    let foreign = services.iter().flat_map(|name| snapshot.members(name)).filter(|seen| seen.unit.foreign);
    let foreign = Vec::from_iter(foreign.cloned());
    if foreign.is_empty() {
        return Ok(BTreeSet::new());
    }
    let runner = Runner::new(&driver.site, Arc::new(revision.clone()), driver.transaction.secrets().await?);
    let mut adopted = BTreeSet::new();
    for seen in foreign {
        let theirs = &seen.unit.identity;
        let Some(entry) =
            revision.entries.get(&theirs.service).filter(|it| may_stand_for(&seen, it, revision, ignores_bound))
        else {
            continue;
        };
        let ours = runner.member(entry, theirs.replica)?;
        let units = driver.world.snapshot.services.entry(entry.name.clone()).or_default();
        if units.iter().any(|other| *other.name() == ours.name)
            || !runner.target(entry)?.operator.is_equivalent(theirs, &runner.spec(entry, &ours)?).await?
        {
            continue;
        }
        for unit in units.iter_mut().map(|other| &mut other.unit).filter(|unit| unit.identity == *theirs) {
            unit.identity = ours.clone();
            unit.foreign = false;
        }
        driver.world.orders.adoptions.push((theirs.clone(), ours));
        adopted.insert(entry.name.clone());
    }
    Ok(adopted)
}

/// What only the engine can tell of whether the unit is the entry's.
fn may_stand_for(seen: &Seen, entry: &Entry, revision: &Revision, ignores_bound: bool) -> bool {
    let hooks = revision.stack.shown.get(&entry.name).and_then(|shown| shown["pre_start"].as_array());
    let has_own_steps = entry.service.octocompose.init.len() > hooks.map_or(0, Vec::len) || !entry.joined.is_empty();
    // Its process may have read an earlier version, and a bind keeps a file that was replaced.
    let started = seen.unit.instances.iter().find(|it| !it.state.has_ended()).and_then(|it| it.started);
    // A file that has been replaced is no longer the one that is bound. A folder still is.
    let bound = entry.bound().iter().map(|it| &it.path).filter(|path| !ignores_bound || !path.is_dir());
    let files = entry.files.iter().filter_map(|file| file.origin.as_ref()).chain(bound);
    // Not the time of its content, which `mv` and `cp -p` keep.
    let changed = |found: Metadata| Timestamp::new(found.ctime(), found.ctime_nsec() as i32).ok();
    let mut edits = files.flat_map(|path| [path.metadata(), path.symlink_metadata()]).flatten().filter_map(changed);
    let is_stale = started.is_some_and(|started| edits.any(|edited| edited > started));
    let is_wanted = seen.target == entry.target() && seen.unit.identity.replica < entry.replicas();
    is_wanted && entry.pending.is_empty() && !has_own_steps && !is_stale
}

/// Has the operators do what [`find`] has foreseen.
pub(super) async fn carry_out(driver: &mut Driver) -> Result<()> {
    let adoptions: Vec<(Identity, Identity)> = std::mem::take(&mut driver.world.orders.adoptions);
    let Some(revision) = driver.world.wanted().cloned().filter(|_| !adoptions.is_empty()) else { return Ok(()) };
    let runner = driver.transaction.runner(&revision).await?;
    for (theirs, ours) in adoptions {
        let entry = revision.entry(&ours.service)?;
        runner.target(entry)?.operator.adopt(&theirs, &runner.spec(entry, &ours)?).await?;
    }
    driver.look_again();
    Ok(())
}

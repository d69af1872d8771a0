//! Stopping, which needs none of the stack's files.

use std::collections::BTreeSet;

use super::pin::unpinned;
use super::{Deployment, StopOptions, agent, dry_run, origin};
use crate::drive::driver::Driver;
use crate::plan::edit;
use crate::plan::snapshot::Snapshot;
use crate::plan::world::World;
use crate::revision::{Revision, unknown_service};
use crate::state::goal::Run;
use crate::{Error, Result};

/// As [`survey`](super::change::survey). Damaged state must not keep services from being stopped, so it only costs their order.
pub(super) async fn survey_despite_damage(driver: &mut Driver) -> Result<()> {
    driver.site.despite_state(driver.transaction.stored())?;
    driver.observe().await?;
    driver.site.despite_state(driver.transaction.read_revisions(&mut driver.world).await).map(drop)
}

/// Stores the goal if that can be done. A full disk must not keep services from being stopped either.
pub(super) async fn save_if_possible(driver: &mut Driver) -> Result<()> {
    if driver.transaction.stored().is_err() {
        return Ok(());
    }
    driver.site.despite_state(driver.transaction.save(&mut driver.world).await).map(drop)
}

pub(super) async fn stop(deployment: &Deployment, driver: &mut Driver, options: &StopOptions) -> Result<Vec<String>> {
    let site = deployment.site();
    survey_despite_damage(driver).await?;
    let world = &mut driver.world;
    let mut names = known_services(&options.services, world.wanted().map(AsRef::as_ref), &world.snapshot)?;
    if options.services.is_empty() {
        names = origin::covered(deployment, names, world.provenance())?;
    }
    let names = BTreeSet::from_iter(names);
    refuse_lone_sidecars(world, &names)?;
    if !options.force {
        unpinned::review_stopped(site, world, &names).await?;
    }
    site.announce("Stopping");
    world.orders.kill = options.force;
    world.orders.grace = options.grace;
    edit::stop(world, &names, if options.transient { Run::Suspended } else { Run::Stopped });
    if let Some(stopped) = dry_run::foretell(driver) {
        return Ok(stopped);
    }
    let world = &mut driver.world;
    // Without a revision no control loop would start them.
    if world.state.goal.revision.is_some() {
        save_if_possible(driver).await?;
    }
    let stopped = driver.run().await;
    site.despite_state(agent::settle(deployment, &driver.world).await)?;
    if !options.transient {
        site.refuse_strays(&driver.world.snapshot.lost).await?;
    }
    let mut stopped = stopped?.changed;
    stopped.sort();
    Ok(stopped)
}

/// A sidecar stops and starts only with the service whose pods it runs in.
pub(super) fn refuse_lone_sidecars(world: &World, names: &BTreeSet<String>) -> Result<()> {
    for entry in names.iter().filter_map(|name| world.entry(name)) {
        let owner = world.targets.get(entry.target()).and_then(|target| target.sidecar_owner(&entry.service));
        if let Some(owner) = owner.filter(|owner| !names.contains(*owner)) {
            let error = Error::usage(format!("{} runs in the pods of {owner}, and only with it", entry.name));
            return Err(error.with_hint(format!("name {owner} too")));
        }
    }
    Ok(())
}

/// `asked`, or every service if it is empty.
pub(super) fn known_services(
    asked: &[String],
    revision: Option<&Revision>,
    snapshot: &Snapshot,
) -> Result<Vec<String>> {
    let known: BTreeSet<&String> =
        revision.into_iter().flat_map(|revision| revision.entries.keys()).chain(snapshot.services.keys()).collect();
    if let Some(name) = asked.iter().find(|name| !known.contains(name)) {
        return Err(unknown_service(name, known.iter().copied()));
    }
    Ok(known.into_iter().filter(|name| asked.is_empty() || asked.contains(name)).cloned().collect())
}

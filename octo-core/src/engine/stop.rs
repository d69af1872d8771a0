//! Stopping, restarting and restoring, which need none of the stack's files.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::pin::unpinned;
use super::{ApplyOptions, Deployment, StopOptions, agent, change, origin, refresh};
use crate::drive::driver::Driver;
use crate::plan::edit;
use crate::plan::report::Applied;
use crate::plan::snapshot::Snapshot;
use crate::plan::world::World;
use crate::revision::entry::Entry;
use crate::revision::{Revision, order, unknown_service};
use crate::state::goal::Run;
use crate::{Error, Result};

/// As [`change::survey`]. Damaged state must not keep services from being stopped, so it only costs their order.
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
    edit::stop(world, &names, if options.transient { Run::Suspended } else { Run::Stopped });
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

pub(super) async fn restart(deployment: &Deployment, driver: &mut Driver, options: &StopOptions) -> Result<Applied> {
    let site = deployment.site();
    change::survey(driver).await?;
    let world = &mut driver.world;
    let revision = world.wanted().cloned().ok_or_else(|| site.not_started())?;
    options.services.iter().try_for_each(|name| revision.entry(name).map(drop))?;
    let mut named = BTreeSet::from_iter(options.services.clone());
    let mut services = order::closure(named.clone(), |name| {
        let follows = |entry: &&Arc<Entry>| entry.service.depends_on.get(name).is_some_and(|on| on.restart);
        revision.entries.values().filter(follows).map(|entry| entry.name.clone()).collect::<Vec<_>>()
    });
    if named.is_empty() {
        let all =
            revision.entries.values().filter(|entry| !entry.is_job() && !world.state.goal.is_removed(&entry.name));
        named.extend(origin::covered(deployment, all.map(|entry| entry.name.clone()).collect(), world.provenance())?);
        services.clone_from(&named);
    }
    refuse_lone_sidecars(world, &services)?;
    // One that isn't running in this version must still wait for what it depends on.
    let has_run = |name: &String| world.snapshot.members(name).any(|seen| seen.is_of(&revision.entries[name]));
    let dependencies =
        |name: &str| revision.entries.get(name).into_iter().flat_map(|it| it.service.depends_on.keys().cloned());
    services.extend(order::closure(named.iter().filter(|name| !has_run(name)).cloned(), dependencies));
    services.retain(|name| revision.entries.contains_key(name));
    let refreshed = refresh::with_present_files(deployment, driver, &revision, &named).await?;
    let now = driver.now();
    let world = &mut driver.world;
    change::give_orders(world, &ApplyOptions::default());
    world.orders.kill = options.force;
    let is_refreshed = refreshed.is_some();
    edit::restart(world, &named, services, refreshed, now)?;
    site.announce("Restarting");
    let mut applied = change::carry_out(deployment, driver, None).await?;
    let note = format!(
        "secret, config or bound files had changed, and revision {} has them as they are now",
        applied.revision
    );
    applied.notes.extend(is_refreshed.then_some(note));
    Ok(applied)
}

pub(super) async fn restore(deployment: &Deployment, driver: &mut Driver) -> Result<Applied> {
    let site = deployment.site();
    change::survey(driver).await?;
    driver.world.wanted().ok_or_else(|| site.not_started())?;
    site.announce("Restoring");
    change::give_orders(&mut driver.world, &ApplyOptions::default());
    for (name, owner) in edit::restore(&mut driver.world) {
        let warning = Error::failed(format!("{name} is not started: the steps of {owner} have not all succeeded"));
        site.reporter.warn(warning.with_hint("`octoctl start` runs them, and `octoctl rollback` goes back"));
    }
    change::carry_out(deployment, driver, None).await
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

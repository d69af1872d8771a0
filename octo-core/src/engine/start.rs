//! Starting, restarting and restoring services as they were deployed, which needs none of the stack's files.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::stop::{known_services, refuse_lone_sidecars};
use super::{ApplyOptions, Deployment, StopOptions, change, dry_run, origin, refresh};
use crate::drive::caveats;
use crate::drive::driver::Driver;
use crate::operator::State;
use crate::plan::report::Applied;
use crate::plan::snapshot::Seen;
use crate::plan::world::{Authority, World};
use crate::plan::{as_is, edit};
use crate::revision::entry::Entry;
use crate::revision::order;
use crate::state::goal::Run;
use crate::{Error, Result};

pub(super) async fn start(deployment: &Deployment, driver: &mut Driver, options: &ApplyOptions) -> Result<Applied> {
    let site = deployment.site();
    change::survey(driver).await?;
    let world = &mut driver.world;
    let mut names = known_services(&options.services, world.wanted().map(AsRef::as_ref), &world.snapshot)?;
    if options.services.is_empty() {
        names = origin::covered(deployment, names, world.provenance())?;
    }
    names.retain(|name| world.snapshot.has_members(name));
    let (foreign, own): (BTreeSet<String>, _) = names.into_iter().partition(|name| as_is::is_as_found(world, name));
    change::give_orders(world, options);
    if !own.is_empty() {
        let revision = world.wanted().ok_or_else(|| site.not_started())?;
        own.iter().try_for_each(|name| revision.entry(name).map(drop))?;
        refuse_lone_sidecars(world, &own)?;
        refresh::keep_in_place(deployment, driver, &own, &BTreeSet::new()).await?;
        as_is::start(&mut driver.world, own);
    }
    site.announce("Starting");
    with_foreign(deployment, driver, &foreign, false).await
}

/// Drives to the goal, and has the units of the `foreign` services run too, perhaps `anew`.
async fn with_foreign(
    deployment: &Deployment,
    driver: &mut Driver,
    foreign: &BTreeSet<String>,
    anew: bool,
) -> Result<Applied> {
    let world = &mut driver.world;
    let is_ours = world.orders.scope.as_ref().is_some_and(|scope| !scope.is_empty());
    // Another tool's units alone need no revision, and nothing is stored about them.
    if !is_ours {
        world.orders.authority = Authority::Stop;
        // A control loop would stop those of ours among them again.
        let mixed = Vec::from_iter(foreign.iter().filter(|name| world.snapshot.has_own_member(name)));
        mixed.iter().for_each(|name| world.state.goal.service_mut(name).run = Run::HandedBack);
        if !mixed.is_empty() && !driver.site.surroundings.is_dry_run {
            driver.transaction.save(&mut driver.world).await?;
        }
    }
    as_is::resume(&mut driver.world, foreign, anew);
    match dry_run::foretell(driver) {
        Some(changed) => Ok(Applied { changed, ..Applied::default() }),
        None if is_ours => change::carry_out(deployment, driver, None).await,
        None => driver.run().await,
    }
}

/// The services that a restart means, and whose units are as another tool has left them.
fn foreign_to_restart(deployment: &Deployment, world: &World, asked: &[String]) -> BTreeSet<String> {
    let mut all =
        Vec::from_iter(world.snapshot.services.keys().filter(|name| as_is::is_as_found(world, name)).cloned());
    if asked.is_empty() {
        (all, _) = origin::split_orphans(deployment, all, world.provenance());
    }
    all.into_iter().filter(|name| asked.is_empty() || asked.contains(name)).collect()
}

pub(super) async fn restart(deployment: &Deployment, driver: &mut Driver, options: &StopOptions) -> Result<Applied> {
    let site = deployment.site();
    change::survey(driver).await?;
    let world = &mut driver.world;
    change::give_orders(
        world,
        &ApplyOptions { detach: options.detach, grace: options.grace, ..ApplyOptions::default() },
    );
    world.orders.kill = options.force;
    // Our last version of them would undo what that tool has deployed since.
    let foreign = foreign_to_restart(deployment, world, &options.services);
    let mut named = &BTreeSet::from_iter(options.services.clone()) - &foreign;
    if !foreign.is_empty() && named.is_empty() && (!options.services.is_empty() || world.wanted().is_none()) {
        site.announce("Restarting");
        return with_foreign(deployment, driver, &foreign, true).await;
    }
    let revision = world.wanted().cloned().ok_or_else(|| site.not_started())?;
    named.iter().try_for_each(|name| revision.entry(name).map(drop))?;
    let mut services = order::closure(named.clone(), |name| {
        let follows =
            |entry: &&Arc<Entry>| !options.no_deps && entry.service.depends_on.get(name).is_some_and(|on| on.restart);
        revision.entries.values().filter(follows).map(|entry| entry.name.clone()).collect::<Vec<_>>()
    });
    if named.is_empty() {
        let all =
            revision.entries.values().filter(|entry| !entry.is_job() && !world.state.goal.is_removed(&entry.name));
        named.extend(origin::covered(deployment, all.map(|entry| entry.name.clone()).collect(), world.provenance())?);
        named.retain(|name| !foreign.contains(name));
        services.clone_from(&named);
    }
    if services.is_empty() && !foreign.is_empty() {
        site.announce("Restarting");
        return with_foreign(deployment, driver, &foreign, true).await;
    }
    refuse_lone_sidecars(world, &services)?;
    // One that isn't running in this version must still wait for what it depends on.
    let has_run = |name: &String| world.snapshot.members(name).any(|seen| seen.is_of(&revision.entries[name]));
    let dependencies =
        |name: &str| revision.entries.get(name).into_iter().flat_map(|it| it.service.depends_on.keys().cloned());
    services.extend(order::closure(named.iter().filter(|name| !has_run(name)).cloned(), dependencies));
    services.retain(|name| revision.entries.contains_key(name) && !as_is::is_as_found(world, name));
    if options.in_place {
        refresh::keep_in_place(deployment, driver, &services, &named).await?;
        driver.world.orders.unordered = to_restart_at_once(&driver.world, &named);
    }
    let replaceable: BTreeSet<String> =
        named.iter().filter(|name| !driver.world.orders.in_place.contains_key(*name)).cloned().collect();
    let refreshed = match site.surroundings.is_dry_run {
        true => None,
        false => refresh::with_present_files(deployment, driver, &revision, &replaceable).await?,
    };
    let now = driver.now();
    let world = &mut driver.world;
    let is_refreshed = refreshed.is_some();
    edit::restart(world, &named, services, refreshed, now)?;
    site.announce("Restarting");
    let mut applied = with_foreign(deployment, driver, &foreign, true).await?;
    let note = format!(
        "secret, config or bound files had changed, and revision {} has them as they are now",
        applied.revision
    );
    applied.notes.extend(is_refreshed.then_some(note));
    applied.notes.extend(notes_on_copies(deployment, &driver.world, &applied));
    Ok(applied)
}

/// Nothing tells who wrote a file, so whoever starts a service hears which of them it doesn't see.
fn notes_on_copies(deployment: &Deployment, world: &World, applied: &Applied) -> Vec<String> {
    let entries = applied.changed.iter().filter_map(|name| world.entry(name));
    entries.filter_map(|entry| caveats::covered(deployment.site(), entry)).collect()
}

/// Those of `named` whose containers all run, and so have had what they depend on. One that shares a namespace gets that
/// of its owner's present run, and must come after it.
fn to_restart_at_once(world: &World, named: &BTreeSet<String>) -> BTreeSet<String> {
    let is_independent = |entry: &&Arc<Entry>| {
        let shares = entry.service.namespace_owners().next().is_some();
        let runs = |seen: &Seen| seen.is_of(entry) && seen.has_instance(State::Running);
        let is_running = world.snapshot.has_members(&entry.name) && world.snapshot.members(&entry.name).all(runs);
        is_running && !shares && !entry.is_job()
    };
    let in_place =
        named.iter().filter(|name| world.orders.in_place.contains_key(*name)).filter_map(|name| world.entry(name));
    in_place.filter(is_independent).map(|entry| entry.name.clone()).collect()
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
    let mut applied = change::carry_out(deployment, driver, None).await?;
    applied.notes.extend(notes_on_copies(deployment, &driver.world, &applied));
    Ok(applied)
}

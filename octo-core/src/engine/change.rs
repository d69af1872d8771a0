//! What every command does around its edit of the goal.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::agent::station::Station;
use super::{ApplyOptions, Deployment, adoption, agent, objects, open, origin, pin, volume_names};
use crate::drive::driver::Driver;
use crate::drive::site::Site;
use crate::drive::{effects, overlays, preflight};
use crate::model::Map;
use crate::operator::Role;
use crate::plan::preview::Preview;
use crate::plan::report::{Applied, Plan};
use crate::plan::world::{Authority, World};
use crate::plan::writers::Outsiders;
use crate::plan::{downgrade, edit, prechecks, rotations};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::goal::ChangeKind;
use crate::state::lock::Holder;
use crate::{Aftermath, Error, ErrorKind, Result, text};

/// Looks at the backends, and reads the revisions that the goal and the units belong to.
pub(super) async fn survey(driver: &mut Driver) -> Result<()> {
    driver.transaction.stored()?;
    driver.observe().await?;
    driver.transaction.read_revisions(&mut driver.world).await?;
    if let Some((station, revision)) = Station::in_use(&driver.site, &driver.world.state).zip(driver.world.wanted()) {
        station.fetch_verdicts(revision).await?;
    }
    Ok(())
}

/// A driver that has surveyed the deployment without its lock, for a plan.
pub(super) async fn onlooker(deployment: &Deployment, authority: Authority) -> Result<Driver> {
    let mut driver = deployment.driver(Holder::Background, authority);
    driver.transaction.read(&mut driver.world).await;
    origin::check_origin_in(deployment, driver.transaction.stored()).await?;
    survey(&mut driver).await?;
    Ok(driver)
}

/// Makes steps due again whose volume someone else has deleted. A unit holds its volumes, so only a service that has
/// lost all its units can have lost one. `selected` is `None` for all services.
pub(super) async fn notice_lost_volumes(driver: &mut Driver, selected: Option<&BTreeSet<String>>) -> Result<()> {
    let mut emptied = BTreeSet::new();
    for entry in missing_services(&driver.world, selected) {
        let name = &entry.name;
        let Some(target) = driver.site.targets.get(entry.target()) else { continue };
        for (key, volume) in &entry.volumes {
            if !volume.external && target.lacks_volume(key, volume).await? {
                let warning = Error::failed(format!("the volume `{key}` of {name} is gone, so it starts empty"));
                driver.site.reporter.warn(warning.with_hint("its steps, and those of its dependants, are due again"));
                emptied.insert(name.clone());
            }
        }
    }
    if !emptied.is_empty() {
        let last = driver.world.wanted().cloned();
        edit::forget_steps(&mut driver.world.state, &emptied, last.as_deref());
    }
    Ok(())
}

/// Has containers start anew whose bound folder was deleted and made again, even with the same content.
pub(super) fn notice_replaced_folders(world: &mut World) {
    let Some(revision) = world.wanted().cloned() else { return };
    for entry in revision.entries.values() {
        let is_container = world.targets.get(entry.target()).is_some_and(|it| it.placement.capabilities.images);
        let folders = entry.bound().iter().filter(|_| is_container).filter_map(|kept| kept.path.metadata().ok());
        let created = folders.filter(|found| found.is_dir()).filter_map(|found| found.created().ok()).max();
        if let Some(created) = created.and_then(|time| time.try_into().ok()) {
            edit::mark_stale_binds(world, entry, created);
        }
    }
}

/// The proven versions of those of `selected` that should have units, and have none.
fn missing_services(world: &World, selected: Option<&BTreeSet<String>>) -> Vec<Arc<Entry>> {
    let is_missing = |name: &&String| {
        let may_have_units = world.snapshot.has_members(name) || world.lost_target(name).is_some();
        !may_have_units
            && !world.state.goal.is_removed(name)
            && selected.is_none_or(|selected| selected.contains(*name))
    };
    let missing = world.state.goal.services.keys().filter(is_missing).filter_map(|name| world.proven(name));
    missing.filter(|entry| !entry.is_job() && entry.replicas() > 0).cloned().collect()
}

/// Sets what `options` say about how a change goes. The edit that follows fills in its scope.
pub(super) fn give_orders(world: &mut World, options: &ApplyOptions) {
    world.orders.scope = Some(BTreeSet::new());
    world.orders.timeout = options.timeout;
    world.orders.no_wait = options.no_wait;
    world.orders.detach = options.detach;
    world.orders.awaits_backend = options.as_compose && !options.detach;
    world.orders.no_start = options.no_start;
    world.orders.grace = options.grace;
    world.orders.awaited = options.for_one_off.clone().unwrap_or_default();
    world.orders.force = options.force || options.force_rotate;
}

/// The services that aren't in `revision`, and of which something is left to remove or forget.
///
/// `may_go` decides for those that have units. Another tool's alone are only removed if they are `evicted`.
pub(super) fn leftovers(
    world: &World,
    revision: &Revision,
    evicted: &BTreeSet<String>,
    may_go: impl Fn(&String) -> bool,
) -> BTreeSet<String> {
    let inactive: BTreeSet<&String> = revision.stack.inactive.iter().collect();
    let goes = |name: &&String| {
        let lasting =
            || world.snapshot.all_of(name).iter().filter(|it| !matches!(it.unit.identity.role, Role::Run | Role::Step));
        if lasting().next().is_none() && world.lost_target(name).is_none() {
            return world.state.goal.services.contains_key(*name) || world.routing.contains_key(*name);
        }
        let is_ours =
            evicted.contains(*name) || world.lost_target(name).is_some() || lasting().any(|seen| !seen.unit.foreign);
        is_ours && !inactive.contains(name) && may_go(name)
    };
    let known = world.state.goal.services.keys().chain(world.snapshot.services.keys()).chain(world.routing.keys());
    known.filter(|name| !revision.entries.contains_key(*name)).filter(goes).cloned().collect()
}

/// Plays the edited goal through, and refuses it if it can't be reached as things are. It writes nothing.
///
/// `outsiders` is set if the change comes from files.
pub(super) async fn rehearse(driver: &mut Driver, outsiders: Option<&Outsiders>) -> Result<(Preview, Vec<Error>)> {
    let preview = Preview::of(&driver.world, driver.now());
    let before = driver.transaction.stored()?;
    let starting: Vec<Arc<Entry>> =
        preview.starting(&driver.world).iter().filter_map(|it| driver.world.entry(&it.name).cloned()).collect();
    let starting: Vec<&Entry> = starting.iter().map(AsRef::as_ref).collect();
    let mut warnings = preflight::admit(&mut driver.world, before, &starting, outsiders)?;
    warnings.extend(prechecks::missed_backups(&preview, &driver.world)?);
    check_history(driver, &starting).await?;
    pin::unpinned::review_replaced(&driver.site, &driver.world, &preview).await?;
    if let Some(outsiders) = outsiders {
        rotations::refuse_untold(&driver.world, &starting, outsiders)?;
        volume_names::refuse_inherited_data(&driver.site, &starting, &driver.world, before).await?;
    }
    Ok((preview, warnings))
}

/// The refusals that take the whole history, which is read only if one may apply.
async fn check_history(driver: &Driver, starting: &[&Entry]) -> Result<()> {
    let world = &driver.world;
    // What only goes on with an earlier command's goal has no way round a refusal.
    if world.unsaved.is_empty() || world.orders.force {
        return Ok(());
    }
    let may_downgrade =
        world.has_prechecks() && starting.iter().any(|entry| downgrade::last_irreversible(world, entry).is_some());
    if !may_downgrade && rotations::keepers_per_replica(world).is_empty() {
        return Ok(());
    }
    let history = driver.site.repository.kept_revisions(driver.transaction.stored()?).await?;
    if may_downgrade {
        downgrade::refuse(world, starting, &history)?;
    }
    rotations::refuse_absent_replicas(world, &history)
}

/// The plan for the edited goal. `baseline` is what it is compared with.
pub(super) async fn explain(
    driver: &mut Driver,
    preview: &Preview,
    baseline: Option<&Revision>,
    reveal: bool,
) -> Result<Plan> {
    let world = &driver.world;
    Error::all(preview.services.iter().find_map(|it| Some(world.lost_target(&it.name)?.1.clone())))?;
    Error::all(
        preview.failure.clone().filter(|_| world.change().is_some()).map(|error| error.context("it would fail")),
    )?;
    let first = prechecks::operations(&prechecks::due(preview, world), world);
    let services = preview.explain(world, first, baseline, reveal);
    let is_key_stored = driver.transaction.secrets().await?.older_data().await.is_some();
    let fingerprint = world.wanted().map(|wanted| repeatable_fingerprint(world, wanted, is_key_stored));
    let steps: Vec<_> = services.iter().map(|service| (&service.name, service.action, &service.operations)).collect();
    let stored = driver.transaction.stored()?;
    let basis =
        serde_json::to_vec(&(&stored.goal, stored.revisions.last(), fingerprint, steps)).map_err(Error::failed)?;
    let base = text::sha256(basis)[..32].to_owned();
    let objects = objects::plan(world).await?;
    let project = driver.site.project.clone();
    Ok(Plan { project, destination: driver.site.destination.clone(), services, objects, base })
}

/// Until secrets are first stored, each command has a key of its own for their fingerprints, so those are left out.
fn repeatable_fingerprint(world: &World, wanted: &Revision, is_key_stored: bool) -> String {
    let has_secrets = !wanted.secrets.is_empty() || wanted.entries.values().any(|entry| !entry.secrets.is_empty());
    if let Some(summary) = world.state.summary(wanted.number).filter(|_| is_key_stored || !has_secrets) {
        return summary.fingerprint.clone();
    }
    let mut wanted = Revision { secrets: Map::new(), ..wanted.clone() };
    for entry in wanted.entries.values_mut().filter(|entry| !entry.secrets.is_empty()).map(Arc::make_mut) {
        entry.secrets.clear();
        entry.hashes.clear();
    }
    wanted.fingerprint()
}

pub(super) fn check_base(plan: &Plan, base: &str) -> Result<()> {
    if plan.base == base {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Outdated, "the deployment or its files have changed since the plan was made")
        .with_hint("plan again"))
}

/// Checks the edited goal, stores it, and drives there.
pub(super) async fn carry_out(
    deployment: &Deployment,
    driver: &mut Driver,
    outsiders: Option<&Outsiders>,
) -> Result<Applied> {
    let site = deployment.site();
    open::remember_attempt(deployment)?;
    if let Some(caller) = &deployment.0.caller {
        driver
            .world
            .revisions
            .values()
            .try_for_each(|revision| pin::code::note_move(site, revision, &caller.origin.dir))?;
    }
    // First, since a stray may well be what holds a port.
    site.refuse_strays(&driver.world.snapshot.lost).await?;
    let (preview, warnings) = rehearse(driver, outsiders).await?;
    preflight::check_host(site, &driver.transaction, &driver.world, &preview)?;
    let agent_place = driver.world.state.agent.clone();
    agent::place::assign(deployment, &mut driver.world).await?;
    if let Err(error) = driver.check(&preview).await {
        return Err(with_running_files(driver, error).await);
    }
    if outsiders.is_some() {
        open::remember(deployment, |_| true)?;
    }
    let changed_objects = objects::apply(&driver.world).await?;
    let attempted = driver.world.state.goal.revision;
    if let Err(error) = driver.begin(&preview).await {
        return Err(with_running_files(driver, error).await);
    }
    if driver.world.state.agent != agent_place && driver.transaction.is_locked() {
        driver.transaction.save(&mut driver.world).await?;
    }
    warnings.into_iter().for_each(|warning| site.reporter.warn(warning));
    effects::tell_kept(site, &driver.world, &preview);
    adoption::carry_out(driver).await?;
    let applied = match driver.run().await {
        Err(error) => {
            if driver.world.state.goal.revision != attempted {
                restore_objects(site, &driver.world).await;
            }
            Err(with_running_files(driver, error).await)
        }
        Ok(applied) => {
            let removed = objects::prune(&driver.world).await;
            removed.map(|removed| Applied { objects: [changed_objects, removed].concat(), ..applied })
        }
    };
    let settled = agent::settle(deployment, &driver.world).await;
    applied.and_then(|applied| settled.map(|()| applied))
}

/// For a change that was refused, or has failed with no way back. A way back sees to the files itself.
async fn with_running_files(driver: &Driver, error: Error) -> Error {
    let is_going_back = driver.world.change().is_some_and(|it| matches!(it.kind, ChangeKind::Revert { .. }));
    let has_way_back = is_going_back || error.aftermath() == Some(Aftermath::RolledBack);
    let is_cut_short = matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Unavailable);
    if !has_way_back
        && !is_cut_short
        && driver.transaction.is_locked()
        && let Err(second) = overlays::lay_running(&driver.site, &driver.world).await
    {
        driver.site.reporter.warn(second.and_hint("it may have another version's files; `octoctl restart` mends that"));
    }
    error
}

/// Gives the stack's other objects back to the revision that a failed change has gone back to.
async fn restore_objects(site: &Site, world: &World) {
    let restored = async { objects::apply(world).await.and(objects::prune(world).await) };
    if let Err(error) = restored.await {
        site.reporter.warn(error.context("the objects of `octoctl.manifests` were not rolled back"));
    }
}

//! Earlier revisions: listing them, comparing them, and going back to one.

use std::collections::BTreeSet;

use super::{ApplyOptions, Deployment, History, change, origin, pin};
use crate::drive::caveats;
use crate::drive::driver::Driver;
use crate::drive::site::Site;
use crate::model::Moment;
use crate::plan::edit::{self, Deploy};
use crate::plan::provenance::Provenance;
use crate::plan::report::{Applied, Plan};
use crate::plan::rotations;
use crate::plan::world::{Authority, World};
use crate::revision::Revision;
use crate::revision::diff::{Comparison, FieldChange};
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::state::goal::{ChangeKind, OnFailure};
use crate::state::history::{ActionLog, Outcome, RevisionSummary, stay_applied};
use crate::{Error, Result, config};

pub(super) async fn history(site: &Site) -> Result<History> {
    let (state, log) = futures::try_join!(site.repository.state(), site.repository.read::<ActionLog>("actions"))?;
    Ok(History { current: state.goal.revision, revisions: state.revisions, actions: log.unwrap_or_default().runs })
}

pub(super) async fn compare(site: &Site, from: u32, to: u32, reveal: bool) -> Result<Vec<FieldChange>> {
    let state = site.repository.state().await?;
    let (old, new) = futures::try_join!(site.repository.kept(&state, from), site.repository.kept(&state, to))?;
    Ok(Comparison { old: &old, new: &new, reveal }.all())
}

pub(super) async fn plan_rollback(deployment: &Deployment, asked: Option<u32>, options: &ApplyOptions) -> Result<Plan> {
    let mut driver = change::onlooker(deployment, Authority::Change).await?;
    let baseline = driver.world.wanted().cloned();
    stage(deployment, &mut driver, asked, options).await?;
    let (preview, _) = change::rehearse(&mut driver, None).await?;
    change::explain(&mut driver, &preview, baseline.as_deref(), options.reveal).await
}

pub(super) async fn rollback(
    deployment: &Deployment,
    driver: &mut Driver,
    asked: Option<u32>,
    options: &ApplyOptions,
) -> Result<Applied> {
    if let Some(base) = &options.base {
        change::check_base(&plan_rollback(deployment, asked, options).await?, base)?;
    }
    change::survey(driver).await?;
    let (number, notes) = stage(deployment, driver, asked, options).await?;
    deployment.site().announce(&format!("Rolling back to revision {number} of"));
    Ok(Applied { notes, ..change::carry_out(deployment, driver, None).await? })
}

/// Makes going back the driver's goal. Gives the revision that it goes to, and what that doesn't undo.
async fn stage(
    deployment: &Deployment,
    driver: &mut Driver,
    asked: Option<u32>,
    options: &ApplyOptions,
) -> Result<(u32, Vec<String>)> {
    let site = deployment.site();
    let now = driver.now();
    let world = &mut driver.world;
    change::give_orders(world, options);
    let current = world.state.goal.revision.ok_or_else(|| site.not_started())?;
    let later_than = |number: u32| move |summary: &&RevisionSummary| summary.revision > number;
    // Going further back, or forth again, is not what someone means who repeats an interrupted command.
    let under_way = world.state.goal.change().and_then(|change| match change.kind {
        ChangeKind::Rollback { to } => Some(to),
        ChangeKind::Revert { .. } => Some(current),
        ChangeKind::Update | ChangeKind::Restart => None,
    });
    if let Some(number) = under_way.filter(|number| asked.is_none_or(|asked| asked == *number)) {
        edit::resume(world);
        return Ok((number, stay_applied(world.state.revisions.iter().filter(later_than(number)))));
    }
    let none =
        || Error::not_found("there is no earlier good revision").with_hint("`octoctl history` lists the revisions");
    let unfinished = world.state.goal.way_back.as_ref().map(|way| way.to);
    let number = asked.or(unfinished).or_else(|| last_good(&world.state, current)).ok_or_else(none)?;
    let revision = site.repository.kept(&world.state, number).await?;
    let later = || world.state.revisions.iter().filter(later_than(number));
    let irreversible = world.state.irreversible_after(number).map(|(_, step)| step).next();
    if let Some(step) = irreversible.filter(|_| !options.force) {
        let message = format!("`{}` of {} ran after revision {number}, and is irreversible", step.step, step.service);
        return Err(Error::failed(message)
            .with_hint("restore the data first if the old version can't read it, then add --force"));
    }
    let mut notes = stay_applied(later());
    let scope = rollback_scope(deployment, &revision, world.provenance())?;
    refuse_forgotten_target(world, &revision, &scope)?;
    let returning = revision.entries.values().filter(|entry| scope.contains(&entry.name));
    for entry in returning.filter(|entry| world.entry(&entry.name).is_none_or(|present| present.hashes != entry.hashes))
    {
        if !options.force {
            refuse_unkept(site, entry, world.entry(&entry.name).map(AsRef::as_ref))
                .map_err(|it| it.context(&entry.name))?;
        }
        notes.extend(caveats::of(site, &revision, entry));
        notes.extend(world.entry(&entry.name).into_iter().flat_map(|later| caveats::later_inputs(entry, later)));
        if world.state.goal.is_stopped(&entry.name) && !world.state.goal.is_removed(&entry.name) {
            let note = format!("{0} stays stopped; `octoctl restart {0}` starts this version", entry.name);
            notes.push(crate::wording::for_caller(&note));
        }
    }
    let mut copy = Revision::clone(&revision);
    if let Some(present) = world.wanted() {
        rotations::lend_actions(&world.state, present, &mut copy);
        notes.extend(untold_secrets(present, &copy));
    }
    let request = Deploy {
        revision: copy,
        cause: format!("rollback to {number}"),
        kind: ChangeKind::Rollback { to: number },
        services: revision.entries.keys().filter(|name| scope.contains(*name)).cloned().collect(),
        dropped: change::leftovers(world, &revision, &BTreeSet::new(), |name| scope.contains(name)),
        starts_all: false,
        // Going forth again by itself would repeat that step on data that someone has just restored.
        on_failure: if options.no_rollback || irreversible.is_some() { OnFailure::Pause } else { OnFailure::Revert },
        origins: None,
        idle: BTreeSet::new(),
    };
    if options.force {
        edit::void_since(&mut world.state, &scope, number);
    }
    edit::deploy(world, request, now);
    Ok((number, notes))
}

/// Refuses to go back to `entry` with files that came with a later version, and of which it has no copy.
fn refuse_unkept(site: &Site, entry: &Entry, present: Option<&Entry>) -> Result<()> {
    let Some(code) = &entry.code else {
        let is_process = site.target(entry.target()).is_ok_and(|target| !target.placement.capabilities.images);
        if is_process && !pin::has_inputs(&entry.service, &entry.inputs) {
            return Err(Error::failed("its `inputs` have changed, and the release that deployed it kept no copy")
                .with_hint("put them back, or add --force to go back with them as they are"));
        }
        return Ok(());
    };
    // A server of processes has only the last version of a writable folder's tracked files.
    let is_laid_in_place = |name: &String| {
        let folder = code.folder.as_ref().map(|folder| config::clean(&folder.path.join(name)));
        folder.is_some_and(|folder| folder.is_dir() && entry.service.writable_binds().any(|source| source == folder))
    };
    let later = present.map_or(&entry.parcels, |present| &present.parcels);
    let mut changed =
        entry.parcels.keys().chain(later.keys()).filter(|name| entry.parcels.get(*name) != later.get(*name));
    if let Some(name) = changed.find(|name| is_laid_in_place(name)) {
        return Err(Error::failed(format!(
            "the files of {name} have changed since, and it is bound writable, so they have no copy"
        ))
        .with_hint("deploy the earlier ones with `octoctl start`, or add --force to go back with them as they are"));
    }
    let later = present.and_then(|present| present.code.as_ref()).map_or(&[][..], |code| &code.writable);
    for own in &code.writable {
        // One that has changed again since the last update is being written to.
        let now = site.code_store().scan(own, None).map(|scan| scan.id());
        if later.iter().any(|it| it.path == own.path && it.id != own.id && Some(&it.id) == now.as_ref()) {
            let message = format!("{} has changed since, and is bound writable, so it has no copy", own.path.display());
            return Err(Error::failed(message).with_hint(
                "put it back, or add --force to go back with it as it is; bound with `:ro` it would have one",
            ));
        }
    }
    Ok(())
}

fn refuse_forgotten_target(world: &World, revision: &Revision, scope: &BTreeSet<String>) -> Result<()> {
    let mut entries = revision.entries.values().filter(|entry| scope.contains(&entry.name));
    let Some(entry) = entries.find(|entry| !world.targets.contains_key(entry.target())) else { return Ok(()) };
    let message = format!(
        "revision {} has {} on the target `{}`, which this deployment no longer has",
        revision.number,
        entry.name,
        entry.target()
    );
    Err(Error::usage(message).with_hint("put that target back into the files, or choose a later revision"))
}

/// A note for each secret that returns to an earlier value in a service that has data, and no action to be told by.
fn untold_secrets(present: &Revision, earlier: &Revision) -> Vec<String> {
    let keepers =
        earlier.entries.values().filter(|it| !it.volumes.is_empty() && it.actions_on(Moment::Rotate).next().is_none());
    let mut notes = vec![];
    for entry in keepers {
        let Some(now) = present.entries.get(&entry.name) else { continue };
        for (key, _) in entry.secrets.iter().filter(|(key, value)| now.secrets.get(*key).is_some_and(|it| it != *value))
        {
            notes.push(format!(
                "{} gets the earlier value of `{key}` again, and no `rotate` action tells its data of that",
                entry.name
            ));
        }
    }
    notes
}

/// The last good revision before `current` that isn't what already runs.
fn last_good(state: &DeploymentState, current: u32) -> Option<u32> {
    let runs = state.summary(current).filter(|summary| summary.outcome == Outcome::Good).map(|it| &it.fingerprint);
    let is_earlier =
        |it: &&RevisionSummary| it.outcome == Outcome::Good && it.revision < current && Some(&it.fingerprint) != runs;
    state.revisions.iter().rfind(is_earlier).map(|summary| summary.revision)
}

/// The services that going back to `target` may touch. A revision is whole, so it is refused if it has another
/// version of one that the caller's files don't stand for.
fn rollback_scope(deployment: &Deployment, target: &Revision, provenance: Provenance<'_>) -> Result<BTreeSet<String>> {
    // The units on a target that doesn't answer are known only from the revision.
    let current = provenance.revision.into_iter().flat_map(|revision| revision.entries.values());
    let unseen = current.filter(|entry| provenance.snapshot.lost.contains_key(entry.target())).map(|entry| &entry.name);
    let all: BTreeSet<&String> =
        target.entries.keys().chain(provenance.snapshot.services.keys()).chain(unseen).collect();
    let (scope, others) = origin::split_orphans(deployment, all.into_iter().cloned().collect(), provenance);
    let version =
        |revision: &Revision, name: &String| revision.entries.get(name).map(|it| (it.hashes.clone(), it.replicas()));
    let differs =
        |name: &String| version(target, name) != provenance.revision.and_then(|current| version(current, name));
    let touched: Vec<String> = others.into_iter().filter(differs).collect();
    if touched.is_empty() {
        return Ok(scope.into_iter().collect());
    }
    let message = format!(
        "going back to revision {} would change {}, which these files don't declare or enable",
        target.number,
        touched.join(", ")
    );
    Err(Error::usage(message).with_hint("give the files that the stack was started with"))
}

//! Gives services the present content of their secret, config and bound files, and nothing else of the stack's files.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::pin::code::{BOUND, Scans};
use super::pin::read_mounted;
use super::{Deployment, open};
use crate::code::Kept;
use crate::drive::code;
use crate::drive::driver::Driver;
use crate::drive::site::Site;
use crate::model::Map;
use crate::operator::State;
use crate::revision::Revision;
use crate::revision::content::Content;
use crate::revision::entry::Entry;
use crate::revision::hash::assign;
use crate::state::goal::ChangeKind;
use crate::state::secrets::Secrets;
use crate::{Result, Timestamp};

/// `revision` with what the files of `services` hold now, if that differs.
pub(super) async fn with_present_files(
    deployment: &Deployment,
    driver: &mut Driver,
    revision: &Revision,
    services: &BTreeSet<String>,
) -> Result<Option<Revision>> {
    let site = deployment.site();
    if !has_its_files(deployment, revision) {
        return Ok(None);
    }
    let secrets = driver.transaction.secrets().await?;
    let mut scans = Scans::new(site, revision.entries.values().map(|entry| &entry.service));
    let mut refreshed = vec![];
    for before in services.iter().filter_map(|name| revision.entries.get(name)) {
        let mut entry = Entry::clone(before);
        let has_read_all = reread_mounted(site, revision, &secrets, &mut entry);
        let last_change = driver.world.state.changes_of(&before.name).next_back();
        reread_bound(&mut scans, last_change.map(|summary| summary.time), &mut entry);
        // The files that its version has are the present ones again.
        if has_read_all && entry == **before {
            driver.world.state.goal.service_mut(&before.name).reread = None;
        }
        refreshed.extend((entry != **before).then_some(entry));
    }
    if refreshed.is_empty() {
        return Ok(None);
    }
    scans.keep(site, &mut refreshed).await?;
    let unchanged = revision.entries.values().map(|entry| Entry::clone(entry));
    let mut entries: Map<Entry> = unchanged.chain(refreshed).map(|entry| (entry.name.clone(), entry)).collect();
    assign(&mut entries, Some(revision), &site.targets)?;
    for (entry, before) in entries.values().zip(revision.entries.values()).filter(|(new, old)| new.hashes != old.hashes)
    {
        code::inherit_made(site, before, entry)?;
    }
    let entries = entries.into_iter().map(|(name, entry)| (name, Arc::new(entry))).collect();
    Ok(Some(Revision { entries, shown: Default::default(), ..revision.clone() }))
}

/// Has those of `services` that are containers started as they are, with what their secret and config files hold now.
/// No revision is made of that, so the next apply still finds the edit. Those of `restarted` all start anew.
pub(super) async fn keep_in_place(
    deployment: &Deployment,
    driver: &mut Driver,
    services: &BTreeSet<String>,
    restarted: &BTreeSet<String>,
) -> Result<()> {
    let site = deployment.site();
    let Some(revision) = driver.world.wanted().cloned() else { return Ok(()) };
    let is_container =
        |entry: &&Arc<Entry>| site.target(entry.target()).is_ok_and(|it| it.operator.containers().is_some());
    // What a change that was cut short has left undone is still to be done.
    driver.world.orders.adds_no_replica = driver.world.change().is_none_or(|it| it.kind == ChangeKind::Restart);
    let secrets = driver.transaction.secrets().await?;
    let has_files = has_its_files(deployment, &revision);
    for entry in services.iter().filter_map(|name| revision.entries.get(name)).filter(is_container) {
        let world = &mut driver.world;
        let is_restarted = restarted.contains(&entry.name);
        let starts = is_restarted || world.snapshot.members(&entry.name).any(|seen| !seen.has_instance(State::Running));
        let mut present = (has_files && starts).then(|| Entry::clone(entry));
        let has_read_all = present.as_mut().is_some_and(|present| reread_mounted(site, &revision, &secrets, present));
        // What it had read of a file that is gone is nowhere but in the container.
        present.take_if(|_| !has_read_all && world.state.goal.has_reread(entry));
        if let Some(present) = &present {
            secrets.note_in_place(entry, present);
            let reread = (*present != **entry).then(|| entry.hash(0).to_owned());
            let goal = world.state.goal.service_mut(&entry.name);
            // Replicas that go on running keep what they have.
            goal.reread = reread.or(goal.reread.take().filter(|_| !is_restarted));
        }
        world.orders.in_place.insert(entry.name.clone(), present.map(Arc::new));
    }
    Ok(())
}

fn has_its_files(deployment: &Deployment, revision: &Revision) -> bool {
    let site = deployment.site();
    // A revision that another machine has stored names that machine's files.
    let mut folders =
        deployment.0.caller.iter().map(|caller| caller.origin.clone()).chain(open::started_from(deployment));
    let is_callers = folders.any(|origin| origin.is_in(&revision.stack.dir));
    // On a server, those of a caller without files are whatever the last deploy has left there.
    let brings_none = site.surroundings.errand.as_ref().is_some_and(|errand| errand.caller.is_none());
    !brings_none && (site.repository.is_local() || is_callers)
}

/// Tells whether every file could be read.
fn reread_mounted(site: &Site, revision: &Revision, secrets: &Secrets, entry: &mut Entry) -> bool {
    let name = entry.name.clone();
    let is_process = site.runs_as_process(&entry.service);
    let mut has_read_all = true;
    // A restart must work when the files are gone.
    let mut read = |path: &Path| {
        let warn = |error: crate::Error| {
            site.reporter.warn(error.context(&name).with_hint("it keeps the content that it has"))
        };
        // A pipe has given its content once, and would wait for a writer.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return None;
        }
        let content = read_mounted(path).map_err(warn).ok();
        has_read_all &= content.is_some();
        content
    };
    for (key, fingerprint) in &mut entry.secrets {
        if let Some(value) = revision.stack.secrets.get(key).and_then(|secret| read(secret.file.as_ref()?)) {
            *fingerprint = secrets.add(&crate::config::copies::secret_in(&revision.stack, is_process, value));
        }
    }
    for file in &mut entry.files {
        if let (Content::Bytes(content), Some(path)) = (&mut file.content, &file.origin)
            && let Some(present) = read(path)
        {
            let is_shown = site.target(entry.service.target_name()).is_ok_and(|it| it.placement.capabilities.registry);
            file.holds_secret |= is_shown && **content != *present && *site.masker.bytes(&present) != *present;
            *content = present.into();
        }
    }
    has_read_all
}

/// Bound files may be code, so what a rollback has left behind is only taken once it has been edited `since`.
fn reread_bound(scans: &mut Scans, since: Option<Timestamp>, entry: &mut Entry) {
    for Kept { path, id, .. } in entry.code.iter_mut().flat_map(|code| &mut code.bound) {
        if let Some(scan) = scans.get(path, Some(BOUND)).filter(|scan| Some(scan.changed) > since) {
            *id = scan.id();
        }
    }
}

//! The one rule for which volumes are deleted, and what holds data or writes to it.
//!
//! A volume goes only if the loaded files declare it, a service that is taken down uses it, no other service does,
//! and it isn't external.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::origin::{Caller, Files};
use super::pin::parcels::STANDIN_PREFIX;
use super::volume_names::{Use, uses, uses_in};
use super::{Deployment, DownOptions, Kept, TakenDown};
use crate::drive::site::Site;
use crate::event::{Resource, Verb};
use crate::model::{Map, Mount};
use crate::operator::target::Target;
use crate::operator::target::anonymous_data;
use crate::operator::{AnonymousVolume, Removal};
use crate::plan::snapshot::Snapshot;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::{Error, ErrorKind, Result};

/// One `down --volumes`.
pub(super) struct Deletion<'a> {
    deployment: &'a Deployment,
    /// The services whose volumes are meant.
    services: BTreeSet<String>,
    /// What the files' active services use.
    declared: Vec<Use>,
    /// The secrets that the files declare. Without files, all are meant.
    secrets: Option<BTreeSet<String>>,
    last: Option<Arc<Revision>>,
    /// The latest first.
    history: Vec<Arc<Revision>>,
}

impl<'a> Deletion<'a> {
    /// It refuses files that don't load. Without any files, the last revision stands for them.
    pub async fn new(deployment: &'a Deployment, state: &DeploymentState, options: &DownOptions) -> Result<Self> {
        let refuse = |error: Error| {
            let hint = format!(
                "no volume is deleted without files that load: mend them, or add `-p {}` to this command and run it \
                 in a folder that has none, without `-c` or `-f`",
                deployment.project()
            );
            error.with_kind(ErrorKind::Config).with_hint(hint)
        };
        let last = deployment
            .site()
            .despite_state(deployment.site().repository.revision(state.last_revision()).await)?
            .flatten();
        let mut secrets = None;
        let (mut services, declared): (BTreeSet<String>, Vec<Use>) = match &deployment.0.caller {
            Some(Caller { files: Files::Broken { error, .. }, .. }) => return Err(refuse(error.clone())),
            Some(Caller { files: Files::Loaded(loaded), .. }) => {
                let stack = loaded.resolve(&deployment.site().placements(), &Map::new()).map_err(refuse)?.stack;
                secrets = Some(stack.secrets.keys().cloned().collect());
                let declared = stack.services.iter().flat_map(|(name, service)| uses(name, service, &stack.volumes));
                (stack.services.keys().cloned().collect(), declared.collect())
            }
            None => {
                // Orphans and inactive profiles are in the revision, and weren't in its files.
                let is_active = |name: &String| last.as_ref().is_some_and(|last| !last.stack.inactive.contains(name));
                let services = last.iter().flat_map(|last| last.entries.keys().cloned()).filter(is_active);
                // One that stands for a bound folder was never declared, and stays as that would.
                let was_declared =
                    |key: &String| last.as_ref().is_some_and(|last| last.stack.volumes.contains_key(key));
                let declared =
                    uses_in(last.as_deref()).filter(|used| is_active(&used.service) && was_declared(&used.key));
                (services.collect(), declared.collect())
            }
        };
        services.retain(|name| (options.services.is_empty() && !options.is_exact) || options.services.contains(name));
        let history = deployment.site().repository.kept_revisions(state).await?;
        Ok(Self { deployment, services, declared, secrets, last, history })
    }

    pub fn services(&self) -> &BTreeSet<String> {
        &self.services
    }

    /// Those of its services that have a volume which may be deleted.
    pub async fn holders(&self) -> Result<BTreeSet<String>> {
        let existing = self.deployment.site().existing_data().await?;
        let named = self.meant().filter(|used| !used.volume.external).map(|used| &used.service);
        let anonymous = self.services.iter().filter(|name| existing.contains(&anonymous_data(name)));
        Ok(named.chain(anonymous).cloned().collect())
    }

    /// Whether the generated secret of this name goes: the files declare it, and nothing that stays may need it.
    pub fn takes_secret(&self, name: &str) -> bool {
        let needs_it = |entry: &Arc<Entry>| {
            let has_data = entry.service.volumes.iter().any(Mount::is_writable_bind);
            entry.secrets.contains_key(name) && (has_data || !self.services.contains(&entry.name))
        };
        let is_declared = self.secrets.as_ref().is_none_or(|declared| declared.contains(name));
        is_declared && !self.last.iter().flat_map(|last| last.entries.values()).any(needs_it)
    }

    /// Why a volume of the files must stay although they say otherwise: it was last run as another one. Other files
    /// may have said so, or other variables.
    fn claimed_elsewhere(&self, used: &Use, target: &Target) -> Option<Kept> {
        let mut earlier = self.history.iter().flat_map(|revision| uses_in(Some(revision)));
        let other = earlier.find(|other| used.is_same_volume(other, target))?;
        if other.volume.external {
            return Some(Kept::External);
        }
        (other.volume.name != used.volume.name).then_some(Kept::Another)
    }

    pub fn last(&self) -> Option<&Revision> {
        self.last.as_deref()
    }

    fn meant(&self) -> impl Iterator<Item = &Use> {
        self.declared.iter().filter(|used| self.services.contains(&used.service))
    }

    /// Why a volume that is meant must stay, while the services that are `left` do, with their units in `snapshot`.
    fn why_kept(&self, used: &Use, target: &Target, snapshot: &Snapshot, left: &BTreeSet<String>) -> Option<Kept> {
        if used.volume.external {
            return Some(Kept::External);
        }
        if used.volume.labels.contains_key(crate::operator::STANDS_FOR_PATH) {
            return Some(Kept::Bound);
        }
        let staying = Vec::from_iter(uses_in(self.last()).filter(|other| left.contains(&other.service)));
        let unnamed = self.declared.iter().filter(|other| !self.services.contains(&other.service));
        let user = unnamed.chain(&staying).find(|other| used.is_same_volume(other, target)).map(|other| &other.service);
        let mut entries = self.last.iter().flat_map(|last| last.entries.values());
        let binder = entries.find(|it| left.contains(&it.name) && target.is_bound_by(&used.key, &it.service));
        let writers =
            snapshot.units().filter(|it| it.target == used.target && it.unit.volumes.contains(&used.volume.name));
        let writer = writers.map(|seen| &seen.unit.identity.service).find(|service| left.contains(*service));
        let holder = user.or(binder.map(|entry| &entry.name)).or(writer).cloned();
        holder.map(Kept::UsedBy).or_else(|| self.claimed_elsewhere(used, target))
    }

    /// Deletes the volumes that may go, and notes the others. `rest` has the units that stay.
    pub async fn carry_out(&self, rest: &Snapshot, report: &mut TakenDown) -> Result<()> {
        let left = BTreeSet::from_iter(report.left.clone());
        let mut errors = vec![];
        // Why a volume of this key stays, should one turn out to be there.
        let mut reasons = BTreeMap::new();
        for used in self.meant() {
            let target = self.deployment.site().target(&used.target)?;
            let kept = self.why_kept(used, target, rest, &left);
            if kept == Some(Kept::Bound) {
                reasons.insert(&used.key, Kept::Bound);
            } else if let Some(reason) = kept {
                report.kept_volumes.insert(used.key.clone(), reason);
            } else {
                match target.delete_volume(&used.key, &used.volume).await {
                    Ok(Removal::Deleted) => {
                        self.deployment.site().reporter.done(Resource::Volume, &used.volume.name, Verb::Remove);
                        report.deleted_volumes.push(used.key.clone());
                    }
                    Ok(Removal::Foreign) => drop(report.kept_volumes.insert(used.key.clone(), Kept::Foreign)),
                    Ok(Removal::InUse) => drop(report.kept_volumes.insert(used.key.clone(), Kept::InUse)),
                    Ok(Removal::Elsewhere) => drop(report.kept_volumes.insert(used.key.clone(), Kept::Another)),
                    Ok(Removal::Absent) => _ = reasons.insert(&used.key, Kept::Another),
                    Err(error) if error.kind() == ErrorKind::Unsupported => {
                        _ = reasons.insert(&used.key, Kept::Inseparable)
                    }
                    Err(error) => errors.push(error),
                }
            }
        }
        for (place, target) in self.deployment.site().targets.iter() {
            for volume in target.operator.anonymous_volumes().await? {
                let is_meant = volume.service.as_ref().is_some_and(|service| self.services.contains(service));
                if is_meant && target.operator.remove_anonymous_volume(&volume.name).await? {
                    report.deleted_volumes.push(label(&volume));
                } else {
                    let reason = match (is_meant, &volume.service) {
                        (true, _) => Kept::InUse,
                        (false, Some(_)) => Kept::Unnamed,
                        (false, None) => Kept::Ownerless,
                    };
                    report.kept_volumes.insert(label(&volume), reason);
                }
            }
            for key in target.volume_keys().await? {
                // A service that has moved to another target has left one of the same key behind.
                let is_here = self.declared.iter().any(|used| used.key == key && used.target == *place);
                if !is_here && report.deleted_volumes.contains(&key) {
                    let label = format!("{key} (on {})", self.deployment.site().target_label(place));
                    report.kept_volumes.insert(label, Kept::Another);
                    continue;
                }
                let reason =
                    if report.deleted_volumes.contains(&key) { Some(Kept::Another) } else { reasons.remove(&key) };
                let stands_in = |revision: &Arc<Revision>| {
                    !revision.stack.volumes.contains_key(&key) && uses_in(Some(revision)).any(|used| used.key == key)
                };
                let is_bound = key.starts_with(STANDIN_PREFIX) && self.history.iter().any(stands_in);
                report.kept_volumes.entry(key).or_insert(reason.unwrap_or(if is_bound {
                    Kept::Bound
                } else {
                    Kept::Unnamed
                }));
            }
        }
        // Another set of files may have had an external volume, whose password must stay too.
        for used in uses_in(self.last()).filter(|used| used.volume.external && !self.services.contains(&used.service)) {
            let name = if report.deleted_volumes.contains(&used.key) { used.volume.name } else { used.key };
            report.kept_volumes.entry(name).or_insert(Kept::External);
        }
        report.deleted_volumes.sort();
        Error::all(errors).map_err(|error| {
            error.with_details(report.deleted_volumes.iter().map(|key| format!("deleted the volume {key}")))
        })
    }

    /// For a dry run: tells of the volumes that would go, if the services that are `left` stay.
    pub async fn foretell(&self, snapshot: &Snapshot, left: &BTreeSet<String>) -> Result<()> {
        let site = self.deployment.site();
        let mut told = BTreeSet::new();
        for used in self.meant() {
            let target = site.target(&used.target)?;
            let goes = self.why_kept(used, target, snapshot, left).is_none();
            if goes && target.volume_keys().await?.contains(&used.key) && told.insert(&used.volume.name) {
                site.reporter.done(Resource::Volume, &used.volume.name, Verb::Remove);
            }
        }
        let existing = site.existing_data().await?;
        for name in &self.services {
            let is_mounted = snapshot.members(name).any(|seen| !seen.unit.anonymous_volumes.is_empty());
            if is_mounted || existing.contains(&anonymous_data(name)) {
                site.reporter.note(format!("The anonymous volumes of {name} would be deleted."));
            }
        }
        Ok(())
    }

    /// Whether every volume that the target may hold is to go.
    pub async fn takes_all_of(&self, target: &str, report: &TakenDown) -> Result<bool> {
        let goes = |key: &String| {
            self.meant().any(|used| used.target == target && used.key == *key && !used.volume.external)
                && report.kept_volumes.get(key).is_none_or(|kept| *kept == Kept::Inseparable)
        };
        let mut held = self.deployment.site().target(target)?.volume_keys().await?;
        // An operator need not list its volumes, and then only the history tells of them.
        if held.is_empty() && report.deleted_volumes.is_empty() {
            for revision in &self.history {
                let own = uses_in(Some(revision)).filter(|used| used.target == target && !used.volume.external);
                held.extend(own.map(|used| used.key));
            }
        }
        Ok(held.iter().all(goes))
    }

    /// Corrects the report for the volumes that an operator's teardown has deleted.
    pub async fn confirm(&self, report: &mut TakenDown) -> Result<()> {
        for used in self.meant() {
            if report.kept_volumes.get(&used.key) == Some(&Kept::Inseparable)
                && !self.deployment.site().target(&used.target)?.volume_keys().await?.contains(&used.key)
            {
                report.kept_volumes.remove(&used.key);
                report.deleted_volumes.push(used.key.clone());
            }
        }
        Ok(())
    }
}

/// Leaves the anonymous volumes that `services` have had to the user, as Compose does with those of a removed container.
pub(super) async fn abandon_anonymous(site: &Site, services: &BTreeSet<String>) -> Result<()> {
    for target in site.targets.values().filter(|_| !services.is_empty()) {
        for name in anonymous_of(target, services).await? {
            target.operator.abandon_anonymous_volume(&name).await?;
        }
    }
    Ok(())
}

/// The names of the anonymous volumes that `services` have had on `target`, and that no unit has now.
pub(super) async fn anonymous_of(target: &Target, services: &BTreeSet<String>) -> Result<BTreeSet<String>> {
    let volumes = target.operator.anonymous_volumes().await?.into_iter();
    Ok(volumes
        .filter(|it| it.service.as_ref().is_some_and(|owner| services.contains(owner)))
        .map(|it| it.name)
        .collect())
}

fn label(volume: &AnonymousVolume) -> String {
    match &volume.service {
        Some(service) => format!("{} (anonymous, of {service})", volume.name),
        None => format!("{} (anonymous)", volume.name),
    }
}

//! Whose deployment this is, and which of its services a caller's files stand for.
//!
//! Two folders of one name give one project name, and so do two sets of files in one folder. Neither may change
//! what the other started.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::Deployment;
use super::observer::Snapshot;
use super::revision::Revision;
use super::state::Intent;
use crate::config::{Loaded, Naming};
use crate::operator::Origin;
use crate::{Error, ErrorKind, Result};

/// The files that a deployment was opened from.
pub(super) struct Caller {
    pub origin: Origin,
    pub naming: Naming,
    pub files: Files,
}

pub(super) enum Files {
    Loaded(Arc<Loaded>),
    Broken {
        error: Error,
        /// The user named none, so they are whatever the folder holds.
        are_default: bool,
    },
}

impl Caller {
    pub fn of(loaded: &Arc<Loaded>) -> Self {
        Self { origin: loaded.origin.clone(), naming: loaded.naming, files: Files::Loaded(loaded.clone()) }
    }

    /// Whether its files are the set that `other` has. A `name` makes them so in any checkout.
    pub fn has_files_of(&self, other: &Origin) -> bool {
        let is_same_place = self.naming.by_files || other.is_in(&self.origin.dir);
        is_same_place && !other.files.is_empty() && other.files == self.origin.files
    }

    /// Whether its files stand for all that came from `origin`, also for what they no longer declare.
    fn stands_for(&self, origin: &Origin) -> bool {
        match &self.files {
            Files::Loaded(_) => self.has_files_of(origin),
            Files::Broken { are_default, .. } => {
                // A stack must stay stoppable from its folder when its files are gone, or were never recorded.
                let is_unknown = self.origin.files.is_empty() || origin.files.is_empty();
                self.has_files_of(origin) || (*are_default && is_unknown && origin.is_in(&self.origin.dir))
            }
        }
    }
}

/// All that tells where a deployment's services came from.
#[derive(Clone, Copy)]
pub(super) struct Provenance<'a> {
    pub intent: &'a Intent,
    pub revision: Option<&'a Revision>,
    pub snapshot: &'a Snapshot,
}

impl Provenance<'_> {
    /// The origin of the files that last declared `service`. It has no files if those aren't known.
    pub fn of(&self, service: &str) -> Origin {
        let is_recorded = self.revision.is_some_and(|revision| revision.entries.contains_key(service));
        let at_backend = self.snapshot.all_of(service).iter().find_map(|seen| seen.unit.origin.as_ref());
        let known = self.intent.orphans.get(service).or(at_backend.filter(|_| !is_recorded));
        let unknown =
            || Origin { dir: self.revision.map(|it| it.stack.dir.clone()).unwrap_or_default(), ..Origin::default() };
        known.or(self.intent.origin.as_ref()).cloned().unwrap_or_else(unknown)
    }

    /// Whether anything of `service` is deployed.
    pub fn exists(&self, service: &str) -> bool {
        self.snapshot.has_members(service) || self.is_only_scheduled(service)
    }

    /// Whether `service` has schedules and no instances, as an `external` database with a nightly backup has.
    pub fn is_only_scheduled(&self, service: &str) -> bool {
        let Some(entry) = self.revision.and_then(|revision| revision.entries.get(service)) else { return false };
        let has_schedule = entry.service.octocompose.actions.values().any(|action| action.schedule.is_some());
        entry.replicas() == 0 && has_schedule && !self.intent.removed.contains(service)
    }
}

impl Deployment {
    /// Refuses a caller in another folder than the one that the deployment was started from, unless they have named
    /// the project. Every method that changes something begins with this.
    pub async fn check_origin(&self) -> Result<()> {
        match self.unproven_caller() {
            Some(_) => self.check_origin_in(&self.intent().await).await,
            None => Ok(()),
        }
    }

    /// The caller, unless the user has said which project is meant.
    fn unproven_caller(&self) -> Option<&Caller> {
        self.0.caller.as_ref().filter(|caller| !caller.naming.by_user)
    }

    /// As [`Deployment::check_origin`], with the intent already read. A damaged one leaves the other evidence.
    pub(super) async fn check_origin_in(&self, intent: &Result<Intent>) -> Result<()> {
        let Some(caller) = self.unproven_caller() else { return Ok(()) };
        let is_here = |origin: &Origin| origin.is_in(&caller.origin.dir);
        let own_start = self.started_from();
        // A colleague or CI has the same stack in another folder. Only one's own second folder is suspect.
        if caller.naming.by_files && own_start.as_ref().is_none_or(is_here) {
            return Ok(());
        }
        let mut origins = match intent {
            Ok(intent) => self.origins(intent).await?,
            Err(error) if error.kind() == ErrorKind::State => self.origins(&Intent::default()).await?,
            Err(error) => return Err(error.clone()),
        };
        if origins.is_empty() {
            origins.extend(own_start);
        }
        let Some(other) = origins.first() else { return Ok(()) };
        if origins.iter().any(is_here) || self.holds_nothing().await? {
            return Ok(());
        }
        let name = self.project();
        Err(Error::usage(format!("the project {name} was started from another folder, {}", other.dir.display())).with_hint(
            format!("if this is another stack, give it a name of its own with -p or `name`; if it is that one, add `-p {name}`"),
        ))
    }

    /// Where it was started from. Without a history of what runs, the units themselves tell.
    async fn origins(&self, intent: &Intent) -> Result<Vec<Origin>> {
        if intent.current.is_none() {
            let at_backend: Vec<_> =
                self.snapshot().await?.units().filter_map(|seen| seen.unit.origin.clone()).collect();
            if !at_backend.is_empty() {
                return Ok(at_backend);
            }
        }
        if let Some(origin) = &intent.origin {
            return Ok(vec![origin.clone()]);
        }
        let last = self.last_revision(intent).await.ok().flatten();
        Ok(Vec::from_iter(last.map(|last| Origin { dir: last.stack.dir.clone(), ..Origin::default() })))
    }

    /// Whether nothing is left that another stack of this name could harm.
    async fn holds_nothing(&self) -> Result<bool> {
        let (snapshot, data, secrets) = futures::try_join!(self.snapshot(), self.existing_data(), self.open_secrets())?;
        Ok(snapshot.services.is_empty() && data.is_empty() && !secrets.holds_originals())
    }

    /// Splits `services` into those that `stop`, `restart`, `down` and `rollback` may touch unnamed, and the orphans.
    pub(super) fn split_orphans(
        &self,
        services: Vec<String>,
        provenance: Provenance<'_>,
    ) -> (Vec<String>, Vec<String>) {
        let Some(caller) = &self.0.caller else { return (services, vec![]) };
        // As for `start`, a service that these files disable is not theirs.
        let enabled = LazyCell::new(|| match &caller.files {
            Files::Loaded(loaded) => loaded.enabled_services(&self.placements()),
            Files::Broken { .. } => BTreeSet::new(),
        });
        services.into_iter().partition(|name| caller.stands_for(&provenance.of(name)) || enabled.contains(name))
    }

    /// Those of `services` that a command which names none may touch. It warns of the running ones that it leaves.
    pub(super) fn covered(&self, services: Vec<String>, provenance: Provenance<'_>) -> Result<Vec<String>> {
        let (covered, mut left) = self.split_orphans(services, provenance);
        left.retain(|name| provenance.exists(name));
        if let Some(Caller { files: Files::Broken { error, .. }, .. }) = &self.0.caller
            && covered.is_empty()
            && !left.is_empty()
        {
            let hint = "mend the files, or name the services: what runs was started from other files";
            return Err(error.clone().with_hint(hint));
        }
        self.warn_of_orphans(&left, "give the files that they came from, or name them");
        Ok(covered)
    }

    /// Whether a variable of the caller's, such as `COMPOSE_IGNORE_ORPHANS`, is set to true.
    fn is_switched_on(&self, variable: &str) -> bool {
        matches!(&self.0.caller, Some(Caller { files: Files::Loaded(loaded), .. }) if loaded.is_switched_on(variable))
    }

    /// Whether `start` or `down` removes the orphans, given whether its options ask for that.
    pub(super) fn removes_orphans(&self, is_asked: bool) -> bool {
        is_asked || self.is_switched_on("COMPOSE_REMOVE_ORPHANS")
    }

    pub(super) fn warn_of_orphans(&self, orphans: &[String], hint: &str) {
        if !orphans.is_empty() && !self.is_switched_on("COMPOSE_IGNORE_ORPHANS") {
            let message =
                format!("these files don't declare or enable {}; orphans are left as they are", orphans.join(", "));
            self.reporter().warn(Error::config(message).with_hint(hint));
        }
    }
}

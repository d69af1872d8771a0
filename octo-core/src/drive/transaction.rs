//! Keeps a [`World`] and the store in step. It writes only while it has the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;

use super::runner::Runner;
use super::site::Site;
use crate::plan::snapshot::Seen;
use crate::plan::world::World;
use crate::revision::Revision;
use crate::state::DeploymentState;
use crate::state::lock::Holder;
use crate::state::secrets::Secrets;
use crate::store::Lock;
use crate::{Error, ErrorKind, Result, files};

/// A file that is given up so that a `stop` can be recorded on a full disk.
const RESERVE: &str = "reserve";

pub(crate) struct Transaction {
    site: Arc<Site>,
    pub holder: Holder,
    /// How long to wait for another command's lock, if that was asked for.
    pub patience: Option<Duration>,
    /// The holder brings a version of its own, from files.
    pub has_files: bool,
    lock: Option<Box<dyn Lock>>,
    /// The state as it is in the store. An error if it can't be read, so that it is never overwritten.
    stored: Result<DeploymentState>,
    secrets: Option<Arc<Secrets>>,
    /// By revision.
    runners: BTreeMap<u32, Runner>,
}

impl Transaction {
    pub fn new(site: &Arc<Site>, holder: Holder) -> Self {
        let stored = Ok(DeploymentState::default());
        Self {
            site: site.clone(),
            holder,
            patience: None,
            has_files: false,
            lock: None,
            stored,
            secrets: None,
            runners: BTreeMap::new(),
        }
    }

    pub fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    pub async fn lock(&mut self) -> Result<()> {
        self.lock = Some(self.site.lock(&self.holder, self.patience).await?);
        super::relocate::relocate(&self.site, &self.holder, self.has_files).await
    }

    pub async fn unlock(&mut self) {
        if let Some(lock) = self.lock.take() {
            lock.release().await;
        }
    }

    /// Returns if the lock is lost, as a lease is that can't be renewed.
    pub async fn lost(&self) -> Error {
        match &self.lock {
            Some(lock) => lock.lost().await,
            None => std::future::pending().await,
        }
        Error::unavailable("the lock could not be kept").with_hint("run the command again once the backend answers")
    }

    pub fn check_lock(&self) -> Result<()> {
        self.lost().now_or_never().map_or(Ok(()), Err)
    }

    /// The stored state, or why it can't be read.
    pub fn stored(&self) -> Result<&DeploymentState> {
        self.stored.as_ref().map_err(Error::clone)
    }

    /// Reads the state into `world`. Tells whether it is another than was last read or written here.
    ///
    /// If it can't be read, `world` stays as it was, so that this passes for no `down`.
    pub async fn read(&mut self, world: &mut World) -> bool {
        let read = self.site.repository.state().await;
        if read == self.stored && read.as_ref().is_ok_and(|state| *state == world.state) {
            return false;
        }
        if let Ok(state) = &read {
            // A history that was begun anew uses the numbers again.
            let began = |state: &DeploymentState, number: u32| state.summary(number).map(|summary| summary.time);
            world.revisions.retain(|number, _| began(state, *number) == began(&world.state, *number));
            world.unsaved.clear();
            world.state = state.clone();
        }
        self.stored = read;
        self.secrets = None;
        self.runners.clear();
        true
    }

    /// Reads the revisions that the state names, and the others too if a unit belongs to none of those.
    pub async fn read_revisions(&self, world: &mut World) -> Result<()> {
        let repository = &self.site.repository;
        let proven = world.state.goal.services.values().filter_map(|service| service.proven);
        let named: BTreeSet<u32> = proven.chain(world.state.last_revision()).collect();
        let good = world.state.receipts.values().filter_map(|receipts| receipts.good_in);
        let good = BTreeSet::from_iter(good.filter(|number| world.state.summary(*number).is_some()));
        for number in (&named | &good).into_iter().rev() {
            // After `down` nothing depends on any of them.
            let is_needed = named.contains(&number) && world.state.goal.revision.is_some();
            if !world.revisions.contains_key(&number) {
                match repository.revision(Some(number)).await {
                    Ok(revision) => world.revisions.extend(revision.map(|revision| (number, revision))),
                    Err(error) if error.kind() == ErrorKind::State && !is_needed => {}
                    Err(error) => return Err(error),
                }
            }
        }
        let is_unknown =
            |seen: &Seen| seen.unit.identity.role.is_member() && !seen.unit.foreign && world.owner(seen).is_none();
        if world.snapshot.units().any(is_unknown) {
            for revision in repository.kept_revisions(&world.state).await? {
                world.revisions.entry(revision.number).or_insert(revision);
            }
        }
        Ok(())
    }

    pub async fn secrets(&mut self) -> Result<Arc<Secrets>> {
        if let Some(secrets) = &self.secrets {
            return Ok(secrets.clone());
        }
        let secrets = Arc::new(self.site.open_secrets().await?);
        Ok(self.secrets.insert(secrets).clone())
    }

    pub async fn runner(&mut self, revision: &Arc<Revision>) -> Result<Runner> {
        if let Some(runner) = self.runners.get(&revision.number).filter(|it| Arc::ptr_eq(&it.revision, revision)) {
            return Ok(runner.clone());
        }
        let secrets = self.secrets().await?;
        let runner = Runner::new(&self.site, revision.clone(), secrets);
        // Its logs, hooks and checks may print any variable of a service.
        runner.secrets.teach_masker(revision);
        self.runners.insert(revision.number, runner.clone());
        Ok(runner)
    }

    /// Stores what has changed. Revisions and secrets come first, since the state refers to them.
    pub async fn save(&mut self, world: &mut World) -> Result<()> {
        self.stored()?;
        self.check_lock()?;
        let site = self.site.clone();
        while let Some(number) = world.unsaved.first().copied() {
            let revision = world.revisions[&number].clone();
            let secrets = self.secrets().await?;
            sign(&site, &mut world.state, number);
            secrets.retain(&revision, &world.state);
            futures::try_join!(
                site.save_secrets(&secrets),
                site.repository.save_revision(&revision, &mut world.state)
            )?;
            world.unsaved.remove(&number);
        }
        let stored = self.stored()?;
        if *stored == world.state {
            return Ok(());
        }
        let mut saved = site.repository.save_state(&world.state, stored).await;
        if saved.is_err() && site.dir.join(RESERVE).exists() {
            files::remove(&site.dir.join(RESERVE))?;
            saved = site.repository.save_state(&world.state, stored).await;
        }
        saved.map(|()| self.stored = Ok(world.state.clone()))
    }

    /// Sets aside the room that recording one more change of the state takes.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let path = self.site.dir.join(RESERVE);
        if !self.site.repository.is_local() || path.metadata().is_ok_and(|file| file.len() >= bytes as u64) {
            return Ok(());
        }
        files::replace(&path, &vec![0; bytes], false)
    }
}

/// Records who makes a revision. One that only goes back has the commit of the revision that it repeats.
fn sign(site: &Site, state: &mut DeploymentState, number: u32) {
    let Some(fingerprint) = state.summary(number).map(|summary| summary.fingerprint.clone()) else { return };
    let original = state.revisions.iter().find(|summary| summary.fingerprint == fingerprint);
    let commit = original.and_then(|summary| summary.commit.clone());
    if let Some(summary) = state.summary_mut(number).filter(|summary| summary.author.is_none()) {
        summary.author = Some(site.author());
        summary.commit = summary.commit.take().or(commit);
    }
}

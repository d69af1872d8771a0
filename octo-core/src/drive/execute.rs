//! Runs steps and probes as tasks, so that none holds up the driver or another.

use std::sync::{Arc, Mutex};

use tokio::task::{AbortHandle, JoinError, JoinSet};

use super::archive::Archive;
use super::effects::Effects;
use super::front::FrontClient;
use super::health;
use super::helpers::{Helpers, Launcher};
use super::ports::Allocator;
use super::site::Site;
use super::steps::{self, StepContext, Version};
use super::transaction::Transaction;
use crate::model::Map;
use crate::operator::Identity;
use crate::plan::progress::{ServiceProgress, Trial};
use crate::plan::step::{Probe, Step};
use crate::plan::world::World;
use crate::revision::unknown_service;
use crate::state::goal::ChangeKind;
use crate::state::history::Outcome;
use crate::state::repository::unless_damaged;
use crate::{Error, Result, Timestamp, locked};

/// A task that has ended.
pub(super) enum Done {
    Step { service: String, step: Step, result: Result<()> },
    Probe { probe: Probe, result: Result<()> },
}

/// Dropping it cuts its steps short, as a kill would.
pub(super) struct Executor {
    site: Arc<Site>,
    helpers: Helpers,
    archive: Arc<Archive>,
    tasks: JoinSet<Done>,
    /// By service and unit.
    probes: Map<Map<AbortHandle>>,
    /// Why each unit's probe last failed.
    complaints: Arc<Mutex<Map<String>>>,
    ports: Allocator,
    created: Timestamp,
}

impl Executor {
    pub fn new(site: &Arc<Site>, launcher: Arc<dyn Launcher>) -> Self {
        Self {
            site: site.clone(),
            helpers: Helpers::new(site, launcher),
            archive: Arc::new(Archive::new(site)),
            tasks: JoinSet::new(),
            probes: Map::new(),
            complaints: Arc::default(),
            ports: Allocator::default(),
            created: Timestamp::now(),
        }
    }

    pub async fn launch(&mut self, transaction: &mut Transaction, world: &World, service: &str, mut step: Step) {
        tracing::debug!(service, step = ?world.wanted().and_then(|it| step.operation(it, service)).map(|it| it.kind), "launch");
        if let Err(error) = self.choose_ports(world, &mut step) {
            return self.refuse(service, step, error);
        }
        let unit = match &step {
            Step::Stop(seen) | Step::Remove(seen) | Step::Admit { unit: seen, .. } => Some(seen),
            Step::Start(start) => start.existing.as_ref(),
            _ => None,
        };
        let owner = match unit.and_then(|seen| world.owner(seen)) {
            // Damaged secrets must not keep a unit from being stopped.
            Some((revision, entry)) => match unless_damaged(transaction.runner(revision).await.map(Some)) {
                Ok(runner) => runner.map(|runner| Version { runner, entry: entry.clone() }),
                Err(error) => return self.refuse(service, step, error),
            },
            None => None,
        };
        if let Step::Stop(seen) = &step {
            self.ports.release(seen);
        }
        let context = StepContext {
            service: service.to_owned(),
            site: self.site.clone(),
            front: FrontClient {
                helpers: self.helpers.clone(),
                service: service.to_owned(),
                held: world.routing.get(service).map(|routing| routing.front.clone()),
            },
            archive: self.archive.clone(),
            wanted: wanted_version(transaction, world, service).await,
            owner,
            kill: world.orders.kill,
            grace: world.orders.grace,
            renews_volumes: world.orders.renews_volumes.contains(service),
            keeps_binds: world.orders.in_place.contains_key(service) || world.state.goal.service(service).binds_live,
            present: world.orders.in_place.get(service).cloned().flatten(),
            has_reread: world.entry(service).is_some_and(|entry| world.state.goal.has_reread(entry)),
            making_since: self.making_since(world, service),
        };
        let effects = Effects::of(&self.site, world, &step);
        self.tasks.spawn(async move {
            // Only calls to a backend take turns. A step may wait for another service.
            let _turn = if effects.is_some() { context.site.surroundings.turn().await } else { None };
            effects.iter().for_each(|effects| effects.begin(&context.site));
            let result = steps::perform(&context, &step).await;
            effects.iter().filter(|_| result.is_ok()).for_each(|effects| effects.end(&context.site));
            Done::Step { service: context.service, step, result }
        });
    }

    fn making_since(&self, world: &World, service: &str) -> Option<Timestamp> {
        let change = world.change()?;
        let has_job = || change.services.iter().any(|name| world.entry(name).is_some_and(|entry| entry.is_job()));
        if !(change.kind == ChangeKind::Update || (change.kind == ChangeKind::Restart && has_job())) {
            return None;
        }
        // The first replica of a new version settles its code for the others.
        let new = world.entry(service).filter(|entry| !world.is_version_proven(entry));
        if new.is_some_and(|entry| {
            world.snapshot.members(service).any(|seen| seen.is_of(entry) && !seen.unit.has_ended())
        }) {
            return None;
        }
        // An earlier command may have run the jobs. A control loop that goes on with that is itself far older.
        let summary = world.state.summary(world.state.goal.revision?).filter(|it| it.outcome == Outcome::Unfinished);
        let own = world.orders.scope.is_some().then_some(self.created);
        summary.map(|summary| summary.time).into_iter().chain(own).min()
    }

    fn choose_ports(&mut self, world: &World, step: &mut Step) -> Result<()> {
        let Step::Start(start) = step else { return Ok(()) };
        let Some(entry) = world.entry(&start.identity.service) else { return Ok(()) };
        let placement = &self.site.target(entry.target())?.placement;
        self.ports.choose(start, entry, placement, &world.snapshot).map_err(|error| error.context(&entry.name))
    }

    /// Has a step end with `error`, without running it.
    pub fn refuse(&mut self, service: &str, step: Step, error: Error) {
        self.tasks.spawn(std::future::ready(Done::Step { service: service.to_owned(), step, result: Err(error) }));
    }

    pub async fn probe(&mut self, transaction: &mut Transaction, world: &World, probe: Probe) {
        let Identity { service, name, .. } = probe.unit.identity.clone();
        let version = wanted_version(transaction, world, &service).await;
        let complaints = self.complaints.clone();
        locked(&complaints).remove(&name);
        let task = self.tasks.spawn(async move {
            let tell = |error: &Error| {
                drop(locked(&complaints).insert(probe.unit.identity.name.clone(), error.message().into()))
            };
            let result = match version {
                Ok(Version { runner, entry }) => health::prove(&runner, &entry, &probe, &tell).await,
                Err(error) => Err(error),
            };
            Done::Probe { probe, result }
        });
        if let Some(earlier) = self.probes.entry(service).or_default().insert(name, task) {
            earlier.abort();
        }
    }

    /// Ends the service's probes that its `progress` no longer waits for.
    pub fn prune_probes(&mut self, service: &str, progress: &ServiceProgress) {
        let Some(probes) = self.probes.get_mut(service) else { return };
        let is_over = |unit: &String, _: &mut AbortHandle| !progress.trials.get(unit).is_some_and(Trial::is_probing);
        probes.extract_if(.., is_over).for_each(|(_, task)| task.abort());
    }

    pub fn end_probes(&mut self) {
        std::mem::take(&mut self.probes).values().flat_map(Map::values).for_each(AbortHandle::abort);
    }

    pub fn complaint(&self, unit: &str) -> Option<String> {
        locked(&self.complaints).get(unit).cloned()
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Waits for a task to end. Safe to cancel.
    pub async fn next(&mut self) -> Done {
        while let Some(joined) = self.tasks.join_next().await {
            if let Some(done) = unless_aborted(joined) {
                return done;
            }
        }
        std::future::pending().await
    }

    /// The tasks that have ended by now.
    pub fn ended(&mut self) -> Vec<Done> {
        std::iter::from_fn(|| self.tasks.try_join_next()).filter_map(unless_aborted).collect()
    }

    /// Closes what belongs to one holding of the lock.
    pub async fn settle(&mut self) {
        self.archive.finish().await;
        self.archive = Arc::new(Archive::new(&self.site));
        self.ports = Allocator::default();
    }

    /// Cuts all tasks short, and returns once none can have a further effect.
    pub async fn shut_down(&mut self) {
        self.tasks.shutdown().await;
        self.settle().await;
    }
}

fn unless_aborted(joined: Result<Done, JoinError>) -> Option<Done> {
    match joined {
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        joined => joined.ok(),
    }
}

async fn wanted_version(transaction: &mut Transaction, world: &World, service: &str) -> Result<Version> {
    let revision = world.wanted().ok_or_else(|| unknown_service(service, []))?;
    let entry = revision.entries.get(service).ok_or_else(|| unknown_service(service, []))?.clone();
    Ok(Version { runner: transaction.runner(revision).await?, entry })
}

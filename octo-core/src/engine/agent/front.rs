//! Tells the fronts which of their replicas are healthy, and where those are that have moved.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::drive::helpers::{Helper, Launcher};
use crate::drive::{admission, front, health};
use crate::engine::Deployment;
use crate::engine::events::run_of;
use crate::engine::tracker::Tracker;
use crate::model::Map;
use crate::operator::front::{Backend, Condition, Edit, Routing, Standing, socket};
use crate::operator::{Health, Instance, State};
use crate::plan::snapshot::{Seen, Snapshot};
use crate::plugin::Ability;
use crate::{Error, Result};

/// How soon this host's front is started again.
const REVIVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct FrontKeeper {
    /// This host's front, where nothing else runs it.
    task: Option<AbortOnDropHandle<()>>,
    revived_at: Option<Instant>,
    /// The run of each unit that was last reached, by name. A relayed route lasts only while it is held here.
    reached: BTreeMap<String, ((String, i128), Backend)>,
}

impl FrontKeeper {
    pub fn is_needed(&self, deployment: &Deployment) -> bool {
        self.task.as_ref().is_some_and(|task| !task.is_finished()) || Routing::is_any_stored(deployment.dir())
    }

    /// Runs this host's front as a task.
    pub fn run(&mut self, deployment: &Deployment) -> Result<()> {
        let site = deployment.site().clone();
        site.surroundings.plugins(Ability::ServeFront)?;
        let serve = async move {
            let served = async { site.surroundings.plugins(Ability::ServeFront)?.serve_front(&site.dir).await };
            served.await.unwrap_or_else(|error| site.reporter.warn(error));
        };
        if self.task.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            self.task = Some(AbortOnDropHandle::new(tokio::spawn(serve)));
        }
        Ok(())
    }

    /// Starts this host's front if it has ports to hold, and doesn't run.
    pub async fn revive(&mut self, deployment: &Deployment) -> Result<()> {
        if self.revived_at.is_some_and(|at| at.elapsed() < REVIVAL) || !Routing::is_any_stored(deployment.dir()) {
            return Ok(());
        }
        self.revived_at = Some(Instant::now());
        if socket(deployment.dir()).is_open().await || deployment.launch(Helper::Front).await? {
            return Ok(());
        }
        self.run(deployment)
    }

    /// Tells each front how its units are in `snapshot`.
    pub async fn report(&mut self, tracker: &Tracker, snapshot: &Snapshot) -> Result<()> {
        let site = tracker.deployment.site();
        let routings = front::observe(site).await.routing;
        self.reached.retain(|unit, _| routings.values().any(|routing| routing.admitted.contains_key(unit)));
        let mut errors = vec![];
        for (service, routing) in &routings {
            // While its backend is lost, everything stays as it was.
            let is_lost = routing.admitted.values().any(|target| snapshot.lost.contains_key(target));
            if !is_lost && routing.condition != Condition::Outdated {
                errors.extend(self.report_on(service, routing, tracker, snapshot).await.err());
            }
        }
        Error::all(errors)
    }

    async fn report_on(&mut self, service: &str, routing: &Routing, tracker: &Tracker, all: &Snapshot) -> Result<()> {
        let site = tracker.deployment.site();
        let entry = tracker.revision.as_ref().and_then(|revision| revision.entries.get(service));
        // One that the look lacks has been removed, or is newer than the look. Either way it is the last choice.
        let mut standings: Map<_> = routing.admitted.keys().map(|unit| (unit.clone(), Standing::Starting)).collect();
        let mut errors = vec![];
        for seen in all.members(service).filter(|seen| routing.admitted.get(seen.name()) == Some(&seen.target)) {
            let Some(instance) = seen.unit.instances.iter().find(|instance| instance.state == State::Running) else {
                // A look may be older than the unit's admission, but is followed by another.
                standings.insert(seen.name().clone(), Standing::Out);
                continue;
            };
            if routing.front.home.is_none() {
                errors.extend(self.follow(routing, tracker, seen, instance).await.err());
            }
            match entry.map(|entry| health::health_of(site, entry, &seen.unit, instance).0) {
                Some(Health::Unhealthy) => standings.insert(seen.name().clone(), Standing::Out),
                Some(Health::Starting) => standings.insert(seen.name().clone(), Standing::Starting),
                _ => standings.remove(seen.name()),
            };
        }
        front::edit(site, &routing.front, service, Edit::Judge(standings)).await?;
        Error::all(errors)
    }

    /// Finds the way to a new run of a unit. A container may have another address each time.
    async fn follow(&mut self, routing: &Routing, tracker: &Tracker, seen: &Seen, instance: &Instance) -> Result<()> {
        let site = tracker.deployment.site();
        let run = (instance.id.clone(), run_of(instance));
        let known = routing.backends.get(seen.name());
        if self.reached.get(seen.name()).is_some_and(|(reached, way)| *reached == run && known == Some(way)) {
            return Ok(());
        }
        let mut backend = known.cloned().unwrap_or_default();
        let mut ports: Vec<_> = backend.routes.iter().map(|(port, _)| port.clone()).collect();
        ports.dedup();
        let ports = if ports.is_empty() { &routing.front.ports } else { &ports };
        backend.routes = admission::reach(site.target(&seen.target)?, &seen.unit.refer_to(instance), ports).await?;
        if known != Some(&backend) {
            let edit = Edit::Reroute(seen.name().clone(), backend.clone());
            front::edit(site, &routing.front, &seen.unit.identity.service, edit).await?;
        }
        self.reached.insert(seen.name().clone(), (run, backend));
        Ok(())
    }
}

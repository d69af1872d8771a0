//! Carries a plan out: every service at once, each waiting only for what it must.

mod exposure;
mod members;
mod ports;
mod ready;
mod steps;
mod tidy;
mod writers;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::exposure::PortWatch;
use super::change::{Change, cancelled};
use super::observer::Snapshot;
use super::plan::{Course, Mode};
use super::revision::Entry;
use super::runner::Runner;
use super::stop::Halt;
use super::{Action, ApplyOptions, Deployment, PlannedService};
use crate::event::Phase;
use crate::model::{Condition, FailureAction, Map};
use crate::{Error, ErrorKind, Result};

/// How far a service has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Waiting,
    Initialised,
    Started,
    Ready,
    Failed,
}

/// Why a rollout ended early.
pub(super) struct Failure {
    pub service: Option<String>,
    pub error: Error,
}

/// What has gone wrong in a rollout.
#[derive(Default)]
struct Troubles {
    /// The first that is a reason to go back.
    failure: Option<Failure>,
    /// Others that the user must hear of.
    ailing: Vec<Error>,
    services: BTreeSet<String>,
}

/// One plan under way.
pub(super) struct Rollout<'a> {
    change: &'a Change,
    deployment: &'a Deployment,
    runner: &'a Runner,
    /// The revision that units of another version belong to.
    previous: Option<&'a Runner>,
    course: &'a Course,
    mode: Mode,
    options: &'a ApplyOptions,
    /// What the plan was made from.
    before: Arc<Snapshot>,
    stages: Map<(Action, watch::Sender<Stage>)>,
    /// The services that one which starts needs ready, and not only started.
    awaited: BTreeSet<&'a str>,
    /// Ends all waiting after a failure. Calls to the backend and steps run to their end.
    abort: CancellationToken,
    /// Handed to replicas behind the front.
    ports: Mutex<BTreeSet<u16>>,
    port_watch: PortWatch<'a>,
}

/// The services that start something, with their entries.
fn starting<'a>(course: &'a Course, runner: &'a Runner) -> impl Iterator<Item = (&'a PlannedService, &'a Entry)> {
    let planned = course.plan.changes().filter(|planned| planned.action != Action::Remove);
    planned.filter_map(|planned| Some((planned, &**runner.revision.entries.get(&planned.name)?)))
}

impl<'a> Rollout<'a> {
    pub fn new(
        change: &'a Change,
        runner: &'a Runner,
        previous: Option<&'a Runner>,
        course: &'a Course,
        mode: Mode,
        options: &'a ApplyOptions,
        before: Arc<Snapshot>,
    ) -> Self {
        let stages = course
            .plan
            .services
            .iter()
            .map(|planned| (planned.name.clone(), (planned.action, watch::Sender::new(Stage::Waiting))));
        let ports = Mutex::new(before.units().flat_map(|seen| seen.unit.identity.listen.values().copied()).collect());
        let dependencies = starting(course, runner).flat_map(|(_, entry)| &entry.service.depends_on);
        let awaited = dependencies.filter(|(_, on)| on.condition.unwrap_or_default() != Condition::Started);
        let (deployment, abort) = (&change.deployment, CancellationToken::new());
        let covered = course.plan.services.iter().filter_map(|planned| runner.revision.entries.get(&planned.name));
        let port_watch =
            PortWatch::over(covered.map(AsRef::as_ref).filter(|it| deployment.has_private_port(it)).collect());
        Self {
            port_watch,
            change,
            deployment,
            runner,
            previous,
            course,
            mode,
            options,
            before,
            stages: stages.collect(),
            awaited: awaited.map(|(name, _)| name.as_str()).collect(),
            abort,
            ports,
        }
    }

    fn starting(&self) -> impl Iterator<Item = (&'a PlannedService, &'a Entry)> + use<'a> {
        starting(self.course, self.runner)
    }

    /// Gives what is the matter with services that the plan doesn't touch, which is no reason to go back.
    pub async fn run(&self) -> Result<Vec<Error>, Failure> {
        let whole = |error| Failure { service: None, error };
        let removed = self
            .course
            .plan
            .services
            .iter()
            .filter(|planned| planned.action == Action::Remove)
            .map(|planned| planned.name.clone());
        let (mut in_the_way, others): (Vec<String>, Vec<String>) = removed.partition(|name| self.is_in_the_way(name));
        in_the_way.extend(self.handing_over());
        self.halt().services(&in_the_way, &self.before).await.map_err(whole)?;

        let mut troubles = tokio::select! {
            troubles = self.roll_all() => troubles,
            never = self.watch_ports() => match never {},
        };
        let looked = self.last_look_at_ports(troubles.failure.is_some()).await;
        for planned in &self.course.plan.services {
            if let Err(error) = self.port_watch.verdict(&planned.name)
                && !troubles.services.contains(&planned.name)
            {
                self.note_trouble(planned, error, &mut troubles);
            }
        }
        let Troubles { failure, mut ailing, .. } = troubles;
        ailing.extend(looked.err());
        if let Some(failure) = failure {
            return Err(Failure {
                error: Error::all([failure.error.clone()].into_iter().chain(ailing)).err().unwrap_or(failure.error),
                ..failure
            });
        }
        self.halt().services(&others, &self.before).await.map_err(whole)?;
        Ok(ailing)
    }

    async fn roll_all(&self) -> Troubles {
        let each = |planned: &'a PlannedService| async move { (planned, self.service(planned).await) };
        let mut running: FuturesUnordered<_> = self.course.plan.services.iter().map(each).collect();
        let mut troubles = Troubles::default();
        while let Some((planned, result)) = running.next().await {
            // To whoever waited for it, it only looks as if it had been stopped.
            let result = self.port_watch.verdict(&planned.name).and(result);
            self.reach(&planned.name, if result.is_ok() { Stage::Ready } else { Stage::Failed });
            if let Some(error) = result.err().filter(|error| error.kind() != ErrorKind::Cancelled) {
                self.note_trouble(planned, error, &mut troubles);
            }
        }
        troubles
    }

    fn note_trouble(&self, planned: &PlannedService, error: Error, troubles: &mut Troubles) {
        self.deployment.reporter().phase(&planned.name, Phase::Failed, "");
        troubles.services.insert(planned.name.clone());
        let entry = self.runner.revision.entries.get(&planned.name);
        let is_bystander = planned.action == Action::Keep && !entry.is_some_and(|entry| self.is_unproved(entry));
        if is_bystander || !self.mode.runs_steps() {
            return troubles.ailing.push(error);
        }
        if troubles.failure.is_none() {
            troubles.failure = Some(Failure { service: Some(planned.name.clone()), error });
        } else if self.port_watch.verdict(&planned.name).is_err() {
            troubles.ailing.push(error);
        }
        if entry.is_none_or(|entry| entry.service.update_config().failure_action != Some(FailureAction::Continue)) {
            self.abort.cancel();
        }
    }

    fn halt(&self) -> Halt<'_> {
        Halt {
            change: self.change,
            runners: self.previous.into_iter().chain([self.runner]).collect(),
            force: self.options.force && !self.mode.runs_steps(),
        }
    }

    /// Whether a service that is to go holds a port or a volume that another is about to need.
    fn is_in_the_way(&self, name: &str) -> bool {
        let Some(old) = self.previous.and_then(|previous| previous.revision.entries.get(name)) else { return true };
        let held = self.deployment.ports_held_by(name, &self.before, self.previous.map(|previous| &*previous.revision));
        self.starting().any(|(_, new)| {
            let same_name =
                new.service.container_name.is_some() && new.service.container_name == old.service.container_name;
            same_name || self.share_a_volume(new, old) || self.host_ports(new).iter().any(|port| held.contains(port))
        })
    }

    async fn service(&self, planned: &PlannedService) -> Result<()> {
        let Some(entry) = self.runner.revision.entries.get(&planned.name).filter(|_| planned.action != Action::Remove)
        else {
            return Ok(());
        };
        if planned.action == Action::Keep {
            return self.confirm(entry).await;
        }
        self.await_dependencies(entry).await?;
        self.join_providers(entry).await?;
        if self.course.initialises.contains(&entry.name) {
            self.initialise(entry).await?;
        }
        self.reach(&entry.name, Stage::Initialised);
        for migrating in self.course.held.get(&entry.name).into_iter().flatten() {
            self.await_stage(&entry.name, migrating, Stage::Initialised).await?;
        }
        self.roll(entry, planned.action).await
    }

    fn reach(&self, service: &str, stage: Stage) {
        if let Some((_, gate)) = self.stages.get(service) {
            gate.send_if_modified(|reached| std::mem::replace(reached, stage.max(*reached)) < stage);
        }
    }

    async fn await_dependencies(&self, entry: &Entry) -> Result<()> {
        for (name, dependency) in &entry.service.depends_on {
            let Some((action, _)) = self.stages.get(name) else { continue };
            // An update goes on only past a dependency that has proved good.
            let gated = *action == Action::Replace || dependency.condition.unwrap_or_default() != Condition::Started;
            match self.await_stage(&entry.name, name, if gated { Stage::Ready } else { Stage::Started }).await {
                Err(error) if dependency.required == Some(false) && error.kind() != ErrorKind::Cancelled => {}
                result => result?,
            }
        }
        Ok(())
    }

    async fn await_stage(&self, waiting: &str, awaited: &str, stage: Stage) -> Result<()> {
        let Some((_, gate)) = self.stages.get(awaited) else { return Ok(()) };
        if *gate.borrow() < stage {
            self.deployment.reporter().phase(waiting, Phase::Waiting, format!("for {awaited}"));
        }
        let mut gate = gate.subscribe();
        let reached = self.unless_aborted(async {
            Ok(gate.wait_for(|reached| *reached >= stage).await.map_or(Stage::Failed, |reached| *reached))
        });
        match reached.await? {
            Stage::Failed => Err(Error::failed(format!("{waiting} was not started, as {awaited} isn't ready"))),
            _ => Ok(()),
        }
    }

    async fn unless_aborted<T>(&self, waiting: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.abort.cancelled() => Err(cancelled()),
            result = waiting => result,
        }
    }

    fn go_on(&self) -> Result<()> {
        if self.abort.is_cancelled() { Err(cancelled()) } else { Ok(()) }
    }

    /// Whether anything waits for the service to be ready.
    fn is_awaited(&self, entry: &Entry) -> bool {
        !self.options.no_wait || self.awaited.contains(entry.name.as_str())
    }
}

//! What goes on between commands: probes, restarts, schedules, notifications and the front.
//!
//! Commands store what they want, and then tell the agent to read it. So a new agent carries on where one was killed.

mod client;
mod control;
mod front;
mod notify;
mod ports;
mod probes;
mod proxy;
mod restarts;
mod schedules;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::{Instant, MissedTickBehavior, timeout};

use self::control::{Call, Control, Request};
use self::front::Front;
use self::notify::Notifiers;
use self::ports::Ports;
use self::probes::Probes;
use self::restarts::Restarts;
use self::schedules::Schedules;
use super::events::Lookout;
use super::observer::Snapshot;
use super::revision::{Entry, Revision};
use super::state::Intent;
use super::tracker::Tracker;
use super::{Deployment, Runner};
use crate::event::Progress;
use crate::model::{OnUnhealthy, Restart};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(500);
/// How long a backend may keep the agent from its other work.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often the state is read unasked, in case a command was killed before it could tell.
const REREAD: Duration = Duration::from_secs(10);
/// How long an agent with nothing to do waits for a command that may be under way, or for a webhook.
const LINGER: Duration = Duration::from_secs(10);

impl Deployment {
    /// Probes, restarts what is unhealthy, keeps schedules, notifies and holds the front.
    ///
    /// It returns when a change leaves it nothing to do, and at once if another agent runs. On a deployment that
    /// has not been started, it waits for that.
    pub async fn run_agent(&self) -> Result<()> {
        self.be_agent(false).await
    }

    /// A `resident` agent stays even with nothing to do.
    pub(super) async fn be_agent(&self, resident: bool) -> Result<()> {
        let Some(control) = Control::claim(self.dir()).await? else { return Ok(()) };
        Agent::new(self).run(control, resident).await;
        Ok(())
    }

    /// Whether `revision` gives an agent anything to do, besides the front.
    fn has_agent_work(&self, intent: &Intent, revision: &Revision) -> bool {
        let mut running = revision.entries.values().filter(|entry| !intent.stopped.contains(&entry.name));
        !revision.stack.octoctl.notify.is_empty() || running.any(|entry| self.needs_agent(entry))
    }

    fn needs_agent(&self, entry: &Entry) -> bool {
        let Ok(target) = self.target(entry.target()) else { return false };
        let (can, own) = (&target.placement.capabilities, &entry.service.octocompose);
        let engine_reports = can.images && own.on_unhealthy == OnUnhealthy::Report;
        let probes =
            entry.health_checks().iter().any(|check| !(check.by_backend || (check.is_composes && engine_reports)));
        let restarts = !can.restarts && entry.service.restart_policy() != Restart::No;
        let schedules =
            own.actions.values().any(|action| action.schedule.is_some() && !self.backend_schedules(entry, action));
        let guards = entry.replicas() > 0 && !entry.is_job() && self.has_private_port(entry);
        schedules || guards || (entry.replicas() > 0 && !entry.is_job() && (probes || restarts))
    }
}

/// A revision, whose secrets are fetched when a task first needs them.
struct Duty {
    deployment: Deployment,
    revision: Arc<Revision>,
    runner: OnceCell<Runner>,
}

impl Duty {
    fn new(deployment: &Deployment, revision: &Arc<Revision>) -> Arc<Self> {
        Arc::new(Self { deployment: deployment.clone(), revision: revision.clone(), runner: OnceCell::new() })
    }

    async fn runner(&self) -> Result<&Runner> {
        self.runner.get_or_try_init(|| self.deployment.runner(self.revision.clone())).await
    }
}

struct Agent {
    tracker: Tracker,
    /// When the state was last read. Unset while that fails.
    read_at: Option<Instant>,
    duty: Option<Arc<Duty>>,
    has_work: bool,
    /// The last look, unless it failed.
    snapshot: Option<Arc<Snapshot>>,
    trouble: Option<Error>,
    lookout: Lookout,
    front: Front,
    ports: Ports,
    probes: Probes,
    restarts: Restarts,
    schedules: Schedules,
    notifiers: Notifiers,
}

impl Agent {
    fn new(deployment: &Deployment) -> Self {
        Self {
            tracker: Tracker::new(deployment),
            read_at: None,
            duty: None,
            has_work: false,
            snapshot: None,
            trouble: None,
            lookout: Lookout::default(),
            front: Front::default(),
            ports: Ports::default(),
            probes: Probes::default(),
            restarts: Restarts::default(),
            schedules: Schedules::default(),
            notifiers: Notifiers::default(),
        }
    }

    async fn run(mut self, mut control: Control, resident: bool) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut needed_at, mut settled) = (Instant::now(), false);
        let mut awaits_start = self.tracker.deployment.recorded().is_none();
        self.front.restore(&self.tracker.deployment).await;
        self.reread().await;
        let mut unanswered = vec![];
        while control.is_held() {
            tokio::select! {
                calls = control.calls() => {
                    settled = calls.last().is_some_and(|call| matches!(call.request, Request::Settle));
                    (needed_at, awaits_start) = (Instant::now(), false);
                    unanswered = self.serve(calls).await;
                }
                look = self.tracker.updates.next_look() => {
                    self.note(look);
                    self.pass().await;
                }
                () = self.probes.changed() => self.pass().await,
                () = self.restarts.finished() => {
                    self.snapshot = None;
                    self.tracker.look_again();
                }
                _ = ticks.tick() => self.tick().await,
            }
            if resident || awaits_start || self.has_work || self.read_at.is_none() || !self.front.is_empty() {
                (needed_at, settled) = (Instant::now(), false);
            } else if (settled && self.notifiers.are_done()) || needed_at.elapsed() > LINGER {
                self.notifiers.give_up().await;
                break;
            }
            unanswered.drain(..).for_each(|call| call.answer(Ok(())));
        }
        // Whoever caused the end hears of it last, and finds the place free.
        drop(self);
        control.close(unanswered).await;
    }

    /// Does what commands ask, with one look for all of them. Gives the calls that are answered at the end of the turn.
    async fn serve(&mut self, calls: Vec<Call>) -> Vec<Call> {
        self.reread().await;
        self.tracker.look_again();
        let look = timeout(PATIENCE, self.tracker.updates.next_look()).await;
        let look = look.unwrap_or_else(|_| Err(Error::unavailable("the backend doesn't answer")));
        self.note(look.clone());
        let (deployment, mut later) = (self.tracker.deployment.clone(), vec![]);
        for call in calls {
            match call.request.clone() {
                Request::Generation => {}
                Request::Settle => {
                    self.front.restore(&deployment).await;
                    later.push(call);
                }
                Request::Front { service } => {
                    let held = self.front.load(&deployment, &service).await;
                    let routed = match &look {
                        Ok(snapshot) => self.front.route(&service, &self.tracker, snapshot).await,
                        Err(error) if self.front.services().contains(&service) => Err(error.clone()),
                        Err(_) => Ok(()),
                    };
                    call.answer(held.and(routed));
                }
                Request::Drain { service, unit, millis } => {
                    let ended = self.front.connections(&service, &unit, Duration::from_millis(millis));
                    // A port that can't be bound is no reason to keep the unit.
                    let _ = self.front.load(&deployment, &service).await;
                    call.answer_after(ended);
                }
            }
        }
        self.pass().await;
        later
    }

    fn note(&mut self, look: Result<Arc<Snapshot>>) {
        self.snapshot = look.map_err(|error| self.warn(error)).ok();
        if self.snapshot.is_some() && self.read_at.is_some() {
            self.trouble = None;
        }
    }

    /// Warns once of a trouble that lasts.
    fn warn(&mut self, error: Error) {
        if self.trouble.replace(error.clone()).is_none() {
            self.tracker.deployment.reporter().warn(error);
        }
    }

    async fn reread(&mut self) {
        let read = timeout(PATIENCE, self.tracker.reread()).await;
        let read = read.unwrap_or_else(|_| Err(Error::unavailable("the stored state can't be reached")));
        self.read_at = read.map(|()| Instant::now()).map_err(|error| self.warn(error)).ok();
        let Tracker { deployment, intent, revision, .. } = &self.tracker;
        let is_current = |duty: &Arc<Duty>| {
            Arc::ptr_eq(&duty.deployment.0, &deployment.0)
                && revision.as_ref().is_some_and(|revision| Arc::ptr_eq(revision, &duty.revision))
        };
        if !self.duty.as_ref().is_some_and(is_current) {
            self.duty = revision.as_ref().map(|revision| Duty::new(deployment, revision));
        }
        self.has_work = revision.as_ref().is_some_and(|revision| deployment.has_agent_work(intent, revision));
        match &self.duty {
            Some(duty) => self.notifiers.serve(duty, intent),
            // The events of `down` go where the last revision said.
            None if self.notifiers.is_empty() => self.notifiers.serve_last(deployment, intent).await,
            None => {}
        }
    }

    async fn tick(&mut self) {
        let overdue = self.read_at.is_none_or(|at| at.elapsed() > REREAD);
        if overdue {
            self.reread().await;
        }
        self.schedules.run_due(self.duty.as_ref(), &self.tracker.intent);
        self.front.bind_missing();
        if let Some((duty, snapshot)) = self.duty.as_ref().zip(self.snapshot.as_deref()) {
            self.ports.guard(duty, snapshot);
        }
        if overdue || self.restarts.are_waiting() {
            self.pass().await;
        }
    }

    /// Acts on the last look. While the backend is lost, everything stays as it was.
    async fn pass(&mut self) {
        let Some(snapshot) = self.snapshot.clone() else { return };
        for service in self.front.services() {
            if let Err(error) = self.front.route(&service, &self.tracker, &snapshot).await {
                self.tracker.deployment.reporter().send(Progress::Debug(error.to_string()));
            }
        }
        let Tracker { deployment, intent, revision, .. } = &self.tracker;
        for event in self.lookout.record(deployment, revision.as_deref(), &snapshot) {
            deployment.reporter().send(Progress::Event(event));
        }
        self.probes.cover(self.duty.as_ref(), &snapshot);
        if let Some(duty) = &self.duty {
            self.restarts.mend(duty, intent, &snapshot);
        }
    }
}

/// A task that ends when this is dropped.
struct Task(tokio::task::JoinHandle<()>);

impl Task {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }

    /// Returns once all that the task held is dropped.
    async fn end(mut self) {
        self.0.abort();
        let _ = (&mut self.0).await;
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

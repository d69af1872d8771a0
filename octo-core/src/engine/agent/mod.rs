//! What goes on between commands: probes, supervision, schedules, notifications, and news for the front.
//!
//! Commands store what they want, and then tell the agent to read it. So a new agent carries on where one was killed.

mod front;
pub(super) mod in_process;
mod notify;
pub(super) mod place;
mod probes;
mod schedules;
mod settle;
pub(super) mod station;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::{Instant, MissedTickBehavior, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::front::FrontKeeper;
use self::notify::Notifiers;
use self::probes::Probes;
use self::schedules::Schedules;
use super::events::EventDetector;
use super::tracker::Tracker;
use super::{Deployment, open};
use crate::drive::control::{Call, Control, Request};
use crate::drive::exposure;
use crate::drive::runner::Runner;
use crate::drive::site::Site;
use crate::event::Progress;
use crate::model::{OnUnhealthy, Restart};
use crate::plan::snapshot::Snapshot;
use crate::plan::world::Authority;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::state::lock::Holder;
use crate::{Error, Result};

pub(super) use self::settle::{revive, set_autostart, settle};

const TICK: Duration = Duration::from_millis(500);
/// How long a backend may keep the agent from its other work.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// How often the state is read unasked, in case a command was killed before it could tell.
const REREAD: Duration = Duration::from_secs(10);
/// How long an agent with nothing to do waits for a command that may be under way, or for a webhook.
const LINGER: Duration = Duration::from_secs(10);

/// Is the deployment's agent, unless another runs. A `resident` one stays even with nothing to do.
pub(super) async fn run(deployment: &Deployment, resident: bool) -> Result<()> {
    let Some(control) = Control::claim(deployment.dir()).await? else { return Ok(()) };
    Agent::new(deployment).run(control, resident).await;
    Ok(())
}

/// Whether `revision` gives an agent anything to do, besides this host's front.
pub(super) fn has_work(site: &Site, state: &DeploymentState, revision: &Revision) -> bool {
    let mut running = revision.entries.values().filter(|entry| !state.goal.is_stopped(&entry.name));
    state.autostart || !revision.stack.octoctl.notify.is_empty() || running.any(|entry| needs_agent(site, entry))
}

fn needs_agent(site: &Site, entry: &Entry) -> bool {
    let Ok(target) = site.target(entry.target()) else { return false };
    let own = &entry.service.octocompose;
    let engine_reports = target.placement.capabilities.images && own.on_unhealthy == OnUnhealthy::Report;
    let is_probed =
        entry.health_checks().iter().any(|check| !(check.by_backend || (check.is_composes && engine_reports)));
    let informs_front = entry.behind_front && !entry.health_checks().is_empty();
    ((is_probed || informs_front) && entry.replicas() > 0)
        || needs_supervisor(site, entry)
        || schedules::own(site, entry).next().is_some()
}

/// Whether the service may have to be restarted or stopped between commands.
fn needs_supervisor(site: &Site, entry: &Entry) -> bool {
    let Some(target) = site.target(entry.target()).ok().filter(|_| entry.replicas() > 0 && !entry.is_job()) else {
        return false;
    };
    let restarts_unhealthy = entry.service.octocompose.on_unhealthy == OnUnhealthy::Restart
        && entry.health_checks().iter().any(|check| !check.by_backend);
    let applies_policy = !target.placement.capabilities.restarts && entry.service.restart_policy() != Restart::No;
    restarts_unhealthy
        || applies_policy
        || entry.borrowed_network(target).is_some()
        || exposure::has_private_port(site, entry)
}

/// The agent's driver. It is a task of its own, as its steps may ask the agent to run the front.
struct Supervisor {
    site: Arc<Site>,
    wakeups: Arc<tokio::sync::Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Supervisor {
    fn spawn(deployment: &Deployment) -> Self {
        let mut driver = deployment.driver(Holder::Background, Authority::Supervise);
        let wakeups = Arc::new(tokio::sync::Notify::new());
        let woken = wakeups.clone();
        let drive = async move {
            driver.watch();
            loop {
                // The agent itself tells of a backend or a store that is lost.
                if let Err(error) = driver.advance().await {
                    tracing::debug!(kind = ?error.kind(), "the supervisor begins anew");
                }
                std::mem::take(&mut driver.news).errors.into_iter().for_each(|error| driver.site.reporter.warn(error));
                tokio::select! {
                    _ = driver.wait() => {}
                    () = woken.notified() => driver.look_again(),
                }
            }
        };
        Self { site: deployment.site().clone(), wakeups, _task: AbortOnDropHandle::new(tokio::spawn(drive)) }
    }

    /// A verdict or the goal has changed, of which no backend tells.
    fn wake(&self) {
        self.wakeups.notify_one();
    }
}

/// A revision, whose secrets are fetched when a task first needs them.
pub(super) struct ActiveRevision {
    deployment: Deployment,
    revision: Arc<Revision>,
    runner: OnceCell<Runner>,
}

impl ActiveRevision {
    fn new(deployment: &Deployment, revision: &Arc<Revision>) -> Arc<Self> {
        Arc::new(Self { deployment: deployment.clone(), revision: revision.clone(), runner: OnceCell::new() })
    }

    async fn runner(&self) -> Result<&Runner> {
        self.runner.get_or_try_init(|| Runner::open(self.deployment.site(), self.revision.clone())).await
    }
}

struct Agent {
    tracker: Tracker,
    /// When the state was last read. Unset while that fails.
    read_at: Option<Instant>,
    active: Option<Arc<ActiveRevision>>,
    has_work: bool,
    /// The last look, unless it failed.
    snapshot: Option<Arc<Snapshot>>,
    trouble: Option<Error>,
    detector: EventDetector,
    front: FrontKeeper,
    probes: Probes,
    /// Whether a service needs a supervisor.
    is_supervised: bool,
    supervisor: Option<Supervisor>,
    schedules: Schedules,
    notifiers: Notifiers,
}

impl Agent {
    fn new(deployment: &Deployment) -> Self {
        Self {
            tracker: Tracker::new(deployment),
            read_at: None,
            active: None,
            has_work: false,
            snapshot: None,
            trouble: None,
            detector: EventDetector::default(),
            front: FrontKeeper::default(),
            probes: Probes::default(),
            is_supervised: false,
            supervisor: None,
            schedules: Schedules::default(),
            notifiers: Notifiers::default(),
        }
    }

    async fn run(mut self, mut control: Control, resident: bool) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut needed_at = Instant::now();
        let mut settled = false;
        let mut awaits_start = open::recorded(&self.tracker.deployment).is_none();
        self.revive_front().await;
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
                () = self.probes.changed() => {
                    self.supervisor.iter().for_each(Supervisor::wake);
                    self.pass().await;
                }
                _ = ticks.tick() => self.tick().await,
            }
            let has_work = self.has_work || self.front.is_needed(&self.tracker.deployment);
            if resident || awaits_start || has_work || self.read_at.is_none() {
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
        self.note(look);
        let (for_front, later): (Vec<_>, _) = calls.into_iter().partition(|call| call.request == Request::RunFront);
        for call in for_front {
            call.answer(self.front.run(&self.tracker.deployment));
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
            self.tracker.deployment.site().reporter.warn(error);
        }
    }

    async fn reread(&mut self) {
        let read = timeout(PATIENCE, self.tracker.reread()).await;
        let read = read.unwrap_or_else(|_| Err(Error::unavailable("the stored state can't be reached")));
        self.read_at = read.map(|()| Instant::now()).map_err(|error| self.warn(error)).ok();
        let Tracker { deployment, state, revision, .. } = &self.tracker;
        // Another caller, or the backend, may have taken over. Two agents would run each backup twice.
        let is_in_charge = place::is_here(deployment.site(), state);
        let revision = revision.clone().filter(|_| is_in_charge);
        let is_current = |active: &Arc<ActiveRevision>| {
            Arc::ptr_eq(&active.deployment.0, &deployment.0)
                && revision.as_ref().is_some_and(|revision| Arc::ptr_eq(revision, &active.revision))
        };
        if !self.active.as_ref().is_some_and(is_current) {
            self.active = revision.as_ref().map(|revision| ActiveRevision::new(deployment, revision));
        }
        self.has_work = revision.as_ref().is_some_and(|revision| has_work(deployment.site(), state, revision));
        self.is_supervised = revision
            .iter()
            .flat_map(|revision| revision.entries.values())
            .any(|it| needs_supervisor(deployment.site(), it));
        self.supervisor.take_if(|supervisor| !self.is_supervised || !Arc::ptr_eq(&supervisor.site, deployment.site()));
        self.supervisor.iter().for_each(Supervisor::wake);
        match &self.active {
            Some(active) => self.notifiers.serve(active, state),
            // The events of `down` go where the last revision said.
            None if !is_in_charge => self.notifiers = Notifiers::default(),
            None if self.notifiers.is_empty() => self.notifiers.serve_last(deployment, state).await,
            None => {}
        }
    }

    async fn tick(&mut self) {
        let overdue = self.read_at.is_none_or(|at| at.elapsed() > REREAD);
        if overdue {
            self.reread().await;
        }
        self.schedules.run_due(self.active.as_ref(), &self.tracker.state);
        self.revive_front().await;
        if overdue {
            self.pass().await;
        }
    }

    async fn revive_front(&mut self) {
        if let Err(error) = self.front.revive(&self.tracker.deployment).await {
            self.warn(error);
        }
    }

    /// Acts on the last look. While the backend is lost, everything stays as it was.
    async fn pass(&mut self) {
        let Some(snapshot) = self.snapshot.clone() else { return };
        if let Ok(Err(error)) = timeout(PATIENCE, self.front.report(&self.tracker, &snapshot)).await {
            self.tracker.deployment.site().reporter.send(Progress::Debug(error.to_string()));
        }
        let Tracker { deployment, state: _, revision, .. } = &self.tracker;
        for event in self.detector.record(deployment, revision.as_deref(), &snapshot) {
            deployment.site().reporter.send(Progress::Event(event));
        }
        // Only now, or it might restart something before the detector's first look, and no event would tell of that.
        if self.is_supervised {
            self.supervisor.get_or_insert_with(|| Supervisor::spawn(deployment));
        }
        self.probes.cover(self.active.as_ref(), &snapshot);
    }
}

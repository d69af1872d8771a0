//! One decision in the making.
//!
//! A decision is a list of rules in order. Each rule either has nothing to say, or breaks off with steps or a wait.

use std::ops::ControlFlow;

use super::agenda::Agenda;
use super::graph::Node;
use super::progress::{Call, Failure, FailureCause, ServiceProgress, Stage};
use super::reason::Reason;
use super::snapshot::Seen;
use super::step::{Decision, Probe, Record, Step};
use super::world::{Authority, World};
use crate::event::Wait;
use crate::state::goal::{Run, ServiceGoal};
use crate::state::receipts::Receipts;
use crate::{Error, ErrorKind, Timestamp};

/// `Break` means that the decision is made.
pub(super) type Flow = ControlFlow<()>;

pub(super) const GO_ON: Flow = ControlFlow::Continue(());
pub(super) const DECIDED: Flow = ControlFlow::Break(());

pub(super) struct Planner<'a> {
    pub world: &'a World,
    pub agenda: &'a Agenda,
    pub name: &'a str,
    pub node: &'a Node,
    pub goal: &'a ServiceGoal,
    pub receipts: &'a Receipts,
    /// The service was observed no earlier than this, so time alone never makes it good.
    pub now: Timestamp,
    /// Whether it is part of the change that this driver is taking to its end.
    pub is_changing: bool,
    /// Why it needs steps, if it does. It becomes the progress's reason with the first.
    pub reason: Option<Reason>,
    pub progress: ServiceProgress,
    decision: Decision,
}

impl<'a> Planner<'a> {
    pub fn new(world: &'a World, agenda: &'a Agenda, name: &'a str, now: Timestamp) -> Self {
        let progress = agenda.progress(name).cloned().unwrap_or_default();
        Self {
            world,
            agenda,
            name,
            node: agenda.node(name),
            goal: world.state.goal.service(name),
            receipts: world.state.receipts(name),
            now,
            is_changing: world.is_changing(name),
            reason: None,
            progress: ServiceProgress { wait: None, wake_at: None, ..progress },
            decision: Decision::default(),
        }
    }

    pub fn into_decision(self) -> Decision {
        Decision { progress: self.progress, ..self.decision }
    }

    pub fn authority(&self) -> Authority {
        self.world.orders.authority
    }

    /// Whether this driver may bring the service all the way to its goal.
    pub fn may_change(&self) -> bool {
        self.is_changing || (self.authority() == Authority::Repair && self.goal.run != Run::Paused)
    }

    /// Whether this driver may act for `reason`.
    pub fn may_act(&self, reason: &Reason) -> bool {
        let is_at_rest = || {
            let is_in_change = self.world.state.goal.change().is_some_and(|it| it.services.contains(self.name));
            !is_in_change && self.world.is_proven(self.name)
        };
        // An agent that was killed in the middle of a restart has left a replica out of the front.
        let is_agents = reason.is_supervision() || (*reason == Reason::Unrouted && is_at_rest());
        self.may_change() || (self.authority() == Authority::Supervise && is_agents)
    }

    /// Its replicas or workloads, of any version.
    pub fn members(&self) -> impl Iterator<Item = &'a Seen> + use<'a> {
        self.world.snapshot.members(self.name)
    }

    /// The stage of another service. One that the driver doesn't cover is in nobody's way.
    pub fn stage_of(&self, other: &str) -> Stage {
        self.agenda.progress(other).map_or(Stage::Idle, |progress| progress.stage)
    }

    /// Decides for `steps`, if there are any.
    pub fn run(&mut self, steps: impl IntoIterator<Item = Step>) -> Flow {
        self.decision.steps.extend(steps);
        if self.decision.steps.is_empty() {
            return GO_ON;
        }
        if self.progress.reason.is_none() {
            self.progress.reason = self.reason.take();
        }
        DECIDED
    }

    /// Stops those of `units` that haven't been.
    pub fn stop(&mut self, units: impl IntoIterator<Item = &'a Seen>) -> Flow {
        let live = units.into_iter().filter(|seen| self.progress.needs_stop(seen));
        self.run(live.cloned().map(Step::Stop).collect::<Vec<_>>())
    }

    /// Removes those of `units` that haven't been.
    pub fn remove(&mut self, units: impl IntoIterator<Item = &'a Seen>) -> Flow {
        let left = units.into_iter().filter(|seen| !self.progress.has_called(Call::Remove, seen));
        self.run(left.cloned().map(Step::Remove).collect::<Vec<_>>())
    }

    pub fn record(&mut self, record: Record) -> Flow {
        self.decision.records.push(record);
        DECIDED
    }

    pub fn probe(&mut self, probe: Probe) {
        self.decision.probes.push(probe);
    }

    pub fn wait(&mut self, wait: Wait) -> Flow {
        self.progress.wait = Some(wait);
        DECIDED
    }

    pub fn wake_at(&mut self, time: Timestamp) {
        self.progress.wake_at = Some(self.progress.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn rest(&mut self, stage: Stage) -> Flow {
        self.progress.stage = stage;
        self.progress.is_migrating = false;
        DECIDED
    }

    /// In a change a failure is final. In the background it is tried again, later and later.
    pub fn fail(&mut self, failure: Failure) -> Flow {
        if self.is_background() {
            if self.progress.stage != Stage::Failed {
                self.progress.repairs.attempts.note(0, self.now);
            }
            self.progress.wake_at = self.progress.repairs.attempts.pending(self.now);
        }
        self.progress.failure = Some(failure);
        self.progress.trials.clear();
        self.rest(Stage::Failed)
    }

    /// It can't go on because of `other`.
    pub fn block(&mut self, other: &str, wait: Wait) -> Flow {
        if self.is_background() {
            self.progress.wait = Some(wait);
            return self.rest(Stage::Stuck);
        }
        let cause = self.agenda.progress(other).and_then(|progress| progress.failure.as_ref());
        // What a lost target holds back has not failed, and must not be rolled back.
        let is_outage = cause.is_some_and(|failure| failure.error.kind() == ErrorKind::Unavailable);
        let kind = if is_outage { ErrorKind::Unavailable } else { ErrorKind::Failed };
        let error = Error::new(kind, format!("{} was not started, as {other} isn't ready", self.name));
        self.fail(Failure { error, cause: FailureCause::Blocked })
    }

    /// Whether nobody waits for an outcome.
    pub fn is_background(&self) -> bool {
        !self.is_changing && !matches!(self.authority(), Authority::Change | Authority::Stop)
    }

    /// When it began to wait, which is now if it has only just.
    pub fn waiting_since(&mut self) -> Timestamp {
        *self.progress.waiting_since.get_or_insert(self.now)
    }
}

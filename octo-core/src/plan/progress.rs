//! What a driver remembers of one service. None of it is stored: after a kill, units prove themselves again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::reason::Reason;
use super::snapshot::Seen;
use super::step::{Probe, Step};
use super::world::later;
use crate::event::Wait;
use crate::model::Map;
use crate::operator::Instance;
use crate::{Backoff, Error, Result, Timestamp};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// After this long without need of an attempt, earlier ones are forgotten.
const QUIET: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub(crate) struct ServiceProgress {
    pub stage: Stage,
    /// Why it is being touched. Unset until its first step.
    pub reason: Option<Reason>,
    pub wait: Option<Wait>,
    /// When it is planned again even if nothing is observed.
    pub wake_at: Option<Timestamp>,
    pub failure: Option<Failure>,
    /// How many of its steps are in flight.
    pub in_flight: usize,
    /// An `init` step of it is next or running, so the services that it `stops` stay down.
    pub is_migrating: bool,
    /// By the unit's name.
    pub trials: Map<Trial>,
    pub batch: Batch,
    /// Calls that have succeeded although the backend doesn't show it, as for a sidecar. They aren't repeated.
    pub calls: BTreeSet<(Call, (String, String))>,
    /// Set while a rotation may fail because the service has only just started.
    pub rotation_retry: Option<Retry>,
    /// The units whose stop has failed.
    pub unstoppable: BTreeSet<(String, String)>,
    /// Since when it has waited for a step of an earlier command.
    pub waiting_since: Option<Timestamp>,
    /// Since when its target has not answered.
    pub lost_since: Option<Timestamp>,
    pub repairs: RepairHistory,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Retry {
    pub next: Timestamp,
    pub deadline: Timestamp,
}

/// How far a service has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Pending,
    /// Its dependencies are there, so others must make way for it.
    Unblocked,
    /// Enough for `service_started`.
    Started,
    Ready,
    /// It is stopped or removed, as it should be.
    Down,
    /// It is not this driver's to change.
    Idle,
    /// It can't go on for now, and holds back its dependants.
    Stuck,
    Failed,
}

impl Stage {
    /// Whether a command has nothing more to wait for.
    pub fn is_final(self) -> bool {
        match self {
            Self::Pending | Self::Unblocked | Self::Started => false,
            Self::Ready | Self::Down | Self::Idle | Self::Stuck | Self::Failed => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Call {
    Stop,
    Remove,
    Schedule,
}

/// Where a rolling update stands between its batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Batch {
    #[default]
    NoneYet,
    UnderWay,
    EndedAt(Timestamp),
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub error: Error,
    pub cause: FailureCause,
}

#[derive(Clone, Debug)]
pub(crate) enum FailureCause {
    /// A step gave the error.
    Step,
    /// Another service has failed.
    Blocked,
    /// It listened too widely.
    Exposed,
    /// This unit isn't good, or is gone.
    Unready(Option<Box<Seen>>),
    /// This unit took too long.
    TimedOut(Box<Seen>),
}

/// How strictly a unit is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expectation {
    /// Nothing waits for it.
    Unwatched,
    /// It has been good before.
    Kept,
    /// Nothing of it ran before. Ending with status 0 is fine.
    First,
    /// It takes the place of one that ran.
    Update,
}

/// The watch over one unit. For a new one it lasts until the change commits.
#[derive(Clone, Debug)]
pub(crate) struct Trial {
    pub expectation: Expectation,
    /// How many instances must be up.
    pub instances: u32,
    /// This driver started it. Each unit gets one start in a change.
    pub is_own_start: bool,
    pub since: Timestamp,
    /// Restarts from before it began, by instance.
    pub earlier_restarts: Map<u32>,
    /// The instances that had ended before it began.
    pub earlier_ended: Vec<String>,
    /// Since when each instance has run without passing the backend's checks.
    pub unready_since: Map<Timestamp>,
    pub up: Option<Up>,
    pub is_good: bool,
}

/// An unbroken stretch in which the same processes run.
#[derive(Clone, Debug)]
pub(crate) struct Up {
    pub runs: Vec<(String, u32)>,
    pub probing: Probing,
}

#[derive(Clone, Debug)]
pub(crate) enum Probing {
    Running,
    Passed(Timestamp),
    Failed(Error),
}

impl Trial {
    /// `before` is the unit as it is when the trial begins.
    pub fn new(expectation: Expectation, instances: u32, before: Option<&Seen>, now: Timestamp) -> Self {
        let known = before.into_iter().flat_map(|seen| &seen.unit.instances);
        let (ended, live): (Vec<_>, Vec<_>) = known.partition(|instance| instance.state.has_ended());
        Self {
            expectation,
            instances,
            is_own_start: false,
            since: now,
            earlier_restarts: live.iter().map(|instance| (instance.id.clone(), instance.restarts)).collect(),
            earlier_ended: ended.iter().map(|instance| instance.id.clone()).collect(),
            unready_since: Map::new(),
            up: None,
            is_good: expectation == Expectation::Unwatched,
        }
    }

    pub fn is_probing(&self) -> bool {
        self.up.as_ref().is_some_and(|up| matches!(up.probing, Probing::Running))
    }
}

/// Tells one run of each instance from the next.
pub(crate) fn runs_of(instances: &[Instance]) -> Vec<(String, u32)> {
    instances.iter().map(|instance| (instance.id.clone(), instance.restarts)).collect()
}

/// What a background driver remembers of a service from one goal to the next.
#[derive(Clone, Debug, Default)]
pub(crate) struct RepairHistory {
    /// How it differs from the goal.
    pub drift: Option<Reason>,
    pub attempts: Attempts,
    /// By unit, where the backend applies no restart policy.
    pub policy: Map<PolicyRestarts>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PolicyRestarts {
    Made(u32),
    /// It has ended for good, so it is a person who starts it next.
    GivenUp,
}

/// Recent attempts at something that keeps going wrong, and when the next is due.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempts {
    count: u32,
    next: Option<Timestamp>,
}

impl Attempts {
    /// When the next attempt is due, unless it is already.
    pub fn pending(&self, now: Timestamp) -> Option<Timestamp> {
        self.next.filter(|next| *next > now)
    }

    /// Notes an attempt that has ended. The first `free` in a row cost no wait.
    pub fn note(&mut self, free: u32, now: Timestamp) {
        let is_forgotten = self.next.is_none_or(|next| later(next, QUIET) < now);
        self.count = if is_forgotten { 1 } else { self.count.saturating_add(1) };
        let wait = self.count.checked_sub(free + 1).map(|earlier| BACKOFF.after(earlier));
        self.next = Some(later(now, wait.unwrap_or_default()));
    }
}

impl ServiceProgress {
    /// Notes that one of its steps has succeeded.
    pub fn finish(&mut self, step: &Step, now: Timestamp) {
        match step {
            Step::Start(start) => {
                let trial = Trial::new(start.expectation, start.instances, start.existing.as_ref(), now);
                self.trials.insert(start.identity.name.clone(), Trial { is_own_start: true, ..trial });
                self.calls.retain(|(_, (_, name))| *name != start.identity.name);
                if let Some(PolicyRestarts::Made(count)) = self.repairs.policy.get_mut(&start.identity.name) {
                    *count += 1;
                }
            }
            // Its end is no failure now.
            Step::Stop(seen) => {
                self.trials.remove(seen.name());
                self.calls.insert((Call::Stop, seen.key()));
            }
            Step::Remove(seen) => _ = self.calls.insert((Call::Remove, seen.key())),
            Step::Schedule { identity, .. } => {
                self.calls.insert((Call::Schedule, (identity.hash.clone(), identity.name.clone())));
            }
            Step::Create(_)
            | Step::Resume(_)
            | Step::Init { .. }
            | Step::Join { .. }
            | Step::Hook(_)
            | Step::Rotate(_)
            | Step::AfterJoin(_)
            | Step::BeforeLeave(_)
            | Step::Hold { .. }
            | Step::Release
            | Step::Admit { .. } => {}
        }
    }

    /// Notes that one of its steps has failed.
    pub fn fail(&mut self, step: &Step, error: Error, now: Timestamp) {
        match (step, &mut self.rotation_retry) {
            (Step::Rotate(_), Some(retry)) if now < retry.deadline => {
                retry.next = later(now, RETRY_PAUSE);
                return;
            }
            (Step::Stop(seen), _) => _ = self.unstoppable.insert(seen.key()),
            _ => {}
        }
        self.failure.get_or_insert(Failure { error, cause: FailureCause::Step });
    }

    /// Notes how a probe has ended, unless it was about processes that have gone since.
    pub fn probed(&mut self, probe: &Probe, result: Result<()>, now: Timestamp) {
        let up = self.trials.get_mut(&probe.unit.identity.name).and_then(|trial| trial.up.as_mut());
        if let Some(up) = up.filter(|up| up.runs == runs_of(&probe.instances)) {
            up.probing = result.map_or_else(Probing::Failed, |()| Probing::Passed(now));
        }
    }

    pub fn has_called(&self, call: Call, seen: &Seen) -> bool {
        !self.calls.is_empty() && self.calls.contains(&(call, seen.key()))
    }

    /// Whether the unit runs, and hasn't been stopped.
    pub fn is_live(&self, seen: &Seen) -> bool {
        !seen.unit.has_ended() && !self.has_called(Call::Stop, seen)
    }

    /// As [`Self::is_live`], counting the instances of a workload whose stop was cut short.
    pub fn needs_stop(&self, seen: &Seen) -> bool {
        seen.has_processes() && !self.has_called(Call::Stop, seen)
    }

    /// Whether nothing is waited for of the unit.
    pub fn is_good(&self, seen: &Seen) -> bool {
        self.trials.get(seen.name()).is_none_or(|trial| trial.is_good)
    }
}

//! Why a service is touched.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::report::Action;
use crate::state::goal::RestartCause;

/// Why a change touches a service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It has not run before.
    New,
    /// It has run before, and has no unit.
    Missing,
    /// It differs from the version that was last seen good.
    Changed,
    /// What runs is neither the wanted version nor the last good one.
    OtherVersion,
    /// It may differ, which only the change itself can find out. This says why.
    Unknown(String),
    /// Its replacement was asked for.
    Forced,
    /// Another tool started it.
    Foreign,
    /// It moves to another target.
    Moved,
    /// Someone else has changed it, in this way.
    Drifted(String),
    /// Its processes are frozen.
    Paused,
    /// It has another count of replicas.
    Count {
        /// How many there are.
        from: u32,
        /// How many are wanted.
        to: u32,
    },
    /// It was created, and not started.
    NeverStarted,
    /// It was stopped, or ended with its host.
    Stopped,
    /// A signal ended it.
    Killed,
    /// It ended by itself.
    Ended,
    /// Its restart policy applies, and its backend has none.
    Policy,
    /// It is a job that didn't complete.
    Incomplete,
    /// It is a job with `job: always`.
    EveryStart,
    /// Its restart was asked for.
    Asked,
    /// It has `restart: true` for this dependency, which starts anew.
    Follows(String),
    /// It shares the network of this service, which has started anew.
    LostNetwork(String),
    /// Its checks fail.
    Unhealthy,
    /// It must get the earlier content of its files.
    FilesChanged,
    /// An `init` step of this service stops it.
    Held(String),
    /// It runs, and a step, hook or action of it has not.
    StepsDue,
    /// It runs, and the front doesn't lead to it as it should.
    Unrouted,
    /// Its count of replicas is 0.
    NoReplicas,
    /// It has left the stack.
    Dropped,
    /// It should be stopped, and runs.
    ToStop,
}

impl Reason {
    pub(crate) fn of_restart(cause: &RestartCause) -> Self {
        match cause {
            RestartCause::Asked => Self::Asked,
            RestartCause::EveryStart => Self::EveryStart,
            RestartCause::Follows(dependency) => Self::Follows(dependency.clone()),
            RestartCause::LostNetwork(owner) => Self::LostNetwork(owner.clone()),
            RestartCause::Unhealthy => Self::Unhealthy,
            RestartCause::FilesChanged => Self::FilesChanged,
        }
    }

    /// Whether it is the agent's concern, and no drift.
    pub(crate) fn is_supervision(&self) -> bool {
        matches!(self, Self::Unhealthy | Self::Policy | Self::LostNetwork(_))
    }

    /// What is done about it.
    pub(crate) fn action(&self, is_job: bool) -> Action {
        let action = match self {
            Self::NoReplicas | Self::Dropped => return Action::Remove,
            Self::ToStop => return Action::Stop,
            Self::StepsDue | Self::Unrouted => return Action::Finish,
            Self::New | Self::Missing => Action::Create,
            Self::Changed
            | Self::OtherVersion
            | Self::Unknown(_)
            | Self::Forced
            | Self::Foreign
            | Self::Moved
            | Self::Drifted(_) => Action::Replace,
            Self::Count { .. } => Action::Scale,
            Self::NeverStarted
            | Self::Paused
            | Self::Stopped
            | Self::Killed
            | Self::Ended
            | Self::Incomplete
            | Self::EveryStart => Action::Start,
            Self::Policy
            | Self::Asked
            | Self::Held(_)
            | Self::Follows(_)
            | Self::LostNetwork(_)
            | Self::Unhealthy
            | Self::FilesChanged => Action::Restart,
        };
        if is_job { Action::Run } else { action }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::New => "it is new",
            Self::Missing => "it is missing",
            Self::Changed => "it changed",
            Self::OtherVersion => "another version of it runs",
            Self::Unknown(words) | Self::Drifted(words) => words,
            Self::Forced | Self::Asked => "asked for",
            Self::Foreign => "another tool started it",
            Self::Moved => "it moves to another target",
            Self::Count { from, to } => return write!(f, "from {from} to {to} replicas"),
            Self::NeverStarted => "it was created, but never started",
            Self::Paused => "it was paused",
            Self::Stopped => "it is stopped",
            Self::Killed => "it was killed",
            Self::Ended => "it has ended",
            Self::Policy => "its restart policy applies",
            Self::Incomplete => "it didn't complete",
            Self::EveryStart => "it runs at every start",
            Self::Follows(dependency) => return write!(f, "it follows {dependency}"),
            Self::LostNetwork(owner) => return write!(f, "it shares the network of {owner}, which starts anew"),
            Self::Unhealthy => "it is unhealthy",
            Self::FilesChanged => "its files have changed under it",
            Self::Held(service) => return write!(f, "it stays down while {service} is initialised"),
            Self::StepsDue => "not all of its steps have run",
            Self::Unrouted => "the front isn't as it should be",
            Self::NoReplicas => "it has no replicas",
            Self::Dropped => "it is not in the stack",
            Self::ToStop => "it was stopped by hand, and runs",
        })
    }
}

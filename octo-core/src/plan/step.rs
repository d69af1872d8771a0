//! What the planner asks of the driver.

use std::collections::BTreeSet;
use std::time::Duration;

use super::progress::{Expectation, ServiceProgress};
use super::report::{Operation, OperationKind};
use super::snapshot::Seen;
use crate::operator::front::Front;
use crate::operator::{Identity, Instance, Role, Unit};
use crate::revision::Revision;
use crate::state::goal::{Exposed, RestartCause};
use crate::state::receipts::Rotation;

/// One effect on one service.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Start(Box<Start>),
    /// Makes a unit of the wanted version exist, without starting it.
    Create(Identity),
    Stop(Seen),
    Remove(Seen),
    /// Starts a unit of another tool again.
    Resume(Seen),
    Init {
        index: usize,
        timeout: Option<Duration>,
        /// The ended unit in which an interrupted change ran this very step.
        leftover: Option<Seen>,
    },
    /// Runs the provider's `joined` steps.
    Join {
        requirement: String,
        hash: String,
    },
    /// Runs the `post_start` hooks.
    Hook(Seen),
    Rotate(Rotation),
    AfterJoin(Identity),
    BeforeLeave(Identity),
    /// Makes the service's front this one, leading to none but the `kept` units.
    Hold {
        front: Box<Front>,
        kept: BTreeSet<String>,
    },
    /// Takes its front away.
    Release,
    /// Has the front pass traffic to a unit.
    Admit {
        unit: Seen,
        /// A running unit of the version that it replaces.
        predecessor: Option<Box<Seen>>,
    },
    /// Has the backend keep an action's schedule.
    Schedule {
        action: String,
        identity: Identity,
    },
}

/// Makes a unit of the wanted version run.
#[derive(Clone, Debug)]
pub(crate) struct Start {
    pub identity: Identity,
    /// 1, unless it is a workload.
    pub instances: u32,
    pub expectation: Expectation,
    /// The unit of this name, if there is one.
    pub existing: Option<Seen>,
}

/// An edit of the stored state that what is observed calls for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Record {
    Restart {
        unit: String,
        cause: RestartCause,
    },
    Exposed(Exposed),
    /// The wanted version of a job has completed.
    Completed,
    /// Nothing is left of a service that was dropped.
    Gone,
}

/// Asks for the checks that the backend doesn't run to be tried on these instances until they pass.
#[derive(Clone, Debug)]
pub(crate) struct Probe {
    pub unit: Unit,
    pub instances: Vec<Instance>,
}

/// What happens next to one service.
#[derive(Debug, Default)]
pub(crate) struct Decision {
    /// They run side by side. The service is planned again when all have ended.
    pub steps: Vec<Step>,
    pub records: Vec<Record>,
    /// They change nothing, so they need no lock.
    pub probes: Vec<Probe>,
    /// The service's progress from now on, with the reason for its steps, what it waits for, and until when.
    pub progress: ServiceProgress,
}

impl Step {
    /// The step as a plan lists it. Clearing away an ended one-off isn't worth telling.
    pub fn operation(&self, revision: &Revision, name: &str) -> Option<Operation> {
        let entry = revision.entries.get(name);
        let on = |kind, unit: &Identity| Operation { kind, replica: Some(unit.replica), detail: String::new() };
        let about = |kind, detail: String| Operation { kind, replica: None, detail };
        Some(match self {
            Self::Start(start) => on(OperationKind::Start, &start.identity),
            Self::Create(identity) => on(OperationKind::Create, identity),
            Self::Stop(seen) => on(OperationKind::Stop, &seen.unit.identity),
            Self::Remove(seen) if seen.unit.identity.role.is_member() => on(OperationKind::Remove, &seen.unit.identity),
            Self::Remove(seen) if seen.unit.identity.role == Role::Schedule => {
                about(OperationKind::Remove, seen.name().clone())
            }
            Self::Remove(_) => return None,
            Self::Resume(seen) => on(OperationKind::Resume, &seen.unit.identity),
            Self::Init { index, .. } => {
                let step = entry?.service.octocompose.init.get(*index)?;
                let mut detail = revision.describe(step);
                if !step.stops.is_empty() {
                    detail += &format!(" (stops {})", step.stops.join(", "));
                }
                about(OperationKind::Init, detail + if step.irreversible { " (irreversible)" } else { "" })
            }
            Self::Join { requirement, .. } => {
                let (_, provider, steps) = entry?.joins().find(|(own, ..)| *own == requirement)?;
                let steps: Vec<String> = steps.iter().map(|step| revision.describe(step)).collect();
                about(OperationKind::Join, format!("{provider}: {}", steps.join("; ")))
            }
            Self::Hook(seen) => on(OperationKind::PostStart, &seen.unit.identity),
            Self::Rotate(rotation) => about(OperationKind::Rotate, rotation.secret.clone()),
            Self::AfterJoin(replica) => on(OperationKind::AfterJoin, replica),
            Self::BeforeLeave(replica) => on(OperationKind::BeforeLeave, replica),
            Self::Hold { front, .. } => {
                let ports: Vec<String> = front.ports.iter().map(|port| port.port.to_string()).collect();
                about(OperationKind::Listen, ports.join(", "))
            }
            Self::Release => about(OperationKind::Listen, String::new()),
            Self::Admit { unit, .. } => on(OperationKind::Admit, &unit.unit.identity),
            Self::Schedule { action, .. } => about(OperationKind::Schedule, action.clone()),
        })
    }

    /// Whether it runs something of the wanted version, for which the operator must be prepared.
    pub fn starts_something(&self) -> bool {
        matches!(self, Self::Start(_) | Self::Create(_) | Self::Init { .. } | Self::Schedule { .. })
    }
}

//! Restarts units that are unhealthy, and those whose restart policy the backend doesn't apply.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::Duty;
use crate::engine::backoff::Backoff;
use crate::engine::observer::{Seen, Snapshot};
use crate::engine::state::Intent;
use crate::model::{Map, OnUnhealthy};
use crate::operator::{Health, Role, State};
use crate::{ErrorKind, Result};

#[derive(Default)]
pub(super) struct Restarts {
    /// By the unit's name.
    records: Map<Record>,
    /// At most one, since each takes the deployment's lock.
    under_way: JoinSet<(String, Cause, Result<()>)>,
    waiting: bool,
    /// Another command had the lock at the last attempt.
    locked_out: Option<tokio::time::Instant>,
}

#[derive(Default)]
struct Record {
    backoff: Backoff,
    /// How often its policy has restarted it.
    by_policy: u32,
    /// It has ended for good, so it is a person who starts it next.
    given_up: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Unhealthy,
    Policy,
}

impl Restarts {
    /// Whether `mend` has something to do later, even if nothing changes.
    pub fn are_waiting(&self) -> bool {
        self.waiting
    }

    /// Returns when a restart has ended. Safe to cancel.
    pub async fn finished(&mut self) {
        let Some(joined) = self.under_way.join_next().await else { return std::future::pending().await };
        let Ok((name, cause, result)) = joined else { return };
        if result.is_err_and(|error| error.kind() == ErrorKind::Locked) {
            self.locked_out = Some(tokio::time::Instant::now());
        } else {
            let record = self.records.entry(name).or_default();
            record.backoff.attempted(0);
            record.by_policy += u32::from(cause == Cause::Policy);
        }
    }

    pub fn mend(&mut self, duty: &Arc<Duty>, intent: &Intent, snapshot: &Snapshot) {
        let mut earlier = std::mem::take(&mut self.records);
        self.waiting = false;
        for seen in snapshot.units().filter(|seen| seen.unit.identity.role == Role::Service) {
            let identity = &seen.unit.identity;
            if intent.stopped.contains(&identity.service) {
                continue;
            }
            let mut record = earlier.remove(&identity.name).unwrap_or_default();
            if let Some(cause) = record.cause(duty, seen) {
                self.waiting = true;
                let may_lock = self.locked_out.is_none_or(|at| at.elapsed() >= super::TICK);
                if self.under_way.is_empty() && may_lock && record.backoff.is_due() {
                    let (deployment, identity) = (duty.deployment.clone(), identity.clone());
                    self.under_way.spawn(async move {
                        let result = deployment.restart_unit(&identity).await;
                        if let Some(error) = result.as_ref().err().filter(|error| error.kind() != ErrorKind::Locked) {
                            deployment.reporter().warn(error.clone());
                        }
                        (identity.name, cause, result)
                    });
                }
            }
            self.records.insert(identity.name.clone(), record);
        }
    }
}

impl Record {
    fn cause(&mut self, duty: &Duty, seen: &Seen) -> Option<Cause> {
        let (unit, identity) = (&seen.unit, &seen.unit.identity);
        let entry =
            duty.revision.entries.get(&identity.service).filter(|it| it.hash(identity.replica) == identity.hash)?;
        let can = &duty.deployment.target(&seen.target).ok()?.placement.capabilities;
        let restarts_unhealthy = entry.service.octocompose.on_unhealthy == OnUnhealthy::Restart
            && entry.health_checks().iter().any(|check| !check.by_backend);
        unit.instances.iter().find_map(|instance| match instance.state {
            State::Running => {
                if self.given_up {
                    *self = Self::default();
                }
                (restarts_unhealthy && duty.deployment.health_of(entry, unit, instance).0 == Health::Unhealthy)
                    .then_some(Cause::Unhealthy)
            }
            State::Completed | State::Failed if !can.restarts => {
                let status = instance.exit_code.unwrap_or(i32::from(instance.state == State::Failed));
                self.given_up = !entry.service.restart_policy().applies(status, self.by_policy);
                (!self.given_up).then_some(Cause::Policy)
            }
            _ => None,
        })
    }
}

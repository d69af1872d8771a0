//! Keeps running the health checks of every running instance.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::ActiveRevision;
use crate::drive::health;
use crate::engine::events::run_of;
use crate::operator::{Health, Instance, Role, State, Unit};
use crate::plan::snapshot::Snapshot;
use crate::revision::entry::Entry;
use crate::revision::health::HealthCheck;
use crate::{ErrorKind, Result};

/// The longest pause between the probes of an instance that is starting.
const EAGER: Duration = Duration::from_millis(500);

/// The unit, the instance, its run, and whether the backend has a verdict of its own.
type Key = (String, String, i128, bool);

#[derive(Default)]
pub(super) struct Probes {
    tasks: BTreeMap<Key, (Arc<ActiveRevision>, AbortOnDropHandle<()>)>,
    changed: Arc<Notify>,
}

impl Probes {
    /// Returns when a verdict has changed. Safe to cancel.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Has one task for each running instance with checks. One of an earlier revision keeps the checks it had.
    pub fn cover(&mut self, active: Option<&Arc<ActiveRevision>>, snapshot: &Snapshot) {
        let mut earlier = std::mem::take(&mut self.tasks);
        let Some(active) = active else { return };
        for seen in snapshot.units().filter(|seen| seen.unit.identity.role == Role::Service) {
            let unit = &seen.unit;
            let identity = &seen.unit.identity;
            let entry = active.revision.entries.get(&identity.service);
            let entry = entry.filter(|entry| entry.hash(identity.replica) == identity.hash);
            for instance in unit.instances.iter().filter(|instance| instance.state == State::Running) {
                let judged = matches!(instance.health, Health::Healthy | Health::Unhealthy);
                let key = (identity.name.clone(), instance.id.clone(), run_of(instance), judged);
                let kept = earlier.remove(&key).filter(|(old, _)| entry.is_none() || Arc::ptr_eq(old, active));
                let task = kept.or_else(|| {
                    let mut checks = entry?.health_checks();
                    // A container engine that gives a verdict runs Compose's check itself.
                    checks.retain(|check| !(check.by_backend || (check.is_composes && judged)));
                    let probed = Probed {
                        active: active.clone(),
                        entry: entry?.clone(),
                        unit: unit.clone(),
                        instance: instance.clone(),
                    };
                    (!checks.is_empty()).then(|| {
                        (
                            active.clone(),
                            AbortOnDropHandle::new(tokio::spawn(probed.watch(checks, self.changed.clone()))),
                        )
                    })
                });
                self.tasks.extend(task.map(|task| (key, task)));
            }
        }
    }
}

struct Probed {
    active: Arc<ActiveRevision>,
    entry: Arc<Entry>,
    unit: Unit,
    instance: Instance,
}

impl Probed {
    fn recorded(&self) -> (Health, Option<String>) {
        health::health_of(self.active.deployment.site(), &self.entry, &self.unit, &self.instance)
    }

    async fn watch(self, checks: Vec<HealthCheck>, changed: Arc<Notify>) {
        let (health, reason) = self.recorded();
        let mut tallies = vec![Tally::new(health, reason.unwrap_or_default()); checks.len()];
        // A check's next run is set up only when its last has ended, so none pile up.
        let probe = async |at: usize, pause: Duration| {
            sleep(pause).await;
            let runner = self.active.runner().await.map_err(|error| error.with_kind(ErrorKind::Unavailable));
            (at, async { health::probe(runner?, &self.entry, &checks[at], &self.unit, &self.instance).await }.await)
        };
        let mut probes: FuturesUnordered<_> =
            (0..checks.len()).map(|at| probe(at, tallies[at].pause(&checks[at]))).collect();
        let began = Instant::now();
        let mut verdict = health;
        while let Some((at, result)) = probes.next().await {
            // The command that started it probes too, and may have seen it pass.
            if verdict == Health::Starting && self.recorded().0 == Health::Healthy {
                tallies.fill(Tally::new(Health::Healthy, String::new()));
            }
            match result {
                // A lost backend or secret store says nothing about the instance.
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                result => tallies[at].count(&checks[at], result.map_err(|error| error.to_string()), began.elapsed()),
            }
            let worst = [Health::Unhealthy, Health::Starting].into_iter();
            let worst = worst.filter_map(|health| tallies.iter().find(|tally| tally.health == health)).next();
            let (health, reason) = worst.map_or((Health::Healthy, ""), |tally| (tally.health, &tally.reason));
            if std::mem::replace(&mut verdict, health) != health {
                health::record_health(self.active.deployment.site(), &self.unit, &self.instance, health, reason);
                changed.notify_one();
            }
            probes.push(probe(at, tallies[at].pause(&checks[at])));
        }
    }
}

/// One check's results in a row.
#[derive(Clone)]
struct Tally {
    health: Health,
    reason: String,
    passes: u32,
    failures: u32,
}

impl Tally {
    fn new(health: Health, reason: String) -> Self {
        let health = if matches!(health, Health::Healthy | Health::Unhealthy) { health } else { Health::Starting };
        Self { health, reason, passes: 0, failures: 0 }
    }

    fn pause(&self, check: &HealthCheck) -> Duration {
        let interval = check.interval.max(Duration::from_millis(10));
        if self.health == Health::Starting { interval.min(EAGER) } else { interval }
    }

    fn count(&mut self, check: &HealthCheck, result: Result<(), String>, age: Duration) {
        match result {
            Ok(()) => {
                (self.passes, self.failures) = (self.passes.saturating_add(1), 0);
                if self.passes >= check.passes {
                    self.health = Health::Healthy;
                }
            }
            Err(reason) => {
                (self.passes, self.failures, self.reason) = (0, self.failures.saturating_add(1), reason);
                // Eager probes don't use up the time that the check allows for starting.
                let allowed = check.start_period.saturating_add(check.interval.saturating_mul(check.failures));
                if self.failures >= check.failures && (self.health != Health::Starting || age >= allowed) {
                    self.health = Health::Unhealthy;
                }
            }
        }
    }
}

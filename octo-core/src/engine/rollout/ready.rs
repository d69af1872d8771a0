//! Decides when a unit is good, and says why when it isn't.

use std::time::{Duration, Instant};

use futures::StreamExt;
use tokio::sync::watch;

use super::Rollout;
use crate::engine::health::HealthCheck;
use crate::engine::observer::Updates;
use crate::engine::revision::Entry;
use crate::engine::tool::{SHOWN_LINES, UNLIMITED, shorten};
use crate::model::{Map, Restart, Span};
use crate::operator::{Health, Identity, Instance, LogOptions, State, Unit};
use crate::{Error, Result, Timestamp};

const TIMEOUT: u64 = 300;
/// How long a service with no check must stay up at its first start, and in an update.
pub(super) const MOMENT: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(1)];
/// How often a new service with a restart policy may crash, as one does that waits for another that way.
const EARLY_CRASHES: u32 = 3;
/// What a backend that probes by itself may need on top of a check's own time.
const BACKEND_SLACK: Duration = Duration::from_secs(10);
const SLOWEST_EAGER_PROBE: Duration = Duration::from_millis(200);

/// How strictly a unit is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Expectation {
    /// It has been good before.
    Kept,
    /// Nothing of it ran before. Ending with status 0 is fine.
    First,
    /// It takes the place of one that ran.
    Update,
}

/// What one look at a unit says.
enum Sight {
    Waiting(String),
    /// Enough instances run, and the backend has nothing against them.
    Up(Vec<Instance>),
    Done,
}

/// The watch over one unit.
struct Vigil<'a> {
    entry: &'a Entry,
    identity: &'a Identity,
    expectation: Expectation,
    wanted: u32,
    checks: Vec<HealthCheck>,
    /// Restarts from before the change, by instance.
    earlier_restarts: Map<u32>,
    /// The instances that had ended before the change.
    earlier_ended: Vec<String>,
    /// Since when each instance has run without passing the backend's checks.
    unready_since: Map<Instant>,
    last: Option<Unit>,
    /// Probes tell of their last failure here while they run.
    waiting_for: watch::Sender<String>,
}

impl Rollout<'_> {
    pub(super) async fn ready(&self, entry: &Entry, identity: &Identity, expectation: Expectation) -> Result<()> {
        let wanted = if self.runner.target(entry)?.has_workloads() { entry.replicas() } else { 1 };
        self.ready_at(entry, identity, expectation, wanted).await
    }

    /// Waits until `wanted` instances of the unit are good, or its job is done.
    pub(super) async fn ready_at(
        &self,
        entry: &Entry,
        identity: &Identity,
        expectation: Expectation,
        wanted: u32,
    ) -> Result<()> {
        let known = self.before.find(entry.target(), identity).into_iter().flat_map(|unit| &unit.instances);
        let (ended, live): (Vec<_>, Vec<_>) = known.partition(|instance| instance.state.has_ended());
        let earlier_ended = ended.iter().map(|instance| instance.id.clone()).collect();
        let earlier_restarts = live.iter().map(|instance| (instance.id.clone(), instance.restarts)).collect();
        let checks = entry.health_checks();
        let patience =
            checks.iter().map(|check| check.patience().saturating_add(2 * BACKEND_SLACK)).max().unwrap_or_default();
        let default = if entry.is_job() {
            UNLIMITED
        } else {
            patience.max(Duration::from_secs(TIMEOUT)).saturating_mul(wanted.max(1))
        };
        let limit = self
            .options
            .timeout
            .or(self.runner.revision.stack.octoctl.engine.timeout.map(|span| span.0))
            .unwrap_or(default);
        let mut vigil = Vigil {
            entry,
            identity,
            expectation,
            wanted,
            checks,
            earlier_restarts,
            earlier_ended,
            unready_since: Map::new(),
            last: None,
            waiting_for: watch::Sender::default(),
        };

        let watched = self.unless_aborted(async {
            tokio::time::timeout(limit, self.watch(&mut vigil)).await.unwrap_or_else(|_| Err(timed_out(limit)))
        });
        match watched.await {
            Err(error) if error.kind() == crate::ErrorKind::Failed => {
                let waiting_for = vigil.waiting_for.send_replace(String::new());
                let message = match error.hint().filter(|_| !waiting_for.is_empty()) {
                    Some(_) => format!("{} {}: {waiting_for}", entry.name, error.message()),
                    None => format!("{} {}", entry.name, error.message()),
                };
                let lines = error.details().iter().cloned().chain(self.last_lines(entry, vigil.last.as_ref()).await);
                let explained = Error::failed(message).with_details(lines);
                Err(error.hint().into_iter().fold(explained, Error::with_hint))
            }
            Err(error) => Err(error),
            Ok(()) => self.check_exposure(entry).await,
        }
    }

    async fn watch(&self, vigil: &mut Vigil<'_>) -> Result<()> {
        let mut updates = self.change.observer.updates();
        let mut sight = self.look(vigil, &mut updates).await?;
        loop {
            let instances = match sight {
                Sight::Done => return Ok(()),
                Sight::Up(instances) => instances,
                Sight::Waiting(what) => {
                    vigil.waiting_for.send_replace(what);
                    sight = self.look(vigil, &mut updates).await?;
                    continue;
                }
            };
            let (entry, expectation, checks, unit) =
                (vigil.entry, vigil.expectation, vigil.checks.clone(), vigil.last.clone().unwrap_or_default());
            let told = vigil.waiting_for.clone();
            told.send_replace(String::new());
            let proving = self.prove(entry, expectation, &checks, &unit, &instances, &told);
            tokio::pin!(proving);
            let is_same = |now: &[Instance]| now.iter().map(run_of).eq(instances.iter().map(run_of));
            let (mut proved, mut has_looked_since) = (false, false);
            sight = loop {
                tokio::select! {
                    result = &mut proving, if !proved => {
                        // A check that fails because the instance has ended is better told as that.
                        updates = self.change.observer.updates();
                        if let Err(error) = result {
                            self.look(vigil, &mut updates).await?;
                            return Err(error);
                        }
                        (proved, has_looked_since) = (true, true);
                    }
                    next = self.look(vigil, &mut updates) => match next? {
                        Sight::Up(now) if is_same(&now) && has_looked_since => return Ok(()),
                        Sight::Up(now) if is_same(&now) => {}
                        other => break other,
                    },
                }
            };
        }
    }

    /// The next look, or the last one again after a while, as some verdicts come with time alone.
    async fn look(&self, vigil: &mut Vigil<'_>, updates: &mut Updates) -> Result<Sight> {
        let has_looked = updates.has_looked();
        let next = updates.next();
        tokio::pin!(next);
        let snapshot = match tokio::time::timeout(Duration::from_secs(1), &mut next).await {
            Ok(snapshot) => Some(snapshot?),
            Err(_) if has_looked => None,
            Err(_) => Some(next.await?),
        };
        if let Some(snapshot) = snapshot {
            vigil.last = snapshot.find(vigil.entry.target(), vigil.identity).cloned();
        }
        vigil.judge(self.runner.target(vigil.entry)?)
    }

    /// Probes the instances until they pass, and lets them stay up for as long as they must.
    async fn prove(
        &self,
        entry: &Entry,
        expectation: Expectation,
        checks: &[HealthCheck],
        unit: &Unit,
        instances: &[Instance],
        told: &watch::Sender<String>,
    ) -> Result<()> {
        let ours = checks.iter().filter(|check| !check.by_backend);
        let probes: Vec<_> = instances
            .iter()
            .flat_map(|instance| ours.clone().map(move |check| self.probe_eagerly(entry, check, unit, instance, told)))
            .collect();
        if !probes.is_empty() {
            futures::future::try_join_all(probes).await?;
            instances.iter().for_each(|instance| self.deployment.record_health(unit, instance, Health::Healthy, ""));
        }
        let moment = |length: Duration| if checks.is_empty() { length } else { Duration::ZERO };
        let (least, from_start) = match (expectation, entry.service.update_config().monitor) {
            (Expectation::Kept, _) => return Ok(()),
            (Expectation::Update, Some(monitor)) => (monitor.0, false),
            (Expectation::Update, None) => (moment(MOMENT[1]), false),
            (Expectation::First, _) => (moment(MOMENT[0]), !self.runner.target(entry)?.has_workloads()),
        };
        let youngest = instances.iter().filter_map(|instance| instance.started).max().filter(|_| from_start);
        let age = youngest.and_then(|started| Duration::try_from(Timestamp::now().duration_since(started)).ok());
        tokio::time::sleep(least.saturating_sub(age.unwrap_or_default())).await;
        Ok(())
    }

    /// Early failures cost no retries: the check has as long as its own timing would give it.
    async fn probe_eagerly(
        &self,
        entry: &Entry,
        check: &HealthCheck,
        unit: &Unit,
        instance: &Instance,
        told: &watch::Sender<String>,
    ) -> Result<()> {
        let (began, mut pause, mut passes, mut failures) = (Instant::now(), Duration::from_millis(10), 0, 0);
        loop {
            match self.runner.probe(entry, check, unit, instance).await {
                Ok(()) if passes + 1 >= check.passes => return Ok(()),
                Ok(()) => {
                    passes += 1;
                    tokio::time::sleep(check.interval).await;
                }
                Err(error) if failures + 1 >= check.failures && began.elapsed() >= check.patience() => {
                    self.deployment.record_health(unit, instance, Health::Unhealthy, error.message());
                    return Err(Error::failed(format!("is unhealthy: {}", error.message()))
                        .with_details(error.details().to_vec()));
                }
                Err(error) => {
                    (passes, failures) = (0, failures + 1);
                    told.send_replace(error.message().to_owned());
                    tokio::time::sleep(pause.min(check.interval)).await;
                    pause = pause.mul_f32(1.5).min(SLOWEST_EAGER_PROBE.max(began.elapsed() / 20));
                }
            }
        }
    }

    async fn last_lines(&self, entry: &Entry, unit: Option<&Unit>) -> Vec<String> {
        let read = async {
            let unit = unit?;
            let newest = unit.instances.iter().filter(|instance| !instance.outdated);
            let worst = newest.max_by_key(|instance| {
                (instance.state != State::Running, instance.restarts, instance.health != Health::Healthy)
            })?;
            let options = LogOptions { tail: Some(SHOWN_LINES), ..LogOptions::default() };
            let lines = self.runner.target(entry).ok()?.operator.logs(&unit.refer_to(worst), &options).await.ok()?;
            let lines: Vec<_> = lines.filter_map(|line| async { line.ok() }).collect().await;
            Some(
                lines
                    .iter()
                    .map(|line| {
                        format!(
                            "{} | {}",
                            entry.name,
                            shorten(&String::from_utf8_lossy(&self.deployment.masker().bytes(&line.bytes)))
                        )
                    })
                    .collect(),
            )
        };
        tokio::time::timeout(Duration::from_secs(10), read).await.ok().flatten().unwrap_or_default()
    }
}

/// Tells one run of an instance from the next.
fn run_of(instance: &Instance) -> (&str, u32) {
    (&instance.id, instance.restarts)
}

fn timed_out(limit: Duration) -> Error {
    Error::failed(format!("was not ready within {}", Span(limit))).with_hint("`--timeout` gives it longer")
}

impl Vigil<'_> {
    fn judge(&mut self, target: &crate::engine::deployment::Target) -> Result<Sight> {
        let unit = self.last.as_ref().ok_or_else(|| Error::failed("was removed while it started"))?;
        if let Some(problem) = &unit.problem {
            return Err(Error::failed(format!("can't start: {problem}")));
        }
        let instances: Vec<&Instance> =
            unit.instances.iter().filter(|instance| !instance.outdated && instance.state != State::Stopping).collect();
        if let Some(stuck) = instances.iter().find(|instance| instance.stuck) {
            return Err(Error::failed(format!(
                "can't start: {}",
                stuck.reason.as_deref().unwrap_or("the backend gives no reason")
            )));
        }
        let reason = instances.iter().find_map(|instance| instance.reason.clone());
        let waiting = |otherwise: &str| Ok(Sight::Waiting(reason.clone().unwrap_or_else(|| otherwise.to_owned())));
        let all_ended = !instances.is_empty() && instances.iter().all(|instance| instance.state.has_ended());
        if all_ended && !unit.rolling {
            let ending = instances
                .iter()
                .find(|instance| instance.state == State::Completed)
                .unwrap_or(&instances[instances.len() - 1]);
            let is_fine =
                ending.state == State::Completed && (self.entry.is_job() || self.expectation != Expectation::Update);
            return if is_fine { Ok(Sight::Done) } else { Err(ended(ending)) };
        }
        if self.entry.is_job() {
            return waiting("it is still running");
        }
        let is_lenient = self.expectation != Expectation::Update && self.entry.service.restart_policy() != Restart::No;
        for instance in &instances {
            let restarts =
                instance.restarts.saturating_sub(self.earlier_restarts.get(&instance.id).copied().unwrap_or(0));
            let crashes = restarts.saturating_add(u32::from(instance.state == State::Backoff));
            let has_given_up = instance.state == State::Failed && !self.earlier_ended.contains(&instance.id);
            if has_given_up || crashes > if is_lenient { EARLY_CRASHES } else { 0 } {
                return Err(ended(instance));
            }
        }
        let patience = self.checks.iter().filter(|check| check.by_backend).map(HealthCheck::patience).max();
        let passes = |instance: &Instance| patience.is_none() || instance.health == Health::Healthy;
        for instance in instances.iter().filter(|instance| {
            matches!(instance.state, State::Starting | State::Running)
                && !passes(instance)
                && instance.started.is_some()
        }) {
            let since = self.unready_since.entry(instance.id.clone()).or_insert_with(Instant::now);
            if since.elapsed() > patience.unwrap_or_default().saturating_add(BACKEND_SLACK) {
                return Err(Error::failed(format!(
                    "is unhealthy: {}",
                    instance.reason.as_deref().unwrap_or("its check doesn't pass")
                )));
            }
        }
        let is_counted_elsewhere = self.entry.is_on_every_node(target)
            || (target.has_workloads() && self.entry.service.network_owner().is_some());
        let wanted = unit.desired.filter(|_| is_counted_elsewhere).unwrap_or(self.wanted);
        let up: Vec<Instance> = instances
            .iter()
            .filter(|instance| instance.state == State::Running && passes(instance))
            .map(|instance| (*instance).clone())
            .collect();
        if unit.rolling || unit.identity.hash != self.identity.hash || (up.len() as u32) < wanted {
            return waiting(&format!("{} of {wanted} instances are up", up.len()));
        }
        Ok(Sight::Up(up))
    }
}

fn ended(instance: &Instance) -> Error {
    let how = match (instance.state, instance.exit_code) {
        (State::Stopped, _) => "was stopped while it started".to_owned(),
        (_, Some(status)) => format!("exited with status {status}"),
        (_, None) => "ended".to_owned(),
    };
    let restarts = (instance.restarts > 1).then(|| format!(", after {} restarts", instance.restarts));
    let reason = instance.reason.as_ref().map(|reason| format!(" ({reason})"));
    Error::failed(format!("{how}{}{}", restarts.unwrap_or_default(), reason.unwrap_or_default()))
}

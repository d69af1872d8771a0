//! A service's health checks: what they are, one run of one, and the verdicts that `status` shows.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Deployment;
use super::revision::{Entry, FoundTool, Revision};
use super::runner::Runner;
use super::tool::{Answer, Occasion, RUN};
use crate::checks::BuiltIn;
use crate::model::{Healthcheck, Map, Service, Span, Step};
use crate::operator::{Check, Command, Health, Instance, Placement, State, Unit};
use crate::{Result, Timestamp, files};

/// One health check, with its timing.
#[derive(Clone, Debug)]
pub(super) struct HealthCheck {
    pub interval: Duration,
    pub start_period: Duration,
    pub passes: u32,
    pub failures: u32,
    /// It is Compose's `healthcheck`, which a container engine runs by itself too.
    pub is_composes: bool,
    /// The backend runs it, and the engine doesn't.
    pub by_backend: bool,
    timeout: Duration,
    /// For Compose's check, the command is in `args`.
    step: Step,
}

impl HealthCheck {
    /// How long it may fail after a start before the instance is unhealthy.
    pub fn patience(&self) -> Duration {
        self.start_period.saturating_add(self.interval.saturating_mul(self.failures))
    }

    pub fn describe(&self, revision: &Revision) -> String {
        revision.describe(&self.step)
    }
}

/// Stands for Compose's check among the indexes of [`Entry::backend_checks`].
const COMPOSES: usize = u32::MAX as usize;

impl Entry {
    pub fn health_checks(&self) -> Vec<HealthCheck> {
        if self.is_job() {
            return vec![];
        }
        let own = self.service.octocompose.health.iter().enumerate().map(|(index, step)| HealthCheck {
            interval: Span::or_seconds(step.interval, 10),
            start_period: Duration::ZERO,
            passes: step.success_threshold.unwrap_or(1).max(1),
            failures: step.failure_threshold.unwrap_or(3).max(1),
            is_composes: false,
            by_backend: self.backend_checks.contains(&index),
            timeout: Span::or_seconds(step.timeout, 10),
            step: step.clone(),
        });
        self.composes_check().into_iter().chain(own).collect()
    }

    /// The service's `healthcheck` over its image's.
    fn composes_check(&self) -> Option<HealthCheck> {
        let (own, image) = (self.service.healthcheck.as_ref(), self.prepared.healthcheck.as_ref());
        let layers = || own.into_iter().chain(image);
        let args = layers().find(|check| check.disable || !check.test.is_empty())?.command()?;
        let span = |field: fn(&Healthcheck) -> Option<Span>, default| {
            Span::or_seconds(layers().filter_map(field).find(|span| !span.0.is_zero()), default)
        };
        Some(HealthCheck {
            interval: span(|check| check.interval, 30),
            start_period: span(|check| check.start_period, 0),
            passes: 1,
            failures: layers().filter_map(|check| check.retries).find(|retries| *retries > 0).unwrap_or(3),
            is_composes: true,
            by_backend: self.backend_checks.contains(&COMPOSES),
            timeout: span(|check| check.timeout, 30),
            step: Step { tool: "healthcheck".into(), args, ..Step::default() },
        })
    }
}

/// Which of the entry's checks its backend runs.
pub(super) fn backend_checks(entry: &Entry, tools: &Map<FoundTool>, placement: &Placement) -> Vec<usize> {
    if !placement.capabilities.health {
        return vec![];
    }
    let steps = entry.service.octocompose.health.iter().enumerate();
    let own = steps
        .filter(|(_, step)| backend_check(&entry.name, &entry.service, step, tools).is_some())
        .map(|(index, _)| index);
    own.chain(entry.composes_check().map(|_| COMPOSES)).collect()
}

/// `step` as something that a backend can run, unless it needs this host.
pub(super) fn backend_check(name: &str, service: &Service, step: &Step, tools: &Map<FoundTool>) -> Option<Check> {
    if step.tool == RUN {
        return Some(Check::Exec(service.entrypoint.iter().flatten().chain(&step.args).cloned().collect()));
    }
    match tools.get(&step.tool).and_then(|tool| tool.image.as_ref()) {
        Some(tool) => Some(Check::Image {
            image: tool.image.clone()?,
            argv: tool.argv().into_iter().chain(step.args.clone()).collect(),
        }),
        None => native_check(name, step),
    }
}

/// A built-in check of the service's own port, as a backend's probe.
pub(super) fn native_check(name: &str, step: &Step) -> Option<Check> {
    let check = super::validate::built_in(&step.tool, &step.args)?;
    let port = check.address().own_port(name)?;
    match check {
        BuiltIn::Tcp(_) => Some(Check::Tcp(port)),
        BuiltIn::Http { path, tls, .. } => Some(Check::Http { port, path, tls }),
        BuiltIn::Grpc { service, tls: false, path, .. } if path.starts_with("/grpc.health.v1") => {
            Some(Check::Grpc { port, service })
        }
        _ => None,
    }
}

impl Runner {
    /// One run of one check, ended at its timeout. The error says why it failed.
    pub async fn probe(&self, entry: &Entry, check: &HealthCheck, unit: &Unit, instance: &Instance) -> Result<()> {
        let (instance, filling) = (unit.refer_to(instance), self.filling(entry, &unit.identity));
        if !check.is_composes {
            let occasion = Occasion { filling, instance: Some(&instance), env: Map::new(), timeout: check.timeout };
            return self.pass(&check.step, &occasion).await.map(drop);
        }
        let command = Command { timeout: Some(Span(check.timeout)), ..filling.command(&check.step.args, &Map::new())? };
        match self.capture_exec(entry, &instance, &command).await {
            Ok(output) if output.status == 0 => Ok(()),
            Ok(output) => Err(Answer::read(&output).failure("healthcheck")),
            Err(error) => Err(error.context("healthcheck")),
        }
    }
}

/// A verdict on one run of one instance. Losing it only costs a probe.
#[derive(Serialize, Deserialize)]
struct Recorded {
    started: Option<Timestamp>,
    since: Timestamp,
    health: Health,
    reason: String,
}

impl Deployment {
    fn verdict_file(&self, unit: &Unit, instance: &Instance) -> std::path::PathBuf {
        self.dir().join("health").join(&unit.identity.name).join(&crate::text::sha256(&instance.id)[..16])
    }

    fn recorded_health(&self, unit: &Unit, instance: &Instance) -> Option<Recorded> {
        let recorded: Recorded =
            serde_json::from_slice(&std::fs::read(self.verdict_file(unit, instance)).ok()?).ok()?;
        (recorded.started == instance.started).then_some(recorded)
    }

    /// Records a verdict for `status`.
    pub(super) fn record_health(&self, unit: &Unit, instance: &Instance, health: Health, reason: &str) {
        let reason = self.masker().text(reason);
        let verdict = Recorded { started: instance.started, since: Timestamp::now(), health, reason: reason.clone() };
        if self.recorded_health(unit, instance).is_none_or(|known| known.health != health || known.reason != reason) {
            let _ = files::replace(
                &self.verdict_file(unit, instance),
                &serde_json::to_vec(&verdict).unwrap_or_default(),
                false,
            );
        }
    }

    pub(super) fn forget_health(&self, unit: &crate::operator::Identity) {
        let _ = files::remove(&self.dir().join("health").join(&unit.name));
    }

    /// The worse of the backend's verdict and the recorded one for this very run of the instance.
    pub(super) fn health_of(&self, entry: &Entry, unit: &Unit, instance: &Instance) -> (Health, Option<String>) {
        let checks = entry.health_checks();
        if checks.is_empty() || instance.state != State::Running {
            return (if instance.state == State::Running { instance.health } else { Health::None }, None);
        }
        let reason = instance.reason.as_ref().filter(|_| instance.health != Health::Healthy);
        let backends = (instance.health, reason.map(|reason| self.masker().reason(entry, reason)));
        let decided = matches!(instance.health, Health::Healthy | Health::Unhealthy);
        let backend_knows_all = checks.iter().all(|check| check.by_backend || (check.is_composes && decided));
        if backend_knows_all
            || instance.health == Health::Unhealthy
            || (!decided && checks.iter().any(|check| check.by_backend))
        {
            return backends;
        }
        match self.recorded_health(unit, instance) {
            // The backend never saw the check pass, so it still excuses the failures as those of a slow start.
            Some(Recorded { since, .. }) if instance.failing_since.is_some_and(|failing| failing > since) => {
                (Health::Unhealthy, None)
            }
            Some(Recorded { health, reason, .. }) => (health, Some(reason).filter(|reason| !reason.is_empty())),
            None => (Health::Starting, None),
        }
    }
}

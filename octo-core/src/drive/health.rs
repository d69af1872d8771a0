//! Runs health checks, and keeps the verdicts that `status` shows.

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::Instant;

use super::listening;
use super::runner::Runner;
use super::site::Site;
use super::tool::{self, Answer, Invocation};
use super::verdicts::Recorded;
use crate::model::{Map, Span};
use crate::operator::{Command, Health, Instance, State, Unit};
use crate::plan::step::Probe;
use crate::revision::entry::Entry;
use crate::revision::health::HealthCheck;
use crate::{Error, Result, Timestamp, files};

/// One run of one check, ended at its timeout. The error says why it failed.
pub(crate) async fn probe(
    runner: &Runner,
    entry: &Entry,
    check: &HealthCheck,
    unit: &Unit,
    instance: &Instance,
) -> Result<()> {
    let instance = unit.refer_to(instance);
    let filling = runner.filling(entry, &unit.identity);
    if !check.is_composes {
        let invocation = Invocation { filling, instance: Some(&instance), env: Map::new(), timeout: check.timeout };
        return tool::pass(runner, &check.step, &invocation).await.map(drop);
    }
    let command = Command { timeout: Some(Span(check.timeout)), ..filling.command(&check.step.args, &Map::new())? };
    match tool::capture_exec(runner, entry, &instance, &command).await {
        Ok(output) if output.status == 0 => Ok(()),
        Ok(output) => Err(Answer::read(&output).failure("healthcheck", &runner.site.masker)),
        Err(error) => Err(error.context("healthcheck")),
    }
}

fn verdict_file(site: &Site, unit: &Unit, instance: &Instance) -> std::path::PathBuf {
    site.dir.join("health").join(&unit.identity.name).join(&crate::text::sha256(&instance.id)[..16])
}

fn recorded_health(site: &Site, unit: &Unit, instance: &Instance) -> Option<Recorded> {
    site.verdicts.read(&verdict_file(site, unit, instance)).filter(|recorded| recorded.started == instance.started)
}

/// Records a verdict for `status`.
pub(crate) fn record_health(site: &Site, unit: &Unit, instance: &Instance, health: Health, reason: &str) {
    let reason = site.masker.text(reason);
    let verdict = Recorded { started: instance.started, since: Timestamp::now(), health, reason: reason.clone() };
    if recorded_health(site, unit, instance).is_none_or(|known| known.health != health || known.reason != reason) {
        site.verdicts.write(&verdict_file(site, unit, instance), verdict);
    }
}

/// The recorded verdicts, each with its unit and instance.
pub(crate) fn all_verdicts(site: &Site) -> Vec<(String, Recorded)> {
    let root = site.dir.join("health");
    let children = |dir: &std::path::Path| dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let named = |file: std::path::PathBuf| {
        Some((file.strip_prefix(&root).ok()?.to_str()?.to_owned(), site.verdicts.read(&file)?))
    };
    children(&root).flat_map(|unit| children(&unit)).filter_map(named).collect()
}

/// Takes in [`all_verdicts`] of an agent on another machine, but for those that it has yet to reach.
pub(crate) fn adopt_verdicts(site: &Site, verdicts: Vec<(String, Recorded)>) {
    let is_safe = |name: &str| name.split('/').all(crate::text::is_name);
    for (name, verdict) in verdicts.into_iter().filter(|(name, it)| is_safe(name) && it.health != Health::Starting) {
        site.verdicts.adopt(site.dir.join("health").join(name), verdict);
    }
}

pub(crate) fn forget_health(site: &Site, unit: &crate::operator::Identity) {
    let _ = files::remove(&site.dir.join("health").join(&unit.name));
}

/// The worse of the backend's verdict and the recorded one for this very run of the instance.
pub(crate) fn health_of(site: &Site, entry: &Entry, unit: &Unit, instance: &Instance) -> (Health, Option<String>) {
    let checks = entry.health_checks();
    if checks.is_empty() || instance.state != State::Running {
        return (if instance.state == State::Running { instance.health } else { Health::None }, None);
    }
    let reason = instance.reason.as_ref().filter(|_| instance.health != Health::Healthy);
    let backends = (instance.health, reason.map(|reason| site.masker.reason(entry, reason)));
    let decided = matches!(instance.health, Health::Healthy | Health::Unhealthy);
    let backend_knows_all = checks.iter().all(|check| check.by_backend || (check.is_composes && decided));
    if backend_knows_all
        || instance.health == Health::Unhealthy
        || (!decided && checks.iter().any(|check| check.by_backend))
    {
        return backends;
    }
    match recorded_health(site, unit, instance) {
        // The backend never saw the check pass, so it still excuses the failures as those of a slow start.
        Some(Recorded { since, .. }) if instance.failing_since.is_some_and(|failing| failing > since) => {
            (Health::Unhealthy, None)
        }
        Some(Recorded { health, reason, .. }) => (health, Some(reason).filter(|reason| !reason.is_empty())),
        None => (Health::Starting, None),
    }
}

/// The worst verdict on a unit's running instances.
pub(super) fn of_unit(site: &Site, entry: &Entry, unit: &Unit) -> Health {
    let verdicts: Vec<Health> =
        unit.instances.iter().map(|instance| health_of(site, entry, unit, instance).0).collect();
    let worst_first = [Health::Unhealthy, Health::Starting, Health::Unknown, Health::Healthy];
    worst_first.into_iter().find(|health| verdicts.contains(health)).unwrap_or_default()
}

/// Probes new instances until they pass the checks that their backend doesn't run, and hold their port.
/// `tell` hears of each failure.
pub(super) async fn prove(runner: &Runner, entry: &Entry, asked: &Probe, tell: &(dyn Fn(&Error) + Sync)) -> Result<()> {
    let checks = entry.health_checks();
    let mut probes = vec![];
    for instance in &asked.instances {
        for check in checks.iter().filter(|check| !check.by_backend) {
            probes.push(probe_eagerly(runner, entry, check, &asked.unit, instance, tell));
        }
    }
    try_join_all(probes).await?;
    for instance in &asked.instances {
        // After the checks, which may give it far longer, and which a stranger's answer would pass.
        if let Some(process) = listening::Process::of(&runner.site, entry, &asked.unit.identity, instance) {
            listening::await_port(runner, &process, tell).await?;
        }
    }
    for instance in asked.instances.iter().filter(|_| !checks.is_empty()) {
        record_health(&runner.site, &asked.unit, instance, Health::Healthy, "");
    }
    Ok(())
}

/// Early failures cost no retries: the check has as long as its own timing would give it.
async fn probe_eagerly(
    runner: &Runner,
    entry: &Entry,
    check: &HealthCheck,
    unit: &Unit,
    instance: &Instance,
    tell: &(dyn Fn(&Error) + Sync),
) -> Result<()> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(200);
    let began = Instant::now();
    let mut pause = Duration::from_millis(10);
    let mut passes = 0;
    let mut failures = 0;
    loop {
        match probe(runner, entry, check, unit, instance).await {
            Ok(()) if passes + 1 >= check.passes => return Ok(()),
            Ok(()) => {
                passes += 1;
                tokio::time::sleep(check.interval).await;
            }
            Err(error) if failures + 1 >= check.failures && began.elapsed() >= check.patience() => {
                record_health(&runner.site, unit, instance, Health::Unhealthy, error.message());
                return Err(
                    Error::failed(format!("is unhealthy: {}", error.message())).with_details(error.details().to_vec())
                );
            }
            Err(error) => {
                passes = 0;
                failures += 1;
                tell(&error);
                tokio::time::sleep(pause.min(check.interval)).await;
                pause = pause.mul_f32(1.5).min(LONGEST_PAUSE.max(began.elapsed() / 20));
            }
        }
    }
}

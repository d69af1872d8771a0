//! Records events, gives them back, and makes them of what instances do by themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::agent::station::Station;
use super::tracker::Tracker;
use super::{Deployment, EventOptions};
use crate::drive::health;
use crate::drive::site::Site;
use crate::event::{Event, EventKind};
use crate::operator::{Health, Instance, Role, State, Unit};
use crate::plan::snapshot::Snapshot;
use crate::revision::Revision;
use crate::state::journal::{self, Reader, Sighting};
use crate::{Result, Timestamp};

const POLL: Duration = Duration::from_millis(100);
const VISIT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn events(deployment: &Deployment, options: &EventOptions) -> BoxStream<'static, Result<Event>> {
    let EventOptions { since, follow, .. } = *options;
    let journals = Journals {
        deployment: deployment.clone(),
        own: Reader::after(deployment.dir(), 0),
        visited: None,
        agents_serial: 0,
        given: BTreeSet::new(),
    };
    let read = move |journals: Option<Journals>| async move {
        let mut journals = journals?;
        let is_first = journals.visited.is_none();
        tokio::time::sleep(if is_first { Duration::ZERO } else { POLL }).await;
        Some((stream::iter(journals.read().await), follow.then_some(journals)))
    };
    let mut events = stream::unfold(Some(journals), read).flatten().boxed();
    if follow {
        let watcher = stream::once(record_sightings(deployment.clone())).filter_map(|()| async { None });
        events = stream::select(events, watcher).boxed();
    }
    events.filter(move |event| std::future::ready(Some(event.time) >= since)).map(Ok).boxed()
}

/// This host's journal, and that of an agent at the backend, which has the events of all callers.
struct Journals {
    deployment: Deployment,
    own: Reader,
    visited: Option<Instant>,
    agents_serial: u64,
    /// What tells each line that only one of the two has had so far.
    given: BTreeSet<String>,
}

impl Journals {
    async fn read(&mut self) -> Vec<Event> {
        let mut lines = self.own.read();
        let station = Station::of(self.deployment.site());
        if self.visited.is_none_or(|at| at.elapsed() > VISIT_INTERVAL) {
            match async { station.as_ref()?.events_after(self.agents_serial).await.into() }.await {
                Some(Ok(theirs)) => {
                    self.agents_serial = theirs.last().map_or(self.agents_serial, |last| last.serial);
                    lines.extend(theirs);
                    lines.sort_by_key(|line| line.event.time);
                }
                Some(Err(error)) if self.visited.is_none() => self.deployment.site().reporter.warn(error),
                _ => {}
            }
            self.visited = Some(Instant::now());
        }
        if self.agents_serial > 0 {
            lines.retain(|line| !self.given.remove(&line.identity()) && self.given.insert(line.identity()));
        }
        lines.into_iter().map(|line| line.event).collect()
    }
}

async fn record_sightings(deployment: Deployment) {
    let mut tracker = Tracker::new(&deployment);
    let mut detector = EventDetector::default();
    loop {
        if let Ok(snapshot) = tracker.updates.next_look().await
            && tracker.reread().await.is_ok()
        {
            detector.record(&tracker.deployment, tracker.revision.as_deref(), &snapshot);
        }
    }
}

/// Compares each snapshot with the one before. Any number may watch one deployment: the journal drops repeats.
#[derive(Default)]
pub(super) struct EventDetector {
    /// By unit and instance. Unset before the first look, which only takes note.
    last: Option<BTreeMap<(String, String), Instance>>,
    unhealthy: BTreeSet<String>,
    /// The failures that backends last told of the schedules that they keep.
    failed_runs: BTreeSet<String>,
}

impl EventDetector {
    /// Records what has happened, and gives it.
    pub fn record(&mut self, deployment: &Deployment, revision: Option<&Revision>, snapshot: &Snapshot) -> Vec<Event> {
        let mut instances = BTreeMap::new();
        let mut unhealthy = BTreeSet::new();
        let mut events = vec![];
        for seen in snapshot.units().filter(|seen| seen.unit.identity.role == Role::Service && !seen.unit.foreign) {
            let unit = &seen.unit;
            let service = &seen.unit.identity.service;
            let entry = revision.and_then(|revision| revision.entries.get(service));
            let is_workload = deployment.site().target(&seen.target).is_ok_and(|target| target.has_workloads());
            for instance in &unit.instances {
                let key = (unit.identity.name.clone(), instance.id.clone());
                let name = match entry.filter(|entry| entry.replicas() > 1) {
                    Some(_) if is_workload => format!("{service} ({})", instance.id),
                    Some(_) => format!("{service}-{}", unit.identity.replica.saturating_add(1)),
                    None => service.clone(),
                };
                let mut tell = |kind: EventKind, subject: String, run: &Instance, what: String| {
                    let number = revision.map(|revision| revision.number);
                    let event = deployment.site().event(kind, Some(service), number, format!("{name} {what}"));
                    let sighting = Sighting { subject, fact: format!("{kind} {}", run_of(run)) };
                    let _ = journal::append(deployment.dir(), event.clone(), Some(sighting));
                    events.push(event);
                };
                if let Some(last) = &self.last {
                    // A unit of a revision that hasn't been read yet may have secrets that the masker lacks.
                    let own = entry.filter(|entry| seen.is_of(entry));
                    let reason =
                        own.zip(instance.reason.as_ref()).map(|(entry, it)| deployment.site().masker.reason(entry, it));
                    for (kind, run, what) in endings(last.get(&key), instance, reason.as_deref()) {
                        tell(kind, format!("{kind} {} {}", instance.id, run_of(run)), run, what);
                    }
                }
                let subject = health_subject(unit, instance, is_workload);
                let was_unhealthy = self.unhealthy.contains(&subject);
                let checked = entry.filter(|_| instance.state == State::Running);
                let (health, reason) = checked
                    .map(|entry| health::health_of(deployment.site(), entry, unit, instance))
                    .unwrap_or_default();
                if health == Health::Unhealthy && !was_unhealthy && self.last.is_some() {
                    let reason = reason.filter(|_| entry.is_some_and(|entry| seen.is_of(entry)));
                    let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                    tell(EventKind::Unhealthy, subject.clone(), instance, format!("is unhealthy{reason}"));
                } else if health == Health::Healthy && was_unhealthy {
                    tell(EventKind::Healthy, subject.clone(), instance, "is healthy again".into());
                }
                if health == Health::Unhealthy || (was_unhealthy && health != Health::Healthy) {
                    unhealthy.insert(subject);
                }
                instances.insert(key, instance.clone());
            }
        }
        self.last = Some(instances);
        self.unhealthy = unhealthy;
        if let Some(revision) = revision {
            events.extend(self.record_failed_runs(deployment.site(), revision, snapshot));
        }
        events
    }

    fn record_failed_runs(&mut self, site: &Site, revision: &Revision, snapshot: &Snapshot) -> Vec<Event> {
        let known = std::mem::take(&mut self.failed_runs);
        let mut events = vec![];
        for seen in snapshot.units().filter(|seen| seen.unit.identity.role == Role::Schedule) {
            let service = &seen.unit.identity.service;
            let place = revision.entries.get(service).zip(site.targets.get(&seen.target));
            let Some(message) = place.and_then(|(entry, target)| seen.failed_run(entry, target)) else { continue };
            if !known.contains(&message) {
                let event = site.event(EventKind::Failed, Some(service), Some(revision.number), message.clone());
                let sighting = Sighting { subject: format!("schedule {}", seen.name()), fact: event.message.clone() };
                let _ = journal::append(&site.dir, event.clone(), Some(sighting));
                events.push(event);
            }
            self.failed_runs.insert(message);
        }
        events
    }
}

/// A replica stays the same subject when it gets a new instance.
fn health_subject(unit: &Unit, instance: &Instance, is_workload: bool) -> String {
    format!("health {}", if is_workload { &instance.id } else { &unit.identity.name })
}

/// Tells one run of an instance's process from the next.
pub(super) fn run_of(instance: &Instance) -> i128 {
    instance.started.map_or(instance.restarts.into(), Timestamp::as_nanosecond)
}

/// The ends and restarts between two looks at an instance, each with the run that it concerns.
fn endings<'a>(
    before: Option<&'a Instance>,
    now: &'a Instance,
    reason: Option<&str>,
) -> Vec<(EventKind, &'a Instance, String)> {
    let is_down = |run: &Instance| matches!(run.state, State::Backoff | State::Failed | State::Completed);
    let how = || {
        let status = now.exit_code.map(|code| format!(" with status {code}")).unwrap_or_default();
        format!("exited{status}{}", reason.map(|reason| format!(" ({reason})")).unwrap_or_default())
    };
    let mut found = vec![];
    // Backends differ in whether they count a restart before or after its backoff.
    let restarted = before.filter(|before| {
        let ran_again = now.state == State::Running || (now.started.is_some() && is_down(now));
        ran_again && run_of(before) != run_of(now) && (now.restarts > before.restarts || before.state == State::Backoff)
    });
    if let Some(before) = restarted {
        found.extend((!is_down(before)).then(|| (EventKind::Crashed, before, how())));
        found.push((EventKind::Restarted, now, "was restarted by its policy".to_owned()));
    }
    if is_down(now)
        && (restarted.is_some() || before.is_none_or(|before| !is_down(before) && before.state != State::Stopping))
    {
        found.push((if now.state == State::Completed { EventKind::Completed } else { EventKind::Crashed }, now, how()));
    }
    found
}

#[cfg(test)]
mod tests {
    use EventKind::{Completed, Crashed, Restarted};

    use super::*;

    #[test]
    fn only_what_an_instance_does_by_itself_is_an_event() {
        let run = |(state, restarts, second)| {
            let started = Timestamp::from_second(second).ok();
            Instance { restarts, started, ..Instance::new("a", state) }
        };
        let running = (State::Running, 0, 1);
        for (before, now, expected) in [
            (running, running, &[][..]),
            (running, (State::Stopped, 0, 1), &[]),
            (running, (State::Running, 0, 2), &[]),
            ((State::Stopping, 0, 1), (State::Failed, 0, 1), &[]),
            ((State::Backoff, 0, 1), (State::Backoff, 0, 1), &[]),
            (running, (State::Failed, 0, 1), &[Crashed]),
            (running, (State::Completed, 0, 1), &[Completed]),
            (running, (State::Backoff, 1, 1), &[Crashed]),
            (running, (State::Running, 1, 2), &[Crashed, Restarted]),
            ((State::Backoff, 1, 1), (State::Running, 1, 2), &[Restarted]),
            ((State::Backoff, 0, 1), (State::Backoff, 1, 2), &[Restarted, Crashed]),
        ] {
            let kinds: Vec<_> =
                endings(Some(&run(before)), &run(now), None).into_iter().map(|(kind, ..)| kind).collect();
            assert_eq!(kinds, expected, "{before:?} to {now:?}");
        }
    }
}

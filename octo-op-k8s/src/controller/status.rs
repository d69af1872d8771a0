//! A Stack's status, from what became of its spec and from how its services are.

use octo_core::Timestamp;
use octo_core::engine::{ServiceStatus, Status};
use octo_core::operator::State;

use super::definitions::{Condition, ServiceSummary, StackStatus, Truth};

pub(super) const MESSAGE_LIMIT: usize = 4000;
const LISTED_SERVICES: usize = 200;

/// What became of the spec.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Verdict {
    Applying,
    /// It is this revision.
    Applied(u32),
    /// It was refused, and nothing was changed.
    Invalid(String),
    /// Something kept it from being applied, and it will be tried again.
    Retrying(String),
    /// Its update failed, and the last good revision was brought back.
    RolledBack(String),
    /// Its change failed, and was left as it is.
    Failed(String),
    Deleting,
}

/// All that a status is made from.
pub(super) struct Standing<'a> {
    pub generation: i64,
    pub verdict: &'a Verdict,
    /// Unset if the services were not looked at. What the status said of them then stays.
    pub seen: Option<&'a Status>,
    /// How the services differ from their revision, if they do.
    pub drift: Option<&'a str>,
}

impl Standing<'_> {
    /// The status that follows `last`.
    pub fn after(&self, last: &StackStatus) -> StackStatus {
        let trouble = self.drift.map(|drift| ("Drifted", drift.to_owned()));
        let trouble = trouble.or_else(|| Some(("NotReady", unready(self.seen?)?)));
        let (reason, message) = match self.verdict {
            Verdict::Applying => ("Applying", "the spec is being applied".to_owned()),
            Verdict::Applied(number) => trouble.clone().unwrap_or(("Ready", format!("revision {number} is ready"))),
            Verdict::Invalid(message) => ("Invalid", message.clone()),
            Verdict::Retrying(message) => ("Retrying", message.clone()),
            Verdict::RolledBack(message) => ("RolledBack", message.clone()),
            Verdict::Failed(message) => ("Failed", message.clone()),
            Verdict::Deleting => ("Deleting", "the services are being removed; volumes stay".to_owned()),
        };
        let is_stalled = matches!(self.verdict, Verdict::Invalid(_) | Verdict::RolledBack(_) | Verdict::Failed(_));
        let is_reconciling = !is_stalled && !matches!(reason, "Ready" | "NotReady");
        let condition = |kind, holds, reason, message: &str| {
            condition(find(last, kind), self.generation, kind, holds, (reason, shorten(message, MESSAGE_LIMIT)))
        };
        let mut conditions = vec![condition("Ready", reason == "Ready", reason, &message)];
        // By convention these two are there only while they hold.
        conditions.extend(is_reconciling.then(|| condition("Reconciling", true, reason, &message)));
        conditions.extend(is_stalled.then(|| condition("Stalled", true, reason, &message)));
        conditions.extend(match (self.seen, &trouble) {
            (None, _) => find(last, "Available").cloned(),
            (Some(_), Some((reason, message))) => Some(condition("Available", false, reason, message)),
            (Some(_), None) => Some(condition("Available", true, "Ready", "every service is ready")),
        });

        let mut status =
            StackStatus { observed_generation: Some(self.generation), conditions: Some(conditions), ..last.clone() };
        if let Some(seen) = self.seen {
            let ready = seen.services.iter().filter(|service| is_ready(service)).count();
            status.revision = Some(seen.revision.unwrap_or_default().into());
            status.ready = Some(format!("{ready}/{}", seen.services.len()));
            status.services = Some(seen.services.iter().take(LISTED_SERVICES).map(service).collect());
        }
        status
    }
}

/// A condition, which keeps the time of the `last` unless it has turned.
pub(super) fn condition(
    last: Option<&Condition>,
    generation: i64,
    kind: &str,
    holds: bool,
    why: (&str, String),
) -> Condition {
    let status = if holds { Truth::True } else { Truth::False };
    let since = last.filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
    Condition {
        kind: kind.to_owned(),
        status,
        reason: why.0.to_owned(),
        message: why.1,
        observed_generation: generation,
        last_transition_time: since.unwrap_or_else(now),
    }
}

pub(super) fn find<'a>(status: &'a StackStatus, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().flatten().find(|condition| condition.kind == kind)
}

pub(super) fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

fn service(service: &ServiceStatus) -> ServiceSummary {
    ServiceSummary {
        name: service.name.clone(),
        state: service.state.to_string(),
        health: service.health.to_string(),
        desired: service.desired.into(),
        ready: service.ready.into(),
    }
}

fn is_ready(service: &ServiceStatus) -> bool {
    // Only an external service runs without an instance.
    let is_external = service.state == State::Running && service.instances.is_empty();
    service.state == State::Completed || is_external || service.ready >= service.desired
}

/// What keeps the services from all being ready.
pub(super) fn unready(seen: &Status) -> Option<String> {
    let describe = |service: &ServiceStatus| {
        let ServiceStatus { name, state, ready, desired, .. } = service;
        let reason = service.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        format!("{name} is {state}, with {ready} of {desired} ready{reason}")
    };
    let waiting: Vec<String> = seen.services.iter().filter(|service| !is_ready(service)).map(describe).collect();
    match seen.revision {
        None => Some("nothing has been started".to_owned()),
        Some(_) => (!waiting.is_empty()).then(|| waiting.join("; ")),
    }
}

/// `text`, cut to about `limit` bytes.
pub(super) fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(limit)]) }
}

//! What a service's health checks are, and which of them its backend runs.

use std::time::Duration;

use super::entry::Entry;
use super::{FoundTool, RUN, Revision};
use crate::checks::BuiltIn;
use crate::deferred;
use crate::model::{Map, Service, Step};
use crate::operator::{Check, Placement};

/// One health check, with its timing.
#[derive(Clone, Debug)]
pub(crate) struct HealthCheck {
    pub interval: Duration,
    pub start_period: Duration,
    pub passes: u32,
    pub failures: u32,
    /// It is Compose's `healthcheck`, which a container engine runs by itself too.
    pub is_composes: bool,
    /// The backend runs it, and the engine doesn't.
    pub by_backend: bool,
    pub timeout: Duration,
    /// For Compose's check, the command is in `args`.
    pub step: Step,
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
pub(crate) const COMPOSES: usize = u32::MAX as usize;

/// Which of the entry's checks its backend runs.
pub(crate) fn backend_checks(entry: &Entry, tools: &Map<FoundTool>, placement: &Placement) -> Vec<usize> {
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
pub(crate) fn backend_check(name: &str, service: &Service, step: &Step, tools: &Map<FoundTool>) -> Option<Check> {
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
pub(crate) fn native_check(name: &str, step: &Step) -> Option<Check> {
    let check = built_in(&step.tool, &step.args)?;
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

/// The built-in check of a step whose text has no placeholders left.
pub(crate) fn built_in(tool: &str, args: &[String]) -> Option<BuiltIn> {
    BuiltIn::parse(tool, args).ok().flatten().filter(|_| !args.iter().any(|arg| deferred::is_deferred(arg)))
}

//! The table of checks.

mod abilities;
mod ending;
mod inputs;
mod logs;
mod ports;
mod projects;
mod starting;
mod stopping;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::bench::Bench;
use crate::Error;
use crate::operator::{Capabilities, Granularity};

pub struct Check {
    pub name: &'static str,
    pub requires: &'static str,
    pub place: Place,
    /// Why it doesn't apply to an operator.
    pub lacks: fn(&Capabilities) -> Option<String>,
    pub run: for<'a> fn(&'a Bench<'a>) -> BoxFuture<'a, Checked>,
}

/// Where and when a check runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// In the context's project, beside others.
    Shared,
    /// In a project of its own: it concerns a whole one, or may block an operator that takes one call at a time.
    Own,
    /// In the context's project, when all others have ended.
    Last,
}

/// A check that comes to its end has still failed if it has noted [faults](Bench::fault).
pub type Checked = Result<(), Halt>;

/// Why a check can't go on.
pub enum Halt {
    Failed(Error),
    Skipped(String),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

fn skip(reason: impl Into<String>) -> Checked {
    Err(Halt::Skipped(reason.into()))
}

/// The result of an optional method. The check is skipped if the operator doesn't have that.
fn if_supported<T>(result: crate::Result<T>) -> Result<T, Halt> {
    result.map_err(|error| match error.kind() {
        crate::ErrorKind::Unsupported => Halt::Skipped(error.to_string()),
        _ => Halt::Failed(error),
    })
}

fn always(_: &Capabilities) -> Option<String> {
    None
}

fn unless_limited(can: &Capabilities, key: &str) -> Option<String> {
    can.limits
        .iter()
        .any(|limit| limit.key == key)
        .then(|| format!("the operator declares that it can't honour `{key}`"))
}

fn with_workloads(can: &Capabilities) -> Option<String> {
    (can.granularity != Granularity::Workload).then(|| "the operator's units are replicas".into())
}

macro_rules! honours {
    ($key:literal) => {
        |can| unless_limited(can, $key)
    };
}

macro_rules! declares {
    ($ability:ident) => {
        |can| (!can.$ability).then(|| concat!("the operator doesn't declare `", stringify!($ability), "`").into())
    };
}

macro_rules! checks {
    ($($name:literal, $place:ident, $lacks:expr, $run:path, $requires:literal;)*) => {
        &[$(Check { name: $name, requires: $requires, place: Place::$place, lacks: $lacks, run: |bench| $run(bench).boxed() }),*]
    };
}

pub const ALL: &[Check] = checks! {
    "apply", Shared, always, starting::apply,
        "a unit keeps its identity, any process sees it, and applying it again leaves it alone";
    "apply-resume", Own, always, starting::resume,
        "an `apply` that was cut short is finished by the next";
    "stop", Shared, always, stopping::stop,
        "`stop` sends SIGTERM once and can be repeated; the unit stays, and can be started again";
    "stop-waits", Shared, honours!("stop_grace_period"), stopping::waits,
        "`stop` gives the grace period, and returns only when the unit has ended";
    "stop-kills", Own, honours!("stop_grace_period"), stopping::kills,
        "`stop` kills a unit that outlasts its grace period";
    "stop-children", Own, always, stopping::children,
        "`stop` leaves no child of the main process";
    "stop-signal", Shared, honours!("stop_signal"), stopping::signal,
        "`stop` sends the unit's `stop_signal`";
    "remove", Shared, always, stopping::remove,
        "`remove` ends a running unit; a missing unit is no error to it or to `stop`";
    "exit-status", Shared, always, ending::status,
        "a job ends as `completed` or `failed` with its status, and has stdout and stderr in its log";
    "exit-signal", Shared, always, ending::signal,
        "a job that a signal ends has failed, with 128 plus the signal's number";
    "run", Shared, always, ending::run,
        "`run` gives a one-off's output and status";
    "inputs", Shared, always, inputs::unchanged,
        "arguments, variables and files arrive unchanged";
    "entrypoint", Shared, honours!("entrypoint"), inputs::entrypoint,
        "`entrypoint` and then `command` are the command line";
    "environment", Shared, always, inputs::environment,
        "a unit gets none of the caller's other variables";
    "working-dir", Shared, honours!("working_dir"), inputs::working_dir,
        "a unit starts in its `working_dir`; a process without one, in the stack's folder";
    "file-modes", Shared, always, inputs::modes,
        "files have their modes, and any bytes";
    "secret-removal", Shared, always, inputs::secret_removal,
        "`remove` leaves no copy of a unit's secrets in the operator's folders";
    "ports", Shared, always, ports::listening,
        "`reach` and the published port lead to where the unit listens";
    "logs", Shared, always, logs::lines,
        "a log has its lines in order, and honours `tail`";
    "log-follow", Shared, always, logs::follow,
        "a followed log gives each new line once";
    "log-times", Shared, always, logs::times,
        "a line keeps its time, a later one has a later time, and `since` goes by them";
    "log-text", Shared, always, logs::text,
        "control codes, backslashes, long lines and a last line without an end are kept";
    "log-blanks", Shared, always, logs::blanks,
        "empty lines and trailing spaces are kept";
    "log-bytes", Shared, always, logs::bytes,
        "bytes that aren't UTF-8 are kept";
    "isolation", Own, always, projects::isolation,
        "another project neither sees nor touches a unit";
    "volumes", Own, always, projects::volumes,
        "data outlasts its units and `teardown`, until it is deleted";
    "outage", Last, always, projects::outage,
        "a backend that can't be reached is an `unavailable` error, and has its units afterwards";
    "workloads", Shared, with_workloads, abilities::workloads,
        "a workload is scaled and updated in place";
    "images", Shared, declares!(images), abilities::images,
        "a unit doesn't see the host's files";
    "restarts", Shared, declares!(restarts), abilities::restarts,
        "a unit that crashes is restarted, and that is counted";
    "health", Shared, declares!(health), abilities::health,
        "a passing and a failing `healthcheck` are told apart";
    "exec", Shared, declares!(exec), abilities::exec,
        "`exec` has variables, input, both outputs, a status and a timeout";
    "watch", Own, declares!(watch), abilities::watch,
        "the end of a job wakes a watcher";
    "create", Shared, declares!(create), abilities::create,
        "a created unit is pending, and runs once it is applied";
    "signal", Shared, always, abilities::signal,
        "`signal` reaches the main process";
    "pause", Shared, always, abilities::pause,
        "`set_paused` freezes a unit, and lets it go on";
    "usage", Shared, always, abilities::usage,
        "`usage` finds that a unit has memory";
    "front", Shared, declares!(front), ports::fronted,
        "a fronted port stays unpublished, and has a route";
    "sidecars", Shared, declares!(sidecars), abilities::sidecars,
        "a sidecar runs, and is observed as a unit";
    "external-secrets", Shared, declares!(external_secrets), abilities::external_secrets,
        "what is rendered refers to an external secret";
    "schedules", Shared, declares!(schedules), abilities::schedules,
        "a schedule is stored; no run of it is awaited";
};

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::model::Map;
use crate::{Error, ErrorKind, Result};

/// Ends a change early, from another task. Clones cancel together.
///
/// The change stops where it is, frees its lock, and gives a [`Cancelled`](crate::ErrorKind::Cancelled) error.
#[derive(Clone, Debug, Default)]
pub struct Cancel(CancellationToken);

impl Cancel {
    /// Cancels.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Returns once it is cancelled.
    pub async fn cancelled(&self) {
        self.0.cancelled().await;
    }

    /// Does `work` until it ends or this is cancelled.
    pub(super) async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let cancelled = || Err(Error::new(ErrorKind::Cancelled, "cancelled"));
        self.0.run_until_cancelled(Box::pin(work)).await.unwrap_or_else(cancelled)
    }
}

/// What a change covers, and how it goes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// Only these services, and what they depend on. Empty means all, and removes those that left the files.
    pub services: Vec<String>,
    /// Leave out what `services` depend on.
    pub no_deps: bool,
    /// Replace services even if nothing differs. For a rollback: go back past an irreversible step.
    pub force: bool,
    /// Don't wait for a new service that nothing depends on. Updates are still gated on health.
    pub no_wait: bool,
    /// How long each service has to become ready, and each `init` step to end, instead of `octoctl.engine.timeout`.
    pub timeout: Option<Duration>,
    /// How long to wait while another command changes the deployment, instead of two seconds.
    pub wait_lock: Option<Duration>,
    /// Leave a failed update as it is.
    pub no_rollback: bool,
    /// Counts of replicas, which hold until the files' own counts change.
    pub scale: Map<u32>,
    /// Secrets to make, or ask for, anew.
    pub rotate: Vec<String>,
    /// Rotate a generated secret even though the data of a service that gets it may hold the old value.
    pub force_rotate: bool,
    /// Also remove the services that were started from another set of files.
    pub remove_orphans: bool,
    /// It only readies what a one-off depends on.
    pub(super) is_for_one_off: bool,
    /// For a plan: show the values that came from variables and env files.
    pub reveal: bool,
    /// The [`base`](super::Plan::base) of a plan that was made with these same options. If the deployment or the files
    /// have changed since, so that this would do something else, the error is [`Outdated`](crate::ErrorKind::Outdated).
    pub base: Option<String>,
    /// Ends the change early.
    pub cancel: Cancel,
}

/// What is taken down.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DownOptions {
    /// Empty means all that the files stand for.
    pub services: Vec<String>,
    /// Also delete those services' volumes, as far as the files declare them.
    pub volumes: bool,
    /// Also take down the services that were started from another set of files. Their volumes stay.
    pub remove_orphans: bool,
}

/// Instances that may be gone, whose logs are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PastInstances {
    /// For each service, those that were last replaced or removed.
    Previous,
    /// Those that ran what this revision has for their service.
    OfRevision(u32),
}

/// Which services are stopped or restarted, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StopOptions {
    /// Empty means all that the files stand for.
    pub services: Vec<String>,
    /// Kill them, without their grace period.
    pub force: bool,
    /// Stop them only until [`Deployment::restore`](super::Deployment::restore), as when the host shuts down.
    pub transient: bool,
}

/// A command for a running or a disposable instance of a service.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExecOptions {
    /// The service.
    pub service: String,
    /// Which instance, from 1, as with Compose. Unset means the first that runs.
    pub index: Option<u32>,
    /// What to run. For a disposable instance, no words mean the service's own command.
    pub command: crate::operator::Command,
    /// For a disposable instance: don't start what the service depends on.
    pub no_deps: bool,
    /// Ends a disposable instance early, and removes it.
    pub cancel: Cancel,
}

/// What [`Project::reconcile`](super::Project::reconcile) does.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReconcileOptions {
    /// Tell of drift, and change nothing.
    pub report_only: bool,
    /// Apply edits to the files.
    pub watch: bool,
    /// Serve Prometheus metrics at `/metrics`, and `/healthz`, at this address.
    pub listen: Option<std::net::SocketAddr>,
    /// Ends the loop.
    pub cancel: Cancel,
}

/// Which events are wanted.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EventOptions {
    /// Go on with new ones.
    pub follow: bool,
    /// Only those from this time on.
    pub since: Option<crate::Timestamp>,
}

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};

use crate::model::{Condition, Map, Mount, Port};
use crate::operator::BuildPolicy;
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

    /// Whether it has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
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

/// Wishes for work that is under way, from another task. Clones share them, and each arrives once.
#[derive(Debug)]
pub struct Mailbox<T> {
    sender: mpsc::UnboundedSender<T>,
    receiver: Arc<Mutex<mpsc::UnboundedReceiver<T>>>,
}

/// The numbers of signals for a disposable instance.
pub type Signals = Mailbox<i32>;

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver: Arc::new(Mutex::new(receiver)) }
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), receiver: self.receiver.clone() }
    }
}

impl<T: Default> Mailbox<T> {
    /// Sends one.
    pub fn send(&self, wish: T) {
        // Its own receiver lives as long as it does.
        let _ = self.sender.send(wish);
    }

    /// Waits for the next one.
    pub async fn next(&self) -> T {
        self.receiver.lock().await.recv().await.unwrap_or_default()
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
    /// Don't wait for an update of such a service either. So its failure goes unnoticed, and isn't rolled back.
    pub detach: bool,
    /// Create the units, and start none. One that runs in another version is stopped and replaced.
    pub no_start: bool,
    /// A service that has units stays the version that they are.
    pub no_recreate: bool,
    /// Replace what the named services depend on, even if nothing differs.
    pub force_dependencies: bool,
    /// Replace the named services with new anonymous volumes. Their present ones are left to the user.
    pub renew_anonymous_volumes: bool,
    /// How long a unit gets to stop, instead of its `stop_grace_period`.
    pub grace: Option<Duration>,
    /// How long each service has to become ready, and each `init` step to end, instead of `octoctl.engine.timeout`.
    pub timeout: Option<Duration>,
    /// How long to wait while another command changes the deployment, instead of two seconds.
    pub wait_lock: Option<Duration>,
    /// Leave a failed update as it is.
    pub no_rollback: bool,
    /// Counts of replicas, which hold until the files' own counts change.
    pub scale: Map<u32>,
    /// Forget the counts that earlier changes have set. With `scale` it is a start like any other.
    pub reset_scale: bool,
    /// Secrets to make, or ask for, anew.
    pub rotate: Vec<String>,
    /// Rotate a generated secret even though the data of a service that gets it may hold the old value.
    pub force_rotate: bool,
    /// Also remove the services that were started from another set of files.
    pub remove_orphans: bool,
    /// A service that has left the very files that declared it counts as an orphan too, and stays.
    pub keep_orphans: bool,
    /// Containers bind files as they are, so an edit alone replaces none. A failure starts nothing that didn't run before.
    pub(super) as_compose: bool,
    /// What was stopped by hand stays so, and no job runs again unchanged.
    pub(super) keeps_stops: bool,
    /// If it only readies what a one-off depends on: what that needs of each.
    pub(super) for_one_off: Option<Map<Condition>>,
    /// For a plan: show the values that came from variables and env files.
    pub reveal: bool,
    /// The [`base`](super::Plan::base) of a plan that was made with these same options. If the deployment or the files
    /// have changed since, so that this would do something else, the error is [`Outdated`](crate::ErrorKind::Outdated).
    pub base: Option<String>,
    /// Ends the change early.
    pub cancel: Cancel,
}

impl ApplyOptions {
    /// The defaults of `docker compose up --detach`.
    pub fn as_compose() -> Self {
        Self { detach: true, reset_scale: true, keep_orphans: true, as_compose: true, ..Self::default() }
    }

    /// Whether it is for more than a count or a rotation.
    pub(super) fn is_start(&self) -> bool {
        self.rotate.is_empty() && (self.scale.is_empty() || self.reset_scale)
    }
}

/// How a [`Project`](super::Project) gets its images, over what its files say.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct ImageOptions {
    /// When an image is built unasked.
    pub builds: BuildPolicy,
    /// Instead of `builds`, by service.
    pub(super) builds_of: Map<BuildPolicy>,
    /// Instead of each service's `pull_policy`.
    pub pull_policy: Option<String>,
    /// Build without the cache.
    pub no_cache: bool,
    /// Pull a build's bases, even if the engine has them.
    pub pull_bases: bool,
    /// Added to `build.args`.
    pub build_args: Map<String>,
    /// Added to `build.ssh`.
    pub ssh: Vec<String>,
    /// Instead of `build.provenance`.
    pub provenance: Option<String>,
    /// Instead of `build.sbom`.
    pub sbom: Option<String>,
}

crate::model::debug_only!(ImageOptions: builds, pull_policy, no_cache, pull_bases);

/// Which instances are meant.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ContainerFilter {
    /// Those of these services. Empty means the active ones of the files, and without files all.
    pub services: Vec<String>,
    /// With no `services`: also those that the files don't declare, or that are in no active profile.
    pub orphans: bool,
    /// Also one-offs.
    pub one_offs: bool,
    /// Only the replica of this number, from 1.
    pub index: Option<u32>,
}

/// What comes with services that are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Related {
    /// No other.
    None,
    /// What they depend on.
    Dependencies,
}

/// How files are copied to or from an instance.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CopyOptions {
    /// If the source is a symbolic link, copy what it leads to.
    pub follow_link: bool,
    /// Files that are copied out keep their owners, and those that are copied in get the instance's user.
    pub archive: bool,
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
    /// One-offs that were kept go too.
    pub remove_orphans: bool,
    /// Empty `services` mean none, and any service that the files don't declare is an orphan, as for Compose.
    pub is_exact: bool,
    /// Their anonymous volumes are left to the user, and don't come back with the services.
    pub abandon_anonymous_volumes: bool,
    /// How long a unit gets to stop, instead of its `stop_grace_period`.
    pub grace: Option<Duration>,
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
    /// How long a unit gets to stop, instead of its `stop_grace_period`.
    pub grace: Option<Duration>,
    /// For a restart: leave out the dependants that have `restart: true`.
    pub no_deps: bool,
    /// For a restart: don't wait for a service that nothing depends on.
    pub detach: bool,
    /// For a restart: a container gets the present content of its files without being replaced, and with no new revision.
    pub in_place: bool,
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
    /// How a disposable instance differs from its service, beyond `command`.
    pub one_off: OneOff,
    /// Ends a disposable instance early, and removes it.
    pub cancel: Cancel,
    /// They are passed on to a disposable instance. SIGINT, SIGTERM and SIGHUP work as `cancel` if it doesn't run yet,
    /// if it outlasts its grace period, or if one of them has come before.
    pub signals: Signals,
}

/// How a disposable instance differs from its service.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct OneOff {
    /// Instead of the service's, whose `command` then doesn't count either.
    pub entrypoint: Option<Vec<String>>,
    /// Publish the service's own ports.
    pub service_ports: bool,
    /// Publish these.
    pub ports: Vec<Port>,
    /// Each replaces the service's mount of the same target.
    pub volumes: Vec<Mount>,
    /// Added to its labels.
    pub labels: Map<String>,
    /// Added to `cap_add`.
    pub cap_add: Vec<String>,
    /// Added to `cap_drop`.
    pub cap_drop: Vec<String>,
    /// Its container's name.
    pub name: Option<String>,
    /// It answers to its service's names.
    pub use_aliases: bool,
    /// It stays when it has ended, until its service is taken down with [`DownOptions::remove_orphans`].
    pub keep: bool,
    /// How what it depends on is brought up. The services are filled in.
    pub dependencies: ApplyOptions,
}

crate::model::debug_only!(OneOff: name, ports, volumes, keep);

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

/// What [`Project::develop`](super::Project::develop) does.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DevOptions {
    /// Which services are meant, and how they are started. Its `cancel` ends it all.
    pub start: ApplyOptions,
    /// Begin with what runs, and start nothing.
    pub no_start: bool,
    /// Follow nothing but `develop.watch`, and give no process a terminal, as Compose does.
    pub only_rules: bool,
    /// The services to restart. One whose last start or edit has failed is tried again instead.
    pub restarts: Mailbox<String>,
    /// Told once, when the first start is over, however that went.
    pub started: Mailbox<()>,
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

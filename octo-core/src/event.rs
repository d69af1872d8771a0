//! What happens to a stack: lasting [`Event`]s, and passing [`Progress`] for displays.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use crate::model::EventKind;
use crate::model::{Map, words};
use crate::{Error, Timestamp};

words! {
    /// What kind of thing an [`Effect`] is about. A process or pod counts as a container.
    pub enum Resource {
        Container = "container",
        Network = "network",
        Volume = "volume",
        Image = "image",
    }

    /// What an [`Effect`] does. `keep` leaves a running container as it is, `await` waits for it to be ready, and
    /// `complete` for it to end. `download` is a pull that brings another image.
    pub enum Verb {
        Keep = "keep",
        Create = "create",
        Recreate = "recreate",
        Start = "start",
        Await = "await",
        Complete = "complete",
        Restart = "restart",
        Stop = "stop",
        Kill = "kill",
        Pause = "pause",
        Unpause = "unpause",
        Remove = "remove",
        Pull = "pull",
        Download = "download",
        Build = "build",
        Push = "push",
    }

    /// What a service is going through during a change.
    pub enum Phase {
        Waiting = "waiting",
        Preparing = "preparing",
        Initialising = "initialising",
        Starting = "starting",
        Ready = "ready",
        Completed = "completed",
        Stopping = "stopping",
        Stopped = "stopped",
        Removed = "removed",
        Failed = "failed",
    }
}

/// Something that happened. It is recorded, and sent to `octoctl.notify`. It never holds a secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// When it happened.
    pub time: Timestamp,
    /// The project it happened to.
    pub project: String,
    /// What happened.
    #[serde(rename = "event")]
    pub kind: EventKind,
    /// The service, unless it concerns the whole stack.
    pub service: Option<String>,
    /// The revision, where it concerns one.
    pub revision: Option<u32>,
    /// The same for a person.
    pub message: String,
}

/// Something that is done to one thing at a backend, or in a [dry run](crate::Engine::with_dry_run) would be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Effect {
    /// What kind of thing.
    pub resource: Resource,
    /// What the backend calls it.
    pub name: String,
    /// What is done.
    pub verb: Verb,
    /// It has succeeded. Otherwise it begins.
    pub is_done: bool,
}

/// What a service waits for during a change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Wait {
    /// This service, which it depends on, to start or be ready.
    Dependency(String),
    /// This service, which depends on it, to stop.
    Dependant(String),
    /// The `init` steps of this service.
    Migration(String),
    /// A step of this service that an earlier command began.
    EarlierStep(String),
    /// This service to give up a port, an address, a name or a volume.
    Handover(String),
    /// The `rotate` actions of this service.
    Rotation(String),
    /// This target to answer. The top-level operator has no name.
    Target(String),
    /// `update_config.delay` to pass.
    Delay,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dependency(service) => write!(f, "for {service}"),
            Self::Dependant(service) => write!(f, "for {service} to stop"),
            Self::Migration(service) => write!(f, "for the init steps of {service}"),
            Self::EarlierStep(service) => write!(f, "for a step of {service} that an earlier command began"),
            Self::Handover(service) => write!(f, "for {service} to make way"),
            Self::Rotation(service) => write!(f, "for {service} to take the new secret"),
            Self::Target(target) if target.is_empty() => f.write_str("for the backend to answer"),
            Self::Target(target) => write!(f, "for the target `{target}` to answer"),
            Self::Delay => f.write_str("between two batches"),
        }
    }
}

/// How [live edits](crate::Project::develop) stand.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Live {
    /// The services that are being started, updated or restarted.
    pub busy: BTreeSet<String>,
    /// Those that aren't started or updated, each with the service whose failure holds it back.
    pub held: Map<String>,
    /// Those whose last start or update has failed.
    pub failed: BTreeSet<String>,
    /// Why edits aren't in effect. Each stays until that is mended.
    pub troubles: Vec<Error>,
}

/// News of work under way. It is serialised as `{"type": "service", "data": …}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Progress {
    /// A change begins. This names the deployment, before anything is touched.
    Heading(String),
    /// A service entered a phase.
    #[non_exhaustive]
    Service {
        /// The service's name.
        name: String,
        /// The phase it entered.
        phase: Phase,
        /// More about it, or nothing.
        detail: String,
        /// In [`Phase::Waiting`], what it waits for.
        wait: Option<Wait>,
    },
    /// Bytes are being downloaded or uploaded.
    #[non_exhaustive]
    Transfer {
        /// What is being moved, such as an image's name.
        subject: String,
        /// Bytes so far.
        done: u64,
        /// Bytes in all, if known.
        total: Option<u64>,
    },
    /// A line worth showing, from a build or a tool for example.
    Note(String),
    /// A line for someone who is looking for a fault.
    Debug(String),
    /// Something the user should know; the work goes on.
    Warning(Error),
    /// An event was recorded.
    Event(Event),
    /// Work on a container, network, volume or image has begun or succeeded.
    Effect(Effect),
    /// Live edits stand otherwise now.
    Live(Live),
}

/// Where [`Progress`] goes. The default drops it.
#[derive(Clone, Default)]
pub struct Reporter(Option<Arc<dyn Fn(Progress) + Send + Sync>>);

impl Reporter {
    /// Calls `listener` for each piece of news, from any task. It must not block.
    pub fn new(listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    /// A reporter, and the stream of what it is told. The stream ends when all its clones are dropped.
    pub fn stream() -> (Self, impl futures::Stream<Item = Progress> + Send + Unpin) {
        let (sender, receiver) = futures::channel::mpsc::unbounded();
        (Self::new(move |progress| drop(sender.unbounded_send(progress))), receiver)
    }

    /// Passes news on.
    pub fn send(&self, progress: Progress) {
        if let Some(listener) = &self.0 {
            listener(progress);
        }
    }

    /// Sends [`Progress::Transfer`].
    pub fn transfer(&self, subject: &str, done: u64, total: Option<u64>) {
        self.send(Progress::Transfer { subject: subject.to_owned(), done, total });
    }

    /// Sends [`Progress::Note`].
    pub fn note(&self, line: impl fmt::Display) {
        self.send(Progress::Note(line.to_string()));
    }

    /// Sends [`Progress::Warning`].
    pub fn warn(&self, warning: Error) {
        self.send(Progress::Warning(warning));
    }

    /// Does `work`, and sends [`Progress::Effect`] before it and after its success.
    pub async fn effect<T>(
        &self,
        resource: Resource,
        name: &str,
        verb: Verb,
        work: impl Future<Output = crate::Result<T>>,
    ) -> crate::Result<T> {
        self.tell(resource, name, verb, false);
        work.await.inspect(|_| self.tell(resource, name, verb, true))
    }

    /// Sends both ends of an effect that is over already.
    pub fn done(&self, resource: Resource, name: &str, verb: Verb) {
        self.tell(resource, name, verb, false);
        self.tell(resource, name, verb, true);
    }

    pub(crate) fn tell(&self, resource: Resource, name: &str, verb: Verb, is_done: bool) {
        self.send(Progress::Effect(Effect { resource, name: name.to_owned(), verb, is_done }));
    }

    pub(crate) fn phase(&self, service: &str, phase: Phase, detail: impl fmt::Display) {
        self.send(Progress::Service { name: service.to_owned(), phase, detail: detail.to_string(), wait: None });
    }

    pub(crate) fn waiting(&self, service: &str, wait: &Wait) {
        let name = service.to_owned();
        self.send(Progress::Service {
            name,
            phase: Phase::Waiting,
            detail: wait.to_string(),
            wait: Some(wait.clone()),
        });
    }
}

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reporter")
    }
}

//! What happens to a stack: lasting [`Event`]s, and passing [`Progress`] for displays.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::words;
use crate::{Error, Timestamp};

words! {
    /// What an [`Event`] tells.
    pub enum EventKind {
        Started = "started",
        Stopped = "stopped",
        Removed = "removed",
        Completed = "completed",
        Crashed = "crashed",
        Restarted = "restarted",
        Healthy = "healthy",
        Unhealthy = "unhealthy",
        Updated = "updated",
        Failed = "failed",
        RolledBack = "rolled-back",
        Drifted = "drifted",
        Repaired = "repaired",
        Action = "action",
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

/// News of work under way.
#[derive(Clone, Debug)]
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

    pub(crate) fn phase(&self, service: &str, phase: Phase, detail: impl fmt::Display) {
        self.send(Progress::Service { name: service.to_owned(), phase, detail: detail.to_string() });
    }
}

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Reporter")
    }
}

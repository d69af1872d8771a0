use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Identity, Origin};
use crate::Timestamp;
use crate::model::{Dependency, Map, Protocol, record, words};

record! {
    /// A unit as it is at the backend.
    pub struct Unit {
        identity: Identity,
        /// Exactly one for a replica. A workload has one for each pod that exists, old or new.
        instances: Vec<Instance>,
        /// How many instances a workload is set to have.
        desired: Option<u32>,
        /// An autoscaler sets that count, and applying the unit leaves it alone.
        autoscaled: bool,
        /// A workload was stopped through [`Operator::stop`](super::Operator::stop).
        stopped: bool,
        /// The backend has not finished bringing a workload to its spec, or its report is stale.
        rolling: bool,
        /// Why the backend can't create its instances, such as an exceeded quota. It fails a change at once.
        /// For a schedule: where to find its last run, if that has failed.
        problem: Option<String>,
        /// How someone else changed it. Applying it again undoes that.
        drift: Option<String>,
        /// Another tool made it for this project. It is replaced, and resumed if that fails.
        foreign: bool,
        /// For a foreign unit: what that tool has it wait for.
        depends_on: Map<Dependency>,
        /// It is a one-off that was applied to be [kept](super::UnitSpec::kept).
        kept: bool,
        /// It was applied [behind a front](super::UnitSpec::behind_front).
        behind_front: bool,
        /// Where its stack came from, if the backend holds that.
        origin: Option<Origin>,
        /// The backend's names of the volumes that it writes to, if the backend tells.
        volumes: BTreeSet<String>,
        /// Where it writes to anonymous volumes, which its replacement inherits.
        anonymous_volumes: BTreeSet<String>,
    }

    /// A volume without a name, whose unit has been removed.
    pub struct AnonymousVolume {
        /// What the backend calls it.
        name: String,
        /// The service that had it, if that is known.
        service: Option<String>,
    }

    /// Processes of a project that an operator has no record of.
    pub struct Stray {
        /// What they are, for a person.
        description: String,
        /// How to end them.
        hint: String,
        /// The [`Destination::id`](super::Destination::id) at which an operator of the same name has them as units.
        destination: Option<String>,
    }

    /// One process, container or pod.
    pub struct Instance {
        /// Changes when the instance is replaced, and not when it is only restarted.
        id: String,
        /// What the backend calls it, if not by its id.
        name: Option<String>,
        /// It runs, and its processes are frozen. Applying its unit lets them go on.
        paused: bool,
        /// Its main process on this host, while it runs.
        pid: Option<u32>,
        state: State,
        /// The backend's own verdict, if it has one.
        health: Health,
        /// While that verdict is still `starting`: since when the backend's check has failed as often as it may.
        failing_since: Option<Timestamp>,
        /// How often the backend has restarted it since it was last applied.
        restarts: u32,
        /// Of the last time it ended; 128 plus the number for a signal.
        exit_code: Option<i32>,
        /// When its process last started.
        started: Option<Timestamp>,
        /// The backend's words for its state, such as a pull error or `OOMKilled`.
        reason: Option<String>,
        /// It won't run without a change, although the backend keeps trying. It fails a change at once.
        stuck: bool,
        /// It belongs to an earlier spec of its workload.
        outdated: bool,
        /// Where its ports are published.
        ports: Vec<Published>,
    }

    /// A container port and where it is reached from outside.
    pub struct Published {
        target: u16,
        protocol: Protocol,
        host: String,
        port: u16,
    }

    /// Names one instance of a unit.
    pub struct InstanceRef {
        unit: Identity,
        id: String,
    }
}

/// What became of a volume that was to be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Removal {
    /// There was none.
    Absent,
    /// It is gone.
    Deleted,
    /// It stays, since its data isn't where the files say.
    Elsewhere,
    /// It stays, since the project didn't make it, or another project keeps its data there too.
    Foreign,
    /// It stays, since something that wasn't taken down reaches its data another way.
    InUse,
}

words! {
    /// Where an instance or a service is in its life. `backoff` waits to be restarted, `stopped` was told to end,
    /// and `completed` and `failed` ended by themselves for good, with status 0 or another. `unknown` is only
    /// for a service whose target doesn't answer.
    pub enum State {
        Pending = "pending",
        Starting = "starting",
        Running = "running",
        Backoff = "backoff",
        Stopping = "stopping",
        Stopped = "stopped",
        Completed = "completed",
        Failed = "failed",
        Unknown = "unknown",
    }

    /// What the health checks say. `none` means that there are no checks.
    pub enum Health {
        None = "none",
        Starting = "starting",
        Healthy = "healthy",
        Unhealthy = "unhealthy",
        Unknown = "unknown",
    }
}

impl State {
    /// Whether no process runs, and none will without another `apply`.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Stopped | Self::Completed | Self::Failed)
    }

    /// The state of an instance that ended by itself, for good, with `status`.
    pub fn after(status: i32) -> Self {
        if status == 0 { Self::Completed } else { Self::Failed }
    }
}

impl Instance {
    /// An instance with only an id and a state.
    pub fn new(id: impl Into<String>, state: State) -> Self {
        Self { id: id.into(), state, ..Self::default() }
    }
}

impl Unit {
    /// A unit with nothing the matter.
    pub fn new(identity: Identity, instances: impl IntoIterator<Item = Instance>) -> Self {
        Self { identity, instances: instances.into_iter().collect(), ..Self::default() }
    }

    /// Names `instance`, which is one of this unit's.
    pub fn refer_to(&self, instance: &Instance) -> InstanceRef {
        InstanceRef { unit: self.identity.clone(), id: instance.id.clone() }
    }

    /// Whether it was stopped, or all its instances have ended.
    pub fn has_ended(&self) -> bool {
        let all_ended = self.instances.iter().all(|instance| instance.state.has_ended());
        self.stopped || (all_ended && !self.instances.is_empty())
    }
}

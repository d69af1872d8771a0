//! What a container engine can tell and do beyond running units.

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::{Command, Health, InstanceRef, Origin, Published, Writer};
use crate::event::Reporter;
use crate::model::{Dependency, Map, record, report, words};
use crate::{Result, Timestamp};

/// A container engine's own view of a project. It includes what Docker Compose has made.
#[async_trait]
pub trait Containers: Send + Sync {
    /// The project's containers, running or not, with its one-offs and without its helpers.
    async fn list(&self) -> Result<Vec<Container>>;

    /// The same for all projects.
    async fn list_all(&self) -> Result<Vec<Container>>;

    /// Stops and removes a one-off that is no unit, as Compose's are.
    async fn remove_one_off(&self, id: &str) -> Result<()>;

    /// Starts a command in a running container, and doesn't wait for it.
    async fn spawn(&self, id: &str, command: &Command) -> Result<()>;

    /// The processes of a running container.
    async fn top(&self, id: &str) -> Result<ProcessTable>;

    /// Writes a container's file system as a tar archive.
    async fn export(&self, id: &str, to: Writer) -> Result<()>;

    /// Makes an image of a container, and gives its id.
    async fn commit(&self, id: &str, options: &CommitOptions) -> Result<String>;

    /// What happens to the project's containers, from `since` or now, until `until` or for ever.
    async fn events(
        &self,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<BoxStream<'static, Result<ContainerEvent>>>;

    /// The image of this name or id, if the engine has it.
    async fn image(&self, name: &str) -> Result<Option<ImageSummary>>;

    /// Takes a name from an image, and tells whether it did. One that a container needs stays.
    async fn untag(&self, name: &str) -> Result<bool>;

    /// Pushes the image of this name.
    async fn push(&self, name: &str, reporter: &Reporter) -> Result<()>;

    /// The digest that this name has in its registry.
    async fn digest(&self, name: &str) -> Result<String>;

    /// The project's named volumes.
    async fn volumes(&self) -> Result<Vec<VolumeSummary>>;

    /// The names of the networks that the project has made.
    async fn networks(&self) -> Result<BTreeSet<String>>;
}

record! {
    /// An instance, in the words of `docker ps`. A process or pod leaves out what it doesn't have.
    pub struct Container shows(name, service, instance) {
        /// A one-off of another tool has only an id, and no unit.
        instance: InstanceRef,
        /// Its key of `octoctl.targets`, or nothing.
        target: String,
        name: String,
        project: String,
        service: String,
        /// Which of the service's replicas it is, from 1.
        number: u32,
        one_off: bool,
        /// What it was told to wait for.
        depends_on: Map<Dependency>,
        origin: Option<Origin>,
        /// Its image or program.
        image: String,
        image_id: String,
        command: String,
        /// It may have been made from secrets. Unset, it is just what Compose makes of a file.
        may_hold_secrets: bool,
        /// Another tool has made it, perhaps with the stack's secrets in its files.
        foreign: bool,
        created: Option<Timestamp>,
        state: ContainerState,
        /// Its state for a person, such as `Up 3 seconds (healthy)`.
        status: String,
        health: Health,
        /// Set once it has exited.
        exit_code: Option<i32>,
        /// A port that is only exposed has no host, and the port 0. Those of its service's front count as its own.
        ports: Vec<Published>,
        labels: Map<String>,
        /// The names of the volumes that it mounts.
        volumes: Vec<String>,
        /// The paths that it binds.
        binds: Vec<String>,
        networks: Vec<String>,
    }

    /// What `ps` says of an instance's processes.
    pub struct ProcessTable {
        titles: Vec<String>,
        rows: Vec<Vec<String>>,
    }

    /// How an image is made of a container.
    pub struct CommitOptions shows(name) {
        /// The image's name.
        name: Option<String>,
        author: Option<String>,
        message: Option<String>,
        /// Dockerfile instructions.
        changes: Vec<String>,
        /// The container goes on running meanwhile.
        no_pause: bool,
    }

    /// Something that happened to a container, in the engine's words.
    pub struct ContainerEvent {
        time: Timestamp,
        /// The container's.
        id: String,
        service: String,
        action: String,
        attributes: Map<String>,
        /// Its container may have secrets, whichever tool has made it.
        may_hold_secrets: bool,
    }

    /// An image of a container engine.
    pub struct ImageSummary {
        id: String,
        platform: String,
        /// In bytes.
        size: u64,
        created: Option<Timestamp>,
        /// When it last got a name.
        tagged: Option<Timestamp>,
    }

    /// A named volume of a container engine.
    pub struct VolumeSummary {
        name: String,
        driver: String,
        scope: String,
        mountpoint: String,
        labels: Map<String>,
    }
}

report! {
    /// What a running instance uses. Amounts are in bytes.
    pub struct Usage {
        /// 100 is one core.
        cpu_percent: f64,
        /// Without the cache that could be dropped.
        memory: u64,
        /// The most that it may have.
        memory_limit: u64,
        /// From networks, since it started.
        received: u64,
        /// To networks.
        sent: u64,
        /// From disks.
        read: u64,
        /// To disks.
        written: u64,
        /// Its processes and threads.
        tasks: u64,
    }

    /// What an instance's main process was started with.
    pub struct Streams {
        /// Its output goes to a terminal.
        has_terminal: bool,
        /// Its input is open.
        has_input: bool,
    }
}

words! {
    /// Where a [`Container`] is in its life.
    pub enum ContainerState {
        Created = "created",
        Running = "running",
        Paused = "paused",
        Restarting = "restarting",
        Removing = "removing",
        Exited = "exited",
        Dead = "dead",
    }
}

impl ContainerState {
    /// Whether it has a process, or is about to have one again.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Paused | Self::Restarting)
    }
}

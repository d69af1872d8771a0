use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Prepared;
use crate::model::{Map, Network, Service, Span, Step, Volume, record, words};

record! {
    /// Who a unit is. An operator stores all of it with the unit, as JSON for example, and gives it back in
    /// [`Unit`](super::Unit). It holds no secret.
    pub struct Identity {
        /// Unique in the project. Letters, digits, `-`, `_` and `.`, beginning with a letter or digit. A workload's
        /// is its service's name; a replica's changes with its hash.
        name: String,
        service: String,
        role: Role,
        /// From 0. Always 0 for a workload.
        replica: u32,
        /// Changes exactly when the unit must be replaced. 32 hex digits.
        hash: String,
        /// On a host layout, the port at which it listens for each TCP container port, and each other whose port was picked.
        listen: BTreeMap<u16, u16>,
    }

    /// All that is needed to run a unit. It holds secrets, which `Debug` leaves out and serialising does not.
    pub struct UnitSpec shows(identity, service, dir, replicas, files) {
        identity: Identity,
        /// With placeholders expanded. On a host layout [`Service::argv`] is the whole command line, and the
        /// environment is complete. A job's or one-off's restart policy is only ever `no` or `on-failure`, and a
        /// one-off has no health checks, and no ports but those that its caller asks for. `secrets` and `configs` are given as `files`.
        service: Service,
        /// The stack's folder.
        dir: PathBuf,
        /// Where the stack comes from. An operator whose backend several hosts share stores it with the unit.
        origin: Option<super::Origin>,
        /// How many replicas a workload has; otherwise 1.
        replicas: u32,
        /// What [`Operator::prepare`](super::Operator::prepare) found for this revision.
        prepared: Prepared,
        /// What a process must find whenever it starts, for an operator that [keeps code](super::Capabilities::code).
        code: Option<crate::code::Code>,
        /// Secrets and configs, to be readable at their paths before the unit starts.
        files: Vec<UnitFile>,
        /// The ids of its [parcels](super::Parcels), by the source of their mount. That of a bind is the parcel's
        /// name, and no path. The files of a volume's parcel are laid over it before the unit starts.
        parcels: Map<String>,
        /// The named volumes it mounts, by key.
        volumes: Map<Volume>,
        /// The networks it joins, by key.
        networks: Map<Network>,
        /// The backend's names of the `external` secrets it uses, by key.
        external_secrets: Map<String>,
        /// TCP container ports whose published ports the front holds. They must not be published, but
        /// [`Operator::reach`](super::Operator::reach) must lead to them.
        fronted: BTreeSet<u16>,
        /// One of the operator's [own fronts](super::Operator::fronts) has its names, and its fixed TCP and UDP ports.
        behind_front: bool,
        /// Its `octocompose.health`, for a backend that [runs checks](super::Capabilities::health).
        probes: Vec<Probe>,
        /// Services that run inside this unit. Each is observed as a unit of its own, with this one's instances;
        /// applying, stopping or removing it alone does nothing.
        sidecars: Vec<UnitSpec>,
        /// For a one-off: the running instance whose network it shares.
        beside: Option<super::InstanceRef>,
        /// For a one-off: it stays when it has ended, until its removal is asked for.
        kept: bool,
        /// For a one-off: it answers to its service's names in their networks.
        takes_aliases: bool,
        /// Its anonymous volumes are new ones, and not its predecessor's.
        renews_volumes: bool,
        /// If it exists and has run, it keeps the content that it has of `files`.
        keeps_files: bool,
        /// The fixed addresses of the stack's services, by network. No other unit may be given one of them.
        fixed_addresses: Map<BTreeSet<std::net::IpAddr>>,
        /// For a replica: its service as Compose sees it, if Compose could make the same unit.
        #[serde(skip)]
        as_composes: Option<crate::config::ComposeService>,
        /// For [`Role::Schedule`]: the cron rule, in UTC. Runs must not overlap.
        schedule: Option<String>,
        /// For a schedule: what it runs in an instance of its service, instead of starting a one-off.
        command: Option<super::Command>,
        /// For a schedule, or a step that is rendered: how long a run may take.
        timeout: Option<Span>,
        /// The names of the schedules whose `command` holds a secret, and must reach its instances as a file.
        secret_schedules: Vec<String>,
        /// When it is rendered: it must wait for the units of all lower waves.
        wave: u32,
        /// When it is rendered: it runs at each deploy, and not only when it has changed.
        reruns: bool,
        /// Every string of `service` and `probes` that was made from a secret.
        sensitive: BTreeSet<String>,
        /// It holds the answer to a prompt, which an operator must not write to this host's disk.
        volatile: bool,
        /// It is only shown, and holds a mask wherever a secret would be.
        masked: bool,
    }

    /// A file that a unit reads.
    pub struct UnitFile shows(path, mode, uid, gid, secret) {
        /// Where the unit finds it. Absolute.
        path: PathBuf,
        #[serde(with = "as_base64")]
        content: Vec<u8>,
        /// Permission bits.
        mode: u32,
        /// Unset means whoever the unit runs as.
        uid: Option<u32>,
        gid: Option<u32>,
        /// The content is, or was made from, a secret.
        secret: bool,
        /// Instead of `content`: the backend's name of an `external` secret.
        external: Option<String>,
        /// The file of the host that `content` is a copy of, for a plain `file` source.
        origin: Option<PathBuf>,
    }

    /// One health check of a unit, for a backend that runs checks itself.
    pub struct Probe shows(step) {
        /// The step as written, for its timing.
        step: Step,
        check: Check,
    }
}

words! {
    /// Why a unit exists. A step is a one-off of the engine, a run is a user's one-off, and a schedule starts
    /// one-offs by itself.
    pub enum Role {
        Service = "service",
        Job = "job",
        Step = "step",
        Run = "run",
        Schedule = "schedule",
    }
}

/// What a [`Probe`] does.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Check {
    /// Connects to a port of the instance.
    Tcp(u16),
    /// Gets a URL of the instance, and expects a status below 400.
    #[non_exhaustive]
    Http {
        /// The container port.
        port: u16,
        /// The path and query.
        path: String,
        /// Whether to speak HTTPS.
        tls: bool,
    },
    /// Calls the gRPC health service of the instance, without TLS.
    #[non_exhaustive]
    Grpc {
        /// The container port.
        port: u16,
        /// The gRPC service to ask about; empty for the server.
        service: String,
    },
    /// Runs a command in the instance.
    Exec(Vec<String>),
    /// Runs a command of another image in the instance's network.
    #[non_exhaustive]
    Image {
        /// The tool's image.
        image: String,
        /// Its whole command line.
        argv: Vec<String>,
    },
}

/// Shows no path or command, which may hold a secret.
impl std::fmt::Debug for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp(port) => f.debug_tuple("Tcp").field(port).finish(),
            Self::Http { port, .. } => f.debug_struct("Http").field("port", port).finish_non_exhaustive(),
            Self::Grpc { port, .. } => f.debug_struct("Grpc").field("port", port).finish_non_exhaustive(),
            Self::Exec(_) => f.debug_tuple("Exec").finish_non_exhaustive(),
            Self::Image { image, .. } => f.debug_struct("Image").field("image", image).finish_non_exhaustive(),
        }
    }
}

impl Default for Check {
    fn default() -> Self {
        Self::Exec(vec![])
    }
}

impl Role {
    /// Whether the unit is one of a service's wanted units, rather than a one-off or a schedule.
    pub fn is_member(self) -> bool {
        matches!(self, Self::Service | Self::Job)
    }

    /// Whether the unit is meant to end.
    pub fn ends(self) -> bool {
        matches!(self, Self::Job | Self::Step | Self::Run)
    }
}

/// Bytes as base64 text, for `#[serde(with)]`.
pub(crate) mod as_base64 {
    use base64::Engine as _;
    use base64::engine::general_purpose::STANDARD;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<Vec<u8>>>(deserializer: D) -> Result<T, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map(T::from).map_err(serde::de::Error::custom)
    }
}

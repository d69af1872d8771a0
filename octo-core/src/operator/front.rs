//! The front: the proxy that holds a service's ports, so that its replicas can come and go.
//!
//! One process serves all of a deployment's ports on this host. An operator with [`Fronts`] runs one for each service
//! at its backend instead, and that also holds the service's name. A front outlives upgrades, so the messages and fields
//! here are only ever added to.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{InstanceRef, Route};
use crate::Result;
use crate::ipc::Socket;
use crate::model::{Map, Network, Protocol, Restart, is_default};

/// Inside a backend's front, published ports arrive from here on. It is above those of outgoing connections.
const FIRST_INNER_PORT: u16 = 61000;

/// A port that a front holds for a service.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct FrontPort {
    /// Empty means every address, of IPv4 and IPv6.
    pub host_ip: String,
    /// The port that clients come to.
    pub port: u16,
    /// The container port that they are passed to.
    pub target: u16,
    /// TCP or UDP.
    #[serde(skip_serializing_if = "is_default")]
    pub protocol: Protocol,
    /// It passes as bytes, even if it is HTTP.
    #[serde(skip_serializing_if = "is_default")]
    pub is_opaque: bool,
}

/// What a service's front should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Front {
    /// The published ports.
    pub ports: Vec<FrontPort>,
    /// Set if an operator runs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub home: Option<Home>,
}

/// The place of a front at a backend.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Home {
    /// The target whose operator runs it.
    pub target: String,
    /// The networks that it joins, by key.
    pub networks: Map<Network>,
    /// The names that lead to it, by the network's key.
    pub names: Map<Vec<String>>,
    /// The declared container ports, which are reached by those names.
    pub ports: Vec<FrontPort>,
}

/// What a front does for one service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Routing {
    /// What it was told to be.
    #[serde(flatten)]
    pub front: Front,
    /// The target of each admitted unit, by the unit's name.
    pub admitted: Map<String>,
    /// The way to those units. One that the first release admitted has none until the agent has found it.
    pub backends: Map<Backend>,
    /// The TCP ports that replicas opened after they were admitted.
    pub late_ports: BTreeSet<u16>,
    /// Whether it serves.
    #[serde(skip_serializing_if = "is_default")]
    pub condition: Condition,
}

/// Whether a front serves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    /// It listens on all its ports.
    #[default]
    Open,
    /// The agent of an earlier release holds its ports.
    Outdated,
    /// It doesn't, for this reason.
    Closed(String),
}

/// How a front reaches one replica.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Backend {
    /// Where the published ports of its own version lead. Several routes of one port are tried in order.
    pub routes: Vec<(FrontPort, Route)>,
    /// At a backend: the name at which it has all its ports.
    pub host: Option<String>,
    /// At a backend: the ports that it listened on when it was admitted.
    pub found: BTreeSet<(u16, Protocol)>,
    /// It expects a PROXY header where bytes are passed.
    pub proxy_protocol: bool,
}

/// Whether an admitted replica gets traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It has its turn.
    #[default]
    Ready,
    /// It has restarted, and not passed its checks since. It gets only what no other takes.
    Starting,
    /// It is unhealthy, or doesn't run.
    Out,
}

/// What a front is asked. It answers with a `Result<Reply>`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Tell what you do.
    Show,
    /// Edit what you do for this service.
    Edit(String, Box<Edit>),
}

/// A change to one service's [`Routing`]. Each can be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    /// Listen on exactly these ports, and forget all but these units. After a failure the ports are as before.
    Hold(Front, BTreeSet<String>),
    /// Pass traffic to a unit.
    Admit {
        /// Its name.
        unit: String,
        /// Its target.
        target: String,
        /// The way to it.
        backend: Backend,
    },
    /// Pass nothing more to this unit, and tell how much of its work is open.
    Withdraw(String),
    /// The way to this unit has changed, if it is still admitted.
    Reroute(String, Backend),
    /// How the units stand. It holds for [`VERDICT_LIFETIME`]; a unit without a verdict is ready.
    Judge(Map<Standing>),
    /// Close the ports, and forget the service.
    Release,
}

/// A front's answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// It has taken effect.
    Done,
    /// The routings, by service.
    Shown(Map<Routing>),
    /// How many requests and connections a withdrawn unit still has.
    Open(usize),
}

/// An agent that has gone must not keep a replica out for ever.
#[doc(hidden)]
pub const VERDICT_LIFETIME: Duration = Duration::from_secs(60);

/// The socket of the front that works in `dir`.
#[doc(hidden)]
pub fn socket(dir: &Path) -> Socket {
    Socket::new(dir, "front")
}

/// The first argument of a [`Program`] that is to do one of a front's tasks.
#[doc(hidden)]
pub const FLAG: &str = "--octo-front";

/// A program that does a [`Task`] when it is called with [`Task::arguments`].
#[derive(Clone, Debug)]
pub struct Program {
    /// Its file.
    pub path: PathBuf,
    /// The shared libraries that it needs, with their loader.
    pub libraries: Vec<PathBuf>,
}

/// What a [`Program`] can do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Be the front of the deployment in this folder, until it has no service left.
    Serve(PathBuf),
    /// Be a front with a network of its own, in this folder, until it is ended.
    Reside(PathBuf),
    /// Join the standard streams to the socket of the front in this folder.
    Control(PathBuf),
    /// Connect to this host and TCP port, print an empty line, and join the standard streams to the connection.
    Dial(String, u16),
    /// Print the ports that others can reach in this network, as in [`Backend::found`]. First wait a few seconds for
    /// one of these TCP ports, if there are any.
    Ports(BTreeSet<u16>),
    /// Remove the files and empty folders whose paths this file lists as JSON, in that order.
    Remove(PathBuf),
    /// Do nothing until the standard input ends.
    Idle,
}

impl Task {
    /// The command line, without the program.
    pub fn arguments(&self) -> Result<[String; 2]> {
        Ok([FLAG.to_owned(), serde_json::to_string(self).map_err(crate::Error::usage)?])
    }
}

/// Runs fronts at a backend, one for each service.
#[async_trait]
pub trait Fronts: Send + Sync {
    /// Every front of the project that exists, by service. One that doesn't serve is [`Condition::Closed`].
    async fn observe(&self) -> Result<Map<Routing>>;

    /// Makes the service's front run with this [outline](Front::has_outline_of), replacing any other. It comes back at
    /// boot at least where `restart` brings the replicas back.
    async fn open(&self, service: &str, front: &Front, restart: Restart) -> Result<()>;

    /// Asks the service's front, if it runs.
    async fn ask(&self, service: &str, request: &Request) -> Result<Option<Reply>>;

    /// Removes the service's front. It is no error if there is none.
    async fn close(&self, service: &str) -> Result<()>;

    /// The address at which this host finds a published port.
    fn address_of(&self, port: &FrontPort) -> String;

    /// The name at which a front reaches the instance.
    fn host_of(&self, instance: &InstanceRef) -> String;

    /// Does [`Task::Ports`] in the instance's network. `None` if it doesn't run.
    async fn ports_of(
        &self,
        instance: &InstanceRef,
        awaited: &BTreeSet<u16>,
    ) -> Result<Option<BTreeSet<(u16, Protocol)>>>;
}

impl FrontPort {
    /// A container port, as it is reached by the service's name.
    pub fn by_name(port: u16, protocol: Protocol) -> Self {
        Self { port, target: port, protocol, ..Self::default() }
    }

    /// Whether both are one socket.
    pub fn is_same_socket(&self, other: &Self) -> bool {
        (&self.host_ip, self.port, self.protocol) == (&other.host_ip, other.port, other.protocol)
    }

    /// Its address, for a person or a check.
    pub fn host(&self) -> &str {
        if self.host_ip.is_empty() { "0.0.0.0" } else { self.host_ip.trim_matches(['[', ']']) }
    }
}

impl Front {
    /// The target whose operator runs it.
    pub fn target(&self) -> Option<&str> {
        self.home.as_ref().map(|home| home.target.as_str())
    }

    /// At a backend: each published port, with the front's own at which it arrives.
    ///
    /// That isn't the container port, which can change while the front stays.
    pub fn inner_ports(&self) -> impl Iterator<Item = (&FrontPort, u16)> {
        self.ports.iter().zip(FIRST_INNER_PORT..=u16::MAX)
    }

    /// Whether both have the same published ports, networks and names. A backend can't change those in a running front.
    pub fn has_outline_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|front| front.home.as_ref().map(|home| (&home.networks, &home.names)));
        let has_same_ports = self.ports.len() == other.ports.len()
            && self.ports.iter().zip(&other.ports).all(|(one, other)| one.is_same_socket(other));
        own == others && has_same_ports
    }
}

impl Routing {
    /// Forgets all but these units.
    pub fn retain(&mut self, is_kept: impl Fn(&String) -> bool) {
        self.admitted.retain(|unit, _| is_kept(unit));
        self.backends.retain(|unit, _| is_kept(unit));
    }

    /// Forgets one unit, and tells whether it was admitted.
    pub fn withdraw(&mut self, unit: &str) -> bool {
        self.backends.remove(unit);
        self.admitted.remove(unit).is_some()
    }
}

impl Backend {
    /// Where a published port of the front leads. The replica's version may publish it on another address, or as
    /// another number.
    pub fn routes_of(&self, port: &FrontPort) -> Vec<&Route> {
        let tests: [&dyn Fn(&FrontPort) -> bool; 3] =
            [&|own| own.is_same_socket(port), &|own| own.port == port.port, &|own| own.target == port.target];
        let candidates = || self.routes.iter().filter(|(own, _)| own.protocol == port.protocol);
        let nearest = tests.iter().find_map(|test| candidates().map(|(own, _)| own).find(|own| test(own)));
        candidates().filter(|(own, _)| Some(own) == nearest).map(|(_, route)| route).collect()
    }
}

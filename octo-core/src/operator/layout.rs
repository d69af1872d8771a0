use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Capabilities;
use super::front::FrontPort;
use crate::model::{Port, Protocol, Service};

/// How an operator's services find each other and their files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layout {
    /// Services share this host's addresses and files.
    ///
    /// Before it applies a unit the engine creates its volumes' folders, and it removes them at `down --volumes`.
    #[non_exhaustive]
    Host {
        /// The named volume N is the folder `N` in here; a replica's own is `N/REPLICA`.
        volumes: PathBuf,
        /// A unit's [files](super::UnitSpec::files) lie in the folder of its name in here.
        files: PathBuf,
    },
    /// Each service has a host name and a file system of its own.
    #[non_exhaustive]
    Network {
        /// The host name of one replica, in which `{service}`, `{replica}` (from 0) and `{number}` (from 1) are
        /// filled in. A service as a whole is reached by its name.
        instance_host: String,
        /// A service's name is made a [DNS label](crate::text::dns_label) first.
        dns_labels: bool,
    },
}

impl Layout {
    /// A [`Layout::Host`].
    pub fn host(volumes: impl Into<PathBuf>, files: impl Into<PathBuf>) -> Self {
        Self::Host { volumes: volumes.into(), files: files.into() }
    }

    /// A [`Layout::Network`].
    pub fn network(instance_host: impl Into<String>, dns_labels: bool) -> Self {
        Self::Network { instance_host: instance_host.into(), dns_labels }
    }

    pub(crate) fn under(state_dir: &Path) -> Self {
        Self::host(state_dir.join("volumes"), Self::files_under(state_dir))
    }

    pub(super) fn files_under(state_dir: &Path) -> PathBuf {
        state_dir.join("files")
    }

    pub(crate) fn is_host(&self) -> bool {
        matches!(self, Self::Host { .. })
    }
}

/// What resolving and planning need to know about one of a stack's operators.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// Its name and aliases, which select `octocompose.operators.NAME` and a step's `operators`. The name is first.
    pub names: Vec<String>,
    pub layout: Layout,
    pub capabilities: Capabilities,
    /// The host at which other targets reach its published ports.
    pub address: Option<String>,
    /// It runs [fronts of its own](super::Operator::fronts).
    pub has_fronts: bool,
}

impl Placement {
    /// Whether the operator runs a front for `service`.
    pub fn has_own_front(&self, service: &Service) -> bool {
        let shares_port = service.replicas() > 1 && service.ports.iter().any(|port| port.fixed().is_some());
        self.has_fronts && service.can_hide_behind_front() && (service.starts_first() || shares_port)
    }

    pub fn has_front(&self, service: &Service) -> bool {
        self.has_own_front(service) || !self.front_ports(service).is_empty()
    }

    /// The published ports that a front holds for `service`. On a host layout it reads only ports, replicas and the
    /// update order.
    pub fn front_ports(&self, service: &Service) -> Vec<FrontPort> {
        if self.has_own_front(service) {
            return [Protocol::Tcp, Protocol::Udp].into_iter().flat_map(|it| fixed_ports(service, it)).collect();
        }
        let overlaps = service.replicas() > 1 || service.starts_first();
        if !self.capabilities.front || !overlaps || service.octocompose.job.is_some() {
            return vec![];
        }
        if !self.layout.is_host() {
            return fixed_ports(service, Protocol::Tcp).collect();
        }
        let mut ports = self.process_ports(service, Protocol::Tcp);
        // A process is told one number for both protocols, so UDP has to follow TCP behind the front.
        let mut twins = self.process_ports(service, Protocol::Udp);
        twins.retain(|twin| ports.iter().any(|port| port.target == twin.target));
        ports.extend(twins);
        ports
    }

    /// Where the ports of a process are reached: as they are published, or else on loopback.
    fn process_ports(&self, service: &Service, protocol: Protocol) -> Vec<FrontPort> {
        let mut ports: Vec<FrontPort> = fixed_ports(service, protocol).collect();
        for (target, _) in service.container_ports().into_iter().filter(|(_, own)| *own == protocol) {
            if ports.iter().all(|port| port.target != target) && self.picked_from(service, target).is_none() {
                ports.push(FrontPort { host_ip: "127.0.0.1".into(), ..declared_port(service, target, protocol) });
            }
        }
        ports
    }

    /// Whether a front holds this container port's published ones.
    pub fn is_fronted(&self, service: &Service, target: u16, protocol: Protocol) -> bool {
        self.front_ports(service).iter().any(|port| (port.target, port.protocol) == (target, protocol))
    }

    /// The first container port that no two units can have at once.
    pub fn unshared_port(&self, service: &Service) -> Option<(u16, Protocol)> {
        let fronted = self.front_ports(service);
        let is_shared = |port: &(u16, Protocol)| fronted.iter().any(|it| (it.target, it.protocol) == *port);
        self.exclusive_ports(service).into_iter().find(|port| !is_shared(port))
    }

    /// On a host layout: the ports out of which each replica gets one for the container port `target`.
    pub fn picked_from(&self, service: &Service, target: u16) -> Option<RangeInclusive<u16>> {
        let mut published = service.ports.iter().filter(|port| port.target == target && self.layout.is_host());
        if published.clone().any(|port| port.fixed().is_some()) { None } else { published.find_map(Port::range) }
    }

    /// The container ports that only one unit at a time can have, unless the front holds them.
    fn exclusive_ports(&self, service: &Service) -> Vec<(u16, Protocol)> {
        if self.layout.is_host() {
            let ports = service.container_ports().into_iter();
            return ports.filter(|(target, _)| self.picked_from(service, *target).is_none()).collect();
        }
        let fixed = service.ports.iter().filter(|port| port.fixed().is_some());
        fixed.map(|port| (port.target, port.protocol.unwrap_or_default())).collect()
    }

    /// Whether the source of a bind is a path of this host.
    pub fn binds_this_host(&self) -> bool {
        self.layout.is_host() || self.capabilities.front
    }

    /// On a host layout: the address at which this host reaches a replica's container port `target`.
    pub(crate) fn replica_host(&self, service: &Service, target: Option<u16>) -> IpAddr {
        let is_fronted = self.front_ports(service).iter().any(|port| Some(port.target) == target);
        let widest = target.filter(|_| !is_fronted).and_then(|target| service.published_host(target));
        widest.filter(|host| !host.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// The port at which other services of this operator reach the container port `target` of `service`.
    /// Without a front it is also where the service listens.
    pub fn service_port(&self, service: &Service, target: u16) -> u16 {
        let published = service.ports.iter().filter(|port| port.target == target).find_map(|port| port.fixed());
        published.filter(|_| self.layout.is_host()).unwrap_or(target)
    }
}

/// A container port of `service`, as it is reached by its own number.
pub(crate) fn declared_port(service: &Service, target: u16, protocol: Protocol) -> FrontPort {
    let mut entries = service.ports.iter().filter(|port| port.target == target);
    let is_opaque = entries.any(|port| port.app_protocol.as_deref().is_some_and(|it| it.eq_ignore_ascii_case("tcp")));
    FrontPort { is_opaque, ..FrontPort::by_name(target, protocol) }
}

fn fixed_ports(service: &Service, protocol: Protocol) -> impl Iterator<Item = FrontPort> {
    let entries = service.ports.iter().filter(move |port| port.protocol.unwrap_or_default() == protocol);
    entries.filter_map(move |port| {
        let host_ip = port.host_ip.clone().unwrap_or_default();
        Some(FrontPort { host_ip, port: port.fixed()?, ..declared_port(service, port.target, protocol) })
    })
}

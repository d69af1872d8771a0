use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Capabilities;
use crate::model::{Protocol, Service, UpdateOrder};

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
        Self::host(state_dir.join("volumes"), state_dir.join("files"))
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
}

/// A port of this host that the front holds for a service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FrontPort {
    pub host_ip: String,
    pub port: u16,
    /// The container port that connections are passed to.
    pub target: u16,
}

impl Placement {
    /// The ports that the front holds for `service`. It reads only ports, replicas and the update order.
    pub fn front_ports(&self, service: &Service) -> Vec<FrontPort> {
        let overlaps = service.replicas() > 1 || service.update_config().order == Some(UpdateOrder::StartFirst);
        if !self.capabilities.front || !overlaps || service.octocompose.job.is_some() {
            return vec![];
        }
        let published = service.ports.iter().filter(|port| port.is_tcp()).filter_map(|port| {
            let host_ip = port.host_ip.clone().unwrap_or_else(|| "0.0.0.0".into());
            Some(FrontPort { host_ip, port: port.fixed()?, target: port.target })
        });
        let mut ports: Vec<FrontPort> = published.collect();
        if self.layout.is_host() {
            for (target, protocol) in service.container_ports() {
                if protocol == Protocol::Tcp && !ports.iter().any(|port| port.target == target) {
                    ports.push(FrontPort { host_ip: "127.0.0.1".into(), port: target, target });
                }
            }
        }
        ports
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

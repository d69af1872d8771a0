use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use super::Map;

/// Where a port is picked for a process. It is above the range from which Linux numbers outgoing connections, so none
/// of those takes one meanwhile.
pub(crate) const HIGH_PORTS: RangeInclusive<u16> = 61000..=65535;

record! {
    /// A port of a service. A range of container ports is one entry for each.
    pub struct Port {
        name: Option<String>,
        mode: Option<String>,
        host_ip: Option<String>,
        /// The container port.
        target: u16,
        /// The host's port, or a range to choose from. Unset means any.
        published: Option<String>,
        protocol: Option<Protocol>,
        app_protocol: Option<String>,
    }

    /// How a service joins a network.
    pub struct Attachment shows(aliases, ipv4_address, ipv6_address) {
        aliases: Vec<String>,
        driver_opts: Map<String>,
        gw_priority: Option<i64>,
        interface_name: Option<String>,
        ipv4_address: Option<String>,
        ipv6_address: Option<String>,
        link_local_ips: Vec<String>,
        mac_address: Option<String>,
        priority: Option<i64>,
    }

    /// A network of the stack.
    pub struct Network shows(name, driver, external) {
        /// Its name at the backend: `PROJECT_KEY` unless the file says otherwise.
        name: String,
        attachable: bool,
        driver: Option<String>,
        driver_opts: Map<String>,
        enable_ipv4: Option<bool>,
        enable_ipv6: Option<bool>,
        external: bool,
        internal: bool,
        ipam: Ipam,
        labels: Map<String>,
    }

    /// How a network hands out addresses.
    pub struct Ipam {
        driver: Option<String>,
        config: Vec<IpamPool>,
        options: Map<String>,
    }

    /// A range of addresses.
    pub struct IpamPool {
        subnet: Option<String>,
        gateway: Option<String>,
        ip_range: Option<String>,
        aux_addresses: Map<String>,
    }
}

words! {
    /// A transport protocol.
    pub enum Protocol {
        Tcp = "tcp",
        Udp = "udp",
        Sctp = "sctp",
    }
}

impl Port {
    /// The host's port, if exactly one is asked for.
    pub fn fixed(&self) -> Option<u16> {
        self.published.as_deref()?.parse().ok().filter(|port| *port != 0)
    }

    /// The host's ports to pick one from, if a range or 0 is asked for.
    pub(crate) fn range(&self) -> Option<RangeInclusive<u16>> {
        match self.published.as_deref()? {
            "0" => Some(HIGH_PORTS),
            text => text.split_once('-').and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?)),
        }
    }

    /// The address that it is published on. Without `host_ip` that is every address.
    pub fn host(&self) -> IpAddr {
        let given = self.host_ip.as_deref().filter(|text| !text.is_empty());
        // What is no address opens nothing.
        given.map_or(Ipv4Addr::UNSPECIFIED.into(), |text| {
            text.trim_matches(['[', ']']).parse().unwrap_or(Ipv4Addr::LOCALHOST.into())
        })
    }

    /// Whether this is a TCP port.
    pub fn is_tcp(&self) -> bool {
        self.protocol.unwrap_or_default() == Protocol::Tcp
    }
}

//! Finds the processes that listen on a declared port more widely than the file publishes it.
//!
//! A container's port is published by its engine. A process chooses its address itself, and most choose all.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::site::Site;
use crate::model::{Map, Port, Protocol};
use crate::operator::State;
use crate::operator::target::Target;
use crate::plan::snapshot::{Seen, Snapshot};
use crate::plan::world::{World, later};
use crate::revision::entry::Entry;
use crate::sockets::{self, Listener};
use crate::{Error, Timestamp};

/// A declared port that isn't published on every address.
struct PrivatePort {
    target: u16,
    protocol: Protocol,
    /// Where it is published. Loopback is always allowed.
    hosts: BTreeSet<IpAddr>,
}

fn private_ports(entry: &Entry, target: &Target) -> Vec<PrivatePort> {
    // An existing systemd unit listens as its own file says.
    if !target.placement.layout.is_host() || entry.service.octocompose.systemd.unit.is_some() {
        return vec![];
    }
    let private = |(target, protocol)| {
        let is_this = |port: &&Port| port.target == target && port.protocol.unwrap_or_default() == protocol;
        let hosts: BTreeSet<IpAddr> = entry.service.ports.iter().filter(is_this).map(Port::host).collect();
        (!hosts.iter().any(IpAddr::is_unspecified)).then_some(PrivatePort { target, protocol, hosts })
    };
    entry.service.container_ports().into_iter().filter_map(private).collect()
}

fn too_wide(target: &Target, entry: &Entry, seen: &Seen, port: &PrivatePort, listeners: &[Listener]) -> Option<Error> {
    let instance = seen.unit.instances.iter().find(|instance| instance.state == State::Running)?;
    let is_chosen = port.protocol == Protocol::Tcp
        || target.placement.is_fronted(&entry.service, port.target, port.protocol)
        || target.placement.picked_from(&entry.service, port.target).is_some();
    let chosen = seen.unit.identity.listen.get(&port.target).copied().filter(|_| is_chosen);
    let number = chosen.unwrap_or_else(|| target.placement.service_port(&entry.service, port.target));
    let is_published = entry.service.ports.iter().any(|it| it.target != port.target && it.fixed() == Some(port.target));
    // A program that was written for a container listens on the container's port.
    let is_wide = |listener: &&Listener| {
        listener.protocol == port.protocol
            && (listener.address.port() == number || (listener.address.port() == port.target && !is_published))
            && !port.hosts.contains(&listener.address.ip())
    };
    // A stranger may hold the port on another address, or take it while the service doesn't.
    let is_its_own = |listener: &&Listener| match instance.pid {
        Some(pid) => listener.is_held_by(pid, || target.operator.processes(pid)),
        None => listener.address.ip().is_unspecified() && listener.address.port() == number,
    };
    let listener = listeners.iter().filter(is_wide).find(is_its_own)?;
    let allowed = match port.hosts.first() {
        Some(host) => format!("publishes its port {} only on {host}", port.target),
        None => format!("doesn't publish its port {}", port.target),
    };
    let published = entry.service.ports.iter().filter(|it| it.target == port.target).find_map(Port::fixed);
    let suffix = if port.protocol == Protocol::Tcp { String::new() } else { format!("/{}", port.protocol) };
    let message =
        format!("{} was stopped: it listened on {}{suffix}, but the file {allowed}", entry.name, listener.address);
    let is_first = entry.service.container_ports().first().is_some_and(|(first, _)| *first == port.target);
    let address = if is_first {
        "`{{.service.host}}` or `{{.service.address}}`".to_owned()
    } else {
        target.placement.replica_host(&entry.service, Some(port.target)).to_string()
    };
    Some(Error::failed(message).with_hint(format!(
        "have it listen on {address}; or open the port to the network with \
         `ports: [\"{}:{}{suffix}\"]`",
        published.unwrap_or(port.target),
        port.target
    )))
}

/// Whether the service is a process with a port that must not be open on every address.
pub(crate) fn has_private_port(site: &Site, entry: &Entry) -> bool {
    site.target(entry.target()).is_ok_and(|target| !private_ports(entry, target).is_empty())
}

/// Notes which units of the `guarded` services listen too widely now. Gives the services for which that is news.
pub(super) fn mark(site: &Site, guarded: &Map<Arc<Entry>>, snapshot: &mut Snapshot) -> Vec<String> {
    let listeners = LazyCell::new(|| {
        let all = sockets::listeners().into_iter();
        all.filter(|listener| !listener.address.ip().is_loopback()).collect::<Vec<_>>()
    });
    let mut changed = vec![];
    for (name, units) in snapshot.services.iter_mut().filter(|_| !guarded.is_empty()) {
        let Some((entry, Ok(target))) = guarded.get(name).map(|entry| (entry, site.target(entry.target()))) else {
            continue;
        };
        for seen in units.iter_mut().filter(|seen| seen.unit.identity.role.is_member() && seen.is_of(entry)) {
            let exposure =
                private_ports(entry, target).iter().find_map(|port| too_wide(target, entry, seen, port, &listeners));
            if exposure != seen.exposure {
                seen.exposure = exposure;
                changed.push(name.clone());
            }
        }
    }
    changed
}

/// How long the ports may go unwatched. Most programs open theirs soon after they start.
pub(super) fn pause(world: &World) -> Duration {
    const YOUTH: Duration = Duration::from_secs(60);
    let starts =
        || world.snapshot.units().flat_map(|seen| &seen.unit.instances).filter_map(|instance| instance.started);
    if world.change().is_some() {
        Duration::from_millis(100)
    } else if starts().max().is_some_and(|started| later(started, YOUTH) > Timestamp::now()) {
        Duration::from_millis(500)
    } else {
        Duration::from_secs(5)
    }
}

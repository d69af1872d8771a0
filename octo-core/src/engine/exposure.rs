//! Finds the processes that listen on a declared port more widely than the file publishes it.
//!
//! A container's port is published by its engine. A process chooses its address itself, and most choose all.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::change::{Change, REPAIR};
use super::deployment::Target;
use super::observer::{Seen, Snapshot};
use super::revision::{Entry, Revision};
use super::sockets::{self, Listener};
use super::state::Exposed;
use super::{Cancel, Deployment};
use crate::event::EventKind;
use crate::model::{Port, Protocol};
use crate::operator::State;
use crate::{Error, Result};

/// A declared port that isn't published on every address.
struct PrivatePort {
    target: u16,
    protocol: Protocol,
    /// Where it is published. Loopback is always allowed.
    hosts: BTreeSet<IpAddr>,
}

/// A unit that listens too widely.
pub(super) struct Exposure<'a> {
    pub seen: &'a Seen,
    pub entry: &'a Entry,
    pub error: Error,
}

impl Entry {
    fn private_ports(&self, target: &Target) -> Vec<PrivatePort> {
        // An existing systemd unit listens as its own file says.
        if !target.placement.layout.is_host() || self.service.octocompose.systemd.unit.is_some() {
            return vec![];
        }
        let private = |(target, protocol)| {
            let is_this = |port: &&Port| port.target == target && port.protocol.unwrap_or_default() == protocol;
            let hosts: BTreeSet<IpAddr> = self.service.ports.iter().filter(is_this).map(Port::host).collect();
            (!hosts.iter().any(IpAddr::is_unspecified)).then_some(PrivatePort { target, protocol, hosts })
        };
        self.service.container_ports().into_iter().filter_map(private).collect()
    }
}

impl Deployment {
    /// Whether the service is a process with a port that must not be open on every address.
    pub(super) fn has_private_port(&self, entry: &Entry) -> bool {
        self.target(entry.target()).is_ok_and(|target| !entry.private_ports(target).is_empty())
    }

    /// The running units of `entries` that listen too widely now.
    pub(super) fn exposures<'a>(&self, entries: &[&'a Entry], snapshot: &'a Snapshot) -> Vec<Exposure<'a>> {
        let mut listeners = sockets::listeners();
        listeners.retain(|listener| !listener.address.ip().is_loopback());
        let mut found = vec![];
        for entry in entries.iter().filter(|_| !listeners.is_empty()) {
            let Ok(target) = self.target(entry.target()) else { continue };
            for seen in snapshot.members(&entry.name).filter(|seen| entry.is_current(seen)) {
                let error =
                    entry.private_ports(target).iter().find_map(|port| too_wide(target, entry, seen, port, &listeners));
                found.extend(error.map(|error| Exposure { seen, entry, error }));
            }
        }
        found
    }

    /// Takes the lock, and stops what listens too widely. The agent does this for a service that listens late.
    pub(super) async fn stop_exposed(&self, revision: &Revision) -> Result<()> {
        let change = Change::begin(self, REPAIR, &Cancel::default()).await?;
        let work = async {
            let snapshot = change.observer.now().await?;
            let entries = Vec::from_iter(revision.entries.values().map(AsRef::as_ref));
            for exposure in self.exposures(&entries, &snapshot) {
                change.stop_exposed(&exposure).await?;
                let error = &exposure.error;
                let message = format!("{}; {}", error.message(), error.hint().unwrap_or_default());
                self.emit(EventKind::Failed, Some(&exposure.entry.name), Some(revision.number), message);
            }
            Ok(())
        };
        let result = change.guard(work).await;
        change.end(result).await
    }
}

impl Change {
    /// Stops the unit, and keeps control loops from starting its version again.
    pub async fn stop_exposed(&self, exposure: &Exposure<'_>) -> Result<()> {
        let Exposure { seen, entry, error } = exposure;
        let exposed = Exposed { hash: entry.hash(0).to_owned(), reason: error.message().to_owned() };
        // A full disk must not keep the port open.
        let recorded = self.update(|intent| drop(intent.exposed.insert(entry.name.clone(), exposed))).await;
        self.deployment.target(&seen.target)?.operator.stop(&seen.unit.identity).await?;
        self.deployment.even_if_full(recorded).map(drop)
    }
}

fn too_wide(target: &Target, entry: &Entry, seen: &Seen, port: &PrivatePort, listeners: &[Listener]) -> Option<Error> {
    let instance = seen.unit.instances.iter().find(|instance| instance.state == State::Running)?;
    let chosen = seen.unit.identity.listen.get(&port.target).copied().filter(|_| port.protocol == Protocol::Tcp);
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
        Some(pid) => listener.is_held_by(pid, &target.operator.processes(pid)),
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

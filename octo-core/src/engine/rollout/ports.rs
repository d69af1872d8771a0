//! Ports of this host: who holds them, whether they are free, and free ones for replicas behind the front.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::TcpListener;

use super::Rollout;
use crate::engine::Deployment;
use crate::engine::observer::Snapshot;
use crate::engine::revision::{Entry, Revision};
use crate::operator::{Identity, Unit};
use crate::{Error, Result, locked};

/// Above the range from which Linux numbers outgoing connections, so none of those takes one meanwhile.
const BEHIND_FRONT: std::ops::RangeInclusive<u16> = 61000..=65535;

/// The ports of this host that a live unit holds itself.
pub(super) fn held_by(unit: &Unit) -> impl Iterator<Item = u16> {
    let published = unit.instances.iter().flat_map(|instance| &instance.ports).map(|published| published.port);
    unit.identity.listen.values().copied().chain(published).filter(|_| !unit.has_ended())
}

impl Deployment {
    /// The ports of this host that `service` holds, itself or through the front that `revision` gave it.
    pub(in crate::engine) fn ports_held_by(
        &self,
        service: &str,
        snapshot: &Snapshot,
        revision: Option<&Revision>,
    ) -> BTreeSet<u16> {
        let entry =
            revision.and_then(|revision| revision.entries.get(service)).filter(|_| snapshot.has_members(service));
        let fronted =
            entry.and_then(|entry| Some(self.0.targets.get(entry.target())?.placement.front_ports(&entry.service)));
        snapshot
            .members(service)
            .flat_map(|seen| held_by(&seen.unit))
            .chain(fronted.into_iter().flatten().map(|port| port.port))
            .collect()
    }
}

fn is_taken(host: &str, port: u16) -> bool {
    TcpListener::bind((host, port)).is_err_and(|cause| cause.kind() == ErrorKind::AddrInUse)
}

impl Rollout<'_> {
    /// The ports of this host that the service needs.
    pub(super) fn host_ports(&self, entry: &Entry) -> BTreeSet<u16> {
        let listened = self.runner.member(entry, 0).map(|identity| identity.listen).unwrap_or_default();
        listened.into_values().chain(entry.service.ports.iter().filter_map(|port| port.fixed())).collect()
    }

    /// Refuses to start a service on a port where a stranger's answer would pass for its own.
    pub(super) async fn check_ports(&self) -> Result<()> {
        let mut needed = vec![];
        for (_, entry) in self.starting().filter(|(_, entry)| entry.service.octocompose.systemd.unit.is_none()) {
            let fronted = self.runner.target(entry)?.placement.front_ports(&entry.service);
            let own = self
                .runner
                .member(entry, 0)?
                .listen
                .into_iter()
                .filter(|(target, _)| !fronted.iter().any(|port| port.target == *target));
            let own: Vec<_> = own
                .map(|(target, port)| {
                    let host = entry
                        .service
                        .ports
                        .iter()
                        .find(|mapped| mapped.target == target)
                        .and_then(|mapped| mapped.host_ip.clone());
                    (host.unwrap_or_else(|| "127.0.0.1".into()), port)
                })
                .collect();
            needed.extend(
                fronted
                    .into_iter()
                    .map(|port| (port.host_ip, port.port))
                    .chain(own)
                    .map(|(host, port)| (&entry.name, host, port)),
            );
        }
        let mut claimed = std::collections::BTreeMap::new();
        for (service, host, port) in &needed {
            if let Some(other) = claimed.insert((host, port), service).filter(|other| *other != service) {
                return Err(Error::config(format!("{other} and {service} both need the port {port}"))
                    .with_hint("publish one of them on another"));
            }
        }
        needed.retain(|(_, host, port)| is_taken(host, *port));
        if needed.is_empty() {
            return Ok(());
        }
        // An interrupted change may have left the front on a port of its own.
        let interrupted = self.deployment.revision(self.change.intent().await.current).await.ok().flatten();
        let revisions = [self.previous.map(|previous| &*previous.revision), interrupted.as_deref()];
        let yields =
            |name: &&String| self.stages.get(*name).is_some_and(|(action, _)| *action != crate::engine::Action::Keep);
        let ours: BTreeSet<u16> = self
            .before
            .services
            .keys()
            .filter(yields)
            .flat_map(|name| revisions.map(|revision| self.deployment.ports_held_by(name, &self.before, revision)))
            .flatten()
            .collect();
        let is_our_front = |service: &str, port: u16| {
            let entries = revisions.into_iter().flatten().filter_map(|revision| revision.entries.get(service));
            entries.into_iter().any(|entry| {
                self.runner.target(entry).is_ok_and(|target| {
                    target.placement.front_ports(&entry.service).iter().any(|front| front.port == port)
                })
            })
        };
        Error::all(
            needed.iter().filter(|(service, _, port)| !ours.contains(port) && !is_our_front(service, *port)).map(
                |(service, _, port)| {
                    Error::failed(format!("{service}: the port {port} is already in use by another process"))
                        .with_hint("end that process, or choose another port")
                },
            ),
        )
    }

    /// The identity of a new replica, which behind a front on a host layout listens on free ports.
    pub(super) fn new_member(&self, entry: &Entry, replica: u32) -> Result<Identity> {
        let mut identity = self.runner.member(entry, replica)?;
        for fronted in self.runner.target(entry)?.placement.front_ports(&entry.service) {
            let Some(port) = identity.listen.get_mut(&fronted.target) else { continue };
            // Beginning anywhere keeps two stacks from choosing the same.
            let skipped = getrandom::u32().unwrap_or_default() as usize % BEHIND_FRONT.len();
            let mut candidates = BEHIND_FRONT.cycle().skip(skipped).take(BEHIND_FRONT.len());
            let free = candidates.find(|port| !is_taken("0.0.0.0", *port) && locked(&self.ports).insert(*port));
            *port = free.ok_or_else(|| Error::failed("no port from 61000 up is free for a replica"))?;
        }
        Ok(identity)
    }
}

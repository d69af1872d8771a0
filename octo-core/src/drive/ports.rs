//! Ports of this host: whether they are free, and free ones for replicas behind the front.

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpListener;
use std::ops::RangeInclusive;

use crate::operator::target::{Target, find_target};
use crate::operator::{FrontPort, Identity};
use crate::plan::preview::Preview;
use crate::plan::snapshot::{Seen, Snapshot};
use crate::plan::world::World;
use crate::revision::entry::Entry;
use crate::state::front::Routing;
use crate::{Error, Result};

/// Above the range from which Linux numbers outgoing connections, so none of those takes one meanwhile.
const BEHIND_FRONT: RangeInclusive<u16> = 61000..=65535;

fn is_taken(host: &str, port: u16) -> bool {
    TcpListener::bind((host, port)).is_err_and(|cause| cause.kind() == std::io::ErrorKind::AddrInUse)
}

/// The ports of this host that `service` holds, itself or through the front.
pub(super) fn held_by(service: &str, snapshot: &Snapshot, routing: &Routing) -> BTreeSet<u16> {
    snapshot.members(service).flat_map(Seen::held_ports).chain(routing.ports.iter().map(|front| front.port)).collect()
}

/// The addresses of this host at which the service, or the front for it, is going to listen.
fn needed_by(entry: &Entry, target: &Target) -> Vec<(String, u16)> {
    let fronted = target.placement.front_ports(&entry.service);
    let mut own = entry.member(target, 0).listen;
    own.retain(|port, _| !fronted.iter().any(|front| front.target == *port));
    let address = |(container_port, port): (u16, u16)| {
        let published = entry.service.ports.iter().find(|published| published.target == container_port);
        (published.and_then(|published| published.host_ip.clone()).unwrap_or_else(|| "127.0.0.1".into()), port)
    };
    fronted.into_iter().map(|front| (front.host_ip, front.port)).chain(own.into_iter().map(address)).collect()
}

/// Refuses to start a service on a port where a stranger's answer would pass for its own.
pub(super) fn refuse_taken(world: &World, preview: &Preview) -> Result<()> {
    let mut needed: BTreeMap<(String, u16), &String> = BTreeMap::new();
    for entry in preview.starting(world).into_iter().filter(|entry| entry.service.octocompose.systemd.unit.is_none()) {
        for (host, port) in needed_by(entry, find_target(&world.targets, entry.target())?) {
            if let Some(other) = needed.insert((host, port), &entry.name).filter(|other| **other != entry.name) {
                return Err(Error::config(format!("{other} and {} both need the port {port}", entry.name))
                    .with_hint("publish one of them on another"));
            }
        }
    }
    needed.retain(|(host, port), _| is_taken(host, *port));
    let yielding = preview.services.iter().filter(|service| !needed.is_empty() && !service.steps.is_empty());
    let ours: BTreeSet<u16> =
        yielding.flat_map(|it| held_by(&it.name, &world.snapshot, world.routing(&it.name))).collect();
    let refusal = |((_, port), service): ((String, u16), &String)| {
        let holds_it = |name: &&String| held_by(name, &world.snapshot, world.routing(name)).contains(&port);
        match world.snapshot.services.keys().chain(world.routing.keys()).find(holds_it) {
            Some(holder) => Error::failed(format!("{service}: the port {port} is already in use by {holder}"))
                .with_hint(format!("stop {holder}, or name it too if the files give it another port")),
            None => Error::failed(format!("{service}: the port {port} is already in use by another process"))
                .with_hint("end that process, or choose another port"),
        }
    };
    Error::all(needed.into_iter().filter(|((_, port), _)| !ours.contains(port)).map(refusal))
}

/// Gives a new replica free ports where it stands behind the front. `given` are those that other replicas have.
pub(super) fn choose_behind_front(
    identity: &mut Identity,
    fronted: &[FrontPort],
    given: &mut BTreeSet<u16>,
) -> Result<()> {
    for front in fronted {
        let Some(port) = identity.listen.get_mut(&front.target) else { continue };
        // Beginning anywhere keeps two stacks from choosing the same.
        let skipped = getrandom::u32().unwrap_or_default() as usize % BEHIND_FRONT.len();
        let mut candidates = BEHIND_FRONT.cycle().skip(skipped).take(BEHIND_FRONT.len());
        let free = candidates.find(|port| !is_taken("0.0.0.0", *port) && given.insert(*port));
        *port = free.ok_or_else(|| Error::failed("no port from 61000 up is free for a replica"))?;
    }
    Ok(())
}

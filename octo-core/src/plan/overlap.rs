//! Whether two versions of a service can run side by side, and what it costs if they can't.

use super::snapshot::Seen;
use super::world::World;
use crate::model::{Port, Protocol, UpdateOrder, Volume};
use crate::operator::target::Target;
use crate::revision::entry::Entry;

/// How many replicas are replaced at once.
pub(crate) fn batch_size(entry: &Entry) -> u32 {
    match entry.service.update_config().parallelism {
        Some(0) => u32::MAX,
        count => count.unwrap_or(1),
    }
}

/// Why a new replica can't run beside the `olds` that it replaces, if it can't.
pub(crate) fn obstacle<'a>(entry: &Entry, target: &Target, olds: impl IntoIterator<Item = &'a Seen>) -> Option<String> {
    let service = &entry.service;
    let is_one_replicas = |volume: &Volume| entry.replicas() == 1 || volume.octocompose.per_replica;
    if let Some((key, _)) = entry.single_writer_volumes().find(|(_, volume)| is_one_replicas(volume)) {
        return Some(format!("only one version at a time may write to the volume `{key}`"));
    }
    if let Some(path) = olds.into_iter().find_map(|old| old.unit.anonymous_volumes.first()) {
        return Some(format!("only one version at a time may write to the volume at {path}"));
    }
    if let Some(lender) = service.volumes_from.iter().find(|from| !from.ends_with(":ro") && entry.replicas() == 1) {
        return Some(format!("only one version at a time may write to the volumes from {lender}"));
    }
    if target.has_workloads() {
        return None;
    }
    let has_address =
        service.networks.values().flatten().any(|it| it.ipv4_address.is_some() || it.ipv6_address.is_some());
    port_obstacle(entry, target).or(has_address.then(|| "only one version at a time can have its address".to_owned()))
}

fn port_obstacle(entry: &Entry, target: &Target) -> Option<String> {
    let service = &entry.service;
    let fronted = target.placement.front_ports(service);
    let is_unfronted = |(port, protocol): &(u16, Protocol)| {
        *protocol != Protocol::Tcp || !fronted.iter().any(|front| front.target == *port)
    };
    if let Some((port, _)) = target.placement.exclusive_ports(service).into_iter().find(is_unfronted) {
        let could_be_fronted = target.placement.capabilities.front && fronted.is_empty();
        let hint = if could_be_fronted { "; `order: start-first` avoids that" } else { "" };
        return Some(format!("only one version at a time can hold its port {port}{hint}"));
    }
    let at_once = entry.replicas().saturating_add(batch_size(entry).min(entry.replicas()));
    let range = service.ports.iter().filter_map(Port::range).find(|range| range.len() < at_once as usize)?;
    Some(format!("the ports {}-{} are too few for two versions at a time", range.start(), range.end()))
}

/// Why replacing the service's running units makes it unreachable for a while, if it does.
pub(crate) fn gap(world: &World, entry: &Entry, target: &Target) -> Option<String> {
    let is_all_at_once = batch_size(entry) >= entry.replicas();
    let order = entry.service.update_config().order;
    let starts_first = order.map_or(target.has_workloads(), |order| order == UpdateOrder::StartFirst);
    let is_fronted = |entry: &Entry| !target.placement.front_ports(&entry.service).is_empty();
    let changes_front = world.proven(&entry.name).is_some_and(|before| is_fronted(before) != is_fronted(entry));
    match obstacle(entry, target, world.snapshot.members(&entry.name)) {
        Some(obstacle) if is_all_at_once => Some(obstacle),
        _ if changes_front => Some("its port passes between the service and the front".to_owned()),
        None if is_all_at_once && !starts_first && !entry.service.container_ports().is_empty() => {
            Some("the old version stops first; `order: start-first` avoids that".to_owned())
        }
        _ => None,
    }
}

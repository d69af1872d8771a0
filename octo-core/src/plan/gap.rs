//! Whether replacing a service's units loses requests, and which keys would prevent that.

use super::overlap::{batch_size, obstacle};
use super::world::World;
use crate::model::{AccessMode, Port, UpdateOrder};
use crate::operator::target::Target;
use crate::revision::entry::Entry;

/// Why replacing the service's running units loses requests, if it does.
pub(super) fn gap(world: &World, entry: &Entry, target: &Target) -> Option<String> {
    let is_all_at_once = batch_size(entry) >= entry.replicas() || (target.has_workloads() && entry.service.may_end());
    let order = entry.service.update_config().order;
    let starts_first = order.map_or(target.has_workloads(), |order| order == UpdateOrder::StartFirst);
    let lacks_front = !target.has_workloads() && entry.front(target).is_none();
    let cause = match obstacle(entry, target, world.snapshot.members(&entry.name)) {
        Some(obstacle) if is_all_at_once => obstacle,
        _ if let Some(handover) = handover(world, entry, target) => return Some(handover),
        _ if starts_first
            && !target.has_workloads()
            && let Some(port) = moving_port(entry, target) =>
        {
            return Some(format!(
                "its port {port} is published anew for each replica; to close the gap, publish one fixed port"
            ));
        }
        _ if starts_first || !has_clients(world, entry, target) => return None,
        _ if is_all_at_once => "the old version stops first".to_owned(),
        _ if lacks_front => "each replica's clients are cut off when it stops".to_owned(),
        _ => return None,
    };
    Some(match remedy(world, entry, target) {
        Some(keys) => format!("{cause}; to close the gap, {keys}"),
        None => cause,
    })
}

/// A container port whose published one is chosen from a range, and so differs for the new version.
fn moving_port(entry: &Entry, target: &Target) -> Option<u16> {
    let is_chosen =
        |port: &&Port| port.range().is_some() || (port.fixed().is_none() && !target.placement.layout.is_host());
    entry.service.ports.iter().find(is_chosen).map(|port| port.target)
}

/// A container can be reached on ports that its file doesn't list.
fn has_clients(world: &World, entry: &Entry, target: &Target) -> bool {
    let others = || world.wanted().into_iter().flat_map(|revision| revision.entries.values());
    let has_dependant = || others().any(|other| other.service.depends_on.contains_key(&entry.name));
    !entry.service.container_ports().is_empty() || (!target.placement.layout.is_host() && has_dependant())
}

/// What is interrupted because the front comes, goes or changes.
fn handover(world: &World, entry: &Entry, target: &Target) -> Option<String> {
    let (held, wanted) = match (world.routing.get(&entry.name), entry.front(target)) {
        (Some(routing), Some(wanted)) => (&routing.front, wanted),
        (Some(_), None) => return Some("the front hands its traffic back to the service".to_owned()),
        (None, Some(_)) => return Some("the front takes its traffic over, this once".to_owned()),
        (None, None) => return None,
    };
    if held.target() != wanted.target() {
        return Some("its traffic passes to another front, this once".to_owned());
    }
    if wanted.home.is_some() && !held.has_outline_of(&wanted) {
        return Some("its front is replaced, as its published ports, networks or names change".to_owned());
    }
    let closed = held.ports.iter().find(|port| !wanted.ports.iter().any(|kept| kept.is_same_socket(port)))?;
    Some(format!("the front lets go of {}:{} when the update begins", closed.host(), closed.port))
}

/// The edits after which its updates have no gap, if there are such.
fn remedy(world: &World, entry: &Entry, target: &Target) -> Option<String> {
    let mut edited = entry.clone();
    let mut keys = vec![];
    let order = entry.service.update_config().order;
    if order != Some(UpdateOrder::StartFirst) && (order.is_some() || !target.has_workloads()) {
        edited.service.deploy.update_config.get_or_insert_default().order = Some(UpdateOrder::StartFirst);
        keys.push("set `deploy.update_config.order: start-first`".to_owned());
    }
    for (key, volume) in entry.single_writer_volumes() {
        // The files have no key for one that stands for a bound path.
        if volume.labels.contains_key(crate::operator::STANDS_FOR_PATH) {
            return None;
        }
        edited.volumes.get_mut(key)?.octocompose.access_mode = Some(AccessMode::ReadWriteMany);
        keys.push(format!(
            "set `volumes.{key}.octocompose.access_mode: ReadWriteMany` if two versions may write to it"
        ));
    }
    let placement = &target.placement;
    edited.behind_front = placement.has_own_front(&edited.service);
    let is_gapless = (target.has_workloads() || placement.has_front(&edited.service))
        && obstacle(&edited, target, world.snapshot.members(&entry.name)).is_none();
    if placement.layout.is_host() && !placement.has_front(&entry.service) {
        keys.push("make sure that it takes its port from `{{.service.address}}`".to_owned());
    }
    if entry.health_checks().is_empty() {
        keys.push("give it a `healthcheck`".to_owned());
    }
    (is_gapless && !keys.is_empty()).then(|| keys.join(", and "))
}

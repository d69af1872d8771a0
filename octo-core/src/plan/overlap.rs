//! Whether two versions of a service can run side by side.

use super::snapshot::Seen;
use crate::model::{Port, Protocol, Volume};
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
        let is_job = service.may_end() && service.octocompose.kubernetes.kind.is_none();
        return is_job.then(|| "its restart policy lets it end, so the old version stops first".to_owned());
    }
    let has_address = service.has_fixed_address();
    port_obstacle(entry, target).or(has_address.then(|| "only one version at a time can have its address".to_owned()))
}

fn port_obstacle(entry: &Entry, target: &Target) -> Option<String> {
    let service = &entry.service;
    if let Some((port, protocol)) = entry.placed(&target.placement).unshared_port(service) {
        let suffix = if protocol == Protocol::Tcp { String::new() } else { format!("/{protocol}") };
        return Some(format!("only one version at a time can hold its port {port}{suffix}"));
    }
    let at_once = entry.replicas().saturating_add(batch_size(entry).min(entry.replicas()));
    let range = service.ports.iter().filter_map(Port::range).find(|range| range.len() < at_once as usize)?;
    Some(format!("the ports {}-{} are too few for two versions at a time", range.start(), range.end()))
}

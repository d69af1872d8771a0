//! Which declarations mean one volume, and keeping apart those that a backend would confuse.

use std::collections::BTreeSet;

use crate::drive::site::Site;
use crate::model::{Map, Service, Stack, Volume};
use crate::operator::Finding;
use crate::operator::target::Target;
use crate::plan::world::World;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::DeploymentState;
use crate::{Error, Result};

/// A service's use of a named volume.
pub(super) struct Use {
    pub service: String,
    pub target: String,
    pub key: String,
    pub volume: Volume,
}

impl Use {
    /// Whether both mean one volume. `target` is this one's.
    pub fn is_same_volume(&self, other: &Self, target: &Target) -> bool {
        other.target == self.target && target.is_same_volume((&other.key, &other.volume), (&self.key, &self.volume))
    }
}

pub(super) fn uses(name: &str, service: &Service, volumes: &Map<Volume>) -> Vec<Use> {
    let mounted = service.volumes.iter().filter_map(|mount| volumes.get_key_value(mount.named_volume()?));
    let target = service.octocompose.target.clone().unwrap_or_default();
    let used = |(key, volume): (&String, &Volume)| Use {
        service: name.to_owned(),
        target: target.clone(),
        key: key.clone(),
        volume: volume.clone(),
    };
    mounted.map(used).collect()
}

pub(super) fn uses_in(revision: Option<&Revision>) -> impl Iterator<Item = Use> {
    let entries = revision.into_iter().flat_map(|revision| revision.entries.values());
    entries.flat_map(|entry| uses(&entry.name, &entry.service, &entry.volumes))
}

/// The volumes of `services` that the files keep apart, and that the backend would make one.
pub(super) fn confused_volumes(stack: &Stack, services: &[&str], target: &Target) -> Vec<Finding> {
    let mounts = services.iter().flat_map(|name| &stack.services[*name].volumes);
    let mut first_by_name = Map::new();
    let mut findings = Map::new();
    for volume in mounts.filter_map(|mount| stack.volumes.get_key_value(mount.named_volume()?)) {
        let first = *first_by_name.entry(target.volume_name(volume)).or_insert(volume);
        if target.confuses(first, volume) {
            let operator = &target.placement.names[0];
            let message = format!("the volumes `{}` and `{}` would be one on {operator}", first.0, volume.0);
            findings.insert(volume.0.clone(), Finding::error(&["volumes", volume.0], message, "rename one of them"));
        }
    }
    findings.into_values().collect()
}

/// Refuses to give a volume the data that an earlier revision kept under another name, where the backend can't
/// tell the two apart.
pub(crate) async fn refuse_inherited_data(
    site: &Site,
    starting: &[&Entry],
    world: &World,
    state: &DeploymentState,
) -> Result<()> {
    let proven = starting.iter().filter_map(|entry| world.proven(&entry.name));
    let known = proven.flat_map(|entry| uses(&entry.name, &entry.service, &entry.volumes));
    let known: BTreeSet<_> = known.map(|used| (used.target, used.key, used.volume.name)).collect();
    let mut new: Vec<Use> = starting.iter().flat_map(|it| uses(&it.name, &it.service, &it.volumes)).collect();
    new.retain(|used| !known.contains(&(used.target.clone(), used.key.clone(), used.volume.name.clone())));
    if new.is_empty() {
        return Ok(());
    }
    let history = site.repository.kept_revisions(state).await?;
    let earlier = history.iter().flat_map(|revision| uses_in(Some(revision)));
    let earlier: Vec<Use> = earlier.filter(|used| !used.volume.external).collect();
    for used in &new {
        let target = site.target(&used.target)?;
        let Some(last) = earlier.iter().find(|other| used.is_same_volume(other, target)) else { continue };
        let old = &last.volume.name;
        let name = &used.volume.name;
        if target.confuses((&last.key, &last.volume), (&used.key, &used.volume))
            && target.volume_keys().await?.contains(&last.key)
        {
            let operator = &target.placement.names[0];
            let message = format!("the volume {name} would get the data of {old}: {operator} can't tell them apart");
            return Err(Error::usage(message).with_hint(format!(
                "give `{}` another key, or choose another project with -p; to go on with that data, call it {old}",
                used.key
            )));
        }
    }
    Ok(())
}

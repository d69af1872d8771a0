//! Anonymous volumes. A replica passes them to its replacement, and gets them again if it is removed and comes back.

use std::collections::BTreeSet;

use bollard::models::ContainerInspectResponse;
use octo_core::model::Map;
use octo_core::operator::{AnonymousVolume, Identity, UnitSpec};
use octo_core::{Result, Timestamp};
use serde::{Deserialize, Serialize};

use crate::containers::Container;
use crate::labels;
use crate::project::Project;

/// A container's own anonymous volumes, by the path at which they are mounted.
pub(crate) fn of(container: &Container, seen: &ContainerInspectResponse) -> Map<String> {
    let host = seen.host_config.clone().unwrap_or_default();
    let own = |path: &String, name: &String| {
        if !container.foreign {
            return container.record.anonymous.contains(path);
        }
        // Compose leaves no record. It mounts named volumes as binds, and the engine names the others at random.
        let of_image = seen.config.iter().flat_map(|config| &config.volumes).flatten().any(|volume| volume == path);
        let asked = host.mounts.iter().flatten().any(|mount| mount.target.as_ref() == Some(path));
        (asked || (of_image && host.volumes_from.iter().flatten().next().is_none()))
            && name.len() == 64
            && name.bytes().all(|byte| byte.is_ascii_hexdigit())
            && !host.binds.iter().flatten().any(|bind| bind.starts_with(name))
    };
    let mounts = seen.mounts.iter().flatten().filter_map(|mount| mount.destination.clone().zip(mount.name.clone()));
    mounts.filter(|(path, name)| own(path, name)).collect()
}

/// Whether it is a replica whose number is above the count of `unit`'s service.
pub(crate) fn is_surplus(container: &Container, unit: &UnitSpec) -> bool {
    container.identity().role.is_member() && container.identity().replica >= unit.service.replicas()
}

/// Whether one of `siblings` with a lower number than `unit` has the volume, as after [`Project::left_by_surplus`].
pub(crate) fn is_passed_on(volume: &str, unit: &Identity, siblings: &[Container]) -> bool {
    let is_heir = |other: &&Container| other.identity().role.is_member() && other.identity().replica < unit.replica;
    siblings.iter().filter(is_heir).any(|other| other.volumes.contains(volume))
}

/// Whether the container must never run again, since another replica has got one of its volumes.
pub(crate) fn has_heir(container: &Container, seen: &ContainerInspectResponse, siblings: &[Container]) -> bool {
    of(container, seen).values().any(|volume| is_passed_on(volume, container.identity(), siblings))
}

/// The note about a volume whose container was removed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Detached {
    pub name: String,
    /// The first release noted the name alone.
    pub owner: Option<Owner>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner {
    service: String,
    replica: u32,
    path: String,
    until: Timestamp,
}

impl Project {
    /// Notes whose volumes these are, before their container goes.
    pub async fn detach(&self, container: &Container, seen: &ContainerInspectResponse) -> Result<()> {
        let Identity { service, replica, .. } = container.identity();
        let note = |(path, name): (String, String)| {
            let owner = Owner { service: service.clone(), replica: *replica, path, until: Timestamp::now() };
            (name.clone(), Detached { name, owner: Some(owner) })
        };
        let notes: Map<Detached> = of(container, seen).into_iter().map(note).collect();
        if notes.is_empty() {
            return Ok(());
        }
        self.try_edit_ledger(move |ledger| ledger.detached.extend(notes.clone())).await
    }

    async fn detached(&self) -> Result<impl Iterator<Item = Detached>> {
        Ok(self.ledger().await?.detached.into_values())
    }

    /// The volumes that this replica had last, by path.
    pub async fn left_by(&self, unit: &Identity) -> Result<Map<String>> {
        let owned = self.detached().await?.filter_map(|volume| Some((volume.owner?, volume.name)));
        let mut own: Vec<_> =
            owned.filter(|(owner, _)| owner.service == unit.service && owner.replica == unit.replica).collect();
        own.sort_by_key(|(owner, _)| owner.until);
        Ok(own.into_iter().map(|(owner, name)| (owner.path, name)).collect())
    }

    /// The volumes, by path, of a stopped replica whose number is above the count, if no other has got them. Compose
    /// keeps `web-2` when `web-1` is gone, so they may be all the data that there is.
    pub async fn left_by_surplus(&self, unit: &UnitSpec) -> Result<Map<String>> {
        let mut siblings = self.containers(Some(&unit.identity.service)).await?;
        siblings.sort_by_key(|other| (other.identity().replica, other.is_aside()));
        for surplus in siblings.iter().filter(|other| is_surplus(other, unit)) {
            let Some(seen) = self.inspect(&surplus.id).await? else { continue };
            let volumes = of(surplus, &seen);
            let runs = seen.state.as_ref().is_some_and(|state| state.running == Some(true));
            if !runs && !volumes.is_empty() && !has_heir(surplus, &seen, &siblings) {
                return Ok(volumes);
            }
        }
        Ok(Map::new())
    }

    /// The project's anonymous volumes that no container has now.
    pub async fn unattached(&self) -> Result<Vec<AnonymousVolume>> {
        let labelled = self.volumes_with(labels::ANONYMOUS).await?.into_iter();
        let mut owners: Map<Option<String>> = labelled.map(|volume| (volume.name, None)).collect();
        owners.extend(self.detached().await?.map(|volume| (volume.name, volume.owner.map(|owner| owner.service))));
        if owners.is_empty() {
            return Ok(vec![]);
        }
        let listed = self.list(vec![self.labelled(labels::PROJECT)]).await?.into_iter();
        let attached: BTreeSet<String> =
            listed.flat_map(|it| it.mounts).flatten().filter_map(|mount| mount.name).collect();
        let mut volumes = vec![];
        for (name, service) in owners.into_iter().filter(|(name, _)| !attached.contains(name)) {
            if self.find_volume(&name).await?.is_some() {
                let mut volume = AnonymousVolume::default();
                volume.name = name;
                volume.service = service;
                volumes.push(volume);
            }
        }
        Ok(volumes)
    }

    pub async fn abandon_anonymous(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.try_edit_ledger(move |ledger| drop(ledger.detached.remove(&name))).await
    }

    pub async fn remove_anonymous(&self, name: &str) -> Result<bool> {
        let removed = self.delete_volume(name).await?;
        if removed {
            self.abandon_anonymous(name).await?;
        }
        Ok(removed)
    }
}

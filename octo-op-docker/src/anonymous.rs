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

    /// The volumes for a replica that has no container, by path. Compose keeps `web-2` when `web-1` is gone, so the
    /// ones of such a surplus replica count before its own earlier ones. None is given to two replicas.
    pub async fn unclaimed_for(&self, unit: &UnitSpec) -> Result<Map<String>> {
        let mut volumes = self.left_by(&unit.identity).await?;
        let mut siblings = self.containers(Some(&unit.identity.service)).await?;
        if volumes.is_empty() && !siblings.iter().any(|other| is_surplus(other, unit)) {
            return Ok(volumes);
        }
        siblings.retain(|other| other.identity().role.is_member());
        siblings.sort_by_key(|other| (other.identity().replica, other.is_aside()));
        let mut claimed = BTreeSet::new();
        for sibling in &siblings {
            let Some(seen) = self.inspect(&sibling.id).await? else { continue };
            let own = of(sibling, &seen);
            let has_ended = seen.state.is_none_or(|state| state.running != Some(true));
            let is_free = has_ended && !own.is_empty() && own.values().all(|name| !claimed.contains(name));
            if is_surplus(sibling, unit) && is_free {
                return Ok(own);
            }
            claimed.extend(own.into_values());
        }
        volumes.retain(|_, name| !claimed.contains(name));
        Ok(volumes)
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

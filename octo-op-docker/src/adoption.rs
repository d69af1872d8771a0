//! Compose's containers that already are what the files say. Labels can't be changed, so the ledger makes them ours.

use std::collections::BTreeSet;

use bollard::models::ContainerInspectResponse;
use octo_core::Result;
use octo_core::operator::{Identity, UnitSpec};

use crate::containers::Container;
use crate::labels::{self, Record};
use crate::project::Project;
use crate::{anonymous, observe, translate, volumes};

impl Project {
    /// Gives those of `containers` their records that have been adopted.
    pub async fn recognise_adopted(&self, containers: &mut [Container]) -> Result<()> {
        if containers.iter().all(|container| !container.foreign) {
            return Ok(());
        }
        let mut ledger = self.ledger().await?;
        for container in containers.iter_mut().filter(|container| container.foreign) {
            if let Some(record) = ledger.adopted.remove(&container.id) {
                *container = Container { record, foreign: false, adopted: true, ..container.clone() };
            }
        }
        Ok(())
    }

    /// By Compose's own test: its hash of the service, the image, and the networks and volumes that it has.
    pub async fn is_as_unit(&self, foreign: &Identity, unit: &UnitSpec) -> Result<bool> {
        let Some((container, seen)) = self.find_foreign(foreign).await? else { return Ok(false) };
        let Ok(around) = self.surroundings(unit).await else { return Ok(false) };
        let joined = BTreeSet::from_iter(observe::networks(&seen));
        let mounted = BTreeSet::from_iter(seen.mounts.iter().flatten().filter_map(|mount| mount.name.clone()));
        let host = seen.host_config.clone().unwrap_or_default();
        let modes = [host.network_mode, host.ipc_mode, host.pid_mode].into_iter().flatten();
        let shared = BTreeSet::from_iter(modes.filter_map(|mode| Some(mode.strip_prefix("container:")?.to_owned())));
        let hash = unit.as_composes.as_ref().map(|service| service.hash(&around.peers));
        let is_same = hash.is_some_and(|hash| labels::of(&seen, labels::HASH) == Some(&hash))
            && seen.image == unit.prepared.image_id
            && container.name == self.name_of(unit)
            && translate::endpoints(self, unit, &around).iter().all(|(name, _)| joined.contains(name))
            && unit.volumes.values().all(|volume| mounted.contains(&volumes::name(volume, unit.identity.replica)))
            && around.shares().is_subset(&shared);
        if !is_same {
            return Ok(false);
        }
        // Compose binds those of a file. Its hash covers the content of none.
        for file in unit.files.iter().filter(|file| file.origin.is_none()) {
            if self.read_file(&container.id, &file.path.to_string_lossy()).await?.as_ref() != Some(&file.content) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn adopt_as(&self, foreign: &Identity, unit: &UnitSpec) -> Result<()> {
        let Some((container, seen)) = self.find_foreign(foreign).await? else { return Ok(()) };
        let around = self.surroundings(unit).await?;
        let record = Record {
            identity: unit.identity.clone(),
            origin: unit.origin.clone(),
            anonymous: anonymous::of(&container, &seen).into_keys().collect(),
            shares: around.shares(),
            networks: translate::endpoints(self, unit, &around).into_iter().map(|(name, _)| name).collect(),
            ..Record::default()
        };
        let present = BTreeSet::from_iter(self.containers(None).await?.into_iter().map(|container| container.id));
        self.edit_ledger(move |ledger| {
            ledger.adopted.retain(|id, _| present.contains(id));
            ledger.adopted.insert(container.id.clone(), record.clone());
        })
        .await
    }

    async fn find_foreign(&self, unit: &Identity) -> Result<Option<(Container, ContainerInspectResponse)>> {
        let siblings = self.containers(Some(&unit.service)).await?;
        let Some(container) = siblings.into_iter().find(|it| it.foreign && it.identity() == unit) else {
            return Ok(None);
        };
        Ok(self.inspect(&container.id).await?.map(|seen| (container, seen)))
    }
}

//! Named volumes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bollard::models::{Volume as Existing, VolumeCreateRequest};
use bollard::query_parameters::{ListVolumesOptions, RemoveVolumeOptions};
use octo_core::event::{Resource, Verb};
use octo_core::model::{Map, Volume};
use octo_core::operator::{Removal, UnitSpec};
use octo_core::{Error, Result};
use serde_json::{Value, json};

use crate::client::{filters, found, status};
use crate::labels;
use crate::project::Project;
use crate::translate::{Surroundings, compact};

/// The engine's name for the volume that this replica mounts.
pub(crate) fn name(volume: &Volume, replica: u32) -> String {
    match volume.octocompose.per_replica && !volume.external {
        true => format!("{}-{}", volume.name, replica + 1),
        false => volume.name.clone(),
    }
}

/// Undoes [`name`], if this ends in a replica's number.
fn without_replica(name: &str) -> Option<&str> {
    let (stem, number) = name.rsplit_once('-')?;
    number.parse::<u32>().is_ok().then_some(stem)
}

/// The key of a `per_replica` volume of which some replica's has the name of `volume`.
pub(crate) fn replicated_as<'a>(volume: &Volume, volumes: &'a Map<Volume>) -> Option<&'a String> {
    let stem = without_replica(&volume.name).filter(|_| !volume.external && !volume.octocompose.per_replica)?;
    let is_source = |other: &Volume| other.octocompose.per_replica && !other.external && other.name == stem;
    volumes.iter().find(|(_, other)| is_source(other)).map(|(key, _)| key)
}

impl Project {
    /// Where `volume_path` puts a volume. One with a driver or options of its own stays where they put it.
    fn folder(&self, key: &str, volume: &Volume, replica: u32) -> Option<PathBuf> {
        let plain = volume.driver.as_deref().is_none_or(|driver| driver == "local") && volume.driver_opts.is_empty();
        let folder = self.volume_path.as_ref().filter(|_| plain && !volume.external)?.join(key);
        Some(if volume.octocompose.per_replica { folder.join(replica.to_string()) } else { folder })
    }

    pub fn volume_body(&self, key: &str, volume: &Volume, replica: u32) -> Value {
        let (mut labels, mut options) = (volume.labels.clone(), json!(volume.driver_opts));
        labels.extend([(labels::PROJECT.into(), self.name.clone()), (labels::VOLUME.into(), key.into())]);
        if let Some(folder) = self.folder(key, volume, replica).map(|folder| folder.display().to_string()) {
            options = json!({"type": "none", "o": "bind", "device": folder});
            labels.insert(labels::FOLDER.into(), folder);
        }
        compact(
            json!({"Name": name(volume, replica), "Driver": volume.driver, "DriverOpts": options, "Labels": labels}),
        )
    }

    pub async fn find_volume(&self, name: &str) -> Result<Option<Existing>> {
        let answer = self.client.api()?.inspect_volume(name).await;
        found(answer).map_err(self.client.fault(format!("inspect the volume {name}")))
    }

    pub async fn create_volume(&self, body: &Value) -> Result<Existing> {
        let created = self.client.sending(body)?.create_volume(VolumeCreateRequest::default()).await;
        created.map_err(self.client.fault(format!("create the volume {}", body["Name"].as_str().unwrap_or_default())))
    }

    /// Before a change: refuses a volume that is missing, or whose data is not where the stack says.
    pub async fn admit_volume(&self, key: &str, volume: &Volume) -> Result<()> {
        let name = name(volume, 0);
        match self.find_volume(&name).await? {
            None if volume.external => Err(missing(&name)),
            None if let Some(folder) = self.folder(key, volume, 0)
                && let Some(other) = self.neighbour_in(&folder).await? =>
            {
                Err(Error::failed(format!("{} holds another project's volume, {}", folder.display(), other.name))
                    .with_hint("give each project a `volume_path` of its own, or share the volume as `external`"))
            }
            Some(existing)
                if let Some(folder) = self.folder(key, volume, 0)
                    && existing.options.get("device").map(Path::new) != Some(&folder) =>
            {
                let hint = format!("copy its data there and run `docker volume rm {name}`, or take `volume_path` back");
                Err(Error::failed(format!("the volume {name} exists, and is not in {}", folder.display()))
                    .with_hint(hint))
            }
            _ => Ok(()),
        }
    }

    pub async fn ensure_volumes(&self, unit: &UnitSpec, around: &Surroundings) -> Result<()> {
        let replica = unit.identity.replica;
        for (key, volume) in &unit.volumes {
            let name = name(volume, replica);
            let _turn = self.turn("volume", &name).await;
            match self.folder(key, volume, replica) {
                Some(folder) if self.is_local() => {
                    // The engine needs no way in, and other users of the host must have none.
                    self.volume_path.iter().try_for_each(|root| octo_core::files::create_private_dir(root))?;
                    std::fs::create_dir_all(&folder).map_err(|cause| Error::io("create", &folder, &cause))?;
                }
                // The engine creates a missing folder that is bound, as soon as files are copied to the container.
                Some(folder) => self.fill(&name, &folder.display().to_string(), &[], unit, around).await?,
                None => {}
            }
            match self.find_volume(&name).await? {
                Some(_) => {}
                None if volume.external => return Err(missing(&name)),
                None => {
                    let mut body = self.volume_body(key, volume, replica);
                    body["Labels"][labels::VOLUME_ID] = json!(octo_core::text::random_id());
                    let folder = self.folder(key, volume, replica).filter(|_| self.is_local());
                    if folder.is_some_and(|folder| folder.read_dir().is_ok_and(|mut inside| inside.next().is_some())) {
                        body["Labels"][labels::ADOPTED] = json!("true");
                    }
                    self.reporter.effect(Resource::Volume, &name, Verb::Create, self.create_volume(&body)).await?;
                }
            }
        }
        Ok(())
    }

    /// The volumes whose `label` names this project.
    pub async fn volumes_with(&self, label: &str) -> Result<Vec<Existing>> {
        let options = ListVolumesOptions { filters: filters([self.labelled(label)]) };
        let listed = self.client.api()?.list_volumes(Some(options)).await.map_err(self.client.fault("list volumes"))?;
        Ok(listed.volumes.unwrap_or_default())
    }

    pub async fn volume_keys(&self) -> Result<Vec<String>> {
        let volumes = self.volumes_with(labels::PROJECT).await?.into_iter();
        let keys: BTreeSet<_> = volumes.filter_map(|mut volume| volume.labels.remove(labels::VOLUME)).collect();
        Ok(keys.into_iter().collect())
    }

    /// Deletes the project's own volumes that `volume` names.
    pub async fn remove_named(&self, key: &str, volume: &Volume) -> Result<Removal> {
        let is_replicas = |existing: &Existing| {
            without_replica(&existing.name) == Some(&volume.name)
                && existing.labels.get(labels::VOLUME).is_some_and(|own| own == key)
        };
        let mut named = self.volumes_with(labels::PROJECT).await?;
        named.retain(|existing| existing.name == volume.name || is_replicas(existing));
        if named.is_empty() {
            return Ok(self.find_volume(&volume.name).await?.map_or(Removal::Absent, |_| Removal::Foreign));
        }
        for existing in &named {
            let Some(folder) = existing.labels.get(labels::FOLDER).map(Path::new) else { continue };
            if existing.labels.contains_key(labels::ADOPTED) || self.neighbour_in(folder).await?.is_some() {
                return Ok(Removal::Foreign);
            }
            let is_in_place = self.volume_path.as_ref().is_some_and(|root| folder.starts_with(root) && folder != root);
            if self.is_local() && (!is_in_place || folder.is_symlink()) {
                return Ok(Removal::Elsewhere);
            }
            if self.is_local() && self.is_bound(folder).await? {
                return Ok(Removal::InUse);
            }
        }
        for existing in &named {
            if !self.delete_volume(&existing.name).await? {
                let message = format!("the volume {} is in use by a container that wasn't taken down", existing.name);
                return Err(Error::failed(message).with_hint("remove that container, then run the command again"));
            }
            if let Some(folder) = existing.labels.get(labels::FOLDER).map(Path::new)
                && self.is_local()
            {
                octo_core::files::remove(folder)?;
            }
        }
        Ok(Removal::Deleted)
    }

    /// Whether a container binds this folder or something in it. The engine guards only what is mounted as a volume.
    async fn is_bound(&self, folder: &Path) -> Result<bool> {
        let mounts = self.list(vec![]).await?.into_iter().flat_map(|container| container.mounts).flatten();
        Ok(mounts.filter_map(|mount| mount.source).any(|source| Path::new(&source).starts_with(folder)))
    }

    /// Another project's volume that lies in this folder. Projects with one `volume_path` would share it unawares.
    async fn neighbour_in(&self, folder: &Path) -> Result<Option<Existing>> {
        let options =
            ListVolumesOptions { filters: filters([("label", format!("{}={}", labels::FOLDER, folder.display()))]) };
        let listed = self.client.api()?.list_volumes(Some(options)).await.map_err(self.client.fault("list volumes"))?;
        Ok(listed.volumes.into_iter().flatten().find(|volume| volume.labels.get(labels::PROJECT) != Some(&self.name)))
    }

    /// `false` means that it is in use, and stays.
    pub async fn delete_volume(&self, name: &str) -> Result<bool> {
        match found(self.client.api()?.remove_volume(name, None::<RemoveVolumeOptions>).await) {
            Ok(_) => Ok(true),
            Err(error) if status(&error) == Some(409) => Ok(false),
            Err(error) => Err(self.client.fault(format!("remove the volume {name}"))(error)),
        }
    }
}

fn missing(name: &str) -> Error {
    Error::not_found(format!("the external volume {name} does not exist"))
        .with_hint(format!("create it with `docker volume create {name}`, or remove `external`"))
}

//! The project's files at a remote engine. Each version of a bound file or folder lies once in the project's folder
//! there, and a file that an earlier version has too is a link to that one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bollard::query_parameters::ContainerArchiveInfoOptions;
use octo_core::code::{Item, ItemKind, Parcel};
use octo_core::model::Map;
use octo_core::operator::{Bound, Parcels, UnitSpec};
use octo_core::{Error, Result, files, text};
use serde_json::json;

use crate::client::found;
use crate::labels;
use crate::project::Project;
use crate::tarball::{self, add_file, add_folder, header};
use crate::translate::Surroundings;

/// In Go's `FileMode`.
const IS_FOLDER: u32 = 1 << 31;

fn folder_of(id: &str) -> String {
    format!("parcels/{id}")
}

fn content_of(id: &str) -> String {
    format!("parcels/{id}/content")
}

fn listing_of(id: &str) -> String {
    format!("parcels/{id}/listing.json")
}

impl Project {
    /// What the parcel `id` holds. It is empty if the engine lacks that.
    async fn listing(&self, id: &str) -> Result<Vec<Item>> {
        let file = self.read_folder(&listing_of(id)).await?.pop();
        Ok(file.and_then(|file| serde_json::from_slice(&file.content).ok()).unwrap_or_default())
    }

    /// By bound source: where the unit's parcels are on the engine's host.
    pub async fn places_of_parcels(&self, unit: &UnitSpec) -> Result<Map<String>> {
        let mut places = Map::new();
        for (source, id) in &unit.parcels {
            places.insert(source.clone(), self.host_path(&content_of(id)).await?);
        }
        Ok(places)
    }

    /// Before a change: refuses a unit whose files the engine has lost. It would bind an empty folder in their place.
    pub async fn admit_parcels(&self, unit: &UnitSpec) -> Result<()> {
        if unit.parcels.is_empty() {
            return Ok(());
        }
        let ledger = self.ledger().await?;
        let Some((source, _)) = unit.parcels.iter().find(|(_, id)| !ledger.parcels.contains_key(*id)) else {
            return Ok(());
        };
        Err(Error::failed(format!("{}: the engine no longer has this version of {source}", unit.identity.service))
            .with_hint("`octoctl start` sends what your folder holds"))
    }

    /// Lays the files that have changed over each of the unit's volumes that has a parcel.
    pub async fn lay_parcels(&self, unit: &UnitSpec, around: &Surroundings) -> Result<()> {
        for (volume, id) in unit.parcels.iter().filter_map(|(key, id)| Some((unit.volumes.get(key)?, id))) {
            let name = volume.name.clone();
            let _turn = self.turn("volume", &name).await;
            let created = self.find_volume(&name).await?.and_then(|volume| volume.created_at).map(|it| it.to_string());
            let laid = self.ledger().await?.laid.remove(&name).filter(|(then, _)| *then == created).map(|(_, id)| id);
            if laid.as_ref() == Some(id) {
                continue;
            }
            let earlier = match &laid {
                Some(earlier) => self.listing(earlier).await?,
                None => vec![],
            };
            let unchanged: BTreeSet<_> = earlier.iter().map(Item::identity).collect();
            let mut changed = self.listing(id).await?;
            changed.retain(|item| !unchanged.contains(&item.identity()));
            let contents = self.read_folder(&content_of(id)).await?;
            let archive = overlay(&changed, &contents).map_err(Error::failed)?;
            // If this is cut short, nothing tells what the volume holds, so the next one lays all files.
            let key = name.clone();
            self.edit_ledger(move |ledger| drop(ledger.laid.remove(&key))).await?;
            self.unpack_into(&name, archive, unit, around).await?;
            let laid = (created, id.clone());
            self.edit_ledger(move |ledger| drop(ledger.laid.insert(name.clone(), laid.clone()))).await?;
        }
        Ok(())
    }

    /// Removes the parcels that aren't `needed`, and that no container binds.
    pub async fn retain_parcels(&self, needed: &BTreeSet<&String>) -> Result<()> {
        let mut unneeded: Vec<String> = self.ledger().await?.parcels.into_keys().collect();
        unneeded.retain(|id| !needed.contains(id));
        if unneeded.is_empty() {
            return Ok(());
        }
        let mounts = self.list(vec![self.labelled(labels::PROJECT)]).await?.into_iter().flat_map(|it| it.mounts);
        let bound: Vec<String> = mounts.flatten().filter_map(|mount| mount.source).collect();
        unneeded.retain(|id| !bound.iter().any(|source| source.ends_with(&content_of(id))));
        let mut archive = Self::new_archive(&self.name, vec![]).map_err(Error::failed)?;
        for id in &unneeded {
            add_file(&mut archive, format!("{}/{}", self.name, folder_of(id)), 0o600, b"").map_err(Error::failed)?;
        }
        self.edit_ledger(move |ledger| ledger.parcels.retain(|id, _| !unneeded.contains(id))).await?;
        self.write_folder(None, archive.into_inner().map_err(Error::failed)?.into()).await
    }
}

#[async_trait]
impl Parcels for Project {
    async fn receive(&self, parcel: &Parcel) -> Result<()> {
        let _turn = self.turn("parcel", &parcel.id).await;
        let present = self.ledger().await?.parcels;
        if present.contains_key(&parcel.id) {
            return Ok(());
        }
        let mut known = BTreeMap::new();
        let versions = present.iter().filter(|(_, name)| **name == parcel.name && !parcel.is_writable);
        for (id, _) in Vec::from_iter(versions) {
            let content = Path::new(&self.name).join(content_of(id));
            for item in self.listing(id).await? {
                known.insert((item.kind.clone(), item.mode), files::join(&content, &item.path));
            }
        }
        let name = format!("octocompose-sender-{}", text::random_id());
        let window = self.create_window(&name, json!({labels::STAGING: self.name})).await?.unwrap_or(name);
        let (project, sent) = (self.name.clone(), parcel.clone());
        let (archive, writer) = tarball::streamed(move |sink| pack(&project, &sent, &known, sink));
        let sent = self.stream_to_folder(&window, archive).await;
        let written = writer.await.map_err(Error::failed)?;
        written.and(sent).and(self.delete(&window, false).await)?;
        // A service may change a writable one, so nothing links to that.
        let entry = (parcel.id.clone(), if parcel.is_writable { String::new() } else { parcel.name.clone() });
        self.edit_ledger(move |ledger| ledger.parcels.extend([entry.clone()])).await
    }

    async fn bound(&self) -> Result<Vec<Bound>> {
        let ours = self.host_path("").await?;
        let mut all = vec![];
        for container in self.list(vec![self.labelled(labels::PROJECT)]).await? {
            let service = container.labels.as_ref().and_then(|labels| labels.get(labels::SERVICE));
            let binds = container.mounts.iter().flatten().filter(|it| it.typ.as_deref() == Some("bind"));
            for mount in Vec::from_iter(binds.filter(|it| it.source.as_ref().is_some_and(|it| !it.starts_with(&ours))))
            {
                let mut bound = Bound::default();
                bound.service = service.cloned().unwrap_or_default();
                bound.source = mount.source.clone().unwrap_or_default().into();
                bound.target = mount.destination.clone().unwrap_or_default();
                bound.instance = container.id.clone().unwrap_or_default();
                all.push(bound);
            }
        }
        Ok(all)
    }

    async fn is_file(&self, bound: &Bound) -> Result<bool> {
        let options = ContainerArchiveInfoOptions { path: bound.target.clone() };
        let stat = found(self.client.api()?.get_container_archive_info(&bound.instance, Some(options)).await);
        let stat = stat.map_err(self.client.fault(format!("look at {}", bound.source.display())))?;
        Ok(stat.is_some_and(|stat| stat.file_mode & IS_FOLDER == 0))
    }
}

fn header_of(item: &Item, kind: tar::EntryType, size: usize) -> tar::Header {
    let mut header = header(item.mode, size as u64);
    header.set_entry_type(kind);
    header.set_uid(item.uid.into());
    header.set_gid(item.gid.into());
    // Web servers and caches of compiled code go by it.
    header.set_mtime(item.modified.as_second().unsigned_abs());
    header
}

fn append(archive: &mut tar::Builder<impl Write>, path: &Path, item: &Item, content: &[u8]) -> io::Result<()> {
    match &item.kind {
        ItemKind::Folder => archive.append_data(&mut header_of(item, tar::EntryType::Directory, 0), path, io::empty()),
        ItemKind::Link(target) => archive.append_link(&mut header_of(item, tar::EntryType::Symlink, 0), path, target),
        ItemKind::File(_) => {
            archive.append_data(&mut header_of(item, tar::EntryType::Regular, content.len()), path, content)
        }
    }
}

/// Writes the archive that makes `parcel`, with links to the `known` files.
fn pack(
    project: &str,
    parcel: &Parcel,
    known: &BTreeMap<(ItemKind, u32), PathBuf>,
    sink: &mut dyn Write,
) -> Result<()> {
    let root = Path::new(project);
    let mut archive = Project::new_archive(project, sink).map_err(Error::failed)?;
    // As a file first, which removes what an upload that was cut short has left.
    add_file(&mut archive, root.join(folder_of(&parcel.id)), 0o600, b"").map_err(Error::failed)?;
    add_folder(&mut archive, root.join(folder_of(&parcel.id)), 0o755).map_err(Error::failed)?;
    for item in &parcel.items {
        let path = files::join(&root.join(content_of(&parcel.id)), &item.path);
        match (&item.kind, known.get(&(item.kind.clone(), item.mode))) {
            (ItemKind::File(_), Some(twin)) => {
                archive.append_link(&mut header_of(item, tar::EntryType::Link, 0), path, twin)
            }
            _ => append(&mut archive, &path, item, &parcel.read(item)?),
        }
        .map_err(Error::failed)?;
    }
    let listing = serde_json::to_vec(&parcel.items).map_err(Error::failed)?;
    add_file(&mut archive, root.join(listing_of(&parcel.id)), 0o600, &listing).map_err(Error::failed)?;
    archive.into_inner().and_then(|sink| sink.flush()).map_err(Error::failed)
}

/// An archive of `items`, whose content is among `files`.
fn overlay(items: &[Item], files: &[crate::store::File]) -> io::Result<Vec<u8>> {
    let by_path: BTreeMap<&Path, _> = files.iter().map(|file| (file.path.as_path(), file)).collect();
    let mut archive = tar::Builder::new(vec![]);
    for item in items {
        let mut file = by_path.get(files::join(Path::new("content"), &item.path).as_path());
        // Of equal files that share an inode, the engine gives all but the first as links.
        if let Some(first) = file.and_then(|file| file.hard_link.as_deref()) {
            file = by_path.get(first);
        }
        let file = file.ok_or_else(|| io::Error::other(format!("the engine has lost {}", item.path.display())))?;
        append(&mut archive, &Path::new(".").join(&item.path), item, &file.content)?;
    }
    archive.into_inner()
}

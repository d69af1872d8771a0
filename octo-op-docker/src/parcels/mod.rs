//! The project's files at a remote engine. Each version of a bound file or folder lies once in the project's folder
//! there, and a file that an earlier version has too is a link to that one.

mod annex;
mod overlay;
mod shelf;
mod survey;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bollard::models::{ContainerInspectResponse, MountPoint};
use octo_core::code::{Access, Item, ItemKind, Parcel, displaced_warning};
use octo_core::model::{Map, Volume};
use octo_core::operator::{Bound, HostPath, Parcels, SentFile, UnitSpec};
use octo_core::{Error, Result, Timestamp, files, text};
use serde_json::json;

use self::window::{Entry, Window};
use crate::ledger::{Ledger, Writable};
use crate::project::Project;
use crate::tarball::{self, add_file, add_folder, header};
use crate::{labels, locked};

fn folder_of(id: &str) -> String {
    format!("parcels/{id}")
}

fn content_of(id: &str) -> String {
    format!("parcels/{id}/content")
}

fn listing_of(id: &str) -> String {
    format!("parcels/{id}/listing.json")
}

fn lost(name: &str) -> Error {
    Error::failed(format!("the engine no longer has this version of {name}"))
        .with_hint("`octoctl start` sends what your folder holds")
}

/// The name of each of the unit's volumes that has a parcel, with that one's id.
fn overlays(unit: &UnitSpec) -> impl Iterator<Item = (&String, &String)> {
    unit.parcels.iter().filter_map(|(key, id)| Some((&unit.volumes.get(key)?.name, id)))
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
            places.insert(source.clone(), self.host_path(&content_of(&self.version_to_bind(id).await?)).await?);
        }
        Ok(places)
    }

    /// `id`, unless another version of that file has become a service's data since. Going back doesn't turn that back.
    async fn version_to_bind(&self, id: &str) -> Result<String> {
        let sent = self.ledger().await?.writable.remove(id);
        let Some(sent) = sent.filter(|sent| sent.access == Access::Own) else { return Ok(id.to_owned()) };
        let mut versions = self.versions_of(&sent.name).await?;
        versions.retain(|version| version.is_own && version.written.is_some());
        // An old and a new container may each have begun to write to their own. Then the one in use goes on.
        let mounts = if versions.len() > 1 { self.mounts().await? } else { vec![] };
        let in_use = versions.iter().filter(|it| is_among(&it.id, &mounts)).max_by_key(|version| version.written);
        if let Some(version) = in_use.or(versions.iter().find(|version| version.id == id)) {
            return Ok(version.id.clone());
        }
        Ok(SentFile::with_data(&versions).map_or(id, |version| &version.id).to_owned())
    }

    /// Before a change: refuses units whose files can't be given to them.
    pub async fn admit_parcels(&self, units: &[UnitSpec]) -> Result<()> {
        if units.iter().all(|unit| unit.parcels.is_empty()) {
            return Ok(());
        }
        let ledger = self.ledger().await?;
        for unit in units {
            // It would bind an empty folder in their place.
            if let Some((source, _)) = unit.parcels.iter().find(|(_, id)| !ledger.parcels.contains_key(*id)) {
                return Err(lost(source).context(&unit.identity.service));
            }
        }
        for (volume, id) in BTreeSet::from_iter(units.iter().flat_map(overlays)) {
            self.admit_overlay(volume, id).await?;
        }
        Ok(())
    }

    /// For a container that has ended, and goes: tells where a file that it has written to stays, if its successor has
    /// another version. It may have saved that only as it stopped.
    pub async fn tell_left_behind(&self, gone: &ContainerInspectResponse) -> Result<()> {
        let mut own = gone.mounts.clone().unwrap_or_default();
        let ours = self.host_path(&folder_of("")).await?;
        own.retain(|mount| mount.source.as_ref().is_some_and(|source| source.starts_with(&ours)));
        if own.is_empty() {
            return Ok(());
        }
        let ledger = self.ledger().await?;
        let mut others = self.list(vec![self.labelled(labels::PROJECT)]).await?;
        others.retain(|container| container.id != gone.id);
        let others = Vec::from_iter(others.into_iter().flat_map(|container| container.mounts).flatten());
        for (id, sent) in ledger.writable.iter().filter(|(id, _)| is_among(id, &own)) {
            let is_succeeded = ledger
                .parcels
                .iter()
                .any(|(other, name)| other != id && *name == sent.name && is_among(other, &others));
            if is_succeeded && self.written_at(id, &ledger).await?.is_some() && locked(&self.told).insert(id.clone()) {
                self.reporter.warn(displaced_warning(&sent.name, self.host_path(&content_of(id)).await?));
            }
        }
        Ok(())
    }

    /// When a service last wrote to the parcel `id`, if one has.
    async fn written_at(&self, id: &str, ledger: &Ledger) -> Result<Option<Timestamp>> {
        let Some(sent) = ledger.writable.get(id) else { return Ok(None) };
        Ok(self.time_of(&content_of(id)).await?.filter(|time| !sent.item.has_time(*time)))
    }

    async fn mounts(&self) -> Result<Vec<MountPoint>> {
        let containers = self.list(vec![self.labelled(labels::PROJECT)]).await?;
        Ok(containers.into_iter().flat_map(|container| container.mounts).flatten().collect())
    }

    async fn send_parcel(&self, parcel: &Parcel, ledger: &Ledger) -> Result<()> {
        let Ledger { parcels: present, writable, .. } = ledger;
        let mut known = BTreeMap::new();
        // A service may change a writable one, so that shares no file.
        let may_share = |id: &String| parcel.access == Access::Read && !writable.contains_key(id);
        let versions = present.iter().filter(|(id, name)| **name == parcel.name && may_share(id));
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
        written.and(sent).and(self.delete(&window, false).await)
    }

    /// Lays the files that have changed over each of the unit's volumes that has a parcel.
    pub async fn lay_parcels(&self, unit: &UnitSpec) -> Result<()> {
        for (volume, id) in Vec::from_iter(overlays(unit)) {
            self.lay_over(volume, id).await?;
        }
        Ok(())
    }

    /// Removes the parcels that aren't `needed`, that no container binds, and that no service has written to.
    pub async fn retain_parcels(&self, needed: &BTreeSet<&String>) -> Result<()> {
        let ledger = self.ledger().await?;
        let candidates = Vec::from_iter(ledger.parcels.keys().filter(|id| !needed.contains(id)));
        let mounts = if candidates.is_empty() { vec![] } else { self.mounts().await? };
        let mut unneeded = vec![];
        for id in candidates {
            if !is_among(id, &mounts) && self.written_at(id, &ledger).await?.is_none() {
                unneeded.push(id.clone());
            }
        }
        if unneeded.is_empty() {
            return Ok(());
        }
        let mut archive = Self::new_archive(&self.name, vec![]).map_err(Error::failed)?;
        for id in &unneeded {
            add_file(&mut archive, format!("{}/{}", self.name, folder_of(id)), 0o600, b"").map_err(Error::failed)?;
        }
        self.edit_ledger(move |ledger| {
            ledger.parcels.retain(|id, _| !unneeded.contains(id));
            ledger.writable.retain(|id, _| !unneeded.contains(id));
        })
        .await?;
        self.write_folder(None, archive.into_inner().map_err(Error::failed)?.into()).await
    }
}

fn is_among(id: &str, mounts: &[MountPoint]) -> bool {
    mounts.iter().flat_map(|mount| &mount.source).any(|source| source.ends_with(&content_of(id)))
}

#[async_trait]
impl Parcels for Project {
    async fn receive(&self, parcel: &Parcel) -> Result<()> {
        let _turn = self.turn("parcel", &parcel.id).await;
        let ledger = self.ledger().await?;
        if ledger.parcels.contains_key(&parcel.id) {
            return Ok(());
        }
        // A ledger that was damaged no longer has it, and sending it again would wipe what a service has written.
        let may_be_here = parcel.access != Access::Read && self.has_folder(&folder_of(&parcel.id)).await?;
        let mut items = if may_be_here { self.listing(&parcel.id).await? } else { vec![] };
        if items.is_empty() {
            self.send_parcel(parcel, &ledger).await?;
            items.extend(parcel.items.first().cloned());
        }
        let (id, name) = (parcel.id.clone(), parcel.name.clone());
        let item = items.first().filter(|_| parcel.access != Access::Read).cloned();
        let sent = item.map(|item| Writable { name: name.clone(), access: parcel.access, item });
        self.edit_ledger(move |ledger| {
            ledger.parcels.insert(id.clone(), name.clone());
            ledger.writable.extend(sent.clone().map(|sent| (id.clone(), sent)));
        })
        .await
    }

    async fn versions_of(&self, name: &str) -> Result<Vec<SentFile>> {
        let ledger = self.ledger().await?;
        let mut versions = vec![];
        for (id, sent) in &ledger.writable {
            if sent.name == name {
                let mut version = SentFile::default();
                version.id.clone_from(id);
                version.is_own = sent.access == Access::Own;
                version.written = self.written_at(id, &ledger).await?;
                versions.push(version);
            }
        }
        Ok(versions)
    }

    async fn lay(&self, volume: &Volume, id: &str) -> Result<()> {
        self.lay_over(&volume.name, id).await
    }

    async fn places(&self) -> Result<Map<PathBuf>> {
        Ok(self.ledger().await?.places)
    }

    async fn keep_place(&self, name: &str, path: &Path) -> Result<()> {
        let place = (name.to_owned(), path.to_owned());
        self.edit_ledger(move |ledger| ledger.places.extend([place.clone()])).await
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
                all.push(bound);
            }
        }
        Ok(all)
    }

    async fn look_at(&self, path: &Path) -> Result<Option<HostPath>> {
        let source = path.display().to_string();
        let Some(window) = Window::onto_path(self, &source).await? else { return Ok(None) };
        let seen = async { Ok::<_, Error>((window.entry(Path::new("")).await?, window.is_empty().await?)) }.await;
        window.close().await?;
        let mut others = self.list(vec![("label", labels::PROJECT.to_owned())]).await?;
        others.retain(|it| it.labels.as_ref().and_then(|labels| labels.get(labels::PROJECT)) != Some(&self.name));
        let mut mounts = others.into_iter().flat_map(|container| container.mounts).flatten();
        let mut found = HostPath::default();
        let (entry, is_empty) = seen?;
        (found.is_file, found.is_empty) = (matches!(entry, Some(Entry::Other { .. })), is_empty);
        found.is_anothers = mounts.any(|mount| mount.source.as_ref() == Some(&source));
        Ok(Some(found))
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

//! Keeps a second name for each file that is replaced while a replica runs, since that may have it open and write later.
//!
//! The engine doesn't tell what is open. The names are in a volume of their own, where no service sees them and a hard link
//! still reaches. A file that is then written to counts as displaced, and the others go with those replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bollard::models::{ContainerInspectResponse, ContainerSummary, ContainerSummaryStateEnum as Listed};
use octo_core::code::{Item, ItemKind};
use octo_core::{Error, Result, Timestamp, text};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::header_of;
use super::survey::{Displaced, Laid, is_same_version, kind_of};
use super::window::Window;
use crate::labels;
use crate::project::Project;

/// The files that one laying has replaced or removed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shelf {
    /// The volume that has them.
    name: String,
    /// The parcel that had been laid.
    under: String,
    /// The containers that could write to them then.
    writers: BTreeSet<String>,
    items: Vec<Item>,
}

/// A further name for the file `item`. Each is a volume, and a path in it.
struct Link<'a> {
    item: &'a Item,
    new: (&'a str, &'a Path),
    existing: (&'a str, &'a Path),
}

impl Project {
    /// The shelf that these files of `volume` need before they are replaced, if a replica may have them open.
    pub(super) async fn new_shelf(&self, volume: &str, under: &str, mut items: Vec<Item>) -> Result<Option<Shelf>> {
        items.retain(|item| item.hash().is_some());
        let writers = if items.is_empty() { BTreeSet::new() } else { self.writers_of(volume).await? };
        let name = format!("octocompose-replaced-{}", text::random_id());
        Ok((!writers.is_empty()).then(|| Shelf { name, under: under.to_owned(), writers, items }))
    }

    /// Gives the files of `shelf` their second names. `volume` stands for the folder `folder`.
    pub(super) async fn fill_shelf(&self, volume: &str, folder: &str, shelf: &Shelf) -> Result<()> {
        let entry = (volume.to_owned(), folder.to_owned());
        self.edit_ledger(move |ledger| ledger.shelved.extend([entry.clone()])).await?;
        self.create_volume(&json!({"Name": shelf.name, "Labels": {labels::STAGING: self.name}})).await?;
        let items = shelf.items.iter();
        let links = items.map(|item| Link { item, new: (&shelf.name, &item.path), existing: (volume, &item.path) });
        self.link(links.collect()).await
    }

    /// Puts shelved files in place of the equal ones that were just `written`, so that their writers reach them again.
    pub(super) async fn unshelve(&self, volume: &str, shelves: &mut [Shelf], written: &[&Item]) -> Result<()> {
        let mut written = BTreeMap::from_iter(written.iter().map(|item| (item.path.as_path(), *item)));
        for Shelf { name, items, .. } in shelves {
            let is_wanted = |item: &mut Item| is_same_version(written.get(item.path.as_path()).copied(), Some(item));
            let back = Vec::from_iter(items.extract_if(.., is_wanted));
            let back = back.iter().filter_map(|item| written.remove(item.path.as_path()));
            let links = back.map(|item| Link { item, new: (volume, &item.path), existing: (name, &item.path) });
            self.link(links.collect()).await?;
        }
        Ok(())
    }

    /// For a container that has ended: reviews the shelves of its volumes.
    pub async fn review_shelves_of(&self, ended: &ContainerInspectResponse) -> Result<()> {
        let volumes = Vec::from_iter(ended.mounts.iter().flatten().filter_map(|mount| mount.name.as_ref()));
        if volumes.is_empty() {
            return Ok(());
        }
        for (volume, folder) in self.ledger().await?.shelved.iter().filter(|(volume, _)| volumes.contains(volume)) {
            let _turn = self.turn("volume", volume).await;
            if let Some(mut laid) = self.record_of(volume).await? {
                self.review_shelves(volume, folder, &mut laid).await?;
            }
        }
        Ok(())
    }

    /// Displaces the shelved files that have been written to, and drops the shelves whose writers have ended.
    pub(super) async fn review_shelves(&self, volume: &str, folder: &str, laid: &mut Laid) -> Result<()> {
        // First, so that a shelf is dropped only if it was read after its last writer's end.
        let writers = self.writers_of(volume).await?;
        for shelf in &mut laid.shelves {
            let written = self.take_written(shelf).await?;
            let links = written.iter().map(|Displaced { item, aside, .. }| Link {
                item,
                new: (volume, aside),
                existing: (&shelf.name, &item.path),
            });
            self.link(links.collect()).await?;
            written.iter().for_each(|one| self.reporter.warn(one.warning(folder)));
            laid.displaced.extend(written);
        }
        let is_over = |shelf: &mut Shelf| shelf.items.is_empty() || shelf.writers.is_disjoint(&writers);
        let over = Vec::from_iter(laid.shelves.extract_if(.., is_over));
        self.save_laid(volume, laid).await?;
        for shelf in over {
            self.delete_volume(&shelf.name).await?;
        }
        if laid.shelves.is_empty() {
            let volume = volume.to_owned();
            self.edit_ledger(move |ledger| drop(ledger.shelved.remove(&volume))).await?;
        }
        Ok(())
    }

    /// Leaves `shelf` the files that are as they were, and gives those that have been written to.
    async fn take_written(&self, shelf: &mut Shelf) -> Result<Vec<Displaced>> {
        let mut contents = self.contents_of(shelf).await?;
        let mut written = vec![];
        for item in std::mem::take(&mut shelf.items) {
            match contents.remove(&item.path) {
                Some(kind) if kind == item.kind => shelf.items.push(item),
                Some(kind) => {
                    let mut own = item.clone();
                    (own.kind, own.modified) = (kind, Timestamp::now());
                    written.push(Displaced::new(own, Some(item), &shelf.under));
                }
                // An attempt that was cut short hasn't got as far as this file.
                None => {}
            }
        }
        Ok(written)
    }

    async fn contents_of(&self, shelf: &Shelf) -> Result<BTreeMap<PathBuf, ItemKind>> {
        // A window would create it.
        if shelf.items.is_empty() || self.find_volume(&shelf.name).await?.is_none() {
            return Ok(BTreeMap::new());
        }
        let window = Window::onto_volume(self, &shelf.name).await?;
        let files = window.read(Path::new("")).await;
        window.close().await?;
        Ok(files?.iter().filter_map(|file| Some((file.path.iter().skip(1).collect(), kind_of(file)?))).collect())
    }

    /// The containers that run, whoever has made them, and may write to `volume`.
    async fn writers_of(&self, volume: &str) -> Result<BTreeSet<String>> {
        let may_write = |container: &ContainerSummary| {
            let mut mounts = container.mounts.iter().flatten();
            matches!(container.state, Some(Listed::RUNNING | Listed::PAUSED | Listed::STOPPING))
                && mounts.any(|mount| mount.name.as_deref() == Some(volume) && mount.rw != Some(false))
        };
        let containers = self.list(vec![("volume", volume.to_owned())]).await?;
        Ok(containers.into_iter().filter(may_write).filter_map(|container| container.id).collect())
    }

    /// Makes `links`, which all lead from one volume to one other. No link crosses mounts, so one must hold both.
    async fn link(&self, links: Vec<Link<'_>>) -> Result<()> {
        let Some(first) = links.first() else { return Ok(()) };
        let (to, from) = futures::try_join!(self.mountpoint(first.new.0), self.mountpoint(first.existing.0))?;
        let common = PathBuf::from_iter(to.iter().zip(&from).take_while(|(one, other)| one == other).map(|(it, _)| it));
        let [to, from] = [to, from].map(|path| PathBuf::from_iter(path.iter().skip(common.iter().count())));
        let mut archive = tar::Builder::new(vec![]);
        for Link { item, new, existing } in &links {
            let mut header = header_of(item, tar::EntryType::Link, 0);
            // The file gets this time too. The one at which it was laid would hide a write.
            header.set_mtime(Timestamp::now().as_second().max(item.modified.as_second() + 1).unsigned_abs());
            archive.append_link(&mut header, to.join(new.1), from.join(existing.1)).map_err(Error::failed)?;
        }
        let common = common.display().to_string();
        let window = Window::onto_folder(self, &common, first.existing.0).await?;
        let linked = window.unpack(archive.into_inner().map_err(Error::failed)?, false).await;
        linked.and(window.close().await)
    }

    async fn mountpoint(&self, volume: &str) -> Result<PathBuf> {
        let found = self.find_volume(volume).await?;
        found.map(|it| it.mountpoint.into()).ok_or_else(|| Error::not_found(format!("the volume {volume} is gone")))
    }
}

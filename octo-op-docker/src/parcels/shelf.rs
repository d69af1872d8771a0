//! Keeps a second name for each file that is replaced while a replica runs, since that may have it open and write later.
//!
//! The engine doesn't tell what is open. A file that is then written to counts as displaced, and the others go with those
//! replicas. Only the holder of the lock comes here.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as Listed};
use futures::TryFutureExt;
use octo_core::code::Item;
use octo_core::{Result, Timestamp, text};
use serde::{Deserialize, Serialize};

use super::annex::{Annex, Link};
use super::survey::{Displaced, Laid, is_same_version};
use crate::project::Project;

/// The files that one laying has replaced or removed.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shelf {
    /// Its folder in the volume's annex.
    name: String,
    /// The parcel that had been laid.
    under: String,
    /// The containers that could write to the files then.
    writers: BTreeSet<String>,
    items: Vec<Item>,
}

impl Shelf {
    fn link<'a>(&self, item: &'a Item, in_volume: &'a Path) -> Link<'a> {
        Link { item, in_volume, in_annex: Path::new(&self.name).join(&item.path) }
    }

    fn is_over(&self, writers: &BTreeSet<String>) -> bool {
        self.items.is_empty() || self.writers.is_disjoint(writers)
    }

    /// Keeps the files that are as they were, and gives those that have been written to.
    async fn take_written(&mut self, annex: &Annex<'_>) -> Result<Vec<Displaced>> {
        let mut contents = annex.read(&self.name).await?;
        let mut written = vec![];
        for item in std::mem::take(&mut self.items) {
            match contents.remove(&item.path) {
                Some(kind) if kind == item.kind => self.items.push(item),
                Some(kind) => {
                    let mut own = item.clone();
                    (own.kind, own.modified) = (kind, Timestamp::now());
                    written.push(Displaced::new(own, Some(item), &self.under));
                }
                // An attempt that was cut short hasn't got as far as this file.
                None => {}
            }
        }
        Ok(written)
    }
}

impl Project {
    /// The shelf that these files of `volume` need before they are replaced, if a replica may have them open.
    pub(super) async fn new_shelf(&self, volume: &str, under: &str, mut items: Vec<Item>) -> Result<Option<Shelf>> {
        items.retain(|item| item.hash().is_some());
        let writers = if items.is_empty() { BTreeSet::new() } else { self.writers_of(volume).await? };
        Ok((!writers.is_empty()).then(|| Shelf { name: text::random_id(), under: under.to_owned(), writers, items }))
    }

    /// Gives the files of `shelf` their second names, and tells whether it could. `volume` stands for `folder`.
    pub(super) async fn fill_shelf(&self, volume: &str, folder: &str, shelf: &Shelf) -> Result<bool> {
        let entry = (volume.to_owned(), folder.to_owned());
        self.edit_ledger(move |ledger| ledger.shelved.extend([entry.clone()])).await?;
        let links = Vec::from_iter(shelf.items.iter().map(|item| shelf.link(item, &item.path)));
        let filled = Annex::of(self, volume).await?.take_in(&links).await;
        // As on a file system without hard links. Refusing would bar the way back too.
        let risk = format!("a running replica's later writes to the replaced files of {folder} may be lost");
        let is_filled = filled.is_ok();
        self.warn_unless_outage(filled.map_err(|error| error.context(risk))).map(|()| is_filled)
    }

    /// Puts shelved files in place of the equal ones that were `written`, so that their writers reach them again.
    pub(super) async fn unshelve(&self, volume: &str, shelves: &mut [Shelf], written: Vec<&Item>) -> Result<()> {
        let mut written = BTreeMap::from_iter(written.into_iter().map(|item| (item.path.as_path(), item)));
        let mut links = vec![];
        for shelf in shelves {
            let is_wanted = |item: &mut Item| is_same_version(written.get(item.path.as_path()).copied(), Some(item));
            let back = Vec::from_iter(shelf.items.extract_if(.., is_wanted));
            let back = back.iter().filter_map(|item| written.remove(item.path.as_path()));
            links.extend(back.map(|item| shelf.link(item, &item.path)));
        }
        if links.is_empty() { Ok(()) } else { Annex::of(self, volume).await?.give_back(&links).await }
    }

    /// For when containers have ended: reviews the shelves that have lost their writers.
    pub async fn review_abandoned_shelves(&self) -> Result<()> {
        for (volume, folder) in &self.ledger().await?.shelved {
            let _turn = self.turn("volume", volume).await;
            self.review_if_abandoned(volume, folder).await?;
        }
        Ok(())
    }

    async fn review_if_abandoned(&self, volume: &str, folder: &str) -> Result<()> {
        let Some(mut laid) = self.record_of(volume).await? else {
            Annex::remove_volume(self, volume).await?;
            return self.forget_shelves(volume).await;
        };
        let writers = self.writers_of(volume).await?;
        let is_due = laid.shelves.is_empty() || laid.shelves.iter().any(|shelf| shelf.is_over(&writers));
        if is_due { self.review_shelves(volume, folder, &mut laid).await } else { Ok(()) }
    }

    /// Displaces the shelved files that have been written to, and drops the shelves whose writers have ended.
    ///
    /// A refusal, as on a full disk, must bar neither a stop nor the way back. The shelves then stay for the next time.
    pub(super) async fn review_shelves(&self, volume: &str, folder: &str, laid: &mut Laid) -> Result<()> {
        let reviewed = self.reviewed(volume, folder, laid.clone()).await.map(|reviewed| *laid = reviewed);
        let what = format!("can't tell whether a service has written to the replaced files of {folder}");
        self.warn_unless_outage(reviewed.map_err(|error| error.context(what)))
    }

    async fn reviewed(&self, volume: &str, folder: &str, mut laid: Laid) -> Result<Laid> {
        // First, so that a shelf is dropped only if it was read after its last writer's end.
        let writers = self.writers_of(volume).await?;
        let annex = Annex::of(self, volume).await?;
        for shelf in laid.shelves.iter_mut().filter(|shelf| !shelf.items.is_empty()) {
            let written = shelf.take_written(&annex).await?;
            annex.give_back(&Vec::from_iter(written.iter().map(|one| shelf.link(&one.item, &one.aside)))).await?;
            written.iter().for_each(|one| self.reporter.warn(one.warning(folder)));
            laid.displaced.extend(written);
        }
        laid.shelves.retain(|shelf| !shelf.is_over(&writers));
        self.save_laid(volume, &laid).await?;
        if laid.shelves.is_empty() {
            // The record is saved, so the caller must go on with it. What is left here is cleared the next time.
            if let Err(error) = annex.clear().and_then(|()| self.forget_shelves(volume)).await {
                self.reporter.warn(error);
            }
        }
        Ok(laid)
    }

    async fn forget_shelves(&self, volume: &str) -> Result<()> {
        let volume = volume.to_owned();
        self.try_edit_ledger(move |ledger| drop(ledger.shelved.remove(&volume))).await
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
}

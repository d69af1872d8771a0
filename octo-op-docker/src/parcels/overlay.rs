//! Lays a version of a folder's tracked files over the volume that stands for that folder.
//!
//! Services write there too. A file of theirs that is in the way moves aside, and comes back with the version in which
//! they wrote it. Both go by hard links, since a replica that still runs may have it open. One that they have yet
//! to write to goes on [a shelf](super::shelf).

use std::collections::BTreeMap;
use std::path::Path;

use octo_core::code::{Item, ItemKind, seed_warning};
use octo_core::{Error, ErrorKind, Result, files};

use super::survey::{ASIDE, Displaced, Laid, Survey, Work, by_path, is_same_version};
use super::window::Window;
use super::{append, content_of, header_of};
use crate::labels;
use crate::project::Project;
use crate::store::File;
use crate::tarball::{add_file, add_folder};

fn record_path(volume: &str) -> String {
    format!("laid/{volume}.json")
}

/// What an earlier volume of its name doesn't have. One that another tool has made has only its time.
fn creation_of(volume: &bollard::models::Volume) -> Option<String> {
    volume.labels.get(labels::VOLUME_ID).cloned().or_else(|| volume.created_at.as_ref().map(ToString::to_string))
}

impl Project {
    /// What is known of `volume`, if that exists.
    pub(super) async fn record_of(&self, volume: &str) -> Result<Option<Laid>> {
        let Some(found) = self.find_volume(volume).await? else { return Ok(None) };
        self.record_since(volume, creation_of(&found)).await.map(Some)
    }

    async fn record_since(&self, volume: &str, created: Option<String>) -> Result<Laid> {
        // Without the record every file is compared by its content, and none is lost.
        let record = self.read_folder(&record_path(volume)).await?.pop();
        let laid = record.and_then(|file| serde_json::from_slice::<Laid>(&file.content).ok());
        Ok(laid.filter(|laid| laid.created == created).unwrap_or(Laid { created, ..Laid::default() }))
    }

    /// The record of `volume`, and the name of the folder that it stands for. `None` if it doesn't exist, or has `id`.
    async fn outdated(&self, volume: &str, id: &str) -> Result<Option<(Laid, String)>> {
        let Some(found) = self.find_volume(volume).await? else { return Ok(None) };
        let created = creation_of(&found);
        let mut ledger = self.ledger().await?;
        if ledger.laid.get(volume) == Some(&(created.clone(), id.to_owned())) {
            return Ok(None);
        }
        Ok(Some((self.record_since(volume, created).await?, ledger.parcels.remove(id).unwrap_or_default())))
    }

    /// Before a change: refuses the parcel `id` if a folder of `volume` is in the way of one of its files.
    pub(super) async fn admit_overlay(&self, volume: &str, id: &str) -> Result<()> {
        let Some((laid, name)) = self.outdated(volume, id).await? else { return Ok(()) };
        let present = laid.present();
        let mut wanted = self.listing(id).await?;
        let stays = by_path(&wanted);
        if laid.items.iter().any(|item| !stays.contains_key(item.path.as_path())) {
            // Removing takes this image, which is better sent while the service still runs. A failure is told then.
            let _ = self.front_image().await;
        }
        wanted.retain(|item| {
            let is_folder = |item: &&Item| item.kind == ItemKind::Folder;
            present.get(item.path.as_path()).is_none_or(|earlier| is_folder(earlier) && !is_folder(&item))
        });
        if wanted.is_empty() {
            return Ok(());
        }
        let window = Window::onto_volume(self, volume).await?;
        let work = Survey { window: &window, name: &name, laid: &laid, present }.work(wanted).await;
        work.and(window.close().await)
    }

    /// Sees to it that `volume`, if that exists, has the files of the parcel `id`.
    pub(super) async fn lay_over(&self, volume: &str, id: &str) -> Result<()> {
        let _turn = self.turn("volume", volume).await;
        let Some((mut laid, name)) = self.outdated(volume, id).await? else { return Ok(()) };
        if !laid.shelves.is_empty() {
            self.review_shelves(volume, &name, &mut laid).await?;
        }
        let done = (laid.created.clone(), id.to_owned());
        let key = volume.to_owned();
        self.edit_ledger(move |ledger| drop(ledger.laid.remove(&key))).await?;
        let window = Window::onto_volume(self, volume).await?;
        let survey = Survey { window: &window, name: &name, laid: &laid, present: laid.present() };
        let result = self.lay_changes(&survey, volume, id).await;
        result.and(window.close().await)?;
        let key = volume.to_owned();
        self.edit_ledger(move |ledger| drop(ledger.laid.insert(key.clone(), done.clone()))).await
    }

    async fn lay_changes(&self, survey: &Survey<'_>, volume: &str, id: &str) -> Result<()> {
        let Survey { laid, present, name, .. } = survey;
        let listing = self.listing(id).await?;
        if listing.is_empty() {
            return Err(super::lost(name));
        }
        let (wanted, unsure) = (by_path(&listing), by_path(&laid.unsure));
        let is_due = |item: &Item| !is_same_version(present.get(item.path.as_path()).copied(), Some(item));
        let mut due = wanted.clone();
        due.retain(|path, item| is_due(item) || unsure.contains_key(path));

        for folder in Vec::from_iter(due.keys().flat_map(|path| path.ancestors().skip(1))) {
            due.extend(wanted.get_key_value(folder));
        }

        let (mut returning, mut displaced) = (vec![], vec![]);
        for one in &laid.displaced {
            if !one.returns_with(id, wanted.get(one.item.path.as_path()).copied()) {
                displaced.push(one.clone());
            } else if survey.window.entry(&one.aside).await?.is_some() {
                due.insert(&one.item.path, &one.item);
                returning.push(one.clone());
            }
        }
        let mut leaving = unsure.clone();
        leaving.extend(by_path(&laid.items));
        leaving.retain(|path, _| !wanted.contains_key(path) && !due.contains_key(path));
        // First, so that a service that runs has the least time to write unnoticed.
        let parcel = self.read_folder(&content_of(id)).await?;
        let (leaving, staying) = survey.split_by_change(leaving.into_values().cloned().collect()).await?;
        let work = survey.work(due.into_values().cloned().collect()).await?;
        returning.retain(|one| work.items.contains(&one.item));
        displaced.extend(work.displaced.iter().cloned());

        let from_parcel =
            Vec::from_iter(work.items.iter().filter(|item| !returning.iter().any(|it| it.item == **item)));
        let shelf = self.new_shelf(volume, &laid.parcel, [work.replaced.as_slice(), &leaving].concat()).await?;
        // A file that takes a folder's place removes what is in that.
        let in_the_way = leaving.iter().filter(|_| work.changes_kinds);
        let meanwhile = Laid {
            unsure: laid.unsure.iter().chain(&work.items).chain(in_the_way).cloned().collect(),
            displaced: [returning.as_slice(), &displaced].concat(),
            shelves: laid.shelves.iter().chain(&shelf).cloned().collect(),
            ..Laid::clone(laid)
        };
        self.save_laid(volume, &meanwhile).await?;
        let shelf = match shelf {
            Some(shelf) if self.fill_shelf(volume, name, &shelf).await? => Some(shelf),
            _ => None,
        };
        let archive = archive_of(&work, &parcel, &returning).map_err(Error::failed)?;
        survey.window.unpack(archive, work.changes_kinds).await?;
        let mut shelves = laid.shelves.clone();
        self.unshelve(volume, &mut shelves, from_parcel.into_iter().chain(&work.present).collect()).await?;
        shelves.extend(shelf);
        if let Some(root) = work.items.iter().find(|item| item.path.as_os_str().is_empty()) {
            survey.window.set_root(root).await?;
        }
        work.displaced.iter().for_each(|one| self.reporter.warn(one.warning(name)));
        for Displaced { item, .. } in &returning {
            let path = files::join(Path::new(name), &item.path);
            self.reporter.note(format!("{} is again as a service had left it", path.display()));
        }
        work.unsent
            .iter()
            .for_each(|item| self.reporter.warn(seed_warning(files::join(Path::new(name), &item.path).display())));

        let written = by_path(&work.items);
        let as_laid = |item: &Item| {
            let earlier = present.get(item.path.as_path()).filter(|_| !written.contains_key(item.path.as_path()));
            earlier.copied().filter(|_| !is_due(item)).unwrap_or(item).clone()
        };
        let items = listing.iter().map(as_laid).collect();
        // Going back must know what a service's file was made from, also once git has let go of it.
        let released = laid.released.iter().filter(|item| !wanted.contains_key(item.path.as_path()));
        let released = released.cloned().chain(staying).collect();
        let (created, parcel) = (meanwhile.created, id.to_owned());
        let mut done = Laid { created, items, parcel, released, unsure: leaving, displaced, shelves };
        // Before anything is removed, so that the next attempt knows what has come back, and what may be missing.
        self.save_laid(volume, &done).await?;
        let leaving = std::mem::take(&mut done.unsure);
        self.remove_leaving(survey, &leaving, &returning).await?;
        if leaving.is_empty() { Ok(()) } else { self.save_laid(volume, &done).await }
    }

    /// Removes the files that have left git, and the second names of those that have `returned`.
    async fn remove_leaving(&self, survey: &Survey<'_>, leaving: &[Item], returned: &[Displaced]) -> Result<()> {
        let aside = returned.iter().flat_map(|one| one.aside.ancestors().filter(|path| path.parent().is_some()));
        let paths = Vec::from_iter(leaving.iter().map(|item| item.path.as_path()).chain(aside));
        let removed = if paths.is_empty() { Ok(()) } else { survey.window.remove(&paths).await };
        match (removed, leaving.first()) {
            (Err(error), Some(first)) if error.kind() == ErrorKind::Unsupported => {
                let path = files::join(Path::new(survey.name), &first.path);
                self.reporter.warn(error.context(format!("{} and all else that has left git stay", path.display())));
                Ok(())
            }
            (Err(error), None) if error.kind() == ErrorKind::Unsupported => Ok(()),
            (removed, _) => removed,
        }
    }

    pub(super) async fn save_laid(&self, volume: &str, laid: &Laid) -> Result<()> {
        let record = serde_json::to_vec(laid).map_err(Error::failed)?;
        let mut archive = Self::new_archive(&self.name, vec![]).map_err(Error::failed)?;
        add_file(&mut archive, format!("{}/{}", self.name, record_path(volume)), 0o600, &record)
            .map_err(Error::failed)?;
        self.write_folder(None, archive.into_inner().map_err(Error::failed)?.into()).await
    }
}

/// The archive that does `work`. Its items are files that are `returning`, or else those of the `parcel`.
fn archive_of(work: &Work, parcel: &[File], returning: &[Displaced]) -> std::io::Result<Vec<u8>> {
    let by_path: BTreeMap<&Path, _> = parcel.iter().map(|file| (file.path.as_path(), file)).collect();
    let in_parcel = |item: &Item| {
        let file = by_path.get(files::join(Path::new("content"), &item.path).as_path())?;
        // Of equal files that share an inode, the engine gives all but the first as links.
        let first = file.link.as_deref().filter(|_| file.header.entry_type().is_hard_link());
        Some(&first.map_or(Some(file), |first| by_path.get(first))?.content)
    };
    let link = |item: &Item| header_of(item, tar::EntryType::Link, 0);
    let mut archive = tar::Builder::new(vec![]);
    for Displaced { item, aside, .. } in &work.displaced {
        add_folder(&mut archive, ASIDE, 0o755)?;
        archive.append_link(&mut link(item), aside, &item.path)?;
    }
    for item in &work.items {
        let lost = || std::io::Error::other(format!("the engine has lost {}", item.path.display()));
        match returning.iter().find(|one| one.item == *item) {
            Some(one) => archive.append_link(&mut link(item), &item.path, &one.aside)?,
            None => append(&mut archive, &Path::new(".").join(&item.path), item, in_parcel(item).ok_or_else(lost)?)?,
        }
    }
    archive.into_inner()
}

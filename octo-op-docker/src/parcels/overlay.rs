//! Lays a version of a folder's tracked files over the volume that stands for that folder.
//!
//! Services write there too. A file of theirs that is in the way is copied to the project's folder first, and comes
//! back with the version in which they wrote it.

use std::collections::BTreeMap;
use std::path::Path;

use octo_core::code::{Item, ItemKind};
use octo_core::{Error, ErrorKind, Result, files};

use super::survey::{Displaced, Laid, Survey, by_path, is_same_version};
use super::window::Window;
use super::{append, content_of};
use crate::project::Project;
use crate::store::File;
use crate::tarball::add_file;

fn record_of(volume: &str) -> String {
    format!("laid/{volume}.json")
}

/// Where the content of a displaced file is kept. A link has none.
fn copy_of(item: &Item) -> Option<String> {
    Some(format!("displaced/{}/{}", &item.hash()?[..12], item.path.file_name()?.display()))
}

impl Project {
    /// What is known of `volume`, and the name of the folder that it stands for. `None` if it doesn't exist, or has `id`.
    async fn outdated(&self, volume: &str, id: &str) -> Result<Option<(Laid, String)>> {
        let Some(found) = self.find_volume(volume).await? else { return Ok(None) };
        let created = found.created_at.map(|time| time.to_string());
        let mut ledger = self.ledger().await?;
        if ledger.laid.get(volume) == Some(&(created.clone(), id.to_owned())) {
            return Ok(None);
        }
        // Without the record every file is compared by its content, and none is lost.
        let record = self.read_folder(&record_of(volume)).await?.pop();
        let laid = record.and_then(|file| serde_json::from_slice::<Laid>(&file.content).ok());
        let laid = laid.filter(|laid| laid.created == created).unwrap_or(Laid { created, ..Laid::default() });
        Ok(Some((laid, ledger.parcels.remove(id).unwrap_or_default())))
    }

    /// Before a change: refuses the parcel `id` if a folder of `volume` is in the way of one of its files.
    pub(super) async fn admit_overlay(&self, volume: &str, id: &str) -> Result<()> {
        let Some((laid, name)) = self.outdated(volume, id).await? else { return Ok(()) };
        let present = by_path(&laid.items);
        let mut wanted = self.listing(id).await?;
        let stays = by_path(&wanted);
        if present.keys().any(|path| !stays.contains_key(path)) {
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
        let Some((laid, name)) = self.outdated(volume, id).await? else { return Ok(()) };
        let done = (laid.created.clone(), id.to_owned());
        let key = volume.to_owned();
        self.edit_ledger(move |ledger| drop(ledger.laid.remove(&key))).await?;
        let window = Window::onto_volume(self, volume).await?;
        let survey = Survey { window: &window, name: &name, laid: &laid, present: by_path(&laid.items) };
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

        let (returning, mut displaced): (Vec<_>, Vec<_>) = (laid.displaced.iter().cloned())
            .partition(|it| is_same_version(it.over.as_ref(), wanted.get(it.item.path.as_path()).copied()));
        let mut returned = vec![];
        for Displaced { item, .. } in &returning {
            // Someone may have deleted the copy.
            if let Some(content) = self.displaced_content(item).await? {
                due.insert(&item.path, item);
                returned.push((item, content));
            }
        }
        let mut leaving = unsure.clone();
        leaving.extend(present);
        leaving.retain(|path, _| !wanted.contains_key(path) && !due.contains_key(path));
        let leaving = survey.untouched(leaving.into_values().cloned().collect()).await?;
        let work = survey.work(due.into_values().cloned().collect()).await?;

        let newly = Vec::from_iter(work.displaced.iter().map(|(it, _)| it.clone()));
        let is_superseded = |old: &Displaced| {
            newly
                .iter()
                .any(|new| new.item.path == old.item.path && is_same_version(new.over.as_ref(), old.over.as_ref()))
        };
        displaced.retain(|old| !is_superseded(old));
        displaced.extend(newly.iter().cloned());
        let meanwhile = Laid {
            created: laid.created.clone(),
            items: laid.items.clone(),
            unsure: [laid.unsure.as_slice(), &work.items].concat(),
            displaced: [returning.as_slice(), &displaced].concat(),
        };
        self.save_laid(volume, &meanwhile, &work.displaced).await?;
        for Displaced { item, .. } in &newly {
            self.tell_displaced(name, item).await?;
        }

        let parcel = self.read_folder(&content_of(id)).await?;
        let archive = archive_of(&work.items, &parcel, &returned).map_err(Error::failed)?;
        survey.window.unpack(archive, work.changes_kinds).await?;
        self.remove_leaving(survey, &leaving).await?;
        for (item, _) in returned.iter().filter(|(item, _)| work.items.contains(item)) {
            let path = files::join(Path::new(name), &item.path);
            self.reporter.note(format!("{} is again as a service had left it", path.display()));
        }
        let written = by_path(&work.items);
        let as_laid = |item: &Item| {
            let earlier = present.get(item.path.as_path()).filter(|_| !written.contains_key(item.path.as_path()));
            earlier.copied().filter(|_| !is_due(item)).unwrap_or(item).clone()
        };
        let items = listing.iter().map(as_laid).collect();
        self.save_laid(volume, &Laid { created: meanwhile.created, items, unsure: vec![], displaced }, &[]).await
    }

    async fn remove_leaving(&self, survey: &Survey<'_>, leaving: &[Item]) -> Result<()> {
        let Some(first) = leaving.first() else { return Ok(()) };
        match survey.window.remove(&Vec::from_iter(leaving.iter().map(|item| item.path.as_path()))).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let path = files::join(Path::new(survey.name), &first.path);
                self.reporter.warn(error.context(format!("{} and all else that has left git stay", path.display())));
                Ok(())
            }
            removed => removed,
        }
    }

    async fn displaced_content(&self, item: &Item) -> Result<Option<Vec<u8>>> {
        let Some(copy) = copy_of(item) else { return Ok(Some(vec![])) };
        Ok(self.read_folder(&copy).await?.pop().map(|file| file.content))
    }

    async fn save_laid(&self, volume: &str, laid: &Laid, copies: &[(Displaced, Vec<u8>)]) -> Result<()> {
        let record = serde_json::to_vec(laid).map_err(Error::failed)?;
        let copies = copies.iter().filter_map(|(it, content)| Some((copy_of(&it.item)?, content)));
        let mut archive = Self::new_archive(&self.name, vec![]).map_err(Error::failed)?;
        for (path, content) in copies.chain([(record_of(volume), &record)]) {
            add_file(&mut archive, format!("{}/{path}", self.name), 0o600, content).map_err(Error::failed)?;
        }
        self.write_folder(None, archive.into_inner().map_err(Error::failed)?.into()).await
    }

    async fn tell_displaced(&self, name: &str, item: &Item) -> Result<()> {
        let fate = match (&item.kind, copy_of(item)) {
            (ItemKind::Link(target), _) => format!("it was a link to {}", target.display()),
            (_, copy) => format!("that is kept in {} there", self.host_path(&copy.unwrap_or_default()).await?),
        };
        let path = files::join(Path::new(name), &item.path);
        let warning = Error::failed(format!("{} had been changed on the server; {fate}", path.display()));
        self.reporter.warn(warning.with_hint("keep a service's data out of git"));
        Ok(())
    }
}

/// An archive of `items`, whose content is among those that have `returned`, or else the files of the `parcel`.
fn archive_of(items: &[Item], parcel: &[File], returned: &[(&Item, Vec<u8>)]) -> std::io::Result<Vec<u8>> {
    let by_path: BTreeMap<&Path, _> = parcel.iter().map(|file| (file.path.as_path(), file)).collect();
    let in_parcel = |item: &Item| {
        let file = by_path.get(files::join(Path::new("content"), &item.path).as_path())?;
        // Of equal files that share an inode, the engine gives all but the first as links.
        let first = file.link.as_deref().filter(|_| file.header.entry_type().is_hard_link());
        Some(&first.map_or(Some(file), |first| by_path.get(first))?.content)
    };
    let mut archive = tar::Builder::new(vec![]);
    for item in items {
        let content = returned.iter().find(|(own, _)| *own == item).map(|(_, content)| content).or(in_parcel(item));
        let lost = || std::io::Error::other(format!("the engine has lost {}", item.path.display()));
        append(&mut archive, &Path::new(".").join(&item.path), item, content.ok_or_else(lost)?)?;
    }
    archive.into_inner()
}

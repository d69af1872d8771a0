//! Lays a version of a folder's tracked files over the volume that stands for that folder.
//!
//! Services write there too. A file of theirs that is in the way is copied to the project's folder first, and comes
//! back with the version in which they wrote it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use octo_core::code::{Item, ItemKind};
use octo_core::{Error, Result, Timestamp, files, text};
use serde::{Deserialize, Serialize};

use super::window::{Entry, Window};
use super::{append, content_of};
use crate::project::Project;
use crate::store::File;
use crate::tarball::add_file;

/// What has been laid over a volume.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Laid {
    /// When the volume was created.
    created: Option<String>,
    /// Each with the time that it was given there.
    items: Vec<Item>,
    /// What may have taken the place of some of those, in attempts that were cut short.
    unsure: Vec<Item>,
    displaced: Vec<Displaced>,
}

/// A file that a service has written, and that had to give way.
#[derive(Clone, Serialize, Deserialize)]
struct Displaced {
    item: Item,
    /// What had been laid at that path.
    over: Option<Item>,
}

/// What stands between a volume and a version of its files.
struct Overlay<'a> {
    window: &'a Window<'a>,
    /// The folder, as the stack names it.
    name: &'a str,
    laid: &'a Laid,
    present: BTreeMap<&'a Path, &'a Item>,
}

/// What has to be done for an [`Overlay`].
#[derive(Default)]
struct Work {
    items: Vec<Item>,
    /// With their content.
    displaced: Vec<(Displaced, Vec<u8>)>,
    /// A file takes a folder's place, or the other way round.
    changes_kinds: bool,
}

fn record_of(volume: &str) -> String {
    format!("laid/{volume}.json")
}

/// Where the content of a displaced file is kept. A link has none.
fn copy_of(item: &Item) -> Option<String> {
    Some(format!("displaced/{}/{}", &item.hash()?[..12], item.path.file_name()?.display()))
}

fn by_path(items: &[Item]) -> BTreeMap<&Path, &Item> {
    items.iter().map(|item| (item.path.as_path(), item)).collect()
}

fn is_same_version(one: Option<&Item>, other: Option<&Item>) -> bool {
    one.map(Item::version) == other.map(Item::version)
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
        wanted.retain(|item| {
            let is_folder = |item: &&Item| item.kind == ItemKind::Folder;
            present.get(item.path.as_path()).is_none_or(|earlier| is_folder(earlier) && !is_folder(&item))
        });
        if wanted.is_empty() {
            return Ok(());
        }
        let window = Window::onto_volume(self, volume).await?;
        let work = Overlay { window: &window, name: &name, laid: &laid, present }.work(wanted).await;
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
        let overlay = Overlay { window: &window, name: &name, laid: &laid, present: by_path(&laid.items) };
        let result = self.lay_changes(&overlay, volume, id).await;
        result.and(window.close().await)?;
        let key = volume.to_owned();
        self.edit_ledger(move |ledger| drop(ledger.laid.insert(key.clone(), done.clone()))).await
    }

    async fn lay_changes(&self, overlay: &Overlay<'_>, volume: &str, id: &str) -> Result<()> {
        let Overlay { laid, present, name, .. } = overlay;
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
        let work = overlay.work(due.into_values().cloned().collect()).await?;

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
        overlay.window.unpack(archive, work.changes_kinds).await?;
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

impl Overlay<'_> {
    /// What it takes to write `items`, in which a folder comes before what is in it.
    async fn work(&self, items: Vec<Item>) -> Result<Work> {
        let mut work = Work::default();
        // The last path below which there is nothing to find.
        let mut vacant: Option<PathBuf> = None;
        for item in items {
            let is_vacant = vacant.as_ref().is_some_and(|vacant| item.path.starts_with(vacant));
            let found = if is_vacant { None } else { self.window.entry(&item.path).await? };
            if !is_vacant && !matches!(found, Some(Entry::Folder)) {
                vacant = Some(item.path.clone());
            }
            let earlier = self.present.get(item.path.as_path()).copied();
            match found {
                Some(Entry::Folder) if item.kind != ItemKind::Folder => {
                    self.refuse_data_in(&item.path).await?;
                    work.changes_kinds = true;
                }
                Some(Entry::Other { modified }) => {
                    work.changes_kinds |= item.kind == ItemKind::Folder;
                    let is_untouched = earlier.is_some_and(|earlier| earlier.has_time(modified));
                    if !is_untouched && let Some((own, content)) = self.services_own(&item).await? {
                        // It is only due since an attempt was cut short, which hasn't got this far.
                        if is_same_version(earlier, Some(&item)) {
                            continue;
                        }
                        work.displaced.push((Displaced { item: own, over: earlier.cloned() }, content));
                    }
                }
                Some(Entry::Folder) | None => {}
            }
            work.items.push(item);
        }
        Ok(work)
    }

    /// The file at the path of `wanted`, unless it is that or something that was laid there.
    async fn services_own(&self, wanted: &Item) -> Result<Option<(Item, Vec<u8>)>> {
        let Some(file) = self.window.read(&wanted.path).await?.pop() else { return Ok(None) };
        let Some(kind) = kind_of(&file).filter(|kind| *kind != wanted.kind && !self.was_laid(&wanted.path, kind))
        else {
            return Ok(None);
        };
        let number = |field: std::io::Result<u64>| field.ok().and_then(|it| it.try_into().ok()).unwrap_or_default();
        let mut own = wanted.clone();
        own.kind = kind;
        own.mode = file.header.mode().unwrap_or(wanted.mode);
        (own.uid, own.gid) = (number(file.header.uid()), number(file.header.gid()));
        // Should it come back, it must not pass for the file that it was made from.
        own.modified = Timestamp::now();
        Ok(Some((own, file.content)))
    }

    fn was_laid(&self, path: &Path, kind: &ItemKind) -> bool {
        let unsure = self.laid.unsure.iter().filter(|item| item.path == path);
        self.present.get(path).copied().into_iter().chain(unsure).any(|item| item.kind == *kind)
    }

    /// A folder gives way to a file only if it holds nothing but what was laid.
    async fn refuse_data_in(&self, folder: &Path) -> Result<()> {
        let is_laid = |file: &File| {
            let path = folder.with_file_name(&file.path);
            kind_of(file).is_some_and(|kind| self.was_laid(&path, &kind))
        };
        if self.was_laid(folder, &ItemKind::Folder) && self.window.read(folder).await?.iter().all(is_laid) {
            return Ok(());
        }
        let path = files::join(Path::new(self.name), folder);
        Err(Error::usage(format!("{} is a file here, and on the server a folder that may hold data", path.display()))
            .with_hint("rename your file; or move that folder, as with `octoctl exec`"))
    }
}

/// `None` for a pipe, a device and the like.
fn kind_of(file: &File) -> Option<ItemKind> {
    match file.header.entry_type() {
        tar::EntryType::Directory => Some(ItemKind::Folder),
        tar::EntryType::Symlink => file.link.clone().map(ItemKind::Link),
        tar::EntryType::Regular => Some(ItemKind::File(text::sha256(&file.content))),
        _ => None,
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

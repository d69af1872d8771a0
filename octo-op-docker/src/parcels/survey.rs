//! Tells the files of a volume that were laid there from those that services have written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use octo_core::code::{Item, ItemKind};
use octo_core::{Error, Result, Timestamp, files, text};
use serde::{Deserialize, Serialize};

use super::window::{Entry, Window};
use crate::store::File;

/// What has been laid over a volume.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Laid {
    /// When the volume was created.
    pub created: Option<String>,
    /// Each with the time that it was given there.
    pub items: Vec<Item>,
    /// What may have taken the place of some of those, in attempts that were cut short.
    pub unsure: Vec<Item>,
    pub displaced: Vec<Displaced>,
}

/// A file that a service has written, and that had to give way.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Displaced {
    pub item: Item,
    /// What had been laid at that path.
    pub over: Option<Item>,
}

/// A volume, and what is known of it.
pub(super) struct Survey<'a> {
    pub window: &'a Window<'a>,
    /// The folder, as the stack names it.
    pub name: &'a str,
    pub laid: &'a Laid,
    pub present: BTreeMap<&'a Path, &'a Item>,
}

/// What it takes to write some items to a volume.
#[derive(Default)]
pub(super) struct Work {
    pub items: Vec<Item>,
    /// With their content.
    pub displaced: Vec<(Displaced, Vec<u8>)>,
    /// A file takes a folder's place, or the other way round.
    pub changes_kinds: bool,
}

pub(super) fn by_path(items: &[Item]) -> BTreeMap<&Path, &Item> {
    items.iter().map(|item| (item.path.as_path(), item)).collect()
}

pub(super) fn is_same_version(one: Option<&Item>, other: Option<&Item>) -> bool {
    one.map(Item::version) == other.map(Item::version)
}

impl Survey<'_> {
    /// What it takes to write `items`, in which a folder comes before what is in it.
    pub async fn work(&self, items: Vec<Item>) -> Result<Work> {
        let mut work = Work::default();
        for (item, found) in self.look_up(items).await? {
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

    /// Those of `items` that are still as they were laid, with what is in a folder before that.
    pub async fn untouched(&self, items: Vec<Item>) -> Result<Vec<Item>> {
        let mut untouched = vec![];
        for (item, found) in self.look_up(items).await?.into_iter().rev() {
            let is_as_laid = match found {
                Some(Entry::Other { modified }) => item.has_time(modified) || self.services_own(&item).await?.is_none(),
                Some(Entry::Folder) => item.kind == ItemKind::Folder,
                None => false,
            };
            untouched.extend(is_as_laid.then_some(item));
        }
        Ok(untouched)
    }

    async fn look_up(&self, items: Vec<Item>) -> Result<Vec<(Item, Option<Entry>)>> {
        let mut all = vec![];
        // The last path below which there is nothing to find.
        let mut vacant: Option<PathBuf> = None;
        for item in items {
            let is_vacant = vacant.as_ref().is_some_and(|vacant| item.path.starts_with(vacant));
            let found = if is_vacant { None } else { self.window.entry(&item.path).await? };
            if !is_vacant && !matches!(found, Some(Entry::Folder)) {
                vacant = Some(item.path.clone());
            }
            all.push((item, found));
        }
        Ok(all)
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

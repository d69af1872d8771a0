//! Tells the files of a volume that were laid there from those that services have written.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use octo_core::code::{Item, ItemKind, displaced_warning, is_data};
use octo_core::{Error, Result, Timestamp, files, text};
use serde::{Deserialize, Serialize};

use super::shelf::Shelf;
use super::window::{Entry, Window};
use crate::store::File;

/// The folder of a volume in which displaced files are.
pub(super) const ASIDE: &str = ".octocompose-displaced";

/// What has been laid over a volume.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Laid {
    /// Which creation of the volume this is about.
    pub created: Option<String>,
    /// Each with the time that it was given there.
    pub items: Vec<Item>,
    /// The parcel that they are of.
    pub parcel: String,
    /// Those of earlier parcels that a service had changed when they left git. They are that service's now.
    pub released: Vec<Item>,
    /// What attempts that were cut short may have written or removed.
    pub unsure: Vec<Item>,
    pub displaced: Vec<Displaced>,
    pub shelves: Vec<Shelf>,
}

/// A file that a service has written, and that had to give way.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Displaced {
    pub item: Item,
    /// Where it is in the volume now.
    pub aside: PathBuf,
    /// What had been laid at that path.
    pub over: Option<Item>,
    /// The parcel that had been laid. Unset if that isn't known, and then it never comes back.
    pub under: Option<String>,
}

impl Displaced {
    pub fn new(item: Item, over: Option<Item>, under: &str) -> Self {
        let aside = Path::new(ASIDE).join(text::random_id()).join(item.path.file_name().unwrap_or_default());
        Self { item, aside, over, under: Some(under.to_owned()) }
    }

    /// One that may be made from any version, or be only the beginning of one.
    fn for_good(item: Item) -> Self {
        Self { under: None, ..Self::new(item, None, "") }
    }

    /// Tells where it is kept. Its volume stands for `folder`.
    pub fn warning(&self, folder: &str) -> Error {
        let [path, aside] = [&self.item.path, &self.aside].map(|path| files::join(Path::new(folder), path));
        displaced_warning(path.display(), aside.display())
    }

    /// Whether it belongs with the parcel `id`, which has `wanted` at its path.
    pub fn returns_with(&self, id: &str, wanted: Option<&Item>) -> bool {
        match &self.over {
            // One that had taken a folder's place would be in the way of that folder's files again.
            Some(over) => over.kind != ItemKind::Folder && is_same_version(Some(over), wanted),
            None => self.under.as_deref() == Some(id),
        }
    }
}

impl Laid {
    fn is_unsure_of(&self, path: &Path) -> bool {
        self.unsure.iter().any(|item| item.path == path)
    }

    /// By path: what was laid there last.
    pub fn present(&self) -> BTreeMap<&Path, &Item> {
        self.released.iter().chain(&self.items).map(|item| (item.path.as_path(), item)).collect()
    }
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
    pub displaced: Vec<Displaced>,
    /// Those that are there already. Writing them again would take them from a replica that has them open.
    pub present: Vec<Item>,
    /// The other files that are in the way, which no service has changed.
    pub replaced: Vec<Item>,
    /// The databases and logs that have another version, and stay as they are.
    pub unsent: Vec<Item>,
    /// A file takes a folder's place, or the other way round.
    pub changes_kinds: bool,
}

/// A file that is in the way.
enum Found {
    /// It has the content that is wanted, or one that was laid there.
    Laid(Item),
    /// A service has written it.
    Own(Item),
    /// It is gone, or a pipe or the like.
    Nothing,
}

/// Whether it only seeds the volume. A database may have rows in a journal beside it, which fits no other version.
fn is_seed(item: &Item) -> bool {
    item.hash().is_some() && is_data(&item.path)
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
                Some(Entry::Other { .. }) if is_seed(&item) && !self.laid.is_unsure_of(&item.path) => {
                    work.unsent.extend(Some(item).filter(|item| !is_same_version(earlier, Some(item))));
                    continue;
                }
                Some(Entry::Other { modified }) => {
                    work.changes_kinds |= item.kind == ItemKind::Folder;
                    match self.judge(&item, earlier, modified).await? {
                        Found::Laid(laid) if laid.version() == item.version() && !self.is_returning(&item) => {
                            work.present.push(item);
                            continue;
                        }
                        Found::Laid(laid) => work.replaced.push(laid),
                        Found::Own(own) if !self.is_as_before_attempts(&item.path).await? => {
                            work.displaced.push(Displaced::for_good(own));
                        }
                        // It is only due since an attempt was cut short, which hasn't got this far.
                        Found::Own(_) if is_same_version(earlier, Some(&item)) && item.kind != ItemKind::Folder => {
                            continue;
                        }
                        Found::Own(own) => {
                            work.displaced.push(Displaced::new(own, earlier.cloned(), &self.laid.parcel))
                        }
                        Found::Nothing => {}
                    }
                }
                // Its owner and mode may be a service's by now.
                Some(Entry::Folder) if is_same_version(earlier, Some(&item)) => continue,
                Some(Entry::Folder) | None => {}
            }
            work.items.push(item);
        }
        Ok(work)
    }

    /// Those of `items` that are still as they were laid, with what is in a folder before that, and the files that a
    /// service has changed.
    pub async fn split_by_change(&self, items: Vec<Item>) -> Result<(Vec<Item>, Vec<Item>)> {
        let (mut untouched, mut changed) = (vec![], vec![]);
        for (item, found) in self.look_up(items).await?.into_iter().rev() {
            match found {
                Some(Entry::Other { .. }) if is_seed(&item) => changed.push(item),
                Some(Entry::Other { modified }) => match self.judge(&item, Some(&item), modified).await? {
                    Found::Laid(laid) => untouched.push(laid),
                    Found::Own(_) => changed.push(item),
                    Found::Nothing => {}
                },
                Some(Entry::Folder) if item.kind == ItemKind::Folder => untouched.push(item),
                Some(Entry::Folder) | None => {}
            }
        }
        Ok((untouched, changed))
    }

    /// Whether no attempt that was cut short has replaced the service's file at `path`, or begun to.
    async fn is_as_before_attempts(&self, path: &Path) -> Result<bool> {
        if !self.laid.is_unsure_of(path) {
            return Ok(true);
        }
        // Moving it aside comes first.
        match self.laid.displaced.iter().rfind(|one| one.item.path == path) {
            Some(one) => Ok(self.window.entry(&one.aside).await?.is_none()),
            None => Ok(false),
        }
    }

    async fn look_up(&self, items: Vec<Item>) -> Result<Vec<(Item, Option<Entry>)>> {
        // From the top, since the engine fails a path that leads through a file.
        let paths = BTreeSet::from_iter(items.iter().flat_map(|item| item.path.ancestors()).map(Path::to_owned));
        let mut found: BTreeMap<PathBuf, Entry> = BTreeMap::new();
        for path in paths {
            let is_in_folder = path.parent().is_none_or(|folder| matches!(found.get(folder), Some(Entry::Folder)));
            if is_in_folder && let Some(entry) = self.window.entry(&path).await? {
                found.insert(path, entry);
            }
        }
        Ok(items.into_iter().map(|item| (item.clone(), found.remove(&item.path))).collect())
    }

    /// Whose the file at the path of `wanted` is. It was `modified` then, and `earlier` was laid there last.
    async fn judge(&self, wanted: &Item, earlier: Option<&Item>, modified: Timestamp) -> Result<Found> {
        // The version that an attempt has brought may have the same time.
        let is_sure = !self.laid.is_unsure_of(&wanted.path);
        if let Some(earlier) = earlier.filter(|earlier| is_sure && earlier.has_time(modified)) {
            return Ok(Found::Laid(earlier.clone()));
        }
        let file = self.window.read(&wanted.path).await?.pop();
        let Some((kind, file)) = file.as_ref().and_then(|file| Some((kind_of(file)?, file))) else {
            return Ok(Found::Nothing);
        };
        let number = |field: std::io::Result<u64>| field.ok().and_then(|it| it.try_into().ok()).unwrap_or_default();
        let mut found = wanted.clone();
        found.kind = kind;
        found.mode = file.header.mode().unwrap_or(wanted.mode);
        (found.uid, found.gid) = (number(file.header.uid()), number(file.header.gid()));
        // Should it come back, it must not pass for the file that it was made from.
        found.modified = Timestamp::now();
        let is_laid = found.kind == wanted.kind || self.was_laid(&wanted.path, &found.kind);
        Ok(if is_laid { Found::Laid(found) } else { Found::Own(found) })
    }

    fn is_returning(&self, item: &Item) -> bool {
        self.laid.displaced.iter().any(|one| one.item == *item)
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
pub(super) fn kind_of(file: &File) -> Option<ItemKind> {
    match file.header.entry_type() {
        tar::EntryType::Directory => Some(ItemKind::Folder),
        tar::EntryType::Symlink => file.link.clone().map(ItemKind::Link),
        tar::EntryType::Regular => Some(ItemKind::File(text::sha256(&file.content))),
        _ => None,
    }
}

//! What becomes of each file of a mirror when other versions are laid there.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::code::{self, Access, Item, ItemKind, Parcel};
use crate::model::Map;
use crate::{files, text};

/// The items of each parcel, by its name.
pub(super) type Laid = Map<Vec<Item>>;

pub(super) type Left = BTreeMap<PathBuf, Item>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    /// It is right, or as a service has left the version that is still wanted.
    Stays,
    /// It is a service's data, which the new version doesn't replace.
    Prevails,
    Replaced,
    /// It is a service's, and must make way.
    Displaced,
}

/// The way from one content of a mirror to another. Paths begin at its root.
pub(super) struct Laying<'a> {
    before: BTreeMap<PathBuf, &'a Item>,
    pub after: BTreeMap<PathBuf, &'a Item>,
    /// What the files were made from that a service had changed when they were no longer wanted.
    pub left: Left,
    /// The parcels that are a service's once it has written to them.
    own: BTreeSet<&'a Path>,
    /// The folders that are bound writable.
    written: Vec<&'a Path>,
}

impl<'a> Laying<'a> {
    /// Where parcels overlap in `after`, those that the command has `brought` count.
    pub fn new(before: &'a Laid, after: &'a Laid, left: Left, brought: &[&'a Parcel]) -> Self {
        let placed = |(name, items): (&'a String, &'a Vec<Item>)| {
            items.iter().map(move |item| (files::join(Path::new(name), &item.path), item))
        };
        let (new, old): (Vec<_>, Vec<_>) =
            after.iter().partition(|(name, _)| brought.iter().any(|it| it.name == **name));
        Self {
            before: before.iter().flat_map(placed).collect(),
            after: old.into_iter().chain(new).flat_map(placed).collect(),
            left,
            own: brought.iter().filter(|it| it.access == Access::Own).map(|it| Path::new(&it.name)).collect(),
            written: brought.iter().filter(|it| it.access != Access::Read).map(|it| Path::new(&it.name)).collect(),
        }
    }

    /// Whether it only seeds a writable folder. A database may have rows in a journal, which fits no other version.
    fn is_seed(&self, path: &Path) -> bool {
        code::is_data(path) && self.written.iter().any(|folder| path != *folder && path.starts_with(folder))
    }

    /// The seeds that have another version than before, and stay as they are.
    pub fn unsent(&self, root: &Path) -> impl Iterator<Item = &PathBuf> {
        self.after.keys().filter(move |path| self.is_seed(path) && self.fate(root, path) == Fate::Prevails)
    }

    /// What is no longer wanted, with what is in a folder before that.
    pub fn gone(&self) -> impl Iterator<Item = (&PathBuf, &Item)> {
        let gone = self.before.iter().rev().filter(|(path, _)| !self.after.contains_key(*path) && !self.is_seed(path));
        gone.map(|(path, item)| (path, *item))
    }

    /// The files that come, go or get another version.
    pub fn changed(&self, root: &Path) -> impl Iterator<Item = &PathBuf> {
        let is_new = |path: &Path, item: &Item| self.before.get(path).is_none_or(|it| it.version() != item.version());
        let new = self.after.iter().map(|(path, item)| (path, *item)).filter(move |(path, item)| {
            is_new(path, item) && matches!(self.fate(root, path), Fate::Replaced | Fate::Displaced)
        });
        new.chain(self.gone()).filter(|(_, item)| item.kind != ItemKind::Folder).map(|(path, _)| path)
    }

    /// The files that were given another version, and hold something else by now. Each comes with that version, and
    /// with whether it has the earlier one's content again.
    pub fn overwritten(&self, root: &Path) -> Vec<(&PathBuf, &Item, bool)> {
        let replaced = self.after.iter().filter_map(|(path, item)| Some((path, *item, *self.before.get(path)?)));
        let replaced = replaced
            .filter(|(path, item, earlier)| item.hash().is_some() && item.kind != earlier.kind && !self.is_seed(path));
        let differing =
            replaced.filter(|(path, item, _)| root.join(path).is_file() && !has_content_of(&root.join(path), item));
        differing.map(|(path, item, earlier)| (path, item, has_content_of(&root.join(path), earlier))).collect()
    }

    /// Whether `path` under `root` is one of the two versions, and nothing that a service has written.
    pub fn is_as_laid(&self, root: &Path, path: &Path) -> bool {
        let place = root.join(path);
        let is_it = |item: &&Item| holds(&place, item) && !place.read_dir().is_ok_and(|mut it| it.next().is_some());
        self.before.get(path).is_some_and(is_it) || self.after.get(path).is_some_and(is_it)
    }

    /// That of `path` under `root`. One that isn't wanted stays.
    pub fn fate(&self, root: &Path, path: &Path) -> Fate {
        let (earlier, place) = (self.before.get(path).copied().or(self.left.get(path)), root.join(path));
        let Some(item) = self.after.get(path) else { return Fate::Stays };
        if place.symlink_metadata().is_err() {
            return Fate::Replaced;
        }
        // A folder's files need the folder, whatever a service has put in its place.
        let is_usable = item.kind != ItemKind::Folder || place.is_dir();
        if (is_usable && earlier.is_some_and(|earlier| earlier.version() == item.version())) || holds(&place, item) {
            return Fate::Stays;
        }
        let is_as_laid = earlier.is_some_and(|earlier| holds(&place, earlier)) && !place.is_dir();
        match self.own.contains(path) {
            // The caller has no such path, and only asks that there is one.
            true if item.kind == ItemKind::Folder => Fate::Prevails,
            true if code::is_data(path) && place.is_file() => Fate::Prevails,
            false if self.is_seed(path) && place.is_file() => Fate::Prevails,
            _ if is_as_laid || has_content_of(&place, item) => Fate::Replaced,
            true if place.is_file() => Fate::Prevails,
            _ => Fate::Displaced,
        }
    }

    /// Gives `draft` what services have written at or below `path` in `live`, as far as that would stay.
    pub fn carry_writes(&self, live: &Path, draft: &Path, path: &Path, skipped: &BTreeSet<&Path>) -> io::Result<()> {
        let (from, to) = (live.join(path), draft.join(path));
        let Ok(found) = from.symlink_metadata() else { return Ok(()) };
        let gone = self.before.get(path).filter(|_| !self.after.contains_key(path));
        if !matches!(self.fate(live, path), Fate::Stays | Fate::Prevails) || code::is_cache(path) {
            return Ok(());
        }
        if found.is_dir() {
            fs::create_dir_all(&to)?;
            for entry in from.read_dir()? {
                let inside = path.join(entry?.file_name());
                if !skipped.contains(inside.as_path()) {
                    self.carry_writes(live, draft, &inside, skipped)?;
                }
            }
            // It goes only if it is empty.
            let _ = gone.map(|_| fs::remove_dir(&to));
            return Ok(());
        }
        let is_drafted = to.symlink_metadata().is_ok();
        if gone.or(self.after.get(path).filter(|_| is_drafted)).is_some_and(|item| holds(&from, item)) {
            return Ok(());
        }
        files::remove(&to).map_err(io::Error::other)?;
        if found.is_symlink() {
            return symlink(fs::read_link(&from)?, &to);
        }
        // Data may be large. Any other file is copied, since a link would change the time by which edits are told.
        let is_data = code::is_data(path) || self.own.iter().any(|own| path.starts_with(own));
        if is_data || !found.is_file() { fs::hard_link(&from, &to) } else { fs::copy(&from, &to).map(drop) }
    }
}

fn has_content_of(path: &Path, item: &Item) -> bool {
    let Ok(found) = path.symlink_metadata() else { return false };
    match &item.kind {
        ItemKind::Folder => found.is_dir(),
        ItemKind::Link(target) => fs::read_link(path).is_ok_and(|found| found == *target),
        ItemKind::File(hash) => found.is_file() && fs::read(path).is_ok_and(|content| text::sha256(content) == *hash),
    }
}

/// Whether `path` is as `item` was laid.
pub(super) fn holds(path: &Path, item: &Item) -> bool {
    let has_mode = |found: fs::Metadata| (found.permissions().mode() ^ item.mode) & Item::TELLING_BITS == 0;
    has_content_of(path, item) && (item.hash().is_none() || path.metadata().is_ok_and(has_mode))
}

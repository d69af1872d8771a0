//! Writes a mirror's files, and moves those of services out of the way and back.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Mirror;
use super::laying::{Fate, Laid, Laying, holds};
use super::writers::Writers;
use crate::code::{Item, ItemKind, displaced_warning};
use crate::engine::server::shipment::STACK;
use crate::event::Reporter;
use crate::files::Scratch;
use crate::state::format::encode;
use crate::{Error, Result, files, locked, text};

/// Content and drafts that are younger may be those of a command that is under way.
const GRACE: Duration = Duration::from_secs(3600);

/// How much was laid of the files that others are to replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Whole,
    Partial,
}

impl Mirror {
    pub(super) fn undo(&self, own: &Laid, earlier: &Laid, progress: Progress, reporter: &Reporter) -> Result<()> {
        let displaced = std::mem::take(&mut *locked(&self.displaced));
        // What services have written comes back even if the rest can't.
        let laid = self.lay_in_place(own, earlier, progress, reporter);
        let mut laying = self.laying(own, earlier)?;
        // Of several that one path has had, the first belongs with the earlier files.
        for (place, aside) in displaced.into_iter().rev().filter(|(_, aside)| aside.symlink_metadata().is_ok()) {
            let path = place.strip_prefix(self.live()).unwrap_or(&place);
            if place.symlink_metadata().is_ok() && !laying.is_as_laid(&self.live(), path) {
                self.displace(&place, reporter)?;
            }
            files::remove(&place)?;
            fs::create_dir_all(place.parent().unwrap_or(&place))
                .and_then(|()| fs::rename(&aside, &place))
                .map_err(|cause| Error::io("move back", &aside, &cause))?;
            reporter.note(format!("{} is back in its place", aside.display()));
            if laying.left.remove(path).is_some() {
                files::replace(&self.dir.join("left"), &encode(&laying.left)?, true)?;
            }
        }
        laid
    }

    pub(super) fn lay_in_place(
        &self,
        before: &Laid,
        after: &Laid,
        progress: Progress,
        reporter: &Reporter,
    ) -> Result<()> {
        let folder = self.live().join(STACK);
        files::create_private_dir(&self.dir)?;
        fs::create_dir_all(&folder).map_err(|cause| Error::io("create", &folder, &cause))?;
        let laying = self.laying(before, after)?;
        self.lay(&self.live(), &laying, progress, reporter)?;
        let mut left = laying.left.clone();
        left.extend(
            laying.gone().filter(|(_, item)| item.hash().is_some()).map(|(path, item)| (path.clone(), item.clone())),
        );
        left.retain(|path, _| !laying.after.contains_key(path) && self.live().join(path).is_file());
        if left != laying.left {
            files::replace(&self.dir.join("left"), &encode(&left)?, true)?;
        }
        files::replace(&self.dir.join("laid"), &encode(after)?, true)?;
        let way_back = self.way_back()?.unwrap_or_default();
        let needed = [before, after].into_iter().chain(way_back.all()).flat_map(Laid::values);
        self.tidy(needed.flatten().filter_map(Item::hash).collect());
        Ok(())
    }

    pub(super) fn lay(&self, root: &Path, laying: &Laying<'_>, progress: Progress, reporter: &Reporter) -> Result<()> {
        let writers = Writers::default();
        for (path, item) in laying.gone() {
            let place = root.join(path);
            // A folder goes only if it is empty.
            match item.kind {
                ItemKind::Folder => drop(fs::remove_dir(place)),
                _ if holds(&place, item) => {
                    self.spare_if_open(&place, &writers, reporter)?;
                    files::remove(&place)?;
                }
                _ => {}
            }
        }
        for (path, item) in &laying.after {
            let place = root.join(path);
            match laying.fate(root, path) {
                Fate::Stays | Fate::Prevails => continue,
                // The attempt hasn't got as far as this file.
                Fate::Displaced if progress == Progress::Partial => continue,
                Fate::Displaced => self.displace(&place, reporter)?,
                Fate::Replaced => self.spare_if_open(&place, &writers, reporter)?,
            }
            self.write(&place, item).map_err(|error| error.context("can't put the stack's files on the server"))?;
        }
        Ok(())
    }

    fn displace(&self, path: &Path, reporter: &Reporter) -> Result<()> {
        let aside = self.move_aside(path)?;
        reporter.warn(displaced_warning(path.file_name().unwrap_or_default().display(), aside.display()));
        Ok(())
    }

    /// What a process goes on to write to a file that has lost its name would be lost.
    pub(super) fn spare_if_open(&self, path: &Path, writers: &Writers, reporter: &Reporter) -> Result<()> {
        if writers.has(path) {
            reporter.warn(open_file_warning(path, &self.move_aside(path)?));
        }
        Ok(())
    }

    fn move_aside(&self, path: &Path) -> Result<PathBuf> {
        let name = path.file_name().unwrap_or_default().display();
        let aside = self.dir.join("displaced").join(format!("{}-{name}", text::random_id()));
        files::create_private_dir(&self.dir.join("displaced"))?;
        fs::rename(path, &aside).map_err(|cause| Error::io("move", path, &cause))?;
        locked(&self.displaced).push((path.to_owned(), aside.clone()));
        Ok(aside)
    }

    pub(super) fn write(&self, path: &Path, item: &Item) -> Result<()> {
        let failed = |cause| Error::io("write", path, &cause);
        fs::create_dir_all(path.parent().unwrap_or(path)).map_err(failed)?;
        // By renaming, so that a program which runs keeps its file.
        let draft = Scratch(path.with_file_name(format!(".draft-{}", text::random_id())));
        match &item.kind {
            ItemKind::Folder => return files::remove(path).and_then(|()| fs::create_dir(path).map_err(failed)),
            ItemKind::Link(target) => symlink(target, &draft.0).map_err(failed)?,
            ItemKind::File(hash) => {
                let content = files::read(&self.content(hash))?.filter(|content| text::sha256(content) == *hash);
                let Some(content) = content else {
                    files::remove(&self.content(hash))?;
                    return Err(Error::failed(format!("the copy of {} is damaged", path.display()))
                        .with_hint("run the command again"));
                };
                files::replace_with_mode(&draft.0, &content, false, item.mode | 0o400)?;
            }
        }
        fs::rename(&draft.0, path).map_err(failed)
    }

    fn tidy(&self, needed: BTreeSet<&str>) {
        let entries =
            ["content", "drafts"].into_iter().flat_map(|name| self.dir.join(name).read_dir()).flatten().flatten();
        for entry in entries.filter(|entry| !entry.file_name().to_str().is_some_and(|name| needed.contains(name))) {
            let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > GRACE) && entry.path() != self.draft.0 {
                let _ = files::remove(&entry.path());
            }
        }
    }
}

fn open_file_warning(path: &Path, aside: &Path) -> Error {
    let (name, aside) = (path.file_name().unwrap_or_default().display(), aside.display());
    Error::failed(format!("a process on the server has {name} open for writing; that is kept in {aside} there"))
        .with_hint("keep a service's data in a volume, or in a file that git doesn't track")
}

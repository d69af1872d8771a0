//! Takes what a unit wrote among its copies to where it would have gone without them.

use std::collections::BTreeSet;
use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use octo_core::code::is_cache;
use octo_core::{Error, Result, files, text};

use super::build::make_folder_like;
use super::{Entry, Ledger, View, Way, key_of};
use crate::sys::user::act_as;

/// What a unit has done among its copies. All paths are real ones.
#[derive(Default)]
struct Writes {
    /// The folders that it made, those above first.
    folders: Vec<(PathBuf, Metadata)>,
    /// The files and links that it made or changed.
    files: Vec<(PathBuf, Metadata)>,
    /// The files that it renamed, though only our link to each has moved: from where, and to where.
    renames: Vec<(PathBuf, PathBuf)>,
}

impl View {
    /// Once no process of the unit is left: saves what it wrote, and removes the copies.
    pub fn leave(&self) -> Result<()> {
        if !self.dir.exists() {
            return Ok(());
        }
        if let Some(ledger) = self.ledger()? {
            self.write_back(&ledger).map_err(|cause| Error::io("save what was written in", &self.dir, &cause))?;
        }
        files::remove(&self.ledger_file())?;
        files::remove(&self.root())?;
        // One by one, as the user's own folder is behind each for whoever shares the unit's mounts.
        (0..).map(|index| self.uncovered(index)).take_while(|empty| fs::remove_dir(empty).is_ok()).for_each(drop);
        let _ = fs::remove_dir(&self.dir);
        Ok(())
    }

    fn write_back(&self, ledger: &Ledger) -> io::Result<()> {
        let mut writes = Writes::default();
        self.survey(ledger, "/".as_ref(), &mut writes)?;
        // Another replica may have replaced the same file meanwhile. The later write wins, and neither is lost.
        let built = self.ledger_file().metadata()?.modified()?;
        for (path, own) in
            writes.files.iter().filter(|(path, _)| ledger.entries.get(&key_of(path)) == Some(&Entry::Link))
        {
            let was_replaced = |real: Metadata| {
                real.is_file()
                    && real.created().is_ok_and(|it| it > built)
                    && real.modified().ok() <= own.modified().ok()
            };
            if path.symlink_metadata().is_ok_and(was_replaced) {
                fs::copy(path, self.place_aside(path)?)?;
            }
        }
        // As its user, so that no link of that user's leads a write to where only root may go.
        act_as(ledger.account.as_ref(), || self.replay(ledger, &mut writes))?;
        fs::set_permissions(&self.dir, Permissions::from_mode(0o700))?;
        writes.files.iter().try_for_each(|(path, found)| transfer(&self.copy_of(path), found, &self.place_aside(path)?))
    }

    fn survey(&self, ledger: &Ledger, path: &Path, writes: &mut Writes) -> io::Result<()> {
        let copy = self.copy_of(path);
        let found = copy.symlink_metadata()?;
        let built = ledger.entries.get(&key_of(path));
        if is_cache(path) {
            return Ok(());
        }
        if found.is_dir() {
            if !nix::unistd::geteuid().is_root() {
                // Nothing can be taken out of a folder that is closed to writing.
                fs::set_permissions(&copy, Permissions::from_mode(found.mode() | 0o700))?;
            }
            writes.folders.extend(built.is_none().then(|| (path.to_owned(), found)));
            return self.inside(path)?.iter().try_for_each(|inside| self.survey(ledger, inside, writes));
        }
        match self.linked_by(ledger, path) {
            Some(real) if real == path => {}
            Some(real) if self.linked_by(ledger, &real).as_ref() != Some(&real) => {
                writes.renames.push((real, path.into()))
            }
            _ if built == Some(&Entry::of(&found)) || !(found.is_file() || found.is_symlink()) => {}
            _ => writes.files.push((path.to_owned(), found)),
        }
        Ok(())
    }

    /// If the copy of `path` leads where one of our links did: the real path of that.
    fn linked_by(&self, ledger: &Ledger, path: &Path) -> Option<PathBuf> {
        let target = fs::read_link(self.copy_of(path)).ok()?;
        let uncover =
            |(index, root): (usize, &PathBuf)| Some(root.join(target.strip_prefix(self.uncovered(index)).ok()?));
        let real =
            if ledger.way == Way::Mounted { ledger.copied.iter().enumerate().find_map(uncover)? } else { target };
        (ledger.entries.get(&key_of(&real)) == Some(&Entry::Link)).then_some(real)
    }

    /// Does the same to the real folders, and leaves in `writes` what can't go there.
    fn replay(&self, ledger: &Ledger, writes: &mut Writes) {
        let is_free = |path: &Path| path.symlink_metadata().is_err();
        for (folder, found) in writes.folders.iter().filter(|(folder, _)| is_free(folder)) {
            let _ = make_folder_like(folder, Some(found));
        }
        // Rotated logs each take the name that the next has given up.
        let is_given_up = |to: &PathBuf, renames: &[(PathBuf, PathBuf)]| {
            ledger.entries.get(&key_of(to)) == Some(&Entry::Link) && renames.iter().all(|(from, _)| from != to)
        };
        let rename = |(from, to): &(PathBuf, PathBuf), all: &[_]| {
            (is_free(to) || is_given_up(to, all)) && fs::rename(from, to).is_ok()
        };
        while let Some(done) = writes.renames.iter().position(|one| rename(one, &writes.renames)) {
            writes.renames.remove(done);
        }
        let still_needed = BTreeSet::from_iter(writes.renames.iter().map(|(from, _)| from));
        let belongs_there = |path: &PathBuf, found: &Metadata| match ledger.entries.get(&key_of(path)) {
            // It has replaced that file, unless someone else has done so later.
            Some(Entry::Link) => {
                let is_older = |real: Metadata| !real.is_dir() && real.modified().ok() <= found.modified().ok();
                !still_needed.contains(path) && path.symlink_metadata().map_or(true, is_older)
            }
            // The user's file is another version, and is never rewritten.
            Some(Entry::Copy { .. } | Entry::Folder) => false,
            None => is_free(path),
        };
        writes.files.retain(|(path, found)| {
            !(belongs_there(path, found) && transfer(&self.copy_of(path), found, path).is_ok())
        });
    }

    /// A new name in `written` for a version of `path`.
    fn place_aside(&self, path: &Path) -> io::Result<PathBuf> {
        let aside = self.written.join(path.strip_prefix("/").unwrap_or(path));
        files::create_private_dir(aside.parent().unwrap_or(&self.written)).map_err(io::Error::other)?;
        let mut names = (0..).map(|n| if n == 0 { aside.clone() } else { aside.with_added_extension(n.to_string()) });
        Ok(names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default())
    }
}

/// Moves a file or link, also to another file system. `to` is replaced whole or not at all.
fn transfer(from: &Path, found: &Metadata, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => {}
        other => return other,
    }
    let draft = to.with_file_name(format!(".draft-{}", text::random_id()));
    let copy = || {
        if found.is_symlink() {
            symlink(fs::read_link(from)?, &draft)?;
        } else {
            fs::copy(from, &draft)?;
            fs::File::open(&draft)?.sync_data()?;
        }
        let _ = lchown(&draft, Some(found.uid()), Some(found.gid()));
        fs::rename(&draft, to)
    };
    copy().inspect_err(|_| drop(fs::remove_file(&draft)))?;
    fs::remove_file(from)
}

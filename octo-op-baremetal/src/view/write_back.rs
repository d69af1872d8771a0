//! Takes what a unit wrote among its copies to where it would have gone without them.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use octo_core::code::Stamp;
use octo_core::{Error, Result, files, text};

use super::build::make_folder_like;
use super::{Entry, Ledger, View, key_of};

impl View {
    /// Once no process of the unit is left: saves what it wrote, and removes the copies.
    pub fn leave(&self) -> Result<()> {
        if !self.dir.exists() {
            return Ok(());
        }
        if let Some(ledger) = self.ledger() {
            let closed = fs::set_permissions(&self.dir, Permissions::from_mode(0o700));
            let saved = closed.and_then(|()| self.write_back(&ledger, "/".as_ref()));
            saved.map_err(|cause| Error::io("save what was written in", &self.dir, &cause))?;
        }
        files::remove(&self.ledger_file())?;
        files::remove(&self.root())?;
        // One by one, as the user's own folder is behind each for whoever shares the unit's mounts.
        (0..).map(|index| self.uncovered(index)).take_while(|empty| fs::remove_dir(empty).is_ok()).for_each(drop);
        let _ = fs::remove_dir(&self.dir);
        Ok(())
    }

    fn write_back(&self, ledger: &Ledger, path: &Path) -> io::Result<()> {
        let copy = self.copy_of(path);
        let found = copy.symlink_metadata()?;
        let built = ledger.entries.get(&key_of(path));
        let is_free = path.symlink_metadata().is_err();
        if found.is_dir() {
            if built.is_none() && is_free {
                // If this fails, so does moving its files there, and those are set aside.
                let _ = make_folder_like(path, Some(&found));
            }
            return self.inside(path)?.iter().try_for_each(|inside| self.write_back(ledger, inside));
        }
        let belongs_there = match built {
            Some(Entry::Copy(stamp) | Entry::Link(stamp)) if *stamp == Stamp::of(&found) => return Ok(()),
            _ if !found.is_file() && !found.is_symlink() => return Ok(()),
            // It has replaced that file.
            Some(Entry::Link(_)) => !path.is_dir(),
            // The user's file is another version, and is never rewritten.
            Some(Entry::Copy(_) | Entry::Folder) => false,
            None => is_free,
        };
        if belongs_there && transfer(&copy, &found, path).is_ok() {
            return Ok(());
        }
        let aside = self.written.join(path.strip_prefix("/").unwrap_or(path));
        files::create_private_dir(aside.parent().unwrap_or(&self.written)).map_err(io::Error::other)?;
        let mut names = (0..).map(|n| if n == 0 { aside.clone() } else { aside.with_added_extension(n.to_string()) });
        transfer(&copy, &found, &names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default())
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

//! Lends programs and files of the owner-only cache to a service that runs as another user.
//!
//! Opening the cache instead would show it to every user, and can't work where it lies in root's home folder.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use octo_core::{Error, Result, files, text};

use crate::program::Program;

const SHA256_DIGITS: usize = 64;

/// The entries of the cache that one group needs, and the folder where it gets them.
pub struct Loan {
    /// The cache's path, with a slash at its end.
    cache: String,
    folder: PathBuf,
    group: u32,
    /// Each is `programs/SHA256` or `files/SHA256`.
    entries: BTreeSet<String>,
}

impl Loan {
    /// A loan of nothing yet, into the folder of `group` within `loans`.
    pub fn new(cache: &Path, loans: &Path, group: u32) -> Self {
        let (cache, folder) = (format!("{}/", cache.display()), loans.join(group.to_string()));
        Self { cache, folder, group, entries: BTreeSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Takes in the entries that `text` names, and gives it with their lent paths.
    pub fn redirect(&mut self, text: &str) -> String {
        let mut parts = text.split(&self.cache);
        let mut redirected = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            match entry_at(part) {
                Some(entry) => {
                    self.entries.insert(entry.to_owned());
                    redirected += &format!("{}/{part}", self.folder.display());
                }
                None => redirected += &format!("{}{part}", self.cache),
            }
        }
        redirected
    }

    pub fn redirect_program(&mut self, program: &mut Program) {
        for text in program.argv.iter_mut().chain(program.env.values_mut()) {
            *text = self.redirect(text);
        }
        if let Some(dir) = program.dir.to_str() {
            program.dir = self.redirect(dir).into();
        }
    }

    /// Puts each entry in its place, whole or not at all. The group can read it, and can't change it.
    pub fn grant(&self) -> Result<()> {
        for entry in &self.entries {
            let (from, to) = (Path::new(&self.cache).join(entry), self.folder.join(entry));
            if to.exists() {
                continue;
            }
            let kind = to.parent().unwrap_or(&self.folder);
            files::create_private_dir(kind)?;
            let draft = kind.join(format!(".draft-{}", text::random_id()));
            let lend = || {
                chown(&self.folder, None, Some(self.group))?;
                fs::set_permissions(&self.folder, Permissions::from_mode(0o750))?;
                fs::set_permissions(kind, Permissions::from_mode(0o755))?;
                mirror(&from, &draft)?;
                // Another replica may have been quicker.
                fs::rename(&draft, &to).or_else(|cause| if to.exists() { Ok(()) } else { Err(cause) })
            };
            let lent = lend().map_err(|cause| Error::io("copy", &from, &cause));
            files::remove(&draft).and(lent)?;
        }
        Ok(())
    }
}

/// The entry with which a path within the cache begins.
fn entry_at(path: &str) -> Option<&str> {
    let kind = ["programs/", "files/"].into_iter().find(|kind| path.starts_with(kind))?;
    let entry = path.get(..kind.len() + SHA256_DIGITS)?;
    entry.bytes().skip(kind.len()).all(|digit| digit.is_ascii_hexdigit()).then_some(entry)
}

/// Repeats a tree with modes that let anyone read it. Files that have those already are linked, to save space.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    if found.is_symlink() {
        return symlink(fs::read_link(from)?, to);
    }
    let mode = if found.is_dir() || found.mode() & 0o111 != 0 { 0o755 } else { 0o644 };
    if found.is_dir() {
        fs::create_dir(to)?;
        for child in fs::read_dir(from)? {
            let name = child?.file_name();
            mirror(&from.join(&name), &to.join(&name))?;
        }
    } else if found.mode() & 0o777 != mode || fs::hard_link(from, to).is_err() {
        fs::copy(from, to)?;
        fs::File::open(to)?.sync_data()?;
    }
    fs::set_permissions(to, Permissions::from_mode(mode))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_entries_of_the_cache_are_redirected() {
        let mut loan = Loan::new("/cache".as_ref(), "/loans".as_ref(), 7);
        let sum = text::sha256("content");
        let climbing = format!("/cache/files/{}etc/", "../".repeat(20));
        for other in ["", "/cache/", "/cache/refs/x", "/cache/files/é", &climbing, &format!("/cached/files/{sum}")] {
            assert_eq!(loan.redirect(other), other);
        }
        assert!(loan.is_empty());
        assert_eq!(
            loan.redirect(&format!("/cache/programs/{sum}/web --config=/cache/files/{sum}/web.conf")),
            format!("/loans/7/programs/{sum}/web --config=/loans/7/files/{sum}/web.conf")
        );
        assert_eq!(loan.entries, [format!("files/{sum}"), format!("programs/{sum}")].into());
    }
}

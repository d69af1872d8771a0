//! A build's files: which they are, and whether they have changed.

use std::fmt::Write;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use octo_core::dockerignore::Ignore;
use octo_core::model::Build;
use octo_core::{Error, Result, Timestamp};
use sha2::{Digest, Sha256};

#[derive(Default)]
pub(super) struct Context {
    pub root: PathBuf,
    /// In order of name, with each folder before its content.
    pub entries: Vec<Entry>,
    /// `None` if it is inline.
    pub dockerfile: Option<PathBuf>,
    pub instructions: Vec<u8>,
    /// Folders that can't be listed, such as a database's data that a container owns.
    pub unreadable: Vec<PathBuf>,
}

pub(super) struct Entry {
    /// Relative to the root.
    pub path: PathBuf,
    pub found: Metadata,
    /// A folder that is ignored, but for something in it.
    is_ignored: bool,
}

/// Whether the engine fetches this context itself, as from a URL or a git repository.
pub(super) fn is_remote(context: &str) -> bool {
    !Path::new(context).is_absolute()
}

fn dockerfile_path(build: &Build) -> PathBuf {
    Path::new(&build.context).join(build.dockerfile.as_deref().unwrap_or("Dockerfile"))
}

/// The text of a build's Dockerfile.
pub(super) fn instructions(build: &Build) -> Result<Vec<u8>> {
    let path = dockerfile_path(build);
    match &build.dockerfile_inline {
        Some(text) => Ok(text.clone().into_bytes()),
        None => fs::read(&path).map_err(|cause| unreadable(&path, &cause)),
    }
}

fn unreadable(path: &Path, cause: &io::Error) -> Error {
    Error::config(format!("can't read {}: {cause}", path.display()))
        .with_hint("check `build.context`, `build.dockerfile` and `build.additional_contexts`")
}

/// When a file was last written, renamed or given other permissions. Unlike its own time, this can't be set.
pub(super) fn changed_at(found: &Metadata) -> Timestamp {
    Timestamp::new(found.ctime(), found.ctime_nsec() as i32).unwrap_or(Timestamp::MAX)
}

impl Context {
    pub fn of_build(build: &Build) -> Result<Self> {
        let path = dockerfile_path(build);
        let dockerfile = build.dockerfile_inline.is_none().then_some(path);
        let listed = Self::list(Path::new(&build.context), &Ignore::files_of(build))?;
        Ok(Self { dockerfile, instructions: instructions(build)?, ..listed })
    }

    /// One of `additional_contexts`.
    pub fn of_folder(root: &Path) -> Result<Self> {
        Self::list(root, &[root.join(".dockerignore")])
    }

    /// A folder that can't be listed, and isn't ignored.
    pub fn first_unreadable(&self) -> Option<PathBuf> {
        let closed = self.entries.iter().find(|entry| self.unreadable.contains(&entry.path))?;
        Some(self.root.join(&closed.path))
    }

    fn list(root: &Path, rules: &[PathBuf]) -> Result<Self> {
        fs::read_dir(root).map_err(|cause| unreadable(root, &cause))?;
        let ignore = Ignore::read(rules)?;
        let mut context = Self { root: root.to_owned(), ..Self::default() };
        context.walk(Path::new(""), &ignore);
        Ok(context)
    }

    fn walk(&mut self, folder: &Path, ignore: &Ignore) {
        let Ok(entries) = fs::read_dir(self.root.join(folder)) else { return self.unreadable.push(folder.to_owned()) };
        let mut entries: Vec<_> = entries.flatten().collect();
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = folder.join(entry.file_name());
            let Ok(found) = entry.metadata() else { continue };
            let is_ignored = ignore.excludes(&path);
            if found.is_dir() && (!is_ignored || ignore.may_keep_under(&path)) {
                self.entries.push(Entry { path: path.clone(), found, is_ignored });
                let before = self.entries.len();
                self.walk(&path, ignore);
                if is_ignored && self.entries.len() == before {
                    self.entries.pop();
                }
            } else if !is_ignored && (found.is_file() || found.is_symlink()) {
                self.entries.push(Entry { path, found, is_ignored });
            }
        }
    }

    /// Changes whenever a file does. It reads no content: a needless build only costs a look into the engine's cache.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new_with_prefix(&self.instructions);
        let mut line = String::new();
        for Entry { path, found, .. } in self.entries.iter().filter(|entry| !entry.is_ignored) {
            let stamp = (!found.is_dir()).then(|| (found.len(), found.ctime(), found.ctime_nsec()));
            line.clear();
            let _ = write!(line, "\0{path:?} {} {stamp:?}", found.mode());
            hash.update(&line);
        }
        hex::encode(hash.finalize())
    }

    /// When something in it last changed. Folders count, as nothing else tells of a deleted file.
    pub fn last_change(&self) -> Option<Timestamp> {
        let outer = self.dockerfile.iter().chain([&self.root]).flat_map(fs::metadata).map(|found| changed_at(&found));
        self.entries.iter().filter(|entry| !entry.is_ignored).map(|entry| changed_at(&entry.found)).chain(outer).max()
    }
}

//! A stack's folder, which may be moved, replaced, or reached through a link that comes to lead elsewhere.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::CodeStore;
use crate::files;
use crate::model::record;

record! {
    /// One folder, whatever it is called later.
    pub struct Folder {
        /// As the user named it.
        named: PathBuf,
        /// With all links followed.
        path: PathBuf,
        /// Its inode and the time of its creation, where the file system keeps that.
        id: Option<String>,
    }
}

impl Folder {
    pub(crate) fn at(named: &Path) -> Self {
        Self { named: named.to_owned(), path: files::real_path(named), id: id_of(named) }
    }

    /// Where it is now. If it is gone, a folder that has taken its path stands for it.
    pub fn locate(&self, store: &CodeStore) -> Option<PathBuf> {
        let is_it = |path: &PathBuf| self.is_at(path);
        let found = Some(self.path.clone()).filter(|path| self.id.is_none() || is_it(path));
        let found = found.or_else(|| store.moved_to(self).filter(is_it)).or_else(|| self.renamed());
        Some(found.map_or_else(|| self.path.clone(), |path| files::real_path(&path))).filter(|path| path.is_dir())
    }

    fn is_at(&self, path: &Path) -> bool {
        self.id.is_some() && id_of(path) == self.id
    }

    /// Where it is, if it or a folder above it has been renamed.
    pub(crate) fn renamed(&self) -> Option<PathBuf> {
        self.path.ancestors().find_map(|renamed| {
            let inside = self.path.strip_prefix(renamed).ok()?;
            let beside = renamed.parent()?.read_dir().ok()?.flatten();
            beside.map(|entry| files::join(&entry.path(), inside)).find(|path| self.is_at(path))
        })
    }

    /// `path`, which was in this folder or elsewhere, now that the folder is at `place`.
    pub fn follow(&self, path: &Path, place: &Path) -> PathBuf {
        path.strip_prefix(&self.path).map_or_else(|_| path.to_owned(), |inside| files::join(place, inside))
    }
}

fn id_of(path: &Path) -> Option<String> {
    let found = path.metadata().ok()?;
    // A deleted folder's inode is soon used again.
    let created = found.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(format!("{}-{}", found.ino(), created.as_nanos()))
}

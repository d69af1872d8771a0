use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::model::record;

record! {
    /// Where a stack comes from.
    pub struct Origin {
        /// Its folder as the user named it, so a link stays a link.
        dir: PathBuf,
        /// The files that were given or found, relative to `dir` if they lie in it. Empty if they aren't known.
        files: BTreeSet<PathBuf>,
    }
}

impl Origin {
    /// The origin of `files`, each of which is absolute or relative to `dir`.
    pub fn new(dir: impl Into<PathBuf>, files: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let dir = dir.into();
        let relative = |file: &Path| file.strip_prefix(&dir).unwrap_or(file).to_owned();
        let files = files.into_iter().map(|file| relative(file.as_ref())).collect();
        Self { dir, files }
    }

    /// Whether `dir` is its folder, by name or through links.
    pub(crate) fn is_in(&self, dir: &Path) -> bool {
        self.dir == dir || self.dir.canonicalize().is_ok_and(|real| dir.canonicalize().is_ok_and(|other| other == real))
    }
}

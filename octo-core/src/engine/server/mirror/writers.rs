//! Which files this login's processes have open for writing, from `/proc`.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// A descriptor's link has this permission if it can write.
const WRITES: u32 = 0o200;

/// By device and inode. It looks once, when it is first asked about a file.
#[derive(Default)]
pub(super) struct Writers(OnceCell<BTreeSet<(u64, u64)>>);

impl Writers {
    pub fn has(&self, path: &Path) -> bool {
        let file = path.symlink_metadata().ok().filter(fs::Metadata::is_file);
        file.is_some_and(|file| self.0.get_or_init(open_for_writing).contains(&(file.dev(), file.ino())))
    }
}

fn open_for_writing() -> BTreeSet<(u64, u64)> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let descriptors = processes.flat_map(|process| process.path().join("fd").read_dir()).flatten().flatten();
    let writing = descriptors.filter(|link| link.metadata().is_ok_and(|link| link.mode() & WRITES != 0));
    writing.flat_map(|link| link.path().metadata()).map(|file| (file.dev(), file.ino())).collect()
}

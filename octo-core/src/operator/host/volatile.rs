//! Storage for what must never reach a disk: it lies in shared memory, and the state holds only a link to it.

use std::fs::{self, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use nix::unistd::geteuid;

use crate::{Error, Result, files, text};

/// A folder whose files never reach a disk.
const MEMORY: &str = "/dev/shm";

/// Points `link` at a new name in memory that nobody can guess, and gives that name.
pub fn link(link: &Path) -> Result<PathBuf> {
    remove(link)?;
    let target = Path::new(MEMORY).join(format!("octocompose-{}{}", text::random_id(), text::random_id()));
    symlink(&target, link).map_err(|cause| Error::io("create", link, &cause))?;
    Ok(target)
}

/// Makes `path` lead to an owner-only file in memory.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    let target = link(path)?;
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&target);
    file.and_then(|mut file| file.write_all(content)).map_err(|cause| Error::io("write", &target, &cause))
}

/// What [`write()`] put there, if it still exists. After a reboot anyone may have taken the name.
pub fn read(path: &Path) -> Option<Vec<u8>> {
    let target = fs::read_link(path).ok()?;
    let mut file = OpenOptions::new().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(target).ok()?;
    let mut content = vec![];
    let ours = file.metadata().ok()?.uid() == geteuid().as_raw();
    (ours && file.read_to_end(&mut content).is_ok()).then_some(content)
}

/// Removes `path`, and what it leads to in memory.
pub fn remove(path: &Path) -> Result<()> {
    if let Some(target) = fs::read_link(path).ok().filter(|target| target.parent() == Some(Path::new(MEMORY))) {
        let _ = files::remove(&target);
    }
    files::remove(path)
}

//! Owner-only files that are replaced whole or not at all.

use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const OWNER_ONLY: u32 = 0o600;

/// `path` from a root that `..` doesn't leave, as in an archive or an image.
#[doc(hidden)]
pub fn within_root(path: &Path) -> PathBuf {
    crate::config::clean(&Path::new("/").join(path)).components().skip(1).collect()
}

/// Creates a folder and its parents, for the owner only.
pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(|cause| Error::io("create", path, &cause))
}

/// Replaces `path` by rename with an owner-only file, creating its folder. A failure leaves the old file.
///
/// With `durable`, the new content also survives a power cut.
pub fn replace(path: &Path, content: &[u8], durable: bool) -> Result<()> {
    replace_with_mode(path, content, durable, OWNER_ONLY)
}

/// As [`replace`], with a file of this mode whatever the umask.
pub(crate) fn replace_with_mode(path: &Path, content: &[u8], durable: bool, mode: u32) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    create_private_dir(folder)?;
    let draft = folder.join(format!(".draft-{}", crate::text::random_id()));
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(OWNER_ONLY).open(&draft)?;
        file.write_all(content)?;
        if mode != OWNER_ONLY {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        if durable {
            file.sync_data()?;
        }
        fs::rename(&draft, path)?;
        if durable { fs::File::open(folder)?.sync_all() } else { Ok(()) }
    };
    write().map_err(|cause| {
        let _ = fs::remove_file(&draft);
        Error::io("write", path, &cause)
    })
}

/// A file's content, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    absent_is_none(fs::read(path)).map_err(|cause| Error::io("read", path, &cause))
}

/// Removes a file, or a folder with all that is in it. One that isn't there is no error.
pub fn remove(path: &Path) -> Result<()> {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    let removed = if is_folder { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    absent_is_none(removed).map(drop).map_err(|cause| Error::io("remove", path, &cause))
}

/// `path` with the links followed in as much of it as exists.
#[doc(hidden)]
pub fn real_path(path: &Path) -> PathBuf {
    let resolve = |above: &Path| Some(join(&above.canonicalize().ok()?, path.strip_prefix(above).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

/// As [`Path::join`], which would add a slash for an empty `inside`, and so no longer name a file.
#[doc(hidden)]
pub fn join(root: &Path, inside: &Path) -> PathBuf {
    if inside.as_os_str().is_empty() { root.to_owned() } else { root.join(inside) }
}

/// The way from the folder `from` to `path`. Both are absolute, and have no `..`.
#[doc(hidden)]
pub fn relative(path: &Path, from: &Path) -> PathBuf {
    let shared = path.components().zip(from.components()).take_while(|(one, other)| one == other).count();
    let up = from.components().skip(shared).map(|_| std::path::Component::ParentDir);
    up.chain(path.components().skip(shared)).collect()
}

/// Makes "no such file" an answer rather than an error.
#[doc(hidden)]
pub fn absent_is_none<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// A folder that is removed when this is dropped.
pub(crate) struct Scratch(pub PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = remove(&self.0);
    }
}

//! Units' secrets and configs, as files of this host.

use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Component, Path, PathBuf};

use nix::unistd::geteuid;

use super::volatile;
use crate::operator::{Context, Layout, UnitFile, UnitSpec};
use crate::{Error, Result, files, text};

/// Writes and removes [the files of units](UnitSpec::files) on a [`Layout::Host`].
///
/// Each unit's are in an owner-only folder. Those of a [volatile](UnitSpec::volatile) unit never reach a disk.
#[derive(Clone, Debug)]
pub struct UnitFiles {
    root: PathBuf,
}

impl UnitFiles {
    /// For an operator without a [layout](crate::operator::Operator::layout) of its own.
    pub fn new(context: &Context) -> Self {
        Self::at(Layout::files_under(&context.state_dir))
    }

    /// For a [`Layout::Host`] whose `files` is `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Writes the unit's files with their modes, unless they are as they should be. Call it before the unit starts.
    pub fn write(&self, unit: &UnitSpec) -> Result<()> {
        self.write_for(unit, &unit.files, None)
    }

    /// As [`UnitFiles::write`], with `wanted` as the unit's files, for the user and group `guest` that it runs as.
    ///
    /// The folder is built where only we can write, and handed over last: its user can't redirect a write.
    #[doc(hidden)]
    pub fn write_for(&self, unit: &UnitSpec, wanted: &[UnitFile], guest: Option<(u32, u32)>) -> Result<()> {
        let folder = self.folder(&unit.identity.name)?;
        let owner = guest.map_or(geteuid().as_raw(), |(uid, _)| uid);
        let is_owned = folder.metadata().is_ok_and(|found| found.uid() == owner);
        if wanted.is_empty() || (is_owned && wanted.iter().all(is_current)) {
            return Ok(());
        }
        files::create_private_dir(&self.root)?;
        volatile::remove(&folder)?;
        let real = if unit.volatile { volatile::link(&folder)? } else { folder.clone() };
        DirBuilder::new().mode(0o700).create(&real).map_err(|cause| Error::io("create", &real, &cause))?;
        for file in wanted {
            let inside = file.path.strip_prefix(&folder).ok();
            let inside = inside.filter(|path| path.components().all(|part| matches!(part, Component::Normal(_))));
            let outside = || Error::failed(format!("{} lies outside {}", file.path.display(), folder.display()));
            write_file(&real, inside.ok_or_else(outside)?, file, guest)
                .map_err(|cause| Error::io("write", &file.path, &cause))?;
        }
        lchown(&real, Some(owner), guest.map(|(_, gid)| gid)).map_err(|cause| Error::io("hand over", &real, &cause))
    }

    /// Removes the files of the unit of this name, if it has any.
    pub fn remove(&self, unit: &str) -> Result<()> {
        volatile::remove(&self.folder(unit)?)
    }

    fn folder(&self, unit: &str) -> Result<PathBuf> {
        if unit.is_empty() || unit.starts_with('.') || unit.contains('/') {
            return Err(Error::usage(format!("`{}` can't be the name of a unit", text::printable(unit))));
        }
        Ok(self.root.join(unit))
    }
}

fn is_current(file: &UnitFile) -> bool {
    let alike = |found: fs::Metadata| {
        found.is_file() && found.len() == file.content.len() as u64 && found.mode() & 0o777 == file.mode & 0o777
    };
    file.path.symlink_metadata().is_ok_and(alike) && fs::read(&file.path).is_ok_and(|found| found == file.content)
}

fn write_file(folder: &Path, inside: &Path, file: &UnitFile, guest: Option<(u32, u32)>) -> io::Result<()> {
    for parent in inside.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
        fs::create_dir_all(folder.join(parent))?;
        fs::set_permissions(folder.join(parent), Permissions::from_mode(0o755))?;
    }
    let mut out = OpenOptions::new().write(true).create_new(true).mode(0o600).open(folder.join(inside))?;
    out.write_all(&file.content)?;
    if geteuid().is_root() {
        let (uid, gid) = guest.unzip();
        fchown(&out, file.uid.or(uid), file.gid.or(gid))?;
    }
    out.set_permissions(Permissions::from_mode(file.mode & 0o777))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit_with(path: PathBuf) -> UnitSpec {
        let file = UnitFile { path, content: b"swordfish".into(), mode: 0o400, ..UnitFile::default() };
        let mut unit = UnitSpec { files: vec![file], ..UnitSpec::default() };
        unit.identity.name = "web".into();
        unit
    }

    #[test]
    fn a_volatile_units_files_lie_in_memory_until_they_are_removed() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("web/secrets/key");
        let files = UnitFiles::at(root.path());
        files.write(&UnitSpec { volatile: true, ..unit_with(path.clone()) }).unwrap();
        let real = path.canonicalize().unwrap();
        let content = fs::read(&real).unwrap();
        files.remove("web").unwrap();
        assert_eq!(content, b"swordfish");
        assert!(real.starts_with("/dev/shm") && !real.exists(), "{}", real.display());
    }

    #[test]
    fn nothing_outside_the_units_folder_is_written_or_removed() {
        let root = tempfile::tempdir().unwrap();
        let files = UnitFiles::at(root.path().join("files"));
        let refusal = files.write(&unit_with(root.path().join("files/web/../../key"))).unwrap_err();
        assert!(refusal.message().contains("lies outside"), "{refusal}");
        assert!(["", "..", "web/.."].iter().all(|name| files.remove(name).is_err()));
        assert!(root.path().join("files").exists() && !root.path().join("key").exists());
    }
}

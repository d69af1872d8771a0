//! The folder that holds a project's volumes.

use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use octo_core::operator::{Removal, UnitSpec};
use octo_core::{Error, Result, files, text};

use crate::program::Program;
use crate::sys::acl;

#[derive(Clone)]
pub struct Volumes {
    pub root: PathBuf,
    /// Holds the root that was last used.
    last_root: PathBuf,
    /// Exists once no volume is open to every user any more.
    closed: PathBuf,
}

fn is_told(texts: &[String], folder: &Path) -> bool {
    texts.iter().any(|it| text::mentions(it, &folder.to_string_lossy()))
}

fn texts_of(unit: &UnitSpec) -> Vec<String> {
    let files = unit.files.iter().map(|file| String::from_utf8_lossy(&file.content).into_owned());
    Program::of(unit).into_texts().chain(files).collect()
}

/// Whether all that `old` holds has been moved or copied to `new`.
fn has_arrived(old: &Path, new: &Path) -> bool {
    fs::read_dir(old)
        .into_iter()
        .flatten()
        .flatten()
        .all(|entry| new.join(entry.file_name()).symlink_metadata().is_ok())
}

impl Volumes {
    pub fn new(root: PathBuf, state_dir: &Path) -> Self {
        let closed = state_dir.join(format!("closed-{}", &text::sha256(root.as_os_str().as_encoded_bytes())[..8]));
        Self { root, last_root: state_dir.join("volumes-at"), closed }
    }

    fn last_root(&self) -> Result<Option<PathBuf>> {
        Ok(files::read(&self.last_root)?.map(|path| std::ffi::OsString::from_vec(path).into()))
    }

    /// The volumes whose data lies where `volume_path` used to lead, and not here, by key.
    pub fn left_behind(&self) -> Result<Vec<(String, PathBuf)>> {
        let folders = self.last_root()?.into_iter().flat_map(fs::read_dir).flatten().flatten();
        let named = folders.filter_map(|folder| Some((folder.file_name().into_string().ok()?, folder.path())));
        Ok(named.filter(|(key, folder)| !has_arrived(folder, &self.root.join(key))).collect())
    }

    /// Refuses to start a unit on an empty volume because `volume_path` leads elsewhere now.
    pub fn refuse_move(&self, units: &[UnitSpec]) -> Result<()> {
        let left = self.left_behind()?;
        // A unit of an earlier revision still goes to the old place.
        let is_sent_here = |key: &String| units.iter().any(|unit| is_told(&texts_of(unit), &self.root.join(key)));
        if let Some((key, old)) = left.iter().find(|(key, _)| is_sent_here(key)) {
            let new = self.root.join(key);
            let message =
                format!("the data of the volume `{key}` is in {}, and not in {}", old.display(), new.display());
            return Err(Error::failed(message)
                .with_hint("run `octoctl stop` and move the data, or set `octoctl.volume_path` to where it is"));
        }
        if left.is_empty() && self.last_root()?.as_ref() != Some(&self.root) {
            files::replace(&self.last_root, self.root.as_os_str().as_encoded_bytes(), false)?;
        }
        Ok(())
    }

    /// Closes the volumes that every user of the host can read, as the first release made them. Of `users`, each
    /// with the texts that its service was given, those who were told a volume's path keep what they had.
    ///
    /// It is done once after each teardown, so a service may open its own volume again.
    pub fn close(&self, users: impl FnOnce() -> Vec<(u32, Vec<String>)>) -> Result<()> {
        if self.closed.exists() {
            return Ok(());
        }
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let found = entries.filter_map(|entry| Some((entry.path(), entry.path().metadata().ok()?)));
        let open: Vec<_> = found.filter(|(_, found)| found.is_dir() && found.mode() & 0o007 != 0).collect();
        let users = if open.is_empty() { vec![] } else { users() };
        for (folder, found) in open {
            fs::set_permissions(&folder, Permissions::from_mode(found.mode() & !0o077))
                .map_err(|cause| Error::io("close", &folder, &cause))?;
            for (user, _) in users.iter().filter(|(user, texts)| *user != found.uid() && is_told(texts, &folder)) {
                // Where that can't be done, the user's next start says so.
                let _ = acl::grant(&folder, *user, (found.mode() & 0o007) as u16);
            }
        }
        files::replace(&self.closed, b"", false)
    }

    /// Has the next change close the volumes, since they may be restored by hand until then.
    pub fn close_again(&self) {
        let _ = files::remove(&self.closed);
    }

    /// Takes from `uid` the volumes that aren't in `texts`, which its remaining units were given.
    pub fn withdraw(&self, uid: u32, texts: &[String]) {
        let folders = fs::read_dir(&self.root).into_iter().flatten().flatten().map(|entry| entry.path());
        // Without the way through the root, it can't reach even a volume that it owns.
        let root = texts.is_empty().then(|| self.root.clone());
        for folder in folders.filter(|folder| !is_told(texts, folder)).chain(root) {
            let _ = acl::revoke(&folder, uid);
        }
    }

    /// What becomes of a volume that is to be deleted. The engine deletes its folder.
    pub fn admit_removal(&self, key: &str) -> Result<Removal> {
        let is_left_behind = self.left_behind()?.iter().any(|(left, _)| left == key);
        Ok(if is_left_behind { Removal::Elsewhere } else { Removal::Absent })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_volume_is_closed_to_all_but_those_who_were_told_of_it() {
        let state = tempfile::tempdir().unwrap();
        let volumes = Volumes::new(state.path().join("volumes"), state.path());
        let (db, db2) = (volumes.root.join("db"), volumes.root.join("db2"));
        for folder in [&db, &db2] {
            fs::create_dir_all(folder).unwrap();
            fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
        }
        volumes.close(|| vec![(4242, vec![format!("--dir={}/inner", db2.display())])]).unwrap();
        // With an access list, the group's bits show the most that it gives.
        let modes = [db, db2].map(|folder| folder.metadata().unwrap().mode() & 0o777);
        assert_eq!(modes, [0o700, 0o750]);
    }
}

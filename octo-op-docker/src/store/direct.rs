//! The documents as plain files, for a process that runs beside the engine and as its user: root, or the owner of a
//! rootless engine. It spares the engine the process that each of its copies takes.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bollard::models::ContainerInspectResponse;
use nix::unistd::{AccessFlags, access, geteuid};
use octo_core::{Error, Result, files};

use super::folder::{Stamp, Stored, lock_lost};

const DRAFT: &str = ".draft-";
/// Writes that need no lock may be under way, and none takes this long.
const ABANDONED: Duration = Duration::from_secs(60);

/// A project's folder, on this host.
#[derive(Clone)]
pub(super) struct Direct {
    /// The engine's data folder.
    root: PathBuf,
    /// The name of the projects' folder in that.
    projects: OsString,
    project: String,
}

impl Direct {
    /// The folder of `project`, if this process may use it. `reader` is a container that binds the projects' folders.
    pub fn find(reader: &ContainerInspectResponse, project: &str) -> Option<Self> {
        let projects = Path::new(reader.mounts.as_ref()?.first()?.source.as_ref()?);
        let root = projects.parent()?.to_owned();
        let direct = Self { root, projects: projects.file_name()?.to_owned(), project: project.to_owned() };
        // An engine in a virtual machine or a container has the same paths as this host's own, but not the same ids.
        let is_same_engine = direct.root_through(reader.id.as_ref()?).canonicalize().ok()? == direct.root;
        // The engine couldn't read another user's files.
        let is_own = projects.metadata().ok()?.uid() == geteuid().as_raw();
        (is_same_engine && is_own && access(projects, AccessFlags::W_OK).is_ok()).then_some(direct)
    }

    /// A way to the data folder that ends with the container.
    fn root_through(&self, container: &str) -> PathBuf {
        self.root.join("containers").join(container).join("../..")
    }

    pub fn projects(&self) -> PathBuf {
        self.root.join(&self.projects)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.projects().join(&self.project).join(name)
    }

    pub fn stamp_of(&self, name: &str) -> Result<Option<Stamp>> {
        let path = self.path(name);
        let found = files::absent_is_none(path.metadata()).map_err(|cause| unreadable(&path, &cause))?;
        Ok(found.map(|found| Stamp { size: found.len(), modified: found.mtime().unsigned_abs() }))
    }

    pub fn read(&self, name: &str) -> Result<Option<Stored>> {
        let path = self.path(name);
        let read = || {
            let mut file = fs::File::open(&path)?;
            // First, so that a write which is under way is noticed at the next look.
            let modified = file.metadata()?.mtime().unsigned_abs();
            let mut content = vec![];
            file.read_to_end(&mut content)?;
            Ok(Stored { name: name.to_owned(), modified, content })
        };
        files::absent_is_none(read()).map_err(|cause| unreadable(&path, &cause))
    }

    pub fn read_folder(&self, folder: &str) -> Result<Vec<Stored>> {
        let path = self.path(folder);
        let listed = path.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = files::absent_is_none(listed).map_err(|cause| unreadable(&path, &cause))?;
        let entries = entries.into_iter().flatten().filter(|entry| !entry.path().is_dir());
        let names = entries.map(|entry| format!("{folder}/{}", entry.file_name().display()));
        names.filter_map(|name| self.read(&name).transpose()).collect()
    }

    /// Removes what a killed write has left, which may hold secrets.
    pub fn remove_drafts(&self) {
        for entry in self.path("").read_dir().into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
            if entry.file_name().to_string_lossy().starts_with(DRAFT) && age > Some(ABANDONED) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Replaces a file. With a `claim` to the lock, that fails once the claim has been removed.
    pub fn write(&self, claim: Option<&str>, stored: &Stored) -> Result<()> {
        let plain = self.path(&stored.name);
        plain.parent().into_iter().try_for_each(files::create_private_dir).map_err(|it| Error::state(it.message()))?;
        let root = claim.map_or_else(|| self.root.clone(), |claim| self.root_through(claim));
        let path = root.join(&self.projects).join(&self.project).join(&stored.name);
        // Writes follow each other so closely that a reader could otherwise find both files of a pair torn.
        let replace = || {
            let mut draft = tempfile::NamedTempFile::with_prefix_in(DRAFT, self.path(""))?;
            draft.write_all(&stored.content)?;
            draft.as_file().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(stored.modified))?;
            draft.persist(&path).map(drop).map_err(io::Error::from)
        };
        let write = || match replace() {
            // As for the engine, the file that is replaced makes room.
            Err(cause) if cause.kind() == io::ErrorKind::StorageFull && path.exists() => {
                fs::remove_file(&path).and_then(|()| replace())
            }
            replaced => replaced,
        };
        write().map_err(|cause| match root.exists() {
            true => Error::state(format!("can't store the state in {}: {cause}", plain.display())),
            false => lock_lost(),
        })
    }
}

/// Not damage: that would let a caller go on as if nothing were stored.
fn unreadable(path: &Path, cause: &io::Error) -> Error {
    Error::failed(format!("can't read the stored state in {}: {cause}", path.display()))
}

#[cfg(test)]
mod tests {
    use octo_core::ErrorKind;
    use serde_json::json;

    use super::*;

    fn engine(containers: &[&str]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("octocompose")).unwrap();
        containers.iter().for_each(|id| fs::create_dir_all(root.path().join("containers").join(id)).unwrap());
        root
    }

    fn find(root: &Path, reader: &str) -> Option<Direct> {
        let source = root.canonicalize().unwrap().join("octocompose");
        Direct::find(&serde_json::from_value(json!({"Id": reader, "Mounts": [{"Source": source}]})).unwrap(), "shop")
    }

    #[test]
    fn the_folder_of_another_engine_with_the_same_path_is_not_used() {
        let root = engine(&["ours"]);
        assert!(find(root.path(), "ours").is_some());
        assert!(find(root.path(), "theirs").is_none());
    }

    #[test]
    fn a_holder_whose_claim_was_removed_writes_nothing() {
        let root = engine(&["reader", "claim"]);
        let direct = find(root.path(), "reader").unwrap();
        let file =
            |content: &str| Stored { name: "documents/state.0.tgz".into(), modified: 7, content: content.into() };
        direct.write(Some("claim"), &file("kept")).unwrap();

        fs::remove_dir(root.path().join("containers/claim")).unwrap();
        assert_eq!(direct.write(Some("claim"), &file("late")).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(direct.read_folder("documents").unwrap(), [file("kept")]);
        assert_eq!(direct.stamp_of("documents/state.0.tgz").unwrap(), Some(file("kept").stamp()));
    }
}

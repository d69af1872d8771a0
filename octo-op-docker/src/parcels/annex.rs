//! A place beside a volume that no service sees, and that a hard link from the volume still reaches.
//!
//! It is a volume too, or under `volume_path` a folder. A link can't cross mounts, so one window must hold both.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use octo_core::code::{Item, ItemKind};
use octo_core::{Error, Result, Timestamp};
use serde_json::json;

use super::header_of;
use super::survey::{ASIDE, kind_of};
use super::window::{Entry, Window};
use crate::labels;
use crate::project::Project;
use crate::tarball::{add_file, add_folder};

const SUFFIX: &str = "-replaced";

pub(super) struct Annex<'a> {
    project: &'a Project,
    volume: &'a str,
    /// The folder of the engine's host that holds both.
    around: String,
    /// From there: the volume's content, and the annex's.
    content: PathBuf,
    own: PathBuf,
    is_folder: bool,
}

/// A file that has a name in the volume and one in the annex, or is to get the second.
pub(super) struct Link<'a> {
    pub item: &'a Item,
    pub in_volume: &'a Path,
    pub in_annex: PathBuf,
}

type Archive = tar::Builder<Vec<u8>>;

impl<'a> Annex<'a> {
    /// That of `volume`. It may not exist yet.
    pub async fn of(project: &'a Project, volume: &'a str) -> Result<Self> {
        let found = project.find_volume(volume).await?;
        let found = found.ok_or_else(|| Error::not_found(format!("the volume {volume} is gone")))?;
        let folder = found.labels.get(labels::FOLDER);
        // Engines keep a volume's content in `NAME/_data`.
        let (place, depth) = folder.map_or((&found.mountpoint, 2), |folder| (folder, 1));
        let mut names = Vec::from_iter(Path::new(place));
        let inside = names.split_off(names.len().saturating_sub(depth));
        let content = PathBuf::from_iter(&inside);
        let mut own = inside.first().copied().unwrap_or_default().to_owned();
        own.push(SUFFIX);
        let own = PathBuf::from_iter([own.as_os_str()].into_iter().chain(inside.into_iter().skip(1)));
        let around = PathBuf::from_iter(names).display().to_string();
        Ok(Self { project, volume, around, content, own, is_folder: folder.is_some() })
    }

    /// Gives files of the volume a name in the annex.
    pub async fn take_in(&self, links: &[Link<'_>]) -> Result<()> {
        let mut archive = Archive::new(vec![]);
        if self.is_folder {
            add_folder(&mut archive, &self.own, 0o700).map_err(Error::failed)?;
        } else {
            self.project.create_volume(&json!({"Name": format!("{}{SUFFIX}", self.volume)})).await?;
        }
        for Link { item, in_volume, in_annex } in links {
            add_link(&mut archive, item, &self.own.join(in_annex), &self.content.join(in_volume))?;
        }
        self.unpack(archive, true).await
    }

    /// Gives files of the annex a name in the volume.
    pub async fn give_back(&self, links: &[Link<'_>]) -> Result<()> {
        let mut archive = Archive::new(vec![]);
        if links.iter().any(|link| link.in_volume.starts_with(ASIDE)) {
            // This refuses a symbolic link there, which could lead to another volume.
            add_folder(&mut archive, self.content.join(ASIDE), 0o755).map_err(Error::failed)?;
        }
        for Link { item, in_volume, in_annex } in links {
            add_link(&mut archive, item, &self.content.join(in_volume), &self.own.join(in_annex))?;
        }
        if links.is_empty() { Ok(()) } else { self.unpack(archive, false).await }
    }

    /// By path within it: what the annex's `folder` holds.
    pub async fn read(&self, folder: &str) -> Result<BTreeMap<PathBuf, ItemKind>> {
        let window = Window::onto_folder(self.project, &self.around, self.volume).await?;
        let files = match window.entry(&self.own).await {
            Ok(Some(Entry::Folder)) => window.read(&self.own.join(folder)).await,
            other => other.map(|_| vec![]),
        };
        window.close().await?;
        Ok(files?.iter().filter_map(|file| Some((file.path.iter().skip(1).collect(), kind_of(file)?))).collect())
    }

    /// Deletes all that it holds.
    pub async fn clear(&self) -> Result<()> {
        if !self.is_folder {
            return Self::remove_volume(self.project, self.volume).await;
        }
        // A file takes the folder's place, which is the only way to delete.
        let mut archive = Archive::new(vec![]);
        add_file(&mut archive, &self.own, 0o600, b"").map_err(Error::failed)?;
        self.unpack(archive, true).await
    }

    /// Removes the annex of `volume`, if that is a volume too.
    pub async fn remove_volume(project: &Project, volume: &str) -> Result<()> {
        project.delete_volume(&format!("{volume}{SUFFIX}")).await.map(drop)
    }

    async fn unpack(&self, archive: Archive, may_change_kinds: bool) -> Result<()> {
        let archive = archive.into_inner().map_err(Error::failed)?;
        let window = Window::onto_folder(self.project, &self.around, self.volume).await?;
        let unpacked = window.unpack(archive, may_change_kinds).await;
        unpacked.and(window.close().await)
    }
}

fn add_link(archive: &mut Archive, item: &Item, new: &Path, existing: &Path) -> Result<()> {
    let mut header = header_of(item, tar::EntryType::Link, 0);
    // The file gets this time too. The one at which it was laid would hide a write.
    header.set_mtime(Timestamp::now().as_second().max(item.modified.as_second() + 1).unsigned_abs());
    archive.append_link(&mut header, new, existing).map_err(Error::failed)
}

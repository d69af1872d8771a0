//! What has become of the folder that a copy was started from.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::open::Record;
use crate::code::Folder;
use crate::git::CheckoutId;

/// What tells a folder that was renamed, or whose disk is away, from one that was deleted.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Landmarks {
    folder: Folder,
    device: Option<u64>,
}

impl Landmarks {
    pub fn of(dir: &Path) -> Self {
        Self { folder: Folder::at(dir), device: device_at(dir) }
    }
}

/// The file system that has `path`, or would have it.
fn device_at(path: &Path) -> Option<u64> {
    path.ancestors().find_map(|step| step.metadata().ok()).map(|found| found.dev())
}

#[derive(PartialEq)]
pub(super) enum Whereabouts {
    /// It is there, or git knows where its checkout is.
    Known,
    Renamed(PathBuf),
    /// It may as well have been moved as deleted.
    Missing,
    /// It went with its worktree, which git has removed.
    Removed,
}

impl Whereabouts {
    pub fn of(record: &Record) -> Self {
        if !matches!(record.dir.try_exists(), Ok(false)) || record.checkout.as_ref().is_some_and(CheckoutId::exists) {
            return Self::Known;
        }
        let landmarks = record.landmarks.as_ref();
        if let Some(dir) = landmarks.and_then(|it| it.folder.renamed()) {
            return Self::Renamed(dir);
        }
        // In time git also drops a worktree whose disk is away.
        let has_disk = landmarks.is_none_or(|it| it.device == device_at(&record.dir));
        if has_disk && record.checkout.as_ref().is_some_and(CheckoutId::is_removed) {
            Self::Removed
        } else {
            Self::Missing
        }
    }
}

//! Keeps the verdicts of health checks for other processes, even on a full disk.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::operator::Health;
use crate::{Timestamp, files, locked};

/// A verdict's file has at least this size, so that a later verdict fits in its place.
const ROOM: usize = 512;

/// A verdict on one run of one instance. Losing it only costs a probe.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recorded {
    pub started: Option<Timestamp>,
    pub since: Timestamp,
    pub health: Health,
    pub reason: String,
}

/// The verdicts that this process could not store, or has from an agent elsewhere, by their file.
#[derive(Default)]
pub(crate) struct Verdicts(Mutex<BTreeMap<PathBuf, Recorded>>);

impl Verdicts {
    pub(super) fn read(&self, path: &Path) -> Option<Recorded> {
        let stored = std::fs::read(path).ok().and_then(|bytes| serde_json::from_slice::<Recorded>(&bytes).ok());
        let unstored = locked(&self.0).get(path).cloned();
        stored.into_iter().chain(unstored).max_by_key(|verdict| verdict.since)
    }

    /// Takes another's verdict in place of the stored one. Two machines' clocks can't tell which is the later.
    pub(super) fn adopt(&self, path: PathBuf, verdict: Recorded) {
        let _ = files::remove(&path);
        locked(&self.0).insert(path, verdict);
    }

    pub(super) fn write(&self, path: &Path, verdict: Recorded) {
        if files::replace(path, &padded(&verdict, ROOM), false).is_ok() {
            locked(&self.0).remove(path);
            return;
        }
        // Most file systems need no room to overwrite a file.
        if let Ok(mut file) = std::fs::OpenOptions::new().write(true).open(path) {
            let length = file.metadata().map_or(0, |found| found.len() as usize);
            let brief = Recorded { reason: verdict.reason.chars().take(ROOM / 4).collect(), ..verdict.clone() };
            let _ = file.write_all(&padded(&brief, length));
        }
        locked(&self.0).insert(path.to_owned(), verdict);
    }
}

fn padded(verdict: &Recorded, length: usize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(verdict).unwrap_or_default();
    bytes.resize(bytes.len().max(length), b' ');
    bytes
}

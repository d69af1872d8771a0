//! A unit's output on disk.
//!
//! The log is one stream of bytes, cut into segments. `OFFSET.log` holds the bytes from that offset on, exactly as
//! they were written, and `OFFSET.idx` a [`Stamp`] for each piece that was added. A line may span segments.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::fs;
use std::path::{Path, PathBuf};

use octo_core::model::{ByteSize, Service};
use octo_core::operator::Finding;
use octo_core::{Error, Result};
pub use reader::Reader;
use serde::{Deserialize, Serialize};
pub use writer::Writer;

/// How much of a log is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The bytes of one segment.
    pub size: u64,
    /// How many segments.
    pub count: usize,
}

impl Default for Retention {
    fn default() -> Self {
        Self { size: 16 << 20, count: 4 }
    }
}

impl Retention {
    /// From the options `max-size` and `max-file` of the service's `logging`.
    pub fn of(service: &Service) -> Result<Self> {
        let option = |name| service.logging.as_ref().and_then(|logging| logging.options.get(name));
        let mut retention = Self::default();
        if let Some(size) = option("max-size") {
            retention.size = u64::try_from(size.parse::<ByteSize>()?.0).unwrap_or(u64::MAX).max(4096);
        }
        if let Some(count) = option("max-file") {
            let bad = |_| Error::config(format!("`{count}` is not a number of files")).with_hint("write it as 3");
            // With a single segment, the last lines would be gone just after a rotation.
            retention.count = count.parse::<usize>().map_err(bad)?.max(2);
        }
        Ok(retention)
    }

    /// What is wrong with, or ignored in, the service's `logging`.
    pub fn finding(name: &str, service: &Service) -> Option<Finding> {
        let (logging, path) = (service.logging.as_ref()?, ["services", name, "logging"]);
        if let Err(error) = Self::of(service) {
            return Some(Finding::error(&path, error.message(), error.hint().unwrap_or_default()));
        }
        let to_files = logging.driver.as_deref().is_none_or(|driver| ["json-file", "local"].contains(&driver));
        let known = logging.options.keys().all(|key| key == "max-size" || key == "max-file");
        let message = "a process logs to local files, and only the options `max-size` and `max-file` apply";
        (!to_files || !known)
            .then(|| Finding::warning(&path, message, "move it under `octocompose.operators.docker-compose`"))
    }
}

/// The bytes from `offset` of the stream on arrived at `nanos` after 1970. Both only ever rise.
#[derive(Clone, Copy)]
struct Stamp {
    offset: u64,
    nanos: i64,
}

impl Stamp {
    const SIZE: u64 = 16;

    fn encode(self) -> [u8; 16] {
        (u128::from(self.nanos.cast_unsigned()) << 64 | u128::from(self.offset)).to_le_bytes()
    }

    fn decode(bytes: [u8; 16]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { offset: both as u64, nanos: (both >> 64) as i64 }
    }

    fn read(index: &fs::File, number: u64) -> Option<Self> {
        let mut bytes = [0; 16];
        std::os::unix::fs::FileExt::read_exact_at(index, &mut bytes, number * Self::SIZE).ok()?;
        Some(Self::decode(bytes))
    }
}

/// The offsets at which the segments in `folder` begin, in order.
fn segments(folder: &Path) -> Vec<u64> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut starts: Vec<u64> = names.filter_map(|name| name.to_str()?.strip_suffix(".log")?.parse().ok()).collect();
    starts.sort_unstable();
    starts
}

fn text_path(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("{start:016}.log"))
}

fn index_path(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("{start:016}.idx"))
}

fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |found| found.len())
}

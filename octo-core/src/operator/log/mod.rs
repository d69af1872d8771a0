//! A unit's output on disk.
//!
//! The log is one stream of bytes, cut into segments. `OFFSET.log` holds the bytes from that offset on, exactly as
//! they were written, and `OFFSET.idx` a [`Stamp`] for each piece that was added. A line may span segments.

mod reader;

use std::fs;
use std::path::{Path, PathBuf};

pub use reader::Reader;

/// The bytes from `offset` of the stream on arrived at `nanos` after 1970. Both only ever rise.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub offset: u64,
    pub nanos: i64,
}

impl Stamp {
    pub const SIZE: u64 = 16;

    pub fn encode(self) -> [u8; 16] {
        (u128::from(self.nanos.cast_unsigned()) << 64 | u128::from(self.offset)).to_le_bytes()
    }

    fn decode(bytes: [u8; 16]) -> Self {
        let both = u128::from_le_bytes(bytes);
        Self { offset: both as u64, nanos: (both >> 64) as i64 }
    }

    pub fn read(index: &fs::File, number: u64) -> Option<Self> {
        let mut bytes = [0; 16];
        std::os::unix::fs::FileExt::read_exact_at(index, &mut bytes, number * Self::SIZE).ok()?;
        Some(Self::decode(bytes))
    }
}

/// The offsets at which the segments in `folder` begin, in order.
pub fn segments(folder: &Path) -> Vec<u64> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut starts: Vec<u64> = names.filter_map(|name| name.to_str()?.strip_suffix(".log")?.parse().ok()).collect();
    starts.sort_unstable();
    starts
}

pub fn text_path(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("{start:016}.log"))
}

pub fn index_path(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("{start:016}.idx"))
}

pub fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |found| found.len())
}

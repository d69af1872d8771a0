//! The two files that hold a group of keys, such as all `revision-N`.
//!
//! The API can't rename a file. So a write replaces the older of two, and a reader takes the newest that is whole.
//! Each is a gzipped tar, whose checksum tells that.

use std::collections::BTreeSet;
use std::io::{self, Read};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use octo_core::model::Map;
use serde::{Deserialize, Serialize};

use super::folder::Stamp;
use crate::tarball::add_file;

const FORMAT: u32 = 1;
/// No key has a dot.
const INDEX: &str = "index.json";

/// A value that is too large to be written again with each of its neighbours.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Blob {
    /// Numbers are used again, since the file of one that is no longer needed can only be emptied.
    pub number: u32,
    pub sha256: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Bundle {
    /// Grows with each write. It is also the file's time, so that a look at that tells of one.
    pub sequence: u64,
    pub values: Map<Vec<u8>>,
    pub blobs: Map<Blob>,
}

#[derive(Serialize, Deserialize)]
struct Index {
    format: u32,
    sequence: u64,
    #[serde(default)]
    blobs: Map<Blob>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Content {
    Whole(Bundle),
    Torn,
    /// Of this later format.
    Newer(u32),
}

impl Bundle {
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(GzEncoder::new(vec![], Compression::fast()));
        let index = Index { format: FORMAT, sequence: self.sequence, blobs: self.blobs.clone() };
        add_file(&mut archive, INDEX, 0o600, &serde_json::to_vec(&index)?)?;
        self.values.iter().try_for_each(|(key, value)| add_file(&mut archive, key, 0o600, value))?;
        archive.into_inner()?.finish()
    }

    pub fn has_content_of(&self, other: &Self) -> bool {
        self.values == other.values && self.blobs == other.blobs
    }
}

impl Content {
    pub fn decode(file: &[u8]) -> Self {
        let read = || {
            let mut archive = vec![];
            GzDecoder::new(file).read_to_end(&mut archive)?;
            let mut values = Map::new();
            for entry in tar::Archive::new(archive.as_slice()).entries()? {
                let mut entry = entry?;
                let mut value = vec![];
                entry.read_to_end(&mut value)?;
                values.insert(entry.path()?.display().to_string(), value);
            }
            let Index { format, sequence, blobs } = serde_json::from_slice(&values.remove(INDEX).unwrap_or_default())?;
            io::Result::Ok(if format > FORMAT {
                Self::Newer(format)
            } else {
                Self::Whole(Bundle { sequence, values, blobs })
            })
        };
        read().unwrap_or(Self::Torn)
    }
}

/// Why a group can't be read.
#[derive(Debug, PartialEq)]
pub(super) enum Fault {
    Damaged,
    Newer(u32),
}

/// A group's files, as far as they exist.
#[derive(Clone, Debug, Default)]
pub(super) struct Pair(pub [Option<(Stamp, Content)>; 2]);

impl Pair {
    pub fn whole(&self, slot: usize) -> Option<&Bundle> {
        match &self.0[slot] {
            Some((_, Content::Whole(bundle))) => Some(bundle),
            _ => None,
        }
    }

    /// The slot that the next write takes.
    pub fn spare(&self) -> usize {
        let sequence = |slot| self.whole(slot).map(|bundle| bundle.sequence);
        usize::from(sequence(0) > sequence(1))
    }

    /// `None` if nothing was ever stored.
    pub fn current(&self) -> Result<Option<&Bundle>, Fault> {
        match &self.0 {
            [Some((_, Content::Newer(format))), _] | [_, Some((_, Content::Newer(format)))] => {
                Err(Fault::Newer(*format))
            }
            // Only a second write makes the second file, so the first was whole once.
            [Some((_, Content::Torn)) | None, Some((_, Content::Torn))] => Err(Fault::Damaged),
            _ => Ok(self.whole(1 - self.spare())),
        }
    }

    pub fn blob_numbers(&self) -> BTreeSet<u32> {
        (0..2).filter_map(|slot| self.whole(slot)).flat_map(|it| it.blobs.values()).map(|blob| blob.number).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bundle(sequence: u64) -> Bundle {
        Bundle { sequence, values: [("state".to_owned(), vec![sequence as u8; 3000])].into(), blobs: Map::new() }
    }

    fn pair(files: [Option<&[u8]>; 2]) -> Pair {
        Pair(files.map(|file| Some((Stamp { size: 0, modified: 0 }, Content::decode(file?)))))
    }

    #[test]
    fn a_write_that_is_cut_anywhere_leaves_the_one_before_and_is_the_next_to_be_replaced() {
        let (old, new) = (bundle(1).encode().unwrap(), bundle(2).encode().unwrap());
        for length in 0..new.len() {
            let cut = pair([Some(&old), Some(&new[..length])]);
            assert_eq!((cut.current(), cut.spare()), (Ok(Some(&bundle(1))), 1), "{length}");
            assert_eq!(pair([Some(&new[..length]), None]).current(), Ok(None));
        }
        let whole = pair([Some(&old), Some(&new)]);
        assert_eq!((whole.current(), whole.spare()), (Ok(Some(&bundle(2))), 0));
    }

    #[test]
    fn two_bad_files_are_damage_and_not_an_empty_store() {
        assert_eq!(pair([Some(b""), Some(b"x")]).current(), Err(Fault::Damaged));
    }
}

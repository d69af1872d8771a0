//! The envelope of every stored document. A later release reads every format, and this one refuses a later one.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Error, Result};

/// The format of the documents that have never changed.
pub(crate) const FIRST_FORMAT: u32 = 1;
/// The format of `state` and of revisions.
pub(crate) const LATEST_FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    data: T,
}

/// A stored document whose format is known, and whose data is yet to be read.
pub(crate) struct Document<'a> {
    name: &'a str,
    pub format: u32,
    data: &'a RawValue,
}

impl<'a> Document<'a> {
    /// `name` says which document it is, for the user.
    pub fn open(name: &'a str, bytes: &'a [u8], latest: u32) -> Result<Self> {
        let Envelope { format, data } = serde_json::from_slice(bytes).map_err(|cause| damaged(name, &cause))?;
        if format > latest {
            return Err(Error::state(format!("{name} has format {format}, and this version reads up to {latest}"))
                .with_hint("use the newer octoctl that wrote it"));
        }
        Ok(Self { name, format, data })
    }

    pub fn data<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.data.get()).map_err(|cause| damaged(self.name, &cause))
    }
}

pub(crate) const MEND_HINT: &str =
    "restore it from a backup, or remove it and run `octoctl start`; running services and volumes are kept";

/// The parser's message may quote the content, which may be secret.
fn damaged(name: &str, cause: &serde_json::Error) -> Error {
    Error::state(format!("{name} is damaged at byte {}", cause.column())).with_hint(MEND_HINT)
}

pub(crate) fn encode_as(format: u32, data: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(&Envelope { format, data }).map_err(|cause| Error::state(format!("can't store state: {cause}")))
}

/// `data` as a document of the first format.
pub(crate) fn encode(data: &impl Serialize) -> Result<Vec<u8>> {
    encode_as(FIRST_FORMAT, data)
}

/// Reads a document of the first format.
pub(crate) fn decode<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    Document::open(name, bytes, FIRST_FORMAT)?.data()
}

//! The files that services mount. Large ones are stored apart from revisions, once each, by their hash.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Revision;
use crate::model::{FileReference, Map, is_default};
use crate::operator::as_base64;
use crate::text;

/// A secret or config as one service mounts it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PinnedFile {
    pub section: Section,
    pub reference: FileReference,
    pub content: Content,
    #[serde(default, skip_serializing_if = "is_default")]
    pub origin: Option<PathBuf>,
    /// Its bytes have a secret's value in them, and the backend is to keep it as a secret.
    #[serde(default, skip_serializing_if = "is_default")]
    pub holds_secret: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Section {
    Secrets,
    Configs,
    /// The file that `OCTO_CONFIG` names.
    Values,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Content {
    /// May hold placeholders.
    Text(Arc<str>),
    Bytes(#[serde(with = "as_base64")] Arc<[u8]>),
    /// Stands for large content in a stored revision.
    Stored {
        hash: String,
        is_text: bool,
    },
    /// The secret of the reference's name.
    Secret,
    /// The backend's object of this name.
    External(String),
}

/// Smaller content costs less in the revision than as a document of its own.
const LARGEST_INLINE: usize = 4 << 10;

/// Content by its hash.
pub(crate) type Blobs = Map<Arc<[u8]>>;

/// `revision` as it is stored, and the content that it refers to.
pub(crate) fn pack(revision: &Revision) -> (Revision, Blobs) {
    let mut packed = revision.clone();
    let mut blobs = Blobs::new();
    // Services that mount one file share its bytes, which are hashed once.
    let mut hashes: BTreeMap<*const u8, String> = BTreeMap::new();
    for entry in packed.entries.values_mut().filter(|entry| entry.files.iter().any(|file| large(file).is_some())) {
        for file in &mut Arc::make_mut(entry).files {
            let Some(bytes) = large(file) else { continue };
            let hash = hashes.entry(bytes.as_ptr()).or_insert_with(|| text::sha256(&bytes)[..32].to_owned());
            file.content = Content::Stored { hash: hash.clone(), is_text: matches!(file.content, Content::Text(_)) };
            blobs.insert(hash.clone(), bytes);
        }
    }
    (packed, blobs)
}

fn large(file: &PinnedFile) -> Option<Arc<[u8]>> {
    let bytes: Arc<[u8]> = match &file.content {
        Content::Text(text) => text.clone().into(),
        Content::Bytes(bytes) => bytes.clone(),
        Content::Stored { .. } | Content::Secret | Content::External(_) => return None,
    };
    (bytes.len() > LARGEST_INLINE).then_some(bytes)
}

/// The hashes that a stored revision refers to.
pub(crate) fn references(packed: &Revision) -> BTreeSet<String> {
    let files = packed.entries.values().flat_map(|entry| &entry.files);
    let hash = |file: &PinnedFile| match &file.content {
        Content::Stored { hash, .. } => Some(hash.clone()),
        _ => None,
    };
    files.filter_map(hash).collect()
}

/// Undoes [`pack`].
pub(crate) fn unpack(packed: &mut Revision, blobs: &Blobs) {
    let mut texts: Map<Arc<str>> = Map::new();
    for file in packed.entries.values_mut().flat_map(|entry| &mut Arc::make_mut(entry).files) {
        let Content::Stored { hash, is_text } = &file.content else { continue };
        let Some(bytes) = blobs.get(hash) else { continue };
        file.content = if *is_text {
            Content::Text(texts.entry(hash.clone()).or_insert_with(|| String::from_utf8_lossy(bytes).into()).clone())
        } else {
            Content::Bytes(bytes.clone())
        };
    }
}

impl Content {
    /// How many bytes it has, where that is known.
    pub fn len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Stored { .. } | Self::Secret | Self::External(_) => 0,
        }
    }
}

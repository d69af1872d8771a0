//! A deployment's documents in its store.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::DeploymentState;
use super::format::{Document, FIRST_FORMAT, LATEST_FORMAT, MEND_HINT, decode, encode, encode_as};
use super::migrate::{Format1, from_format_1};
use super::relocation::Relocation;
use crate::revision::Revision;
use crate::revision::content::{self, Blobs};
use crate::store::{FileStore, Store};
use crate::{Error, ErrorKind, Result, text};

pub(super) const STATE: &str = "state";
pub(super) const SECRETS: &str = "secrets";

/// Reads and writes typed documents. Cloning is cheap.
#[derive(Clone)]
pub(crate) struct Repository {
    pub store: Arc<dyn Store>,
    /// Set if the store is at the backend. It is that store.
    pub relocation: Option<Arc<Relocation>>,
    location: Location,
}

/// Where the store is, for a person.
#[derive(Clone)]
enum Location {
    Folder(PathBuf),
    Backend(String),
}

impl Repository {
    pub fn in_folder(dir: &Path) -> Self {
        Self {
            store: Arc::new(FileStore(dir.to_owned())),
            relocation: None,
            location: Location::Folder(dir.to_owned()),
        }
    }

    /// `dir` is where an earlier release may have kept the documents.
    pub fn at_backend(store: Arc<dyn Store>, destination: &str, dir: &Path) -> Self {
        let relocation = Arc::new(Relocation::new(store, dir));
        Self {
            store: relocation.clone(),
            relocation: Some(relocation),
            location: Location::Backend(destination.to_owned()),
        }
    }

    pub fn is_local(&self) -> bool {
        matches!(self.location, Location::Folder(_))
    }

    fn name(&self, key: &str) -> String {
        match &self.location {
            Location::Folder(dir) => dir.join(key).display().to_string(),
            Location::Backend(_) if let Some(dir) = self.relocation.as_ref().and_then(|it| it.folder_with(key)) => {
                dir.join(key).display().to_string()
            }
            Location::Backend(destination) => format!("`{key}` of the state stored at {destination}"),
        }
    }

    pub async fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.store.get(key).await?.map(|bytes| decode(&self.name(key), &bytes)).transpose()
    }

    pub async fn write(&self, key: &str, data: &(impl Serialize + Sync)) -> Result<()> {
        self.store.put(key, &encode(data)?).await
    }

    /// The state, in the latest format whatever is stored.
    pub async fn state(&self) -> Result<DeploymentState> {
        let Some(bytes) = self.store.get(STATE).await? else { return Ok(DeploymentState::default()) };
        let name = self.name(STATE);
        let document = Document::open(&name, &bytes, LATEST_FORMAT)?;
        if document.format > FIRST_FORMAT {
            return document.data();
        }
        let old: Format1 = document.data()?;
        let mut kept = BTreeMap::new();
        for summary in &old.revisions {
            let revision = unless_damaged(self.revision(Some(summary.revision)).await)?;
            kept.extend(revision.map(|revision| (summary.revision, revision)));
        }
        Ok(from_format_1(&old, &kept))
    }

    /// Stores `state` in place of `earlier`, and then deletes what only that one needed.
    pub async fn save_state(&self, state: &DeploymentState, earlier: &DeploymentState) -> Result<()> {
        self.store.put(STATE, &encode_as(LATEST_FORMAT, state)?).await?;
        let dropped = earlier.revisions.iter().filter(|summary| state.summary(summary.revision).is_none());
        let mut keys: BTreeSet<String> = dropped.map(|summary| revision_key(summary.revision)).collect();
        let needed: BTreeSet<&String> = state.content.values().flatten().collect();
        keys.extend(earlier.content.values().flatten().filter(|hash| !needed.contains(hash)).map(|it| content_key(it)));
        let delete = async |key: &String| {
            // The state is stored, and a document that stays only takes room.
            if let Err(error) = self.store.delete(key).await {
                tracing::debug!(key, kind = ?error.kind(), "can't delete");
            }
        };
        join_all(Vec::from_iter(keys.iter().map(delete))).await;
        Ok(())
    }

    /// The stored revision of this number, if `number` is one and it is still there.
    pub async fn revision(&self, number: Option<u32>) -> Result<Option<Arc<Revision>>> {
        let Some(number) = number else { return Ok(None) };
        let key = revision_key(number);
        let Some(bytes) = self.store.get(&key).await? else { return Ok(None) };
        let mut revision: Revision = Document::open(&self.name(&key), &bytes, LATEST_FORMAT)?.data()?;
        let mut blobs = Blobs::new();
        for hash in content::references(&revision) {
            let content = self.store.get(&content_key(&hash)).await?.filter(|it| text::sha256(it).starts_with(&hash));
            let lost = || {
                let message = format!("{} lacks its content {}", self.name(&key), self.name(&content_key(&hash)));
                Error::state(message).with_hint(MEND_HINT)
            };
            blobs.insert(hash.clone(), content.ok_or_else(lost)?.into());
        }
        content::unpack(&mut revision, &blobs);
        revision.number = number;
        Ok(Some(Arc::new(revision)))
    }

    /// Stores `revision` and its content, and notes that content in `state`.
    pub async fn save_revision(&self, revision: &Revision, state: &mut DeploymentState) -> Result<()> {
        let (packed, blobs) = content::pack(revision);
        for (hash, content) in &blobs {
            // Comparing mends a damaged copy, which trusting `state` would not.
            if self.store.get(&content_key(hash)).await?.as_deref() != Some(content) {
                self.store.put(&content_key(hash), content).await?;
            }
        }
        if !blobs.is_empty() {
            state.content.insert(revision.number, blobs.into_keys().collect());
        }
        self.store.put(&revision_key(revision.number), &encode_as(LATEST_FORMAT, &packed)?).await
    }

    /// The state, and the revision that should run.
    pub async fn current(&self) -> Result<(DeploymentState, Option<Arc<Revision>>)> {
        let state = self.state().await?;
        let revision = self.revision(state.goal.revision).await?;
        Ok((state, revision))
    }

    /// The revisions of the history that aren't damaged, the latest first.
    pub async fn kept_revisions(&self, state: &DeploymentState) -> Result<Vec<Arc<Revision>>> {
        let reads: Vec<_> = state.revisions.iter().rev().map(|summary| self.revision(Some(summary.revision))).collect();
        join_all(reads).await.into_iter().filter_map(|read| unless_damaged(read).transpose()).collect()
    }

    /// A revision that the user has named.
    pub async fn kept(&self, state: &DeploymentState, number: u32) -> Result<Arc<Revision>> {
        self.revision(state.summary(number).map(|summary| summary.revision)).await?.ok_or_else(|| {
            let kept: Vec<String> = state.revisions.iter().map(|summary| summary.revision.to_string()).collect();
            let hint =
                if kept.is_empty() { "there are none".to_owned() } else { format!("there are: {}", kept.join(", ")) };
            Error::usage(format!("there is no revision {number}")).with_hint(hint)
        })
    }
}

/// Takes a damaged document for a missing one. A store that doesn't answer stays an error, as the document is still there.
pub(crate) fn unless_damaged<T>(read: Result<Option<T>>) -> Result<Option<T>> {
    read.or_else(|error| if error.kind() == ErrorKind::State { Ok(None) } else { Err(error) })
}

fn revision_key(number: u32) -> String {
    format!("revision-{number}")
}

fn content_key(hash: &str) -> String {
    format!("content-{hash}")
}

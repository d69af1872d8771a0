//! A store at a backend, for a deployment whose documents an earlier release has kept in the state folder.
//!
//! They are read from that folder until a change has moved them, so a command that only reads moves nothing.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use futures::future::try_join_all;

use super::format::{LATEST_FORMAT, encode_as};
use super::repository::{SECRETS, STATE};
use crate::store::{FileStore, Lock, Store};
use crate::{Result, files};

/// Where the documents go that another caller's history has made needless.
pub(crate) const SUPERSEDED: &str = "superseded";

pub(crate) struct Relocation {
    pub backend: Arc<dyn Store>,
    pub dir: PathBuf,
    /// The folder's history is not that of what runs.
    is_declined: AtomicBool,
}

/// How far the move of a folder's documents has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Without a state the folder has only secrets.
    Unmoved { has_state: bool },
    /// The backend has them all, and the folder's are yet to be removed.
    Copied,
    /// The folder has none.
    Done,
}

/// Stays in place of `state`. An earlier release refuses its format, where it would begin a second history.
fn marker() -> Result<Vec<u8>> {
    encode_as(LATEST_FORMAT + 1, &"moved to the backend")
}

impl Relocation {
    pub fn new(backend: Arc<dyn Store>, dir: &Path) -> Self {
        Self { backend, dir: dir.to_owned(), is_declined: AtomicBool::new(false) }
    }

    pub fn phase(&self) -> Result<Phase> {
        let has_secrets = self.dir.join(SECRETS).exists();
        Ok(match files::read(&self.dir.join(STATE))? {
            Some(state) if state != marker()? => Phase::Unmoved { has_state: true },
            Some(_) if has_secrets => Phase::Copied,
            None if has_secrets => Phase::Unmoved { has_state: false },
            _ => Phase::Done,
        })
    }

    fn has_own_state(&self) -> Result<bool> {
        Ok(self.phase()? == Phase::Unmoved { has_state: true })
    }

    /// Whether the backend has more than an interrupted move of this folder has left there.
    pub async fn has_rival(&self) -> Result<bool> {
        let (state, secrets) = futures::try_join!(self.backend.get(STATE), self.backend.get(SECRETS))?;
        let differs =
            |key: &str, theirs: Option<Vec<u8>>| Ok(theirs.is_some() && theirs != files::read(&self.dir.join(key))?);
        Ok(differs(STATE, state)? || differs(SECRETS, secrets)?)
    }

    /// The folder, if the document `key` has yet to leave it.
    pub fn folder_with(&self, key: &str) -> Option<&Path> {
        (self.phase().is_ok_and(|phase| phase != Phase::Done) && self.dir.join(key).exists()).then_some(&self.dir)
    }

    pub fn decline(&self, is_declined: bool) {
        self.is_declined.store(is_declined, Ordering::SeqCst);
    }

    /// The keys of the folder's documents, but for `state`.
    fn keys(&self) -> Vec<String> {
        let names =
            self.dir.read_dir().into_iter().flatten().flatten().filter_map(|it| it.file_name().into_string().ok());
        let is_document = |name: &String| {
            [SECRETS, "actions"].contains(&name.as_str())
                || name.starts_with("revision-")
                || name.starts_with("content-")
        };
        names.filter(is_document).collect()
    }

    /// Moves the documents. If it is cut short, the folder still has all of them, or the backend does.
    pub async fn carry_out(&self) -> Result<()> {
        let copy = async |key: &str| match files::read(&self.dir.join(key))? {
            Some(content) => self.backend.put(key, &content).await,
            None => Ok(()),
        };
        let keys = self.keys();
        try_join_all(Vec::from_iter(keys.iter().map(|key| copy(key)))).await?;
        if self.has_own_state()? {
            copy(STATE).await?;
        }
        files::replace(&self.dir.join(STATE), &marker()?, true)?;
        // The secrets go first: while they are there, the rest would be moved again.
        [SECRETS, "reserve"]
            .into_iter()
            .chain(keys.iter().map(String::as_str))
            .try_for_each(|key| files::remove(&self.dir.join(key)))
    }

    /// Puts the documents where nothing reads them.
    pub fn set_aside(&self) -> Result<()> {
        let state = self.has_own_state()?.then(|| STATE.to_owned());
        let keys = Vec::from_iter(self.keys().into_iter().chain(state));
        for key in &keys {
            let content = files::read(&self.dir.join(key))?.unwrap_or_default();
            files::replace(&self.dir.join(SUPERSEDED).join(key), &content, true)?;
        }
        keys.iter().try_for_each(|key| files::remove(&self.dir.join(key)))?;
        files::replace(&self.dir.join(STATE), &marker()?, true)
    }

    async fn in_force(&self) -> Result<Arc<dyn Store>> {
        let is_unmoved = !self.is_declined.load(Ordering::SeqCst) && matches!(self.phase()?, Phase::Unmoved { .. });
        if is_unmoved && !self.has_rival().await? {
            return Ok(Arc::new(FileStore(self.dir.clone())));
        }
        Ok(self.backend.clone())
    }
}

#[async_trait]
impl Store for Relocation {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.in_force().await?.get(key).await
    }

    async fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        self.in_force().await?.put(key, content).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.in_force().await?.delete(key).await
    }

    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>> {
        self.backend.lock(holder).await
    }
}

//! Where a deployment's history, secrets and lock are kept.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{Read, Write};
use std::path::PathBuf;

use async_trait::async_trait;

use crate::{Error, Result, files};

/// Private, named byte strings, and a lock. All content may be secret.
///
/// Keys are at most 40 lower-case letters, digits and `-`.
#[async_trait]
pub trait Store: Send + Sync {
    /// The content at `key`, if any. It writes nothing.
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// Replaces the content at `key`, whole or not at all.
    async fn put(&self, key: &str, content: &[u8]) -> Result<()>;

    /// Removes `key`. A missing one is no error.
    async fn delete(&self, key: &str) -> Result<()>;

    /// Takes the lock for `holder`, a few words that others are told.
    ///
    /// While another holds it the error is [`Error::locked`], at once. A lock dies with its holder; where that
    /// takes some seconds, this waits them out.
    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>>;
}

/// A held lock. Dropping it frees it too, though perhaps not at once.
#[async_trait]
pub trait Lock: Send + Sync {
    /// Frees the lock now.
    async fn release(self: Box<Self>);

    /// Returns if the lock is lost, as a lease is that can't be renewed. The change is then cancelled.
    async fn lost(&self) {
        std::future::pending().await
    }
}

/// A store in an owner-only folder of this host.
#[derive(Debug)]
pub(crate) struct FileStore(pub PathBuf);

#[async_trait]
impl Store for FileStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        files::read(&self.0.join(key))
    }

    async fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        files::replace(&self.0.join(key), content, true)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        files::remove(&self.0.join(key))
    }

    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>> {
        files::create_private_dir(&self.0)?;
        let path = self.0.join("lock");
        let failed = |cause| Error::io("lock", &path, &cause);
        let mut file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => {
                // The name is a courtesy: a full disk must not keep `stop` from running.
                let _ = file.set_len(0).and_then(|()| file.write_all(holder.as_bytes()));
                Ok(Box::new(FileLock(file)))
            }
            Err(TryLockError::WouldBlock) => {
                let mut other = String::new();
                let _ = file.read_to_string(&mut other);
                Err(Error::locked(&other))
            }
            Err(TryLockError::Error(cause)) => Err(failed(cause)),
        }
    }
}

struct FileLock(File);

#[async_trait]
impl Lock for FileLock {
    async fn release(self: Box<Self>) {}
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec has the file open too.
        let _ = self.0.unlock();
    }
}

//! The lock and socket of a helper process, such as the agent or the front. Each message is a line of JSON.

use std::fs::{File, OpenOptions, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::{Error, Result, files};

/// What fits a socket's address on every Unix.
const LONGEST_PATH: usize = 103;
const LONGEST_LINE: u64 = 64 << 20;

/// Where one helper is found.
#[derive(Clone, Debug)]
pub struct Socket {
    dir: PathBuf,
    name: &'static str,
}

/// The right to be the only helper at a [`Socket`].
pub struct Claim {
    socket: Socket,
    lock: File,
}

impl Socket {
    /// `NAME.socket` and `NAME.lock` in `dir`.
    pub fn new(dir: &Path, name: &'static str) -> Self {
        Self { dir: dir.to_owned(), name }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.dir.join(format!("{}.socket", self.name))
    }

    /// Listens there, for the owner only. `None` if another helper does.
    pub async fn claim(&self) -> Result<Option<(Claim, UnixListener)>> {
        files::create_private_dir(&self.dir)?;
        let lock_path = self.path().with_extension("lock");
        let lock = OpenOptions::new().append(true).create(true).mode(0o600).open(&lock_path);
        let lock = lock.map_err(|cause| Error::io("open", &lock_path, &cause))?;
        for attempt in 0.. {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(cause)) => return Err(Error::io("lock", &lock_path, &cause)),
                Err(TryLockError::WouldBlock) if attempt == 100 || self.is_open().await => return Ok(None),
                // The holder doesn't answer, so it is coming or going.
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
        files::remove(&self.path())?;
        let listen = || {
            let (path, _folder) = self.address()?;
            let listener = UnixListener::bind(path)?;
            std::fs::set_permissions(self.path(), Permissions::from_mode(0o600)).map(|()| listener)
        };
        let listener = listen().map_err(|cause| Error::io("listen at", &self.path(), &cause))?;
        Ok(Some((Claim { socket: self.clone(), lock }, listener)))
    }

    /// Its address, and the open folder that a long one goes through.
    fn address(&self) -> io::Result<(PathBuf, Option<File>)> {
        if self.path().as_os_str().len() <= LONGEST_PATH {
            return Ok((self.path(), None));
        }
        let folder = File::open(&self.dir)?;
        Ok((format!("/proc/self/fd/{}/{}.socket", folder.as_raw_fd(), self.name).into(), Some(folder)))
    }

    /// A connection to the helper.
    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (path, _folder) = self.address()?;
        UnixStream::connect(path).await
    }

    /// Whether a helper listens.
    pub async fn is_open(&self) -> bool {
        self.connect().await.is_ok()
    }

    /// The helper's answer. `None` if none runs, or it ended without one.
    pub async fn ask<T: DeserializeOwned>(&self, request: &(impl Serialize + Sync)) -> Option<T> {
        let mut stream = self.connect().await.ok()?;
        write_line(&mut stream, request).await.ok()?;
        read_line(&mut BufReader::new(stream)).await.ok()
    }
}

impl Claim {
    /// False once its folder has been removed.
    pub fn is_held(&self) -> bool {
        self.lock.metadata().map_or(true, |lock| lock.nlink() > 0)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_held() {
            let _ = files::remove(&self.socket.path());
        }
        let _ = self.lock.unlock();
    }
}

/// Sends one message.
pub async fn write_line(stream: &mut (impl AsyncWrite + Unpin), message: &(impl Serialize + Sync)) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?;
    stream.flush().await
}

/// Receives one message. A line that is no `T` is an error of the kind `InvalidData`.
pub async fn read_line<T: DeserializeOwned>(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = String::new();
    stream.take(LONGEST_LINE).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

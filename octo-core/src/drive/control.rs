//! The agent's lock and socket. A connection carries one line of JSON each way.

use std::fs::{File, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::state::journal::open_private;
use crate::{Error, Result, files};

const SOCKET: &str = "agent.socket";
const LOCK: &str = "agent.lock";
/// What fits a socket's address on every Unix.
const LONGEST_PATH: usize = 103;
const LONGEST_LINE: u64 = 64 << 10;
/// An agent outlives upgrades. Raise this when one of an earlier release must not go on.
const GENERATION: u32 = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(crate) enum Request {
    /// Tell your generation. It is answered at once.
    Generation,
    /// A change has ended: read everything again.
    Settle,
    /// Do what is stored about this service's front.
    Front { service: String },
    /// As `Front`, and answer when the unit has no connection left, or after this many milliseconds.
    Drain { service: String, unit: String, millis: u64 },
}

/// A request that waits for its answer.
pub(crate) struct Call {
    pub request: Request,
    stream: UnixStream,
}

impl Call {
    pub fn answer(self, result: Result<()>) {
        tokio::spawn(self.send(result));
    }

    /// Answers when `work` is done, unless the caller has left by then.
    pub fn answer_after(mut self, work: BoxFuture<'static, ()>) {
        tokio::spawn(async move {
            tokio::select! {
                () = work => self.send(Ok(())).await,
                _ = self.stream.read_u8() => {}
            }
        });
    }

    async fn send(mut self, result: Result<()>) {
        let _ = write_line(&mut self.stream, &result).await;
    }
}

/// The right to be a deployment's only agent.
pub(crate) struct Control {
    dir: PathBuf,
    lock: File,
    calls: mpsc::UnboundedReceiver<Call>,
    _listener: AbortOnDropHandle<()>,
}

impl Control {
    /// `None` if another agent has it.
    pub async fn claim(dir: &Path) -> Result<Option<Self>> {
        files::create_private_dir(dir)?;
        let lock_path = dir.join(LOCK);
        let socket = dir.join(SOCKET);
        let lock = open_private(&lock_path).map_err(|cause| Error::io("open", &lock_path, &cause))?;
        for attempt in 0.. {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(cause)) => return Err(Error::io("lock", &lock_path, &cause)),
                Err(TryLockError::WouldBlock) if attempt == 100 || is_running(dir).await => return Ok(None),
                // The holder doesn't answer, so it is coming or going.
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
        files::remove(&socket)?;
        let listen = || {
            let (path, _folder) = address(dir)?;
            let listener = UnixListener::bind(path)?;
            std::fs::set_permissions(&socket, Permissions::from_mode(0o600)).map(|()| listener)
        };
        let listener = listen().map_err(|cause| Error::io("listen at", &socket, &cause))?;
        let (sender, calls) = mpsc::unbounded_channel();
        Ok(Some(Self {
            dir: dir.to_owned(),
            lock,
            calls,
            _listener: AbortOnDropHandle::new(tokio::spawn(accept(listener, sender))),
        }))
    }

    /// False once the deployment's folder has been removed.
    pub fn is_held(&self) -> bool {
        self.lock.metadata().map_or(true, |lock| lock.nlink() > 0)
    }

    /// All calls that wait, at least one. Safe to cancel.
    pub async fn calls(&mut self) -> Vec<Call> {
        let mut calls = vec![];
        self.calls.recv_many(&mut calls, usize::MAX).await;
        calls
    }

    /// Makes way for another agent, and then answers.
    pub async fn close(self, last: Vec<Call>) {
        drop(self);
        for call in last {
            call.send(Ok(())).await;
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if self.is_held() {
            let _ = files::remove(&self.dir.join(SOCKET));
        }
        let _ = self.lock.unlock();
    }
}

async fn accept(listener: UnixListener, calls: mpsc::UnboundedSender<Call>) {
    let mut readers = JoinSet::new();
    loop {
        while readers.try_join_next().is_some() {}
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let calls = calls.clone();
        readers.spawn(async move {
            match read_line(&mut stream).await {
                Ok(Request::Generation) => drop(write_line(&mut stream, &GENERATION).await),
                Ok(request) => drop(calls.send(Call { request, stream })),
                Err(_) => {}
            }
        });
    }
}

/// The socket's address, and the open folder that a long one goes through.
fn address(dir: &Path) -> io::Result<(PathBuf, Option<File>)> {
    if dir.join(SOCKET).as_os_str().len() <= LONGEST_PATH {
        return Ok((dir.join(SOCKET), None));
    }
    let folder = File::open(dir)?;
    Ok((format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into(), Some(folder)))
}

async fn connect(dir: &Path) -> io::Result<UnixStream> {
    let (path, _folder) = address(dir)?;
    UnixStream::connect(path).await
}

pub(crate) async fn is_running(dir: &Path) -> bool {
    connect(dir).await.is_ok()
}

/// Whether an agent runs that is of an earlier generation. The first one hangs up when it is asked.
pub(crate) async fn is_outdated(dir: &Path) -> bool {
    let Ok(mut stream) = connect(dir).await else { return false };
    let _ = write_line(&mut stream, &Request::Generation).await;
    match read_line::<u32>(&mut stream).await {
        Ok(generation) => generation < GENERATION,
        Err(_) => is_running(dir).await,
    }
}

/// The agent's answer. `None` if none runs, or it ended without one.
pub(crate) async fn ask(dir: &Path, request: &Request) -> Option<Result<()>> {
    let mut stream = connect(dir).await.ok()?;
    write_line(&mut stream, request).await.ok()?;
    read_line(&mut stream).await.ok()
}

async fn write_line(stream: &mut UnixStream, message: &(impl Serialize + Sync)) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await
}

async fn read_line<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(LONGEST_LINE)).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_an_agent_that_hangs_up_at_the_question_is_outdated() {
        let dir = tempfile::tempdir().unwrap();
        assert!(!is_outdated(dir.path()).await);
        let control = Control::claim(dir.path()).await.unwrap();
        assert!(!is_outdated(dir.path()).await);
        drop(control);

        let first_release = UnixListener::bind(dir.path().join(SOCKET)).unwrap();
        let hang_up = async { drop(first_release.accept().await) };
        assert!(tokio::join!(is_outdated(dir.path()), hang_up).0);
    }

    #[tokio::test]
    async fn one_agent_answers_even_under_a_long_path() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("long".repeat(40));
        let mut control = Control::claim(&dir).await.unwrap().unwrap();
        assert!(Control::claim(&dir).await.unwrap().is_none());
        assert_eq!(dir.join(SOCKET).metadata().unwrap().mode() & 0o777, 0o600);
        let serve = async {
            let calls = control.calls().await;
            control.close(calls).await;
        };
        assert_eq!(tokio::join!(ask(&dir, &Request::Settle), serve).0, Some(Ok(())));
        assert_eq!(ask(&dir, &Request::Settle).await, None);
        assert!(Control::claim(&dir).await.unwrap().is_some());
    }
}

//! What a front's program can be asked to do.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use octo_core::model::Protocol;
use octo_core::operator::front::{Task, socket};
use octo_core::{Error, Result, sockets};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, stdin, stdout};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::server::{self, Mode};

/// How long one [`Task::Ports`] waits.
const PORTS_LIMIT: Duration = Duration::from_secs(3);
/// How long a front that has just been started may take to listen.
const START_LIMIT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(10);

pub(super) async fn perform(task: Task) -> Result<()> {
    let work = async {
        match task {
            Task::Serve(dir) => server::run(&dir, Mode::Shared).await,
            Task::Reside(dir) => server::run(&dir, Mode::Resident).await,
            Task::Control(dir) => {
                let began = Instant::now();
                while !socket(&dir).is_open().await && began.elapsed() < START_LIMIT {
                    sleep(PAUSE).await;
                }
                join(socket(&dir).connect().await.map_err(Error::failed)?).await
            }
            Task::Dial(host, port) => {
                let stream = TcpStream::connect((host, port)).await.map_err(Error::failed)?;
                println!();
                join(stream).await
            }
            Task::Ports(awaited) => {
                println!("{}", serde_json::json!(await_ports(&awaited).await));
                Ok(())
            }
            Task::Remove(list) => remove(&list),
            Task::Idle => tokio::io::copy(&mut stdin(), &mut tokio::io::sink()).await.map(drop).map_err(Error::failed),
        }
    };
    // As a container's first process it would ignore the signal.
    let mut ended = signal(SignalKind::terminate()).map_err(Error::failed)?;
    tokio::select! {
        done = work => done,
        _ = ended.recv() => Ok(()),
    }
}

/// Joins the standard streams to `stream`, until its other end has nothing more to say.
async fn join(stream: impl AsyncRead + AsyncWrite) -> Result<()> {
    let (mut from, mut to) = tokio::io::split(stream);
    let send = async {
        let _ = tokio::io::copy(&mut stdin(), &mut to).await;
        let _ = to.shutdown().await;
        std::future::pending().await
    };
    let mut output = stdout();
    tokio::select! {
        received = tokio::io::copy(&mut from, &mut output) => received.map(drop).map_err(Error::failed),
        never = send => never,
    }
}

async fn await_ports(awaited: &BTreeSet<u16>) -> BTreeSet<(u16, Protocol)> {
    let began = Instant::now();
    loop {
        let ports = sockets::reachable_ports();
        let has_come = awaited.is_empty() || awaited.iter().any(|port| ports.contains(&(*port, Protocol::Tcp)));
        if has_come || began.elapsed() > PORTS_LIMIT {
            return ports;
        }
        sleep(5 * PAUSE).await;
    }
}

fn remove(list: &Path) -> Result<()> {
    use std::io::ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound};

    let listed = octo_core::files::read(list)?.unwrap_or_default();
    for path in serde_json::from_slice::<Vec<PathBuf>>(&listed).map_err(Error::usage)? {
        let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
        match if is_folder { std::fs::remove_dir(&path) } else { std::fs::remove_file(&path) } {
            Err(cause) if !matches!(cause.kind(), DirectoryNotEmpty | NotADirectory | NotFound) => {
                return Err(Error::io("remove", &path, &cause));
            }
            _ => {}
        }
    }
    Ok(())
}

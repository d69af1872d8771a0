//! Wake-ups from systemd.
//!
//! The manager sends all its D-Bus signals to whoever is connected to the socket that `systemctl` uses, also on a
//! host without a bus. Only their arrival matters here, so they are searched rather than parsed.

use std::fmt::Write;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use memchr::memmem::find;
use octo_core::{Error, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::Manager;
use super::record::Records;

/// More than the header of a signal, which a read may have cut in two.
const OVERLAP: usize = 1024;

/// An item whenever one of the units of `records` may have changed.
pub async fn watch(manager: &Manager, records: Records) -> Result<BoxStream<'static, ()>> {
    let path = manager.runtime_dir().join("systemd/private");
    let lost =
        |cause: std::io::Error| Error::unavailable(format!("can't reach systemd at {}: {cause}", path.display()));
    let mut socket = UnixStream::connect(&path).await.map_err(lost)?;
    let uid: String = nix::unistd::geteuid().to_string().chars().flat_map(|digit| ['3', digit]).collect();
    socket.write_all(format!("\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n").as_bytes()).await.map_err(lost)?;
    let mut answer = [0; 2];
    socket.read_exact(&mut answer).await.map_err(lost)?;
    if answer != *b"OK" {
        return Err(lost(std::io::ErrorKind::PermissionDenied.into()));
    }
    // A task reads all the time, because systemd slows down for a client that doesn't.
    let (wake, woken) = mpsc::channel(1);
    let listed = modified(&records);
    tokio::spawn(listen(socket, records, listed, wake));
    Ok(stream::unfold(woken, |mut woken| async { woken.recv().await.map(|()| ((), woken)) }).boxed())
}

async fn listen(
    mut socket: UnixStream,
    records: Records,
    mut listed: Option<std::time::SystemTime>,
    wake: mpsc::Sender<()>,
) {
    let ours = object_path(&format!("octo-{}.", records.project));
    let mut bytes = Vec::with_capacity(64 << 10);
    // Removing a unit that had already ended is no news to systemd.
    let mut clock = tokio::time::interval(Duration::from_secs(1));
    loop {
        let is_news = tokio::select! {
            () = wake.closed() => return,
            _ = clock.tick() => std::mem::replace(&mut listed, modified(&records)) != listed,
            read = socket.read_buf(&mut bytes) => {
                let Ok(1..) = read else { return };
                let names = |path: &str| find(&bytes, path.as_bytes()).is_some();
                let borrowed = || records.all().unwrap_or_default().iter().any(|record| names(&object_path(&record.unit)));
                let is_news = names("PropertiesChanged") && (names(&ours) || borrowed());
                bytes.drain(..bytes.len().saturating_sub(OVERLAP));
                is_news
            }
        };
        if is_news {
            let _ = wake.try_send(());
        }
    }
}

fn modified(records: &Records) -> Option<std::time::SystemTime> {
    records.dir.metadata().and_then(|found| found.modified()).ok()
}

/// How the path of a unit's D-Bus object ends.
fn object_path(unit: &str) -> String {
    let mut path = "/unit/".to_owned();
    for (index, byte) in unit.bytes().enumerate() {
        let is_kept = byte.is_ascii_alphabetic() || (index > 0 && byte.is_ascii_digit());
        let _ = if is_kept { write!(path, "{}", char::from(byte)) } else { write!(path, "_{byte:02x}") };
    }
    path
}

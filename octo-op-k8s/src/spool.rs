//! Takes a command's output as fast as it comes, for a reader that may be slow.
//!
//! When a command ends, the cluster drops the output that is still on its way, and reports success all the same.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

const CHUNK: usize = 64 << 10;
/// More than this waits in a file.
const IN_MEMORY: u64 = 16 << 20;
/// With this much in the file, the command has to wait for the reader.
const ON_DISK: u64 = 1 << 30;
/// More than the cluster's connections hold.
const ON_ITS_WAY: u64 = 32 << 20;

enum Chunk {
    InMemory(Vec<u8>),
    OnDisk { file: Arc<File>, offset: u64, length: usize },
}

pub(crate) struct Spool {
    chunks: mpsc::UnboundedReceiver<io::Result<Chunk>>,
    /// How many bytes have been taken.
    taken: watch::Sender<u64>,
    _filling: AbortOnDropHandle<()>,
}

impl Spool {
    pub fn of(from: impl AsyncRead + Send + Unpin + 'static) -> Self {
        let (sender, chunks) = mpsc::unbounded_channel();
        let (taken, progress) = watch::channel(0);
        let filling = tokio::spawn(async move {
            if let Err(cause) = fill(from, &sender, progress).await {
                let _ = sender.send(Err(cause));
            }
        });
        Self { chunks, taken, _filling: AbortOnDropHandle::new(filling) }
    }

    /// `None` at the end.
    pub async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let bytes = match self.chunks.recv().await.transpose()? {
            None => return Ok(None),
            Some(Chunk::InMemory(bytes)) => bytes,
            Some(Chunk::OnDisk { file, offset, length }) => {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset)?;
                bytes
            }
        };
        self.taken.send_modify(|taken| *taken += bytes.len() as u64);
        Ok(Some(bytes))
    }
}

async fn fill(
    mut from: impl AsyncRead + Unpin,
    to: &mpsc::UnboundedSender<io::Result<Chunk>>,
    mut taken: watch::Receiver<u64>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    let mut total = 0;
    let mut spilled: Option<(Arc<File>, u64)> = None;
    let mut last_pause = None;
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return match last_pause.filter(|at| total - at < ON_ITS_WAY) {
                Some(_) => Err(io::Error::other("it ended while its reader lagged, so its end may be missing")),
                None => Ok(()),
            };
        }
        let chunk = if total - *taken.borrow() < IN_MEMORY {
            Chunk::InMemory(buffer[..length].to_vec())
        } else {
            let (file, offset) = match spilled.take() {
                Some(open) => open,
                None => (Arc::new(tempfile::tempfile()?), 0),
            };
            file.write_all_at(&buffer[..length], offset)?;
            spilled = Some((file.clone(), offset + length as u64));
            Chunk::OnDisk { file, offset, length }
        };
        total += length as u64;
        let _ = to.send(Ok(chunk));
        if spilled.take_if(|(_, size)| *size >= ON_DISK).is_some() {
            let _ = taken.wait_for(|taken| *taken == total).await;
            last_pause = Some(total);
        }
    }
}

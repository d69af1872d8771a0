//! Tar archives, in which the engine takes and gives files.

use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use futures::Stream;
use octo_core::Result;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

/// The header of a file that belongs to root, and has no time.
pub(crate) fn header(mode: u32, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(mode & 0o7777);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}

pub(crate) fn add_file(
    archive: &mut tar::Builder<impl Write>,
    path: impl AsRef<Path>,
    mode: u32,
    content: &[u8],
) -> io::Result<()> {
    archive.append_data(&mut header(mode, content.len() as u64), path, content)
}

pub(crate) fn add_folder(archive: &mut tar::Builder<impl Write>, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
    let mut folder = header(mode, 0);
    folder.set_entry_type(tar::EntryType::Directory);
    archive.append_data(&mut folder, path, io::empty())
}

/// What `write` writes, while it does so, and the work that writes it.
pub(crate) fn streamed(
    write: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
) -> (impl Stream<Item = Bytes>, JoinHandle<Result<()>>) {
    let (sender, mut receiver) = mpsc::channel(4);
    let writer = tokio::task::spawn_blocking(move || {
        let written = write(&mut io::BufWriter::with_capacity(256 << 10, Chunks(sender.clone())));
        // If the engine has stopped reading, it has its own reason to give.
        written.or_else(|error| if sender.is_closed() { Ok(()) } else { Err(error) })
    });
    (futures::stream::poll_fn(move |context| receiver.poll_recv(context)), writer)
}

struct Chunks(mpsc::Sender<Bytes>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Bytes::copy_from_slice(bytes)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use octo_core::Timestamp;
use octo_core::operator::log::{Stamp, index_path, length, segments, text_path};

use super::Retention;
use crate::sys::fd;

/// Moves a pipe's bytes into a log. It can be killed at any moment without losing or doubling one: `splice` takes
/// them from the pipe and puts them in the file in one step.
pub struct Writer {
    folder: PathBuf,
    pub retention: Retention,
    /// Where the last segment begins, and how many bytes and stamps it has.
    start: u64,
    length: u64,
    stamps: u64,
    last_nanos: i64,
    /// Bytes that were dropped because they couldn't be stored, and that the log doesn't mention yet.
    dropped: u64,
    large_pipe: Option<LargePipe>,
}

/// The right to one enlarged pipe. They are few, because all of a user's new pipes are tiny once the user's pipes
/// hold 64 MiB together.
struct LargePipe;

static LARGE_PIPES: AtomicUsize = AtomicUsize::new(0);

impl LargePipe {
    const MOST: usize = 8;

    fn make(pipe: &File) -> Option<Self> {
        let is_made = LARGE_PIPES.load(Relaxed) < Self::MOST && fd::resize_pipe(pipe, 1 << 20);
        is_made.then(|| {
            LARGE_PIPES.fetch_add(1, Relaxed);
            Self
        })
    }
}

impl Drop for LargePipe {
    fn drop(&mut self) {
        LARGE_PIPES.fetch_sub(1, Relaxed);
    }
}

impl Writer {
    /// Goes on with the log in `folder`, which gets its first file with its first byte.
    pub fn new(folder: PathBuf, retention: Retention) -> Self {
        let start = segments(&folder).pop().unwrap_or(0);
        let index = index_path(&folder, start);
        let stamps = length(&index) / Stamp::SIZE;
        let last = stamps.checked_sub(1).and_then(|last| Stamp::read(&File::open(&index).ok()?, last));
        let (length, last_nanos) = (length(&text_path(&folder, start)), last.map_or(0, |stamp| stamp.nanos));
        Self { folder, retention, start, length, stamps, last_nanos, dropped: 0, large_pipe: None }
    }

    /// The offset after the last byte.
    pub fn end(&self) -> u64 {
        self.start + self.length
    }

    /// Takes all that waits in `pipe`, and gives its size. What can't be stored is dropped, or a full disk would
    /// block the service.
    pub fn drain(&mut self, mut pipe: &File) -> u64 {
        let waiting = rustix::io::ioctl_fionread(pipe).unwrap_or(0);
        if waiting >= 32 << 10 && self.large_pipe.is_none() {
            self.large_pipe = LargePipe::make(pipe);
        }
        let mut left = waiting;
        while left > 0 {
            match self.mention_dropped().and_then(|()| self.take(pipe, left)) {
                Ok(moved @ 1..) => left -= moved,
                Err(cause) if cause.kind() == io::ErrorKind::StorageFull && self.forget_oldest(1) => {}
                _ => {
                    self.dropped += io::copy(&mut pipe.by_ref().take(left), &mut io::sink()).unwrap_or(0);
                    break;
                }
            }
        }
        waiting
    }

    /// As [`Writer::drain`], for bytes that have been read already.
    pub fn store(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() && self.mention_dropped().and_then(|()| self.append(bytes)).is_err() {
            self.dropped += bytes.len() as u64;
        }
    }

    /// The pipe is closed, and the next will be another.
    pub fn forget_pipe(&mut self) {
        self.large_pipe = None;
    }

    /// Ends a line that a process left open, so that the next one doesn't continue it.
    pub fn end_line(&mut self) -> io::Result<()> {
        let Some(last) = self.length.checked_sub(1) else { return Ok(()) };
        let mut byte = [0];
        File::open(text_path(&self.folder, self.start))?.read_exact_at(&mut byte, last)?;
        if byte == *b"\n" { Ok(()) } else { self.append(b"\n") }
    }

    fn mention_dropped(&mut self) -> io::Result<()> {
        if self.dropped > 0 {
            self.end_line()?;
            self.append(format!("[octocompose: {} bytes of output could not be stored]\n", self.dropped).as_bytes())?;
            self.dropped = 0;
        }
        Ok(())
    }

    fn take(&mut self, mut pipe: &File, most: u64) -> io::Result<u64> {
        let text = self.stamp()?;
        let most = most.min(self.retention.size.saturating_sub(self.length)) as usize;
        let moved = match fd::move_to_file(pipe, &text, self.length, most)? {
            Some(moved) => moved,
            None => {
                let mut bytes = vec![0; most];
                let length = pipe.read(&mut bytes)?;
                text.write_all_at(&bytes[..length], self.length).map(|()| length)?
            }
        };
        (self.length, self.stamps) = (self.length + moved as u64, self.stamps + 1);
        Ok(moved as u64)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let text = self.stamp()?;
        text.write_all_at(bytes, self.length).inspect_err(|_| drop(text.set_len(self.length)))?;
        (self.length, self.stamps) = (self.length + bytes.len() as u64, self.stamps + 1);
        Ok(())
    }

    /// Notes the time of the bytes that come next, and opens the file they go to. No file stays open: each would
    /// be copied at every start of a process.
    fn stamp(&mut self) -> io::Result<File> {
        if self.length > 0 && self.length.max(self.stamps * Stamp::SIZE) >= self.retention.size {
            (self.start, self.length, self.stamps) = (self.end(), 0, 0);
            while self.forget_oldest(self.retention.count - 1) {}
        }
        self.last_nanos = (Timestamp::now().as_nanosecond() as i64).max(self.last_nanos.saturating_add(1));
        let stamp = Stamp { offset: self.end(), nanos: self.last_nanos };
        open(&index_path(&self.folder, self.start))?.write_all_at(&stamp.encode(), self.stamps * Stamp::SIZE)?;
        open(&text_path(&self.folder, self.start))
    }

    /// Removes the oldest segment if there are more than `keep`.
    fn forget_oldest(&self, keep: usize) -> bool {
        let starts = segments(&self.folder);
        starts.len() > keep && {
            let _ = fs::remove_file(index_path(&self.folder, starts[0]));
            fs::remove_file(text_path(&self.folder, starts[0])).is_ok()
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

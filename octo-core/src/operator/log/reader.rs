use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

use super::{Stamp, index_path, length, segments, text_path};
use crate::operator::{LogLine, LogOptions};
use crate::{Error, Result, Timestamp};

/// How much is read at once.
const CHUNK: u64 = 64 << 10;
/// A longer line is given in pieces, to bound memory.
const LONGEST_LINE: usize = 16 << 20;

/// Reads a log in bounded memory while it is written. A line has the time at which its end arrived.
pub struct Reader {
    folder: PathBuf,
    position: u64,
    /// Where to stop, so that a reader that doesn't follow ends however fast the log grows.
    limit: u64,
    /// The beginning of a line that hasn't ended yet.
    open_line: Vec<u8>,
    /// The current line began in a segment that is gone.
    headless: bool,
    nanos: i64,
    since: i64,
}

impl Reader {
    /// Finds where the lines that `options` want begin, without reading what lies before.
    pub fn open(folder: PathBuf, options: &LogOptions) -> Result<Self> {
        let end = segments(&folder).last().map_or(0, |last| last + length(&text_path(&folder, *last)));
        Self::open_until(folder, options, end)
    }

    /// As [`Reader::open`], as if the log ended at the offset `end` for now.
    pub(crate) fn open_until(folder: PathBuf, options: &LogOptions, end: u64) -> Result<Self> {
        let starts = segments(&folder);
        let first = starts.first().copied().unwrap_or(0);
        let nanos = |time: Timestamp| time.as_nanosecond().clamp(0, i64::MAX.into()) as i64;
        let since = options.since.map_or(0, nanos);
        let limit = if options.follow { u64::MAX } else { end };
        let mut reader = Self { folder, position: first, limit, open_line: vec![], headless: false, nanos: 0, since };
        if let Some(count) = options.tail {
            // A newline at the very end begins no line, and a line that is still open counts as one.
            let from = if count == 0 { end } else { end.saturating_sub(1) };
            reader.position = reader.after_newline(&starts, from, count.max(1))?;
            reader.limit = if count == 0 && !options.follow { 0 } else { limit };
        }
        if options.since.is_some() {
            let from = starts.iter().find_map(|start| reader.first_since(*start)).unwrap_or(end).min(end);
            reader.position = reader.position.max(reader.after_newline(&starts, from, 1)?);
        }
        reader.headless = reader.position == first && first > 0;
        Ok(reader)
    }

    /// Has it read no further than the offset `limit`.
    pub(crate) fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
    }

    /// The offset of the next byte to read.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The lines that end in the next piece of the log, or `None` if there is nothing more for now.
    pub fn next_lines(&mut self) -> Result<Option<Vec<LogLine>>> {
        let starts = segments(&self.folder);
        let start = starts.iter().rev().find(|start| **start <= self.position).copied();
        let wanted = CHUNK.min(self.limit.saturating_sub(self.position));
        let bytes = start.map_or(Ok(vec![]), |start| self.read(start, self.position, wanted))?;
        let Some(start) = start.filter(|_| !bytes.is_empty()) else {
            // Rotation may have overtaken us.
            let next = starts.iter().find(|next| **next > self.position && **next < self.limit);
            return Ok(next.map(|next| {
                (self.position, self.open_line, self.headless) = (*next, vec![], true);
                vec![]
            }));
        };
        let mut stamps = self.stamps(start, bytes.len() as u64).into_iter().peekable();
        let mut lines = vec![];
        let mut from = 0;
        for end in memchr::memchr_iter(b'\n', &bytes).chain([bytes.len()]) {
            let last_byte = self.position + end.min(bytes.len() - 1) as u64;
            while let Some(stamp) = stamps.next_if(|stamp| stamp.offset <= last_byte) {
                self.nanos = self.nanos.max(stamp.nanos);
            }
            self.open_line.extend_from_slice(&bytes[from..end]);
            if end < bytes.len() || self.open_line.len() >= LONGEST_LINE {
                lines.extend(self.close_line());
            }
            from = end + 1;
        }
        self.position += bytes.len() as u64;
        Ok(Some(lines))
    }

    /// The next piece of the log as it was written. It is empty if there is nothing more for now.
    pub fn next_bytes(&mut self) -> Result<Vec<u8>> {
        let starts = segments(&self.folder);
        // Rotation may have overtaken us.
        self.position = self.position.max(starts.first().copied().unwrap_or(0));
        let start = starts.iter().rev().find(|start| **start <= self.position);
        let bytes = start.map_or(Ok(vec![]), |start| self.read(*start, self.position, CHUNK))?;
        self.position += bytes.len() as u64;
        Ok(bytes)
    }

    /// The last line, if it has no end.
    pub fn rest(mut self) -> Option<LogLine> {
        if self.open_line.is_empty() { None } else { self.close_line() }
    }

    fn close_line(&mut self) -> Option<LogLine> {
        let bytes = std::mem::take(&mut self.open_line);
        let wanted = !std::mem::take(&mut self.headless) && self.nanos >= self.since;
        wanted.then(|| LogLine::new(Timestamp::from_nanosecond(self.nanos.into()).unwrap_or_default(), bytes))
    }

    /// Up to `most` bytes from the offset `from` of the stream, out of the segment at `start`.
    fn read(&self, start: u64, from: u64, most: u64) -> Result<Vec<u8>> {
        let path = text_path(&self.folder, start);
        match File::open(&path).and_then(|file| read_range(&file, from - start, most)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(vec![]),
            bytes => bytes.map_err(|cause| Error::io("read", &path, &cause)),
        }
    }

    /// The stamps of the next `count` bytes. Without an index, lines keep the last time that is known.
    fn stamps(&self, start: u64, count: u64) -> Vec<Stamp> {
        let Ok(index) = File::open(index_path(&self.folder, start)) else { return vec![] };
        let first = count_while(&index, |stamp| stamp.offset <= self.position).saturating_sub(1);
        let end = count_while(&index, |stamp| stamp.offset < self.position + count);
        let bytes = read_range(&index, first * Stamp::SIZE, end.saturating_sub(first) * Stamp::SIZE);
        bytes.unwrap_or_default().as_chunks().0.iter().copied().map(Stamp::decode).collect()
    }

    /// The offset of the first byte of a segment that isn't older than `since`.
    fn first_since(&self, start: u64) -> Option<u64> {
        let index = File::open(index_path(&self.folder, start)).ok()?;
        Some(Stamp::read(&index, count_while(&index, |stamp| stamp.nanos < self.since))?.offset)
    }

    /// The offset after the `count`th newline before `end`, or of the oldest byte.
    fn after_newline(&self, starts: &[u64], mut end: u64, mut count: usize) -> Result<u64> {
        for start in starts.iter().rev() {
            while end > *start {
                let from = end.saturating_sub(CHUNK).max(*start);
                for at in memchr::memrchr_iter(b'\n', &self.read(*start, from, end - from)?) {
                    count -= 1;
                    if count == 0 {
                        return Ok(from + at as u64 + 1);
                    }
                }
                end = from;
            }
        }
        Ok(starts.first().copied().unwrap_or(0))
    }
}

fn read_range(mut file: &File, from: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(most.min(CHUNK) as usize);
    file.seek(SeekFrom::Start(from))?;
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// How many stamps at the beginning of `index` pass `test`, by halving.
fn count_while(index: &File, test: impl Fn(Stamp) -> bool) -> u64 {
    let (mut low, mut high) = (0, index.metadata().map_or(0, |found| found.len()) / Stamp::SIZE);
    while low < high {
        let middle = low.midpoint(high);
        if Stamp::read(index, middle).is_some_and(&test) { low = middle + 1 } else { high = middle }
    }
    low
}

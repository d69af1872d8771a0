//! A deployment's events on this host: JSON lines in two files of bounded size, written by any process.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::event::Event;
use crate::{Timestamp, files};

const NEWER: &str = "events";
const OLDER: &str = "events.1";
const FILE_LIMIT: u64 = 1 << 20;
/// Even spelled out as JSON escapes, a message fits into `LAST_LINE`.
const MESSAGE_LIMIT: usize = 2000;
const LAST_LINE: u64 = 16 << 10;
/// How far back a writer looks for another's report of the same thing.
const RECENT: u64 = 128 << 10;

/// One line.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Logged {
    /// Grows from line to line.
    pub serial: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sighting: Option<Sighting>,
    #[serde(flatten)]
    pub event: Event,
}

impl Logged {
    /// The same for the lines that two journals have of one event.
    pub fn identity(&self) -> String {
        match &self.sighting {
            Some(Sighting { subject, fact }) => format!("{subject} {fact}"),
            None => format!("{} {}", self.event.time, self.event.message),
        }
    }
}

/// Identifies what several watchers may each have seen: it is no news if it is the subject's last fact.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sighting {
    pub subject: String,
    pub fact: String,
}

/// Opens an owner-only file for appending, or for its lock.
pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
}

pub(crate) fn append(dir: &Path, mut event: Event, sighting: Option<Sighting>) -> io::Result<()> {
    files::create_private_dir(dir).map_err(io::Error::other)?;
    event.message.truncate(event.message.floor_char_boundary(MESSAGE_LIMIT));
    let lock = open_private(&dir.join("events.lock"))?;
    // A writer that was suspended with the lock must not hold up the others.
    for _ in 0..1000 {
        let Err(TryLockError::WouldBlock) = lock.try_lock() else { break };
        std::thread::sleep(Duration::from_millis(1));
    }
    let written = append_locked(dir, event, sighting);
    // Closing is not enough: a child between fork and exec has the file open too.
    written.and(lock.unlock())
}

fn append_locked(dir: &Path, event: Event, sighting: Option<Sighting>) -> io::Result<()> {
    let mut file = open_private(&dir.join(NEWER))?;
    let wanted = if sighting.is_some() { RECENT } else { LAST_LINE };
    let newer = tail(&file, wanted)?;
    let older = File::open(dir.join(OLDER)).and_then(|older| tail(&older, wanted.saturating_sub(newer.len() as u64)));
    let older = older.unwrap_or_default();
    let newest_first = || newer.lines().rev().chain(older.lines().rev());
    let parse = |line| serde_json::from_str::<Logged>(line).ok();
    if let Some(sighting) = &sighting {
        let quoted = serde_json::to_string(&sighting.subject)?;
        let mut earlier = newest_first().filter(|line| line.contains(&quoted)).filter_map(|line| parse(line)?.sighting);
        if earlier.find(|other| other.subject == sighting.subject).as_ref() == Some(sighting) {
            return Ok(());
        }
    }
    // The clock keeps serials growing even if the files were removed.
    let clock = u64::try_from(Timestamp::now().as_microsecond()).unwrap_or(0);
    let serial = newest_first().find_map(parse).map_or(0, |last| last.serial.saturating_add(1)).max(clock);
    let torn = if newer.is_empty() || newer.ends_with('\n') { "" } else { "\n" };
    let line = serde_json::to_string(&Logged { serial, sighting, event })?;
    file.write_all(format!("{torn}{line}\n").as_bytes())?;
    if file.metadata()?.len() >= FILE_LIMIT {
        std::fs::rename(dir.join(NEWER), dir.join(OLDER))?;
    }
    Ok(())
}

fn tail(file: &File, limit: u64) -> io::Result<String> {
    let length = file.metadata()?.len();
    let mut bytes = vec![0; length.min(limit) as usize];
    file.read_exact_at(&mut bytes, length.saturating_sub(limit))?;
    Ok(String::from_utf8(bytes).unwrap_or_else(|damaged| String::from_utf8_lossy(damaged.as_bytes()).into_owned()))
}

/// Gives each line once, through rotations. Damaged lines are left out.
pub(crate) struct Reader {
    dir: PathBuf,
    file: Option<File>,
    unfinished: Vec<u8>,
    serial: u64,
}

impl Reader {
    /// Begins after the line with this serial.
    pub fn after(dir: &Path, serial: u64) -> Self {
        Self { dir: dir.to_owned(), file: None, unfinished: vec![], serial }
    }

    /// What has been written since the last call.
    pub fn read(&mut self) -> Vec<Logged> {
        let mut lines = vec![];
        let open = self.file.as_ref().and_then(|file| file.metadata().ok()).map(|file| file.ino());
        if open.is_none() || open != self.dir.join(NEWER).metadata().ok().map(|file| file.ino()) {
            // In this order, a rotation between the two loses nothing.
            let newer = File::open(self.dir.join(NEWER)).ok();
            let older = File::open(self.dir.join(OLDER)).ok();
            self.take_lines(&mut lines);
            for file in [older, newer].into_iter().flatten() {
                let is_open =
                    |open: &File| open.metadata().ok().map(|m| m.ino()) == file.metadata().ok().map(|m| m.ino());
                if !self.file.as_ref().is_some_and(is_open) {
                    (self.file, self.unfinished) = (Some(file), vec![]);
                    self.take_lines(&mut lines);
                }
            }
        }
        self.take_lines(&mut lines);
        lines
    }

    fn take_lines(&mut self, lines: &mut Vec<Logged>) {
        let Some(file) = &self.file else { return };
        let _ = file.take(4 * FILE_LIMIT).read_to_end(&mut self.unfinished);
        let whole = self.unfinished.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        for line in self.unfinished[..whole].split(|byte| *byte == b'\n') {
            if let Some(line) = serde_json::from_slice::<Logged>(line).ok().filter(|line| line.serial > self.serial) {
                self.serial = line.serial;
                lines.push(line);
            }
        }
        self.unfinished = self.unfinished.split_off(whole);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::EventKind;

    fn event(message: impl ToString) -> Event {
        let time = Timestamp::now();
        let project = "shop".into();
        let message = message.to_string();
        Event { time, project, kind: EventKind::Crashed, service: None, revision: None, message }
    }

    fn messages(reader: &mut Reader) -> Vec<String> {
        reader.read().into_iter().map(|line| line.event.message).collect()
    }

    #[test]
    fn a_reader_sees_each_line_once_through_rotations_of_bounded_files() {
        let dir = tempfile::tempdir().unwrap();
        let mut reader = Reader::after(dir.path(), 0);
        let mut read = vec![];
        let written: Vec<String> = (0..1600).map(|n| format!("{n:1900}")).collect();
        for batch in written.chunks(170) {
            batch.iter().for_each(|message| append(dir.path(), event(message), None).unwrap());
            read.extend(messages(&mut reader));
        }
        assert!(read == written);
        let kept = messages(&mut Reader::after(dir.path(), 0));
        assert!(written.ends_with(&kept) && (500..1100).contains(&kept.len()));
    }

    #[test]
    fn writers_lose_nothing_to_each_other_or_to_a_torn_line() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(NEWER), b"{\"serial\":\xff").unwrap();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..25).for_each(|n| append(dir.path(), event(n), None).unwrap()));
            }
        });
        assert_eq!(messages(&mut Reader::after(dir.path(), 0)).len(), 100);
    }

    #[test]
    fn what_two_watchers_saw_is_recorded_once() {
        let dir = tempfile::tempdir().unwrap();
        for (subject, fact) in [("a", "sick"), ("b", "sick"), ("a", "sick"), ("a", "well"), ("a", "sick")] {
            let sighting = Sighting { subject: subject.into(), fact: fact.into() };
            append(dir.path(), event(format!("{subject} {fact}")), Some(sighting)).unwrap();
        }
        assert_eq!(messages(&mut Reader::after(dir.path(), 0)), ["a sick", "b sick", "a well", "a sick"]);
    }
}

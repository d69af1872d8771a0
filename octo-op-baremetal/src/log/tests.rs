use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;

use octo_core::operator::log::{index_path, segments, text_path};
use octo_core::operator::{LogLine, LogOptions};

use super::*;

struct Log {
    folder: tempfile::TempDir,
    retention: Retention,
}

impl Log {
    fn new(size: u64, count: usize) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), retention: Retention { size, count } }
    }

    fn writer(&self) -> Writer {
        Writer::new(self.folder.path().into(), self.retention)
    }

    /// Each piece goes through a new writer, as after a kill.
    fn add(&self, bytes: &[u8]) {
        bytes.chunks(1000).for_each(|piece| feed(&mut self.writer(), piece));
    }

    fn reader(&self, choose: impl FnOnce(&mut LogOptions)) -> Reader {
        let mut options = LogOptions::default();
        choose(&mut options);
        Reader::open(self.folder.path().into(), &options).unwrap()
    }

    fn read(&self, choose: impl FnOnce(&mut LogOptions)) -> Vec<LogLine> {
        let mut reader = self.reader(choose);
        let lines = available(&mut reader);
        lines.into_iter().chain(reader.rest()).collect()
    }
}

fn feed(writer: &mut Writer, bytes: &[u8]) {
    let (pipe, mut input) = std::io::pipe().unwrap();
    input.write_all(bytes).unwrap();
    let pipe = File::from(OwnedFd::from(pipe));
    assert_eq!(writer.drain(&pipe), bytes.len() as u64);
    assert_eq!(rustix::io::ioctl_fionread(&pipe), Ok(0));
}

fn available(reader: &mut Reader) -> Vec<LogLine> {
    std::iter::from_fn(|| reader.next_lines().unwrap()).flatten().collect()
}

fn texts(lines: &[LogLine]) -> Vec<String> {
    lines.iter().map(|line| String::from_utf8_lossy(&line.bytes).into_owned()).collect()
}

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| format!("line {number}")).collect()
}

#[test]
fn lines_span_segments_and_every_tail_and_since_agrees_with_the_whole() {
    let (log, mut expected) = (Log::new(4096, 100), numbers(0..900));
    expected.insert(400, "x".repeat(10_000));
    expected.insert(400, String::new());
    log.add(expected.join("\n").as_bytes());
    let all = log.read(|_| ());
    assert_eq!(texts(&all), expected);
    assert!(all.is_sorted_by_key(|line| line.time) && segments(log.folder.path()).len() > 3);
    for (count, line) in all.iter().enumerate().step_by(25) {
        assert_eq!(log.read(|options| options.tail = Some(count)), all[all.len() - count..]);
        let from = all.partition_point(|earlier| earlier.time < line.time);
        assert_eq!(log.read(|options| options.since = Some(line.time)), all[from..]);
    }
}

#[test]
fn rotation_drops_old_lines_whole_also_under_a_reader() {
    let (log, expected) = (Log::new(4096, 2), numbers(0..5000));
    log.add(b"first\nunfini");
    let mut overtaken = log.reader(|options| options.follow = true);
    assert_eq!(texts(&available(&mut overtaken)), ["first"]);
    log.add(format!("shed\n{}\n", expected.join("\n")).as_bytes());
    let kept = texts(&log.read(|_| ()));
    assert!((400..900).contains(&kept.len()) && expected.ends_with(&kept), "{kept:?}");
    assert_eq!(texts(&available(&mut overtaken)), kept);
}

#[test]
fn output_that_cant_be_stored_is_dropped_and_mentioned() {
    let log = Log::new(4096, 2);
    let mut writer = log.writer();
    feed(&mut writer, b"before");
    let (text, aside) = (text_path(log.folder.path(), 0), log.folder.path().join("aside"));
    fs::rename(&text, &aside).unwrap();
    feed_while_broken(&mut writer, &text);
    fs::rename(&aside, &text).unwrap();
    feed(&mut writer, b"after\n");
    assert_eq!(texts(&log.read(|_| ())), ["before", "[octocompose: 5 bytes of output could not be stored]", "after"]);

    fs::write(index_path(log.folder.path(), 0), "damaged").unwrap();
    assert_eq!(log.read(|_| ()).len(), 3);
}

fn feed_while_broken(writer: &mut Writer, text: &Path) {
    fs::create_dir(text).unwrap();
    feed(writer, b"lost\n");
    fs::remove_dir(text).unwrap();
}

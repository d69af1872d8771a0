//! A log made of a plain file, to which a unit's output is appended.
//!
//! The folder `FILE.times` makes it a [log](crate::operator::log) of one segment, which is a link to the file.
//! Readers keep its index, from the `marks` that a watcher leaves there.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use crate::operator::log::{Reader, Stamp, index_path, length, text_path};
use crate::operator::{LogLine, LogOptions, LogStream};
use crate::{Error, Result, files};

/// How often a followed file is looked at.
const POLL: Duration = Duration::from_millis(100);

/// Prints the size and time of the file `$1` after each burst of lines, until that file is removed. No output passes
/// through it, so its end loses none.
const WATCHER: &str = r#"tail -n 1 --follow=name -- "$1" | while read -r _; do
  timeout 0.1 cat >/dev/null
  stat -L -c '%s %.9Y' -- "$1"
done &"#;

/// A file to which a unit appends its stdout and stderr. It gives all that
/// [`Operator::logs`](crate::operator::Operator::logs) must: times, `tail`, `since` and `follow`.
///
/// Times are noted by a watcher, which needs GNU coreutils and is exact to about 0.1 seconds. Without one, a line has
/// the time at which the file had last changed when the line was first read. The file is never rotated.
#[derive(Clone, Debug)]
pub struct OutputFile {
    path: PathBuf,
    times: PathBuf,
}

impl OutputFile {
    /// The file at this absolute path. Its times are kept beside it, in `PATH.times`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { times: path.with_added_extension("times"), path }
    }

    /// Creates the file and its folder for the owner only, and starts the watcher unless that runs. Call it before
    /// each start of the unit.
    pub async fn prepare(&self) -> Result<()> {
        files::create_private_dir(&self.times)?;
        open(&self.path, OpenOptions::new().append(true))?;
        let marks = open(&self.times.join("marks"), OpenOptions::new().append(true))?;
        // The watcher inherits the lock with its stdout, and so holds it for as long as it lives.
        if marks.try_lock().is_err() {
            return Ok(());
        }
        let mut shell = tokio::process::Command::new("/bin/sh");
        shell.args(["-c", WATCHER, "octo-log-times"]).arg(&self.path);
        shell.env_clear().env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin").current_dir("/");
        shell.stdin(Stdio::null()).stdout(marks).stderr(Stdio::null()).process_group(0);
        shell.status().await.map(drop).map_err(|cause| Error::failed(format!("can't run /bin/sh: {cause}")))
    }

    /// The lines that `options` want. A missing file has none, and following ends when the file is removed.
    pub fn read(&self, options: &LogOptions) -> Result<LogStream> {
        let Some(end) = self.update_index()? else { return Ok(stream::empty().boxed()) };
        let mut reader = Reader::open_until(self.times.clone(), options, end)?;
        let followed = options.follow.then(|| self.clone());
        if followed.is_some() {
            reader.set_limit(end);
        }
        let batches = stream::try_unfold(Some(reader), move |reader| next_batch(reader, followed.clone()));
        Ok(batches.map_ok(|lines| stream::iter(lines).map(Ok)).try_flatten().boxed())
    }

    /// Removes the file and its times, which ends the watcher. Call it once the unit has stopped.
    pub fn remove(&self) -> Result<()> {
        files::remove(&self.path)?;
        files::remove(&self.times)
    }

    /// Gives each byte of the file a time, and tells how many there are. `None` if the file is gone.
    fn update_index(&self) -> Result<Option<u64>> {
        let updated = files::absent_is_none(self.try_update_index());
        updated.map_err(|cause| Error::io("note the times of", &self.path, &cause))
    }

    fn try_update_index(&self) -> io::Result<u64> {
        self.path.metadata()?;
        for made in [std::fs::create_dir(&self.times), symlink(&self.path, text_path(&self.times, 0))] {
            made.or_else(|cause| if cause.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) })?;
        }
        let index_path = index_path(&self.times, 0);
        let index = private(OpenOptions::new().read(true).write(true)).open(&index_path)?;
        index.lock()?;
        let marks = self.take_marks()?;
        let file = self.path.metadata()?;
        let now = Mark { size: file.len(), nanos: file.mtime().saturating_mul(1_000_000_000) + file.mtime_nsec() };

        // The last stamp only tells how far the others reach, and is written over.
        let mut count = (length(&index_path) / Stamp::SIZE).saturating_sub(1);
        let mut end = Stamp::read(&index, count).unwrap_or(Stamp { offset: 0, nanos: 0 });
        if now.size < end.offset {
            // The file was cut short, so its lines are others.
            index.set_len(0)?;
            count = 0;
            end.offset = 0;
        }
        let mut added = vec![];
        for mark in marks.into_iter().filter(|mark| mark.size <= now.size).chain([now]) {
            if mark.size > end.offset {
                end.nanos = mark.nanos.max(end.nanos + 1);
                added.extend(end.encode());
                end.offset = mark.size;
            }
        }
        if !added.is_empty() {
            added.extend(end.encode());
            index.write_all_at(&added, count * Stamp::SIZE)?;
        }
        Ok(end.offset)
    }

    /// Empties the watcher's file. A mark that is lost meanwhile only gives its lines the next one's time.
    fn take_marks(&self) -> io::Result<Vec<Mark>> {
        let mut file = private(OpenOptions::new().read(true).write(true)).open(self.times.join("marks"))?;
        let mut marks = vec![];
        if file.read_to_end(&mut marks)? > 0 {
            file.set_len(0)?;
        }
        Ok(String::from_utf8_lossy(&marks).lines().filter_map(Mark::parse).collect())
    }
}

/// The file had `size` bytes at `nanos` after 1970.
#[derive(Clone, Copy)]
struct Mark {
    size: u64,
    nanos: i64,
}

impl Mark {
    fn parse(line: &str) -> Option<Self> {
        let (size, time) = line.split_once(' ')?;
        Some(Self { size: size.parse().ok()?, nanos: time.replace('.', "").parse().ok()? })
    }
}

/// The next lines, and the reader unless it has come to the end.
async fn next_batch(
    reader: Option<Reader>,
    followed: Option<OutputFile>,
) -> Result<Option<(Vec<LogLine>, Option<Reader>)>> {
    let Some(mut reader) = reader else { return Ok(None) };
    tokio::task::yield_now().await;
    if let Some(lines) = reader.next_lines()? {
        return Ok(Some((lines, Some(reader))));
    }
    if let Some(file) = followed {
        tokio::time::sleep(POLL).await;
        if let Some(end) = file.update_index()?.filter(|end| *end >= reader.position()) {
            reader.set_limit(end);
            return Ok(Some((vec![], Some(reader))));
        }
    }
    Ok(Some((Vec::from_iter(reader.rest()), None)))
}

fn private(options: &mut OpenOptions) -> &mut OpenOptions {
    options.create(true).mode(0o600)
}

fn open(path: &Path, options: &mut OpenOptions) -> Result<File> {
    private(options).open(path).map_err(|cause| Error::io("create", path, &cause))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn append(output: &OutputFile, text: &str) {
        open(&output.path, OpenOptions::new().append(true)).unwrap().write_all(text.as_bytes()).unwrap();
    }

    async fn lines(output: &OutputFile, options: LogOptions) -> Vec<LogLine> {
        output.read(&options).unwrap().try_collect().await.unwrap()
    }

    fn texts(lines: &[LogLine]) -> Vec<&str> {
        lines.iter().map(|line| str::from_utf8(&line.bytes).unwrap()).collect()
    }

    async fn eventually(holds: impl Fn() -> bool) {
        let wait = async {
            while !holds() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(90), wait).await.unwrap();
    }

    #[tokio::test]
    async fn lines_that_nobody_reads_get_their_own_times_and_the_watcher_ends_with_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let output = OutputFile::new(folder.path().join("it's $HOME/log"));
        output.prepare().await.unwrap();
        let marks = File::open(output.times.join("marks")).unwrap();
        append(&output, "early\n");
        eventually(|| marks.metadata().unwrap().len() > 0).await;
        append(&output, "late\n");
        let all = lines(&output, LogOptions::default()).await;
        assert_eq!(texts(&all), ["early", "late"]);
        assert_eq!(lines(&output, LogOptions { since: Some(all[1].time), ..LogOptions::default() }).await, all[1..]);

        assert!(marks.try_lock().is_err());
        output.remove().unwrap();
        eventually(|| marks.try_lock().is_ok()).await;
    }

    #[tokio::test]
    async fn without_a_watcher_times_stay_as_first_read_and_following_ends_with_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let output = OutputFile::new(folder.path().join("log"));
        assert_eq!(lines(&output, LogOptions::default()).await, []);
        append(&output, "one\ntwo\n");
        let before = lines(&output, LogOptions::default()).await;
        let mut followed = output.read(&LogOptions { follow: true, tail: Some(1), since: None }).unwrap();
        append(&output, "three\nopen");
        let all = lines(&output, LogOptions::default()).await;
        assert_eq!(texts(&all), ["one", "two", "three", "open"]);
        assert!(all[..2] == before && all[2].time > all[1].time, "{all:?}");
        for line in &all[1..3] {
            assert_eq!(followed.try_next().await.unwrap().as_ref(), Some(line));
        }

        std::fs::write(&output.path, "anew\n").unwrap();
        assert_eq!(texts(&lines(&output, LogOptions::default()).await), ["anew"]);
        output.remove().unwrap();
        assert_eq!(followed.try_collect::<Vec<_>>().await.unwrap(), all[3..]);
    }
}

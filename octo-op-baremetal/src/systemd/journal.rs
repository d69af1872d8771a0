//! A unit's output, from `journalctl`.

use std::process::Stdio;
use std::time::Duration;

use futures::{StreamExt, stream};
use octo_core::operator::{LogLine, LogOptions, LogStream};
use octo_core::{Error, Result, Timestamp};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Split};
use tokio::process::{Child, ChildStdout};

use super::Manager;
use super::record::Record;
use super::service::identifier;

/// A longer line is given in pieces, to bound memory.
const LONGEST_LINE: usize = 16 << 20;

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    micros: String,
    #[serde(rename = "MESSAGE")]
    message: Message,
    /// `line-max` where the journal has cut a long line.
    #[serde(rename = "_LINE_BREAK")]
    line_break: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Message {
    Text(String),
    Bytes(Vec<u8>),
}

/// Waits until the journal has what services have written so far.
pub async fn catch_up(manager: &Manager) -> Result<()> {
    let synced = manager.tool("journalctl")?.arg("--sync").output().await;
    // Only root may ask for that.
    if !synced.is_ok_and(|output| output.status.success()) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub fn read(manager: &Manager, record: &Record, options: &LogOptions) -> Result<LogStream> {
    let mut command = manager.tool("journalctl")?;
    command.args(["--quiet", "--all", "--output=json", "--output-fields=MESSAGE,_LINE_BREAK"]);
    // The journal doesn't always learn the unit of a process that ends quickly, but it always has the identifier.
    command.arg(match (record.is_borrowed, manager.is_system) {
        (false, _) => format!("--identifier={}", identifier(&record.unit)),
        (true, true) => format!("--unit={}", record.unit),
        (true, false) => format!("--user-unit={}", record.unit),
    });
    let created = if record.is_borrowed { Timestamp::UNIX_EPOCH } else { record.created };
    let since = options.since.unwrap_or_default().max(created);
    // What `--since` means beside a count of lines differs between versions, so times are compared here too.
    match options.tail {
        Some(count) => command.arg(format!("--lines={}", count.min(i32::MAX as usize))),
        None => command.arg("--no-tail").arg(format!("--since=@{}", since.as_second())),
    };
    command.args(options.follow.then_some("--follow")).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|cause| Error::unavailable(format!("can't run journalctl: {cause}")))?;
    let output = child.stdout.take().ok_or_else(|| Error::failed("journalctl has no output"))?;
    let reader = Reader { child, entries: BufReader::new(output).split(b'\n'), since, time: Timestamp::UNIX_EPOCH };
    let lines = stream::try_unfold(reader, |mut reader| async { Ok(reader.next().await?.map(|line| (line, reader))) });
    Ok(lines.boxed())
}

struct Reader {
    child: Child,
    entries: Split<BufReader<ChildStdout>>,
    since: Timestamp,
    time: Timestamp,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<LogLine>> {
        let mut line = vec![];
        while let Some(json) = self.entries.next_segment().await.map_err(Error::failed)? {
            let Ok(entry) = serde_json::from_slice::<Entry>(&json) else { continue };
            let time = entry.micros.parse().ok().and_then(|micros| Timestamp::from_microsecond(micros).ok());
            self.time = self.time.max(time.unwrap_or_default());
            if self.time < self.since {
                continue;
            }
            line.extend(match entry.message {
                Message::Text(text) => text.into_bytes(),
                Message::Bytes(bytes) => bytes,
            });
            if entry.line_break.as_deref() != Some("line-max") || line.len() >= LONGEST_LINE {
                return Ok(Some(LogLine::new(self.time, line)));
            }
        }
        if !line.is_empty() {
            return Ok(Some(LogLine::new(self.time, line)));
        }
        let mut complaint = String::new();
        if let Some(mut stderr) = self.child.stderr.take() {
            let _ = stderr.read_to_string(&mut complaint).await;
        }
        match self.child.wait().await {
            Ok(status) if !status.success() && !complaint.is_empty() => {
                Err(Error::failed(format!("can't read the journal: {}", complaint.trim()))
                    .with_hint("a user may need to be in the group systemd-journal"))
            }
            _ => Ok(None),
        }
    }
}

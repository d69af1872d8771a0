use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;

use super::{Operator, UnitSpec};
use crate::model::{Map, Span, record};
use crate::{Backoff, Error, Result, Timestamp};

record! {
    /// Which lines of a log are wanted.
    pub struct LogOptions {
        /// Go on with new lines.
        follow: bool,
        /// Begin with only this many of the last lines.
        tail: Option<usize>,
        /// Only lines from this time on, inclusive.
        since: Option<Timestamp>,
    }

    /// A command to run in an instance.
    pub struct Command shows(user, timeout) {
        argv: Vec<String>,
        /// Added to the instance's own variables.
        env: Map<String>,
        user: Option<String>,
        working_dir: Option<PathBuf>,
        privileged: bool,
        timeout: Option<Span>,
        /// `argv` holds a secret, so it must stay out of what a backend logs, such as a URL. `env` always must.
        sensitive: bool,
        /// It must find the unit's [code](super::UnitSpec::code), even if that has been edited since the unit started.
        pinned: bool,
    }
}

impl Command {
    /// A command with nothing but its words.
    pub fn new<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

/// One line of an instance's output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LogLine {
    /// When it was written.
    pub time: Timestamp,
    /// Its bytes, without the newline. They need not be UTF-8.
    #[serde(with = "super::as_base64")]
    pub bytes: Vec<u8>,
}

impl LogLine {
    /// A line from its parts.
    pub fn new(time: Timestamp, bytes: impl Into<Vec<u8>>) -> Self {
        Self { time, bytes: bytes.into() }
    }
}

/// The lines of a log.
pub type LogStream = BoxStream<'static, Result<LogLine>>;

/// Where bytes come from.
pub type Reader = Pin<Box<dyn AsyncRead + Send>>;
/// Where bytes go.
pub type Writer = Pin<Box<dyn AsyncWrite + Send>>;

/// The input and output of a command or a one-off unit.
#[non_exhaustive]
pub struct Io {
    /// `None` is no input at all.
    pub stdin: Option<Reader>,
    /// With a terminal, all output goes here.
    pub stdout: Writer,
    /// Its error output.
    pub stderr: Writer,
    /// Asks for a terminal, and gives its columns and rows as they change.
    pub terminal: Option<watch::Receiver<(u16, u16)>>,
}

impl Io {
    /// Output only.
    pub fn new(stdout: impl AsyncWrite + Send + 'static, stderr: impl AsyncWrite + Send + 'static) -> Self {
        Self { stdin: None, stdout: Box::pin(stdout), stderr: Box::pin(stderr), terminal: None }
    }

    /// Adds input.
    #[must_use]
    pub fn with_stdin(mut self, stdin: impl AsyncRead + Send + 'static) -> Self {
        self.stdin = Some(Box::pin(stdin));
        self
    }

    /// Output that is kept in memory, and the handles to its stdout and stderr.
    pub fn captured() -> (Self, Capture, Capture) {
        let (stdout, stderr) = (Capture::default(), Capture::default());
        (Self::new(stdout.clone(), stderr.clone()), stdout, stderr)
    }
}

/// A writer that keeps the last [`Capture::LIMIT`] bytes. Clones share them.
#[derive(Clone, Default)]
pub struct Capture(Arc<Mutex<Vec<u8>>>);

crate::model::debug_only!(Capture:);

impl Capture {
    /// How much is kept: 1 MiB.
    pub const LIMIT: usize = 1 << 20;

    /// What was written, with anything that isn't UTF-8 replaced.
    pub fn text(&self) -> String {
        let bytes = crate::locked(&self.0);
        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(Self::LIMIT)..]).into_owned()
    }
}

impl AsyncWrite for Capture {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, more: &[u8]) -> Poll<std::io::Result<usize>> {
        let mut bytes = crate::locked(&self.0);
        bytes.extend_from_slice(more);
        if bytes.len() > 2 * Self::LIMIT {
            let excess = bytes.len() - Self::LIMIT;
            bytes.drain(..excess);
        }
        Poll::Ready(Ok(more.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// The default of [`Operator::run`]: applies `unit`, copies its log to `io`'s stdout, and gives its exit status.
pub async fn run_through_logs<O: Operator + ?Sized>(operator: &O, unit: &UnitSpec, mut io: Io) -> Result<i32> {
    operator.apply(unit).await?;
    let mut copied = 0;
    let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
    loop {
        let units = operator.observe().await?;
        let found = units.iter().find(|found| found.identity.name == unit.identity.name);
        let found = found.ok_or_else(|| Error::failed(format!("{} was removed while it ran", unit.identity.name)))?;
        let stuck =
            found.instances.iter().find(|instance| instance.stuck).and_then(|instance| instance.reason.as_ref());
        if let Some(reason) = found.problem.as_ref().or(stuck) {
            return Err(Error::failed(reason));
        }
        if let Some(instance) = found.instances.iter().find(|instance| instance.state >= super::State::Running) {
            let ended = instance.state.has_ended();
            let lines = operator.logs(&found.refer_to(instance), &LogOptions::default()).await?;
            let mut lines: Vec<_> = lines.skip(copied).collect().await;
            // The last line of a running unit may not be whole yet.
            lines.truncate(lines.len().saturating_sub(usize::from(!ended)));
            for line in lines {
                copied += 1;
                // A reader that has gone away doesn't end the unit.
                let _ = io.stdout.write_all(&[line?.bytes.as_slice(), b"\n"].concat()).await;
            }
            let _ = io.stdout.flush().await;
            if ended {
                return Ok(instance.exit_code.unwrap_or(1));
            }
        }
        backoff.wait().await;
    }
}

//! Fails a command whose input can't be read or whose output can't be written, on any operator. Otherwise half a
//! backup, or the restore of half of one, would count as done.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::operator::Io;
use crate::{Error, Result};

/// Runs `work` on `io`, and ends it at the first failure of one of its streams.
pub(crate) async fn guarded<T, F: Future<Output = Result<T>>>(io: Io, work: impl FnOnce(Io) -> F) -> Result<T> {
    let (failures, mut failed) = unbounded();
    let io = Io {
        stdin: io.stdin.map(|stream| Box::pin(Guarded { stream, failures: failures.clone() }) as _),
        stdout: Box::pin(Guarded { stream: io.stdout, failures: failures.clone() }),
        stderr: io.stderr,
        terminal: io.terminal,
    };
    let done = tokio::select! {
        Some(failure) = failed.next() => return Err(failure),
        done = Box::pin(work(io)) => done,
    };
    failed.close();
    failed.next().await.map_or(done, Err)
}

struct Guarded<S> {
    stream: S,
    failures: UnboundedSender<Error>,
}

impl<S> Guarded<S> {
    fn note<T>(&self, written: io::Result<T>) -> Poll<io::Result<T>> {
        // A reader such as `head` may leave when it has enough.
        if let Some(cause) = written.as_ref().err().filter(|cause| cause.kind() != ErrorKind::BrokenPipe) {
            let _ = self.failures.unbounded_send(Error::failed(format!("can't pass output on: {cause}")));
        }
        Poll::Ready(written)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Guarded<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Err(cause) = ready!(Pin::new(&mut self.stream).poll_read(context, to)) else { return Poll::Ready(Ok(())) };
        let _ = self.failures.unbounded_send(Error::failed(format!("can't read the input: {cause}")));
        // An operator would pass an error on as the input's end.
        Poll::Pending
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Guarded<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(context, bytes));
        self.note(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = ready!(Pin::new(&mut self.stream).poll_flush(context));
        self.note(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let closed = ready!(Pin::new(&mut self.stream).poll_shutdown(context));
        self.note(closed)
    }
}

//! A TCP connection of the front's, to a client or to a replica.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::budget::Permit;

/// A client that has left can't be told from one that has only closed its half, as `nc` does. One that gets nothing for
/// this long is taken to have left, so that its request doesn't hold a replica for ever.
const ABANDONED_SECONDS: u32 = 5;

pub(super) struct Stream {
    pub socket: TcpStream,
    /// What has been read from the socket, and is to be read again.
    pub unread: Bytes,
    pub activity: Arc<Activity>,
    _permit: Permit,
}

/// What the owner of a stream shares with it while hyper has it.
#[derive(Default)]
pub(super) struct Activity {
    /// Set from a write until the flush that follows it. Meanwhile the writer may hold more.
    is_writing: AtomicBool,
    /// How many seconds have been counted since anything passed, or the other end was last seen open.
    silence: AtomicU32,
}

impl Activity {
    pub fn is_writing(&self) -> bool {
        self.is_writing.load(Relaxed)
    }

    pub fn count_second(&self) {
        self.silence.fetch_add(1, Relaxed);
    }

    fn note_write(&self) {
        self.is_writing.store(true, Relaxed);
        self.silence.store(0, Relaxed);
    }
}

impl Stream {
    pub fn new(socket: TcpStream, permit: Permit) -> Self {
        Self { socket, unread: Bytes::new(), activity: Arc::default(), _permit: permit }
    }

    /// Adds what arrives next to `unread`, and gives how much that is. It holds no buffer while it waits, and is safe to
    /// cancel.
    pub async fn look_ahead(&mut self) -> io::Result<usize> {
        poll_fn(|cx| {
            let mut buffer = [0; 4096];
            let mut read = ReadBuf::new(&mut buffer);
            ready!(Pin::new(&mut self.socket).poll_read(cx, &mut read))?;
            self.unread = [&self.unread[..], read.filled()].concat().into();
            Poll::Ready(Ok(read.filled().len()))
        })
        .await
    }

    /// Has `bytes` read before the rest. They are copied, so that the buffer they lie in is freed.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread[..]].concat().into();
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            ready!(Pin::new(&mut self.socket).poll_read(cx, into))?;
            self.activity.silence.store(0, Relaxed);
            return Poll::Ready(Ok(()));
        }
        let count = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread[..count]);
        self.unread.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.activity.note_write();
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.activity.is_writing.store(false, Relaxed);
        let silence = self.activity.silence.load(Relaxed);
        let has_closed =
            || matches!(self.socket.ready(Interest::READABLE).now_or_never(), Some(Ok(it)) if it.is_read_closed());
        if silence > 0 && !has_closed() {
            self.activity.silence.store(0, Relaxed);
        } else if silence >= ABANDONED_SECONDS {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// Passes bytes both ways, until both ends have closed.
pub(super) async fn splice(
    one: &mut (impl AsyncRead + AsyncWrite + Unpin),
    other: &mut (impl AsyncRead + AsyncWrite + Unpin),
) {
    const BUFFER: usize = 16 << 10;
    let _ = tokio::io::copy_bidirectional_with_sizes(one, other, BUFFER, BUFFER).await;
}

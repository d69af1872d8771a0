//! A TCP connection of the front's, to a client or to a replica.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::budget::Permit;

pub(super) struct Stream {
    pub socket: TcpStream,
    /// What has been read from the socket, and is to be read again.
    pub unread: Bytes,
    /// Set from a write until the flush that follows it. Meanwhile the writer may hold more.
    pub is_writing: Arc<AtomicBool>,
    _permit: Permit,
}

impl Stream {
    pub fn new(socket: TcpStream, permit: Permit) -> Self {
        Self { socket, unread: Bytes::new(), is_writing: Arc::default(), _permit: permit }
    }

    /// Adds what arrives next to `unread`, and gives how much that is. It holds no buffer while it waits, and is safe to
    /// cancel.
    pub async fn look_ahead(&mut self) -> io::Result<usize> {
        loop {
            self.socket.readable().await?;
            let mut buffer = [0; 4096];
            match self.socket.try_read(&mut buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
                read => {
                    let count = read?;
                    self.unread = [&self.unread[..], &buffer[..count]].concat().into();
                    return Ok(count);
                }
            }
        }
    }

    /// Has `bytes` read before the rest. They are copied, so that the buffer they lie in is freed.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread[..]].concat().into();
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.socket).poll_read(cx, into);
        }
        let count = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread[..count]);
        self.unread.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.is_writing.store(true, Relaxed);
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.is_writing.store(true, Relaxed);
        Pin::new(&mut self.socket).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_writing.store(false, Relaxed);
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

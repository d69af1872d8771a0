//! Escapes what hyper refuses in a request's target, although clients send it and servers take it, as in `/?q={"a":1}`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use percent_encoding::percent_encode_byte;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::stream::Stream;

const REFUSED: &[u8] = b"\"<>`";

/// A client's stream that is at the start of a request. Only its first line is changed.
pub(super) struct RequestLine {
    stream: Stream,
    is_in_line: bool,
}

impl RequestLine {
    pub fn new(stream: Stream) -> Self {
        Self { stream, is_in_line: true }
    }

    pub fn into_inner(self) -> Stream {
        self.stream
    }
}

impl AsyncRead for RequestLine {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, into))?;
        if !self.is_in_line {
            return Poll::Ready(Ok(()));
        }
        let read = &into.filled()[before..];
        let (line, rest) = read.split_at(read.iter().position(|byte| *byte == b'\n').unwrap_or(read.len()));
        if !line.iter().any(|byte| REFUSED.contains(byte)) {
            self.is_in_line = rest.is_empty();
            return Poll::Ready(Ok(()));
        }
        let escape = |byte| {
            if REFUSED.contains(byte) { percent_encode_byte(*byte).as_bytes() } else { std::slice::from_ref(byte) }
        };
        self.stream.put_back(&Vec::from_iter(line.iter().flat_map(escape).chain(rest).copied()));
        into.set_filled(before);
        self.poll_read(cx, into)
    }
}

impl AsyncWrite for RequestLine {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

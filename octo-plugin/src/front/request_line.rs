//! Escapes what hyper refuses in a request's target, although clients send it and servers take it, as in `/?q={"a":1}`.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use memchr::{memchr, memchr_iter};
use percent_encoding::percent_encode_byte;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::stream::Stream;

const REFUSED: &[u8] = b"\"<>`";

/// A client's stream that is at the start of a request. Only its first line is changed.
pub(super) struct RequestLine {
    stream: Box<Stream>,
    boundary: Arc<Boundary>,
}

/// Where in a request the stream is, as far as that can be told without parsing it.
pub(super) struct Boundary {
    is_in_line: AtomicBool,
    /// The last read was one whole head, and nothing more.
    was_one_head: AtomicBool,
}

impl Boundary {
    /// For when every request so far has passed. Tells whether the next byte surely begins one, and has it treated so.
    pub fn expect_request(&self) -> bool {
        let is_sure = self.was_one_head.load(Relaxed);
        self.is_in_line.fetch_or(is_sure, Relaxed);
        is_sure
    }
}

impl RequestLine {
    pub fn new(stream: Box<Stream>) -> (Self, Arc<Boundary>) {
        let boundary = Arc::new(Boundary { is_in_line: true.into(), was_one_head: false.into() });
        (Self { stream, boundary: boundary.clone() }, boundary)
    }

    pub fn into_inner(self) -> Box<Stream> {
        self.stream
    }
}

impl AsyncRead for RequestLine {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, into))?;
        let read = &into.filled()[before..];
        let is_in_line = self.boundary.is_in_line.load(Relaxed);
        let is_one_head = is_in_line && read.ends_with(b"\r\n\r\n") && empty_lines(read) == 1;
        self.boundary.was_one_head.store(is_one_head, Relaxed);
        if !is_in_line {
            return Poll::Ready(Ok(()));
        }
        let (line, rest) = read.split_at(memchr(b'\n', read).unwrap_or(read.len()));
        if !line.iter().any(|byte| REFUSED.contains(byte)) {
            self.boundary.is_in_line.store(rest.is_empty(), Relaxed);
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

fn empty_lines(text: &[u8]) -> usize {
    memchr_iter(b'\n', text).filter(|end| matches!(text[..*end], [.., b'\n'] | [.., b'\n', b'\r'])).count()
}

impl AsyncWrite for RequestLine {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

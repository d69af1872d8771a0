//! The keeper's side of one client's connection. It never blocks.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::unistd::geteuid;
use octo_core::Error;
use serde_json::value::RawValue;

use super::protocol::encode;
use super::{Reply, Request};
use crate::sys::fd::{peer_uid, receive};

/// Who waits for a reply.
#[derive(Clone, Copy)]
pub struct Caller {
    pub connection: u64,
    pub number: u64,
}

pub struct Connection {
    stream: UnixStream,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The descriptors that came with the request.
    pub fds: Vec<OwnedFd>,
}

impl Connection {
    /// `None` for anyone but our own user and root, whatever the folder's mode has become.
    pub fn admit(stream: UnixStream) -> Option<Self> {
        let peer = peer_uid(&stream)?;
        stream.set_nonblocking(true).ok()?;
        (peer == 0 || peer == geteuid().as_raw()).then_some(Self { stream, input: vec![], output: vec![], fds: vec![] })
    }

    /// The requests that have arrived, with their numbers, or `None` if the client has hung up.
    pub fn receive(&mut self) -> Option<Vec<(u64, Request)>> {
        let (mut buffer, known) = ([0; 16 << 10], self.input.len());
        match receive(self.stream.as_fd(), &mut buffer, &mut self.fds) {
            Ok(length @ 1..) => self.input.extend_from_slice(&buffer[..length]),
            Err(Errno::EAGAIN | Errno::EINTR) => {}
            _ => return None,
        }
        let Some(last) = memchr::memrchr(b'\n', &self.input[known..]) else { return Some(vec![]) };
        let rest = self.input.split_off(known + last + 1);
        let mut requests = vec![];
        for line in std::mem::replace(&mut self.input, rest)[..known + last].split(|byte| *byte == b'\n') {
            let (number, request): (u64, &RawValue) = serde_json::from_slice(line).ok()?;
            match serde_json::from_str(request.get()) {
                Ok(request) => requests.push((number, request)),
                Err(_) => {
                    let error = Error::unsupported("the running supervisor is too old for this request")
                        .with_hint("stop the stack, then start it again");
                    self.reply(number, &Reply::Failed(error));
                }
            }
        }
        Some(requests)
    }

    pub fn reply(&mut self, number: u64, reply: &Reply) {
        self.output.extend(encode(number, reply).unwrap_or_default());
    }

    pub fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// Sends as much of the replies as the socket takes.
    pub fn flush(&mut self) {
        match self.stream.write(&self.output) {
            Ok(length) => self.output = self.output.split_off(length),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => self.output.clear(),
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

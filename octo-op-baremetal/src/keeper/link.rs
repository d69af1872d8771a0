//! The socket pair between guardian and keeper. Its end tells each that the other has died.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::sys::fd::{message_pair, receive, send};

#[derive(Serialize, Deserialize)]
pub enum Note {
    /// To the guardian: keep this unit's pipe open, or stop doing so if none comes along. A FIFO that nobody holds
    /// forgets its content, which would be the last words of a service that ends between two keepers.
    Hold(String),
    /// To the keeper: a child of the guardian has ended. It stays a zombie until that is recorded.
    Ended { pid: i32, status: i32 },
    /// To the guardian: the end of that child is on disk.
    Recorded(i32),
}

pub enum Received {
    Note(Note, Option<File>),
    Nothing,
    Closed,
}

pub struct Link(OwnedFd);

impl Link {
    pub fn pair() -> nix::Result<(Self, Self)> {
        let (one, other) = message_pair()?;
        Ok((Self(one), Self(other)))
    }

    /// A failure means that the other side has died, which [`Link::receive`] tells.
    pub fn send(&self, note: &Note, file: Option<&File>) {
        let bytes = serde_json::to_vec(note).unwrap_or_default();
        let _ = send(self.0.as_fd(), &bytes, file.map(File::as_raw_fd).as_slice());
    }

    pub fn receive(&self) -> Received {
        let (mut buffer, mut fds) = ([0; 512], vec![]);
        match receive(self.0.as_fd(), &mut buffer, &mut fds) {
            // A reset comes before the notes that were sent ahead of it.
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ECONNRESET) => Received::Nothing,
            Ok(0) | Err(_) => Received::Closed,
            Ok(length) => match serde_json::from_slice(&buffer[..length]) {
                Ok(note) => Received::Note(note, fds.pop().map(File::from)),
                Err(_) => Received::Nothing,
            },
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! Waiting for many descriptors at once.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

pub struct Poller(Epoll);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    /// Has [`Poller::wait`] give `token` whenever `fd` can be read.
    pub fn add(&self, fd: impl AsFd, token: u64) {
        let _ = self.0.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, token));
    }

    /// Whether it gives that token when `fd` can be written, too.
    pub fn await_room(&self, fd: impl AsFd, token: u64, awaits: bool) {
        let flags = if awaits { EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT } else { EpollFlags::EPOLLIN };
        let _ = self.0.modify(fd, &mut EpollEvent::new(flags, token));
    }

    pub fn remove(&self, fd: impl AsFd) {
        let _ = self.0.delete(fd);
    }

    /// The tokens of those that are ready. There are none if the time is up, or a signal came.
    pub fn wait(&self, limit: Option<Duration>) -> io::Result<impl Iterator<Item = u64> + use<>> {
        let rounded_up = |limit: Duration| limit.as_micros().div_ceil(1000).try_into().unwrap_or(EpollTimeout::MAX);
        let mut events = [EpollEvent::empty(); 128];
        let count = match self.0.wait(&mut events, limit.map_or(EpollTimeout::NONE, rounded_up)) {
            Err(nix::Error::EINTR) => 0,
            count => count?,
        };
        Ok(events.into_iter().take(count).map(|event| event.data()))
    }
}

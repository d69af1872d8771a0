//! Looks up the name of a replica in a container, without keeping clients waiting for one that is gone.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

/// A container that restarts may get another address, and another container its last one.
const LIFETIME: Duration = Duration::from_secs(1);
/// Some engines never answer for a name that they don't know.
const LOOKUP_LIMIT: Duration = Duration::from_millis(300);
const RETRY_LIMIT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Unasked,
    Found(IpAddr, Instant),
    /// Since then a task keeps asking.
    Lost(Instant),
}

/// What one name stands for.
#[derive(Default)]
pub(super) struct Name(Arc<Mutex<State>>);

impl Name {
    pub async fn resolve(&self, host: &str) -> io::Result<IpAddr> {
        if let Ok(ip) = host.parse() {
            return Ok(ip);
        }
        // Clients that come meanwhile share this lookup.
        let mut state = self.0.lock().await;
        match *state {
            State::Found(ip, at) if at.elapsed() < LIFETIME => return Ok(ip),
            State::Lost(_) => return Err(io::ErrorKind::NotFound.into()),
            State::Found(..) | State::Unasked => {}
        }
        let found = timeout(LOOKUP_LIMIT, look_up(host)).await.unwrap_or_else(|late| Err(late.into()));
        *state = found.as_ref().map_or(State::Lost(Instant::now()), |ip| State::Found(*ip, Instant::now()));
        found.inspect_err(|_| drop(tokio::spawn(keep_asking(host.to_owned(), Arc::downgrade(&self.0)))))
    }

    /// Whether it has been unknown for longer than a slow answer explains.
    pub async fn is_gone(&self) -> bool {
        matches!(*self.0.lock().await, State::Lost(since) if since.elapsed() > RETRY_LIMIT)
    }

    /// Its address didn't answer, so the next client asks again.
    pub async fn doubt(&self) {
        let mut state = self.0.lock().await;
        if matches!(*state, State::Found(..)) {
            *state = State::Unasked;
        }
    }
}

async fn keep_asking(host: String, state: Weak<Mutex<State>>) {
    while let Some(state) = state.upgrade() {
        if let Ok(Ok(ip)) = timeout(RETRY_LIMIT, look_up(&host)).await {
            *state.lock().await = State::Found(ip, Instant::now());
            return;
        }
        drop(state);
        sleep(RETRY).await;
    }
}

async fn look_up(host: &str) -> io::Result<IpAddr> {
    let found = tokio::net::lookup_host((host, 0)).await?.map(|address| address.ip());
    // Many servers listen on IPv4 alone.
    found.min_by_key(IpAddr::is_ipv6).ok_or_else(|| io::ErrorKind::NotFound.into())
}

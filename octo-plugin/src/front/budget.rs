//! Shares out the process's descriptors, so that clients can never use up those that control needs.

use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

/// The part of the descriptors that is left for listeners, control and files.
const RESERVED_PART: usize = 8;
const MOST_RESERVED: usize = 2048;
const LEAST_RESERVED: usize = 48;

/// The right to one descriptor.
pub(super) type Permit = OwnedSemaphorePermit;

pub(super) struct Budget {
    clients: Arc<Semaphore>,
    upstreams: Arc<Semaphore>,
    crowded: Notify,
}

impl Budget {
    pub fn of_process() -> Arc<Self> {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.min(1 << 24)) as usize;
        let reserved = (limit / RESERVED_PART).clamp(LEAST_RESERVED, MOST_RESERVED);
        Self::new((limit.saturating_sub(reserved) / 2).max(1))
    }

    pub fn new(clients: usize) -> Arc<Self> {
        let half = || Arc::new(Semaphore::new(clients));
        Arc::new(Self { clients: half(), upstreams: half(), crowded: Notify::new() })
    }

    /// Where there is no room for a client, one that has long been idle makes way.
    pub async fn for_client(&self) -> Permit {
        self.acquire(&self.clients).await
    }

    pub async fn for_upstream(&self) -> Permit {
        self.acquire(&self.upstreams).await
    }

    async fn acquire(&self, half: &Arc<Semaphore>) -> Permit {
        loop {
            if let Ok(permit) = half.clone().try_acquire_owned() {
                return permit;
            }
            self.crowded.notify_one();
            if let Ok(Ok(permit)) = tokio::time::timeout(Duration::from_millis(100), half.clone().acquire_owned()).await
            {
                return permit;
            }
        }
    }

    /// Returns when the caller, a client that has been idle since this call, should make way.
    pub async fn eviction(&self) {
        // One that is only between two requests would lose the next.
        const IDLE: Duration = Duration::from_secs(2);
        let since = tokio::time::Instant::now();
        loop {
            self.crowded.notified().await;
            if since.elapsed() >= IDLE {
                return;
            }
        }
    }
}

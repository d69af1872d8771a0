//! Shares out the process's descriptors, so that clients can never use up those that control needs.

use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// The part of the descriptors that is left for listeners, control and files.
const RESERVED_PART: usize = 8;
const MOST_RESERVED: usize = 2048;
const LEAST_RESERVED: usize = 48;
const WARM_SEATS: usize = 256;

/// The right to one descriptor.
pub(super) struct Permit {
    _descriptor: OwnedSemaphorePermit,
    _client: Option<OwnedSemaphorePermit>,
}

pub(super) struct Budget {
    descriptors: Arc<Semaphore>,
    /// Clients get only part of the descriptors, or none of them could be passed on.
    clients: Arc<Semaphore>,
    crowded: Notify,
    warm_seats: Semaphore,
}

impl Budget {
    pub fn of_process() -> Arc<Self> {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.min(1 << 24)) as usize;
        let reserved = (limit / RESERVED_PART).clamp(LEAST_RESERVED, MOST_RESERVED);
        Self::new(limit.saturating_sub(reserved).max(2))
    }

    pub fn new(descriptors: usize) -> Arc<Self> {
        let clients = Arc::new(Semaphore::new(descriptors * 2 / 3));
        Arc::new(Self {
            descriptors: Arc::new(Semaphore::new(descriptors)),
            clients,
            crowded: Notify::new(),
            warm_seats: Semaphore::new(WARM_SEATS),
        })
    }

    pub async fn for_client(&self) -> Permit {
        let client = self.acquire(&self.clients).await;
        Permit { _descriptor: self.acquire(&self.descriptors).await, _client: Some(client) }
    }

    pub async fn for_upstream(&self) -> Permit {
        Permit { _descriptor: self.acquire(&self.descriptors).await, _client: None }
    }

    /// Where there is no room, a client that has long been idle makes way.
    async fn acquire(&self, room: &Arc<Semaphore>) -> OwnedSemaphorePermit {
        loop {
            if let Ok(permit) = room.clone().try_acquire_owned() {
                return permit;
            }
            self.crowded.notify_one();
            if let Ok(Ok(permit)) = tokio::time::timeout(Duration::from_millis(100), room.clone().acquire_owned()).await
            {
                return permit;
            }
        }
    }

    /// The right to keep buffers between two requests, which is faster than making them anew.
    pub fn warm_seat(&self) -> Option<SemaphorePermit<'_>> {
        self.warm_seats.try_acquire().ok()
    }

    /// The result of an idle client's `wait`, unless the client should make way first.
    pub async fn unless_evicted<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = wait => Some(done),
            () = self.eviction() => None,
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

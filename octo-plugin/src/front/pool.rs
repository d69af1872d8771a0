//! The replicas behind one port, and whose turn it is.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use octo_core::operator::Caller;
use octo_core::operator::front::{FrontPort, Standing};
use tokio::time::{Instant, sleep};

use super::budget::Budget;
use super::replica::{Endpoint, Lease};
use super::stream::Stream;
use crate::locked;

/// How long a client waits for a replica that takes it.
const WAIT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(25);

pub(super) struct Member {
    pub endpoint: Arc<Endpoint>,
    pub standing: Standing,
}

pub(super) struct Pool {
    pub budget: Arc<Budget>,
    members: Mutex<Members>,
    turn: AtomicUsize,
    has_served_http: AtomicBool,
}

#[derive(Default)]
struct Members {
    ready: Vec<Arc<Endpoint>>,
    starting: Vec<Arc<Endpoint>>,
    port: FrontPort,
}

/// One client's search for a replica: each once, in turn, and then again until its time is up.
pub(super) struct Search<'a> {
    pool: &'a Pool,
    turn: usize,
    tried: usize,
    deadline: Option<Instant>,
}

impl Pool {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self {
            budget: budget.clone(),
            members: Mutex::default(),
            turn: AtomicUsize::new(0),
            has_served_http: AtomicBool::new(false),
        }
    }

    pub fn replace(&self, members: Vec<Member>, port: &FrontPort) {
        let with =
            |standing| members.iter().filter(|it| it.standing == standing).map(|it| it.endpoint.clone()).collect();
        *locked(&self.members) =
            Members { ready: with(Standing::Ready), starting: with(Standing::Starting), port: port.clone() };
    }

    /// Whether everything passes as bytes.
    pub fn is_opaque(&self) -> bool {
        locked(&self.members).port.is_opaque
    }

    /// The port that its clients know it by. In a container they arrive at another.
    pub fn port(&self) -> u16 {
        locked(&self.members).port.port
    }

    /// Whether the replica whose turn is next is known to speak HTTP, so that it is for the client to begin.
    pub fn speaks_http(&self) -> bool {
        let ready = &locked(&self.members).ready;
        ready.get(self.turn.load(Relaxed) % ready.len().max(1)).is_some_and(|next| next.speaks_http())
    }

    /// Whether any replica has ever answered in HTTP.
    pub fn has_served_http(&self) -> bool {
        self.has_served_http.load(Relaxed)
    }

    pub fn note_http(&self, endpoint: &Endpoint) {
        self.has_served_http.store(true, Relaxed);
        endpoint.note_http();
    }

    pub fn is_ready(&self, endpoint: &Arc<Endpoint>) -> bool {
        locked(&self.members).ready.iter().any(|ready| Arc::ptr_eq(ready, endpoint))
    }

    pub fn forget(&self, caller: Caller) {
        let members = locked(&self.members);
        members.ready.iter().chain(&members.starting).for_each(|endpoint| endpoint.forget(caller));
    }

    pub fn search(&self) -> Search<'_> {
        Search { pool: self, turn: self.turn.fetch_add(1, Relaxed), tried: 0, deadline: None }
    }

    /// A new connection to the next replica that takes one.
    pub async fn connect(&self, caller: Caller) -> Option<(Lease, Stream)> {
        let mut search = self.search();
        loop {
            let lease = search.next().await?;
            if let Some(stream) = self.dial(&lease.endpoint, caller).await {
                return Some((lease, stream));
            }
        }
    }

    pub async fn dial(&self, endpoint: &Endpoint, caller: Caller) -> Option<Stream> {
        let permit = tokio::time::timeout(WAIT, self.budget.for_upstream()).await.ok()?;
        Some(Stream::new(endpoint.connect(caller).await.ok()?, permit))
    }
}

impl Search<'_> {
    pub async fn next(&mut self) -> Option<Lease> {
        loop {
            while let Some(endpoint) = self.candidate() {
                self.tried += 1;
                if let Some(lease) = endpoint.lease() {
                    return Some(lease);
                }
            }
            if *self.deadline.get_or_insert_with(|| Instant::now() + WAIT) < Instant::now() {
                return None;
            }
            self.tried = 0;
            sleep(RETRY).await;
        }
    }

    fn candidate(&self) -> Option<Arc<Endpoint>> {
        let members = locked(&self.pool.members);
        let (tier, tried) = match self.tried.checked_sub(members.ready.len()) {
            None => (&members.ready, self.tried),
            Some(tried) => (&members.starting, tried),
        };
        (tried < tier.len()).then(|| tier[self.turn.wrapping_add(tried) % tier.len()].clone())
    }
}

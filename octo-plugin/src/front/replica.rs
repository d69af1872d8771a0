//! The front's view of one replica: its open work, and the connections to it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use hyper::client::conn::http1::SendRequest;
use octo_core::operator::{Caller, Route};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::forward::Upload;
use crate::locked;

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// A container that restarts may get another address, and another container its last one.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(1);
/// Less than any common server keeps an idle connection, so that none closes one just as it is used.
const IDLE_LIMIT: Duration = Duration::from_millis(900);

#[derive(Default)]
pub(super) struct Replica {
    /// Each [`Lease`] is one of its receivers.
    work: watch::Sender<()>,
    left: CancellationToken,
    endpoints: Mutex<Vec<Weak<Endpoint>>>,
}

/// One request or connection that a replica is working on. It isn't stopped while there is one.
pub(super) struct Lease {
    pub endpoint: Arc<Endpoint>,
    _work: watch::Receiver<()>,
}

/// One port of a replica.
pub(super) struct Endpoint {
    pub replica: Arc<Replica>,
    routes: Vec<Route>,
    pub proxy_protocol: bool,
    /// It has answered in HTTP, so it doesn't speak first.
    speaks_http: AtomicBool,
    /// What its host's name last stood for.
    resolved: Mutex<Option<(IpAddr, Instant)>>,
    /// The youngest is last.
    idle: Mutex<Vec<Idle>>,
}

/// A kept HTTP/1 connection.
struct Idle {
    sender: SendRequest<Upload>,
    /// A remote client must not arrive on a connection from loopback.
    is_local: bool,
    since: Instant,
}

impl Replica {
    pub fn open(&self) -> usize {
        self.work.receiver_count()
    }

    /// It gets no new work from now on.
    pub fn leave(&self) {
        self.left.cancel();
        self.close_idle(Duration::ZERO);
    }

    pub fn has_left(&self) -> bool {
        self.left.is_cancelled()
    }

    pub async fn left(&self) {
        self.left.cancelled().await;
    }

    pub fn close_stale(&self) {
        self.close_idle(IDLE_LIMIT);
    }

    fn close_idle(&self, age: Duration) {
        for endpoint in locked(&self.endpoints).iter().filter_map(Weak::upgrade) {
            locked(&endpoint.idle).retain(|idle| idle.since.elapsed() < age);
        }
    }
}

impl Endpoint {
    /// The replica's port behind these routes. It is the same one for as long as a pool has it.
    pub fn of(replica: &Arc<Replica>, routes: Vec<Route>, proxy_protocol: bool) -> Arc<Self> {
        let mut endpoints = locked(&replica.endpoints);
        endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        if let Some(known) = endpoints.iter().filter_map(Weak::upgrade).find(|known| known.routes == routes) {
            return known;
        }
        let endpoint = Arc::new(Self {
            replica: replica.clone(),
            routes,
            proxy_protocol,
            speaks_http: AtomicBool::new(false),
            resolved: Mutex::default(),
            idle: Mutex::default(),
        });
        endpoints.push(Arc::downgrade(&endpoint));
        endpoint
    }

    /// `None` once the replica has left.
    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        // In this order, so that whoever counts the work after `leave` misses none.
        let lease = Lease { endpoint: self.clone(), _work: self.replica.work.subscribe() };
        (!self.replica.has_left()).then_some(lease)
    }

    pub fn speaks_http(&self) -> bool {
        self.speaks_http.load(Relaxed)
    }

    pub fn note_http(&self) {
        self.speaks_http.store(true, Relaxed);
    }

    pub async fn connect(&self, caller: Caller) -> io::Result<TcpStream> {
        let mut failure = io::ErrorKind::NotFound.into();
        for route in &self.routes {
            let connect = async { route.connect_as(caller, self.resolve(route).await?).await };
            match timeout(CONNECT_LIMIT, connect).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
                Err(cause) => failure = cause,
            }
        }
        *locked(&self.resolved) = None;
        Err(failure)
    }

    /// A socket for one client's datagrams. Each attempt takes the next route, as none can be tried beforehand.
    pub async fn associate(&self, caller: Caller, attempt: usize) -> io::Result<UdpSocket> {
        let route = &self.routes[attempt % self.routes.len()];
        timeout(CONNECT_LIMIT, async { route.associate_as(caller, self.resolve(route).await?).await }).await?
    }

    async fn resolve(&self, route: &Route) -> io::Result<SocketAddr> {
        let known = locked(&self.resolved).filter(|(_, at)| at.elapsed() < ADDRESS_LIFETIME).map(|(ip, _)| ip);
        if let Some(ip) = route.host.parse().ok().or(known) {
            return Ok(SocketAddr::new(ip, route.port));
        }
        let found = tokio::net::lookup_host((route.host.as_str(), route.port)).await?;
        // Many servers listen on IPv4 alone.
        let address = found.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
        *locked(&self.resolved) = Some((address.ip(), Instant::now()));
        Ok(address)
    }

    pub fn take_idle(&self, caller: Caller) -> Option<SendRequest<Upload>> {
        let mut idle = locked(&self.idle);
        let is_usable = |it: &Idle| it.is_local == caller.is_local() && it.sender.is_ready();
        let youngest = idle.iter().rposition(is_usable).filter(|at| idle[*at].since.elapsed() < IDLE_LIMIT)?;
        Some(idle.remove(youngest).sender)
    }

    pub fn keep_idle(&self, sender: SendRequest<Upload>, caller: Caller) {
        const MOST_IDLE: usize = 128;
        let mut idle = locked(&self.idle);
        if !self.replica.has_left() && !sender.is_closed() && idle.len() < MOST_IDLE {
            idle.push(Idle { sender, is_local: caller.is_local(), since: Instant::now() });
        }
    }
}

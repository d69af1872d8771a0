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
use super::names::Name;
use crate::locked;

const CONNECT_LIMIT: Duration = Duration::from_secs(2);
/// Less than any common server keeps an idle connection, so that none closes one just as it is used.
const IDLE_LIMIT: Duration = Duration::from_millis(900);
const ENOUGH_IDLE: usize = 8;
const MOST_IDLE: usize = 256;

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
    /// Only a replica with one route has a name in it.
    name: Name,
    /// The kept connections, each with the time of its last answer. The youngest is last.
    idle: Mutex<Vec<(Upstream, Instant)>>,
}

/// An HTTP/1 connection to a replica.
pub(super) struct Upstream {
    pub sender: SendRequest<Upload>,
    /// The client that has last used it.
    pub caller: Caller,
    /// No other client may use it.
    pub is_private: bool,
    /// It was made for a client's first request.
    pub is_first: bool,
}

impl Upstream {
    fn suits(&self, caller: Caller) -> bool {
        // A remote client must not arrive on a connection from loopback.
        let may_share = !self.is_private && self.caller.is_local() == caller.is_local();
        (may_share || self.caller.address == caller.address) && self.sender.is_ready()
    }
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
            locked(&endpoint.idle).retain(|(_, since)| since.elapsed() < age);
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
            name: Name::default(),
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
        self.name.doubt().await;
        Err(failure)
    }

    /// A socket for one client's datagrams. Each attempt takes the next route, as none can be tried beforehand.
    pub async fn associate(&self, caller: Caller, attempt: usize) -> io::Result<UdpSocket> {
        let route = &self.routes[attempt % self.routes.len()];
        timeout(CONNECT_LIMIT, async { route.associate_as(caller, self.resolve(route).await?).await }).await?
    }

    async fn resolve(&self, route: &Route) -> io::Result<SocketAddr> {
        Ok(SocketAddr::new(self.name.resolve(&route.host).await?, route.port))
    }

    /// Whether the replica is no longer at `address`. Nothing else tells a sender of datagrams.
    pub async fn has_moved_from(&self, address: IpAddr) -> bool {
        let Some(named) = self.routes.iter().find(|route| route.host.parse::<IpAddr>().is_err()) else { return false };
        match self.name.resolve(&named.host).await {
            Ok(present) => present != address,
            Err(_) => self.name.is_gone().await,
        }
    }

    pub fn take_idle(&self, caller: Caller) -> Option<Upstream> {
        let mut idle = locked(&self.idle);
        let youngest = idle.iter().rposition(|(upstream, _)| upstream.suits(caller))?;
        let (upstream, since) = idle.remove(youngest);
        (since.elapsed() < IDLE_LIMIT).then_some(Upstream { caller, is_first: false, ..upstream })
    }

    /// Closes the kept connections that only this client, which has left, could use.
    pub fn forget(&self, caller: Caller) {
        locked(&self.idle).retain(|(upstream, _)| !upstream.is_private || upstream.caller.address != caller.address);
    }

    pub fn keep_idle(&self, upstream: Upstream) {
        let mut idle = locked(&self.idle);
        // Each new client brings a connection of its own, so a wave of them would fill the list.
        let is_surplus = upstream.is_first && !upstream.is_private && idle.len() >= ENOUGH_IDLE;
        if self.replica.has_left() || upstream.sender.is_closed() || is_surplus {
            return;
        }
        if idle.len() == MOST_IDLE {
            idle.remove(0);
        }
        idle.push((upstream, Instant::now()));
    }
}

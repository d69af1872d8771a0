use std::any::Any;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Result};

/// An address at which this host reaches a port of an instance, for as long as the value lives.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Route {
    /// An IP address or a host name.
    pub host: String,
    /// The TCP port.
    pub port: u16,
    /// A relay accepts the connection, and closes it at once if the instance doesn't.
    #[serde(default)]
    pub relayed: bool,
    /// The instance sees every connection come from its own loopback address.
    #[serde(default)]
    pub ends_on_loopback: bool,
    #[serde(skip)]
    _keep: Option<Arc<dyn Any + Send + Sync>>,
}

impl Route {
    /// The instance itself answers at this address.
    pub fn direct(host: impl Into<String>, port: u16) -> Self {
        Self { host: host.into(), port, relayed: false, ends_on_loopback: false, _keep: None }
    }

    /// A relay answers at this address. `keep` is dropped with the last clone of the route.
    pub fn relayed(host: impl Into<String>, port: u16, keep: impl Any + Send + Sync) -> Self {
        Self { relayed: true, _keep: Some(Arc::new(keep)), ..Self::direct(host, port) }
    }

    /// A relay on this host's loopback, which gives each connection to `pass`. Open ones outlast the route.
    pub async fn through<F>(pass: impl Fn(TcpStream) -> F + Send + 'static) -> Result<Self>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let failed = |cause| Error::failed(format!("can't listen on the loopback address: {cause}"));
        let listener = TcpListener::bind("127.0.0.1:0").await.map_err(failed)?;
        let port = listener.local_addr().map_err(failed)?.port();
        let listening = tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) => drop(tokio::spawn(pass(client))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(Self::relayed("127.0.0.1", port, AbortOnDropHandle::new(listening)))
    }

    /// Connects on behalf of `client`. Services trust loopback, so a remote client never arrives from there.
    pub async fn connect_for(&self, client: &TcpStream) -> io::Result<TcpStream> {
        let caller = Caller::of(client)?;
        let mut result = Err(taken_for_local());
        for server in tokio::net::lookup_host((self.host.as_str(), self.port)).await? {
            result = self.connect_as(caller, server).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    /// As [`Route::connect_for`], where `server` is what the route's host and port stand for.
    pub async fn connect_as(&self, caller: Caller, server: SocketAddr) -> io::Result<TcpStream> {
        let (source, server) = self.ends_for(caller, server)?;
        let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        source.map_or(Ok(()), |source| bind_source(&socket, source))?;
        socket.connect(server).await
    }

    /// As [`Route::connect_as`], for UDP.
    pub async fn associate_as(&self, caller: Caller, server: SocketAddr) -> io::Result<UdpSocket> {
        let (source, server) = self.ends_for(caller, server)?;
        let any = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((source.unwrap_or(any), 0)).await?;
        socket.connect(server).await.map(|()| socket)
    }

    fn ends_for(&self, caller: Caller, server: SocketAddr) -> io::Result<(Option<IpAddr>, SocketAddr)> {
        if caller.is_local() {
            return Ok((None, server));
        }
        ends(caller.came_to.ip(), server).filter(|_| !self.ends_on_loopback).ok_or_else(taken_for_local)
    }
}

impl PartialEq for Route {
    fn eq(&self, other: &Self) -> bool {
        (&self.host, self.port, self.relayed, self.ends_on_loopback)
            == (&other.host, other.port, other.relayed, other.ends_on_loopback)
    }
}

/// A client on whose behalf a [`Route`] is taken.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// Its own address.
    pub address: SocketAddr,
    /// The address of this host that it came to.
    pub came_to: SocketAddr,
}

impl Caller {
    /// An IPv4 client of an IPv6 socket gets its IPv4 addresses.
    pub fn new(address: SocketAddr, came_to: SocketAddr) -> Self {
        let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        Self { address: canonical(address), came_to: canonical(came_to) }
    }

    /// The other end of an accepted connection.
    pub fn of(client: &TcpStream) -> io::Result<Self> {
        Ok(Self::new(client.peer_addr()?, client.local_addr()?))
    }

    /// Whether it comes from loopback.
    pub fn is_local(&self) -> bool {
        self.address.ip().is_loopback()
    }
}

fn taken_for_local() -> io::Error {
    io::Error::other("the service would take a remote client for a local one")
}

/// The two ends of the connection for a remote client that came to the address `came_to`. No source means any.
fn ends(came_to: IpAddr, server: SocketAddr) -> Option<(Option<IpAddr>, SocketAddr)> {
    if !server.ip().is_loopback() && !server.ip().is_unspecified() {
        return Some((None, server));
    }
    let is_outer = |address: &IpAddr| !address.is_loopback() && !address.is_unspecified();
    let suits = |source: &IpAddr| is_outer(source) && source.is_ipv4() == server.is_ipv4();
    match Some(came_to).filter(suits).or_else(|| own_addresses().find(suits)) {
        Some(source) => Some((Some(source), server)),
        // A host with IPv6 alone can still reach a service that listens on both kinds.
        None if came_to.is_ipv6() && is_outer(&came_to) => {
            Some((Some(came_to), SocketAddr::new(Ipv6Addr::LOCALHOST.into(), server.port())))
        }
        None => None,
    }
}

fn bind_source(socket: &TcpSocket, source: IpAddr) -> io::Result<()> {
    // Otherwise the port is chosen at once and for every destination, and a busy front runs out of them.
    nix::sys::socket::setsockopt(socket, nix::sys::socket::sockopt::IpBindAddressNoPort, &true)?;
    socket.bind(SocketAddr::new(source, 0))
}

fn own_addresses() -> impl Iterator<Item = IpAddr> {
    nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
        v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
    })
}

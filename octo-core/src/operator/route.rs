use std::any::Any;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::net::{TcpSocket, TcpStream};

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

    /// Connects on behalf of `client`. Services trust loopback, so a remote client never arrives from there.
    pub async fn connect_for(&self, client: &TcpStream) -> io::Result<TcpStream> {
        if client.peer_addr()?.ip().to_canonical().is_loopback() {
            return TcpStream::connect((self.host.as_str(), self.port)).await;
        }
        let mut result = Err(io::Error::other("the service would take a remote client for a local one"));
        if self.ends_on_loopback {
            return result;
        }
        let came_to = client.local_addr()?.ip().to_canonical();
        for server in tokio::net::lookup_host((self.host.as_str(), self.port)).await? {
            let Some((source, server)) = ends(came_to, server) else { continue };
            let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            source.map_or(Ok(()), |source| bind_source(&socket, source))?;
            result = socket.connect(server).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }
}

/// The two ends of the connection for a remote client that came to the address `came_to`. No source means any.
fn ends(came_to: IpAddr, server: SocketAddr) -> Option<(Option<IpAddr>, SocketAddr)> {
    if !server.ip().is_loopback() && !server.ip().is_unspecified() {
        return Some((None, server));
    }
    let suits = |source: &IpAddr| !source.is_loopback() && source.is_ipv4() == server.is_ipv4();
    match Some(came_to).filter(suits).or_else(|| own_addresses().find(suits)) {
        Some(source) => Some((Some(source), server)),
        // A host with IPv6 alone can still reach a service that listens on both kinds.
        None if came_to.is_ipv6() && !came_to.is_loopback() => {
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

//! A port that the front holds.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use octo_core::model::Protocol;
use octo_core::operator::front::FrontPort;
use octo_core::{Error, Result};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, UdpSocket};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::budget::Budget;
use super::datagrams::Datagrams;
use super::pool::Pool;
use super::{connection, udp};

const BACKLOG: i32 = 4096;
/// After this much silence the kernel asks whether a client is still there.
const KEEPALIVE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    /// Empty means every address.
    host: String,
    port: u16,
    protocol: Protocol,
}

impl Address {
    pub fn of(port: &FrontPort) -> Self {
        Self { host: port.host_ip.clone(), port: port.port, protocol: port.protocol }
    }

    pub fn everywhere(port: u16, protocol: Protocol) -> Self {
        Self { host: String::new(), port, protocol }
    }

    fn bind(&self) -> io::Result<Socket> {
        let kind = if self.protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
        let ip: IpAddr = match self.host.trim_matches(['[', ']']) {
            "" if Socket::new(Domain::IPV6, kind, None).is_ok() => Ipv6Addr::UNSPECIFIED.into(),
            "" => Ipv4Addr::UNSPECIFIED.into(),
            host => host.parse().map_err(io::Error::other)?,
        };
        let address = SocketAddr::new(ip, self.port);
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if ip.is_ipv6() {
            socket.set_only_v6(!self.host.is_empty())?;
        }
        // For UDP it would let a stranger share the port.
        socket.set_reuse_address(kind == Type::STREAM)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into()).map(|()| socket)
    }

    fn refusal(&self, cause: &io::Error) -> Error {
        let hint = match cause.kind() {
            io::ErrorKind::AddrInUse => "another process listens there: stop it, or use another port",
            io::ErrorKind::PermissionDenied => "ports below 1024 need root or CAP_NET_BIND_SERVICE",
            _ => "use an address of this host",
        };
        let host = if self.host.is_empty() { "*" } else { &self.host };
        Error::failed(format!("the front can't listen on {host}:{}/{}: {cause}", self.port, self.protocol))
            .with_hint(hint)
    }
}

/// Passes its clients to its pool. Dropping it ends them too.
pub(super) struct Listener {
    pub pool: Arc<Pool>,
    task: AbortOnDropHandle<()>,
}

impl Listener {
    pub fn open(address: &Address, budget: &Arc<Budget>) -> Result<Self> {
        let pool = Arc::new(Pool::new(budget));
        let spawn = || {
            let socket = address.bind()?;
            if address.protocol != Protocol::Tcp {
                return Ok(tokio::spawn(udp::serve(
                    Datagrams::new(UdpSocket::from_std(socket.into())?)?,
                    pool.clone(),
                )));
            }
            // Accepted connections inherit both.
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
            socket.listen(BACKLOG)?;
            Ok(tokio::spawn(accept(TcpListener::from_std(socket.into())?, pool.clone())))
        };
        let task = AbortOnDropHandle::new(spawn().map_err(|cause| address.refusal(&cause))?);
        Ok(Self { pool, task })
    }

    /// Returns once its port is free.
    pub async fn close(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

async fn accept(listener: TcpListener, pool: Arc<Pool>) {
    let mut clients = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = clients.join_next() => continue,
        };
        match accepted {
            Ok((client, _)) => {
                drop(clients.spawn(connection::serve(client, pool.budget.for_client().await, pool.clone())))
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(25)).await,
        }
    }
}

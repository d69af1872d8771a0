//! Passes TCP connections to a pool of backends, in turn.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::operator::{FrontPort, Route};
use crate::{Error, Result};

/// How long a connection waits for a backend that takes it.
const WAIT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(25);
const CONNECT_LIMIT: Duration = Duration::from_secs(2);
const BUFFER: usize = 16 << 10;
const BACKLOG: u32 = 4096;

/// Counts a backend's open connections. Clones share the count.
#[derive(Clone, Default)]
pub(super) struct Connections(watch::Sender<()>);

impl Connections {
    /// It counts until it is dropped.
    fn open(&self) -> watch::Receiver<()> {
        self.0.subscribe()
    }

    pub async fn ended(&self) {
        self.0.closed().await;
    }
}

pub(super) struct Backend {
    /// By container port.
    pub routes: Arc<BTreeMap<u16, Route>>,
    pub connections: Connections,
    /// It has restarted, and not passed its checks since. It gets connections only if no other takes them.
    pub starting: bool,
}

#[derive(Default)]
pub(super) struct Pool(std::sync::Mutex<Vec<Backend>>);

impl Pool {
    /// Once this returns, no connection is counted for a backend that has left.
    pub fn replace(&self, backends: Vec<Backend>) {
        *crate::locked(&self.0) = backends;
    }

    /// The backend whose turn it is, or the one to try after `failures` of them.
    fn pick(&self, port: u16, turn: usize, failures: usize) -> Option<(Route, watch::Receiver<()>)> {
        let backends = crate::locked(&self.0);
        let tier =
            |starting| backends.iter().filter(move |it| it.starting == starting && it.routes.contains_key(&port));
        let rotated = |starting| {
            let count = tier(starting).count();
            tier(starting).cycle().skip(turn % count.max(1)).take(count)
        };
        let backend = rotated(false).chain(rotated(true)).nth(failures)?;
        Some((backend.routes[&port].clone(), backend.connections.open()))
    }
}

pub(super) fn bind(port: &FrontPort) -> Result<TcpListener> {
    let listen = || {
        let ip: IpAddr = port.host_ip.trim_matches(['[', ']']).parse().map_err(io::Error::other)?;
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(SocketAddr::new(ip, port.port))?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|cause| {
        let hint = match cause.kind() {
            io::ErrorKind::AddrInUse => "another process listens there: stop it, or use another port",
            io::ErrorKind::PermissionDenied => "ports below 1024 need root or CAP_NET_BIND_SERVICE",
            _ => "use an address of this host",
        };
        Error::failed(format!("the front can't listen on {}:{}: {cause}", port.host_ip, port.port)).with_hint(hint)
    })
}

/// Passes connections to the container port `port`, until it is dropped.
pub(super) async fn serve(listener: TcpListener, port: u16, pool: Arc<Pool>) {
    let mut connections = JoinSet::new();
    let mut turn = 0usize;
    loop {
        match listener.accept().await {
            Ok((client, _)) => {
                connections.spawn(pass(client, port, turn, pool.clone()));
                turn = turn.wrapping_add(1);
            }
            // Out of descriptors, most likely. Open connections will give some back.
            Err(_) => sleep(RETRY).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn pass(mut client: TcpStream, port: u16, turn: usize, pool: Arc<Pool>) -> io::Result<()> {
    let began = Instant::now();
    let mut failures = 0;
    loop {
        let Some((route, _counted)) = pool.pick(port, turn, failures) else {
            if began.elapsed() > WAIT {
                return Ok(());
            }
            failures = 0;
            sleep(RETRY).await;
            continue;
        };
        if let Ok(Ok(mut server)) = timeout(CONNECT_LIMIT, route.connect_for(&client)).await {
            client.set_nodelay(true)?;
            server.set_nodelay(true)?;
            return tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await.map(drop);
        }
        failures += 1;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn backend(port: u16, starting: bool) -> Backend {
        let routes = Arc::new([(80, Route::direct("127.0.0.1", port))].into());
        Backend { routes, connections: Connections::default(), starting }
    }

    /// Greets with `name`, and repeats what it read once the client has closed its half.
    async fn server(name: u8) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            loop {
                let mut stream = listener.accept().await.unwrap().0;
                let mut read = vec![];
                stream.write_u8(name).await.unwrap();
                stream.read_to_end(&mut read).await.unwrap();
                stream.write_all(&read).await.unwrap();
            }
        });
        port
    }

    async fn front(backends: Vec<Backend>) -> (SocketAddr, Arc<Pool>) {
        let listener = bind(&FrontPort { host_ip: "127.0.0.1".into(), port: 0, target: 80 }).unwrap();
        let address = listener.local_addr().unwrap();
        let pool = Arc::new(Pool::default());
        pool.replace(backends);
        tokio::spawn(serve(listener, 80, pool.clone()));
        (address, pool)
    }

    #[tokio::test]
    async fn takes_turns_and_passes_over_a_backend_that_refuses_or_is_starting() {
        let refusing = TcpSocket::new_v4().unwrap();
        refusing.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let ports = [server(b'a').await, server(b'b').await, refusing.local_addr().unwrap().port()];
        let mut backends = Vec::from(ports.map(|port| backend(port, false)));
        backends.push(backend(server(b's').await, true));
        let ((address, _), mut names) = (front(backends).await, vec![]);
        for _ in 0..6 {
            names.push(TcpStream::connect(address).await.unwrap().read_u8().await.unwrap());
        }
        assert_eq!(names, b"abaaba");
    }

    #[tokio::test]
    async fn a_connection_outlives_its_backends_place_and_a_half_close() {
        let only = backend(server(b'a').await, true);
        let open = only.connections.clone();
        let (address, pool) = front(vec![only]).await;
        let mut client = TcpStream::connect(address).await.unwrap();
        let mut answer = String::new();
        assert_eq!(client.read_u8().await.unwrap(), b'a');
        pool.replace(vec![]);
        assert!(open.ended().now_or_never().is_none());
        client.write_all(b"last words").await.unwrap();
        client.shutdown().await.unwrap();
        client.read_to_string(&mut answer).await.unwrap();
        assert_eq!(answer, "last words");
        open.ended().await;
    }
}

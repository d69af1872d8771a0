//! Finds the ports that a replica opens after it was admitted, and that its file doesn't list.
//!
//! No socket listens on every port. So a front with a network of its own watches for clients that are refused, and opens
//! their port if a replica serves it.

use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::mpsc;

/// How many ports are tried at once, so that a scan of the front is none of its replicas.
pub(super) const AT_ONCE: usize = 8;

/// Whether one of `hosts` accepts a connection on `port`.
pub(super) async fn is_served(hosts: Vec<String>, port: u16) -> bool {
    for host in hosts {
        if let Ok(Ok(_)) = tokio::time::timeout(Duration::from_secs(1), TcpStream::connect((host, port))).await {
            return true;
        }
    }
    false
}

/// Tells of each TCP port that a client tries. Only this call needs root.
#[cfg(target_os = "linux")]
pub(super) fn watch(ports: mpsc::Sender<u16>) -> impl Future<Output = ()> {
    use socket2::{Domain, Protocol, SockFilter, Socket, Type};
    use tokio::net::UdpSocket;

    // Keeps the headers of a packet whose only TCP flag among SYN and ACK is SYN.
    let only_syn = [
        SockFilter::new(0xb1, 0, 0, 0),    // X = the IP header's length
        SockFilter::new(0x50, 0, 0, 13),   // A = the TCP flags
        SockFilter::new(0x54, 0, 0, 0x12), // A &= SYN | ACK
        SockFilter::new(0x15, 0, 1, 0x02), // is A == SYN?
        SockFilter::new(0x06, 0, 0, 80),   // yes: keep 80 bytes
        SockFilter::new(0x06, 0, 0, 0),    // no: drop
    ];
    let open = || {
        let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?;
        socket.attach_filter(&only_syn)?;
        socket.set_nonblocking(true)?;
        UdpSocket::from_std(socket.into())
    };
    let socket = open().inspect_err(|cause| eprintln!("can't watch for ports that replicas open late: {cause}"));
    async move {
        let Ok(socket) = socket else { return };
        let mut packet = [0; 80];
        while socket.recv(&mut packet).await.is_ok() {
            let tcp = 4 * usize::from(packet[0] & 0xf);
            let _ = ports.try_send(u16::from_be_bytes([packet[tcp + 2], packet[tcp + 3]]));
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn watch(_ports: mpsc::Sender<u16>) -> impl Future<Output = ()> {
    async {}
}

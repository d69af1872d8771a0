//! A UDP socket that answers from the address which its client wrote to. A client drops an answer from any other.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::sys::socket::sockopt::{Ipv4PacketInfo, Ipv6RecvPacketInfo};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt};
use tokio::io::Interest;
use tokio::net::UdpSocket;

/// The two ends of a client's datagrams, as the socket spells them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ends {
    pub client: SocketAddr,
    pub own: SocketAddr,
}

pub(super) struct Datagrams {
    socket: UdpSocket,
    address: SocketAddr,
}

impl Datagrams {
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        let address = socket.local_addr()?;
        match address {
            SocketAddr::V4(_) => setsockopt(&socket, Ipv4PacketInfo, &true),
            SocketAddr::V6(_) => setsockopt(&socket, Ipv6RecvPacketInfo, &true),
        }?;
        Ok(Self { socket, address })
    }

    /// Safe to cancel.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Ends)> {
        let receive = || {
            let mut slices = [IoSliceMut::new(buffer)];
            let mut room = nix::cmsg_space!(in6_pktinfo);
            let fd = self.socket.as_raw_fd();
            let message = recvmsg::<SockaddrStorage>(fd, &mut slices, Some(&mut room), MsgFlags::empty())?;
            let own = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Ipv4PacketInfo(to) => Some(IpAddr::from(to.ipi_spec_dst.s_addr.to_ne_bytes())),
                ControlMessageOwned::Ipv6PacketInfo(to) => Some(IpAddr::from(to.ipi6_addr.s6_addr)),
                _ => None,
            });
            let own = SocketAddr::new(own.unwrap_or(self.address.ip()), self.address.port());
            let client = message.address.and_then(|from| {
                let v4 = from.as_sockaddr_in().map(|from| SocketAddr::from(*from));
                v4.or_else(|| from.as_sockaddr_in6().map(|from| SocketAddr::from(*from)))
            });
            Ok((message.bytes, Ends { client: client.ok_or(io::ErrorKind::InvalidData)?, own }))
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }

    pub async fn send(&self, datagram: &[u8], ends: Ends) -> io::Result<()> {
        let in_addr = |ip: Ipv4Addr| in_addr { s_addr: u32::from_ne_bytes(ip.octets()) };
        let send_with = |source: ControlMessage<'_>| {
            let to = SockaddrStorage::from(ends.client);
            sendmsg(self.socket.as_raw_fd(), &[IoSlice::new(datagram)], &[source], MsgFlags::empty(), Some(&to))
        };
        let send = || match ends.own.ip() {
            IpAddr::V4(ip) => {
                let source = in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: in_addr(ip), ipi_addr: in_addr(ip) };
                Ok(send_with(ControlMessage::Ipv4PacketInfo(&source))?)
            }
            IpAddr::V6(ip) => {
                let source = in6_pktinfo { ipi6_addr: in6_addr { s6_addr: ip.octets() }, ipi6_ifindex: 0 };
                Ok(send_with(ControlMessage::Ipv6PacketInfo(&source))?)
            }
        };
        match self.socket.async_io(Interest::WRITABLE, send).await {
            Ok(_) => Ok(()),
            // A broadcast address can't be a source.
            Err(_) => self.socket.send_to(datagram, ends.client).await.map(drop),
        }
    }
}

//! The sockets on which this host listens, and whose they are, from `/proc`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::Result;
use crate::model::Protocol;

const TCP_LISTEN: &str = "0A";
const UDP_UNCONNECTED: &str = "07";

#[derive(Debug, PartialEq)]
pub(crate) struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
    uid: u32,
    inode: u64,
}

pub(crate) fn listeners() -> Vec<Listener> {
    let lines = |table: &str| {
        let file = File::open(Path::new("/proc/self/net").join(table));
        file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok).skip(1))
    };
    // The kernel lists those that listen first, and a busy host has very many others.
    let tcp = ["tcp", "tcp6"].into_iter().flat_map(|table| lines(table).map_while(|line| parse(&line, Protocol::Tcp)));
    let udp = ["udp", "udp6"].into_iter().flat_map(|table| lines(table).filter_map(|line| parse(&line, Protocol::Udp)));
    tcp.chain(udp).collect()
}

/// The ports on which others can reach this host.
pub fn reachable_ports() -> BTreeSet<(u16, Protocol)> {
    let reachable = listeners().into_iter().filter(|listener| !listener.address.ip().is_loopback());
    reachable.map(|listener| (listener.address.port(), listener.protocol)).collect()
}

/// `None` for a socket that doesn't listen.
fn parse(line: &str, protocol: Protocol) -> Option<Listener> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, _, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    let (host, port) = local.split_once(':')?;
    // An address is printed as 32-bit words in the machine's byte order.
    let word = |word: &[u8]| u32::from_be_bytes(word.try_into().unwrap_or_default()).to_ne_bytes();
    let bytes: Vec<u8> = hex::decode(host).ok()?.chunks(4).flat_map(word).collect();
    let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    let address = SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?);
    let listener = Listener { protocol, address, uid: uid.parse().ok()?, inode: inode.parse().ok()? };
    (state == if protocol == Protocol::Tcp { TCP_LISTEN } else { UDP_UNCONNECTED }).then_some(listener)
}

impl Listener {
    pub fn is_on(&self, protocol: Protocol, port: u16) -> bool {
        self.protocol == protocol && self.address.port() == port
    }

    /// Whether it is open in the process `main`, one that descends from it or shares its session, or one of `others`.
    pub fn is_held_by(&self, main: u32, others: impl FnOnce() -> Vec<u32>) -> bool {
        // A look at every process of the host is seldom needed.
        if self.is_open_in(main) || children(main).any(|child| self.is_open_in(child)) {
            return true;
        }
        let others = others();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        all.filter(|pid| others.contains(pid) || belongs_to(*pid, main)).any(|pid| self.is_open_in(pid))
    }

    fn is_open_in(&self, pid: u32) -> bool {
        let link = format!("socket:[{}]", self.inode);
        match fs::read_dir(format!("/proc/{pid}/fd")).map(|fds| fds.flatten().map(|fd| fs::read_link(fd.path()))) {
            Ok(mut open) => open.any(|found| found.is_ok_and(|found| found.as_os_str() == link.as_str())),
            // A program with file capabilities, for one, hides its descriptors even from its own user.
            Err(_) => fs::metadata(format!("/proc/{pid}")).is_ok_and(|process| process.uid() == self.uid),
        }
    }
}

/// Whether the process is in sight, and in the network whose sockets [`listeners`] gives.
pub(crate) fn is_in_sight(pid: u32) -> bool {
    let network = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    parent_and_session(pid).is_some() && network(&pid.to_string()).is_none_or(|own| Some(own) == network("self"))
}

fn children(pid: u32) -> impl Iterator<Item = u32> {
    let listed = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    Vec::from_iter(listed.split_whitespace().filter_map(|child| child.parse().ok())).into_iter()
}

fn belongs_to(pid: u32, main: u32) -> bool {
    let parent = |pid: &u32| Some(parent_and_session(*pid)?.0);
    parent_and_session(pid).is_some_and(|(_, session)| session == main)
        || std::iter::successors(Some(pid), parent).any(|ancestor| ancestor == main)
}

fn parent_and_session(pid: u32) -> Option<(u32, u32)> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name, in brackets, may hold anything.
    let after_name = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next()?).into_owned();
    let [_, parent, _, session, ..] = after_name.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    Some((parent.parse().ok()?, session.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use super::*;

    #[test]
    fn only_listening_sockets_are_found_and_they_are_told_by_their_process() {
        let tcp = TcpListener::bind("127.0.0.2:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.3:0").unwrap();
        let client = TcpStream::connect(tcp.local_addr().unwrap()).unwrap();
        let all = listeners();
        let find = |protocol, address| all.iter().find(|it| (it.protocol, it.address) == (protocol, address));
        assert!(find(Protocol::Udp, udp.local_addr().unwrap()).is_some());
        assert_eq!(find(Protocol::Tcp, client.local_addr().unwrap()), None);

        let listener = find(Protocol::Tcp, tcp.local_addr().unwrap()).unwrap();
        assert!(listener.is_held_by(std::process::id(), Vec::new));
        assert!(!listener.is_held_by(u32::MAX, Vec::new));
        assert!(listener.is_held_by(u32::MAX, || vec![std::process::id()]));
    }
}

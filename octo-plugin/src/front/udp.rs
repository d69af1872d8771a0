//! Passes datagrams. A client stays with one replica until that leaves, or the client falls silent.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use octo_core::operator::Caller;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::datagrams::{Datagrams, Ends};
use super::pool::Pool;
use super::replica::Endpoint;

const LARGEST: usize = 64 << 10;
/// How many datagrams of one client may wait, as in a socket's own buffer.
const QUEUE: usize = 256;
/// As long as Linux remembers a flow.
const SILENCE: Duration = Duration::from_secs(30);
/// How long a replica that is leaving has for its answers.
const LAST_ANSWERS: Duration = Duration::from_millis(500);

pub(super) async fn serve(socket: Datagrams, pool: Arc<Pool>) {
    let socket = Arc::new(socket);
    let mut clients = HashMap::<Ends, mpsc::Sender<Bytes>>::new();
    let mut flows = JoinSet::new();
    let mut buffer = vec![0; LARGEST];
    loop {
        tokio::select! {
            Some(Ok(ends)) = flows.join_next() => {
                if clients.get(&ends).is_some_and(mpsc::Sender::is_closed) {
                    clients.remove(&ends);
                }
            }
            received = socket.receive(&mut buffer) => {
                let Ok((length, ends)) = received else { continue };
                if clients.get(&ends).is_none_or(mpsc::Sender::is_closed) {
                    let (queue, datagrams) = mpsc::channel(QUEUE);
                    clients.insert(ends, queue);
                    let flow = Flow { socket: socket.clone(), pool: pool.clone(), ends, caller: Caller::new(ends.client, ends.own) };
                    flows.spawn(async move {
                        flow.run(datagrams).await;
                        ends
                    });
                }
                let _ = clients[&ends].try_send(Bytes::copy_from_slice(&buffer[..length]));
            }
        }
    }
}

/// One client's datagrams.
struct Flow {
    socket: Arc<Datagrams>,
    pool: Arc<Pool>,
    ends: Ends,
    caller: Caller,
}

/// Why a flow leaves its replica.
enum Parting {
    /// The replica had no socket for this datagram, so another can have it.
    Refused(Bytes),
    /// The replica is no longer one to send this datagram to.
    Unfit(Bytes),
}

impl Flow {
    async fn run(&self, mut datagrams: mpsc::Receiver<Bytes>) -> Option<()> {
        let _permit = tokio::time::timeout(LAST_ANSWERS, self.pool.budget.for_upstream()).await.ok()?;
        let mut next = datagrams.recv().await?;
        let mut search = self.pool.search();
        let mut attempt = 0;
        loop {
            let endpoint = search.next().await?.endpoint;
            let began = Instant::now();
            let Ok(upstream) = endpoint.associate(self.caller, attempt).await else { continue };
            match self.relay(&endpoint, &upstream, next, &mut datagrams).await? {
                Parting::Refused(datagram) if began.elapsed() < LAST_ANSWERS => {
                    next = datagram;
                    attempt += 1;
                }
                // It has served for a while, so the search begins anew.
                Parting::Refused(datagram) | Parting::Unfit(datagram) => {
                    next = datagram;
                    search = self.pool.search();
                }
            }
        }
    }

    /// Passes datagrams between the client and one replica. `None` if the flow has ended.
    async fn relay(
        &self,
        endpoint: &Arc<Endpoint>,
        upstream: &UdpSocket,
        first: Bytes,
        datagrams: &mut mpsc::Receiver<Bytes>,
    ) -> Option<Parting> {
        let was_ready = self.pool.is_ready(endpoint);
        let mut last = first;
        loop {
            // The replica isn't stopped while an answer may be on its way.
            let Some(lease) = endpoint.lease() else { return Some(Parting::Unfit(last)) };
            let mut lease = Some(lease);
            if upstream.send(&last).await.is_err() {
                return Some(Parting::Refused(last));
            }
            last = loop {
                tokio::select! {
                    biased;
                    answered = self.answer(upstream) => match answered {
                        Ok(()) => lease = None,
                        Err(_) => return Some(Parting::Refused(last)),
                    },
                    datagram = datagrams.recv() => break datagram?,
                    () = sleep(LAST_ANSWERS), if lease.is_some() => lease = None,
                    () = sleep(SILENCE) => return None,
                    () = self.pool.budget.eviction() => return None,
                }
            };
            let has_moved = endpoint.has_moved_from(upstream.peer_addr().ok()?.ip()).await;
            if has_moved || (was_ready && !self.pool.is_ready(endpoint)) {
                return Some(Parting::Unfit(last));
            }
        }
    }

    /// Passes one datagram of the replica's to the client. It holds no buffer while it waits.
    async fn answer(&self, upstream: &UdpSocket) -> std::io::Result<()> {
        let receive = || {
            let mut datagram = Vec::with_capacity(LARGEST);
            upstream.take_error()?.map_or(Ok(()), Err)?;
            upstream.try_recv_buf(&mut datagram).map(|_| datagram)
        };
        let datagram = upstream.async_io(Interest::READABLE | Interest::ERROR, receive).await?;
        let _ = self.socket.send(&datagram, self.ends).await;
        Ok(())
    }
}

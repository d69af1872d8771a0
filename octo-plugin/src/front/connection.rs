//! Finds out what a new client speaks, without keeping it or the server waiting.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use octo_core::operator::Caller;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::budget::Permit;
use super::pool::Pool;
use super::replica::{Endpoint, Lease};
use super::sniff::{self, Protocol};
use super::stream::{Stream, splice};
use super::{http1, http2};

/// How long something that begins like HTTP has to show that it is, where HTTP has never been seen.
const DOUBT: Duration = Duration::from_secs(1);
/// A server that expects a PROXY header can't speak before it has one. A client that is silent this long waits for it.
const SILENCE: Duration = Duration::from_millis(200);

/// A connection to a replica on which the front has sent nothing yet. It doesn't keep the replica from leaving.
pub(super) struct Spare {
    pub endpoint: Arc<Endpoint>,
    pub stream: Stream,
}

impl Spare {
    /// `None` if its replica has left meanwhile.
    pub fn claim(self) -> Option<(Lease, Stream)> {
        Some((self.endpoint.lease()?, self.stream))
    }
}

/// Serves one client. Each stage is boxed, so that an idle client takes the room of no other.
pub(super) async fn serve(socket: TcpStream, permit: Permit, pool: Arc<Pool>) -> Option<()> {
    Box::pin(begin(socket, permit, pool)).await?.await
}

/// Gives the work that the client's protocol takes.
async fn begin(socket: TcpStream, permit: Permit, pool: Arc<Pool>) -> Option<BoxFuture<'static, Option<()>>> {
    let mut caller = Caller::of(&socket).ok()?;
    caller.came_to.set_port(pool.port());
    let mut client = Box::new(Stream::new(socket, permit));
    let (protocol, spare) = identify(&mut client, caller, &pool).await?;
    Some(match protocol {
        Protocol::Http1 => http1::serve(client, http1::Session::new(caller, pool, spare)?).boxed(),
        Protocol::Http2 => http2::serve(*client, caller, pool, spare).boxed(),
        Protocol::Other => pass_bytes(*client, caller, pool, spare).boxed(),
    })
}

/// Waits for either end to speak. `None` if either gives up first.
async fn identify(client: &mut Stream, caller: Caller, pool: &Pool) -> Option<(Protocol, Option<Spare>)> {
    if pool.is_opaque() {
        return Some((Protocol::Other, None));
    }
    let mut spare = None;
    loop {
        if spare.is_none() && !pool.speaks_http() {
            let Some((lease, stream)) = Box::pin(pool.connect(caller)).await else {
                return Box::pin(http1::refuse(client)).await;
            };
            spare = Some(Spare { endpoint: lease.endpoint, stream });
        }
        tokio::select! {
            biased;
            read = client.look_ahead() => {
                read.ok()?;
                break;
            }
            sign = await_server(&mut spare) => match sign {
                Sign::Spoke => return Some((Protocol::Other, spare)),
                Sign::Left => spare = None,
                Sign::Closed => return None,
            },
            () = pool.budget.eviction() => return None,
        }
    }
    if client.unread.is_empty() {
        // A client that has only closed its half may still be waiting for the server's words.
        return spare.map(|spare| (Protocol::Other, Some(spare)));
    }
    loop {
        if let Some(protocol) = sniff::of_client(&client.unread, pool.has_served_http()) {
            return Some((protocol, spare));
        }
        let patience = if pool.has_served_http() { http1::HEAD_LIMIT } else { DOUBT };
        match Box::pin(pool.budget.unless_evicted(timeout(patience, client.look_ahead()))).await? {
            Ok(Ok(1..)) => {}
            Err(_) if pool.has_served_http() => return None,
            _ => return Some((Protocol::Other, spare)),
        }
    }
}

enum Sign {
    /// The protocol is one in which the server speaks first.
    Spoke,
    /// The replica is on its way out, and another can take its place unnoticed.
    Left,
    Closed,
}

async fn await_server(spare: &mut Option<Spare>) -> Sign {
    let Some(Spare { endpoint, stream }) = spare else { return std::future::pending().await };
    loop {
        tokio::select! {
            biased;
            () = endpoint.replica.left() => return Sign::Left,
            read = stream.look_ahead() => match read {
                Ok(1..) if sniff::is_http2_greeting(&stream.unread) && stream.unread.len() < 4096 => {}
                Ok(1..) => return Sign::Spoke,
                _ => return Sign::Closed,
            },
            () = sleep(SILENCE), if endpoint.proxy_protocol && !endpoint.speaks_http() => return Sign::Spoke,
        }
    }
}

async fn pass_bytes(mut client: Stream, caller: Caller, pool: Arc<Pool>, spare: Option<Spare>) -> Option<()> {
    let (lease, mut server) = match spare.and_then(Spare::claim) {
        Some(connected) => connected,
        None => pool.connect(caller).await?,
    };
    if lease.endpoint.proxy_protocol {
        server.write_all(proxy_header(caller).as_bytes()).await.ok()?;
    }
    splice(&mut client, &mut server).await;
    Some(())
}

/// Version 1 of HAProxy's PROXY protocol, which every server that knows the protocol reads.
fn proxy_header(Caller { address, came_to }: Caller) -> String {
    let family = |address: SocketAddr| if matches!(address.ip(), IpAddr::V4(_)) { "TCP4" } else { "TCP6" };
    format!("PROXY {} {} {} {} {}\r\n", family(address), address.ip(), came_to.ip(), address.port(), came_to.port())
}

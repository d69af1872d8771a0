//! Passes cleartext HTTP/2 stream by stream. A client has a connection of its own to each replica that it uses.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use h2::Reason;
use http_body_util::{Either, Empty};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http2::{self as client, SendRequest};
use hyper::header::HeaderValue;
use hyper::server::conn::http2 as server;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use octo_core::operator::Caller;
use tokio::sync::{Mutex, watch};
use tokio::time::{Duration, sleep};

use super::connection::Spare;
use super::forward::{self, Download, Escort, Relayed};
use super::pool::Pool;
use super::replica::{Endpoint, Lease};
use super::stream::Stream;

/// The replica's own limit is what should count.
const MOST_STREAMS: u32 = 4096;
const MOST_HEADER_BYTES: u32 = 1 << 20;

type Upload = Either<Incoming, Empty<Bytes>>;

/// One client's connection.
struct Session {
    pool: Arc<Pool>,
    caller: Caller,
    address: HeaderValue,
    upstreams: Mutex<Vec<(Arc<Endpoint>, SendRequest<Upload>)>>,
    /// Each open stream has one of its receivers.
    streams: watch::Sender<()>,
    /// How many have begun.
    requests: AtomicUsize,
}

/// What an open stream holds.
struct Open {
    _lease: Lease,
    _stream: watch::Receiver<()>,
}

impl Escort for Open {
    fn arrive(self) {}
}

pub(super) async fn serve(client: Stream, caller: Caller, pool: Arc<Pool>, spare: Option<Spare>) -> Option<()> {
    let mut upstreams = vec![];
    if let Some(Spare { endpoint, stream }) = spare {
        upstreams.extend(handshake(stream).await.map(|sender| (endpoint, sender)));
    }
    let address = forward::address_of(caller)?;
    let session = Arc::new(Session {
        pool,
        caller,
        address,
        upstreams: upstreams.into(),
        streams: Default::default(),
        requests: AtomicUsize::new(0),
    });
    let service = service_fn(|request| exchange(session.clone(), request));
    let mut builder = server::Builder::new(TokioExecutor::new());
    builder.max_concurrent_streams(MOST_STREAMS).max_header_list_size(MOST_HEADER_BYTES).auto_date_header(false);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(client), service));
    loop {
        let requests = session.requests.load(Relaxed);
        let was_idle = session.streams.is_closed();
        tokio::select! {
            ended = &mut connection => return ended.ok(),
            () = session.close_unused() => {}
            () = session.pool.budget.eviction(), if was_idle => {
                if session.requests.load(Relaxed) == requests {
                    connection.as_mut().graceful_shutdown();
                }
            }
        }
    }
}

impl Session {
    /// A server that ends gracefully waits for its connections, so none is kept to a replica that has left.
    async fn close_unused(&self) {
        let endpoints: Vec<_> = self.upstreams.lock().await.iter().map(|(endpoint, _)| endpoint.clone()).collect();
        let leaving = endpoints.iter().map(|endpoint| Box::pin(endpoint.replica.left()));
        tokio::select! {
            _ = async { futures::future::select_all(leaving).await }, if !endpoints.is_empty() => {}
            // Others may have been added since.
            () = sleep(Duration::from_secs(5)) => {}
        }
        self.upstreams.lock().await.retain(|(endpoint, sender)| !endpoint.replica.has_left() && !sender.is_closed());
    }

    async fn sender_to(&self, endpoint: &Arc<Endpoint>) -> Option<SendRequest<Upload>> {
        let mut upstreams = self.upstreams.lock().await;
        upstreams.retain(|(endpoint, sender)| !endpoint.replica.has_left() && !sender.is_closed());
        if let Some((_, sender)) = upstreams.iter().find(|(known, _)| Arc::ptr_eq(known, endpoint)) {
            return Some(sender.clone());
        }
        let sender = handshake(self.pool.dial(endpoint, self.caller).await?).await?;
        upstreams.push((endpoint.clone(), sender.clone()));
        Some(sender)
    }
}

/// The connection ends with its last sender and stream.
async fn handshake(stream: Stream) -> Option<SendRequest<Upload>> {
    let mut builder = client::Builder::new(TokioExecutor::new());
    builder.max_header_list_size(MOST_HEADER_BYTES);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.ok()?;
    tokio::spawn(connection);
    Some(sender)
}

/// Passes one request on. It goes to a further replica only if the last never looked at it.
async fn exchange(session: Arc<Session>, request: Request<Incoming>) -> Result<Response<Download<Open>>, h2::Error> {
    let stream = session.streams.subscribe();
    session.requests.fetch_add(1, Relaxed);
    let (mut head, body) = request.into_parts();
    forward::announce(&mut head.headers, &session.address);
    // A body isn't kept, so only a request without one can be sent again.
    let copy = body.is_end_stream().then(|| head.clone());
    let mut request = Request::from_parts(head, Either::Left(body));
    let mut search = session.pool.search();
    while let Some(lease) = search.next().await {
        let Some(mut sender) = session.sender_to(&lease.endpoint).await else { continue };
        let mut failure = match sender.try_send_request(request).await {
            Ok(response) => {
                session.pool.note_http(&lease.endpoint);
                let open = Open { _lease: lease, _stream: stream };
                return Ok(response.map(|body| Either::Left(Relayed::new(body, Some(open)))));
            }
            Err(failure) => failure,
        };
        request = match (failure.take_message(), reason_for(failure.error()), &copy) {
            (Some(unsent), ..) => unsent,
            (None, Reason::REFUSED_STREAM, Some(head)) => {
                Request::from_parts(head.clone(), Either::Right(Empty::new()))
            }
            (None, reason, _) => return Err(reason.into()),
        };
    }
    Ok(forward::unavailable())
}

/// The reason with which the client's stream is reset. It tells the client whether it may try again.
fn reason_for(failure: &hyper::Error) -> Reason {
    let cause = std::error::Error::source(failure).and_then(|cause| cause.downcast_ref::<h2::Error>());
    match cause.map(|cause| (cause.is_go_away(), cause.is_remote(), cause.reason())) {
        // A graceful GOAWAY fails only the streams that the replica will never look at.
        Some((true, true, Some(Reason::NO_ERROR))) => Reason::REFUSED_STREAM,
        Some((false, true, Some(reason))) => reason,
        _ => Reason::INTERNAL_ERROR,
    }
}

//! Passes HTTP/1 request by request, so that a client's connection outlives the replicas.
//!
//! When a client pauses, hyper's state and buffers are given up, which keeps an idle client small.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Poll, ready};
use std::time::Duration;

use http_body_util::Either;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1 as client;
use hyper::header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HeaderMap, HeaderValue, TRANSFER_ENCODING, UPGRADE};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use octo_core::operator::Caller;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

use super::connection::Spare;
use super::forward::{self, Download, Escort, Relayed};
use super::pool::Pool;
use super::replica::{Lease, Upstream};
use super::request_line::RequestLine;
use super::sniff::{self, Protocol};
use super::stream::{Stream, splice};
use crate::locked;

/// How long a client may pause in the middle of a request's head.
pub(super) const HEAD_LIMIT: Duration = Duration::from_secs(60);
/// How long what a client still sends is read and dropped before its connection is closed.
const LINGER: Duration = Duration::from_secs(2);

const SECOND: Duration = Duration::from_secs(1);

/// One client's connection.
pub(super) struct Session {
    pool: Arc<Pool>,
    caller: Caller,
    address: HeaderValue,
    spare: Mutex<Option<Box<Spare>>>,
    /// How many requests have begun.
    requests: AtomicUsize,
    /// How many requests and answers have not passed whole.
    busy: AtomicUsize,
    /// Whether a replica may have a connection for this client alone.
    has_private: AtomicBool,
    /// Set once a replica has agreed to another protocol.
    upgrade: Mutex<Option<Box<(OnUpgrade, Lease)>>>,
}

/// Keeps a session in hyper's hands. If it is dropped instead, that is for good: what follows a body that was cut
/// short is no request.
pub(super) struct Busy(Arc<Session>);

impl Busy {
    fn new(session: &Arc<Session>) -> Self {
        session.busy.fetch_add(1, SeqCst);
        Self(session.clone())
    }
}

impl Escort for Busy {
    fn arrive(self) {
        self.0.busy.fetch_sub(1, SeqCst);
    }
}

/// An answer on its way to the client.
struct Answering {
    busy: Busy,
    lease: Lease,
    upstream: Upstream,
}

impl Escort for Answering {
    fn arrive(self) {
        self.lease.endpoint.keep_idle(self.upstream);
        self.busy.arrive();
    }
}

impl Session {
    pub fn new(caller: Caller, pool: Arc<Pool>, spare: Option<Spare>) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            pool,
            caller,
            address: forward::address_of(caller)?,
            spare: Mutex::new(spare.map(Box::new)),
            requests: AtomicUsize::new(0),
            busy: AtomicUsize::new(0),
            has_private: AtomicBool::new(false),
            upgrade: Mutex::default(),
        }))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if *self.has_private.get_mut() {
            self.pool.forget(self.caller);
        }
    }
}

pub(super) async fn serve(mut client: Box<Stream>, session: Arc<Session>) -> Option<()> {
    loop {
        let before = session.requests.load(SeqCst);
        client = Box::pin(converse(client, &session)).await?;
        let has_served = session.requests.load(SeqCst) > before;
        let more = poll_fn(|cx| client.socket.poll_read_ready(cx));
        if client.unread.is_empty() {
            session.pool.budget.unless_evicted(more).await?.ok()?;
        } else if !has_served {
            Box::pin(timeout(HEAD_LIMIT, session.pool.budget.unless_evicted(more))).await.ok()??.ok()?;
        }
    }
}

/// Serves requests until the client pauses, and gives its connection back. `None` if that has ended.
async fn converse(client: Box<Stream>, session: &Arc<Session>) -> Option<Box<Stream>> {
    let activity = client.activity.clone();
    let service = service_fn(|request| Box::pin(exchange(Busy::new(session), request)));
    let mut builder = server::Builder::new();
    builder.half_close(true).preserve_header_case(true).auto_date_header(false);
    let (client, boundary) = RequestLine::new(client);
    let mut connection = builder.serve_connection(TokioIo::new(client), service);
    // A client that has come back is likely to do so again.
    let seat = (session.requests.load(SeqCst) > 0).then(|| session.pool.budget.warm_seat()).flatten();
    let mut second = std::pin::pin!(sleep(SECOND));
    let mut is_lingering = seat.is_some();
    let ended = poll_fn(|cx| {
        loop {
            if let Poll::Ready(ended) = connection.poll_without_shutdown(cx) {
                return Poll::Ready(Some(ended));
            }
            let is_idle = session.busy.load(SeqCst) == 0 && !activity.is_writing();
            if is_idle && !(is_lingering && boundary.expect_request()) {
                return Poll::Ready(None);
            }
            ready!(second.as_mut().poll(cx));
            is_lingering = false;
            activity.count_second();
            second.set(sleep(SECOND));
        }
    })
    .await;
    drop(seat);
    let parts = connection.into_parts();
    let mut client = parts.io.into_inner().into_inner();
    client.put_back(&parts.read_buf);
    let Some(ended) = ended else { return Some(client) };
    let upgrade = locked(&session.upgrade).take().filter(|_| ended.is_ok());
    // Where bytes pass, silence is no sign of anything.
    client.activity = Arc::default();
    match upgrade.map(|upgrade| *upgrade) {
        Some((upgrade, _lease)) => Box::pin(splice(&mut client, &mut TokioIo::new(upgrade.await.ok()?))).await,
        None => Box::pin(close(&mut client)).await,
    }
    None
}

/// Closing a socket with unread input resets it, and the client may then never see its answer.
async fn close(client: &mut Stream) {
    if client.shutdown().await.is_ok() {
        let _ = timeout(LINGER, tokio::io::copy(client, &mut tokio::io::sink())).await;
    }
}

/// Ends a client for whom no replica was found, with an answer if it speaks HTTP/1.
pub(super) async fn refuse<T>(client: &mut Stream) -> Option<T> {
    timeout(Duration::ZERO, client.look_ahead()).await.ok()?.ok()?;
    if sniff::of_client(&client.unread, false) == Some(Protocol::Http1) {
        let head = "HTTP/1.1 503 Service Unavailable\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n";
        client.write_all([head, forward::NO_REPLICA].concat().as_bytes()).await.ok()?;
        Box::pin(close(client)).await;
    }
    None
}

/// Passes one request on. It goes to a further replica only if none of it was sent to the last.
async fn exchange(busy: Busy, mut request: Request<Incoming>) -> hyper::Result<Response<Download<Answering>>> {
    let session = busy.0.clone();
    // A replica may close a kept connection at any time. A client reckons with that only if it has kept its own.
    let may_reuse = session.requests.fetch_add(1, SeqCst) > 0;
    let is_connect = request.method() == Method::CONNECT;
    let has_body = !request.body().is_end_stream();
    // What a server leaves unread of a body would begin the next request.
    let is_private = has_body || request.headers().get(AUTHORIZATION).is_some_and(authenticates_connection);
    prepare_request(request.headers_mut(), &session.address);
    let uploading = has_body.then(|| Busy::new(&session));
    let mut request = request.map(|body| Relayed::new(body, uploading));
    let mut spare = locked(&session.spare).take();
    let mut search = None;
    loop {
        let (lease, stream) = match spare.take().and_then(|spare| spare.claim()) {
            Some((lease, stream)) => (lease, Some(stream)),
            None => match search.get_or_insert_with(|| session.pool.search()).next().await {
                Some(lease) => (lease, None),
                None => return Ok(closing(forward::unavailable())),
            },
        };
        let kept = may_reuse.then(|| lease.endpoint.take_idle(session.caller)).flatten();
        let is_reused = kept.is_some();
        let upstream = match kept {
            Some(upstream) => Some(upstream),
            None => Box::pin(connect(&session, &lease, stream)).await,
        };
        let Some(mut upstream) = upstream else { continue };
        upstream.is_private |= is_private;
        session.has_private.fetch_or(is_private, SeqCst);
        match upstream.sender.try_send_request(request).await {
            Ok(response) => return Ok(relay(response, Answering { busy, lease, upstream }, is_connect)),
            Err(mut failure) => match failure.take_message() {
                Some(unsent) => request = unsent,
                // The client sees what it would without a front, and may know that it can try again.
                None if is_reused && !failure.error().is_parse() => return Err(failure.into_error()),
                None => return Ok(closing(forward::bad_gateway())),
            },
        }
    }
}

/// Closes the connection after the front's own answer, so that a body that was never read doesn't matter.
fn closing(mut response: Response<Download<Answering>>) -> Response<Download<Answering>> {
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

async fn connect(session: &Session, lease: &Lease, stream: Option<Stream>) -> Option<Upstream> {
    let stream = match stream {
        Some(stream) => stream,
        None => session.pool.dial(&lease.endpoint, session.caller).await?,
    };
    let mut builder = client::Builder::new();
    builder.preserve_header_case(true).allow_obsolete_multiline_headers_in_responses(true);
    builder.allow_spaces_after_header_name_in_responses(true).ignore_invalid_headers_in_responses(true);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.ok()?;
    tokio::spawn(connection.with_upgrades());
    let is_first = session.requests.load(SeqCst) == 1;
    Some(Upstream { sender, caller: session.caller, is_private: false, is_first })
}

/// These schemes log a connection in, so no other client may use it afterwards.
fn authenticates_connection(credentials: &HeaderValue) -> bool {
    let scheme = credentials.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
    scheme.eq_ignore_ascii_case(b"NTLM") || scheme.eq_ignore_ascii_case(b"Negotiate")
}

fn prepare_request(headers: &mut HeaderMap, client: &HeaderValue) {
    // After this upgrade the connection would be bytes, and tied to one replica.
    let mut offers = headers.get_all(UPGRADE).iter().flat_map(|offers| offers.as_bytes().split(|byte| *byte == b','));
    if offers.any(|offer| offer.trim_ascii().eq_ignore_ascii_case(b"h2c")) {
        for name in [UPGRADE.as_str(), CONNECTION.as_str(), "http2-settings"] {
            headers.remove(name);
        }
    }
    keep_one_length(headers);
    forward::announce(headers, client);
}

/// With both, the next reader could disagree about where the message ends.
fn keep_one_length(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
}

fn relay(mut response: Response<Incoming>, answering: Answering, is_connect: bool) -> Response<Download<Answering>> {
    answering.busy.0.pool.note_http(&answering.lease.endpoint);
    *response.version_mut() = Version::HTTP_11;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS || (is_connect && response.status().is_success()) {
        *locked(&answering.busy.0.upgrade) = Some(Box::new((hyper::upgrade::on(&mut response), answering.lease)));
        return response.map(|body| Either::Left(Relayed::new(body, None)));
    }
    // They are about the replica's connection, and the client's outlasts that.
    response.headers_mut().remove(CONNECTION);
    response.headers_mut().remove("keep-alive");
    keep_one_length(response.headers_mut());
    response.map(|body| Either::Left(Relayed::new(body, Some(answering))))
}

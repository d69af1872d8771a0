//! What HTTP/1 and HTTP/2 share: the changes to a request, bodies on their way through, and the front's own answers.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use octo_core::operator::Caller;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// A request's body.
pub(super) type Upload = Relayed<super::http1::Busy>;
/// An answer's body: a replica's, or the front's own.
pub(super) type Download<T> = Either<Relayed<T>, Full<Bytes>>;

/// What is kept while a body passes.
pub(super) trait Escort: Unpin {
    /// The body has passed whole. One that is cut short drops its escort instead.
    fn arrive(self);
}

/// A body that passes frame by frame, as it comes.
pub(super) struct Relayed<T: Escort> {
    body: Incoming,
    escort: Option<T>,
}

impl<T: Escort> Relayed<T> {
    pub fn new(body: Incoming, escort: Option<T>) -> Self {
        Self { body, escort }
    }
}

impl<T: Escort> Body for Relayed<T> {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        // Nobody asks for more after trailers.
        let is_last = frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers));
        if let Some(escort) = self.escort.take_if(|_| is_last) {
            escort.arrive();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<T: Escort> Drop for Relayed<T> {
    fn drop(&mut self) {
        if let Some(escort) = self.escort.take_if(|_| self.body.is_end_stream()) {
            escort.arrive();
        }
    }
}

pub(super) fn address_of(caller: Caller) -> Option<HeaderValue> {
    HeaderValue::try_from(caller.address.ip().to_string()).ok()
}

/// Adds the client to `X-Forwarded-For`, in one line, since some servers read only the first.
pub(super) fn announce(headers: &mut HeaderMap, client: &HeaderValue) {
    if !headers.contains_key(FORWARDED_FOR) {
        headers.insert(FORWARDED_FOR, client.clone());
        return;
    }
    let hops: Vec<&[u8]> = headers.get_all(FORWARDED_FOR).iter().chain([client]).map(HeaderValue::as_bytes).collect();
    let joined = HeaderValue::from_bytes(&hops.join(&b", "[..])).unwrap_or_else(|_| client.clone());
    headers.insert(FORWARDED_FOR, joined);
}

pub(super) const NO_REPLICA: &str = "No replica of the service is ready.\n";

/// The request has reached no replica.
pub(super) fn unavailable<T: Escort>() -> Response<Download<T>> {
    own_answer(StatusCode::SERVICE_UNAVAILABLE, NO_REPLICA)
}

/// The request may have had an effect.
pub(super) fn bad_gateway<T: Escort>() -> Response<Download<T>> {
    own_answer(StatusCode::BAD_GATEWAY, "The service gave no valid answer.\n")
}

fn own_answer<T: Escort>(status: StatusCode, text: &'static str) -> Response<Download<T>> {
    let mut response = Response::new(Either::Right(Full::from(text)));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

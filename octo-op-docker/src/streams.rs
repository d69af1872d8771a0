//! Requests whose answer is a stream of JSON messages, one on each line: builds, pulls, pushes, loads and events.
//!
//! bollard's own decoder holds a message back, or fails, when a read ends just before a line's end. So this borrows
//! its only call that gives an answer's bytes.

use std::io;
use std::sync::Mutex;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE;
use bollard::Docker;
use bollard::errors::Error as ApiError;
use bollard::models::{ErrorDetail, EventMessage};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, Stream, StreamExt, TryStreamExt};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Method};
use octo_core::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::client::{encoded, filters, redirect};
use crate::locked;

pub(crate) type Messages<T> = BoxStream<'static, Result<T, ApiError>>;

pub(crate) struct Call {
    method: Method,
    path: String,
    headers: HeaderMap,
    archive: Option<BoxStream<'static, io::Result<Bytes>>>,
}

impl Call {
    /// The query of `path` must be encoded.
    pub fn post(path: String) -> Self {
        Self { method: Method::POST, path, headers: HeaderMap::new(), archive: None }
    }

    /// With a header that holds one login or several.
    pub fn with_logins(mut self, header: &'static str, logins: &impl Serialize) -> Self {
        let value = HeaderValue::try_from(URL_SAFE.encode(json!(logins).to_string()));
        self.headers.insert(header, value.expect("base64 is ASCII"));
        self
    }

    pub fn with_archive(mut self, archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Self {
        self.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-tar"));
        self.archive = Some(archive.boxed());
        self
    }

    pub fn send<T: DeserializeOwned + Send + 'static>(self, api: Docker) -> Messages<T> {
        let Self { method, path, headers, archive } = self;
        let archive = Mutex::new(archive);
        let api = api.with_request_modifier(move |mut request| {
            *request.method_mut() = method.clone();
            request.headers_mut().extend(headers.clone());
            if let Some(archive) = locked(&archive).take() {
                *request.body_mut() = bollard::body_try_stream(archive);
            }
            redirect(request, &path)
        });
        messages(api.export_container("-").boxed())
    }
}

/// The events that pass `wanted`. Without `until` they go on as they happen.
pub(crate) fn events<'a>(
    api: &Docker,
    since: Option<Timestamp>,
    until: Option<Timestamp>,
    wanted: impl IntoIterator<Item = (&'a str, String)>,
) -> Messages<EventMessage> {
    let mut path = format!("/events?filters={}", encoded(&json!(filters(wanted)).to_string()));
    for (key, time) in [("since", since), ("until", until)] {
        path.extend(time.map(|time| format!("&{key}={}.{:09}", time.as_second(), time.subsec_nanosecond())));
    }
    Call { method: Method::GET, ..Call::post(path) }.send(api.clone())
}

/// As `since`, it gives all the events that the engine still has. The engine takes 0 for no time at all.
pub(crate) const EARLIEST: Timestamp = Timestamp::constant(1, 0);

fn messages<T: DeserializeOwned + Send + 'static>(chunks: Messages<Bytes>) -> Messages<T> {
    let lines = chunks.map_err(io::Error::other).into_async_read().lines();
    let lines = lines.map_err(|error| error.downcast::<ApiError>().unwrap_or_else(ApiError::from));
    lines.try_filter_map(|line| std::future::ready(parse(&line))).boxed()
}

fn parse<T: DeserializeOwned>(line: &str) -> Result<Option<T>, ApiError> {
    /// The answer's status is sent before the work is done, so a failure comes as a message.
    #[derive(Deserialize)]
    struct Outcome {
        #[serde(rename = "errorDetail")]
        failure: Option<ErrorDetail>,
    }

    if line.trim().is_empty() {
        return Ok(None);
    }
    match serde_json::from_str::<Outcome>(line)?.failure.and_then(|failure| failure.message) {
        Some(error) => Err(ApiError::DockerStreamError { error }),
        None => Ok(Some(serde_json::from_str(line)?)),
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::Value;

    use super::*;

    #[test]
    fn each_message_arrives_at_once_wherever_a_read_ends() {
        let answer = Bytes::from("{\"a\": \"é\"}\r\n\n{\"b\": 2}\n{\"errorDetail\": {\"message\": \"no\"}}\r\n");
        for end in 0..answer.len() {
            let reads = futures::stream::iter([Ok(answer.slice(..end)), Ok(answer.slice(end..))]);
            let mut heard = messages::<Value>(reads.chain(futures::stream::pending()).boxed());
            let mut next = || heard.next().now_or_never().flatten().unwrap();
            assert_eq!(next().unwrap(), json!({"a": "é"}));
            assert_eq!(next().unwrap(), json!({"b": 2}));
            assert!(matches!(next(), Err(ApiError::DockerStreamError { error }) if error == "no"));
        }
    }
}

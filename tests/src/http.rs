//! Just enough HTTP for tests: one request a connection, and no TLS.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::locked;
use crate::relay::Acceptor;

/// What a [`Server`] was asked.
#[derive(Clone, Debug)]
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// With its query.
    pub path: String,
    /// By lower-case name.
    pub headers: BTreeMap<String, String>,
    /// Its body, as text.
    pub body: String,
}

/// An answer.
#[derive(Clone, Debug)]
pub struct Response {
    /// Such as 200.
    pub status: u16,
    /// By lower-case name.
    pub headers: BTreeMap<String, String>,
    /// Its body.
    pub body: Vec<u8>,
}

impl Response {
    /// An answer with no headers of its own.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: BTreeMap::new(), body: body.into() }
    }

    /// Adds a header.
    #[must_use]
    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        self.headers.insert(name.to_lowercase(), value.to_owned());
        self
    }

    /// Its body as text, trimmed.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).trim().to_owned()
    }
}

/// Gets `path` from `HOST:PORT`.
pub fn get(address: &str, path: &str) -> io::Result<Response> {
    request(address, "GET", path, "")
}

/// Sends one request to `HOST:PORT`, and never tries again.
pub fn request(address: &str, method: &str, path: &str, body: &str) -> io::Result<Response> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    let head = format!("{method} {path} HTTP/1.0\r\nHost: {address}\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all((head + body).as_bytes())?;
    let (first, Response { headers, body, .. }) = read_message(&stream, u64::MAX)?;
    let status = first.split(' ').nth(1).and_then(|status| status.parse().ok());
    Ok(Response { status: status.ok_or_else(|| io::Error::other(format!("no status in {first:?}")))?, headers, body })
}

/// Waits until `path` answers 200 with `text` in its body, and gives the body.
#[track_caller]
pub fn await_body(address: &str, path: &str, text: &str) -> String {
    crate::eventually_ok(&format!("http://{address}{path} answers {text:?}"), || match get(address, path) {
        Ok(answer) if answer.status == 200 && answer.text().contains(text) => Ok(answer.text()),
        Ok(answer) => Err(format!("{} {}", answer.status, answer.text())),
        Err(error) => Err(error.to_string()),
    })
}

/// The first line of a message, and its headers and body. Without a length, `unsized_limit` bounds the body.
fn read_message(stream: &TcpStream, unsized_limit: u64) -> io::Result<(String, Response)> {
    let mut reader = BufReader::new(stream);
    let mut lines = reader.by_ref().lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut message = Response::new(0, "");
    while let Some((name, value)) = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??.split_once(':') {
        message = message.with_header(name, value.trim());
    }
    let length: Option<u64> = message.headers.get("content-length").and_then(|length| length.parse().ok());
    let read = reader.take(length.unwrap_or(unsized_limit)).read_to_end(&mut message.body)?;
    if length.is_some_and(|length| length != read as u64) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok((first, message))
}

/// A server on loopback that records its requests.
pub struct Server {
    acceptor: Acceptor,
    requests: Arc<Mutex<Vec<Request>>>,
    fixed: Arc<Mutex<BTreeMap<String, Response>>>,
}

impl Server {
    /// Answers what [`Server::serve`] has set, and anything else through `handler`.
    pub fn new(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let (requests, fixed) = (Arc::<Mutex<Vec<_>>>::default(), Arc::<Mutex<BTreeMap<_, Response>>>::default());
        let (seen, known) = (requests.clone(), fixed.clone());
        let acceptor = Acceptor::new(move |mut stream| {
            let Ok((first, Response { headers, body, .. })) = read_message(&stream, 0) else {
                // A client that tries TLS first goes on without it only if it is answered.
                return drop(stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n"));
            };
            let word = |index| first.split(' ').nth(index).unwrap_or_default().to_owned();
            let request =
                Request { method: word(0), path: word(1), headers, body: String::from_utf8_lossy(&body).into() };
            locked(&seen).push(request.clone());
            let answer = locked(&known).get(&request.path).cloned();
            let Response { status, mut headers, body } = answer.unwrap_or_else(|| handler(&request));
            headers.entry("content-length".into()).or_insert(body.len().to_string());
            let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
            let head = format!("HTTP/1.1 {status} Answer\r\nconnection: close\r\n{headers}\r\n");
            let _ = stream.write_all(&[head.as_bytes(), &body].concat());
        });
        Self { acceptor, requests, fixed }
    }

    /// Answers 404 until [`Server::serve`] adds something.
    pub fn empty() -> Self {
        Self::new(|_| Response::new(404, "not found"))
    }

    /// From now on answers `path` with 200 and `body`. Gives its URL.
    pub fn serve(&self, path: &str, body: impl Into<Vec<u8>>) -> String {
        locked(&self.fixed).insert(path.to_owned(), Response::new(200, body));
        self.url(path)
    }

    /// Its port.
    pub fn port(&self) -> u16 {
        self.acceptor.port
    }

    /// The URL of `path`, which begins with `/`.
    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port())
    }

    /// The requests so far.
    pub fn requests(&self) -> Vec<Request> {
        locked(&self.requests).clone()
    }
}

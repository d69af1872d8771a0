//! Clients as real ones are: they keep their connections, and never try a request again.

use std::collections::BTreeSet;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper::{Method, Request};
use hyper_util::rt::{TokioExecutor, TokioIo};
use octo_core::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::PATIENCE;
use crate::acme::Site;

/// Debian's nginx.
pub const NGINX: &str = "/usr/sbin/nginx";
const PAUSE: Duration = Duration::from_millis(10);

/// A mix of GETs, POSTs and slow answers over HTTP/1.1 and HTTP/2, for [`webserver`](crate::webserver).
///
/// Each client has one connection, so one that is closed counts as a lost request.
pub struct Traffic {
    done: Arc<AtomicBool>,
    clients: Option<JoinHandle<Tally>>,
}

/// What became of the requests of a [`Traffic`].
#[derive(Debug, Default)]
pub struct Tally {
    /// How many got a whole answer with status 200.
    pub answered: usize,
    /// When each other one failed, and why.
    pub lost: Vec<String>,
    /// The versions that have answered.
    pub versions: BTreeSet<String>,
    /// The bodies of the POSTs that were answered. Each is unique.
    pub posted: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Version {
    Http1,
    Http2,
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Connection {
    Kept,
    NewEachTime,
}

struct Client {
    address: String,
    tls: Option<Site>,
    connection: Connection,
    version: Version,
    method: Method,
    path: &'static str,
}

/// Settings for an nginx with a plain `proxy_pass`. It listens on `host`, for HTTP/1.1 and for HTTP/2, and writes in `dir`.
pub fn nginx_settings(host: &str, [http1, http2]: [u16; 2], dir: &str, upstream: &str) -> String {
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {dir}/nginx;"));
    format!(
        "daemon off; master_process off; pid {dir}/nginx.pid; user root; events {{}} http {{ access_log off; {} \
         keepalive_requests 100000000; server {{ listen {host}:{http1}; listen {host}:{http2} http2; \
         location / {{ proxy_pass http://{upstream}; }} }} }}",
        folders.join(" ")
    )
}

impl Traffic {
    /// Starts the clients on two `HOST:PORT`s, which may be the same: one for HTTP/1.1, one for HTTP/2.
    pub fn on(http1: &str, http2: &str) -> Self {
        let mut clients = Vec::from(Client::mix(http1, None, Version::Http1));
        clients.extend(Client::mix(http2, None, Version::Http2));
        Self::start(clients)
    }

    /// The same over TLS, and one more client that makes a new connection for each request.
    pub fn over_tls(site: &Site) -> Self {
        let mix = |version| Client::mix(&site.address, Some(site), version);
        let mut clients = Vec::from(mix(Version::Http1));
        clients.extend(mix(Version::Http2));
        let [_, poster, _] = mix(Version::Http1);
        clients.push(Client { connection: Connection::NewEachTime, ..poster });
        Self::start(clients)
    }

    fn start(clients: Vec<Client>) -> Self {
        let done = Arc::new(AtomicBool::new(false));
        let is_done = done.clone();
        let run = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let runs = clients.iter().enumerate().map(|(number, client)| client.run(number, &is_done));
            runtime.block_on(futures::future::join_all(runs)).into_iter().fold(Tally::default(), Tally::plus)
        };
        Self { done, clients: Some(std::thread::spawn(run)) }
    }

    /// Ends them, each once its request has been answered.
    pub fn finish(mut self) -> Tally {
        self.done.store(true, SeqCst);
        self.clients.take().unwrap().join().unwrap()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.done.store(true, SeqCst);
    }
}

impl Tally {
    fn plus(mut self, other: Self) -> Self {
        self.answered += other.answered;
        self.lost.extend(other.lost);
        self.versions.extend(other.versions);
        self.posted.extend(other.posted);
        self
    }

    /// Panics if a request was lost, or none was made.
    #[track_caller]
    pub fn assert_none_lost(&self) {
        let first = &self.lost[..self.lost.len().min(20)];
        assert!(self.lost.is_empty(), "{} lost beside {} answered: {first:#?}", self.lost.len(), self.answered);
        assert!(self.answered > 0);
    }
}

impl Client {
    fn mix(address: &str, tls: Option<&Site>, version: Version) -> [Self; 3] {
        [(Method::GET, "/"), (Method::POST, "/"), (Method::POST, "/slow/150")].map(|(method, path)| Self {
            address: address.to_owned(),
            tls: tls.cloned(),
            connection: Connection::Kept,
            version,
            method,
            path,
        })
    }

    async fn run(&self, number: usize, done: &AtomicBool) -> Tally {
        let mut tally = Tally::default();
        let mut sender = None;
        for count in (0..).take_while(|count| *count == 0 || !done.load(SeqCst)) {
            let body = if self.method == Method::POST { format!("{number}-{count}") } else { String::new() };
            let asked = tokio::time::timeout(PATIENCE, self.ask(&mut sender, &body)).await;
            match asked.unwrap_or_else(|late| Err(late.into())) {
                Ok(answer) => {
                    tally.answered += 1;
                    tally.versions.extend(answer.split(' ').next().map(str::to_owned));
                    tally.posted.extend(Some(body).filter(|body| !body.is_empty()));
                }
                Err(cause) => {
                    let Self { connection, version, method, path, .. } = self;
                    tally
                        .lost
                        .push(format!("{}: {connection:?} {version:?} {method} {path}: {cause:?}", Timestamp::now()));
                    sender = None;
                }
            }
            if self.connection == Connection::NewEachTime {
                sender = None;
            }
            tokio::time::sleep(PAUSE).await;
        }
        tally
    }

    async fn ask(&self, sender: &mut Option<Sender>, body: &str) -> Result<String, Box<dyn Error>> {
        let request = Request::builder().method(&self.method);
        let body = Full::from(body.to_owned());
        let sender = match sender {
            Some(sender) => sender,
            None => sender.insert(self.connect().await?),
        };
        let (scheme, host) = self.tls.as_ref().map_or(("http", &self.address), |site| ("https", &site.host));
        let response = match sender {
            Sender::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request.uri(self.path).header("host", host).body(body)?).await?
            }
            Sender::Http2(sender) => {
                sender.send_request(request.uri(format!("{scheme}://{host}{}", self.path)).body(body)?).await?
            }
        };
        let status = response.status();
        let text = String::from_utf8(response.into_body().collect().await?.to_bytes().into())?;
        if status == 200 { Ok(text) } else { Err(format!("{status} {text}").into()) }
    }

    async fn connect(&self) -> Result<Sender, Box<dyn Error>> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        let Some(site) = &self.tls else { return self.greet(stream).await };
        let protocol = if self.version == Version::Http1 { "http/1.1" } else { "h2" };
        let (stream, _) = site.secure(stream, protocol).await?;
        self.greet(stream).await
    }

    async fn greet(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> Result<Sender, Box<dyn Error>> {
        if self.version == Version::Http1 {
            let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            return Ok(Sender::Http1(sender));
        }
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Sender::Http2(sender))
    }
}

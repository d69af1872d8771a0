//! A service for tests of traffic: `octo-webserver ADDRESS VERSION` serves HTTP/1.1 and cleartext HTTP/2, keeps
//! connections alive, and ends at once on SIGTERM. On UDP it answers each datagram with `VERSION`.
//!
//! | path | answer |
//! |---|---|
//! | `/slow/MILLISECONDS` | as `/`, after that time |
//! | `/client` | the request's `X-Forwarded-For` |
//! | `/listen/PORT` | as `/`, once it serves that port too |
//! | `/sick` | as `/`; from then on everything gets 503 |
//! | anything else | `VERSION PID-AND-TIME`; 503 if `VERSION` begins with `sick` |
//!
//! | variable | meaning |
//! |---|---|
//! | `LEDGER` | a file to which the body of each POST is added, as a line |
//! | `DELAY` | milliseconds before it listens |

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::signal::unix::{SignalKind, signal};

static VERSION: LazyLock<String> = LazyLock::new(|| std::env::args().nth(2).expect("a version"));
static NAME: LazyLock<String> =
    LazyLock::new(|| format!("{} {}-{:x}", *VERSION, std::process::id(), octo_core::Timestamp::now().as_nanosecond()));
static SICK: AtomicBool = AtomicBool::new(false);

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).expect("an address");
    SICK.store(VERSION.starts_with("sick"), SeqCst);
    let serve = async {
        let delay = std::env::var("DELAY").map_or(0, |delay| delay.parse().expect("milliseconds"));
        tokio::time::sleep(Duration::from_millis(delay)).await;
        tokio::spawn(echo(UdpSocket::bind(&address).await?));
        accept(TcpListener::bind(&address).await?).await
    };
    let mut ended = signal(SignalKind::terminate())?;
    tokio::select! {
        failed = serve => failed,
        _ = ended.recv() => std::process::exit(0),
    }
}

async fn echo(socket: UdpSocket) -> io::Result<()> {
    loop {
        let (_, client) = socket.recv_from(&mut [0; 64]).await?;
        socket.send_to(VERSION.as_bytes(), client).await?;
    }
}

fn accept(listener: TcpListener) -> BoxFuture<'static, io::Result<()>> {
    async move {
        loop {
            tokio::spawn(converse(listener.accept().await?.0));
        }
    }
    .boxed()
}

async fn converse(stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut start = [0; 3];
    stream.peek(&mut start).await?;
    let stream = TokioIo::new(stream);
    let served = match &start {
        b"PRI" => http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service_fn(answer)).await,
        _ => http1::Builder::new().serve_connection(stream, service_fn(answer)).await,
    };
    served.map_err(io::Error::other)
}

async fn answer(request: Request<Incoming>) -> io::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    if let (Method::POST, Ok(ledger)) = (head.method, std::env::var("LEDGER")) {
        let line = [&body.collect().await.map_err(io::Error::other)?.to_bytes()[..], b"\n"].concat();
        std::fs::OpenOptions::new().append(true).create(true).open(ledger)?.write_all(&line)?;
    }
    let status = if SICK.load(SeqCst) { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    let mut text = Bytes::from(NAME.as_str());
    match head.uri.path().split('/').collect::<Vec<_>>()[1..] {
        ["slow", pause] => tokio::time::sleep(Duration::from_millis(pause.parse().map_err(io::Error::other)?)).await,
        ["client"] => text = head.headers.get("x-forwarded-for").map_or(vec![], |it| it.as_bytes().to_vec()).into(),
        ["listen", port] => drop(tokio::spawn(accept(TcpListener::bind(format!("0.0.0.0:{port}")).await?))),
        ["sick"] => SICK.store(true, SeqCst),
        _ => {}
    }
    Response::builder().status(status).body(Full::new(text)).map_err(io::Error::other)
}

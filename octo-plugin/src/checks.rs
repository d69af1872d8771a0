//! The built-in checks.

use std::io::ErrorKind;
use std::time::Duration;

use octo_core::checks::{Address, BuiltIn};
use octo_core::plugin::{ToolCall, ToolOutput};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream, UnixStream};

use crate::http;

/// How long a relay gets to find that the instance refuses the connection.
const RELAY_PATIENCE: Duration = Duration::from_secs(1);

/// What was seen, whether the check passed or not.
type Verdict = Result<String, String>;

pub(crate) async fn run(check: &BuiltIn, call: &ToolCall) -> ToolOutput {
    let (place, target) = match (check.address(), &call.route) {
        (Address::Tcp(host, port), Some(route)) => {
            (authority(host, *port), Address::Tcp(route.host.clone(), route.port))
        }
        (Address::Tcp(host, port), None) => (authority(host, *port), check.address().clone()),
        (Address::Unix(path), _) => (path.display().to_string(), Address::Unix(call.dir.join(path))),
        (other, _) => (format!("{other:?}"), other.clone()),
    };
    let relay = call.route.as_ref().filter(|route| route.relayed).map(|_| RELAY_PATIENCE.min(call.timeout / 2));
    let verdict = match check {
        BuiltIn::Tcp(_) => connects(&target, relay).await,
        BuiltIn::OpenPort(_) => is_free(&target, relay).await,
        BuiltIn::Http { address, path, tls, .. } => answers(address, &target, path, *tls).await,
        BuiltIn::Grpc { address, path, service, tls, .. } => serves(address, &target, path, service, *tls).await,
        _ => Err("this version doesn't know the check".into()),
    };
    match verdict {
        Ok(seen) => crate::tool_output(0, format!("{place}: {seen}\n"), String::new()),
        Err(seen) => crate::tool_output(1, String::new(), format!("{place}: {seen}\n")),
    }
}

fn authority(host: &str, port: u16) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

async fn connects(target: &Address, relay: Option<Duration>) -> Verdict {
    match target {
        Address::Unix(path) => drop(UnixStream::connect(path).await.map_err(|cause| cause.to_string())?),
        Address::Tcp(host, port) => {
            let mut stream = TcpStream::connect((host.as_str(), *port)).await.map_err(|cause| cause.to_string())?;
            // Linux may connect a socket to itself when nothing listens on an ephemeral port.
            let mut refused = stream.local_addr().ok() == stream.peer_addr().ok();
            if let Some(patience) = relay {
                refused |= matches!(tokio::time::timeout(patience, stream.read_u8()).await, Ok(Err(_)));
            }
            if refused {
                return Err("connection refused".into());
            }
        }
        _ => return Err("this version doesn't know that kind of address".into()),
    }
    Ok("accepts connections".into())
}

async fn is_free(target: &Address, relay: Option<Duration>) -> Verdict {
    if let (Address::Tcp(host, port), None) = (target, relay) {
        match TcpListener::bind((host.as_str(), *port)).await {
            Ok(_) => return Ok("is free".into()),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => return Err("is in use".into()),
            // A privileged port, or another host's.
            Err(_) => {}
        }
    }
    if connects(target, relay).await.is_ok() { Err("is in use".into()) } else { Ok("is free".into()) }
}

/// A request that is sent to `target`, and names `address` as its host.
fn request(
    builder: reqwest::ClientBuilder,
    method: reqwest::Method,
    (address, target): (&Address, &Address),
    path: &str,
    tls: bool,
) -> Result<reqwest::RequestBuilder, String> {
    let mut builder = builder.tls_danger_accept_invalid_certs(true).redirect(reqwest::redirect::Policy::none());
    let host = match target {
        Address::Tcp(host, port) => authority(host, *port),
        Address::Unix(path) => {
            builder = builder.unix_socket(path.as_path());
            "localhost".into()
        }
        _ => return Err("this version doesn't know that kind of address".into()),
    };
    let client = builder.build().map_err(|cause| http::cause(&cause))?;
    let is_get = method == reqwest::Method::GET;
    let request = client.request(method, format!("{}://{host}{path}", if tls { "https" } else { "http" }));
    Ok(match address {
        Address::Tcp(host, port) if is_get && address != target => request.header("host", authority(host, *port)),
        _ => request,
    })
}

async fn answers(address: &Address, target: &Address, path: &str, tls: bool) -> Verdict {
    let request = request(http::builder().http1_only(), reqwest::Method::GET, (address, target), path, tls)?;
    let status = request.send().await.map_err(|cause| failure(&cause, tls))?.status();
    if status.as_u16() < 400 { Ok(format!("answered {status}")) } else { Err(format!("answered {status}")) }
}

fn failure(cause: &reqwest::Error, tls: bool) -> String {
    let text = http::cause(cause);
    if tls && text.contains("corrupt message") { format!("{text}; without TLS it needs --plaintext") } else { text }
}

async fn serves(address: &Address, target: &Address, path: &str, service: &str, tls: bool) -> Verdict {
    let builder = http::builder().http2_prior_knowledge();
    let request = request(builder, reqwest::Method::POST, (address, target), path, tls)?;
    let request = request.header("content-type", "application/grpc").header("te", "trailers");
    let response = request.body(health_request(service)).send().await.map_err(|cause| failure(&cause, tls))?;
    let header = |name| http::header(&response, name);
    // A call that fails has no body, so its status is in the headers.
    match header("grpc-status") {
        Some("5") => return Err(format!("doesn't know the service `{service}`")),
        Some("12") => return Err(format!("has no method {path}")),
        Some("0") | None if response.status().is_success() => {}
        Some(code) => return Err(format!("gRPC status {code}: {}", header("grpc-message").unwrap_or_default())),
        None => return Err(format!("answered {}", response.status())),
    }
    let body = http::body(response, 64 << 10).await.map_err(|error| error.to_string())?;
    match body.as_slice() {
        [0, _, _, _, _, 8, 1, ..] => Ok("SERVING".into()),
        [0, _, _, _, _, 8, 2, ..] => Err("NOT_SERVING".into()),
        [0, _, _, _, _, 8, 3, ..] => Err("SERVICE_UNKNOWN".into()),
        [0, _, _, _, _, ..] => Err("UNKNOWN".into()),
        _ => Err("gave no answer of the health service".into()),
    }
}

/// A framed `HealthCheckRequest`, whose only field is the service's name.
fn health_request(service: &str) -> Vec<u8> {
    let mut message = vec![];
    if !service.is_empty() {
        message.push(0x0a);
        let mut length = service.len();
        while length >= 0x80 {
            message.push(length as u8 | 0x80);
            length >>= 7;
        }
        message.push(length as u8);
        message.extend(service.bytes());
    }
    [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat()
}

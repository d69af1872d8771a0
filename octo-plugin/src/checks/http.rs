//! The checks that speak HTTP or gRPC.

use octo_core::checks::Address;
use octo_core::text;

use super::Verdict;
use crate::request;

/// A request that is sent to `target`, and names `address` as its host.
fn request(
    builder: reqwest::ClientBuilder,
    method: reqwest::Method,
    (address, target): (&Address, &Address),
    path: &str,
    tls: bool,
) -> Result<reqwest::RequestBuilder, String> {
    #[cfg(feature = "https")]
    let builder = builder.tls_danger_accept_invalid_certs(true);
    let mut builder = builder.redirect(reqwest::redirect::Policy::none());
    let host = match target {
        Address::Tcp(host, port) => text::address(host, *port),
        Address::Unix(path) => {
            builder = builder.unix_socket(path.as_path());
            "localhost".into()
        }
        _ => return Err("this version doesn't know that kind of address".into()),
    };
    let client = builder.build().map_err(|cause| request::cause(&cause))?;
    let is_get = method == reqwest::Method::GET;
    let request = client.request(method, format!("{}://{host}{path}", if tls { "https" } else { "http" }));
    Ok(match address {
        Address::Tcp(host, port) if is_get && address != target => request.header("host", text::address(host, *port)),
        _ => request,
    })
}

pub(super) async fn answers(address: &Address, target: &Address, path: &str, tls: bool) -> Verdict {
    let request = request(request::builder().http1_only(), reqwest::Method::GET, (address, target), path, tls)?;
    let status = request.send().await.map_err(|cause| failure(&cause, tls))?.status();
    if status.as_u16() < 400 { Ok(format!("answered {status}")) } else { Err(format!("answered {status}")) }
}

fn failure(cause: &reqwest::Error, tls: bool) -> String {
    let text = request::cause(cause);
    if tls && text.contains("corrupt message") { format!("{text}; without TLS it needs --plaintext") } else { text }
}

pub(super) async fn serves(address: &Address, target: &Address, path: &str, service: &str, tls: bool) -> Verdict {
    let builder = request::builder().http2_prior_knowledge();
    let request = request(builder, reqwest::Method::POST, (address, target), path, tls)?;
    let request = request.header("content-type", "application/grpc").header("te", "trailers");
    let response = request.body(health_request(service)).send().await.map_err(|cause| failure(&cause, tls))?;
    let header = |name| request::header(&response, name);
    // A call that fails has no body, so its status is in the headers.
    match header("grpc-status") {
        Some("5") => return Err(format!("doesn't know the service `{service}`")),
        Some("12") => return Err(format!("has no method {path}")),
        Some("0") | None if response.status().is_success() => {}
        Some(code) => return Err(format!("gRPC status {code}: {}", header("grpc-message").unwrap_or_default())),
        None => return Err(format!("answered {}", response.status())),
    }
    let body = request::body(response, 64 << 10).await.map_err(|error| error.to_string())?;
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

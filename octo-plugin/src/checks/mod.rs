//! The built-in checks.

#[cfg(feature = "http")]
mod http;

use std::io::ErrorKind;
use std::time::Duration;

use octo_core::checks::{Address, BuiltIn};
use octo_core::plugin::{ToolCall, ToolOutput};
use octo_core::text;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream, UnixStream};

/// How long a relay gets to find that the instance refuses the connection.
const RELAY_PATIENCE: Duration = Duration::from_secs(1);

/// What was seen, whether the check passed or not.
type Verdict = Result<String, String>;

pub(crate) async fn run(check: &BuiltIn, call: &ToolCall) -> ToolOutput {
    let (place, target) = match (check.address(), &call.route) {
        (Address::Tcp(host, port), Some(route)) => {
            (text::address(host, *port), Address::Tcp(route.host.clone(), route.port))
        }
        (Address::Tcp(host, port), None) => (text::address(host, *port), check.address().clone()),
        (Address::Unix(path), _) => (path.display().to_string(), Address::Unix(call.dir.join(path))),
        (other, _) => (format!("{other:?}"), other.clone()),
    };
    let relay = call.route.as_ref().filter(|route| route.relayed).map(|_| RELAY_PATIENCE.min(call.timeout / 2));
    let verdict = match check {
        BuiltIn::Tcp(_) => connects(&target, relay).await,
        BuiltIn::OpenPort(_) => is_free(&target, relay).await,
        #[cfg(feature = "http")]
        BuiltIn::Http { address, path, tls, .. } => http::answers(address, &target, path, *tls).await,
        #[cfg(feature = "http")]
        BuiltIn::Grpc { address, path, service, tls, .. } => http::serves(address, &target, path, service, *tls).await,
        _ => Err("this version doesn't know the check".into()),
    };
    match verdict {
        Ok(seen) => crate::tool_output(0, format!("{place}: {seen}\n"), String::new()),
        Err(seen) => crate::tool_output(1, String::new(), format!("{place}: {seen}\n")),
    }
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

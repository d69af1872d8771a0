//! Reaches an engine through the user's `ssh`, as the docker CLI does.
//!
//! bollard's own transport logs in again for every request. That is slow, and a server turns away a burst of logins.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Once};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bollard::BollardRequest;
use futures::FutureExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Response, header};
use hyper_util::rt::TokioIo;
use octo_core::ssh::Address;
use octo_core::{Environment, Error};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::sync::Semaphore;

use crate::endpoint::Endpoint;
use crate::locked;

/// OpenSSH begins to refuse at ten.
const LOGINS_AT_ONCE: usize = 4;
const FAILURE_HOLDS: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(100);
const HOST: header::HeaderValue = header::HeaderValue::from_static("docker");

/// Names the body of a request, which bollard keeps to itself.
pub(crate) trait HasBody {
    type Body;
}

impl<B> HasBody for Request<B> {
    type Body = B;
}

type Connection = SendRequest<<BollardRequest as HasBody>::Body>;

/// Connections to one engine, each an `ssh` process, which take one request after another.
pub(crate) struct Tunnels {
    endpoint: Endpoint,
    environment: Environment,
    open: Mutex<Vec<Connection>>,
    logins: Semaphore,
    has_logged_in: Once,
    /// When a login last failed, and what ssh said.
    failure: Mutex<Option<(Instant, String)>>,
}

impl Tunnels {
    pub fn new(endpoint: Endpoint, environment: Environment) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            environment,
            open: Mutex::default(),
            logins: Semaphore::new(1),
            has_logged_in: Once::new(),
            failure: Mutex::default(),
        })
    }

    pub async fn send(&self, mut request: BollardRequest) -> io::Result<Response<Incoming>> {
        let path = request.uri().path_and_query().cloned();
        *request.uri_mut() = path.map(Into::into).unwrap_or_default();
        request.headers_mut().insert(header::HOST, HOST);
        let mut connection = match self.idle() {
            Some(connection) => connection,
            None => {
                let _turn = self.logins.acquire().await;
                if let Some(connection) = self.idle_soon().await {
                    connection
                } else {
                    self.log_in_unless_refused().await?
                }
            }
        };
        let response = connection.send_request(request).await.map_err(io::Error::other)?;
        // It is ready again once the answer has been read.
        locked(&self.open).push(connection);
        Ok(response)
    }

    /// A server bans whoever fails to log in a few times. So logins go one at a time until one has worked, and a
    /// failure answers the requests that follow at once.
    async fn log_in_unless_refused(&self) -> io::Result<Connection> {
        if let Some((_, said)) = locked(&self.failure).as_ref().filter(|(time, _)| time.elapsed() < FAILURE_HOLDS) {
            return Err(io::Error::other(said.clone()));
        }
        let connection = self.log_in().await;
        match &connection {
            Ok(_) => self.has_logged_in.call_once(|| self.logins.add_permits(LOGINS_AT_ONCE - 1)),
            Err(cause) => *locked(&self.failure) = Some((Instant::now(), cause.to_string())),
        }
        connection
    }

    /// Most requests are answered sooner than a login is, so a busy connection is worth a short wait.
    async fn idle_soon(&self) -> Option<Connection> {
        let began = Instant::now();
        loop {
            let connection = self.idle();
            if connection.is_some() || !self.has_logged_in.is_completed() || began.elapsed() >= PATIENCE {
                return connection;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    fn idle(&self) -> Option<Connection> {
        let mut open = locked(&self.open);
        open.retain(|connection| !connection.is_closed());
        open.iter().position(Connection::is_ready).map(|at| open.swap_remove(at))
    }

    async fn log_in(&self) -> io::Result<Connection> {
        let Endpoint::Ssh { address, .. } = &self.endpoint else { return Err(io::ErrorKind::Unsupported.into()) };
        let mut child = address.run(&self.endpoint.dial_command(), &self.environment)?;
        let (Some(input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let pipes = TokioIo::new(tokio::io::join(output, Closing(Some(input))));
        let (mut connection, driver) = http1::handshake(pipes).await.map_err(io::Error::other)?;
        tokio::spawn(driver.with_upgrades().map(drop));
        let mut ping =
            Request::head("/_ping").body(bollard::body_full(bytes::Bytes::new())).map_err(io::Error::other)?;
        ping.headers_mut().insert(header::HOST, HOST);
        if let Err(cause) = async { connection.send_request(ping).await.and(connection.ready().await) }.await {
            let mut said = String::new();
            let _ = tokio::time::timeout(Duration::from_secs(5), errors.read_to_string(&mut said)).await;
            return Err(io::Error::other(if said.trim().is_empty() { cause.to_string() } else { said }));
        }
        tokio::spawn(async move {
            let _ = tokio::io::copy(&mut errors, &mut tokio::io::sink()).await;
            child.wait().await
        });
        Ok(connection)
    }
}

/// The error for an engine that can't be reached, given what ssh and the command at its other end have `said`.
pub(crate) fn explain(address: &Address, said: &str, podman: bool) -> Error {
    let program = if podman { "podman" } else { "docker" };
    let last = said.trim().lines().next_back().unwrap_or_default();
    let lower = last.to_lowercase();
    let fault = |cause: &str| format!("can't reach the Docker engine at {address}: {cause} ({last})");
    let is_missing = lower.contains("not found") || lower.contains("no such file");
    let (cause, hint) = if is_missing && lower.contains(program) && !lower.contains(".sock") {
        return Error::unsupported(fault(&format!("`{program}` is not installed there")))
            .with_hint("install it; it must be on the PATH of a login over ssh");
    } else if lower.contains(".sock") && lower.contains("permission denied") {
        ("that user may not use the engine", "add the user to the group `docker` there")
    } else if lower.contains(".sock") {
        ("the engine doesn't run there", "start it, as with `systemctl enable --now docker`")
    } else {
        return address.explain(said).context("can't reach the Docker engine");
    };
    Error::unavailable(fault(cause)).with_hint(hint)
}

/// A pipe that is closed when it is shut down, which is how a command in a container learns that its input has ended.
struct Closing(Option<tokio::process::ChildStdin>);

impl AsyncWrite for Closing {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        match &mut self.0 {
            Some(pipe) => Pin::new(pipe).poll_write(context, bytes),
            None => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0 = None;
        Poll::Ready(Ok(()))
    }
}

//! `/metrics` in Prometheus' text format, and `/healthz`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::drive::news::News;
use crate::engine::{Deployment, ServiceStatus, Status};
use crate::event::EventKind;
use crate::model::Map;
use crate::operator::State;
use crate::plan::reason::Reason;
use crate::state::journal::Reader;
use crate::{Error, Result, locked};

const BACKEND_LIMIT: Duration = Duration::from_secs(5);
const REQUEST_LIMIT: Duration = Duration::from_secs(15);
const CLIENTS_AT_ONCE: usize = 16;

/// What the loop has counted. The rest is looked up for each request.
pub(super) struct Metrics {
    deployment: Deployment,
    drifted: Map<Reason>,
    repairs: u64,
    failed_repairs: u64,
    journal: Reader,
    events: Map<u64>,
}

impl Metrics {
    pub fn new(deployment: &Deployment) -> Self {
        let mut journal = Reader::after(deployment.dir(), 0);
        journal.read();
        let events = EventKind::ALL.iter().map(|kind| (kind.to_string(), 0)).collect();
        Self { deployment: deployment.clone(), drifted: Map::new(), repairs: 0, failed_repairs: 0, journal, events }
    }

    pub fn update(&mut self, deployment: &Deployment, drifted: Map<Reason>, news: &News) {
        self.deployment = deployment.clone();
        self.drifted = drifted;
        self.repairs += news.repaired.len() as u64;
        self.failed_repairs += news.errors.len() as u64;
        self.count_events();
    }

    fn count_events(&mut self) {
        for line in self.journal.read() {
            *self.events.entry(line.event.kind.to_string()).or_default() += 1;
        }
    }

    fn text(&mut self, status: Option<&Status>) -> String {
        self.count_events();
        let mut text = String::new();
        let project = self.deployment.project();
        let mut family = |name: &str, help: &str, samples: Vec<(String, u64)>| {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP octo_{name} {help}\n# TYPE octo_{name} {kind}\n");
            text.extend(
                samples.iter().map(|(labels, value)| format!("octo_{name}{{project={project:?}{labels}}} {value}\n")),
            );
        };
        let label = |name: &str, value: &str| format!(",{name}={value:?}");
        let each = |value: &dyn Fn(&ServiceStatus) -> u32| {
            let services = status.iter().flat_map(|status| &status.services);
            services.map(|service| (label("service", &service.name), value(service).into())).collect()
        };
        let is_up = status.is_some_and(|status| status.services.iter().all(|service| service.state != State::Unknown));
        family("backend_up", "Whether every backend answers.", vec![(String::new(), is_up.into())]);
        let revision = status.and_then(|status| Some((String::new(), status.revision?.into())));
        family("revision", "The revision that should run.", revision.into_iter().collect());
        family("service_desired", "Instances that are wanted.", each(&|service| service.desired));
        family("service_ready", "Instances that run and pass their checks.", each(&|service| service.ready));
        let restarts = each(&|service| service.instances.iter().map(|instance| instance.restarts).sum());
        family("service_restarts", "Restarts of the present instances.", restarts);
        let drifted = each(&|service| self.drifted.contains_key(&service.name).into());
        family("service_drifted", "Whether the service differs from the revision.", drifted);
        let repairs = vec![(label("result", "ok"), self.repairs), (label("result", "failed"), self.failed_repairs)];
        family("repairs_total", "Attempts to undo drift.", repairs);
        let events = self.events.iter().map(|(kind, count)| (label("event", kind), *count));
        family("events_total", "Events that were recorded.", events.collect());
        text
    }
}

pub(super) async fn listen(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    TcpListener::bind(address).await.map(Some).map_err(|cause| {
        Error::failed(format!("can't serve metrics at {address}: {cause}")).with_hint("listen at another address")
    })
}

pub(super) async fn serve(listener: Option<TcpListener>, metrics: &Mutex<Metrics>) -> Infallible {
    if let Some(listener) = listener {
        let clients = futures::stream::poll_fn(|context| listener.poll_accept(context).map(Some));
        let serve_one = |client: std::io::Result<(TcpStream, _)>| async {
            match client {
                Ok((client, _)) => drop(timeout(REQUEST_LIMIT, answer(client, metrics)).await),
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        };
        clients.for_each_concurrent(CLIENTS_AT_ONCE, serve_one).await;
    }
    std::future::pending().await
}

async fn answer(mut client: TcpStream, metrics: &Mutex<Metrics>) -> std::io::Result<()> {
    let mut head = BufReader::new((&mut client).take(16 << 10)).lines();
    let request = head.next_line().await?.unwrap_or_default();
    while head.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let mut words = request.split([' ', '?']);
    let method = words.next().unwrap_or_default();
    let path = words.next().unwrap_or_default();
    let deployment = locked(metrics).deployment.clone();
    let (status, body) = match (method, path) {
        ("GET" | "HEAD", "/metrics") => {
            let status = timeout(BACKEND_LIMIT, deployment.status(&[])).await.ok().and_then(Result::ok);
            ("200 OK", locked(metrics).text(status.as_ref()))
        }
        ("GET" | "HEAD", "/healthz") => match timeout(BACKEND_LIMIT, deployment.site().snapshot()).await {
            Ok(Ok(_)) => ("200 OK", "ok\n".to_owned()),
            _ => ("503 Service Unavailable", "a backend doesn't answer\n".to_owned()),
        },
        _ => ("404 Not Found", "there are /metrics and /healthz\n".to_owned()),
    };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    client.write_all((head + if method == "HEAD" { "" } else { &body }).as_bytes()).await
}

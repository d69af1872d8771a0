//! Finds the way from a front to a replica.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::front::fronts_of;
use super::helpers::FRONT_LIMIT;
use super::site::Site;
use crate::model::{Protocol, Span};
use crate::operator::front::{Backend, Front, FrontPort, Fronts};
use crate::operator::target::Target;
use crate::operator::{InstanceRef, Route, State, Unit};
use crate::plan::snapshot::Seen;
use crate::revision::entry::Entry;
use crate::{Error, Result};

/// How long a replica without checks has to listen where its predecessor does.
const PATIENCE: Duration = Duration::from_secs(60);

/// The way to `seen`, a unit of `entry` that takes over from `predecessor`.
pub(super) async fn backend(
    site: &Site,
    front: &Front,
    entry: &Entry,
    seen: &Seen,
    predecessor: Option<&Seen>,
) -> Result<Backend> {
    let mut backend = Backend { proxy_protocol: entry.service.octocompose.proxy_protocol, ..Backend::default() };
    let Some(instance) = seen.instance() else { return Ok(backend) };
    let Some(home) = &front.home else {
        match reach(site.target(&seen.target)?, &instance, &front.ports).await {
            Ok(routes) => backend.routes = routes,
            // It has just ended, which is for its trial to judge. The agent finds the way if it comes back.
            Err(_) if !is_running(site, seen).await? => {}
            Err(error) => return Err(error),
        }
        return Ok(backend);
    };
    let fronts = fronts_of(site, &home.target)?;
    let host = fronts.host_of(&instance);
    backend.routes = front.ports.iter().map(|port| (port.clone(), Route::direct(&host, port.target))).collect();
    backend.host = Some(host);
    let predecessor = predecessor.filter(|old| old.target == seen.target && entry.health_checks().is_empty());
    let declared = tcp_ports(entry.service.container_ports());
    let found = await_ports(&*fronts, &instance, predecessor.and_then(Seen::instance), declared).await;
    backend.found = found.map_err(|error| error.context(&entry.name))?;
    Ok(backend)
}

async fn is_running(site: &Site, seen: &Seen) -> Result<bool> {
    let units = site.target(&seen.target)?.operator.observe().await?;
    let is_it = |unit: &&Unit| unit.identity.name == *seen.name();
    Ok(units.iter().filter(is_it).flat_map(|unit| &unit.instances).any(|it| it.state == State::Running))
}

/// How this host reaches the instance for each of `ports`. It is an error if it reaches none; an older version may well
/// lack some.
pub(crate) async fn reach(
    target: &Target,
    instance: &InstanceRef,
    ports: &[FrontPort],
) -> Result<Vec<(FrontPort, Route)>> {
    let mut routes = vec![];
    let mut failure = None;
    let is_front = |route: &Route| route.host == "127.0.0.1" && ports.iter().any(|held| held.port == route.port);
    for port in ports {
        let reached = timeout(FRONT_LIMIT, target.operator.reach(instance, port.target)).await;
        match reached.unwrap_or_else(|_| Err(Error::unavailable("no answer"))) {
            // Connections would go round for ever.
            Ok(route) if is_front(&route) => {}
            Ok(route) => {
                // A process may listen on the address that its file publishes.
                let is_narrow = !["0.0.0.0", "::", &route.host].contains(&port.host());
                let published = is_narrow && target.placement.layout.is_host();
                let published = published.then(|| Route::direct(port.host(), route.port));
                routes.extend([route].into_iter().chain(published).map(|route| (port.clone(), route)));
            }
            Err(error) => failure = Some(error.context(format!("the front can't reach {}", instance.unit.name))),
        }
    }
    failure.filter(|_| routes.is_empty()).map_or(Ok(routes), Err)
}

/// The ports that the instance listens on. Nothing but this keeps a `predecessor` from being stopped too early.
async fn await_ports(
    fronts: &dyn Fronts,
    instance: &InstanceRef,
    predecessor: Option<InstanceRef>,
    declared: BTreeSet<u16>,
) -> Result<BTreeSet<(u16, Protocol)>> {
    let none = BTreeSet::new();
    let served = async {
        let Some(old) = &predecessor else { return Ok(None) };
        fronts.ports_of(old, &none).await
    };
    let (served, mut found) = futures::try_join!(served, fronts.ports_of(instance, &none))?;
    let served = tcp_ports(served.unwrap_or_default());
    let awaited = if served.is_empty() { none } else { &served | &declared };
    let deadline = Instant::now() + PATIENCE;
    // An instance that has ended is for its trial to judge.
    while let Some(ports) = found {
        let listening = tcp_ports(ports.iter().copied());
        let is_late = Instant::now() > deadline;
        if let Some(port) = declared.first().filter(|_| is_late && listening.is_empty()) {
            return Err(Error::failed(format!("after {} it doesn't listen on the port {port}", Span(PATIENCE)))
                .with_hint("have it listen on every address; if it only needs longer, give it a `healthcheck`"));
        }
        if is_late || awaited.is_empty() || !listening.is_disjoint(&awaited) {
            return Ok(ports);
        }
        found = fronts.ports_of(instance, &awaited).await?;
    }
    Ok(BTreeSet::new())
}

fn tcp_ports(ports: impl IntoIterator<Item = (u16, Protocol)>) -> BTreeSet<u16> {
    ports.into_iter().filter(|(_, protocol)| *protocol == Protocol::Tcp).map(|(port, _)| port).collect()
}

//! Which ports the front holds, and which units stand behind them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use super::PATIENCE;
use super::proxy::{self, Backend, Connections, Pool};
use crate::drive::health;
use crate::engine::Deployment;
use crate::engine::events::run_of;
use crate::engine::tracker::Tracker;
use crate::model::Map;
use crate::operator::{FrontPort, Health, Instance, Route, State};
use crate::plan::snapshot::{Seen, Snapshot};
use crate::state::front::Routing;
use crate::{Error, Result};

/// The services whose ports are held.
#[derive(Default)]
pub(super) struct Front(Map<Held>);

#[derive(Default)]
struct Held {
    wanted: Routing,
    listeners: BTreeMap<FrontPort, AbortOnDropHandle<()>>,
    /// The admitted units that have been reached, by name.
    members: Map<Member>,
    pool: Arc<Pool>,
}

#[derive(Default)]
struct Member {
    /// The instance and the run of it that `routes` lead to.
    run: (String, i128),
    routes: Arc<BTreeMap<u16, Route>>,
    health: Option<Health>,
    connections: Connections,
}

impl Front {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn services(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    /// Holds all that is stored, and nothing else.
    pub async fn restore(&mut self, deployment: &Deployment) {
        for service in self.services().into_iter().chain(Routing::read_all(deployment.dir()).into_keys()) {
            if let Err(error) = self.load(deployment, &service).await {
                deployment.site().reporter.warn(error);
            }
        }
    }

    /// Holds what is stored for `service`. Units that are no longer admitted get no further connection.
    pub async fn load(&mut self, deployment: &Deployment, service: &str) -> Result<()> {
        let held = self.0.entry(service.to_owned()).or_default();
        held.wanted = Routing::read(deployment.dir(), service);
        held.members.retain(|name, _| held.wanted.admitted.contains_key(name));
        held.publish();
        let unwanted: Vec<_> = held.listeners.extract_if(.., |port, _| !held.wanted.ports.contains(port)).collect();
        for (_, listener) in unwanted {
            // Its port is free only once the task has been dropped.
            listener.abort();
            let _ = listener.await;
        }
        if held.wanted.ports.is_empty() {
            self.0.remove(service);
            return Ok(());
        }
        // The port's last holder may take a moment to let go of it.
        for _ in 0..20 {
            if held.bind().is_ok() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        held.bind().map_err(|error| error.context(service))
    }

    /// Tries again for the ports that were taken.
    pub fn bind_missing(&mut self) {
        self.0.values_mut().for_each(|held| drop(held.bind()));
    }

    /// Returns when the unit has no connection left, or after `limit`.
    pub fn connections(&self, service: &str, unit: &str, limit: Duration) -> BoxFuture<'static, ()> {
        let member = self.0.get(service).and_then(|held| held.members.get(unit));
        let open = member.map(|member| member.connections.clone()).unwrap_or_default();
        async move { drop(tokio::time::timeout(limit, open.ended()).await) }.boxed()
    }

    /// Passes `service`'s connections to its admitted units, as they are in `snapshot`.
    pub async fn route(&mut self, service: &str, tracker: &Tracker, snapshot: &Snapshot) -> Result<()> {
        let Some(held) = self.0.get_mut(service) else { return Ok(()) };
        // While its backend is lost, everything stays as it was.
        if let Some(lost) = held.wanted.admitted.values().find_map(|target| snapshot.lost.get(target)) {
            return Err(lost.clone());
        }
        let entry = tracker.revision.as_ref().and_then(|revision| revision.entries.get(service));
        held.members.values_mut().for_each(|member| member.health = None);
        let mut result = Ok(());
        for seen in snapshot.members(service) {
            let unit = &seen.unit;
            let name = &seen.unit.identity.name;
            let running = unit.instances.iter().find(|instance| instance.state == State::Running);
            let Some(instance) = running.filter(|_| held.wanted.admitted.get(name) == Some(&seen.target)) else {
                continue;
            };
            let member = held.members.entry(name.clone()).or_default();
            let ports = &held.wanted.ports;
            let run = (instance.id.clone(), run_of(instance));
            if member.run != run || ports.iter().any(|port| !member.routes.contains_key(&port.target)) {
                let (routes, reached) = reach(&tracker.deployment, seen, instance, ports).await;
                (member.run, member.routes, result) = (run, Arc::new(routes), result.and(reached));
            }
            member.health =
                Some(entry.map_or(Health::None, |entry| {
                    health::health_of(tracker.deployment.site(), entry, unit, instance).0
                }));
        }
        held.publish();
        result
    }
}

impl Held {
    fn bind(&mut self) -> Result<()> {
        let mut result = Ok(());
        for port in &self.wanted.ports {
            if !self.listeners.contains_key(port) {
                let serve = |listener| {
                    AbortOnDropHandle::new(tokio::spawn(proxy::serve(listener, port.target, self.pool.clone())))
                };
                result =
                    result.and(proxy::bind(port).map(|bound| drop(self.listeners.insert(port.clone(), serve(bound)))));
            }
        }
        result
    }

    fn publish(&self) {
        let backends = self.members.values().filter_map(|member| {
            let starting = member.health.filter(|health| *health != Health::Unhealthy)? == Health::Starting;
            Some(Backend { routes: member.routes.clone(), connections: member.connections.clone(), starting })
        });
        self.pool.replace(backends.collect());
    }
}

/// The routes to an instance's ports. It is an error if there is none; an older version may well lack some.
async fn reach(
    deployment: &Deployment,
    seen: &Seen,
    instance: &Instance,
    ports: &[FrontPort],
) -> (BTreeMap<u16, Route>, Result<()>) {
    let mut routes = BTreeMap::new();
    let mut result = Ok(());
    let name = &seen.unit.identity.name;
    for port in ports {
        let ask = async {
            deployment.site().target(&seen.target)?.operator.reach(&seen.unit.refer_to(instance), port.target).await
        };
        let is_front = |route: &Route| route.host == "127.0.0.1" && ports.iter().any(|held| held.port == route.port);
        match tokio::time::timeout(PATIENCE, ask).await {
            // Connections would go round for ever.
            Ok(Ok(route)) if is_front(&route) => {}
            Ok(Ok(route)) => drop(routes.insert(port.target, route)),
            Ok(Err(error)) => result = Err(error.context(format!("the front can't reach {name}"))),
            Err(_) => result = Err(Error::unavailable(format!("the front can't reach {name}: no answer"))),
        }
    }
    let result = if routes.is_empty() { result } else { Ok(()) };
    (routes, result)
}

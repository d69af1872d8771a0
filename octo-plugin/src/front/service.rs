//! One service's part of a front: its listeners and its replicas.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use octo_core::model::{Map, Protocol};
use octo_core::operator::Route;
use octo_core::operator::front::{Backend, Condition, Front, FrontPort, Routing, Standing, VERDICT_LIFETIME};
use octo_core::{Error, Result};
use tokio::time::{Instant, sleep};

use super::budget::Budget;
use super::late_ports;
use super::listen::{Address, Listener};
use super::pool::Member;
use super::replica::{Endpoint, Replica};

/// What a listener stands for.
#[derive(Clone)]
enum Purpose {
    Published(FrontPort),
    /// A container port, reached by the service's name.
    Named(FrontPort),
    /// The same for one that the file doesn't list. It may be any socket of a replica's, so nothing hangs on it.
    Unlisted(FrontPort),
}

pub(super) struct Service {
    routing: Routing,
    budget: Arc<Budget>,
    listeners: BTreeMap<Address, (Purpose, Listener)>,
    /// The admitted ones, by unit.
    replicas: Map<Arc<Replica>>,
    /// The withdrawn ones that are still at work.
    leaving: Vec<(String, Arc<Replica>)>,
    standings: Map<Standing>,
    judged_at: Instant,
    /// Why a port that the file lists isn't open.
    trouble: Option<Error>,
    pending: Pending,
}

/// What edits have left to be done by [`Service::publish`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pending {
    Nothing,
    /// The pools must be filled anew.
    Pools,
    /// The routing must be stored too.
    Storing,
    /// The ports may have changed too.
    Listeners,
}

impl Service {
    pub async fn restore(routing: Routing, budget: &Arc<Budget>) -> Self {
        let mut service = Self {
            replicas: routing.backends.keys().map(|unit| (unit.clone(), Arc::default())).collect(),
            routing,
            budget: budget.clone(),
            listeners: BTreeMap::new(),
            leaving: vec![],
            standings: Map::new(),
            judged_at: Instant::now(),
            trouble: None,
            pending: Pending::Nothing,
        };
        service.listen().await;
        service
    }

    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    pub fn show(&self) -> Routing {
        let condition = self.trouble.as_ref().map_or(Condition::Open, |it| Condition::Closed(it.message().into()));
        Routing { condition, ..self.routing.clone() }
    }

    pub async fn hold(&mut self, front: Front, kept: &BTreeSet<String>) -> Result<()> {
        let before = std::mem::replace(&mut self.routing.front, front);
        self.listen().await;
        // The port's last holder may take a moment to let go of it.
        for _ in 0..20 {
            if self.trouble.is_some() {
                sleep(Duration::from_millis(25)).await;
                self.listen().await;
            }
        }
        if let Some(error) = self.trouble.take() {
            self.routing.front = before;
            self.listen().await;
            return Err(error);
        }
        for unit in Vec::from_iter(self.routing.admitted.keys().filter(|unit| !kept.contains(*unit)).cloned()) {
            self.withdraw(&unit);
        }
        self.note(Pending::Storing);
        Ok(())
    }

    pub fn admit(&mut self, unit: String, target: String, backend: Backend) {
        // A verdict that is still there is about an earlier run.
        self.standings.remove(&unit);
        self.routing.admitted.insert(unit.clone(), target);
        self.reroute(unit, backend);
    }

    pub fn reroute(&mut self, unit: String, backend: Backend) {
        if self.routing.admitted.contains_key(&unit) && self.routing.backends.get(&unit) != Some(&backend) {
            self.retire(&unit);
            self.replicas.insert(unit.clone(), Arc::default());
            self.routing.backends.insert(unit, backend);
        }
        self.note(Pending::Listeners);
    }

    /// Gives how much of the unit's work is still open.
    pub fn withdraw(&mut self, unit: &str) -> usize {
        if self.routing.withdraw(unit) {
            self.retire(unit);
            self.note(Pending::Storing);
        }
        self.leaving.iter().filter(|(name, _)| name == unit).map(|(_, replica)| replica.open()).sum()
    }

    fn retire(&mut self, unit: &str) {
        if let Some(replica) = self.replicas.remove(unit) {
            replica.leave();
            self.leaving.push((unit.to_owned(), replica));
        }
    }

    pub fn judge(&mut self, standings: Map<Standing>) {
        self.judged_at = Instant::now();
        if standings != self.standings {
            self.standings = standings;
            self.note(Pending::Pools);
        }
    }

    fn note(&mut self, pending: Pending) {
        self.pending = self.pending.max(pending);
    }

    /// Lets the edits so far take effect. Tells whether the routing has changed.
    pub async fn publish(&mut self) -> bool {
        let pending = std::mem::replace(&mut self.pending, Pending::Nothing);
        match pending {
            Pending::Nothing => {}
            Pending::Pools | Pending::Storing => self.fill_pools(),
            Pending::Listeners => self.listen().await,
        }
        pending >= Pending::Storing
    }

    pub async fn tick(&mut self) {
        self.leaving.retain(|(_, replica)| replica.open() > 0);
        self.replicas.values().for_each(|replica| replica.close_stale());
        if self.judged_at.elapsed() > VERDICT_LIFETIME && !std::mem::take(&mut self.standings).is_empty() {
            self.fill_pools();
        }
        if self.trouble.is_some() {
            self.listen().await;
        }
    }

    /// Tells whether a replica listens on a port that a client has tried in vain.
    pub fn try_late_port(&self, port: u16) -> Option<impl Future<Output = bool> + use<>> {
        let hosts = || self.routing.backends.values().filter_map(|backend| backend.host.clone()).collect();
        let is_open = self.listeners.contains_key(&Address::everywhere(port, Protocol::Tcp));
        (!is_open).then(|| late_ports::is_served(hosts(), port))
    }

    pub async fn open_late_port(&mut self, port: u16) {
        self.routing.late_ports.insert(port);
        self.listen().await;
    }

    /// Returns once its ports are free.
    pub async fn close(self) {
        self.replicas.values().for_each(|replica| replica.leave());
        for (_, listener) in self.listeners.into_values() {
            listener.close().await;
        }
    }

    fn purposes(&self) -> BTreeMap<Address, Purpose> {
        let Routing { front, backends, late_ports, .. } = &self.routing;
        let Some(home) = &front.home else {
            return front.ports.iter().map(|port| (Address::of(port), Purpose::Published(port.clone()))).collect();
        };
        let found = backends.values().flat_map(|backend| backend.found.iter().copied());
        let unlisted = found.chain(late_ports.iter().map(|port| (*port, Protocol::Tcp)));
        let unlisted = unlisted.map(|(port, protocol)| FrontPort::by_name(port, protocol));
        let unlisted = unlisted.map(|port| (Address::of(&port), Purpose::Unlisted(port)));
        let named = home.ports.iter().map(|port| (Address::of(port), Purpose::Named(port.clone())));
        let published = (front.inner_ports())
            .map(|(port, inner)| (Address::everywhere(inner, port.protocol), Purpose::Published(port.clone())));
        unlisted.chain(named).chain(published).collect()
    }

    /// Opens and closes ports until they are those of the routing. One that stays keeps its clients.
    async fn listen(&mut self) {
        let purposes = self.purposes();
        let unwanted: Vec<_> = self.listeners.extract_if(.., |address, _| !purposes.contains_key(address)).collect();
        for (_, (_, listener)) in unwanted {
            listener.close().await;
        }
        self.trouble = None;
        for (address, purpose) in purposes {
            match self.listeners.get_mut(&address) {
                Some((known, _)) => *known = purpose,
                None => match Listener::open(&address, &self.budget) {
                    Ok(listener) => drop(self.listeners.insert(address, (purpose, listener))),
                    Err(_) if matches!(purpose, Purpose::Unlisted(_)) => {}
                    Err(error) => self.trouble = Some(error),
                },
            }
        }
        self.fill_pools();
    }

    fn fill_pools(&self) {
        for (purpose, listener) in self.listeners.values() {
            let (Purpose::Published(port) | Purpose::Named(port) | Purpose::Unlisted(port)) = purpose;
            let mut members = vec![];
            for (unit, backend) in &self.routing.backends {
                let standing = self.standings.get(unit).copied().unwrap_or_default();
                let routes: Vec<Route> = match purpose {
                    Purpose::Published(port) => backend.routes_of(port).into_iter().cloned().collect(),
                    Purpose::Named(port) | Purpose::Unlisted(port) => {
                        backend.host.iter().map(|host| Route::direct(host, port.target)).collect()
                    }
                };
                let Some(replica) = self.replicas.get(unit).filter(|_| !routes.is_empty()) else { continue };
                let endpoint = Endpoint::of(replica, routes, backend.proxy_protocol);
                members.push(Member { endpoint, standing });
            }
            listener.pool.replace(members, port);
        }
    }
}

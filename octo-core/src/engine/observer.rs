//! One look at each backend for any number of waiting tasks, woken by the backend's own events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Deployment;
use crate::model::Map;
use crate::operator::{Identity, Operator, Unit};
use crate::{Error, ErrorKind, Result};

/// A look even without a wake-up, in case a backend drops one.
const SAFETY_LOOK: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(500);
/// How long a waiting change bears with a backend that doesn't answer.
const OUTAGE: Duration = Duration::from_secs(10);

/// A unit, and the target that it is on.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Seen {
    pub target: String,
    pub unit: Unit,
}

/// The units of all targets, by service, in the order of their replicas.
#[derive(Debug, Default)]
pub(super) struct Snapshot {
    pub services: Map<Vec<Seen>>,
}

impl Snapshot {
    /// Every unit of `service`, one-offs included.
    pub fn all_of(&self, service: &str) -> &[Seen] {
        self.services.get(service).map_or(&[], Vec::as_slice)
    }

    /// The units that are replicas or the workload of `service`, of any version.
    pub fn members(&self, service: &str) -> impl Iterator<Item = &Seen> {
        self.all_of(service).iter().filter(|seen| seen.unit.identity.role.is_member())
    }

    pub fn has_members(&self, service: &str) -> bool {
        self.members(service).next().is_some()
    }

    /// Whether `service` has a member that no other tool started.
    pub fn has_own_member(&self, service: &str) -> bool {
        self.members(service).any(|seen| !seen.unit.foreign)
    }

    pub fn find(&self, target: &str, unit: &Identity) -> Option<&Unit> {
        let same = |seen: &&Seen| seen.target == target && seen.unit.identity.name == unit.name;
        self.all_of(&unit.service).iter().find(same).map(|seen| &seen.unit)
    }

    pub fn units(&self) -> impl Iterator<Item = &Seen> {
        self.services.values().flatten()
    }
}

impl Deployment {
    /// One look at every target.
    pub(super) async fn snapshot(&self) -> Result<Snapshot> {
        let looks = self.0.targets.values().map(|target| target.operator.observe());
        let mut snapshot = Snapshot::default();
        for (target, units) in self.0.targets.keys().zip(futures::future::try_join_all(looks).await?) {
            for unit in units {
                snapshot
                    .services
                    .entry(unit.identity.service.clone())
                    .or_default()
                    .push(Seen { target: target.clone(), unit });
            }
        }
        for units in snapshot.services.values_mut() {
            units.sort_by_key(|seen| seen.unit.identity.replica);
        }
        Ok(snapshot)
    }
}

#[derive(Clone)]
struct Look {
    /// How many requests had been made when it began.
    answers: u64,
    result: Result<Arc<Snapshot>>,
}

/// Keeps looking at a deployment until it is dropped.
pub(super) struct Observer {
    requests: watch::Sender<u64>,
    looks: watch::Receiver<Look>,
    _tasks: JoinSet<()>,
}

/// Successive snapshots, none of them older than the call that made this.
pub(super) struct Updates {
    wanted: u64,
    has_looked: bool,
    down_since: Option<Instant>,
    looks: watch::Receiver<Look>,
}

impl Observer {
    pub fn start(deployment: &Deployment) -> Self {
        let (requests, requested) = watch::channel(0);
        let (publish, looks) = watch::channel(Look { answers: 0, result: Ok(Arc::default()) });
        let mut tasks = JoinSet::new();
        for target in deployment.0.targets.values() {
            tasks.spawn(forward_wakeups(target.operator.clone(), requests.clone()));
        }
        tasks.spawn(keep_looking(deployment.clone(), requested, publish));
        Self { requests, looks, _tasks: tasks }
    }

    /// Snapshots that begin with one taken after this call.
    pub fn updates(&self) -> Updates {
        let mut wanted = 0;
        self.requests.send_modify(|count| {
            *count += 1;
            wanted = *count;
        });
        let mut looks = self.looks.clone();
        looks.mark_changed();
        Updates { wanted, has_looked: false, down_since: None, looks }
    }

    /// A snapshot taken after this call.
    pub async fn now(&self) -> Result<Arc<Snapshot>> {
        self.updates().next().await
    }
}

impl Updates {
    /// Whether a look has been given yet.
    pub fn has_looked(&self) -> bool {
        self.has_looked
    }

    /// The next look, which may have failed. Safe to cancel.
    pub async fn next_look(&mut self) -> Result<Arc<Snapshot>> {
        loop {
            self.looks.changed().await.map_err(|_| Error::failed("the observer has ended"))?;
            let look = self.looks.borrow_and_update();
            if look.answers >= self.wanted {
                self.has_looked = look.result.is_ok();
                self.down_since = look.result.is_err().then(|| self.down_since.unwrap_or_else(Instant::now));
                return look.result.clone();
            }
        }
    }

    /// The next snapshot, riding out a short outage of a backend.
    pub async fn next(&mut self) -> Result<Arc<Snapshot>> {
        loop {
            match self.next_look().await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && self.down_since.is_some_and(|since| since.elapsed() < OUTAGE) => {}
                result => return result,
            }
        }
    }
}

async fn keep_looking(deployment: Deployment, mut requested: watch::Receiver<u64>, publish: watch::Sender<Look>) {
    let mut pause = SAFETY_LOOK;
    while !matches!(tokio::time::timeout(pause, requested.changed()).await, Ok(Err(_))) {
        let (answers, began) = (*requested.borrow_and_update(), Instant::now());
        let result = deployment.snapshot().await.map(Arc::new);
        pause = if result.is_ok() { SAFETY_LOOK } else { RETRY };
        publish.send_replace(Look { answers, result });
        // Under a storm of wake-ups, leave the backend half of its time.
        tokio::time::sleep(began.elapsed().min(Duration::from_millis(50))).await;
    }
}

async fn forward_wakeups(operator: Arc<dyn Operator>, requests: watch::Sender<u64>) {
    let wake = || requests.send_modify(|count| *count += 1);
    let watchable = operator.capabilities().watch;
    loop {
        if watchable && let Ok(wakeups) = operator.watch().await {
            // Something may have happened while nobody listened.
            wake();
            drain(wakeups, &wake).await;
        }
        wake();
        tokio::time::sleep(if watchable { RETRY } else { POLL }).await;
    }
}

async fn drain(mut wakeups: BoxStream<'static, ()>, wake: &(dyn Fn() + Sync)) {
    while wakeups.next().await.is_some() {
        wake();
        tokio::task::yield_now().await;
    }
}

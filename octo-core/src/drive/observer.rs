//! Looks at the backends for readers, such as `logs` and the agent, woken by the backend's own events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::site::Site;
use crate::operator::Operator;
use crate::plan::snapshot::Snapshot;
use crate::{Error, Result};

/// A look even without a wake-up, in case a backend drops one.
const SAFETY_LOOK: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct Look {
    /// How many requests had been made when it began.
    answers: u64,
    result: Result<Arc<Snapshot>>,
}

/// Keeps looking at a deployment until it is dropped.
pub(crate) struct Observer {
    requests: watch::Sender<u64>,
    looks: watch::Receiver<Look>,
    _tasks: JoinSet<()>,
}

/// Successive snapshots, none of them older than the call that made this.
pub(crate) struct Updates {
    wanted: u64,
    looks: watch::Receiver<Look>,
}

impl Observer {
    pub fn start(site: &Arc<Site>) -> Self {
        let (requests, requested) = watch::channel(0);
        let (publish, looks) = watch::channel(Look { answers: 0, result: Ok(Arc::default()) });
        let mut tasks = JoinSet::new();
        for target in site.targets.values() {
            let requests = requests.clone();
            tasks.spawn(forward_wakeups(target.operator.clone(), move || requests.send_modify(|count| *count += 1)));
        }
        tasks.spawn(keep_looking(site.clone(), requested, publish));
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
        Updates { wanted, looks }
    }
}

impl Updates {
    /// The next look, which may have failed. Safe to cancel.
    pub async fn next_look(&mut self) -> Result<Arc<Snapshot>> {
        loop {
            self.looks.changed().await.map_err(|_| Error::failed("the observer has ended"))?;
            let look = self.looks.borrow_and_update();
            if look.answers >= self.wanted {
                return look.result.clone();
            }
        }
    }
}

async fn keep_looking(site: Arc<Site>, mut requested: watch::Receiver<u64>, publish: watch::Sender<Look>) {
    let mut pause = SAFETY_LOOK;
    while !matches!(tokio::time::timeout(pause, requested.changed()).await, Ok(Err(_))) {
        let answers = *requested.borrow_and_update();
        let began = Instant::now();
        let result = site.partial_snapshot().await.map(Arc::new);
        pause = if result.as_ref().is_ok_and(|snapshot| snapshot.lost.is_empty()) { SAFETY_LOOK } else { RETRY };
        publish.send_replace(Look { answers, result });
        // Under a storm of wake-ups, leave the backend half of its time.
        tokio::time::sleep(began.elapsed().min(Duration::from_millis(50))).await;
    }
}

/// Calls `wake` whenever a look at `operator` may give something new.
pub(super) async fn forward_wakeups(operator: Arc<dyn Operator>, wake: impl Fn() + Send + Sync) {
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

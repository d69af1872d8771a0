//! Wake-ups. What changed is not read: the engine observes again.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use kube::runtime::watcher::{self, Event};
use octo_core::Result;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::api::{Api, Kind};
use crate::names::Scope;
use crate::snapshot::ESSENTIAL;
use crate::snapshots::Told;

/// Changes come in bursts, and each wake-up costs a round of requests.
const QUIET: Duration = Duration::from_millis(150);
/// A command with nothing to change ends within this time, and is spared a connection for each kind.
const DELAY: Duration = Duration::from_millis(400);
const RECHECK: Duration = Duration::from_secs(1);

/// Wakes watchers soon. While a pod is starting, time and events change the verdict on it, but none of our objects.
#[derive(Default)]
pub(crate) struct Alarm(watch::Sender<()>);

impl Alarm {
    pub fn set(&self) {
        self.0.send_replace(());
    }
}

/// The kinds of object whose changes can change what is observed.
pub(crate) fn kinds() -> Vec<Kind> {
    [&Kind::WORKLOADS[..], &Kind::PARTS, &[Kind::Pod]].concat()
}

/// With `told`, the deployment's objects are watched already, and that is told of their changes.
pub(crate) async fn changes(
    api: &Arc<Api>,
    scope: &Scope,
    alarm: &Alarm,
    told: Option<Told>,
) -> Result<BoxStream<'static, ()>> {
    let (wake, woken) = watch::channel(());
    let mut tasks = JoinSet::new();
    match told {
        Some(told) => drop(tasks.spawn(pass_on(told, Duration::ZERO, wake.clone()))),
        None => {
            sleep(DELAY).await;
            let client = api.client().await?;
            // So that a cluster which is lost is an error here, and not a stream that ends at once.
            api.list_metadata(Kind::Service, &scope.selector()).await?;
            for kind in kinds() {
                let objects = api.briefly(client.clone(), kind);
                let events = watcher::watcher(objects, watcher::Config::default().labels(&scope.selector()));
                tasks.spawn(follow(kind, events.map(|event| event.map(is_news)).boxed(), wake.clone()));
            }
        }
    }
    tasks.spawn(pass_on(alarm.0.subscribe(), RECHECK, wake));
    let wake_ups = stream::unfold((woken, tasks, Instant::now()), |(mut woken, mut tasks, earliest)| async move {
        tokio::time::sleep_until(earliest).await;
        tokio::select! {
            _ = woken.changed() => Some(((), (woken, tasks, Instant::now() + QUIET))),
            _ = tasks.join_next() => None,
        }
    });
    Ok(wake_ups.fuse().boxed())
}

/// The end of a listing is news too, since it stands for all that has happened before the watch.
fn is_news<K>(event: Event<K>) -> bool {
    matches!(event, Event::Apply(_) | Event::Delete(_) | Event::InitDone)
}

async fn pass_on<T>(mut from: watch::Receiver<T>, delay: Duration, wake: watch::Sender<()>) {
    from.mark_changed();
    while from.changed().await.is_ok() {
        sleep(delay).await;
        wake.send_replace(());
    }
    std::future::pending().await
}

/// Returns when the server is lost.
async fn follow(kind: Kind, mut events: BoxStream<'static, watcher::Result<bool>>, wake: watch::Sender<()>) {
    while let Some(event) = events.next().await {
        match event {
            Ok(false) => {}
            Ok(true) => wake.send_replace(()),
            // The server no longer has the changes since the last listing, and the watcher makes another.
            Err(watcher::Error::WatchError(_)) => sleep(QUIET).await,
            Err(error) if is_forbidden(&error) && !ESSENTIAL.contains(&kind) => std::future::pending().await,
            Err(_) => return,
        }
    }
}

fn is_forbidden(error: &watcher::Error) -> bool {
    let (watcher::Error::InitialListFailed(cause) | watcher::Error::WatchStartFailed(cause)) = error else {
        return false;
    };
    matches!(cause, kube::Error::Api(status) if status.code == 403)
}

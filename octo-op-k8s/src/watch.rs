//! Wake-ups. What changed is not read: the engine observes again.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use futures::stream::{self, BoxStream};
use futures::{AsyncBufRead, AsyncReadExt, StreamExt};
use octo_core::Result;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::api::{Api, Kind};
use crate::names::Scope;
use crate::snapshot::ESSENTIAL;

/// The server ends a watch after this many seconds, so one that is silent for longer has lost its connection.
const LIFE: u64 = 240;
/// Changes come in bursts, and each wake-up costs a round of requests.
const QUIET: Duration = Duration::from_millis(150);
/// A command with nothing to change ends within this time, and is spared a connection for each kind.
const DELAY: Duration = Duration::from_millis(400);
const RECHECK: Duration = Duration::from_secs(1);

/// Wakes watchers soon. While a pod is starting, time and events change the verdict on it, but none of our objects.
pub(crate) struct Alarm(watch::Sender<()>);

impl Default for Alarm {
    fn default() -> Self {
        Self(watch::channel(()).0)
    }
}

impl Alarm {
    pub fn set(&self) {
        self.0.send_replace(());
    }
}

pub(crate) async fn changes(api: &Arc<Api>, scope: &Scope, alarm: &Alarm) -> Result<BoxStream<'static, ()>> {
    sleep(DELAY).await;
    let (selector, kinds) = (scope.selector(), [&Kind::WORKLOADS[..], &Kind::PARTS, &[Kind::Pod]].concat());
    let opened = join_all(kinds.iter().map(|kind| api.watch(*kind, &selector, LIFE))).await;
    let (wake, woken) = watch::channel(());
    let mut tasks = JoinSet::new();
    for (kind, body) in kinds.into_iter().zip(opened) {
        match body {
            Ok(body) => drop(tasks.spawn(follow(api.clone(), kind, selector.clone(), Box::pin(body), wake.clone()))),
            Err(refusal) if refusal.code == 403 && !ESSENTIAL.contains(&kind) => {}
            Err(refusal) => return Err(refusal.error),
        }
    }
    let mut alarm = alarm.0.subscribe();
    alarm.mark_changed();
    tasks.spawn(async move {
        while alarm.changed().await.is_ok() {
            sleep(RECHECK).await;
            wake.send_replace(());
        }
        std::future::pending().await
    });
    let wake_ups =
        stream::unfold((woken, tasks, tokio::time::Instant::now()), |(mut woken, mut tasks, earliest)| async move {
            tokio::time::sleep_until(earliest).await;
            tokio::select! {
                _ = woken.changed() => Some(((), (woken, tasks, tokio::time::Instant::now() + QUIET))),
                _ = tasks.join_next() => None,
            }
        });
    Ok(wake_ups.fuse().boxed())
}

type Body = std::pin::Pin<Box<dyn AsyncBufRead + Send>>;

/// Returns when the server is lost.
async fn follow(api: Arc<Api>, kind: Kind, selector: String, mut body: Body, wake: watch::Sender<()>) {
    let mut buffer = vec![0; 16 << 10];
    loop {
        match timeout(Duration::from_secs(LIFE + 30), body.read(&mut buffer)).await {
            Ok(Ok(0)) => {
                sleep(QUIET).await;
                let Ok(next) = api.watch(kind, &selector, LIFE).await else { return };
                body = Box::pin(next);
            }
            Ok(Ok(_)) => {}
            _ => return,
        }
        wake.send_replace(());
    }
}

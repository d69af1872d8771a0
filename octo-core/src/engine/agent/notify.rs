//! Sends the journal to each of `octoctl.notify`: in order, at least once, and with retries.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::ActiveRevision;
use crate::drive::tool;
use crate::engine::Deployment;
use crate::event::Event;
use crate::model::{Map, Notify};
use crate::state::DeploymentState;
use crate::state::journal::Reader;
use crate::{Backoff, Error, Timestamp, files, text};

const POLL: Duration = Duration::from_millis(200);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30)).with_jitter();
/// An event older than this gets no further attempt after one has failed.
const STALE: jiff::SignedDuration = jiff::SignedDuration::from_mins(15);

/// By a hash of the destination.
#[derive(Default)]
pub(super) struct Notifiers(Map<Notifier>);

struct Notifier {
    cursor: Arc<Cursor>,
    /// Replaced under a running task, so that a change cuts no delivery short.
    active: watch::Sender<Arc<ActiveRevision>>,
    task: AbortOnDropHandle<()>,
}

/// The serial of the last event that a destination is done with.
struct Cursor {
    journal: PathBuf,
    path: PathBuf,
    serial: AtomicU64,
}

impl Cursor {
    /// A new destination begins with the events from `since` on.
    fn open(deployment: &Deployment, key: &str, since: Timestamp) -> Self {
        let journal = deployment.dir().to_owned();
        let path = deployment.dir().join("notified").join(key);
        let stored = std::fs::read_to_string(&path).ok().and_then(|text| text.parse().ok());
        let cursor = Self { journal, path, serial: stored.unwrap_or(0).into() };
        if stored.is_none() {
            let earlier = cursor.rest().read().into_iter().take_while(|line| line.event.time < since);
            cursor.set(earlier.last().map_or(0, |line| line.serial));
        }
        cursor
    }

    fn rest(&self) -> Reader {
        Reader::after(&self.journal, self.serial.load(Ordering::SeqCst))
    }

    fn set(&self, serial: u64) {
        self.serial.store(serial, Ordering::SeqCst);
        if self.journal.exists() {
            // If this fails, the next agent sends some events again.
            let _ = files::replace(&self.path, serial.to_string().as_bytes(), false);
        }
    }
}

impl Notifiers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Serves exactly the destinations of `active`.
    pub fn serve(&mut self, active: &Arc<ActiveRevision>, state: &DeploymentState) {
        let mut earlier = std::mem::take(&mut self.0);
        let since = state.summary(active.revision.number).map_or_else(Timestamp::now, |summary| summary.time);
        for to in &active.revision.stack.octoctl.notify {
            let key = text::sha256(serde_json::to_vec(to).unwrap_or_default())[..16].to_owned();
            let notifier = self.0.entry(key.clone()).or_insert_with(|| {
                earlier.remove(&key).unwrap_or_else(|| {
                    let cursor = Arc::new(Cursor::open(&active.deployment, &key, since));
                    let (active, revisions) = watch::channel(active.clone());
                    Notifier {
                        task: AbortOnDropHandle::new(tokio::spawn(send_all(to.clone(), cursor.clone(), revisions))),
                        cursor,
                        active,
                    }
                })
            });
            notifier.active.send_replace(active.clone());
        }
        // A destination that comes back later must not get all that happened in between.
        for cursor in std::fs::read_dir(active.deployment.dir().join("notified")).into_iter().flatten().flatten() {
            if cursor.file_name().to_str().is_some_and(|key| !key.starts_with('.') && !self.0.contains_key(key)) {
                let _ = files::remove(&cursor.path());
            }
        }
    }

    /// Serves the destinations of the latest revision, when none is current.
    pub async fn serve_last(&mut self, deployment: &Deployment, state: &DeploymentState) {
        if let Ok(Some(last)) =
            deployment.site().repository.revision(state.revisions.last().map(|last| last.revision)).await
        {
            self.serve(&ActiveRevision::new(deployment, &last), state);
        }
    }

    pub fn are_done(&self) -> bool {
        self.0.values().all(|notifier| notifier.cursor.rest().read().is_empty())
    }

    /// Drops what has not been sent.
    pub async fn give_up(&mut self) {
        for Notifier { cursor, active, task } in std::mem::take(&mut self.0).into_values() {
            task.abort();
            let _ = task.await;
            if let Some(last) = cursor.rest().read().last() {
                cursor.set(last.serial);
                active
                    .borrow()
                    .deployment
                    .site()
                    .reporter
                    .warn(Error::unavailable("some notifications could not be sent"));
            }
        }
    }
}

async fn send_all(to: Notify, cursor: Arc<Cursor>, revisions: watch::Receiver<Arc<ActiveRevision>>) {
    let mut reader = cursor.rest();
    // `down --volumes` removes secrets that its own events need.
    let first = revisions.borrow().clone();
    let _ = first.runner().await;
    drop(first);
    loop {
        for line in reader.read() {
            if to.on.is_empty() || to.on.contains(&line.event.kind) {
                send(&to, &line.event, &revisions).await;
            }
            cursor.set(line.serial);
        }
        sleep(POLL).await;
    }
}

async fn send(to: &Notify, event: &Event, revisions: &watch::Receiver<Arc<ActiveRevision>>) {
    let mut backoff = RETRIES;
    loop {
        let active = revisions.borrow().clone();
        let Err(error) = async { tool::notify(active.runner().await?, to, event).await }.await else { return };
        if Timestamp::now().duration_since(event.time) > STALE {
            return active
                .deployment
                .site()
                .reporter
                .warn(error.context(format!("gave up on a `{}` event", event.kind)));
        }
        if backoff.is_fresh() {
            active.deployment.site().reporter.warn(error.context("can't notify, and will try again"));
        }
        backoff.wait().await;
    }
}

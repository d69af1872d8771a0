//! Stops the processes of a rollout that listen more widely than their file says, as soon as they do.

use std::convert::Infallible;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Rollout;
use super::ready::MOMENT;
use crate::engine::revision::Entry;
use crate::model::Map;
use crate::{Error, Result, locked};

const PAUSE: Duration = Duration::from_millis(100);

/// What a rollout knows of its services' ports.
pub(super) struct PortWatch<'a> {
    /// Those of its services that have a private port.
    entries: Vec<&'a Entry>,
    /// When the last look began. Whoever looks holds this.
    looked: tokio::sync::Mutex<Option<Instant>>,
    /// Why each was stopped.
    stopped: Mutex<Map<Error>>,
}

impl<'a> PortWatch<'a> {
    pub fn over(entries: Vec<&'a Entry>) -> Self {
        Self { entries, looked: None.into(), stopped: Mutex::default() }
    }

    pub fn verdict(&self, service: &str) -> Result<()> {
        locked(&self.stopped).get(service).cloned().map_or(Ok(()), Err)
    }
}

impl Rollout<'_> {
    /// Keeps looking, since a slow health check must not leave a port open meanwhile.
    pub(super) async fn watch_ports(&self) -> Infallible {
        while !self.port_watch.entries.is_empty() {
            tokio::time::sleep(PAUSE).await;
            // The services' own waits tell of a backend that is lost.
            let _ = self.look_at_ports().await;
        }
        std::future::pending().await
    }

    /// Fails if the service, which seems ready, has been or must be stopped.
    pub(super) async fn check_exposure(&self, entry: &Entry) -> Result<()> {
        if self.deployment.has_private_port(entry) {
            self.look_at_ports().await?;
        }
        self.port_watch.verdict(&entry.name)
    }

    /// The look at the end. After a failure nothing has waited for what was started last, so this does.
    pub(super) async fn last_look_at_ports(&self, has_failed: bool) -> Result<()> {
        if self.port_watch.entries.is_empty() {
            return Ok(());
        }
        if has_failed {
            tokio::time::sleep(MOMENT[0]).await;
        }
        self.look_at_ports().await
    }

    /// Returns after a look that began after this call. One look serves all who wait.
    async fn look_at_ports(&self) -> Result<()> {
        let asked = Instant::now();
        let mut looked = self.port_watch.looked.lock().await;
        if looked.is_some_and(|began| began >= asked) {
            return Ok(());
        }
        let began = Instant::now();
        let snapshot = self.change.observer.now().await?;
        let exposures = self.deployment.exposures(&self.port_watch.entries, &snapshot);
        for exposure in &exposures {
            locked(&self.port_watch.stopped).insert(exposure.entry.name.clone(), exposure.error.clone());
        }
        futures::future::try_join_all(exposures.iter().map(|it| self.change.stop_exposed(it)).collect::<Vec<_>>())
            .await?;
        *looked = Some(began);
        Ok(())
    }
}

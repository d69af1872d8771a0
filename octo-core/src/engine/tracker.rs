//! Keeps a long-running task up with the changes that other commands make.

use std::sync::Arc;

use super::Deployment;
use super::observer::{Observer, Updates};
use super::revision::Revision;
use super::state::Intent;
use crate::Result;

/// A deployment, its units, and what was stored about it at the last [`Tracker::reread`].
pub(super) struct Tracker {
    pub deployment: Deployment,
    pub intent: Intent,
    /// The one that should run. It is the same `Arc` for as long as that doesn't change.
    pub revision: Option<Arc<Revision>>,
    pub updates: Updates,
    observer: Observer,
}

impl Tracker {
    pub fn new(deployment: &Deployment) -> Self {
        let observer = Observer::start(deployment);
        let (deployment, updates) = (deployment.clone(), observer.updates());
        Self { deployment, intent: Intent::default(), revision: None, updates, observer }
    }

    /// Makes the next of `updates` a look that begins after this call.
    pub fn look_again(&mut self) {
        self.updates = self.observer.updates();
    }

    /// Reads the state, and opens the operators anew if their keys have changed. Safe to cancel.
    pub async fn reread(&mut self) -> Result<()> {
        let mine = serde_json::to_value(&self.deployment.0.record.targets).ok();
        if self.deployment.recorded().is_some_and(|record| serde_json::to_value(record.targets).ok() != mine) {
            let deployment = self.deployment.engine().reopen(self.deployment.dir()).await?;
            if serde_json::to_value(&deployment.0.record.targets).ok() != mine {
                (self.observer, self.deployment) = (Observer::start(&deployment), deployment);
                self.revision = None;
                self.look_again();
            }
        }
        let intent = self.deployment.intent().await?;
        let identity = |intent: &Intent| Some((intent.current?, intent.summary(intent.current?).map(|it| it.time)));
        if self.revision.is_none() || identity(&intent) != identity(&self.intent) {
            let revision = self.deployment.revision(intent.current).await?;
            if let Some(revision) = &revision {
                self.deployment.learn_secrets(revision).await;
            }
            self.revision = revision;
        }
        self.intent = intent;
        Ok(())
    }
}

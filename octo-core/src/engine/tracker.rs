//! Keeps a long-running task up with the changes that other commands make.

use std::sync::Arc;

use super::{Deployment, open};
use crate::Result;
use crate::drive::observer::{Observer, Updates};
use crate::revision::Revision;
use crate::state::DeploymentState;

/// A deployment, its units, and what was stored about it at the last [`Tracker::reread`].
pub(super) struct Tracker {
    pub deployment: Deployment,
    pub state: DeploymentState,
    /// The one that should run. It is the same `Arc` for as long as that doesn't change.
    pub revision: Option<Arc<Revision>>,
    pub updates: Updates,
    observer: Observer,
}

impl Tracker {
    pub fn new(deployment: &Deployment) -> Self {
        let observer = Observer::start(deployment.site());
        let deployment = deployment.clone();
        let updates = observer.updates();
        Self { deployment, state: DeploymentState::default(), revision: None, updates, observer }
    }

    /// Makes the next of `updates` a look that begins after this call.
    pub fn look_again(&mut self) {
        self.updates = self.observer.updates();
    }

    /// Reads the state, and opens the operators anew if their keys have changed. Safe to cancel.
    pub async fn reread(&mut self) -> Result<()> {
        if let Some(deployment) = open::reopened(&self.deployment).await? {
            self.observer = Observer::start(deployment.site());
            self.deployment = deployment;
            self.revision = None;
            self.look_again();
        }
        let state = self.deployment.site().repository.state().await?;
        let identity = |state: &DeploymentState| {
            Some((state.goal.revision?, state.summary(state.goal.revision?).map(|it| it.time)))
        };
        if self.revision.is_none() || identity(&state) != identity(&self.state) {
            let revision = self.deployment.site().repository.revision(state.goal.revision).await?;
            if let Some(revision) = &revision {
                self.deployment.site().learn_secrets(revision).await;
            }
            self.revision = revision;
        }
        self.state = state;
        Ok(())
    }
}

//! Runs OctoCompose stacks on Docker or Podman, through the Engine API.
//!
//! A unit is one container, with the names and labels that Docker Compose would give it. Register [`Docker`] with
//! the engine to make `octoctl.operator: docker-compose` available.

mod anonymous;
mod cli_config;
mod client;
mod containers;
mod endpoint;
mod exec;
mod files;
mod image;
mod kill;
mod labels;
mod lifecycle;
mod logs;
mod names;
mod networks;
mod notes;
mod observe;
mod ports;
mod project;
mod reach;
mod ssh;
mod translate;
mod upgrade;
mod volumes;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use octo_core::Result;
use octo_core::operator::{Context, Operator, OperatorFactory};

/// Makes the operator `docker-compose`, also called `docker`, and `podman`, which looks for Podman's socket.
///
/// Its keys of `octoctl` are `host`, `network` and `volume_path`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Docker;

impl Docker {
    /// The factory. Each operator finds its engine from its [`Context`], as the docker CLI would.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl OperatorFactory for Docker {
    fn name(&self) -> &str {
        "docker-compose"
    }

    fn aliases(&self) -> &[&str] {
        &["docker", "podman"]
    }

    fn keys(&self) -> Option<&[&str]> {
        Some(&["host", "network", "volume_path"])
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        Ok(Arc::new(project::Project::open(context)?))
    }
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

//! Runs OctoCompose stacks on Docker or Podman, through the Engine API.
//!
//! A unit is one container, with the names and labels that Docker Compose would give it. Register [`Docker`] with
//! the engine to make `octoctl.operator: docker-compose` available.

mod adoption;
mod agent;
mod anonymous;
mod cli_config;
mod client;
mod containers;
mod endpoint;
mod exec;
mod files;
mod front;
mod image;
mod instance;
mod inventory;
mod kill;
mod labels;
mod ledger;
mod lifecycle;
mod logs;
mod names;
mod networks;
mod notes;
mod observe;
mod parcels;
mod ports;
mod project;
mod reach;
mod ssh;
mod store;
mod streams;
mod subnets;
mod tarball;
mod translate;
mod upgrade;
mod volumes;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use octo_core::Result;
use octo_core::operator::front::Program;
use octo_core::operator::{Context, ImageEngine, Operator, OperatorFactory};

/// Makes the operator `docker-compose`, also called `docker`, and `podman`, which looks for Podman's socket.
///
/// Its keys of `octoctl` are `host`, `network`, `volume_path` and `front_image`.
#[derive(Clone, Debug, Default)]
pub struct Docker {
    front: Option<Program>,
    has_agent: bool,
}

impl Docker {
    /// The factory. Each operator finds its engine from its [`Context`], as the docker CLI would.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs fronts as containers made of `program`, which `octo_plugin::front::hook` gives.
    ///
    /// With none, and no `octoctl.front_image`, only the published TCP ports of a local engine get a front, on this host.
    #[must_use]
    pub fn with_front(self, program: Option<Program>) -> Self {
        Self { front: program, ..self }
    }

    /// Says that the program of [`Docker::with_front`] is an `octoctl`, so that it can be the agent on a remote engine.
    #[must_use]
    pub fn with_agent(self) -> Self {
        Self { has_agent: true, ..self }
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
        Some(&["host", "network", "volume_path", "front_image"])
    }

    fn image_engine(&self, context: &Context) -> Option<Arc<dyn ImageEngine>> {
        Some(Arc::new(image::Lender::new(context)))
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        Ok(project::Project::open(context, self.front.clone(), self.has_agent)?)
    }
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

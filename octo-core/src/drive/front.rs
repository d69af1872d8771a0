//! What a driver asks of the agent, which holds the front. The caller has the deployment's lock.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};

use super::control::{self, Request};
use super::site::Site;
use crate::operator::{FrontPort, Identity};
use crate::state::front::Routing;
use crate::{Error, Result, async_trait};

/// How long an agent has to start and answer.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// How long an agent that is someone's task has to show up.
const TASK_LIMIT: Duration = Duration::from_secs(3);

/// Starts a deployment's agent.
#[async_trait]
pub(crate) trait AgentLauncher: Send + Sync {
    /// False if nothing can, so that only an agent which is someone's task may show up.
    async fn launch(&self) -> Result<bool>;
}

#[derive(Clone)]
pub(crate) struct FrontClient {
    site: Arc<Site>,
    agent: Arc<dyn AgentLauncher>,
}

impl FrontClient {
    pub fn new(site: &Arc<Site>, agent: Arc<dyn AgentLauncher>) -> Self {
        Self { site: site.clone(), agent }
    }

    /// Returns once the front holds exactly these ports for `service`.
    pub async fn hold(&self, service: &str, ports: &[FrontPort]) -> Result<()> {
        let before = Routing::edit(&self.site.dir, service, |routing| routing.ports = ports.to_vec())?;
        let request = Request::Front { service: service.to_owned() };
        let held = self.summon(&request).await;
        if held.is_err() {
            Routing::edit(&self.site.dir, service, |routing| routing.ports = before.ports)?;
            let _ = self.tell(&request, Duration::ZERO).await;
        }
        held
    }

    /// Frees the service's ports, once its connections have ended or have had `grace`.
    pub async fn release(&self, service: &str, grace: Duration) -> Result<()> {
        let admitted = Routing::read(&self.site.dir, service).admitted;
        try_join_all(admitted.keys().map(|unit| self.drain_unit(service, unit, grace)).collect::<Vec<_>>()).await?;
        // This only removes a file, which a full disk allows.
        Routing::edit(&self.site.dir, service, |routing| *routing = Routing::default())?;
        self.tell(&Request::Front { service: service.to_owned() }, Duration::ZERO).await
    }

    /// Returns once the front passes connections to this ready unit. It may come before `hold`.
    pub async fn admit(&self, target: &str, unit: &Identity) -> Result<()> {
        let admit = |routing: &mut Routing| drop(routing.admitted.insert(unit.name.clone(), target.to_owned()));
        if Routing::edit(&self.site.dir, &unit.service, admit)?.ports.is_empty() {
            return Ok(());
        }
        self.summon(&Request::Front { service: unit.service.clone() }).await
    }

    /// Stops passing connections to the unit, and waits for its open ones to end, at most `limit`.
    pub async fn drain(&self, unit: &Identity, limit: Duration) -> Result<()> {
        self.drain_unit(&unit.service, &unit.name, limit).await
    }

    async fn drain_unit(&self, service: &str, unit: &str, limit: Duration) -> Result<()> {
        // A full disk must not keep a unit running. The front passes over a replica that refuses.
        let Ok(before) = Routing::edit(&self.site.dir, service, |routing| drop(routing.admitted.remove(unit))) else {
            return Ok(());
        };
        if before.ports.is_empty() || !before.admitted.contains_key(unit) {
            return Ok(());
        }
        let millis = u64::try_from(limit.as_millis()).unwrap_or(u64::MAX);
        self.tell(&Request::Drain { service: service.to_owned(), unit: unit.to_owned(), millis }, limit).await
    }

    /// Asks the agent, if one runs. Its work may take `length`.
    async fn tell(&self, request: &Request, length: Duration) -> Result<()> {
        self.ask(request, length).await?.unwrap_or(Ok(()))
    }

    /// The agent's answer, if one runs.
    pub async fn ask(&self, request: &Request, length: Duration) -> Result<Option<Result<()>>> {
        let answer = timeout(length.saturating_add(ANSWER_LIMIT), control::ask(&self.site.dir, request)).await;
        answer.map_err(|_| self.silent())
    }

    /// Whether an agent of an earlier release runs.
    pub async fn is_outdated(&self) -> Result<bool> {
        timeout(ANSWER_LIMIT, control::is_outdated(&self.site.dir)).await.map_err(|_| self.silent())
    }

    /// Asks the agent, starting one if none runs.
    pub async fn summon(&self, request: &Request) -> Result<()> {
        let began = Instant::now();
        let mut launched = None::<Instant>;
        let attempts = async {
            loop {
                if let Some(answer) = control::ask(&self.site.dir, request).await {
                    return answer;
                }
                // Again and again, since the host may have taken an agent that was just ending for a running one.
                if launched.is_none_or(|at| at.elapsed() > Duration::from_secs(1)) {
                    let has_host = self.agent.launch().await.map_err(|error| error.context("can't start the agent"))?;
                    if !has_host && began.elapsed() > TASK_LIMIT {
                        return Err(no_agent());
                    }
                    launched = Some(Instant::now());
                }
                sleep(Duration::from_millis(3)).await;
            }
        };
        timeout(ANSWER_LIMIT, attempts).await.map_err(|_| self.silent())?
    }

    fn silent(&self) -> Error {
        Error::unavailable(format!("the agent of {} doesn't answer", self.site.project))
            .with_hint(format!("look for its log under {}", self.site.agent_dir().display()))
    }
}

fn no_agent() -> Error {
    Error::unsupported("replicas that share a port, and `order: start-first`, need the front, but no agent runs")
        .with_hint("give the engine an `AgentHost`, or run `Deployment::run_agent` as a task")
}

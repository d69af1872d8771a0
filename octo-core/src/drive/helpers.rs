//! Starts and reaches a deployment's helpers on this host: the agent and the front.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::control;
use super::site::Site;
use crate::operator::front::{self, Reply, Request};
use crate::{Error, Result, async_trait};

/// How long a helper has to start and answer.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// How long an agent that is someone's task has to show up.
const TASK_LIMIT: Duration = Duration::from_secs(3);
/// How long a front that runs has to answer.
pub(super) const FRONT_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Helper {
    Agent,
    Front,
}

/// Starts and ends a deployment's helpers.
#[async_trait]
pub(crate) trait Launcher: Send + Sync {
    /// False if nothing can. Then the agent must be someone's task, and the front a task of the agent.
    async fn launch(&self, helper: Helper) -> Result<bool>;

    async fn dismiss(&self, helper: Helper) -> Result<()>;
}

#[derive(Clone)]
pub(crate) struct Helpers {
    pub site: Arc<Site>,
    launcher: Arc<dyn Launcher>,
}

impl Helpers {
    pub fn new(site: &Arc<Site>, launcher: Arc<dyn Launcher>) -> Self {
        Self { site: site.clone(), launcher }
    }

    /// The agent's answer, if one runs.
    pub async fn ask_agent(&self, request: control::Request) -> Result<Option<Result<()>>> {
        timeout(ANSWER_LIMIT, control::ask(&self.site.dir, request)).await.map_err(|_| self.silent("agent"))
    }

    /// Whether an agent of an earlier release runs.
    pub async fn has_outdated_agent(&self) -> Result<bool> {
        timeout(ANSWER_LIMIT, control::is_outdated(&self.site.dir)).await.map_err(|_| self.silent("agent"))
    }

    /// Asks the agent, starting one if none runs.
    pub async fn summon_agent(&self, request: control::Request) -> Result<()> {
        let began = Instant::now();
        let launch = || async {
            let has_host = self.launcher.launch(Helper::Agent).await;
            let has_host = has_host.map_err(|error| error.context("can't start the agent"))?;
            if has_host || began.elapsed() <= TASK_LIMIT { Ok(()) } else { Err(no_agent()) }
        };
        self.summon("agent", || control::ask(&self.site.dir, request), launch).await
    }

    /// Asks the front, starting one if none runs or the one that does hangs.
    pub async fn summon_front(&self, request: &Request) -> Result<Reply> {
        let socket = front::socket(&self.site.dir);
        match timeout(FRONT_LIMIT, socket.ask(request)).await {
            Ok(Some(answer)) => return answer,
            Ok(None) => {}
            Err(_) => self.launcher.dismiss(Helper::Front).await?,
        }
        let takes_over = self.has_outdated_agent().await?;
        if takes_over {
            self.launcher.dismiss(Helper::Agent).await?;
        }
        let launch = || async {
            let has_host = self.launcher.launch(Helper::Front).await;
            if has_host.map_err(|error| error.context("can't start the front"))? {
                return Ok(());
            }
            self.summon_agent(control::Request::RunFront).await
        };
        let answer = self.summon("front", || socket.ask(request), launch).await;
        if takes_over {
            // It finds the way to the replicas that its predecessor had admitted.
            self.summon_agent(control::Request::Settle).await?;
        }
        answer
    }

    async fn summon<T, Asked, Launched>(
        &self,
        name: &str,
        ask: impl Fn() -> Asked,
        launch: impl Fn() -> Launched,
    ) -> Result<T>
    where
        Asked: Future<Output = Option<Result<T>>>,
        Launched: Future<Output = Result<()>>,
    {
        let mut launched = None::<Instant>;
        let attempts = async {
            loop {
                if let Some(answer) = ask().await {
                    return answer;
                }
                // Again and again, since the host may have taken a helper that was just ending for a running one.
                if launched.is_none_or(|at| at.elapsed() > Duration::from_secs(1)) {
                    launch().await?;
                    launched = Some(Instant::now());
                }
                sleep(Duration::from_millis(3)).await;
            }
        };
        timeout(ANSWER_LIMIT, attempts).await.map_err(|_| self.silent(name))?
    }

    fn silent(&self, name: &str) -> Error {
        Error::unavailable(format!("the {name} of {} doesn't answer", self.site.project))
            .with_hint(format!("look for its log under {}", self.site.agent_dir().display()))
    }
}

fn no_agent() -> Error {
    Error::unsupported("replicas that share a port, and `order: start-first`, need the front, but no agent runs")
        .with_hint("give the engine an `AgentHost`, or run `Deployment::run_agent` as a task")
}

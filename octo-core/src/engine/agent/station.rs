//! The agent at a backend on another machine: its life there, and the visits of commands.
//!
//! It has a state folder of its own. So a command takes its events there, and fetches the agent's verdicts and events.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use crate::drive::control::{self, GENERATION};
use crate::drive::health;
use crate::drive::site::Site;
use crate::drive::verdicts::Recorded;
use crate::engine::open::{self, Record};
use crate::engine::{Cancel, Deployment, Engine};
use crate::event::Event;
use crate::operator::{AGENT_VARIABLE, Agents};
use crate::revision::Revision;
use crate::state::journal::{self, Logged, Reader};
use crate::state::{AgentPlace, DeploymentState};
use crate::{Backoff, Error, ErrorKind, Result, Timestamp, files, locked};

const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// How long an agent that has just been started may take to listen.
const START_LIMIT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(20);
/// Exists once the agent has run, so a later start is one after a boot or a crash.
const HAS_RUN: &str = "has-run";

#[derive(Serialize, Deserialize)]
struct Assignment {
    generation: u32,
    record: Record,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "visit", rename_all = "snake_case")]
enum Request {
    /// A change has ended, with these events.
    Settle {
        events: Vec<Event>,
    },
    Verdicts,
    /// The lines of the journal after the one with this serial.
    Events {
        after: u64,
    },
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Answer {
    has_settled: bool,
    verdicts: Vec<(String, Recorded)>,
    events: Vec<Logged>,
}

/// The way to the agent at a deployment's backend.
pub(in crate::engine) struct Station {
    site: Arc<Site>,
    pub agents: Arc<dyn Agents>,
}

impl Station {
    /// The top-level operator's, unless this very process is that agent.
    pub fn of(site: &Arc<Site>) -> Option<Self> {
        let agents = site.targets.get("")?.operator.agents().filter(|_| !site.surroundings.is_stationed)?;
        Some(Self { site: site.clone(), agents })
    }

    /// As [`Station::of`], if that is where the deployment has its agent.
    pub fn in_use(site: &Arc<Site>, state: &DeploymentState) -> Option<Self> {
        Self::of(site).filter(|_| state.agent == Some(AgentPlace::Backend))
    }

    async fn visit(&self, request: &Request) -> Result<Option<Answer>> {
        let request = serde_json::to_string(request).map_err(Error::failed)?;
        let answer = timeout(ANSWER_LIMIT, self.agents.visit(&request)).await.map_err(|_| self.silence())??;
        answer.map(|line| serde_json::from_str::<Result<Answer>>(&line).map_err(Error::failed)?).transpose()
    }

    fn silence(&self) -> Error {
        Error::unavailable(format!("the agent of {} doesn't answer", self.site.project)).with_hint(self.agents.hint())
    }

    /// Has an agent that runs read the state again, and gives it this command's events. Tells whether one has.
    pub async fn settle(&self) -> Result<bool> {
        let events = locked(&self.site.untold).clone();
        let told = events.len();
        let answer = self.visit(&Request::Settle { events }).await?;
        if answer.is_some() {
            locked(&self.site.untold).drain(..told);
        }
        Ok(answer.is_some_and(|answer| answer.has_settled))
    }

    pub async fn ensure(&self, deployment: &Deployment) -> Result<()> {
        let assignment = Assignment { generation: GENERATION, record: open::record_for_station(deployment) };
        let ensured = self.agents.ensure(&serde_json::to_string(&assignment).map_err(Error::failed)?).await;
        ensured.map_err(|error| error.context("can't start the agent"))
    }

    /// As [`Station::settle`], and starts an agent if none runs.
    pub async fn summon(&self, deployment: &Deployment) -> Result<()> {
        let began = Instant::now();
        // Again and again, since the one that was found may just have been ending.
        while began.elapsed() < ANSWER_LIMIT {
            let ensured = self.ensure(deployment).await;
            if ensured.is_ok() && self.settle().await? {
                return Ok(());
            }
            if ensured
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::Unavailable || began.elapsed() > START_LIMIT)
            {
                return ensured;
            }
            sleep(10 * PAUSE).await;
        }
        Err(self.silence())
    }

    /// Takes over the agent's verdicts, if `revision` has a check of which the backend knows nothing.
    pub async fn fetch_verdicts(&self, revision: &Revision) -> Result<()> {
        let mut checks = revision.entries.values().flat_map(|entry| entry.health_checks());
        if checks.any(|check| !check.by_backend && !check.is_composes) {
            let verdicts = self.visit(&Request::Verdicts).await?.unwrap_or_default().verdicts;
            health::adopt_verdicts(&self.site, verdicts);
        }
        Ok(())
    }

    pub async fn events_after(&self, after: u64) -> Result<Vec<Logged>> {
        Ok(self.visit(&Request::Events { after }).await?.unwrap_or_default().events)
    }
}

async fn assigned(engine: &Engine) -> Result<Deployment> {
    let text = engine.environment().get(AGENT_VARIABLE).unwrap_or_default();
    let assignment: Assignment =
        serde_json::from_str(text).map_err(|_| Error::usage("only an operator runs this command"))?;
    let mut engine = engine.clone();
    engine.surroundings.is_stationed = true;
    engine.agent_host = None;
    open::open_record(&engine, assignment.record).await
}

pub(in crate::engine) async fn run(engine: &Engine, cancel: &Cancel) -> Result<()> {
    let deployment = assigned(engine).await?;
    let site = deployment.site();
    open::remember(&deployment, |_| true)?;
    let marker = std::env::temp_dir().join(HAS_RUN);
    let has_run = marker.exists();
    files::replace(&marker, b"", false)?;
    let restore = async {
        if has_run {
            restore_if_wanted(&deployment).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        ended = super::run(&deployment, false) => ended?,
        () = cancel.cancelled() => return Ok(()),
        never = restore => never,
    }
    match site.target("")?.operator.agents() {
        Some(agents) => agents.dismiss().await,
        None => Ok(()),
    }
}

async fn restore_if_wanted(deployment: &Deployment) {
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
    let restore = async || {
        let state = deployment.site().repository.state().await?;
        let is_wanted = state.autostart && state.goal.revision.is_some();
        if is_wanted { deployment.restore(&Cancel::default()).await.map(drop) } else { Ok(()) }
    };
    while let Err(error) = restore().await {
        if !matches!(error.kind(), ErrorKind::Locked | ErrorKind::Unavailable) {
            return deployment.site().emit(crate::event::EventKind::Failed, None, None, format!("autostart: {error}"));
        }
        backoff.wait().await;
    }
}

/// The line that answers a command's `request`.
pub(in crate::engine) async fn answer(engine: &Engine, request: &str) -> String {
    let answer = async {
        let deployment = assigned(engine).await?;
        let dir = deployment.dir();
        Ok(match serde_json::from_str(request).map_err(Error::usage)? {
            Request::Settle { events } => {
                // A full disk must not fail a change.
                events.into_iter().for_each(|event| drop(journal::append(dir, event, None)));
                let began = Timestamp::now();
                while !control::is_running(dir).await && Timestamp::now() < began + START_LIMIT {
                    sleep(PAUSE).await;
                }
                let has_settled = control::ask(dir, control::Request::Settle).await.transpose()?.is_some();
                Answer { has_settled, ..Answer::default() }
            }
            Request::Verdicts => Answer { verdicts: health::all_verdicts(deployment.site()), ..Answer::default() },
            Request::Events { after } => Answer { events: Reader::after(dir, after).read(), ..Answer::default() },
        })
    };
    let answer: Result<Answer> = answer.await;
    serde_json::json!(answer).to_string()
}

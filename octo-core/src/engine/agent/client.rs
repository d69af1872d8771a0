//! What a change asks of the agent. The caller holds the deployment's lock.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::control::{self, Request};
use super::front::Wanted;
use super::notify::Notifiers;
use crate::engine::Deployment;
use crate::engine::revision::Revision;
use crate::operator::{FrontPort, Identity};
use crate::{Error, Result};

/// How long an agent has to start and answer.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// How long an agent that is someone's task has to show up.
const TASK_LIMIT: Duration = Duration::from_secs(3);
/// How long a command spends on notifications that no agent is left to send.
const LAST_WORDS: Duration = Duration::from_secs(2);

impl Deployment {
    /// Ends every change, also a failed one, `stop` and `down`, after the intent is stored: starts the agent if
    /// `revision` needs one or notifications wait, and has a running one reread the state.
    pub(in crate::engine) async fn settle_agent(&self, revision: Option<&Revision>) -> Result<()> {
        let intent = self.intent().await?;
        for service in Wanted::services(self) {
            if intent.stopped.contains(&service) || revision.is_none_or(|it| !it.entries.contains_key(&service)) {
                Wanted::edit(self, &service, |wanted| *wanted = Wanted::default())?;
            }
        }
        let needed = revision.is_some_and(|revision| self.has_agent_work(&intent, revision)) || Wanted::any_port(self);
        if needed && let Some(host) = &self.engine().agent_host {
            if timeout(ANSWER_LIMIT, control::is_outdated(self.dir())).await.map_err(|_| self.silent())? {
                host.dismiss(self).await?;
            }
            return self.summon(&Request::Settle).await;
        }
        let told =
            timeout(ANSWER_LIMIT, control::ask(self.dir(), &Request::Settle)).await.map_err(|_| self.silent())?;
        if told.is_none() && revision.is_none() {
            let mut notifiers = Notifiers::default();
            notifiers.serve_last(self, &intent).await;
            let began = Instant::now();
            while !notifiers.are_done() && began.elapsed() < LAST_WORDS {
                sleep(Duration::from_millis(10)).await;
            }
            notifiers.give_up().await;
        }
        told.unwrap_or(Ok(()))
    }

    /// Starts the agent again if one is needed and none runs. It needs no lock.
    pub(in crate::engine) async fn revive_agent(&self) -> Result<()> {
        if control::is_running(self.dir()).await {
            return Ok(());
        }
        let (intent, revision) = self.current().await?;
        let needed = revision.is_some_and(|revision| self.has_agent_work(&intent, &revision) || Wanted::any_port(self));
        match &self.engine().agent_host {
            Some(host) if needed => host.ensure(self).await,
            _ => Ok(()),
        }
    }

    /// Has the front hold exactly these ports for `service`; none frees them. Starts the agent if need be, and returns
    /// once they are bound or freed.
    pub(in crate::engine) async fn front_hold(&self, service: &str, ports: &[FrontPort]) -> Result<()> {
        let before = Wanted::edit(self, service, |wanted| match ports {
            [] => *wanted = Wanted::default(),
            _ => wanted.ports = ports.to_vec(),
        })?;
        let request = Request::Front { service: service.to_owned() };
        let held = match (ports, before.ports.as_slice()) {
            ([], []) => return Ok(()),
            ([], _) => return self.tell(&request).await,
            _ => self.summon(&request).await,
        };
        if held.is_err() && before.ports != ports {
            Wanted::edit(self, service, |wanted| wanted.ports = before.ports)?;
            let _ = self.tell(&request).await;
        }
        held
    }

    /// Returns once the front passes connections to this ready unit. It may come before `front_hold`.
    pub(in crate::engine) async fn front_admit(&self, target: &str, unit: &Identity) -> Result<()> {
        let admit = |wanted: &mut Wanted| drop(wanted.admitted.insert(unit.name.clone(), target.to_owned()));
        if Wanted::edit(self, &unit.service, admit)?.ports.is_empty() {
            return Ok(());
        }
        self.summon(&Request::Front { service: unit.service.clone() }).await
    }

    /// Stops passing connections to the unit, and waits for its open ones to end, at most `limit`.
    pub(in crate::engine) async fn front_drain(&self, unit: &Identity, limit: Duration) -> Result<()> {
        let before = Wanted::edit(self, &unit.service, |wanted| drop(wanted.admitted.remove(&unit.name)))?;
        if before.ports.is_empty() || !before.admitted.contains_key(&unit.name) {
            return Ok(());
        }
        let millis = u64::try_from(limit.as_millis()).unwrap_or(u64::MAX);
        let request = Request::Drain { service: unit.service.clone(), unit: unit.name.clone(), millis };
        let answer = timeout(limit.saturating_add(ANSWER_LIMIT), control::ask(self.dir(), &request)).await;
        answer.map_err(|_| self.silent())?.unwrap_or(Ok(()))
    }

    /// Asks the agent, if one runs.
    async fn tell(&self, request: &Request) -> Result<()> {
        timeout(ANSWER_LIMIT, control::ask(self.dir(), request)).await.map_err(|_| self.silent())?.unwrap_or(Ok(()))
    }

    /// Asks the agent, starting one if none runs.
    async fn summon(&self, request: &Request) -> Result<()> {
        let (began, mut started) = (Instant::now(), None::<Instant>);
        let attempts = async {
            loop {
                if let Some(answer) = control::ask(self.dir(), request).await {
                    return answer;
                }
                match &self.engine().agent_host {
                    // Again and again, since the host may have taken an agent that was just ending for a running one.
                    Some(host) if started.is_none_or(|at| at.elapsed() > Duration::from_secs(1)) => {
                        host.ensure(self).await.map_err(|error| error.context("can't start the agent"))?;
                        started = Some(Instant::now());
                    }
                    None if began.elapsed() > TASK_LIMIT => return Err(no_agent()),
                    _ => sleep(Duration::from_millis(3)).await,
                }
            }
        };
        timeout(ANSWER_LIMIT, attempts).await.map_err(|_| self.silent())?
    }

    fn silent(&self) -> Error {
        Error::unavailable(format!("the agent of {} doesn't answer", self.project()))
            .with_hint(format!("look for its log under {}", self.agent_dir().display()))
    }
}

fn no_agent() -> Error {
    Error::unsupported("replicas that share a port, and `order: start-first`, need the front, but no agent runs")
        .with_hint("give the engine an `AgentHost`, or run `Deployment::run_agent` as a task")
}

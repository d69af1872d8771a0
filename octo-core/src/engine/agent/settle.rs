//! Has an agent run exactly while one is needed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::notify::Notifiers;
use crate::Result;
use crate::drive::control::{self, Request};
use crate::drive::front::{AgentLauncher, FrontClient};
use crate::drive::site::Site;
use crate::engine::Deployment;
use crate::plan::world::World;
use crate::revision::Revision;
use crate::state::front::Routing;
use crate::state::goal::Goal;

/// How long a command spends on notifications that no agent is left to send.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Ends every change, also a failed one, `stop` and `down`, after the state is stored: starts the agent if the wanted
/// revision needs one or notifications wait, and has a running one reread the state.
pub(in crate::engine) async fn settle(deployment: &Deployment, world: &World) -> Result<()> {
    let site = deployment.site();
    let agent = FrontClient::new(site, Arc::new(deployment.clone()));
    if is_needed(site, &world.state.goal, world.wanted())
        && let Some(host) = &deployment.engine().agent_host
    {
        if agent.is_outdated().await? {
            host.dismiss(deployment).await?;
        }
        return agent.summon(&Request::Settle).await;
    }
    let told = agent.ask(&Request::Settle, Duration::ZERO).await?;
    if told.is_none() && world.wanted().is_none() {
        let mut notifiers = Notifiers::default();
        notifiers.serve_last(deployment, &world.state).await;
        let began = Instant::now();
        while !notifiers.are_done() && began.elapsed() < LAST_WORDS {
            sleep(Duration::from_millis(10)).await;
        }
        notifiers.give_up().await;
    }
    told.unwrap_or(Ok(()))
}

/// Starts the agent again if one is needed and none runs. It needs no lock.
pub(in crate::engine) async fn revive(deployment: &Deployment) -> Result<()> {
    if control::is_running(deployment.dir()).await {
        return Ok(());
    }
    let (state, revision) = deployment.site().repository.current().await?;
    if revision.is_some() && is_needed(deployment.site(), &state.goal, revision.as_ref()) {
        deployment.launch().await?;
    }
    Ok(())
}

fn is_needed(site: &Site, goal: &Goal, revision: Option<&Arc<Revision>>) -> bool {
    revision.is_some_and(|revision| super::has_work(site, goal, revision)) || Routing::holds_any_port(&site.dir)
}

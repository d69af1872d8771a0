//! Has an agent run exactly while one is needed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::notify::Notifiers;
use crate::Result;
use crate::drive::control::{self, Request};
use crate::drive::helpers::{Helper, Helpers, Launcher};
use crate::drive::site::Site;
use crate::engine::Deployment;
use crate::operator::front::{self, Routing};
use crate::plan::world::World;
use crate::revision::Revision;
use crate::state::goal::Goal;

/// How long a command spends on notifications that no agent is left to send.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Ends every change, also a failed one, `stop` and `down`, after the state is stored: starts the agent if the wanted
/// revision needs one or notifications wait, and has a running one reread the state.
pub(in crate::engine) async fn settle(deployment: &Deployment, world: &World) -> Result<()> {
    let site = deployment.site();
    let helpers = Helpers::new(site, Arc::new(deployment.clone()));
    if is_needed(site, &world.state.goal, world.wanted()) && deployment.engine().agent_host.is_some() {
        if helpers.has_outdated_agent().await? {
            // Such an agent holds the ports itself, and hands them to a front.
            if Routing::is_any_stored(&site.dir) {
                helpers.summon_front(&front::Request::Show).await?;
            } else {
                deployment.dismiss(Helper::Agent).await?;
            }
        }
        return helpers.summon_agent(Request::Settle).await;
    }
    let told = helpers.ask_agent(Request::Settle).await?;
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
        deployment.launch(Helper::Agent).await?;
    }
    Ok(())
}

fn is_needed(site: &Site, goal: &Goal, revision: Option<&Arc<Revision>>) -> bool {
    revision.is_some_and(|revision| super::has_work(site, goal, revision)) || Routing::is_any_stored(&site.dir)
}

//! Has an agent run exactly while one is needed.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::notify::Notifiers;
use super::place;
use super::station::Station;
use crate::drive::control::{self, Request};
use crate::drive::driver::Driver;
use crate::drive::helpers::{Helper, Helpers, Launcher};
use crate::drive::site::Site;
use crate::engine::Deployment;
use crate::operator::front::{self, Routing};
use crate::plan::world::World;
use crate::revision::Revision;
use crate::state::DeploymentState;
use crate::{Error, Result, locked};

/// How long a command spends on notifications that no agent is left to send.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Ends every change, also a failed one, `stop` and `down`, after the state is stored: starts the agent if the wanted
/// revision needs one or notifications wait, and has a running one reread the state.
pub(in crate::engine) async fn settle(deployment: &Deployment, world: &World) -> Result<()> {
    let site = deployment.site();
    let helpers = Helpers::new(site, Arc::new(deployment.clone()));
    let is_needed = is_needed(site, &world.state, world.wanted());
    if let Some(station) = Station::in_use(site, &world.state) {
        settle_station(deployment, &station, world).await?;
    }
    if helpers.has_outdated_agent().await? && !is_needed && !site.repository.is_local() {
        // It still reads the state folder, where the state no longer is.
        deployment.dismiss(Helper::Agent).await?;
    }
    if is_needed && deployment.engine().agent_host.is_some() {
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
    if told.is_none() && world.wanted().is_none() && place::is_here(site, &world.state) {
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

async fn settle_station(deployment: &Deployment, station: &Station, world: &World) -> Result<()> {
    let site = deployment.site();
    if !world.wanted().is_some_and(|revision| super::has_work(site, &world.state, revision)) {
        // It ends by itself, once it has sent the last notifications.
        if !station.settle().await? {
            station.agents.dismiss().await?;
        }
        return Ok(());
    }
    // A change that has touched nothing has no events, and the agent knows all there is.
    let has_news = !locked(&site.untold).is_empty();
    if has_news || !station.agents.is_running().await? { station.summon(deployment).await } else { Ok(()) }
}

pub(in crate::engine) async fn set_autostart(deployment: &Deployment, driver: &mut Driver, is_on: bool) -> Result<()> {
    let site = deployment.site();
    driver.transaction.stored()?;
    driver.transaction.read_revisions(&mut driver.world).await?;
    if is_on {
        let revision = driver.world.wanted().ok_or_else(|| site.not_started())?;
        let lacks_agent = Station::of(site).is_none().then(|| "this program can't run there".to_owned());
        if let Some(tie) = place::tie_to_caller(site, revision).or(lacks_agent) {
            return Err(Error::usage(format!("autostart needs the agent on {}, but {tie}", site.destination))
                .with_hint("give the services a `restart` policy instead"));
        }
    }
    driver.world.state.autostart = is_on;
    place::assign(deployment, &mut driver.world).await?;
    driver.transaction.save(&mut driver.world).await?;
    settle(deployment, &driver.world).await
}

/// Starts the agent again if one is needed and none runs. It needs no lock.
pub(in crate::engine) async fn revive(deployment: &Deployment) -> Result<()> {
    if control::is_running(deployment.dir()).await {
        return Ok(());
    }
    let (state, revision) = deployment.site().repository.current().await?;
    let site = deployment.site();
    match Station::in_use(site, &state) {
        Some(station) if revision.as_ref().is_some_and(|revision| super::has_work(site, &state, revision)) => {
            station.ensure(deployment).await
        }
        _ if revision.is_some() && is_needed(site, &state, revision.as_ref()) => {
            deployment.launch(Helper::Agent).await.map(drop)
        }
        _ => Ok(()),
    }
}

/// Whether this host must run an agent.
fn is_needed(site: &Site, state: &DeploymentState, revision: Option<&Arc<Revision>>) -> bool {
    let has_work = revision.is_some_and(|revision| super::has_work(site, state, revision));
    (has_work && place::is_here(site, state)) || Routing::is_any_stored(&site.dir)
}

//! Which of the callers that share a deployment has its one agent, or whether the backend does.

use std::sync::Arc;

use super::station::Station;
use crate::drive::control;
use crate::drive::site::Site;
use crate::engine::{AgentStatus, Deployment};
use crate::operator::target::Target;
use crate::plan::world::World;
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::history::Author;
use crate::state::{AgentPlace, DeploymentState};
use crate::{Error, Result, files, text};

/// The file that tells this state folder from others. A host's name may change, and a path be the same on two.
const ID: &str = "agent-id";

fn own_id(site: &Site) -> Option<String> {
    std::fs::read_to_string(site.dir.join(ID)).ok()
}

/// Whether an agent with this state folder is the deployment's.
pub(super) fn is_here(site: &Site, state: &DeploymentState) -> bool {
    match &state.agent {
        None => !site.surroundings.is_stationed,
        Some(AgentPlace::Backend) => site.surroundings.is_stationed,
        Some(AgentPlace::Caller { id, .. }) => own_id(site).as_ref() == Some(id),
    }
}

/// Before a change: gives the agent to the backend if that is another machine, and else to this caller.
pub(in crate::engine) async fn assign(deployment: &Deployment, world: &mut World) -> Result<()> {
    let site = deployment.site();
    let Some(revision) = world.wanted().cloned() else { return Ok(()) };
    let is_shared = !site.repository.is_local() && !site.surroundings.is_stationed;
    if !is_shared || !super::has_work(site, &world.state, &revision) {
        return Ok(());
    }
    let is_stationed = world.state.agent == Some(AgentPlace::Backend);
    // A controller's agent is in the cluster already.
    let is_callers_own = site.surroundings.plugins.is_some();
    let station = Station::of(site).filter(|_| is_stationed || deployment.is_remote());
    match (station, tie_to_caller(site, &revision)) {
        (Some(station), None) => {
            if !station.agents.is_running().await? {
                station.agents.admit().await?;
            }
            world.state.agent = Some(AgentPlace::Backend);
            return Ok(());
        }
        (Some(_), Some(tie)) => {
            let message =
                format!("checks, schedules and notifications run on this machine, and only while it is up: {tie}");
            site.reporter.warn(Error::config(message).with_hint("without that they run beside the engine"));
        }
        // A program that can't run an agent there must not take away the one that does.
        (None, _) if is_stationed => return Ok(()),
        (None, _) if site.targets.values().all(Target::has_workloads) && is_callers_own => {
            let message = format!("{} on this machine, and only while it is up", work_of_caller(site, &revision));
            let hint = "the cluster runs an action's `command` from its service's next change on, \
                        and checks of a service's own port or with an image";
            site.reporter.warn(Error::config(message).with_hint(hint));
        }
        (None, _) => {}
    }
    if is_stationed && world.state.autostart {
        return Err(Error::usage("autostart needs the agent beside the engine, and this version keeps it here")
            .with_hint("run `octoctl autostart disable` first"));
    }
    let id = match own_id(site) {
        Some(id) => id,
        None => {
            let id = text::random_id();
            files::replace(&site.dir.join(ID), id.as_bytes(), true)?;
            id
        }
    };
    world.state.agent =
        Some(AgentPlace::Caller { id, host: Author::here(site.surroundings.environment.as_ref()).host });
    Ok(())
}

/// What the agent of `revision` does that its backend can't.
fn work_of_caller(site: &Site, revision: &Revision) -> String {
    let schedules = |entry: &'_ Arc<Entry>| {
        let (action, _) = super::schedules::own(site, entry).next()?;
        Some(format!("the scheduled action {action} of {} runs", entry.name))
    };
    revision.entries.values().find_map(schedules).unwrap_or_else(|| "checks and notifications run".to_owned())
}

/// What an agent of `revision` needs that only its caller has.
pub(in crate::engine) fn tie_to_caller(site: &Site, revision: &Revision) -> Option<String> {
    if site.targets.len() > 1 {
        return Some("the stack has `targets`".to_owned());
    }
    let mut tools = vec![];
    for own in revision.entries.values().map(|entry| &entry.service.octocompose) {
        let scheduled = own.actions.values().filter(|action| action.schedule.is_some());
        tools.extend(own.health.iter().map(|step| &step.tool).chain(scheduled.filter_map(|it| it.tool.as_ref())));
    }
    tools.retain(|name| revision.tools.get(*name).is_some_and(|tool| tool.image.is_none()));
    tools.extend(revision.stack.octoctl.notify.iter().filter_map(|to| to.tool.as_ref()));
    tools.first().map(|tool| format!("the tool `{tool}` is a program of it"))
}

/// How the agent is, if the deployment needs one.
pub(in crate::engine) async fn status(
    deployment: &Deployment,
    state: &DeploymentState,
    revision: Option<&Revision>,
) -> Result<Option<AgentStatus>> {
    let site = deployment.site();
    let Some(revision) = revision.filter(|revision| super::has_work(site, state, revision)) else { return Ok(None) };
    let (place, running) = match (&state.agent, Station::in_use(site, state)) {
        (_, Some(station)) => {
            let running = station.agents.is_running().await?;
            if running {
                station.fetch_verdicts(revision).await?;
            }
            (site.destination.clone(), Some(running))
        }
        _ if is_here(site, state) => {
            (Author::here(&site.surroundings.environment).host, Some(control::is_running(&site.dir).await))
        }
        (Some(AgentPlace::Caller { host, .. }), _) => (host.clone(), None),
        _ => (site.destination.clone(), None),
    };
    Ok(Some(AgentStatus { place, running }))
}

//! A deployment as it is, for people and programs.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};

use super::stop::known_services;
use super::{Deployment, InstanceStatus, ServiceStatus, Status};
use crate::drive::listening::{Process, Sockets};
use crate::drive::observer::Observer;
use crate::drive::site::Site;
use crate::drive::{code, front, health};
use crate::model::Map;
use crate::operator::front::{Condition, Routing};
use crate::operator::{Health, Published, State};
use crate::plan::snapshot::{Seen, Snapshot};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::ssh::Address;
use crate::state::DeploymentState;
use crate::state::goal::Run;
use crate::state::history::ActionLog;
use crate::state::repository::unless_damaged;
use crate::{ErrorKind, Result};

/// Verdicts and revisions change without a wake-up from the backend.
const REREAD: Duration = Duration::from_secs(1);

pub(crate) async fn status(deployment: &Deployment, services: &[String]) -> Result<Status> {
    let site = deployment.site();
    let (stored, snapshot, fronts) =
        futures::try_join!(current_if_readable(deployment), site.partial_snapshot(), front::observe(site).map(Ok))?;
    snapshot.lost.values().for_each(|error| deployment.site().reporter.warn(error.clone()));
    status_of(deployment, services, &stored.0, stored.1.as_deref(), &snapshot, fronts).await
}

/// The status of all services, with what is observed already.
pub(super) async fn status_in(deployment: &Deployment, snapshot: &Snapshot) -> Result<Status> {
    let (stored, fronts) =
        futures::try_join!(current_if_readable(deployment), front::observe(deployment.site()).map(Ok))?;
    status_of(deployment, &[], &stored.0, stored.1.as_deref(), snapshot, fronts).await
}

pub(crate) fn watch_status(deployment: &Deployment, services: &[String]) -> BoxStream<'static, Result<Status>> {
    let deployment = deployment.clone();
    let services = services.to_vec();
    let watching = async move {
        let observer = Observer::start(deployment.site());
        let updates = observer.updates();
        futures::stream::unfold(
            (observer, updates, None::<Result<Arc<Snapshot>>>, None),
            move |(observer, mut updates, mut look, last)| {
                let deployment = deployment.clone();
                let services = services.clone();
                async move {
                    loop {
                        look = tokio::time::timeout(REREAD, updates.next_look()).await.ok().or(look);
                        let status = match (look.clone(), deployment.site().repository.current().await) {
                            (None, _) => continue,
                            (Some(Ok(snapshot)), Ok((state, revision))) => {
                                let fronts = front::observe(deployment.site()).await;
                                status_of(&deployment, &services, &state, revision.as_deref(), &snapshot, fronts).await
                            }
                            (Some(Err(error)), _) | (_, Err(error)) => Err(error),
                        };
                        if last.as_ref() != Some(&status) {
                            return Some((status.clone(), (observer, updates, look, Some(status))));
                        }
                    }
                }
            },
        )
    };
    futures::stream::once(watching).flatten().boxed()
}

async fn current_if_readable(deployment: &Deployment) -> Result<(DeploymentState, Option<Arc<Revision>>)> {
    match deployment.site().repository.current().await {
        Err(error) if error.kind() == ErrorKind::State => {
            deployment.site().reporter.warn(error);
            Ok(Default::default())
        }
        other => other,
    }
}

async fn status_of(
    deployment: &Deployment,
    asked: &[String],
    state: &DeploymentState,
    revision: Option<&Revision>,
    snapshot: &Snapshot,
    fronts: front::Observed,
) -> Result<Status> {
    if let Some(revision) = revision.filter(|_| snapshot.has_reasons()) {
        deployment.site().learn_secrets(revision).await;
    }
    // First, as it brings the verdicts of an agent on another machine.
    let agent = super::agent::place::status(deployment, state, revision).await?;
    let failed_runs = failed_schedules(deployment.site(), revision).await?;
    let here = Here { sockets: Sockets::default(), routing: fronts.routing };
    let service = |name: String| {
        let entry = revision.and_then(|revision| revision.entries.get(&name));
        let members: Vec<&Seen> = snapshot.members(&name).collect();
        let unknown = || Entry { name: name.clone(), hashes: vec![], ..Entry::default() };
        let mut status =
            service_status(deployment, &entry.cloned().unwrap_or_else(|| Arc::new(unknown())), &members, state, &here);
        if entry.is_none() {
            status.desired = members.iter().map(|seen| seen.unit.desired.unwrap_or(1)).sum();
        }
        let at_backend = |seen: &Seen| seen.failed_run(entry?, deployment.site().targets.get(&seen.target)?);
        let failed_run = failed_runs.get(&name).cloned().or_else(|| snapshot.all_of(&name).iter().find_map(at_backend));
        let is_behind = |entry: &Arc<Entry>| members.iter().any(|seen| !seen.is_of(entry) && !seen.unit.has_ended());
        let earlier = entry.filter(|entry| is_behind(entry)).and_then(|_| earlier_version(state, &name));
        let reasons = earlier.map(str::to_owned).into_iter().chain(status.reason.take());
        status.reason = reasons.reduce(|first, second| format!("{first}; {second}")).or(failed_run);
        if let Some(error) = entry.and_then(|it| snapshot.lost.get(it.target()).or(fronts.lost.get(it.target()))) {
            status.state = State::Unknown;
            status.health = Health::Unknown;
            status.reason = Some(deployment.site().masker.text(error.message()));
        }
        let is_listed = !members.is_empty() || (entry.is_some() && !state.goal.is_removed(&name));
        is_listed.then_some(status)
    };
    Ok(Status {
        project: deployment.project().to_owned(),
        destination: deployment.destination().to_owned(),
        revision: state.goal.revision,
        outcome: state.outcome(),
        charts: revision.map(|revision| revision.stack.charts.clone()).unwrap_or_default(),
        services: known_services(asked, revision, snapshot)?.into_iter().filter_map(service).collect(),
        agent,
    })
}

/// Why instances of another version than the wanted one run.
fn earlier_version(state: &DeploymentState, service: &str) -> Option<&'static str> {
    if state.goal.service(service).run == Run::Paused {
        return Some("its update was left unfinished, and an earlier version runs");
    }
    let is_changing = state.goal.change().is_some_and(|change| change.services.contains(service));
    is_changing.then_some("its update is under way or was interrupted, and another version still runs")
}

/// What the operators don't tell.
struct Here {
    sockets: Sockets,
    /// By service.
    routing: Map<Routing>,
}

fn service_status(
    deployment: &Deployment,
    entry: &Entry,
    members: &[&Seen],
    stored: &DeploymentState,
    here: &Here,
) -> ServiceStatus {
    let key = members.first().filter(|_| entry.hashes.is_empty()).map_or(entry.target(), |seen| &seen.target);
    let target = deployment.site().targets.get(key);
    let routing = here.routing.get(&entry.name);
    let fronted = routing.map_or(&[][..], |routing| &routing.front.ports);
    let needs_front = target.is_some_and(|target| entry.front(target).is_some());
    // A unit that was replaced lingers until its change is good.
    let is_replaced = |seen: &Seen| {
        seen.unit.has_ended()
            && !seen.is_of(entry)
            && members.iter().any(|other| other.is_of(entry) || !other.unit.has_ended())
    };
    let shown = members.iter().filter(|seen| !is_replaced(seen));
    let mut reasons: Vec<String> =
        shown.clone().filter_map(|seen| seen.unit.problem.clone().or(seen.unit.drift.clone())).collect();
    let mut instances = vec![];
    let mut ready = 0;
    for (seen, instance) in shown.flat_map(|seen| seen.unit.instances.iter().map(move |instance| (seen, instance))) {
        let unit = &seen.unit;
        let (health, reason) = health::health_of(deployment.site(), entry, unit, instance);
        reasons.extend(
            reason.or(instance
                .reason
                .clone()
                .filter(|_| !matches!(instance.state, State::Running | State::Completed | State::Stopped))),
        );
        let is_fronted =
            |port: &Published| fronted.iter().any(|it| (it.target, it.protocol) == (port.target, port.protocol));
        let own = instance.ports.iter().filter(|port| !is_fronted(port));
        let process = Process::of(deployment.site(), entry, &unit.identity, instance)
            .filter(|_| instance.state == State::Running);
        let silence = process.as_ref().filter(|it| it.held_port(&here.sockets).is_none()).map(Process::silence);
        let is_behind_front = (needs_front && seen.is_of(entry)) || unit.behind_front;
        let is_routed = instance.state == State::Running && (is_behind_front || routing.is_some());
        let closure = is_routed.then(|| front::trouble(routing, &unit.identity.name)).flatten();
        // As when it is paused, or was disconnected from the front's network.
        let closure = closure.or(unit.drift.clone().filter(|_| unit.behind_front));
        let is_well = instance.state == State::Running && matches!(health, Health::Healthy | Health::None);
        ready += u32::from(is_well && silence.is_none() && closure.is_none());
        reasons.extend(silence.or(closure));
        let confirm =
            |port: &Published| process.as_ref().map_or(Some(port.clone()), |it| it.confirm(&here.sockets, port));
        instances.push(InstanceStatus {
            id: instance.id.clone(),
            pid: instance.pid,
            state: instance.state,
            health,
            restarts: instance.restarts,
            exit_code: instance.exit_code,
            started: instance.started,
            ports: own.filter_map(confirm).collect(),
        });
    }
    let running = || instances.iter().filter(|instance| instance.state == State::Running);
    let worst_first = [
        State::Backoff,
        State::Running,
        State::Starting,
        State::Stopping,
        State::Pending,
        State::Failed,
        State::Stopped,
        State::Completed,
    ];
    let completed = entry.is_job() && instances.iter().any(|instance| instance.state == State::Completed);
    let state = match worst_first.into_iter().find(|state| instances.iter().any(|instance| instance.state == *state)) {
        Some(State::Failed) if completed && target.is_some_and(|target| target.has_workloads()) => State::Completed,
        Some(state) => state,
        None if entry.service.octocompose.external => State::Running,
        None if entry.is_job() && stored.receipts(&entry.name).has_completed(entry) => State::Completed,
        None if entry.replicas() == 0
            || stored.goal.is_stopped(&entry.name)
            || members.iter().any(|seen| seen.unit.stopped) =>
        {
            State::Stopped
        }
        None => State::Pending,
    };
    let healths = [Health::Unhealthy, Health::Starting, Health::Unknown, Health::Healthy];
    let is_open = routing.is_some_and(|routing| !matches!(routing.condition, Condition::Closed(_)));
    let home = routing.and_then(|routing| deployment.site().targets.get(routing.front.target()?)?.operator.fronts());
    let front = fronted.iter().map(|port| Published {
        target: port.target,
        protocol: port.protocol,
        host: home.as_ref().map_or_else(|| port.host().to_owned(), |fronts| fronts.address_of(port)),
        port: port.port,
    });
    let mut ports: Vec<Published> = vec![];
    for port in front
        .filter(|_| is_open && running().next().is_some())
        .chain(running().flat_map(|instance| instance.ports.clone()))
    {
        ports.extend((!ports.contains(&port)).then_some(port));
    }
    // To a caller on another machine, "every address" is the server's.
    if let Some(server) = deployment.site().surroundings.errand.as_ref().and_then(|it| Address::parse(&it.address)) {
        let all = ports.iter_mut().chain(instances.iter_mut().flat_map(|instance| &mut instance.ports));
        all.filter(|port| ["", "0.0.0.0", "::"].contains(&port.host.as_str()))
            .for_each(|port| port.host = server.host().to_owned());
    }
    let running = || instances.iter().filter(|instance| instance.state == State::Running);
    let backends_count = members
        .first()
        .filter(|seen| target.is_some_and(|target| entry.is_counted_by_backend(target, &seen.unit)))
        .and_then(|seen| seen.unit.desired);
    let uses_image = target.is_some_and(|target| target.placement.capabilities.images);
    let program = || {
        entry.program.as_ref().map(|program| program.path.display().to_string()).or(entry
            .service
            .argv()
            .first()
            .map(|word| crate::deferred::masked(word)))
    };
    ServiceStatus {
        name: entry.name.clone(),
        operator: target.map(|target| target.placement.names[0].clone()).unwrap_or_default(),
        target: Some(key.to_owned()).filter(|key| !key.is_empty()),
        state,
        health: healths
            .into_iter()
            .find(|health| running().any(|instance| instance.health == *health))
            .unwrap_or_default(),
        desired: backends_count.unwrap_or(entry.replicas()),
        ready,
        runs: if entry.service.octocompose.external {
            Some("external".to_owned())
        } else if uses_image {
            entry.service.image.clone()
        } else {
            program()
        },
        digest: entry
            .prepared
            .digest
            .clone()
            .or(entry.prepared.image_id.clone())
            .or(entry.program.as_ref().map(|program| program.sha256.clone()))
            .or_else(|| program_hash(deployment.site(), entry)),
        ports,
        relations: entry
            .service
            .octocompose
            .requires
            .iter()
            .filter_map(|(name, bound)| Some((name.clone(), bound.from.clone()?)))
            .collect(),
        reason: stored
            .goal
            .exposure_of(entry)
            .map(str::to_owned)
            .or(reasons.first().map(|it| deployment.site().masker.reason(entry, it))),
        instances,
    }
}

fn program_hash(site: &Site, entry: &Entry) -> Option<String> {
    let program = entry.code.as_ref()?.program.as_ref()?;
    let kept = code::kept(&site.code_store(), entry).into_iter().find(|kept| kept.path == program.file);
    kept.map(|kept| kept.id).or(program.is_systems().then(|| program.version.clone()))
}

/// For each service, why the last run of one of its scheduled actions failed, unless a later one has passed.
async fn failed_schedules(site: &Site, revision: Option<&Revision>) -> Result<Map<String>> {
    let entries = revision.into_iter().flat_map(|revision| revision.entries.values());
    let actions =
        entries.flat_map(|entry| entry.service.octocompose.actions.iter().map(|action| (&entry.name, action)));
    let scheduled: Vec<_> = actions.filter(|(_, (_, action))| action.schedule.is_some()).collect();
    if scheduled.is_empty() {
        return Ok(Map::new());
    }
    let log: ActionLog = unless_damaged(site.repository.read("actions").await)?.unwrap_or_default();
    let failure = |(service, (name, _)): (&String, (&String, _))| {
        let last = log.runs.iter().rfind(|run| run.service == *service && run.action == *name)?;
        let message = format!("its scheduled action {name} failed with status {} at {:.0}", last.exit_code, last.time);
        (last.exit_code != 0).then(|| (service.clone(), message))
    };
    Ok(scheduled.into_iter().filter_map(failure).collect())
}

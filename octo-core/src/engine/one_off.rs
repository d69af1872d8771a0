//! Disposable instances of a service, as `run` makes them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use nix::libc::{SIGHUP, SIGINT, SIGTERM};

use super::pin::{self, Depth};
use super::{ApplyOptions, Cancel, ExecOptions, OneOff, Project, containers, dry_run, open, request, retain, validate};
use crate::drive::runner::Runner;
use crate::drive::tool::UNLIMITED;
use crate::drive::{exec, overlays, steps};
use crate::model::{Map, Service, Stack, Volume};
use crate::operator::{Identity, InstanceRef, Io, Operator, Origin, Role, State, Unit, UnitSpec};
use crate::plan::world::Authority;
use crate::revision::entry::Entry;
use crate::state::lock::Holder;
use crate::{Backoff, Error, ErrorKind, Result, deferred};

/// Signals that ask for its end.
const ENDINGS: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];
const UNTIL_IT_RUNS: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(250));

pub(super) async fn run(project: &Project, options: &ExecOptions, io: Io) -> Result<i32> {
    let runner = ready(project, options).await?;
    let entry = runner.revision.entry(&options.service)?;
    let spec = unit(&runner, entry, options, Some(&io))?;
    let operator = &*runner.target(entry)?.operator;
    let limit = options.command.timeout.map_or(UNLIMITED, |span| span.0);
    let ended = async {
        let hooks = async {
            if !entry.service.post_start.is_empty()
                && let Err(error) =
                    async { run_hooks(&runner, entry, &started(operator, &spec.identity).await?).await }.await
            {
                runner.site.reporter.warn(error);
            }
            std::future::pending().await
        };
        tokio::select! {
            status = exec::run_unit(&runner, entry, &spec, io, limit) => status,
            never = hooks => never,
        }
    };
    tokio::pin!(ended);
    tokio::select! {
        status = &mut ended => return status,
        () = options.cancel.cancelled() => {}
        was_told = pass_signals_on(operator, &spec, options) => {
            if was_told {
                operator.kill(&spec.identity).await?;
            }
        }
    }
    operator.remove(&spec.identity).await?;
    runner.target(entry)?.remove_files(&spec.identity)?;
    Err(Error::new(ErrorKind::Cancelled, "cancelled").with_hint("the instance was removed"))
}

pub(super) async fn run_detached(project: &Project, options: &ExecOptions) -> Result<String> {
    let service = project.stack().service(&options.service)?;
    containers::engine_of(&project.deployment, service.target_name(), "leave a one-off running")?;
    let runner = ready(project, options).await?;
    let entry = runner.revision.entry(&options.service)?;
    let spec = unit(&runner, entry, options, None)?;
    exec::start_unit(&runner, entry, &spec).await?;
    // It may have ended and gone already.
    let Some(unit) = find(&*runner.target(entry)?.operator, &spec.identity).await? else {
        return Ok(spec.identity.name);
    };
    run_hooks(&runner, entry, &unit).await?;
    Ok(unit.instances.into_iter().next().map_or(spec.identity.name, |instance| instance.id))
}

/// Brings up what the one-off depends on, and pins its service. A signal that asks for its end cancels that.
async fn ready(project: &Project, options: &ExecOptions) -> Result<Runner> {
    let work = async {
        dry_run::refuse(project.deployment.site(), "a one-off")?;
        let own = project.stack().service(&options.service)?;
        check(project, own, options).await?;
        let dependencies = own.depends_on.iter().filter(|(name, _)| project.stack().services.contains_key(*name));
        let awaited: Map<_> = dependencies.map(|(name, it)| (name.clone(), it.condition.unwrap_or_default())).collect();
        if !options.no_deps && !awaited.is_empty() {
            let services = awaited.keys().cloned().collect();
            let given = options.one_off.dependencies.clone();
            // Counts are no concern of a one-off's.
            let request = ApplyOptions {
                services,
                for_one_off: Some(awaited),
                reset_scale: false,
                cancel: options.cancel.clone(),
                ..given
            };
            project.apply(&request).await?;
        }
        runner_for(project, std::slice::from_ref(&options.service), Some(&options.one_off), &options.cancel).await
    };
    let cancel_on_ending = async {
        while !ENDINGS.contains(&options.signals.next().await) {}
        options.cancel.cancel();
        std::future::pending().await
    };
    tokio::select! { runner = work => runner, never = cancel_on_ending => never }
}

/// Refuses what the service's operator can't honour, before anything is started.
async fn check(project: &Project, service: &Service, options: &ExecOptions) -> Result<()> {
    let ExecOptions { command, one_off, .. } = options;
    let mut texts = command.argv.iter().chain(command.env.values()).chain(one_off.entrypoint.iter().flatten());
    if texts.any(|text| deferred::has_reserved(text)) {
        return Err(Error::usage("the command holds a Unicode noncharacter"));
    }
    let target = project.deployment.site().target(service.target_name())?;
    // A process listens on its service's ports by itself.
    let publishes = !one_off.ports.is_empty() || (one_off.service_ports && target.placement.capabilities.images);
    let needs = [
        (publishes, "publish a one-off's ports"),
        (one_off.name.is_some(), "name a one-off"),
        (one_off.use_aliases, "give a one-off its service's names"),
        (one_off.keep, "keep a one-off"),
    ];
    for (_, work) in needs.into_iter().filter(|(is_needed, _)| *is_needed) {
        containers::engine_of(&project.deployment, service.target_name(), work)?;
    }
    if let Some(name) = &one_off.name
        && containers::list(&project.deployment).await?.iter().any(|other| other.name == *name)
    {
        return Err(Error::usage(format!("there is a container named {name} already")).with_hint("choose another name"));
    }
    Ok(())
}

/// The files' version of `services`, ready for one-offs. Secrets that this generates are kept.
pub(super) async fn runner_for(
    project: &Project,
    services: &[String],
    one_off: Option<&OneOff>,
    cancel: &Cancel,
) -> Result<Runner> {
    let deployment = &project.deployment;
    let site = deployment.site();
    let options = ApplyOptions { services: services.to_vec(), no_deps: true, ..ApplyOptions::default() };
    let selected = BTreeSet::from_iter(services.iter().cloned());
    let mut stack = project.stack().clone();
    one_off.inspect(|one_off| lay_over(&mut stack, services, one_off));
    validate::validate_services(project, &stack, Some(&selected), true)?;
    let mut driver = deployment.lock(Holder::command("run"), Authority::Change, cancel).await?;
    let work = async {
        let state = driver.transaction.stored()?.clone();
        let secrets = driver.transaction.secrets().await?;
        let baseline = site.repository.revision(state.goal.revision).await?;
        let mut desired = request::desired_stack(project, &state, &options)?;
        one_off.inspect(|one_off| lay_over(desired.stack.to_mut(), services, one_off));
        let revision = request::pin(project, &desired, &secrets, baseline.as_deref(), Depth::Ensure).await?;
        site.refuse_strays(&Map::new()).await?;
        site.save_secrets(&secrets).await?;
        let runner = Runner::new(site, Arc::new(revision), secrets);
        for entry in services.iter().filter_map(|name| runner.revision.entries.get(name)) {
            pin::parcels::refuse_one_off(site, entry, baseline.as_deref()).await?;
            runner.target(entry)?.operator.begin(&[runner.spec(entry, &runner.member(entry, 0)?)?]).await?;
            // Now, since the one-off itself is created without the lock.
            overlays::lay(site, entry).await?;
        }
        if open::recorded(deployment).is_none() {
            open::remember(deployment, |_| true)?;
        }
        // A one-off may be the first to put data into a volume.
        if state.revisions.is_empty() {
            driver.world.state.origins.origin =
                Some(Origin { files: BTreeSet::new(), ..project.loaded.origin.clone() });
            driver.transaction.save(&mut driver.world).await?;
        }
        retain::beside(site, &runner.revision).await;
        Ok(runner)
    };
    let result = cancel.guard(work).await;
    driver.end(result).await
}

/// Gives `services` those of the one-off's keys that must be checked and pinned as the files' own are.
fn lay_over(stack: &mut Stack, services: &[String], one_off: &OneOff) {
    for key in one_off.volumes.iter().filter_map(|mount| mount.named_volume()) {
        // As with Compose, one that no service uses has this very name.
        stack.volumes.entry(key.to_owned()).or_insert_with(|| Volume { name: key.to_owned(), ..Volume::default() });
    }
    for (_, service) in stack.services.iter_mut().filter(|(name, _)| services.contains(name)) {
        service.volumes.retain(|own| one_off.volumes.iter().all(|mount| mount.target != own.target));
        service.volumes.extend(one_off.volumes.iter().cloned());
        service.labels.extend(one_off.labels.clone());
        service.cap_add.retain(|capability| !one_off.cap_drop.contains(capability));
        service.cap_add.extend(one_off.cap_add.iter().cloned());
        service.cap_drop.retain(|capability| !one_off.cap_add.contains(capability));
        service.cap_drop.extend(one_off.cap_drop.iter().cloned());
        if one_off.entrypoint.is_some() {
            service.entrypoint.clone_from(&one_off.entrypoint);
            service.command = None;
        }
    }
}

/// Without `io` it has the terminal and input that its service has.
fn unit(runner: &Runner, entry: &Entry, options: &ExecOptions, io: Option<&Io>) -> Result<UnitSpec> {
    let ExecOptions { command, one_off, .. } = options;
    let has_images = runner.target(entry)?.placement.capabilities.images;
    let mut service = entry.service.clone();
    if let Some(io) = io {
        service.tty = has_images && io.terminal.is_some();
        service.stdin_open = has_images && io.stdin.is_some();
    }
    service.command = Some(command.argv.clone()).filter(|argv| !argv.is_empty()).or(service.command);
    service.environment.extend(command.env.iter().map(|(name, value)| (name.clone(), Some(value.clone()))));
    service.user = command.user.clone().or(service.user);
    service.working_dir = command.working_dir.clone().or(service.working_dir);
    let identity = runner.one_off(entry, Role::Run, "run")?;
    let mut spec = runner.filling(entry, &identity).spec(service)?;
    // It may be a token, and more people read a backend's objects than its secrets.
    spec.sensitive.extend(command.env.values().cloned());
    let own_ports = entry.service.ports.iter().filter(|_| one_off.service_ports && has_images);
    spec.service.ports = own_ports.chain(&one_off.ports).cloned().collect();
    spec.service.container_name.clone_from(&one_off.name);
    spec.takes_aliases = one_off.use_aliases;
    spec.kept = one_off.keep;
    Ok(spec)
}

async fn find(operator: &dyn Operator, unit: &Identity) -> Result<Option<Unit>> {
    let of_service = operator.observe_services(std::slice::from_ref(&unit.service)).await?;
    let units = match of_service {
        Some(units) => units,
        None => operator.observe().await?,
    };
    Ok(units.into_iter().find(|found| found.identity.name == unit.name))
}

fn is_running(unit: &Unit) -> bool {
    unit.instances.iter().any(|instance| instance.state == State::Running)
}

async fn started(operator: &dyn Operator, identity: &Identity) -> Result<Unit> {
    let mut backoff = UNTIL_IT_RUNS;
    loop {
        match find(operator, identity).await? {
            Some(unit) if is_running(&unit) || unit.has_ended() => return Ok(unit),
            _ => backoff.wait().await,
        }
    }
}

async fn run_hooks(runner: &Runner, entry: &Entry, unit: &Unit) -> Result<()> {
    let operator = &*runner.target(entry)?.operator;
    match steps::run_hooks(runner, entry, &entry.service.post_start, unit).await {
        // Its command may end before they do.
        Err(error) if find(operator, &unit.identity).await?.as_ref().is_some_and(is_running) => {
            Err(error.context("post_start"))
        }
        _ => Ok(()),
    }
}

/// Returns when the one-off must be ended for its caller. True means that it has been told to end, and hasn't.
async fn pass_signals_on(operator: &dyn Operator, spec: &UnitSpec, options: &ExecOptions) -> bool {
    let pass_on = async |signal| {
        // An operator that runs a one-off as no unit of its backend knows it by its identity alone.
        let unit = find(operator, &spec.identity).await.ok().flatten();
        let id = unit.and_then(|unit| unit.instances.into_iter().next()).map(|it| it.id).unwrap_or_default();
        operator.signal(&InstanceRef { unit: spec.identity.clone(), id }, signal).await.is_ok()
    };
    let next_ending = async || loop {
        match options.signals.next().await {
            signal if ENDINGS.contains(&signal) => return signal,
            signal => _ = pass_on(signal).await,
        }
    };
    let was_told = pass_on(next_ending().await).await;
    if was_told {
        let _ = tokio::time::timeout(spec.service.grace_period(), next_ending()).await;
    }
    was_told
}

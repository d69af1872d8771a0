//! Commands in running instances, and one-off units.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::runner::Runner;
use super::site::Site;
use super::tool::{self, UNLIMITED};
use crate::model::Span;
use crate::operator::{Command, Identity, InstanceRef, Io, Operator, Route, UnitSpec};
use crate::plugin::{Ability, Tool};
use crate::revision::entry::Entry;
use crate::{Error, Result};

pub(crate) async fn reach(site: &Site, service: &str, port: Option<u16>) -> Result<Route> {
    let port = match port {
        Some(port) => port,
        None => {
            let first = site.started().await?.entry(service)?.service.container_ports().first().map(|(port, _)| *port);
            first.ok_or_else(|| Error::usage(format!("{service} names no port")).with_hint("give the port"))?
        }
    };
    let (target, instance) = running_instance(site, service, None).await?;
    let target = site.target(&target)?;
    let mut route = target.operator.reach(&instance, port).await?;
    if target.placement.layout.is_host()
        && route.host == "127.0.0.1"
        && !route.relayed
        && let Some(entry) =
            site.repository.current().await?.1.and_then(|revision| revision.entries.get(service).cloned())
    {
        route.host = target.placement.replica_host(&entry.service, Some(port)).to_string();
    }
    Ok(route)
}

/// The running instance with this number from 1, or the first, with its target.
pub(crate) async fn running_instance(site: &Site, service: &str, index: Option<u32>) -> Result<(String, InstanceRef)> {
    let snapshot = site.partial_snapshot().await?;
    let numbered = snapshot.running(service).into_iter().enumerate().map(|(position, (target, instance))| {
        let in_workload = site.target(target).is_ok_and(|target| target.has_workloads());
        (if in_workload { position as u32 } else { instance.unit.replica } + 1, target, instance)
    });
    if let Some((_, target, instance)) =
        numbered.into_iter().find(|(number, ..)| index.is_none_or(|index| index == *number))
    {
        return Ok((target.to_owned(), instance));
    }
    // What another tool has made is in no revision.
    if !snapshot.has_members(service) || !snapshot.lost.is_empty() {
        Error::all(snapshot.lost.get(site.started().await?.entry(service)?.target()).cloned())?;
    }
    Err(not_running(service, index))
}

pub(crate) fn not_running(service: &str, index: Option<u32>) -> Error {
    let which = index.map_or(service.to_owned(), |index| format!("instance {index} of {service}"));
    Error::not_found(format!("{which} is not running"))
        .with_hint("`octoctl status` shows what runs, and `octoctl start` starts it")
}

/// Runs a command in an instance. For an operator of this host that can't, it runs beside the instance.
pub(crate) async fn exec(
    runner: &Runner,
    entry: &Entry,
    instance: &InstanceRef,
    command: &Command,
    mut io: Io,
) -> Result<i32> {
    let target = runner.target(entry)?;
    if target.placement.capabilities.exec || !target.placement.layout.is_host() {
        return target.operator.exec(instance, command, io).await;
    }
    let service = runner.spec(entry, &instance.unit)?.service;
    let (program, args) = command.argv.split_first().ok_or_else(|| Error::config("the command is empty"))?;
    let mut call =
        tool::host_call(runner, Tool::Vault, args.to_vec(), command.timeout.map_or(UNLIMITED, |span| span.0));
    call.env =
        service.variables().chain(command.env.iter().map(|(name, value)| (name.as_str(), value.as_str()))).collect();
    call.dir = call.dir.join(command.working_dir.clone().or(service.working_dir).unwrap_or_default());
    let missing = || Error::failed(format!("there is no executable `{program}`"));
    call.tool = Tool::Executable(call.env.find_program(program, &call.dir).ok_or_else(missing)?);
    let output = runner.site.surroundings.plugins(Ability::RunTools)?.run_tool(&call).await?;
    for (writer, text) in [(&mut io.stdout, output.stdout), (&mut io.stderr, output.stderr)] {
        // A reader that has gone away changes nothing about how the command ended.
        let _ = writer.write_all(text.as_bytes()).await;
        let _ = writer.flush().await;
    }
    Ok(output.status)
}

/// Starts a one-off unit, and leaves it running.
pub(crate) async fn start_unit(runner: &Runner, entry: &Entry, spec: &UnitSpec) -> Result<()> {
    runner.create_volumes(entry, spec)?;
    let spec = &mut spec.clone();
    super::code::bind_copies(&runner.site, entry, spec)?;
    let operator = &runner.target(entry)?.operator;
    match operator.apply(spec).await {
        Err(error) => operator.remove(&spec.identity).await.and(Err(error)),
        started => started,
    }
}

/// Runs a one-off unit to its end, and removes it unless it is to be kept.
pub(crate) async fn run_unit(
    runner: &Runner,
    entry: &Entry,
    spec: &UnitSpec,
    io: Io,
    timeout: Duration,
) -> Result<i32> {
    let target = runner.target(entry)?;
    let operator = &target.operator;
    runner.create_volumes(entry, spec)?;
    let spec = &mut spec.clone();
    super::code::bind_copies(&runner.site, entry, spec)?;
    // An engine's step outlives a cancelled change, so that a migration isn't cut short. The next change waits for it.
    let outlives = spec.kept || spec.identity.role == crate::operator::Role::Step;
    let mut guard = RemoveOnDrop((!outlives).then(|| (operator.clone(), spec.identity.clone())));
    let ran = tokio::time::timeout(timeout, super::streams::guarded(io, |io| operator.run(spec, io))).await;
    let removed = match ran {
        Ok(Ok(_)) if spec.kept => Ok(()),
        _ => operator.remove(&spec.identity).await.and_then(|()| target.remove_files(&spec.identity)),
    };
    guard.0 = None;
    let status = ran.unwrap_or_else(|_| Err(Error::failed(format!("it didn't end within {}", Span(timeout)))))?;
    removed.map(|()| status)
}

/// Removes a one-off unit whose future was dropped.
struct RemoveOnDrop(Option<(Arc<dyn Operator>, Identity)>);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        if let (Some((operator, unit)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { operator.remove(&unit).await });
        }
    }
}

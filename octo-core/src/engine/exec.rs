//! Commands in running instances, and one-off units.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::observer::Snapshot;
use super::revision::Entry;
use super::runner::Runner;
use super::{Deployment, ExecOptions};
use crate::model::Span;
use crate::operator::{Command, Identity, InstanceRef, Io, Operator, Route, State, UnitSpec};
use crate::plugin::Tool;
use crate::{Error, Result};

impl Snapshot {
    /// The running instances of `service` with their targets, those that are being replaced last.
    pub fn running(&self, service: &str) -> Vec<(&str, InstanceRef)> {
        let instances =
            self.members(service).flat_map(|seen| seen.unit.instances.iter().map(move |instance| (seen, instance)));
        let mut running: Vec<_> = instances.filter(|(_, instance)| instance.state == State::Running).collect();
        running.sort_by_key(|(_, instance)| instance.outdated);
        running.into_iter().map(|(seen, instance)| (seen.target.as_str(), seen.unit.refer_to(instance))).collect()
    }
}

impl Deployment {
    /// Runs a command in a running instance, and gives its exit status.
    pub async fn exec(&self, options: &ExecOptions, io: Io) -> Result<i32> {
        self.masked(async {
            let running = self.running_instance(&options.service, options.index);
            let (allowed, running) = futures::join!(self.check_origin(), running);
            let (target, instance) = allowed.and(running)?;
            self.target(&target)?.operator.exec(&instance, &options.command, io).await
        })
        .await
    }

    /// How this host reaches a container port of a running instance. Without `port`, the service's first.
    pub async fn reach(&self, service: &str, port: Option<u16>) -> Result<Route> {
        let port = match port {
            Some(port) => port,
            None => {
                let first =
                    self.started().await?.entry(service)?.service.container_ports().first().map(|(port, _)| *port);
                first.ok_or_else(|| Error::usage(format!("{service} names no port")).with_hint("give the port"))?
            }
        };
        let (target, instance) = self.running_instance(service, None).await?;
        let target = self.target(&target)?;
        let mut route = target.operator.reach(&instance, port).await?;
        if target.placement.layout.is_host()
            && route.host == "127.0.0.1"
            && !route.relayed
            && let Some(entry) = self.current().await?.1.and_then(|revision| revision.entries.get(service).cloned())
        {
            route.host = target.placement.replica_host(&entry.service, Some(port)).to_string();
        }
        Ok(route)
    }

    /// The running instance with this number from 1, or the first, with its target.
    pub(super) async fn running_instance(&self, service: &str, index: Option<u32>) -> Result<(String, InstanceRef)> {
        let snapshot = self.snapshot().await?;
        let numbered = snapshot.running(service).into_iter().enumerate().map(|(position, (target, instance))| {
            let in_workload = self.target(target).is_ok_and(|target| target.has_workloads());
            (if in_workload { position as u32 } else { instance.unit.replica } + 1, target, instance)
        });
        if let Some((_, target, instance)) =
            numbered.into_iter().find(|(number, ..)| index.is_none_or(|index| index == *number))
        {
            return Ok((target.to_owned(), instance));
        }
        self.started().await?.entry(service)?;
        let which = index.map_or(service.to_owned(), |index| format!("instance {index} of {service}"));
        Err(Error::not_found(format!("{which} is not running"))
            .with_hint("`octoctl status` shows what runs, and `octoctl start` starts it"))
    }
}

impl Runner {
    /// Runs a command in an instance. For an operator of this host that can't, it runs beside the instance.
    pub async fn exec(&self, entry: &Entry, instance: &InstanceRef, command: &Command, mut io: Io) -> Result<i32> {
        let target = self.target(entry)?;
        if target.placement.capabilities.exec || !target.placement.layout.is_host() {
            return target.operator.exec(instance, command, io).await;
        }
        let service = self.spec(entry, &instance.unit)?.service;
        let (program, args) = command.argv.split_first().ok_or_else(|| Error::config("the command is empty"))?;
        let mut call =
            self.host_call(Tool::Vault, args.to_vec(), command.timeout.map_or(super::tool::UNLIMITED, |span| span.0));
        call.env = service
            .variables()
            .chain(command.env.iter().map(|(name, value)| (name.as_str(), value.as_str())))
            .collect();
        call.dir = call.dir.join(command.working_dir.clone().or(service.working_dir).unwrap_or_default());
        let missing = || Error::failed(format!("there is no executable `{program}`"));
        call.tool = Tool::Executable(call.env.find_program(program, &call.dir).ok_or_else(missing)?);
        let output = self.deployment.engine().plugins("run a command")?.run_tool(&call).await?;
        for (writer, text) in [(&mut io.stdout, output.stdout), (&mut io.stderr, output.stderr)] {
            // A reader that has gone away changes nothing about how the command ended.
            let _ = writer.write_all(text.as_bytes()).await;
            let _ = writer.flush().await;
        }
        Ok(output.status)
    }

    /// Runs a one-off unit to its end, and removes it.
    pub async fn run_unit(&self, entry: &Entry, spec: &UnitSpec, io: Io, timeout: Duration) -> Result<i32> {
        let target = self.target(entry)?;
        let operator = &target.operator;
        self.create_volumes(entry, spec)?;
        // An engine's step outlives a cancelled change, so that a migration isn't cut short. The next change waits for it.
        let mut litter = Litter(
            (spec.identity.role != crate::operator::Role::Step).then(|| (operator.clone(), spec.identity.clone())),
        );
        let ran = tokio::time::timeout(timeout, operator.run(spec, io)).await;
        let removed = operator.remove(&spec.identity).await.and_then(|()| target.remove_files(&spec.identity));
        litter.0 = None;
        let status = ran.unwrap_or_else(|_| Err(Error::failed(format!("it didn't end within {}", Span(timeout)))))?;
        removed.map(|()| status)
    }
}

/// Removes a one-off unit whose future was dropped.
struct Litter(Option<(Arc<dyn Operator>, Identity)>);

impl Drop for Litter {
    fn drop(&mut self) {
        if let (Some((operator, unit)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { operator.remove(&unit).await });
        }
    }
}

//! One project's view of a backend in memory.

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::process::Holder;
use super::shell::Pause;
use super::world::{Project, is_doomed};
use super::{Call, Fault, Memory, Verb};
use crate::event::Reporter;
use crate::model::Volume;
use crate::operator::{
    Capabilities, Command, Identity, InstanceRef, Io, Layout, LogOptions, LogStream, Operator, Prepare, PrepareMode,
    Prepared, Removal, State, Unit, UnitSpec,
};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct InMemory {
    pub backend: Memory,
    pub project: String,
}

impl InMemory {
    fn with<T>(&self, act: impl FnOnce(&mut Project) -> Result<T>) -> Result<T> {
        let mut world = self.backend.world();
        if world.unavailable {
            return Err(Error::unavailable("the backend in memory can't be reached"));
        }
        let project = world.projects.entry(self.project.clone()).or_default();
        project.disk.shared = self.backend.layout.as_ref().is_none_or(Layout::is_host);
        act(project)
    }

    /// Records a writing call and carries it out, with the fault that is due.
    async fn write(&self, verb: Verb, service: &str, unit: &str, act: impl FnOnce(&mut Project)) -> Result<()> {
        tokio::task::yield_now().await;
        self.with(|_| Ok(()))?;
        let call = Call { verb, project: self.project.clone(), service: service.into(), unit: unit.into() };
        let fault = self.backend.change(|world| {
            world.calls.push(call.clone());
            let fault = world.fault.take_if(|(before, _)| *before == 0).map(|(_, fault)| fault);
            world.fault.iter_mut().for_each(|(before, _)| *before -= 1);
            world.fault_reached |= fault.is_some();
            if !matches!(fault, Some(Fault::Fail | Fault::Hang)) {
                act(world.projects.entry(self.project.clone()).or_default());
            }
            fault
        });
        match fault {
            None => Ok(()),
            Some(Fault::Fail | Fault::FailAfter) => Err(Error::failed(format!("`{call}` failed, as the test asked"))),
            Some(Fault::Hang | Fault::HangAfter) => std::future::pending().await,
        }
    }

    async fn run_command(&self, instance: &InstanceRef, command: &Command, mut io: Io) -> Result<i32> {
        let (spec, mut script) = self.with(|project| match project.process(instance)?.0 {
            process if process.instance.state == State::Running => {
                Ok((process.spec.clone(), process.script_of(command)))
            }
            _ => Err(Error::failed(format!("{} is not running", instance.id))),
        })?;
        if is_doomed(&self.backend.world().doomed, &spec) {
            let _ = io.stderr.write_all(b"failed, as the test asked\n").await;
            return Ok(1);
        }
        let mut input = String::new();
        if let Some(stdin) = &mut io.stdin {
            let _ = stdin.read_to_string(&mut input).await;
        }
        loop {
            let (pause, printed) = self.with(|project| {
                let (process, disk) = project.process(instance)?;
                let mut view = process.view(disk);
                view.stdin.clone_from(&input);
                Ok((script.resume(&mut view), view.printed))
            })?;
            for (line, to_stderr) in printed {
                let output = if to_stderr { &mut io.stderr } else { &mut io.stdout };
                let _ = output.write_all(format!("{line}\n").as_bytes()).await;
            }
            match pause {
                Pause::Sleeps(length) => tokio::time::sleep(length).await,
                Pause::Exits(status) => return Ok(status),
                Pause::Serves => return Ok(0),
            }
        }
    }
}

#[async_trait]
impl Operator for InMemory {
    fn capabilities(&self) -> Capabilities {
        self.backend.capabilities.clone()
    }

    fn layout(&self) -> Option<Layout> {
        self.backend.layout.clone()
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        tokio::task::yield_now().await;
        let granularity = self.backend.capabilities.granularity;
        self.with(|project| Ok(project.units.values().map(|unit| unit.observe(granularity)).collect()))
    }

    async fn prepare(&self, request: &Prepare, _: &Reporter) -> Result<Prepared> {
        let Some(image) = request.service.image.as_ref().filter(|_| self.backend.capabilities.images) else {
            return Ok(Prepared::default());
        };
        if request.mode != PrepareMode::Look {
            self.write(Verb::Prepare, &request.name, "", |_| {}).await?;
        }
        if image.contains("missing") {
            return Err(Error::not_found(format!("there is no image {image}")));
        }
        Ok(Prepared { image_id: Some(format!("sha256:{}", crate::text::sha256(image))), ..Prepared::default() })
    }

    async fn begin(&self, _: &[UnitSpec]) -> Result<()> {
        self.write(Verb::Begin, "", "", |_| {}).await
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        let apply = |project: &mut Project| project.apply(unit, &self.backend.capabilities);
        self.write(Verb::Apply, &unit.identity.service, &unit.identity.name, apply).await
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        let granularity = self.backend.capabilities.granularity;
        self.write(Verb::Stop, &unit.service, &unit.name, |project| project.stop(&unit.name, granularity)).await
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        let remove = |project: &mut Project| {
            project.stop(&unit.name, self.backend.capabilities.granularity);
            project.units.remove(&unit.name);
        };
        self.write(Verb::Remove, &unit.service, &unit.name, remove).await
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        self.with(|project| Ok(project.disk.volumes.iter().filter(|_| !project.disk.shared).cloned().collect()))
    }

    async fn lacks_volume(&self, key: &str, _: &Volume) -> Result<bool> {
        self.with(|project| Ok(!project.disk.volumes.contains(key)))
    }

    async fn remove_volume(&self, key: &str, _: &Volume) -> Result<Removal> {
        self.with(|project| {
            project.disk.files.retain(|(holder, _), _| *holder != Holder::Volume(key.to_owned()));
            Ok(if project.disk.volumes.remove(key) { Removal::Deleted } else { Removal::Absent })
        })
    }

    async fn teardown(&self, volumes: bool) -> Result<()> {
        let clear = |project: &mut Project| {
            project.disk.files.retain(|(holder, _), _| !volumes && !matches!(holder, Holder::Instance(_)));
            project.disk.volumes.retain(|_| !volumes);
        };
        self.write(Verb::Teardown, "", "", clear).await
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        let length = self.with(|project| Ok(project.process(instance)?.0.log.len()))?;
        let first = options.tail.map_or(0, |tail| length.saturating_sub(tail));
        let reader = (self.clone(), instance.clone(), options.clone(), self.backend.changes.subscribe(), first);
        let lines = stream::unfold(reader, |(operator, instance, options, mut changes, mut next)| async move {
            loop {
                let read = operator.with(|project| {
                    let process = project.process(&instance)?.0;
                    Ok((process.log.get(next).cloned(), process.instance.state.has_ended()))
                });
                match read.ok()? {
                    (Some(line), _) if Some(line.time) < options.since => next += 1,
                    (Some(line), _) => return Some((Ok(line), (operator, instance, options, changes, next + 1))),
                    (None, false) if options.follow => operator.backend.next_change(&mut changes).await,
                    (None, _) => return None,
                }
            }
        });
        Ok(lines.boxed())
    }

    async fn exec(&self, instance: &InstanceRef, command: &Command, io: Io) -> Result<i32> {
        let running = self.run_command(instance, command, io);
        let Some(limit) = command.timeout else { return running.await };
        let late = |_| Error::failed(format!("the command didn't end within {limit}"));
        tokio::time::timeout(limit.0, running).await.map_err(late)?
    }

    async fn watch(&self) -> Result<BoxStream<'static, ()>> {
        self.with(|_| Ok(()))?;
        let watcher = (self.backend.clone(), self.backend.changes.subscribe());
        let wakeups = stream::unfold(watcher, |(backend, mut changes)| async move {
            backend.next_change(&mut changes).await;
            let lost = backend.world().unavailable;
            (!lost).then_some(((), (backend, changes)))
        });
        Ok(wakeups.boxed())
    }
}

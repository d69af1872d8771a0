//! Instances one by one, in the words of a container engine, and what can be done to one without changing the goal.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use nix::libc::SIGKILL;

use super::command_lines::CommandLines;
use super::{ContainerFilter, Deployment, ExecOptions, Related, StopOptions, dry_run, origin, status};
use crate::code::Kept;
use crate::drive::{effects, exec};
use crate::event::{Resource, Verb};
use crate::operator::{
    CommitOptions, Container, ContainerEvent, ContainerState, Containers, Health, Instance, InstanceRef, Io, Operator,
    ProcessTable, State, Streams, Usage, VolumeSummary, Writer,
};
use crate::revision::{Revision, unknown_service};
use crate::{Error, Result, Timestamp};

impl Deployment {
    /// The instances that `filter` means, running or not, by name. Those that Docker Compose has made count too.
    pub async fn containers(&self, filter: &ContainerFilter) -> Result<Vec<Container>> {
        self.hosted(async {
            let mut found = list(self).await?;
            let active = self.active_services();
            let is_known = |name: &String| {
                active.as_ref().is_none_or(|active| active.contains_key(name))
                    || found.iter().any(|it| it.service == *name)
            };
            if let Some(name) = filter.services.iter().find(|name| !is_known(name)) {
                return Err(unknown_service(name, active.iter().flat_map(|active| active.keys())));
            }
            let is_meant = |service: &String| match filter.services.is_empty() {
                true => filter.orphans || active.as_ref().is_none_or(|active| active.contains_key(service)),
                false => filter.services.contains(service),
            };
            found.retain(|it| is_meant(&it.service) && (filter.one_offs || !it.one_off));
            found.retain(|it| filter.index.is_none_or(|index| index == it.number && !it.one_off));
            found.sort_by(|one, other| one.name.cmp(&other.name));
            if found.iter().any(|it| it.may_hold_secrets) {
                let lines = CommandLines::of(self.site()).await;
                found.iter_mut().for_each(|it| it.command = lines.shown(&it.command));
            }
            Ok(found)
        })
        .await
    }

    /// The instance of `service` that has this number from 1. Without one, the first that runs, or else the first.
    pub async fn container(&self, service: &str, index: Option<u32>) -> Result<Container> {
        self.hosted(async {
            let filter = ContainerFilter { services: vec![service.to_owned()], index, ..ContainerFilter::default() };
            let first = self.containers(&filter).await?.into_iter().min_by_key(|it| (!it.state.is_live(), it.number));
            first.ok_or_else(|| exec::not_running(service, index))
        })
        .await
    }

    /// Sends the signal of this number to an instance's main process. The goal stays, so one that ends has crashed.
    pub async fn signal(&self, container: &Container, signal: i32) -> Result<()> {
        self.hosted(async {
            let operator = self.operator_of(container).await?;
            self.effect(container, Verb::Kill, operator.signal(&container.instance, signal)).await
        })
        .await
    }

    /// As [`Deployment::signal`], but SIGKILL stops the services of `containers`, so that nothing starts them again.
    pub async fn kill(&self, containers: &[Container], signal: i32) -> Result<()> {
        self.hosted(async {
            let (stopped, signalled): (Vec<_>, Vec<_>) =
                containers.iter().partition(|it| signal == SIGKILL && !it.one_off);
            try_join_all(Vec::from_iter(signalled.into_iter().map(|container| self.signal(container, signal)))).await?;
            let services = Vec::from_iter(BTreeSet::from_iter(stopped.into_iter().map(|it| it.service.clone())));
            if !services.is_empty() {
                self.stop(&StopOptions { services, force: true, ..StopOptions::default() }).await?;
            }
            Ok(())
        })
        .await
    }

    /// Freezes an instance, or lets it go on. The next start or repair does the latter too.
    pub async fn set_paused(&self, container: &Container, is_paused: bool) -> Result<()> {
        self.hosted(async {
            let operator = self.operator_of(container).await?;
            let verb = if is_paused { Verb::Pause } else { Verb::Unpause };
            self.effect(container, verb, operator.set_paused(&container.instance, is_paused)).await
        })
        .await
    }

    /// What [`Deployment::attach`] would find.
    pub async fn streams(&self, container: &Container) -> Result<Streams> {
        self.hosted(async { self.operator_of(container).await?.streams(&container.instance).await }).await
    }

    /// Joins `io` to an instance's main process, and gives its exit status. `None` means that it runs on.
    pub async fn attach(&self, container: &Container, io: Io, detach_keys: Option<&str>) -> Result<Option<i32>> {
        self.hosted(async {
            dry_run::refuse(self.site(), "attaching")?;
            self.operator_of(container).await?.attach(&container.instance, io, detach_keys).await
        })
        .await
    }

    /// What a running container uses now. Of a process or pod only [a view](Deployment::watch_view) tells a part.
    pub async fn usage(&self, container: &Container) -> Result<Usage> {
        self.hosted(async {
            engine_of(self, &container.target, "tell all that an instance uses")?;
            self.site().target(&container.target)?.operator.usage(&container.instance).await
        })
        .await
    }

    /// The processes of a running container.
    pub async fn top(&self, container: &Container) -> Result<ProcessTable> {
        self.hosted(async {
            let engine = engine_of(self, &container.target, "list an instance's processes")?;
            let mut table = engine.top(&container.instance.id).await?;
            if container.may_hold_secrets || container.foreign {
                let lines = CommandLines::of(self.site()).await;
                table.rows.iter_mut().flatten().for_each(|cell| *cell = lines.shown(cell));
            }
            Ok(table)
        })
        .await
    }

    /// As [`Deployment::exec`], without waiting for the command.
    pub async fn spawn(&self, options: &ExecOptions) -> Result<()> {
        self.hosted(async {
            dry_run::refuse(self.site(), "a command in an instance")?;
            let (target, instance) = to_exec_in(self, options).await?;
            engine_of(self, &target, "leave a command running in an instance")?
                .spawn(&instance.id, &options.command)
                .await
        })
        .await
    }

    /// Writes a container's file system as a tar archive. One that was given secrets is refused.
    pub async fn export(&self, container: &Container, to: Writer) -> Result<()> {
        self.hosted(async {
            dry_run::refuse(self.site(), "an export")?;
            self.refuse_holder_of_secrets(container, "export").await?;
            origin::check_origin_of(self, container.origin.as_ref()).await?;
            engine_of(self, &container.target, "export an instance")?.export(&container.instance.id, to).await
        })
        .await
    }

    /// Makes an image of a container, and gives its id. One that was given secrets is refused.
    pub async fn commit(&self, container: &Container, options: &CommitOptions) -> Result<String> {
        self.hosted(async {
            dry_run::refuse(self.site(), "a commit")?;
            self.refuse_holder_of_secrets(container, "commit").await?;
            origin::check_origin_of(self, container.origin.as_ref()).await?;
            engine_of(self, &container.target, "make an image of an instance")?
                .commit(&container.instance.id, options)
                .await
        })
        .await
    }

    /// What the container engine tells of the containers of `services`, or of all.
    pub async fn container_events(
        &self,
        services: &[String],
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<BoxStream<'static, Result<ContainerEvent>>> {
        self.hosted(async {
            self.select(services, Related::None).await?;
            let services = services.to_vec();
            let engine = engine_of(self, "", "tell a container engine's events");
            let events = engine
                .map_err(|error| error.with_hint("`octoctl events` works on any operator"))?
                .events(since, until)
                .await?;
            let is_meant = move |event: &ContainerEvent| services.is_empty() || services.contains(&event.service);
            let deployment = self.clone();
            let shown = move |mut event: ContainerEvent| {
                let deployment = deployment.clone();
                async move {
                    // That of a command names it, and the secrets may have changed since the last one.
                    if event.may_hold_secrets && event.action.contains(' ') {
                        event.action = CommandLines::of(deployment.site()).await.shown(&event.action);
                    }
                    Ok(event)
                }
            };
            let meant = events.try_filter(move |event| std::future::ready(is_meant(event)));
            Ok(self.hosted_stream(|| meant.and_then(shown).boxed()))
        })
        .await
    }

    /// The project's named volumes at a container engine; with `services`, those that their containers mount.
    pub async fn volumes(&self, services: &[String]) -> Result<Vec<VolumeSummary>> {
        self.hosted(async {
            let mut volumes = engine_of(self, "", "list volumes")?.volumes().await?;
            if !services.is_empty() {
                let users =
                    self.containers(&ContainerFilter { services: services.to_vec(), ..Default::default() }).await?;
                volumes.retain(|volume| users.iter().any(|user| user.volumes.contains(&volume.name)));
            }
            volumes.sort_by(|one, other| one.name.cmp(&other.name));
            Ok(volumes)
        })
        .await
    }

    /// Secrets are copied into a container, so they would be in what docker's `command` makes of it.
    async fn refuse_holder_of_secrets(&self, container: &Container, command: &str) -> Result<()> {
        if !container.may_hold_secrets && !container.foreign {
            return Ok(());
        }
        let repository = &self.site().repository;
        let history = repository.kept_revisions(&repository.state().await?).await?;
        let mut versions = history.iter().filter_map(|revision| revision.entries.get(&container.service));
        let is_free = match container.foreign {
            // Nothing tells its version. A service that we have never deployed is that tool's alone.
            true => versions.all(|it| it.secrets.is_empty()),
            false => versions
                .find(|it| it.hashes.contains(&container.instance.unit.hash))
                .is_some_and(|it| it.secrets.is_empty()),
        };
        if is_free {
            return Ok(());
        }
        Err(Error::usage(format!("{} may hold secrets, and they would be in the result", container.name))
            .with_hint(format!("if you want that, use `docker {command}`")))
    }

    /// The container's operator, if the caller may touch it.
    pub(super) async fn operator_of(&self, container: &Container) -> Result<&Arc<dyn Operator>> {
        origin::check_origin_of(self, container.origin.as_ref()).await?;
        Ok(&self.site().target(&container.target)?.operator)
    }

    async fn effect(&self, container: &Container, verb: Verb, work: impl Future<Output = Result<()>>) -> Result<()> {
        let site = self.site();
        let unless_dry = async { if site.surroundings.is_dry_run { Ok(()) } else { work.await } };
        site.reporter.effect(Resource::Container, &container.name, verb, unless_dry).await
    }
}

/// The container engine of a target. `work` is what it is needed for.
pub(super) fn engine_of(deployment: &Deployment, target: &str, work: &str) -> Result<Arc<dyn Containers>> {
    let target = deployment.site().target(target)?;
    target
        .operator
        .containers()
        .ok_or_else(|| Error::unsupported(format!("{} can't {work}", target.placement.names[0])))
}

/// Every instance of the project.
pub(super) async fn list(deployment: &Deployment) -> Result<Vec<Container>> {
    let mut found = vec![];
    let mut has_others = false;
    for (name, target) in deployment.site().targets.iter() {
        match target.operator.containers() {
            Some(engine) => {
                found.extend(engine.list().await?.into_iter().map(|it| Container { target: name.clone(), ..it }))
            }
            None => has_others = true,
        }
    }
    if has_others {
        found.extend(of_units(deployment).await?);
    }
    Ok(found)
}

/// The services of `revision` whose containers all bind the user's own files, and no copy of them.
pub(super) async fn with_live_binds(deployment: &Deployment, revision: &Revision) -> Result<BTreeSet<String>> {
    let mut services = BTreeSet::new();
    for (name, target) in deployment.site().targets.iter() {
        let binding =
            Vec::from_iter(revision.entries.values().filter(|it| it.target() == name && !it.bound().is_empty()));
        let Some(engine) = target.operator.containers().filter(|_| !binding.is_empty()) else { continue };
        let listed = engine.list().await?;
        for entry in binding {
            let binds = |it: &Container, kept: &Kept| it.binds.iter().any(|source| Path::new(source) == kept.path);
            let mut own = listed.iter().filter(|it| it.service == entry.name && !it.one_off).peekable();
            if own.peek().is_some() && own.all(|it| entry.bound().iter().all(|kept| binds(it, kept))) {
                services.insert(entry.name.clone());
            }
        }
    }
    Ok(services)
}

/// The instances on targets that are no container engine.
async fn of_units(deployment: &Deployment) -> Result<Vec<Container>> {
    let site = deployment.site();
    let snapshot = site.snapshot().await?;
    let status = status::status_in(deployment, &snapshot).await?;
    let mut found: Vec<Container> = vec![];
    for seen in snapshot.units() {
        let target = site.target(&seen.target)?;
        let identity = &seen.unit.identity;
        let service = status.services.iter().find(|service| service.name == identity.service);
        if target.operator.containers().is_some() {
            continue;
        }
        // A stopped workload has no instance, and must still be there to start or remove.
        let is_bare = seen.unit.instances.is_empty() && seen.was_stopped() && identity.role.is_member();
        let stand_in = is_bare.then(|| Instance::new(&identity.name, State::Stopped));
        for (position, instance) in seen.unit.instances.iter().chain(&stand_in).enumerate() {
            let told = service.iter().flat_map(|service| &service.instances).find(|told| told.id == instance.id);
            // It was replaced, and lingers until its change is good.
            if identity.role.is_member() && told.is_none() && !is_bare {
                continue;
            }
            let state = match instance.state {
                State::Pending | State::Starting | State::Unknown => ContainerState::Created,
                State::Running | State::Stopping => ContainerState::Running,
                State::Backoff => ContainerState::Restarting,
                State::Stopped | State::Completed | State::Failed => ContainerState::Exited,
            };
            let health = told.filter(|_| state == ContainerState::Running).map_or(Health::None, |told| told.health);
            let mut ports = told.map(|told| told.ports.clone()).unwrap_or_default();
            if ports.is_empty() && told.is_some() && state == ContainerState::Running {
                ports.extend(service.iter().flat_map(|service| service.ports.clone()));
            }
            let exit_code = instance.exit_code.filter(|_| state == ContainerState::Exited);
            found.push(Container {
                instance: seen.unit.refer_to(instance),
                target: seen.target.clone(),
                name: effects::instance_name(site, seen, instance),
                project: site.project.clone(),
                service: identity.service.clone(),
                number: if target.has_workloads() { position as u32 } else { identity.replica } + 1,
                one_off: !identity.role.is_member(),
                origin: seen.unit.origin.clone(),
                image: service.and_then(|service| service.runs.clone()).unwrap_or_default(),
                created: instance.started,
                status: describe(state, health, exit_code),
                state,
                health,
                exit_code,
                ports,
                ..Container::default()
            });
        }
    }
    Ok(found)
}

fn describe(state: ContainerState, health: Health, exit_code: Option<i32>) -> String {
    match (state, health, exit_code) {
        (ContainerState::Running, Health::None | Health::Unknown, _) => "Up".to_owned(),
        (ContainerState::Running, Health::Starting, _) => "Up (health: starting)".to_owned(),
        (ContainerState::Running, health, _) => format!("Up ({health})"),
        (ContainerState::Restarting, ..) => "Restarting".to_owned(),
        (ContainerState::Exited, _, Some(code)) => format!("Exited ({code})"),
        (ContainerState::Exited, _, None) => "Exited".to_owned(),
        _ => "Created".to_owned(),
    }
}

/// The running instance that `options` mean, and its target, if the caller may touch it.
pub(super) async fn to_exec_in(deployment: &Deployment, options: &ExecOptions) -> Result<(String, InstanceRef)> {
    let site = deployment.site();
    // One listing tells it all, and neither the history nor an inspection is needed.
    if let Some(engine) = site.target("")?.operator.containers().filter(|_| site.targets.len() == 1) {
        let is_meant = |it: &Container| {
            let is_running = matches!(it.state, ContainerState::Running | ContainerState::Paused);
            it.service == options.service
                && is_running
                && !it.one_off
                && options.index.is_none_or(|index| index == it.number)
        };
        if let Some(found) = engine.list().await?.into_iter().filter(is_meant).min_by_key(|it| it.number) {
            origin::check_origin_of(deployment, found.origin.as_ref()).await?;
            return Ok((String::new(), found.instance));
        }
    }
    let running = exec::running_instance(site, &options.service, options.index);
    let (allowed, running) = futures::join!(deployment.check_origin(), running);
    allowed.and(running)
}

/// Removes those one-offs of another tool that `is_meant` accepts. They are no units.
pub(super) async fn remove_foreign_one_offs(
    deployment: &Deployment,
    is_meant: impl Fn(&Container) -> bool,
) -> Result<()> {
    for engine in deployment.site().targets.values().filter_map(|target| target.operator.containers()) {
        for container in engine.list().await? {
            if container.one_off && container.foreign && is_meant(&container) {
                deployment.effect(&container, Verb::Remove, engine.remove_one_off(&container.instance.id)).await?;
            }
        }
    }
    Ok(())
}

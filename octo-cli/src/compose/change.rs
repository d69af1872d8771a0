//! `start`, `stop`, `restart`, `kill`, `pause`, `unpause`, `rm`, `down` and `wait`.

use std::io::IsTerminal;

use futures::TryStreamExt;
use futures::future::try_join_all;
use octo_core::engine::{ApplyOptions, DownOptions, Kept, Related, StopOptions};
use octo_core::operator::ContainerState;
use octo_core::{Deployment, Error, Result};

use super::args::{Down, Grace, Kill, Restart, Rm, Rmi, Services, Start, Stop, Wait};
use super::{Compose, only, services_of};
use crate::commands::{exit_status, why_kept};

impl Compose<'_> {
    pub(super) async fn start(&self, start: &Start) -> Result<()> {
        let named = &start.services.names;
        let deployment = self.attach(named).await?;
        let services = deployment.select(named, Related::Dependencies).await?.unwrap_or_default();
        let mut options = start.readiness.narrow(ApplyOptions::as_compose());
        options.services = services_of(&deployment.containers(&only(&services)).await?);
        if options.services.is_empty() {
            let which = named.first().or(services.first()).map_or(deployment.project(), String::as_str);
            return Err(Error::not_found(format!("{which} has no container to start")).with_hint("`up` creates it"));
        }
        options.cancel = self.session.cancel()?;
        deployment.start(&options).await.map(drop)
    }

    pub(super) async fn stop(&self, stop: &Stop) -> Result<()> {
        let (deployment, containers) = self.containers(&stop.services.names).await?;
        let mut options = StopOptions::default();
        options.services = services_of(&containers);
        options.grace = stop.grace.time;
        // To the library no service would mean all.
        if !options.services.is_empty() {
            self.session.interruptible(deployment.stop(&options)).await?;
        }
        Ok(())
    }

    pub(super) async fn restart(&self, restart: &Restart) -> Result<()> {
        let (deployment, containers) = self.containers(&restart.stop.services.names).await?;
        let mut options = StopOptions::default();
        options.services = services_of(&containers);
        options.grace = restart.stop.grace.time;
        options.no_deps = restart.no_deps;
        options.detach = true;
        options.in_place = true;
        if !options.services.is_empty() {
            self.session.interruptible(deployment.restart(&options)).await?;
        }
        Ok(())
    }

    pub(super) async fn kill(&self, kill: &Kill) -> Result<()> {
        let deployment = self.attach(&kill.services.names).await?;
        let mut filter = only(&kill.services.names);
        filter.orphans = kill.remove_orphans;
        filter.one_offs = true;
        let mut containers = deployment.containers(&filter).await?;
        containers.retain(|container| container.state.is_live());
        if containers.is_empty() {
            self.console.note("No container to kill");
        }
        self.session.interruptible(deployment.kill(&containers, kill.signal)).await
    }

    pub(super) async fn set_paused(&self, services: &[String], is_paused: bool) -> Result<()> {
        let (deployment, containers) = self.containers(services).await?;
        let before = if is_paused { ContainerState::Running } else { ContainerState::Paused };
        let due = containers.iter().filter(|container| container.state == before);
        try_join_all(due.map(|container| deployment.set_paused(container, is_paused))).await.map(drop)
    }

    pub(super) async fn remove(&self, rm: &Rm) -> Result<()> {
        let services = &rm.services.names;
        if rm.stop {
            self.stop(&Stop { services: Services { names: services.clone() }, grace: Grace { time: None } }).await?;
        }
        let (deployment, mut containers) = self.containers(services).await?;
        containers.retain(|container| !container.state.is_live() || (rm.stop && self.is_dry_run));
        if containers.is_empty() {
            self.console.note("No stopped containers");
            return Ok(());
        }
        let names = Vec::from_iter(containers.iter().map(|container| container.name.as_str()));
        self.console.document(&format!("Going to remove {}", names.join(", ")))?;
        if !rm.force && !self.is_sure().await? {
            return Ok(());
        }
        self.session.interruptible(deployment.remove_ended(&containers, rm.volumes)).await
    }

    /// The answer may come from a pipe, as in `yes | docker compose rm`.
    async fn is_sure(&self) -> Result<bool> {
        self.console.write("Are you sure? [yN] ")?;
        let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await.map_err(Error::failed)?;
        if !std::io::stdin().is_terminal() {
            self.console.line("")?;
        }
        Ok(answer.and_then(Result::ok).is_some_and(|answer| crate::console::style::is_yes(&answer)))
    }

    pub(super) async fn down(&self, down: &Down) -> Result<()> {
        let named = &down.stop.services.names;
        // Before anything goes, since only the files tell which images are meant.
        let project = match down.rmi {
            Some(_) => Some(self.session.load(named).await?),
            None => None,
        };
        let deployment = self.attach(named).await?;
        let services = deployment.select(named, Related::None).await?;
        let mut options = DownOptions::default();
        options.is_exact = services.is_some();
        options.services = services.unwrap_or_default();
        options.volumes = down.volumes;
        options.remove_orphans = down.remove_orphans;
        options.abandon_anonymous_volumes = true;
        options.grace = down.stop.grace.time;
        let report = self.session.take_down(&deployment, &options).await?;
        for (volume, kept) in
            report.kept_volumes.iter().filter(|(_, kept)| !matches!(kept, Kept::External | Kept::Ownerless))
        {
            self.console.note(&format!("Kept the volume {volume}: {}.", why_kept(kept)));
        }
        let Some(project) = project else { return Ok(()) };
        let services = if named.is_empty() { &options.services } else { named };
        project.remove_images(services, down.rmi == Some(Rmi::Local)).await
    }

    pub(super) async fn remove_orphans(&self, deployment: &Deployment) -> Result<()> {
        let mut options = DownOptions::default();
        options.is_exact = true;
        options.remove_orphans = true;
        options.abandon_anonymous_volumes = true;
        deployment.take_down(&options).await.map(drop)
    }

    pub(super) async fn wait(&self, wait: &Wait) -> Result<u8> {
        let (deployment, mut running) = self.containers(&wait.services).await?;
        running.retain(|container| container.state.is_live());
        if running.is_empty() {
            return Err(Error::not_found(format!("no container of {} runs", wait.services.join(", "))));
        }
        let mut exits = deployment.exits(&wait.services);
        let mut status = None;
        while !running.is_empty()
            && let Some(exit) = exits.try_next().await?
        {
            if running.extract_if(.., |container| container.instance.id == exit.id).count() > 0 {
                self.console.line(format!("container \"{}\" exited with status code {}", exit.id, exit.status))?;
                status = Some(exit_status(exit.status));
            }
        }
        if wait.down_project {
            let stop = Stop { services: Services::default(), grace: Grace { time: None } };
            self.down(&Down { stop, remove_orphans: true, rmi: None, volumes: false }).await?;
        }
        status.ok_or_else(|| Error::failed("the containers were removed, so their status is not known"))
    }
}

//! `up`, `create`, `scale`, `run` and `exec`.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use octo_core::config::{parse_ports, read_env_files};
use octo_core::engine::{ApplyOptions, Cancel, Exit, ImageOptions};
use octo_core::operator::{BuildPolicy, LogOptions, PrepareMode};
use octo_core::{Error, ErrorKind, Project, Result, Timestamp};

use super::args::{Create, Exec, Readiness, Run, Scale, Sources, Up};
use super::output::short_name;
use super::{Compose, index, only};
use crate::commands::{Tail, exit_status, requests_to_stop, stop_services};
use crate::signals;

impl Readiness {
    pub fn narrow(self, mut options: ApplyOptions) -> ApplyOptions {
        options.detach = !self.wait;
        options.timeout =
            self.wait_timeout.filter(|seconds| *seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
        options
    }
}

impl Create {
    fn options(&self) -> ApplyOptions {
        let mut options = ApplyOptions::as_compose();
        options.services.clone_from(&self.services.names);
        options.force = self.force_recreate;
        options.no_recreate = self.no_recreate;
        options.remove_orphans = self.sources.remove_orphans;
        options.scale = self.scale.iter().cloned().collect();
        options
    }
}

impl Up {
    fn options(&self) -> ApplyOptions {
        let mut options = self.readiness.narrow(self.create.options());
        options.no_deps = self.no_deps;
        options.no_start = self.no_start;
        options.force_dependencies = self.always_recreate_deps;
        options.renew_anonymous_volumes = self.renew_anon_volumes;
        options.grace = self.grace.time;
        options
    }

    fn aborts(&self) -> bool {
        self.abort_on_container_exit || self.abort_on_container_failure || self.exit_code_from.is_some()
    }

    fn is_aborted_by(&self, exit: &Exit) -> bool {
        // Others wait for a job to complete, so that is no reason to stop them.
        let is_expected = exit.status == 0 && (self.abort_on_container_failure || exit.is_job);
        self.aborts() && (!is_expected || self.exit_code_from.as_ref() == Some(&exit.service))
    }
}

impl Compose<'_> {
    /// The project, with the images built that `request` needs, if that was asked for.
    async fn project(&self, sources: &Sources, builds: BuildPolicy, request: &ApplyOptions) -> Result<Project> {
        let mut images = ImageOptions::default();
        images.builds = builds;
        images.pull_policy = sources.pull.clone().filter(|policy| policy != "policy");
        let project = self.session.load(&request.services).await?.with_images(images);
        if sources.build {
            project.prepare(&Vec::from_iter(project.covered_by(request)), PrepareMode::Build).await?;
        }
        Ok(project)
    }

    async fn project_to_create(&self, create: &Create, request: &ApplyOptions) -> Result<Project> {
        self.project(&create.sources, if create.no_build { BuildPolicy::Never } else { BuildPolicy::Missing }, request)
            .await
    }

    async fn apply(&self, project: &Project, mut options: ApplyOptions) -> Result<()> {
        options.cancel = self.session.cancel()?;
        project.apply(&options).await.map(drop)
    }

    pub(super) async fn create(&self, create: &Create) -> Result<()> {
        let mut options = create.options();
        options.no_start = true;
        self.apply(&self.project_to_create(create, &options).await?, options).await
    }

    pub(super) async fn scale(&self, scale: &Scale) -> Result<()> {
        let mut options = ApplyOptions::as_compose();
        options.services = scale.counts.iter().map(|(service, _)| service.clone()).collect();
        options.scale = scale.counts.iter().cloned().collect();
        options.no_deps = scale.no_deps;
        let mut images = ImageOptions::default();
        images.builds = BuildPolicy::Missing;
        self.apply(&self.session.load(&options.services).await?.with_images(images), options).await
    }

    pub(super) async fn up(&self, up: &Up) -> Result<u8> {
        let is_detached = up.detach || up.readiness.wait;
        if is_detached && (up.aborts() || up.attach_dependencies || !up.attach.is_empty()) {
            return Err(Error::usage(
                "with `--detach` or `--wait` nothing is attached, so no container's exit is seen",
            )
            .with_hint("leave out `--abort-on-…`, `--exit-code-from` and `--attach…`"));
        }
        if up.watch && (is_detached || up.no_start || up.aborts() || self.is_dry_run) {
            return Err(Error::usage("`--watch` stays until it is interrupted, and replaces containers meanwhile")
                .with_hint(
                    "leave out `--detach`, `--wait`, `--no-start`, `--abort-on-…`, `--exit-code-from` and `--dry-run`",
                ));
        }
        let options = up.options();
        let project = self.project_to_create(&up.create, &options).await?;
        if is_detached || up.no_start || self.is_dry_run {
            return self.apply(&project, options).await.map(|()| 0);
        }
        self.stay(&project, up, options).await
    }

    /// Applies the files, and shows the services' output until they have ended or are to be stopped.
    async fn stay(&self, project: &Project, up: &Up, mut options: ApplyOptions) -> Result<u8> {
        let deployment = project.deployment();
        let covered = project.covered_by(&options);
        if let Some(name) = up.attach.iter().chain(&up.exit_code_from).find(|name| !covered.contains(*name)) {
            project.stack().service(name)?;
            return Err(Error::usage(format!("{name} is not among the services that this starts")));
        }
        up.exit_code_from.iter().try_for_each(|name| project.check_may_end(name))?;
        let named = &up.create.services.names;
        let mut own: BTreeSet<String> =
            if named.is_empty() { covered.clone() } else { named.iter().cloned().collect() };
        let is_shown = |name: &&String| match up.attach.is_empty() {
            true => {
                (own.contains(*name) || up.attach_dependencies) && project.stack().services[*name].attach != Some(false)
            }
            false => up.attach.contains(name),
        };
        let shown =
            Vec::from_iter(covered.iter().filter(is_shown).filter(|name| !up.no_attach.contains(name)).cloned());
        own.extend(up.exit_code_from.clone());
        let watched = Vec::from_iter(own.iter().chain(shown.iter().filter(|name| !own.contains(*name))).cloned());

        self.console.plain();
        let (stop, hurry) = requests_to_stop(self.console.clone())?;
        options.cancel = stop.clone();
        let mut printer = self.printer(deployment, up.lines, up.timestamps);
        printer.width = shown.iter().map(|name| name.len() + "-1 ".len()).max().unwrap_or(0);
        let mut since = LogOptions::default();
        since.since = Some(Timestamp::now());
        let mut tail =
            Tail::new(deployment, printer, since).only(move |line| shown.iter().any(|name| **name == *line.service));
        let ending = if up.watch {
            let followed = tail.during(self.follow_rules(project, options, false)).await;
            followed.and_then(|()| if stop.is_cancelled() { Err(signals::interrupted()) } else { Ok(None) })
        } else {
            match tail.during(project.apply(&options)).await {
                Ok(_) => self.tell_exits(project, up, &watched, &mut tail, &stop).await,
                Err(error) => Err(error),
            }
        };
        let status = match ending {
            Ok(None) => return Ok(0),
            Ok(Some(exit)) => {
                self.console.note("Stopping, since a container has exited.");
                exit_status(exit.status)
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                self.console.note("Stopping. Ctrl-C again kills the containers.");
                signals::INTERRUPTED
            }
            Err(error) => {
                tail.catch_up().await;
                return Err(error);
            }
        };
        tail.during(stop_services(deployment, &own, up.grace.time, &hurry)).await?;
        tail.catch_up().await;
        let Some(service) = up.exit_code_from.as_ref().filter(|_| status != signals::INTERRUPTED) else {
            return Ok(status);
        };
        let ended = deployment.containers(&only(std::slice::from_ref(service))).await?;
        // One that has never run has not passed.
        Ok(ended.iter().filter_map(|it| it.exit_code).max().map_or(1, exit_status))
    }

    /// Tells of each exit. It gives the one at which the others are to be stopped, or `None` once all have ended.
    async fn tell_exits(
        &self,
        project: &Project,
        up: &Up,
        services: &[String],
        tail: &mut Tail,
        stop: &Cancel,
    ) -> Result<Option<Exit>> {
        let mut exits = project.deployment().exits(services);
        loop {
            let exit = tail.during(signals::until(stop, async { exits.next().await.transpose() })).await?;
            tail.catch_up().await;
            let Some(exit) = exit else { return Ok(None) };
            let name = short_name(&exit.name, &project.stack().name);
            self.console.line(format!(
                "{name} exited with code {}{}",
                exit.status,
                if exit.restarts { " (restarting)" } else { "" }
            ))?;
            if up.is_aborted_by(&exit) {
                return Ok(Some(exit));
            }
        }
    }

    pub(super) async fn exec(&self, exec: &Exec) -> Result<u8> {
        let deployment = self.attach(std::slice::from_ref(&exec.attach.service)).await?;
        let mut options = self.session.exec_options(&exec.attach, &exec.command)?;
        options.index = index(exec.index);
        options.command.privileged = exec.privileged;
        match exec.detach {
            true => deployment.spawn(&options).await.map(|()| 0),
            false => self.session.exec_in(&deployment, &exec.attach, &options).await,
        }
    }

    pub(super) async fn run_once(&self, run: &Run) -> Result<u8> {
        let session = self.session;
        let mut request = ApplyOptions::as_compose();
        request.services = vec![run.run.attach.service.clone()];
        request.no_deps = run.run.no_deps;
        let project = self.project(&run.sources, BuildPolicy::Missing, &request).await?;
        let mut options = session.run_options(&run.run)?;
        for (name, value) in read_env_files(&run.env_from_file, &session.source.dir, session.engine.environment())? {
            options.command.env.entry(name).or_insert(value);
        }
        let one_off = &mut options.one_off;
        one_off.dependencies = ApplyOptions::as_compose();
        one_off.cap_add.clone_from(&run.cap_add);
        one_off.cap_drop.clone_from(&run.cap_drop);
        one_off.labels = run.label.iter().cloned().collect();
        one_off.name.clone_from(&run.name);
        one_off.use_aliases = run.use_aliases;
        one_off.keep = !run.run.remove && project.can_keep_one_offs(&run.run.attach.service);
        for text in &run.publish {
            one_off.ports.extend(parse_ports(text)?);
        }
        if run.sources.remove_orphans {
            self.remove_orphans(project.deployment()).await?;
        }
        if !run.detach {
            return session.run_in(&project, &run.run.attach, options).await;
        }
        options.cancel = session.cancel()?;
        self.console.line(project.run_detached(&options).await?).map(|()| 0)
    }
}

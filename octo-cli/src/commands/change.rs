//! `start`, `stop`, `restart`, `scale`, `down`, `forget`, `build` and `pull`.

use octo_core::engine::{Applied, ApplyOptions, DownOptions, ImageOptions, Kept, Status, StopOptions, TakenDown};
use octo_core::model::{Port, Protocol};
use octo_core::operator::{PrepareMode, Published};
use octo_core::{Deployment, Environment, Project, Result};

use super::Session;
use crate::args::{Build, Json, Scope, Start, Stop, Wait};
use crate::console::style::{Tone, address, few, one_line, plural};

const MOST_ADDRESSES: usize = 20;

impl Scope {
    pub fn narrow(&self, mut options: ApplyOptions) -> ApplyOptions {
        (options.services, options.no_deps, options.force) = (self.services.clone(), self.no_deps, self.force);
        options.remove_orphans = self.remove_orphans;
        options
    }
}

impl Start {
    pub fn options(&self) -> ApplyOptions {
        let mut options = self.scope.narrow(ApplyOptions::default());
        (options.no_wait, options.no_rollback, options.timeout) = (self.no_wait, self.no_rollback, self.wait.timeout);
        options.wait_lock = self.wait.wait_lock;
        options
    }
}

impl Build {
    pub fn mode(&self) -> PrepareMode {
        if self.push { PrepareMode::BuildAndPush } else { PrepareMode::Build }
    }

    pub fn images(&self, caller: &Environment) -> ImageOptions {
        let mut images = ImageOptions::default();
        images.no_cache = self.no_cache;
        images.pull_bases = self.pull;
        images.build_args = super::exec::variables(&self.build_arg, caller);
        images
    }
}

impl Stop {
    fn options(self) -> StopOptions {
        let mut options = StopOptions::default();
        (options.services, options.force) = (self.only.services, self.force);
        options
    }
}

impl Session {
    /// The project that `start` is about, built if that was asked for.
    pub(super) async fn load_to_start(&self, start: &Start) -> Result<Project> {
        let project = self.load(&start.scope.services).await?;
        if start.build {
            project.prepare(&start.scope.services, PrepareMode::Build).await?;
        }
        Ok(project)
    }

    pub(super) async fn start(&self, start: &Start) -> Result<()> {
        let project = self.load_to_start(start).await?;
        let mut options = start.options();
        options.cancel = self.cancel()?;
        let applied = project.apply(&options).await?;
        self.applied(project.deployment(), &applied, start.json)?;
        if start.json.on { Ok(()) } else { self.addresses(&project).await }
    }

    pub(super) async fn scale(&self, counts: Vec<(String, u32)>, force: bool, wait: &Wait) -> Result<()> {
        let services: Vec<String> = counts.iter().map(|(service, _)| service.clone()).collect();
        let project = self.load(&services).await?;
        let mut options = Scope { services, no_deps: true, force, remove_orphans: false }.narrow(self.options(wait)?);
        options.scale = counts.into_iter().collect();
        self.applied(project.deployment(), &project.apply(&options).await?, Json { on: false })
    }

    pub(super) async fn stop(&self, stop: Stop) -> Result<()> {
        let deployment = self.attach(&stop.only.services).await?;
        match self.interruptible(deployment.stop(&stop.options())).await?.as_slice() {
            [] => self.summary("Nothing was running."),
            stopped => self.summary(&format!("Stopped {}.", few(stopped))),
        }
    }

    pub(super) async fn restart(&self, stop: Stop) -> Result<()> {
        let deployment = self.attach(&stop.only.services).await?;
        let applied = self.interruptible(deployment.restart(&stop.options())).await?;
        match applied.changed.as_slice() {
            [] => self.summary("There was nothing to restart.")?,
            changed => self.summary(&format!("Restarted {}.", few(changed)))?,
        }
        self.notes(&applied)
    }

    pub(super) async fn down(&self, services: Vec<String>, volumes: bool, remove_orphans: bool) -> Result<()> {
        let deployment = self.attach(&services).await?;
        let mut options = DownOptions::default();
        options.services = services;
        options.volumes = volumes;
        options.remove_orphans = remove_orphans;
        let report = self.take_down(&deployment, &options).await?;
        let done = match (report.removed.as_slice(), report.left.as_slice()) {
            (_, []) => format!("{} is down", deployment.project()),
            ([], left) => format!("Took nothing down, and left {}", few(left)),
            (removed, left) => format!("Took down {}, and left {}", few(removed), few(left)),
        };
        self.summary(&match (volumes, report.deleted_volumes.is_empty()) {
            (false, _) => format!("{done}; named volumes are kept."),
            (true, true) => format!("{done}; no volume was deleted."),
            (true, false) => format!("{done}."),
        })?;
        report.deleted_volumes.iter().try_for_each(|volume| self.summary(&format!("Deleted the volume {volume}.")))?;
        report.deleted_secrets.iter().try_for_each(|secret| self.summary(&format!("Deleted the secret {secret}.")))?;
        for (volume, kept) in &report.kept_volumes {
            self.summary(&format!("Kept the volume {volume}: {}.", why_kept(kept)))?;
        }
        Ok(())
    }

    pub async fn take_down(&self, deployment: &Deployment, options: &DownOptions) -> Result<TakenDown> {
        let report = self.interruptible(deployment.take_down(options)).await?;
        #[cfg(feature = "baremetal")]
        if self.is_sent && report.left.is_empty() {
            use octo_op_baremetal::server::{Outcome, tell_outcome};
            tell_outcome(if options.volumes { Outcome::Erased } else { Outcome::Down });
        }
        Ok(report)
    }

    pub(super) async fn forget(&self, target: &str) -> Result<()> {
        let deployment = self.attach(&[]).await?;
        match self.interruptible(deployment.forget_target(target)).await?.as_slice() {
            [] => self.summary(&format!("Forgot the target {target}.")),
            services => self
                .summary(&format!("Forgot the target {target}, and its {}. Nothing there was stopped.", few(services))),
        }
    }

    pub(super) async fn prepare(&self, services: &[String], mode: PrepareMode, images: ImageOptions) -> Result<()> {
        let project = self.load(services).await?.with_images(images);
        // Each push has its own line, and not every image has a name to push.
        let (verb, done) = if mode == PrepareMode::Pull { ("pulled", "Pulled") } else { ("built", "Built") };
        match self.interruptible(project.prepare(services, mode)).await?.as_slice() {
            [] => self.summary(&format!("Nothing was {verb}.")),
            services => self.summary(&format!("{done} {}.", few(services))),
        }
    }

    /// What a change came to. `--quiet` leaves it to the exit status.
    pub(super) fn summary(&self, text: &str) -> Result<()> {
        self.console.finish();
        if self.console.is_quiet() { Ok(()) } else { self.console.line(one_line(text)) }
    }

    pub(super) fn applied(&self, deployment: &Deployment, applied: &Applied, json: Json) -> Result<()> {
        self.console.finish();
        if json.on {
            return self.console.json(applied);
        }
        let (project, revision) = (deployment.project(), applied.revision);
        let objects = Vec::from_iter(applied.objects.iter().map(|object| object.name.clone()));
        let changed = [(&applied.changed, "service"), (&objects, "object")].into_iter();
        let changed = changed.filter(|(names, _)| !names.is_empty());
        let told = changed.map(|(names, what)| format!("{} changed ({})", plural(names.len(), what), few(names)));
        self.summary(&match Vec::from_iter(told).as_slice() {
            [] => format!("{project} is up to date at revision {revision}."),
            told => format!("{project} is at revision {revision}: {}.", told.join(", ")),
        })?;
        self.notes(applied)
    }

    fn notes(&self, applied: &Applied) -> Result<()> {
        applied.notes.iter().try_for_each(|note| self.console.line(format!("note: {}", one_line(note))))
    }

    /// Says where the published ports are reached.
    pub(super) async fn addresses(&self, project: &Project) -> Result<()> {
        let services = &project.stack().services;
        if self.console.is_quiet() || services.values().all(|service| service.ports.is_empty()) {
            return Ok(());
        }
        // The change is done, so a backend that is lost now doesn't fail it.
        let status = project.deployment().status(&[]).await.unwrap_or_else(|_| Status::default());
        let (mut lines, mut unreached) = (vec![], vec![]);
        for service in
            status.services.iter().filter(|service| !service.state.has_ended() && !service.instances.is_empty())
        {
            let declared = services.get(&service.name).map_or(&[][..], |service| &service.ports);
            let urls = service
                .ports
                .iter()
                // A server's loopback is not the reader's.
                .filter(|port| !(self.is_far_from(project.deployment()) && is_local(&port.host)))
                .filter_map(|port| Some(url(port, declared.iter().find(|own| own.target == port.target)?)));
            let before = lines.len();
            lines.extend(urls.map(|url| (one_line(&service.name), one_line(&url))));
            // A port that this machine's own service doesn't have open can't be brought here either.
            let is_elsewhere = self.is_far_from(project.deployment()) || !project.deployment().is_on_this_host(service);
            if lines.len() == before && !declared.is_empty() && is_elsewhere {
                unreached.push(service.name.clone());
            }
        }
        lines.dedup();
        let more = lines.len().saturating_sub(MOST_ADDRESSES);
        lines.truncate(MOST_ADDRESSES);
        let width = lines.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        for (name, url) in lines {
            self.console.line(format!("  {name:width$}  {}", self.console.palette().paint(Tone::Series(0), &url)))?;
        }
        if more > 0 {
            self.console.line(format!("  and {more} more: see `octoctl status`"))?;
        }
        if !unreached.is_empty() {
            self.summary(&format!("  `octoctl forward` brings the ports of {} to this host", few(&unreached)))?;
        }
        Ok(())
    }
}

pub fn why_kept(kept: &Kept) -> String {
    let reason = match kept {
        Kept::External => "it is external",
        Kept::UsedBy(service) => return format!("{service} has it too"),
        Kept::Foreign => "the project didn't make it, or shares it with another",
        Kept::Another => "it has another name or place than these files give it",
        Kept::Inseparable => "its operator deletes all volumes or none",
        Kept::Bound => "it stands for a bound folder, so only you can delete it",
        Kept::InUse => "it is in use",
        Kept::Ownerless => "nothing tells which service had it, so only you can delete it",
        _ => "these files don't give it to an active service that was taken down",
    };
    reason.to_owned()
}

pub(super) fn is_local(host: &str) -> bool {
    matches!(host, "" | "0.0.0.0" | "::" | "[::]" | "127.0.0.1" | "localhost")
}

/// Where a person finds a port. It is taken to speak HTTP unless the file or its number says otherwise.
fn url(port: &Published, declared: &Port) -> String {
    const NOT_HTTP: &[u16] = &[
        21, 22, 25, 53, 110, 143, 389, 465, 587, 636, 993, 1025, 1433, 1521, 1883, 2181, 3306, 4222, 5432, 5672, 6379,
        9042, 9092, 11211, 26257, 27017, 50051,
    ];
    let place = address(if is_local(&port.host) { "localhost" } else { &port.host }, port.port);
    match (declared.app_protocol.as_deref(), declared.name.as_deref(), port.target) {
        _ if port.protocol != Protocol::Tcp => format!("{place}/{}", port.protocol),
        (Some(scheme), ..) => format!("{scheme}://{place}"),
        (_, Some("https"), _) | (_, _, 443 | 8443) => format!("https://{place}"),
        (_, Some("grpc" | "tcp"), _) => place,
        (_, _, target) if NOT_HTTP.contains(&target) => place,
        _ => format!("http://{place}"),
    }
}

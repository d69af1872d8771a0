//! Builds units as the engine would, and waits for them.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use tokio::time::Instant;

use super::{Suite, ensure};
use crate::event::Reporter;
use crate::model::{Mount, MountKind, Network, Span, Volume};
use crate::operator::{
    Capabilities, Context, Granularity, InstanceRef, Layout, LogLine, LogOptions, Operator, Prepare, PrepareMode, Role,
    State, Unit, UnitFile, UnitSpec,
};
use crate::{Backoff, Error, Result, files, text};

/// Prints `up`, and runs until it is stopped. The first process of a container ignores signals without a trap.
pub const IDLE: &str = "trap 'exit 0' TERM; echo up; sleep 3000 & wait";

/// One project's operator.
pub struct Bench<'a> {
    pub suite: &'a Suite,
    pub context: Context,
    pub operator: Arc<dyn Operator>,
    pub can: Capabilities,
    pub layout: Layout,
}

impl<'a> Bench<'a> {
    pub async fn open(suite: &'a Suite, context: Context) -> Result<Self> {
        let operator = suite.factory.open(&context).await?;
        let (can, layout) = (operator.capabilities(), operator.layout().unwrap_or(Layout::under(&context.state_dir)));
        if can.images && suite.image.is_none() {
            return Err(Error::usage("this operator runs images").with_hint("name one with `Suite::with_image`"));
        }
        Ok(Self { suite, context, operator, can, layout })
    }

    pub async fn require_unused(&self) -> Result<()> {
        if self.operator.observe().await?.is_empty() && self.operator.volumes().await?.is_empty() {
            return Ok(());
        }
        Err(Error::usage(format!("the project {} is in use", self.context.project)).with_hint("choose another name"))
    }

    /// A unit that runs `script`.
    pub async fn unit(&self, name: &str, role: Role, script: &str) -> Result<UnitSpec> {
        let mut unit = UnitSpec { dir: self.context.dir.clone(), replicas: 1, ..UnitSpec::default() };
        let (identity, service) = (&mut unit.identity, &mut unit.service);
        (identity.service, identity.role, identity.hash) = (name.into(), role, text::sha256(script)[..32].into());
        identity.name = match self.can.granularity {
            Granularity::Workload if role.is_member() => name.into(),
            _ => format!("{name}-0-{}", &identity.hash[..8]),
        };
        service.command = Some(vec!["sh".into(), "-c".into(), script.into()]);
        service.stop_grace_period = Some(Span(self.suite.patience / 2));
        if self.layout.is_host() {
            let basic = self.context.environment.basic();
            service.environment.insert("PATH".into(), Some("/usr/local/bin:/usr/bin:/bin".into()));
            service.environment.extend(basic.iter().map(|(name, value)| (name.into(), Some(value.into()))));
        }
        service.networks.insert("default".into(), None);
        let network = Network { name: format!("{}_default", self.context.project), ..Network::default() };
        unit.networks.insert("default".into(), network);
        service.image = self.suite.image.clone().filter(|_| self.can.images);
        let request =
            Prepare { name: name.into(), service: service.clone(), mode: PrepareMode::Ensure, ..Prepare::default() };
        unit.prepared = self.operator.prepare(&request, &Reporter::default()).await?;
        Ok(unit)
    }

    /// A unit that finds the volume `data` at `$DATA`.
    pub async fn unit_with_data(&self, name: &str, role: Role, script: &str) -> Result<UnitSpec> {
        let mut unit = self.unit(name, role, script).await?;
        let path = self.data_folder().unwrap_or("/data".into());
        if self.layout.is_host() {
            files::create_private_dir(&path)?;
        }
        let (kind, source) = (Some(MountKind::Volume), Some("data".into()));
        unit.service.volumes.push(Mount { kind, source, target: "/data".into(), ..Mount::default() });
        unit.service.environment.insert("DATA".into(), Some(path.display().to_string()));
        unit.volumes.insert("data".into(), self.data_volume());
        Ok(unit)
    }

    fn data_volume(&self) -> Volume {
        Volume { name: format!("{}_data", self.context.project), ..Volume::default() }
    }

    fn data_folder(&self) -> Option<PathBuf> {
        match &self.layout {
            Layout::Host { volumes, .. } => Some(volumes.join("data")),
            Layout::Network { .. } => None,
        }
    }

    /// Gives a unit a file, whose path is in the variable `name`.
    pub fn add_file(&self, unit: &mut UnitSpec, name: &str, content: &str, secret: bool) {
        let path = match &self.layout {
            Layout::Host { files, .. } => files.join(&unit.identity.name).join(name),
            Layout::Network { .. } => PathBuf::from(if secret { "/run/secrets" } else { "/etc" }).join(name),
        };
        unit.service.environment.insert(name.into(), Some(path.display().to_string()));
        unit.files.push(UnitFile { path, content: content.into(), mode: 0o444, secret, ..UnitFile::default() });
    }

    /// Applies a unit, as a change of its own.
    pub async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        self.operator.begin(std::slice::from_ref(unit)).await?;
        self.operator.apply(unit).await
    }

    /// Applies a unit that prints `up`, and waits for that.
    pub async fn start(&self, unit: &UnitSpec) -> Result<InstanceRef> {
        self.apply(unit).await?;
        let instance = self.running(unit).await?;
        self.await_line(&instance, "up").await?;
        Ok(instance)
    }

    /// Applies a job, and gives it and its output once it has ended.
    pub async fn finish(&self, job: &UnitSpec) -> Result<(Unit, Vec<String>)> {
        self.apply(job).await?;
        let ended = self.await_unit(job, "ends", |unit| unit.has_ended()).await?;
        let last = ended.instances.last().ok_or_else(|| Error::failed("a job that ended has no instance"))?;
        let lines = self.lines(&ended.refer_to(last), &LogOptions::default()).await?;
        Ok((ended, texts(&lines)))
    }

    /// The unit as it is observed now. It must be there exactly once.
    pub async fn find(&self, spec: &UnitSpec) -> Result<Unit> {
        let name = &spec.identity.name;
        let mut found = self.operator.observe().await?;
        found.retain(|unit| unit.identity.name == *name);
        ensure!(found.len() == 1, "{name} was applied, and is observed {} times", found.len());
        Ok(found.remove(0))
    }

    pub async fn await_unit(&self, spec: &UnitSpec, what: &str, holds: impl Fn(&Unit) -> bool) -> Result<Unit> {
        self.until(&format!("{} {what}", spec.identity.name), || self.find(spec), holds).await
    }

    /// Waits until the unit has its wanted instances and no others, and gives the first.
    pub async fn running(&self, spec: &UnitSpec) -> Result<InstanceRef> {
        let all_run = |unit: &Unit| {
            let all_current = unit.instances.iter().all(|one| one.state == State::Running && !one.outdated);
            all_current && !unit.rolling && unit.instances.len() == spec.replicas as usize
        };
        let unit = self.await_unit(spec, "runs", all_run).await?;
        Ok(unit.refer_to(&unit.instances[0]))
    }

    pub async fn lines(&self, instance: &InstanceRef, options: &LogOptions) -> Result<Vec<LogLine>> {
        self.operator.logs(instance, options).await?.try_collect().await
    }

    pub async fn await_line(&self, instance: &InstanceRef, line: &str) -> Result<()> {
        let read = || async { Ok(texts(&self.lines(instance, &LogOptions::default()).await?)) };
        let what = format!("{} logs `{line}`", instance.unit.name);
        self.until(&what, read, |lines| lines.iter().any(|logged| logged == line)).await.map(drop)
    }

    pub async fn until<T: Debug, F>(&self, what: &str, read: impl Fn() -> F, holds: impl Fn(&T) -> bool) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let began = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
        loop {
            let seen = read().await?;
            if holds(&seen) {
                return Ok(seen);
            }
            ensure!(began.elapsed() < self.suite.patience, "gave up waiting until {what}; last saw {seen:?}");
            backoff.wait().await;
        }
    }

    pub async fn remove_units(&self) -> Result<()> {
        let units = self.operator.observe().await?;
        try_join_all(units.iter().map(|unit| self.operator.remove(&unit.identity))).await?;
        let left = self.operator.observe().await?;
        ensure!(left.is_empty(), "units are observed after `remove` has returned: {left:?}");
        Ok(())
    }

    pub async fn clear(&self) -> Result<()> {
        self.remove_units().await?;
        match self.operator.remove_volume("data", &self.data_volume()).await {
            Err(error) if error.kind() != crate::ErrorKind::Unsupported => return Err(error),
            _ => self.operator.teardown(true).await?,
        }
        self.data_folder().map_or(Ok(()), |folder| files::remove(&folder))
    }
}

pub fn texts(lines: &[LogLine]) -> Vec<String> {
    lines.iter().map(|line| String::from_utf8_lossy(&line.bytes).into_owned()).collect()
}

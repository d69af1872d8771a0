//! What one check works with: it builds units as the engine would, waits for them, and collects faults.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::project::{Project, within};
use super::{Outcome, Suite, processes};
use crate::event::Reporter;
use crate::model::{Mount, MountKind, Network, Span};
use crate::operator::{
    Granularity, Identity, InstanceRef, LogLine, LogOptions, Operator, Prepare, PrepareMode, Role, State, Unit,
    UnitFile, UnitSpec,
};
use crate::{Backoff, Error, Result, files, locked, text};

/// Prints `up`, and runs until it is stopped. The first process of a container ignores signals without a trap.
pub const IDLE: &str = "trap 'exit 0' TERM; echo up; sleep 3000 & wait";

/// No unit prints as many, so a log that has more would never end.
const MOST_LINES: usize = 100_000;
/// How long a process that was killed may take to be gone.
const DYING: Duration = Duration::from_secs(3);

pub struct Bench<'a> {
    pub suite: &'a Suite,
    pub project: &'a Project,
    /// The project of the suite's context, which may be the same.
    pub shared: &'a Project,
    /// The check's name. It is also its volume's key, and begins its units' names.
    pub name: &'a str,
    /// Begins the [variable](processes::VARIABLE) of its units' processes.
    tag: String,
    made: Mutex<Vec<(&'a Project, Identity)>>,
    faults: Mutex<Vec<String>>,
    is_in_outage: AtomicBool,
}

impl<'a> Bench<'a> {
    pub fn new(suite: &'a Suite, name: &'a str, project: &'a Project, shared: &'a Project) -> Self {
        Self {
            suite,
            project,
            shared,
            name,
            tag: format!("{}{}/", text::random_id(), text::random_id()),
            made: Mutex::default(),
            faults: Mutex::default(),
            is_in_outage: AtomicBool::new(false),
        }
    }

    pub fn operator(&self) -> &dyn Operator {
        &*self.project.operator
    }

    /// Another operator of the same project, as a later command has.
    pub async fn reopen(&self) -> Result<Project> {
        Project::open(self.suite, self.project.context.clone()).await
    }

    /// Notes a fault, and lets the check go on.
    pub fn fault(&self, fault: String) {
        locked(&self.faults).push(fault);
    }

    /// Notes a fault unless `holds`.
    pub fn require(&self, holds: bool, what: &str, expected: &str, seen: impl Debug) {
        if !holds {
            self.fault(format!("{what}: expected {expected}, saw {}", brief(seen)));
        }
    }

    /// Notes a fault unless the two are equal.
    pub fn expect<E: Debug, S: Debug + PartialEq<E>>(&self, what: &str, expected: E, seen: S) {
        self.require(seen == expected, what, &brief(&expected), seen);
    }

    pub fn take_faults(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.faults))
    }

    /// A unit that runs `script`. It is removed after the check.
    pub async fn unit(&self, name: &str, role: Role, script: &str) -> Result<UnitSpec> {
        self.unit_in(self.project, name, role, script).await
    }

    /// As [`Bench::unit`], for either of the check's projects.
    pub async fn unit_in(&self, project: &'a Project, name: &str, role: Role, script: &str) -> Result<UnitSpec> {
        let name = format!("{}-{name}", self.name);
        let hash = text::sha256(script)[..32].to_owned();
        let mut unit = UnitSpec { dir: project.context.dir.clone(), replicas: 1, ..UnitSpec::default() };
        unit.identity = Identity {
            name: match project.can.granularity {
                Granularity::Workload if role.is_member() => name.clone(),
                _ => format!("{name}-0-{}", &hash[..8]),
            },
            service: name.clone(),
            role,
            hash,
            ..Identity::default()
        };
        let service = &mut unit.service;
        service.command = Some(vec!["sh".into(), "-c".into(), script.into()]);
        service.stop_grace_period = Some(Span(self.suite.patience / 2));
        if project.layout.is_host() {
            let basic = project.context.environment.basic();
            service.environment.insert("PATH".into(), Some("/usr/local/bin:/usr/bin:/bin".into()));
            service.environment.extend(basic.iter().map(|(name, value)| (name.into(), Some(value.into()))));
            service.environment.insert(processes::VARIABLE.into(), Some(self.tag_of(&unit.identity)));
        }
        service.networks.insert("default".into(), None);
        let network = Network { name: format!("{}_default", project.context.project), ..Network::default() };
        unit.networks.insert("default".into(), network);
        service.image = self.suite.image.clone().filter(|_| project.can.images);
        let request = Prepare { name, service: service.clone(), mode: PrepareMode::Ensure, ..Prepare::default() };
        unit.prepared = project.call("prepare", project.operator.prepare(&request, &Reporter::default())).await?;
        self.forget(&unit);
        locked(&self.made).push((project, unit.identity.clone()));
        Ok(unit)
    }

    /// Doesn't remove the unit after the check, as it goes with another.
    pub fn forget(&self, unit: &UnitSpec) {
        locked(&self.made).retain(|(_, made)| made.name != unit.identity.name);
    }

    /// A unit that finds the check's volume at `$DATA`.
    pub async fn unit_with_data(&self, name: &str, role: Role, script: &str) -> Result<UnitSpec> {
        let mut unit = self.unit(name, role, script).await?;
        unit.volumes.insert(self.name.into(), self.project.volume(self.name));
        let folder = self.project.volume_folder(self.name);
        folder.as_deref().map_or(Ok(()), files::create_private_dir)?;
        let source = Some(self.name.into());
        let mount = Mount { kind: Some(MountKind::Volume), source, target: "/data".into(), ..Mount::default() };
        unit.service.volumes.push(mount);
        set(&mut unit, "DATA", folder.unwrap_or("/data".into()).display());
        Ok(unit)
    }

    /// Gives a unit a file, whose path is in the variable `name`.
    pub fn add_file(&self, unit: &mut UnitSpec, name: &str, file: UnitFile) {
        let in_container = || PathBuf::from(if file.secret { "/run/secrets" } else { "/etc" });
        let on_host = self.project.files_folder(&unit.identity.name);
        let on_host = on_host.map(|folder| folder.join(if file.secret { "secrets" } else { "configs" }));
        let path = on_host.unwrap_or_else(in_container).join(name);
        set(unit, name, path.display());
        unit.files.push(UnitFile { path, ..file });
    }

    /// Applies a unit that prints `up`, and waits for that.
    pub async fn start(&self, unit: &UnitSpec) -> Result<InstanceRef> {
        self.project.apply(unit).await?;
        self.await_up(self.project, unit).await
    }

    pub async fn stop(&self, unit: &UnitSpec) -> Result<()> {
        self.project.call("stop", self.operator().stop(&unit.identity)).await
    }

    pub async fn remove(&self, unit: &UnitSpec) -> Result<()> {
        remove(self.project, &unit.identity).await
    }

    /// Applies a job, and gives it and its output once it has ended.
    pub async fn finish(&self, job: &UnitSpec) -> Result<(Unit, Vec<LogLine>)> {
        self.project.apply(job).await?;
        let ended = self.await_unit(job, "ends", Unit::has_ended).await?;
        let last = ended.instances.last().ok_or_else(|| Error::failed("a job that ended has no instance"))?;
        let lines = self.lines(&ended.refer_to(last), &LogOptions::default()).await?;
        Ok((ended, lines))
    }

    /// What a job prints.
    pub async fn output(&self, job: &UnitSpec) -> Result<Vec<String>> {
        Ok(texts(&self.finish(job).await?.1))
    }

    /// The lines of a file in the check's volume, as a job reads them.
    pub async fn read_data_by_job(&self, file: &str) -> Result<Vec<String>> {
        let script = format!("test -e \"$DATA/{file}\" && cat \"$DATA/{file}\"");
        self.output(&self.unit_with_data("reader", Role::Job, &script).await?).await
    }

    /// The same, at this very moment and without the operator if the volume is on this host.
    pub async fn read_data(&self, file: &str) -> Result<Vec<String>> {
        let Some(folder) = self.project.volume_folder(self.name) else { return self.read_data_by_job(file).await };
        let content = files::read(&folder.join(file))?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&content).lines().map(str::to_owned).collect())
    }

    /// The unit as it is observed now. It must be there exactly once.
    pub async fn find(&self, spec: &UnitSpec) -> Result<Unit> {
        find(self.project, spec).await
    }

    pub async fn await_unit(&self, spec: &UnitSpec, what: &str, holds: impl Fn(&Unit) -> bool) -> Result<Unit> {
        self.until(&format!("{} {what}", spec.identity.name), || self.find(spec), holds).await
    }

    /// Waits until the unit has its wanted instances and no others, and gives the first once that has printed `up`.
    pub async fn await_up(&self, project: &Project, spec: &UnitSpec) -> Result<InstanceRef> {
        let name = &spec.identity.name;
        let all_run = |unit: &Unit| {
            let all_current = unit.instances.iter().all(|one| one.state == State::Running && !one.outdated);
            all_current && !unit.rolling && unit.instances.len() == spec.replicas as usize
        };
        let never_will = |unit: &Unit| project.can.granularity == Granularity::Replica && unit.has_ended();
        let is_settled = |unit: &Unit| all_run(unit) || never_will(unit);
        let unit = self.until(&format!("{name} runs"), || find(project, spec), is_settled).await?;
        if !all_run(&unit) {
            return Err(Error::failed(format!("{name} was applied: expected it to run, saw {:?}", states(&unit))));
        }
        let instance = unit.refer_to(&unit.instances[0]);
        self.await_line_in(project, &instance, "up").await?;
        Ok(instance)
    }

    pub async fn lines(&self, instance: &InstanceRef, options: &LogOptions) -> Result<Vec<LogLine>> {
        lines(self.project, instance, options).await
    }

    pub async fn await_line(&self, instance: &InstanceRef, line: &str) -> Result<()> {
        self.await_line_in(self.project, instance, line).await
    }

    async fn await_line_in(&self, project: &Project, instance: &InstanceRef, line: &str) -> Result<()> {
        let read = || async { Ok(texts(&lines(project, instance, &LogOptions::default()).await?)) };
        let what = format!("{} logs `{line}`", instance.unit.name);
        self.until(&what, read, |lines| lines.iter().any(|logged| logged == line)).await.map(drop)
    }

    pub async fn until<T: Debug, F>(&self, what: &str, read: impl Fn() -> F, holds: impl Fn(&T) -> bool) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let began = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(400));
        loop {
            let seen = read().await?;
            if holds(&seen) {
                return Ok(seen);
            }
            if began.elapsed() > self.suite.patience {
                return Err(Error::failed(format!("gave up waiting until {what}; last saw {}", brief(seen))));
            }
            backoff.wait().await;
        }
    }

    fn tag_of(&self, unit: &Identity) -> String {
        format!("{}{}/", self.tag, unit.name)
    }

    /// The processes of the unit that can be seen on this host.
    pub fn processes_of(&self, unit: &UnitSpec) -> Vec<String> {
        if self.project.layout.is_host() { processes::list(&self.tag_of(&unit.identity)) } else { vec![] }
    }

    pub fn sees_processes_of(&self, unit: &UnitSpec) -> bool {
        !self.processes_of(unit).is_empty()
    }

    /// The processes of the check's units that are on this host and aren't about to end.
    pub async fn survivors(&self) -> Vec<String> {
        let began = Instant::now();
        loop {
            let left = if self.project.layout.is_host() { processes::list(&self.tag) } else { vec![] };
            if left.is_empty() || began.elapsed() > DYING {
                return left;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    pub async fn begin_outage(&self) -> Result<()> {
        let Some(outage) = &self.suite.outage else { return Ok(()) };
        self.is_in_outage.store(true, Relaxed);
        within(self.suite.patience, "causing the outage", (outage.begin)()).await
    }

    pub async fn end_outage(&self) -> Result<()> {
        let Some(outage) = self.suite.outage.as_ref().filter(|_| self.is_in_outage.load(Relaxed)) else {
            return Ok(());
        };
        let ended = within(self.suite.patience, "ending the outage", (outage.end)()).await;
        self.is_in_outage.store(false, Relaxed);
        ended
    }

    /// Removes every unit that the check has made, and no other.
    pub async fn remove_units(&self) -> Vec<Error> {
        let made = locked(&self.made).clone();
        let removals = join_all(Vec::from_iter(made.iter().map(|(project, unit)| remove(project, unit)))).await;
        removals.into_iter().filter_map(Result::err).collect()
    }

    /// Removes what the check has made, also where the operator doesn't, and gives what went wrong.
    pub async fn clean_up(&self, outcome: Outcome) -> Vec<Error> {
        let mut errors = Vec::from_iter(self.end_outage().await.err());
        if outcome != Outcome::Passed {
            // An operator that can't end them would wait for them again.
            processes::kill_all(&self.tag).await;
        }
        errors.extend(self.remove_units().await);
        let left = self.survivors().await;
        if !left.is_empty() {
            errors.push(Error::failed(format!("`remove` left processes, which the suite has killed: {left:?}")));
            processes::kill_all(&self.tag).await;
        }
        let made = locked(&self.made);
        let folders = made.iter().filter_map(|(project, unit)| project.files_folder(&unit.name));
        errors.extend(folders.filter_map(|folder| files::remove(&folder).err()));
        errors
    }
}

pub async fn find(project: &Project, spec: &UnitSpec) -> Result<Unit> {
    let name = &spec.identity.name;
    let mut found = project.observe().await?;
    found.retain(|unit| unit.identity.name == *name);
    match found.len() {
        1 => Ok(found.remove(0)),
        count => Err(Error::failed(format!("{name} was applied: expected to observe it once, saw it {count} times"))),
    }
}

async fn remove(project: &Project, unit: &Identity) -> Result<()> {
    project.call("remove", project.operator.remove(unit)).await?;
    match project.observe().await?.iter().find(|left| left.identity.name == unit.name) {
        Some(left) => {
            Err(Error::failed(format!("{} was removed, and is still observed: {:?}", unit.name, states(left))))
        }
        None => Ok(()),
    }
}

async fn lines(project: &Project, instance: &InstanceRef, options: &LogOptions) -> Result<Vec<LogLine>> {
    let read = async { project.operator.logs(instance, options).await?.take(MOST_LINES).try_collect().await };
    project.call("logs", read).await
}

/// Sets a variable of the unit.
pub fn set(unit: &mut UnitSpec, name: &str, value: impl ToString) {
    unit.service.environment.insert(name.into(), Some(value.to_string()));
}

/// The state and exit status of each instance.
pub fn states(unit: &Unit) -> Vec<(State, Option<i32>)> {
    unit.instances.iter().map(|instance| (instance.state, instance.exit_code)).collect()
}

pub fn texts(lines: &[LogLine]) -> Vec<String> {
    lines.iter().map(|line| String::from_utf8_lossy(&line.bytes).into_owned()).collect()
}

/// An error on one line, with what an executable operator wrote to stderr.
pub fn describe(error: &Error) -> String {
    match error.details() {
        [] => error.to_string(),
        details => format!("{error} ({})", details.join("; ")),
    }
}

fn brief(value: impl Debug) -> String {
    let text = format!("{value:?}");
    text.char_indices().nth(800).map_or_else(|| text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

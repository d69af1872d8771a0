//! An operator of plain processes that conforms, unless its key `bugs` plants some. It proves the conformance suite.
//!
//! Its backend is out of reach while the file `offline` is in its state folder.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use octo_core::operator::*;
use octo_core::{Error, Result, Timestamp, async_trait, files};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Bug {
    ApplyCannotResume,
    ApplyRestarts,
    IdentityLosesHash,
    IdentityLosesListen,
    StopLeavesChildren,
    StopReturnsEarly,
    StopNeverKills,
    StopKillsAtOnce,
    NoDefaultGrace,
    StopIgnoresSignal,
    StoppedLooksCompleted,
    RemoveLeavesProcesses,
    RemoveRefusesMissing,
    OutageLooksEmpty,
    OutageLooksFailed,
    FilesAreOpenToAll,
    FilesAreKept,
    SpecIsKept,
    EnvironmentLeaks,
    VariablesLoseDollars,
    IgnoresWorkingDir,
    IgnoresEntrypoint,
    ReachIgnoresListen,
    SignalIsTheStatus,
    EveryFailureIsOne,
    StderrIsLost,
    LogsReplaceBytes,
    LogsAreTrimmed,
    LogsDropEmptyLines,
    LogsIgnoreTail,
    LogsIgnoreSince,
    LogsIgnoreFollow,
    LogsHaveTimeOfReading,
    LogsHang,
    LogsCrash,
    ProjectsShareUnits,
    TeardownDeletesVolumes,
}

pub struct Planted;

#[derive(Deserialize)]
struct Settings {
    /// Separated by commas.
    #[serde(default)]
    bugs: String,
}

#[async_trait]
impl OperatorFactory for Planted {
    fn name(&self) -> &str {
        "planted"
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        let Settings { bugs } = context.settings()?;
        let bugs = bugs.split_terminator(',').map(|name| serde_json::from_value(name.into()).map_err(Error::config));
        Ok(Arc::new(Processes { bugs: bugs.collect::<Result<_>>()?, context: context.clone() }))
    }
}

struct Processes {
    bugs: Vec<Bug>,
    context: Context,
}

#[derive(Serialize, Deserialize)]
struct Record {
    identity: Identity,
    signal: String,
    grace: Duration,
}

impl Processes {
    fn has(&self, bug: Bug) -> bool {
        self.bugs.contains(&bug)
    }

    fn folder(&self, unit: &str) -> PathBuf {
        let root = if self.has(Bug::ProjectsShareUnits) { &self.context.dir } else { &self.context.state_dir };
        root.join("units").join(unit)
    }

    fn output(&self, unit: &str) -> OutputFile {
        OutputFile::new(self.folder(unit).join("output"))
    }

    fn connect(&self) -> Result<()> {
        match self.context.state_dir.join("offline").exists() {
            false => Ok(()),
            true if self.has(Bug::OutageLooksFailed) => Err(Error::failed("the backend is offline")),
            true => Err(Error::unavailable("the backend is offline")),
        }
    }

    fn describe(&self, folder: &Path) -> Option<Unit> {
        let mut identity = record(folder)?.identity;
        if self.has(Bug::IdentityLosesHash) {
            identity.hash.clear();
        }
        if self.has(Bug::IdentityLosesListen) {
            identity.listen.clear();
        }
        let runs = leader(folder).is_some();
        let status = number(&folder.join("status")).map(|status| match status {
            129.. if self.has(Bug::SignalIsTheStatus) => status - 128,
            1.. if self.has(Bug::EveryFailureIsOne) => 1,
            _ => status,
        });
        let state = match status {
            _ if runs => State::Running,
            Some(status) if !folder.join("stopped").exists() || self.has(Bug::StoppedLooksCompleted) => {
                State::after(status)
            }
            _ => State::Stopped,
        };
        let mut instance = Instance::new(&identity.name, state);
        instance.exit_code = status;
        Some(Unit::new(identity, [instance]))
    }

    fn write_files(&self, unit: &UnitSpec) -> Result<()> {
        UnitFiles::new(&self.context).write(unit)?;
        for file in unit.files.iter().filter(|_| self.has(Bug::FilesAreOpenToAll)) {
            std::fs::set_permissions(&file.path, PermissionsExt::from_mode(0o666)).map_err(Error::failed)?;
        }
        if self.has(Bug::SpecIsKept) {
            files::replace(&self.context.state_dir.join("last-files"), &json(&unit.files)?, false)?;
        }
        Ok(())
    }

    /// Starts a shell that stores the unit's status. Of two shells for one unit, only one can create `pid`.
    fn spawn(&self, unit: &UnitSpec) -> Result<()> {
        let environment = if self.has(Bug::EnvironmentLeaks) { "" } else { "-i" };
        let stderr = if self.has(Bug::StderrIsLost) { "" } else { "2>&1" };
        let last = if self.has(Bug::StopLeavesChildren) { "" } else { "kill -s KILL 0" };
        let script = format!(
            r#"trap : TERM USR1; set -C; echo $$ >"$0/pid" || exit
            (exec env {environment} "$@") >>"$0/output" {stderr}; echo $? >"$0/status"; {last}"#
        );
        let variable = |(name, value): (&str, &str)| match self.has(Bug::VariablesLoseDollars) {
            true => format!("{name}={}", value.replace("$$", "$")),
            false => format!("{name}={value}"),
        };
        let dir = unit.service.working_dir.as_deref().filter(|_| !self.has(Bug::IgnoresWorkingDir));
        let mut shell = tokio::process::Command::new("/bin/sh");
        shell.args(["-c", &script]).arg(self.folder(&unit.identity.name));
        let skipped = unit.service.entrypoint.iter().flatten().filter(|_| self.has(Bug::IgnoresEntrypoint)).count();
        shell.args(unit.service.variables().map(variable)).args(&unit.service.argv()[skipped..]);
        shell.current_dir(unit.dir.join(dir.unwrap_or(Path::new("")))).process_group(0);
        shell.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().map(drop).map_err(Error::failed)
    }
}

#[async_trait]
impl Operator for Processes {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        if self.connect().is_err() && self.has(Bug::OutageLooksEmpty) {
            return Ok(vec![]);
        }
        self.connect()?;
        let entries = std::fs::read_dir(self.folder("")).into_iter().flatten().flatten();
        Ok(entries.filter_map(|entry| self.describe(&entry.path())).collect())
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        self.connect()?;
        let folder = self.folder(&unit.identity.name);
        if self.has(Bug::ApplyRestarts) {
            self.remove(&unit.identity).await?;
        }
        if number(&folder.join("pid")).is_some() {
            if leader(&folder).is_some() {
                return Ok(());
            }
            ["status", "stopped", "pid"].iter().try_for_each(|mark| files::remove(&folder.join(mark)))?;
        } else if self.has(Bug::ApplyCannotResume) && record(&folder).is_some() {
            return Ok(());
        }
        let signal = unit.service.stop_signal.as_deref().filter(|_| !self.has(Bug::StopIgnoresSignal));
        let signal = signal.unwrap_or("SIGTERM").to_owned();
        let has_none = self.has(Bug::NoDefaultGrace) && unit.service.stop_grace_period.is_none();
        let grace = if has_none { Duration::ZERO } else { unit.service.grace_period() };
        let record = Record { identity: unit.identity.clone(), signal, grace };
        files::replace(&folder.join("record"), &json(&record)?, false)?;
        // A daemon would need a moment to load the record.
        tokio::time::sleep(Duration::from_millis(200)).await;
        self.write_files(unit)?;
        self.output(&unit.identity.name).prepare().await?;
        self.spawn(unit)?;
        while number(&folder.join("pid")).is_none() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        self.connect()?;
        let folder = self.folder(&unit.name);
        let Some((group, record)) = leader(&folder).zip(record(&folder)) else { return Ok(()) };
        files::replace(&folder.join("stopped"), b"", false)?;
        let signal = record.signal.parse().map_err(Error::config)?;
        let _ = killpg(group, if self.has(Bug::StopKillsAtOnce) { Signal::SIGKILL } else { signal });
        let began = Instant::now();
        while leader(&folder).is_some() && !self.has(Bug::StopReturnsEarly) {
            if began.elapsed() > record.grace && !self.has(Bug::StopNeverKills) {
                let _ = killpg(group, Signal::SIGKILL);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        self.connect()?;
        if self.has(Bug::RemoveRefusesMissing) && !self.folder(&unit.name).exists() {
            return Err(Error::not_found("there is no such unit"));
        }
        if !self.has(Bug::RemoveLeavesProcesses) {
            self.stop(unit).await?;
        }
        if !self.has(Bug::FilesAreKept) {
            UnitFiles::new(&self.context).remove(&unit.name)?;
        }
        files::remove(&self.folder(&unit.name))
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        if self.has(Bug::LogsHang) {
            std::future::pending::<()>().await;
        }
        if self.has(Bug::LogsCrash) {
            std::process::exit(3);
        }
        let mut options = options.clone();
        options.tail.take_if(|_| self.has(Bug::LogsIgnoreTail));
        options.since.take_if(|_| self.has(Bug::LogsIgnoreSince));
        options.follow &= !self.has(Bug::LogsIgnoreFollow);
        let bugs = self.bugs.clone();
        let lines = self.output(&instance.unit.name).read(&options)?;
        Ok(lines.try_filter_map(move |line| std::future::ready(Ok(spoil(line, &bugs)))).boxed())
    }

    async fn reach(&self, instance: &InstanceRef, port: u16) -> Result<Route> {
        let listen = instance.unit.listen.get(&port).filter(|_| !self.has(Bug::ReachIgnoresListen));
        Ok(Route::direct("127.0.0.1", *listen.unwrap_or(&port)))
    }

    async fn teardown(&self, _volumes: bool) -> Result<()> {
        if self.has(Bug::TeardownDeletesVolumes) {
            files::remove(&self.context.state_dir.join("volumes"))
        } else {
            Ok(())
        }
    }
}

fn spoil(mut line: LogLine, bugs: &[Bug]) -> Option<LogLine> {
    for bug in bugs {
        match bug {
            Bug::LogsReplaceBytes => line.bytes = String::from_utf8_lossy(&line.bytes).into_owned().into(),
            Bug::LogsAreTrimmed => line.bytes = line.bytes.trim_ascii().into(),
            Bug::LogsDropEmptyLines if line.bytes.is_empty() => return None,
            Bug::LogsHaveTimeOfReading => line.time = Timestamp::now(),
            _ => {}
        }
    }
    Some(line)
}

fn json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::failed)
}

fn record(folder: &Path) -> Option<Record> {
    serde_json::from_slice(&std::fs::read(folder.join("record")).ok()?).ok()
}

fn number(path: &Path) -> Option<i32> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The unit's shell, which leads its process group, if that runs.
fn leader(folder: &Path) -> Option<Pid> {
    let pid = number(&folder.join("pid"))?;
    let words = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
    words.contains(folder.to_str()?).then(|| Pid::from_raw(pid))
}

//! Runs each unit in a window of a tmux server. `tmux -L octo-PROJECT attach` shows them.
//!
//! tmux knows which windows are open. The rest is in a folder for each unit: its identity, its script, its
//! output and its exit status.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use octo_core::operator::*;
use octo_core::{Error, Result, Timestamp, async_trait, files, text};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

const POLL: Duration = Duration::from_millis(50);

/// The operator `tmux`.
pub struct Tmux;

/// Its keys of `octoctl`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// How many lines each window remembers.
    scrollback: Option<u32>,
}

#[async_trait]
impl OperatorFactory for Tmux {
    fn name(&self) -> &str {
        "tmux"
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        Ok(Arc::new(Server { settings: context.settings()?, context: context.clone(), turn: Default::default() }))
    }
}

struct Server {
    settings: Settings,
    context: Context,
    /// Keeps `observe` from seeing a unit between its folder and its window.
    turn: tokio::sync::Mutex<()>,
}

/// What is stored with a unit.
#[derive(Serialize, Deserialize)]
struct Record {
    identity: Identity,
    id: String,
    started: Timestamp,
    signal: String,
    grace: Duration,
}

#[async_trait]
impl Operator for Server {
    fn capabilities(&self) -> Capabilities {
        let mut can = Capabilities::default();
        can.limits = KeyLimit::for_processes();
        can.limits.extend(KeyLimit::refused(&["ulimits"], "a window has your own limits; remove it"));
        can
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        let _turn = self.turn.lock().await;
        let (windows, mut units) = (self.windows().await?, vec![]);
        for entry in std::fs::read_dir(self.folder("")).into_iter().flatten().flatten() {
            let folder = entry.path();
            let Some(record) = record(&folder)? else { continue };
            let pid = windows.get(&record.identity.name).copied();
            let status = std::fs::read_to_string(folder.join("status")).ok().and_then(|text| text.trim().parse().ok());
            let state = match status {
                _ if pid.is_some() => State::Running,
                Some(status) if !folder.join("stopped").exists() => State::after(status),
                _ => State::Stopped,
            };
            let mut instance = Instance::new(record.id, state);
            (instance.pid, instance.exit_code, instance.started) = (pid, status, Some(record.started));
            units.push(Unit::new(record.identity, [instance]));
        }
        Ok(units)
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        if unit.volatile {
            return Err(Error::unsupported("the tmux operator would have to write a prompt's answer to disk"));
        }
        let _turn = self.turn.lock().await;
        let (name, service, windows) = (&unit.identity.name, &unit.service, self.windows().await?);
        if windows.contains_key(name) {
            return Ok(());
        }
        UnitFiles::new(&self.context).write(unit)?;
        self.output(name).prepare().await?;
        let folder = self.folder(name);
        let record = Record {
            identity: unit.identity.clone(),
            id: record(&folder)?.map_or_else(text::random_id, |before| before.id),
            started: Timestamp::now(),
            signal: service.stop_signal.as_deref().unwrap_or("TERM").trim_start_matches("SIG").to_owned(),
            grace: service.grace_period(),
        };
        ["status", "stopped"].iter().try_for_each(|mark| files::remove(&folder.join(mark)))?;
        files::replace(&folder.join("run"), script(unit, &record.signal).as_bytes(), false)?;
        files::replace(&folder.join("record"), &serde_json::to_vec(&record).map_err(Error::failed)?, false)?;
        if windows.is_empty() {
            // An idle window keeps the server up between units, until `teardown`.
            let lines = self.settings.scrollback.unwrap_or(2000).to_string();
            self.tmux(&["set", "-g", "history-limit", &lines, ";", "new-session", "-d", "-n", "_", "cat"]).await?;
        }
        // With `-S` there is no second window, if a call that was cut short has opened one after all.
        self.tmux(&["new-window", "-dS", "-n", name, "/bin/sh", &folder.join("run").to_string_lossy()]).await.map(drop)
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        let (folder, began) = (self.folder(&unit.name), Instant::now());
        let Some((pid, record)) = self.windows().await?.remove(&unit.name).zip(record(&folder)?) else { return Ok(()) };
        files::replace(&folder.join("stopped"), b"", false)?;
        signal(&record.signal, pid).await?;
        while self.windows().await?.get(&unit.name) == Some(&pid) {
            if began.elapsed() > record.grace {
                signal("KILL", pid).await?;
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        self.stop(unit).await?;
        UnitFiles::new(&self.context).remove(&unit.name)?;
        files::remove(&self.folder(&unit.name))
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        self.output(&instance.unit.name).read(options)
    }

    async fn teardown(&self, _volumes: bool) -> Result<()> {
        if !self.windows().await?.is_empty() {
            self.tmux(&["kill-server"]).await?;
        }
        Ok(())
    }
}

impl Server {
    fn folder(&self, unit: &str) -> PathBuf {
        self.context.state_dir.join("units").join(unit)
    }

    fn output(&self, unit: &str) -> OutputFile {
        OutputFile::new(self.folder(unit).join("output"))
    }

    async fn tmux(&self, args: &[&str]) -> Result<String> {
        let Context { environment, project, .. } = &self.context;
        let mut tmux = Command::new("tmux");
        tmux.kill_on_drop(true)
            .env_clear()
            .envs(environment.basic().iter())
            .envs(environment.get("TMUX_TMPDIR").map(|dir| ("TMUX_TMPDIR", dir)));
        let output = tmux.args(["-f", "/dev/null", "-L", &format!("octo-{project}")]).args(args).output().await;
        let output = output.map_err(|cause| Error::unavailable(format!("can't run tmux: {cause}")))?;
        if !output.status.success() {
            return Err(Error::failed(format!("tmux: {}", String::from_utf8_lossy(&output.stderr).trim())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// The process of each open window, by name.
    async fn windows(&self) -> Result<HashMap<String, u32>> {
        let absent = ["no server running", "No such file", "server exited", "no current target"];
        let listed = match self.tmux(&["list-windows", "-a", "-F", "#{pane_pid} #{window_name}"]).await {
            Err(error)
                if error.message().starts_with("tmux:")
                    && absent.iter().any(|words| error.message().contains(words)) =>
            {
                String::new()
            }
            listed => listed?,
        };
        let windows = listed.lines().filter_map(|line| line.split_once(' '));
        Ok(windows.filter_map(|(pid, name)| Some((name.to_owned(), pid.parse().ok()?))).collect())
    }
}

/// The shell around a unit outlives its stop signal, stores its status, and kills what it has left running.
///
/// It catches signals instead of ignoring them, so that the unit's program gets the defaults.
fn script(unit: &UnitSpec, stop_signal: &str) -> String {
    let quote = |word: &str| format!("'{}' ", word.replace('\'', r"'\''"));
    let dir = quote(&unit.dir.join(unit.service.working_dir.as_deref().unwrap_or(Path::new(""))).to_string_lossy());
    let variables = unit.service.variables().map(|(name, value)| format!("{name}={value}"));
    let words: String = variables.chain(unit.service.argv()).map(|word| quote(&word)).collect();
    let stop_signal = quote(stop_signal);
    format!(
        r#"here=${{0%/*}}
tail -f "$here/output" &
command trap : INT QUIT {stop_signal}
(cd {dir} && exec env -i {words}) </dev/null >>"$here/output" 2>&1
echo $? >"$here/status"
kill -s KILL 0
"#
    )
}

fn record(folder: &Path) -> Result<Option<Record>> {
    files::read(&folder.join("record"))?.map(|bytes| serde_json::from_slice(&bytes).map_err(Error::state)).transpose()
}

/// Signals a window's process group, which may have just ended.
async fn signal(name: &str, pid: u32) -> Result<()> {
    let kill = Command::new("/bin/sh").args(["-c", r#"kill -s "$0" -- "-$1""#, name, &pid.to_string()]).output().await;
    kill.map(drop).map_err(Error::failed)
}

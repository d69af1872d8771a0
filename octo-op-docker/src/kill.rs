//! Ends a command that has run out of time. The Engine API has no call for that.
//!
//! On a local engine its processes are signalled from here, which needs nothing in the image. Where that isn't
//! possible or allowed, the image's shell does it. Failing that too, the command is not started again while it lives.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use octo_core::operator::{Command, Io};
use octo_core::{Error, Result};

use crate::client::found;
use crate::locked;
use crate::project::Project;

/// The variable by which a command's processes are known inside the container.
pub(crate) const MARK: &str = "OCTO_EXEC_ID";

/// Kills each process that has `$1` in its environment, and its group. It uses only what every shell has built in.
const SWEEP: &str = r#"for p in /proc/[0-9]*; do
  while IFS= read -r e || [ -n "$e" ]; do
    case $e in *"$1"*) kill -9 "-${p#/proc/}"; kill -9 "${p#/proc/}"; break;; esac; e=
  done <"$p/environ"
done 2>/dev/null"#;

/// By container and command: the exec that could not be killed.
#[derive(Default)]
pub(crate) struct Survivors(Mutex<HashMap<(String, Vec<String>), String>>);

pub(crate) struct Running<'a> {
    pub container: &'a str,
    pub exec: &'a str,
    pub mark: &'a str,
    pub command: &'a Command,
}

impl Project {
    pub async fn kill_command(&self, running: Running<'_>) -> Result<()> {
        let Some(pid) = self.pid_of(running.exec).await? else { return Ok(()) };
        if !(self.is_local() && kill_from_here(pid, running.container)) {
            let mut sweep = Command::new(["/bin/sh", "-c", SWEEP, "sh", running.mark]);
            sweep.user = running.command.user.clone();
            let mut io = Io::captured().0;
            let exec = self.create_exec(running.container, &sweep, Some(&mut io)).await?;
            let _ = tokio::time::timeout(Duration::from_secs(30), self.attend(&exec, io)).await;
        }
        for pause in (0..10).map(|round| Duration::from_millis(2 << round)) {
            if self.pid_of(running.exec).await?.is_none() {
                return Ok(());
            }
            tokio::time::sleep(pause).await;
        }
        let key = (running.container.to_owned(), running.command.argv.clone());
        locked(&self.survivors.0).insert(key, running.exec.to_owned());
        Ok(())
    }

    pub async fn refuse_pile_up(&self, container: &str, command: &Command) -> Result<()> {
        let key = (container.to_owned(), command.argv.clone());
        let Some(exec) = locked(&self.survivors.0).get(&key).cloned() else { return Ok(()) };
        if self.pid_of(&exec).await?.is_some() {
            return Err(Error::failed("the command timed out earlier, and is still running"));
        }
        locked(&self.survivors.0).remove(&key);
        Ok(())
    }

    /// An exec's process on the engine's host, unless it has ended. It is 0 while the exec is being started.
    async fn pid_of(&self, exec: &str) -> Result<Option<i32>> {
        let seen =
            found(self.client.api()?.inspect_exec(exec).await).map_err(self.client.fault("inspect a command"))?;
        Ok(seen.filter(|seen| seen.running == Some(true)).map(|seen| seen.pid.unwrap_or_default() as i32))
    }
}

/// The runtime makes a command the leader of its own group. The number may mean another process here, as when the
/// engine is in a virtual machine, so its control group must be the container's.
fn kill_from_here(pid: i32, container: &str) -> bool {
    let groups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    pid > 1 && groups.contains(container) && killpg(Pid::from_raw(pid), Signal::SIGKILL).is_ok()
}

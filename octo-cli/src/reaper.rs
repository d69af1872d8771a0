//! The tiny init above `start --foreground`.
//!
//! Waiting for any child would steal the exit statuses of the async runtime's own children. So the program runs
//! itself again, and the first process only reaps orphans and passes signals on.

use std::os::unix::process::CommandExt;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getppid};
use octo_core::{Environment, Error, Result};

/// Holds the reaper's id, which tells its child from a later descendant that inherited the variable.
const MARK: &str = "OCTO_REAPER";

/// The signals that go on to the services.
pub const FORWARDED: [Signal; 4] = [Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];

/// In the reaper, gives the exit status once the child has ended. In that child, gives `None` at once.
pub fn stand_above(environment: &Environment) -> Result<Option<u8>> {
    let failed = |cause: std::io::Error| Error::failed(format!("can't run in the foreground: {cause}"));
    let signals: SigSet = FORWARDED.into_iter().chain([Signal::SIGTERM, Signal::SIGINT, Signal::SIGCHLD]).collect();
    if environment.get(MARK) == Some(getppid().to_string().as_str()) {
        #[cfg(target_os = "linux")]
        let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGTERM);
        return signals.thread_unblock().map(|()| None).map_err(|cause| failed(cause.into()));
    }
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_child_subreaper(true);
    signals.thread_block().map_err(|cause| failed(cause.into()))?;
    let mut words = std::env::args_os();
    let mut command = std::process::Command::new(crate::host::this_program()?);
    command.arg0(words.next().unwrap_or_default()).args(words).env(MARK, getpid().to_string());
    let child = Pid::from_raw(command.spawn().map_err(failed)?.id().cast_signed());
    loop {
        match signals.wait().map_err(|cause| failed(cause.into()))? {
            Signal::SIGCHLD => {
                if let Some(status) = reap(child) {
                    return Ok(Some(status));
                }
            }
            signal => drop(kill(child, signal)),
        }
    }
}

/// Reaps all that have ended, and gives `child`'s status if it is among them.
fn reap(child: Pid) -> Option<u8> {
    let mut status = None;
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, code)) if pid == child => status = Some(code as u8),
            // It was told to stop before it listened for that, so before it started anything.
            Ok(WaitStatus::Signaled(pid, Signal::SIGTERM | Signal::SIGINT, _)) if pid == child => status = Some(0),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == child => status = Some(128 + signal as u8),
            Ok(WaitStatus::StillAlive) | Err(nix::Error::ECHILD) => return status,
            _ => {}
        }
    }
}

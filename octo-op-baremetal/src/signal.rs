//! Signals for an instance's main process, under either supervisor.

use nix::errno::Errno;
use octo_core::operator::{InstanceRef, Unit};
use octo_core::{Error, Result};

/// The main process of `instance`, which is among `units` if it runs.
pub fn main_process(units: &[Unit], instance: &InstanceRef) -> Option<u32> {
    let unit = units.iter().find(|unit| unit.identity.name == instance.unit.name)?;
    unit.instances.iter().find(|found| found.id == instance.id)?.pid
}

pub fn send(pid: Option<u32>, instance: &InstanceRef, signal: i32) -> Result<()> {
    let service = &instance.unit.service;
    let pid = pid.and_then(|pid| i32::try_from(pid).ok()).filter(|pid| *pid > 1);
    let pid = pid.ok_or_else(|| Error::not_found(format!("{service} is not running")))?;
    // SAFETY: it takes two numbers. nix's own `kill` knows no real-time signals.
    let sent = Errno::result(unsafe { nix::libc::kill(pid, signal) });
    sent.map(drop).map_err(|cause| Error::failed(format!("can't send the signal to {service}: {}", cause.desc())))
}

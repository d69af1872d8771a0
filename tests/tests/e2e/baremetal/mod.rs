//! The bare-metal operator, against real processes.

mod operator;
mod services;
mod state;
mod supervisor;
mod systemd;
pub mod users;

use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_core::operator::UnitSpec;
use octo_op_baremetal::{BareMetal, Launcher};
use octo_tests::{InstanceStatus, Sandbox};

fn launcher() -> Launcher {
    Launcher::helper(octo_tests::fixture().with_file_name("octo-keeper"))
}

fn factory() -> Arc<BareMetal> {
    Arc::new(BareMetal::new(launcher()))
}

fn unit(sandbox: &Sandbox, name: &str, argv: &[&str]) -> UnitSpec {
    let mut unit = UnitSpec::default();
    (unit.identity.name, unit.identity.service, unit.dir) = (name.into(), name.into(), sandbox.dir());
    unit.service.command = Some(argv.iter().map(|word| (*word).to_owned()).collect());
    unit.service.environment.insert("PATH".into(), Some("/usr/bin:/bin".into()));
    unit
}

/// What `status` says of a service's first instance.
fn instance(sandbox: &Sandbox, service: &str) -> InstanceStatus {
    sandbox.status().service(service).instances[0].clone()
}

/// The sandbox's processes whose command line is `words`, or has them as its first argument, in order.
fn processes(sandbox: &Sandbox, words: &str) -> Vec<u32> {
    let matches = |line: &str| line.trim() == words || line.split(' ').nth(1) == Some(words);
    let mut pids: Vec<_> =
        sandbox.processes().into_iter().filter(|(_, line)| matches(line)).map(|(pid, _)| pid).collect();
    pids.sort_unstable();
    pids
}

fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

//! Tests that need surroundings of their own, and run again inside them.

use std::process::Command;

use nix::unistd::geteuid;

use crate::{Backend, Sandbox, repository, run};

const INSIDE: &str = "OCTO_TEST_INSIDE";

/// Whether this process is a further run of a test.
pub fn is_rerun() -> bool {
    std::env::var_os(INSIDE).is_some()
}

/// Has `wrapper` run the calling test again, with [`is_rerun`] true.
pub fn rerun_in(wrapper: &mut Command) -> &mut Command {
    let test = std::thread::current().name().unwrap().to_owned();
    wrapper.arg(std::env::current_exe().unwrap()).args(["--nocapture", "--exact", &test]).env(INSIDE, "1")
}

/// Whether this is the run inside `wrapper`. If not, it makes that run of the calling test, and asserts that it passed.
fn is_inside(wrapper: &mut Command) -> bool {
    if !is_rerun() {
        run(rerun_in(wrapper)).ok().stdout_has("1 passed");
    }
    is_rerun()
}

/// A bare-metal sandbox beside a systemd user manager of its own, since a reload disturbs all who share one.
///
/// The first call runs the calling test again under `tests/lab/with-systemd`, and gives `None`, at which the test
/// returns.
pub fn beside_systemd() -> Option<Sandbox> {
    if !is_inside(&mut Command::new(repository().join("tests/lab/with-systemd"))) {
        return None;
    }
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    for name in ["XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"] {
        sandbox.set_env(name, std::env::var(name).unwrap());
    }
    Some(sandbox)
}

/// The address that the host has besides loopback, [in its own network](in_own_network).
pub const OUTER_ADDRESS: &str = "192.0.2.1";

/// A bare-metal sandbox in a network namespace of its own, where every port is free and may be opened. It gives
/// `None` as [`beside_systemd`] does.
pub fn in_own_network() -> Option<Sandbox> {
    if !is_inside(Command::new("unshare").arg(if geteuid().is_root() { "-n" } else { "-rn" })) {
        return None;
    }
    run(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
    run(Command::new("ip").args(["address", "add", OUTER_ADDRESS, "dev", "lo"])).ok();
    Some(Sandbox::new(Backend::BareMetal))
}

/// A bare-metal sandbox whose state folder is a disk of 64 MB. It gives `None` as [`beside_systemd`] does.
pub fn on_small_disk() -> Option<Sandbox> {
    // The mount ends with its namespace, so only the outer run can remove what is under it.
    let outer = tempfile::tempdir().unwrap();
    if !is_inside(Command::new("unshare").args(["--map-root-user", "--mount", "--net"]).env("TMPDIR", outer.path())) {
        return None;
    }
    run(Command::new("ip").args(["link", "set", "lo", "up"])).ok();
    let sandbox = Sandbox::new(Backend::BareMetal);
    run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=64m,X-mount.mkdir", "tmpfs"]).arg(sandbox.state_dir()))
        .ok();
    Some(sandbox)
}

//! A systemd user manager for one test. Tests can't share one: a reload that one asks for disturbs the others.

use std::process::Command;

use crate::{Backend, Sandbox, repository, run};

const INSIDE: &str = "OCTO_TEST_OWN_SYSTEMD";

/// A bare-metal sandbox beside a manager of its own.
///
/// The first call runs the calling test again under `tests/lab/with-systemd`, asserts that it passed there, and gives
/// `None`, at which the test returns.
pub fn beside_systemd() -> Option<Sandbox> {
    if std::env::var_os(INSIDE).is_none() {
        let mut again = Command::new(repository().join("tests/lab/with-systemd"));
        again.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
        run(again.env(INSIDE, "1")).ok().stdout_has("1 passed");
        return None;
    }
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    for name in ["XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"] {
        sandbox.set_env(name, std::env::var(name).unwrap());
    }
    Some(sandbox)
}

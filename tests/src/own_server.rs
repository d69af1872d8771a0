//! A new server for one test, which may reboot it, prune it, or need it to have never seen octoctl.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Backend, Outcome, Sandbox, repository, run};

/// The lab's shared server is the first.
const NUMBERS: std::ops::Range<u8> = 2..10;

/// As the lab's server, but with Docker's classic image store. It is deleted when this is dropped.
pub struct OwnServer {
    number: u8,
    _turn: File,
}

impl OwnServer {
    /// Makes and boots one.
    pub fn boot() -> Self {
        let take = |number: u8| {
            let turn = crate::lock_file(&format!("server-{number}"));
            turn.try_lock().ok().map(|()| Self { number, _turn: turn })
        };
        let server = crate::eventually_ok("a server is free", || NUMBERS.into_iter().find_map(take).ok_or("none is"));
        run(&mut server.lab("up")).ok();
        server
    }

    fn folder(&self) -> PathBuf {
        format!("{}-{}", crate::lab::variable("OCTO_TEST_SERVER"), self.number).into()
    }

    fn lab(&self, verb: &str) -> Command {
        let mut script = Command::new(repository().join("tests/lab/server"));
        script.arg(verb).env("OCTO_SERVER", self.folder()).env("OCTO_SERVER_NUMBER", self.number.to_string());
        script
    }

    /// Its address.
    pub fn address(&self) -> String {
        format!("10.213.{}.2", self.number)
    }

    /// The address at which it reaches this host.
    pub fn gateway(&self) -> String {
        format!("10.213.{}.1", self.number)
    }

    /// Cuts its power, and boots it.
    pub fn reboot(&self) {
        run(&mut self.lab("reboot")).ok();
    }

    /// One of its paths, as this host finds it.
    pub fn path(&self, absolute: &str) -> PathBuf {
        self.folder().join("root").join(absolute.trim_start_matches('/'))
    }

    /// Runs a shell line there, as root.
    #[track_caller]
    pub fn shell(&self, line: &str) -> Outcome {
        run(Command::new(self.ssh()).args(["root@server", line]))
    }

    /// An `ssh` to which it is `server`.
    pub fn ssh(&self) -> PathBuf {
        self.folder().join("bin/ssh")
    }

    /// A sandbox with that `ssh`, whose stack has yet to name the server.
    pub fn sandbox(&self) -> Sandbox {
        let mut sandbox = Sandbox::new(Backend::BareMetal);
        let bin = self.ssh().parent().map(Path::to_owned).unwrap();
        sandbox.set_env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()));
        sandbox
    }
}

impl Drop for OwnServer {
    fn drop(&mut self) {
        let _ = self.lab("down").output();
    }
}

//! What runs is what the revision says: after an update, a way back, a crash and a restart.

/// Makes the tests `NAME::builtin` and `NAME::systemd` of each `fn NAME(Processes)`.
macro_rules! on_both_supervisors {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn builtin() {
                super::$name(crate::revisions::Processes::builtin());
            }

            #[test]
            fn systemd() {
                let Some(sandbox) = octo_tests::beside_systemd() else { return };
                super::$name(crate::revisions::Processes { sandbox, supervisor: "systemd" });
            }
        }
    )+};
}

mod copies;
mod files;
mod folders;
mod ports;
mod programs;
mod supervision;
mod versions;

use std::ops::Deref;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::{Backend, Sandbox, dedent, eventually};

/// A sandbox whose stacks run under one of the supervisors.
pub struct Processes {
    sandbox: Sandbox,
    supervisor: &'static str,
}

impl Processes {
    fn builtin() -> Self {
        Self { sandbox: Sandbox::new(Backend::BareMetal), supervisor: "builtin" }
    }

    fn stack(&self, text: &str) {
        self.stack_at("octo.yaml", text);
    }

    fn stack_at(&self, path: &str, text: &str) {
        self.write(path, &format!("octoctl: {{supervisor: {}}}\n{}", self.supervisor, dedent(text)));
    }

    /// Writes a program that notes `version` in the home folder's `ran`, and then idles.
    fn release(&self, path: &str, version: &str) {
        self.script(path, &format!("echo {version} >\"{}/ran\"; exec sleep 300", self.home().display()));
    }

    /// The version that has started since this was last asked.
    fn ran(&self) -> String {
        let file = self.home().join("ran");
        let read = || std::fs::read_to_string(&file).unwrap_or_default();
        eventually("a version has started", || read().ends_with('\n'));
        let version = read().trim().to_owned();
        std::fs::remove_file(&file).unwrap();
        version
    }

    /// Kills the service's main process.
    fn crash(&self, service: &str) {
        let pid = self.status().service(service).instances[0].pid.unwrap();
        kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL).unwrap();
    }
}

impl Deref for Processes {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

//! The lab's server: a remote machine whose Docker has the containerd image store. `OCTO_TEST_SERVER` names its folder.
//!
//! A test that uses it has `containerd` and `docker` in its path.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::{Backend, Running, Sandbox, lab, run, spawn};

/// The address at which its published ports are found.
pub const ADDRESS: &str = "10.213.1.2";

fn folder() -> PathBuf {
    lab::variable("OCTO_TEST_SERVER").into()
}

/// Its engine, without ssh.
pub fn socket() -> String {
    format!("unix://{}/root/srv/docker.sock", folder().display())
}

/// A path of the server, as this host finds it.
pub fn path(absolute: &str) -> PathBuf {
    folder().join("root").join(absolute.trim_start_matches('/'))
}

/// The folder in which the local engine or the server's has a store for each project.
pub fn stores_of(engine: &str) -> PathBuf {
    static LOCAL: LazyLock<String> =
        LazyLock::new(|| lab::docker(&["info", "--format", "{{.DockerRootDir}}"]).stdout.trim().to_owned());
    let root = if engine == lab::DOCKER_HOST { PathBuf::from(&*LOCAL) } else { path("/var/lib/docker") };
    root.join("octocompose")
}

/// Which engine a test of images runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// The local one.
    Classic,
    /// The server's.
    Containerd,
}

impl Store {
    /// A sandbox on that engine.
    pub fn sandbox(self) -> Sandbox {
        match self {
            Self::Classic => Sandbox::new(Backend::Docker),
            Self::Containerd => Sandbox::on_server(),
        }
    }
}

impl Sandbox {
    /// A Docker sandbox whose commands go to the server through ssh. That engine has `@BUSYBOX@`, and reaches the registry.
    pub fn on_server() -> Self {
        let mut sandbox = Self::new(Backend::Docker);
        sandbox.engine = socket();
        sandbox.set_env("PATH", format!("{}/bin:{}", folder().display(), std::env::var("PATH").unwrap()));
        sandbox.set_env("DOCKER_HOST", "ssh://quick");
        if sandbox.docker(&["image", "inspect", &lab::busybox()]).code != 0 {
            sandbox.docker(&["pull", &lab::busybox()]).ok();
        }
        sandbox
    }

    /// Whether [`Sandbox::on_server`] made it.
    pub fn is_on_server(&self) -> bool {
        self.engine != lab::DOCKER_HOST
    }

    /// Lets the engine reach a port of this host's loopback at its own, while the result lives.
    pub fn lend_port(&self, port: u16) -> Option<Running> {
        if !self.is_on_server() {
            return None;
        }
        let mut ssh = self.program(folder().join("bin/ssh"));
        ssh.args(["-o", "ExitOnForwardFailure=yes", "-R", &format!("{port}:127.0.0.1:{port}"), "server"]);
        // The command begins once the port is forwarded, and ends with the connection.
        let tunnel = spawn(ssh.arg("while echo forwarded; do sleep 1; done"));
        tunnel.await_output("forwarded");
        Some(tunnel)
    }

    /// Prunes the images with the label `of=PROJECT`. An engine refuses a second prune while one runs.
    #[track_caller]
    pub fn prune_images(&self) {
        let turn = crate::lock_file("image-prune");
        turn.lock().expect("a turn to prune");
        self.docker(&["image", "prune", "--force", "--filter", &self.expand("label=of=@PROJECT@")]).ok();
    }

    /// Runs `docker` on the sandbox's engine, in the stack folder.
    #[track_caller]
    pub fn docker(&self, args: &[&str]) -> crate::Outcome {
        let mut command = lab::docker_command();
        command.env("DOCKER_HOST", &self.engine).current_dir(self.dir()).args(args);
        let mut outcome = run(&mut command);
        // The containerd store fails a listing during which another test deletes an image.
        let is_listing = matches!(args, ["image", "ls", ..] | ["images", ..]);
        for _ in 0..10 {
            if is_listing && outcome.code != 0 {
                outcome = run(&mut command);
            }
        }
        outcome
    }
}

/// Makes the tests `NAME::classic` and `NAME::containerd` of each `fn NAME(Store)`.
#[macro_export]
macro_rules! on_both_stores {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn classic() {
                super::$name($crate::server::Store::Classic);
            }

            #[test]
            fn containerd() {
                super::$name($crate::server::Store::Containerd);
            }
        }
    )+};
}

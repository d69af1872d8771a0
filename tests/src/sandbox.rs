use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::User;
use octo_core::operator::Context;
use tempfile::TempDir;

use crate::{Outcome, Running, Status, cleanup, lab, run, spawn};

/// Where a sandbox's stack runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Processes of this host.
    BareMetal,
    /// The local Docker engine.
    Docker,
    /// The lab's cluster.
    Kubernetes,
}

impl Backend {
    /// The name that `--operator` takes.
    pub fn operator(self) -> &'static str {
        match self {
            Self::BareMetal => "baremetal",
            Self::Docker => "docker-compose",
            Self::Kubernetes => "kubernetes",
        }
    }
}

/// The root of the source tree.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The `octoctl` that was built with the tests.
pub fn octoctl() -> PathBuf {
    built("octoctl")
}

/// A small HTTP server to run as a service. `tests/src/bin/octo-fixture.rs` describes it.
pub fn fixture() -> PathBuf {
    built("octo-fixture")
}

/// An HTTP server that keeps connections alive, and ends abruptly. `tests/src/bin/octo-webserver.rs` describes it.
pub fn webserver() -> PathBuf {
    built("octo-webserver")
}

fn built(name: &str) -> PathBuf {
    // Tests are in `deps`, one folder below the programs and the benchmarks.
    let me = std::env::current_exe().unwrap();
    let path = me.ancestors().skip(1).find(|dir| !dir.ends_with("deps")).unwrap().join(name);
    assert!(path.exists(), "{} is missing: run `cargo build --workspace` first", path.display());
    path
}

/// `text` without a first empty line, and without the indentation that all its lines share.
pub fn dedent(text: &str) -> String {
    let Some(text) = text.strip_prefix('\n') else { return text.to_owned() };
    let filled = text.lines().filter(|line| !line.trim().is_empty());
    let margin = filled.map(|line| line.len() - line.trim_start_matches(' ').len()).min().unwrap_or(0);
    text.trim_end_matches(' ').lines().map(|line| format!("{}\n", line.get(margin..).unwrap_or(""))).collect()
}

/// One test's world: a stack folder, a state folder, a home, and a project name that no other test has.
///
/// Commands run in the stack folder with only PATH, HOME, `OCTO_STATE_DIR`, the lab's `KUBECONFIG` on Kubernetes,
/// and what [`Sandbox::set_env`] adds. Dropping it removes the processes that were started in it, and the containers,
/// networks, volumes, images and namespaces whose names hold the project's name.
pub struct Sandbox {
    backend: Backend,
    project: String,
    root: TempDir,
    variables: BTreeMap<String, String>,
    others: Vec<Backend>,
    /// Where the test's own `docker` commands go.
    pub(crate) engine: String,
}

impl Sandbox {
    /// An empty sandbox. It panics if the backend's lab is missing.
    pub fn new(backend: Backend) -> Self {
        let root = tempfile::Builder::new().prefix("octo-").tempdir().unwrap();
        // Services may run as another user.
        std::fs::set_permissions(&root, PermissionsExt::from_mode(0o755)).unwrap();
        let project = format!("t{}", octo_core::text::random_id());
        let engine = lab::DOCKER_HOST.to_owned();
        let mut sandbox = Self { backend, project, root, variables: BTreeMap::new(), others: vec![], engine };
        for folder in [sandbox.dir(), sandbox.home()] {
            std::fs::create_dir(folder).unwrap();
        }
        sandbox.set_env("PATH", std::env::var("PATH").unwrap());
        sandbox.set_env("HOME", sandbox.home());
        sandbox.set_env("OCTO_STATE_DIR", sandbox.state_dir());
        sandbox.also(backend)
    }

    /// Lets the stack use a further backend, through `octoctl.targets` for example, and cleans up there too.
    #[must_use]
    pub fn also(mut self, backend: Backend) -> Self {
        match backend {
            Backend::BareMetal => {}
            Backend::Docker => drop(lab::registry()),
            Backend::Kubernetes => self.set_env("KUBECONFIG", lab::kubeconfig()),
        }
        self.others.push(backend);
        self
    }

    /// Where its stack runs.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// The project's name, which is also the stack folder's and the Kubernetes namespace's.
    pub fn project(&self) -> &str {
        &self.project
    }

    /// The stack folder.
    pub fn dir(&self) -> PathBuf {
        self.root.path().join(&self.project)
    }

    /// A path in the stack folder.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.dir().join(relative)
    }

    /// The value of `OCTO_STATE_DIR`.
    pub fn state_dir(&self) -> PathBuf {
        self.root.path().join("state")
    }

    /// The value of HOME.
    pub fn home(&self) -> PathBuf {
        self.root.path().join("home")
    }

    /// Sets a variable for all later commands.
    pub fn set_env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.variables.insert(name.to_owned(), value.as_ref().to_str().unwrap().to_owned());
    }

    /// What an operator of this sandbox is made from, for tests that use one directly.
    pub fn context(&self) -> Context {
        let mut context = Context::new(&self.project, self.dir(), self.state_dir());
        context.operator = self.backend.operator().to_owned();
        context.environment = self.variables.clone().into_iter().collect();
        if self.backend == Backend::Kubernetes {
            context.keys.insert("namespace".into(), self.project.clone().into());
        }
        context
    }

    /// `text`, [dedented](dedent), with these words replaced:
    ///
    /// | word | value |
    /// |---|---|
    /// | `@PROJECT@`, `@DIR@` | the project's name, the stack folder |
    /// | `@FIXTURE@` | the path of the [`fixture`], on this host and in `@IMAGE@` |
    /// | `@BUSYBOX@`, `@IMAGE@` | an image with BusyBox, one with the fixture too; on bare metal, only names |
    pub fn expand(&self, text: &str) -> String {
        let needs_images = self.others.iter().any(|backend| *backend != Backend::BareMetal);
        let image = |real: fn() -> String| if needs_images { real() } else { "localhost:5000/unused:lab".to_owned() };
        let words: [(&str, &dyn Fn() -> String); 5] = [
            ("@PROJECT@", &|| self.project.clone()),
            ("@DIR@", &|| self.dir().display().to_string()),
            ("@FIXTURE@", &|| fixture().display().to_string()),
            ("@BUSYBOX@", &|| image(lab::busybox)),
            ("@IMAGE@", &|| image(lab::fixture_image)),
        ];
        let fill = |text: String, (word, value): (&str, &dyn Fn() -> String)| {
            if text.contains(word) { text.replace(word, &value()) } else { text }
        };
        words.into_iter().fold(dedent(text), fill)
    }

    /// Writes [expanded](Sandbox::expand) text to a file of the stack folder, and gives its path.
    pub fn write(&self, relative: &str, text: &str) -> PathBuf {
        self.write_bytes(relative, self.expand(text).as_bytes())
    }

    /// Writes a file as it is given. A reader sees the old content or the new.
    pub fn write_bytes(&self, relative: &str, bytes: &[u8]) -> PathBuf {
        let (path, draft) = (self.path(relative), self.root.path().join(octo_core::text::random_id()));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(&draft, &path)).unwrap();
        path
    }

    /// Writes `octo.yaml`.
    pub fn stack(&self, text: &str) {
        self.write("octo.yaml", text);
    }

    /// Writes an executable `/bin/sh` script, and gives its path.
    pub fn script(&self, relative: &str, body: &str) -> PathBuf {
        // Another process writes it: a child forked while it was open here would make it "text file busy".
        let (path, text) = (self.path(relative), format!("#!/bin/sh\n{}", self.expand(body)));
        let mut install = Command::new("install");
        Running::with_input(install.args(["-D", "-m755", "/dev/stdin"]).arg(&path), text.as_bytes()).wait().ok();
        path
    }

    /// A file of the stack folder; empty if there is none.
    pub fn read(&self, relative: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(relative)).unwrap_or_default()).into_owned()
    }

    /// Replaces `old`, which must be there, in a file of the stack folder.
    #[track_caller]
    pub fn edit(&self, relative: &str, old: &str, new: &str) {
        let text = self.read(relative);
        assert!(text.contains(old), "no {old:?} in {relative}:\n{text}");
        self.write_bytes(relative, text.replace(old, new).as_bytes());
    }

    /// Copies what is in a folder of the [`repository`] to the stack folder.
    pub fn copy_from(&self, folder: &str) {
        run(Command::new("cp").arg("-R").arg(repository().join(folder).join(".")).arg(self.dir())).ok();
    }

    /// Any program, with the sandbox's folder and variables.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.dir()).env_clear().envs(&self.variables);
        command
    }

    /// As [`Sandbox::program`], for a user who has the local engine's socket and none of its folders, as most do.
    /// That user has a home and a state folder of their own.
    pub fn program_of_docker_group(&self, program: &Path) -> Command {
        let user = User::from_name("nobody").unwrap().unwrap().uid.as_raw();
        let group = std::fs::metadata(lab::DOCKER_HOST.trim_start_matches("unix://")).unwrap().gid();
        let home = self.root.path().join("member");
        std::fs::create_dir_all(&home).and_then(|()| chown(&home, Some(user), None)).unwrap();
        // The build folder may be closed to that user.
        let copy = home.join(program.file_name().unwrap());
        if program.is_absolute() && !copy.exists() {
            // A child of another test would hold a file of this process open, and so keep it from running.
            run(Command::new("cp").arg(program).arg(&copy)).ok();
        }
        let mut command = self.program(if program.is_absolute() { &copy } else { program });
        command.uid(user).gid(group).env("HOME", &home).env("OCTO_STATE_DIR", home.join("state"));
        command
    }

    /// `octoctl` with no arguments at all.
    pub fn bare_command(&self) -> Command {
        self.program(octoctl())
    }

    /// `octoctl` with the arguments that choose this sandbox's project, operator and namespace.
    pub fn command(&self) -> Command {
        let mut command = self.unnamed_command();
        command.args(["-p", &self.project]);
        command
    }

    /// As [`Sandbox::command`], but the folder gives the project its name.
    pub fn unnamed_command(&self) -> Command {
        let mut command = self.bare_command();
        command.args(["--operator", self.backend.operator()]);
        if self.backend == Backend::Kubernetes {
            command.args(["--set", &format!("octoctl.namespace={}", self.project)]);
        }
        command
    }

    /// Runs [`Sandbox::command`] with the words of `line`.
    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.spawn(line).wait()
    }

    /// Runs [`Sandbox::command`] with arguments that may hold spaces.
    #[track_caller]
    pub fn run_args(&self, args: &[&str]) -> Outcome {
        run(self.command().args(args))
    }

    /// Runs [`Sandbox::bare_command`] with the words of `line`.
    #[track_caller]
    pub fn run_bare(&self, line: &str) -> Outcome {
        run(self.bare_command().args(line.split_whitespace()))
    }

    /// Starts [`Sandbox::command`] in the background with the words of `line`.
    #[track_caller]
    pub fn spawn(&self, line: &str) -> Running {
        spawn(self.command().args(line.split_whitespace()))
    }

    /// What `status --json` says.
    #[track_caller]
    pub fn status(&self) -> Status {
        Status::new(self.run("status --json").ok().json())
    }

    /// The lines that a service has logged, without prefixes.
    #[track_caller]
    pub fn logs(&self, service: &str) -> Vec<String> {
        self.run_args(&["logs", "--no-prefix", service]).ok().lines()
    }

    /// Waits until a service has logged a line that holds `text`.
    #[track_caller]
    pub fn await_log(&self, service: &str, text: &str) {
        crate::eventually_ok(&format!("{service} logs {text:?}"), || {
            let logged = self.run_args(&["logs", "--no-prefix", service]);
            if logged.stdout.contains(text) { Ok(()) } else { Err(logged) }
        });
    }

    /// The `HOST:PORT` at which a test reaches a service with `ports: ["PUBLISHED:TARGET"]`: the published port on
    /// loopback or the server, or on Kubernetes the Service's own address.
    #[track_caller]
    pub fn address(&self, service: &str, published: u16, target: u16) -> String {
        if self.backend != Backend::Kubernetes {
            let host = if self.is_on_server() { crate::server::ADDRESS } else { "127.0.0.1" };
            return format!("{host}:{published}");
        }
        let found = self.kubectl(&["get", "service", service, "-o", "jsonpath={.spec.clusterIP}"]).ok();
        format!("{}:{target}", found.stdout)
    }

    /// Runs `kubectl` in the sandbox's namespace.
    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> Outcome {
        run(lab::kubectl_command().args(["--namespace", &self.project]).args(args))
    }

    /// The names of the Docker containers, running or not, whose names hold the project's.
    pub fn containers(&self) -> Vec<String> {
        self.docker(&["ps", "-a", "--filter", &format!("name={}", self.project), "--format", "{{.Names}}"]).ok().lines()
    }

    /// The id and command line of each live process that was started in the sandbox.
    pub fn processes(&self) -> Vec<(u32, String)> {
        cleanup::processes_of(self.root.path())
    }

    /// Ends all of them at once, with no warning.
    #[track_caller]
    pub fn cut_power(&self) {
        cleanup::end_processes(self.root.path());
        assert_eq!(self.processes(), [], "every process must be gone");
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Not through `octoctl down`: a test may have failed because that is broken.
        cleanup::end_processes(self.root.path());
        cleanup::shared_memory(self.root.path());
        for backend in &self.others {
            match backend {
                Backend::BareMetal => {}
                Backend::Docker => cleanup::docker(&self.engine, &self.project),
                Backend::Kubernetes => cleanup::kubernetes(&self.project),
            }
        }
    }
}

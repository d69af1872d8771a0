//! What this build adds to an engine: its operators, the plugins, and a home for agents.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use octo_core::engine::{AgentHost, Delivery};
use octo_core::operator::front::{Program, Task};
use octo_core::{Deployment, Engine, Environment, Error, Result, async_trait};
use rustix::process::{Resource, getrlimit, setrlimit};

/// Each built-in operator's feature, whether it is on, and the operator's names.
const BUILT_IN: [(&str, bool, &[&str]); 3] = [
    ("baremetal", cfg!(feature = "baremetal"), &["baremetal"]),
    ("docker", cfg!(feature = "docker"), &["docker-compose", "docker", "podman"]),
    ("kubernetes", cfg!(feature = "kubernetes"), &["kubernetes"]),
];

pub struct Host {
    #[cfg(feature = "baremetal")]
    launcher: octo_op_baremetal::Launcher,
    #[cfg_attr(not(feature = "docker"), expect(dead_code))]
    front: Option<Program>,
}

/// The names under which the keeper runs a deployment's helpers.
const AGENT: &str = "background";
const FRONT: &str = "front";

impl Host {
    /// In a process that was started as a keeper or a front, this never returns.
    pub fn hook() -> Self {
        #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
        use_built_in_lookups();
        Self {
            #[cfg(feature = "baremetal")]
            launcher: octo_op_baremetal::Launcher::hook(),
            front: octo_plugin::front::hook(),
        }
    }

    pub fn equip(self, mut engine: Engine, delivery: Option<Delivery>) -> Engine {
        #[cfg(feature = "baremetal")]
        {
            engine = engine.with_operator(octo_op_baremetal::BareMetal::new(self.launcher.clone()));
        }
        #[cfg(feature = "docker")]
        {
            engine = engine.with_operator(octo_op_docker::Docker::new().with_front(self.front.clone()).with_agent());
        }
        #[cfg(feature = "kubernetes")]
        {
            engine = engine.with_operator(octo_op_k8s::Kubernetes::new());
        }
        for (feature, _, names) in BUILT_IN.into_iter().filter(|(_, linked, _)| !linked) {
            let hint = format!("build octoctl with the cargo feature `{feature}` of octo-cli");
            engine = names.iter().fold(engine, |engine, name| engine.without_operator(name, &hint));
        }
        let plugins = octo_plugin::Standard::new(engine.environment(), engine.state_dir());
        let agents =
            Agents { host: self, environment: engine.environment().clone(), state_dir: engine.state_dir().into() };
        let engine = engine.with_agent_host(agents);
        match delivery {
            Some(delivery) => {
                #[cfg(feature = "https")]
                let plugins = plugins.with_trust(delivery.trust);
                engine.with_plugins(plugins).with_errand(delivery.errand)
            }
            None => engine.with_plugins(plugins),
        }
    }

    /// Runs `argv` under the keeper, which restarts it if it dies.
    #[cfg(feature = "baremetal")]
    async fn keep_running(&self, name: &str, argv: &[String], environment: &Environment, dir: &Path) -> Result<()> {
        self.background(name, dir).ensure(argv, environment).await
    }

    #[cfg(feature = "baremetal")]
    fn background(&self, name: &str, dir: &Path) -> octo_op_baremetal::Background {
        octo_op_baremetal::Background::new(self.launcher.clone(), dir).named(name)
    }

    /// Runs `argv` in a session of its own. A helper that finds another at work ends by itself.
    #[cfg(not(feature = "baremetal"))]
    async fn keep_running(&self, name: &str, argv: &[String], environment: &Environment, _dir: &Path) -> Result<()> {
        use std::os::fd::{BorrowedFd, RawFd};
        use std::process::Stdio;

        let open = std::fs::read_dir("/dev/fd").into_iter().flatten().flatten();
        let open: Vec<RawFd> =
            open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|fd| *fd > 2).collect();
        let mut command = tokio::process::Command::new(&argv[0]);
        command.args(&argv[1..]).env_clear().envs(environment.iter()).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: the closure makes only system calls that are safe after a fork, and the forked child has no other
        // thread. On a descriptor that was closed meanwhile, the call only fails.
        unsafe {
            command.pre_exec(move || {
                for fd in &open {
                    let _ = rustix::io::fcntl_setfd(BorrowedFd::borrow_raw(*fd), rustix::io::FdFlags::CLOEXEC);
                }
                Ok(rustix::process::setsid().map(drop)?)
            })
        };
        command.spawn().map(drop).map_err(|cause| Error::failed(format!("can't run the {name} process: {cause}")))
    }
}

struct Agents {
    host: Host,
    environment: Environment,
    state_dir: PathBuf,
}

#[async_trait]
impl AgentHost for Agents {
    async fn ensure(&self, deployment: &Deployment) -> Result<()> {
        let prompted = deployment.prompted().await?;
        let variables = self.environment.iter().filter(|(name, _)| !prompted.iter().any(|prompted| prompted == name));
        let environment = anchored(variables.collect(), &self.state_dir)?;
        self.host.keep_running(AGENT, &own_command("agent", deployment)?, &environment, deployment.agent_dir()).await
    }

    #[cfg(feature = "baremetal")]
    async fn dismiss(&self, deployment: &Deployment) -> Result<()> {
        self.host.background(AGENT, deployment.agent_dir()).stop().await
    }

    async fn ensure_front(&self, deployment: &Deployment) -> Result<bool> {
        let task = Task::Serve(deployment.dir().to_owned());
        let argv = Vec::from_iter([text_of(&this_program()?)?].into_iter().chain(task.arguments()?));
        // It faces the network, so it gets none of the caller's variables.
        let environment = anchored(Environment::default(), &self.state_dir)?;
        self.host.keep_running(FRONT, &argv, &environment, deployment.agent_dir()).await.map(|()| true)
    }

    #[cfg(feature = "baremetal")]
    async fn dismiss_front(&self, deployment: &Deployment) -> Result<()> {
        self.host.background(FRONT, deployment.agent_dir()).stop().await
    }
}

/// On a server: what a caller has sent for this command, and the variables to go on with. A process that was started to
/// attend to a caller does that, and gives its exit status.
#[cfg(feature = "baremetal")]
pub fn caller(environment: Environment) -> Result<(Option<Delivery>, Environment), ExitCode> {
    use octo_op_baremetal::server;

    let fail = |cause: &dyn std::fmt::Display| {
        eprintln!("error: {cause}");
        ExitCode::FAILURE
    };
    if std::env::args_os().nth(1).is_some_and(|word| word == server::ATTEND_FLAG) {
        let runtime = tokio::runtime::Runtime::new().map_err(|cause| fail(&cause))?;
        let attended = runtime.block_on(server::attend(&environment));
        // A thread that waits for input would never end.
        runtime.shutdown_background();
        return Err(attended.map_or_else(|cause| fail(&cause), |()| ExitCode::SUCCESS));
    }
    let received = server::delivery(&environment).map_err(|error| fail(&error))?;
    Ok(received.map_or((None, environment), |(delivery, environment)| (Some(delivery), environment)))
}

#[cfg(not(feature = "baremetal"))]
pub fn caller(environment: Environment) -> Result<(Option<Delivery>, Environment), ExitCode> {
    Ok((None, environment))
}

/// `environment` for a process that runs in another folder.
pub fn anchored(mut environment: Environment, state_dir: &Path) -> Result<Environment> {
    environment.set("OCTO_STATE_DIR", text_of(state_dir)?);
    for name in ["KUBECONFIG", "DOCKER_CONFIG", "DOCKER_CERT_PATH"] {
        let Some(paths) = environment.non_empty(name) else { continue };
        let paths = std::env::split_paths(paths).filter_map(|path| std::path::absolute(path).ok());
        if let Some(paths) = std::env::join_paths(paths).ok().and_then(|paths| paths.into_string().ok()) {
            environment.set(name, paths);
        }
    }
    Ok(environment)
}

/// The command line of one of the hidden commands that take a deployment's folder.
pub fn own_command(name: &str, deployment: &Deployment) -> Result<Vec<String>> {
    Ok(vec![text_of(&this_program()?)?, name.to_owned(), text_of(deployment.dir())?])
}

pub fn this_program() -> Result<PathBuf> {
    let path =
        std::env::current_exe().map_err(|cause| Error::failed(format!("can't find this program's file: {cause}")))?;
    // Linux marks the path once an upgrade has replaced the file.
    Ok(path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or(path.clone(), PathBuf::from))
}

fn text_of(path: &Path) -> Result<String> {
    path.to_str().map(str::to_owned).ok_or_else(|| Error::usage(format!("the path {} is not UTF-8", path.display())))
}

/// A large stack needs a few descriptors for each service, and the usual limit is 1,024.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(65_536);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted);
        let _ = setrlimit(Resource::Nofile, limit);
    }
}

/// A static glibc would load this machine's modules for other sources of names, and crash if they are of another version.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_lookups() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    for (database, sources) in
        [(c"passwd", c"files"), (c"group", c"files"), (c"initgroups", c"files"), (c"hosts", c"files dns")]
    {
        // SAFETY: both are C strings that last, and no other thread runs yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}

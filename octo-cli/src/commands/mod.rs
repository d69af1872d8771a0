//! What each command does.

mod autostart;
mod change;
mod config;
#[cfg(feature = "kubernetes")]
pub mod controller;
mod copies;
mod dev;
mod exec;
mod foreground;
mod forward;
mod history;
mod instance;
mod list;
mod logs;
mod manual;
#[cfg(feature = "conformance")]
pub mod operator;
mod plan;
mod secrets;
#[cfg(feature = "baremetal")]
mod server;
mod status;
mod tail;
#[cfg(feature = "https")]
mod trust;

pub use change::why_kept;
pub use copies::copy_to_remove;
pub use dev::develop;
pub use exec::exit_status;
pub use foreground::{requests_to_stop, stop_services};
pub use instance::index;
pub use logs::Printer;
#[cfg(feature = "dashboard")]
pub use status::{health_tone, ports_of, state_of};
#[cfg(feature = "dashboard")]
pub use tail::Sink;
pub use tail::Tail;

use octo_core::engine::{ApplyOptions, Cancel, ImageOptions, ReconcileOptions};
use octo_core::operator::PrepareMode;
use octo_core::{Deployment, Engine, Project, Result, Source};

use crate::args::{Command, Config, Wait};
use crate::console::Console;
use crate::signals;

/// One run of the program.
pub struct Session {
    pub engine: Engine,
    pub source: Source,
    pub console: Console,
    /// This is a server, and the command was given on another machine.
    pub is_sent: bool,
    /// `--quiet` itself was given, and not just a level of logging.
    pub is_terse: bool,
}

/// Runs a command that needs no stack and no place for state; `None` for any other.
pub fn run_without_engine(command: &Command, console: &Console) -> Option<Result<u8>> {
    let done = match command {
        Command::Completions { shell } => manual::completions(*shell, console),
        Command::Man { dir } => manual::pages(dir, console),
        Command::Reference => console.write(manual::reference()),
        Command::Version { check: false, json } => history::version(None, *json, console),
        Command::Config { command: Some(Config::Schema { format }) } => {
            config::print(&octo_core::config::schema(), *format, console)
        }
        #[cfg(feature = "kubernetes")]
        Command::Controller(controller::Command::Manifests { image, installation }) => {
            controller::manifests(image, installation, console)
        }
        _ => return None,
    };
    Some(done.map(|()| 0))
}

impl Session {
    /// Gives the exit status.
    pub async fn run(&self, command: Command) -> Result<u8> {
        #[cfg(feature = "baremetal")]
        let trip = server::Trip::of(&command);
        let status = Box::pin(self.run_here(command)).await;
        #[cfg(feature = "baremetal")]
        let status = self.here_or_there(status, trip).await;
        status
    }

    /// As [`Session::run`], for the `words` that follow `compose`.
    #[cfg_attr(not(feature = "baremetal"), expect(unused_variables))]
    pub async fn run_compose(&self, cli: &crate::compose::args::Cli, words: Vec<String>) -> Result<u8> {
        let status = Box::pin(crate::compose::run(self, cli)).await;
        #[cfg(feature = "baremetal")]
        let status = self.here_or_there(status, server::Trip::of_compose(cli, words)).await;
        status
    }

    /// Takes the command to a server, if its `status` here says that it belongs there.
    #[cfg(feature = "baremetal")]
    async fn here_or_there(&self, status: Result<u8>, trip: server::Trip) -> Result<u8> {
        // That is known as soon as the files are read, so nothing has been done yet.
        if let Some(address) = status.as_ref().err().and_then(octo_core::Error::server) {
            return Box::pin(self.go_to(address, trip)).await;
        }
        if let Some(error) = status.as_ref().err().filter(|_| self.is_sent) {
            use octo_op_baremetal::server::{Outcome, tell_outcome};
            tell_outcome(Outcome::of(error));
        }
        status
    }

    async fn run_here(&self, command: Command) -> Result<u8> {
        let done = match command {
            Command::Start(start) if start.foreground => return self.foreground(&start).await,
            Command::Plan { scope, json, reveal, exit_code } => {
                return self.plan(&scope, json, reveal, exit_code).await;
            }
            Command::Exec { attach, index, command } => return self.exec(&attach, index, &command).await,
            Command::Run(run) => return self.run_once(&run).await,
            Command::Attach(join) => return self.attach_to(&join).await,
            Command::Signal { signal, services, index } => self.signal(signal, services, index).await,
            Command::Cp(copy) => self.copy(&self.attach(&[copy.service()?]).await?, &copy).await,
            Command::Action { service, name: Some(name), param, json } => {
                return self.action(&service, &name, param, json).await;
            }
            Command::Action { service, name: None, json, .. } => self.actions(&service, json).await,
            Command::Start(start) if start.dry_run => {
                self.plan(&start.scope, start.json, start.reveal, false).await.map(drop)
            }
            Command::Start(start) => self.start(&start).await,
            Command::Stop(stop) => self.stop(stop).await,
            Command::Restart(stop) => self.restart(stop).await,
            Command::Scale { counts, force, wait } => self.scale(counts, force, &wait).await,
            Command::Down { only, volumes, remove_orphans } => self.down(only.services, volumes, remove_orphans).await,
            Command::Forget { target } => self.forget(&target).await,
            Command::Status { only, json, watch: true, plain, .. } => {
                self.watch_status(&only.services, json, plain).await
            }
            Command::Status { only, json, all, .. } => self.status(&only.services, json, all).await,
            Command::Dev { services, plain } => self.dev(services, plain).await,
            Command::Copies { command, json } => self.copies(command, json).await,
            Command::Logs(logs) => self.logs(&logs).await,
            Command::Ls(json) => self.list(json).await,
            Command::Port { service, port } => self.port(service, port.as_deref()).await,
            Command::Forward { words, address } => self.forward(&words, address).await,
            Command::Build(build) => {
                self.prepare(&build.only.services, build.mode(), build.images(self.engine.environment())).await
            }
            Command::Pull(only) => self.prepare(&only.services, PrepareMode::Pull, ImageOptions::default()).await,
            Command::Check { only, json } => self.check(&only.services, json).await,
            Command::Events { follow, since, json } => self.events(follow, since, json).await,
            Command::Graph { format } => self.graph(format).await,
            Command::Config { command } => self.config(command).await,
            Command::Render { document, shape } => self.render(&document, shape).await,
            Command::History(json) => self.history(json).await,
            Command::Rollback { revision, force, dry_run, reveal, wait, json } => {
                self.rollback(revision, force, dry_run, reveal, &wait, json).await
            }
            Command::Upgrade { version, dry_run, wait, json } => {
                self.upgrade(version.as_deref(), dry_run, &wait, json).await
            }
            Command::Version { json, .. } => {
                history::version(Some(self.load(&[]).await?.updates().await?), json, &self.console)
            }
            #[cfg(feature = "https")]
            Command::Trust(command) => self.trust(command).await,
            #[cfg(not(feature = "https"))]
            Command::Trust(_) => Err(octo_core::Error::unsupported("this program can't check signatures")
                .with_hint("build it with the cargo feature `https`")),
            Command::Secrets(command) => self.secrets(command).await,
            Command::Reconcile { report_only, watch, listen } => {
                let (project, mut options) = (self.load(&[]).await?, ReconcileOptions::default());
                (options.report_only, options.watch, options.listen) = (report_only, watch, listen);
                options.cancel = self.cancel()?;
                self.console.show_events();
                project.reconcile(&options).await
            }
            Command::Autostart(command) => self.autostart(command).await,
            #[cfg(feature = "kubernetes")]
            Command::Controller(command) => self.controller(command).await,
            #[cfg(feature = "conformance")]
            Command::Operator(command) => self.operator(command).await,
            Command::Agent { dir } => {
                self.console.plain();
                self.engine.reopen(&dir).await?.run_agent().await
            }
            Command::StationedAgent => {
                self.console.plain();
                self.engine.run_stationed_agent(&self.cancel()?).await
            }
            Command::VisitAgent => {
                let request = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
                self.console.line(self.engine.answer_visit(&request).await)
            }
            Command::Dial { service, port } => self.dial(&service, port).await,
            Command::Boot { dir } => self.boot(&dir).await,
            Command::Shutdown { dir } => self.shutdown(&dir).await,
            Command::Completions { .. } | Command::Man { .. } | Command::Reference | Command::Compose { .. } => Ok(()),
        };
        done.map(|()| 0)
    }

    /// Naming a service makes it active, whatever its profiles.
    pub fn source_with(&self, services: &[String]) -> Source {
        let mut source = self.source.clone();
        source.services = services.to_vec();
        source
    }

    pub async fn load(&self, services: &[String]) -> Result<Project> {
        self.engine.load(&self.source_with(services)).await
    }

    /// For commands that must work when the files don't load.
    async fn attach(&self, services: &[String]) -> Result<Deployment> {
        self.engine.attach(&self.source_with(services)).await
    }

    /// Whether the person who reads the output is on another machine than the services.
    fn is_far_from(&self, deployment: &Deployment) -> bool {
        self.is_sent || deployment.is_remote()
    }

    pub fn cancel(&self) -> Result<Cancel> {
        signals::cancel(&self.console)
    }

    /// Runs work that takes no [`Cancel`] until it ends or Ctrl-C drops it, then takes away its progress.
    pub async fn interruptible<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = signals::until(&self.cancel()?, work).await;
        self.console.finish();
        result
    }

    /// The options of a change that Ctrl-C cancels.
    fn options(&self, wait: &Wait) -> Result<ApplyOptions> {
        let mut options = ApplyOptions::default();
        (options.timeout, options.cancel) = (wait.timeout, self.cancel()?);
        options.wait_lock = wait.wait_lock;
        Ok(options)
    }
}

//! The `octoctl` command line, as a library. A program with one more operator is a `main` of one expression:
//!
//! ```no_run
//! # fn with(mine: impl octo_core::operator::OperatorFactory + 'static) -> std::process::ExitCode {
//! octo_cli::Octoctl::new().with_operator(mine).main()
//! # }
//! ```
//!
//! The cargo features `baremetal`, `docker` and `kubernetes` each add an operator, and `k8s-latest` chooses the
//! version of `k8s-openapi`. `https` adds what needs TLS or PGP, `dashboard` what `dev` and `status --watch` show on a
//! terminal, and `conformance` adds `operator check`. All are on by default.

mod args;
mod commands;
mod compose;
mod console;
#[cfg(feature = "dashboard")]
mod dashboard;
mod host;
mod reaper;
mod signals;

use std::process::ExitCode;
use std::time::Duration;

use octo_core::engine::Delivery;
use octo_core::operator::OperatorFactory;
use octo_core::{Engine, Environment, Error, ErrorKind, Result};
use tokio::runtime::Handle;

use crate::args::{Cli, Command, Global, Level};
use crate::commands::Session;
use crate::console::Console;
use crate::host::Host;

/// An `octoctl` program.
#[derive(Default)]
pub struct Octoctl {
    additions: Vec<Box<dyn FnOnce(Engine) -> Engine>>,
}

impl Octoctl {
    /// The stock program, with the operators of this crate's features.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an operator. It wins over a built-in one of the same name.
    #[must_use]
    pub fn with_operator(mut self, factory: impl OperatorFactory + 'static) -> Self {
        self.additions.push(Box::new(|engine| engine.with_operator(factory)));
        self
    }

    /// Runs the command on this process's command line, and gives its exit status.
    ///
    /// Call it first in `main`, before any thread or async runtime: it takes over the process, with its signals
    /// and its terminal, and the program runs itself again for its background helpers.
    pub fn main(self) -> ExitCode {
        octo_core::wording::keep_commands();
        let host = Host::hook();
        let environment = Environment::from_process();
        let (delivery, environment) = match host::caller(environment) {
            Ok(received) => received,
            Err(status) => return status,
        };
        let (cli, words) = match compose::invocation::words_by_name() {
            Some(words) => (Cli::of_compose(words.clone()), [vec!["compose".to_owned()], words].concat()),
            None => (Cli::from_process(), args::words()),
        };
        let setting = Setting { additions: self.additions, host, environment, delivery };
        ExitCode::from(match cli.command {
            Command::Compose { words: own } => {
                setting.run_compose(cli.global, &compose::parse::command_line(&own), words)
            }
            command => setting.run(cli.global, command),
        })
    }
}

/// What either command line runs in.
struct Setting {
    additions: Vec<Box<dyn FnOnce(Engine) -> Engine>>,
    host: Host,
    environment: Environment,
    delivery: Option<Delivery>,
}

impl Setting {
    fn run(self, mut global: Global, command: Command) -> u8 {
        global.copy = commands::copy_to_remove(&command).or(global.copy);
        let console = Console::new(global.level(), None, &self.environment);
        conclude(&console, exit_status, || {
            if matches!(&command, Command::Start(start) if start.foreground)
                && let Some(status) = reaper::stand_above(&self.environment)?
            {
                return Ok(status);
            }
            if let Some(status) = commands::run_without_engine(&command, &console) {
                return status;
            }
            self.in_session(global, &console, async |session| session.run(command).await)
        })
    }

    /// `words` are the whole command line, as octoctl on a server must get it.
    fn run_compose(mut self, mut global: Global, cli: &compose::args::Cli, words: Vec<String>) -> u8 {
        global.extend(&cli.global);
        let effects = cli.apply_to(&mut self.environment).and_then(|()| cli.effects(&self.environment));
        let level = Some(global.level()).filter(|level| *level != Level::Info).unwrap_or(cli.level());
        let console = Console::new(level, effects.as_ref().ok().copied(), &self.environment);
        let status_of = |error: &Error| if error.kind() == ErrorKind::Cancelled { signals::INTERRUPTED } else { 1 };
        conclude(&console, status_of, || {
            effects?;
            if let Some(status) = compose::run_without_engine(cli, &self.environment, &console) {
                return status;
            }
            compose::invocation::follow_docker(&self.environment);
            self.in_session(global, &console, async |session| {
                Session { engine: compose::equip(cli, session.engine)?, ..session }.run_compose(cli, words).await
            })
        })
    }

    fn in_session(
        self,
        global: Global,
        console: &Console,
        work: impl AsyncFnOnce(Session) -> Result<u8>,
    ) -> Result<u8> {
        let Self { additions, host, environment, delivery } = self;
        host::raise_descriptor_limit();
        let workers = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
        let runtime = runtime.map_err(|cause| Error::failed(format!("can't start a thread: {cause}")))?;
        let status = runtime.block_on(async {
            let is_terse = global.quiet;
            let source = delivery.as_ref().map_or_else(|| global.source(&environment), |it| Ok(it.source.clone()))?;
            let is_sent = delivery.is_some();
            let engine =
                host.equip(Engine::new(environment)?.with_runtime(Handle::current()), delivery).with_all_operators();
            let engine = engine.with_reporter(console.reporter()).with_prompter(console.clone());
            let engine = additions.into_iter().fold(engine, |engine, add| add(engine));
            work(Session { engine, source, console: console.clone(), is_sent, is_terse }).await
        });
        // A thread that waits for input would never end.
        runtime.shutdown_timeout(Duration::from_millis(50));
        status
    }
}

/// Does `work`, shows its error if it has one, and gives the exit status.
fn conclude(console: &Console, status_of: fn(&Error) -> u8, work: impl FnOnce() -> Result<u8>) -> u8 {
    console.show_diagnostics();
    let status = work().unwrap_or_else(|error| {
        console.error(&error);
        status_of(&error)
    });
    console.finish();
    status
}

fn exit_status(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::Config | ErrorKind::Usage => 2,
        ErrorKind::Cancelled => signals::INTERRUPTED,
        _ => 1,
    }
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

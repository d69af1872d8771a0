//! The `octoctl` command line, as a library. A program with one more operator is a `main` of one expression:
//!
//! ```no_run
//! # fn with(mine: impl octo_core::operator::OperatorFactory + 'static) -> std::process::ExitCode {
//! octo_cli::Octoctl::new().with_operator(mine).main()
//! # }
//! ```
//!
//! The cargo features `baremetal`, `docker` and `kubernetes` each add an operator, and `k8s-latest` chooses the
//! version of `k8s-openapi`. All are on by default.

mod args;
mod commands;
mod console;
mod host;
mod reaper;
mod signals;

use std::process::ExitCode;
use std::time::Duration;

use octo_core::engine::Delivery;
use octo_core::operator::OperatorFactory;
use octo_core::{Engine, Environment, Error, ErrorKind, Result};

use crate::args::{Cli, Command};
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
        let host = Host::hook();
        let environment = Environment::from_process();
        let (delivery, environment) = match host::caller(environment) {
            Ok(received) => received,
            Err(status) => return status,
        };
        let cli = Cli::from_process();
        let console = Console::new(cli.global.level(), &environment);
        console.show_diagnostics();
        let status = self.run(cli, host, environment, delivery, &console).unwrap_or_else(|error| {
            console.error(&error);
            exit_status(&error)
        });
        console.finish();
        ExitCode::from(status)
    }

    fn run(
        self,
        cli: Cli,
        host: Host,
        environment: Environment,
        delivery: Option<Delivery>,
        console: &Console,
    ) -> Result<u8> {
        if matches!(&cli.command, Command::Start(start) if start.foreground)
            && let Some(status) = reaper::stand_above(&environment)?
        {
            return Ok(status);
        }
        if let Some(status) = commands::run_without_engine(&cli.command, console) {
            return status;
        }
        host::raise_descriptor_limit();
        let workers = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
        let runtime = runtime.map_err(|cause| Error::failed(format!("can't start a thread: {cause}")))?;
        let status = runtime.block_on(async {
            let source =
                delivery.as_ref().map_or_else(|| cli.global.source(&environment), |it| Ok(it.source.clone()))?;
            let is_sent = delivery.is_some();
            let engine = host.equip(Engine::new(environment)?, delivery).with_all_operators();
            let engine = engine.with_reporter(console.reporter()).with_prompter(console.clone());
            let engine = self.additions.into_iter().fold(engine, |engine, add| add(engine));
            Session { engine, source, console: console.clone(), is_sent }.run(cli.command).await
        });
        // A thread that waits for input would never end.
        runtime.shutdown_timeout(Duration::from_millis(50));
        status
    }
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

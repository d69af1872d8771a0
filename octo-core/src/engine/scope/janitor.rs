//! The process that removes a scoped stack. It waits for the end of its input, which comes however the owner ends.
//!
//! It writes two lines: an empty one once it is out of reach of the owner's signals, and later its result.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};
use serde_json::json;

use super::Scope;
use crate::engine::{Deployment, Engine};
use crate::event::Reporter;
use crate::{Backoff, Error, ErrorKind, Result};

pub(super) const FLAG: &str = "--octo-janitor";
const RETRIES: usize = 4;
/// How long the owner waits while another has the lock.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Janitor {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Janitor {
    pub fn start(scope: &str, deployment: &Deployment) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| Error::failed(format!("can't start the janitor: {cause}"));
        if !cfg!(target_env = "gnu") {
            // It would get no arguments before `main`, and so run that.
            return Err(Error::unsupported("a scoped stack needs a program that is built for glibc"));
        }
        let engine = deployment.engine();
        // This path still leads to the program once a rebuild has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.args([FLAG, scope]).arg(deployment.dir());
        command.env_clear().envs(engine.environment().iter()).env("OCTO_STATE_DIR", engine.state_dir());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut process = command.spawn().map_err(|cause| failed(&cause))?;
        let mut answers = BufReader::new(process.stdout.take().ok_or_else(|| failed(&"it has no output"))?);
        let mut greeting = String::new();
        answers.read_line(&mut greeting).map_err(|cause| failed(&cause))?;
        if greeting != "\n" {
            let _ = process.kill().and_then(|()| process.wait());
            return Err(failed(&"this program hasn't become one")
                .with_hint("use `scope!` in the executable itself, and keep LD_LIBRARY_PATH in its environment"));
        }
        Ok(Self { process, answers })
    }

    /// Has it remove the stack, and waits for that, unless it must itself wait for the lock.
    pub fn finish(mut self) -> Result<()> {
        // A word, since a child that the owner has forked would keep the input open.
        let _ = self.process.stdin.take().map(|mut input| input.write_all(b"\n"));
        let mut answer = String::new();
        let _ = self.answers.read_line(&mut answer);
        std::thread::spawn(move || self.process.wait());
        serde_json::from_str(&answer).unwrap_or_else(|_| Err(Error::failed("the janitor has died")))
    }
}

pub(super) fn serve(scope: &Scope, dir: &Path) -> ! {
    // SAFETY: it installs no handler. Rust does the same, but only on its way to `main`.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
    let _ = nix::unistd::setsid();
    let _ = nix::sys::prctl::set_name(c"octo-janitor");
    std::process::exit(attend(scope, dir).is_err().into())
}

fn attend(scope: &Scope, dir: &Path) -> Result<()> {
    let mut owner = take_output().map_err(Error::failed)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failed)?;
    let _entered = runtime.enter();
    // Before the greeting, so that nothing is started which it couldn't remove.
    let engine = scope.engine()?.with_runtime(runtime.handle().clone()).with_reporter(Reporter::default());
    let engine = engine.with_lock_patience(PATIENCE);
    let _ = writeln!(owner);
    let _ = std::io::stdin().read_exact(&mut [0]);

    let mut owner = Some(owner);
    let mut answer = |result: &Result<()>| owner.take().map(|mut owner| writeln!(owner, "{}", json!(result)));
    let mut pauses = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
    let mut failures = 0;
    loop {
        match runtime.block_on(remove(&engine, dir)) {
            // The holder may be a task of the very thread that waits for the answer.
            Err(error) if error.kind() == ErrorKind::Locked => {
                answer(&Err(error.with_hint("the stack is removed once that has ended")));
                continue;
            }
            // What a killed owner had asked of the backend may still arrive, and be in the way.
            Err(_) if failures < RETRIES => failures += 1,
            removed => {
                answer(&removed);
                return removed;
            }
        }
        std::thread::sleep(pauses.next_wait());
    }
}

/// The way to the owner. What the user's code prints goes nowhere from now on.
fn take_output() -> std::io::Result<File> {
    let output = std::io::stdout().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    Ok(output.into())
}

async fn remove(engine: &Engine, dir: &Path) -> Result<()> {
    match engine.reopen(dir).await {
        // The owner has removed it, or never came to record it.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        deployment => deployment?.remove_copy().await,
    }
}

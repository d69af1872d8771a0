//! The process that removes a scoped stack. It waits for the end of its input, which comes however the owner ends.
//!
//! It writes two lines: an empty one once it is out of reach of the owner's signals, and at last its result.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};

use super::Scope;
use crate::engine::Deployment;
use crate::{Backoff, Error, ErrorKind, Result};

pub(super) const FLAG: &str = "--octo-janitor";
/// Longer than the lease of an owner that was killed with the lock.
const PATIENCE: Duration = Duration::from_secs(120);
const ATTEMPTS: usize = 5;

pub(super) struct Janitor {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Janitor {
    pub fn start(scope: &str, deployment: &Deployment) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| Error::failed(format!("can't start the janitor: {cause}"));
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

    /// Has it remove the stack, and waits for that.
    pub fn finish(mut self) -> Result<()> {
        // A word, since a child that the owner has forked would keep the input open.
        let _ = self.process.stdin.take().map(|mut input| input.write_all(b"\n"));
        let mut answer = String::new();
        let _ = self.answers.read_line(&mut answer);
        let _ = self.process.wait();
        serde_json::from_str(&answer).unwrap_or_else(|_| Err(Error::failed("the janitor has died")))
    }
}

pub(super) fn serve(scope: &Scope, dir: &Path) -> ! {
    // SAFETY: it installs no handler. Rust does the same, but only on its way to `main`.
    let _ = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
    let _ = nix::unistd::setsid();
    let _ = nix::sys::prctl::set_name(c"octo-janitor");
    let mut output = std::io::stdout();
    let _ = writeln!(output);
    let _ = std::io::stdin().read_exact(&mut [0]);
    let removed = remove(scope, dir);
    let _ = writeln!(output, "{}", serde_json::json!(removed));
    std::process::exit(removed.is_err().into())
}

fn remove(scope: &Scope, dir: &Path) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::failed)?;
    let engine = scope.engine()?.with_runtime(runtime.handle().clone()).with_lock_patience(PATIENCE);
    let attempt = || match runtime.block_on(engine.reopen(dir)) {
        // The owner has removed it, or never came to record it.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        deployment => runtime.block_on(deployment?.remove_copy()),
    };
    // What a killed owner had asked of the backend may still arrive, and be in the way.
    let mut pauses = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
    for _ in 1..ATTEMPTS {
        if attempt().is_ok() {
            return Ok(());
        }
        std::thread::sleep(pauses.next_wait());
    }
    attempt()
}

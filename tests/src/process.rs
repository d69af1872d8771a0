use std::fmt;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

/// How long a command may run.
const DEADLINE: Duration = Duration::from_secs(240);

/// Runs a command to its end, with no input.
#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    spawn(command).wait()
}

/// Starts a command in the background, with no input.
#[track_caller]
pub fn spawn(command: &mut Command) -> Running {
    Running::with_input(command, b"")
}

/// Whether a process exists and is no zombie.
pub fn is_alive(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

/// A command that is running. It is killed when this is dropped.
pub struct Running {
    line: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    /// Starts a command that reads `input`.
    #[track_caller]
    pub fn with_input(command: &mut Command, input: &[u8]) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        // Files, not pipes: nothing has to drain them.
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let appending = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        let mut stdin = tempfile::tempfile().unwrap();
        stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
        match command.stdin(stdin).stdout(appending(&stdout)).stderr(appending(&stderr)).spawn() {
            Ok(child) => Self { line, child, stdout, stderr },
            Err(error) => panic!("can't run `{line}`: {error}; tests/run installs what the tests need"),
        }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its output so far.
    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    /// Its error output so far.
    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    /// Whether it has ended.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits until its output or error output holds `text`.
    #[track_caller]
    pub fn await_output(&self, text: &str) {
        crate::eventually_ok(&format!("`{}` prints {text:?}", self.line), || {
            let all = self.stdout() + &self.stderr();
            if all.contains(text) { Ok(()) } else { Err(all) }
        });
    }

    /// Sends it a signal, unless it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if !self.has_ended() {
            kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
        }
    }

    /// Sends SIGKILL, and waits for its end.
    pub fn kill(mut self) -> Outcome {
        self.signal(Signal::SIGKILL);
        self.wait()
    }

    /// Sends SIGINT, as Ctrl-C does, and waits for its end.
    pub fn interrupt(mut self) -> Outcome {
        self.signal(Signal::SIGINT);
        self.wait()
    }

    /// Waits for its end, and panics if that takes minutes.
    #[track_caller]
    pub fn wait(self) -> Outcome {
        match self.wait_for(DEADLINE) {
            Ok(outcome) => outcome,
            Err(outcome) => panic!("still running after {DEADLINE:?}\n{outcome}"),
        }
    }

    /// Waits for its end; `Err` if it had to be killed at `limit`.
    pub fn wait_for(mut self, limit: Duration) -> Result<Outcome, Outcome> {
        let began = Instant::now();
        while !self.has_ended() && began.elapsed() < limit {
            std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(20)));
        }
        let in_time = self.has_ended();
        self.signal(Signal::SIGKILL);
        let status = self.child.wait().unwrap();
        let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
        let outcome = Outcome { line: self.line.clone(), code, stdout: self.stdout(), stderr: self.stderr() };
        if in_time { Ok(outcome) } else { Err(outcome) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned()
}

/// How a command ended. Its assertions chain, and a failed one shows the command and all it printed.
#[derive(Clone, Debug)]
pub struct Outcome {
    line: String,
    /// Its exit status; 128 plus the number for a signal.
    pub code: i32,
    /// Its output.
    pub stdout: String,
    /// Its error output.
    pub stderr: String,
}

impl Outcome {
    /// Asserts exit status 0.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Asserts an exit status.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == code, "expected exit status {code}\n{self}");
        self
    }

    /// Asserts that stdout holds `text`.
    #[track_caller]
    pub fn stdout_has(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout\n{self}");
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn stderr_has(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr\n{self}");
        self
    }

    /// Asserts that stdout or stderr holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "expected {text:?}\n{self}");
        self
    }

    /// Asserts that neither stdout nor stderr holds `text`.
    #[track_caller]
    pub fn lacks(self, text: &str) -> Self {
        assert!(!self.stdout.contains(text) && !self.stderr.contains(text), "did not expect {text:?}\n{self}");
        self
    }

    /// The lines of stdout.
    pub fn lines(&self) -> Vec<String> {
        self.stdout.lines().map(str::to_owned).collect()
    }

    /// Stdout, read as JSON.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("expected JSON on stdout: {error}\n{self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { line, code, stdout, stderr } = self;
        write!(f, "$ {line}\nexit status {code}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

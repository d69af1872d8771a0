//! Child processes that can't outlive their caller.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use octo_core::model::Span;
use octo_core::operator::Capture;
use octo_core::plugin::{ToolCall, ToolOutput};
use octo_core::{Environment, Error, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

/// A process group that is killed when this is dropped, or when this process dies.
///
/// Its leader is a shell that waits for the end of a pipe from us. Unlike a parent-death signal, that also reaches
/// grandchildren, and isn't tied to a thread. As long as the leader isn't reaped, the group's id can't be reused.
#[derive(Debug)]
pub(crate) struct Group(Option<std::process::Child>);

impl Group {
    /// A new group. On a host without a shell it is only a name for the child's own group.
    pub fn new() -> Self {
        let mut leader = std::process::Command::new("/bin/sh");
        leader.args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0", "octo-tool-guard"]).env_clear();
        leader.current_dir("/").process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(leader.spawn().ok())
    }

    /// What to give to `Command::process_group`.
    pub fn id(&self) -> i32 {
        self.0.as_ref().map_or(0, |leader| leader.id().cast_signed())
    }

    /// Kills every member. `child` is the process that was started in the group.
    pub fn kill(&self, child: u32) {
        let id = self.0.as_ref().map_or(child, std::process::Child::id);
        let _ = killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = &mut self.0 {
            let _ = killpg(Pid::from_raw(leader.id().cast_signed()), Signal::SIGKILL);
            let _ = leader.wait();
        }
    }
}

/// A running child. Dropping it also kills those of its descendants that have left the group.
struct Tree {
    child: tokio::process::Child,
    group: Group,
}

impl Drop for Tree {
    fn drop(&mut self) {
        let Some(root) = self.child.id() else { return };
        for pid in family(root.cast_signed()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        self.group.kill(root);
    }
}

/// `root` and its descendants, as far as `/proc` shows them.
fn family(root: i32) -> Vec<i32> {
    let with_parent = |entry: std::fs::DirEntry| {
        let pid: i32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        let parent: i32 = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some((pid, parent))
    };
    let mut rest: Vec<_> = std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent).collect();
    let (mut found, mut next) = (vec![root], 0);
    while let Some(&current) = found.get(next) {
        found.extend(rest.extract_if(.., |(_, parent)| *parent == current).map(|(pid, _)| pid));
        next += 1;
    }
    found
}

/// Calls `spawn` until the file isn't busy: one that was just written stays open in any child that another thread
/// has forked and not yet executed.
pub(crate) async fn spawn<T>(program: &Path, mut spawn: impl FnMut() -> std::io::Result<T>) -> Result<T> {
    let mut tries = 0;
    loop {
        let cause = match spawn() {
            Ok(child) => return Ok(child),
            Err(cause) => cause,
        };
        let hint = match cause.raw_os_error() {
            Some(nix::libc::ETXTBSY) if tries < 200 => {
                tries += 1;
                tokio::time::sleep(Duration::from_millis(25)).await;
                continue;
            }
            Some(nix::libc::ENOENT) if program.is_file() => "its interpreter or its working folder is missing",
            Some(nix::libc::ENOEXEC) => "a script needs a #! line, and a binary must be built for this host",
            Some(nix::libc::EACCES) => "make it executable with `chmod +x`",
            _ => "check that it is installed",
        };
        return Err(Error::failed(format!("can't run {}: {cause}", program.display())).with_hint(hint));
    }
}

/// An exit status as a shell gives it.
pub(crate) fn status_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// A command with exactly these variables.
pub(crate) fn command(program: &Path, environment: &Environment, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(environment.iter()).current_dir(dir);
    command
}

pub(crate) async fn run_tool(program: &Path, call: &ToolCall) -> Result<ToolOutput> {
    run(command(program, &call.env, &call.dir).args(&call.args), &call.stdin, call.timeout).await
}

/// Runs `command` to its end, and then ends whatever it left behind.
pub(crate) async fn run(command: &mut Command, input: &[u8], timeout: Duration) -> Result<ToolOutput> {
    let group = Group::new();
    let program = Path::new(command.as_std().get_program()).to_owned();
    command.process_group(group.id()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut tree = Tree { child: spawn(&program, || command.spawn()).await?, group };
    let (pid, stdin) = (tree.child.id(), tree.child.stdin.take());
    let (stdout, stderr) = (Capture::default(), Capture::default());
    let output = futures::future::join(
        keep(tree.child.stdout.take(), stdout.clone()),
        keep(tree.child.stderr.take(), stderr.clone()),
    );
    let mut output = std::pin::pin!(futures::future::maybe_done(output));
    let feed = async {
        if let Some(mut stdin) = stdin {
            // A tool need not read its input.
            let _ = stdin.write_all(input).await;
        }
    };
    let serve = async {
        futures::future::join(feed, &mut output).await;
        std::future::pending().await
    };
    let status = tokio::select! {
        status = tree.child.wait() => Some(status),
        never = serve => never,
        () = tokio::time::sleep(timeout) => None,
    };
    pid.into_iter().filter(|_| status.is_some()).for_each(|pid| tree.group.kill(pid));
    drop(tree);
    // A daemon that left the group may hold the pipes open for ever.
    let _ = tokio::time::timeout(Duration::from_secs(2), output).await;
    let (stdout, stderr) = (stdout.text(), stderr.text());
    match status {
        Some(status) => Ok(crate::tool_output(status_code(status.map_err(Error::failed)?), stdout, stderr)),
        // Not stdout: a secret source prints its secrets there.
        None => Err(Error::failed(format!("it timed out after {}", Span(timeout))).with_details(last_lines(&stderr))),
    }
}

async fn keep(pipe: Option<impl AsyncRead + Unpin>, mut capture: Capture) {
    let Some(mut pipe) = pipe else { return };
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
        let _ = capture.write_all(&buffer[..count]).await;
    }
}

/// As much of a program's output as suits an error.
pub(crate) fn last_lines(output: &str) -> Vec<String> {
    let mut lines: Vec<String> = output.lines().rev().take(20).map(|line| line.chars().take(500).collect()).collect();
    lines.reverse();
    lines
}

//! Gets this program onto a server, once for each version, and starts it there.

use std::path::{Path, PathBuf};
use std::time::Duration;

use octo_core::event::Reporter;
use octo_core::ssh::Address;
use octo_core::{Environment, Error, Result, text};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::sys::OWN_PROGRAM;

/// The only argument of `octoctl` as an attendant.
pub const ATTEND_FLAG: &str = "--attend-caller";
/// Names an `octoctl` that is built for the server, where this one isn't.
const PROGRAM_VARIABLE: &str = "OCTO_SERVER_PROGRAM";
const PROGRAMS: &str = "$HOME/.local/share/octocompose/programs";
/// Begins each line of ours, since a login may print others.
const MARK: &str = "octocompose:";
/// What the attendant says once it runs.
pub(super) const GREETING: &str = "octocompose: attending\n";

pub(super) struct Session {
    pub input: ChildStdin,
    pub output: BufReader<ChildStdout>,
    pub ssh: Ssh,
}

pub(super) struct Ssh {
    child: Child,
    address: Address,
}

impl Ssh {
    async fn said(&mut self) -> String {
        let mut said = String::new();
        if let Some(mut errors) = self.child.stderr.take() {
            let _ = tokio::time::timeout(Duration::from_secs(5), errors.read_to_string(&mut said)).await;
        }
        said
    }

    /// Why the connection has ended.
    pub async fn explain(&mut self) -> Error {
        let said = self.said().await;
        self.address.explain(&said)
    }
}

/// One line, with no quote that a login shell would read differently from another.
fn script(hash: &str, size: usize) -> String {
    let lines = [
        format!(r#"d="{PROGRAMS}/{hash}""#),
        format!(r#"if [ -x "$d/octoctl" ]; then echo {MARK} has $(uname -sm); else echo {MARK} lacks $(uname -sm)"#),
        format!(
            r#"mkdir -p "$d" && head -c {size} >"$d/$$" && [ $(wc -c <"$d/$$") -eq {size} ] && chmod 755 "$d/$$" && sync "$d/$$" && mv "$d/$$" "$d/octoctl" || {{ rm -f "$d/$$"; exit 1; }}; fi"#
        ),
        format!(r#"exec "$d/octoctl" {ATTEND_FLAG}"#),
    ];
    format!("'{}'", lines.join("; "))
}

/// Whether any version of `octoctl` has been sent to this login, as one must have been for processes to run there.
pub async fn has_octoctl(address: &Address, environment: &Environment) -> bool {
    let command = ["sh".to_owned(), "-c".to_owned(), format!(r#"'test -d "{PROGRAMS}"'"#)];
    let Ok(child) = address.run(&command, environment) else { return false };
    child.wait_with_output().await.is_ok_and(|output| output.status.success())
}

/// The machine that an ELF program is for, as `uname -m` calls it.
fn machine_of(program: &[u8]) -> Option<&'static str> {
    match program.strip_prefix(b"\x7fELF")?.get(14..16)? {
        [62, 0] => Some("x86_64"),
        [183, 0] => Some("aarch64"),
        [243, 0] => Some("riscv64"),
        _ => None,
    }
}

impl Session {
    pub async fn open(address: &Address, environment: &Environment, reporter: &Reporter) -> Result<Self> {
        let path = environment.non_empty(PROGRAM_VARIABLE).map_or(Path::new(OWN_PROGRAM).to_owned(), PathBuf::from);
        let program =
            std::fs::read(&path).map_err(|cause| Error::usage(format!("can't read {}: {cause}", path.display())))?;
        let command = ["sh".to_owned(), "-c".to_owned(), script(&text::sha256(&program)[..32], program.len())];
        let mut child = address.run(&command, environment).map_err(|cause| address.explain(&cause.to_string()))?;
        let (Some(input), Some(output)) = (child.stdin.take(), child.stdout.take()) else {
            return Err(address.explain(""));
        };
        let mut session = Self { input, output: BufReader::new(output), ssh: Ssh { child, address: address.clone() } };
        let Some(words) = session.next_words().await else { return Err(session.ssh.explain().await) };
        let hint = format!("set {PROGRAM_VARIABLE} to this version of octoctl, built for that server");
        let (has_it, system) = words.split_once(' ').map(|(word, system)| (word == "has", system)).unwrap_or_default();
        if let Some(own) = machine_of(&program).map(|machine| format!("Linux {machine}")).filter(|own| own != system) {
            return Err(
                Error::unsupported(format!("{address} runs {system}, and this octoctl is for {own}")).with_hint(hint)
            );
        }
        if !has_it {
            reporter.note(format!("sending octoctl to {address}"));
            // If this fails, the server has said why.
            let _ = session.input.write_all(&program).await;
        }
        if session.next_words().await.is_some() {
            return Ok(session);
        }
        let said = session.ssh.said().await;
        // ssh keeps this status for its own failures.
        if session.ssh.child.wait().await.is_ok_and(|status| status.code().is_none_or(|code| code == 255)) {
            return Err(address.explain(&said));
        }
        let error = Error::failed(format!("can't run octoctl on {address}: {}", said.trim()));
        Err(if said.contains("GLIBC") || said.contains("shared libraries") { error.with_hint(hint) } else { error })
    }

    /// The rest of the next line of ours. `None` at the end of the output.
    async fn next_words(&mut self) -> Option<String> {
        loop {
            let mut line = vec![];
            self.output.read_until(b'\n', &mut line).await.ok().filter(|length| *length > 0)?;
            if let Some((_, words)) = String::from_utf8_lossy(&line).split_once(MARK) {
                return Some(words.trim().to_owned());
            }
        }
    }
}

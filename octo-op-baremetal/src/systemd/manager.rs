//! A systemd manager, reached through `systemctl`.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use nix::unistd::{User, geteuid};
use octo_core::{Environment, Error, Result, files};
use tokio::process::Command;

/// A unit's properties, by name.
pub type Properties = HashMap<String, String>;

#[derive(Clone, Debug)]
pub struct Manager {
    /// The system's manager, rather than the user's own.
    pub is_system: bool,
    environment: Environment,
}

impl Manager {
    /// The system's manager for root where that runs, and otherwise the user's.
    pub fn new(environment: &Environment) -> Self {
        let is_system = geteuid().is_root() && Path::new("/run/systemd/private").exists();
        let wanted = ["PATH", "HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "DBUS_SESSION_BUS_ADDRESS"];
        let mut environment: Environment =
            environment.iter().filter(|(name, value)| wanted.contains(name) && !value.is_empty()).collect();
        if environment.get("XDG_RUNTIME_DIR").is_none() {
            environment.set("XDG_RUNTIME_DIR", format!("/run/user/{}", geteuid()));
        }
        Self { is_system, environment }
    }

    /// Where the unit file `name` belongs.
    pub fn unit_path(&self, name: &str) -> PathBuf {
        if self.is_system {
            return Path::new("/etc/systemd/system").join(name);
        }
        let home =
            || self.environment.get("HOME").map(PathBuf::from).or_else(|| Some(User::from_uid(geteuid()).ok()??.dir));
        let config = self.environment.get("XDG_CONFIG_HOME").map(PathBuf::from);
        config.unwrap_or_else(|| home().unwrap_or_default().join(".config")).join("systemd/user").join(name)
    }

    /// A folder in memory that is the manager's user's.
    pub fn runtime_dir(&self) -> PathBuf {
        if self.is_system { "/run" } else { self.environment.get("XDG_RUNTIME_DIR").unwrap_or_default() }.into()
    }

    /// Writes a unit file, and tells whether it differs from what was there.
    pub fn install(&self, name: &str, text: &str) -> Result<bool> {
        let path = self.unit_path(name);
        if files::read(&path)?.is_some_and(|old| old == text.as_bytes()) {
            return Ok(false);
        }
        files::replace(&path, text.as_bytes(), false)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644)).map_err(|cause| Error::io("write", &path, &cause))?;
        Ok(true)
    }

    /// One of systemd's programs, not yet started.
    pub fn tool(&self, program: &str) -> Result<Command> {
        let missing = || Error::unavailable(format!("there is no {program} on PATH")).with_hint("this needs systemd");
        let path = self.environment.find_program(program, Path::new("/")).ok_or_else(missing)?;
        let mut command = Command::new(path);
        command.env_clear().envs(self.environment.iter()).arg("--no-pager");
        command.stdin(Stdio::null()).kill_on_drop(true);
        Ok(command)
    }

    /// Runs `systemctl` and gives what it printed.
    pub async fn systemctl(&self, args: &[&str]) -> Result<String> {
        let mut command = self.tool("systemctl")?;
        command.arg(if self.is_system { "--system" } else { "--user" }).arg("--no-ask-password").args(args);
        let output =
            command.output().await.map_err(|cause| Error::unavailable(format!("can't run systemctl: {cause}")))?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let complaint = String::from_utf8_lossy(&output.stderr);
        let first = complaint.lines().next().unwrap_or("it gave no reason");
        if complaint.contains("Failed to connect") || complaint.contains("not been booted with systemd") {
            return Err(Error::unavailable(format!("can't reach systemd: {first}")).with_hint(
                "systemd must run this host; a user also needs a login session, or `loginctl enable-linger`",
            ));
        }
        Err(Error::failed(format!("systemctl {}: {first}", args.first().unwrap_or(&""))))
    }

    /// The `wanted` properties, separated by commas, of each of `units` in order.
    pub async fn show(&self, units: &[&str], wanted: &str) -> Result<Vec<Properties>> {
        let text = self
            .systemctl(&[&["show", "--all", "--timestamp=us+utc", "--property", wanted, "--"], units].concat())
            .await?;
        let pair = |line: &str| line.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
        Ok(text.split("\n\n").map(|block| block.lines().filter_map(pair).collect()).collect())
    }
}

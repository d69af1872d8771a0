use std::fmt;
use std::path::{Path, PathBuf};

use nix::unistd::{User, geteuid};
use octo_core::{Environment, Error, Result, files};

use crate::host::checked_name;
use crate::systemd::{Manager, UnitText, command_line, quoted, text};

/// A systemd unit that starts a stack at boot, and stops it in order at shutdown.
///
/// It is a unit of the system for root where systemd runs the host, and otherwise one of the user.
#[derive(Clone, Debug)]
pub struct Autostart {
    unit: String,
    manager: Manager,
}

/// Whether a stack comes back after a reboot. `Display` tells a person.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct AutostartStatus {
    /// The unit's name.
    pub unit: String,
    /// Its file, if there is one.
    pub path: Option<PathBuf>,
    /// Whether systemd starts it.
    pub enabled: bool,
    /// systemd's word for its state, such as `active` or `failed`.
    pub state: String,
    /// It is a user's unit that runs only while the user is logged in.
    pub needs_lingering: bool,
    /// The program that it would run, if that has been moved or deleted.
    pub missing_program: Option<PathBuf>,
}

impl Autostart {
    /// The unit `octocompose-NAME.service`. `environment` leads to `systemctl` and the user's manager.
    pub fn new(name: impl AsRef<str>, environment: &Environment) -> Self {
        Self { unit: format!("octocompose-{}.service", name.as_ref()), manager: Manager::new(environment) }
    }

    /// Writes and enables the unit, without starting it.
    ///
    /// The commands run in `dir` with the variables of `env`, which every user may read, and after the units
    /// `after`, such as `docker.service`. A start that fails is left as it is, and kills nothing.
    pub async fn enable(
        &self,
        start_argv: &[String],
        stop_argv: &[String],
        env: &Environment,
        dir: &Path,
        after: &[&str],
    ) -> Result<()> {
        let mut unit = UnitText::new();
        unit.section("Unit").set("Description", text(&format!("OctoCompose stack in {}", dir.display()))?);
        let network = self.manager.is_system.then_some("network-online.target");
        for other in network.iter().chain(after) {
            unit.set("Wants", quoted(other)).set("After", quoted(other));
        }
        let dir = text(&dir.to_string_lossy())?;
        unit.section("Service").set("Type", "oneshot").set("RemainAfterExit", "yes").set("WorkingDirectory", dir);
        for (name, value) in env.iter() {
            unit.set("Environment", quoted(&format!("{name}={value}")));
        }
        unit.set("ExecStart", command_line(start_argv)).set("ExecStop", command_line(stop_argv));
        // The services live in this unit's cgroup. One that fails, or that the kernel kills, mustn't end the others.
        unit.set("KillMode", "process").set("OOMPolicy", "continue").set("TasksMax", "infinity");
        unit.set("TimeoutStartSec", "infinity").set("TimeoutStopSec", "10min");
        unit.section("Install")
            .set("WantedBy", if self.manager.is_system { "multi-user.target" } else { "default.target" });

        // Asking first leaves no file behind where there is no systemd.
        self.status().await?;
        self.manager.install(&self.unit, &unit.finish())?;
        self.manager.systemctl(&["enable", &self.unit]).await.map(drop)
    }

    /// Disables and removes the unit. The stack keeps running, and it is no error if there is no unit.
    pub async fn disable(&self) -> Result<()> {
        let path = self.manager.unit_path(checked_name(&self.unit)?);
        if !path.exists() {
            return Ok(());
        }
        self.manager.systemctl(&["disable", "--no-reload", &self.unit]).await?;
        files::remove(&path)?;
        self.manager.systemctl(&["daemon-reload"]).await.map(drop)
    }

    /// Asks systemd about the unit.
    pub async fn status(&self) -> Result<AutostartStatus> {
        let shown = self.manager.show(&[checked_name(&self.unit)?], "ActiveState,UnitFileState,ExecStart").await?;
        let properties = shown.first().ok_or_else(|| Error::failed("systemctl show printed nothing"))?;
        let property = |name: &str| properties.get(name).cloned().unwrap_or_default();
        let user = User::from_uid(geteuid()).ok().flatten();
        let lingers = user.is_some_and(|user| Path::new("/var/lib/systemd/linger").join(user.name).exists());
        let path = Some(self.manager.unit_path(&self.unit)).filter(|path| path.exists());
        let start = property("ExecStart");
        let program =
            start.strip_prefix("{ path=").and_then(|rest| rest.split_once(" ; argv[]=")).map(|(path, _)| path);
        Ok(AutostartStatus {
            missing_program: program.map(PathBuf::from).filter(|program| !program.exists()),
            unit: self.unit.clone(),
            enabled: path.is_some() && property("UnitFileState") == "enabled",
            path,
            state: property("ActiveState"),
            needs_lingering: !self.manager.is_system && !lingers,
        })
    }
}

impl fmt::Display for AutostartStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(path) = self.path.as_ref().filter(|_| self.enabled) else { return f.write_str("disabled") };
        write!(f, "enabled: {} ({})", path.display(), self.state)?;
        if let Some(program) = &self.missing_program {
            write!(f, "\nit won't start, as {} is gone; run `octoctl autostart enable` again", program.display())?;
        }
        if self.needs_lingering {
            f.write_str("\nit starts at your login, not at boot, until you run `loginctl enable-linger`")?;
        }
        Ok(())
    }
}

//! What we keep about each systemd unit, and what it and systemd's properties say together.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use nix::sys::signal::Signal;
use octo_core::operator::{Identity, Instance, Published, State, Unit};
use octo_core::{Error, Result, Timestamp, files};
use serde::{Deserialize, Serialize};

use super::manager::Properties;

/// What [`Record::describe`] reads.
pub const PROPERTIES: &str =
    "Id,ActiveState,SubState,Result,MainPID,NRestarts,ExecMainCode,ExecMainStatus,ExecMainStartTimestamp";

/// systemd forgets all about a unit that isn't active, so the unit writes these two files of its folder itself.
/// This one has how often it has ended, and how it did the last time, as in `2 exited 7` or `1 killed TERM`.
pub const ENDED: &str = "ended";
/// Has a word if the unit was told to stop, rather than ending by itself.
pub const STOPPED: &str = "stopped";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub identity: Identity,
    /// The systemd unit's name.
    pub unit: String,
    /// The unit isn't ours: the service only stands for it.
    pub is_borrowed: bool,
    pub id: String,
    pub created: Timestamp,
    pub ports: Vec<Published>,
    pub volatile: bool,
    /// How long all its processes together have to stop.
    pub grace: Option<Duration>,
    /// The services that it depended on when it was applied.
    pub depends_on: Vec<String>,
}

impl Record {
    pub fn write(&self, folder: &Path) -> Result<()> {
        files::replace(&folder.join("record"), &serde_json::to_vec(self).map_err(Error::state)?, false)
    }

    /// The unit in `folder`, given what systemd shows of it.
    pub fn describe(&self, folder: &Path, shown: &Properties) -> Unit {
        let property = |name: &str| shown.get(name).map_or("", String::as_str);
        let number = |name| property(name).parse::<i32>().unwrap_or(0);
        let (endings, last) = endings(folder);
        let current = match number("ExecMainCode") {
            0 => None,
            nix::libc::CLD_EXITED => Some(number("ExecMainStatus")),
            _ => Some(128 + number("ExecMainStatus")),
        };
        let exit_code = current.or(last);
        let was_stopped = || fs::read_to_string(folder.join(STOPPED)).is_ok_and(|word| !word.trim().is_empty());
        let state = match (property("ActiveState"), exit_code) {
            ("active", _) if self.identity.role.ends() && property("SubState") == "exited" => State::Completed,
            ("active" | "reloading" | "refreshing", _) => State::Running,
            ("activating", _) if property("SubState").contains("auto-restart") => State::Backoff,
            ("activating", _) if property("SubState") == "condition" && endings > 0 => State::Backoff,
            ("activating", _) => State::Starting,
            ("deactivating", _) => State::Stopping,
            _ if was_stopped() => State::Stopped,
            ("failed", None | Some(0)) => State::Failed,
            (_, Some(code)) => State::after(code),
            (_, None) if self.is_borrowed && self.identity.role.ends() => State::Completed,
            (_, None) => State::Stopped,
        };
        let mut instance = Instance::new(&self.id, state);
        instance.pid = Some(number("MainPID").cast_unsigned()).filter(|pid| *pid > 0);
        instance.exit_code = exit_code;
        instance.restarts = match state {
            _ if self.is_borrowed => number("NRestarts").cast_unsigned(),
            State::Starting | State::Running | State::Stopping => endings,
            _ => endings.saturating_sub(1),
        };
        instance.started = time(property("ExecMainStartTimestamp"));
        instance.reason = Some(property("Result"))
            .filter(|result| {
                state != State::Stopped && !["", "success", "exit-code", "signal", "exec-condition"].contains(result)
            })
            .map(str::to_owned);
        if !state.has_ended() {
            instance.ports.clone_from(&self.ports);
        }
        Unit::new(self.identity.clone(), [instance])
    }
}

fn endings(folder: &Path) -> (u32, Option<i32>) {
    let text = fs::read_to_string(folder.join(ENDED)).unwrap_or_default();
    let mut words = text.split_whitespace();
    let count = words.next().and_then(|count| count.parse().ok()).unwrap_or(0);
    let status = match (words.next(), words.next()) {
        (Some("exited"), Some(status)) => status.parse().ok(),
        (_, Some(signal)) => Some(128 + format!("SIG{signal}").parse::<Signal>().map_or(0, |signal| signal as i32)),
        _ => None,
    };
    (count, status)
}

/// Reads `Fri 2026-12-25 17:00:17.791762 UTC`.
fn time(text: &str) -> Option<Timestamp> {
    let civil: DateTime = text.split_once(' ')?.1.strip_suffix(" UTC")?.parse().ok()?;
    TimeZone::UTC.to_timestamp(civil).ok()
}

/// The records of one project.
#[derive(Clone)]
pub struct Records {
    pub dir: PathBuf,
    pub project: String,
}

impl Records {
    /// The name of the systemd unit that we make for `name`. A project's name has no dot.
    pub fn unit_name(&self, name: &str) -> String {
        format!("octo-{}.{name}.service", self.project)
    }

    /// A damaged record gives what its name says, so that the unit can still be removed.
    pub fn get(&self, name: &str) -> Result<Option<Record>> {
        let salvage = |_| {
            let mut record = Record { unit: self.unit_name(name), id: name.to_owned(), ..Record::default() };
            (record.identity.name, record.identity.service) = (name.to_owned(), name.to_owned());
            record
        };
        let bytes = files::read(&self.dir.join(name).join("record"))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_else(salvage)))
    }

    pub fn all(&self) -> Result<Vec<Record>> {
        let entries = match fs::read_dir(&self.dir) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(vec![]),
            entries => entries.map_err(|cause| Error::io("read", &self.dir, &cause))?,
        };
        let mut names: Vec<_> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names.iter().filter_map(|name| self.get(name).transpose()).collect()
    }
}

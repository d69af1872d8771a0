//! One instance in memory. No task runs it: it is advanced to the present whenever someone looks.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::shell::{Pause, Script, Surroundings};
use crate::Timestamp;
use crate::model::{Healthcheck, Map};
use crate::operator::{Check, Command, Health, Instance, LogLine, State, UnitSpec};

const BACKOFF: Duration = Duration::from_millis(50);

/// A project's files.
#[derive(Default)]
pub(super) struct Disk {
    /// Units share all their files, as on a host layout. Otherwise they share only volumes.
    pub shared: bool,
    pub volumes: BTreeSet<String>,
    /// By the volume or instance that holds them, and their path in it.
    pub files: std::collections::BTreeMap<(Holder, String), String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Holder {
    Host,
    Volume(String),
    Instance(String),
}

/// A disk as one instance sees it, and what it prints.
pub(super) struct View<'a> {
    disk: &'a mut Disk,
    spec: Arc<UnitSpec>,
    id: String,
    pub stdin: String,
    /// Each line, and whether it went to stderr.
    pub printed: Vec<(String, bool)>,
}

impl View<'_> {
    fn locate(&self, path: &str) -> (Holder, String) {
        let in_volume = self.spec.service.volumes.iter().find_map(|mount| {
            let inside = Path::new(path).strip_prefix(&mount.target).ok()?;
            Some((Holder::Volume(mount.named_volume()?.to_owned()), inside.display().to_string()))
        });
        match in_volume {
            _ if self.disk.shared => (Holder::Host, path.to_owned()),
            Some(place) => place,
            None => (Holder::Instance(self.id.clone()), path.to_owned()),
        }
    }
}

impl Surroundings for View<'_> {
    fn print(&mut self, line: String, to_stderr: bool) {
        self.printed.push((line, to_stderr));
    }

    fn read(&self, path: &str) -> Option<String> {
        match self.spec.files.iter().find(|file| file.path == Path::new(path)) {
            Some(file) => Some(String::from_utf8_lossy(&file.content).into_owned()),
            None if path == "/dev/stdin" => Some(self.stdin.clone()),
            None => self.disk.files.get(&self.locate(path)).cloned(),
        }
    }

    fn write(&mut self, path: &str, content: Option<String>) {
        let place = self.locate(path);
        match content {
            Some(content) => self.disk.files.insert(place, content),
            None => self.disk.files.remove(&place),
        };
    }
}

pub(super) struct Process {
    pub spec: Arc<UnitSpec>,
    pub instance: Instance,
    pub log: Vec<LogLine>,
    /// When it next does something.
    pub due: Option<Instant>,
    script: Script,
    /// Whether the backend applies its restart policy.
    restarts: bool,
}

impl Process {
    pub fn new(id: String, spec: Arc<UnitSpec>, restarts: bool) -> Self {
        let (instance, script) = (Instance::new(id, State::Starting), Script::new(&[], Map::new()));
        Self { spec, instance, log: vec![], due: Some(Instant::now()), script, restarts }
    }

    pub fn start_again(&mut self) {
        self.instance = Instance::new(&self.instance.id, State::Starting);
        self.due = Some(Instant::now());
    }

    pub fn view<'a>(&self, disk: &'a mut Disk) -> View<'a> {
        View { disk, spec: self.spec.clone(), id: self.instance.id.clone(), stdin: String::new(), printed: vec![] }
    }

    pub fn script_of(&self, command: &Command) -> Script {
        let own = self.spec.service.variables().map(|(name, value)| (name.to_owned(), value.to_owned()));
        Script::new(&command.argv, own.chain(command.env.clone()).collect())
    }

    /// Does all that is due, and says whether there was anything.
    pub fn advance(&mut self, disk: &mut Disk) -> bool {
        let mut moved = false;
        while let Some(due) = self.due.take_if(|due| *due <= Instant::now()) {
            moved = true;
            if self.instance.state != State::Running {
                self.instance.restarts += u32::from(self.instance.state == State::Backoff);
                (self.instance.state, self.instance.started) = (State::Running, Some(Timestamp::now()));
                self.script = self.script_of(&Command::new(self.spec.service.argv()));
            }
            let mut view = self.view(disk);
            let pause = self.script.resume(&mut view);
            self.record(view);
            match pause {
                Pause::Sleeps(length) => self.due = due.checked_add(length),
                Pause::Exits(status) => self.exit(status),
                Pause::Serves if self.spec.identity.role.ends() => self.exit(0),
                Pause::Serves => {}
            }
        }
        moved
    }

    fn record(&mut self, view: View<'_>) {
        let time = Timestamp::now().max(self.log.last().map(|line| line.time).unwrap_or_default());
        self.log.extend(view.printed.into_iter().map(|(line, _)| LogLine::new(time, line)));
    }

    pub fn exit(&mut self, status: i32) {
        let again = self.restarts && self.spec.service.restart_policy().applies(status, self.instance.restarts);
        self.instance.exit_code = Some(status);
        self.instance.state = if again { State::Backoff } else { State::after(status) };
        self.due = again.then(|| Instant::now() + BACKOFF);
    }

    pub fn stop(&mut self, disk: &mut Disk) {
        if let Some(mut trap) = self.script.trap().filter(|_| self.instance.state == State::Running) {
            let mut view = self.view(disk);
            while let Pause::Sleeps(_) = trap.resume(&mut view) {}
            self.record(view);
        }
        if !self.instance.state.has_ended() {
            (self.instance.state, self.due) = (State::Stopped, None);
        }
    }

    /// The verdict of a backend that runs checks itself. With `doomed` they all fail.
    pub fn health(&self, disk: &mut Disk, doomed: bool) -> Health {
        let probes = self.spec.probes.iter().map(|probe| match &probe.check {
            Check::Exec(argv) => argv.clone(),
            _ => vec![],
        });
        let checks: Vec<_> =
            self.spec.service.healthcheck.iter().filter_map(Healthcheck::command).chain(probes).collect();
        let passes = |argv: &Vec<String>| {
            matches!(self.script_of(&Command::new(argv)).resume(&mut self.view(disk)), Pause::Exits(0) | Pause::Serves)
        };
        if checks.is_empty() || self.instance.state != State::Running {
            Health::None
        } else if !doomed && checks.iter().all(passes) {
            Health::Healthy
        } else {
            Health::Unhealthy
        }
    }
}

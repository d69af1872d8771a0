//! A command line with everything that its process starts with.

use std::path::PathBuf;

use nix::sys::resource::Resource;
use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use octo_core::model::{Map, Service};
use octo_core::operator::{Command, UnitSpec};
use octo_core::{Environment, Error, Result, text};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::limits::Limits;
use crate::sys::cgroup::Groups;
use crate::view::View;

/// Compose's names of `ulimits`. `locks` is missing: Linux doesn't enforce it, and the keeper uses it as a mark.
pub const LIMITS: [(&str, Resource); 14] = [
    ("as", Resource::RLIMIT_AS),
    ("core", Resource::RLIMIT_CORE),
    ("cpu", Resource::RLIMIT_CPU),
    ("data", Resource::RLIMIT_DATA),
    ("fsize", Resource::RLIMIT_FSIZE),
    ("memlock", Resource::RLIMIT_MEMLOCK),
    ("msgqueue", Resource::RLIMIT_MSGQUEUE),
    ("nice", Resource::RLIMIT_NICE),
    ("nofile", Resource::RLIMIT_NOFILE),
    ("nproc", Resource::RLIMIT_NPROC),
    ("rss", Resource::RLIMIT_RSS),
    ("rtprio", Resource::RLIMIT_RTPRIO),
    ("sigpending", Resource::RLIMIT_SIGPENDING),
    ("stack", Resource::RLIMIT_STACK),
];

/// It holds secrets, so it has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub env: Map<String>,
    pub dir: PathBuf,
    pub account: Option<Account>,
    /// The soft and hard limit by Compose's name; negative means none.
    pub limits: Map<(i64, i64)>,
    /// What it is [tagged](crate::strays) with.
    pub tag: Option<u64>,
    /// The folders of its volumes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub view: Option<View>,
    /// The name of its cgroup under the built-in supervisor, and what that enforces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<(String, Limits)>,
    /// It runs in the surroundings of a unit, and isn't that unit's main process.
    #[serde(default)]
    pub is_command: bool,
    /// It is the supervisor's own program, which can be run wherever its file has gone.
    #[serde(default)]
    pub is_launcher: bool,
    /// What it is told that its name is, if not its first word.
    #[serde(skip)]
    pub called: Option<String>,
}

impl Program {
    /// Has its words and variables name the second path of each of `moves` for the first.
    pub fn redirect(&mut self, moves: &[(PathBuf, PathBuf)]) {
        let moves =
            Vec::from_iter(moves.iter().map(|(from, to)| (from.display().to_string(), to.display().to_string())));
        for word in self.argv.iter_mut().chain(self.env.values_mut()).filter(|_| !moves.is_empty()) {
            *word = text::redirect(word, &moves);
        }
    }

    /// Removes what was set up for its processes, of which none is left. A failure is met again at the next start.
    pub fn clean_up(&self) {
        self.cgroup.iter().for_each(|(name, limits)| Groups::own().remove(name, limits));
        let _ = self.view.as_ref().map(View::leave);
    }

    /// Its words, the values of its variables, and its folders.
    pub fn into_texts(self) -> impl Iterator<Item = String> {
        let folders = self.volumes.into_iter().chain([self.dir]).map(|folder| folder.display().to_string());
        self.argv.into_iter().chain(self.env.into_values()).chain(folders)
    }

    /// What `unit` runs, as the calling user.
    pub fn of(unit: &UnitSpec) -> Self {
        let service = &unit.service;
        Self {
            argv: service.argv(),
            env: service.variables().map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            dir: service.working_dir.as_ref().map_or_else(|| unit.dir.clone(), |dir| unit.dir.join(dir)),
            limits: service.ulimits.iter().map(|(name, limit)| (name.clone(), limit.limits())).collect(),
            ..Self::default()
        }
    }

    /// Runs it as `user`, whose HOME and USER replace those that came from the `caller`.
    pub fn with_user(mut self, user: Option<&str>, caller: &Environment) -> Result<Self> {
        let Some(account) = Account::resolve(user)? else { return Ok(self) };
        let (name, home) = account.login.clone().unwrap_or_else(|| (account.uid.to_string(), "/".into()));
        for (variable, value) in [("USER", name), ("HOME", home.display().to_string())] {
            if self.env.get(variable).is_none_or(|set| Some(set.as_str()) == caller.get(variable)) {
                self.env.insert(variable.to_owned(), value);
            }
        }
        Ok(Self { account: Some(account), ..self })
    }

    /// Its account, unless that is our own user.
    pub fn guest(&self) -> Option<&Account> {
        self.account.as_ref().filter(|account| account.uid != geteuid().as_raw())
    }

    /// `command`, in the surroundings of this program.
    pub fn running(self, command: &Command, caller: &Environment) -> Result<Self> {
        let mut program = self.with_user(command.user.as_deref(), caller)?;
        program.is_command = true;
        program.argv.clone_from(&command.argv);
        program.env.extend(command.env.clone());
        if let Some(dir) = &command.working_dir {
            program.dir.push(dir);
        }
        Ok(program)
    }
}

/// The service's `stop_signal`: a name with or without `SIG`, or a number.
pub fn stop_signal(service: &Service) -> Result<Signal> {
    let Some(given) = &service.stop_signal else { return Ok(Signal::SIGTERM) };
    let name = format!("SIG{}", given.to_ascii_uppercase().trim_start_matches("SIG"));
    let signal = given.parse::<i32>().map_or_else(|_| name.parse(), Signal::try_from);
    signal.map_err(|_| {
        Error::config(format!("`{given}` is not a signal"))
            .with_hint(text::suggest(&name, Signal::iterator().map(Signal::as_str)))
    })
}

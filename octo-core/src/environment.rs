use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

/// Environment variables, handed in by the caller: the libraries never read the process's own.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// The variables that every process gets from its caller.
    pub(crate) const BASIC: [&str; 5] = ["PATH", "HOME", "USER", "LANG", "TZ"];

    /// A copy of this process's variables. Those that aren't UTF-8 are left out.
    pub fn from_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        std::env::vars_os().filter_map(text).collect()
    }

    /// A variable's value, which may be empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// A variable's value, unless it is empty.
    pub fn non_empty(&self, name: &str) -> Option<&str> {
        self.get(name).filter(|value| !value.is_empty())
    }

    /// Whether a variable such as `COMPOSE_REMOVE_ORPHANS` is set to true.
    pub fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value == "1" || crate::text::boolean(value) == Some(true))
    }

    /// Sets a variable.
    pub fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.0.insert(name.into(), value.into());
    }

    /// Every variable, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// What a process on this host gets besides its own variables: PATH, HOME, USER, LANG and TZ.
    #[must_use]
    pub fn basic(&self) -> Self {
        self.iter().filter(|(name, _)| Self::BASIC.contains(name)).collect()
    }

    /// The executable that `program` means: a path relative to `dir` if it has a slash, else the first on PATH.
    pub fn find_program(&self, program: &str, dir: &Path) -> Option<PathBuf> {
        if program.contains('/') {
            return Some(dir.join(program)).filter(|path| is_executable(path));
        }
        let folders = std::env::split_paths(self.get("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin"));
        folders.map(|folder| dir.join(folder).join(program)).find(|path| is_executable(path))
    }

    /// Where state lives: `OCTO_STATE_DIR`, else `octocompose` under `XDG_STATE_HOME` or `~/.local/state`.
    pub fn state_dir(&self) -> Option<PathBuf> {
        let under = |name, rest| self.non_empty(name).map(|base| Path::new(base).join(rest));
        let chosen = self.non_empty("OCTO_STATE_DIR").map(PathBuf::from);
        let dir = chosen.or_else(|| under("XDG_STATE_HOME", "octocompose"));
        std::path::absolute(dir.or_else(|| under("HOME", ".local/state/octocompose"))?).ok()
    }
}

fn is_executable(path: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// Shows names only: values may be secret.
impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

//! Finds the programs that a process's command names.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::Pinning;
use crate::model::Map;
use crate::revision::entry::Entry;
use crate::revision::order;
use crate::{Environment, Error, Result, deferred, files};

/// Where a process looks for programs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Search {
    pub path: Option<String>,
    pub dir: PathBuf,
}

/// Services often share a program, and each search reads every folder of PATH.
#[derive(Default)]
pub(super) struct Programs {
    found: BTreeMap<Search, Map<Option<PathBuf>>>,
    first_lines: BTreeMap<PathBuf, String>,
}

impl Programs {
    /// What `word` runs. Links to its folder are followed, and the file itself may be one.
    pub fn find(&mut self, word: &str, search: &Search) -> Option<PathBuf> {
        let look = || {
            let environment = Environment::from_iter(search.path.as_ref().map(|path| ("PATH", path)));
            let found = environment.find_program(word, &search.dir)?;
            Some(files::real_path(found.parent()?).join(found.file_name()?))
        };
        self.found.entry(search.clone()).or_default().entry(word.to_owned()).or_insert_with(look).clone()
    }

    /// What PATH gives for the words of `args` and of the program's `#!` line, as in `sh -c app` or `env python3`.
    pub fn named_by(&mut self, program: Option<&Path>, args: &[String], search: &Search) -> Map<PathBuf> {
        let first_line =
            program.map(|file| self.first_lines.entry(file.to_owned()).or_insert_with(|| shebang(file)).clone());
        let texts = first_line.iter().chain(args).filter(|text| !deferred::is_secret(text));
        let words = texts.flat_map(|text| text.split(|c: char| c.is_whitespace() || ";&|()`".contains(c)));
        let names = words.filter(|word| word.starts_with(char::is_alphabetic) && crate::text::is_name(word));
        names.filter_map(|name| Some((name.to_owned(), self.find(name, search)?))).collect()
    }
}

fn shebang(file: &Path) -> String {
    let mut head = vec![];
    let _ = File::open(file).and_then(|file| file.take(256).read_to_end(&mut head));
    let line = head.strip_prefix(b"#!").unwrap_or_default();
    String::from_utf8_lossy(line).lines().next().unwrap_or_default().to_owned()
}

/// Refuses a process whose program doesn't exist, and that nothing would make.
pub(super) fn refuse_missing(pinning: &Pinning<'_>, entry: &Entry, program: &str, dir: &Path) -> Result<()> {
    if may_be_made(pinning, &entry.name) {
        return Ok(());
    }
    let key = if entry.service.entrypoint.is_some() { "entrypoint" } else { "command" };
    let hint = match (dir.join(program).is_file(), program.contains('/')) {
        (true, true) => format!("make it executable: chmod +x {program}"),
        (true, false) => format!("for the file in this folder, write ./{program}"),
        (false, _) => "install it, give its path, or name it under `repos.services`".to_owned(),
    };
    Err(Error::config(format!("{}: there is no executable `{program}`", entry.name))
        .at(pinning.project.loaded.place(&["services", &entry.name, key]))
        .with_hint(hint))
}

/// Whether a job or step that runs earlier may make a file of the service.
pub(super) fn may_be_made(pinning: &Pinning<'_>, service: &String) -> bool {
    let earlier = order::with_dependencies(&pinning.stack.services, std::slice::from_ref(service));
    earlier.iter().any(|name| {
        let own = &pinning.stack.services[name].octocompose;
        !own.init.is_empty() || (own.job.is_some() && name != service)
    })
}

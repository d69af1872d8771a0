//! The short forms of a stack file, where they are given on a command line.

use std::path::{Path, PathBuf};

use super::limits::{Budget, Reports};
use super::{clean, load, short, words};
use crate::model::{Mount, MountKind, Port};
use crate::{Environment, Error, Result};

/// A command's words, split as a shell would.
pub fn split_words(line: &str) -> Result<Vec<String>> {
    match words::split(line)? {
        (words, None) => Ok(words),
        (_, Some(mark)) => Err(Error::usage(format!("no shell runs this, so the unquoted `{mark}` has no meaning"))
            .with_hint("write it as sh -c '…', or quote that character")),
    }
}

/// `[[IP:]HOST:]CONTAINER[/PROTOCOL]`, perhaps with ranges.
pub fn parse_ports(text: &str) -> Result<Vec<Port>> {
    short::ports(text)?.into_iter().map(|port| serde_json::from_value(port).map_err(Error::usage)).collect()
}

/// `[SOURCE:]TARGET[:OPTIONS]`. A relative path begins in `dir`.
pub fn parse_mount(text: &str, dir: &Path, environment: &Environment) -> Result<Mount> {
    let (mount, fault) = short::mount(text)?;
    Error::all(fault)?;
    let mut mount: Mount = serde_json::from_value(mount).map_err(Error::usage)?;
    if let Some(source) = mount.source.as_mut().filter(|_| mount.kind == Some(MountKind::Bind)) {
        let in_home = source.strip_prefix('~').zip(environment.non_empty("HOME"));
        let path = in_home.map_or_else(|| dir.join(&*source), |(rest, home)| format!("{home}{rest}").into());
        *source = clean(&path).display().to_string();
    }
    Ok(mount)
}

/// The variables of env files. Later ones win, and `environment` fills in their `${VAR}`.
pub fn read_env_files(paths: &[PathBuf], dir: &Path, environment: &Environment) -> Result<crate::model::Map<String>> {
    let paths = Vec::from_iter(paths.iter().map(|path| (clean(&dir.join(path)), true)));
    load::read_env_files(environment, &paths, dir, &Budget::for_files(), &mut Reports::default())
}

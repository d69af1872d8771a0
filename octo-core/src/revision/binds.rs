//! Tells the bound paths that are part of a service from those that hold its data.

use std::path::Path;

use crate::model::{Service, Stack};

/// A file that is bound writable is configuration all the same if its name ends in one of these.
const CONFIGURATION: [&str; 10] =
    [".cfg", ".cnf", ".conf", ".env", ".ini", ".properties", ".toml", ".yaml", ".yml", "Caddyfile"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Usage {
    /// It is code or configuration.
    Read,
    /// It is a file that may be either, or data.
    Unknown,
}

/// The service's bound paths that lie in the stack's folder, but for folders of data. Any other path is the machine's.
pub(crate) fn in_project<'a>(stack: &'a Stack, service: &'a Service) -> impl Iterator<Item = (&'a Path, Usage)> {
    service.volumes.iter().filter_map(|mount| {
        let source = mount.bound_path().map(Path::new).filter(|source| source.starts_with(&stack.dir))?;
        if (source.is_file() && is_configuration(source)) || (mount.read_only && !is_written(stack, source)) {
            return Some((source, Usage::Read));
        }
        source.is_file().then_some((source, Usage::Unknown))
    })
}

pub(crate) fn is_configuration(file: &Path) -> bool {
    CONFIGURATION.iter().any(|end| file.to_string_lossy().ends_with(end))
}

/// Whether a service of the stack may write to `path`, or to something in it.
fn is_written(stack: &Stack, path: &Path) -> bool {
    let mut written = stack.services.values().flat_map(Service::writable_binds);
    written.any(|other| other.starts_with(path) || path.starts_with(other))
}

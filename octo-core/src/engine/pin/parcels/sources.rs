//! What a writable bound source takes to another machine, for containers and processes alike.

use std::collections::BTreeSet;
use std::path::Path;

use crate::code::{self, Access, Parcel};
use crate::revision::binds::is_configuration;
use crate::{Environment, Error, Result, files, git};

/// `source` as a file in the folder `stack_dir` would name it, such as `./data`.
pub(in crate::engine) fn as_written(source: &Path, stack_dir: &Path) -> String {
    files::join(Path::new("."), &files::relative(source, stack_dir)).display().to_string()
}

/// Whether `path` is something in one of `folders`, and not that itself, where its mount needs it.
pub(in crate::engine) fn is_inside_any(path: &Path, folders: &[&Path]) -> bool {
    folders.iter().any(|folder| path != *folder && path.starts_with(folder))
}

/// What services may do to the file `source`. Of those that they write to, config and tracked ones stay their author's.
pub(in crate::engine) async fn access_to(environment: &Environment, source: &Path, is_written: bool) -> Access {
    match is_written {
        false => Access::Read,
        true if code::is_data(source) => Access::Own,
        true if is_configuration(source) || (source.is_file() && git::tracks(environment, source).await) => {
            Access::Write
        }
        true => Access::Own,
    }
}

/// The warning for a file that differs from the one which a service has made its own.
pub(in crate::engine) fn not_sent(name: &str) -> Error {
    Error::failed(format!("your {name} is not sent, since a service has written to the one on the server"))
        .with_hint("if yours is to count, commit it to git or bind it with `:ro`")
}

/// Refuses a command that would change `path` for a service which it doesn't update.
pub(in crate::engine) fn under_running(path: &str, service: &str) -> Error {
    Error::usage(format!("{path} has changed, and {service}, which this doesn't update, runs from it on the server"))
        .with_hint(format!("run `octoctl start` first; `octoctl exec {service}` has the files that are deployed"))
}

/// The files that a folder which is bound writable takes to another machine: those that git tracks. It is an error if
/// it has others, unless the folder `is_data` there already.
pub(in crate::engine) async fn writable_folder(
    environment: &Environment,
    source: &Path,
    name: &str,
    is_data: bool,
) -> Result<Option<Parcel>> {
    let tracked = git::tracked(environment, source).await;
    if !tracked.is_empty() {
        let wanted: BTreeSet<&Path> = tracked.iter().flat_map(|file| file.ancestors()).collect();
        return Parcel::of(name, source, Access::Read, &|path| wanted.contains(path)).map(Some);
    }
    let is_empty = !source.exists() || source.read_dir().is_ok_and(|mut inside| inside.next().is_none());
    if is_empty || is_data || git::ignores_all(environment, source).await {
        return Ok(None);
    }
    Err(Error::config(format!("{name} is bound writable on another machine, and may hold code or data"))
        .with_hint("to send its files, add `:ro`; for data that lasts there, use a named volume"))
}

//! `install`, `uninstall` and `version`: the program as the docker CLI's plugin.

use std::fs;
use std::path::{Path, PathBuf};

use octo_core::{Environment, Error, Result};
use serde_json::json;

use super::args::{Install, Uninstall, Version};
use super::invocation::NAME;
use crate::console::Console;
use crate::host::this_program;

/// Tools compare the first three numbers with the versions of Compose that brought what they need.
const VERSION: &str = concat!("5.5.0-octoctl.", env!("CARGO_PKG_VERSION"));
/// The docker CLI would take any name that begins with `docker-` for a plugin's.
const SET_ASIDE: &str = ".docker-compose.before-octoctl";

pub fn version(version: &Version, console: &Console) -> Result<()> {
    match version.format.as_deref() {
        _ if version.short => console.line(VERSION),
        Some("json") => console.json_line(&json!({"version": format!("v{VERSION}")})),
        _ => console.line(format!("Docker Compose version v{VERSION}")),
    }
}

/// What the docker CLI asks a plugin before it runs it.
pub fn metadata(console: &Console) -> Result<()> {
    let description = "Docker Compose's commands, run by OctoCompose";
    console.json(&json!({"SchemaVersion": "0.1.0", "Vendor": "OctoCompose", "Version": format!("v{VERSION}"), "ShortDescription": description}))
}

pub fn install(install: &Install, environment: &Environment, console: &Console) -> Result<()> {
    let dir = folder(&install.place, environment)?;
    let link = dir.join(NAME);
    let aside = dir.join(SET_ASIDE);
    let program = this_program()?;
    if link.canonicalize().is_ok_and(|present| program.canonicalize().is_ok_and(|own| own == present)) {
        return console.line(format!("{} is this program already.", link.display()));
    }
    fs::create_dir_all(&dir).map_err(|cause| Error::io("create", &dir, &cause))?;
    if link.symlink_metadata().is_ok() {
        if !install.force {
            return Err(Error::failed(format!("{} exists", link.display()))
                .with_hint("`--force` sets it aside, and `uninstall` brings it back"));
        }
        if is_ours(&link) {
            fs::remove_file(&link).map_err(|cause| Error::io("remove", &link, &cause))?;
        } else if aside.symlink_metadata().is_ok() {
            return Err(Error::failed(format!("{} was set aside earlier", aside.display()))
                .with_hint("move one of the two away"));
        } else {
            fs::rename(&link, &aside).map_err(|cause| Error::io("move", &link, &cause))?;
            console.line(format!("Moved {} to {}.", link.display(), aside.display()))?;
        }
    }
    std::os::unix::fs::symlink(&program, &link).map_err(|cause| Error::io("create", &link, &cause))?;
    console.line(format!("Linked {} to {}.", link.display(), program.display()))
}

pub fn uninstall(place: &Uninstall, environment: &Environment, console: &Console) -> Result<()> {
    let dir = folder(place, environment)?;
    let link = dir.join(NAME);
    if link.symlink_metadata().is_err() {
        console.line(format!("There is no {}.", link.display()))?;
    } else if is_ours(&link) {
        fs::remove_file(&link).map_err(|cause| Error::io("remove", &link, &cause))?;
        console.line(format!("Removed {}.", link.display()))?;
    } else {
        return Err(Error::failed(format!("{} is no link to octoctl, and stays", link.display())));
    }
    let aside = dir.join(SET_ASIDE);
    if aside.symlink_metadata().is_ok() {
        fs::rename(&aside, &link).map_err(|cause| Error::io("move", &aside, &cause))?;
        console.line("Brought back what was there before.")?;
    }
    Ok(())
}

/// Whether it is a link to this program, or to one of its name.
fn is_ours(link: &Path) -> bool {
    let own = this_program().ok().filter(|own| !own.ends_with(NAME));
    link.read_link()
        .is_ok_and(|end| end.ends_with("octoctl") || own.is_some_and(|own| own.file_name() == end.file_name()))
}

fn folder(place: &Uninstall, environment: &Environment) -> Result<PathBuf> {
    let in_home = || Some(Path::new(environment.non_empty("HOME")?).join(".docker"));
    let of_docker =
        || Some(environment.non_empty("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home)?.join("cli-plugins"));
    place
        .dir
        .clone()
        .or_else(of_docker)
        .ok_or_else(|| Error::usage("HOME is not set").with_hint("name a folder with `--dir`"))
}

//! From a file's text to its tree.

pub(super) mod dotenv;
pub(super) mod procfile;
mod toml;
mod yaml;

use super::files::Files;
use super::limits::{Budget, NESTING};
use super::tree::{At, Node};
use crate::{Error, Result};

/// The documents of the file `id`. JSON is read as the YAML that it is.
pub(super) fn documents(files: &Files, id: u32, budget: &Budget) -> Result<Vec<Node>> {
    let file = files.of(At { file: id, ..At::default() });
    let text = file.text.as_deref().unwrap_or_default();
    if file.literal {
        return yaml::parse(text, id, files, budget);
    }
    if procfile::is_named(&file.name) {
        return Ok(vec![procfile::parse(text, id, files)?]);
    }
    match file.name.to_ascii_lowercase().ends_with(".toml") {
        true => Ok(vec![toml::parse(text, id, files, budget)?]),
        false => yaml::parse(text, id, files, budget),
    }
}

/// A value from the command line, in YAML's flow syntax.
pub(super) fn inline(text: &str, id: u32, files: &Files, budget: &Budget) -> Result<Node> {
    Ok(yaml::parse(text, id, files, budget)?.pop().unwrap_or_default())
}

fn too_deep() -> Error {
    Error::config(format!("values are nested more than {NESTING} deep"))
}

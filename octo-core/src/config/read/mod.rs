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

/// `data` as text, so that its errors have lines too. YAML is JSON, but for some characters that it wants escaped.
pub(super) fn as_yaml(data: &serde_json::Value) -> String {
    let escaped = |c: char| match c {
        '\u{7F}'..='\u{9F}' | '\u{2028}' | '\u{2029}' | '\u{FEFF}' | '\u{FFFE}' | '\u{FFFF}' => {
            format!("\\u{:04X}", c as u32)
        }
        _ => c.to_string(),
    };
    format!("{data:#}").chars().map(escaped).collect()
}

fn too_deep() -> Error {
    Error::config(format!("values are nested more than {NESTING} deep"))
}

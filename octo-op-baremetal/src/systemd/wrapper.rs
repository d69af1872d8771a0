//! What the launcher does in a unit, so that systemd's own restarts run the revision's code too.
//!
//! It runs with the manager's powers, and is given the file that holds the unit's [`Program`].

use std::ffi::OsString;
use std::path::Path;

use octo_core::{Environment, Error, Result, files};

use crate::keeper::{NOT_EXECUTED, execute};
use crate::program::Program;

/// The unit's command follows the file.
pub const ENTER: &str = "--octo-enter";
pub const LEAVE: &str = "--octo-leave";

pub fn enter(file: &Path, argv: impl Iterator<Item = OsString>) -> ! {
    let become_it = || {
        let argv = argv.map(|word| word.to_string_lossy().into_owned()).collect();
        let env = Environment::from_process().iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut program = Program { argv, env, ..read(file)? };
        if let Some(view) = program.view.take() {
            view.enter(&mut program)?;
        }
        execute(&program)
    };
    let Err(error) = become_it();
    eprintln!("{}", error.message());
    std::process::exit(NOT_EXECUTED)
}

pub fn leave(file: &Path) -> ! {
    let left = read(file).and_then(|program| program.view.map_or(Ok(()), |view| view.leave()));
    std::process::exit(left.inspect_err(|error| eprintln!("{}", error.message())).is_err().into())
}

fn read(file: &Path) -> Result<Program> {
    let stored = files::read(file)?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    stored.ok_or_else(|| Error::state(format!("{} is missing or damaged", file.display())))
}

//! Services as systemd units.

mod manager;
mod syntax;

pub use manager::Manager;
pub use syntax::{UnitText, command_line, quoted, text};

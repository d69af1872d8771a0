//! Services as systemd units.

mod journal;
mod manager;
mod operator;
mod record;
mod service;
mod signals;
mod syntax;
pub mod wrapper;

pub use manager::Manager;
pub use operator::Systemd;
pub use syntax::{UnitText, command_line, quoted, text};

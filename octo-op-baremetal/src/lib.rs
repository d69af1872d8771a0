//! Runs OctoCompose stacks as plain processes of a Linux host, under its own supervisor or as systemd units.
//!
//! The built-in supervisor is two small background processes for each deployment: a keeper, which is the services'
//! parent, and a guardian, which replaces a keeper that dies. A [`Launcher`] says which program plays them.
//!
//! ```no_run
//! use octo_op_baremetal::{BareMetal, Launcher};
//!
//! // First thing in `main`:
//! let launcher = Launcher::hook();
//! let factory = BareMetal::new(launcher);
//! ```

mod account;
mod attach;
mod autostart;
mod background;
mod builtin;
mod check;
mod factory;
mod host;
mod join;
mod keeper;
mod launcher;
mod limits;
mod loan;
mod log;
mod program;
#[doc(hidden)]
pub mod server;
mod signal;
mod strays;
mod sys;
mod systemd;
mod usage;
mod view;
mod volumes;

pub use autostart::{Autostart, AutostartStatus};
pub use background::Background;
pub use factory::BareMetal;
pub use launcher::Launcher;
use octo_core::operator::volatile;

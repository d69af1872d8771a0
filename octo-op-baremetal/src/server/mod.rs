//! Runs an `octoctl` command on a server, through one ssh connection.
//!
//! The caller sends the program if the server lacks it, and then the files that have changed. The *attendant* at the
//! other end lays those out, runs the command, and passes its streams on. It ends the command if the caller is lost.

mod attendant;
mod caller;
mod login;
mod wire;

pub use attendant::{attend, delivery, tell_outcome};
pub use caller::{Order, Outcome, send};
pub use login::{ATTEND_FLAG, has_octoctl};

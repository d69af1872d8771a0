//! The example programs in one, which saves the tests a second build of every dependency.
//!
//! The name it is run by chooses: `embedding`, `octo-operator-tmux`, or else an octoctl with the tmux operator.

#[path = "../../../examples/embedding/src/main.rs"]
mod embedding;
#[path = "../../../examples/tmux-operator/src/lib.rs"]
mod tmux;

use std::process::{ExitCode, Termination};

fn main() -> ExitCode {
    match std::env::args().next().unwrap_or_default().rsplit('/').next() {
        Some("embedding") => embedding::main().report(),
        Some("octo-operator-tmux") => octo_plugin::operator::serve(tmux::Tmux),
        _ => octo_cli::Octoctl::new().with_operator(tmux::Tmux).main(),
    }
}

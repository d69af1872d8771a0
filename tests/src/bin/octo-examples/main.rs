//! The example programs in one, which saves the tests a second build of every dependency.
//!
//! The name it is run by chooses: `embedding`, `octo-operator-tmux`, or else an octoctl with the tmux operator.
//! With `--serve NAME` it is that built-in operator as an executable one, or the one with [`planted`] bugs.

mod planted;

// Links into examples/, which `cargo package` follows.
mod embedding;
mod tmux;

use std::process::{ExitCode, Termination};

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().collect();
    match args[0].rsplit('/').next() {
        _ if args[1..] == ["--serve", "docker-compose"] => octo_plugin::operator::serve(octo_op_docker::Docker::new()),
        _ if args[1..] == ["--serve", "kubernetes"] => octo_plugin::operator::serve(octo_op_k8s::Kubernetes::new()),
        _ if args[1..] == ["--serve", "planted"] => octo_plugin::operator::serve(planted::Planted),
        Some("embedding") => embedding::main().report(),
        Some("octo-operator-tmux") => octo_plugin::operator::serve(tmux::Tmux),
        _ => octo_cli::Octoctl::new().with_operator(tmux::Tmux).main(),
    }
}

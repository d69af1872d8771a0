//! The operator as a program that the stock octoctl finds on PATH.

fn main() -> std::process::ExitCode {
    octo_plugin::operator::serve(tmux_operator::Tmux)
}

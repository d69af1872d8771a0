//! An octoctl with the operator compiled in.

fn main() -> std::process::ExitCode {
    octo_cli::Octoctl::new().with_operator(tmux_operator::Tmux).main()
}

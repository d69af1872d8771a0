//! The stock `octoctl`.

fn main() -> std::process::ExitCode {
    octo_cli::Octoctl::new().main()
}

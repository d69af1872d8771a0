//! The supervisor as a program of its own, for `Launcher::helper`.

fn main() -> std::process::ExitCode {
    let _ = octo_op_baremetal::Launcher::hook();
    eprintln!("octo-keeper is started by OctoCompose's bare-metal operator, and does nothing by itself");
    std::process::ExitCode::from(2)
}

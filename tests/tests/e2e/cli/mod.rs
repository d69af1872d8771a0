//! The command line as users meet it: its output, its exit statuses, terminals, containers, and the Rust examples.

mod commands;
mod docker_container;
mod examples;
mod foreground;
mod manual;
mod systemd_autostart;
mod tmux_terminal;

use octo_tests::{Backend, Sandbox};

/// Logs `up`, and waits. On SIGTERM it adds its first argument to the file `stopped`; on SIGUSR1 it logs that.
const SERVICE: &str = r#"
    trap 'sleep "${2:-0}"; echo "$1" >> stopped; echo "bye from $1"; exit 0' TERM
    trap 'echo "USR1 in $1"' USR1
    echo "up $1${GREETING:+ $GREETING}"
    while :; do sleep 1000 & wait $!; done
"#;

/// A bare-metal sandbox with `./serve NAME [SECONDS TO STOP]` and this stack.
fn sandbox(stack: &str) -> Sandbox {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("serve", SERVICE);
    sandbox.stack(stack);
    sandbox
}

//! `octoctl compose`, beside the real Docker Compose.

mod differential;

use std::path::PathBuf;

use octo_tests::{Backend, Outcome, Sandbox, octoctl, run};

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Theirs,
    Ours,
}

/// A sandbox on Docker in which the docker CLI has ours as its plugin.
fn sandbox_with_plugin() -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.run_bare("compose install").ok();
    sandbox
}

fn program(sandbox: &Sandbox, tool: Tool) -> PathBuf {
    if tool == Tool::Theirs {
        return "docker-compose".into();
    }
    let link = sandbox.home().join("docker-compose");
    if !link.exists() {
        std::os::unix::fs::symlink(octoctl(), &link).unwrap();
    }
    link
}

/// Runs a line of bash, in which `dc` is the tool.
#[track_caller]
fn shell(sandbox: &Sandbox, tool: Tool, line: &str) -> Outcome {
    let script = format!("set -o pipefail; dc() {{ \"$DC\" \"$@\"; }}\n{}", sandbox.expand(line));
    run(sandbox.program("bash").env("DC", program(sandbox, tool)).args(["-c", &script]))
}

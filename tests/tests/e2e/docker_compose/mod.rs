//! `octoctl compose`, beside the real Docker Compose.

mod clients;
mod differential;
mod failures;
mod files;
mod operators;
mod plugin;
mod replicas;
mod safety;
mod switching;

use std::collections::BTreeMap;
use std::path::PathBuf;

use octo_tests::{Backend, Outcome, Sandbox, octoctl, run};

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Theirs,
    Ours,
}

/// The keys of a service that only waits, and stops at once.
const IDLE: &str = "image: '@BUSYBOX@', command: [sleep, '600'], stop_signal: SIGKILL";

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

/// The ids of the project's containers, by their names without `PROJECT-`.
fn ids(sandbox: &Sandbox) -> BTreeMap<String, String> {
    let filter = format!("label=com.docker.compose.project={}", sandbox.project());
    let lines = sandbox.docker(&["ps", "--all", "--filter", &filter, "--format", "{{.Names}} {{.ID}}"]).ok().lines();
    let prefix = format!("{}-", sandbox.project());
    let pair = |line: &String| line.split_once(' ').map(|(name, id)| (name.replace(&prefix, ""), id.to_owned()));
    lines.iter().filter_map(pair).collect()
}

/// The containers that are new or gone since `before`.
fn replaced(sandbox: &Sandbox, before: &BTreeMap<String, String>) -> Vec<String> {
    let now = ids(sandbox);
    let names = std::collections::BTreeSet::from_iter(now.keys().chain(before.keys()));
    names.into_iter().filter(|name| now.get(*name) != before.get(*name)).cloned().collect()
}

/// What `script` prints in the container `PROJECT-NAME`, as the engine runs it.
#[track_caller]
fn inside(sandbox: &Sandbox, name: &str, script: &str) -> String {
    let container = format!("{}-{name}", sandbox.project());
    sandbox.docker(&["exec", &container, "sh", "-c", script]).ok().stdout.trim().to_owned()
}

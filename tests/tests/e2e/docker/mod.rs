//! The Docker operator, against a real engine.

mod beside_compose;
mod builds;
mod buildx;
mod containers;
mod images;
mod lab_images;
mod operator;
mod own_engine;
mod recorded;
mod remote;
mod retention;
mod store;

use octo_tests::{Outcome, Sandbox, lab, run};
use serde_json::Value;

/// Runs Docker Compose on the sandbox's project.
#[track_caller]
pub fn compose(sandbox: &Sandbox, line: &str) -> Outcome {
    run(sandbox.program("docker-compose").args(["-p", sandbox.project()]).args(line.split(' ')))
}

/// What `docker inspect` says of the container `PROJECT-SUFFIX`.
#[track_caller]
fn inspect(sandbox: &Sandbox, suffix: &str) -> Value {
    sandbox.docker(&["container", "inspect", &format!("{}-{suffix}", sandbox.project())]).ok().json()[0].clone()
}

/// Runs a script in the container `PROJECT-SUFFIX`.
#[track_caller]
fn shell(sandbox: &Sandbox, suffix: &str, script: &str) -> Outcome {
    sandbox.docker(&["exec", &format!("{}-{suffix}", sandbox.project()), "sh", "-c", script])
}

/// What a file holds in the first container of a service.
#[track_caller]
fn cat(sandbox: &Sandbox, service: &str, path: &str) -> String {
    shell(sandbox, &format!("{service}-1"), &format!("cat {path}")).ok().stdout.trim().to_owned()
}

/// The only path in the state folder that matches `pattern`.
#[track_caller]
fn stored(sandbox: &Sandbox, pattern: &str) -> std::path::PathBuf {
    let found = run(sandbox.program("find").arg(sandbox.state_dir()).args(["-path", pattern])).ok().lines();
    assert_eq!(found.len(), 1, "{found:?}");
    found[0].clone().into()
}

/// The keys of a service that only waits, and stops at once.
const IDLE: &str = "command: [sleep, '600'], stop_signal: SIGKILL, network_mode: none";

/// The project's containers, sorted, without `PROJECT-`.
fn containers(sandbox: &Sandbox) -> Vec<String> {
    let prefix = format!("{}-", sandbox.project());
    let mut names: Vec<_> = sandbox.containers().iter().map(|name| name.replace(&prefix, "")).collect();
    names.sort();
    names
}

/// The volumes that a container mounts.
fn volumes_of(container: &Value) -> Vec<String> {
    let mounts = container["Mounts"].as_array().unwrap().iter();
    let mut names: Vec<_> = mounts.filter_map(|mount| Some(mount["Name"].as_str()?.to_owned())).collect();
    names.sort();
    names
}

fn volume_exists(name: &str) -> bool {
    lab::docker(&["volume", "inspect", name]).code == 0
}

/// Removes an image's name when dropped.
struct Tag(String);

impl Drop for Tag {
    fn drop(&mut self) {
        lab::docker(&["image", "rm", "--force", "--no-prune", &self.0]);
    }
}

//! Removes what a sandbox left behind. It runs while a failed test unwinds, so nothing here panics.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{PATIENCE, is_alive, lab};

/// The live processes that work in `root` or have it in their environment, and their descendants.
pub fn processes_of(root: &Path) -> Vec<(u32, String)> {
    let read = |pid: u32, name: &str| {
        String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into_owned()
    };
    let parent = |pid: u32| read(pid, "stat").rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok();
    let marker = format!("={}/", root.display());
    let is_ours = |pid: &u32| {
        std::fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(root))
            || read(*pid, "environ").contains(&marker)
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let all: Vec<(u32, u32)> =
        pids.filter(|pid| *pid != std::process::id()).filter_map(|pid| Some((pid, parent(pid)?))).collect();
    let mut ours: BTreeSet<u32> = all.iter().map(|(pid, _)| *pid).filter(is_ours).collect();
    while let Some((child, _)) = all.iter().find(|(pid, parent)| ours.contains(parent) && !ours.contains(pid)) {
        ours.insert(*child);
    }
    let described = |pid| (pid, read(pid, "cmdline").replace('\0', " ").trim_end().to_owned());
    ours.into_iter().filter(|pid| is_alive(*pid)).map(described).collect()
}

pub fn end_processes(root: &Path) {
    let began = Instant::now();
    loop {
        let left = processes_of(root);
        if left.is_empty() || began.elapsed() > PATIENCE {
            return;
        }
        // All are frozen first, so that none replaces another.
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            for (pid, _) in &left {
                let _ = kill(Pid::from_raw(*pid as i32), signal);
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Removes what the links under `root` lead to in shared memory, where a killed supervisor leaves it.
pub fn shared_memory(root: &Path) {
    let links = ["-type", "l", "-lname", "/dev/shm/octocompose-*", "-printf", "%l\n"];
    for target in words(Command::new("find").arg(root).args(links)) {
        let _ = octo_core::files::remove(Path::new(&target));
    }
}

pub fn docker(engine: &str, project: &str) {
    let docker = || {
        let mut command = lab::docker_command();
        command.env("DOCKER_HOST", engine);
        command
    };
    let labels = ["com.docker.compose.project", "dev.octocompose.lock", "dev.octocompose.staging"];
    let filters = labels.map(|label| format!("label={label}={project}"));
    let filters = Vec::from_iter([format!("name={project}")].into_iter().chain(filters));
    let kinds: [(&str, &str, &[&str]); 3] =
        [("container", "-aq", &["--force", "--volumes"]), ("network", "-q", &[]), ("volume", "-q", &["--force"])];
    for (kind, list, flags) in kinds {
        let matching = |filter| words(docker().args([kind, "ls", list, "--filter"]).arg(filter));
        let found: BTreeSet<_> = filters.iter().flat_map(matching).collect();
        if !found.is_empty() {
            words(docker().args([kind, "rm"]).args(flags).args(found));
        }
    }
    let stores = crate::server::stores_of(engine).read_dir().into_iter().flatten().flatten();
    for store in stores.filter(|store| store.file_name().to_string_lossy().contains(project)) {
        let _ = octo_core::files::remove(&store.path());
    }
    // By name, so that an image which has other names stays.
    let mut tags = words(docker().args(["image", "ls", "--format", "{{.Repository}}:{{.Tag}}"]));
    tags.retain(|tag| tag.contains(project));
    if !tags.is_empty() {
        words(docker().args(["image", "rm"]).args(tags));
    }
}

/// The cluster finishes the removal by itself.
pub fn kubernetes(project: &str) {
    let kubectl = |args: &[&str]| words(lab::kubectl_command().arg("--request-timeout=60s").args(args));
    for namespace in kubectl(&["get", "namespaces", "-o", "name"]).iter().filter(|name| name.contains(project)) {
        kubectl(&["delete", "--wait=false", namespace]);
    }
}

fn words(command: &mut Command) -> Vec<String> {
    let printed = command.stdin(Stdio::null()).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).split_whitespace().map(str::to_owned).collect()
}

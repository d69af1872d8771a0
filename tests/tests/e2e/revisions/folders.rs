//! Release folders, and moving the stack's folder or octoctl.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::{Outcome, eventually, free_port, http, octoctl, run};

use super::Processes;

on_both_supervisors!(each_release_folder_is_a_version, a_moved_folder_is_followed, a_moved_octoctl_is_not_missed);

fn run_in(stack: &Processes, folder: &str, line: &str) -> Outcome {
    run(stack.command().args(["-c", &format!("{folder}/octo.yaml")]).args(line.split(' ')))
}

fn each_release_folder_is_a_version(stack: Processes) {
    for release in ["1", "2"] {
        stack.stack_at(&format!("{release}/octo.yaml"), "services: {api: {command: [sh, app.sh], restart: always}}");
        stack.release(&format!("{release}/app.sh"), release);
        let _ = fs::remove_file(stack.path("current"));
        symlink(release, stack.path("current")).unwrap();
        run_in(&stack, "current", "start").ok();
        assert_eq!(stack.ran(), release);
    }
    run_in(&stack, "current", "rollback").ok();
    assert_eq!(stack.ran(), "1");
    stack.crash("api");
    assert_eq!(stack.ran(), "1");

    run_in(&stack, "current", "start").ok();
    assert_eq!(stack.ran(), "2");
    fs::remove_dir_all(stack.path("1")).unwrap();
    let before = stack.status();
    run_in(&stack, "current", "rollback 1").exits(1).says("is gone");
    assert_eq!(stack.status().json, before.json);
}

fn a_moved_folder_is_followed(stack: Processes) {
    stack.stack_at("old/octo.yaml", "services: {api: {command: [./app], restart: always}}");
    stack.release("old/app", "v1 $(cat data)");
    stack.write("old/data", "kept");
    run_in(&stack, "old", "start").ok();
    stack.ran();
    fs::rename(stack.path("old"), stack.path("renamed")).unwrap();
    stack.crash("api");
    assert_eq!(stack.ran(), "v1 kept");

    fs::create_dir(stack.path("far")).unwrap();
    fs::rename(stack.path("renamed"), stack.path("far/away")).unwrap();
    run_in(&stack, "far/away", "restart").ok();
    assert_eq!(stack.ran(), "v1 kept");
    stack.script("far/away/app", "exit 1");
    run_in(&stack, "far/away", "start").exits(1).says("rolled back to revision 1");
    assert_eq!(stack.ran(), "v1 kept");
    stack.release("far/away/app", "v2");
    run_in(&stack, "far/away", "start").ok();
    assert_eq!(stack.ran(), "v2");
    fs::rename(stack.path("far"), stack.path("further")).unwrap();
    stack.crash("api");
    assert_eq!(stack.ran(), "v2");

    // Its copies alone would start it without its data.
    fs::remove_dir_all(stack.path("further")).unwrap();
    stack.crash("api");
    eventually("it has failed twice", || stack.status().service("api").instances[0].restarts > 2);
    assert!(!stack.home().join("ran").exists());
}

fn a_moved_octoctl_is_not_missed(stack: Processes) {
    let address = format!("127.0.0.1:{}", free_port());
    stack.stack(&format!(
        r#"
        services:
          web:
            command: ["@FIXTURE@", "{{{{.service.address}}}}", v1]
            ports: ["{address}:80"]
            restart: always
            deploy: {{update_config: {{order: start-first}}}}
        "#
    ));
    run(stack.program("install").arg("-D").arg(octoctl()).arg("v1/octoctl")).ok();
    run(stack.program(stack.path("v1/octoctl")).arg("start")).ok();
    fs::rename(stack.path("v1"), stack.path("v2")).unwrap();
    let agents = || Vec::from_iter(stack.processes().into_iter().filter(|(_, line)| line.contains("octoctl agent")));
    let before = agents();
    kill(Pid::from_raw(before[0].0.cast_signed()), Signal::SIGKILL).unwrap();
    eventually("another agent runs", || agents().iter().any(|agent| *agent != before[0]));
    let first = http::await_body(&address, "/", "v1");
    stack.crash("web");
    eventually("it has been restarted", || http::await_body(&address, "/", "v1") != first);
    run(stack.program(stack.path("v2/octoctl")).arg("start")).ok().says("up to date");
    http::await_body(&address, "/", "v1");
}

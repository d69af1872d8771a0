//! Only the code changes, and after each command the service itself is asked which version it is.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::server::Store;
use octo_tests::{Backend, Sandbox, eventually, eventually_ok, free_port, http, on_both_stores};
use serde_json::Value;

use super::Processes;

on_both_supervisors!(processes_are_the_version_that_is_said);
on_both_stores!(docker_containers_are_the_version_that_is_said);

fn processes_are_the_version_that_is_said(stack: Processes) {
    let port = free_port();
    stack.stack(&format!(
        "services: {{web: {{command: [./app, '{{{{.service.address}}}}'], ports: ['127.0.0.1:{port}:80'], restart: always}}}}"
    ));
    go_through_versions(&stack, port);
}

fn docker_containers_are_the_version_that_is_said(store: Store) {
    let sandbox = store.sandbox();
    let port = free_port();
    let host = if sandbox.is_on_server() { "" } else { "127.0.0.1:" };
    sandbox.write("Dockerfile", "FROM @BUSYBOX@\nLABEL of=@PROJECT@\nCOPY app /app\n");
    sandbox.stack(&format!(
        "services: {{web: {{build: ., command: [/app, '80'], ports: ['{host}{port}:80'], restart: always, init: true}}}}"
    ));
    go_through_versions(&sandbox, port);
}

fn go_through_versions(sandbox: &Sandbox, port: u16) {
    let is_docker = sandbox.backend() == Backend::Docker;
    let release = |version: &str| match is_docker {
        true => sandbox
            .script("app", &format!("mkdir -p /www; echo {version} >/www/index.html; exec httpd -f -h /www -p $1")),
        false => sandbox.script("app", &format!("exec @FIXTURE@ $1 {version}")),
    };
    let status = || sandbox.status().json["services"][0].clone();
    let assert_runs = |version: &str, digest: &Value| {
        let answer = eventually_ok("it answers", || http::get(&sandbox.address("web", port, 80), "/")).text();
        assert_eq!(answer.split_whitespace().next(), Some(version));
        eventually("it is ready", || status()["ready"] == 1);
        assert_eq!(status()["digest"], *digest);
    };
    let crash = || {
        let restarts = || sandbox.status().service("web").instances[0].clone();
        let before = restarts();
        match before.pid.filter(|_| !is_docker) {
            Some(pid) => kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL).unwrap(),
            None => drop(sandbox.run("exec -T web killall -9 httpd")),
        }
        eventually("it has been restarted", || restarts().restarts > before.restarts);
    };
    let prune = || {
        if is_docker {
            sandbox.prune_images();
        }
    };

    let [v1, v2] = ["v1", "v2"].map(|version| {
        release(version);
        sandbox.run("start").ok();
        let digest = status()["digest"].clone();
        assert_runs(version, &digest);
        digest
    });
    assert!(v1.is_string() && v1 != v2, "{v1} and {v2}");

    sandbox.script("app", "exit 3");
    sandbox.run("start").exits(1).says("rolled back to revision 2");
    assert_runs("v2", &v2);
    crash();
    assert_runs("v2", &v2);
    prune();
    sandbox.run("rollback").ok();
    assert_runs("v1", &v1);
    crash();
    assert_runs("v1", &v1);
    prune();
    sandbox.run("restart").ok();
    assert_runs("v1", &v1);
    sandbox.run("rollback 2").ok();
    assert_runs("v2", &v2);
    assert_ne!(sandbox.run("plan --exit-code").code, 0);
}

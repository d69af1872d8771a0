//! What a failed `up` or `start` leaves, and what it tells.

use octo_tests::{Backend, Sandbox, eventually, spawn};

use super::Tool::{Ours, Theirs};
use super::{ids, inside, shell};

/// Its service notes each version that runs. `bad` is unhealthy, and `crash` exits.
fn project() -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        r#"
        services:
          app:
            image: "@BUSYBOX@"
            network_mode: none
            stop_signal: SIGKILL
            restart: unless-stopped
            command: [sh, -c, 'echo $$V >>/data/ran; echo $$(cat /run/secrets/key) $$PASSWORD; [ $$V != crash ] && sleep 600']
            environment: {V: "${V:-1}", PASSWORD: "${PASSWORD}"}
            volumes: [./data:/data]
            secrets: [key]
            healthcheck: {test: 'echo $$PASSWORD; [ $$V != bad ] && grep -q $$V /data/ran', interval: 300ms, retries: 5}
        secrets: {key: {file: key}}
        "#,
    );
    sandbox.write("key", "declared-secret");
    sandbox.write(".env", "PASSWORD=from-the-env-file\n");
    sandbox
}

fn running(sandbox: &Sandbox) -> Vec<String> {
    shell(sandbox, Theirs, "dc ps --services --status running").ok().stdout.split_whitespace().map(Into::into).collect()
}

#[test]
fn going_back_starts_no_version_that_was_not_running() {
    for (before, left) in [("V=2 dc up --wait && dc stop", 1), ("V=2 dc up --wait && dc down", 0), ("dc stop", 1)] {
        let sandbox = project();
        shell(&sandbox, Ours, "dc up --wait").ok();
        shell(&sandbox, Theirs, before).ok();
        let earlier = ids(&sandbox);
        shell(&sandbox, Ours, "V=bad dc up --wait").exits(1).stderr_has("unhealthy");
        assert!(sandbox.read("data/ran").ends_with("bad\n"), "after `{before}`");
        assert_eq!(running(&sandbox), [""; 0], "after `{before}`");
        assert_eq!((ids(&sandbox), earlier.len()), (earlier.clone(), left), "after `{before}`");
    }
}

#[test]
fn going_back_does_not_wait_for_a_container_that_compose_has_left_crashing() {
    let sandbox = project();
    shell(&sandbox, Theirs, "V=crash dc up -d").ok();
    let earlier = ids(&sandbox);
    shell(&sandbox, Ours, "V=bad dc up --wait").exits(1).stderr_has("unhealthy");
    assert_eq!(ids(&sandbox), earlier);
}

#[test]
fn a_failed_migration_runs_no_earlier_tests() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        r#"
        x-base: &base {image: "@BUSYBOX@", network_mode: none}
        services:
          migrate: {<<: *base, command: [sh, -c, 'exit ${STATUS:-0}']}
          tests:
            <<: *base
            command: [sh, -c, 'echo passed ${STATUS:-0} >>/out/report']
            volumes: [./out:/out]
            depends_on: {migrate: {condition: service_completed_successfully}}
        "#,
    );
    shell(&sandbox, Ours, "dc up --exit-code-from tests").ok();
    let started = "docker inspect --format '{{.State.StartedAt}}' @PROJECT@-tests-1";
    let before = shell(&sandbox, Ours, started).ok().stdout;
    shell(&sandbox, Ours, "STATUS=1 dc up --exit-code-from tests").exits(1).stderr_has("tests is not running");
    assert_eq!(shell(&sandbox, Ours, started).ok().stdout, before);
}

#[test]
fn neither_going_back_nor_a_later_start_takes_away_what_was_saved_to_a_bound_file() {
    let sandbox = project();
    sandbox.edit("compose.yaml", "./data:/data", "./data:/data, ./users.yaml:/users.yaml, ./uploads:/uploads:ro");
    sandbox.write("users.yaml", "alice\n");
    sandbox.write("uploads/first", "");
    shell(&sandbox, Ours, "dc up --wait && dc exec app sh -c 'echo bob >>/users.yaml' && touch uploads/second").ok();
    let before = ids(&sandbox);
    let assert_whole = || {
        assert_eq!(ids(&sandbox), before);
        assert_eq!(inside(&sandbox, "app-1", "cat /users.yaml; ls /uploads"), "alice\nbob\nfirst\nsecond");
    };
    shell(&sandbox, Ours, "V=bad dc up --wait").exits(1).stderr_has("rolled back");
    assert_whole();
    shell(&sandbox, Ours, "docker stop @PROJECT@-app-1 && dc up --wait").ok();
    assert_whole();
}

#[test]
fn an_error_quotes_no_secret_and_no_value_of_an_env_file() {
    let sandbox = project();
    shell(&sandbox, Theirs, "V=bad dc up -d").ok();
    shell(&sandbox, Ours, "dc start --wait").exits(1).lacks("declared-secret").lacks("from-the-env-file");
    let failed = shell(&sandbox, Ours, "dc down && V=bad dc up --wait").exits(1);
    failed.stderr_has("app | <secret> <secret>").lacks("declared-secret").lacks("from-the-env-file");
}

#[test]
fn a_command_waits_for_another_that_has_the_lock() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        r#"
        x-base: &base {image: "@BUSYBOX@", network_mode: none, stop_signal: SIGKILL, command: [sleep, "600"]}
        services:
          db: {<<: *base, volumes: [./flags:/flags], healthcheck: {test: test -e /flags/ready, interval: 200ms, retries: 999}}
          lint: {<<: *base, profiles: [tools]}
        "#,
    );
    let up = spawn(sandbox.command().args(["compose", "up", "--wait"]));
    eventually("db is there", || !ids(&sandbox).is_empty());
    let lint = spawn(sandbox.command().args(["compose", "run", "--rm", "lint", "echo", "linted"]));
    lint.await_output("waiting for");
    sandbox.write("flags/ready", "");
    up.wait().ok();
    lint.wait().ok().stdout_has("linted");
}

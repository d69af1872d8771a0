//! Replicas that are not the ones which we have deployed.

use octo_tests::{Backend, Sandbox};

use super::Tool::{Ours, Theirs};
use super::{IDLE, ids, inside, shell};

fn started() -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    let app = format!("{IDLE}, network_mode: none, volumes: [/data], environment: {{V: '${{V:-1}}'}}");
    sandbox.write("compose.yaml", &format!("services: {{app: {{{app}}}}}"));
    shell(&sandbox, Ours, "dc up -d").ok();
    sandbox
}

#[test]
fn start_and_restart_neither_remove_nor_create_one() {
    let sandbox = started();
    shell(&sandbox, Theirs, "dc up -d --scale app=2").ok();
    let both = ids(&sandbox);
    for line in ["dc restart", "dc stop && dc start"] {
        shell(&sandbox, Ours, line).ok();
        assert_eq!(ids(&sandbox), both, "{line}");
        assert_eq!(["app-1", "app-2"].map(|name| inside(&sandbox, name, "echo runs")), ["runs"; 2]);
    }
    shell(&sandbox, Ours, "dc up -d --scale app=2 && docker rm -fv @PROJECT@-app-2").ok();
    for line in ["dc restart", "dc stop && dc start"] {
        shell(&sandbox, Ours, line).ok();
        assert_eq!(Vec::from_iter(ids(&sandbox).into_keys()), ["app-1"], "{line}");
        assert_eq!(inside(&sandbox, "app-1", "echo runs"), "runs");
    }
    shell(&sandbox, Ours, "dc down -v").ok();
}

#[test]
fn the_only_one_keeps_its_anonymous_volume_whatever_its_number() {
    for tool in [Theirs, Ours] {
        let sandbox = started();
        shell(&sandbox, tool, "dc up -d --scale app=2 --no-recreate && docker rm -fv @PROJECT@-app-1").ok();
        inside(&sandbox, "app-2", "echo precious >/data/file");
        shell(&sandbox, Ours, "dc up -d").ok();
        assert_eq!(inside(&sandbox, "app-1", "cat /data/file"), "precious");
        shell(&sandbox, Ours, "dc up -d --scale app=2").ok();
        assert_eq!(inside(&sandbox, "app-2", "ls /data"), "");
        shell(&sandbox, Ours, "dc down -v").ok();
    }
}

#[test]
fn one_of_another_version_is_refused_and_not_left_out() {
    let sandbox = started();
    for deploy in ["true", "V=3 dc up -d"] {
        shell(&sandbox, Theirs, deploy).ok();
        let before = ids(&sandbox);
        shell(&sandbox, Ours, "V=2 dc up -d --scale app=2 --no-recreate").exits(1).stderr_has("start-first");
        assert_eq!(ids(&sandbox), before);
    }
    shell(&sandbox, Ours, "dc down -v").ok();
}

#[test]
fn a_failed_update_leaves_each_anonymous_volume_one_writer() {
    let sandbox = Sandbox::new(Backend::Docker);
    let check = "healthcheck: {test: [CMD, '${CHECK:-true}'], interval: 200ms, retries: 1}";
    sandbox.write(
        "compose.yaml",
        &format!("services: {{app: {{{IDLE}, network_mode: none, volumes: [/data], {check}}}}}"),
    );
    shell(&sandbox, Ours, "dc up --wait --scale app=2 && docker rm -fv @PROJECT@-app-1").ok();
    inside(&sandbox, "app-2", "echo precious >/data/file");
    shell(&sandbox, Ours, "CHECK=false dc up --wait").exits(1).stderr_has("rolled back");
    assert_eq!(["app-1", "app-2"].map(|name| inside(&sandbox, name, "cat /data/file; :")).concat(), "precious");

    shell(&sandbox, Theirs, "dc up -d --scale app=3 --no-recreate").ok();
    let before = ids(&sandbox);
    shell(&sandbox, Ours, "CHECK=false dc up --wait").exits(1);
    assert_eq!(ids(&sandbox), before);
    assert_eq!(["app-1", "app-2", "app-3"].map(|name| inside(&sandbox, name, "echo runs")), ["runs"; 3]);
    shell(&sandbox, Ours, "dc down -v").ok();
}

//! Keys of Compose files that its command line brings with it.

use octo_tests::{Backend, Sandbox, free_port, lab};

use super::Tool::{Ours, Theirs};
use super::{IDLE, ids, inside, replaced, shell};

#[test]
fn a_pre_start_hook_has_its_own_image_user_and_folder() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            services:
              app:
                <<: {{{IDLE}, network_mode: none}}
                user: "1000"
                volumes: [data:/data]
                pre_start:
                  - {{image: "@IMAGE@", user: "0", command: [sh, -c, 'test -x @FIXTURE@ && touch /data/first && chown 7 /data']}}
                  - {{user: "7", working_dir: /data, environment: {{A: b}}, command: [sh, -c, 'echo $$(id -u) $$A >seen']}}
            volumes: {{data: }}
            "#
        ),
    );
    shell(&sandbox, Ours, "dc up -d").ok();
    assert_eq!(inside(&sandbox, "app-1", "cat /data/seen; id -u"), "7 b\n1000");
    assert_eq!(ids(&sandbox).len(), 1);
}

#[test]
fn a_secret_may_be_a_folder() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write("tls/key", "first-key");
    sandbox.write("tls/ca/root", "the-root");
    let app = format!("{IDLE}, network_mode: none, secrets: [tls, {{source: tls, target: /etc/tls}}]");
    sandbox.write("compose.yaml", &format!("{{services: {{app: {{{app}}}}}, secrets: {{tls: {{file: tls}}}}}}"));
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "app-1", "cat /run/secrets/tls/key /etc/tls/ca/root"), "first-keythe-root");

    sandbox.write("tls/key", "second-key");
    sandbox.run("plan").ok().stdout_has("app").lacks("second-key");
    sandbox.run("start").ok();
    assert_eq!(inside(&sandbox, "app-1", "cat /etc/tls/key"), "second-key");
    sandbox.run("rollback").ok();
    assert_eq!(inside(&sandbox, "app-1", "cat /etc/tls/key"), "first-key");
}

#[test]
fn our_keys_with_an_x_count_and_leave_the_file_valid_for_compose() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            x-octoctl: {{network: @PROJECT@-own}}
            services:
              app: {{{IDLE}, x-octocompose: {{actions: {{greet: {{command: [echo, hello]}}}}}}}}
            "#
        ),
    );
    shell(&sandbox, Ours, "dc up -d && dc config >printed.yaml").ok();
    shell(&sandbox, Theirs, "dc config -q && dc -f printed.yaml config -q").ok();
    lab::docker(&["network", "inspect", &format!("{}-own", sandbox.project())]).ok();
    sandbox.run("action app greet").ok().stdout_has("hello");
    let first = ids(&sandbox);
    shell(&sandbox, Ours, "dc -f printed.yaml up -d").ok();
    assert_eq!(replaced(&sandbox, &first), [""; 0]);

    sandbox.edit("compose.yaml", "actions", "actons");
    sandbox.run("config validate").exits(2).stderr_has("compose.yaml:3").stderr_has("actions");
}

#[test]
fn a_fixed_address_is_not_given_to_a_service_that_starts_earlier() {
    let (sandbox, port) = (Sandbox::new(Backend::Docker), free_port());
    // The port is this test's alone, so the subnet is too.
    let subnet = format!("10.{}.{}", port / 256, port % 256);
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            services:
              first: {{{IDLE}}}
              fixed: {{{IDLE}, depends_on: [first], networks: {{default: {{ipv4_address: {subnet}.2}}}}}}
            networks: {{default: {{ipam: {{config: [{{subnet: {subnet}.0/24}}]}}}}}}
            "#
        ),
    );
    shell(&sandbox, Ours, "dc up -d && dc up -d").ok();
    assert!(inside(&sandbox, "fixed-1", "ip -4 address").contains(&format!("{subnet}.2/24")));
    assert!(inside(&sandbox, "first-1", "ip route").contains(&format!("default via {subnet}.1 ")));
}

#[test]
fn a_one_off_takes_an_entrypoint_ports_and_volumes_and_runs_its_hooks() {
    let (sandbox, port) = (Sandbox::new(Backend::Docker), free_port());
    sandbox.write("site/index.html", "served");
    let app = format!("{IDLE}, ports: ['127.0.0.1:{port}:80'], post_start: [{{command: [touch, /hooked]}}]");
    sandbox.write("compose.yaml", &format!("services: {{app: {{{app}}}}}"));
    let script = "httpd -h /site; until [ -e /hooked ] && [ -e /site/done ]; do sleep 0.1; done; exit 5";
    let words = ["run", "--service-ports", "--volume", "./site:/site", "--entrypoint", "sh -c", "app", script];
    let running = octo_tests::spawn(sandbox.command().args(words));
    octo_tests::http::await_body(&format!("127.0.0.1:{port}"), "/", "served");
    sandbox.write("site/done", "");
    running.wait().exits(5);
    assert!(ids(&sandbox).is_empty());
}

#[test]
fn a_tmpfs_over_a_volume_is_refused_with_its_place() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write("compose.yaml", &format!("services:\n  app: {{{IDLE}, tmpfs: [/data], volumes: [/data]}}"));
    shell(&sandbox, Ours, "dc up -d").exits(1).stderr_has("compose.yaml:2").stderr_has("/data");
}

#[test]
fn after_a_wait_the_engine_says_healthy_too() {
    let sandbox = Sandbox::new(Backend::Docker);
    let check = "healthcheck: {test: [CMD, 'true'], interval: 3s}";
    sandbox.write("compose.yaml", &format!("services: {{app: {{{IDLE}, network_mode: none, {check}}}}}"));
    for line in ["dc up --wait", "dc stop && dc start --wait", "dc restart && dc up --wait"] {
        let health = format!("{line} && docker inspect --format '{{{{.State.Health.Status}}}}' @PROJECT@-app-1");
        assert_eq!(shell(&sandbox, Ours, &health).ok().lines(), ["healthy"], "{line}");
    }
}

/// What Docker Compose makes of this depends on its timing, so no sequence can have it.
#[test]
fn a_job_that_another_service_waits_for_fails_no_wait_and_aborts_nothing() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        r#"
        x-base: &base {image: "@BUSYBOX@", network_mode: none}
        services:
          job: {<<: *base, command: ["true"]}
          tests: {<<: *base, command: [sleep, "2"], depends_on: {job: {condition: service_completed_successfully}}}
        "#,
    );
    shell(&sandbox, Ours, "dc up --wait job && dc up --abort-on-container-exit").ok();
    let ended = shell(&sandbox, Theirs, "dc ps -a --format '{{.Service}} {{.ExitCode}} {{.State}}'").ok().lines();
    assert_eq!(ended, ["job 0 exited", "tests 0 exited"]);
}

//! Docker Compose and octoctl take turns on one running project.

use octo_tests::{Backend, Sandbox, free_port, lab};

use super::Tool::{Ours, Theirs};
use super::{IDLE, ids, inside, replaced, shell};

fn project() -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            services:
              db:
                <<: &idle {{{IDLE}}}
                volumes: [data:/data, /cache]
                healthcheck: {{test: [CMD, "${{CHECK:-true}}"], interval: 200ms, retries: 2}}
                restart: unless-stopped
              web:
                <<: *idle
                environment: {{VERSION: "${{VERSION:-1}}", MARKUP: "<a&b>"}}
                ports: ["127.0.0.1:{}:80"]
                depends_on: {{db: {{condition: service_healthy}}}}
              worker: {{<<: *idle, scale: 2, network_mode: none}}
              sidecar: {{<<: *idle, network_mode: "service:db", volumes_from: ["db:ro"]}}
            volumes: {{data: }}
            "#,
            free_port()
        ),
    );
    sandbox
}

fn write_data(sandbox: &Sandbox) {
    inside(sandbox, "db-1", "echo named >/data/file; echo anonymous >/cache/file");
}

#[track_caller]
fn assert_data(sandbox: &Sandbox) {
    assert_eq!(inside(sandbox, "db-1", "cat /data/file /cache/file"), "named\nanonymous");
}

#[test]
fn each_replaces_only_what_the_files_have_changed() {
    let sandbox = project();
    shell(&sandbox, Theirs, "dc up -d --wait").ok();
    write_data(&sandbox);
    let first = ids(&sandbox);
    sandbox.run("plan --exit-code").ok();
    shell(&sandbox, Ours, "dc up -d --wait").ok();
    sandbox.run("start").ok();
    shell(&sandbox, Theirs, "dc up -d").ok();
    assert_eq!(replaced(&sandbox, &first), [""; 0]);

    for (version, tool, other) in [(2, Ours, Theirs), (3, Theirs, Ours), (4, Ours, Theirs)] {
        let before = ids(&sandbox);
        sandbox.write(".env", &format!("VERSION={version}\n"));
        shell(&sandbox, tool, "dc up -d").ok();
        assert_eq!(replaced(&sandbox, &before), ["web-1"]);
        let after = ids(&sandbox);
        shell(&sandbox, other, "dc restart web && dc stop web && dc start web && dc up -d").ok();
        assert_eq!(replaced(&sandbox, &after), [""; 0]);
        assert_eq!(inside(&sandbox, "web-1", "echo $VERSION"), version.to_string());
    }
    shell(&sandbox, Theirs, "CHECK=echo dc up -d").ok();
    shell(&sandbox, Ours, "CHECK=false dc up --wait").exits(1).stderr_has("db is again as the other tool left it");
    for tool in [Ours, Theirs, Ours] {
        shell(&sandbox, tool, "dc up -d --force-recreate").ok();
        assert_data(&sandbox);
    }
    shell(&sandbox, Theirs, "dc down -v").ok();
    assert!(ids(&sandbox).is_empty());
}

#[test]
fn compose_leaves_what_octoctl_has_started() {
    let sandbox = project();
    sandbox.run("start").ok();
    let first = ids(&sandbox);
    shell(&sandbox, Theirs, "dc up -d --wait").ok();
    assert_eq!(replaced(&sandbox, &first), [""; 0]);
    shell(&sandbox, Ours, "dc down -v").ok();
}

#[test]
fn composes_containers_are_handled_as_they_are_and_come_back_after_a_failed_update() {
    let sandbox = project();
    shell(&sandbox, Theirs, "dc up -d --wait").ok();
    write_data(&sandbox);
    let first = ids(&sandbox);
    sandbox.write(".env", "VERSION=2\n");
    shell(&sandbox, Ours, "dc stop && dc start && dc restart && dc up -d --no-recreate").ok();
    assert_eq!(replaced(&sandbox, &first), [""; 0]);
    assert_eq!(inside(&sandbox, "web-1", "echo $VERSION"), "1");

    shell(&sandbox, Ours, "CHECK=false dc up --wait").exits(1);
    assert_eq!(ids(&sandbox)["db-1"], first["db-1"]);
    assert_data(&sandbox);
    assert_eq!(inside(&sandbox, "web-1", "echo $VERSION"), "1");

    shell(&sandbox, Ours, "dc rm -sf worker").ok();
    assert_eq!(Vec::from_iter(ids(&sandbox).into_keys()), ["db-1", "sidecar-1", "web-1"]);
    shell(&sandbox, Ours, "dc down -v").ok();
    assert!(ids(&sandbox).is_empty());
    assert_ne!(lab::docker(&["volume", "inspect", &format!("{}_data", sandbox.project())]).code, 0);
}

#[test]
fn a_takeover_replaces_a_container_whose_file_is_no_longer_what_it_has() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write("kept", "first");
    sandbox.write("edited", "first");
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            x-idle: &idle {{{IDLE}, network_mode: none}}
            services:
              kept: {{<<: *idle, secrets: [kept], configs: [same]}}
              edited: {{<<: *idle, secrets: [edited]}}
              inline: {{<<: *idle, configs: [inline]}}
            secrets: {{kept: {{file: kept}}, edited: {{file: edited}}}}
            configs: {{same: {{content: same}}, inline: {{content: "${{TEXT:-first}}"}}}}
            "#
        ),
    );
    let prepared = sandbox.write("prepared", "second");
    shell(&sandbox, Theirs, "dc up -d").ok();
    let first = ids(&sandbox);
    std::fs::rename(prepared, sandbox.path("edited")).unwrap();
    shell(&sandbox, Ours, "TEXT=second dc up -d").ok();
    assert_eq!(replaced(&sandbox, &first), ["edited-1", "inline-1"]);
    assert_eq!(inside(&sandbox, "edited-1", "cat /run/secrets/edited"), "second");
    assert_eq!(inside(&sandbox, "inline-1", "cat /inline"), "second");
}

#[test]
fn a_paused_container_goes_on_with_what_it_has_in_memory() {
    let sandbox = project();
    // It has no health check, during which a pause can hang Docker 20.10.
    let web = format!("{}-web-1", sandbox.project());
    let state = || sandbox.docker(&["inspect", "-f", "{{.State.Status}} {{.State.StartedAt}}", &web]).ok().stdout;
    shell(&sandbox, Ours, "dc up --wait").ok();
    let before = state();
    shell(&sandbox, Ours, "dc pause web && dc up --wait").ok();
    assert_eq!(state(), before);
    shell(&sandbox, Ours, "dc down -v").ok();
}

//! Compose's commands touch only what was meant, and show no secret.

use octo_tests::{Backend, Sandbox, eventually, spawn};

use super::Tool::{Ours, Theirs};
use super::{IDLE, ids, inside, shell};

fn started() -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        &format!("services: {{web: {{{IDLE}, network_mode: none, scale: 2, volumes: [/data]}}}}"),
    );
    shell(&sandbox, Ours, "dc up -d").ok();
    sandbox
}

#[test]
fn files_that_do_not_load_stand_for_no_service() {
    let sandbox = started();
    sandbox.write("broken.yaml", "services: [");
    for files in ["-f typo.yaml", "-p @PROJECT@ -f typo.yaml", "-f broken.yaml"] {
        for command in ["stop", "kill", "pause", "restart", "rm -sfv", "down -v"] {
            shell(&sandbox, Ours, &format!("dc {files} {command}")).exits(1).stderr_has(".yaml");
        }
    }
    assert_eq!(inside(&sandbox, "web-1", "echo runs"), "runs");
    shell(&sandbox, Ours, "dc down -v").ok();
}

#[test]
fn rm_removes_only_what_it_has_asked_about_and_a_dry_run_tells_it_all() {
    let sandbox = started();
    shell(&sandbox, Ours, "dc --dry-run rm -sfv").ok().stderr_has("web-2 Removed");
    shell(&sandbox, Ours, "dc --dry-run down -v").ok().stderr_has("anonymous volumes of web would be deleted");
    let answer = "until grep -qs sure asked; do sleep 0.1; done; docker kill @PROJECT@-web-2 >&2; echo y";
    shell(&sandbox, Ours, &format!("docker kill @PROJECT@-web-1 && {{ {answer}; }} | dc rm -v >asked")).ok();
    assert_eq!(Vec::from_iter(ids(&sandbox).into_keys()), ["web-2"]);
    shell(&sandbox, Ours, "dc down -v").ok();
}

#[test]
fn listings_mask_secrets_and_the_hash_label_is_no_hash_of_them() {
    let sandbox = Sandbox::new(Backend::Docker);
    let stack = |secret: &str| {
        format!(
            r#"
            services:
              web:
                image: "@BUSYBOX@"
                command: [sh, -c, 'sleep 600; echo {secret}']
                stop_signal: SIGKILL
                network_mode: none
                healthcheck: {{test: [CMD, echo, '{secret}'], interval: 200ms}}
            "#
        )
    };
    sandbox.write("password", "hunter2-hunter2");
    sandbox.stack(&(stack("{{.secrets.password}}") + "secrets: {password: {file: password}}"));
    sandbox.write("plain/compose.yaml", &stack("hunter2-hunter2"));
    sandbox.run("start").ok();
    for line in ["ps --no-trunc", "ps --no-trunc --format json", "top"] {
        sandbox.run(&format!("compose {line}")).ok().stdout_has("sleep 600").lacks("hunter2");
    }
    for line in ["commit web", "export web -o web.tar"] {
        sandbox.run(&format!("compose {line}")).exits(1).stderr_has("secrets");
    }
    let events = spawn(sandbox.command().args(["compose", "events"]));
    events.await_output("exec_start: echo");
    events.interrupt().lacks("hunter2");

    let hash = shell(&sandbox, Theirs, "dc -f plain/compose.yaml config --hash web | cut -d ' ' -f 2").ok().lines();
    sandbox.run("compose ps --format json").ok().lacks(&hash[0]);
}

#[test]
fn a_secret_that_a_restart_has_read_stays_masked_after_another_services_update() {
    let sandbox = Sandbox::new(Backend::Docker);
    let web = "command: [sh, -c, 'exec sh -c \"sleep 600; echo $$(cat /run/secrets/key)\"'], secrets: [key]";
    let services = format!("web: {{<<: {{{IDLE}}}, {web}}}, other: {{{IDLE}, labels: {{version: one}}}}");
    sandbox.write("compose.yaml", &format!("{{services: {{{services}}}, secrets: {{key: {{file: key}}}}}}"));
    sandbox.write("key", "first-value-of-it");
    shell(&sandbox, Ours, "dc up -d").ok();
    sandbox.write("key", "second-value-of-it");
    sandbox.edit("compose.yaml", "version: one", "version: two");
    shell(&sandbox, Ours, "dc restart web && dc up -d other && docker top @PROJECT@-web-1")
        .ok()
        .stdout_has("second-value");
    shell(&sandbox, Ours, "dc top").ok().stdout_has("sleep 600; echo").lacks("second-value");
}

#[test]
fn what_a_restart_has_read_outlasts_a_failed_update_and_goes_when_the_edit_is_undone() {
    let sandbox = Sandbox::new(Backend::Docker);
    let check = "healthcheck: {test: [CMD, '${CHECK:-true}'], interval: 200ms, retries: 1}";
    let web = format!("{IDLE}, network_mode: none, secrets: [key], configs: [conf], {check}");
    let files = "secrets: {key: {file: key}}, configs: {conf: {file: conf}}";
    sandbox.write("compose.yaml", &format!("{{services: {{web: {{{web}}}}}, {files}}}"));
    let after = |content: &str, line: &str| {
        shell(&sandbox, Ours, &format!("echo {content} | tee key >conf; {line}")).ok();
        assert_eq!(inside(&sandbox, "web-1", "cat /run/secrets/key /conf"), format!("{content}\n{content}"), "{line}");
    };
    after("first", "dc up --wait");
    after("second", "dc restart");
    after("second", "! CHECK=false dc up --wait");
    after("first", "dc up -d");
    sandbox.run("plan").ok().stdout_has("No changes");
    after("third", "dc stop && dc start");
    after("first", "dc stop && dc up -d --no-recreate");
    after("fourth", "dc restart");
    after("fourth", "mv key gone && dc restart && mv gone key");
    sandbox.write("key", "first\n");
    sandbox.write("conf", "first\n");
    sandbox.run("restart").ok();
    after("first", "true");
}

#[test]
fn a_container_that_was_taken_over_keeps_its_secret_too() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    sandbox.set_env("KEY", "hunter2-hunter2");
    let web = "command: [sh, -c, 'exec sh -c \"sleep 600; echo $$(cat /run/secrets/key)\"'], secrets: [key]";
    let services = format!("web: {{<<: {{{IDLE}}}, network_mode: none, {web}}}");
    sandbox.write("compose.yaml", &format!("{{services: {{{services}}}, secrets: {{key: {{environment: KEY}}}}}}"));
    shell(&sandbox, Theirs, "dc up -d").ok();
    let before = ids(&sandbox);
    shell(&sandbox, Ours, "dc up -d && dc top").ok().stdout_has("sleep 600; echo").lacks("hunter2");
    assert_eq!(ids(&sandbox), before);
    shell(&sandbox, Ours, "dc export web -o web.tar").exits(1).stderr_has("secrets");
}

#[test]
fn down_leaves_behind_the_anonymous_volumes_of_containers_that_are_gone_already() {
    let sandbox = started();
    let volume = "docker inspect --format '{{range .Mounts}}{{.Name}}{{end}}' @PROJECT@-web-1 @PROJECT@-web-2";
    let earlier = shell(&sandbox, Ours, volume).ok().lines();
    // It removes them and keeps their volumes for the next start, as one that is killed half way has.
    sandbox.run("down").ok();
    let later = shell(&sandbox, Ours, &format!("dc down && dc up -d && {volume}")).ok().lines();
    assert!(later.iter().all(|volume| !earlier.contains(volume)), "{later:?}");
    shell(&sandbox, Ours, &format!("dc down -v && docker volume rm -f {}", earlier.join(" "))).ok();
}

#[test]
fn restart_waits_only_for_a_dependency_whose_restart_it_follows() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.write(
        "compose.yaml",
        &format!(
            r#"
            x-idle: &idle {{{IDLE}, network_mode: none}}
            services:
              db: {{<<: *idle, volumes: [./flags:/flags], healthcheck: {{test: [CMD, test, -e, /flags/ready], interval: 200ms, retries: 999}}}}
              free: {{<<: *idle, depends_on: {{db: {{condition: service_healthy}}}}}}
              follower: {{<<: *idle, depends_on: {{db: {{condition: service_healthy, restart: true}}}}}}
            "#
        ),
    );
    sandbox.write("flags/ready", "");
    shell(&sandbox, Ours, "dc up -d && rm flags/ready").ok();
    let started = |name: &str| {
        let container = format!("{}-{name}-1", sandbox.project());
        sandbox.docker(&["inspect", "--format", "{{.State.StartedAt}}", &container]).ok().stdout
    };
    let before = ["db", "free", "follower"].map(started);
    let restart = spawn(sandbox.command().args(["compose", "restart"]));
    eventually("db and free run anew", || started("db") != before[0] && started("free") != before[1]);
    assert_eq!(started("follower"), before[2]);
    sandbox.write("flags/ready", "");
    restart.wait().ok();
    assert_ne!(started("follower"), before[2]);
}

#[test]
fn cp_follows_a_link_that_is_named_as_a_folder_and_leaves_out_sockets() {
    let sandbox = started();
    inside(&sandbox, "web-1", "echo kept >/data/file; ln -s /data /link");
    shell(&sandbox, Ours, "dc cp web:/link/ backup && ln -s end dangling && dc cp web:/data/file dangling").ok();
    assert_eq!([sandbox.read("backup/file"), sandbox.read("end")], ["kept\n"; 2]);

    let _socket = std::os::unix::net::UnixListener::bind(sandbox.path("backup/socket")).unwrap();
    shell(&sandbox, Ours, "dc cp backup web:/").ok();
    assert_eq!(inside(&sandbox, "web-2", "ls /backup"), "file");
    shell(&sandbox, Ours, "dc down -v").ok();
}

#[test]
fn up_with_nothing_to_do_takes_no_lock_unless_the_goal_must_change() {
    let sandbox = started();
    let takes_lock = |line: &str| {
        let since = octo_core::Timestamp::now().to_string();
        shell(&sandbox, Ours, line).ok();
        let until = octo_core::Timestamp::now().to_string();
        let locks = format!("label=dev.octocompose.lock={}", sandbox.project());
        !sandbox.docker(&["events", "--since", &since, "--until", &until, "--filter", &locks]).ok().stdout.is_empty()
    };
    assert!(!takes_lock("dc up -d"));
    shell(&sandbox, Ours, "dc stop && docker start @PROJECT@-web-1 @PROJECT@-web-2").ok();
    assert!(takes_lock("dc up -d"), "the goal still has it stopped");
    assert!(!takes_lock("dc up -d"));
    shell(&sandbox, Ours, "dc down -v").ok();
}

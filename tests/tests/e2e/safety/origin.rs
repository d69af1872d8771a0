//! Another folder, another set of files, and files that don't load.

use std::collections::BTreeSet;

use octo_tests::{Backend, Running, Sandbox, eventually, lab, octoctl, on_every_backend, run, spawn};

use super::{assert_running, run_in, running, volumes, write};
use crate::agent::agents;
use crate::everywhere::inside;

on_every_backend!(
    no_command_changes_what_it_was_not_given,
    a_forgotten_file_leaves_orphans_and_an_edit_removes,
    the_foreground_stops_only_what_it_named_or_started,
);

const MAIN: &str = r#"
    secrets: {password: {generate: {}}}
    volumes: {db: }
    services:
      db: {<<: *stores, volumes: ["db:/data"], labels: {version: one}, secrets: [password]}
"#;
const OTHER: &str = r#"
    secrets: {token: {generate: {}}}
    volumes: {extra: }
    services:
      extra:
        <<: *stores
        volumes: ["extra:/data"]
        secrets: [token]
        octocompose: {actions: {greet: {command: [echo, hello]}}}
"#;

/// Every command that changes something, in an order that works on [`OTHER`].
const CHANGING: [&str; 21] = [
    "reconcile",
    "start",
    "start --force",
    "scale extra=1",
    "exec -T extra true",
    "run -T extra true",
    "action extra greet",
    "secrets rotate --force token",
    "rollback",
    "rollback 1",
    "restart",
    "build",
    "pull",
    "upgrade",
    "autostart disable",
    "forget elsewhere",
    "stop",
    "down",
    "down --volumes",
    "down extra --volumes",
    "start --foreground",
];
/// These work on the instances that they find, and the status with which they refuse to.
const ON_INSTANCES: [(&str, i32); 6] = [
    ("signal KILL db", 2),
    ("cp octo.yaml db:.", 2),
    ("attach db", 2),
    ("dev", 2),
    ("compose kill db", 1),
    ("compose rm -fs db", 1),
];
/// These only read, or concern no deployment that isn't a copy.
const HARMLESS: &str = "plan status logs ls port forward check events graph config render history version trust \
                        controller completions man help copies operator";

#[test]
fn every_command_is_known_to_change_something_or_not() {
    let help = Sandbox::new(Backend::BareMetal).run_bare("--help").ok().lines();
    let rows = help.iter().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    // A long description goes on in the next line.
    let rows = rows.filter(|line| !line.starts_with("   "));
    let first_word = |line: &str| line.split_whitespace().next().unwrap().to_owned();
    let changing = CHANGING.into_iter().chain(ON_INSTANCES.map(|(line, _)| line));
    let known: BTreeSet<_> = changing.chain(HARMLESS.split(' ')).map(first_word).collect();
    assert_eq!(rows.map(|row| first_word(row)).collect::<BTreeSet<_>>(), known);
}

fn no_command_changes_what_it_was_not_given(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let (home, twin) = (sandbox.dir(), sandbox.path(sandbox.project()));
    write(&sandbox, "octo.yaml", MAIN);
    run_in(&sandbox, &home, "start").ok();
    sandbox.edit("octo.yaml", "version: one", "version: two");
    run_in(&sandbox, &home, "start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    assert_running(&sandbox, &["db"]);
    let (db, password) = (running(&sandbox)["db"].clone(), sandbox.run("secrets get password").ok().stdout);
    let assert_untouched = |line: &str| {
        assert_eq!(running(&sandbox).get("db"), Some(&db), "after `{line}`");
        assert!(volumes(&sandbox).contains(&"db".to_owned()), "after `{line}`");
    };

    write(&sandbox, &format!("{}/octo.yaml", sandbox.project()), OTHER);
    for line in CHANGING.into_iter().chain(["autostart enable", "plan", "check"]) {
        let outcome = run_in(&sandbox, &twin, line);
        if line == "upgrade" {
            outcome.exits(2);
        } else if !outcome.stdout.starts_with("Nothing was") {
            outcome.exits(2).stderr_has("another folder").stderr_has("-p");
        }
        assert_untouched(line);
    }
    for (line, status) in ON_INSTANCES {
        run_in(&sandbox, &twin, line).exits(status).stderr_has("another folder");
        assert_untouched(line);
    }

    sandbox.write("broken.yaml", "services: [");
    for line in CHANGING.into_iter().filter(|line| !line.starts_with("autostart")) {
        run_in(&sandbox, &home, &format!("-c broken.yaml {line}")).exits(2);
        assert_untouched(line);
    }
    assert_running(&sandbox, &["db"]);

    write(&sandbox, "other.yaml", OTHER);
    for line in CHANGING {
        let command = spawn(sandbox.unnamed_command().args(["-c", "other.yaml"]).args(line.split(' ')));
        let outcome = if line.contains("foreground") || line == "reconcile" {
            assert_running(&sandbox, &["db", "extra"]);
            command.interrupt()
        } else {
            command.wait()
        };
        // These may refuse, since they concern the whole deployment.
        if !["rollback", "upgrade", "forget"].iter().any(|it| line.starts_with(it)) {
            outcome.ok();
        }
        assert_untouched(line);
    }

    assert_eq!(inside(&sandbox, "db", "cat $DATA/table"), ["row"]);
    assert_eq!(sandbox.run("secrets get password").ok().stdout, password);
    run_in(&sandbox, &twin, &format!("-p {} stop db", sandbox.project())).ok();
    assert!(!running(&sandbox).contains_key("db"));
}

fn a_forgotten_file_leaves_orphans_and_an_edit_removes(backend: Backend) {
    let mut sandbox = Sandbox::new(backend);
    write(&sandbox, "octo.yaml", "services: {web: *idle, old: *idle}");
    write(&sandbox, "more.yaml", "services: {worker: *idle}");
    sandbox.run("-c octo.yaml -c more.yaml start").ok();
    let before = running(&sandbox);

    sandbox.run("start").ok().stderr_has("worker").stderr_has("--remove-orphans");
    sandbox.run("start").ok().stderr_has("worker");
    assert_eq!(running(&sandbox), before);
    sandbox.edit("octo.yaml", ", old: *idle", "");
    sandbox.set_env("COMPOSE_IGNORE_ORPHANS", "true");
    sandbox.run("start").ok().lacks("orphan");
    assert_running(&sandbox, &["web", "worker"]);

    sandbox.run("down").ok();
    assert_running(&sandbox, &["worker"]);
    assert_eq!(running(&sandbox)["worker"], before["worker"]);
    sandbox.set_env("COMPOSE_REMOVE_ORPHANS", "true");
    sandbox.run("start").ok();
    assert_running(&sandbox, &["web"]);
    sandbox.set_env("COMPOSE_REMOVE_ORPHANS", "");
    sandbox.run("-c more.yaml down --remove-orphans").ok();
    assert_running(&sandbox, &[]);
}

fn the_foreground_stops_only_what_it_named_or_started(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    write(&sandbox, "octo.yaml", "services: {db: *idle, cache: *idle, web: {<<: *idle, depends_on: [db, cache]}}");
    sandbox.run("start db").ok();
    let before = running(&sandbox);
    let foreground = sandbox.spawn("start --foreground web");
    foreground.await_output("| up");
    assert_running(&sandbox, &["cache", "db", "web"]);
    foreground.interrupt();
    assert_running(&sandbox, &["db"]);
    assert_eq!(running(&sandbox), before);
}

#[test]
fn a_link_to_the_current_release_stays_the_origin() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let current = sandbox.path("current");
    for release in ["1", "2"] {
        let stack = format!("name: '@PROJECT@'\nservices: {{web{release}: *idle}}");
        write(&sandbox, &format!("releases/{release}/octo.yaml"), &stack);
        run(sandbox.program("ln").args(["-sfn", &format!("releases/{release}"), "current"])).ok();
        run_in(&sandbox, &current, "start").ok();
    }
    assert_running(&sandbox, &["web2"]);
    run_in(&sandbox, &sandbox.path("releases/1"), "down").exits(2).stderr_has("current");
    run_in(&sandbox, &sandbox.path("releases/2"), "down").ok();
    assert_running(&sandbox, &[]);
}

#[test]
fn on_kubernetes_a_name_is_enough_for_a_colleague_and_not_for_a_second_checkout() {
    let mut sandbox = Sandbox::new(Backend::Kubernetes);
    for folder in ["mine", "second", "theirs"] {
        write(&sandbox, &format!("{folder}/octo.yaml"), "name: '@PROJECT@'\nservices: {web: *idle}");
    }
    write(&sandbox, &format!("{}/octo.yaml", sandbox.project()), "services: {web: *idle}");
    run_in(&sandbox, &sandbox.path("mine"), "start").ok();
    run_in(&sandbox, &sandbox.path("second"), "down").exits(2).stderr_has("another folder");

    sandbox.set_env("OCTO_STATE_DIR", sandbox.home().join("colleague"));
    run_in(&sandbox, &sandbox.path(sandbox.project()), "down").exits(2).stderr_has("another folder");
    assert_running(&sandbox, &["web"]);
    run_in(&sandbox, &sandbox.path("theirs"), "down").ok();
    assert_running(&sandbox, &[]);
}

#[test]
fn a_project_that_only_docker_compose_has_run_has_its_origin_in_its_labels() {
    let sandbox = Sandbox::new(Backend::Docker);
    let stack = r#"
        volumes: {db: }
        services:
          db: {image: "@BUSYBOX@", command: [sleep, "3000"], init: true, volumes: ["db:/data"]}
    "#;
    sandbox.write("compose.yaml", stack);
    sandbox.write(&format!("{}/compose.yaml", sandbox.project()), stack);
    sandbox.write("test.yaml", r#"services: {test: {image: "@BUSYBOX@"}}"#);
    run(sandbox.program("docker-compose").args(["up", "-d"])).ok();
    let before = running(&sandbox);

    for line in ["start", "stop", "down --volumes"] {
        run_in(&sandbox, &sandbox.path(sandbox.project()), line).exits(2).stderr_has("another folder");
    }
    run_in(&sandbox, &sandbox.dir(), "-f test.yaml down --volumes").ok();
    assert_eq!(running(&sandbox), before);
    lab::docker(&["volume", "inspect", &format!("{}_db", sandbox.project())]).ok();
    run_in(&sandbox, &sandbox.dir(), "down --volumes").ok();
    assert_eq!(volumes(&sandbox), [""; 0]);
}

#[test]
fn other_files_take_over_only_what_they_have_started() {
    for attempt in ["-c test.yaml start", "-c test.yaml start test"] {
        let sandbox = Sandbox::new(Backend::BareMetal);
        write(&sandbox, "octo.yaml", "services: {db: *idle}");
        sandbox.run("start").ok();
        write(&sandbox, "test.yaml", "services: {db: {command: ['false']}, test: *idle}");
        sandbox.run(attempt);
        write(&sandbox, "test.yaml", "services: {test: *idle}");
        sandbox.run("-c test.yaml start").ok().stderr_has("don't declare or enable db");
        assert_running(&sandbox, &["db", "test"]);
    }
}

#[test]
fn two_stacks_from_stdin_are_not_one_set_of_files() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    for name in ["db", "web"] {
        write(&sandbox, "piped", &format!("services: {{{name}: *idle}}"));
        Running::with_input(sandbox.command().args(["-c", "-", "start"]), sandbox.read("piped").as_bytes()).wait().ok();
    }
    assert_running(&sandbox, &["db", "web"]);
}

#[test]
fn a_service_that_other_files_have_enabled_is_an_orphan() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    write(&sandbox, "octo.yaml", "services: {web: *idle, backup: {<<: *idle, enabled: false}}");
    sandbox.write("octo.prod.yaml", "services: {backup: {enabled: true}}");
    sandbox.run("--env prod start").ok();
    sandbox.run("start").ok().stderr_has("backup");
    assert_running(&sandbox, &["backup", "web"]);
    for line in ["stop", "down"] {
        sandbox.run(line).ok().stderr_has("orphans are left");
        assert_running(&sandbox, &["backup"]);
    }
    sandbox.write("octo.prod.yaml", "services: {backup: {enabled: false}}");
    sandbox.run("--env prod start").ok();
    assert_running(&sandbox, &["web"]);
}

#[test]
fn a_file_that_was_saved_empty_still_leads_to_its_docker_stack() {
    let sandbox = Sandbox::new(Backend::Docker);
    write(&sandbox, "octo.yaml", "services: {web: *idle}");
    sandbox.run_bare("start").ok();
    sandbox.stack("");
    sandbox.run_bare("down --volumes").exits(2);
    sandbox.run_bare("down").ok();
    assert_running(&sandbox, &[]);
}

on_every_backend!(a_schedule_without_instances_outlives_other_files);
fn a_schedule_without_instances_outlives_other_files(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    write(&sandbox, "octo.yaml", "services: {web: *idle}");
    let action = "{command: ['true'], in: unit, schedule: '0 0 29 2 *'}";
    let backup = format!("services: {{db: {{<<: *idle, scale: 0, octocompose: {{actions: {{backup: {action}}}}}}}}}");
    write(&sandbox, "backup.yaml", &backup);
    let is_scheduled = || match backend {
        Backend::Kubernetes => !sandbox.kubectl(&["get", "cronjobs", "-o", "name"]).ok().lines().is_empty(),
        _ => !agents(&sandbox).is_empty(),
    };
    sandbox.run("-c backup.yaml start").ok();
    for line in ["start", "stop", "down"] {
        sandbox.run(line).ok().stderr_has("db; orphans are left");
        sandbox.run("action db").ok().stdout_has("backup");
        assert!(is_scheduled(), "after `{line}`");
    }
    write(&sandbox, "backup.yaml", "services: {web: *idle}");
    sandbox.run("-c backup.yaml start").ok().lacks("orphan");
    eventually("the schedule has left with its service", || !is_scheduled());
}

#[test]
fn what_docker_compose_starts_after_a_down_is_an_orphan() {
    let sandbox = Sandbox::new(Backend::Docker);
    let idle = r#"{image: "@BUSYBOX@", command: [sleep, "3000"], init: true}"#;
    sandbox.write("compose.yaml", &format!("services: {{web: {idle}, db: {idle}}}"));
    sandbox.run("start").ok();
    sandbox.run("down db").ok();
    run(sandbox.program("docker-compose").args(["up", "-d", "db"])).ok();
    sandbox.write("web.yaml", &format!("services: {{web: {idle}}}"));
    sandbox.run("-f web.yaml start").ok().stderr_has("db; orphans are left");
    assert_running(&sandbox, &["db", "web"]);
}

#[test]
fn files_that_do_not_load_lead_to_no_other_kubernetes_deployment_than_was_asked_for() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let stack = r#"
        octoctl: {operator: kubernetes, namespace: "${NS}"}
        volumes: {db: }
        services: {db: {<<: *stores, volumes: ["db:/data"], labels: {needs: "${NEEDED:?}"}}}
    "#;
    write(&sandbox, "octo.yaml", stack);
    let (project, home) = (sandbox.project(), sandbox.home());
    sandbox.write(".env.prod", &format!("NS={project}\nNEEDED=yes"));
    sandbox.write(".env.dev", &format!("NS={project}-dev"));
    sandbox.run_bare("--env prod start").ok();
    let before = running(&sandbox);

    for choice in ["--env dev", "--env typo", "--env-file .env.dev", "--set name=other", "--set octoctl.namespace=dev"]
    {
        for line in ["down", "stop db", "exec -T db true"] {
            sandbox.run_bare(&format!("{choice} {line}")).exits(2).stderr_has("was started with another");
        }
    }
    run(sandbox.program(octoctl()).env("NS", "dev").args(["down", "db"]))
        .exits(2)
        .stderr_has("was started with another");
    let elsewhere = ["-p", project, "--set", "octoctl.namespace=dev", "down", "--volumes"];
    run(sandbox.program(octoctl()).current_dir(home).args(elsewhere)).exits(2).stderr_has("was started with another");
    assert_eq!(running(&sandbox), before);
    assert_eq!(volumes(&sandbox), ["db"]);

    sandbox.stack("services: [");
    sandbox.run_bare("--env prod down").ok();
    assert_running(&sandbox, &[]);
}

#[test]
fn an_environment_with_only_variables_is_a_set_of_files_too() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    write(&sandbox, "octo.yaml", "services: {web: *idle, db: {<<: *idle, enabled: '${DB:-false}'}}");
    sandbox.write(".env.prod", "DB=true");
    sandbox.run("--env prod start").ok();
    sandbox.run("start").ok().stderr_has("db; orphans are left");
    sandbox.run("down --volumes").ok();
    assert_running(&sandbox, &["db"]);

    sandbox.run("--env prod start").ok();
    sandbox.write(".env.prod", "DB='unclosed");
    sandbox.run("--env prod down").ok();
    assert_running(&sandbox, &[]);
}

#[test]
fn neither_a_refused_start_nor_another_folder_hides_a_deployment_whose_files_are_broken() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let stack = r#"
        octoctl: {volume_path: "${PWD}/data"}
        volumes: {db: }
        services: {db: {<<: *stores, volumes: ["db:/data"]}}
    "#;
    write(&sandbox, "octo.yaml", stack);
    sandbox.write(".env.prod", "");
    sandbox.write("octo.test.yaml", "volumes: {db: {name: scratch}}");
    sandbox.run("--env prod start").ok();
    inside(&sandbox, "db", "echo row >$DATA/table");
    sandbox.run("--env test start").exits(2);
    sandbox.stack("services: [");
    run_in(&sandbox, &sandbox.home(), &format!("-p {} status", sandbox.project())).ok();
    sandbox.run("--env prod down").ok();
    assert_running(&sandbox, &[]);
}

//! The program and PATH are part of a service.

use octo_tests::{eventually, eventually_eq, free_port, http, run};

use super::Processes;

on_both_supervisors!(
    a_failed_update_leaves_the_good_program_for_the_next_crash,
    a_restart_runs_the_same_program_whatever_its_callers_path,
    a_program_that_a_job_makes_goes_back_with_its_source,
    a_service_that_reloads_itself_sees_edits,
    a_program_that_is_deleted_is_brought_back,
    an_action_before_an_upgrade_runs_the_old_code,
);

fn a_failed_update_leaves_the_good_program_for_the_next_crash(stack: Processes) {
    stack.stack("services: {api: {command: [./app], restart: always, deploy: {update_config: {order: start-first}}}}");
    stack.release("app", "v1");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "v1");
    let before = stack.status();
    stack.script("app", "exit 1");
    stack.run("plan").ok().says("program");
    stack.run("start").exits(1).says("rolled back to revision 1");
    assert!(stack.status().replaced_since(&before).is_empty());
    stack.crash("api");
    assert_eq!(stack.ran(), "v1");
    assert_eq!(stack.read("app"), "#!/bin/sh\nexit 1");
}

#[test]
fn a_script_that_the_command_names_is_part_of_the_service() {
    let stack = Processes::builtin();
    stack.stack("services: {api: {command: [sh, -c, 'echo >>out.html; exec sh app.sh']}}");
    stack.release("app.sh", "v1");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "v1");
    stack.run("start").ok().says("up to date");
    stack.release("app.sh", "v2");
    stack.run("restart").ok().says("api has its revision's copy of").says("app.sh");
    assert_eq!(stack.ran(), "v1");
    stack.run("plan").ok().says("app.sh");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "v2");
    stack.run("restart").ok().lacks("copy of");
    assert_eq!(stack.ran(), "v2");
    stack.run("rollback").ok();
    assert_eq!(stack.ran(), "v1");
}

#[test]
fn a_script_counts_behind_a_cd_and_beside_inputs_that_leave_it_out() {
    for inputs in ["'**/*.html'", "., '!api/*.sh'"] {
        let stack = Processes::builtin();
        let command = "[bash, -euo, pipefail, -c, 'cd api && exec sh app.sh']";
        stack.stack(&format!("services: {{api: {{command: {command}, octocompose: {{inputs: [{inputs}]}}}}}}"));
        stack.write("api/page.html", "");
        for version in ["v1", "v2"] {
            stack.release("api/app.sh", version);
            stack.run("start").ok();
            assert_eq!(stack.ran(), version);
        }
        stack.run("rollback").ok();
        assert_eq!(stack.ran(), "v1");
    }
}

#[test]
fn a_script_that_its_own_command_makes_is_no_input() {
    let stack = Processes::builtin();
    stack.stack(
        "services: {api: {command: [sh, -c, 'cp source a.sh && exec sh a.sh'], octocompose: {inputs: [source]}}}",
    );
    for version in ["v1", "v2"] {
        stack.release("source", version);
        stack.run("start").ok();
        assert_eq!(stack.ran(), version);
        stack.run("start").ok().says("up to date");
    }
}

#[test]
fn a_script_that_a_job_makes_replaces_its_service_once() {
    let stack = Processes::builtin();
    stack.stack(
        r#"
        services:
          build: {command: [cp, source, made.sh], octocompose: {job: changed, inputs: [source]}}
          api: {command: [sh, made.sh], depends_on: {build: {condition: service_completed_successfully}}}
        "#,
    );
    for version in ["v1", "v2"] {
        stack.release("source", version);
        stack.run("start").ok();
        assert_eq!(stack.ran(), version);
        stack.run("start").ok().says("up to date");
    }
}

fn a_restart_runs_the_same_program_whatever_its_callers_path(stack: Processes) {
    stack.stack("services: {direct: {command: [tool]}}");
    stack.release("venv/tool", "venv");
    stack.release("system/tool", "system");
    let with = |folder: &str, line: &str| {
        let path = format!("{}:{}", stack.path(folder).display(), std::env::var("PATH").unwrap());
        run(stack.command().env("PATH", path).args(line.split(' '))).ok()
    };
    for command in ["[tool]", "[sh, -c, 'exec tool']"] {
        stack.stack(&format!("services: {{web: {{command: {command}}}}}"));
        with("venv", "start");
        assert_eq!(stack.ran(), "venv");
        for other in ["system", "nowhere"] {
            with(other, "restart");
            assert_eq!(stack.ran(), "venv", "{command} from {other}");
        }
        // A PATH that differs, and leads to the same programs, replaces nothing.
        with("venv:/nowhere", "start").says("up to date");
        with("system", "start");
        assert_eq!(stack.ran(), "system");
    }
}

fn a_program_that_a_job_makes_goes_back_with_its_source(stack: Processes) {
    stack.stack(
        "
        services:
          build: {command: [install, source, app], octocompose: {job: changed, inputs: [source]}}
          api: {command: [./app], restart: always, depends_on: {build: {condition: service_completed_successfully}}}
        ",
    );
    for version in ["v1", "v2"] {
        stack.release("source", version);
        stack.run("start").ok();
        assert_eq!(stack.ran(), version);
        stack.run("start").ok().says("up to date");
    }
    stack.script("source", "exit 1");
    stack.run("start").exits(1).says("rolled back to revision 2");
    assert_eq!(stack.ran(), "v2");
    // The job has run for this source, so the bad build is still what lies there.
    stack.release("source", "v2");
    stack.run("start").ok().says("up to date");
    stack.edit("octo.yaml", "restart: always", "restart: always, environment: {A: b}");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "v2");
    stack.run("rollback 1").ok();
    assert_eq!(stack.ran(), "v1");
    stack.crash("api");
    assert_eq!(stack.ran(), "v1");
}

fn a_service_that_reloads_itself_sees_edits(stack: Processes) {
    let script = "while :; do cat site/page >draft; mv draft served; sleep 0.05; done";
    stack.stack(&format!("services: {{web: {{command: [sh, -c, '{script}'], octocompose: {{inputs: [site]}}}}}}"));
    stack.write("site/page", "one");
    stack.run("start").ok();
    for page in ["two", "three"] {
        stack.write("site/page", page);
        eventually_eq("the edit is served", page, || stack.read("served"));
    }
}

fn a_program_that_is_deleted_is_brought_back(stack: Processes) {
    stack.stack("services: {api: {command: [bin/app], restart: always}}");
    stack.release("bin/app", "v1");
    stack.run("start").ok();
    stack.ran();
    std::fs::remove_dir_all(stack.path("bin")).unwrap();
    stack.crash("api");
    assert_eq!(stack.ran(), "v1");
    stack.run("restart").ok();
    assert_eq!(stack.ran(), "v1");
    assert!(!stack.path("bin").exists());
}

fn an_action_before_an_upgrade_runs_the_old_code(stack: Processes) {
    let own = "{inputs: [backup], actions: {backup: {command: [./backup], on: [before-upgrade]}}}";
    stack.stack(&format!("services: {{api: {{command: [sleep, '300'], octocompose: {own}}}}}"));
    for version in ["v1", "v2"] {
        stack.script("backup", &format!("echo {version} >>backups"));
        stack.run("start").ok();
    }
    assert_eq!(stack.read("backups"), "v1\n");
}

#[test]
fn a_restart_does_not_wait_for_a_secret_from_a_pipe() {
    let stack = Processes::builtin();
    stack.stack("secrets: {key: {file: key}}\nservices: {api: {command: [sleep, '300'], environment: {KEY: '{{.secrets.key}}'}}}");
    stack.write("key", "first-value");
    stack.run("start").ok();
    run(stack.program("sh").args(["-c", "rm key; mkfifo key"])).ok();
    stack.run("restart").ok();
    assert_eq!(stack.status().revision, Some(1));
}

#[test]
fn what_a_step_or_a_job_has_built_stays_with_its_version() {
    let stack = Processes::builtin();
    stack.stack(
        "
        secrets: {cert: {file: cert}}
        services:
          assets: {command: [./build], octocompose: {job: changed}}
          api:
            command: [./app]
            environment: {A: one, CERT: '{{.secrets.cert}}'}
            depends_on: {assets: {condition: service_completed_successfully}}
            octocompose:
              inputs: [source, dist]
              init: [{tool: run, args: [install, --compare, source, app]}]
        ",
    );
    stack.write("cert", "first");
    stack.write("dist/page", "stale");
    stack.script("build", "echo built >dist/page");
    stack.release("source", "v1 $(cat dist/page)");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "v1 built");
    stack.write("cert", "renewed");
    stack.run("restart api").ok();
    assert_eq!(stack.ran(), "v1 built");

    stack.edit("octo.yaml", "A: one", "A: two");
    stack.run("start").ok();
    stack.ran();
    stack.release("source", "v2 $(cat dist/page)");
    stack.script("build", "echo rebuilt >dist/page");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "v2 rebuilt");
    stack.run("rollback").ok();
    assert_eq!(stack.ran(), "v1 built");
}

#[test]
fn an_input_that_a_job_makes_follows_the_jobs_sources() {
    let stack = Processes::builtin();
    stack.stack(
        "
        services:
          build: {command: [install, -D, source, dist/app], octocompose: {job: changed, inputs: [source]}}
          web:
            command: [sh, dist/app]
            depends_on: {build: {condition: service_completed_successfully}}
            octocompose: {inputs: [dist]}
        ",
    );
    for version in ["v1", "v2", "v3"] {
        stack.release("source", version);
        stack.run("start").ok();
        assert_eq!(stack.ran(), version);
        stack.run("start").ok().says("up to date");
    }
    stack.run("rollback").ok();
    assert_eq!(stack.ran(), "v2");
    stack.release("source", "v2");
    stack.run("start").ok().says("up to date");
    stack.run("restart web").ok();
    assert_eq!(stack.ran(), "v2");
    stack.release("dist/app", "by hand");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "by hand");
}

#[test]
fn an_edit_during_a_migration_does_not_pass_for_what_was_there() {
    let stack = Processes::builtin();
    let wait = "touch migrating; until test -e go; do sleep 0.05; done";
    stack.stack(&format!(
        "services: {{api: {{command: [./app], octocompose: {{init: [{{tool: run, args: [sh, -c, '{wait}']}}]}}}}}}"
    ));
    stack.release("app", "meant");
    let start = stack.spawn("start");
    eventually("it migrates", || stack.path("migrating").exists());
    stack.release("app", "other branch");
    stack.write("go", "");
    start.wait().ok();
    stack.ran();
    stack.release("app", "meant");
    stack.run("start").ok();
    assert_eq!(stack.ran(), "meant");
    stack.run("start").ok().says("up to date at revision 2");
}

#[test]
fn a_link_that_a_job_makes_is_no_change() {
    let stack = Processes::builtin();
    stack.stack(
        "
        services:
          venv: {command: [ln, -s, /bin/sh, python], octocompose: {job: changed}}
          api: {command: [./python, -c, 'exec sleep 300'], depends_on: {venv: {condition: service_completed_successfully}}}
        ",
    );
    stack.run("start").ok();
    stack.run("start").ok().says("up to date at revision 1");
}

#[test]
fn another_virtual_environment_is_another_version() {
    let stack = Processes::builtin();
    stack.stack("services: {api: {command: [python]}}");
    stack.release("interpreter", "$(dirname $0)");
    for venv in ["one", "two"] {
        std::fs::create_dir(stack.path(venv)).unwrap();
        std::os::unix::fs::symlink("../interpreter", stack.path(venv).join("python")).unwrap();
        let path = format!("{}:{}", stack.path(venv).display(), std::env::var("PATH").unwrap());
        run(stack.command().env("PATH", path).arg("start")).ok();
        assert!(stack.ran().ends_with(venv));
    }
}

#[test]
fn a_rollback_without_a_whole_copy_is_refused_before_anything_stops() {
    let stack = Processes::builtin();
    stack.stack("services: {api: {command: [./app]}}");
    for version in ["v1", "v2"] {
        stack.release("app", version);
        stack.run("start").ok();
    }
    let damage = "for file in $(grep -rl 'echo v1' \"$OCTO_STATE_DIR\"); do echo >>$file; done";
    run(stack.program("sh").args(["-c", damage])).ok();
    let before = stack.status();
    stack.run("rollback").exits(1).says("no whole copy");
    assert_eq!(stack.status().json, before.json);
}

#[test]
fn a_hundred_programs_take_the_room_of_the_kept_history() {
    const SIZE: u64 = 200_000;
    let stack = Processes::builtin();
    stack.write(
        "octo.yaml",
        "octoctl: {engine: {history: 3}}\nservices: {job: {command: [./app], octocompose: {job: changed}}}",
    );
    for version in 0..100 {
        stack
            .script("app", &format!("exit {}\n# {version} {}", u8::from(version % 10 == 9), "x".repeat(SIZE as usize)));
        stack.run("start").exits(i32::from(version % 10 == 9));
    }
    let used = run(stack.program("du").arg("-sb").arg(stack.state_dir())).ok().stdout;
    let used: u64 = used.split_whitespace().next().unwrap().parse().unwrap();
    assert!((3 * SIZE..6 * SIZE).contains(&used), "{used} bytes");
}

#[test]
fn the_guestbook_really_rolls_back() {
    let mut stack = Processes::builtin();
    let port = free_port();
    stack.copy_from("examples/guestbook");
    stack.sandbox.set_env("WEB_PORT", port.to_string());
    stack.sandbox.set_env("STORE_PORT", free_port().to_string());
    let rustup = std::env::var("RUSTUP_HOME").unwrap_or_else(|_| std::env::var("HOME").unwrap() + "/.rustup");
    stack.sandbox.set_env("RUSTUP_HOME", rustup);
    let is_edited = || http::await_body(&format!("127.0.0.1:{port}"), "/", "Guestbook").contains("<h2>");
    stack.run("start").ok();
    stack.edit("guestbook.rs", "h1>", "h2>");
    stack.run("start").ok();
    assert!(is_edited());
    stack.run("rollback").ok();
    assert!(!is_edited());
    stack.crash("web");
    assert!(!is_edited());
    stack.run("start").ok();
    assert!(is_edited());
}

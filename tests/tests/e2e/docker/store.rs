//! Root has the store's files, and a member of the group `docker` only the engine's copies. It is one store to both.

use octo_tests::{Backend, Running, Sandbox, eventually, lab, octoctl, spawn};

fn as_member(sandbox: &Sandbox, line: &str) -> Running {
    spawn(sandbox.program_of_docker_group(&octoctl()).args(["--operator", "docker"]).args(line.split(' ')))
}

fn with_stack(command: &str) -> Sandbox {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(&format!(
        r#"
        secrets: {{password: {{generate: {{}}}}}}
        configs: {{large: {{file: large}}}}
        services:
          app:
            <<: {{image: "@BUSYBOX@", network_mode: none, stop_signal: SIGKILL, secrets: [password], configs: [large]}}
            command: [sleep, "600"]
            pre_start: [{{command: {command}}}]
        "#
    ));
    write_large(&sandbox);
    sandbox
}

/// Too large to be stored with the other documents.
fn write_large(sandbox: &Sandbox) -> String {
    let content = octo_core::text::random(400 << 10, "0123456789abcdef");
    sandbox.write("large", &content);
    content
}

fn inside(sandbox: &Sandbox, path: &str) -> String {
    sandbox.docker(&["exec", &format!("{}-app-1", sandbox.project()), "cat", path]).ok().stdout
}

#[test]
fn each_goes_back_to_what_the_other_has_stored() {
    let sandbox = with_stack("['true']");
    let first = sandbox.read("large");
    let locks = format!("label=dev.octocompose.lock={}", sandbox.project());
    let since = octo_core::Timestamp::now().to_string();
    let events = spawn(lab::docker_command().args(["events", "--since", &since, "--filter", &locks]));
    // The first copy through the engine makes the projects' folder.
    as_member(&sandbox, "history").wait();
    sandbox.run("start").ok();
    events.await_output("destroy");
    assert!(!events.stdout().contains("extract-to-dir"), "root has written through the engine");
    let password = inside(&sandbox, "/run/secrets/password");

    let second = write_large(&sandbox);
    as_member(&sandbox, "start").wait().ok();
    events.await_output("extract-to-dir");
    as_member(&sandbox, "rollback").wait().ok();
    assert!(inside(&sandbox, "/large") == first);
    sandbox.run("rollback 2").ok();
    assert!(inside(&sandbox, "/large") == second);
    assert_eq!(inside(&sandbox, "/run/secrets/password"), password);
}

#[test]
fn each_finds_the_others_lock_and_stops_when_its_own_is_removed() {
    let sandbox = with_stack("[sleep, '600']");
    let locks = format!("label=dev.octocompose.lock={}", sandbox.project());
    let starters: [&dyn Fn() -> Running; 2] = [&|| sandbox.spawn("start"), &|| as_member(&sandbox, "start")];
    for (holder, other) in [(0, 1), (1, 0)] {
        let holding = starters[holder]();
        let claims = || sandbox.docker(&["ps", "--all", "--quiet", "--filter", &locks]).ok().lines();
        eventually("it has the lock, and its hook runs", || claims().len() == 1 && !sandbox.containers().is_empty());
        starters[other]().wait().exits(1).stderr_has("another");
        sandbox.docker(&["rm", &claims()[0]]).ok();
        holding.wait().exits(1).stderr_has("the lock could not be kept");
    }
}

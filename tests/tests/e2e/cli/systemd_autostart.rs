use octo_tests::{beside_systemd, eventually, run};

#[test]
fn the_unit_brings_back_plain_processes_without_the_files() {
    bring_back("builtin");
}

#[test]
fn the_unit_brings_back_units_without_the_files() {
    bring_back("systemd");
}

fn bring_back(supervisor: &str) {
    let Some(sandbox) = beside_systemd() else { return };
    sandbox.script("serve", super::SERVICE);
    sandbox.stack(
        &r#"
        octoctl: {supervisor: SUPERVISOR}
        services:
          db: {command: [./serve, db]}
          web: {command: [./serve, web, "0.3"], depends_on: [db]}
          idle: {command: [./serve, idle]}
        "#
        .replace("SUPERVISOR", supervisor),
    );
    sandbox.run("autostart enable").exits(1).stderr_has("octoctl start");
    sandbox.run("start").ok();
    sandbox.run("stop idle").ok();
    sandbox.run("autostart enable").ok();
    let enabled = sandbox.run("autostart status --json").ok().json();
    assert_eq!(enabled["enabled"], true);
    let systemctl =
        |verb: &str| run(sandbox.program("systemctl").args(["--user", verb, enabled["unit"].as_str().unwrap()])).ok();
    let states = || Vec::from_iter(sandbox.status().services.into_iter().map(|service| service.state));
    let await_start = |times: usize| {
        for name in ["db", "web"] {
            eventually(name, || sandbox.logs(name).iter().filter(|line| line.starts_with("up")).count() == times);
        }
    };
    await_start(1);
    std::fs::remove_file(sandbox.path("octo.yaml")).unwrap();

    sandbox.cut_power();
    systemctl("start");
    assert_eq!(states(), ["running", "stopped", "running"]);
    await_start(2);

    // An orderly reboot.
    sandbox.write("stopped", "");
    systemctl("stop");
    assert_eq!(sandbox.read("stopped"), "web\ndb\n");
    systemctl("start");
    assert_eq!(states(), ["running", "stopped", "running"]);

    sandbox.run("autostart disable").ok();
    assert_eq!(sandbox.run("autostart status --json").ok().json()["enabled"], false);
    assert_eq!(states(), ["running", "stopped", "running"]);
}

#[test]
fn a_stack_that_prompts_is_refused() {
    let sandbox = super::sandbox(
        r#"
        octoctl: {prompts: [{name: Passphrase, type: password, var: PHRASE}]}
        services: {app: {command: [./serve, app]}}
        "#,
    );
    sandbox.run("autostart enable").exits(2).stderr_has("prompts for PHRASE");
}

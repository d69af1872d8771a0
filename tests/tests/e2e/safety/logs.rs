//! The logs of instances that are gone.

use octo_tests::{Backend, Sandbox, beside_systemd, on_every_backend, run};

use crate::everywhere::{IDLE, sh};

on_every_backend!(replaced_and_failed_instances_leave_their_logs);

fn replaced_and_failed_instances_leave_their_logs(backend: Backend) {
    go_through_versions(&Sandbox::new(backend), "");
}

#[test]
fn instances_under_systemd_leave_their_logs() {
    let Some(sandbox) = beside_systemd() else { return };
    go_through_versions(&sandbox, "octoctl: {supervisor: systemd}");
}

fn go_through_versions(sandbox: &Sandbox, settings: &str) {
    let start = |script: &str| {
        sandbox.stack(&format!("{settings}\nservices: {{app: {{image: '@BUSYBOX@', command: {}}}}}", sh(script)));
        sandbox.run("start")
    };
    let logs = |flags: &str| sandbox.run(&format!("logs --no-prefix {flags} app")).ok().lines();
    start(&format!("echo one; {IDLE}")).ok();
    sandbox.run("logs --previous").exits(1).stderr_has("no log");

    start(&format!("echo two; {IDLE}")).ok();
    assert_eq!(logs("--previous"), ["one", "up"]);
    start("seq 100; exit 3").exits(1);
    assert_eq!(logs("--previous --tail 100")[..2], ["1", "2"]);
    sandbox.await_log("app", "two");

    sandbox.run("down --volumes").ok();
    assert_eq!(logs("--previous")[..2], ["two", "up"]);
    assert_eq!(logs("--revision 1"), ["one", "up"]);
    assert_eq!(logs("--revision 3 --tail 1"), ["100"]);
}

#[test]
fn what_is_kept_is_bounded() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let start = |script: &str| {
        sandbox.stack(&format!("services: {{job: {{command: {}, octocompose: {{job: changed}}}}}}", sh(script)));
        sandbox.run("start").ok();
    };
    start("seq 30000");
    start("true");
    let kept = sandbox.run("logs --no-prefix --previous").ok().lines();
    assert_eq!((kept.len(), kept[0].as_str()), (20_000, "10001"));
    (0..10).for_each(|round| start(&format!("echo {round}")));
    sandbox.run("logs --revision 1").exits(1);
    sandbox.run("logs --revision 3").ok().stdout_has("0");
}

#[test]
fn a_kept_log_holds_no_secret_and_no_answer_to_a_prompt() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let stack = r#"
        octoctl: {prompts: [{name: The pin, type: password, var: PIN}]}
        secrets: {key: {generate: {}}}
        x-loud: &loud {command: [sh, -c, 'echo "has $$WORD"; exec sleep 300']}
        services:
          asked: {<<: *loud, environment: {WORD: "{{.env.PIN}}"}}
          stored: {<<: *loud, environment: {WORD: "{{.secrets.key | upper}}"}}
    "#;
    sandbox.stack(stack);
    run(sandbox.command().env("PIN", "private-pin").arg("start")).ok();
    sandbox.await_log("asked", "has private-pin");
    run(sandbox.command().env("PIN", "private-pin").args(["secrets", "rotate", "key"])).ok();
    assert_eq!(sandbox.run("logs --no-prefix --previous stored").ok().lines(), ["has <secret>"]);
    sandbox.run("down").ok().stderr_has("the log of asked is not kept");
    assert_eq!(sandbox.run("logs --no-prefix --previous").ok().lines(), ["has <secret>"]);
    run(sandbox.program("grep").args(["-rlF", "-D", "skip", "private-pin"]).arg(sandbox.state_dir())).exits(1);
}

//! Actions: their parameters, where they run, and their record.

use octo_tests::{Backend, Sandbox, eventually, on_every_backend};
use serde_json::{Value, json};

/// Each recorded run as `[action, trigger, exit_code]`.
fn runs(sandbox: &Sandbox) -> Vec<Value> {
    let history = sandbox.run("history --json").ok().json();
    let brief = |run: &Value| json!([run["action"], run["trigger"], run["exit_code"]]);
    history["actions"].as_array().unwrap().iter().map(brief).collect()
}

on_every_backend!(output_and_input_arrive_whole_or_the_command_fails, parameters_are_data_wherever_an_action_runs);
fn parameters_are_data_wherever_an_action_runs(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.script("say", r#"printf '%s\n' "$1" "$OCTO_PARAM_TEXT"; exit "$OCTO_PARAM_STATUS""#);
    sandbox.stack(
        r#"
        x-params: &params {text: {}, status: {type: integer, default: 0}}
        x-say: &say [sh, -c, 'printf "%s\n" "$$0" "$$OCTO_PARAM_TEXT"; exit "$$OCTO_PARAM_STATUS"', "{{.params.text}}"]
        services:
          app:
            image: "@BUSYBOX@"
            command: [sleep, "300"]
            environment: {WORD: expanded}
            stop_grace_period: 1s
            octocompose:
              actions:
                inside: {command: *say, params: *params}
                unit: {command: *say, params: *params, in: unit}
                tool: {tool: ./say, args: ["{{.params.text}}"], params: *params}
        "#,
    );
    sandbox.run("start").ok();
    let text = r#"$WORD $(WORD) $$ `id`; "é' {{.projectID}}"#;
    for (action, status) in [("inside", 0), ("unit", 7), ("tool", 0)] {
        let (text_param, status_param) = (format!("text={text}"), format!("status={status}"));
        let ran = sandbox.run_args(&["action", "app", action, "--param", &text_param, "--param", &status_param]);
        assert_eq!(ran.exits(status.min(1)).lines(), [text, text], "{action}");
    }
    assert_eq!(runs(&sandbox), [json!(["inside", "user", 0]), json!(["unit", "user", 7]), json!(["tool", "user", 0])]);
}

#[test]
fn an_action_is_described_checked_and_never_overlaps_itself() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(
        r#"
        services:
          app:
            command: [sleep, "300"]
            octocompose:
              actions:
                resize:
                  description: Change the pool
                  command: [echo, "{{.params.size}}"]
                  params: {size: {type: integer, description: Connections}, mode: {enum: [now, later], default: now}}
                hold: {command: [sh, -c, "touch holding; until rm release 2>/dev/null; do sleep 0.05; done"]}
                slow: {command: [sleep, "300"], timeout: 100ms}
        "#,
    );
    sandbox.run("start").ok();
    sandbox
        .run("action app")
        .ok()
        .stdout_has("Change the pool")
        .stdout_has("size=INTEGER")
        .stdout_has("mode=now|later");
    sandbox.run("action app --json").ok().stdout_has("<param size>");
    for (line, complaint) in [
        ("resze", "did you mean `resize`?"),
        ("resize", "--param size=VALUE"),
        ("resize --param size=many", "its type is integer"),
        ("resize --param size=1 --param mode=never", "one of: now, later"),
        ("resize --param siz=1", "did you mean `size`?"),
    ] {
        sandbox.run(&format!("action app {line}")).exits(2).stderr_has(complaint);
    }

    let first = sandbox.spawn("action app hold");
    eventually("the first run has begun", || sandbox.path("holding").exists());
    sandbox.run("action app hold").exits(1).stderr_has("already running");
    sandbox.write("release", "");
    first.wait().ok();
    sandbox.run("action app slow").exits(1).stderr_has("100ms");
    assert_eq!(runs(&sandbox), [json!(["hold", "user", 0]), json!(["slow", "user", 1])]);

    sandbox.run("stop").ok();
    sandbox.run("action app resize --param size=1").exits(1).stderr_has("`in: unit`");
}

#[test]
fn a_failed_backup_stops_an_update() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(
        r#"
        services:
          db:
            command: [sleep, "300"]
            environment: {VERSION: one}
            octocompose:
              actions:
                backup: {command: [sh, -c, 'echo $$VERSION >>backups; cat room'], on: [before-upgrade]}
        "#,
    );
    sandbox.run("start").ok();
    let before = sandbox.status();
    sandbox.edit("octo.yaml", "VERSION: one", "VERSION: two");
    sandbox.run("plan").ok().stdout_has("action backup");
    sandbox.run("start").exits(1).stderr_has("`backup` failed").stderr_has("room");
    assert_eq!((sandbox.status().revision, sandbox.status().ids("db")), (before.revision, before.ids("db")));

    sandbox.write("room", "");
    sandbox.run("start").ok();
    assert_eq!(sandbox.read("backups"), "one\none\n");
    assert_eq!(runs(&sandbox), [json!(["backup", "before-upgrade", 1]), json!(["backup", "before-upgrade", 0])]);
}

fn output_and_input_arrive_whole_or_the_command_fails(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    sandbox.stack(
        r#"
        services:
          app:
            image: "@BUSYBOX@"
            command: [sleep, "300"]
            stop_grace_period: 0s
            octocompose:
              actions: {backup: {command: [head, -c, "30000000", /dev/zero]}}
        "#,
    );
    sandbox.run("start").ok();
    let shell = |line: &str| {
        let octoctl = sandbox.command();
        let mut shell = sandbox.program("bash");
        shell.args(["-o", "pipefail", "-c", &format!(r#""$0" "$@" {line}"#)]);
        octo_tests::run(shell.arg(octoctl.get_program()).args(octoctl.get_args()))
    };
    shell("action app backup >/dev/full").exits(1).stderr_has("No space left");
    shell("exec -T app wc -c </").exits(1).stderr_has("can't read the input");
    assert!(runs(&sandbox).iter().all(|run| run[2] != 0), "{:?}", runs(&sandbox));
    for command in ["exec -T app echo hi", "run -T app echo hi"] {
        shell(&format!("{command} >/dev/full")).exits(1).stderr_has("No space left");
    }
    let slowly = "{ for _ in $(seq 30); do head -c 1000000; sleep 0.1; done; cat; }";
    assert_eq!(shell(&format!("action app backup | {slowly} | wc -c")).ok().lines(), ["30000000"]);
}

//! Operators that are programs of their own.

use std::sync::Arc;

use octo_core::operator::{Operator, OperatorFactory};
use octo_core::plugin::Plugins;
use octo_core::testing::conformance::Suite;
use octo_tests::{Backend, Running, Sandbox, eventually, eventually_eq, lab};
use serde_json::Value;

use super::{example, plugins, put_on_path, refused, wait};

const STACK: &str = r#"
    octoctl: {operator: mine}
    services:
      app:
        command: [sh, -c, 'echo "says $$WORD"; exec sleep 300']
        environment: {WORD: "it's one"}
"#;
const OPEN: &str = r#"read -r _; echo '{"id": 1, "result": {"protocol": 1}}'"#;

fn factory(sandbox: &Sandbox, script: &str) -> Arc<dyn OperatorFactory> {
    plugins(sandbox).executable_operator("mine", sandbox.script("operator", script))
}

fn open(sandbox: &Sandbox, script: &str) -> octo_core::Result<Arc<dyn Operator>> {
    let mut context = sandbox.context();
    context.operator = "mine".into();
    wait(factory(sandbox, script).open(&context))
}

#[test]
fn the_manuals_shell_operator_runs_a_stack() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack(STACK);
    sandbox.run_bare("start").exits(2).stderr_has("baremetal");
    put_on_path(&mut sandbox, "octo-operator-mine", &example("operator-protocol.md", "while IFS= read"));
    for word in ["one", "two"] {
        sandbox.stack(&STACK.replace("one", word));
        sandbox.run_bare("start").ok();
        eventually("the line is logged", || {
            sandbox.run_bare("logs").ok().stdout.contains(&format!("says it's {word}"))
        });
    }
    assert_eq!(sandbox.run_bare("status --json").ok().json()["services"][0]["state"], "running");
    sandbox.run_bare("down").ok();
    eventually_eq("nothing is left", vec![], || sandbox.processes());
}

#[test]
fn the_manual_shows_the_unit_that_is_sent() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let spy = r#"
        while IFS= read -r line; do
          case $line in
            *'"method":"open"'*) result='{"protocol": 1}' ;;
            *'"method":"apply"'*) printf '%s\n' "$line" >"@DIR@/applied"; exit ;;
            *) result='[]' ;;
          esac
          echo "{\"id\": $(printf '%s\n' "$line" | jq .id), \"result\": $result}"
        done
    "#;
    put_on_path(&mut sandbox, "octo-operator-mine", spy);
    let port = octo_tests::free_port().to_string();
    sandbox.stack(&example("operator-protocol.md", "name: shop").replace("8080", &port));
    sandbox.script("app/serve", "exec sleep 300");
    sandbox.write("key.txt", "swordfish");
    sandbox.run_bare("--operator mine start").exits(1);

    let sent: Value = serde_json::from_str(&sandbox.read("applied")).unwrap();
    let text_of = |path: std::path::PathBuf| path.display().to_string();
    let hash = sent["params"]["unit"]["identity"]["hash"].as_str().unwrap();
    let of_this_run = [
        (text_of(sandbox.dir()), "/home/me/shop"),
        (text_of(sandbox.state_dir()), "/state"),
        (text_of(sandbox.home()), "/home/me"),
        (hash.to_owned(), "5f0c2a9e7b1d4c3a8e6f9b0d2c4a7e1f"),
        (hash[..8].to_owned(), "5f0c2a9e"),
        (format!(r#"{{"{port}":{port}}}"#), r#"{"8080":8080}"#),
        (format!(":{port}"), ":8080"),
        (format!(r#""{port}""#), r#""8080""#),
    ];
    let mut call: Value =
        serde_json::from_str(&of_this_run.iter().fold(sent.to_string(), |call, (own, shown)| call.replace(own, shown)))
            .unwrap();
    let shown: Value = serde_json::from_str(&example("operator-protocol.md", r#""method": "apply""#)).unwrap();
    call["id"] = shown["id"].clone();
    for varies in ["service/environment/PATH", "code/folder/id", "code/kept/0/id"] {
        let place = format!("/params/unit/{varies}");
        *call.pointer_mut(&place).expect(varies) = shown.pointer(&place).expect(varies).clone();
    }
    assert!(call == shown, "docs/operator-protocol.md should show {call:#}");
}

#[test]
fn a_broken_operator_gives_a_clear_error_and_is_ended() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    let observe = |sandbox: &Sandbox, script: &str| wait(open(sandbox, &script.replace("OPEN", OPEN))?.observe());
    for (script, complaint) in [
        ("echo no licence >&2; exit 3", "`mine` exited with status 3\n    no licence"),
        ("OPEN; read -r _; sleep 300 & kill -9 $$", "exited with status 137"),
        ("echo Welcome; sleep 300", "it wrote: Welcome"),
        ("OPEN; yes", "`mine` broke the protocol"),
        ("OPEN; cat /dev/zero", "longer than 64 MiB"),
        (r#"OPEN; echo '{"id": 9, "result": []}'; sleep 300"#, "there is no call 9"),
        (r#"OPEN; read -r _; echo '{"id": 2}'; sleep 300"#, "has no `result`"),
        (r#"OPEN; read -r _; echo '{"id": 2, "result": 5}'; sleep 300"#, "malformed answer to `observe`"),
        (r#"read -r _; echo '{"id": 1, "result": {"protocol": 2}}'; sleep 300"#, "speaks protocol 2"),
        (r#"read -r _; echo '{"id": 1, "error": {"kind": "new", "message": "no", "hint": "try yes"}}'"#, "try yes"),
    ] {
        refused(observe(&sandbox, script), complaint);
        eventually_eq("it has ended", vec![], || sandbox.processes());
    }

    let crashes_once =
        format!(r#"{OPEN}; read -r _; mkdir crashed && exit 1; echo '{{"id": 2, "result": []}}'; sleep 300"#);
    let operator = open(&sandbox, &crashes_once).unwrap();
    refused(wait(operator.observe()), "exited with status 1");
    assert_eq!(wait(operator.observe()).unwrap(), []);
    drop(operator);

    sandbox.set_env("OCTO_OPERATOR_TIMEOUT", "300ms");
    refused(observe(&sandbox, "sleep 300"), "didn't answer `open` within 300ms");
    eventually_eq("it has ended", vec![], || sandbox.processes());
}

#[test]
fn an_operator_from_repos_ends_with_octoctl() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("operator", "sleep 300 & touch started; sleep 300");
    let repos =
        format!("    repos: {{operators: {{mine: {{binary: {{{}: {{path: operator}}}}}}}}}}\n", super::platform());
    sandbox.stack(&format!("{STACK}{repos}"));
    let mut start = octo_tests::spawn(sandbox.bare_command().arg("start"));
    eventually("the operator has started", || sandbox.path("started").exists());
    start.signal(nix::sys::signal::Signal::SIGKILL);
    eventually_eq("it has ended", vec![], || sandbox.processes());
}

/// Runs a built-in operator behind `serve`.
fn served(backend: Backend) -> String {
    format!("exec '{}' --serve {}", env!("CARGO_BIN_EXE_octo-examples"), backend.operator())
}

#[test]
fn the_docker_operator_conforms_as_an_executable() {
    let sandbox = Sandbox::new(Backend::Docker);
    let suite = Suite::new(factory(&sandbox, &served(Backend::Docker)), sandbox.context());
    wait(suite.with_image(lab::busybox()).run()).unwrap();
}

/// It has what Docker's lacks: a store, a lock and relayed routes.
#[test]
fn the_kubernetes_operator_runs_a_stack_as_an_executable() {
    let mut sandbox = Sandbox::new(Backend::Kubernetes);
    put_on_path(&mut sandbox, "octo-operator-mine", &served(Backend::Kubernetes));
    sandbox.stack(
        r#"
        octoctl: {operator: mine, namespace: "@PROJECT@"}
        services:
          web:
            image: "@IMAGE@"
            command: ["@FIXTURE@", "8080", v1]
            expose: [8080]
            octocompose:
              health: [{tool: check-server-url, args: ["http://localhost:8080/"], interval: 1s, timeout: 30s}]
        "#,
    );
    sandbox.run_bare("render").ok().stdout_has("Deployment");
    sandbox.run_bare("start").ok();
    sandbox.run_bare("check").ok();
    let input = "0123456789abcde\n".repeat(200_000);
    let mut echo = sandbox.bare_command();
    let echoed =
        Running::with_input(echo.args(["exec", "-T", "web", "head", "-n", "200000"]), input.as_bytes()).wait().ok();
    assert!(echoed.stdout == input, "{} of {} bytes came back", echoed.stdout.len(), input.len());
    std::fs::remove_dir_all(sandbox.state_dir()).unwrap();
    assert_eq!(sandbox.run_bare("status --json").ok().json()["revision"], 1);
    sandbox.run_bare("down").ok();
}

use std::process::Stdio;

use octo_tests::{Running, eventually, free_port, http, run};

use super::sandbox;

#[test]
fn a_day_with_a_stack() {
    let port = free_port();
    let sandbox = sandbox(&format!(
        r#"
        secrets:
          token: {{generate: {{length: 20}}}}
        services:
          db:
            command: [./serve, db]
            environment: {{TOKEN: "{{{{.secrets.token}}}}"}}
            octocompose:
              actions:
                greet: {{description: Say hello, command: [echo, "hello {{{{.params.who}}}}"], params: {{who: {{default: you}}}}}}
          web:
            command: ["@FIXTURE@", "{{{{.service.address}}}}", v1]
            ports: [{{name: site, target: 80, published: "{port}"}}]
            depends_on: [db]
            octocompose:
              health: [{{tool: check-tcp, args: ["{{{{.service.port}}}}"]}}]
          extra: {{command: [./serve, extra], profiles: [extras]}}
        "#
    ));
    sandbox.run("config validate").ok().stdout_has("is valid: 2 services");
    sandbox.run("plan --exit-code").exits(3).stdout_has("+ create web").stdout_has("2 to create");
    sandbox.run("start --dry-run").ok().stdout_has("+ create db");
    sandbox.run("status").ok().stdout_has("not started");

    let started = sandbox.run("up -d --build --wait --remove-orphans").ok().stderr_has("web: ready").lacks("\x1b");
    started.stdout_has("revision 1").stdout_has(&format!("web  http://localhost:{port}"));
    sandbox.run("plan --exit-code").ok().stdout_has("No changes.");
    assert_eq!(sandbox.run("start --quiet").ok().lacks("web").stdout, "");
    let pid = sandbox.status().service("web").instances[0].pid.unwrap();
    sandbox
        .run("ps -a")
        .ok()
        .stdout_has(&format!(" {pid} "))
        .stdout_has("running  healthy  1/1")
        .stdout_has(&format!("{port}->80"));
    for line in ["port web", "port web 80", "port web 80/tcp", "port web site"] {
        sandbox.run(line).ok().stdout_has(&format!(":{port}\n"));
    }
    sandbox.run("port web 81").exits(1).stderr_has("does not publish port 81");
    sandbox.run("check").ok().stdout_has("passed");
    sandbox.run("graph --format dot").ok().stdout_has("digraph");
    sandbox.run_bare("ls").ok().stdout_has(sandbox.project()).stdout_has("2 running");

    let forward = sandbox.spawn("forward web :80");
    forward.await_output("-> web:80\n");
    let address = forward.stdout().split(' ').next().unwrap().to_owned();
    assert!(http::get(&address, "/").unwrap().text().starts_with("v1"));

    sandbox.edit("octo.yaml", "v1]", "v2]");
    sandbox.run("plan").ok().stdout_has("~ replace web").stdout_has("v2").stdout_has("1 to replace, 1 unchanged");
    sandbox.run("config diff").ok().stdout_has("command");
    assert_eq!(sandbox.run("start --json").ok().json()["changed"], serde_json::json!(["web"]));
    assert!(http::get(&address, "/").unwrap().text().starts_with("v2"));
    forward.interrupt().ok();
    sandbox.run("config diff 1 2").ok().stdout_has("v2");
    sandbox.run("history").ok().stdout_has("2 *");
    sandbox.run("rollback --dry-run").ok().stdout_has("~ replace web");
    sandbox.run("rollback").ok().stdout_has("(web)");

    let token = sandbox.run("secrets get token").ok().stdout;
    assert_eq!(token.len(), 20);
    sandbox.run("secrets list").ok().stdout_has("token").lacks(&token);
    sandbox.run("config show --format toml").ok().stdout_has("[services.db").lacks(&token);
    sandbox.run("config show db --format json --reveal").ok().stdout_has(&token);
    sandbox.run("render").ok().stdout_has("---\n").lacks(&token);
    sandbox.run("action db").ok().stdout_has("greet  Say hello").stdout_has("[default: you]");
    sandbox.run("action db greet --param who=all").ok().stdout_has("hello all");
    assert_eq!(sandbox.run("action db greet --json").ok().stderr_has("hello you").json()["exit_code"], 0);

    sandbox.run("start extra").ok();
    sandbox.run("scale extra=2").ok();
    assert_eq!(sandbox.status().service("extra").ready, 2);
    sandbox.run("restart extra").ok().stdout_has("Restarted extra.");
    sandbox.run("stop extra").ok().stdout_has("Stopped extra.");
    let events = sandbox.run("events --json").ok().lines();
    assert!(events.iter().any(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["event"] == "stopped"));
    sandbox.run("down").ok().stdout_has("named volumes are kept");
    assert_eq!(sandbox.run_bare("ls --json").ok().json(), serde_json::json!([]));
}

#[test]
fn exit_statuses_tell_usage_from_failure() {
    let sandbox = sandbox("services: {app: {command: [./serve, app], shm_size: 1g}}");
    for line in ["strat", "start --timeout soon", "scale app", "exec app", "logs --since never", "-c none.yaml start"] {
        assert_eq!(sandbox.run(line).exits(2).stdout, "", "{line}");
    }
    for (line, tip) in [
        ("start -f octo.yaml", "it stands before the command"),
        ("down --profile x", "it stands before the command"),
        ("down -t 3", "stop_grace_period"),
        ("kill", "octoctl compose kill"),
    ] {
        sandbox.run(line).exits(2).stderr_has(tip);
    }
    sandbox.run("port app").exits(1).stderr_has("has no current revision");
    sandbox.run("config").ok().stdout_has("services:");
    sandbox.run("start ap").exits(2).stderr_has("did you mean `app`?");
    sandbox.run_bare("--operator nomad start").exits(2).stderr_has("baremetal");
    sandbox.run("--quiet config validate").ok().stderr_has("warning").stderr_has("shm_size");
    sandbox.run("exec app true").exits(1).stderr_has("octoctl start");

    sandbox.stack(
        r#"
        services:
          job: {command: [sh, -c, "printf 'no \\033[2J luck\\n'; exit 3"], octocompose: {job: changed}}
        "#,
    );
    sandbox.run("start").exits(1).stderr_has("job").stderr_has("luck").lacks("\x1b");
}

#[test]
fn a_stack_whose_files_broke_can_still_be_seen_and_stopped() {
    let sandbox = sandbox("services: {app: {command: [./serve, app]}}");
    sandbox.run_bare("start").ok();
    sandbox.await_log("app", "up app");
    sandbox.stack("services: [");
    sandbox.run_bare("start").exits(2).stderr_has("octo.yaml:");
    sandbox.run_bare("status").ok().stdout_has("running").stderr_has("warning");
    sandbox.run_bare("logs").ok().stdout_has("app | up app");
    sandbox.run_bare("exec app echo inside").ok().stdout_has("inside");
    sandbox.run_bare("history").ok().stdout_has("good");
    sandbox.run_bare("stop").ok();
    assert_eq!(sandbox.read("stopped"), "app\n");
    std::fs::remove_file(sandbox.path("octo.yaml")).unwrap();
    sandbox.run_bare("down").ok();
    eventually("every process has ended", || sandbox.processes().is_empty());
}

#[test]
fn exec_and_run_pass_on_input_variables_and_status() {
    let mut sandbox = sandbox("services: {app: {command: [./serve, app], environment: {OWN: own}}}");
    sandbox.set_env("OUTER", "outer");
    sandbox.run("start").ok();
    for verb in ["exec", "run"] {
        let script = "cat; echo $OWN $OUTER $GIVEN $PWD; echo aside >&2; exit 42";
        let args = [verb, "-e", "OUTER", "-e", "GIVEN=a=b", "-w", "/usr", "app", "sh", "-c", script];
        let outcome = Running::with_input(sandbox.command().args(args), b"piped\n").wait();
        assert_eq!(outcome.exits(42).stderr_has("aside").stdout, "piped\nown outer a=b /usr\n", "{verb}");
    }
}

#[test]
fn logs_are_raw_in_a_pipe_and_a_closed_pipe_is_no_error() {
    let sandbox = sandbox(r#"services: {app: {command: [sh, -c, "printf '\\033[31mred\\n'; exec sleep 1000"]}}"#);
    sandbox.run("start").ok();
    sandbox.await_log("app", "red");
    assert_eq!(sandbox.run("logs --tail all --since 1h").ok().stdout, "app | \x1b[31mred\n");
    assert_eq!(sandbox.run("logs --tail 0").ok().stdout, "");
    let stamped = sandbox.run("logs -t --no-prefix").ok().stdout;
    stamped.split(' ').next().unwrap().parse::<octo_core::Timestamp>().unwrap();

    for line in ["logs --follow", "status --watch", "status --json", "config show", "completions bash", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        // A child that another test is starting may hold the pipe for a moment.
        eventually("the pipe is closed", || std::io::Write::write(&mut &writer, b"x").is_err());
        let output = sandbox.command().args(line.split(' ')).stdin(Stdio::null()).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
    let full = format!("{} status >/dev/full", octo_tests::octoctl().display());
    run(sandbox.program("sh").args(["-c", &full])).exits(1).stderr_has("can't write the output");
}

#[test]
fn ctrl_c_cancels_a_start_and_frees_its_lock() {
    let sandbox = sandbox(
        r#"
        services:
          app:
            command: [./serve, app]
            healthcheck: {test: [CMD, test, -e, well], interval: 100ms, start_period: 10m}
        "#,
    );
    let starting = sandbox.spawn("start --timeout 10m");
    starting.await_output("app: starting");
    starting.interrupt().exits(130);
    sandbox.write("well", "");
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().service("app").instances.len(), 1);
}

#[test]
fn a_stack_can_come_from_stdin() {
    let sandbox = sandbox("");
    let mut show = sandbox.bare_command();
    show.args(["-f", "-", "config", "show", "--format", "json"]);
    let shown = Running::with_input(&mut show, b"services: {app: {command: [echo, '{{ plain }}']}}").wait().ok();
    assert_eq!(shown.json()["services"]["app"]["command"][1], "{{ plain }}");
}

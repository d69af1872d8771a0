//! `supervisor: systemd` and autostart, under a real user manager.

use futures::{FutureExt, StreamExt};
use octo_core::operator::{Context, OperatorFactory, Role, State};
use octo_core::testing::conformance::Suite;
use octo_tests::{Outcome, Sandbox, beside_systemd, eventually_eq, run};

use super::{factory, instance, unit};

fn context(sandbox: &Sandbox) -> Context {
    let mut context = sandbox.context();
    context.keys.insert("supervisor".into(), "systemd".into());
    context
}

fn systemctl(sandbox: &Sandbox, args: &[&str]) -> Outcome {
    run(sandbox.program("systemctl").arg("--user").args(args))
}

#[tokio::test]
async fn units_conform() {
    let Some(sandbox) = beside_systemd() else { return };
    Suite::new(factory(), context(&sandbox)).dropping_empty_lines().run().await.unwrap();
    assert_eq!(
        systemctl(&sandbox, &["list-unit-files", "--no-legend", &format!("*{}*", sandbox.project())]).stdout,
        ""
    );
}

#[tokio::test]
async fn a_failed_exec_is_an_error_and_looking_wakes_no_watcher() {
    let Some(sandbox) = beside_systemd() else { return };
    let operator = factory().open(&context(&sandbox)).await.unwrap();
    let mut lost = unit(&sandbox, "lost", &["true"]);
    lost.service.working_dir = Some("nowhere".into());
    lost.service.restart = Some(octo_core::model::Restart::Always);
    assert_eq!(operator.apply(&lost).await.unwrap_err().message(), "systemd can't enter its working folder");
    assert_eq!(operator.observe().await.unwrap()[0].instances[0].state, State::Failed);
    operator.remove(&lost.identity).await.unwrap();

    let mut job = unit(&sandbox, "job", &["true"]);
    job.identity.role = Role::Job;
    operator.apply(&job).await.unwrap();
    while !operator.observe().await.unwrap()[0].has_ended() {}
    operator.observe().await.unwrap();
    let mut wakeups = operator.watch().await.unwrap();
    for _ in 0..3 {
        assert_eq!(operator.observe().await.unwrap()[0].instances[0].state, State::Completed);
    }
    assert_eq!(wakeups.next().now_or_never(), None);
    operator.remove(&job.identity).await.unwrap();
    assert_eq!(tokio::time::timeout(octo_tests::PATIENCE, wakeups.next()).await, Ok(Some(())));
}

#[test]
fn text_stays_text_and_secrets_stay_out_of_units() {
    let Some(mut sandbox) = beside_systemd() else { return };
    sandbox.set_env("TOKEN", "s3cr3t \"$x\" 100%");
    sandbox.set_env("OCTO_STATE_DIR", sandbox.state_dir().join("a [b] %h $HOME"));
    sandbox.script(
        "a=b/show",
        "printf '<%s>\\n' \"$@\"\ntr '\\0' '\\n' </proc/$$/environ >seen\nulimit -n\nexec sleep 300\n",
    );
    sandbox.stack(
        r#"
        octoctl: {supervisor: systemd}
        secrets: {token: {environment: TOKEN}}
        services:
          app:
            command: [./a=b/show, "$$HOME %h", ";", "", "--token={{.secrets.token}}"]
            environment: {PW: "x$$$$y", REF: "$$(PW)", URL: "a%20b", DIR: 'c:\', TWO: "a\nUser=b", odd.name: " x ", KEY: "{{.secrets.token}}"}
            ulimits: {nofile: 77}
            mem_limit: 64m
            cpus: 0.5
        "#,
    );
    sandbox.run("render").ok().stdout_has("MemoryMax=67108864").lacks("s3cr3t");
    sandbox.run("start").ok();
    sandbox.await_log("app", "77");
    let logged = sandbox.logs("app");
    assert!(logged[..3] == ["<$HOME %h>", "<;>", "<>"] && logged[3].starts_with("<--token="), "{logged:?}");
    let seen = sandbox.read("seen");
    let mut seen: Vec<_> =
        seen.lines().filter(|line| !line.starts_with("PATH=") && !line.starts_with("HOME=")).collect();
    seen.sort_unstable();
    let key = "KEY=s3cr3t \"$x\" 100%";
    assert_eq!(seen, ["DIR=c:\\", key, "PW=x$$y", "REF=$(PW)", "TWO=a", "URL=a%20b", "User=b", "odd.name= x "]);
    let units = format!("octo-{}.*", sandbox.project());
    systemctl(&sandbox, &["cat", &units]).ok().stdout_has("ExecStart=").lacks("s3cr3t");
    let shown = systemctl(&sandbox, &["show", &units]).ok().lacks("s3cr3t");
    shown.stdout_has("MemoryMax=67108864").stdout_has("CPUQuotaPerSecUSec=500ms");

    systemctl(&sandbox, &["stop", &units]).ok();
    assert_eq!(instance(&sandbox, "app").state, "stopped");
    sandbox.run("down").ok();
}

#[test]
fn restart_limits_users_and_existing_units() {
    let Some(sandbox) = beside_systemd() else { return };
    let existing = format!("{}-existing.service", sandbox.project());
    let file = sandbox.write(&existing, "[Service]\nExecStart=/bin/sleep 300\n");
    systemctl(&sandbox, &["link", file.to_str().unwrap()]).ok();
    // A reload makes systemd forget how often it has started a unit.
    sandbox.script(
        "fail",
        "until [ -e go ]; do sleep 0.05; done\necho ran >>runs\nsystemctl --user daemon-reload\nexit 3\n",
    );
    sandbox.stack(
        "
        octoctl: {supervisor: systemd}
        services:
          base: {octocompose: {systemd: {unit: '@PROJECT@-existing'}}}
          limited: {command: [./fail], restart: 'on-failure:3', depends_on: [base], environment: [XDG_RUNTIME_DIR]}
          guest: {command: [sh, -c, \"trap '' TERM; id -un; exec sleep 300\"], user: nobody, stop_grace_period: 1h}
        ",
    );
    sandbox.run("start").ok();
    let pid = instance(&sandbox, "base").pid.unwrap();
    systemctl(&sandbox, &["show", "-p", "MainPID", &existing]).stdout_has(&format!("MainPID={pid}\n"));
    sandbox.await_log("guest", "nobody");
    sandbox.run("stop --force guest").ok();
    assert_eq!(instance(&sandbox, "guest").state, "stopped");

    sandbox.write("go", "");
    eventually_eq("it gives up", "failed", || instance(&sandbox, "limited").state);
    let limited = instance(&sandbox, "limited");
    assert_eq!((sandbox.read("runs").lines().count(), limited.restarts, limited.exit_code), (4, 3, Some(3)));
    std::fs::remove_file(sandbox.path("go")).unwrap();
    sandbox.run("start limited").ok();
    assert_eq!(instance(&sandbox, "limited").restarts, 0);

    sandbox.run("down").ok();
    systemctl(&sandbox, &["is-active", &existing]).stdout_has("inactive");
    systemctl(&sandbox, &["disable", &existing]).ok();
}

#[test]
fn systemd_stops_dependants_first_whichever_was_applied_last() {
    let Some(sandbox) = beside_systemd() else { return };
    sandbox.script(
        "serve",
        "trap 'sleep $2; echo $1 >>stopped; exit' TERM; echo \"up $3\"; while :; do sleep 300 & wait; done",
    );
    sandbox.stack(
        "
        octoctl: {supervisor: systemd}
        services:
          db: {command: [./serve, db, '0', v1], stop_grace_period: 1m}
          api: {command: [./serve, api, '0.3'], depends_on: [db], stop_grace_period: 1m}
          web: {command: [./serve, web, '0.6'], depends_on: [api], stop_grace_period: 1m}
        ",
    );
    sandbox.run("start").ok();
    sandbox.edit("octo.yaml", "v1", "v2");
    sandbox.run("start").ok();
    for (service, text) in [("db", "up v2"), ("api", "up"), ("web", "up")] {
        sandbox.await_log(service, text);
    }
    sandbox.write("stopped", "");
    // As a shutdown does.
    systemctl(&sandbox, &["exit"]).ok();
    eventually_eq("all have stopped", 3, || sandbox.read("stopped").lines().count());
    assert_eq!(sandbox.read("stopped"), "web\napi\ndb\n");
}

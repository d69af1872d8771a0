//! Rolling updates, rollback and migrations.

use std::collections::BTreeSet;

use octo_tests::{Backend, Load, Sandbox, eventually_eq, free_port, http, on_every_backend};

use super::{IDLE, assert_settled, inside, sh, with_data};

on_every_backend!(
    updates_and_a_rollback_lose_no_request,
    rollback_needs_no_old_files,
    migrations_run_once_and_guard_the_way_back,
    a_failed_first_start_is_not_good_for_being_tried_again,
);

/// A stack whose service `web` is the fixture with these arguments, and has these further keys.
pub fn web_stack(port: u16, arguments: &str, keys: &str) -> String {
    format!(
        r#"
        services:
          web:
            image: "@IMAGE@"
            command: ["@FIXTURE@", "{{{{.service.address}}}}", {arguments}]
            ports: ["127.0.0.1:{port}:8080"]
            {keys}
            octocompose:
              health:
                - tool: check-server-url
                  args: ["http://127.0.0.1:{{{{.service.port}}}}/health"]
                  interval: 1s
                  timeout: 20s
                  failureThreshold: 5
        "#
    )
}

fn updates_and_a_rollback_lose_no_request(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let start = |arguments: &str, order: &str| {
        sandbox.stack(&web_stack(
            port,
            arguments,
            &format!("deploy: {{replicas: 2, update_config: {{order: {order}}}}}"),
        ));
        // So that a lost request can be placed.
        println!("{}: starting {arguments}, {order}", octo_core::Timestamp::now());
        sandbox.run("start")
    };
    start("v0", "start-first").ok();
    let address = sandbox.address("web", port, 8080);
    let mut replicas = BTreeSet::new();
    eventually_eq("both replicas have answered", 2, || {
        replicas.insert(http::await_body(&address, "/", "v0 "));
        replicas.len()
    });

    let load = Load::on(&address);
    for version in 1..=10 {
        start(&format!("v{version}"), if version <= 5 { "start-first" } else { "stop-first" }).ok();
        http::await_body(&address, "/", &format!("v{version} "));
    }
    start("v11, --sick", "start-first").exits(1).stderr_has("web").stderr_has("health");
    http::await_body(&address, "/", "v10 ");

    let answers = load.finish();
    let lost: Vec<_> = answers.iter().filter_map(|answer| answer.as_ref().err()).collect();
    assert!(lost.is_empty(), "{} of {} requests were lost: {lost:#?}", lost.len(), answers.len());
    let versions: BTreeSet<_> = answers.iter().flatten().filter_map(|answer| answer.split(' ').next()).collect();
    assert!(versions.len() > 5 && versions.contains("v10"), "the load saw only {versions:?}");
    println!("{} requests, none lost", answers.len());

    sandbox.stack(&web_stack(port, "v10", "deploy: {replicas: 2, update_config: {order: stop-first}}"));
    assert_settled(&sandbox, 2, 2);
}

fn rollback_needs_no_old_files(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let start = |version: &str, flags: &str| {
        let files = format!("configs: {{site: {{file: {version}.conf}}}}\nsecrets: {{key: {{file: {version}.key}}}}\n");
        let keys = r#"configs: [site]
            environment: {SITE: "{{.service.configs.site}}", KEY: "{{.secrets.key}}"}"#;
        sandbox.write(&format!("{version}.conf"), &format!("site {version}\n"));
        sandbox.write(&format!("{version}.key"), &format!("hidden-{version}"));
        sandbox.stack(&(files + &sandbox.expand(&web_stack(port, &format!("{version}{flags}"), keys))));
        let outcome = sandbox.run("start").lacks("hidden-");
        for file in ["conf", "key"] {
            std::fs::remove_file(sandbox.path(&format!("{version}.{file}"))).unwrap();
        }
        outcome
    };
    let assert_serves = |version: &str| {
        http::await_body(&sandbox.address("web", port, 8080), "/", &format!("{version} "));
        assert_eq!(
            inside(&sandbox, "web", "cat $SITE; echo $KEY"),
            [format!("site {version}"), format!("hidden-{version}")]
        );
    };
    start("blue", "").ok();
    start("green", "").ok();
    assert_eq!(sandbox.status().revision, Some(2));
    sandbox.run("config diff 1 2").ok().stdout_has("web").stdout_has("blue").stdout_has("green").lacks("hidden-");

    start("red", ", --sick").exits(1).stderr_has("web").stderr_has("health");
    assert_serves("green");
    sandbox.run("history").ok().stdout_has("failed").lacks("hidden-");
    sandbox.run("history --json").ok().lacks("hidden-").json();

    std::fs::remove_file(sandbox.path("octo.yaml")).unwrap();
    sandbox.run("rollback 99").exits(2).stderr_has("99");
    sandbox.run("rollback 1").ok();
    assert_serves("blue");
    assert!(sandbox.status().revision > Some(3), "a rollback is a revision of its own");
}

fn migrations_run_once_and_guard_the_way_back(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let write = |version: &str, init: &str| {
        let worker = "trap 'echo worker down >> $DATA/log; exit' TERM; echo worker up >> $DATA/log; sleep 3000 & wait";
        sandbox.stack(&format!(
            r#"
            volumes: {{data: }}
            services:
              store: {{{}}}
              worker: {{{}, stop_grace_period: 1m}}
              app: {{{}, octocompose: {{init: [{init}]}}}}
            "#,
            with_data(IDLE),
            with_data(worker),
            with_data(&format!("echo {version} > $DATA/serving; {IDLE}")),
        ));
    };
    let step = |script: &str, keys: &str| format!("{{tool: run, args: {}, {keys}}}", sh(script));
    let log = || inside(&sandbox, "store", "cat $DATA/log || true");
    let await_serving = |version| {
        eventually_eq("app is replaced", [version], || inside(&sandbox, "store", "cat $DATA/serving || true"))
    };
    write("v1", "");
    sandbox.run("start").ok();
    eventually_eq("the worker is up", ["worker up"], log);

    write("v2", &step("echo to v2 >> $DATA/log; sleep 0.5; echo at v2 >> $DATA/log", "stops: [worker]"));
    sandbox.run("plan").ok().stdout_has("init").stdout_has("worker");
    sandbox.run("start").ok();
    let migrated = ["worker up", "worker down", "to v2", "at v2", "worker up"];
    eventually_eq("the worker is back", migrated, log);
    sandbox.run("start").ok();
    sandbox.run("rollback").ok().says("init");
    await_serving("v1");
    sandbox.run("rollback 2").ok();
    await_serving("v2");
    assert_eq!(log(), migrated);

    write("v3", "{tool: run, args: [no-such-program], irreversible: true}");
    sandbox.run("start").stderr_has("no-such-program").stderr_has("rolled back").lacks("irreversible");

    write("v3", &step("echo to v3 >> $DATA/log; echo column $((6 * 7)) is lost; exit 1", "irreversible: true"));
    sandbox.run("start").exits(1).stderr_has("column 42 is lost").stderr_has("irreversible");
    let refused = sandbox.run("rollback 1").stderr_has("--force");
    assert_ne!(refused.code, 0, "{refused}");
    await_serving("v2");
    sandbox.run("rollback 1 --force").ok();
    await_serving("v1");
    assert_eq!(log(), [&migrated[..], &["to v3"]].concat());
}

fn a_failed_first_start_is_not_good_for_being_tried_again(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let check = "healthcheck: {test: [CMD, 'false'], interval: 1s, retries: 1}";
    sandbox.stack(&format!("services: {{app: {{image: '@BUSYBOX@', command: {}, {check}}}}}", sh(IDLE)));
    sandbox.run("start").exits(1);
    sandbox.run("start").exits(1);
    sandbox.run("history").ok().stdout_has("failed").lacks("good");
}

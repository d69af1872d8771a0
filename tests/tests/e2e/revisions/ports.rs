//! Ready means that the service holds its port, and an address in `status` is where it listens.

use std::net::TcpListener;

use octo_tests::{eventually, eventually_eq, free_port, http, in_own_network};

use super::Processes;

on_both_supervisors!(a_daemon_is_not_ready, a_service_is_ready_once_it_listens);

/// The addresses that `status` gives for a service.
fn addresses(stack: &Processes, service: usize) -> Vec<String> {
    let ports = stack.status().json["services"][service]["ports"].as_array().cloned().unwrap_or_default();
    ports.iter().map(|port| format!("{}:{}", port["host"].as_str().unwrap(), port["port"])).collect()
}

fn in_network() -> Option<Processes> {
    Some(Processes { sandbox: in_own_network()?, supervisor: "builtin" })
}

fn a_daemon_is_not_ready(stack: Processes) {
    let port = free_port();
    stack.stack(&format!(
        "services: {{web: {{command: [sh, -c, '@FIXTURE@ 127.0.0.1:{port} v1 &'], expose: [{port}]}}}}"
    ));
    stack.run("start").exits(1).says("foreground").lacks("ready");
}

#[test]
fn a_daemon_without_a_port_is_not_ready_either() {
    let stack = Processes::builtin();
    stack.stack("services: {worker: {command: [sh, -c, 'setsid sleep 300 &']}}");
    stack.run("start").exits(1).says("foreground");
    assert_eq!(stack.status().service("worker").state, "failed");

    // A command in it is no daemon.
    stack.stack("services: {worker: {command: [sh, -c, 'until test -e end; do sleep 0.05; done']}}");
    stack.run("start").ok();
    stack.run_args(&["exec", "worker", "sh", "-c", "touch end; exec sleep 300"]);
    eventually_eq("it has ended", "completed", || stack.status().service("worker").state.clone());
}

fn a_service_is_ready_once_it_listens(stack: Processes) {
    let address = format!("127.0.0.1:{}", free_port());
    let script = "until test -e go; do sleep 0.05; done; @FIXTURE@ {{.service.address}} v1";
    stack.stack(&format!("services: {{web: {{command: [sh, -c, '{script}'], ports: ['{address}:80']}}}}"));
    let start = stack.spawn("start");
    eventually("it runs", || stack.run("status").stdout.contains("running"));
    let start = start.wait_for(std::time::Duration::from_secs(1)).expect_err("start waits for the port");
    assert!(!start.stderr.contains("ready"), "{}", start.stderr);
    assert_eq!((stack.status().service("web").ready, addresses(&stack, 0)), (0, vec![]));
    stack.run("status").says("doesn't listen");
    stack.write("go", "");
    stack.run("start").ok();
    http::get(&address, "/").unwrap();
    assert_eq!((stack.status().service("web").ready, addresses(&stack, 0)), (1, vec![address]));

    // It has listened before, so a version that never does is no update.
    stack.edit("octo.yaml", "-e go", "-e never");
    stack.run("start --timeout 2s").exits(1).says("doesn't listen").says("rolled back");
}

#[test]
fn listening_elsewhere_fails() {
    let Some(stack) = in_network() else { return };
    stack.stack("services: {web: {command: ['@FIXTURE@', '8080', v1], ports: ['80:8080']}}");
    stack.run("start").exits(1).says("listens on the port 8080, and not on 80");
    stack.run("down").ok();
    stack.stack("services: {web: {command: ['@FIXTURE@', '127.0.0.1:5555', v1], ports: ['4321:8080']}}");
    stack.run("start").exits(1).says("listens on 127.0.0.1:5555, but it doesn't listen on the port 4321");
}

#[test]
fn listening_nowhere_is_not_called_ready() {
    let Some(stack) = in_network() else { return };
    stack.stack("services: {web: {command: [sleep, '300'], ports: ['80:80']}}");
    stack.run("start").ok().says("web runs, but").lacks("ready").lacks("http://");
    assert_eq!(stack.status().service("web").ready, 0);
}

#[test]
fn a_strangers_answer_to_a_check_does_not_count() {
    let Some(stack) = in_network() else { return };
    let health = "octocompose: {health: [{tool: check-tcp, args: ['80']}]}";
    stack.stack(&format!("services: {{web: {{command: [sleep, '300'], ports: ['80:80'], {health}}}}}"));
    let start = stack.spawn("start");
    eventually("it runs", || stack.processes().iter().any(|(_, line)| line == "sleep 300"));
    let _stranger = TcpListener::bind("0.0.0.0:80").unwrap();
    start.wait().exits(1).says("another process listens on 0.0.0.0:80");
}

#[test]
fn status_has_the_address_that_is_listened_on() {
    let Some(stack) = in_network() else { return };
    stack.stack("services: {web: {command: ['@FIXTURE@', '127.0.0.1:80', v1], ports: ['80:80', '443:443']}}");
    stack.run("start").ok().lacks(":443");
    assert_eq!(addresses(&stack, 0), ["127.0.0.1:80"]);
}

#[test]
fn a_range_or_zero_picks_a_port_for_each_replica() {
    let Some(stack) = in_network() else { return };
    stack.stack(
        r#"
        x-serve: &serve {command: ["@FIXTURE@", "{{.service.address}}", v1]}
        services:
          any: {<<: *serve, ports: ["127.0.0.1:0:80"]}
          range: {<<: *serve, ports: ["127.0.0.1:7000-7002:80"], scale: 2}
        "#,
    );
    let stranger = TcpListener::bind("127.0.0.1:7000").unwrap();
    for version in ["v1", "v2"] {
        stack.edit("octo.yaml", "v1", version);
        stack.run("start").ok();
        let mut range = addresses(&stack, 1);
        range.sort();
        assert_eq!(range, ["127.0.0.1:7001", "127.0.0.1:7002"]);
        for address in range.iter().chain(&addresses(&stack, 0)) {
            assert!(http::get(address, "/").unwrap().text().starts_with(version));
        }
    }
    let before = stack.status();
    stack.run("scale range=3").exits(1).says("too few of the ports 7000-7002");
    assert!(stack.status().replaced_since(&before).is_empty());

    // Its port may be taken while it is stopped.
    stack.run("stop range").ok();
    stack.edit("octo.yaml", "scale: 2", "scale: 1");
    drop(stranger);
    let _usurpers = [7001, 7002].map(|port| TcpListener::bind(("127.0.0.1", port)).unwrap());
    stack.run("start").ok();
    eventually_eq("it has moved", vec!["127.0.0.1:7000"], || addresses(&stack, 1));

    stack.edit("octo.yaml", "any: {", "any: {environment: {TO: '{{.endpoints.range.port}}'}, ");
    stack.run("start").exits(2).says("is picked when it starts");
    stack.stack("services: {untold: {command: [sleep, '300'], ports: ['0:80']}}");
    stack.run("start").exits(2).says("never told");
}

//! Events on their way to webhooks and tools.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};

use octo_tests::http::{Response, Server};
use octo_tests::{Backend, Sandbox, eventually, free_port, on_every_backend};
use serde_json::Value;

on_every_backend!(events_arrive_although_other_webhooks_are_dead);
fn events_arrive_although_other_webhooks_are_dead(backend: Backend) {
    let (sandbox, first) = (Sandbox::new(backend), AtomicBool::new(true));
    let flaky = Server::new(move |_| Response::new(if first.swap(false, Ordering::SeqCst) { 503 } else { 204 }, ""));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    sandbox.script("page", r#"echo "$OCTO_EVENT" >>paged"#);
    let stack = r#"
        octoctl:
          notify:
            - {webhook: "http://SILENT/hidden-path"}
            - {webhook: "http://127.0.0.1:CLOSED/hidden-path"}
            - {webhook: "FLAKY", on: [started]}
            - {tool: ./page, on: [started]}
        services:
          app: {image: "@BUSYBOX@", command: [sleep, "300"], stop_grace_period: 1s}
    "#;
    let stack = stack.replace("SILENT", &silent.local_addr().unwrap().to_string());
    sandbox.stack(&stack.replace("CLOSED", &free_port().to_string()).replace("FLAKY", &flaky.url("/hook")));
    sandbox.run("start").ok().lacks("hidden-path");

    eventually("the webhook is tried again", || flaky.requests().len() >= 2);
    eventually("the tool is called", || sandbox.read("paged").ends_with('\n'));
    let event: Value = serde_json::from_str(&flaky.requests()[1].body).unwrap();
    assert_eq!([&event["event"], &event["service"], &event["project"]], ["started", "app", sandbox.project()]);
    assert_eq!(serde_json::from_str::<Value>(sandbox.read("paged").lines().next().unwrap()).unwrap(), event);
    let recorded = sandbox.run("events --json").ok().lines();
    assert!(recorded.iter().any(|line| serde_json::from_str::<Value>(line).unwrap() == event), "{recorded:?}");
}

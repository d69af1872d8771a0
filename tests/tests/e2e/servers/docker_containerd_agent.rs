//! Checks and notifications run beside a remote engine, with nothing left on the caller's machine.

use octo_tests::http::{Response, Server};
use octo_tests::{Sandbox, eventually, eventually_eq, lab};

use super::{User, inside};

#[test]
fn the_agent_lives_on_the_server_and_status_tells_when_it_does_not() {
    let sandbox = Sandbox::on_server();
    let webhook = Server::new(|_| Response::new(200, ""));
    let _tunnel = sandbox.lend_port(webhook.port());
    sandbox.stack(&format!(
        r#"
        octoctl: {{notify: [{{webhook: "{}"}}]}}
        services:
          web:
            image: {}
            command: ["@FIXTURE@", "8080", v1]
            octocompose:
              health: [{{tool: check-server-url, args: ["http://127.0.0.1:8080/health"], interval: 300ms, timeout: 30s, failureThreshold: 2}}]
        "#,
        webhook.url("/"),
        lab::fixture_image()
    ));
    let heard = |kind: &str| {
        let is_it = |request: &&octo_tests::http::Request| request.body.contains(&format!("\"event\":\"{kind}\""));
        webhook.requests().iter().filter(is_it).count()
    };
    sandbox.run("start").ok().lacks("warning");
    eventually_eq("nothing of it runs here", 0, || {
        sandbox.processes().iter().filter(|it| it.1.contains("octoctl")).count()
    });
    eventually_eq("the command's event is sent", 1, || heard("started"));

    let colleague = User::of(&sandbox, "colleague");
    let status = || colleague.run("-p @PROJECT@ status --json").ok().json();
    eventually_eq("another caller has the agent's verdict", "healthy", || status()["services"][0]["health"].clone());
    inside(&sandbox, "web", "wget -qO- http://127.0.0.1:8080/sick; true");
    eventually_eq("the agent notices", "unhealthy", || status()["services"][0]["health"].clone());
    eventually_eq("it tells", 1, || heard("unhealthy"));
    colleague.run("-p @PROJECT@ events").ok().stdout_has("unhealthy").stdout_has("started");
    assert_eq!(sandbox.run("events").ok().lines().iter().filter(|line| line.contains("started")).count(), 1);
    inside(&sandbox, "web", "wget -qO- http://127.0.0.1:8080/heal; true");
    eventually_eq("it is well again", "healthy", || status()["services"][0]["health"].clone());

    sandbox.docker(&["rm", "--force", &sandbox.expand("octocompose-agent-@PROJECT@")]).ok();
    colleague.run("-p @PROJECT@ status").ok().stdout_has("the agent on docker-compose (ssh://quick) is not running");
    sandbox.run("start").ok();
    assert_eq!(status()["agent"]["running"], true);

    colleague.run("-p @PROJECT@ down").ok();
    eventually("the agent has removed itself", || sandbox.containers().is_empty());
    assert_eq!((heard("removed"), heard("started")), (1, 1));
}

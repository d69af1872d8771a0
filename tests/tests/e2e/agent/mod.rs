//! What goes on between commands, and the charts under `examples/charts`.

mod charts;
mod events;
mod front;
mod health;
mod logs;
mod reconcile;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::{Sandbox, eventually, eventually_ok, is_alive};
use serde_json::Value;

/// The processes of the sandbox that are agents.
pub fn agents(sandbox: &Sandbox) -> Vec<u32> {
    let is_agent = |line: &str| line.split(' ').nth(1) == Some("agent");
    sandbox.processes().into_iter().filter(|(_, line)| is_agent(line)).map(|(pid, _)| pid).collect()
}

pub fn kill_process(pid: u32) {
    kill(Pid::from_raw(pid.try_into().unwrap()), Signal::SIGKILL).unwrap();
    eventually("the killed process is gone", || !is_alive(pid));
}

/// Each line of `events --json` as `EVENT SERVICE`.
fn summaries(lines: &str) -> Vec<String> {
    let events = lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    events
        .map(|event| format!("{} {}", event["event"].as_str().unwrap(), event["service"].as_str().unwrap_or("-")))
        .collect()
}

fn events(sandbox: &Sandbox) -> Vec<String> {
    summaries(&sandbox.run("events --json").ok().stdout)
}

fn count(events: &[String], wanted: &str) -> usize {
    events.iter().filter(|event| *event == wanted).count()
}

#[track_caller]
fn await_event(sandbox: &Sandbox, wanted: &str, times: usize) {
    eventually_ok(&format!("{times} times `{wanted}`"), || {
        let events = events(sandbox);
        if count(&events, wanted) >= times { Ok(()) } else { Err(format!("{events:?}")) }
    });
}

/// A stack whose `web` is the fixture with a quick check, published at `port`, with `more` among its keys.
fn web(sandbox: &Sandbox, port: u16, more: &[&str]) {
    let text = r#"
        services:
          web:
            image: "@IMAGE@"
            command: ["@FIXTURE@", "{{.service.address}}", v1]
            ports: ["127.0.0.1:PUBLISHED:8080"]
            stop_grace_period: 30s
            MORE
            octocompose:
              health:
                - {tool: check-server-url, args: ["http://127.0.0.1:{{.service.port}}/health"], interval: 1s, failureThreshold: 5}
    "#;
    let port = port.to_string();
    sandbox.stack(&text.replace("PUBLISHED", &port).replace("MORE", &more.join("\n            ")));
}

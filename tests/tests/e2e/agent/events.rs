//! Events, notifications and schedules.

use std::sync::atomic::{AtomicUsize, Ordering};

use octo_tests::http::{Response, Server};
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, http, on_this_host};

use super::{agents, await_event, count, events, summaries, web};

on_this_host!(events_reach_a_flaky_webhook_and_a_tool_up_to_those_of_down);

fn events_reach_a_flaky_webhook_and_a_tool_up_to_those_of_down(backend: Backend) {
    let (mut sandbox, port, calls) = (Sandbox::new(backend), free_port(), AtomicUsize::new(0));
    let flaky =
        Server::new(move |_| Response::new(if calls.fetch_add(1, Ordering::SeqCst) < 2 { 503 } else { 200 }, ""));
    let dead = Server::empty();
    sandbox.set_env("HOOK", flaky.url("/hook"));
    sandbox.script("tell", "echo told >>told\n");
    web(&sandbox, port, &["restart: always"]);
    let notify = format!(
        "[{{webhook: '{{{{.secrets.hook}}}}'}}, {{webhook: '{}'}}, {{tool: ./tell, on: [crashed]}}]",
        dead.url("/")
    );
    let rest = format!("secrets: {{hook: {{environment: HOOK}}}}\noctoctl: {{notify: {notify}}}\n");
    sandbox.stack(&(sandbox.read("octo.yaml") + &rest));
    sandbox.run("start").ok();

    let follower = sandbox.spawn("events --json --follow");
    follower.await_output("started");
    http::get(&format!("127.0.0.1:{port}"), "/exit/3").unwrap();
    await_event(&sandbox, "restarted web", 1);
    sandbox.run("down --volumes").ok();

    let recorded = events(&sandbox);
    assert_eq!((count(&recorded, "crashed web"), count(&recorded, "restarted web")), (1, 1), "{recorded:?}");
    assert!(recorded.last().unwrap().starts_with("removed"), "{recorded:?}");
    eventually_eq("the follower has them all", recorded.clone(), || summaries(&follower.stdout()));
    drop(follower);
    eventually_eq("no process is left", [], || sandbox.processes());
    let posted: Vec<String> = flaky.requests().into_iter().skip(2).map(|request| request.body).collect();
    assert_eq!(summaries(&posted.join("\n")), recorded);
    assert_eq!(sandbox.read("told"), "told\n");
    assert!(dead.requests().len() > 1);
    assert_eq!(sandbox.run("events --since 2999-01-01T00:00:00Z").ok().stdout, "");
}

#[test]
fn a_follower_sees_crashes_with_no_agent() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let script = "until rm crash 2>/dev/null; do sleep 0.05; done; exit 7";
    sandbox.stack(&format!("services: {{shaky: {{command: [sh, -c, '{script}'], restart: always}}}}"));
    sandbox.run("start").ok();
    assert_eq!(agents(&sandbox), [0; 0]);
    let follower = sandbox.spawn("events --follow");
    // The first crash may come before the follower's first look.
    eventually("the follower tells of a crash", || {
        sandbox.write("crash", "");
        follower.stdout().contains("shaky exited with status 7")
    });
}

/// The agent keeps the schedule of a process, and the cluster its own. One test waits for both.
#[test]
fn scheduled_actions_fire_and_their_failures_are_told_here_and_on_kubernetes() {
    let sandbox = Sandbox::new(Backend::BareMetal).also(Backend::Kubernetes);
    sandbox.stack(
        r#"
        octoctl:
          targets:
            cluster: {operator: kubernetes, namespace: "@PROJECT@"}
        services:
          here:
            command: [sleep, "600"]
            octocompose:
              actions:
                tick: {command: [sh, -c, 'echo "$$OCTO_PARAM_WORD" >>ticks'], params: {word: {default: tock}}, schedule: "* * * * *"}
                dump: {command: [sh, -c, 'exit 3'], schedule: "* * * * *"}
                never: {command: [touch, never], schedule: "0 0 29 2 *"}
          there:
            image: "@BUSYBOX@"
            command: [sleep, "600"]
            stop_grace_period: 1s
            octocompose:
              target: cluster
              actions:
                tick: {command: [echo, tock], in: unit, schedule: "* * * * *"}
                dump: {command: ["false"], in: unit, schedule: "* * * * *"}
        "#,
    );
    sandbox.run("start").ok();
    await_event(&sandbox, "action here", 2);
    assert!(sandbox.read("ticks").starts_with("tock\n") && !sandbox.path("never").exists());
    let history = sandbox.run("history --json").ok().json();
    assert_eq!(history["actions"][0]["trigger"], "schedule", "{history}");
    let succeeded = || sandbox.kubectl(&["get", "jobs", "-o", "jsonpath={.items[*].status.succeeded}"]).ok().stdout;
    eventually("the CronJob has run", || succeeded().contains('1'));

    for service in ["here", "there"] {
        await_event(&sandbox, &format!("failed {service}"), 1);
        sandbox.run(&format!("status {service}")).ok().stdout_has("scheduled action dump").lacks("tick");
    }
}

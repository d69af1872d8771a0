//! Probes go on after `start` has returned.

use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, http, on_this_host};

use super::{agents, await_event, count, events, web};

on_this_host!(health_is_followed_and_an_unhealthy_service_is_restarted_if_it_asks);

fn health_is_followed_and_an_unhealthy_service_is_restarted_if_it_asks(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let address = format!("127.0.0.1:{port}");
    let health = || sandbox.status().service("web").health.clone();
    web(&sandbox, port, &[]);
    sandbox.run("start").ok();
    assert_eq!(agents(&sandbox).len(), 1);

    let first = http::get(&address, "/sick").unwrap().text();
    eventually_eq("it is unhealthy", "unhealthy", health);
    await_event(&sandbox, "unhealthy web", 1);
    sandbox.run("events").ok().stdout_has("503");
    assert_eq!(http::get(&address, "/heal").unwrap().text(), first, "`report` restarts nothing");
    eventually_eq("it is healthy again", "healthy", health);
    await_event(&sandbox, "healthy web", 1);

    sandbox.run("--set services.web.octocompose.onUnhealthy=restart start").ok();
    let second = http::get(&address, "/sick").unwrap().text();
    assert_ne!(http::await_body(&address, "/", "v1"), second);
    await_event(&sandbox, "restarted web", 1);
    await_event(&sandbox, "healthy web", 2);

    sandbox.run("stop").ok();
    eventually("the agent ends", || agents(&sandbox).is_empty());
    let events = events(&sandbox);
    assert_eq!((count(&events, "unhealthy web"), count(&events, "crashed web")), (2, 0), "{events:?}");
}

#[test]
fn a_hanging_probe_has_one_run_at_a_time_and_a_stack_without_checks_has_no_agent() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack("services: {idle: {command: [sleep, '600']}}");
    sandbox.run("start").ok();
    assert_eq!(agents(&sandbox), [0; 0]);

    sandbox.script("probe", "test -e hang || exit 0\necho >>runs\nexec sleep 601\n");
    sandbox.stack(
        "
        services:
          idle:
            command: [sleep, '600']
            octocompose: {health: [{tool: ./probe, interval: 50ms, timeout: 1s, failureThreshold: 1000}]}
        ",
    );
    sandbox.run("start").ok();
    sandbox.write("hang", "");
    eventually("it has been probed three times", || {
        let hanging = sandbox.processes().into_iter().filter(|(_, line)| line.contains("sleep 601")).count();
        assert!(hanging <= 2, "{hanging} probes at once");
        sandbox.read("runs").lines().count() >= 3
    });
    sandbox.run("down").ok();
    eventually_eq("no process is left", [], || sandbox.processes());
}

//! `octoctl reconcile`.

use octo_tests::{Backend, Relay, Running, Sandbox, eventually, eventually_eq, free_port, http, lab, on_every_backend};

use super::{await_event, count, events, kill_process, web};

on_every_backend!(drift_is_told_and_repaired_but_a_manual_stop_holds, edits_are_applied_unless_broken_or_rolled_back);

/// Ends `web` behind octoctl's back.
fn destroy(sandbox: &Sandbox) {
    match sandbox.backend() {
        Backend::BareMetal => kill_process(sandbox.status().service("web").instances[0].pid.unwrap()),
        Backend::Docker => drop(lab::docker(&["rm", "--force", &sandbox.containers()[0]]).ok()),
        Backend::Kubernetes => drop(sandbox.kubectl(&["delete", "deployment", "web", "--cascade=foreground"]).ok()),
    }
}

/// A running loop, and the address of its metrics.
fn reconcile(sandbox: &Sandbox, flags: &str) -> (Running, String) {
    let address = format!("127.0.0.1:{}", free_port());
    let running = sandbox.spawn(&format!("reconcile --listen {address} {flags}"));
    http::await_body(&address, "/healthz", "ok");
    (running, address)
}

#[track_caller]
fn await_metric(sandbox: &Sandbox, address: &str, name: &str, rest: &str) {
    http::await_body(address, "/metrics", &format!("octo_{name}{{project=\"{}\"{rest}", sandbox.project()));
}

fn drift_is_told_and_repaired_but_a_manual_stop_holds(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    web(&sandbox, port, &[]);
    let (repairing, metrics) = reconcile(&sandbox, "");
    await_event(&sandbox, "started web", 1);
    await_metric(&sandbox, &metrics, "service_ready", ",service=\"web\"} 1");
    let page = || http::await_body(&sandbox.address("web", port, 8080), "/", "v1");
    let first = page();

    destroy(&sandbox);
    await_event(&sandbox, "repaired web", 1);
    assert_ne!(page(), first);
    await_metric(&sandbox, &metrics, "repairs_total", ",result=\"ok\"} 1");
    await_metric(&sandbox, &metrics, "events_total", ",event=\"drifted\"} 1");
    assert_eq!(http::get(&metrics, "/other").unwrap().status, 404);

    // Neither another command's work nor its result is drift.
    sandbox.run("restart web").ok();
    sandbox.run("stop web").ok();
    await_metric(&sandbox, &metrics, "service_ready", ",service=\"web\"} 0");
    assert_eq!(sandbox.status().service("web").state, "stopped");
    sandbox.run("start").ok();
    repairing.interrupt().says("web was repaired");
    page();
    assert_eq!(count(&events(&sandbox), "drifted web"), 1);

    let (telling, metrics) = reconcile(&sandbox, "--report-only");
    destroy(&sandbox);
    await_metric(&sandbox, &metrics, "service_drifted", ",service=\"web\"} 1");
    telling.interrupt().says("web has drifted");
    assert_eq!(sandbox.status().service("web").ready, 0);
    assert_eq!(count(&events(&sandbox), "repaired web"), 1);
}

fn edits_are_applied_unless_broken_or_rolled_back(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    web(&sandbox, port, &[]);
    sandbox.run("start").ok();
    let serves = |version| drop(http::await_body(&sandbox.address("web", port, 8080), "/", version));
    let revisions = || sandbox.run("history --json").ok().json()["revisions"].as_array().unwrap().clone();
    let outcomes = || revisions().iter().map(|it| it["outcome"].as_str().unwrap().to_owned()).collect::<Vec<_>>();
    let (watching, _) = reconcile(&sandbox, "--watch");

    sandbox.edit("octo.yaml", "v1", "v2");
    eventually_eq("the edit is applied", ["good", "good"], outcomes);
    serves("v2");
    sandbox.edit("octo.yaml", "command:", "comand:");
    watching.await_output("keeping the last good stack");
    serves("v2");

    // With one argument too many, the fixture ends at once.
    sandbox.write("octo.yaml", &sandbox.read("octo.yaml").replace("comand:", "command:").replace("v2]", "v3, wrong]"));
    eventually_eq("the edit is rolled back", ["good", "good", "rolled-back"], outcomes);
    sandbox.write("octo.yaml", &(sandbox.read("octo.yaml") + "# The same stack.\n"));
    watching.await_output("not tried again");
    serves("v2");

    sandbox.edit("octo.yaml", "v3, wrong", "v4");
    eventually_eq("the next edit is applied", ["good", "good", "rolled-back", "good"], outcomes);
    serves("v4");
}

/// The units of such an update are all there, so it shows as no drift.
#[test]
fn the_loop_finishes_an_update_whose_command_was_killed() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("probe", "test -e well");
    sandbox.write("well", "");
    sandbox.stack(
        "
        services:
          idle:
            command: [sh, -c, 'echo v1; exec sleep 600']
            octocompose: {health: [{tool: ./probe, interval: 1s, failureThreshold: 1000}]}
        ",
    );
    let running = sandbox.spawn("reconcile");
    running.await_output("revision 1 is ready");
    std::fs::remove_file(sandbox.path("well")).unwrap();
    sandbox.edit("octo.yaml", "v1", "v2");
    let update = sandbox.spawn("start");
    sandbox.await_log("idle", "v2");
    update.kill();
    sandbox.write("well", "");
    running.await_output("revision 2 is ready");
}

#[test]
fn the_loop_rides_out_a_lost_kubernetes_api() {
    let mut sandbox = Sandbox::new(Backend::Kubernetes);
    let mut config = lab::kubectl(&["config", "view", "--flatten", "--minify", "--output=json"]).ok().json();
    let cluster = &mut config["clusters"][0]["cluster"];
    let relay = Relay::to(cluster["server"].as_str().unwrap().trim_start_matches("https://"));
    cluster["server"] = format!("https://{}", relay.address()).into();
    cluster["tls-server-name"] = "kubernetes.default.svc".into();
    sandbox.set_env("KUBECONFIG", sandbox.write("kubeconfig", &config.to_string()));
    web(&sandbox, free_port(), &[]);
    sandbox.run("start").ok();
    let (mut running, metrics) = reconcile(&sandbox, "");

    relay.cut();
    eventually("it says that it is cut off", || http::get(&metrics, "/healthz").unwrap().status == 503);
    await_metric(&sandbox, &metrics, "backend_up", "} 0");
    destroy(&sandbox);
    relay.mend();
    await_metric(&sandbox, &metrics, "service_ready", ",service=\"web\"} 1");
    http::await_body(&metrics, "/healthz", "ok");
    assert!(!running.has_ended());
}

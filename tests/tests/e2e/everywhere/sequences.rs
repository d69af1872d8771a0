//! A command that is cut short or can't have its way, and the one that follows it.

use std::os::unix::fs::symlink;

use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, http, lab, on_every_backend};

use super::{IDLE, inside, sh, with_data};

on_every_backend!(
    an_interrupted_bad_update_is_really_rolled_back,
    a_killed_commands_migration_keeps_its_stops_and_its_timeout,
    two_services_swap_their_ports,
);

fn an_interrupted_bad_update_is_really_rolled_back(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let write = |version: &str, check: &str| {
        let app = with_data(&format!("echo {version} > $DATA/serving; {IDLE}"));
        let check = format!("{{test: [CMD, '{check}'], interval: 1s, retries: 60}}");
        let store = with_data(IDLE);
        sandbox.stack(&format!(
            "volumes: {{data: }}\nservices: {{store: {{{store}}}, app: {{{app}, healthcheck: {check}}}}}"
        ));
    };
    let serving = || inside(&sandbox, "store", "cat $DATA/serving");
    write("good", "true");
    sandbox.run("start").ok();
    write("bad", "false");
    let update = sandbox.spawn("start");
    eventually_eq("the bad version runs", ["bad"], serving);
    update.interrupt().exits(130).stderr_has("octoctl start");

    sandbox.run("start app --timeout 3s").exits(1).stderr_has("rolled back to revision 1");
    assert_eq!(serving(), ["good"]);
}

fn a_killed_commands_migration_keeps_its_stops_and_its_timeout(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let write = |version: &str, init: &str| {
        sandbox.stack(&format!(
            "volumes: {{data: }}\nservices: {{store: {{{}}}, worker: {{{}}}, app: {{{}, octocompose: {{init: [{init}]}}}}}}",
            with_data(IDLE),
            with_data(&format!("echo worker >> $DATA/log; {IDLE}")),
            with_data(&format!("echo {version}; {IDLE}")),
        ));
    };
    let log = || inside(&sandbox, "store", "uniq $DATA/log");
    write("v1", "");
    sandbox.run("start").ok();
    let hangs = sh("trap exit TERM; for _ in $(seq 3000); do echo migration >> $DATA/log; sleep 0.1; done");
    write("v2", &format!("{{tool: run, args: {hangs}, stops: [worker], timeout: 20s}}"));
    let update = sandbox.spawn("start");
    eventually_eq("the migration runs", ["worker", "migration"], log);
    update.kill();

    eventually("the dead command's lock is free", || sandbox.run("rollback").code == 0);
    eventually_eq("the worker is back", ["worker", "migration", "worker"], log);
    assert_eq!(inside(&sandbox, "store", "sleep 1; tail -n 1 $DATA/log"), ["worker"]);
}

fn two_services_swap_their_ports(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    let [first, second] = [free_port(), free_port()];
    for ports in [[first, second], [second, first]] {
        let service = |name: &str, port: u16| {
            let command = format!(r#"["@FIXTURE@", "{{{{.service.address}}}}", {name}]"#);
            format!(r#"{name}: {{image: "@IMAGE@", command: {command}, ports: ["127.0.0.1:{port}:8080"]}}"#)
        };
        sandbox.stack(&format!("services: {{{}, {}}}", service("left", ports[0]), service("right", ports[1])));
        sandbox.run("start").ok();
        for (name, port) in ["left", "right"].into_iter().zip(ports) {
            http::await_body(&sandbox.address(name, port, 8080), "/", name);
        }
    }
}

#[test]
fn a_port_that_a_service_outside_the_change_holds_is_refused_with_its_name() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let [first, second] = [free_port(), free_port()];
    let write = |left: u16, right: u16| {
        let service = |port| {
            format!(r#"{{command: ["@FIXTURE@", "{{{{.service.address}}}}", ok], ports: ["127.0.0.1:{port}:8080"]}}"#)
        };
        sandbox.stack(&format!("services: {{left: {}, right: {}}}", service(left), service(right)));
    };
    write(first, second);
    sandbox.run("start").ok();
    write(second, first);
    sandbox.run("start left").exits(1).stderr_has("already in use by right");
}

#[test]
fn a_volume_that_was_deleted_by_hand_is_migrated_again_on_docker_and_kubernetes() {
    for backend in [Backend::Docker, Backend::Kubernetes] {
        let sandbox = Sandbox::new(backend);
        let step = format!("{{tool: run, args: {}}}", sh("echo migrated >>/data/log"));
        let keys = format!("volumes: ['data:/data'], octocompose: {{init: [{step}]}}");
        let db = format!(r#"db: {{image: "@BUSYBOX@", command: {}, {keys}}}"#, sh(IDLE));
        sandbox.stack(&format!("volumes: {{data: }}\nservices: {{{db}}}"));
        sandbox.run("start").ok();
        for loses_volume in [false, true] {
            if backend == Backend::Docker {
                sandbox.containers().iter().for_each(|container| drop(lab::docker(&["rm", "-f", container]).ok()));
                if loses_volume {
                    lab::docker(&["volume", "rm", &format!("{}_data", sandbox.project())]).ok();
                }
            } else {
                let kinds = if loses_volume { "deployment,pvc" } else { "deployment" };
                sandbox.kubectl(&["delete", kinds, "--all", "--cascade=foreground"]).ok();
            }
            let start = sandbox.run("start").ok();
            assert_eq!(start.stderr.contains("is gone"), loses_volume, "{}", start.stderr);
            assert_eq!(sandbox.run("exec db cat /data/log").ok().lines(), ["migrated"]);
        }
    }
}

#[test]
fn a_hook_that_a_kill_cut_short_runs_again() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let hook = sh("if [ -e began ]; then touch ended; else touch began; sleep 600; fi");
    sandbox.stack(&format!("services: {{app: {{command: [sleep, '600'], post_start: [{{command: {hook}}}]}}}}"));
    let start = sandbox.spawn("start");
    eventually("the hook runs", || sandbox.path("began").exists());
    start.kill();
    sandbox.run("plan --exit-code").exits(3);
    sandbox.run("start").ok();
    assert!(sandbox.path("ended").exists());
    sandbox.run("plan --exit-code").ok();
}

#[test]
fn down_lets_a_killed_commands_migration_finish_on_docker() {
    let sandbox = Sandbox::new(Backend::Docker);
    let step = sh("touch /io/began; while [ ! -e /io/go ]; do sleep 0.1; done; touch /io/ended");
    let keys = format!("volumes: ['.:/io'], octocompose: {{init: [{{tool: run, args: {step}}}]}}");
    sandbox.stack(&format!(r#"services: {{app: {{image: "@BUSYBOX@", command: {}, {keys}}}}}"#, sh(IDLE)));
    let start = sandbox.spawn("start");
    eventually("the step runs", || sandbox.path("began").exists());
    start.kill();
    let down = sandbox.spawn("down");
    down.await_output("an earlier command began");
    sandbox.write("go", "");
    down.wait().ok();
    assert!(sandbox.path("ended").exists() && sandbox.containers().is_empty());
}

#[test]
fn a_sidecar_on_kubernetes_stops_only_with_its_owner_and_has_no_steps() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let write = |side: &str, app: &str| {
        let idle = format!(r#"image: "@BUSYBOX@", command: {}"#, sh(IDLE));
        sandbox.stack(&format!(
            "services: {{app: {{{idle}, {app}}}, side: {{{idle}, network_mode: 'service:app', {side}}}}}"
        ));
    };
    write("octocompose: {init: [{tool: run, args: ['true']}]}", "");
    sandbox.run("start").exits(2).stderr_has("move its steps to app");
    write("", "octocompose: {init: [{tool: run, args: ['true'], stops: [side]}]}");
    sandbox.run("start").exits(2).stderr_has("add app to `stops`");
    write("", "");
    sandbox.run("start").ok();
    for line in ["stop side", "restart side", "down side"] {
        sandbox.run(line).exits(2).stderr_has("name app too");
    }
    sandbox.run("stop side app").ok();
    // The kubelet deletes a pod's object some time after its containers have ended.
    let live = "--field-selector=status.phase!=Succeeded,status.phase!=Failed";
    assert_eq!(sandbox.kubectl(&["get", "pods", live, "-o", "name"]).ok().lines(), [""; 0]);
    eventually("the ended pod is deleted", || sandbox.kubectl(&["get", "pods", "-o", "name"]).ok().lines().is_empty());
}

#[test]
fn a_container_follows_the_one_whose_network_it_shares_on_docker() {
    let sandbox = Sandbox::new(Backend::Docker);
    let write = |script: &str| {
        let vpn = format!(r#"image: "@IMAGE@", command: {}, restart: always"#, sh(script));
        let app = format!(r#"image: "@IMAGE@", command: {}, network_mode: "service:vpn""#, sh(IDLE));
        sandbox.stack(&format!("services: {{vpn: {{{vpn}}}, app: {{{app}}}}}"));
    };
    let network_of = |service: &str| {
        let container = format!("{}-{service}-1", sandbox.project());
        lab::docker(&["exec", &container, "readlink", "/proc/self/ns/net"]).stdout
    };
    let is_attached = || network_of("app").starts_with("net:") && network_of("app") == network_of("vpn");
    write(IDLE);
    sandbox.run("start").ok();
    write("exit 3");
    sandbox.run("start").exits(1).stderr_has("rolled back");
    assert!(is_attached());
    sandbox.run("restart vpn").ok();
    assert!(is_attached());
    lab::docker(&["restart", &format!("{}-vpn-1", sandbox.project())]).ok();
    eventually("the agent has restarted app", is_attached);
}

#[test]
fn a_lost_docker_target_holds_back_only_its_own_and_can_be_forgotten() {
    let sandbox = Sandbox::new(Backend::BareMetal).also(Backend::Docker);
    symlink("/var/run/docker.sock", sandbox.path("engine")).unwrap();
    let near = "near: {command: [sleep, '600']}";
    let far = format!(r#"far: {{image: "@BUSYBOX@", command: {}"#, sh(IDLE));
    let targets = "octoctl: {targets: {box: {operator: docker, host: 'unix://@DIR@/engine'}}}";
    sandbox.stack(&format!("{targets}\nservices: {{{near}, {far}, octocompose: {{target: box}}}}}}"));
    sandbox.run("start").ok();
    std::fs::remove_file(sandbox.path("engine")).unwrap();

    let states = || Vec::from_iter(sandbox.status().services.into_iter().map(|service| service.state));
    assert_eq!(states(), ["unknown", "running"]);
    sandbox.run("stop near").ok();
    assert_eq!(states(), ["unknown", "stopped"]);
    sandbox.run("start").exits(1).stderr_has("box");
    assert_eq!(states(), ["unknown", "running"]);

    sandbox.run("forget box").exits(2).stderr_has("still have");
    sandbox.stack(&format!("services: {{{near}, {far}}}}}"));
    sandbox.run("forget box").ok();
    sandbox.run("start").ok();
    assert_eq!(states(), ["running", "running"]);
    assert_eq!(sandbox.containers().len(), 1, "nothing is asked of a forgotten target");
    sandbox.run("rollback 1").exits(2).stderr_has("no longer has");
}

#[test]
fn a_service_that_moves_to_a_docker_target_is_told_where_its_data_stays() {
    let sandbox = Sandbox::new(Backend::BareMetal).also(Backend::Docker);
    sandbox.stack(
        r#"
        octoctl: {targets: {box: {operator: docker}}}
        volumes: {d: {}}
        services:
          app:
            image: "@BUSYBOX@"
            command: [sh, -c, 'echo row >{{.service.volumes.d}}/table; exec sleep 600']
            stop_signal: SIGKILL
            volumes: ["d:/d"]
        "#,
    );
    sandbox.run("start").ok();
    sandbox.edit("octo.yaml", "    stop_signal", "    octocompose: {target: box}\n    stop_signal");
    sandbox.run("start").ok().says("app moves to the target `box` without its data, which stays on baremetal: d");
    sandbox.run("down --volumes").ok().says("Deleted the volume d.").says("Kept the volume d (on baremetal)");
}

//! Files, terminals, networks and volumes, as a container sees them.

use octo_tests::{Backend, Running, Sandbox, eventually_eq, lab, octoctl, run};

use super::{containers, inspect, shell, volume_exists};

#[test]
fn logs_are_whole_with_a_terminal_and_across_frames() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(
        r#"
        x-job: &job
          image: "@BUSYBOX@"
          command: [sh, -c, "printf '\\001first\\n'; head -c 40000 /dev/zero | tr '\\0' x; printf '\\nlast'"]
          network_mode: none
          octocompose: {job: changed}
        services:
          framed: *job
          terminal: {<<: *job, tty: true}
        "#,
    );
    sandbox.run("start").ok();
    for service in ["framed", "terminal"] {
        let lines = sandbox.logs(service);
        assert!(lines[0].ends_with("first") && lines[0].len() < 12, "{service}: {:?}", lines[0]);
        assert_eq!(lines[1..], ["x".repeat(40_000), "last".into()], "{service}");
    }
}

#[test]
fn exec_and_run_have_input_a_terminal_and_a_status() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(
        "services: {app: {image: '@BUSYBOX@', command: [sleep, '600'], stop_grace_period: 0s, volumes: [/own]}}",
    );
    sandbox.run("start").ok();
    // The size arrives just after the start.
    sandbox
        .write("inner", r#"test -t 0 && until [ "$(stty size)" = '31 97' ]; do sleep 0.1; done && echo sized; exit 7"#);
    for verb in ["exec", "run"] {
        let mut piped = sandbox.command();
        piped.args([verb, "-T", "app", "sh", "-c", "tr a-z A-Z; echo aside >&2; exit 5"]);
        Running::with_input(&mut piped, b"hello").wait().exits(5).stdout_has("HELLO").stderr_has("aside");

        let octoctl = format!("{} -p {}", octoctl().display(), sandbox.project());
        let line = format!(r#"stty rows 31 cols 97; {octoctl} {verb} app sh -c "$(cat inner)""#);
        run(sandbox.program("script").args(["-qec", &line, "/dev/null"])).exits(7).stdout_has("sized");
    }
    assert_eq!(containers(&sandbox), ["app-1"]);
}

#[test]
fn a_service_follows_the_container_whose_network_it_shares() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(
        r#"
        services:
          owner: {image: "@BUSYBOX@", command: [sleep, "600"], stop_grace_period: 0s}
          guest:
            image: "@BUSYBOX@"
            command: [sleep, "900"]
            stop_grace_period: 0s
            network_mode: service:owner
            volumes: [/own]
        "#,
    );
    sandbox.run("start").ok();
    shell(&sandbox, "guest-1", "echo kept >/own/x").ok();
    sandbox.edit("octo.yaml", "600", "601");
    sandbox.run("start").ok();
    let namespace = |name| shell(&sandbox, name, "readlink /proc/1/ns/net").ok().stdout;
    assert_eq!(namespace("guest-1"), namespace("owner-1"));
    shell(&sandbox, "guest-1", "cat /own/x").ok().stdout_has("kept");

    let owner = format!("{}-owner-1", sandbox.project());
    lab::docker(&["network", "disconnect", &format!("{}_default", sandbox.project()), &owner]).ok();
    lab::docker(&["pause", &owner]).ok();
    sandbox.run("start").ok();
    shell(&sandbox, "guest-1", "ping -c1 owner").ok();
    assert_eq!(containers(&sandbox), ["guest-1", "owner-1"]);
    eventually_eq("the owner runs", "running", || inspect(&sandbox, "owner-1")["State"]["Status"].clone());
}

#[test]
fn what_is_not_the_projects_is_required_and_left_alone() {
    let sandbox = Sandbox::new(Backend::Docker);
    let [outer, taken] = ["outer", "app-1"].map(|name| format!("{}-{name}", sandbox.project()));
    sandbox.stack(
        r#"
        octoctl: {network: "@PROJECT@-chosen", volume_path: volumes}
        services:
          app:
            image: "@BUSYBOX@"
            command: [sleep, "600"]
            stop_grace_period: 0s
            networks: [default, outer]
            volumes: [data:/data, outer:/outer]
        networks: {default: {internal: false}, outer: {external: true, name: "@PROJECT@-outer"}}
        volumes: {data: {}, outer: {external: true, name: "@PROJECT@-outer"}}
        "#,
    );
    sandbox.run("start").exits(1).stderr_has(&format!("docker volume create {outer}"));
    lab::docker(&["volume", "create", "--label", &format!("com.docker.compose.project={}", sandbox.project()), &outer])
        .ok();
    sandbox.run("start").exits(1).stderr_has(&format!("docker network create {outer}"));
    lab::docker(&["network", "create", &outer]).ok();
    lab::docker(&["create", "--name", &taken, &lab::busybox(), "true"]).ok();
    sandbox.run("start").exits(1).stderr_has("is taken");
    lab::docker(&["rm", &taken]).ok();

    sandbox.run("start").ok();
    shell(&sandbox, "app-1", "echo here >/data/x").ok();
    assert_eq!(sandbox.read("volumes/data/x"), "here\n");
    assert_eq!(inspect(&sandbox, "app-1")["HostConfig"]["NetworkMode"], format!("{}-chosen", sandbox.project()));

    sandbox.edit("octo.yaml", "internal: false", "internal: true");
    sandbox.run("start").exits(1).stderr_has("another `internal`").stderr_has("octoctl down");

    sandbox.run("down --volumes").ok();
    assert!(volume_exists(&outer) && !sandbox.path("volumes/data").exists());
    let networks =
        lab::docker(&["network", "ls", "--format", "{{.Name}}", "-f", &format!("name={}", sandbox.project())]);
    assert_eq!(networks.ok().lines(), [outer]);
}

#[test]
fn the_loop_undoes_docker_stop_pause_and_disconnect_and_hooks_run() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(
        r#"
        services:
          app:
            image: "@BUSYBOX@"
            command: [sh, -c, "trap 'exit 0' TERM; sleep 600 & wait"]
            stop_grace_period: 5s
            volumes: [./out:/out]
            post_start: [{command: [sh, -c, "echo $$WORD >>/out/hooks"], environment: {WORD: started}}]
            pre_stop: [{command: [sh, -c, "echo stopping >>/out/hooks"]}]
        "#,
    );
    let running = sandbox.spawn("reconcile");
    running.await_output("revision 1 is ready");
    let (name, network) = (format!("{}-app-1", sandbox.project()), format!("{}_default", sandbox.project()));
    let deeds: [&[&str]; 3] = [&["stop"], &["network", "disconnect", &network], &["pause"]];
    for (done, deed) in deeds.into_iter().enumerate() {
        lab::docker(&[deed, &[&name]].concat()).ok();
        eventually_eq("it is repaired", done + 1, || running.stderr().matches("app was repaired").count());
        shell(&sandbox, "app-1", "ping -c1 app").ok();
    }
    running.interrupt().stderr_has("it is stopped").stderr_has("disconnected").stderr_has("paused");
    assert!(sandbox.read("out/hooks").starts_with("started\nstarted\nstopping\nstarted\n"));
}

#[test]
fn a_container_that_was_created_but_never_started_is_started() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack("services: {app: {image: '@BUSYBOX@', command: [sleep, '3000'], stop_signal: SIGKILL}}");
    sandbox.run("start").ok();
    // What is left when octoctl is killed between the two requests.
    let (name, seen) = (sandbox.expand("@PROJECT@-app-1"), inspect(&sandbox, "app-1"));
    lab::docker(&["rm", "--force", &name]).ok();
    let labels = seen["Config"]["Labels"].as_object().unwrap().iter();
    let mut create = lab::docker_command();
    create.args(["create", "--name", &name, "--network", &sandbox.expand("@PROJECT@_default")]);
    create.args(labels.map(|(key, value)| format!("--label={key}={}", value.as_str().unwrap())));
    octo_tests::run(create.args([&lab::busybox(), "sleep", "3000"])).ok();

    sandbox.run("plan").ok().stdout_has("never started");
    sandbox.run("start").ok();
    assert_eq!(sandbox.status().service("app").ready, 1);
}

#[test]
fn a_mac_address_holds_on_a_second_network_on_containerd() {
    let sandbox = Sandbox::on_server();
    let stack = r#"
        services:
          app:
            image: "@BUSYBOX@"
            command: [sleep, "600"]
            stop_signal: SIGKILL
            networks: {first: {priority: 1}, second: {mac_address: "02:42:ac:11:65:44"}}
        networks: {first: {}, second: {}}
    "#;
    sandbox.stack(stack);
    sandbox.run("start").ok();
    super::shell(&sandbox, "app-1", "cat /sys/class/net/*/address").ok().stdout_has("02:42:ac:11:65:44");
    sandbox
        .docker(&["network", "disconnect", &sandbox.expand("@PROJECT@_second"), &sandbox.expand("@PROJECT@-app-1")])
        .ok();
    sandbox.run("start").ok();
    super::shell(&sandbox, "app-1", "cat /sys/class/net/*/address").ok().stdout_has("02:42:ac:11:65:44");

    let older = Sandbox::new(Backend::Docker);
    older.stack(stack);
    older.run("start").stderr_has("needs Docker's API 1.44");
    assert_eq!(older.containers(), [""; 0]);
}

#[test]
fn the_api_socket_is_the_one_on_the_engines_host_on_containerd() {
    // As with Docker Desktop, the path at which we reach this engine means nothing to it.
    let mut sandbox = Sandbox::on_server();
    sandbox.set_env("DOCKER_HOST", octo_tests::server::socket());
    sandbox.stack(&format!("services: {{app: {{image: '@BUSYBOX@', use_api_socket: true, {}}}}}", super::IDLE));
    sandbox.run("start").ok();
    super::shell(&sandbox, "app-1", "test -S /var/run/docker.sock").ok();
}

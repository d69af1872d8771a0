//! An engine at the other end of a TCP connection, which may be lost.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use octo_core::operator::OperatorFactory;
use octo_op_docker::Docker;
use octo_tests::{Backend, Relay, Running, Sandbox, eventually, eventually_eq, free_port, lab, run};

use super::{containers, inspect, shell};

/// Longer than `reconcile --watch` usually takes. If it takes longer still, the outcome must be the same.
const TO_NOTICE_AN_EDIT: Duration = Duration::from_secs(2);

fn bridge(client: &TcpStream) {
    let engine = &UnixStream::connect("/var/run/docker.sock").unwrap();
    let pump = |from: &mut dyn Read, to: &mut dyn Write| {
        let mut buffer = [0; 8192];
        while from.read(&mut buffer).is_ok_and(|count| count > 0 && to.write_all(&buffer[..count]).is_ok()) {}
    };
    let _ = client.set_nodelay(true);
    thread::scope(|scope| {
        scope.spawn(|| {
            pump(&mut &*client, &mut &*engine);
            let _ = engine.shutdown(Shutdown::Write);
        });
        pump(&mut &*engine, &mut &*client);
        let _ = client.shutdown(Shutdown::Write);
    });
}

/// Makes the sandbox reach the local engine through a relay on loopback.
pub fn over_tcp(sandbox: &mut Sandbox) -> Relay {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let relay = Relay::to(&listener.local_addr().unwrap().to_string());
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(thread::spawn(move || bridge(&client))))
    });
    sandbox.set_env("DOCKER_HOST", format!("tcp://{}", relay.address()));
    relay
}

#[test]
fn files_reach_a_remote_engine_for_any_user_and_under_any_mount() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let _relay = over_tcp(&mut sandbox);
    sandbox.write("key", "hunter2");
    sandbox.stack(
        r#"
        octoctl: {volume_path: volumes}
        x-base: &base
          image: "@BUSYBOX@"
          command: [sleep, "600"]
          stop_grace_period: 0s
          network_mode: none
          user: nobody
          secrets: [{source: key, mode: 0o400}]
          configs: [site, {source: site, target: /data/site, uid: "7", gid: "8"}]
        services:
          plain: *base
          sealed: {<<: *base, read_only: true}
          covered: {<<: *base, tmpfs: [/run], volumes: [data:/data]}
        secrets: {key: {file: key}}
        configs: {site: {content: hello}}
        volumes: {data: {}}
        "#,
    );
    sandbox.run("start").ok();
    for name in ["plain-1", "sealed-1", "covered-1"] {
        let script = "cat /run/secrets/key /site /data/site; echo; stat -c '%a %u:%g' /run/secrets/key /data/site";
        assert_eq!(shell(&sandbox, name, script).ok().lines(), ["hunter2hellohello", "400 65534:65534", "444 7:8"]);
        assert!(!inspect(&sandbox, name).to_string().contains("hunter2"));
    }
    assert_eq!(sandbox.read("volumes/data/site"), "");
    assert_eq!(sandbox.status().service("plain").instances[0].pid, None);

    sandbox.run("down").ok();
    let volumes = lab::docker(&["volume", "ls", "-q", "-f", &format!("name={}", sandbox.project())]);
    assert_eq!(volumes.ok().lines(), [format!("{}_data", sandbox.project())]);
}

#[test]
fn an_engine_that_is_down_is_named_and_one_lost_midway_leaves_work_that_the_next_start_finishes() {
    let (mut sandbox, port) = (Sandbox::new(Backend::Docker), free_port());
    sandbox.stack(&format!(
        r#"
        services:
          web:
            image: "@BUSYBOX@"
            command: [sh, -c, "until [ -e /gate/one ]; do sleep 0.1; done; httpd -f -p 80"]
            stop_grace_period: 0s
            ports: ["127.0.0.1:{port}:80"]
            volumes: ["@DIR@/gate:/gate", /own]
            octocompose: {{health: [{{tool: check-tcp, args: ["80"], interval: 200ms, failureThreshold: 1000}}]}}
        "#
    ));
    sandbox.write("gate/one", "");
    sandbox.set_env("DOCKER_HOST", format!("unix://{}", sandbox.path("none.sock").display()));
    sandbox.run("start").exits(1).stderr_has("can't reach the Docker engine").stderr_has("none.sock");

    let relay = over_tcp(&mut sandbox);
    sandbox.run("start").ok();
    shell(&sandbox, "web-1", "echo kept >/own/x").ok();
    sandbox.edit("octo.yaml", "/gate/one", "/gate/two");
    let update = sandbox.spawn("start --timeout 20s");
    let replicas = || containers(&sandbox).iter().filter(|name| name.ends_with("web-1")).count();
    eventually("the replacement exists", || replicas() == 2);
    relay.cut();
    update.wait().exits(1).stderr_has(&format!("can't reach the Docker engine at tcp://{}", relay.address()));
    sandbox.run("status").exits(1).stderr_has("can't reach the Docker engine");

    relay.mend();
    sandbox.write("gate/two", "");
    sandbox.run("start").ok();
    assert_eq!(containers(&sandbox), [&sandbox.expand("octocompose-agent-@PROJECT@"), "web-1"]);
    shell(&sandbox, "web-1", "cat /own/x /proc/1/cmdline").ok().stdout_has("kept");
    assert!(inspect(&sandbox, "web-1")["Config"]["Cmd"].to_string().contains("/gate/two"));
}

#[test]
fn the_loop_catches_up_with_what_happened_while_it_was_cut_off() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let relay = over_tcp(&mut sandbox);
    sandbox.stack(
        r#"
        services:
          edited: {image: "@BUSYBOX@", command: [sleep, "600"], stop_grace_period: 0s}
          removed: {image: "@BUSYBOX@", command: [sleep, "900"], stop_grace_period: 0s}
        "#,
    );
    let mut running = sandbox.spawn("reconcile --watch");
    running.await_output("revision 1 is ready");
    let remove = || lab::docker(&["rm", "--force", &format!("{}-removed-1", sandbox.project())]).ok();
    remove();
    running.await_output("removed was repaired");

    relay.cut();
    running.await_output("can't reach the Docker engine");
    remove();
    sandbox.edit("octo.yaml", "600", "601");
    thread::sleep(TO_NOTICE_AN_EDIT);
    relay.mend();
    running.await_output("revision 2 is ready");
    eventually_eq("each service has one container", ["edited-1", "removed-1"], || containers(&sandbox));
    assert_eq!(inspect(&sandbox, "edited-1")["Config"]["Cmd"][1], "601");
    assert!(!running.stderr().contains("taken down"), "{}", running.stderr());

    relay.cut();
    sandbox.edit("octo.yaml", "601", "602");
    thread::sleep(TO_NOTICE_AN_EDIT);
    let mut direct = sandbox.command();
    run(direct.env("DOCKER_HOST", lab::DOCKER_HOST).arg("down")).ok();
    relay.mend();
    running.await_output("the stack was taken down, so the edit waits");
    assert_eq!(containers(&sandbox), [""; 0]);
    assert!(!running.has_ended());
}

#[test]
fn an_edit_that_was_cut_off_does_not_undo_a_later_deploy() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let relay = over_tcp(&mut sandbox);
    let stack = "services: {web: {image: '@BUSYBOX@', command: [sleep, '${T:-600}'], stop_grace_period: 0s}}";
    sandbox.stack(stack);
    let running = sandbox.spawn("reconcile --watch");
    running.await_output("revision 1 is ready");
    relay.cut_at("/stop", 1);
    sandbox.edit("octo.yaml", "600", "601");
    eventually("the update is cut off", || relay.is_cut());
    let mut colleague = sandbox.command();
    run(colleague.env("DOCKER_HOST", lab::DOCKER_HOST).env("T", "602").arg("start")).ok();
    relay.mend();
    running.await_output("the edit is not applied again");
    assert_eq!(inspect(&sandbox, "web-1")["Config"]["Cmd"][1], "602");
}

#[test]
fn a_failed_update_that_is_cut_off_while_files_are_laid_loses_no_write_and_claims_no_way_back() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let relay = over_tcp(&mut sandbox);
    let script = "grep -q good /app/code || exit 1; exec 3>>/app/log; trap \"echo late >&3\" USR1; \
                  while :; do sleep 0.1; done";
    let rest = "stop_grace_period: 0s, volumes: ['./app:/app'], deploy: {update_config: {order: start-first}}";
    sandbox.stack(&format!("services: {{web: {{image: '@BUSYBOX@', command: [sh, -c, '{script}'], {rest}}}}}"));
    let write = |text: &str| {
        ["app/code", "app/log"].iter().for_each(|path| drop(sandbox.write(path, text)));
        run(sandbox.program("sh").args(["-c", "git init --quiet && git add app"])).ok();
    };
    write("good\n");
    sandbox.run("start").ok();
    let container = inspect(&sandbox, "web-1")["Id"].as_str().unwrap().to_owned();
    let inside = |line: &str| lab::docker(&["exec", &container, "sh", "-c", line]).ok().stdout.trim().to_owned();
    for nth in 1.. {
        write(&format!("bad {nth}\n"));
        relay.cut_at("archive?path=%2Fwindow&", nth);
        let mut update = sandbox.spawn("start");
        eventually("it is cut off, or has ended", || relay.is_cut() || update.has_ended());
        let was_cut = relay.is_cut();
        relay.mend();
        if update.wait().exits(1).lacks("had been changed").stderr.contains("rolled back") {
            assert_eq!(inside("cat /app/code"), "good", "cut at {nth}");
        }
        write("good\n");
        sandbox.run("start").ok().lacks("had been changed");
        inside("kill -USR1 1");
        eventually_eq(&format!("after cut {nth} it writes to that path"), "good\ngood\nlate", || {
            inside("cat /app/code /app/log")
        });
        inside("echo good >/app/log");
        if !was_cut {
            return assert!(nth > 4);
        }
    }
}

/// A stack whose service `web` has the tracked folder `app`, and copies `app/code` as it starts. Gives what fills that.
fn with_tracked_folder(sandbox: &Sandbox) -> impl Fn(&[(&str, &str)]) {
    let command = "command: [sh, -c, 'cp /app/code /loaded; exec sleep 600']";
    let rest = "stop_grace_period: 0s, volumes: ['./app:/app'], deploy: {update_config: {order: start-first}}";
    sandbox.stack(&format!("services: {{web: {{image: '@BUSYBOX@', {command}, {rest}}}}}"));
    |files| {
        let _ = std::fs::remove_dir_all(sandbox.path("app"));
        files.iter().for_each(|(name, text)| drop(sandbox.write(&format!("app/{name}"), text)));
        run(sandbox.program("sh").args(["-c", "git init --quiet && git add --all app"])).ok();
    }
}

fn in_web(sandbox: &Sandbox, line: &str) -> String {
    lab::docker(&["exec", &format!("{}-web-1", sandbox.project()), "sh", "-c", line]).ok().stdout
}

#[test]
fn going_back_restores_what_a_cut_update_has_removed_or_half_written() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let relay = over_tcp(&mut sandbox);
    let write = with_tracked_folder(&sandbox);
    let (first, second) = ("a".repeat(1 << 20), "b".repeat(1 << 20));
    write(&[("code", "good"), ("big", &first), ("only", "kept"), ("data.db", "seed")]);
    sandbox.run("start").ok();
    for (cut_at, nth, is_half_written) in [("remover/wait", 1, false), ("/archive?path=%2Fwindow&", 2, true)] {
        write(&[("code", "good"), ("big", &second), ("data.db", "other")]);
        relay.cut_at(cut_at, nth);
        let update = sandbox.spawn("start");
        eventually("it is cut off", || relay.is_cut());
        update.kill();
        relay.mend();
        if is_half_written {
            // As the engine leaves a file whose upload has ended early.
            in_web(&sandbox, "rm /app/big; printf b >/app/big");
        }
        sandbox.run("rollback").ok();
        assert_eq!(in_web(&sandbox, "wc -c </app/big; cat /app/only /app/data.db"), "1048576\nkeptseed", "{cut_at}");
    }
}

#[test]
fn a_replica_that_has_started_on_a_failed_updates_files_is_restarted() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    let _relay = over_tcp(&mut sandbox);
    let write = with_tracked_folder(&sandbox);
    write(&[("code", "good")]);
    sandbox.run("start").ok();
    let old = inspect(&sandbox, "web-1")["Id"].as_str().unwrap().to_owned();
    // The old version goes on with it, and the new one's check refuses it.
    write(&[("code", "good, but rejected")]);
    sandbox.edit(
        "octo.yaml",
        "stop_grace",
        "healthcheck: {test: [CMD, 'false'], interval: 1s, retries: 8}, stop_grace",
    );
    let update = sandbox.spawn("start");
    eventually("the files are laid", || lab::docker(&["exec", &old, "cat", "/app/code"]).stdout.contains("rejected"));
    lab::docker(&["restart", &old]).ok();
    update.wait().exits(1).stderr_has("rolled back");
    assert_eq!(in_web(&sandbox, "cat /loaded"), "good");
}

/// A script stands in for `ssh`, and runs the command on this host.
#[tokio::test]
async fn one_ssh_login_serves_many_requests_and_a_refusal_is_passed_on() {
    let mut sandbox = Sandbox::new(Backend::Docker);
    sandbox.set_env("DOCKER_HOST", "ssh://me@far:2222");
    sandbox.set_env("PATH", format!("{}:{}", sandbox.path("bin").display(), std::env::var("PATH").unwrap()));
    sandbox.stack("services: {app: {image: '@BUSYBOX@', command: [sleep, '600'], stop_grace_period: 0s}}");
    sandbox.script("bin/ssh", "echo 'me@far: Permission denied (publickey).' >&2; exit 255");
    sandbox
        .run("start")
        .exits(1)
        .stderr_has("ssh://me@far:2222: it refuses the login (me@far: Permission denied (publickey).)");

    let login = r#"until [ "$1" = -- ]; do shift; done; echo "$2" >>"@DIR@/logins"; shift 2"#;
    sandbox.script("bin/ssh", &format!("{login}; DOCKER_HOST={} exec \"$@\"", lab::DOCKER_HOST));
    let operator = Docker::new().open(&sandbox.context()).await.unwrap();
    for _ in 0..20 {
        assert_eq!(operator.observe().await.unwrap(), []);
    }
    let logins = sandbox.read("logins");
    assert!(logins.starts_with("ssh://me@far:2222\n") && logins.lines().count() < 10, "{logins}");

    sandbox.run("start").ok();
    let mut piped = sandbox.command();
    Running::with_input(piped.args(["exec", "-T", "app", "tr", "a-z", "A-Z"]), b"hello")
        .wait()
        .ok()
        .stdout_has("HELLO");
}

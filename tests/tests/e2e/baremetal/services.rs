//! What becomes of a service's processes and output.

use std::net::TcpListener;

use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, is_alive};

use super::{instance, processes};

#[test]
fn stop_returns_when_no_process_of_the_service_is_left() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script(
        "tree",
        r#"
        (trap '' TERM USR1; exec sleep 301) &
        # A daemon: another session, no parent, no environment and none of our descriptors.
        (setsid env -i sh -c "trap '' TERM USR1; exec sleep 301" >/dev/null 2>&1 &)
        setsid sh -c "trap 'echo asked >child; exit' USR1; sleep 301 & wait" &
        wait
        "#,
    );
    sandbox.stack(
        "
        services:
          tree: {command: [./tree], stop_signal: USR1, stop_grace_period: 3s}
          stubborn: {command: [sh, -c, \"trap '' TERM; exec sleep 302\"], stop_grace_period: 1h}
        ",
    );
    sandbox.run("start").ok();
    eventually_eq("all have set their traps", (3, 1), || {
        (processes(&sandbox, "sleep 301").len(), processes(&sandbox, "sleep 302").len())
    });
    sandbox.run("stop tree").ok();
    assert_eq!((processes(&sandbox, "sleep 301"), sandbox.read("child")), (vec![], "asked\n".into()));
    assert_eq!((&*instance(&sandbox, "tree").state, &*instance(&sandbox, "stubborn").state), ("stopped", "running"));
    sandbox.run("stop --force").ok();
    eventually_eq("nothing at all is left", vec![], || sandbox.processes());
}

#[test]
fn a_crash_is_recorded_at_once_and_what_it_leaves_is_ended_and_reaped() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("crash", "sleep 300 &\necho $! >>left\nuntil rm go 2>/dev/null; do sleep 0.05; done\nexit 7\n");
    sandbox.stack("services: {app: {command: [./crash], restart: on-failure, stop_grace_period: 1h}}");
    sandbox.run("start").ok();
    let before = instance(&sandbox, "app");
    sandbox.write("go", "");
    eventually_eq("it runs again", 2, || sandbox.read("left").lines().count());
    let after = instance(&sandbox, "app");
    assert_eq!((after.id, &*after.state, after.restarts, after.exit_code), (before.id, "running", 1, Some(7)));
    let left: u32 = sandbox.read("left").lines().next().unwrap().parse().unwrap();
    assert!(!is_alive(left));
    for pid in [left, before.pid.unwrap()] {
        eventually("no zombie stays", || !std::path::Path::new(&format!("/proc/{pid}")).exists());
    }
}

#[test]
fn always_never_gives_up_and_on_failure_keeps_its_limit() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("fail", "until [ -e go ]; do sleep 0.05; done\necho ran >>\"$1\"\nexit 1\n");
    sandbox.stack(
        "
        services:
          always: {command: [./fail, always], restart: always}
          limited: {command: [./fail, limited], restart: 'on-failure:3'}
          delayed: {command: [./fail, delayed], deploy: {restart_policy: {condition: any, delay: 1h}}}
        ",
    );
    sandbox.run("start").ok();
    sandbox.write("go", "");
    let runs = |name| sandbox.read(name).lines().count();
    eventually_eq("the limited one fails", "failed", || instance(&sandbox, "limited").state);
    eventually("the other goes on", || runs("always") >= 7);
    eventually_eq("it waits in between", "backoff", || instance(&sandbox, "always").state);
    eventually_eq("the delayed one waits", "backoff", || instance(&sandbox, "delayed").state);
    assert_eq!((runs("limited"), instance(&sandbox, "limited").restarts, runs("delayed")), (4, 3, 1));
    sandbox.run("stop").ok();
    assert_eq!(instance(&sandbox, "always").state, "stopped");
}

#[test]
fn awkward_output_is_stored_whole_and_in_order_across_rotation() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let script = r"
        seq 50000
        head -c 2000000 /dev/zero | tr '\0' x
        printf '\n\377\376 not text\n'
        echo reopened >/dev/stdout
        printf 'no newline'
    ";
    sandbox.script("talk", script);
    sandbox.stack(
        "
        services:
          all: {command: [./talk], octocompose: {job: changed}, logging: {options: {max-size: 100k, max-file: '100'}}}
          last: {command: [seq, '50000'], octocompose: {job: changed}, logging: {options: {max-size: 8k, max-file: '2'}}}
        ",
    );
    sandbox.run("start").ok();
    let (lines, numbers) = (sandbox.logs("all"), Vec::from_iter((1..=50_000).map(|number| number.to_string())));
    assert!(lines[..50_000] == numbers && lines[50_000] == "x".repeat(2_000_000));
    assert!(lines[50_001].ends_with(" not text"));
    assert_eq!(lines[50_002..], ["reopened", "no newline"]);
    assert_eq!(sandbox.run("logs --no-prefix --tail 2 all").ok().lines(), lines[50_002..]);
    let kept = sandbox.logs("last");
    assert!((1..3000).contains(&kept.len()) && numbers.ends_with(&kept), "{} lines", kept.len());
}

#[test]
fn a_stranger_on_the_port_fails_the_start() {
    let (sandbox, port) = (Sandbox::new(Backend::BareMetal), free_port().to_string());
    let _stranger = TcpListener::bind(format!("127.0.0.1:{port}")).unwrap();
    let stack = "
        services:
          web:
            command: ['@FIXTURE@', '{{.service.address}}', v1]
            ports: ['PORT:80']
            octocompose: {health: [{tool: check-tcp, args: ['{{.service.port}}']}]}
    ";
    sandbox.stack(&stack.replace("PORT", &port));
    sandbox.run("start").exits(1).stderr_has(&port).stderr_has("in use");
}

#[test]
fn a_service_gets_its_limits_and_folder_and_nothing_of_the_supervisors() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox
        .script("show", "echo \"$(ulimit -Sn) $(ulimit -Hn) $(umask) $(basename \"$PWD\")\"\nexec ls /proc/self/fd\n");
    sandbox.write("inner/file", "");
    sandbox.stack(
        "
        services:
          plain: {command: [./show], octocompose: {job: changed}}
          signals: {command: [grep, -E, '^Sig(Blk|Ign)', /proc/self/status], octocompose: {job: changed}}
          limited:
            command: ['@DIR@/show']
            working_dir: '@DIR@/inner'
            ulimits: {nofile: {soft: 77, hard: 99}}
            octocompose: {job: changed}
        ",
    );
    let start = "ulimit -Sn 200; ulimit -Hn 900; umask 027; trap '' HUP; exec \"$0\" start 7<octo.yaml";
    octo_tests::run(sandbox.program("sh").args(["-c", start]).arg(octo_tests::octoctl())).ok();
    assert_eq!(sandbox.logs("plain"), [&format!("200 900 0022 {}", sandbox.project()), "0", "1", "2", "3"]);
    assert_eq!(sandbox.logs("limited")[0], "77 99 0022 inner");
    assert_eq!(sandbox.logs("signals"), ["SigBlk:\t0000000000000000", "SigIgn:\t0000000000000000"]);
}

#[test]
fn what_a_process_cant_honour_is_reported_with_its_place() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    for (command, mode) in [("[sleep, '300']", "ro"), ("[sh, -c, 'echo >html/page']", "rw")] {
        sandbox
            .stack(&format!("services:\n  app:\n    command: {command}\n    volumes: ['./html:/srv/html:{mode}']\n"));
        sandbox.run("plan").ok().stderr_has("not at /srv/html").stderr_has("octo.yaml:4");
    }
    for (key, message) in [
        ("volumes: ['./html:/srv/html']", r#"pass `{{index .service.volumes "/srv/html"}}`"#),
        (
            "volumes: ['d:/d:ro']\n    user: root\n    environment: {D: '{{.service.volumes.d}}'}\nvolumes: {d: {}}",
            "read-only",
        ),
        ("volumes: ['./app:/srv/data']\n    environment: {HOST: app}", "/srv/data"),
        ("volumes: ['d:/d:ro']\n    environment: {D: '{{.service.volumes.d}}'}\nvolumes: {d: {}}", "read-only volume"),
        ("network_mode: none", "can't be cut off"),
        ("stop_signal: SIGTREM", "did you mean `SIGTERM`"),
        ("ulimits: {nofiles: 10}", "did you mean `nofile`"),
        ("logging: {options: {max-size: lots}}", "`lots` is not a size"),
        ("octocompose: {systemd: {unit: cron.service}}", "supervisor: systemd"),
    ] {
        sandbox.stack(&format!("services:\n  app:\n    command: [sleep, '300']\n    {key}\n"));
        sandbox.run("start").exits(2).stderr_has(message).stderr_has("octo.yaml:4");
    }
    assert_eq!(sandbox.processes(), []);
}

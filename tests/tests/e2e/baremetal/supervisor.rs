//! Faults of the supervisor and of its folder.

use std::fs;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, eventually_ok, is_alive, octoctl, run, spawn};

use super::{instance, processes, signal};

/// The keeper and the guardian, once there is exactly one of each.
fn supervisor(sandbox: &Sandbox) -> [u32; 2] {
    eventually_ok("there is one keeper and one guardian", || {
        let all = sandbox.processes();
        let named = |name: &str| {
            let has_name =
                |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim() == name);
            all.iter().map(|(pid, _)| *pid).filter(has_name).collect::<Vec<_>>()
        };
        match (&named("octo-keeper")[..], &named("octo-guardian")[..]) {
            ([keeper], [guardian]) if keeper != guardian => Ok([*keeper, *guardian]),
            _ => Err(format!("{all:?}")),
        }
    })
}

fn kill_and_await(pids: &[u32]) {
    pids.iter().for_each(|pid| signal(*pid, Signal::SIGSTOP));
    pids.iter().for_each(|pid| signal(*pid, Signal::SIGKILL));
    eventually("they are dead", || !pids.iter().copied().any(is_alive));
}

fn record(sandbox: &Sandbox, service: &str) -> PathBuf {
    let pattern = format!("*/keeper/units/{service}-*/record");
    run(sandbox.program("find").arg(sandbox.state_dir()).args(["-path", &pattern])).ok().stdout.trim().into()
}

#[test]
fn killing_keeper_or_guardian_costs_no_service_and_no_line() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let count =
        "n=0; until [ -e enough ]; do seq $((n+1)) $((n+50)); n=$((n+50)); sleep 0.01; done; echo $n >total; exit 9";
    sandbox.script("count", count);
    sandbox.stack("services: {count: {command: [./count]}, idle: {command: [sleep, '300'], restart: always}}");
    sandbox.run("start").ok();
    let pids = || (instance(&sandbox, "count").pid.unwrap(), instance(&sandbox, "idle").pid.unwrap());
    let before = pids();
    let follower = sandbox.spawn("logs --follow --no-prefix count");
    for round in 0..12 {
        kill_and_await(&[supervisor(&sandbox)[usize::from(round % 3 == 2)]]);
        assert_eq!(pids(), before);
    }

    // It ends between two keepers: the guardian has its status, and its last lines.
    kill_and_await(&[supervisor(&sandbox)[0]]);
    let [keeper, guardian] = supervisor(&sandbox);
    signal(guardian, Signal::SIGSTOP);
    kill_and_await(&[keeper]);
    sandbox.write("enough", "");
    eventually("the service ends", || !is_alive(before.0));
    signal(guardian, Signal::SIGCONT);
    eventually_eq("its status is known", Some(9), || instance(&sandbox, "count").exit_code);
    let total: u32 = sandbox.read("total").trim().parse().unwrap();
    let expected = Vec::from_iter((1..=total).map(|number| number.to_string()));
    assert!(sandbox.logs("count") == expected);
    eventually("the follower has every line once", || follower.stdout().lines().eq(&expected));

    // A service that is a stranger's child by now is still restarted.
    signal(before.1, Signal::SIGKILL);
    eventually_eq("it is restarted", (1, "running".to_owned()), || {
        let idle = instance(&sandbox, "idle");
        (idle.restarts, idle.state)
    });
    eventually_eq("it runs once", 1, || processes(&sandbox, "sleep 300").len());
}

#[test]
fn a_keeper_that_dies_during_a_start_leaves_no_duplicate() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.stack("services: {many: {command: [sleep, '300'], replicas: 60}}");
    let mut start = sandbox.spawn("start");
    for _ in 0..5 {
        kill_and_await(&[supervisor(&sandbox)[0]]);
        if start.has_ended() {
            break;
        }
    }
    start.wait().ok();
    let mut shown: Vec<_> = sandbox.status().service("many").instances.iter().map(|one| one.pid.unwrap()).collect();
    shown.sort_unstable();
    assert_eq!(shown.len(), 60);
    eventually_eq("exactly those run", shown, || processes(&sandbox, "sleep 300"));
}

#[test]
fn services_outlive_both_and_a_reused_pid_is_never_signalled() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("talk", "until [ -e go ]; do sleep 0.05; done; echo alone; touch said; exec sleep 300");
    sandbox.stack("services: {lives: {command: [./talk]}, dies: {command: [sleep, '301'], restart: always}}");
    sandbox.run("start").ok();
    let (lives, dies) = (instance(&sandbox, "lives").pid.unwrap(), instance(&sandbox, "dies").pid.unwrap());
    kill_and_await(&supervisor(&sandbox));
    kill_and_await(&[dies]);
    sandbox.write("go", "");
    eventually("it writes to nobody", || sandbox.path("said").exists());

    // A stranger gets the number, in a later tick and a session of its own, as a service would.
    std::thread::sleep(std::time::Duration::from_millis(20));
    let mut stranger = spawn(sandbox.program("sleep").arg("302"));
    let text = fs::read_to_string(record(&sandbox, "dies")).unwrap();
    let (status, recipe) = text.split_once('\n').unwrap();
    let reused = status.trim_end().replace(&format!("\"pid\":{dies},"), &format!("\"pid\":{},", stranger.pid()));
    assert_ne!(reused, status.trim_end());
    fs::write(record(&sandbox, "dies"), format!("{reused:0$}\n{recipe}", status.len())).unwrap();

    let dead = instance(&sandbox, "dies");
    assert_eq!((&*dead.state, dead.pid, instance(&sandbox, "lives").pid), ("stopped", None, Some(lives)));
    assert_eq!(processes(&sandbox, "--octo-keeper"), [0; 0], "looking starts nothing");
    sandbox.await_log("lives", "alone");
    sandbox.run("down").ok();
    assert!(!is_alive(lives) && !stranger.has_ended());
}

#[test]
fn a_damaged_record_loses_no_process() {
    for damage in [&b""[..], &[0xff; 2000]] {
        let sandbox = Sandbox::new(Backend::BareMetal);
        sandbox.stack("services: {app: {command: [sleep, '300']}, other: {command: [sleep, '301']}}");
        sandbox.run("start").ok();
        let (old, other) = (instance(&sandbox, "app").pid.unwrap(), instance(&sandbox, "other").pid);
        kill_and_await(&supervisor(&sandbox));
        fs::write(record(&sandbox, "app"), damage).unwrap();
        sandbox.run("start").ok();
        assert_eq!(processes(&sandbox, "sleep 300"), [instance(&sandbox, "app").pid.unwrap()]);
        assert!(!is_alive(old) && instance(&sandbox, "other").pid == other);
    }
}

#[test]
fn a_full_disk_blocks_no_service_and_stops_no_restart() {
    let sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.script("talk", "until [ -e full ]; do sleep 0.05; done; seq 1000000; echo done >>rounds; rm full; exit 1");
    sandbox.stack("services: {app: {command: [./talk], restart: always}}");
    let script = r#"
        set -e
        rounds() { until [ "$(cat rounds 2>/dev/null | wc -l)" = "$1" ]; do sleep 0.05; done; }
        mount -t tmpfs -o size=8m,X-mount.mkdir tmpfs "$OCTO_STATE_DIR"
        "$1" start
        cat /dev/zero >"$OCTO_STATE_DIR/filler" || true
        touch full && rounds 1
        until "$1" status --json | grep -q '"restarts": *1'; do sleep 0.05; done
        rm "$OCTO_STATE_DIR/filler"
        touch full && rounds 2
        "$1" stop
        "$1" logs --no-prefix app | sed -n '1p;$p'
    "#;
    let mut isolated = sandbox.program("unshare");
    isolated.args(["--map-root-user", "--mount"]).arg(sandbox.script("scene", script)).arg(octoctl());
    run(&mut isolated).ok().stdout_has("[octocompose: 6888896 bytes of output could not be stored]\n1000000\n");
}

#[test]
fn another_pid_namespace_works_through_the_socket() {
    let mut sandbox = Sandbox::new(Backend::BareMetal);
    sandbox.set_env("OCTO_STATE_DIR", sandbox.state_dir().join("longer than a socket's path ".repeat(5)));
    sandbox.stack("services: {app: {command: [sleep, '300'], environment: {WORD: inside}}}");
    sandbox.run("start").ok();
    let before = instance(&sandbox, "app").pid.unwrap();
    let sidecar = |args: &[&str]| {
        let mut isolated = sandbox.program("unshare");
        run(isolated.args(["--map-current-user", "--pid", "--mount-proc", "--fork"]).arg(octoctl()).args(args)).ok()
    };
    assert_eq!(sidecar(&["status", "--json"]).json()["services"][0]["state"], "running");
    sidecar(&["exec", "app", "printenv", "WORD"]).stdout_has("inside");
    sidecar(&["restart", "app"]);
    let after = instance(&sandbox, "app").pid.unwrap();
    assert!(after != before && is_alive(after) && !is_alive(before));
}

//! How a process is stopped, and what it may use.

use nix::unistd::geteuid;
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, is_alive};

use super::Processes;

on_both_supervisors!(the_stop_signal_reaches_the_rest_once_the_main_process_has_ended, what_ignores_it_is_killed);

fn the_stop_signal_reaches_the_rest_once_the_main_process_has_ended(stack: Processes) {
    stack.script("helper", "trap 'echo helper >>order; exit' TERM; touch up; while :; do sleep 0.05; done");
    // Its job in hand lasts until the main process has got the signal, and a while longer.
    let main =
        "./helper & trap 'touch told' TERM; until test -e told; do sleep 0.05; done; sleep 0.3; echo main $? >>order";
    stack.script("main", main);
    stack.stack("services: {worker: {command: [./main], stop_grace_period: 1m}}");
    stack.run("start").ok();
    eventually("the helper is up", || stack.path("up").exists());
    stack.run("stop").ok();
    assert_eq!(stack.read("order"), "main 0\nhelper\n");
    assert_eq!(stack.status().service("worker").state, "stopped");
}

fn what_ignores_it_is_killed(stack: Processes) {
    for main in ["wait", "trap '' TERM; wait"] {
        stack.script("main", &format!("sh -c 'trap \"\" TERM; echo $$ >pid; exec sleep 300' & {main}"));
        stack.stack("services: {worker: {command: [./main], stop_grace_period: 500ms}}");
        stack.run("start").ok();
        eventually("the child is up", || stack.read("pid").ends_with('\n'));
        stack.run("stop").ok();
        assert!(!is_alive(stack.read("pid").trim().parse().unwrap()));
        assert_eq!(stack.status().service("worker").state, "stopped");
        std::fs::remove_file(stack.path("pid")).unwrap();
    }
}

#[test]
fn limits_hold_where_a_cgroup_can_be_had_and_are_a_warning_elsewhere() {
    let stack = Processes::builtin();
    stack.stack("services: {app: {command: [sleep, '300'], mem_limit: 32m, cpus: 0.25}}");
    let started = stack.run("start").ok();
    if started.stderr.contains("can make no cgroup") {
        return assert!(!geteuid().is_root() || std::fs::metadata("/.dockerenv").is_ok(), "{}", started.stderr);
    }
    // `tail` holds a whole line in memory.
    let hold = |bytes: &str| {
        stack.run_args(&["exec", "app", "sh", "-c", &format!("head -c {bytes} /dev/zero | tail -n 1 >/dev/null")])
    };
    hold("4M").ok();
    let pid = stack.status().service("app").instances[0].pid.unwrap();
    let listing = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let groups = listing.lines().filter(|line| line.contains("/octo-app-")).map(|line| {
        let (controllers, path) = line.split_once(':').unwrap().1.split_once(':').unwrap();
        format!("/sys/fs/cgroup/{controllers}{path}")
    });
    let groups = Vec::from_iter(groups);
    let setting = |files: [&str; 2]| {
        let paths = groups.iter().flat_map(|group| files.map(|file| format!("{group}/{file}")));
        paths.filter_map(|path| std::fs::read_to_string(path).ok()).collect::<String>()
    };
    assert_eq!(setting(["memory.limit_in_bytes", "memory.max"]), "33554432\n");
    assert!(setting(["cpu.cfs_quota_us", "cpu.max"]).starts_with("25000"));
    // With swap it would only be slow.
    if std::fs::read_to_string("/proc/swaps").unwrap().lines().count() == 1 {
        hold("128M").exits(137);
        stack.edit("octo.yaml", "[sleep, '300']", "[tail, /dev/zero]");
        stack.run("start").exits(1).says("limit on memory");
    }
    stack.run("down").ok();
    eventually_eq("its groups are gone", 0, || groups.iter().filter(|it| std::fs::exists(it).unwrap()).count());
}

on_both_supervisors!(a_start_finishes_a_stop_that_was_cut_short);

fn a_start_finishes_a_stop_that_was_cut_short(stack: Processes) {
    stack.stack(&slow_to_stop());
    start_during_a_stop(&stack);
}

#[test]
fn docker_finishes_a_stop_that_was_cut_short_too() {
    let sandbox = Sandbox::new(Backend::Docker);
    sandbox.stack(&slow_to_stop());
    start_during_a_stop(&sandbox);
}

fn slow_to_stop() -> String {
    let script = "trap 'echo told; sleep 3; exit' TERM; echo up; while :; do sleep 0.1; done";
    format!("services: {{web: {{image: '@BUSYBOX@', command: {}, restart: always}}}}", crate::everywhere::sh(script))
}

fn start_during_a_stop(sandbox: &Sandbox) {
    let started = || sandbox.status().json["services"][0]["instances"][0]["started"].clone();
    sandbox.run("start").ok();
    sandbox.await_log("web", "up");
    let before = started();
    let stop = sandbox.spawn("stop");
    sandbox.await_log("web", "told");
    stop.kill();
    sandbox.run("start").ok().lacks("up to date");
    assert_ne!(started(), before);
    assert_eq!(sandbox.status().service("web").state, "running");
}

//! 100 flapping services under `reconcile`: leaks, strays, lost lines and doubled events.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use octo_tests::{Backend, Sandbox, eventually, eventually_eq};

use crate::measure::*;
use crate::reconcile::events;

pub fn run() {
    let length = Duration::from_secs(600);
    let sandbox = Sandbox::new(Backend::BareMetal);
    let stack = services(100, |n| {
        let script = format!("echo up; sleep {}; test -e flap && exit 1; exec sleep 3600", 11 + n % 7);
        let check = "healthcheck: {test: [CMD, 'true'], interval: 5s, timeout: 1m}";
        format!("command: [sh, -c, '{script}'], restart: always, {check}")
    });
    sandbox.stack(&stack);
    sandbox.write("flap", "");
    sandbox.run("start").ok();
    let running = sandbox.spawn("reconcile");
    for part in 1..=5 {
        sleep(length / 5);
        let ours = our_processes(&sandbox);
        let files = ours.iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd"))).flatten().count();
        let text = format!("{} processes, {:.1} MB, {files} open files", ours.len(), megabytes(ours.clone()));
        state(&format!("100 flapping services after {:?}", length * part / 5), &text, None);
    }
    std::fs::remove_file(sandbox.path("flap")).unwrap();
    let sleepers = || sandbox.processes().iter().filter(|(_, line)| line.trim_end() == "sleep 3600").count();
    eventually_eq("each service runs once", 100, sleepers);
    eventually("all are healthy", || sandbox.status().services.iter().all(|service| service.health == "healthy"));
    let restarts: u64 = sandbox.status().services.iter().map(|service| service.instances[0].restarts).sum();
    let events = events(&sandbox);
    let count = |kind: &str| events.iter().filter(|event| event["event"] == kind).count();
    let kinds: BTreeSet<&str> = events.iter().filter_map(|event| event["event"].as_str()).collect();
    let counts: Vec<String> = kinds.into_iter().map(|kind| format!("{} {kind}", count(kind))).collect();
    let lines = sandbox.run("logs").ok().lines().len();
    let text = format!("{restarts} restarts, {lines} log lines; events that are kept: {}", counts.join(", "));
    state("100 flapping services, in all", &text, None);
    assert_eq!(lines as u64, restarts + 100, "each run logs one line");
    assert!(count("crashed") as u64 <= restarts && count("drifted") == 0);
    running.interrupt();
    sandbox.run("down").ok();
    eventually_eq("no process is left", [], || sandbox.processes());
}

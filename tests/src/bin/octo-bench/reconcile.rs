//! The cost of an idle control loop, and the time to a repair.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_core::Timestamp;
use octo_tests::{Backend, Sandbox, lab};

use crate::measure::*;

pub fn events(sandbox: &Sandbox) -> Vec<serde_json::Value> {
    sandbox.run("events --json").ok().lines().iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn run() {
    [Backend::BareMetal, Backend::Docker, Backend::Kubernetes].into_iter().for_each(on);
}

fn on(backend: Backend) {
    let (count, operator) = (100, backend.operator());
    let sandbox = Sandbox::new(backend);
    sandbox.stack(&services(count, |_| "image: '@BUSYBOX@', command: [sleep, '3600'], stop_grace_period: 1s".into()));
    sandbox.run("start").ok();
    let running = sandbox.spawn("reconcile --watch");
    sleep(Duration::from_secs(10));
    let changed = || {
        let mut find = Command::new("find");
        octo_tests::run(find.arg(sandbox.state_dir()).args(["-printf", "%p %C@\n"])).ok().stdout
    };
    let (files, used, idle) = (changed(), cpu_time(running.pid()), Duration::from_secs(30));
    sleep(idle);
    let share = 100.0 * cpu_time(running.pid()).saturating_sub(used).as_secs_f64() / idle.as_secs_f64();
    let wrote = files != changed();
    let idling = format!("{share:.2}% of a core, {}", if wrote { "writes" } else { "no writes" });
    state(
        &format!("`reconcile` idle over {count} services, {operator}"),
        &idling,
        Some(("1%, no writes", share < 1.0 && !wrote)),
    );

    let delays = (0..5).map(|n| {
        let (name, status) = (format!("s{n}"), sandbox.status());
        let instance = &status.service(&name).instances[0];
        match backend {
            Backend::BareMetal => kill(Pid::from_raw(instance.pid.unwrap() as i32), Signal::SIGKILL).unwrap(),
            Backend::Docker => drop(lab::docker(&["rm", "--force", &instance.id]).ok()),
            Backend::Kubernetes => drop(sandbox.kubectl(&["delete", "deployment", &name, "--wait=false"]).ok()),
        }
        let destroyed = Timestamp::now();
        running.await_output(&format!("{name} was repaired"));
        let events = events(&sandbox);
        ["drifted", "repaired"].map(|kind| {
            let event = events.iter().find(|event| event["event"] == kind && event["service"] == name.as_str());
            let time: Timestamp = event.unwrap()["time"].as_str().unwrap().parse().unwrap();
            Duration::try_from(time.duration_since(destroyed)).unwrap_or_default()
        })
    });
    let (begun, ready): (Vec<_>, Vec<_>) = delays.map(|[begun, ready]| (begun, ready)).unzip();
    let (begun, ready) = (median(begun), median(ready));
    let text = format!("begun after {}, ready after {}", shown(begun), shown(ready));
    state(&format!("repair of a destroyed unit, {operator}"), &text, Some(("begun in 1 s", begun.as_secs() < 1)));
    running.interrupt();
    if backend == Backend::Kubernetes {
        crate::helm::await_removal(sandbox);
    }
}

//! Measures what goes on between commands, with the `octoctl` that was built beside it.
//!
//! | command | what it measures |
//! |---|---|
//! | `front` | the front's latency beside HAProxy's in TCP mode, and beside no proxy |
//! | `reconcile [baremetal\|docker\|kubernetes] [SERVICES]` | the time to a repair, and the cost of an idle loop |
//! | `soak [SECONDS]` | 100 flapping services under `reconcile`: leaks, strays and doubled events |

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_core::Timestamp;
use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, lab, spawn};

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let number = |at: usize, default| args.get(at).map_or(default, |text: &String| text.parse().expect("a number"));
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["front"] => front(),
        ["echo", port] => echo(port),
        ["reconcile"] | ["reconcile", "baremetal", ..] => reconcile(Backend::BareMetal, number(2, 100)),
        ["reconcile", "docker", ..] => reconcile(Backend::Docker, number(2, 100)),
        ["reconcile", "kubernetes", ..] => reconcile(Backend::Kubernetes, number(2, 100)),
        ["soak", ..] => soak(Duration::from_secs(number(1, 600))),
        _ => {
            eprintln!("usage: octo-bench-agent front | reconcile [BACKEND] [SERVICES] | soak [SECONDS]");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

/// The service behind both proxies.
fn echo(port: &str) {
    for stream in TcpListener::bind(format!("127.0.0.1:{port}")).unwrap().incoming().flatten() {
        stream.set_nodelay(true).unwrap();
        std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn front() {
    let (sandbox, ports) = (Sandbox::new(Backend::BareMetal), [(); 3].map(|()| free_port()));
    let ([direct, haproxy, front], me) = (ports, std::env::current_exe().unwrap());
    let service = |port| {
        let check = "octocompose: {health: [{tool: check-tcp, args: ['{{.service.port}}']}]}";
        format!("command: [{me:?}, echo, '{{{{.service.port}}}}'], expose: [{port}], {check}")
    };
    let overlap = "deploy: {update_config: {order: start-first}}";
    sandbox.stack(&format!("services: {{plain: {{{}}}, fronted: {{{}, {overlap}}}}}", service(direct), service(front)));
    sandbox.run("start").ok();
    let defaults = "defaults\n mode tcp\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n";
    let proxy = format!("{defaults}listen echo\n bind 127.0.0.1:{haproxy}\n server one 127.0.0.1:{direct}\n");
    let _haproxy = spawn(Command::new("haproxy").args(["-db", "-f"]).arg(sandbox.write("haproxy.cfg", &proxy)));
    eventually("HAProxy listens", || TcpStream::connect(("127.0.0.1", haproxy)).is_ok());

    let connect = |port| TcpStream::connect(("127.0.0.1", port)).inspect(|it| it.set_nodelay(true).unwrap()).unwrap();
    let exchange = |mut stream: &TcpStream| stream.write_all(&[7; 256]).and_then(|()| stream.read_exact(&mut [0; 256]));
    let kept = ports.map(connect);
    for (what, reconnect, batch) in [("round trip", false, 500), ("connect and round trip", true, 50)] {
        let mut times = [vec![], vec![], vec![]];
        // In turns, so that the machine's other load falls on all three alike.
        for at in (0..3).cycle().take(120).flat_map(|at| std::iter::repeat_n(at, batch)) {
            let began = Instant::now();
            let fresh = reconnect.then(|| connect(ports[at]));
            exchange(fresh.as_ref().unwrap_or(&kept[at])).unwrap();
            times[at].push(began.elapsed());
        }
        let [direct, haproxy, front] = times.map(median);
        let ratio = front.as_secs_f64() / haproxy.as_secs_f64();
        println!(
            "{what}: direct {direct:.1?}, HAProxy {haproxy:.1?}, front {front:.1?}: {ratio:.2} times (target 1.2)"
        );
    }
}

fn services(count: u64, keys: impl Fn(u64) -> String) -> String {
    (0..count).fold("services:\n".to_owned(), |text, n| text + &format!("  s{n}: {{{}}}\n", keys(n)))
}

/// The number after `key` in a file of `/proc/PID`.
fn figure(pid: u32, file: &str, key: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    text.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn cpu_time(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let nanos = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(nanos.map(|text| text.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}

fn events(sandbox: &Sandbox) -> Vec<serde_json::Value> {
    sandbox.run("events --json").ok().lines().iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn reconcile(backend: Backend, count: u64) {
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
    println!("idle over {count} services: {share:.2}% of a core (target 1), files written: {}", files != changed());

    let delays = (0..count.min(5)).map(|n| {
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
    let (begun, ready) = delays.map(|[begun, ready]| (begun, ready)).unzip();
    println!(
        "a destroyed unit: repair begins after {:.0?} (target 1s), ready after {:.0?}",
        median(begun),
        median(ready)
    );
}

fn soak(length: Duration) {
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
    let ours = || sandbox.processes().into_iter().filter(|(_, line)| line.contains("octoctl")).map(|(pid, _)| pid);
    for part in 1..=5 {
        sleep(length / 5);
        let memory: u64 = ours().map(|pid| figure(pid, "smaps_rollup", "\nPss:")).sum();
        let files: usize = ours().map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()).sum();
        println!(
            "after {:?}: {} processes of ours, {memory} kB, {files} open files",
            length * part / 5,
            ours().count()
        );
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
    println!("{restarts} restarts, {lines} log lines; events that the journal still holds: {}", counts.join(", "));
    assert_eq!(lines as u64, restarts + 100, "each run logs one line");
    assert!(count("crashed") as u64 <= restarts && count("drifted") == 0);
    running.interrupt();
    sandbox.run("down").ok();
    eventually_eq("no process is left", [], || sandbox.processes());
}

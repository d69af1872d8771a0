//! The front under HTTP load, beside HAProxy in HTTP mode. Each has one thread, and adds `X-Forwarded-For`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use octo_tests::{Backend, Running, Sandbox, Traffic, eventually, free_port, http, lab, spawn, webserver};

use crate::measure::*;

const IDLE_CONNECTIONS: usize = 10_000;
const CHECK: &str = "octocompose: {health: [{tool: check-tcp, args: ['{{.service.port}}'], interval: 10m}]}";

/// Writes a stack whose `web` is published at `port`, behind a front.
fn stack(sandbox: &Sandbox, port: u16, version: &str, replicas: usize) {
    let image = if sandbox.backend() == Backend::Docker { lab::web_image() } else { "-".into() };
    sandbox.stack(&format!(
        "services: {{web: {{image: '{image}', command: [{:?}, '{{{{.service.address}}}}', {version}], {CHECK}, \
         ports: ['127.0.0.1:{port}:8000'], deploy: {{replicas: {replicas}, update_config: {{order: start-first}}}}}}}}",
        webserver()
    ));
}

fn front_of(sandbox: &Sandbox) -> u32 {
    sandbox.processes().into_iter().find(|(_, line)| line.contains(" --octo-front ")).unwrap().0
}

/// HAProxy at `port`, and a server of its own behind it.
fn haproxy(sandbox: &Sandbox, port: u16) -> [Running; 2] {
    let address = format!("127.0.0.1:{}", free_port());
    let server = spawn(Command::new(webserver()).args([&address, "v1"]));
    http::await_body(&address, "/", "v1");
    let settings = format!(
        "global\n nbthread 1\n no strict-limits\n maxconn {}\ndefaults\n mode http\n option forwardfor\n timeout connect 5s\n \
         timeout client 10m\n timeout server 1m\nlisten web\n bind 127.0.0.1:{port}\n server one {address}\n",
        IDLE_CONNECTIONS + 100
    );
    let proxy = spawn(Command::new("haproxy").args(["-db", "-f"]).arg(sandbox.write("haproxy.cfg", &settings)));
    eventually("HAProxy listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    [proxy, server]
}

/// The time that wrk's mean rate leaves for one request, and its 99th percentile.
fn wrk(sandbox: &Sandbox, port: u16) -> [Duration; 2] {
    let report = r#"done = function(all, latency)
        print("\n" .. all.requests, all.duration, latency:percentile(99), all.errors.status + all.errors.read)
    end"#;
    let mut wrk = Command::new("wrk");
    wrk.args(["-t1", "-c32", "-d2s", "-s"]).arg(sandbox.write("report.lua", report));
    let printed = octo_tests::run(wrk.arg(format!("http://127.0.0.1:{port}/"))).ok().lines().pop().unwrap();
    let figures: Vec<u64> = printed.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let [requests, micros, percentile, 0] = figures[..] else { panic!("requests failed: {printed}") };
    [Duration::from_nanos(micros * 1000 / requests), Duration::from_micros(percentile)]
}

/// The memory of the process `pid` while it holds connections that have each had one answer.
fn idle_memory(pid: u32, port: u16) -> f64 {
    let connect = |_| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: web\r\n\r\n").unwrap();
        let mut start = [0; 512];
        let length = stream.read(&mut start).unwrap();
        assert!(start[..length].starts_with(b"HTTP/1.1 200"));
        stream
    };
    let _open: Vec<TcpStream> = (0..IDLE_CONNECTIONS).map(connect).collect();
    std::thread::sleep(Duration::from_secs(3));
    figure(pid, "status", "\nVmRSS:") as f64 / 1024.0
}

pub fn run() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let sandbox = Sandbox::new(Backend::BareMetal);
    let [ours, theirs] = [free_port(), free_port()];
    stack(&sandbox, ours, "v1", 1);
    sandbox.run("start").ok();
    let [proxy, _server] = haproxy(&sandbox, theirs);

    let [each, percentile, their_each, their_percentile] = medians(9, || {
        let [[each, percentile], [their_each, their_percentile]] = [ours, theirs].map(|port| wrk(&sandbox, port));
        [each, percentile, their_each, their_percentile]
    });
    let rate = |each: Duration| each.as_secs_f64().recip();
    compare_rates("the front: HTTP requests a second", rate(each), ("HAProxy", rate(their_each)), 0.9);
    compare("the front: 99th percentile", percentile, ("HAProxy", their_percentile), Some(1.2));

    let memory = idle_memory(front_of(&sandbox), ours);
    let their_memory = idle_memory(proxy.pid(), theirs);
    let what = "the front: memory with 10,000 idle connections";
    ratio(what, &format!("{memory:.1} MB"), &format!("HAProxy {their_memory:.1} MB"), memory / their_memory, Some(1.0));
}

/// An update under kept-alive load, beside an idle one.
pub fn updates() {
    for (backend, place) in [(Backend::BareMetal, "processes"), (Backend::Docker, "Docker")] {
        let sandbox = Sandbox::new(backend);
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let mut version = 0;
        let mut update = || {
            version += 1;
            stack(&sandbox, port, &format!("v{version}"), 1);
            time_ours(&sandbox, "start")
        };
        update();
        let [idle, loaded] = medians(9, || {
            let idle = update();
            let traffic = Traffic::on(&address, &address);
            let loaded = update();
            traffic.finish().assert_none_lost();
            [idle, loaded]
        });
        compare(&format!("an update under kept-alive load, {place}"), loaded, ("idle", idle), Some(1.5));
    }
}

/// The CPU time of the front and the agent for each replica, at two counts.
pub fn replicas() {
    let cost = |count: usize| {
        let sandbox = Sandbox::new(Backend::BareMetal);
        stack(&sandbox, free_port(), "v1", count);
        sandbox.run("start").ok();
        sandbox.run("start").ok();
        let is_helper = |line: &str| line.contains(" --octo-front ") || line.contains(" agent ");
        let helpers = sandbox.processes().into_iter().filter(|(_, line)| is_helper(line));
        helpers.map(|(pid, _)| cpu_time(pid)).sum::<Duration>() / count as u32
    };
    let [few, many] = medians(3, || [cost(50), cost(400)]);
    compare("the front and the agent: CPU for each of 400 replicas", many, ("of 50", few), Some(1.5));
}

//! The front's latency, beside HAProxy's in TCP mode and beside no proxy.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Instant;

use octo_tests::{Backend, Sandbox, eventually, free_port, spawn};

use crate::measure::*;

/// The service behind both proxies.
pub fn echo(port: &str) {
    for stream in TcpListener::bind(format!("127.0.0.1:{port}")).unwrap().incoming().flatten() {
        stream.set_nodelay(true).unwrap();
        std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
    }
}

pub fn run() {
    let (sandbox, ports) = (Sandbox::new(Backend::BareMetal), [(); 3].map(|()| free_port()));
    let ([direct, haproxy, front], me) = (ports, std::env::current_exe().unwrap());
    let service = |port| {
        let check = "octocompose: {health: [{tool: check-tcp, args: ['{{.service.port}}']}]}";
        format!("command: [{me:?}, --echo, '{{{{.service.port}}}}'], expose: [{port}], {check}")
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
        compare(&format!("the front: {what}"), front, ("HAProxy", haproxy), Some(1.2));
        compare(&format!("the front: {what}"), front, ("no proxy", direct), None);
    }
}

//! The proxy in front of replicas that share a port.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use octo_tests::{Backend, Sandbox, eventually, eventually_eq, free_port, http};

use super::{agents, await_event, kill_process, web};

on_this_host!(the_front_follows_health_and_scale, the_front_drains_and_outlives_its_agent);

/// The processes that answer twelve requests; none if one of them fails.
fn answering(address: &str) -> BTreeSet<String> {
    let answers = (0..12).map(|_| http::get(address, "/").ok().filter(|it| it.status == 200).map(|it| it.text()));
    answers.collect::<Option<_>>().unwrap_or_default()
}

fn the_front_follows_health_and_scale(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let address = format!("127.0.0.1:{port}");
    web(&sandbox, port, &["restart: always"]);
    sandbox.run("start").ok();
    assert_eq!(answering(&address).len(), 1);
    sandbox.run("scale web=3").ok();
    assert_eq!(answering(&address).len(), 3);

    let crashed = http::get(&address, "/exit/1").unwrap().text();
    await_event(&sandbox, "restarted web", 1);
    eventually_eq("the restarted replica is back", 3, || answering(&address).len());
    assert!(!answering(&address).contains(&crashed));

    http::get(&address, "/sick").unwrap();
    await_event(&sandbox, "unhealthy web", 1);
    eventually_eq("the unhealthy replica is passed over", 2, || answering(&address).len());

    sandbox.run("restart web").ok();
    assert_eq!(answering(&address).len(), 3);
    sandbox.run("scale web=1").ok();
    assert_eq!(answering(&address).len(), 1);
    sandbox.run("scale web=2").ok();
    sandbox.run("stop").ok();
    assert!(TcpStream::connect(&address).is_err(), "a stopped service holds no port");
    sandbox.run("start").ok();
    assert_eq!(answering(&address).len(), 2);
    sandbox.run("down").ok();
    assert!(TcpStream::connect(&address).is_err());
    eventually_eq("no process is left", [], || sandbox.processes());
}

fn the_front_drains_and_outlives_its_agent(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let address = format!("127.0.0.1:{port}");
    web(&sandbox, port, &["deploy: {update_config: {order: start-first}}"]);
    let stranger = TcpListener::bind(&address).unwrap();
    sandbox.run("start").exits(1).says(&port.to_string());
    drop(stranger);
    sandbox.run("start").ok();

    let before = answering(&address);
    let [agent] = agents(&sandbox)[..] else { panic!("{:?}", sandbox.processes()) };
    kill_process(agent);
    eventually_eq("its successor holds the port", before, || answering(&address));

    // Half a request keeps the old version at work. The front has taken it once a later one is answered.
    let (mut open, mut answer) = (TcpStream::connect(&address).unwrap(), String::new());
    open.write_all(b"GET / HTTP/1.0\r\n").unwrap();
    http::await_body(&address, "/", "v1");
    sandbox.edit("octo.yaml", "v1", "v2");
    let mut update = sandbox.spawn("start");
    eventually("only the new version gets connections", || {
        let answers = answering(&address);
        assert!(!answers.is_empty(), "a request was lost");
        answers.iter().all(|answer| answer.starts_with("v2"))
    });
    assert!(!update.has_ended());
    open.write_all(b"\r\n").unwrap();
    open.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("200 OK") && answer.contains("v1 "), "{answer}");
    drop(open);
    update.wait().ok();
    assert_eq!(sandbox.status().ids("web").len(), 1);
}

//! The proxy in front of replicas that share a port.

use std::collections::BTreeSet;
use std::net::{TcpListener, TcpStream};

use octo_tests::{Backend, Sandbox, eventually_eq, free_port, http, on_this_host};

use super::{await_event, web};

on_this_host!(the_front_follows_health_and_scale, a_port_that_a_stranger_holds_is_refused);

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

fn a_port_that_a_stranger_holds_is_refused(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let address = format!("127.0.0.1:{port}");
    web(&sandbox, port, &["deploy: {update_config: {order: start-first}}"]);
    let stranger = TcpListener::bind(&address).unwrap();
    sandbox.run("start").exits(1).says(&port.to_string());
    drop(stranger);
    sandbox.run("start").ok();
    assert_eq!(answering(&address).len(), 1);
}

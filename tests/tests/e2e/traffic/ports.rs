//! Addresses and protocols.

use std::net::UdpSocket;
use std::time::Duration;

use octo_tests::{Backend, OUTER_ADDRESS, eventually_ok, http, in_own_network, on_this_host};

use super::{Site, version_at};

on_this_host!(udp_is_served_beside_tcp);

fn udp_is_served_beside_tcp(backend: Backend) {
    let mut site = Site::on(backend);
    site.set(&format!("ports: ['{0}:8000', '{0}:8000/udp']", site.address()));
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    for version in ["v1", "v2"] {
        site.deploy(version).ok();
        let mut answer = [0; 2];
        eventually_ok("it answers", || client.send_to(b"?", site.address()).and_then(|_| client.recv(&mut answer)));
        assert_eq!(answer, version.as_bytes());
        assert_eq!(version_at(&site.address()), version);
    }
    site.sandbox.run("port web 8000/udp").ok().stdout_has(&site.address());
}

#[test]
fn a_port_with_no_address_is_open_on_ipv6_too_and_names_each_client() {
    let Some(sandbox) = in_own_network() else { return };
    let mut site = Site::new(sandbox);
    site.set("ports: ['8080:8000', '8080:8000/udp']");
    site.deploy("v1").ok();
    // Such a client takes an answer only from the address that it wrote to.
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.connect("127.0.0.9:8080").unwrap();
    client.set_read_timeout(Some(octo_tests::PATIENCE)).unwrap();
    assert_eq!(client.send(b"?").and_then(|_| client.recv(&mut [0; 8])).unwrap(), "v1".len());
    for (address, client) in [("127.0.0.1", "127.0.0.1"), ("[::1]", "::1"), (OUTER_ADDRESS, OUTER_ADDRESS)] {
        assert_eq!(http::get(&format!("{address}:8080"), "/client").unwrap().text(), client);
    }
    site.set("ports: ['0.0.0.0:8080:8000']");
    site.deploy("v1").ok();
    assert_eq!(version_at("127.0.0.1:8080"), "v1");
    assert!(http::get("[::1]:8080", "/").is_err());
}

#[test]
fn a_process_may_listen_on_the_address_that_its_file_publishes() {
    let Some(sandbox) = in_own_network() else { return };
    let command = format!("['@FIXTURE@', '{OUTER_ADDRESS}:{{{{.service.port}}}}', v1]");
    sandbox.stack(&format!("services: {{web: {{command: {command}, ports: ['{OUTER_ADDRESS}:8080:80'], scale: 2}}}}"));
    sandbox.run("start").ok();
    assert_eq!(version_at(&format!("{OUTER_ADDRESS}:8080")), "v1");
}

#[test]
fn docker_moves_datagrams_away_from_a_replica_that_is_gone_with_no_agent_to_tell() {
    let mut site = Site::on(Backend::Docker);
    site.unset("octocompose");
    site.set(&format!("ports: ['{0}:8000', '{0}:8000/udp']", site.address()));
    site.set("deploy: {replicas: 2}");
    site.deploy("v1").ok();
    let clients = [(); 4].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let ask_all = || {
        for client in &clients {
            client.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            eventually_ok("it answers", || client.send_to(b"?", site.address()).and_then(|_| client.recv(&mut [0; 8])));
        }
    };
    ask_all();
    site.sandbox.docker(&["rm", "--force", &site.sandbox.expand("@PROJECT@-web-1")]).ok();
    // A question that was asked twice has left a spare answer.
    clients.iter().for_each(|client| while client.recv(&mut [0; 8]).is_ok() {});
    ask_all();
}

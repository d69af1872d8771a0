//! Updates under load. `OCTO_TEST_UPDATES=100` makes the long run; a tenth as many fail, and as many kill the agent.

use std::collections::BTreeSet;
use std::time::Duration;

use octo_tests::{Backend, Sandbox, Traffic, eventually, eventually_ok, http, on_this_host};

use super::{START_FIRST, Site, version_at};
use crate::agent::{agents, kill_process};

on_this_host!(
    kept_alive_clients_lose_nothing,
    clients_of_nginx_lose_nothing,
    an_update_may_move_the_container_port_and_fail,
    a_killed_update_still_lets_the_old_replica_finish,
    the_plan_names_the_keys_that_close_a_gap,
);

/// Has each replica note the POSTs that reach it, in a file outside the stack's folder.
fn keep_ledger(site: &mut Site) -> std::path::PathBuf {
    let home = site.sandbox.home();
    site.set(&format!("environment: {{LEDGER: {:?}}}", home.join("ledger")));
    if site.sandbox.backend() == Backend::Docker {
        site.set(&format!("volumes: ['{0}:{0}']", home.display()));
    }
    home.join("ledger")
}

fn lose_nothing(mut site: Site, [http1, http2]: [String; 2]) {
    let updates: usize = std::env::var("OCTO_TEST_UPDATES").map_or(3, |count| count.parse().unwrap());
    let ledger = (!site.sandbox.is_on_server()).then(|| keep_ledger(&mut site));
    site.deploy("v0").ok();
    http::await_body(&http1, "/", "v0 ");
    let traffic = Traffic::on(&http1, &http2);
    for number in 1..=updates {
        site.deploy(&format!("v{number}")).ok();
        assert_eq!(version_at(&http1), format!("v{number}"));
        if number % 10 == 1 {
            site.deploy(&format!("sick{number}")).exits(1).stderr_has("health");
            assert_eq!(version_at(&http1), format!("v{number}"));
            if site.sandbox.is_on_server() {
                site.sandbox.docker(&["kill", &site.sandbox.expand("octocompose-agent-@PROJECT@")]).ok();
            } else {
                kill_process(eventually_ok("an agent runs", || agents(&site.sandbox).pop().ok_or("none does")));
            }
        }
    }
    let tally = traffic.finish();
    tally.assert_none_lost();
    assert_eq!(tally.versions, (0..=updates).map(|number| format!("v{number}")).collect());
    if let Some(ledger) = ledger {
        let mut arrived: Vec<String> = std::fs::read_to_string(ledger).unwrap().lines().map(str::to_owned).collect();
        arrived.sort();
        assert!(arrived.iter().eq(&tally.posted), "{} POSTs arrived, of {}", arrived.len(), tally.posted.len());
    }
    println!("{} requests, {} of them POSTs, and none lost", tally.answered, tally.posted.len());
}

fn kept_alive_clients_lose_nothing(backend: Backend) {
    let site = Site::on(backend);
    let address = site.address();
    lose_nothing(site, [address.clone(), address]);
}

fn clients_of_nginx_lose_nothing(backend: Backend) {
    let mut site = Site::on(backend);
    site.unset("ports");
    site.set(&format!("expose: [{}]", site.port));
    let addresses = site.behind_nginx("{{.endpoints.web.address}}");
    lose_nothing(site, addresses);
}

#[test]
fn docker_over_ssh_loses_nothing_on_the_containerd_store() {
    let site = Site::new(Sandbox::on_server());
    let address = site.address();
    lose_nothing(site, [address.clone(), address]);
}

fn an_update_may_move_the_container_port_and_fail(backend: Backend) {
    let mut site = Site::on(backend);
    site.deploy("v1").ok();
    let traffic = Traffic::on(&site.address(), &site.address());
    site.set(&format!("ports: ['127.0.0.1:{}:8001']", site.port));
    site.deploy("sick").exits(1).stderr_has("health");
    site.write("v2");
    site.sandbox.run("plan").ok().lacks("gap");
    site.deploy("v2").ok();
    assert_eq!(version_at(&site.address()), "v2");
    traffic.finish().assert_none_lost();
}

fn a_killed_update_still_lets_the_old_replica_finish(backend: Backend) {
    let mut site = Site::on(backend);
    site.set("stop_grace_period: 10m");
    let ledger = keep_ledger(&mut site);
    site.deploy("v1").ok();
    // Half a body keeps the old version at work.
    let mut open = std::net::TcpStream::connect(site.address()).unwrap();
    let head = "POST / HTTP/1.1\r\nHost: web\r\nConnection: close\r\nContent-Length: 5\r\n\r\n";
    std::io::Write::write_all(&mut open, format!("{head}ord").as_bytes()).unwrap();
    assert_eq!(version_at(&site.address()), "v1");
    site.write("v2");
    let update = site.sandbox.spawn("start");
    eventually("only the new version gets requests", || (0..4).all(|_| version_at(&site.address()) == "v2"));
    update.kill();

    let update = site.sandbox.spawn("start");
    update.await_output("stopping");
    // A command that didn't wait would end the old version now.
    std::thread::sleep(Duration::from_secs(2));
    std::io::Write::write_all(&mut open, b"er").unwrap();
    let answer = std::io::read_to_string(open).unwrap();
    assert!(answer.contains("200 OK") && answer.contains("v1 "), "{answer}");
    update.wait().ok();
    assert_eq!(std::fs::read_to_string(ledger).unwrap(), "order\n");
    assert_eq!(site.sandbox.status().ids("web").len(), 1);
}

fn the_plan_names_the_keys_that_close_a_gap(backend: Backend) {
    let mut site = Site::on(backend);
    site.unset("deploy");
    site.unset("octocompose");
    site.deploy("v1").ok();
    site.write("v2");
    let plan = site.sandbox.run("plan").ok().stdout_has("gap: only one version at a time can hold its port 8000");
    plan.stdout_has("`deploy.update_config.order: start-first`").stdout_has("`healthcheck`");

    site.set(START_FIRST);
    site.write("v2");
    site.sandbox.run("plan").ok().stdout_has("gap: the front takes its traffic over, this once");
    site.deploy("v2").ok();
    assert_eq!(version_at(&site.address()), "v2");
    site.write("v3");
    site.sandbox.run("plan").ok().lacks("gap");
}

#[test]
fn docker_waits_for_a_new_version_without_a_check_to_listen() {
    let mut site = Site::on(Backend::Docker);
    site.unset("octocompose");
    site.deploy("v1").ok();
    http::await_body(&site.address(), "/", "v1 ");
    let traffic = Traffic::on(&site.address(), &site.address());
    // Longer than a request waits in the front.
    site.set("environment: {DELAY: 9000}");
    site.deploy("v2").ok();
    assert_eq!(version_at(&site.address()), "v2");
    let tally = traffic.finish();
    tally.assert_none_lost();
    assert!(tally.versions.is_subset(&BTreeSet::from(["v1", "v2"].map(String::from))));
}

//! The front while things around it fail, and what `status`, `plan` and `check` say when it has failed itself.

use std::net::{TcpListener, TcpStream};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_tests::{Backend, Sandbox, Traffic, eventually, eventually_eq, http, octoctl, on_this_host, run};

use super::{Site, fronts, version_at};

on_this_host!(a_dead_front_is_told_by_status_plan_and_check_and_mended_by_start);

fn signal_all(pids: &[u32], signal: Signal) {
    for pid in pids {
        let _ = kill(Pid::from_raw((*pid).try_into().unwrap()), signal);
    }
}

/// Kills those of octoctl's own processes that `is_meant`, so that none can replace another.
fn kill_helpers(sandbox: &Sandbox, is_meant: impl Fn(&str) -> bool) {
    let is_helper = |line: &str| line.starts_with(octoctl().to_str().unwrap()) && is_meant(line);
    let helpers =
        || Vec::from_iter(sandbox.processes().into_iter().filter(|(_, it)| is_helper(it)).map(|(pid, _)| pid));
    let pids = helpers();
    signal_all(&pids, Signal::SIGSTOP);
    signal_all(&pids, Signal::SIGKILL);
    eventually("they are gone", || helpers().is_empty());
}

fn a_dead_front_is_told_by_status_plan_and_check_and_mended_by_start(backend: Backend) {
    let site = Site::on(backend);
    let sandbox = &site.sandbox;
    site.deploy("v1").ok();
    sandbox.run("check").ok().stdout_has("the front");
    let before = sandbox.status();
    match backend {
        Backend::Docker => drop(sandbox.docker(&["stop", &sandbox.expand("@PROJECT@-web-front")]).ok()),
        _ => kill_helpers(sandbox, |_| true),
    }
    assert!(TcpStream::connect(site.address()).is_err());
    assert_eq!(sandbox.status().service("web").ready, 0);
    sandbox.run("status").ok().stdout_has("front doesn't run").lacks(&site.address());
    sandbox.run("plan --exit-code").exits(3).stdout_has("the front");
    sandbox.run("check").exits(1).stdout_has("front doesn't run");

    sandbox.run("start").ok();
    assert_eq!(version_at(&site.address()), "v1");
    assert!(sandbox.status().replaced_since(&before).is_empty());
    sandbox.run("plan --exit-code").ok();
}

#[test]
fn the_front_outlives_the_keepers_and_an_upgrade_of_octoctl() {
    let site = Site::on(Backend::BareMetal);
    let sandbox = &site.sandbox;
    site.deploy("v1").ok();
    let front = fronts(sandbox);
    let traffic = Traffic::on(&site.address(), &site.address());
    kill_helpers(sandbox, |line| !line.contains("--octo-front"));
    let upgraded = sandbox.home().join("octoctl");
    run(Command::new("cp").arg(octoctl()).arg(&upgraded)).ok();
    site.write("v2");
    run(sandbox.program(&upgraded).args(sandbox.command().get_args()).arg("start")).ok();
    assert_eq!(version_at(&site.address()), "v2");
    traffic.finish().assert_none_lost();
    assert_eq!(fronts(sandbox), front);
}

#[test]
fn a_front_that_is_killed_comes_back_and_tells_of_a_port_that_was_taken_meanwhile() {
    let site = Site::on(Backend::BareMetal);
    let sandbox = &site.sandbox;
    site.deploy("v1").ok();
    let others: Vec<u32> = sandbox.processes().into_iter().map(|(pid, _)| pid).collect();
    signal_all(&others, Signal::SIGSTOP);
    signal_all(&fronts(sandbox), Signal::SIGKILL);
    let stranger = octo_tests::eventually_ok("the port is free", || TcpListener::bind(site.address()));
    signal_all(&others, Signal::SIGCONT);
    eventually("it tells", || sandbox.run("status").stdout.contains("the front can't listen on"));
    drop(stranger);
    http::await_body(&site.address(), "/", "v1 ");
    eventually_eq("it is ready", 1, || sandbox.status().service("web").ready);
}

#[test]
fn an_update_goes_through_while_clients_hold_all_descriptors() {
    let site = Site::on(Backend::BareMetal);
    let sandbox = &site.sandbox;
    site.write("v1");
    let mut limited = sandbox.program("prlimit");
    run(limited.arg("--nofile=200:200").arg(octoctl()).args(sandbox.command().get_args()).arg("start")).ok();
    let traffic = Traffic::on(&site.address(), &site.address());
    // They begin at once, so they are connected before the others come.
    http::await_body(&site.address(), "/slow/500", "v1 ");
    let _idle: Vec<_> = (0..300).map(|_| TcpStream::connect(site.address()).unwrap()).collect();
    site.deploy("v2").ok();
    http::await_body(&site.address(), "/", "v2 ");
    traffic.finish().assert_none_lost();
    assert_eq!(sandbox.status().service("web").ready, 1);
}

#[test]
fn a_sick_replica_is_taken_out_on_a_full_disk() {
    let Some(sandbox) = octo_tests::on_small_disk() else { return };
    let mut site = Site::new(sandbox);
    site.set("deploy: {replicas: 2}");
    site.deploy("v1").ok();
    let filler = site.sandbox.state_dir().join("filler");
    run(Command::new("dd").arg("if=/dev/zero").arg(format!("of={}", filler.display()))).stderr_has("No space left");
    http::get(&site.address(), "/sick").unwrap();
    eventually("only the other answers", || (0..6).all(|_| http::get(&site.address(), "/").unwrap().status == 200));
    eventually_eq("status tells", 1, || site.sandbox.status().service("web").ready);
    site.sandbox.run("stop").ok();
    assert!(TcpStream::connect(site.address()).is_err());
}

#[test]
fn docker_forgets_a_replica_that_was_removed_and_leads_a_new_front_to_the_old_version() {
    let mut site = Site::on(Backend::Docker);
    site.set("deploy: {replicas: 2, update_config: {order: start-first}}");
    site.deploy("v1").ok();
    site.sandbox.docker(&["rm", "--force", &site.sandbox.expand("@PROJECT@-web-2")]).ok();
    site.deploy("v2").ok();
    site.sandbox.run("plan --exit-code").ok();

    site.sandbox.docker(&["rm", "--force", &site.sandbox.expand("@PROJECT@-web-front")]).ok();
    site.set("environment: {DELAY: 600000}");
    site.set(&super::CHECK.replace("failureThreshold: 4", "failureThreshold: 1000"));
    site.write("v3");
    let _update = site.sandbox.spawn("start");
    http::await_body(&site.address(), "/", "v2 ");
}

#[test]
fn the_routes_that_the_first_release_stored_are_taken_over() {
    let site = Site::on(Backend::BareMetal);
    let sandbox = &site.sandbox;
    site.deploy("v1").ok();
    let before = sandbox.status();
    kill_helpers(sandbox, |_| true);
    let file = run(Command::new("find").arg(sandbox.state_dir()).args(["-name", "web.json"])).ok().stdout;
    let mut stored: serde_json::Value = serde_json::from_slice(&std::fs::read(file.trim()).unwrap()).unwrap();
    stored["data"].as_object_mut().unwrap().retain(|key, _| key == "ports" || key == "admitted");
    std::fs::write(file.trim(), stored.to_string()).unwrap();
    sandbox.run("start").ok();
    assert_eq!(version_at(&site.address()), "v1");
    assert!(sandbox.status().replaced_since(&before).is_empty());
}

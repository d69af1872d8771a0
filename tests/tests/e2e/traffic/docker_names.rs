//! A fronted service's name inside the stack, and its front beside Docker Compose.

use octo_tests::{Backend, eventually, eventually_eq, free_port, http};

use super::{START_FIRST, Site, version_at};
use crate::docker::compose;

/// A site that lists no port and has no check, with an idle neighbour.
fn with_neighbour() -> Site {
    let mut site = Site::on(Backend::Docker);
    site.unset("ports");
    site.unset("octocompose");
    site.rest = "  peer: {image: '@BUSYBOX@', command: [sleep, '900'], init: true}\n".to_owned();
    site
}

fn from_neighbour(site: &Site, url: &str) -> String {
    site.sandbox.run(&format!("exec peer timeout 20 wget -qO- {url}")).stdout
}

#[test]
fn ports_that_the_file_does_not_list_work_by_every_name_even_if_they_open_late() {
    let mut site = with_neighbour();
    site.set("container_name: '@PROJECT@-app'");
    site.set("networks: {default: {aliases: [shop]}}");
    site.set("healthcheck: {test: [CMD, wget, -qO-, 'http://web:8000'], interval: 1s, retries: 60}");
    site.deploy("v1").ok();
    for name in ["web", "shop", &site.sandbox.expand("@PROJECT@-app")] {
        assert!(from_neighbour(&site, &format!("http://{name}:8000")).starts_with("v1 "), "{name}");
    }
    from_neighbour(&site, "http://web:8000/listen/9000");
    eventually("the late port answers", || from_neighbour(&site, "http://web:9000").starts_with("v1 "));

    // A check by name must not pass on the old version's answer.
    site.set("healthcheck: {test: [CMD, wget, -qO-, 'http://web:8000'], interval: 1s, retries: 2}");
    site.deploy("sick").exits(1).stderr_has("health");
}

#[test]
fn a_run_takes_no_traffic() {
    let site = with_neighbour();
    site.deploy("v1").ok();
    let server = octo_tests::webserver();
    let _run = site.sandbox.spawn(&format!("run web {} 0.0.0.0:8000 stray", server.display()));
    eventually("it runs", || site.sandbox.containers().iter().any(|name| name.contains("-run-")));
    for _ in 0..6 {
        eventually("web answers", || !from_neighbour(&site, "http://web:8000").is_empty());
        assert!(from_neighbour(&site, "http://web:8000").starts_with("v1 "));
    }
}

#[test]
fn nginx_keeps_its_upstream_when_the_front_comes_is_replaced_and_goes() {
    let mut site = Site::on(Backend::Docker);
    site.unset("deploy");
    site.unset("ports");
    site.set("expose: [8000]");
    let [address, _] = site.behind_nginx("web:8000");
    // It starts first and then leaves a free address below the others.
    site.rest = format!("  first: {{image: '@BUSYBOX@', command: [sleep, '900'], init: true}}\n{}", site.rest);
    site.set("depends_on: [first]");
    site.deploy("v1").ok();
    site.sandbox
        .docker(&[
            "network",
            "disconnect",
            &site.sandbox.expand("@PROJECT@_default"),
            &site.sandbox.expand("@PROJECT@-first-1"),
        ])
        .ok();
    site.unset("depends_on");
    let nginx = site.sandbox.status().ids("nginx");
    let update = |site: &Site, version: &str| {
        site.write(version);
        site.sandbox.run("start web").ok().lacks("lost an address");
        assert_eq!(version_at(&address), version);
    };
    site.set(START_FIRST);
    update(&site, "v2");
    update(&site, "v3");
    site.set(&format!("ports: ['127.0.0.1:{}:8000']", free_port()));
    site.write("v4");
    site.sandbox.run("plan").ok().stdout_has("gap: its front is replaced");
    update(&site, "v4");
    site.unset("deploy");
    update(&site, "v5");
    assert_eq!(site.sandbox.status().ids("nginx"), nginx);
}

#[test]
fn compose_lists_the_front_and_takes_it_down_and_the_front_has_no_power() {
    let mut site = Site::on(Backend::Docker);
    site.unset("octocompose");
    site.deploy("v1").ok();
    http::await_body(&site.address(), "/", "v1 ");
    let sandbox = &site.sandbox;
    let front = sandbox.expand("@PROJECT@-web-front");
    sandbox.docker(&["inspect", "--format", "{{len .Mounts}} mounts", &front]).ok().stdout_has("0 mounts");
    let pid = sandbox.docker(&["inspect", "--format", "{{.State.Pid}}", &front]).ok().stdout;
    let status = std::fs::read_to_string(format!("/proc/{}/status", pid.trim())).unwrap();
    assert!(status.contains("Uid:\t65534\t65534") && status.contains("CapPrm:\t0000000000000000"), "{status}");

    sandbox.write("compose.yaml", "services: {web: {image: '@BUSYBOX@'}}");
    compose(sandbox, "ps").ok().stdout_has(&front).stdout_has(&sandbox.expand("@PROJECT@-web-1"));
    compose(sandbox, "down").ok();
    eventually_eq("nothing is left", [""; 0], || sandbox.containers());
    sandbox.docker(&["network", "ls"]).ok().lacks(sandbox.project());
}

#[test]
fn nothing_is_published_from_an_internal_network() {
    let mut site = Site::on(Backend::Docker);
    site.rest = "networks: {default: {internal: true}}\n".to_owned();
    site.deploy("v1").ok();
    assert!(http::get(&site.address(), "/").is_err());
    site.sandbox.run("status").ok().lacks(&site.port.to_string());
}

#[test]
fn a_name_that_had_several_addresses_says_so_when_it_gets_a_front() {
    let mut site = with_neighbour();
    site.set("deploy: {replicas: 2}");
    site.deploy("v1").ok();
    site.set("deploy: {replicas: 2, update_config: {order: start-first}}");
    site.deploy("v2").ok().stderr_has("the name web has lost an address");

    site.set(&format!("ports: ['127.0.0.1:{}:8000']", site.port));
    site.set("expose: [61000]");
    site.deploy("v3").exits(2).stderr_has("its front needs the container port 61000");
}

//! A port is open only where the file publishes it, and loopback means this host.

use std::io::Read;
use std::net::{TcpListener, TcpStream, UdpSocket};

use octo_tests::{
    Backend, OUTER_ADDRESS, Sandbox, eventually, eventually_ok, free_port, http, in_own_network, lab, on_every_backend,
};

use super::write;
use crate::everywhere::inside;

on_every_backend!(a_service_is_told_where_to_listen);

fn a_service_is_told_where_to_listen(backend: Backend) {
    let (sandbox, port) = (Sandbox::new(backend), free_port());
    let told = "environment: {AT: '{{.service.host}} {{.service.address}}'}";
    write(&sandbox, "octo.yaml", &format!("services: {{app: {{<<: *idle, expose: [{port}], {told}}}}}"));
    sandbox.run("start").ok();
    let host = if backend == Backend::BareMetal { "127.0.0.1" } else { "0.0.0.0" };
    assert_eq!(inside(&sandbox, "app", "echo $AT"), [format!("{host} {host}:{port}")]);
}

fn is_open(host: &str, port: u16) -> bool {
    TcpStream::connect((host, port)).is_ok()
}

#[test]
fn a_process_that_listens_more_widely_than_its_file_says_is_stopped() {
    let Some(sandbox) = in_own_network() else { return };
    let start = |address: &str, keys: &str| {
        sandbox.run("down").ok();
        // Without a check, `start` may return before a slow process listens.
        let port = if address == "80" { address } else { "{{.service.port}}" };
        let check = format!("octocompose: {{health: [{{tool: check-tcp, args: ['{port}']}}]}}");
        sandbox.stack(&format!("services: {{web: {{command: ['@FIXTURE@', '{address}', v1], {check}, {keys}}}}}"));
        sandbox.run("start")
    };
    sandbox.stack("services: {web: {command: ['true']}}");
    let front = "ports: ['127.0.0.1:8080:80'], deploy: {update_config: {order: start-first}}";
    for keys in ["ports: ['127.0.0.1:8080:80']", "expose: [8080], restart: always", front] {
        let refusal = start("{{.service.port}}", keys).exits(1).stderr_has("web was stopped: it listened on 0.0.0.0:");
        refusal.stderr_has("{{.service.address}}").stderr_has("ports: [");
        assert!(!sandbox.processes().iter().any(|(_, line)| line.ends_with(" v1")), "{keys}");

        start("{{.service.address}}", keys).ok();
        http::await_body("127.0.0.1:8080", "/", "v1");
        assert!(!is_open(OUTER_ADDRESS, 8080), "{keys}");
    }
    start("80", "ports: ['127.0.0.1:8080:80']").exits(1).stderr_has("it listened on 0.0.0.0:80,");
    start("{{.service.address}}", &format!("ports: ['{OUTER_ADDRESS}:8080:80']")).ok();
    assert!(is_open(OUTER_ADDRESS, 8080) && !is_open("127.0.0.1", 8080));
    start("{{.service.port}}", "ports: ['8080:80']").ok();
    assert!(is_open(OUTER_ADDRESS, 8080));
}

#[test]
fn a_process_that_listens_widely_only_later_is_stopped_too() {
    let Some(sandbox) = in_own_network() else { return };
    sandbox.script("late", "until [ -e go ]; do sleep 0.1; done; exec @FIXTURE@ 8080 v1");
    sandbox.stack("services: {web: {command: [./late], ports: ['127.0.0.1:8080:80'], restart: always}}");
    sandbox.run("start").ok();
    sandbox.write("go", "");
    eventually("it is stopped", || sandbox.run("events").ok().stdout.contains("it listened on 0.0.0.0:8080"));
    assert!(!is_open(OUTER_ADDRESS, 8080));
    sandbox.run("status").says("it listened on 0.0.0.0:8080");
}

#[test]
fn the_front_passes_no_remote_client_off_as_local() {
    let Some(sandbox) = in_own_network() else { return };
    let keys = "ports: ['5432:5432'], deploy: {update_config: {order: start-first}}";
    write(
        &sandbox,
        "octo.yaml",
        &format!("services: {{db: {{<<: *idle, {keys}, environment: {{AT: '{{{{.service.address}}}}'}}}}}}"),
    );
    sandbox.run("start").ok();
    // The test stands in for the service, to see what that would.
    let service = TcpListener::bind(inside(&sandbox, "db", "echo $AT").concat()).unwrap();
    service.set_nonblocking(true).unwrap();
    for (host, is_local) in [("127.0.0.1", true), (OUTER_ADDRESS, false)] {
        let _client = TcpStream::connect((host, 5432)).unwrap();
        let (_, peer) = eventually_ok("the front has passed the client on", || service.accept());
        assert_eq!(peer.ip().is_loopback(), is_local, "{host}");
    }
}

#[test]
fn kubernetes_keeps_a_loopback_port_inside_the_cluster() {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let stack = r#"
        services:
          web:
            image: "@IMAGE@"
            command: ["@FIXTURE@", "{{.service.address}}", v1]
            ports: ["8080:80", "127.0.0.1:9229:9229"]
            octocompose: {kubernetes: {service_type: LoadBalancer}}
    "#;
    sandbox.stack(stack);
    sandbox.run("start").ok().stderr_has("stays inside the cluster");
    let outer = "jsonpath={.items[?(@.spec.type=='LoadBalancer')].spec.ports[*].targetPort}";
    assert_eq!(sandbox.kubectl(&["get", "services", "-o", outer]).ok().stdout, "80");

    // This host's end of the link to the lab's node.
    let towards_node = UdpSocket::bind("0.0.0.0:0").unwrap();
    towards_node.connect((lab::node(), 1)).unwrap();
    let (host, port) = (towards_node.local_addr().unwrap().ip(), free_port());
    let forward = sandbox.spawn(&format!("forward --address {host} web {port}:80"));
    forward.await_output(&format!(":{port}"));
    let mut answer = vec![];
    TcpStream::connect((host, port)).unwrap().read_to_end(&mut answer).unwrap();
    assert!(answer.is_empty());
    forward.await_output("local one");
}

#[test]
fn checks_and_neighbours_reach_a_process_on_its_published_address() {
    let (sandbox, port) = (Sandbox::new(Backend::BareMetal), free_port());
    let stack = r#"
        services:
          web:
            command: ["@FIXTURE@", "{{.service.address}}", v1]
            ports: ["127.0.0.2:PORT:80"]
            octocompose: {health: [{tool: check-tcp, args: ["{{.service.port}}"]}]}
          client: {<<: *idle, environment: {WEB: "{{.endpoints.web.host}}:{{.endpoints.web.port}}"}}
    "#;
    write(&sandbox, "octo.yaml", &stack.replace("PORT", &port.to_string()));
    sandbox.run("start --timeout 20s").ok();
    http::await_body(&inside(&sandbox, "client", "echo $WEB").concat(), "/", "v1");
    let local = free_port();
    let _forward = sandbox.spawn(&format!("forward web {local}:80"));
    http::await_body(&format!("127.0.0.1:{local}"), "/", "v1");
}

on_every_backend!(a_port_is_not_left_open_beside_its_narrower_override);
fn a_port_is_not_left_open_beside_its_narrower_override(backend: Backend) {
    let sandbox = Sandbox::new(backend);
    write(&sandbox, "octo.yaml", "services: {web: {<<: *idle, ports: ['8080:80']}}");
    sandbox.write("octo.prod.yaml", "services: {web: {ports: ['127.0.0.1:8080:80']}}");
    sandbox.run("--env prod start").exits(2).stderr_has("on every address too").stderr_has("!override");
    sandbox.edit("octo.prod.yaml", "ports:", "ports: !override");
    sandbox.run("--env prod config validate").ok();
}

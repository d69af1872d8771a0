//! The built-in checks.

use std::net::TcpListener;
use std::time::Duration;

use octo_core::checks::BuiltIn;
use octo_core::operator::Route;
use octo_core::plugin::{Plugins, Tool, ToolCall};
use octo_tests::http::{Response, Server};
use octo_tests::{Backend, Sandbox, eventually_ok, free_port, spawn};

use super::publisher::certificates;
use super::{plugins, refused, wait};

fn call(sandbox: &Sandbox, line: &str) -> ToolCall {
    let words: Vec<String> = line.split(' ').map(String::from).collect();
    let check = BuiltIn::parse(&words[0], &words[1..]).unwrap().unwrap();
    ToolCall::new(Tool::Check(check), sandbox.dir(), Duration::from_secs(60))
}

fn verdict(sandbox: &Sandbox, call: &ToolCall) -> Result<(), String> {
    let output = wait(plugins(sandbox).run_tool(call)).unwrap();
    if output.status == 0 { Ok(()) } else { Err(output.stderr) }
}

#[test]
fn ports_and_urls_are_checked() {
    let (mut sandbox, closed) = (Sandbox::new(Backend::BareMetal), free_port());
    sandbox.set_env("http_proxy", format!("http://127.0.0.1:{closed}"));
    let server = Server::new(|request| match request.path.as_str() {
        "/up?deep=1" => Response::new(302, "").with_header("location", "/down"),
        _ => Response::new(503, ""),
    });
    let (open, check) = (server.port(), |line: String| verdict(&sandbox, &call(&sandbox, &line)));
    check(format!("check-tcp {open}")).unwrap();
    assert!(check(format!("check-tcp {closed}")).unwrap_err().contains("refused"));
    check(format!("check-open-tcp-port --port {closed}")).unwrap();
    assert!(check(format!("check-open-tcp-port {open}")).unwrap_err().contains("in use"));
    check(format!("check-server-url {}", server.url("/up?deep=1"))).unwrap();
    assert!(
        check(format!("check-server-url --address :{open} --endpoint /down --plaintext")).unwrap_err().contains("503")
    );

    let mut routed = call(&sandbox, &format!("check-server-url http://localhost:{closed}/up?deep=1"));
    routed.route = Some(Route::direct("127.0.0.1", open));
    verdict(&sandbox, &routed).unwrap();
    assert_eq!(server.requests().last().unwrap().headers["host"], format!("localhost:{closed}"));

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut relayed = call(&sandbox, &format!("check-tcp {closed}"));
    relayed.route = Some(Route::relayed("127.0.0.1", silent.local_addr().unwrap().port(), ()));
    verdict(&sandbox, &relayed).unwrap();
    let mut hanging = call(&sandbox, &format!("check-server-url http://{}/", silent.local_addr().unwrap()));
    hanging.timeout = Duration::from_millis(100);
    refused(wait(plugins(&sandbox).run_tool(&hanging)), "timed out after 100ms");
}

#[test]
fn etcd_answers_the_grpc_check_over_tcp_tls_and_a_socket() {
    let (sandbox, plain, secure, peer) = (Sandbox::new(Backend::BareMetal), free_port(), free_port(), free_port());
    certificates(&sandbox);
    let flags = format!(
        "--listen-client-urls http://127.0.0.1:{plain},https://127.0.0.1:{secure},unix://etcd:0 --advertise-client-urls \
         http://127.0.0.1:{plain} --listen-peer-urls http://127.0.0.1:{peer} --cert-file cert.pem --key-file key.pem --unsafe-no-fsync"
    );
    let _etcd = spawn(sandbox.program("etcd").args(flags.split(' ')));
    let check = |line: &str| verdict(&sandbox, &call(&sandbox, line));
    for line in [
        &format!("check-grpc --address 127.0.0.1:{plain} --plaintext"),
        &format!("check-grpc --listen :{secure}"),
        &format!("check-server-url https://127.0.0.1:{secure}/health"),
        "check-grpc --network unix --address etcd:0 --plaintext",
        "check-server-url --network unix --address etcd:0 --endpoint /health --plaintext",
    ] {
        eventually_ok(line, || check(line));
    }
    let failure = |rest: &str| check(&format!("check-grpc --address :{plain} --plaintext {rest}")).unwrap_err();
    assert!(failure(&format!("--service {}", "x".repeat(200))).contains("doesn't know the service"));
    assert!(failure("--endpoint /no.Such/Method").contains("has no method"));
}

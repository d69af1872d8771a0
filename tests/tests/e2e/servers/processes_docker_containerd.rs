//! Plain processes on a server. It is one with Docker, and that is all that its name has to do with it.

use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;
use octo_tests::{OwnServer, Running, Traffic, eventually, free_port, http, run, webserver};

use super::{User, commit};

const STACK: &str = r#"
    name: "@PROJECT@"
    octoctl: {host: "ssh://server"}
    secrets:
      password: {generate: {}}
      token: {tool: ./source}
    services:
      web:
        command: [sh, serve.sh, "{{.service.address}}"]
        environment: {PASSWORD: "{{.secrets.password}}", TOKEN: "{{.secrets.token}}", GREETING: "${GREETING}"}
        ports: ["8000:8000"]
        restart: always
        deploy: {update_config: {order: start-first}}
        octocompose:
          inputs: [serve.sh, app]
          health: [{tool: check-server-url, args: ["http://127.0.0.1:{{.service.port}}/"], interval: 500ms, timeout: 30s, failureThreshold: 4}]
"#;

#[test]
fn a_stack_deploys_fails_and_rolls_back_on_a_server_that_had_no_octoctl() {
    let server = OwnServer::boot();
    let mut sandbox = server.sandbox();
    sandbox.set_env("GREETING", "hello");
    sandbox.set_env("KEY_OF_THE_CALLER", "only-here");
    sandbox.stack(STACK);
    sandbox.script("source", r#"echo "{\"secrets\": {\"token\": \"from-${KEY_OF_THE_CALLER#only-}\"}}""#);
    sandbox.write("serve.sh", "echo \"$GREETING $(cat app/version)\"; exec app/server \"$1\" \"$(cat app/version)\"\n");
    sandbox.write("app/version", "v1");
    sandbox.write("app/local.db", "the laptop's rows");
    run(sandbox.program("cp").arg(webserver()).arg("app/server")).ok();
    let first = commit(&sandbox, "octo.yaml");
    let address = format!("{}:8000", server.address());
    let exec = |line: &str| sandbox.run_args(&["exec", "-T", "web", "sh", "-c", line]);

    sandbox.run("start").ok().stderr_has("sending octoctl").stdout_has("http://server:8000");
    http::await_body(&address, "/", "v1 ");
    assert_eq!(sandbox.processes(), []);
    assert_eq!(exec("hostname; echo $TOKEN; ls app").ok().lines(), ["server", "from-here", "server", "version"]);
    let password = exec("echo $PASSWORD").ok().stdout;
    assert_eq!(server.shell("cat /proc/[0-9]*/environ 2>/dev/null | grep -c only-here").stdout.trim(), "0");
    assert_eq!(server.shell("grep -rl only-here /home/deploy/.local/state").stdout, "");
    let piped =
        Running::with_input(sandbox.command().args(["exec", "-T", "web", "sh", "-c", "wc -c; exit 7"]), &[0; 60_000]);
    piped.wait().exits(7).stdout_has("60000");

    // A plan touches no file that the service has, and sees what a start would.
    sandbox.run("plan --exit-code").ok().lacks("sending octoctl");
    exec("echo row >app/rows.db").ok();
    sandbox.run("plan --exit-code").exits(3);
    let mirror = server.path(&format!("/home/deploy/.local/state/octocompose/mirrors/{}", sandbox.project()));
    let program = || mirror.join("files/_/_/_/stack/app/server").metadata().unwrap().ino();
    let laid = program();
    sandbox.write("app/version", "v2");
    sandbox.run("plan --exit-code").exits(3);
    assert_eq!(exec("cat app/version").ok().stdout, "v1");

    let traffic = Traffic::on(&address, &address);
    let mut logs = sandbox.spawn("logs --follow");
    sandbox.run("start").ok();
    logs.await_output("hello v2");
    logs.signal(Signal::SIGKILL);
    sandbox.write("app/version", "sick3");
    sandbox.run("start").exits(1).stderr_has("rolled back");
    assert_eq!(exec("cat app/version app/rows.db").ok().stdout, "v2row\n");
    assert_eq!(program(), laid);

    // No checkout and no state, with the same login.
    let colleague = User::of(&sandbox, "colleague");
    let there = "--set octoctl.host=ssh://server";
    colleague.run(&format!("{there} --operator baremetal ls")).ok().stdout_has(sandbox.project());
    colleague.run(&format!("{there} -p @PROJECT@ logs")).ok().stdout_has("hello v2");
    colleague.run(&format!("{there} -p @PROJECT@ rollback 1")).ok();
    http::await_body(&address, "/", "v1 ");
    traffic.finish().assert_none_lost();
    assert_eq!(exec("echo $PASSWORD").ok().stdout, password);
    let history = sandbox.run("history --json").ok().json();
    let last = history["revisions"].as_array().unwrap().last().unwrap();
    assert_eq!((&last["author"]["user"], &last["commit"]), (&"colleague".into(), &first.into()));

    // The old code also comes back after a crash.
    let crashed = http::get(&address, "/").unwrap().text();
    server.shell(&format!("kill -KILL {}", sandbox.status().service("web").instances[0].pid.unwrap())).ok();
    eventually("it is back", || {
        http::get(&address, "/").is_ok_and(|it| it.text().starts_with("v1 ") && it.text() != crashed)
    });

    let port = free_port();
    let forward = sandbox.spawn(&format!("forward web {port}:8000"));
    forward.await_output("Forwarding");
    http::await_body(&format!("127.0.0.1:{port}"), "/", "v1 ");
    forward.interrupt();

    // A caller that is lost takes its command and its lock along.
    sandbox.write("app/version", "sick4");
    sandbox.edit("octo.yaml", "failureThreshold: 4", "failureThreshold: 10000");
    let stuck = sandbox.spawn("start");
    stuck.await_output("web: starting");
    colleague.check_out().run("start").exits(1).stderr_has("another command is changing this stack: start (");
    stuck.kill();
    sandbox.write("app/version", "v5");
    sandbox.run("start --wait-lock 1m").ok();
    http::await_body(&address, "/", "v5 ");

    sandbox.stack("services: [");
    sandbox.run_bare("down --volumes").exits(2);
    sandbox.run_bare("stop").ok();
    assert!(http::get(&address, "/").is_err());
    sandbox.stack(STACK);
    sandbox.run("down --volumes").ok();
    assert_eq!(
        run(sandbox.program("find").arg(mirror.join("files")).args(["-type", "f", "-printf", "%f\n"])).ok().lines(),
        ["rows.db"]
    );
    sandbox.run("ls").ok().lacks(sandbox.project());
}

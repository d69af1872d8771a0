//! The Kubernetes operator, against the lab's cluster.

mod access;
mod faults;
mod gitops;
mod nodes;
mod operator;
mod resources;
mod restart;
mod runtime;
mod secrets;
mod stored;

use octo_tests::{Backend, Sandbox, eventually_ok};
use serde_json::Value;

/// A sandbox with a stack in which `<<: *idle` makes a service that only runs, and `<<: *web` one that serves its
/// variable WORD on port 80.
fn sandbox(stack: &str) -> Sandbox {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    write(&sandbox, "octo.yaml", stack);
    sandbox
}

fn write(sandbox: &Sandbox, file: &str, stack: &str) {
    let anchors = r#"
x-idle: &idle
  image: "@BUSYBOX@"
  command: [sh, -c, "trap exit TERM; echo up; sleep 3000 & wait"]
x-web: &web
  image: "@BUSYBOX@"
  command: [sh, -c, "trap exit TERM; echo $$WORD >/tmp/index.html; httpd -h /tmp; echo up; sleep 3000 & wait"]
  expose: [80]
"#;
    sandbox.write(file, &format!("{anchors}{}", octo_tests::dedent(stack)));
}

/// What `script` prints in a running service.
#[track_caller]
fn inside(sandbox: &Sandbox, service: &str, script: &str) -> Vec<String> {
    sandbox.run_args(&["exec", "-T", service, "sh", "-c", script]).ok().lines()
}

/// Waits until `host` answers `word` to a request made in `service`. Names and routes take a moment to spread.
#[track_caller]
fn await_answer(sandbox: &Sandbox, options: &[&str], service: &str, host: &str, word: &str) {
    let script = format!("timeout 3 wget -qO- http://{host}/");
    eventually_ok(&format!("{host} answers {word} to {service}"), || {
        let lines = sandbox.run_args(&[options, &["exec", "-T", service, "sh", "-c", &script]].concat()).lines();
        if lines == [word] { Ok(()) } else { Err(format!("{lines:?}")) }
    });
}

#[track_caller]
fn object(sandbox: &Sandbox, name: &str) -> Value {
    sandbox.kubectl(&["get", name, "-o", "json"]).ok().json()
}

/// The objects of these kinds that carry our label, as `kind/name`.
#[track_caller]
fn ours(sandbox: &Sandbox, kinds: &str) -> Vec<String> {
    let selector = "app.kubernetes.io/managed-by=octocompose,!octocompose.dev/store";
    sandbox.kubectl(&["get", kinds, "-l", selector, "-o", "name"]).ok().lines()
}

/// Writes `NAME.crt`, a certificate for the loopback address that signs itself, and `NAME.key`.
fn certify(sandbox: &Sandbox, name: &str) {
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN={name} \
         -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
    );
    octo_tests::run(sandbox.program("openssl").args(request.split_whitespace())).ok();
}

fn create_namespace(sandbox: &Sandbox) {
    sandbox.kubectl(&["create", "namespace", sandbox.project()]).ok();
}

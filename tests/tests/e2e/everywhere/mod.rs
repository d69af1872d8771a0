//! What must hold on every backend, driven through `octoctl`.

mod crashes;
mod examples;
mod rotation;
mod runtime;
mod sequences;
mod updates;
mod upgrade;

use octo_tests::{Backend, Sandbox, eventually_ok};

/// Ends a script: it prints `up`, and runs until it is stopped.
pub const IDLE: &str = "trap 'exit 0' TERM; echo up; sleep 3000 & wait";

/// `script` as a command in a stack file.
pub fn sh(script: &str) -> String {
    serde_json::json!(["sh", "-c", script.replace('$', "$$")]).to_string()
}

/// A service's keys, in flow style, for a script that finds the volume `data` at `$DATA`.
fn with_data(script: &str) -> String {
    let data = r#"volumes: ["data:/data"], environment: {DATA: "{{.service.volumes.data}}"}"#;
    format!(r#"image: "@IMAGE@", {data}, command: {}"#, sh(script))
}

/// The lines that `script` prints in a running service.
#[track_caller]
pub fn inside(sandbox: &Sandbox, service: &str, script: &str) -> Vec<String> {
    sandbox.run_args(&["exec", "-T", service, "sh", "-c", script]).ok().lines()
}

/// Asserts that every service is as it should be, that nothing is left to do, and that the backend itself holds
/// `containers` instances, of which `servers` are the fixture.
#[track_caller]
fn assert_settled(sandbox: &Sandbox, containers: usize, servers: usize) {
    eventually_ok("every service is ready, and no other unit exists", || {
        let status = sandbox.status();
        let settled = status.services.iter().all(|service| {
            service.instances.len() as u64 == service.desired
                && (service.state == "completed" || (service.state == "running" && service.ready == service.desired))
        });
        let fixture = octo_tests::fixture().display().to_string();
        let (found, wanted) = match sandbox.backend() {
            Backend::BareMetal => {
                let lines = sandbox.processes().into_iter().map(|(_, line)| line);
                (lines.filter(|line| line.starts_with(&fixture)).collect(), servers)
            }
            Backend::Docker => {
                // A front is no unit.
                (sandbox.containers().into_iter().filter(|name| !name.ends_with("-front")).collect(), containers)
            }
            Backend::Kubernetes => (sandbox.kubectl(&["get", "pods", "-o", "name"]).ok().lines(), containers),
        };
        if settled && found.len() == wanted { Ok(()) } else { Err(format!("{found:?} exist for {}", status.json)) }
    });
    sandbox.run("plan --exit-code").ok();
}

//! The controller in the lab's cluster: as a pod under its own RBAC, except where a test says otherwise.

mod actions;
mod confinement;
mod lifecycle;

use octo_tests::controller::Installed;
use octo_tests::{dedent, eventually_ok};
use serde_json::Value;

/// A Stack in whose `spec` `<<: *idle` makes a service that only runs, and is ready at once.
fn stack(name: &str, spec: &str) -> String {
    let spec: String = dedent(spec).lines().map(|line| format!("  {line}\n")).collect();
    format!(
        r#"---
apiVersion: octocompose.dev/v1alpha1
kind: Stack
metadata: {{name: "{name}", labels: {{test: "@PROJECT@"}}}}
spec:
  x-idle: &idle
    image: "@BUSYBOX@"
    command: [sh, -c, "trap exit TERM; sleep 3000 & wait"]
    deploy: {{update_config: {{monitor: 0s}}}}
{spec}"#
    )
}

#[track_caller]
fn wait(installed: &Installed, what: &str, object: &str) {
    installed.sandbox.kubectl(&["wait", "--timeout=180s", &format!("--for={what}"), object]).ok();
}

fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// Waits until a Stack's latest generation has this reason in its condition Ready, and gives the message.
#[track_caller]
fn await_reason(installed: &Installed, name: &str, reason: &str) -> String {
    // Only these fields are asked for, since a spec may be nested too deeply to parse.
    let ready = ["observedGeneration", "reason", "message"]
        .map(|field| format!(r#"{{.status.conditions[?(@.type=="Ready")].{field}}}"#));
    let format = format!("jsonpath={{.metadata.generation}}|{}", ready.join("|"));
    eventually_ok(&format!("the Stack {name} is {reason}"), || {
        let found = installed.sandbox.kubectl(&["get", "stack", name, "-o", &format]).ok().stdout;
        match found.splitn(4, '|').collect::<Vec<_>>()[..] {
            [wanted, seen, why, message] if wanted == seen && why == reason => Ok(message.to_owned()),
            _ => Err(found),
        }
    })
}

#[track_caller]
fn await_event(installed: &Installed, reason: &str, text: &str) {
    let selector = format!("--field-selector=involvedObject.kind=Stack,reason={reason}");
    eventually_ok(&format!("there is an event {reason} with {text:?}"), || {
        let found = installed.sandbox.kubectl(&["get", "events", &selector, "-o", "jsonpath={..message}"]).ok();
        if found.stdout.contains(text) { Ok(()) } else { Err(found) }
    });
}

/// Waits until `script` prints `expected` in a pod of the Deployment. One of the last version may still be ending.
#[track_caller]
fn await_inside(installed: &Installed, deployment: &str, script: &str, expected: &str) {
    eventually_ok(&format!("`{script}` prints {expected:?}"), || {
        let ran = installed.sandbox.kubectl(&["exec", &format!("deployment/{deployment}"), "--", "sh", "-c", script]);
        if ran.stdout.trim() == expected { Ok(()) } else { Err(ran) }
    });
}

/// The objects of these kinds that belong to a stack, as `kind/name`.
#[track_caller]
fn parts(installed: &Installed, kinds: &str) -> Vec<String> {
    let selector = "octocompose.dev/stack,!octocompose.dev/store";
    installed.sandbox.kubectl(&["get", kinds, "-l", selector, "-o", "name"]).ok().lines()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in {text:?}");
}

//! 100 Stack resources under one controller, which runs as a pod.

use std::time::{Duration, Instant};

use octo_tests::controller::Installed;
use octo_tests::{Backend, Running, Sandbox, lab};

use crate::measure::*;

const COUNT: usize = 100;

pub fn run() {
    let installed = Installed::new(1, "");
    let leader = installed.leader();
    let stack = |n: usize| {
        format!(
            "---\napiVersion: octocompose.dev/v1alpha1\nkind: Stack\nmetadata: {{name: s{n}}}\nspec:\n  octoctl: {{name: s{n}}}\n  \
             services: {{web: {{image: '@BUSYBOX@', command: [sleep, '3600'], expose: [80], stop_grace_period: 1s}}}}\n"
        )
    };
    let began = Instant::now();
    installed.apply(&(0..COUNT).map(stack).collect::<String>()).ok();
    let reasons = r#"jsonpath={range .items[*]}{.status.conditions[?(@.type=="Ready")].reason}{"\n"}{end}"#;
    until("every Stack is ready", || {
        std::thread::sleep(Duration::from_secs(1));
        installed.sandbox.kubectl(&["get", "stacks", "-o", reasons]).ok().lines() == ["Ready"; COUNT]
    });
    let (took, pid) = (began.elapsed(), installed.process_of(&leader));
    let (peak, used) = (figure(pid, "status", "\nVmHWM:") as f64 / 1024.0, cpu_time(pid));
    let text = format!("{}; the controller used {} of CPU, and at most {peak:.0} MB", shown(took), shown(used));
    state(&format!("{COUNT} Stacks of one service, until all are ready"), &text, None);
    let namespace = installed.sandbox.project().to_owned();
    let made = installed.sandbox.kubectl(&["get", "deployments,services", "-o", "json"]).ok().json();
    drop(installed);
    crate::helm::await_gone(&namespace);
    compare("the same, beside applying their objects", took, ("kubectl", with_kubectl(&made)), Some(1.2));
}

/// How long the objects of the list `made` take to be ready when kubectl applies them.
fn with_kubectl(made: &serde_json::Value) -> Duration {
    let sandbox = Sandbox::new(Backend::Kubernetes);
    let anew = |object: &serde_json::Value| {
        let metadata = serde_json::json!({"name": object["metadata"]["name"], "labels": object["metadata"]["labels"]});
        let mut spec = object["spec"].as_object().unwrap().clone();
        spec.retain(|key, value| key != "clusterIPs" && (key != "clusterIP" || value == "None"));
        serde_json::json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata, "spec": spec}).to_string()
    };
    let objects: String = made["items"].as_array().unwrap().iter().map(anew).collect();
    sandbox.kubectl(&["create", "namespace", sandbox.project()]).ok();
    let began = Instant::now();
    let apply = ["--namespace", sandbox.project(), "apply", "-f", "-"];
    Running::with_input(lab::kubectl_command().args(apply), objects.as_bytes()).wait().ok();
    let counts = r#"jsonpath={range .items[*]}{.status.availableReplicas}{"\n"}{end}"#;
    until("every Deployment is available", || {
        std::thread::sleep(Duration::from_secs(1));
        sandbox.kubectl(&["get", "deployments", "-o", counts]).ok().lines() == ["1"; COUNT]
    });
    let took = began.elapsed();
    crate::helm::await_removal(sandbox);
    took
}

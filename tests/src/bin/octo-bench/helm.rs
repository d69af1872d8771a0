//! Installing on Kubernetes, beside Helm.

use std::time::Duration;

use octo_tests::{Backend, Sandbox, lab};

use crate::measure::*;

const COUNT: usize = 20;
const TEMPLATE: &str = r#"
    {{- range $n := until COUNT }}
    ---
    apiVersion: apps/v1
    kind: Deployment
    metadata: {name: s{{ $n }} }
    spec:
      selector: {matchLabels: {app: s{{ $n }} } }
      template:
        metadata: {labels: {app: s{{ $n }} } }
        spec:
          terminationGracePeriodSeconds: 1
          containers: [{name: app, image: "@BUSYBOX@", args: [sleep, "3600"], ports: [{containerPort: 80}]}]
    ---
    apiVersion: v1
    kind: Service
    metadata: {name: s{{ $n }} }
    spec: {selector: {app: s{{ $n }} }, ports: [{port: 80}]}
    {{- end }}
"#;

fn helm(sandbox: &Sandbox) -> Duration {
    let namespace = ["--namespace", sandbox.project(), "--create-namespace"];
    time(sandbox.program("helm").args(["upgrade", "--install", "--wait", "bench", "chart"]).args(namespace))
}

/// Lets the cluster finish removing a sandbox's pods, so that the next measurement has it to itself.
pub fn await_removal(sandbox: Sandbox) {
    let namespace = sandbox.project().to_owned();
    drop(sandbox);
    await_gone(&namespace);
}

pub fn await_gone(namespace: &str) {
    lab::kubectl(&["wait", "--for=delete", "--timeout=3m", "namespace", namespace]);
}

pub fn run() {
    let [first, again, their_first, their_again] = medians(3, || {
        let [[first, again], [their_first, their_again]] = [|it: &Sandbox| time_ours(it, "start"), helm].map(|up| {
            let sandbox = Sandbox::new(Backend::Kubernetes);
            let keys = "image: '@BUSYBOX@', command: [sleep, '3600'], expose: [80], stop_grace_period: 1s";
            sandbox.stack(&services(COUNT, |_| keys.into()));
            sandbox.write("chart/Chart.yaml", "{apiVersion: v2, name: bench, version: 1.0.0}");
            sandbox.write("chart/templates/all.yaml", &TEMPLATE.replace("COUNT", &COUNT.to_string()));
            let times = [up(&sandbox), median((0..3).map(|_| up(&sandbox)))];
            await_removal(sandbox);
            times
        });
        [first, again, their_first, their_again]
    });
    compare("installing 20 services on Kubernetes", first, ("Helm", their_first), Some(0.5));
    compare("the same with nothing to change", again, ("Helm", their_again), Some(0.15));
}

//! 100 Stack resources under one controller, which runs as a pod.

use std::time::{Duration, Instant};

use octo_tests::controller::Installed;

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
    drop(installed);
    crate::helm::await_gone(&namespace);
}

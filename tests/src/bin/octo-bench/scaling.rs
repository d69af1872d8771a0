//! Large stack files.

use std::time::Duration;

use octo_tests::{Backend, Sandbox};

use crate::measure::*;

fn sandbox(count: usize) -> Sandbox {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let keys = |n: usize| {
        let parent = n.checked_sub(1).map(|n| format!("s{}", n / 10)).unwrap_or_default();
        format!(
            "image: 'example/app:1', command: [sleep, '3600'], restart: always, depends_on: [{parent}], \
             environment: {{ID: '{n}', MODE: '${{MODE:-fast}}'}}, labels: {{tier: web}}"
        )
    };
    sandbox.write("compose.yaml", &services(count, keys));
    sandbox
}

pub fn run() {
    let [small, large] = [1000, 10_000].map(sandbox);
    let show = |sandbox: &Sandbox| -> Duration { time(sandbox.bare_command().args(["config", "show"])) };
    let [ours, theirs, ours_large, plan, plan_large] = medians(5, || {
        let theirs = time(small.program("docker-compose").arg("config"));
        [show(&small), theirs, show(&large), time_ours(&small, "plan"), time_ours(&large, "plan")]
    });
    compare("`config show`, 1,000 services", ours, ("Compose", theirs), Some(0.04));
    compare("`config show`, 10,000 services", ours_large, ("on 1,000", ours), Some(12.0));
    compare("`plan`, 10,000 services", plan_large, ("on 1,000", plan), Some(12.0));
}

//! An update that goes through a chain of dependencies, one service after another.

use std::time::Duration;

use octo_tests::{Backend, Sandbox};

use crate::measure::*;

/// The time for each service.
fn update(count: usize) -> Duration {
    let sandbox = Sandbox::new(Backend::BareMetal);
    let keys = |n: usize| {
        let parent = n.checked_sub(1).map(|n| format!("s{n}")).unwrap_or_default();
        format!(
            "command: [sleep, '3600'], environment: {{V: old}}, depends_on: [{parent}], \
             deploy: {{update_config: {{monitor: 0s}}}}"
        )
    };
    let stack = services(count, keys);
    sandbox.stack(&stack);
    time_ours(&sandbox, "start");
    sandbox.stack(&stack.replace("V: old", "V: new"));
    time_ours(&sandbox, "start") / count as u32
}

pub fn run() {
    let [short, long] = medians(3, || [100, 1000].map(update));
    compare("updating a chain of 1,000 processes, for each", long, ("of 100", short), Some(1.5));
}

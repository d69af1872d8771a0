//! Capturing a gigabyte of log lines, and reading its end.

use std::time::Duration;

use octo_tests::{Backend, Sandbox};

use crate::measure::*;

/// Prints lines of 100 bytes.
fn flood(bytes: u64) -> String {
    format!("yes {} | head -c {bytes}", "x".repeat(99))
}

/// The time to capture so many bytes, the time of `logs --tail 100` afterwards, and the supervisor's peak memory.
fn capture(bytes: u64) -> (Duration, Duration, f64) {
    let sandbox = Sandbox::new(Backend::BareMetal);
    // Big enough that nothing is rotated away.
    let logging = "logging: {options: {max-size: 2g}}";
    // `idle` keeps the supervisor there to be measured.
    sandbox.stack(&format!(
        "services: {{idle: {{command: [sleep, '3600']}}, flood: {{command: [sh, -c, '{}'], octocompose: {{job: always}}, {logging}}}}}",
        flood(bytes)
    ));
    sandbox.run("start idle").ok();
    let took = time_ours(&sandbox, "start");
    let peak = our_processes(&sandbox).into_iter().map(|pid| figure(pid, "status", "\nVmHWM:")).max().unwrap();
    assert_eq!(sandbox.run("logs --tail 100").ok().lines().len(), 100);
    (took, median((0..9).map(|_| time_ours(&sandbox, "logs --tail 100"))), peak as f64 / 1024.0)
}

pub fn run() {
    let (gigabyte, mut peaks) = (1_000_000_000, [0.0; 2]);
    let [ours, redirect, tail, small_tail] = medians(3, || {
        let redirect = time(Sandbox::new(Backend::BareMetal).program("sh").args(["-c", &(flood(gigabyte) + " > log")]));
        let (large, small) = (capture(gigabyte), capture(gigabyte / 1000));
        peaks = [large.2, small.2];
        [large.0, redirect, large.1, small.1]
    });
    compare("capturing 1 GB of log lines", ours, ("a redirect to a file", redirect), Some(2.0));
    let [large, small] = peaks;
    ratio("peak memory for that", &format!("{large:.1} MB"), &format!("for 1 MB {small:.1} MB"), large / small, None);
    compare("`logs --tail 100` of 1 GB", tail, ("of 1 MB", small_tail), None);
}

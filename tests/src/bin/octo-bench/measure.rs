//! Timing, reading `/proc`, and the rows of the table.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use octo_tests::Sandbox;

/// How long `command` takes to succeed. Its output is read, and dropped.
pub fn time(command: &mut Command) -> Duration {
    let began = Instant::now();
    let output = command.stdin(Stdio::null()).output().unwrap();
    let took = began.elapsed();
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    took
}

/// How long `octoctl` takes with the words of `line`.
pub fn time_ours(sandbox: &Sandbox, line: &str) -> Duration {
    time(sandbox.command().args(line.split(' ')))
}

/// Polls far more often than tests do.
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(300), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(500));
    }
}

pub fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort();
    times[times.len() / 2]
}

/// The median of each of the times that `round` gives. Peers take turns within a round, so other load falls on all.
pub fn medians<const N: usize>(rounds: usize, mut round: impl FnMut() -> [Duration; N]) -> [Duration; N] {
    let all: Vec<_> = (0..rounds).map(|_| round()).collect();
    std::array::from_fn(|at| median(all.iter().map(|times| times[at])))
}

/// A stack of the services `s0`, `s1` and so on, each with these keys in flow style.
pub fn services(count: usize, keys: impl Fn(usize) -> String) -> String {
    (0..count).fold("services:\n".to_owned(), |text, n| text + &format!("  s{n}: {{{}}}\n", keys(n)))
}

/// The number after `key` in a file of `/proc/PID`; 0 if the process has ended.
pub fn figure(pid: u32, file: &str, key: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    text.split_once(key).map_or(0, |(_, rest)| rest.split_whitespace().next().unwrap().parse().unwrap())
}

/// The time for which a process's live threads have run.
pub fn cpu_time(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let nanos = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(nanos.map(|text| text.split(' ').next().unwrap().parse::<u64>().unwrap()).sum())
}

/// The proportional set size of these processes together.
pub fn megabytes(pids: impl IntoIterator<Item = u32>) -> f64 {
    pids.into_iter().map(|pid| figure(pid, "smaps_rollup", "\nPss:")).sum::<u64>() as f64 / 1024.0
}

/// The sandbox's processes that are ours rather than services.
pub fn our_processes(sandbox: &Sandbox) -> Vec<u32> {
    let is_ours = |pid: &u32| std::fs::read_link(format!("/proc/{pid}/exe")).ok() == Some(octo_tests::octoctl());
    sandbox.processes().into_iter().map(|(pid, _)| pid).filter(is_ours).collect()
}

/// Prints two times, and whether their ratio is within `target`.
pub fn compare(what: &str, ours: Duration, (peer, theirs): (&str, Duration), target: Option<f64>) {
    ratio(what, &shown(ours), &format!("{peer} {}", shown(theirs)), ours.div_duration_f64(theirs), target);
}

pub fn ratio(what: &str, ours: &str, beside: &str, ratio: f64, target: Option<f64>) {
    let (wanted, met) = target.map_or((String::new(), ""), |target| (target.to_string(), verdict(ratio <= target)));
    println!("| {what} | {ours} | {beside} | {ratio:.3} | {wanted} | {met} |");
}

/// Prints two rates, and whether their ratio is at least `target`.
pub fn compare_rates(what: &str, ours: f64, (peer, theirs): (&str, f64), target: f64) {
    let ratio = ours / theirs;
    println!(
        "| {what} | {ours:.0} | {peer} {theirs:.0} | {ratio:.3} | at least {target} | {} |",
        verdict(ratio >= target)
    );
}

/// Prints a figure that has no peer.
pub fn state(what: &str, ours: &str, target: Option<(&str, bool)>) {
    let (wanted, met) = target.map_or(("", ""), |(wanted, met)| (wanted, verdict(met)));
    println!("| {what} | {ours} | | | {wanted} | {met} |");
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

pub fn shown(time: Duration) -> String {
    if time < Duration::from_secs(1) { format!("{time:.1?}") } else { format!("{time:.2?}") }
}

//! Finds the processes of the suite's units on this host without asking their operator, by a variable that they have.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Its value is the check's random tag, and then the unit's name.
pub const VARIABLE: &str = "OCTO_CONFORMANCE_UNIT";

/// The live processes whose [`VARIABLE`] begins with `prefix`.
fn tagged(prefix: &str) -> Vec<i32> {
    let wanted = format!("{VARIABLE}={prefix}");
    let has_tag = |pid: &i32| {
        let variables = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        variables.split(|byte| *byte == 0).any(|variable| variable.starts_with(wanted.as_bytes()))
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(has_tag).collect()
}

/// The id and name of each of them.
pub fn list(prefix: &str) -> Vec<String> {
    let describe = |pid| {
        let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        format!("{pid} {}", name.trim_end())
    };
    tagged(prefix).into_iter().map(describe).collect()
}

/// Kills them, and those that they start meanwhile.
pub async fn kill_all(prefix: &str) {
    for _ in 0..100 {
        let left = tagged(prefix);
        if left.is_empty() {
            return;
        }
        for pid in left {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

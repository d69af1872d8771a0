use std::fmt::{Debug, Display};
use std::time::{Duration, Instant};

/// How long a condition may take to come true on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls `attempt` until it gives `Ok`. After [`PATIENCE`] it panics with `what` and the last error.
#[track_caller]
pub fn eventually_ok<T, E: Display>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) if began.elapsed() > PATIENCE => panic!("gave up waiting until {what}: {last}"),
            Err(_) => std::thread::sleep(pause),
        }
        pause = (pause * 2).min(Duration::from_millis(250));
    }
}

/// Polls `condition` until it holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_ok(what, || condition().then_some(()).ok_or("it never happened"));
}

/// Polls `read` until it gives `expected`.
#[track_caller]
pub fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(what: &str, expected: U, mut read: impl FnMut() -> T) {
    eventually_ok(what, || {
        let found = read();
        if found == expected { Ok(()) } else { Err(format!("expected {expected:?}, last saw {found:?}")) }
    });
}

//! Spaces out attempts at something that keeps going wrong.

use std::time::Duration;

use tokio::time::Instant;

const LONGEST: Duration = Duration::from_secs(60);
/// After this long without need of an attempt, earlier ones are forgotten.
const QUIET: Duration = Duration::from_secs(60);

/// The wait after an attempt doubles from a second to a minute.
#[derive(Debug, Default)]
pub(super) struct Backoff {
    attempts: u32,
    next: Option<Instant>,
}

impl Backoff {
    pub fn is_due(&self) -> bool {
        self.next.is_none_or(|next| next <= Instant::now())
    }

    pub fn is_forgotten(&self) -> bool {
        self.next.is_none_or(|next| next.elapsed() > QUIET)
    }

    /// Notes an attempt. The first `free` in a row cost no wait.
    pub fn attempted(&mut self, free: u32) {
        self.attempts = if self.is_forgotten() { 1 } else { self.attempts.saturating_add(1) };
        let wait = self.attempts.checked_sub(free + 1).map(|doublings| Duration::from_secs(1 << doublings.min(6)));
        self.next = Some(Instant::now() + wait.unwrap_or_default().min(LONGEST));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_up_to_a_cap_after_the_free_attempts() {
        let mut backoff = Backoff::default();
        for seconds in [0, 0, 1, 2, 4, 8, 16, 32, 60, 60] {
            let before = Instant::now();
            backoff.attempted(2);
            let set_at = backoff.next.unwrap() - Duration::from_secs(seconds);
            assert!((before..=Instant::now()).contains(&set_at));
        }
    }
}

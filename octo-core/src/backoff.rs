//! Waits between attempts.

use std::time::Duration;

/// Waits that double with each attempt, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    has_jitter: bool,
    attempts: u32,
}

impl Backoff {
    /// Waits from `first` up to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, has_jitter: false, attempts: 0 }
    }

    /// Shortens each wait by up to a quarter, at random, so that clients which failed together don't return together.
    pub const fn with_jitter(self) -> Self {
        Self { has_jitter: true, ..self }
    }

    /// The wait that follows `earlier` others, without jitter.
    pub fn after(&self, earlier: u32) -> Duration {
        self.first.saturating_mul(2_u32.saturating_pow(earlier)).min(self.longest)
    }

    /// Counts an attempt, and gives the wait that follows it.
    pub fn next_wait(&mut self) -> Duration {
        let wait = self.after(self.attempts);
        self.attempts = self.attempts.saturating_add(1);
        let random = if self.has_jitter { getrandom::u32().unwrap_or_default() } else { 0 };
        wait - (wait / 4).mul_f64(f64::from(random) / f64::from(u32::MAX))
    }

    /// Sleeps for [`Self::next_wait`].
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_wait()).await;
    }

    /// Whether no attempt has been counted since it was made or reset.
    pub fn is_fresh(&self) -> bool {
        self.attempts == 0
    }

    /// Begins again with the first wait.
    pub fn reset(&mut self) {
        self.attempts = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECONDS: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));

    #[test]
    fn waits_double_up_to_the_limit_until_a_reset() {
        let mut backoff = SECONDS;
        assert_eq!([(); 5].map(|()| backoff.next_wait().as_secs()), [1, 2, 4, 5, 5]);
        assert_eq!(backoff.after(u32::MAX).as_secs(), 5);
        backoff.reset();
        assert_eq!(backoff.next_wait().as_secs(), 1);
    }

    #[test]
    fn jitter_takes_off_at_most_a_quarter() {
        let waits = [(); 100].map(|()| SECONDS.with_jitter().next_wait());
        assert!(waits.iter().all(|wait| (750..=1000).contains(&wait.as_millis())), "{waits:?}");
        assert!(waits.iter().any(|wait| *wait != waits[0]));
    }
}

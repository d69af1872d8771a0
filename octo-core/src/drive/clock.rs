//! The planner's time.

use std::time::Duration;

use tokio::time::Instant;

use super::tool::UNLIMITED;
use crate::Timestamp;
use crate::plan::world::later;

/// The time of day, going by tokio's clock, which never jumps and which tests can turn.
pub(super) struct Clock {
    origin: Timestamp,
    began: Instant,
}

impl Clock {
    pub fn new() -> Self {
        Self { origin: Timestamp::now(), began: Instant::now() }
    }

    pub fn now(&self) -> Timestamp {
        later(self.origin, self.began.elapsed())
    }

    pub fn instant(&self, time: Timestamp) -> Instant {
        let since = Duration::try_from(time.duration_since(self.origin)).unwrap_or_default();
        self.began + since.min(self.began.elapsed() + UNLIMITED)
    }
}

//! Writes a unit's output to disk, in [core's format](octo_core::operator::log).

#[cfg(test)]
mod tests;
mod writer;

use octo_core::model::{ByteSize, Service};
use octo_core::operator::Finding;
pub use octo_core::operator::log::Reader;
use octo_core::{Error, Result};
use serde::{Deserialize, Serialize};
pub use writer::Writer;

/// How much of a log is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The bytes of one segment.
    pub size: u64,
    /// How many segments.
    pub count: usize,
}

impl Default for Retention {
    fn default() -> Self {
        Self { size: 16 << 20, count: 4 }
    }
}

impl Retention {
    /// From the options `max-size` and `max-file` of the service's `logging`.
    pub fn of(service: &Service) -> Result<Self> {
        let option = |name| service.logging.as_ref().and_then(|logging| logging.options.get(name));
        let mut retention = Self::default();
        if let Some(size) = option("max-size") {
            retention.size = u64::try_from(size.parse::<ByteSize>()?.0).unwrap_or(u64::MAX).max(4096);
        }
        if let Some(count) = option("max-file") {
            let bad = |_| Error::config(format!("`{count}` is not a number of files")).with_hint("write it as 3");
            // With a single segment, the last lines would be gone just after a rotation.
            retention.count = count.parse::<usize>().map_err(bad)?.max(2);
        }
        Ok(retention)
    }

    /// What is wrong with, or ignored in, the service's `logging`.
    pub fn finding(name: &str, service: &Service) -> Option<Finding> {
        let (logging, path) = (service.logging.as_ref()?, ["services", name, "logging"]);
        if let Err(error) = Self::of(service) {
            return Some(Finding::error(&path, error.message(), error.hint().unwrap_or_default()));
        }
        let to_files = logging.driver.as_deref().is_none_or(|driver| ["json-file", "local"].contains(&driver));
        let known = logging.options.keys().all(|key| key == "max-size" || key == "max-file");
        let message = "a process logs to local files, and only the options `max-size` and `max-file` apply";
        (!to_files || !known)
            .then(|| Finding::warning(&path, message, "move it under `octocompose.operators.docker-compose`"))
    }
}

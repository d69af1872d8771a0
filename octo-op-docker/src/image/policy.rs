//! When an image is pulled.

use std::time::Duration;

use octo_core::model::{Service, Span};
use octo_core::{Error, Result};

/// A service's `pull_policy`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Policy {
    Missing,
    Always,
    Never,
    Build,
    Every(Duration),
}

impl Policy {
    pub fn of(service: &Service) -> Result<Self> {
        let every = |span: &str| span.parse().map(|span: Span| Self::Every(span.0));
        match service.pull_policy.as_deref().unwrap_or("missing") {
            "missing" | "if_not_present" => Ok(Self::Missing),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            "build" => Ok(Self::Build),
            "daily" => every("1d"),
            "refresh" => every(service.pull_refresh_after.as_deref().unwrap_or("1d"))
                .map_err(|error| error.context("`pull_refresh_after`")),
            "weekly" => every("1w"),
            other => other.strip_prefix("every_").and_then(|span| every(span).ok()).ok_or_else(|| {
                Error::config(format!("`{other}` is not a pull policy"))
                    .with_hint("use missing, always, never, build, daily, weekly or every_DURATION")
            }),
        }
    }
}

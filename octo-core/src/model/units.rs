use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

/// Serialises a type as its `Display` text, and reads that text or a bare number.
macro_rules! as_text {
    ($($name:ident),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = match serde_json::Value::deserialize(deserializer)? {
                    serde_json::Value::String(text) => text,
                    other => other.to_string(),
                };
                text.parse().map_err(|error: Error| serde::de::Error::custom(error.message()))
            }
        }
    )*};
}
as_text!(Span, ByteSize, Restart);

/// A length of time, written as Go does: `1m30s`, `250ms`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    /// The length of `span`, or `seconds` if it isn't set.
    pub fn or_seconds(span: Option<Span>, seconds: u64) -> Duration {
        span.map_or(Duration::from_secs(seconds), |span| span.0)
    }
}

/// Splits the leading number off `text`.
fn number(text: &str) -> Option<(f64, &str)> {
    let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((digits.parse().ok()?, rest))
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        const UNITS: [(&str, f64); 9] = [
            ("ns", 1.0),
            ("us", 1e3),
            ("µs", 1e3),
            ("ms", 1e6),
            ("s", 1e9),
            ("m", 60e9),
            ("h", 3600e9),
            ("d", 86_400e9),
            ("w", 604_800e9),
        ];
        let bad = || Error::config(format!("`{text}` is not a duration")).with_hint("write it as 500ms, 10s or 1m30s");
        let (mut rest, mut nanos) = (if text == "0" { "0s" } else { text }, 0.0);
        loop {
            let (count, after) = number(rest).ok_or_else(bad)?;
            let (unit, size) = UNITS.iter().find(|(unit, _)| after.starts_with(unit)).ok_or_else(bad)?;
            (rest, nanos) = (&after[unit.len()..], nanos + count * size);
            if rest.is_empty() {
                return (nanos < i64::MAX as f64)
                    .then(|| Self(Duration::from_nanos(nanos.round() as u64)))
                    .ok_or_else(bad);
            }
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (nanos, seconds) = (self.0.as_nanos(), self.0.as_secs());
        let last = (nanos % 60_000_000_000) as f64 / 1e9;
        match nanos {
            0 => write!(f, "0s"),
            1..1_000 => write!(f, "{nanos}ns"),
            1_000..1_000_000 => write!(f, "{}µs", nanos as f64 / 1e3),
            1_000_000..1_000_000_000 => write!(f, "{}ms", nanos as f64 / 1e6),
            _ if seconds < 60 => write!(f, "{last}s"),
            _ if seconds < 3600 => write!(f, "{}m{last}s", seconds / 60),
            _ => write!(f, "{}h{}m{last}s", seconds / 3600, seconds / 60 % 60),
        }
    }
}

/// A number of bytes, read from `512m`, `1.5GB` or `2Gi`, all in powers of 1024. -1 means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub i64);

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = || Error::config(format!("`{text}` is not a size")).with_hint("write it as 512m or 2g");
        if let Ok(bytes @ -1..) = text.parse() {
            return Ok(Self(bytes));
        }
        let (count, unit) = number(text).ok_or_else(bad)?;
        let unit = unit.trim_start().to_ascii_lowercase();
        let prefix = unit.strip_suffix('b').unwrap_or(&unit);
        let prefix = prefix.strip_suffix('i').unwrap_or(prefix);
        let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix).ok_or_else(bad)?;
        let bytes = count * 1024_f64.powi(power as i32);
        (bytes < i64::MAX as f64).then_some(Self(bytes as i64)).ok_or_else(bad)
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// When a service that ended is started again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restart {
    /// Never.
    #[default]
    No,
    /// Whatever its exit status.
    Always,
    /// As `Always`, but a service stopped by hand stays so when the backend restarts.
    UnlessStopped,
    /// After a status other than 0, at most this many times.
    OnFailure(Option<u32>),
}

impl Restart {
    /// Whether a service that has been restarted `restarts` times and ended with `status` runs again.
    pub fn applies(self, status: i32, restarts: u32) -> bool {
        match self {
            Self::No => false,
            Self::Always | Self::UnlessStopped => true,
            Self::OnFailure(limit) => status != 0 && limit.is_none_or(|limit| restarts < limit),
        }
    }
}

impl FromStr for Restart {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let limit = text.strip_prefix("on-failure:").and_then(|limit| limit.parse().ok());
        match text {
            "no" | "none" | "false" | "" => Ok(Self::No),
            "always" | "any" => Ok(Self::Always),
            "unless-stopped" => Ok(Self::UnlessStopped),
            _ if text == "on-failure" || limit.is_some() => Ok(Self::OnFailure(limit.filter(|limit| *limit > 0))),
            _ => Err(Error::config(format!("`{text}` is not a restart policy"))
                .with_hint("use no, always, unless-stopped, on-failure or on-failure:N")),
        }
    }
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::No => f.write_str("no"),
            Self::Always => f.write_str("always"),
            Self::UnlessStopped => f.write_str("unless-stopped"),
            Self::OnFailure(None) => f.write_str("on-failure"),
            Self::OnFailure(Some(limit)) => write!(f, "on-failure:{limit}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_read_and_print_as_composes_do() {
        for (text, shown) in [("90s", "1m30s"), ("0", "0s"), ("0.25s", "250ms"), ("1h", "1h0m0s"), ("1m1.5s", "1m1.5s")]
        {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), shown);
        }
        for (text, bytes) in [("512m", 512 << 20), ("1.5GB", 3 << 29), ("2Gi", 2 << 30), ("-1", -1), ("10b", 10)] {
            assert_eq!(text.parse::<ByteSize>().unwrap().0, bytes);
        }
        for bad in ["", "10", "s", "1x", "99999999999999h"] {
            assert!(bad.parse::<Span>().is_err(), "{bad}");
        }
    }
}

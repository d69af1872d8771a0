//! The small languages of flags' values.

use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, civil};

/// `90`, `90s` or `1m30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = || text.parse::<u32>().ok().map(|seconds| Duration::from_secs(seconds.into()));
    let days = || Some(Duration::from_secs(u64::from(text.strip_suffix('d')?.parse::<u32>().ok()?) * 86_400));
    let spelled = || text.parse::<SignedDuration>().ok()?.try_into().ok();
    // Longer ones would overflow a deadline.
    let sane = |duration: &Duration| duration.as_secs() <= u32::MAX.into();
    seconds().or_else(days).or_else(spelled).filter(sane).ok_or_else(|| "expected a duration such as 30s or 5m".into())
}

/// A time, a local date and time, Unix seconds, or a duration ago.
pub fn moment(text: &str) -> Result<Timestamp, String> {
    let local = || Some(text.parse::<civil::DateTime>().ok()?.to_zoned(TimeZone::system()).ok()?.timestamp());
    let unix = || Timestamp::from_duration(SignedDuration::try_from_secs_f64(text.parse().ok()?).ok()?).ok();
    let ago = || Timestamp::now().checked_sub(duration(text).ok()?).ok();
    let found = text.parse().ok().or_else(unix).or_else(local).or_else(ago);
    found.ok_or_else(|| "expected a duration such as 10m, or a time such as 2030-01-02T15:04:05Z".into())
}

/// A number of lines, or `all`.
pub fn tail(text: &str) -> Result<usize, String> {
    if text == "all" || text == "-1" {
        Ok(usize::MAX)
    } else {
        text.parse().map_err(|_| "expected a number, or `all`".into())
    }
}

/// Seconds, of which a negative number means for ever.
pub fn grace(text: &str) -> Result<Duration, String> {
    let seconds: i32 = text.parse().map_err(|_| "expected a number of seconds")?;
    Ok(Duration::from_secs(u64::try_from(seconds).unwrap_or(i32::MAX.unsigned_abs().into())))
}

/// `HUP`, `SIGHUP`, `1` or `RTMIN+3`.
pub fn signal(text: &str) -> Result<i32, String> {
    let name = text.to_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let named = || format!("SIG{name}").parse::<nix::sys::signal::Signal>().ok().map(|signal| signal as i32);
    let real_time = || {
        Some(
            34 + name
                .strip_prefix("RTMIN")
                .map(|offset| offset.parse::<u8>().map(i32::from).ok().or(offset.is_empty().then_some(0)))??,
        )
    };
    let number = text.parse().ok().or_else(named).or_else(real_time);
    number
        .filter(|number| (1..=64).contains(number))
        .ok_or_else(|| "expected a signal, such as HUP, SIGUSR1 or 15".into())
}

pub fn assignment(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or_else(|| "expected NAME=VALUE".into())
}

pub fn count(text: &str) -> Result<(String, u32), String> {
    let pair = assignment(text).ok().and_then(|(service, count)| Some((service, count.parse().ok()?)));
    pair.ok_or_else(|| "expected SERVICE=COUNT, such as web=3".into())
}

/// A container port, and the local port that leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// 0 is any free port.
    pub local: u16,
    pub target: u16,
}

/// `PORT`, `LOCAL:PORT` or `:PORT`.
pub fn mapping(text: &str) -> Option<Mapping> {
    let (local, target) = text.split_once(':').unwrap_or((text, text));
    let local = if local.is_empty() { 0 } else { local.parse().ok()? };
    Some(Mapping { local, target: target.parse().ok().filter(|port| *port > 0)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        for (text, seconds) in [("90", 90), ("1m30s", 90), ("2h", 7200), ("1d", 86_400)] {
            assert_eq!(duration(text), Ok(Duration::from_secs(seconds)));
        }
        for text in ["", "-5s", "soon", "99999999999999h", "4000000000d"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn moments() {
        assert_eq!(moment("1970-01-01T01:00:00+01:00"), Ok(Timestamp::UNIX_EPOCH));
        assert_eq!(moment("1700000000").unwrap().as_second(), 1_700_000_000);
        assert!(moment("1h").unwrap() < moment("1m").unwrap());
        assert!(moment("2020-01-02").is_ok() && moment("yesterday").is_err());
    }

    #[test]
    fn mappings() {
        let pair = |text| mapping(text).map(|found| (found.local, found.target));
        assert_eq!([pair("80"), pair("8080:80"), pair(":80")], [Some((80, 80)), Some((8080, 80)), Some((0, 80))]);
        assert_eq!([pair("web"), pair("1:"), pair("70000")], [None; 3]);
    }
}

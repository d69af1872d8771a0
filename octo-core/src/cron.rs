//! Cron rules: five fields or an `@` name, in UTC, read as Kubernetes reads them.

use std::str::FromStr;

use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::{Error, Result, Timestamp};

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
/// Eight years can pass between two leap days.
const SEARCHED_DAYS: usize = 366 * 9;

/// When something runs. Each field has a bit for each value that matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rule {
    minutes: u64,
    hours: u64,
    days: u64,
    months: u64,
    weekdays: u64,
    /// Both fields for days are restricted, and then either may match.
    either_day: bool,
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let fields = match text.trim() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            other => other,
        };
        Self::from_fields(fields).map_err(|why| {
            Error::config(format!("`{text}` is not a cron rule: {why}")).with_hint(
                "write MINUTE HOUR DAY MONTH WEEKDAY in UTC, such as \"0 3 * * *\", or @hourly, @daily, @weekly, \
                 @monthly or @yearly",
            )
        })
    }
}

impl Rule {
    fn from_fields(text: &str) -> Result<Self, String> {
        let [minutes, hours, days, months, weekdays] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("it must have five fields".into());
        };
        let unrestricted = |field: &str| field.split(',').any(|part| ["*", "?", "*/1"].contains(&part));
        let rule = Self {
            minutes: field(minutes, "minute", 0, 59, &[])?,
            hours: field(hours, "hour", 0, 23, &[])?,
            days: field(days, "day", 1, 31, &[])?,
            months: field(months, "month", 1, 12, &MONTHS)?,
            weekdays: field(weekdays, "weekday", 0, 6, &WEEKDAYS)?,
            either_day: !unrestricted(days) && !unrestricted(weekdays),
        };
        rule.next_after(Timestamp::UNIX_EPOCH).map(|_| rule).ok_or_else(|| "there is no such day".into())
    }

    /// The first matching minute that begins after `time`. There is none only at the end of the calendar.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let now = TimeZone::UTC.to_datetime(time);
        let days = std::iter::successors(Some(now.date()), |day| day.tomorrow().ok()).take(SEARCHED_DAYS);
        let mut moments = days.filter(|day| self.matches_day(*day)).flat_map(|day| {
            let hours = (0..24).filter(|hour| has(self.hours, *hour));
            hours.flat_map(move |hour| {
                (0..60).filter(|minute| has(self.minutes, *minute)).map(move |minute| day.at(hour, minute, 0, 0))
            })
        });
        TimeZone::UTC.to_timestamp(moments.find(|moment| *moment > now)?).ok()
    }

    fn matches_day(&self, date: Date) -> bool {
        let (day, weekday) = (has(self.days, date.day()), has(self.weekdays, date.weekday().to_sunday_zero_offset()));
        has(self.months, date.month()) && if self.either_day { day || weekday } else { day && weekday }
    }
}

fn has(bits: u64, value: i8) -> bool {
    bits >> value & 1 == 1
}

/// The bits of a list of `*`, `N` and `N-M`, each perhaps with `/STEP`. `names` are counted from `min`.
fn field(text: &str, what: &str, min: usize, max: usize, names: &[&str]) -> Result<u64, String> {
    let value = |word: &str| {
        let named = names.iter().position(|name| name.eq_ignore_ascii_case(word)).map(|index| index + min);
        let value = named.or_else(|| word.parse().ok()).filter(|value| (min..=max).contains(value));
        value.ok_or_else(|| format!("the {what} must be from {min} to {max}, not `{word}`"))
    };
    let mut bits = 0;
    for part in text.split(',') {
        let (range, step) = part.split_once('/').map_or((part, None), |(range, step)| (range, Some(step)));
        let (first, last) = match range.split_once('-') {
            Some((first, last)) => (value(first)?, value(last)?),
            None if range == "*" || range == "?" => (min, max),
            None => (value(range)?, if step.is_some() { max } else { value(range)? }),
        };
        if first > last {
            return Err(format!("the range `{range}` runs backwards"));
        }
        let step = step.unwrap_or("1").parse::<usize>().ok().filter(|step| *step > 0);
        let step = step.ok_or_else(|| format!("the step of `{part}` must be a number from 1"))?;
        bits = (first..=last).step_by(step).fold(bits, |bits, value| bits | 1 << value);
    }
    Ok(bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_next_minute() {
        // A Friday.
        let now = "2027-01-15T10:30:00Z".parse().unwrap();
        for (rule, next) in [
            ("* * * * *", "2027-01-15T10:31"),
            ("30 10 * * *", "2027-01-16T10:30"),
            ("*/20 9-17/2 * * *", "2027-01-15T11:00"),
            ("5/30 * * * *", "2027-01-15T10:35"),
            ("0 3 * * MON-wed", "2027-01-18T03:00"),
            ("0 0 1,20 * sun", "2027-01-17T00:00"),
            ("0 0 29 feb ?", "2028-02-29T00:00"),
            ("@hourly", "2027-01-15T11:00"),
            ("@weekly", "2027-01-17T00:00"),
            ("@yearly", "2028-01-01T00:00"),
        ] {
            let found = rule.parse::<Rule>().unwrap().next_after(now).unwrap();
            assert_eq!(found.to_string(), format!("{next}:00Z"), "{rule}");
        }
    }

    #[test]
    fn says_what_is_wrong() {
        for (rule, why) in [
            ("* * * *", "five fields"),
            ("@reboot", "five fields"),
            ("60 * * * *", "from 0 to 59"),
            ("* * 0 * *", "from 1 to 31"),
            ("*/0 * * * *", "step"),
            ("9-1 * * * *", "backwards"),
            ("1,,2 * * * *", "minute"),
            ("0 0 30 2 *", "no such day"),
        ] {
            let error = rule.parse::<Rule>().unwrap_err();
            assert!(error.message().contains(why), "{rule}: {error}");
        }
    }
}

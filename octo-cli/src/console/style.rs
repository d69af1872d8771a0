//! Colours, and small pieces of text for people.

use std::sync::LazyLock;

use octo_core::Timestamp;
use octo_core::event::EventKind;
use octo_core::text::printable;
use regex_lite::{Captures, Regex};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Busy,
    Bad,
    Faint,
    Strong,
    /// One of several colours that tell things apart.
    Series(usize),
}

impl Tone {
    pub fn of_event(kind: EventKind) -> Self {
        match kind {
            EventKind::Crashed | EventKind::Unhealthy | EventKind::Failed => Self::Bad,
            EventKind::RolledBack | EventKind::Drifted | EventKind::Restarted => Self::Busy,
            _ => Self::Good,
        }
    }
}

/// Whether colours are on.
#[derive(Clone, Copy)]
pub struct Palette(pub bool);

impl Palette {
    pub fn paint(self, tone: Tone, text: &str) -> String {
        let code = match tone {
            _ if !self.0 => return text.to_owned(),
            Tone::Plain => return text.to_owned(),
            Tone::Good => 32,
            Tone::Busy => 33,
            Tone::Bad => 31,
            Tone::Faint => 2,
            Tone::Strong => 1,
            Tone::Series(index) => [36, 33, 32, 35, 34, 96, 93, 92, 95, 94][index % 10],
        };
        format!("\x1b[{code}m{text}\x1b[0m")
    }
}

/// Users' text as one harmless line.
pub fn one_line(text: &str) -> String {
    printable(text.trim_end()).replace('\n', "\\n").replace('\t', " ")
}

/// A log line for a terminal: its colours stay if they are on, and any other control code is spelled out.
pub fn tame(bytes: &[u8], palette: Palette) -> String {
    let text = String::from_utf8_lossy(bytes.strip_suffix(b"\r").unwrap_or(bytes));
    let mut pieces = text.split('\x1b');
    let (mut safe, mut coloured) = (printable(pieces.next().unwrap_or_default()), false);
    for piece in pieces {
        let colour = piece.strip_prefix('[').and_then(|rest| rest.split_once('m'));
        match colour.filter(|(code, _)| code.bytes().all(|byte| byte.is_ascii_digit() || byte == b';' || byte == b':'))
        {
            Some((code, rest)) if palette.0 => {
                coloured = true;
                safe.extend(["\x1b[", code, "m", &printable(rest)]);
            }
            Some((_, rest)) => safe.push_str(&printable(rest)),
            None => safe.extend(["\\e", &printable(piece)]),
        }
    }
    if coloured { safe + "\x1b[0m" } else { safe }
}

/// A line that was written for a screen, without its moves, titles and links, and without what it has written over.
pub fn settled(bytes: &[u8]) -> Vec<u8> {
    static CODES: LazyLock<Regex> = LazyLock::new(|| {
        let (sequence, command, short) = (r"\[[0-?]*[ -/]*[@-~]", r"\][^\x07\x1b]*(\x07|\x1b\\)", r"[(-+].|[=>78c]");
        Regex::new(&format!(r"\x1b({sequence}|{command}|{short})")).expect("the pattern is valid")
    });
    let text = String::from_utf8_lossy(bytes);
    let colours = CODES.replace_all(&text, |code: &Captures| {
        let is_colour = code[0].ends_with('m') && code[0].starts_with("\x1b[") && !code[0].starts_with("\x1b[>");
        if is_colour { code[0].to_owned() } else { String::new() }
    });
    colours.rsplit('\r').find(|part| !tame(part.as_bytes(), Palette(false)).is_empty()).unwrap_or_default().into()
}

/// Whether a person's answer to a question agrees.
pub fn is_yes(answer: &str) -> bool {
    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub fn few(names: &[String]) -> String {
    match names.split_at_checked(6) {
        Some((first, rest)) if rest.len() > 1 => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

pub fn local_time(time: Timestamp) -> String {
    time.to_zoned(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// How long ago, roughly.
pub fn age(since: Timestamp) -> String {
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// `HOST:PORT`, with brackets round an IPv6 address.
pub fn address(host: &str, port: u16) -> String {
    match host {
        "" => format!("0.0.0.0:{port}"),
        _ if host.contains(':') && !host.starts_with('[') => format!("[{host}]:{port}"),
        _ => format!("{host}:{port}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_for_a_screen_keeps_what_would_stay_on_it() {
        let line = b"10%\r\x1b[K\x1b]0;title\x07\x1b[32mdone\x1b(B\x1b[m\x1b[?25h\r";
        assert_eq!(settled(line), b"\x1b[32mdone\x1b[m");
    }

    #[test]
    fn logs_keep_only_their_colours() {
        let line = b"\x1b[1;31mred\x1b]0;title\x07 \x1b[2Jmore\xff\r";
        assert_eq!(tame(line, Palette(true)), "\x1b[1;31mred\\e]0;title\\u{7} \\e[2Jmore\u{fffd}\x1b[0m");
        assert_eq!(tame(line, Palette(false)), "red\\e]0;title\\u{7} \\e[2Jmore\u{fffd}");
        assert_eq!(tame("\u{9b}2J\x1b".as_bytes(), Palette(true)), "\\u{9b}2J\\e");
    }
}

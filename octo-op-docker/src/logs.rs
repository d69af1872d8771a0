//! Turns the engine's log messages into whole lines.

use bollard::container::LogOutput;
use bollard::query_parameters::LogsOptions;
use futures::{StreamExt, stream};
use octo_core::operator::{LogLine, LogOptions, LogStream};
use octo_core::{Error, Result, Timestamp};

use crate::project::Project;

/// The engine cuts a line into messages of this length, each with a time of its own.
const MESSAGE: usize = 16 * 1024;
/// A longer line is given in parts, to bound memory.
const LONGEST: usize = 16 << 20;

impl Project {
    pub async fn log_lines(&self, id: &str, options: &LogOptions) -> Result<LogStream> {
        let seen = self.inspect(id).await?.ok_or_else(|| Error::not_found(format!("the container {id} is gone")))?;
        let driver = seen.host_config.and_then(|host| host.log_config?.typ);
        if driver.as_deref() == Some("none") {
            return Ok(stream::empty().boxed());
        }
        let request = LogsOptions {
            follow: options.follow,
            stdout: true,
            stderr: true,
            timestamps: true,
            // Whole seconds here; `Lines` drops the rest.
            since: options.since.and_then(|since| since.as_second().max(0).try_into().ok()).unwrap_or(0),
            tail: options.tail.map_or("all".into(), |count| count.to_string()),
            until: 0,
        };
        let terminal = seen.config.and_then(|config| config.tty) == Some(true);
        let mut lines = Lines { since: options.since, terminal, ..Lines::default() };
        let fault = self.client.fault("read logs");
        let messages = self.client.api()?.logs(id, Some(request)).map(Some).chain(stream::iter([None]));
        let batches = messages.map(move |message| match message {
            Some(Ok(message)) => lines.push(&message).into_iter().map(Ok).collect(),
            Some(Err(error)) => vec![Err(fault(error))],
            None => lines.finish().into_iter().map(Ok).collect(),
        });
        Ok(batches.flat_map(stream::iter).boxed())
    }
}

#[derive(Default)]
struct Lines {
    since: Option<Timestamp>,
    terminal: bool,
    latest: Option<Timestamp>,
    /// The unfinished lines of stdout and stderr.
    open: [Option<LogLine>; 2],
}

impl Lines {
    fn push(&mut self, message: &LogOutput) -> Vec<LogLine> {
        let stream = usize::from(matches!(message, LogOutput::StdErr { .. }));
        let (mut rest, mut lines): (&[u8], _) = (message.as_ref(), vec![]);
        while !rest.is_empty() {
            let (time, text) = split_time(rest);
            // A terminal's log has no frames, so the messages of a long line come as one.
            let cut = self.terminal && text.len() > MESSAGE && split_time(&text[MESSAGE..]).0.is_some();
            let (text, after) = text.split_at(if cut { MESSAGE } else { text.len() });
            rest = after;
            let time = time.or(self.latest).unwrap_or(Timestamp::UNIX_EPOCH);
            for piece in text.split_inclusive(|byte| *byte == b'\n') {
                let line = self.open[stream].get_or_insert_with(|| LogLine::new(time, []));
                line.bytes.extend_from_slice(piece);
                if line.bytes.pop_if(|byte| *byte == b'\n').is_some() || line.bytes.len() >= LONGEST {
                    lines.extend(self.close(stream));
                }
            }
        }
        lines
    }

    fn finish(&mut self) -> Vec<LogLine> {
        (0..2).filter_map(|stream| self.close(stream)).collect()
    }

    fn close(&mut self, stream: usize) -> Option<LogLine> {
        let mut line = self.open[stream].take()?;
        line.bytes.pop_if(|byte| self.terminal && *byte == b'\r');
        // The two streams are stamped apart, so the engine's times can go back a little.
        self.latest = self.latest.max(Some(line.time));
        line.time = self.latest?;
        (self.latest >= self.since).then_some(line)
    }
}

fn split_time(message: &[u8]) -> (Option<Timestamp>, &[u8]) {
    let space = message.iter().take(40).position(|byte| *byte == b' ');
    let parsed = space.and_then(|space| Some((str::from_utf8(&message[..space]).ok()?.parse().ok()?, space)));
    parsed.map_or((None, message), |(time, space)| (Some(time), &message[space + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u8, text: &str) -> bytes::Bytes {
        format!("2024-01-01T00:00:0{second}.000000000Z {text}").into()
    }

    #[test]
    fn parts_are_joined_by_stream_and_times_never_go_back() {
        let mut lines = Lines { since: "2024-01-01T00:00:02Z".parse().ok(), ..Lines::default() };
        let messages = [
            LogOutput::StdOut { message: at(1, "early\n") },
            LogOutput::StdOut { message: at(2, "be") },
            LogOutput::StdErr { message: at(3, "\n") },
            LogOutput::StdOut { message: at(2, "gun\r\n") },
            LogOutput::StdOut { message: at(4, "open") },
        ];
        let mut all: Vec<_> = messages.iter().flat_map(|message| lines.push(message)).collect();
        all.extend(lines.finish());
        let all: Vec<_> = all.iter().map(|line| (line.time.as_second() % 60, line.bytes.as_slice())).collect();
        assert_eq!(all, [(3, &b""[..]), (3, b"begun\r"), (4, b"open")]);
    }

    #[test]
    fn a_terminals_long_line_loses_the_times_inside_it() {
        let long = "x".repeat(MESSAGE);
        let message = [at(1, &long), at(1, "y\r\n")].concat().into();
        let lines = Lines { terminal: true, ..Lines::default() }.push(&LogOutput::Console { message });
        assert_eq!(lines[0].bytes, format!("{long}y").as_bytes());
    }
}

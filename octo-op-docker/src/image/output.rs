//! Follows a build: passes its progress on as lines, keeps the last ones, and notes its steps.

use std::collections::{BTreeMap, HashMap, VecDeque};

use bollard::models::{BuildInfo, BuildInfoAux};
use octo_core::Timestamp;
use octo_core::event::Reporter;

use super::cache::{Journal, Step};
use crate::notes::{Notes, Topic};

/// How many of a failed build's last lines its error shows.
const LAST_LINES: usize = 20;

/// It writes the build's journal when it is dropped, since a build that is cut short has filled the cache too.
pub(super) struct Output<'a> {
    service: &'a str,
    reporter: &'a Reporter,
    notes: &'a Notes,
    /// By digest. `None` until it has succeeded.
    steps: HashMap<String, Option<Step>>,
    pub journal: Journal,
    /// By step and stream: the line that hasn't ended yet. In halves, a secret couldn't be masked.
    unfinished: BTreeMap<(String, i64), Vec<u8>>,
    pub last: VecDeque<String>,
}

/// What BuildKit says of a step that has started.
pub(super) struct Progress {
    pub digest: String,
    pub name: String,
    pub is_cached: bool,
    /// Its start and end by the engine's clock, once it has succeeded.
    pub span: Option<(Timestamp, Timestamp)>,
}

impl<'a> Output<'a> {
    pub fn new(service: &'a str, reporter: &'a Reporter, notes: &'a Notes) -> Self {
        Self {
            service,
            reporter,
            notes,
            steps: HashMap::new(),
            unfinished: BTreeMap::new(),
            journal: Journal::new(service),
            last: VecDeque::new(),
        }
    }

    pub fn show(&mut self, news: BuildInfo) {
        self.log(String::new(), 0, news.stream.unwrap_or_default().as_bytes());
        let Some(BuildInfoAux::BuildKit(status)) = news.aux else { return };
        for step in status.vertexes.into_iter().filter(|step| step.started.is_some()) {
            let [start, end] = [step.started, step.completed]
                .map(|time| time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok()));
            let span = start.zip(end).filter(|_| step.error.is_empty());
            self.step(Progress { digest: step.digest, name: step.name, is_cached: step.cached, span });
        }
        for log in status.logs {
            self.log(log.vertex, log.stream, &log.msg);
        }
    }

    pub fn step(&mut self, progress: Progress) {
        let Progress { digest, name, is_cached, span } = progress;
        if !self.steps.contains_key(&digest) && !name.starts_with("[internal]") {
            self.print(&name);
        }
        // A step is reported again when its layer is unpacked or exported.
        let known = self.steps.entry(digest).or_default();
        if known.is_none() && span.is_some() {
            *known = Some(Step { name, ran: span.filter(|_| !is_cached) });
        }
    }

    /// Takes a piece of what a step has written to one of its streams.
    pub fn log(&mut self, step: String, stream: i64, piece: &[u8]) {
        let text = self.unfinished.entry((step, stream)).or_default();
        text.extend(piece);
        let end = text.iter().rposition(|byte| b"\r\n".contains(byte)).map_or(0, |last| last + 1);
        let lines = Vec::from_iter(text.drain(..end));
        self.print(&String::from_utf8_lossy(&lines));
    }

    /// Prints the lines that have got no end.
    pub fn finish(&mut self) {
        for line in std::mem::take(&mut self.unfinished).into_values() {
            self.print(&String::from_utf8_lossy(&line));
        }
    }

    pub fn print(&mut self, text: &str) {
        for line in text.lines().map(str::trim_end).filter(|line| !line.is_empty()) {
            self.reporter.note(format!("{}: {line}", self.service));
            if self.last.len() == LAST_LINES {
                self.last.pop_front();
            }
            self.last.push_back(line.to_owned());
        }
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        self.journal.steps.extend(self.steps.drain().filter_map(|(_, step)| step).filter(Step::is_cacheable));
        if self.journal.steps.iter().any(|step| step.ran.is_some()) {
            self.notes.try_write(Topic::Builds, &self.journal.key, &self.journal);
        }
    }
}

//! The logs of instances that are gone, in the deployment's folder on this host.
//!
//! Each is the file `logs/SERVICE/NAME`: a [`Header`] as a stored document on one line, then a line of time, space
//! and text for each line of the log.

use std::collections::{BTreeSet, VecDeque};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::site::Site;
use crate::event::Progress;
use crate::operator::{InstanceRef, LogLine, LogOptions, Operator, State};
use crate::plan::snapshot::Seen;
use crate::state::format::{decode, encode};
use crate::{Timestamp, files, locked, text};

/// What is kept of one instance.
pub(crate) const LINES: usize = 20_000;
const BYTES: usize = 2 << 20;
/// For how many changes a service's instances are kept.
const CHANGES: usize = 10;
/// How long a backend may take to give a log.
const PATIENCE: Duration = Duration::from_secs(20);
/// The waits before an empty log is read again.
const RESTART_PAUSES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(2)];
/// How long the end of a change waits for the last lines of instances that are still shutting down.
const LAST_LINES: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub target: String,
    pub instance: InstanceRef,
    /// When the change that let it go began.
    pub change: Timestamp,
    /// When its unit's logs were taken. A workload may be replaced twice in one change.
    pub taken: Timestamp,
}

/// Keeps logs during one change. A log that can't be had never fails the change.
pub(crate) struct Archive {
    site: Arc<Site>,
    began: Timestamp,
    followers: Mutex<JoinSet<()>>,
    ending: CancellationToken,
}

impl Archive {
    pub fn new(site: &Arc<Site>) -> Self {
        let ending = CancellationToken::new();
        Self { site: site.clone(), began: Timestamp::now(), followers: Mutex::default(), ending }
    }

    /// Stores what the unit's instances have written so far.
    pub async fn keep(&self, seen: &Seen) {
        self.copy(seen).await;
    }

    /// As [`Archive::keep`], and adds what they write while their backend ends and deletes them.
    pub async fn keep_to_the_end(&self, seen: &Seen) {
        for mut copy in self.copy(seen).await {
            let ending = self.ending.clone();
            locked(&self.followers).spawn(async move {
                let since = copy.lines.back().map(|line| line.time);
                ending.run_until_cancelled(copy.read(&LogOptions { follow: true, since, tail: None })).await;
                copy.store();
            });
        }
    }

    pub async fn finish(&self) {
        let mut followers = std::mem::take(&mut *locked(&self.followers));
        let all_done = async |followers: &mut JoinSet<()>| while followers.join_next().await.is_some() {};
        let _ = tokio::time::timeout(LAST_LINES, all_done(&mut followers)).await;
        self.ending.cancel();
        all_done(&mut followers).await;
    }

    async fn copy(&self, seen: &Seen) -> Vec<Excerpt> {
        let identity = &seen.unit.identity;
        let Ok(target) = self.site.target(&seen.target) else { return vec![] };
        if !identity.role.is_member() || !text::is_name(&identity.service) {
            return vec![];
        }
        if !self.site.masker.knows_answers_of(&identity.hash) {
            let note = format!("the log of {} is not kept, as it may hold the answer to a prompt", identity.service);
            self.site.reporter.send(Progress::Note(note));
            return vec![];
        }
        let taken = Timestamp::now();
        // An outdated instance was kept when its own version was replaced.
        let instances = seen.unit.instances.iter().filter(|instance| !instance.outdated);
        let copies = instances.map(|instance| async move {
            let header = Header {
                target: seen.target.clone(),
                instance: seen.unit.refer_to(instance),
                change: self.began,
                taken,
            };
            let operator = target.operator.clone();
            let mut copy = Excerpt { site: self.site.clone(), operator, header, lines: VecDeque::new(), bytes: 0 };
            let has_crashed = instance.exit_code.is_some() && instance.state != State::Completed;
            let may_be_restarting = target.has_workloads() && has_crashed;
            let _ = tokio::time::timeout(PATIENCE, copy.read_end(may_be_restarting)).await;
            copy.store();
            copy
        });
        let copies = futures::future::join_all(copies).await;
        self.prune(&identity.service);
        copies
    }

    fn prune(&self, service: &str) {
        let stored = archived(&self.site, service);
        let changes: BTreeSet<Timestamp> = stored.iter().map(|(_, header)| header.change).collect();
        let Some(oldest) = changes.iter().nth_back(CHANGES - 1) else { return };
        for (path, _) in stored.iter().filter(|(_, header)| header.change < *oldest) {
            let _ = files::remove(path);
        }
    }
}

/// The end of one instance's log, on its way to the disk.
struct Excerpt {
    site: Arc<Site>,
    operator: Arc<dyn Operator>,
    header: Header,
    lines: VecDeque<LogLine>,
    bytes: usize,
}

impl Excerpt {
    /// Reads the end of the log. For a moment, a backend that restarts an instance has the log of neither run.
    async fn read_end(&mut self, may_be_restarting: bool) {
        let options = LogOptions { tail: Some(LINES), ..LogOptions::default() };
        self.read(&options).await;
        for pause in if may_be_restarting { &RESTART_PAUSES[..] } else { &[] } {
            if !self.lines.is_empty() {
                break;
            }
            tokio::time::sleep(*pause).await;
            self.read(&options).await;
        }
    }

    /// Adds the lines after those that it has.
    async fn read(&mut self, options: &LogOptions) {
        let Ok(mut lines) = self.operator.logs(&self.header.instance, options).await else { return };
        let mut repeated = self.lines.iter().rev().take_while(|line| Some(line.time) == options.since).count();
        while let Some(Ok(mut line)) = lines.next().await {
            if Some(line.time) == options.since && repeated > 0 {
                repeated -= 1;
                continue;
            }
            line.bytes.truncate(BYTES / 2);
            self.bytes += line.bytes.len();
            self.lines.push_back(line);
            while self.lines.len() > LINES || self.bytes > BYTES {
                self.bytes -= self.lines.pop_front().map_or(0, |dropped| dropped.bytes.len());
            }
        }
    }

    fn store(&self) {
        let InstanceRef { unit, id } = &self.header.instance;
        let name = &text::sha256(format!("{}/{}/{id}", self.header.target, unit.name))[..16];
        let Ok(mut content) = encode(&self.header) else { return };
        for line in &self.lines {
            content.extend(format!("\n{} ", line.time).as_bytes());
            // It outlives the secrets that the service may have printed.
            content.extend(&*self.site.masker.bytes(&line.bytes));
        }
        if let Err(error) = files::replace(&archive_dir(&self.site).join(&unit.service).join(name), &content, false) {
            self.site.reporter.warn(error.context(format!("the log of {} is not kept", unit.service)));
        }
    }
}

fn read_header(path: &Path) -> Option<Header> {
    let first = BufReader::new(std::fs::File::open(path).ok()?).split(b'\n').next()?.ok()?;
    decode("a log", &first).ok()
}

pub(crate) fn archive_dir(site: &Site) -> PathBuf {
    site.dir.join("logs")
}

pub(crate) fn archived(site: &Site, service: &str) -> Vec<(PathBuf, Header)> {
    let entries = std::fs::read_dir(archive_dir(site).join(service)).into_iter().flatten().flatten();
    let stored = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    stored.filter_map(|entry| Some((entry.path(), read_header(&entry.path())?))).collect()
}

//! The logs of instances that are gone, in the deployment's folder on this host.
//!
//! Each is the file `logs/SERVICE/NAME`: a [`Header`] as a stored document on one line, then a line of time, space
//! and text for each line of the log.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::observer::{Seen, Snapshot};
use super::revision::{Revision, unknown_service};
use super::{Deployment, PastInstances, ServiceLine, state};
use crate::event::Progress;
use crate::operator::{Identity, Instance, InstanceRef, LogLine, LogOptions, Operator, State};
use crate::{Error, Result, Timestamp, config, files, locked, text};

/// What is kept of one instance.
const LINES: usize = 20_000;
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
struct Header {
    target: String,
    instance: InstanceRef,
    /// When the change that let it go began.
    change: Timestamp,
    /// When its unit's logs were taken. A workload may be replaced twice in one change.
    taken: Timestamp,
}

/// Keeps logs during one change. A log that can't be had never fails the change.
pub(super) struct Archive {
    deployment: Deployment,
    began: Timestamp,
    followers: Mutex<JoinSet<()>>,
    ending: CancellationToken,
}

impl Archive {
    pub fn new(deployment: &Deployment) -> Self {
        let ending = CancellationToken::new();
        Self { deployment: deployment.clone(), began: Timestamp::now(), followers: Mutex::default(), ending }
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

    pub async fn finish(self) {
        let mut followers = std::mem::take(&mut *locked(&self.followers));
        let all_done = async |followers: &mut JoinSet<()>| while followers.join_next().await.is_some() {};
        let _ = tokio::time::timeout(LAST_LINES, all_done(&mut followers)).await;
        self.ending.cancel();
        all_done(&mut followers).await;
    }

    async fn copy(&self, seen: &Seen) -> Vec<Excerpt> {
        let identity = &seen.unit.identity;
        let Ok(target) = self.deployment.target(&seen.target) else { return vec![] };
        if !identity.role.is_member() || !config::is_name(&identity.service) {
            return vec![];
        }
        if !self.deployment.masker().knows_answers_of(&identity.hash) {
            let note = format!("the log of {} is not kept, as it may hold the answer to a prompt", identity.service);
            self.deployment.reporter().send(Progress::Note(note));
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
            let mut copy =
                Excerpt { deployment: self.deployment.clone(), operator, header, lines: VecDeque::new(), bytes: 0 };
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
        let stored = self.deployment.archived(service);
        let changes: BTreeSet<Timestamp> = stored.iter().map(|(_, header)| header.change).collect();
        let Some(oldest) = changes.iter().nth_back(CHANGES - 1) else { return };
        for (path, _) in stored.iter().filter(|(_, header)| header.change < *oldest) {
            let _ = files::remove(path);
        }
    }
}

/// The end of one instance's log, on its way to the disk.
struct Excerpt {
    deployment: Deployment,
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
        let Ok(mut content) = state::encode(&self.header) else { return };
        for line in &self.lines {
            content.extend(format!("\n{} ", line.time).as_bytes());
            // It outlives the secrets that the service may have printed.
            content.extend(&*self.deployment.masker().bytes(&line.bytes));
        }
        if let Err(error) =
            files::replace(&self.deployment.archive_dir().join(&unit.service).join(name), &content, false)
        {
            self.deployment.reporter().warn(error.context(format!("the log of {} is not kept", unit.service)));
        }
    }
}

/// An instance whose log is wanted.
struct Found {
    target: String,
    instance: InstanceRef,
    /// Unset while the backend still has it.
    file: Option<PathBuf>,
}

impl Deployment {
    /// The output of instances that were replaced, failed or were taken down, in time order.
    ///
    /// Of one that is gone, the last 20,000 lines or 2 MiB are kept, for each service's last 10 changes, on the host
    /// that made the change. Secrets in them are masked. [`LogOptions::follow`] is ignored.
    pub async fn past_logs(
        &self,
        services: &[String],
        which: PastInstances,
        options: &LogOptions,
    ) -> Result<Vec<ServiceLine>> {
        let (intent, snapshot) = futures::try_join!(self.intent(), self.snapshot())?;
        let revision = match which {
            PastInstances::Previous => self.revision(intent.current).await?,
            PastInstances::OfRevision(number) => Some(self.kept(&intent, number).await?),
        };
        if let Some(revision) = &revision {
            self.learn_secrets(revision).await;
        }
        let folders = std::fs::read_dir(self.archive_dir()).into_iter().flatten().flatten();
        let mut known: BTreeSet<String> = folders.filter_map(|folder| folder.file_name().into_string().ok()).collect();
        known.extend(snapshot.services.keys().chain(revision.iter().flat_map(|it| it.entries.keys())).cloned());
        if let Some(name) = services.iter().find(|name| !known.contains(*name)) {
            return Err(unknown_service(name, &known));
        }
        let (mut lines, mut count) = (vec![], 0);
        for service in known.iter().filter(|name| services.is_empty() || services.contains(name)) {
            let found = self.past_instances(service, which, revision.as_deref(), &snapshot);
            count += found.len();
            for one in &found {
                let label: Arc<str> = if found.len() > 1 { self.label(one) } else { service.clone() }.into();
                let labelled = |line| ServiceLine { service: service.as_str().into(), label: label.clone(), line };
                lines.extend(self.lines_of(one, options).await?.into_iter().map(labelled));
            }
        }
        if count == 0 {
            return Err(Error::not_found("no log of such an instance is kept on this host")
                .with_hint("`octoctl logs` shows the instances that exist now"));
        }
        lines.sort_by_key(|line| line.line.time);
        Ok(lines)
    }

    fn past_instances(
        &self,
        service: &str,
        which: PastInstances,
        revision: Option<&Revision>,
        snapshot: &Snapshot,
    ) -> Vec<Found> {
        let entry = revision.and_then(|revision| revision.entries.get(service));
        let is_of_revision = |unit: &Identity| entry.is_some_and(|entry| entry.hash(unit.replica) == unit.hash);
        let instances = snapshot.members(service).flat_map(|seen| seen.unit.instances.iter().map(move |it| (seen, it)));
        let present: Vec<(&Seen, &Instance)> = instances.filter(|(_, instance)| !instance.outdated).collect();
        let mut gone = self.archived(service);
        gone.retain(|(_, header)| !present.iter().any(|(_, instance)| instance.id == header.instance.id));
        // A replaced unit lingers until its change is good.
        let is_replaced = |seen: &Seen| seen.unit.has_ended() && entry.is_some_and(|entry| !entry.is_current(seen));
        let wanted = present.iter().filter(|(seen, _)| match which {
            PastInstances::Previous => is_replaced(seen),
            PastInstances::OfRevision(_) => is_of_revision(&seen.unit.identity),
        });
        let mut found: Vec<Found> = wanted
            .map(|(seen, instance)| Found {
                target: seen.target.clone(),
                instance: seen.unit.refer_to(instance),
                file: None,
            })
            .collect();
        match which {
            PastInstances::Previous if found.is_empty() => keep_latest(&mut gone),
            PastInstances::Previous => gone.clear(),
            PastInstances::OfRevision(_) => gone.retain(|(_, header)| is_of_revision(&header.instance.unit)),
        }
        found.extend(gone.into_iter().map(|(path, it)| Found {
            target: it.target,
            instance: it.instance,
            file: Some(path),
        }));
        found
    }

    fn label(&self, found: &Found) -> String {
        let InstanceRef { unit, id } = &found.instance;
        let is_workload = self.target(&found.target).is_ok_and(|target| target.has_workloads());
        if is_workload { id.clone() } else { format!("{}-{}", unit.service, unit.replica.saturating_add(1)) }
    }

    async fn lines_of(&self, found: &Found, options: &LogOptions) -> Result<Vec<LogLine>> {
        let Some(path) = &found.file else {
            let options = LogOptions { follow: false, tail: options.tail.or(Some(LINES)), ..options.clone() };
            let lines = self.target(&found.target)?.operator.logs(&found.instance, &options).await?;
            let mask = |line: LogLine| LogLine { bytes: self.masker().bytes(&line.bytes).into_owned(), ..line };
            return lines.map_ok(mask).try_collect().await;
        };
        let content = files::read(path)?.unwrap_or_default();
        let mut lines: Vec<LogLine> = content.split(|byte| *byte == b'\n').skip(1).filter_map(parse_line).collect();
        lines.retain(|line| Some(line.time) >= options.since);
        lines.drain(..lines.len().saturating_sub(options.tail.unwrap_or(usize::MAX)));
        Ok(lines)
    }

    fn archive_dir(&self) -> PathBuf {
        self.dir().join("logs")
    }

    fn archived(&self, service: &str) -> Vec<(PathBuf, Header)> {
        let entries = std::fs::read_dir(self.archive_dir().join(service)).into_iter().flatten().flatten();
        let stored = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        stored.filter_map(|entry| Some((entry.path(), read_header(&entry.path())?))).collect()
    }
}

/// Keeps the instances that the latest change let go last.
fn keep_latest(gone: &mut Vec<(PathBuf, Header)>) {
    let change = gone.iter().map(|(_, header)| header.change).max();
    gone.retain(|(_, header)| Some(header.change) == change);
    let mut latest: BTreeMap<u32, Timestamp> = BTreeMap::new();
    for (_, header) in gone.iter() {
        let taken = latest.entry(header.instance.unit.replica).or_insert(header.taken);
        *taken = header.taken.max(*taken);
    }
    gone.retain(|(_, header)| latest[&header.instance.unit.replica] == header.taken);
}

fn read_header(path: &Path) -> Option<Header> {
    let first = BufReader::new(std::fs::File::open(path).ok()?).split(b'\n').next()?.ok()?;
    state::decode("a log", &first).ok()
}

fn parse_line(line: &[u8]) -> Option<LogLine> {
    let (time, text) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
    Some(LogLine::new(std::str::from_utf8(time).ok()?.parse().ok()?, &text[1..]))
}

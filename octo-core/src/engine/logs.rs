//! Many instances' logs as one stream: the past in time order, then new lines as they come.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, SelectAll};
use futures::{StreamExt, TryStreamExt};

use super::{Deployment, ServiceLine};
use crate::drive::effects::instance_name;
use crate::drive::observer::{Observer, Updates};
use crate::operator::{Instance, InstanceRef, LogLine, LogOptions, LogStream, Operator, State};
use crate::plan::snapshot::Snapshot;
use crate::revision::Revision;
use crate::{Error, ErrorKind, Result, Timestamp, text};

/// Before asking again for the log of an instance that still seems to run.
const PAUSE: Duration = Duration::from_millis(100);
const OPENED_AT_ONCE: usize = 16;

pub(crate) async fn logs(
    deployment: &Deployment,
    services: &[String],
    options: &LogOptions,
) -> Result<BoxStream<'static, Result<ServiceLine>>> {
    let snapshot = deployment.site().partial_snapshot().await?;
    snapshot.lost.values().for_each(|error| deployment.site().reporter.warn(error.clone()));
    // Logs are wanted most when something is broken, perhaps the stored state.
    let revision = match deployment.site().repository.current().await {
        Ok((_, revision)) => revision,
        Err(error) if snapshot.services.is_empty() => return Err(error),
        Err(_) => None,
    };
    if revision.is_none() && snapshot.services.is_empty() {
        return Err(deployment.site().not_started());
    }
    let planned = revision.iter().flat_map(|revision| revision.entries.keys());
    let names: BTreeSet<&str> = planned.chain(snapshot.services.keys()).map(String::as_str).collect();
    if let Some(name) = services.iter().find(|name| !names.contains(name.as_str())) {
        let unknown = Error::usage(format!("there is no service `{name}` in this deployment"));
        return Err(unknown.with_hint(text::suggest(name, names)));
    }
    let deployment = deployment.clone();
    let services = services.to_vec();
    let mut finder = Finder { deployment, revision, services, since: options.since, known: BTreeSet::new() };
    let opened: Vec<_> = finder.new_sources(&snapshot).into_iter().map(|one| one.past(options.tail)).collect();
    let pasts: Vec<Past> = stream::iter(opened).buffered(OPENED_AT_ONCE).try_collect().await?;
    let order = pasts.iter().enumerate().filter_map(|(at, past)| Some(Reverse((past.head.as_ref()?.time, at))));
    let logs = Logs { order: order.collect(), pasts, finder, follow: options.follow, live: None };
    Ok(stream::try_unfold(logs, |mut logs| async { Ok(logs.next().await?.map(|line| (line, logs))) }).boxed())
}

struct Logs {
    pasts: Vec<Past>,
    /// The time of each past's next line.
    order: BinaryHeap<Reverse<(Timestamp, usize)>>,
    finder: Finder,
    follow: bool,
    live: Option<Live>,
}

struct Live {
    observer: Arc<Observer>,
    updates: Updates,
    lines: SelectAll<BoxStream<'static, ServiceLine>>,
}

impl Logs {
    async fn next(&mut self) -> Result<Option<ServiceLine>> {
        if let Some(Reverse((_, at))) = self.order.pop() {
            let past = &mut self.pasts[at];
            let line = past.advance().await?;
            self.order.extend(past.head.as_ref().map(|head| Reverse((head.time, at))));
            return Ok(line.map(|line| past.source.labelled(line)));
        }
        if !self.follow {
            return Ok(None);
        }
        let live = self.live.get_or_insert_with(|| {
            let observer = Arc::new(Observer::start(self.finder.deployment.site()));
            let lines = self.pasts.drain(..).map(|past| past.source.follow(observer.clone())).collect();
            Live { updates: observer.updates(), observer, lines }
        });
        loop {
            tokio::select! {
                Some(line) = live.lines.next() => return Ok(Some(line)),
                look = live.updates.next_look() => {
                    let found = look.map(|snapshot| self.finder.new_sources(&snapshot)).unwrap_or_default();
                    live.lines.extend(found.into_iter().map(|source| source.follow(live.observer.clone())));
                }
            }
        }
    }
}

/// Finds each instance of the wanted services once.
struct Finder {
    deployment: Deployment,
    revision: Option<Arc<Revision>>,
    services: Vec<String>,
    since: Option<Timestamp>,
    known: BTreeSet<(String, String)>,
}

impl Finder {
    fn new_sources(&mut self, snapshot: &Snapshot) -> Vec<Source> {
        let known = std::mem::take(&mut self.known);
        let mut sources = vec![];
        for service in snapshot.services.keys().filter(|name| self.services.is_empty() || self.services.contains(name))
        {
            let planned = self.revision.as_ref().and_then(|revision| revision.entries.get(service));
            let several = planned.is_some_and(|entry| entry.replicas() > 1)
                || snapshot
                    .members(service)
                    .any(|seen| seen.unit.identity.replica > 0 || seen.unit.instances.len() > 1);
            for seen in snapshot.members(service) {
                let Ok(target) = self.deployment.site().target(&seen.target) else { continue };
                for instance in &seen.unit.instances {
                    let key = (seen.unit.identity.name.clone(), instance.id.clone());
                    if !known.contains(&key) {
                        let label = match (several, target.has_workloads()) {
                            (false, _) => service.clone(),
                            (true, false) => format!("{service}-{}", seen.unit.identity.replica.saturating_add(1)),
                            (true, true) if instance.id.contains(service.as_str()) => instance.id.clone(),
                            (true, true) => format!("{service}-{}", instance.id),
                        };
                        sources.push(Source {
                            operator: target.operator.clone(),
                            target: seen.target.clone(),
                            instance: seen.unit.refer_to(instance),
                            service: service.as_str().into(),
                            label: label.into(),
                            name: instance_name(self.deployment.site(), seen, instance).into(),
                            run: Run::of(instance),
                            cursor: Cursor { time: self.since, seen: 0, perhaps_cut: false },
                        });
                    }
                    self.known.insert(key);
                }
            }
        }
        sources
    }
}

/// Whatever changes when an instance may have written more.
#[derive(Clone, Copy, PartialEq)]
struct Run {
    state: State,
    restarts: u32,
    started: Option<Timestamp>,
}

impl Run {
    fn of(instance: &Instance) -> Self {
        Self { state: instance.state, restarts: instance.restarts, started: instance.started }
    }
}

/// How far a log has been read. Many lines may share one time.
struct Cursor {
    time: Option<Timestamp>,
    /// How many lines of that time were read.
    seen: usize,
    /// `tail` may have left out earlier lines of that time, which `seen` then lacks.
    perhaps_cut: bool,
}

impl Cursor {
    fn pass(&mut self, time: Timestamp) {
        if self.time != Some(time) {
            self.perhaps_cut &= self.seen == 0;
            (self.time, self.seen) = (Some(time), 0);
        }
        self.seen += 1;
    }
}

/// One instance's log.
struct Source {
    operator: Arc<dyn Operator>,
    target: String,
    instance: InstanceRef,
    service: Arc<str>,
    label: Arc<str>,
    name: Arc<str>,
    run: Run,
    cursor: Cursor,
}

struct Past {
    source: Source,
    head: Option<LogLine>,
    rest: LogStream,
}

impl Past {
    /// Gives the head, and reads the next.
    async fn advance(&mut self) -> Result<Option<LogLine>> {
        let next = self.rest.try_next().await?;
        next.iter().for_each(|line| self.source.cursor.pass(line.time));
        Ok(std::mem::replace(&mut self.head, next))
    }
}

impl Source {
    fn labelled(&self, line: LogLine) -> ServiceLine {
        ServiceLine { service: self.service.clone(), label: self.label.clone(), instance: self.name.clone(), line }
    }

    async fn ask(&self, follow: bool, tail: Option<usize>) -> Result<LogStream> {
        self.operator.logs(&self.instance, &LogOptions { follow, tail, since: self.cursor.time }).await
    }

    async fn past(mut self, tail: Option<usize>) -> Result<Past> {
        // With a tail of 0, the last line still tells where the new ones begin.
        let rest = match self.ask(false, tail.map(|count| count.max(1))).await {
            Ok(lines) => lines,
            Err(error) if error.kind() == ErrorKind::NotFound || self.run.state < State::Running => {
                stream::empty().boxed()
            }
            Err(error) => return Err(error.context(format!("the log of {}", self.label))),
        };
        self.cursor.perhaps_cut = tail.is_some();
        let mut past = Past { source: self, head: None, rest };
        past.advance().await?;
        while tail == Some(0) && past.head.is_some() {
            past.advance().await?;
        }
        Ok(past)
    }

    /// The lines after the cursor, until the process ends.
    async fn resume(&mut self) -> Result<LogStream> {
        let time = self.cursor.time;
        if self.cursor.perhaps_cut && self.cursor.seen > 0 {
            let mut lines = self.ask(false, None).await?;
            let mut seen = 0;
            while let Some(line) = lines.try_next().await?.filter(|line| Some(line.time) <= time) {
                seen += usize::from(Some(line.time) == time);
            }
            self.cursor.seen = seen;
        }
        self.cursor.perhaps_cut = false;
        let mut repeated = self.cursor.seen;
        let is_old = move |line: &LogLine| {
            let again = Some(line.time) == time && repeated > 0;
            repeated -= usize::from(again);
            std::future::ready(Ok(again || Some(line.time) < time))
        };
        Ok(self.ask(true, None).await?.try_skip_while(is_old).boxed())
    }

    /// Waits until the instance may have more to read. `None` if it is gone.
    async fn comes_back(&mut self, observer: &Observer, failed: bool) -> Option<()> {
        let mut updates = observer.updates();
        loop {
            let Some(snapshot) = updates.next_look().await.ok().filter(|it| !it.lost.contains_key(&self.target)) else {
                continue;
            };
            let unit = snapshot.find(&self.target, &self.instance.unit)?;
            let run = Run::of(unit.instances.iter().find(|instance| instance.id == self.instance.id)?);
            if std::mem::replace(&mut self.run, run) != run {
                return Some(());
            }
            if run.state == State::Running || failed {
                tokio::time::sleep(if failed { 5 * PAUSE } else { PAUSE }).await;
                return Some(());
            }
        }
    }

    fn follow(self, observer: Arc<Observer>) -> BoxStream<'static, ServiceLine> {
        let next = |(mut source, observer, mut open): (Self, Arc<Observer>, Option<LogStream>)| async move {
            loop {
                let lines = match &mut open {
                    Some(lines) => lines,
                    None => {
                        open.insert(source.resume().await.unwrap_or_else(|error| stream::iter([Err(error)]).boxed()))
                    }
                };
                match lines.try_next().await {
                    Ok(Some(line)) => {
                        source.cursor.pass(line.time);
                        return Some((source.labelled(line), (source, observer, open)));
                    }
                    end => {
                        open = None;
                        source.comes_back(&observer, end.is_err()).await?;
                    }
                }
            }
        };
        stream::unfold((self, observer, None), next).boxed()
    }
}

//! A container's log, with that of its previous run.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt, TryStreamExt};
use futures::{AsyncBufReadExt, AsyncReadExt};
use jiff::Timestamp;
use kube::api::LogParams;
use octo_core::Result;
use octo_core::operator::{InstanceRef, LogLine, LogOptions, LogStream};
use octo_core::text::dns_label;

use crate::api::{Api, unless};
use crate::status::pod_name;

/// A longer line is cut.
const MAX_LINE: u64 = 16 << 20;

/// Which run of a container is read.
#[derive(Clone, Copy, PartialEq)]
enum Run {
    Previous,
    Current,
    /// The current one, to its end.
    Followed,
}

#[derive(Clone)]
struct Container {
    api: Arc<Api>,
    pod: String,
    name: String,
    since: Option<Timestamp>,
}

pub(crate) async fn read(api: &Arc<Api>, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
    let (pod, name) = (pod_name(&instance.id).to_owned(), dns_label(&instance.unit.service));
    let container = Container { api: api.clone(), pod, name, since: options.since };
    let (tail, since) = (options.tail, options.since);

    // The current run is opened first. If it ends in between, the previous one repeats it, and none is missed.
    let current = match container.open(if options.follow { Run::Followed } else { Run::Current }, tail).await? {
        None if options.follow => stream::once(container.clone().await_start()).try_flatten().boxed(),
        opened => opened.unwrap_or_else(|| stream::empty().boxed()),
    };
    let mut previous = if tail == Some(0) { None } else { container.open(Run::Previous, tail).await? };
    if let (Some(tail), Some(lines)) = (tail, previous.take_if(|_| tail.is_some())) {
        let mut lines: Vec<LogLine> = lines.try_collect().await?;
        let last = lines.last().map(|line| line.time);
        let newer = match container.open(Run::Current, Some(tail)).await? {
            Some(newer) => {
                newer.try_fold(0, async |count, line| Ok(count + usize::from(Some(line.time) > last))).await?
            }
            None => 0,
        };
        lines.drain(..lines.len().saturating_sub(tail.saturating_sub(newer)));
        previous = Some(stream::iter(lines).map(Ok).boxed());
    }

    let previous = stream::iter(previous).flatten().map_ok(|line| (true, line));
    let (mut previous_end, mut latest) = (None, Timestamp::MIN);
    let lines = previous.chain(current.map_ok(|line| (false, line))).try_filter_map(move |(is_previous, mut line)| {
        let is_repeat = !is_previous && Some(line.time) <= previous_end;
        // The two outputs of a process are timed apart, so times may step back a little.
        latest = latest.max(line.time);
        line.time = latest;
        previous_end = if is_previous { Some(latest) } else { previous_end };
        std::future::ready(Ok((!is_repeat && Some(line.time) >= since).then_some(line)))
    });
    Ok(lines.boxed())
}

impl Container {
    /// `None` if that run hasn't begun. A pod that has gone has an empty log.
    async fn open(&self, run: Run, tail: Option<usize>) -> Result<Option<LogStream>> {
        let since = self.since.filter(|since| since.as_second() > 0);
        let options = LogParams {
            container: Some(self.name.clone()),
            follow: run == Run::Followed,
            previous: run == Run::Previous,
            // The server takes whole seconds.
            since_time: since.and_then(|since| Timestamp::from_second(since.as_second()).ok()),
            tail_lines: tail.map(|count| count.min(i32::MAX as usize) as i64),
            timestamps: true,
            ..LogParams::default()
        };
        let opened = self.api.log(&self.pod, &options).await;
        let body = match unless(&[400], unless(&[404], opened))? {
            None => return Ok(None),
            Some(None) => return Ok(Some(stream::empty().boxed())),
            Some(Some(body)) => Box::pin(body),
        };
        let lines = stream::try_unfold((body, self.api.clone()), |(mut body, api)| async move {
            loop {
                let mut line = vec![];
                let read = (&mut body).take(MAX_LINE).read_until(b'\n', &mut line).await;
                if read.map_err(|cause| api.lost(&cause))? == 0 {
                    return Ok(None);
                }
                if let Some(line) = parse(&line) {
                    return Ok(Some((line, (body, api))));
                }
            }
        });
        Ok(Some(lines.boxed()))
    }

    async fn await_start(self) -> Result<LogStream> {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            if let Some(lines) = self.open(Run::Followed, None).await? {
                return Ok(lines);
            }
        }
    }
}

/// `None` for the kubelet's own remarks, which have no time.
fn parse(line: &[u8]) -> Option<LogLine> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let (time, text) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
    Some(LogLine::new(std::str::from_utf8(time).ok()?.parse().ok()?, &text[1..]))
}

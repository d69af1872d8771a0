//! The logs of instances that were replaced, failed or were taken down.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures::TryStreamExt;

use super::{PastInstances, ServiceLine};
use crate::drive::archive::{self, Header, LINES};
use crate::drive::site::Site;
use crate::operator::{Identity, Instance, InstanceRef, LogLine, LogOptions};
use crate::plan::snapshot::{Seen, Snapshot};
use crate::revision::{Revision, unknown_service};
use crate::{Error, Result, Timestamp, files};

/// An instance whose log is wanted.
struct Found {
    target: String,
    instance: InstanceRef,
    /// Unset while the backend still has it.
    file: Option<PathBuf>,
}

pub(crate) async fn past_logs(
    site: &Site,
    services: &[String],
    which: PastInstances,
    options: &LogOptions,
) -> Result<Vec<ServiceLine>> {
    let (state, snapshot) = futures::try_join!(site.repository.state(), site.snapshot())?;
    let revision = match which {
        PastInstances::Previous => site.repository.revision(state.goal.revision).await?,
        PastInstances::OfRevision(number) => Some(site.repository.kept(&state, number).await?),
    };
    if let Some(revision) = &revision {
        site.despite_state(site.try_learn_secrets(revision).await)?;
    }
    let folders = std::fs::read_dir(archive::archive_dir(site)).into_iter().flatten().flatten();
    let mut known: BTreeSet<String> = folders.filter_map(|folder| folder.file_name().into_string().ok()).collect();
    known.extend(snapshot.services.keys().chain(revision.iter().flat_map(|it| it.entries.keys())).cloned());
    if let Some(name) = services.iter().find(|name| !known.contains(*name)) {
        return Err(unknown_service(name, &known));
    }
    let mut lines = vec![];
    let mut count = 0;
    for service in known.iter().filter(|name| services.is_empty() || services.contains(name)) {
        let found = past_instances(site, service, which, revision.as_deref(), &snapshot);
        count += found.len();
        for one in &found {
            let label: Arc<str> = if found.len() > 1 { label(site, one) } else { service.clone() }.into();
            let labelled = |line| ServiceLine {
                service: service.as_str().into(),
                label: label.clone(),
                instance: label.clone(),
                line,
            };
            lines.extend(lines_of(site, one, options).await?.into_iter().map(labelled));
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
    site: &Site,
    service: &str,
    which: PastInstances,
    revision: Option<&Revision>,
    snapshot: &Snapshot,
) -> Vec<Found> {
    let entry = revision.and_then(|revision| revision.entries.get(service));
    let is_of_revision = |unit: &Identity| entry.is_some_and(|entry| entry.hash(unit.replica) == unit.hash);
    let instances = snapshot.members(service).flat_map(|seen| seen.unit.instances.iter().map(move |it| (seen, it)));
    let present: Vec<(&Seen, &Instance)> = instances.filter(|(_, instance)| !instance.outdated).collect();
    let mut gone = archive::archived(site, service);
    gone.retain(|(_, header)| !present.iter().any(|(_, instance)| instance.id == header.instance.id));
    // A replaced unit lingers until its change is good.
    let is_replaced = |seen: &Seen| seen.unit.has_ended() && entry.is_some_and(|entry| !seen.is_of(entry));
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

fn label(site: &Site, found: &Found) -> String {
    let InstanceRef { unit, id } = &found.instance;
    let is_workload = site.target(&found.target).is_ok_and(|target| target.has_workloads());
    if is_workload { id.clone() } else { format!("{}-{}", unit.service, unit.replica.saturating_add(1)) }
}

async fn lines_of(site: &Site, found: &Found, options: &LogOptions) -> Result<Vec<LogLine>> {
    let Some(path) = &found.file else {
        let options = LogOptions { follow: false, tail: options.tail.or(Some(LINES)), ..options.clone() };
        let lines = site.target(&found.target)?.operator.logs(&found.instance, &options).await?;
        let mask = |line: LogLine| LogLine { bytes: site.masker.bytes(&line.bytes).into_owned(), ..line };
        return lines.map_ok(mask).try_collect().await;
    };
    let content = files::read(path)?.unwrap_or_default();
    let mut lines: Vec<LogLine> = content.split(|byte| *byte == b'\n').skip(1).filter_map(parse_line).collect();
    lines.retain(|line| Some(line.time) >= options.since);
    lines.drain(..lines.len().saturating_sub(options.tail.unwrap_or(usize::MAX)));
    Ok(lines)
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

fn parse_line(line: &[u8]) -> Option<LogLine> {
    let (time, text) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
    Some(LogLine::new(std::str::from_utf8(time).ok()?.parse().ok()?, &text[1..]))
}

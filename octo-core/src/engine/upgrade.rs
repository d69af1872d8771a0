//! Newer releases of a stack's charts, and the way to one through each major version.

use semver::{Version, VersionReq};

use super::{ApplyOptions, ChartUpdates, Project, UpgradeStep, apply, project};
use crate::drive::runner::Runner;
use crate::drive::{action, prompts};
use crate::model::{Chart, Map, Moment};
use crate::plan::report::{Action, Applied, Plan};
use crate::plugin::{Ability, Release};
use crate::state::lock::Holder;
use crate::{Error, Result, config};

/// A tag as a version: `v1.2` is 1.2.0.
fn version_of(tag: &str) -> Option<Version> {
    let text = tag.strip_prefix('v').unwrap_or(tag);
    let (numbers, rest) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    Version::parse(&format!("{numbers}{}{rest}", ".0".repeat(2_usize.saturating_sub(numbers.matches('.').count()))))
        .ok()
}

/// What stands before the version in the chart's tags, such as `shop-` in a repository of several charts.
fn tag_prefix(chart: &Chart, releases: &[Release]) -> String {
    let in_url = releases.iter().map(|release| &release.version).filter(|tag| chart.url.contains(*tag));
    let prefixes = in_url.filter_map(|tag| tag.strip_suffix(chart.version.as_deref()?));
    let whole = prefixes.filter(|prefix| prefix.ends_with(['-', '_', '@', '/']));
    whole.max_by_key(|prefix| prefix.len()).unwrap_or_default().to_owned()
}

/// The releases after the chart's own that its range allows, oldest first.
fn newer(chart: &Chart, releases: Vec<Release>) -> Vec<(Version, Release)> {
    let current = chart.version.as_deref().and_then(version_of);
    let prefix = tag_prefix(chart, &releases);
    // Exactly what loading allows, or the next `start` would ignore `octo.lock` and go back.
    let range = chart.range.as_deref().and_then(|range| VersionReq::parse(range).ok());
    let is_allowed = |version: &Version| range.as_ref().is_none_or(|range| range.matches(version));
    let own = |release: Release| {
        let version = release.version.strip_prefix(&prefix)?.to_owned();
        Some((version_of(&version)?, Release { version, ..release }))
    };
    let mut newer: Vec<_> = releases.into_iter().filter_map(own).collect();
    newer.retain(|(version, _)| Some(version) > current.as_ref() && is_allowed(version));
    // Of `v2` and `v2.0.0`, the first is usually a tag that moves.
    newer.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.version.len().cmp(&a.1.version.len())));
    newer.dedup_by(|a, b| a.0 == b.0);
    newer
}

fn is_stable((version, release): &&(Version, Release)) -> bool {
    version.pre.is_empty() && !release.prerelease
}

/// The last stable release of each major version before the goal's, then the goal.
fn path<'a>(newer: &'a [(Version, Release)], goal: &'a (Version, Release)) -> Vec<&'a Release> {
    let earlier: Vec<_> = newer.iter().filter(is_stable).filter(|(version, _)| version.major < goal.0.major).collect();
    let lasts = earlier.chunk_by(|a, b| a.0.major == b.0.major).filter_map(|major| major.last());
    lasts.map(|(_, release)| release).chain([&goal.1]).collect()
}

fn at_release(chart: &Chart, release: &Release) -> Result<Chart> {
    let by_tag = || config::with_tag(&chart.url, &release.version);
    let untagged = || {
        Error::config(format!("{} holds no version to replace", chart.include))
            .with_hint("put a release's tag in the URL, or list the versions in an index")
    };
    let url = release.url.clone().or_else(by_tag).ok_or_else(untagged)?;
    Ok(Chart {
        url,
        sha256: release.sha256.clone().unwrap_or_default(),
        version: Some(release.version.clone()),
        ..chart.clone()
    })
}

async fn newer_releases(project: &Project) -> Result<Vec<(Chart, Vec<(Version, Release)>)>> {
    let mut found = vec![];
    for (chart, list) in
        project.stack().charts.iter().filter_map(|chart| Some((chart, chart.version_list()?))).collect::<Vec<_>>()
    {
        let releases = project.deployment.site().surroundings.plugins(Ability::Download)?.releases(&list).await?;
        // An index can tell the version of a URL that doesn't.
        let is_own = |release: &&Release| release.url.as_ref() == Some(&chart.url);
        let listed = releases.iter().find(is_own).map(|release| release.version.clone());
        let unknown = || {
            Error::config(format!("the version of {} is not known", chart.include))
                .with_hint("put a release's tag, such as v1.2.0, in the include's URL")
        };
        let chart = Chart { version: Some(chart.version.clone().or(listed).ok_or_else(unknown)?), ..chart.clone() };
        let newer = newer(&chart, releases);
        found.push((chart, newer));
    }
    Ok(found)
}

pub(crate) async fn updates(project: &Project) -> Result<Vec<ChartUpdates>> {
    let updates = |(chart, newer): (Chart, Vec<(Version, Release)>)| ChartUpdates {
        chart,
        newer: newer.iter().filter(is_stable).map(|(_, release)| release.version.clone()).collect(),
    };
    Ok(newer_releases(project).await?.into_iter().map(updates).collect())
}

pub(crate) async fn upgrade_path(project: &Project, version: Option<&str>) -> Result<Vec<UpgradeStep>> {
    let charts = newer_releases(project).await?;
    if charts.is_empty() {
        return Err(Error::usage("no include says where its versions are listed")
            .with_hint("give it `versions: {format, url}`"));
    }
    let wanted = version
        .map(|text| version_of(text).ok_or_else(|| Error::usage(format!("`{text}` is not a version"))))
        .transpose()?;
    let mut paths = vec![];
    for (chart, newer) in &charts {
        let goal = match &wanted {
            Some(wanted) => newer.iter().find(|(version, _)| version == wanted),
            None => newer.iter().rfind(is_stable),
        };
        let mut from = chart.version.clone();
        let steps = goal.into_iter().flat_map(|goal| path(newer, goal)).map(|release| {
            Ok(UpgradeStep { to: at_release(chart, release)?, from: from.replace(release.version.clone()) })
        });
        paths.push(steps.collect::<Result<Vec<_>>>()?);
    }
    paths.retain(|steps| !steps.is_empty());
    let is_there = charts.iter().any(|(chart, _)| chart.version.as_deref().and_then(version_of) == wanted);
    match (version, paths.len()) {
        (Some(version), 0) if !is_there => {
            Err(Error::usage(format!("{version} is not a newer release that the include's `version` allows"))
                .with_hint("`octoctl version --check` lists those, and `octoctl rollback` goes back"))
        }
        (Some(version), 2..) => Err(Error::usage(format!("several charts have a release {version}"))
            .with_hint("bound each with its include's `version`, and upgrade with no version")),
        _ => Ok(paths.concat()),
    }
}

pub(crate) async fn plan(project: &Project, steps: &[UpgradeStep], options: &ApplyOptions) -> Result<Plan> {
    let last: Map<&Chart> = steps.iter().map(|step| (step.to.include.clone(), &step.to)).collect();
    let pins = Vec::from_iter(last.into_values().cloned());
    project::load_pinned(project.deployment.engine(), &project.source, &pins).await?.plan(options).await
}

pub(crate) async fn upgrade(project: &Project, steps: &[UpgradeStep], options: &ApplyOptions) -> Result<Vec<Applied>> {
    let engine = project.deployment.engine();
    let dir = &project.loaded.dir;
    let mut reached = project.loaded.lock();
    let mut pins = vec![];
    let mut applied = vec![];
    for step in steps {
        let about = |error: Error| {
            error.context(format!("the upgrade to {}", step.to.version.as_deref().unwrap_or(&step.to.url)))
        };
        pins.retain(|pin: &Chart| pin.include != step.to.include);
        pins.push(step.to.clone());
        let next = project::load_pinned(engine, &project.source, &pins).await.map_err(about)?;
        prepare_bystanders(&next, options).await.map_err(about)?;
        let before = project.deployment.site().repository.state().await?.goal.revision;
        // Pinned first, so that `start` finishes a step that is interrupted.
        next.loaded.lock().write(dir)?;
        match apply::apply(
            &next,
            Holder::Command(format!("upgrade to {}", step.to.version.as_deref().unwrap_or_default())),
            options,
        )
        .await
        {
            Ok(step) => applied.extend(step),
            Err(error) => {
                if project.deployment.site().repository.state().await.is_ok_and(|state| state.goal.revision == before) {
                    reached.write(dir)?;
                }
                return Err(about(error));
            }
        }
        reached = next.loaded.lock();
    }
    Ok(applied)
}

/// Runs the `before-upgrade` actions of the services that a step keeps: a database's backup is needed most when
/// only the application that migrates it changes. The rollout runs those of the services that it replaces.
async fn prepare_bystanders(project: &Project, options: &ApplyOptions) -> Result<()> {
    let Some(current) = project.deployment.site().repository.current().await?.1 else { return Ok(()) };
    let actions = current.entries.values().flat_map(|entry| {
        entry.actions_on(Moment::BeforeUpgrade).map(move |action| (entry.name.clone(), action.clone()))
    });
    let actions: Vec<_> = actions.collect();
    if actions.is_empty() {
        return Ok(());
    }
    let (plan, snapshot) = futures::try_join!(project.plan(options), project.deployment.site().snapshot())?;
    let runner = Runner::open(project.deployment.site(), current.clone()).await?;
    for (name, action) in actions {
        let is_replaced = plan.changes().any(|planned| planned.name == name && planned.action == Action::Replace);
        if !is_replaced && !snapshot.running(&name).is_empty() {
            prompts::ask_again(&runner, current.entry(&name)?).await?;
            let ran = action::run_at_moment(
                &runner,
                current.entry(&name)?,
                &action,
                Moment::BeforeUpgrade,
                Map::new(),
                action::InstanceChoice::Any,
            )
            .await;
            ran.map_err(|error| error.with_hint("this step changed nothing"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_takes_the_last_stable_release_of_each_major_version() {
        let tags = ["v3.1", "v1.0", "v1.9.0", "v1.10.0", "v2.0", "v2.4", "v2.5.0-rc1", "v3.0", "v4.0", "nightly"];
        let releases = tags.iter().map(|tag| Release { version: (*tag).into(), ..Release::default() }).collect();
        let chart = Chart { version: Some("v1.0".into()), range: Some("<4".into()), ..Chart::default() };
        let newer = newer(&chart, releases);
        let steps: Vec<&str> =
            path(&newer, newer.last().unwrap()).iter().map(|release| release.version.as_str()).collect();
        assert_eq!(steps, ["v1.10.0", "v2.4", "v3.1"]);
    }

    #[test]
    fn the_tags_of_other_charts_and_moving_tags_are_passed_over() {
        let tags = ["shop-v1.0.0", "shop-v1.1.0", "blog-v9.0.0", "v1.0.0", "v2", "v2.0.0", "v2.1.0-rc1"];
        let next = |url: &str, range: Option<&str>| {
            let version = Some("v1.0.0".into());
            let range = range.map(Into::into);
            let chart = Chart { url: url.into(), version, range, ..Chart::default() };
            let releases = tags.iter().map(|tag| Release { version: (*tag).into(), ..Release::default() }).collect();
            newer(&chart, releases)
                .iter()
                .map(|(_, release)| at_release(&chart, release).unwrap().url)
                .collect::<Vec<_>>()
        };
        assert_eq!(next("http://h/shop-v1.0.0/a.yaml", None), ["http://h/shop-v1.1.0/a.yaml"]);
        assert_eq!(next("http://h/v1.0.0/a.yaml", Some("<3")), ["http://h/v2.0.0/a.yaml"]);
    }
}

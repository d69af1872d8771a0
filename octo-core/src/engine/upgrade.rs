//! Newer releases of a stack's charts, and the way to one through each major version.

use semver::{Version, VersionReq};

use super::plan::Mode;
use super::{Applied, ApplyOptions, ChartUpdates, Project, UpgradeStep};
use crate::model::Chart;
use crate::plugin::Release;
use crate::{Error, Result, config};

/// A tag as a version: `v1.2` is 1.2.0.
fn version_of(tag: &str) -> Option<Version> {
    let text = &tag[tag.find(|c: char| c.is_ascii_digit())?..];
    let (numbers, rest) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    Version::parse(&format!("{numbers}{}{rest}", ".0".repeat(2_usize.saturating_sub(numbers.matches('.').count()))))
        .ok()
}

/// The releases after the chart's own that its range allows, oldest first.
fn newer(chart: &Chart, releases: Vec<Release>) -> Vec<(Version, Release)> {
    let current = chart.version.as_deref().and_then(version_of);
    // An exact version says where to begin, and is no bound.
    let range = chart.range.as_deref().filter(|range| {
        !range.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit()) || range.contains(['x', '*'])
    });
    let range = range.and_then(|range| VersionReq::parse(range).ok());
    let is_allowed = |version: &Version| {
        range.as_ref().is_none_or(|range| range.matches(&Version::new(version.major, version.minor, version.patch)))
    };
    let mut newer: Vec<_> =
        releases.into_iter().filter_map(|release| Some((version_of(&release.version)?, release))).collect();
    newer.retain(|(version, _)| Some(version) > current.as_ref() && is_allowed(version));
    newer.sort_by(|a, b| a.0.cmp(&b.0));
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
    let by_tag = || {
        let tag = chart.version.as_deref().filter(|tag| chart.url.contains(tag))?;
        // The tag may also be part of the host's name.
        let path = chart.url.match_indices('/').nth(2).map_or(0, |(at, _)| at);
        Some(format!("{}{}", &chart.url[..path], chart.url[path..].replace(tag, &release.version)))
    };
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

impl Project {
    async fn newer_releases(&self) -> Result<Vec<(&Chart, Vec<(Version, Release)>)>> {
        let mut found = vec![];
        for (chart, list) in
            self.stack().charts.iter().filter_map(|chart| Some((chart, chart.versions.as_ref()?))).collect::<Vec<_>>()
        {
            let releases = self.deployment.engine().plugins("list releases")?.releases(list).await?;
            found.push((chart, newer(chart, releases)));
        }
        Ok(found)
    }

    /// For each chart whose versions are listed, its newer releases.
    pub async fn updates(&self) -> Result<Vec<ChartUpdates>> {
        let updates = |(chart, newer): (&Chart, Vec<(Version, Release)>)| ChartUpdates {
            chart: chart.clone(),
            newer: newer.iter().filter(is_stable).map(|(_, release)| release.version.clone()).collect(),
        };
        Ok(self.newer_releases().await?.into_iter().map(updates).collect())
    }

    /// The steps to `version`, or to the newest release of every chart. It changes nothing.
    pub async fn upgrade_path(&self, version: Option<&str>) -> Result<Vec<UpgradeStep>> {
        let charts = self.newer_releases().await?;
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

    /// Applies the steps in order, each as a revision with its own `init`, and stops at the first that fails.
    ///
    /// It writes `octo.lock`, and never the user's own files.
    pub async fn upgrade(&self, steps: &[UpgradeStep], options: &ApplyOptions) -> Result<Vec<Applied>> {
        let (engine, dir) = (self.deployment.engine(), &self.loaded.dir);
        let (mut reached, mut pins, mut applied) = (self.stack().charts.clone(), vec![], vec![]);
        for step in steps {
            let about = |error: Error| {
                error.context(format!("the upgrade to {}", step.to.version.as_deref().unwrap_or(&step.to.url)))
            };
            pins.retain(|pin: &Chart| pin.include != step.to.include);
            pins.push(step.to.clone());
            let project = engine.load_pinned(&self.source, &pins).await.map_err(about)?;
            let before = self.deployment.intent().await?.current;
            // Pinned first, so that `start` finishes a step that is interrupted.
            config::write_lock(dir, &project.stack().charts)?;
            match project
                .apply_as(
                    &format!("upgrade to {}", step.to.version.as_deref().unwrap_or_default()),
                    Mode::Start,
                    options,
                )
                .await
            {
                Ok(step) => applied.extend(step),
                Err(error) => {
                    if self.deployment.intent().await.is_ok_and(|intent| intent.current == before) {
                        config::write_lock(dir, &reached)?;
                    }
                    return Err(about(error));
                }
            }
            reached.clone_from(&project.stack().charts);
        }
        Ok(applied)
    }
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
}

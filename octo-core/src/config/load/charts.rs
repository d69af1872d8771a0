//! Remote includes: which version of each is fetched.

use std::ops::Range;

use semver::{Version, VersionReq};

use super::layers::{Loader, Request};
use crate::config::files::Location;
use crate::config::tree::Node;
use crate::config::{Inputs, brief};
use crate::model::{Chart, VersionFormat, VersionList};
use crate::plugin::{Ability, Fetch, Plugins};
use crate::{Error, Result};

pub(super) fn check_sum(bytes: &[u8], expected: Option<&str>) -> Result<()> {
    match expected.map(|expected| (expected, crate::text::sha256(bytes))) {
        Some((expected, actual)) if !expected.eq_ignore_ascii_case(&actual) => {
            Err(Error::untrusted(format!("the file's SHA-256 is {actual}, not {}", brief(expected))))
        }
        _ => Ok(()),
    }
}

fn version_of(tag: &str) -> Option<Version> {
    Version::parse(tag.strip_prefix('v').unwrap_or(tag)).ok()
}

/// Where the tag, such as `v1.2.0`, stands in a URL's path: a whole segment, else the end of one.
fn tag_in(url: &str) -> Option<Range<usize>> {
    let start = url.match_indices('/').nth(2)?.0;
    let path = url[start..].split(['?', '#']).next()?;
    let offset = |part: &str| part.as_ptr() as usize - url.as_ptr() as usize;
    let stem = |segment| [".yaml", ".yml", ".json", ".toml"].iter().find_map(|end| str::strip_suffix(segment, end));
    let segments = || path.split('/').map(|segment| stem(segment).unwrap_or(segment));
    let ends = segments().flat_map(|segment| segment.match_indices(['-', '_', '@']).map(|(at, _)| &segment[at + 1..]));
    let tag = segments().chain(ends).find(|part| version_of(part).is_some())?;
    Some(offset(tag)..offset(tag) + tag.len())
}

/// `url` with `version` in place of its tag, wherever that stands in its path. `None` if it has no tag.
pub(crate) fn with_tag(url: &str, version: &str) -> Option<String> {
    let old = &url[tag_in(url)?];
    let (origin, path) = url.split_at(url.match_indices('/').nth(2)?.0);
    Some(format!("{origin}{}", path.replace(old.trim_start_matches('v'), version.trim_start_matches('v'))))
}

/// What `version` allows. A whole version allows only itself, and comparators may be set apart by spaces.
fn range_of(text: &str) -> Result<VersionReq> {
    let mut rule = version_of(text).map_or_else(String::new, |_| "=".to_owned());
    for word in text.split([' ', ',']).filter(|word| !word.is_empty()) {
        let after_version = rule.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '*');
        let (operator, version) = word.split_at(word.find(|c| !"<>=^~".contains(c)).unwrap_or(word.len()));
        rule += &format!("{}{operator}{}", if after_version { ", " } else { "" }, version.trim_start_matches('v'));
    }
    VersionReq::parse(&rule).map_err(|_| {
        Error::config(format!("`{}` is not a version or a range", brief(text)))
            .with_hint("write 1.4.2, ^1.4 or >=1.4 <3")
    })
}

impl Loader<'_> {
    /// The chart as its entry of `include` describes it.
    fn written(&self, url: String, entry: &Node) -> Result<Chart> {
        let text = |key| entry.get(key).map(|node| self.literal(node).map(str::to_owned)).transpose();
        let location = |node: Option<&Node>| node.map(|node| self.location(node).map(|at| at.as_text())).transpose();
        let versions = entry.get("versions").map(|list| {
            let word = list.get("format").and_then(Node::text);
            let format = VersionFormat::ALL.iter().copied().find(|format| Some(format.as_str()) == word);
            let url = match (format, list.get("url")) {
                (Some(VersionFormat::Git), Some(url)) => Some(self.files.repository(url.at, self.literal(url)?)?),
                (_, url) => location(url)?,
            };
            let lacking =
                || self.files.error(list.at, "`versions` needs a `url`, and a `format` of github, git or index");
            format.zip(url).map(|(format, url)| VersionList { format, url, key: None }).ok_or_else(lacking)
        });
        Ok(Chart {
            version: tag_in(&url).map(|tag| url[tag].to_owned()),
            include: url.clone(),
            url,
            sha256: text("sha256")?.unwrap_or_default(),
            range: text("version")?,
            versions: versions.transpose()?,
            key: location(entry.get("key"))?,
        })
    }

    /// The verified content of the remote include, at the version that holds. `request` is moved to that version.
    pub async fn fetch_chart(&mut self, request: &mut Request, inputs: &Inputs<'_>) -> Result<Vec<u8>> {
        let plugins = Ability::Download.of(inputs.plugins)?;
        let entry = request.include.clone().unwrap_or_default();
        let mut chart = self.written(request.location.as_text(), &entry)?;
        let exact = chart.range.clone().filter(|text| version_of(text).is_some());
        let range = chart.range.as_deref().map(range_of).transpose()?;
        chart.range = range.as_ref().map(VersionReq::to_string);
        let allowed = |chart: &Chart| match (&range, chart.version.as_deref().and_then(version_of)) {
            (Some(range), Some(version)) => range.matches(&version),
            _ => exact.is_none(),
        };
        if self.lock.is_none() {
            self.lock = Some(self.read_lock()?);
        }
        let holds = |locked: &&Chart| {
            let same_sum = chart.sha256.is_empty() || locked.url != chart.url || locked.sha256 == chart.sha256;
            locked.include == chart.include && allowed(locked) && same_sum && !request.unlocked
        };
        let locked = self.lock.iter().flat_map(|lock| &lock.charts).find(holds).cloned();
        let pin = inputs.pins.iter().find(|pin| pin.include == chart.include);
        request.unlocked |= pin.is_some_and(|pin| locked.as_ref().is_none_or(|locked| locked.url != pin.url));
        match (pin.or(locked.as_ref()), &exact) {
            (Some(known), _) => {
                (chart.url, chart.sha256) = (known.url.clone(), known.sha256.clone());
                chart.version = known.version.clone();
            }
            (None, _) if allowed(&chart) => {}
            (None, Some(version)) => {
                request.unlocked = true;
                move_to(&mut chart, version, plugins).await?;
            }
            (None, None) => {
                let error = Error::config("the version in the include's URL is outside its `version` range");
                return Err(error.with_hint("put a version of that range in the URL"));
            }
        }
        request.location = self.files.location(entry.at, &chart.url)?;
        if let Location::Local(_) = request.location {
            return Err(Error::config("a chart's version can't be a file of this host"));
        }
        let signature = entry.get("gpg").map(|gpg| self.location(gpg)).transpose()?.map(|gpg| gpg.as_text());
        let signature = signature.and_then(|url| match &chart.version {
            Some(version) if chart.url != chart.include => with_tag(&url, version),
            _ => Some(url),
        });
        let sha256 = Some(chart.sha256.clone()).filter(|sum| !sum.is_empty());
        let fetch = Fetch { url: chart.url.clone(), signature, sha256, key: chart.key.clone(), insecure: false };
        let mut fetched = plugins.fetch(&fetch, inputs.reporter).await;
        // A checksum in the lock stands in for a signature, so it must be known whether the waiver was needed.
        if self.source.insecure
            && fetch.sha256.is_none()
            && fetched.as_ref().is_err_and(|error| error.kind() == crate::ErrorKind::Untrusted)
        {
            request.unverified = true;
            fetched = plugins.fetch(&Fetch { insecure: true, ..fetch }, inputs.reporter).await;
        }
        let bytes = fetched.map_err(|error| match error.kind() {
            crate::ErrorKind::Untrusted if pin.is_none() && locked.is_some_and(|locked| !locked.sha256.is_empty()) => {
                error.with_hint(super::lock::CHANGED)
            }
            _ => error,
        })?;
        chart.sha256 = if request.unverified { String::new() } else { crate::text::sha256(&bytes) };
        self.charts.push(chart);
        Ok(bytes)
    }
}

/// Points `chart` at exactly `version`.
async fn move_to(chart: &mut Chart, version: &str, plugins: &dyn Plugins) -> Result<()> {
    if let Some(index) = chart.version_list().filter(|list| list.format == VersionFormat::Index) {
        let releases = plugins.releases(&index).await?;
        let release = releases.into_iter().find(|release| version_of(&release.version) == version_of(version));
        let release = release.and_then(|release| Some((release.url?, release.sha256.unwrap_or_default())));
        (chart.url, chart.sha256) =
            release.ok_or_else(|| Error::config(format!("the index has no version {version}")))?;
    } else if let Some(url) = with_tag(&chart.url, version) {
        chart.url = url;
    }
    chart.version = Some(tag_in(&chart.url).map_or(version, |tag| &chart.url[tag]).to_owned());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tag_is_found_in_the_path_only() {
        let moved = |url| with_tag(url, "v2.0.0");
        assert_eq!(moved("http://1.2.3/a/v1.2.3/b.yaml").unwrap(), "http://1.2.3/a/v2.0.0/b.yaml");
        assert_eq!(moved("http://h/app-1.0.0-rc.1.yaml").unwrap(), "http://h/app-2.0.0.yaml");
        assert_eq!(moved("http://127.0.0.1:80/main/app.yaml"), None);
    }

    #[test]
    fn ranges_are_read_as_people_write_them() {
        for (text, rule) in [("v1.2.3", "=1.2.3"), (">= 1.2 <v3", ">=1.2, <3"), ("1.x", "1.*"), ("^1", "^1")] {
            assert_eq!(range_of(text).unwrap().to_string(), rule);
        }
        assert!(range_of("latest").is_err());
    }
}

//! Lists of a chart's versions.

use std::time::Duration;

use octo_core::event::Reporter;
use octo_core::model::{VersionFormat, VersionList};
use octo_core::plugin::Release;
use octo_core::{Error, ErrorKind, Result, Timestamp};
use serde::Deserialize;
use url::Url;

use crate::remote::fetch::{Kind, SIGNATURE_LIMIT, signature_url};
use crate::remote::git::Git;
use crate::remote::trust::Refusal;
use crate::remote::{Remote, github, http};

const MAX_PAGES: usize = 100;
/// The longest wait for a rate limit to pass.
const MAX_WAIT: u64 = 60;

pub(crate) async fn list(remote: &Remote, list: &VersionList) -> Result<Vec<Release>> {
    match list.format {
        VersionFormat::Github => github(remote, http::parse(&list.url)?).await,
        VersionFormat::Index => index(remote, http::parse(&list.url)?, list.key.as_deref()).await,
        VersionFormat::Git => {
            let refs = Git { environment: &remote.environment, repo: &list.url }.refs(&["refs/tags/*"]).await?;
            let tags = refs.iter().filter_map(|(_, name)| name.strip_prefix("refs/tags/"));
            Ok(tags.filter(|tag| !tag.ends_with("^{}")).map(|tag| release(tag.to_owned(), false)).collect())
        }
        other => Err(Error::unsupported(format!("this version can't read a list of the format {other}"))),
    }
}

fn release(version: String, prerelease: bool) -> Release {
    let mut release = Release::default();
    (release.version, release.prerelease) = (version, prerelease);
    release
}

async fn index(remote: &Remote, url: Url, key: Option<&str>) -> Result<Vec<Release>> {
    #[derive(Deserialize)]
    struct Index {
        versions: Vec<Release>,
    }
    let (file, _) = remote.transfer(&url, Kind::Text, http::TRIES, &Reporter::default()).await?;
    let signed = match remote.http.get(&signature_url(&url), SIGNATURE_LIMIT, http::TRIES).await {
        Err(error) if error.kind() == ErrorKind::NotFound => false,
        signature => match remote.trust.verify(file.path(), &signature?, key).await? {
            Err(altered @ Refusal::Altered) => {
                return Err(Error::untrusted(format!("{} {altered}", http::shown(&url))));
            }
            verdict => verdict.is_ok(),
        },
    };
    let bytes = std::fs::read(file.path()).map_err(|cause| Error::io("read", file.path(), &cause))?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let malformed = |cause: &dyn std::fmt::Display| {
        Error::failed(format!("{} is not an index of versions: {cause}", http::shown(&url)))
            .with_hint("it must be JSON or YAML like {versions: [{version, url, sha256}]}")
    };
    // Each YAML alias may repeat most of the file, and each open bracket slows the scanning of the rest.
    let marks = bytes.iter().filter(|byte| b"*[".contains(byte)).count();
    let index: Index = match serde_json::from_slice(bytes) {
        Ok(index) => index,
        Err(cause) if bytes.len() > 1 << 20 || marks * bytes.len() > 32 << 20 => return Err(malformed(&cause)),
        Err(_) => serde_yaml::from_slice(bytes).map_err(|cause| malformed(&cause))?,
    };
    let complete = |mut release: Release| {
        let absolute =
            release.url.map(|relative| url.join(&relative)).transpose().map_err(|cause| malformed(&cause))?;
        release.url = absolute.map(|url| http::parse(url.as_str()).map(String::from)).transpose()?;
        // A checksum stands in for a signature, so it needs one itself.
        release.sha256 = release.sha256.filter(|_| signed);
        Ok(release)
    };
    index.versions.into_iter().map(complete).collect()
}

/// An entry of GitHub's list of releases, or of tags.
#[derive(Deserialize)]
struct Entry {
    tag_name: Option<String>,
    name: Option<String>,
    #[serde(default)]
    draft: bool,
    #[serde(default)]
    prerelease: bool,
}

/// The API's first page of releases, for a repository's web page or API address.
fn first_page(mut url: Url) -> Result<Url> {
    let path = url.path().trim_matches('/').to_owned();
    match (url.host_str(), path.split('/').collect::<Vec<_>>().as_slice()) {
        (Some("github.com" | "www.github.com"), [owner, repo, ..]) => {
            url = http::parse(&format!("{}/repos/{owner}/{}/releases", github::API, repo.trim_end_matches(".git")))?;
        }
        (_, ["repos", _, _] | ["api", _, "repos", _, _]) => url.set_path(&format!("{path}/releases")),
        _ => {}
    }
    if !url.query_pairs().any(|(name, _)| name == "per_page") {
        url.query_pairs_mut().append_pair("per_page", "100");
    }
    Ok(url)
}

async fn github(remote: &Remote, url: Url) -> Result<Vec<Release>> {
    let (mut url, mut releases) = (first_page(url)?, vec![]);
    let context = format!("can't list the releases at {}", http::shown(&url));
    for _ in 0..MAX_PAGES {
        let page = http::retry(http::TRIES, || github_page(remote, &url)).await;
        let (entries, next) = page.map_err(|error| error.context(&context))?;
        let published = entries.into_iter().filter(|entry| !entry.draft);
        releases.extend(published.filter_map(|entry| Some(release(entry.tag_name.or(entry.name)?, entry.prerelease))));
        match next {
            Some(next) => url = next,
            None => return Ok(releases),
        }
    }
    Err(Error::failed(format!("{context}: there are more than {MAX_PAGES} pages")))
}

async fn github_page(remote: &Remote, url: &Url) -> Result<(Vec<Entry>, Option<Url>)> {
    let token = github::token_for(&remote.environment, url);
    let mut request = remote.http.client()?.get(url.clone()).header("accept", "application/vnd.github+json");
    if let Some(token) = token {
        request = request.bearer_auth(token);
    }
    let response = request.send().await.map_err(|cause| http::unreachable(&cause))?;
    let number = |name| http::header(&response, name).and_then(|value| value.parse::<u64>().ok());
    match (response.status().as_u16(), number("retry-after"), number("x-ratelimit-remaining")) {
        (200..300, ..) => {}
        (403 | 429, Some(wait @ ..=MAX_WAIT), _) => {
            tokio::time::sleep(Duration::from_secs(wait)).await;
            return Err(Error::unavailable("GitHub's rate limit is reached"));
        }
        // Not `Unavailable`: GitHub bans clients that go on asking.
        (429, ..) | (403, Some(_), _) | (403, _, Some(0)) => {
            let reset = number("x-ratelimit-reset").and_then(|time| Timestamp::from_second(time.try_into().ok()?).ok());
            let until = reset.map_or(String::new(), |time| format!(" until {time}"));
            let hint = if token.is_some() { "try again later" } else { "set GITHUB_TOKEN for a higher limit" };
            return Err(Error::failed(format!("GitHub's rate limit is used up{until}")).with_hint(hint));
        }
        // GitHub lists only the newest 1,000, and still links to the page after them.
        (422, ..) if url.query_pairs().any(|(name, page)| name == "page" && page != "1") => return Ok((vec![], None)),
        _ => return Err(github_refusal(response).await),
    }
    let links = http::header(&response, "link").unwrap_or_default().split('<').filter_map(|link| link.split_once('>'));
    let next = links.filter(|(_, about)| about.contains("rel=\"next\"")).find_map(|(next, _)| url.join(next).ok());
    let entries = serde_json::from_slice(&http::body(response, 64 << 20).await?);
    Ok((entries.map_err(|cause| Error::failed(format!("the answer is not a list of releases: {cause}")))?, next))
}

/// A secondary rate limit may show only in the answer's message.
async fn github_refusal(response: reqwest::Response) -> Error {
    let status = response.status();
    let body = http::body(response, 64 << 10).await.unwrap_or_default();
    let answer: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    match (status.as_u16(), answer["message"].as_str().unwrap_or_default()) {
        (403, message) if message.contains("rate limit") => {
            Error::failed("GitHub's rate limit is used up").with_hint("wait at least a minute")
        }
        (401 | 403 | 404, message) => http::refusal(status)
            .with_details(crate::process::last_lines(message))
            .with_hint("check the URL; a private repository needs a GITHUB_TOKEN that is valid and may read it"),
        _ => http::refusal(status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_repository_leads_to_its_releases() {
        for url in
            ["https://github.com/a/b.git", "https://github.com/a/b/releases", "https://api.github.com/repos/a/b/"]
        {
            let page = first_page(url.parse().unwrap()).unwrap();
            assert_eq!(page.as_str(), "https://api.github.com/repos/a/b/releases?per_page=100");
        }
    }
}

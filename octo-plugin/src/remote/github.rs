//! GitHub's API: where it is, who gets the token, and the assets of private releases.

use octo_core::{Environment, Result};
use percent_encoding::percent_decode_str;
use reqwest::{Client, RequestBuilder, StatusCode};
use serde::Deserialize;
use url::Url;

use crate::remote::http;

pub(crate) const API: &str = "https://api.github.com";

fn api(environment: &Environment) -> Option<Url> {
    Url::parse(environment.non_empty("GITHUB_API_URL").unwrap_or(API)).ok()
}

/// The user's token, if `url` is at their GitHub. A chart names URLs, so it goes only where its owner would send it.
pub(crate) fn token_for<'a>(environment: &'a Environment, url: &Url) -> Option<&'a str> {
    let token = environment.non_empty("GITHUB_TOKEN").or(environment.non_empty("GH_TOKEN"))?;
    (api(environment)?.origin() == url.origin()).then(|| token.trim())
}

/// The API's address of the release, and the asset's name, for a download link of the GitHub that has `api`.
fn release_of(mut api: Url, link: &Url) -> Option<(Url, String)> {
    // github.com has its API at a host of its own, and GitHub Enterprise Server under a path.
    let has_own_host = link.scheme() == "https" && api.host_str()?.strip_prefix("api.") == link.host_str();
    if !has_own_host && api.origin() != link.origin() {
        return None;
    }
    let parts: Vec<&str> = link.path_segments()?.collect();
    let (owner, repo, release, name) = match parts.as_slice() {
        [owner, repo, "releases", "latest", "download", name] => (owner, repo, "latest".to_owned(), name),
        [owner, repo, "releases", "download", tag @ .., name] => (owner, repo, format!("tags/{}", tag.join("/")), name),
        _ => return None,
    };
    api.set_path(&format!("{}/repos/{owner}/{repo}/releases/{release}", api.path().trim_end_matches('/')));
    Some((api, percent_decode_str(name).decode_utf8().ok()?.into_owned()))
}

/// The request for the asset that `link` stands for. The link itself is a 404 for a private release, even with a token.
pub(crate) async fn private_asset(
    client: &Client,
    environment: &Environment,
    link: &Url,
) -> Result<Option<RequestBuilder>> {
    #[derive(Default, Deserialize)]
    struct Release {
        assets: Vec<Asset>,
    }
    #[derive(Deserialize)]
    struct Asset {
        name: String,
        url: String,
    }
    let get = |url: Url, accepted: &str| {
        let token = token_for(environment, &url)?;
        Some(client.get(url).bearer_auth(token).header("accept", accepted))
    };
    let Some((release, name)) = api(environment).and_then(|api| release_of(api, link)) else { return Ok(None) };
    let Some(request) = get(release, "application/vnd.github+json") else { return Ok(None) };
    let response = request.send().await.map_err(|cause| http::unreachable(&cause))?;
    match response.status() {
        StatusCode::OK => {}
        // A token that is no good here must not turn a public file's missing signature into another error.
        StatusCode::NOT_FOUND | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Ok(None),
        status => return Err(http::refusal(status)),
    }
    let release: Release = serde_json::from_slice(&http::body(response, 16 << 20).await?).unwrap_or_default();
    let asset = release.assets.into_iter().find(|asset| asset.name == name);
    // The answer redirects to another host, to which the client doesn't pass the token on.
    Ok(asset.and_then(|asset| get(asset.url.parse().ok()?, "application/octet-stream")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_link_to_our_github_leads_to_its_api() {
        let release = |link: &str| {
            release_of(API.parse().unwrap(), &link.parse().unwrap()).map(|(url, name)| format!("{url} {name}"))
        };
        assert_eq!(
            release("https://github.com/a/b/releases/download/app/v1/x%2By.tgz").unwrap(),
            "https://api.github.com/repos/a/b/releases/tags/app/v1 x+y.tgz"
        );
        assert_eq!(
            release("https://github.com/a/b/releases/latest/download/x").unwrap(),
            "https://api.github.com/repos/a/b/releases/latest x"
        );
        assert_eq!(release("https://other.test/a/b/releases/download/v1/x"), None);
        assert_eq!(release("https://github.com/a/b/archive/v1.zip"), None);
    }
}

//! Image names, pulls and pushes.

use std::collections::HashMap;
use std::time::Duration;

use bollard::BollardRequest;
use bollard::models::{CreateImageInfo, PushImageInfo};
use futures::TryStreamExt;
use octo_core::event::{Reporter, Resource, Verb};
use octo_core::{Error, ErrorKind, Result, Timestamp};

use crate::cli_config::HUB;
use crate::client::encoded;
use crate::notes::Topic;
use crate::project::Project;
use crate::streams::Call;

/// The engine tries a slow registry for a long time before it answers at all.
const PATIENCE: Duration = Duration::from_secs(600);
const LOGIN: &str = "x-registry-auth";

/// An image's name, taken apart.
#[derive(Debug, PartialEq)]
pub(crate) struct Reference<'a> {
    pub repository: &'a str,
    /// A digest, else a tag, else `latest`. Without one the engine would pull every tag.
    pub version: &'a str,
}

impl<'a> Reference<'a> {
    pub fn parse(name: &'a str) -> Result<Self> {
        // The name becomes part of a request's path.
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c));
        if !plain || name.split('/').any(|part| part.is_empty() || part.starts_with('.')) {
            return Err(Error::config(format!("`{name}` is not an image name")).with_hint("write [HOST/]NAME[:TAG]"));
        }
        let (named, digest) = name.split_once('@').map_or((name, None), |(named, digest)| (named, Some(digest)));
        let (repository, tag) =
            named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, "latest"));
        Ok(Self { repository, version: digest.unwrap_or(tag) })
    }

    /// Whether two names mean the same image, however they are spelt.
    pub fn same(one: &str, other: &str) -> bool {
        let key = |name| Reference::parse(name).ok().map(|reference| (reference.familiar(), reference.version));
        key(one).is_some_and(|one| Some(one) == key(other))
    }

    pub fn registry(&self) -> &'a str {
        match self.repository.split_once('/') {
            Some(("index.docker.io", _)) => HUB,
            Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
            _ => HUB,
        }
    }

    /// The repository without what Docker Hub implies.
    pub fn familiar(&self) -> &'a str {
        let short = self.repository.trim_start_matches("index.docker.io/").trim_start_matches("docker.io/");
        short.strip_prefix("library/").unwrap_or(short)
    }
}

/// bollard encodes a login in standard base64. The engine decodes the URL-safe kind, and goes on without a login if
/// that fails.
fn with_url_safe_login(mut request: BollardRequest) -> BollardRequest {
    if let Some(header) = request.headers_mut().get_mut(LOGIN)
        && let Ok(safe) = header.to_str().unwrap_or_default().replace('+', "-").replace('/', "_").parse()
    {
        *header = safe;
    }
    request
}

impl Project {
    pub(super) async fn pull(&self, name: &str, platform: Option<&str>, reporter: &Reporter) -> Result<()> {
        reporter.effect(Resource::Image, name, Verb::Pull, self.receive(name, platform, reporter)).await
    }

    async fn receive(&self, name: &str, platform: Option<&str>, reporter: &Reporter) -> Result<()> {
        let reference = Reference::parse(name)?;
        let login = self.config.login_if_possible(reference.registry(), reporter).await;
        let [repository, version, platform] =
            [reference.repository, reference.version, platform.unwrap_or_default()].map(encoded);
        let call = Call::post(format!("/images/create?fromImage={repository}&tag={version}&platform={platform}"));
        let api = self.client.api()?.clone().with_timeout(PATIENCE);
        let mut news = call.with_logins(LOGIN, &login.unwrap_or_default()).send::<CreateImageInfo>(api);
        let fault = self.client.fault(format!("pull {name}"));
        let mut layers = HashMap::<String, (u64, u64)>::new();
        while let Some(news) = news.try_next().await.map_err(|error| with_login_hint(fault(error), &reference))? {
            let layer = news.id.unwrap_or_default();
            let detail = news.progress_detail.unwrap_or_default();
            match (news.status.as_deref(), detail.current.zip(detail.total)) {
                (Some("Downloading"), Some((done, total))) => {
                    layers.insert(layer, (done.unsigned_abs(), total.unsigned_abs()));
                }
                (Some("Download complete"), _) => drop(layers.entry(layer).and_modify(|layer| layer.0 = layer.1)),
                _ => continue,
            }
            let (done, total) = layers.values().fold((0, 0), |sum, layer| (sum.0 + layer.0, sum.1 + layer.1));
            reporter.transfer(name, done, Some(total).filter(|total| *total > 0));
        }
        self.notes.try_set(Topic::Pulled, name, &Timestamp::now().to_string());
        Ok(())
    }

    pub async fn push(&self, name: &str, reporter: &Reporter) -> Result<()> {
        reporter.effect(Resource::Image, name, Verb::Push, self.transmit(name, reporter)).await
    }

    async fn transmit(&self, name: &str, reporter: &Reporter) -> Result<()> {
        let reference = Reference::parse(name)?;
        let login = self.config.login(reference.registry()).await?;
        let call = Call::post(format!("/images/{}/push?tag={}", reference.repository, encoded(reference.version)));
        let api = self.client.api()?.clone().with_timeout(PATIENCE);
        let mut news = call.with_logins(LOGIN, &login.unwrap_or_default()).send::<PushImageInfo>(api);
        let fault = self.client.fault(format!("push {name}"));
        while let Some(news) = news.try_next().await.map_err(|error| with_login_hint(fault(error), &reference))? {
            if let Some((done, total)) = news.progress_detail.and_then(|detail| detail.current.zip(detail.total)) {
                reporter.transfer(name, done.min(total).unsigned_abs(), Some(total.unsigned_abs()));
            }
        }
        reporter.note(format!("pushed {name}"));
        Ok(())
    }

    /// Whether the registry says that `name` still has this digest.
    pub(super) async fn is_newest(&self, name: &str, digest: Option<&str>) -> bool {
        digest.is_some() && self.digest_in_registry(name).await.is_ok_and(|newest| newest.as_deref() == digest)
    }

    pub async fn digest_in_registry(&self, name: &str) -> Result<Option<String>> {
        let reference = Reference::parse(name)?;
        let login = self.config.login(reference.registry()).await.ok().flatten();
        let api = self.client.api()?.clone().with_request_modifier(with_url_safe_login);
        let answer = api.inspect_registry_image(name, login).await;
        let fault = self.client.fault(format!("look up {name} in its registry"));
        Ok(answer.map_err(|error| with_login_hint(fault(error), &reference))?.descriptor.digest)
    }
}

fn with_login_hint(error: Error, reference: &Reference<'_>) -> Error {
    let message = error.message().to_lowercase();
    let denied = ["unauthorized", "denied", "credentials", "authentication"].iter().any(|word| message.contains(word));
    match denied && error.kind() != ErrorKind::Unavailable {
        true => error.with_hint(format!("check the name, or log in with `docker login {}`", reference.registry())),
        false => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_no_tag_and_a_name_is_no_path() {
        for (name, expected) in [
            ("redis", (HUB, "redis", "latest")),
            ("me/app:1", (HUB, "me/app", "1")),
            ("r.test:5000/app", ("r.test:5000", "r.test:5000/app", "latest")),
            ("localhost/app:1@sha256:ab", ("localhost", "localhost/app", "sha256:ab")),
        ] {
            let reference = Reference::parse(name).unwrap();
            assert_eq!((reference.registry(), reference.repository, reference.version), expected);
        }
        for bad in ["", "../containers/x", "a?b", "a b", "a//b", "a#b"] {
            assert!(Reference::parse(bad).is_err(), "{bad}");
        }
    }
}

//! Reading images from their registries, with the caller's logins.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode};
use oci_client::manifest::{ImageIndexEntry, OciDescriptor, OciImageManifest, OciManifest};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use octo_core::model::{Healthcheck, ImageConfig, Map, Span, architecture};
use octo_core::operator::{ImageEngine, Login};
use octo_core::{Error, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::Mutex;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Image;
use super::files::{Files, Tree};

const LAYERS_AT_ONCE: usize = 3;

pub(super) struct Registry {
    logins: Option<Arc<dyn ImageEngine>>,
    sessions: Mutex<BTreeMap<String, Session>>,
}

/// The way to one host.
#[derive(Clone)]
pub(super) struct Session {
    pub client: Client,
    pub login: RegistryAuth,
}

/// An image for one platform.
pub(super) struct Variant {
    pub manifest: OciImageManifest,
    pub config: Vec<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigFile {
    config: Option<Settings>,
}

/// oci-client's own type for this lacks the health check.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Settings {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    user: Option<String>,
    exposed_ports: Option<Map<IgnoredAny>>,
    volumes: Option<Map<IgnoredAny>>,
    healthcheck: Option<Check>,
}

/// Times are nanoseconds, and 0 is unset.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Check {
    test: Option<Vec<String>>,
    interval: u64,
    timeout: u64,
    start_period: u64,
    start_interval: u64,
    retries: u32,
}

impl Registry {
    pub fn new(logins: Option<Arc<dyn ImageEngine>>) -> Self {
        Self { logins, sessions: Mutex::default() }
    }

    pub async fn session(&self, image: &Reference) -> Result<Session> {
        let mut sessions = self.sessions.lock().await;
        if let Some(session) = sessions.get(image.registry()) {
            return Ok(session.clone());
        }
        let login = if let Some(logins) = &self.logins { logins.login(image.registry()).await? } else { None };
        let login = match login {
            Some(Login::Password(user, password)) => RegistryAuth::Basic(user, password),
            Some(Login::Token(token)) => RegistryAuth::Bearer(token),
            None => RegistryAuth::Anonymous,
        };
        let is_local = is_loopback(image.registry());
        let config = ClientConfig {
            // As Docker has it.
            protocol: if is_local { ClientProtocol::Http } else { ClientProtocol::Https },
            connect_timeout: Some(Duration::from_secs(10)),
            read_timeout: Some(Duration::from_secs(60)),
            use_monolithic_push: true,
            ..ClientConfig::default()
        };
        // It reads the system's certificates.
        let client = tokio::task::spawn_blocking(|| Client::try_from(config).map_err(failure))
            .await
            .map_err(Error::failed)??;
        Ok(sessions.entry(image.registry().to_owned()).or_insert(Session { client, login }).clone())
    }

    /// What `image` stands for now.
    pub async fn digest(&self, image: &Reference) -> Result<String> {
        let Session { client, login } = self.session(image).await?;
        client.fetch_manifest_digest(image, &login).await.map_err(failure)
    }

    /// Without a `platform` any for Linux will do: those of one image differ only in their programs.
    pub async fn variant(&self, image: &Reference, platform: Option<&str>) -> Result<Variant> {
        let Session { client, login } = self.session(image).await?;
        let mut manifest = client.pull_manifest(image, &login).await.map_err(failure)?.0;
        if let OciManifest::ImageIndex(index) = &manifest {
            let wanted = platform.and_then(|both| both.split('/').nth(1)).map(architecture);
            let suits = |entry: &&ImageIndexEntry| {
                let own = entry.platform.as_ref().filter(|own| own.os.to_string() == "linux");
                own.is_some_and(|own| wanted.is_none_or(|wanted| own.architecture.to_string() == wanted))
            };
            let entry = index.manifests.iter().find(suits);
            let entry =
                entry.ok_or_else(|| Error::failed(format!("it is not there for {}", platform.unwrap_or("Linux"))))?;
            manifest =
                client.pull_manifest(&image.clone_with_digest(entry.digest.clone()), &login).await.map_err(failure)?.0;
        }
        let OciManifest::Image(manifest) = manifest else { return Err(Error::failed("its index holds another index")) };
        let mut config = vec![];
        client.pull_blob(image, &manifest.config, &mut config).await.map_err(failure)?;
        Ok(Variant { manifest, config })
    }

    /// Reads the image of a digest. Only its layers tell of its shell and its users.
    pub async fn read(&self, image: &Reference, platform: Option<&str>) -> Result<Image> {
        let Variant { manifest, config } = self.variant(image, platform).await?;
        let file: ConfigFile = serde_json::from_slice(&config).map_err(Error::failed)?;
        let client = self.session(image).await?.client;
        let reads = Vec::from_iter(manifest.layers.iter().map(|layer| read_layer(&client, image, layer)));
        let layers: Vec<Tree> = futures::stream::iter(reads).buffered(LAYERS_AT_ONCE).try_collect().await?;
        let config = file.config.unwrap_or_default().into();
        Ok(Image { digest: image.digest().map(str::to_owned), config, files: Files::of(layers) })
    }
}

async fn read_layer(client: &Client, image: &Reference, layer: &OciDescriptor) -> Result<Tree> {
    let stream = client.pull_blob_stream(image, layer).await.map_err(failure)?;
    let packed = SyncIoBridge::new(StreamReader::new(stream));
    let format = layer.media_type.clone();
    let read = move || match () {
        () if format.ends_with("gzip") => Tree::read(flate2::read::MultiGzDecoder::new(packed)),
        () if format.ends_with("zstd") => {
            Tree::read(ruzstd::decoding::StreamingDecoder::new(packed).map_err(std::io::Error::other)?)
        }
        () => Tree::read(packed),
    };
    let tree = tokio::task::spawn_blocking(read).await.map_err(Error::failed)?;
    tree.map_err(|cause| Error::failed(format!("its layer {}: {cause}", layer.digest)))
}

impl From<Settings> for ImageConfig {
    fn from(own: Settings) -> Self {
        let mut config = Self::default();
        config.entrypoint = own.entrypoint.unwrap_or_default();
        config.command = own.cmd.unwrap_or_default();
        config.user = own.user.filter(|user| !user.is_empty());
        config.expose = own.exposed_ports.unwrap_or_default().into_keys().collect();
        config.volumes = own.volumes.unwrap_or_default().into_keys().collect();
        config.healthcheck = own.healthcheck.map(|own| {
            let span = |nanos: u64| (nanos > 0).then(|| Span(Duration::from_nanos(nanos)));
            let mut check = Healthcheck::default();
            check.test = own.test.unwrap_or_default();
            check.interval = span(own.interval);
            check.timeout = span(own.timeout);
            check.start_period = span(own.start_period);
            check.start_interval = span(own.start_interval);
            check.retries = (own.retries > 0).then_some(own.retries);
            check
        });
        config
    }
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host).trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

pub(super) fn failure(cause: Failure) -> Error {
    match &cause {
        Failure::RequestError(_) => {
            let causes = std::iter::successors(Some(&cause as &dyn std::error::Error), |cause| cause.source());
            Error::unavailable(format!("its registry doesn't answer: {}", causes.last().unwrap_or(&cause)))
        }
        Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => {
            Error::failed("its registry has no such image, or wants another login")
        }
        Failure::RegistryError { envelope, .. } => {
            let said = Vec::from_iter(envelope.errors.iter().map(|error| error.message.as_str()));
            let message = format!("its registry says: {}", said.join("; "));
            let is_unknown =
                |code: &OciErrorCode| matches!(code, OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown);
            if envelope.errors.iter().any(|it| is_unknown(&it.code)) {
                Error::not_found(message)
            } else {
                Error::failed(message)
            }
        }
        _ => Error::failed(cause),
    }
}

//! Gives the engine images that come from no registry: ours, and those that only this machine's engine has.

use std::io;
use std::time::Duration;

use bollard::models::ImageInspect;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use octo_core::event::Reporter;
use octo_core::{Error, Result, text};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::client::Client;
use crate::endpoint::Endpoint;
use crate::project::Project;
use crate::streams::Call;
use crate::tarball::add_file;

const PATIENCE: Duration = Duration::from_secs(3600);

/// An image of one layer. The same parts always give the same image.
pub(crate) struct Layered<'a> {
    pub name: &'a str,
    pub architecture: &'a str,
    pub layer: &'a [u8],
    pub variables: &'a [String],
}

impl Layered<'_> {
    /// As `docker save` writes it.
    fn archive(&self) -> io::Result<Bytes> {
        let config = json!({
            "architecture": self.architecture,
            "os": "linux",
            "created": "1970-01-01T00:00:00Z",
            "config": {"Env": self.variables},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", text::sha256(self.layer))]},
        });
        let manifest = json!([{"Config": "config.json", "RepoTags": [self.name], "Layers": ["layer.tar"]}]);
        let mut archive = tar::Builder::new(vec![]);
        add_file(&mut archive, "config.json", 0o644, config.to_string().as_bytes())?;
        add_file(&mut archive, "layer.tar", 0o644, self.layer)?;
        add_file(&mut archive, "manifest.json", 0o644, manifest.to_string().as_bytes())?;
        archive.into_inner().map(Bytes::from)
    }
}

/// An image on this machine's engine, for a project on another.
pub(super) struct LocalImage {
    engine: Client,
    pub image: ImageInspect,
}

impl LocalImage {
    /// Whether it was built here, so that a registry would at best have a stranger's image of that name.
    pub fn is_unpublished(&self) -> bool {
        self.image.repo_digests.as_ref().is_none_or(Vec::is_empty)
    }

    /// Whether it is a later build than `other`. Ids don't tell, since the two image stores make them differently.
    pub fn is_newer_than(&self, other: &ImageInspect) -> bool {
        self.image.created > other.created
    }
}

impl Project {
    pub async fn load_layered(&self, image: &Layered<'_>) -> Result<()> {
        let archive = image.archive().map_err(Error::failed)?;
        let loaded = self.load(image.name, futures::stream::iter([Ok(archive)])).await;
        // Another project may have been sending it at the same time.
        if loaded.is_err() && self.find_image(image.name).await?.is_some() { Ok(()) } else { loaded }
    }

    async fn load(&self, name: &str, archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Result<()> {
        let patient = self.client.api()?.clone().with_timeout(PATIENCE);
        let news = Call::post("/images/load?quiet=false".into()).with_archive(archive).send::<IgnoredAny>(patient);
        news.try_collect::<Vec<_>>().await.map(drop).map_err(self.client.fault(format!("load the image {name}")))
    }

    /// The image of this name on this machine's engine, if the project's is another. Most machines run none.
    pub(super) async fn local_image(&self, name: &str) -> Option<LocalImage> {
        let endpoint = Some(Endpoint::of_this_machine(&self.config)).filter(|_| !self.is_local())?;
        let engine = Client::new(endpoint, self.config.environment.clone());
        let image = engine.api().ok()?.inspect_image(name).await.ok()?;
        Some(LocalImage { engine, image })
    }

    /// The key of the note on what was last sent under `name`.
    pub(super) fn sent_key(&self, name: &str) -> String {
        format!("{} {name}", self.client.endpoint.url())
    }

    pub(super) async fn send_image(&self, name: &str, local: &LocalImage, reporter: &Reporter) -> Result<()> {
        reporter.note(format!("sending {name} from this machine's engine"));
        let saved = local.engine.api()?.clone().with_timeout(PATIENCE).export_image(name);
        let (reporter, subject) = (reporter.clone(), name.to_owned());
        let mut sent = 0;
        let count = move |chunk: &Bytes| {
            sent += chunk.len() as u64;
            reporter.transfer(&subject, sent, None);
        };
        self.load(name, saved.map_err(io::Error::other).inspect_ok(count).boxed()).await
    }
}

//! Which image a service runs, and what the cluster must be told of it.

mod build;
mod carrier;
mod files;
mod local;
mod registry;
mod tags;
mod unpinned;

use std::path::PathBuf;
use std::sync::Arc;

use oci_client::Reference;
use octo_core::event::Reporter;
use octo_core::model::{ImageConfig, Mount, Service, Stack};
use octo_core::operator::{Context, ImageEngine, Prepare, Prepared, PullPolicy};
use octo_core::text::sha256;
use octo_core::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

pub(crate) use self::carrier::{Layer, carried_path};
use self::files::Files;
use self::registry::Registry;
use self::tags::Lookups;
use crate::settings::Settings;
use crate::store::NamespaceStore;

/// All that we read of an image.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Image {
    /// Unset if it is in no registry that we know of.
    digest: Option<String>,
    config: ImageConfig,
    files: Files,
}

pub(crate) struct Images {
    store: NamespaceStore,
    engine: Option<Arc<dyn ImageEngine>>,
    registry: Arc<Registry>,
    /// `octoctl.registry`.
    place: Option<String>,
    cache_dir: Option<PathBuf>,
    nodes_platform: OnceCell<Option<String>>,
    lookups: Lookups,
}

/// Whether an image's name begins with a registry's host.
pub(crate) fn names_place(name: &str) -> bool {
    let has_host = name.split_once('/').is_some_and(|(host, _)| host.contains(['.', ':']) || host == "localhost");
    has_host && name.parse::<Reference>().is_ok()
}

fn parse(name: &str) -> Result<Reference> {
    name.parse().map_err(|cause| {
        Error::config(format!("`{name}` is not the name of an image: {cause}"))
            .with_hint("write it as [HOST/]NAME[:TAG]")
    })
}

fn pending(work: &str) -> Prepared {
    let mut prepared = Prepared::default();
    prepared.pending = Some(work.to_owned());
    prepared
}

impl Image {
    /// What `service` runs from, if this image is called `name`.
    fn prepared_for(&self, service: &Service, name: &str) -> Prepared {
        let mut config = self.config.clone();
        let accounts = service.user.iter().chain(&self.config.user).map(|it| it.split_once(':').unwrap_or((it, "")));
        let (users, groups): (Vec<_>, Vec<_>) = accounts.unzip();
        config.users = users.into_iter().filter_map(|name| Some((name.to_owned(), self.files.user(name)?))).collect();
        let groups = groups.into_iter().chain(service.group_add.iter().map(String::as_str));
        config.groups = groups.filter_map(|name| Some((name.to_owned(), self.files.group(name)?))).collect();
        config.shell = self.files.shell;
        let mounted = service.volumes.iter().filter(|it| it.named_volume().is_some() || Mount::is_anonymous_volume(it));
        let targets = mounted.map(|mount| &mount.target).chain(&self.config.volumes);
        config.has_files =
            targets.filter(|path| self.files.has_any_in(path)).map(|path| (path.clone(), true)).collect();

        let mut prepared = Prepared::default();
        let tag = name.split('@').next().unwrap_or(name);
        prepared.reference = self.digest.as_ref().map(|digest| format!("{tag}@{digest}"));
        prepared.image_id.clone_from(&self.digest);
        prepared.digest.clone_from(&self.digest);
        prepared.healthcheck.clone_from(&config.healthcheck);
        prepared.config = Some(config);
        prepared
    }
}

impl Images {
    pub fn new(store: NamespaceStore, settings: &Settings, context: &Context) -> Self {
        Self {
            store,
            engine: context.images.clone(),
            registry: Arc::new(Registry::new(context.images.clone())),
            place: settings.registry.clone(),
            cache_dir: context.cache_dir.as_ref().map(|dir| dir.join("images")),
            nodes_platform: OnceCell::new(),
            lookups: Lookups::default(),
        }
    }

    pub fn bases(&self, stack: &Stack, service: &str) -> Result<Vec<String>> {
        self.engine.as_ref().map_or(Ok(vec![]), |engine| engine.bases(stack, service))
    }

    pub async fn prepare(&self, request: &Prepare, reporter: &Reporter) -> Result<Prepared> {
        let service = &request.service;
        let told = service.octocompose.kubernetes.image_config.as_ref();
        // The controller asks no host that a Stack's author names.
        if self.store.scope.owner.is_some() || (told.is_some() && service.build.is_none()) {
            let mut prepared = Prepared::default();
            prepared.healthcheck = told.and_then(|config| config.healthcheck.clone());
            prepared.config = told.cloned();
            return Ok(prepared);
        }
        if let Some(built) = self.built(request, reporter).await? {
            return Ok(built);
        }
        let name = service.image.as_deref().ok_or_else(|| Error::config("it has no `image`"))?;
        let Some(image) = self.shared_lookup(name, request, reporter).await? else { return Ok(pending("pull")) };
        if image.digest.is_none() && PullPolicy::of(service)? != PullPolicy::Never {
            return self.push_local(name, request, reporter).await;
        }
        Ok(image.prepared_for(service, name))
    }

    fn cache_path(&self, id: &str, platform: Option<&str>) -> Option<PathBuf> {
        Some(self.cache_dir.as_ref()?.join(sha256(format!("{id} {}", platform.unwrap_or_default()))))
    }

    /// What this machine has read of the image with this digest or id.
    fn cached(&self, id: &str, platform: Option<&str>) -> Option<Image> {
        serde_json::from_slice(&std::fs::read(self.cache_path(id, platform)?).ok()?).ok()
    }

    fn cache(&self, id: &str, platform: Option<&str>, image: Image) -> Image {
        if let Some(path) = self.cache_path(id, platform) {
            // It is read again if this fails.
            let _ = octo_core::files::replace(&path, serde_json::json!(image).to_string().as_bytes(), false);
        }
        image
    }
}

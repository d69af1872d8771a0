//! Which image a service runs, and what the cluster must be told of it.

mod build;
mod carrier;
mod files;
mod local;
mod registry;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use oci_client::Reference;
use octo_core::event::Reporter;
use octo_core::model::{ImageConfig, Mount, Service, Stack};
use octo_core::operator::{Context, ImageEngine, Prepare, PrepareMode, Prepared, PullPolicy};
use octo_core::store::Store;
use octo_core::text::{dns_label, sha256};
use octo_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

pub(crate) use self::carrier::{Layer, carried_path};
use self::files::Files;
use self::registry::Registry;
use crate::api::Marks;
use crate::locked;
use crate::settings::Settings;
use crate::snapshot::Snapshot;
use crate::store::NamespaceStore;
use crate::workload::PodState;

/// Begins the key of the store's record of a tag.
const TAG: &str = "image.";
/// How long a registry gets to tell whether a tag has moved, when nothing depends on that.
const GLANCE: Duration = Duration::from_secs(2);
/// For how long services that share an image go by one look at it.
const SHARED_FOR: Duration = Duration::from_secs(1);

/// All that we read of an image.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Image {
    /// Unset if it is in no registry that we know of.
    digest: Option<String>,
    config: ImageConfig,
    files: Files,
}

/// What a tag stood for when it was last pulled. It does for the cluster what an engine's own copy does on Docker.
#[derive(Clone, Serialize, Deserialize)]
struct Pulled {
    image: Image,
    at: Timestamp,
}

type Lookup = Arc<tokio::sync::Mutex<Option<(tokio::time::Instant, Result<Option<Image>>)>>>;

pub(crate) struct Images {
    store: NamespaceStore,
    engine: Option<Arc<dyn ImageEngine>>,
    registry: Registry,
    reporter: Reporter,
    /// `octoctl.registry`.
    place: Option<String>,
    cache_dir: Option<PathBuf>,
    nodes_platform: OnceCell<Option<String>>,
    lookups: Mutex<BTreeMap<String, Lookup>>,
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

fn tag_key(name: &str, platform: Option<&str>) -> String {
    format!("{TAG}{}", &sha256(format!("{name} {}", platform.unwrap_or_default()))[..20])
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
            registry: Registry::new(context.images.clone()),
            reporter: context.reporter.clone(),
            place: settings.registry.clone(),
            cache_dir: context.cache_dir.as_ref().map(|dir| dir.join("images")),
            nodes_platform: OnceCell::new(),
            lookups: Mutex::default(),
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

    async fn shared_lookup(&self, name: &str, request: &Prepare, reporter: &Reporter) -> Result<Option<Image>> {
        let service = &request.service;
        let key = format!("{name} {:?} {:?} {}", service.platform, service.pull_policy, request.mode);
        let lookup = locked(&self.lookups).entry(key).or_default().clone();
        let mut last = lookup.lock().await;
        if let Some((_, found)) =
            last.as_ref().filter(|(at, _)| at.elapsed() < SHARED_FOR && request.mode != PrepareMode::Pull)
        {
            return found.clone();
        }
        let found = self.look_up(name, request, reporter).await;
        last.insert((tokio::time::Instant::now(), found)).1.clone()
    }

    /// The image that `name` stands for by the service's `pull_policy`. `None` if only a pull would tell.
    async fn look_up(&self, name: &str, request: &Prepare, reporter: &Reporter) -> Result<Option<Image>> {
        let reference = parse(name)?;
        let platform = request.service.platform.as_deref();
        let policy = PullPolicy::of(&request.service)?;
        let key = tag_key(name, platform);
        let known: Option<Pulled> =
            if request.mode == PrepareMode::Render { None } else { self.store.read(&key).await? };
        let is_due = |known: &Pulled| match policy {
            _ if request.mode == PrepareMode::Pull => true,
            PullPolicy::Always => true,
            PullPolicy::Every(span) => Timestamp::now().duration_since(known.at).unsigned_abs() >= span,
            _ => false,
        };
        if policy == PullPolicy::Never {
            // The nodes have it under this name, which need not be what any registry has.
            let image = self.read_local(name).await?.map(|image| Image { digest: None, ..image });
            let image = image
                .or(known.map(|known| known.image))
                .ok_or_else(|| unreadable(name, "`pull_policy` forbids a pull"))?;
            if request.mode == PrepareMode::Ensure {
                self.store.write(&key, &Pulled { image: image.clone(), at: Timestamp::now() }).await?;
            }
            return Ok(Some(image));
        }
        let known = known.filter(|known| known.image.digest.is_some());
        if let Some(known) = known.as_ref().filter(|known| !is_due(known)) {
            self.tell_if_moved(name, &reference, known, reporter).await;
            return Ok(Some(known.image.clone()));
        }
        let image = match (self.registry.digest(&reference).await, known) {
            (Ok(digest), Some(known)) if known.image.digest.as_ref() == Some(&digest) => known.image,
            (Ok(digest), _) => match self.cached(&digest, platform) {
                Some(image) => image,
                None if request.mode == PrepareMode::Look => return Ok(None),
                None => {
                    reporter.note(format!("reading {name}"));
                    let image = self.registry.read(&reference.clone_with_digest(digest.clone()), platform).await;
                    self.cache(&digest, platform, image.map_err(|error| unreadable(name, error.message()))?)
                }
            },
            (Err(error), known)
                if known.is_some() || policy == PullPolicy::Always || request.mode == PrepareMode::Pull =>
            {
                return Err(error.context(format!("can't pull {name}")));
            }
            (Err(error), _) => {
                let local = self.read_local(name).await?.ok_or_else(|| unreadable(name, error.message()))?;
                // An engine may tell a digest for an image that it has built. Docker Hub refuses a name that it lacks.
                let is_denied = error.kind() != ErrorKind::Unavailable && !names_place(name);
                let is_only_here = error.kind() == ErrorKind::NotFound || is_denied;
                Image { digest: local.digest.clone().filter(|_| !is_only_here), ..local }
            }
        };
        if !matches!(request.mode, PrepareMode::Look | PrepareMode::Render) {
            self.store.write(&key, &Pulled { image: image.clone(), at: Timestamp::now() }).await?;
        }
        Ok(Some(image))
    }

    async fn tell_if_moved(&self, name: &str, reference: &Reference, known: &Pulled, reporter: &Reporter) {
        let Ok(Ok(now)) = tokio::time::timeout(GLANCE, self.registry.digest(reference)).await else { return };
        if known.image.digest != Some(now) {
            let warning =
                Error::failed(format!("the tag {name} has moved, and the stack stays on the image that it had"));
            reporter.warn(warning.with_hint("`octoctl pull`, then `start`, moves on; so does `pull_policy: always`"));
        }
    }

    /// Without the stack's data nothing depends on its tags, and the next start pulls.
    pub async fn forget_tags(&self) -> Result<()> {
        for rest in self.store.keys_after(TAG).await? {
            self.store.delete(&format!("{TAG}{rest}")).await?;
        }
        Ok(())
    }

    /// For a service that runs by its tag: an empty answer, unless its pods are due to be replaced anyway.
    pub async fn review_unpinned(&self, request: &Prepare, snapshot: &Snapshot) -> Result<Prepared> {
        let service = &request.service;
        let unit = service.network_owner().unwrap_or(&request.name);
        let is_gone = snapshot.workloads_of(unit).iter().all(|it| !it.annotation(crate::names::STOPPED).is_empty());
        let Some(name) = service.image.as_ref().filter(|_| !is_gone) else { return Ok(pending("pull")) };
        self.tell_passing_volumes(name, request).await;
        if PullPolicy::of(service)? != PullPolicy::Always {
            return Ok(Prepared::default());
        }
        let digest = match self.registry.digest(&parse(name)?).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(Prepared::default()),
            digest => digest?,
        };
        let statuses = snapshot.pods_of(unit).iter().flat_map(PodState::statuses);
        let mut running = statuses.filter(|it| it.name == dns_label(&request.name) && it.image_id.contains('@'));
        Ok(if running.any(|status| !status.image_id.ends_with(&digest)) {
            pending("pull")
        } else {
            Prepared::default()
        })
    }

    /// Warns of the volumes for which a service of the first release has no claims.
    async fn tell_passing_volumes(&self, name: &str, request: &Prepare) {
        let mut reading = request.clone();
        reading.mode = PrepareMode::Render;
        let image = self.shared_lookup(name, &reading, &Reporter::default()).await.ok().flatten().unwrap_or_default();
        let mounts = &request.service.volumes;
        let declared = image.config.volumes.iter().filter(|path| mounts.iter().all(|mount| mount.target != **path));
        let anonymous = mounts.iter().filter(|mount| mount.is_anonymous_volume()).map(|mount| &mount.target);
        let paths = Vec::from_iter(declared.chain(anonymous).cloned()).join(", ");
        if !paths.is_empty() && request.service.octocompose.job.is_none() {
            let service = &request.name;
            let warning = Error::failed(format!("{service} has {paths} in its pod alone, so a restart empties that"));
            self.reporter
                .warn(warning.with_hint(format!("copy out what you need, then `octoctl stop {service}` and `start`")));
        }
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

fn unreadable(name: &str, why: &str) -> Error {
    Error::failed(format!("can't read the image {name}: {why}")).with_hint(
        "check its name and `docker login`, or have it on this machine's Docker engine; \
         if only the nodes can reach it, describe it in `octocompose.kubernetes.image_config`",
    )
}

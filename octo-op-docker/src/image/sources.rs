//! All that goes into a build: its keys, its files, and the images that it is based on.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use bollard::models::ImageInspect;
use octo_core::model::{Build, Map, Service, Stack};
use octo_core::operator::Prepare;
use octo_core::{Error, Result, text};
use serde_json::json;

use super::context::{self, Context, is_remote};
use super::dockerfile;
use super::registry::Reference;
use crate::project::Project;
use octo_core::model::architecture;

pub(super) struct Sources {
    /// `None` if the engine fetches it.
    pub context: Option<Arc<Context>>,
    /// The folders among `additional_contexts`.
    additional: Vec<Context>,
    /// By name. `None` is an image that the engine lacks, and that the builder fetches.
    pub bases: Map<Option<ImageInspect>>,
    /// A hash of the keys.
    pub keys: String,
    /// A hash of the keys and the files.
    pub fingerprint: String,
}

impl Sources {
    fn list(build: &Build, platform: Option<&str>) -> Result<Self> {
        let context = (!is_remote(&build.context)).then(|| Context::of_build(build)).transpose()?;
        let folders = build.additional_contexts.values().filter(|context| !is_remote(context));
        let additional = folders.map(|folder| Context::of_folder(Path::new(folder))).collect::<Result<Vec<_>>>()?;
        let mut parts = vec![json!(build), json!(platform)];
        let keys = text::sha256(json!(parts).to_string());
        parts.push(json!(context.as_ref().map(Context::fingerprint)));
        parts.extend(additional.iter().map(|context| json!(context.fingerprint())));
        let fingerprint = text::sha256(json!(parts).to_string());
        Ok(Self { context: context.map(Arc::new), additional, bases: Map::new(), keys, fingerprint })
    }

    pub fn folders(&self) -> impl Iterator<Item = &Context> {
        self.context.as_deref().into_iter().chain(&self.additional)
    }

    pub fn base_ids(&self) -> Map<Option<String>> {
        self.bases.iter().map(|(name, image)| (name.clone(), image.as_ref().and_then(|it| it.id.clone()))).collect()
    }
}

/// On a server the image is often there without them.
pub(super) fn are_at_hand(build: &Build) -> bool {
    is_remote(&build.context) || Path::new(&build.context).exists()
}

/// The service that an entry of `additional_contexts` names.
pub(super) fn service_in(context: &str) -> Option<&str> {
    context.strip_prefix("service:")
}

/// The images that a build names, besides those of `service:`.
fn named_images(build: &Build, platform: Option<&str>) -> BTreeSet<String> {
    let is_readable = build.dockerfile_inline.is_some() || !is_remote(&build.context);
    // The build reports a Dockerfile that is missing.
    let instructions = is_readable.then(|| context::instructions(build).ok()).flatten().unwrap_or_default();
    let args = build.args.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))).collect();
    let own = architecture(std::env::consts::ARCH);
    let target = platform.and_then(|platform| platform.split('/').nth(1)).map_or(own, architecture);
    let builtin = [("TARGETOS", "linux"), ("BUILDOS", "linux"), ("TARGETARCH", target), ("BUILDARCH", own)];
    let builtin = builtin.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
    let named = dockerfile::sources(&String::from_utf8_lossy(&instructions), build.target.as_deref(), &args, builtin);
    let image_of = |name: String| match build.additional_contexts.get(&name) {
        Some(context) => context.strip_prefix("docker-image://").map(str::to_owned),
        None => Some(name),
    };
    named.into_iter().filter_map(image_of).filter(|name| Reference::parse(name).is_ok()).collect()
}

impl Project {
    /// `name` is that of the image to build.
    pub(super) async fn read_sources(&self, name: &str, request: &Prepare, build: &Build) -> Result<Sources> {
        let platform = self.platform_of(&request.service);
        let mut bases = named_images(build, platform);
        for service in build.additional_contexts.values().filter_map(|context| service_in(context)) {
            bases.insert(self.base_image(request, service));
        }
        let list = {
            let build = build.clone();
            let platform = platform.map(str::to_owned);
            move || Sources::list(&build, platform.as_deref())
        };
        let mut sources = tokio::task::spawn_blocking(list).await.map_err(Error::failed)??;
        // An image that is built on its own last version would never be up to date.
        for base in bases.into_iter().filter(|base| !Reference::same(base, name)) {
            let image = self.find_image(&base).await?;
            sources.bases.insert(base, image);
        }
        Ok(sources)
    }

    /// The ids of the bases that a finished build has used. Some builders put what they pull on the engine.
    pub(super) async fn used_bases(&self, build: &Build, sources: &Sources) -> Result<Map<Option<String>>> {
        let mut ids = sources.base_ids();
        for (name, id) in ids.iter_mut().filter(|(_, id)| build.pull || id.is_none()) {
            *id = self.find_image(name).await?.and_then(|image| image.id);
        }
        Ok(ids)
    }

    /// The name of the image of `service`, which the request's build is based on.
    pub(super) fn base_image(&self, request: &Prepare, service: &str) -> String {
        request
            .bases
            .get(service)
            .and_then(|base| base.image.clone())
            .unwrap_or_else(|| self.default_image_name(service))
    }

    /// The services whose images must be there before that of `name` is built, or is looked up.
    pub fn bases_of(&self, stack: &Stack, name: &str) -> Result<Vec<String>> {
        let service = stack.service(name)?;
        let own = self.image_name(name, service);
        let having = |image: &str, builds: bool| -> Vec<String> {
            let has = |(other, its): &(&String, &Service)| {
                its.build.is_some() == builds && Reference::same(&self.image_name(other, its), image)
            };
            stack.services.iter().filter(has).map(|(other, _)| other.clone()).collect()
        };
        let Some(build) = &service.build else { return Ok(having(&own, true)) };
        let mut bases = BTreeSet::new();
        for image in named_images(build, self.platform_of(service)).iter().filter(|it| !Reference::same(it, &own)) {
            let builders = having(image, true);
            bases.extend(if builders.is_empty() { having(image, false) } else { builders });
        }
        for base in build.additional_contexts.values().filter_map(|context| service_in(context)) {
            if stack.inactive.iter().any(|inactive| inactive == base) {
                return Err(Error::config(format!("its build needs `{base}`, which is in no active profile"))
                    .with_hint("give that profile with --profile, or give the service `scale: 0` instead"));
            }
            stack.service(base)?;
            bases.insert(base.to_owned());
        }
        Ok(Vec::from_iter(bases))
    }
}

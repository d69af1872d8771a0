//! A project's images at a container engine, beyond pulling and building them.

use std::collections::BTreeSet;

use super::containers::engine_of;
use super::{Deployment, Project};
use crate::event::{Resource, Verb};
use crate::model::{Service, default_image_name};
use crate::operator::{Container, ImageSummary};
use crate::{Error, Result};

impl Deployment {
    /// The image that a container was made from, if the engine still has it.
    pub async fn image_of(&self, container: &Container) -> Result<Option<ImageSummary>> {
        self.hosted(async { engine_of(self, &container.target, "describe images")?.image(&container.image_id).await })
            .await
    }
}

impl Project {
    /// Pushes `image` and `build.tags` of a service that is built, as they are. It gives false for any other.
    pub async fn push(&self, service: &str) -> Result<bool> {
        self.hosted(async {
            let site = self.deployment.site();
            let service = self.stack().service(service)?;
            let Some((image, build)) = service.image.as_ref().zip(service.build.as_ref()) else { return Ok(false) };
            let engine = engine_of(&self.deployment, service.target_name(), "push an image without building it");
            let engine = engine.map_err(|error| error.with_hint("use `octoctl build --push`"))?;
            for name in [image].into_iter().chain(&build.tags) {
                if site.surroundings.is_dry_run {
                    site.reporter.done(Resource::Image, name, Verb::Push);
                } else {
                    engine.push(name, &site.reporter).await?;
                }
            }
            Ok(true)
        })
        .await
    }

    /// One of `services` for each image that a pull should fetch: all but those that are there and have an explicit
    /// `pull_policy: missing`.
    pub async fn due_pulls(&self, services: &[String]) -> Result<Vec<String>> {
        self.hosted(async {
            let mut images = BTreeSet::new();
            let mut due = vec![];
            for name in services {
                let service = self.stack().service(name)?;
                let policy = self.images.pull_policy.as_deref().or(service.pull_policy.as_deref());
                let is_there = policy == Some("missing") && self.has_image(name, service).await?;
                if !is_there && images.insert((&service.image, &service.platform, service.build.is_some(), policy)) {
                    due.push(name.clone());
                }
            }
            Ok(due)
        })
        .await
    }

    async fn has_image(&self, service: &str, own: &Service) -> Result<bool> {
        let engine = engine_of(&self.deployment, own.target_name(), "tell which images it has")?;
        Ok(engine.image(&self.image_name(service, own)).await?.is_some())
    }

    /// The service's `image`, pinned to the digest that it has in its registry. `None` if it names none.
    pub async fn pinned_image(&self, service: &str) -> Result<Option<String>> {
        self.hosted(async {
            let service = self.stack().service(service)?;
            let Some(image) = service.image.as_ref().filter(|image| !image.contains('@')) else {
                return Ok(service.image.clone());
            };
            let digest = engine_of(&self.deployment, service.target_name(), "ask a registry for a digest")?
                .digest(image)
                .await?;
            Ok(Some(format!("{image}@{digest}")))
        })
        .await
    }

    /// Removes the images of `services` that no container needs. With `only_unnamed`, just those that the project has
    /// built under a name of its own making. A revision whose image is gone can't be rolled back to without a pull.
    pub async fn remove_images(&self, services: &[String], only_unnamed: bool) -> Result<()> {
        self.hosted(async {
            let site = self.deployment.site();
            self.deployment.check_origin().await?;
            let mut done = BTreeSet::new();
            for name in services {
                let service = self.stack().service(name)?;
                let image = self.image_name(name, service);
                if (only_unnamed && service.image.is_some()) || !done.insert(image.clone()) {
                    continue;
                }
                let engine = engine_of(&self.deployment, service.target_name(), "remove images")?;
                if engine.image(&image).await?.is_none() {
                    continue;
                }
                if site.surroundings.is_dry_run || engine.untag(&image).await? {
                    site.reporter.done(Resource::Image, &image, Verb::Remove);
                } else {
                    site.reporter
                        .warn(Error::failed(format!("the image {image} stays, since a container still uses it")));
                }
            }
            Ok(())
        })
        .await
    }

    pub(super) fn image_name(&self, name: &str, service: &Service) -> String {
        service.image.clone().unwrap_or_else(|| default_image_name(&self.stack().name, name))
    }
}

//! Decides whether a service's image is pulled, built or used as it is.

use bollard::models::ImageInspect;
use octo_core::event::{Reporter, Resource, Verb};
use octo_core::model::{Build, Service};
use octo_core::operator::{BuildPolicy, Prepare, PrepareMode, Prepared, PullPolicy};
use octo_core::{Error, ErrorKind, Result, Timestamp};

use super::freshness::Verdict;
use super::load::LocalImage;
use super::{describe, sources};
use crate::notes::Topic;
use crate::project::Project;

/// One request, and the image that it found.
struct Preparation<'a> {
    project: &'a Project,
    request: &'a Prepare,
    reporter: &'a Reporter,
    name: &'a str,
    policy: PullPolicy,
    image: Option<ImageInspect>,
    /// Another service has pulled the image while this one waited.
    is_just_pulled: bool,
}

impl Project {
    pub async fn prepare_image(&self, request: &Prepare, reporter: &Reporter) -> Result<Prepared> {
        let name = &self.image_name(&request.name, &request.service);
        let asked = Timestamp::now();
        // Services that share an image fetch it once.
        let _turn = self.turn("image", name).await;
        let image = self.current_image(name, request).await?;
        let is_just_pulled =
            image.is_some() && self.pulled_at(name).is_some_and(|time| (asked..=Timestamp::now()).contains(&time));
        let policy = PullPolicy::of(&request.service)?;
        let preparation = Preparation { project: self, request, reporter, name, policy, image, is_just_pulled };
        let mut prepared = match (request.mode, &request.service.build) {
            (PrepareMode::Look, _) => preparation.look().await?,
            (PrepareMode::Pull, _) => preparation.pull_on_request().await?,
            (PrepareMode::Build | PrepareMode::BuildAndPush, Some(build)) => {
                let sources = self.read_sources(name, request, build).await?;
                preparation.describe(Some(&self.build(name, request, build, &sources, reporter).await?))
            }
            _ => preparation.describe(Some(&preparation.ensure().await?)),
        };
        let platform = self.platform_of(&request.service);
        prepared.platform = platform.filter(|_| request.service.platform.is_none()).map(str::to_owned);
        Ok(prepared)
    }

    /// The image of this name, or else the one that the service's containers still run.
    async fn current_image(&self, name: &str, request: &Prepare) -> Result<Option<ImageInspect>> {
        let platform = self.platform_of(&request.service);
        if let Some(image) = self.find_image(name).await?.filter(|image| self.suits(name, image, platform)) {
            return Ok(Some(image));
        }
        // Our tag alone must not count: whoever removes an image wants it pulled or built again.
        match request.previous.as_ref().and_then(|previous| previous.image_id.as_ref()) {
            Some(id) if self.is_used(id).await? => {
                Ok(self.find_image(id).await?.filter(|image| self.suits(name, image, platform)))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn pulled_at(&self, name: &str) -> Option<Timestamp> {
        self.notes.get(Topic::Pulled, name)?.parse().ok()
    }
}

impl Preparation<'_> {
    fn service(&self) -> &Service {
        &self.request.service
    }

    fn describe(&self, image: Option<&ImageInspect>) -> Prepared {
        let mut prepared = image.map(|image| describe(self.name, image)).unwrap_or_default();
        // The containerd store gives every image a digest, but a name that we made up is in no registry.
        prepared.digest.take_if(|_| self.service().image.is_none());
        prepared
    }

    /// The image that is there, if any, is not the one that would run.
    fn pending(&self, work: &str) -> Prepared {
        let mut prepared = self.describe(self.image.as_ref());
        prepared.image_id = None;
        prepared.digest = None;
        prepared.pending = Some(work.to_owned());
        prepared
    }

    fn is_pull_due(&self) -> bool {
        let is_due = match self.policy {
            PullPolicy::Never | PullPolicy::Build => false,
            policy => self.image.is_none() || policy.is_due(|| self.project.pulled_at(self.name)),
        };
        is_due && self.service().image.is_some() && !self.is_just_pulled
    }

    /// The build, unless the image is here and is to be used as it is.
    fn build_to_judge(&self) -> Option<&Build> {
        self.service().build.as_deref().filter(|build| match self.request.builds {
            BuildPolicy::Never => false,
            _ if self.image.is_none() => true,
            BuildPolicy::Missing if self.policy != PullPolicy::Build => false,
            _ => sources::are_at_hand(build),
        })
    }

    fn is_new(&self, pulled: &ImageInspect) -> bool {
        self.image.as_ref().is_none_or(|before| before.id != pulled.id)
    }

    fn as_it_is(&self) -> Result<&ImageInspect> {
        self.image.as_ref().ok_or_else(|| {
            if self.service().build.is_some() {
                return Error::not_found(format!("the engine has no image {}, and none may be built", self.name));
            }
            Error::not_found(format!("the engine has no image {}, and `pull_policy` forbids a pull", self.name))
                .with_hint("load the image, or remove `pull_policy`")
        })
    }

    async fn look(&self) -> Result<Prepared> {
        let project = self.project;
        let has_pending_base = self.request.bases.values().any(|base| base.pending);
        if has_pending_base && self.service().build.is_none() {
            return Ok(self.pending("build"));
        }
        if self.image_to_send().await.is_some() {
            return Ok(self.pending("transfer"));
        }
        if self.is_pull_due() {
            let prepared = self.describe(self.image.as_ref());
            let is_newest = project.is_newest(self.name, prepared.digest.as_deref()).await;
            if !is_newest {
                return Ok(self.pending("pull"));
            }
            if self.policy == PullPolicy::Always {
                return Ok(prepared);
            }
        }
        if let Some(build) = self.build_to_judge() {
            let Some(image) = self.image.as_ref().filter(|_| !has_pending_base) else {
                return Ok(self.pending("build"));
            };
            let sources = project.read_sources(self.name, self.request, build).await?;
            let verdict = project.judge(self.name, self.service(), build, image, &sources).await?;
            if verdict == Verdict::Stale || (self.policy == PullPolicy::Build && verdict != Verdict::Fresh) {
                return Ok(self.pending("build"));
            }
        }
        Ok(self.describe(Some(self.as_it_is()?)))
    }

    /// This machine's image of the name, if that is the one to run and no registry is to be asked first.
    async fn image_to_send(&self) -> Option<LocalImage> {
        let may_send = self.service().build.is_none() && matches!(self.policy, PullPolicy::Missing | PullPolicy::Never);
        let local = if may_send { self.project.local_image(self.name).await? } else { return None };
        let is_due = match &self.image {
            None => local.is_unpublished() || self.policy == PullPolicy::Never,
            // What a registry gave stays, as it would without an engine here. So does a colleague's later build.
            Some(there) => match self.project.notes.get(Topic::Sent, &self.project.sent_key(self.name)) {
                Some(sent) => local.image.id != Some(sent),
                None => local.is_newer_than(there) && local.is_unpublished(),
            },
        };
        is_due.then_some(local)
    }

    async fn send(&self, local: &LocalImage) -> Result<ImageInspect> {
        let Self { project, name, .. } = self;
        let here = local.image.architecture.as_deref().unwrap_or_default();
        let there = &project.client.info().await?.architecture;
        if here != there && project.platform_of(self.service()).is_none() {
            return Err(Error::unsupported(format!(
                "this machine's {name} is for {here}, but the engine runs {there}"
            ))
            .with_hint(format!("build it with `--platform linux/{there}`, or give the service a `build`")));
        }
        project.shield_holder(name).await?;
        project.send_image(name, local, self.reporter).await?;
        let gone = || Error::failed(format!("{name} was sent, and is not on the engine"));
        let image = project.find_image(name).await?.ok_or_else(gone)?;
        project.notes.try_set(Topic::Sent, &project.sent_key(name), local.image.id.as_deref().unwrap_or_default());
        Ok(image)
    }

    async fn ensure(&self) -> Result<ImageInspect> {
        if let Some(local) = self.image_to_send().await {
            return self.send(&local).await;
        }
        match self.pull_or_build().await {
            // The containerd store gives every image a digest, so only the registry can tell that it lacks one.
            Err(error)
                if self.image.is_none() && self.service().build.is_none() && self.policy == PullPolicy::Missing =>
            {
                let Some(local) = self.project.local_image(self.name).await else { return Err(error) };
                self.reporter.note(error.message().to_owned());
                self.send(&local).await
            }
            other => other,
        }
    }

    async fn pull_or_build(&self) -> Result<ImageInspect> {
        let project = self.project;
        // After a pull that brings nothing new, an edit is still to be built.
        if self.is_pull_due()
            && let Some(image) = self.pull().await?
            && (self.policy == PullPolicy::Always || self.is_new(&image))
        {
            return Ok(image);
        }
        let Some(build) = self.build_to_judge() else { return self.as_it_is().cloned() };
        let sources = project.read_sources(self.name, self.request, build).await?;
        if let Some(image) = self.image.as_ref().filter(|_| self.policy != PullPolicy::Build) {
            let verdict = project.judge(self.name, self.service(), build, image, &sources).await?;
            if verdict != Verdict::Stale {
                self.accept(image, verdict, &sources).await?;
                return Ok(image.clone());
            }
        }
        project.build(self.name, self.request, build, &sources, self.reporter).await
    }

    /// Settles on an image that needs no build.
    async fn accept(&self, image: &ImageInspect, verdict: Verdict, sources: &sources::Sources) -> Result<()> {
        let Self { project, name, .. } = self;
        let service = &self.request.name;
        match verdict {
            Verdict::Newer => {
                self.reporter.note(format!("{service}: {name} is newer than its sources, and is used as it is"))
            }
            Verdict::Undated => self.reporter.warn(
                Error::failed(format!(
                    "{service}: {name} is from a registry, and may lack the last changes to its sources"
                ))
                .with_hint(format!("it is used as it is; `octoctl build {service}` builds it")),
            ),
            Verdict::Fresh | Verdict::Stale => {}
        }
        // Other builds and services find it by its name, which it may have lost.
        if !super::has_name(image, name) {
            project.tag(image.id.as_deref().unwrap_or_default(), name).await?;
        }
        match verdict {
            Verdict::Fresh => project.vouch_again(name),
            _ => project.vouch(name, image, sources, sources.base_ids(), true),
        }
        Ok(())
    }

    async fn pull_on_request(&self) -> Result<Prepared> {
        let instead = if self.service().build.is_some() { "build" } else { "load" };
        if self.service().image.is_none() || matches!(self.policy, PullPolicy::Never | PullPolicy::Build) {
            return Ok(self.pending(instead));
        }
        Ok(self.pull().await?.map_or_else(|| self.pending(instead), |image| self.describe(Some(&image))))
    }

    /// `None` means that the pull has failed, and that the service can be built instead.
    async fn pull(&self) -> Result<Option<ImageInspect>> {
        let Self { project, name, .. } = self;
        let build = self.service().build.as_ref().filter(|build| sources::are_at_hand(build));
        let platform = project.platform_of(self.service());
        if !self.is_just_pulled {
            project.shield_holder(name).await?;
            match project.pull(name, platform, self.reporter).await {
                Err(error) if build.is_some() && error.kind() != ErrorKind::Unavailable => {
                    self.reporter.note(format!("{}; it can be built instead", error.message()));
                    return Ok(None);
                }
                other => other?,
            }
        }
        let gone = || Error::failed(format!("{name} was pulled, and is not on the engine"));
        let image = project.find_image(name).await?.ok_or_else(gone)?;
        project.note_platform(name, platform, &image);
        if self.is_new(&image) {
            self.reporter.done(Resource::Image, name, Verb::Download);
        }
        // Sources that can't be read are no reason to refuse a pull.
        if let Some(build) = build
            && self.is_new(&image)
            && !project.is_noted(name, &image)
            && let Ok(sources) = project.read_sources(name, self.request, build).await
        {
            project.vouch(name, &image, &sources, sources.base_ids(), true);
        }
        Ok(Some(image))
    }
}

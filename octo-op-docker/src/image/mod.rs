//! Decides whether a service's image is pulled, built or used as it is.

mod build;
mod context;
mod ignore;
mod registry;
mod session;

use std::time::Duration;

use bollard::models::ImageInspect;
use octo_core::event::Reporter;
use octo_core::model::{Healthcheck, Service, Span};
use octo_core::operator::{Prepare, PrepareMode, Prepared, UnitSpec};
use octo_core::{Error, ErrorKind, Result, Timestamp};

pub(crate) use build::limits;
use registry::Reference;

use crate::client::found;
use crate::notes::Topic;
use crate::project::Project;
use crate::translate::Image;

/// A service's `pull_policy`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Policy {
    Missing,
    Always,
    Never,
    Build,
    Every(Duration),
}

impl Policy {
    pub fn of(service: &Service) -> Result<Self> {
        let every = |span: &str| span.parse().map(|span: Span| Self::Every(span.0));
        match service.pull_policy.as_deref().unwrap_or("missing") {
            "missing" | "if_not_present" => Ok(Self::Missing),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            "build" => Ok(Self::Build),
            "daily" | "refresh" => every("1d"),
            "weekly" => every("1w"),
            other => other.strip_prefix("every_").and_then(|span| every(span).ok()).ok_or_else(|| {
                Error::config(format!("`{other}` is not a pull policy"))
                    .with_hint("use missing, always, never, build, daily, weekly or every_DURATION")
            }),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Nothing,
    Pull,
    /// Build if the pull fails.
    PullOrBuild,
    Build,
}

impl Project {
    pub fn image_name(&self, name: &str, service: &Service) -> String {
        service.image.clone().unwrap_or_else(|| format!("{}-{}", self.name, name.to_lowercase()))
    }

    async fn find_image(&self, name: &str) -> Result<Option<ImageInspect>> {
        Reference::parse(name)?;
        let answer = self.client.api()?.inspect_image(name).await;
        found(answer).map_err(self.client.fault(format!("inspect the image {name}")))
    }

    pub async fn prepare_image(&self, request: &Prepare, reporter: &Reporter) -> Result<Prepared> {
        let (service, name, asked) =
            (&request.service, self.image_name(&request.name, &request.service), Timestamp::now());
        // Services that share an image fetch it once.
        let _turn = self.turn("image", &name).await;
        let mut image = self.find_image(&name).await?.filter(|image| suits(image, service.platform.as_deref()));
        if let (None, Some(id)) = (&image, request.previous.as_ref().and_then(|previous| previous.image_id.as_ref())) {
            image = self.find_image(id).await?.filter(|image| suits(image, service.platform.as_deref()));
        }
        let pulled_meanwhile = self.pulled_at(&name).is_some_and(|time| time >= asked && time <= Timestamp::now());
        let work = match request.mode {
            PrepareMode::Build | PrepareMode::BuildAndPush if service.build.is_some() => Work::Build,
            PrepareMode::Pull if service.image.is_some() && !pulled_meanwhile => match Policy::of(service)? {
                Policy::Never | Policy::Build => Work::Nothing,
                _ => Work::Pull,
            },
            PrepareMode::Look | PrepareMode::Ensure if !pulled_meanwhile => {
                self.needed_work(&name, service, image.as_ref()).await?
            }
            _ => Work::Nothing,
        };
        if request.mode == PrepareMode::Look {
            let mut prepared = image.as_ref().map(|image| describe(&name, image)).unwrap_or_default();
            prepared.pending = match (work, &image) {
                (Work::Nothing, _) => None,
                (Work::Build, Some(image)) if self.is_built(&name, service, image).await? => None,
                (Work::Build, _) => Some("build".into()),
                _ if self.is_newest(&name, prepared.digest.as_deref()).await => None,
                (Work::Pull | Work::PullOrBuild, _) => Some("pull".into()),
            };
            if prepared.pending.is_some() {
                // The image that is there is not the one that would run.
                (prepared.image_id, prepared.digest) = (None, None);
            }
            return Ok(prepared);
        }
        match work {
            Work::Nothing => return Ok(image.map(|image| describe(&name, &image)).unwrap_or_default()),
            Work::Build => self.build(&name, request, reporter).await?,
            Work::Pull | Work::PullOrBuild => match self.pull(&name, service.platform.as_deref(), reporter).await {
                Err(error) if service.build.is_some() && error.kind() != ErrorKind::Unavailable => {
                    reporter.note(format!("{}; it can be built instead", error.message()));
                    if work == Work::PullOrBuild {
                        self.build(&name, request, reporter).await?;
                    }
                }
                other => other?,
            },
        }
        Ok(self.find_image(&name).await?.map(|image| describe(&name, &image)).unwrap_or_default())
    }

    fn pulled_at(&self, name: &str) -> Option<Timestamp> {
        self.notes.get(Topic::Pulled, name)?.parse().ok()
    }

    async fn needed_work(&self, name: &str, service: &Service, image: Option<&ImageInspect>) -> Result<Work> {
        let policy = Policy::of(service)?;
        let due = match policy {
            Policy::Always => true,
            Policy::Never | Policy::Build => false,
            Policy::Missing => image.is_none(),
            Policy::Every(span) => {
                let age = self.pulled_at(name).map(|time| Timestamp::now().duration_since(time).unsigned_abs());
                image.is_none() || age.is_none_or(|age| age >= span)
            }
        };
        Ok(match (&service.build, image) {
            (None, _) if due => Work::Pull,
            (None, Some(_)) => Work::Nothing,
            (None, None) => {
                return Err(Error::not_found(format!(
                    "the engine has no image {name}, and `pull_policy` forbids a pull"
                ))
                .with_hint("load the image, or remove `pull_policy`"));
            }
            (Some(_), _) if due && service.image.is_some() => Work::PullOrBuild,
            (Some(_), Some(image)) if policy != Policy::Build && self.is_built(name, service, image).await? => {
                Work::Nothing
            }
            (Some(_), _) => Work::Build,
        })
    }

    /// The image that was prepared for the unit, even if its name has since been given to another.
    pub async fn image_to_run(&self, unit: &UnitSpec) -> Result<Image> {
        let name = self.image_name(&unit.identity.service, &unit.service);
        let mut candidates = vec![name.clone()];
        candidates.extend(unit.prepared.image_id.clone());
        for reference in candidates {
            let wanted = |image: &ImageInspect| unit.prepared.image_id.is_none() || image.id == unit.prepared.image_id;
            if let Some(image) = self.find_image(&reference).await?.filter(wanted) {
                return Ok(runnable(reference, image));
            }
        }
        // It was pruned since, or never prepared. Its digest gives the very same image.
        let reference = match (&unit.prepared.digest, &unit.prepared.image_id) {
            (Some(digest), _) => format!("{}@{digest}", Reference::parse(&name)?.repository),
            (None, None) if unit.service.build.is_none() && Policy::of(&unit.service)? != Policy::Never => name.clone(),
            _ => String::new(),
        };
        let gone = || {
            Error::not_found(format!("the image that {name} stood for is no longer on the engine"))
                .with_hint("run `octoctl start` to build or pull it again")
        };
        if reference.is_empty() {
            return Err(gone());
        }
        self.pull(&reference, unit.service.platform.as_deref(), &Reporter::default()).await?;
        let image = self.find_image(&reference).await?.ok_or_else(gone)?;
        Ok(runnable(reference, image))
    }
}

fn runnable(reference: String, image: ImageInspect) -> Image {
    let config = image.config.unwrap_or_default();
    let (user, volumes) = (config.user.unwrap_or_default(), config.volumes.unwrap_or_default());
    Image { reference, id: image.id.unwrap_or_default(), user, volumes }
}

/// Whether an image is for `platform`, which is `OS[/ARCH[/VARIANT]]`.
fn suits(image: &ImageInspect, platform: Option<&str>) -> bool {
    let wanted = platform.into_iter().flat_map(|platform| platform.split('/')).map(|part| match part {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    });
    let actual = [&image.os, &image.architecture, &image.variant].map(|part| part.as_deref().unwrap_or_default());
    wanted.zip(actual).all(|(wanted, actual)| actual.is_empty() || wanted == actual)
}

fn describe(name: &str, image: &ImageInspect) -> Prepared {
    let mut prepared = Prepared::default();
    prepared.image_id = image.id.clone();
    let repository = Reference::parse(name).ok().map(|reference| reference.familiar());
    prepared.digest = image.repo_digests.iter().flatten().find_map(|entry| {
        let entry = Reference::parse(entry).ok()?;
        (Some(entry.familiar()) == repository).then(|| entry.version.to_owned())
    });
    let own = image.config.as_ref().and_then(|config| config.healthcheck.as_ref());
    prepared.healthcheck = own.map(|own| {
        let span =
            |nanos: Option<i64>| nanos.filter(|nanos| *nanos > 0).map(|nanos| Span(Duration::from_nanos(nanos as u64)));
        let mut check = Healthcheck::default();
        check.test = own.test.clone().unwrap_or_default();
        check.interval = span(own.interval);
        check.timeout = span(own.timeout);
        check.start_period = span(own.start_period);
        check.start_interval = span(own.start_interval);
        check.retries = own.retries.filter(|retries| *retries > 0).map(|retries| retries as u32);
        check
    });
    prepared
}

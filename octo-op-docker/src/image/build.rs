//! Builds images: with the engine's BuildKit, with buildx where a key needs it, or with the old builder.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::models::ImageInspect;
use futures::{StreamExt, TryStreamExt};
use octo_core::event::{Reporter, Resource, Verb};
use octo_core::model::{Build, Map};
use octo_core::operator::{Prepare, PrepareMode};
use octo_core::{Error, Result};
use serde_json::json;

use super::buildx::{self, Export, Extra};
use super::context::Context;
use super::output::Output;
use super::sources::Sources;
use crate::cli_config::HUB;
use crate::notes::Topic;
use crate::project::Project;
use crate::streams::Call;
use crate::translate;

/// One build.
pub(super) struct Job<'a> {
    /// The image's name.
    pub name: &'a str,
    pub request: &'a Prepare,
    pub build: &'a Build,
    pub sources: &'a Sources,
    pub platform: Option<&'a str>,
    pub reporter: &'a Reporter,
    own_tag: String,
}

impl Job<'_> {
    /// The names that the image gets.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.name, &self.own_tag].into_iter().chain(self.build.tags.iter().map(String::as_str))
    }

    /// A name that we made up is not one to publish.
    pub fn published_names(&self) -> impl Iterator<Item = &String> {
        self.request.service.image.iter().chain(&self.build.tags)
    }

    /// By the id that the Dockerfile knows: the file that holds a secret.
    pub fn secrets(&self) -> Result<Map<PathBuf>> {
        let mut files = Map::new();
        for secret in &self.build.secrets {
            let file = self.request.secrets.get(&secret.source).ok_or_else(|| {
                Error::config(format!("the build of {} can't read the secret `{}`", self.request.name, secret.source))
                    .with_hint("give it a `file` or an `environment` variable")
            })?;
            files.insert(secret.target.as_ref().unwrap_or(&secret.source).clone(), file.clone());
        }
        Ok(files)
    }

    fn pushes(&self) -> bool {
        self.request.mode == PrepareMode::BuildAndPush && self.published_names().next().is_some()
    }

    fn pushes_several_platforms(&self) -> bool {
        self.pushes() && self.build.platforms.len() > 1
    }

    fn refusal(&self, reason: &str, hint: &str) -> Error {
        Error::unsupported(format!("can't build {}: {reason}", self.name)).with_hint(hint)
    }
}

enum Builder {
    Session,
    Archive,
    Buildx(PathBuf, Vec<Extra>),
}

impl Project {
    /// Builds the image `name`, pushes it if the request says so, and gives it.
    pub(super) async fn build(
        &self,
        name: &str,
        request: &Prepare,
        build: &Build,
        sources: &Sources,
        reporter: &Reporter,
    ) -> Result<ImageInspect> {
        let platform = self.platform_of(&request.service);
        let job = Job { name, request, build, sources, platform, reporter, own_tag: self.new_build_tag() };
        let builder = self.choose_builder(&job).await?;
        // The other builders fail by themselves, if the build copies such a folder.
        let closed = sources.folders().find_map(|context| context.first_unreadable());
        if let Some(folder) = closed.filter(|_| matches!(builder, Builder::Archive)) {
            let error = Error::failed(format!("can't read {}, for the build of {name}", folder.display()));
            return Err(error.with_hint("make it readable, or list it in .dockerignore"));
        }
        for taken in [name].into_iter().chain(build.tags.iter().map(String::as_str)) {
            self.shield_holder(taken).await?;
        }
        let mut output = Output::new(&request.name, reporter, &self.notes);
        let built =
            reporter.effect(Resource::Image, name, Verb::Build, self.run_builder(&builder, &job, &mut output)).await;
        output.finish();
        output.journal.has_succeeded = built.is_ok();
        built.map_err(|error| error.with_details(output.last.drain(..)))?;

        let gone = || Error::failed(format!("{name} was built, and is not on the engine"));
        // Someone else may have taken the name by now.
        let mut image = match self.find_image(&job.own_tag).await? {
            Some(image) => image,
            // A build beside this one that gave the same image has dropped the tag as a spare.
            None => self.find_image(name).await?.ok_or_else(gone)?,
        };
        let id = image.id.clone().unwrap_or_default();
        self.notes.try_set(Topic::LastBuilt, &request.name, &id);
        self.vouch(name, &image, sources, self.used_bases(build, sources).await?, false);
        self.note_platform(name, platform, &image);
        self.drop_spare_tags(image.repo_tags.as_deref().unwrap_or_default()).await?;
        if request.mode == PrepareMode::BuildAndPush && !job.pushes() {
            let warning = Error::config(format!("{} is not pushed, since it has no `image`", request.name));
            reporter.warn(warning.with_hint("name it with its registry, as in `image: registry.example.com/app:1`"));
        }
        if job.pushes() && !job.pushes_several_platforms() {
            for name in job.published_names() {
                self.push(name, reporter).await?;
            }
            image = self.find_image(&id).await?.ok_or_else(gone)?;
        }
        Ok(image)
    }

    async fn choose_builder(&self, job: &Job<'_>) -> Result<Builder> {
        let build = job.build;
        let has_buildkit =
            !self.client.version().await?.podman && self.config.environment.get("DOCKER_BUILDKIT") != Some("0");
        let hint = if has_buildkit { buildx::INSTALL } else { "build on Docker, without DOCKER_BUILDKIT=0" };
        let essential = buildx::essential_key(build).or(job.pushes_several_platforms().then_some("platforms"));
        let wants_buildx = essential.is_some() || !buildx::extras(build).is_empty();
        let program = if has_buildkit && wants_buildx { self.find_buildx().await } else { None };
        if let Some(key) = essential.filter(|_| program.is_none()) {
            return Err(job.refusal(&format!("`build.{key}` needs buildx"), hint));
        }
        if !(has_buildkit || build.secrets.is_empty() && build.ssh.is_empty()) {
            return Err(job.refusal("`build.secrets` and `build.ssh` need BuildKit", hint));
        }

        let other_store = "turn on the engine's containerd image store, or name another builder in BUILDX_BUILDER";
        let mut extras = vec![];
        for extra in buildx::extras(build) {
            let (lack, hint) = match program {
                None => ("buildx", hint),
                Some(_) if extra.needs_containerd && !self.has_full_builder().await? => {
                    ("another builder", other_store)
                }
                Some(_) => {
                    extras.push(extra);
                    continue;
                }
            };
            let message = format!("{} is built without `build.{}`, which needs {lack}", job.name, extra.key);
            job.reporter.warn(Error::unsupported(message).with_hint(hint));
        }
        if job.pushes_several_platforms() && !self.has_full_builder().await? {
            return Err(job.refusal("this engine can't hold an image for several `build.platforms`", other_store));
        }
        Ok(match program {
            Some(program) if essential.is_some() || !extras.is_empty() => {
                self.check_bases_are_seen(job)?;
                Builder::Buildx(program, extras)
            }
            _ if has_buildkit => Builder::Session,
            _ => Builder::Archive,
        })
    }

    /// Another builder would take a base that was made here from a registry, which has an older one or a stranger's.
    fn check_bases_are_seen(&self, job: &Job<'_>) -> Result<()> {
        let is_built =
            |service: &&String| self.notes.get(Topic::Built, &self.base_image(job.request, service)).is_some();
        match self.other_builder().zip(job.request.bases.keys().find(is_built)) {
            Some((builder, base)) => Err(job.refusal(
                &format!("the builder `{builder}` can't see the engine's image of `{base}`"),
                "unset BUILDX_BUILDER, or make that base a stage of the Dockerfile",
            )),
            None => Ok(()),
        }
    }

    /// Whether buildx can export caches, attestations and images for several platforms.
    async fn has_full_builder(&self) -> Result<bool> {
        let has_containerd = self.client.info().await?.has_containerd_store;
        Ok(has_containerd || self.other_builder().is_some())
    }

    async fn run_builder(&self, builder: &Builder, job: &Job<'_>, output: &mut Output<'_>) -> Result<()> {
        match builder {
            Builder::Session => self.build_in_session(job, output).await,
            Builder::Archive => self.build_from_archive(job, output).await,
            Builder::Buildx(program, extras) => {
                if job.pushes_several_platforms() {
                    self.run_buildx(program, job, extras, Export::Registry, output).await?;
                    job.published_names().for_each(|name| job.reporter.note(format!("pushed {name}")));
                }
                self.run_buildx(program, job, extras, Export::Engine, output).await
            }
        }
    }

    async fn build_in_session(&self, job: &Job<'_>, output: &mut Output<'_>) -> Result<()> {
        let session = self.open_session(job).await?;
        let mut query = vec![("version", "2"), ("session", &session.id)];
        query.extend(job.sources.context.as_ref().map(|_| ("remote", "client-session")));
        self.post_build(job, self.build_call(job, &query), output).await
    }

    async fn build_from_archive(&self, job: &Job<'_>, output: &mut Output<'_>) -> Result<()> {
        let context = job.sources.context.as_ref();
        let query = Vec::from_iter(context.map(|context| ("dockerfile", context.archived_dockerfile())));
        let mut call = self.build_call(job, &query).with_logins("x-registry-config", &self.build_logins(job).await);
        let (archive, writer) = context.map(Arc::clone).map(Context::archive).unzip();
        if let Some(archive) = archive {
            call = call.with_archive(archive.map(Ok));
        }
        let built = self.post_build(job, call, output).await;
        if let Some(writer) = writer.filter(|writer| built.is_ok() || writer.is_finished()) {
            writer.await.map_err(Error::failed)??;
        }
        built
    }

    async fn post_build(&self, job: &Job<'_>, call: Call, output: &mut Output<'_>) -> Result<()> {
        let mut news = call.send(self.client.api()?.clone().with_timeout(Duration::from_secs(86_400)));
        while let Some(news) = news.try_next().await.map_err(self.client.fault(format!("build {}", job.name)))? {
            output.show(news);
        }
        Ok(())
    }

    fn build_args(&self, build: &Build) -> Map<String> {
        let mut args = self.config.proxy_variables(&self.client.endpoint.url());
        args.extend(build.args.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))));
        args
    }

    fn build_call(&self, job: &Job<'_>, more: &[(&str, &str)]) -> Call {
        let build = job.build;
        let is_remote = job.sources.context.is_none();
        let yes = |on: bool| on.then(|| "1".to_owned());
        let single = [
            ("dockerfile", build.dockerfile.clone().filter(|_| is_remote)),
            ("remote", is_remote.then(|| build.context.clone())),
            ("target", build.target.clone()),
            ("buildargs", Some(json!(self.build_args(build)).to_string())),
            ("labels", Some(json!(build.labels).to_string())),
            ("cachefrom", Some(json!(build.cache_from).to_string())),
            ("ulimits", Some(translate::ulimits(&build.ulimits).to_string())),
            ("platform", job.platform.map(str::to_owned)),
            ("networkmode", build.network.clone()),
            ("isolation", build.isolation.clone()),
            ("shmsize", build.shm_size.map(|size| size.to_string())),
            ("nocache", yes(build.no_cache)),
            ("pull", yes(build.pull)),
            ("forcerm", yes(true)),
        ];
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(single.into_iter().filter_map(|(key, value)| Some((key, value?)))).extend_pairs(more);
        query.extend_pairs(job.names().map(|name| ("t", name)));
        query.extend_pairs(translate::extra_hosts(&build.extra_hosts).iter().map(|host| ("extrahosts", host)));
        Call::post(format!("/build?{}", query.finish()))
    }

    /// The old builder gets its logins beforehand: those for Docker Hub and for the registries that the build mentions.
    async fn build_logins(&self, job: &Job<'_>) -> HashMap<String, DockerCredentials> {
        let context = job.sources.context.as_ref();
        let text = context.map(|it| format!("{} {}", String::from_utf8_lossy(&it.instructions), json!(job.build)));
        let mentioned = |registry: &&str| *registry == HUB || text.as_ref().is_none_or(|text| text.contains(registry));
        let mut logins = HashMap::new();
        for registry in self.config.registries().filter(mentioned).collect::<BTreeSet<_>>() {
            let login = self.config.login_if_possible(registry, job.reporter).await;
            logins.extend(login.and_then(|login| Some((login.serveraddress.clone()?, login))));
        }
        logins
    }
}

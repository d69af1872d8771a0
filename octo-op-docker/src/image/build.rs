//! Builds images, with BuildKit where the engine has it.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::path::Path;
use std::time::Duration;

use bollard::auth::DockerCredentials;
use bollard::models::{BuildInfo, BuildInfoAux, ImageInspect};
use bollard::query_parameters::{BuildImageOptions, BuilderVersion};
use futures::{StreamExt, TryStreamExt};
use octo_core::event::Reporter;
use octo_core::model::{Build, Map, Service};
use octo_core::operator::{KeyLimit, Prepare, PrepareMode};
use octo_core::{Error, Result, text};
use serde_json::json;

use super::context::Context;
use crate::cli_config::HUB;
use crate::client::redirect;
use crate::notes::Topic;
use crate::project::Project;
use crate::translate;

/// How many of a failed build's last lines its error shows.
const LAST_LINES: usize = 20;
const ELSEWHERE: &str = "build the image with `docker compose build`; octoctl then runs it as it is";

pub(crate) fn limits() -> Vec<KeyLimit> {
    let extras = ["build.cache_to", "build.no_cache_filter", "build.provenance", "build.sbom"];
    let essential = ["build.additional_contexts", "build.entitlements", "build.privileged"];
    [
        KeyLimit::ignored(&extras, "it needs buildx; the image is built without it"),
        KeyLimit::ignored(&essential, ELSEWHERE),
    ]
    .concat()
}

/// A key without which the image would be wrong, and which the engine's own build call lacks.
fn needs_buildx(build: &Build) -> Option<&'static str> {
    let keys = [
        ("additional_contexts", !build.additional_contexts.is_empty()),
        ("entitlements", !build.entitlements.is_empty()),
        ("privileged", build.privileged),
        ("ssh", build.ssh.iter().any(|agent| agent.trim_end_matches('=') != "default")),
    ];
    keys.into_iter().find(|(_, used)| *used).map(|(key, _)| key)
}

/// Whether the engine fetches the context itself, from a URL or a git repository.
fn is_remote(build: &Build) -> bool {
    !Path::new(&build.context).is_absolute()
}

fn fingerprint(service: &Service, context: Option<&Context>) -> String {
    text::sha256(json!([service.build, service.platform, context.map(Context::fingerprint)]).to_string())
}

impl Project {
    /// Whether `image` can be used without building it again.
    pub(super) async fn is_built(&self, name: &str, service: &Service, image: &ImageInspect) -> Result<bool> {
        let Some(build) = &service.build else { return Ok(true) };
        // On a server the image is often there without its sources.
        if needs_buildx(build).is_some() || !(is_remote(build) || Path::new(&build.context).exists()) {
            return Ok(true);
        }
        let note = self.notes.get(Topic::Built, name).unwrap_or_default();
        match note.split_once(' ').filter(|(_, id)| Some(*id) == image.id.as_deref()) {
            Some((known, _)) if is_remote(build) => Ok(known == fingerprint(service, None)),
            Some((known, _)) => Ok(known == fingerprint(service, Some(&Context::read(build).await?))),
            // Not our build. One from a registry is what its name means; one built here may be stale.
            None => Ok(service.image.is_some() && super::describe(name, image).digest.is_some()),
        }
    }

    pub(super) async fn build(&self, name: &str, request: &Prepare, reporter: &Reporter) -> Result<()> {
        let service = &request.service;
        let Some(build) = &service.build else { return Ok(()) };
        if let Some(key) = needs_buildx(build) {
            return Err(
                Error::unsupported(format!("can't build {name}: `build.{key}` needs buildx")).with_hint(ELSEWHERE)
            );
        }
        let context = if is_remote(build) { None } else { Some(Context::read(build).await?) };
        for folder in context.iter().flat_map(|context| &context.unreadable) {
            let message = format!("{} can't be read, and is empty in the build of {name}", folder.display());
            reporter.warn(Error::failed(message).with_hint("list it in .dockerignore"));
        }
        let fingerprint = fingerprint(service, context.as_ref());
        self.run_build(name, request, build, context, reporter).await?;
        if let Some(id) = self.find_image(name).await?.and_then(|image| image.id) {
            self.notes.try_set(Topic::Built, name, &format!("{fingerprint} {id}"));
        }
        if request.mode == PrepareMode::BuildAndPush {
            // A name that we made up is not one to publish.
            for name in service.image.iter().chain(&build.tags) {
                self.push(name, reporter).await?;
            }
        }
        Ok(())
    }

    async fn run_build(
        &self,
        name: &str,
        request: &Prepare,
        build: &Build,
        context: Option<Context>,
        reporter: &Reporter,
    ) -> Result<()> {
        let buildkit =
            !self.client.version().await?.podman && self.config.environment.get("DOCKER_BUILDKIT") != Some("0");
        let session = buildkit.then(|| text::random(25, "abcdefghijklmnopqrstuvwxyz"));
        let query = self.build_query(name, request, build, context.as_ref(), session.as_deref())?;
        let mut logins = Some(self.build_logins(build, context.as_ref(), reporter).await);
        // With this version and a session, bollard serves the logins to BuildKit. The query is ours in any case.
        let mut options = BuildImageOptions::default();
        match (session, build.secrets.is_empty() && build.ssh.is_empty()) {
            (Some(session), true) => {
                (options.version, options.session) = (BuilderVersion::BuilderBuildKit, Some(session))
            }
            (Some(session), false) => self.serve_secrets(session, request, logins.take().unwrap_or_default()).await?,
            (None, true) => {}
            (None, false) => {
                let message = format!("can't build {name}: `build.secrets` and `build.ssh` need BuildKit");
                return Err(Error::unsupported(message).with_hint(ELSEWHERE));
            }
        }
        // bollard's options hold only one tag and one extra host, and no ulimits.
        let api = self.client.api()?.clone().with_timeout(Duration::from_secs(86_400));
        let api = api.with_request_modifier(move |request| match request.uri().path() {
            "/build" => redirect(request, &format!("/build?{query}")),
            _ => request,
        });
        let (archive, writer) = context.map(Context::archive).unzip();
        let body = archive.map_or_else(|| bollard::body_full(bytes::Bytes::new()), bollard::body_stream);

        let mut output = Output { service: &request.name, reporter, steps: HashSet::new(), last: VecDeque::new() };
        let follow = async {
            let mut news = api.build_image(options, logins, Some(body)).boxed();
            while let Some(news) = news.try_next().await? {
                output.show(news);
            }
            Ok(())
        };
        let built = follow.await.map_err(self.client.fault(format!("build {name}")));
        if let Some(writer) = writer.filter(|writer| built.is_ok() || writer.is_finished()) {
            writer.await.map_err(Error::failed)??;
        }
        built.map_err(|error| error.with_details(output.last))
    }

    fn build_query(
        &self,
        name: &str,
        request: &Prepare,
        build: &Build,
        context: Option<&Context>,
        session: Option<&str>,
    ) -> Result<String> {
        let mut args: Map<String> = self.config.proxy_variables(&self.client.endpoint.url());
        args.extend(build.args.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))));
        let only_platform = build.platforms.first().filter(|_| build.platforms.len() == 1);
        if build.platforms.len() > 1 && request.mode == PrepareMode::BuildAndPush {
            let message = format!("can't push {name}: an image for several `build.platforms` needs buildx");
            return Err(Error::unsupported(message).with_hint("use `docker compose build --push`"));
        }
        let yes = |on: bool| on.then(|| "1".to_owned());
        let single = [
            ("dockerfile", context.map(|context| context.dockerfile.clone()).or(build.dockerfile.clone())),
            ("remote", context.is_none().then(|| build.context.clone())),
            ("target", build.target.clone()),
            ("buildargs", Some(json!(args).to_string())),
            ("labels", Some(json!(build.labels).to_string())),
            ("cachefrom", Some(json!(build.cache_from).to_string())),
            ("ulimits", Some(translate::ulimits(&build.ulimits).to_string())),
            ("platform", request.service.platform.as_ref().or(only_platform).cloned()),
            ("networkmode", build.network.clone()),
            ("isolation", build.isolation.clone()),
            ("shmsize", build.shm_size.map(|size| size.to_string())),
            ("nocache", yes(build.no_cache)),
            ("pull", yes(build.pull)),
            ("forcerm", yes(true)),
            ("version", session.map(|_| "2".into())),
            ("session", session.map(str::to_owned)),
        ];
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(single.into_iter().filter_map(|(key, value)| Some((key, value?))));
        query.append_pair("t", name).extend_pairs(build.tags.iter().map(|tag| ("t", tag)));
        query.extend_pairs(translate::extra_hosts(&build.extra_hosts).iter().map(|host| ("extrahosts", host)));
        Ok(query.finish())
    }

    /// The logins for Docker Hub and for the registries that the build mentions.
    async fn build_logins(
        &self,
        build: &Build,
        context: Option<&Context>,
        reporter: &Reporter,
    ) -> HashMap<String, DockerCredentials> {
        let text =
            context.map(|context| format!("{} {}", String::from_utf8_lossy(&context.instructions), json!(build)));
        let mentioned = |registry: &&str| *registry == HUB || text.as_ref().is_none_or(|text| text.contains(registry));
        let mut logins = HashMap::new();
        for registry in self.config.registries().filter(mentioned).collect::<BTreeSet<_>>() {
            match self.config.login(registry).await {
                Ok(login) => logins.extend(login.and_then(|login| Some((login.serveraddress.clone()?, login)))),
                Err(error) => reporter.warn(error),
            }
        }
        logins
    }
}

/// Passes a build's progress on as lines, and keeps the last ones.
struct Output<'a> {
    service: &'a str,
    reporter: &'a Reporter,
    steps: HashSet<String>,
    last: VecDeque<String>,
}

impl Output<'_> {
    fn show(&mut self, news: BuildInfo) {
        self.print(&news.stream.unwrap_or_default());
        if let Some(BuildInfoAux::BuildKit(status)) = news.aux {
            for step in status.vertexes.into_iter().filter(|step| step.started.is_some()) {
                if self.steps.insert(step.digest) && !step.name.starts_with("[internal]") {
                    self.print(&step.name);
                }
            }
            for log in status.logs {
                self.print(&String::from_utf8_lossy(&log.msg));
            }
        }
    }

    fn print(&mut self, text: &str) {
        for line in text.lines().map(str::trim_end).filter(|line| !line.is_empty()) {
            self.reporter.note(format!("{}: {line}", self.service));
            if self.last.len() == LAST_LINES {
                self.last.pop_front();
            }
            self.last.push_back(line.to_owned());
        }
    }
}

//! A stack's files, and what can be done with them short of a change.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value as Json;

use super::pin::{self, Depth, Pinning, images};
use super::repeats::Repeats;
use super::secrets::Reading;
use super::{
    ApplyOptions, ChartUpdates, Deployment, DevOptions, Engine, ExecOptions, GraphFormat, ImageOptions,
    ReconcileOptions, SecretInfo, UpgradeStep, Verdict, apply, dev, graph, needs, one_off, open, reconcile, render,
    request, retain, stack_resource, upgrade, validate,
};
use crate::config::{self, Loaded, Resolved, Source};
use crate::drive::runner::Runner;
use crate::drive::{front, health, tool};
use crate::event::{Resource, Verb};
use crate::model::{Chart, Map, Secret, Service, Stack};
use crate::operator::{Health, Io, PrepareMode, State};
use crate::plan::report::{Applied, Plan};
use crate::revision::diff::{Comparison, FieldChange};
use crate::revision::hash::keys_in;
use crate::runtime::Hosted;
use crate::state::lock::Holder;
use crate::state::secrets::Secrets;
use crate::{Error, Result, deferred, text};

/// A stack's files, resolved for their operators. It doesn't change when the files do: load them again.
#[derive(Clone)]
pub struct Project {
    pub(super) source: Source,
    pub(super) loaded: Arc<Loaded>,
    pub(super) resolved: Resolved,
    pub(super) deployment: Deployment,
    pub(super) images: ImageOptions,
    /// Its services are deployed so that they can take [live edits](Project::develop).
    pub(super) is_live: bool,
}

pub(crate) async fn load_pinned(engine: &Engine, source: &Source, pins: &[Chart]) -> Result<Project> {
    let loaded = Arc::new(open::load_files(engine, source, pins, &engine.surroundings.reporter).await?);
    let deployment = open::deployment_of(engine, &loaded, source).await?;
    let mut resolved = resolve(&loaded, &deployment)?;
    resolved.warnings.drain(..).for_each(|warning| engine.surroundings.reporter.warn(warning));
    let project = Project {
        source: source.clone(),
        loaded,
        resolved,
        deployment,
        images: ImageOptions::default(),
        is_live: false,
    };
    needs::check(&project).map(|()| project)
}

pub(super) fn resolve(loaded: &Loaded, deployment: &Deployment) -> Result<Resolved> {
    let mut resolved = loaded.resolve(&deployment.site().placements(), &Map::new())?;
    // Operators' keys are kept apart from the history, which others may read.
    let settings = &mut resolved.stack.octoctl;
    let hidden: Vec<&String> = deployment.0.record.targets.values().flat_map(|choice| &choice.secret).collect();
    let values =
        settings.targets.values_mut().flat_map(|target| target.keys.values_mut()).chain(settings.keys.values_mut());
    values
        .filter(|value| hidden.iter().any(|secret| value.as_str() == Some(secret)))
        .for_each(|value| *value = deferred::MASK.into());
    Ok(resolved)
}

impl std::fmt::Debug for Project {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Project").field("dir", &self.stack().dir).field("deployment", &self.deployment).finish()
    }
}

impl Project {
    /// The stack as the files give it, without what `scale` has overridden.
    pub fn stack(&self) -> &Stack {
        &self.resolved.stack
    }

    /// Has it get its images as `options` say.
    #[must_use]
    pub fn with_images(self, options: ImageOptions) -> Self {
        Self { images: options, ..self }
    }

    /// Whether a one-off of `service` can stay after its end, as [`OneOff::keep`](super::OneOff::keep) asks.
    pub fn can_keep_one_offs(&self, service: &str) -> bool {
        let target = self.stack().service(service).and_then(|it| self.deployment.site().target(it.target_name()));
        target.is_ok_and(|target| target.operator.containers().is_some())
    }

    /// Where it runs.
    pub fn deployment(&self) -> &Deployment {
        &self.deployment
    }

    /// The configuration, or one service's, in the shape of `docker compose config`.
    ///
    /// Without `reveal`, secrets are masked and nothing is read.
    pub async fn show(&self, service: Option<&str>, reveal: bool) -> Result<Json> {
        self.hosted(async {
            let stack = self.stack();
            service.map(|name| stack.service(name)).transpose()?;
            let mut shown = if reveal {
                let revealed = Stack { octoctl: self.loaded.settings.clone(), ..stack.clone() };
                let mut keys = keys_in(&revealed);
                keys.retain(|key| !stack.secrets.get(key).is_some_and(|secret| secret.external));
                let (secrets, pinned) = self.read_secrets(&keys).await?;
                config::show(&revealed, &|text| {
                    deferred::masked(&secrets.expand(text, &pinned, &|_| None).unwrap_or_else(|_| text.to_owned()))
                })
            } else {
                let repeats = Repeats::of(self);
                let mut hidden = repeats.hidden_in(stack);
                if stack.rendered.values().any(|rendered| !rendered.inherited.is_empty()) {
                    for (name, service) in &mut hidden.to_mut().services {
                        super::inherited::mask(name, service, &stack.rendered);
                    }
                }
                let mut shown = config::show(&hidden, &deferred::masked);
                repeats.mask_rest(&mut shown);
                shown
            };
            if let Some((name, services)) = service.zip(shown["services"].as_object_mut()) {
                services.retain(|other, _| other == name);
            }
            Ok(self.deployment.site().surroundings.in_place(shown))
        })
        .await
    }

    /// What differs between a revision, or the current one, and the files. Values that came from variables and env
    /// files are hidden.
    pub async fn diff(&self, from: Option<u32>) -> Result<Vec<FieldChange>> {
        self.compare(from, false).await
    }

    /// As [`Project::diff`]. With `reveal` no value is hidden but a secret's.
    pub async fn compare(&self, from: Option<u32>, reveal: bool) -> Result<Vec<FieldChange>> {
        let site = self.deployment.site();
        let compare = async {
            let (state, secrets) = futures::try_join!(site.repository.state(), site.open_secrets())?;
            let number = from.or(state.goal.revision).ok_or_else(|| site.not_started())?;
            let old = site.repository.kept(&state, number).await?;
            let options = ApplyOptions::default();
            let desired = request::desired_stack(self, &state, &options)?;
            let new = request::pin(self, &desired, &secrets, Some(&old), Depth::Look).await?;
            Ok(Comparison { old: &old, new: &new, reveal }.all())
        };
        self.hosted(site.masked(compare)).await
    }

    /// Builds or pulls the images of `services`, or of all. Gives those for which that was done.
    pub async fn prepare(&self, services: &[String], mode: PrepareMode) -> Result<Vec<String>> {
        self.hosted(async {
            let site = self.deployment.site();
            let mut names = vec![];
            for (name, service) in self.named(services)? {
                let applies = if mode == PrepareMode::Pull { service.image.is_some() } else { service.build.is_some() };
                if applies && site.target(service.target_name())?.placement.capabilities.images {
                    names.push(name.clone());
                }
            }
            if names.is_empty() {
                return Ok(names);
            }
            // A built image is named after its project.
            self.deployment.check_origin().await?;
            if site.surroundings.is_dry_run {
                let verb = if mode == PrepareMode::Pull { Verb::Pull } else { Verb::Build };
                for name in &names {
                    site.reporter.done(Resource::Image, &self.image_name(name, &self.stack().services[name]), verb);
                }
                return Ok(names);
            }
            let prepared = site.masked(images::fetch_named(self, &names, mode)).await?;
            let has_no_news = mode == PrepareMode::Pull && retain::are_deployed(site, &prepared).await;
            if !has_no_news && prepared.values().any(|it| it.image_id.is_some()) {
                retain::unless_busy(site).await;
            }
            names.retain(|name| prepared[name].pending.is_none());
            Ok(names)
        })
        .await
    }

    /// Runs the `validate` steps of `services`, or of all, and the health checks of their running instances, once each.
    pub async fn check(&self, services: &[String]) -> Result<Vec<Verdict>> {
        self.hosted(self.deployment.site().masked(self.verdicts(services))).await
    }

    async fn verdicts(&self, services: &[String]) -> Result<Vec<Verdict>> {
        self.deployment.check_origin().await?;
        let names: Vec<String> = self.named(services)?.into_iter().map(|(name, _)| name.clone()).collect();
        let validated: Vec<String> = names
            .iter()
            .filter(|name| !self.stack().services[*name].octocompose.validate.is_empty())
            .cloned()
            .collect();
        let mut verdicts = vec![];
        let mut note = |service: &str, health, check, result: Result<()>| {
            let message = result
                .as_ref()
                .err()
                .map(|error| self.deployment.site().masker.text(error.message()))
                .unwrap_or_default();
            verdicts.push(Verdict { service: service.to_owned(), health, check, passed: result.is_ok(), message });
        };
        if !validated.is_empty() {
            let runner = one_off::runner_for(self, &validated, None, &Default::default()).await?;
            for (entry, step) in validated
                .iter()
                .map(|name| &runner.revision.entries[name])
                .flat_map(|entry| entry.service.octocompose.validate.iter().map(move |step| (entry, step)))
                .collect::<Vec<_>>()
            {
                note(
                    &entry.name,
                    false,
                    runner.revision.describe(step),
                    tool::validate(&runner, entry, step).await.map(drop),
                );
            }
        }
        let ((_, current), snapshot) =
            futures::try_join!(self.deployment.site().repository.current(), self.deployment.site().snapshot())?;
        let fronts = front::observe(self.deployment.site()).await;
        Error::all(fronts.lost.into_values())?;
        let runner = Runner::open(self.deployment.site(), current.unwrap_or_default()).await?;
        for entry in names.iter().filter_map(|name| runner.revision.entries.get(name)) {
            let instances = snapshot
                .members(&entry.name)
                .flat_map(|seen| seen.unit.instances.iter().map(|instance| (&seen.unit, instance)));
            let running: Vec<_> = instances.filter(|(_, instance)| instance.state == State::Running).collect();
            for check in entry.health_checks() {
                let mut result = if running.is_empty() { Err(Error::failed("it is not running")) } else { Ok(()) };
                for (unit, instance) in &running {
                    let backends =
                        || Error::failed(instance.reason.as_deref().unwrap_or("the backend's probe doesn't pass"));
                    let own = if check.by_backend {
                        (instance.health == Health::Healthy).then_some(()).ok_or_else(backends)
                    } else {
                        health::probe(&runner, entry, &check, unit, instance).await
                    };
                    result = result.and(own);
                }
                note(&entry.name, true, check.describe(&runner.revision), result);
            }
            if !running.is_empty() && entry.front(runner.target(entry)?).is_some() {
                let routing = fronts.routing.get(&entry.name);
                let troubles = running.iter().map(|(unit, _)| front::trouble(routing, &unit.identity.name));
                let troubles: Option<Vec<String>> = troubles.collect();
                let result = troubles.map_or(Ok(()), |troubles| Err(Error::failed(&troubles[0])));
                note(&entry.name, true, "the front".to_owned(), result);
            }
        }
        verdicts.sort_by(|a, b| a.service.cmp(&b.service));
        Ok(verdicts)
    }

    /// Runs a disposable instance of a service, once what it depends on is ready, and gives its exit status.
    pub async fn run(&self, options: &ExecOptions, io: Io) -> Result<i32> {
        self.hosted(self.deployment.site().masked(Box::pin(one_off::run(self, options, io)))).await
    }

    /// As [`Project::run`], but it leaves the instance running, and gives its id.
    pub async fn run_detached(&self, options: &ExecOptions) -> Result<String> {
        self.hosted(self.deployment.site().masked(Box::pin(one_off::run_detached(self, options)))).await
    }

    /// The stack's secrets, without their values.
    pub fn secrets(&self) -> Vec<SecretInfo> {
        let used: Vec<_> = self.stack().services.keys().map(|name| (name, pin::secret_keys(self, name))).collect();
        let info = |(name, secret): (&String, &Secret)| SecretInfo {
            name: name.clone(),
            source: match secret {
                Secret { file: Some(path), .. } => format!("file {}", path.display()),
                Secret { environment: Some(variable), .. } => format!("environment {variable}"),
                Secret { tool: Some(tool), .. } => format!("tool {tool}"),
                Secret { kubernetes: Some(name), .. } => format!("kubernetes {name}"),
                Secret { generate: Some(_), .. } => "generate".to_owned(),
                Secret { prompt: Some(_), .. } => "prompt".to_owned(),
                _ => "external".to_owned(),
            },
            services: used
                .iter()
                .filter(|(_, keys)| keys.contains(name))
                .map(|(service, _)| (*service).clone())
                .collect(),
        };
        self.stack().secrets.iter().map(info).collect()
    }

    /// A secret's value, from its source.
    pub async fn secret(&self, name: &str) -> Result<Vec<u8>> {
        self.hosted(async {
            if self.secret_source(name)?.external {
                return Err(
                    Error::usage(format!("the secret `{name}` is external")).with_hint("read it at the backend")
                );
            }
            let (secrets, pinned) = self.read_secrets(&BTreeSet::from([name.to_owned()])).await?;
            if pinned.contains_key(name) { secrets.bytes(name, &pinned) } else { Err(not_yet(name)) }
        })
        .await
    }

    /// Every public method does its work through this.
    pub(super) fn hosted<T>(&self, work: T) -> Hosted<T> {
        self.deployment.hosted(work)
    }

    /// On a server: the value that a tool has given on the caller's machine.
    pub(super) fn given_secret(&self, name: &str) -> Option<&Vec<u8>> {
        self.deployment.site().surroundings.errand.as_ref()?.secrets.get(name)
    }

    pub(super) fn secret_source(&self, name: &str) -> Result<&Secret> {
        let secrets = &self.stack().secrets;
        secrets.get(name).ok_or_else(|| {
            Error::usage(format!("there is no secret `{name}`"))
                .with_hint(text::suggest(name, secrets.keys().map(String::as_str)))
        })
    }

    /// Reads those of `keys` that exist, making none.
    pub(super) async fn read_secrets(&self, keys: &BTreeSet<String>) -> Result<(Secrets, Map<String>)> {
        if keys.is_empty() {
            return Ok((Secrets::offline(&self.deployment.site().masker), Map::new()));
        }
        let is_stored = |key: &String| {
            self.stack().secrets.get(key).is_some_and(|secret| secret.generate.is_some() || secret.prompt.is_some())
        };
        let secrets = if keys.iter().any(is_stored) {
            self.deployment.site().open_secrets().await?
        } else {
            Secrets::offline(&self.deployment.site().masker)
        };
        let pinning = Pinning {
            project: self,
            stack: self.stack(),
            secrets: &secrets,
            previous: None,
            selected: None,
            forced: &BTreeSet::new(),
            rotate: &[],
            depth: Depth::Look,
            live_binds: &BTreeSet::new(),
        };
        let tools = pin::tools(&pinning, &[]).await?;
        let reading = Reading { project: self, secrets: &secrets, tools: &tools, may_create: false, rotate: &[] };
        let pinned = self.deployment.site().masked(reading.read(keys)).await?;
        Ok((secrets, pinned))
    }

    /// Whether a bound `path` is the project's or its user's, as opposed to one that any machine may have.
    pub(super) fn is_own_path(&self, path: &Path) -> bool {
        let is_written_so = self.resolved.relative.contains(path) || self.resolved.in_home.contains(path);
        is_written_so || (path.starts_with(&self.stack().dir) && self.stack().dir.parent().is_some())
    }

    /// The services with these names, or all.
    fn named(&self, names: &[String]) -> Result<Vec<(&String, &Service)>> {
        names.iter().try_for_each(|name| self.stack().service(name).map(drop))?;
        Ok(self.stack().services.iter().filter(|(name, _)| names.is_empty() || names.contains(name)).collect())
    }

    /// What [`Project::apply`] would do, and why. It writes nothing, here or at the backend.
    pub async fn plan(&self, options: &ApplyOptions) -> Result<Plan> {
        self.hosted(self.deployment.site().masked(apply::plan(self, options))).await
    }

    /// Brings the deployment to what the files say, touching only what differs, and returns when it is ready.
    ///
    /// A failed update is rolled back before its error is returned.
    pub async fn apply(&self, options: &ApplyOptions) -> Result<Applied> {
        let cause = match (options.scale.is_empty(), options.rotate.is_empty()) {
            (false, _) if !options.is_start() => "scale",
            (_, false) => "rotate",
            _ => "start",
        };
        Ok(self.hosted(apply::apply(self, Holder::command(cause), options)).await?.unwrap_or_default())
    }

    /// The services that [`Project::apply`] would bring up for `options`.
    pub fn covered_by(&self, options: &ApplyOptions) -> BTreeSet<String> {
        request::select(self.stack(), options).unwrap_or_else(|| self.stack().services.keys().cloned().collect())
    }

    /// As [`Project::apply`], for a control loop: it leaves manual stops alone and reruns no finished job.
    ///
    /// It gives `None`, without trying, if these very inputs were the last to fail.
    pub async fn converge(&self, options: &ApplyOptions) -> Result<Option<Applied>> {
        self.hosted(apply::apply(self, Holder::Background, options)).await
    }

    /// Applies the stack, then repairs drift until it is cancelled. Services go on running afterwards.
    ///
    /// It leaves manual stops alone, follows what other commands change, and rides out a lost backend. Without an
    /// [`AgentHost`](super::AgentHost) it is also the agent. Trouble goes to the reporter as warnings; it is an error
    /// only if the files are refused and nothing has run before, or if it can't listen.
    pub async fn reconcile(&self, options: &ReconcileOptions) -> Result<()> {
        self.hosted(reconcile::reconcile(self, options)).await
    }

    /// Starts the stack, and applies edits until it is cancelled or the stack is taken down. Services go on running.
    ///
    /// It follows `develop.watch`, `inputs` and the stack's own files. How that stands goes to the reporter as
    /// [`Progress::Live`](crate::event::Progress::Live); it is an error only if it can't begin. It gives the services that
    /// it has been about.
    pub async fn develop(&self, options: &DevOptions) -> Result<BTreeSet<String>> {
        self.hosted(self.deployment.site().masked(dev::develop(self, options))).await
    }

    /// The services and their dependencies, with conditions and relations.
    pub fn graph(&self, format: GraphFormat) -> String {
        graph::graph(self, format)
    }

    /// What the operators would create, one document each.
    ///
    /// Without `reveal` it needs no backend or secret, and gives nothing that would run with a mask in a secret's
    /// place. A warning says what is left out. For a cluster it reads the images, and builds and pushes the stack's own.
    pub async fn render(&self, reveal: bool) -> Result<Vec<Json>> {
        self.hosted(render::render(self, reveal)).await
    }

    /// Has the operators translate every unit, as [`Project::render`] does, for a caller that goes on to apply them.
    #[doc(hidden)]
    pub async fn check_units(&self) -> Result<()> {
        self.hosted(render::check_units(self)).await
    }

    /// The files as one `Stack` resource for the Kubernetes controller, which needs none of them, and no registry's
    /// word on its images. With `reveal` the Secrets that it refers to come before it.
    pub async fn render_stack(&self, reveal: bool) -> Result<Vec<Json>> {
        self.hosted(self.deployment.site().masked(stack_resource::render(self, reveal))).await
    }

    /// For each chart whose versions are listed, its newer releases.
    pub async fn updates(&self) -> Result<Vec<ChartUpdates>> {
        self.hosted(upgrade::updates(self)).await
    }

    /// The steps to `version`, or to the newest release of every chart. It changes nothing.
    pub async fn upgrade_path(&self, version: Option<&str>) -> Result<Vec<UpgradeStep>> {
        self.hosted(upgrade::upgrade_path(self, version)).await
    }

    /// What it would change to go from what runs to where `steps` lead. It writes nothing.
    pub async fn plan_upgrade(&self, steps: &[UpgradeStep], options: &ApplyOptions) -> Result<Plan> {
        self.hosted(upgrade::plan(self, steps, options)).await
    }

    /// Applies the steps in order, each as a revision with its own `init`, and stops at the first that fails.
    ///
    /// It writes `octo.lock`, and never the user's own files.
    pub async fn upgrade(&self, steps: &[UpgradeStep], options: &ApplyOptions) -> Result<Vec<Applied>> {
        self.hosted(upgrade::upgrade(self, steps, options)).await
    }

    /// Checks that the operators can run the stack, contacting none of them. Warnings go to the reporter.
    pub fn validate(&self) -> Result<()> {
        validate::validate(self)
    }
}

pub(super) fn not_yet(name: &str) -> Error {
    Error::not_found(format!("the secret `{}` has no value yet", name.trim_start_matches('$')))
        .with_hint("it gets one at `octoctl start`")
}

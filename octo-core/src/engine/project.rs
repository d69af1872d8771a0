//! A stack's files, and what can be done with them short of a change.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use serde_json::Value as Json;

use super::change::{Change, cancelled};
use super::diff::Comparison;
use super::pin::{Depth, Pinning, build_secrets};
use super::runner::Runner;
use super::secrets::{Reading, Secrets};
use super::tool::{self, Occasion, UNLIMITED};
use super::{ApplyOptions, Deployment, Engine, ExecOptions, FieldChange, SecretInfo, Verdict, deploy};
use crate::config::{self, Loaded, Resolved, Source};
use crate::model::{Chart, Map, Secret, Service, Stack};
use crate::operator::{Health, Io, Origin, Placement, Prepare, PrepareMode, Role, State};
use crate::{Error, Result, deferred, text};

/// A stack's files, resolved for their operators. It doesn't change when the files do: load them again.
pub struct Project {
    pub(super) source: Source,
    pub(super) loaded: Arc<Loaded>,
    pub(super) resolved: Resolved,
    pub(super) deployment: Deployment,
}

impl Engine {
    /// Loads and resolves a stack, contacting no backend. Warnings about the files go to the reporter.
    pub async fn load(&self, source: &Source) -> Result<Project> {
        self.load_pinned(source, &[]).await
    }

    pub(super) async fn load_pinned(&self, source: &Source, pins: &[Chart]) -> Result<Project> {
        let loaded = Arc::new(self.load_files(source, pins, &self.reporter).await?);
        let deployment = self.deployment_of(&loaded, source).await?;
        let mut resolved = loaded.resolve(&deployment.placements(), &Map::new())?;
        resolved.warnings.drain(..).for_each(|warning| self.reporter.warn(warning));
        // Operators' keys are kept apart from the history, which others may read.
        let settings = &mut resolved.stack.octoctl;
        let hidden: Vec<&String> = deployment.0.record.targets.values().flat_map(|choice| &choice.secret).collect();
        let values =
            settings.targets.values_mut().flat_map(|target| target.keys.values_mut()).chain(settings.keys.values_mut());
        values
            .filter(|value| hidden.iter().any(|secret| value.as_str() == Some(secret)))
            .for_each(|value| *value = deferred::MASK.into());
        Ok(Project { source: source.clone(), loaded, resolved, deployment })
    }
}

impl Deployment {
    pub(super) fn placements(&self) -> Map<Placement> {
        self.0.targets.iter().map(|(name, target)| (name.clone(), target.placement.clone())).collect()
    }
}

impl Project {
    /// The stack as the files give it, without what `scale` has overridden.
    pub fn stack(&self) -> &Stack {
        &self.resolved.stack
    }

    /// Where it runs.
    pub fn deployment(&self) -> &Deployment {
        &self.deployment
    }

    /// The configuration, or one service's, in the shape of `docker compose config`.
    ///
    /// Without `reveal`, secrets are masked and nothing is read.
    pub async fn show(&self, service: Option<&str>, reveal: bool) -> Result<Json> {
        let stack = self.stack();
        service.map(|name| stack.service(name)).transpose()?;
        let mut shown = if reveal {
            let revealed = Stack { octoctl: self.loaded.settings.clone(), ..stack.clone() };
            let mut keys = super::pin::keys_in(&revealed);
            keys.retain(|key| !stack.secrets.get(key).is_some_and(|secret| secret.external));
            let (secrets, pinned) = self.read_secrets(&keys).await?;
            config::show(&revealed, &|text| {
                deferred::masked(&secrets.expand(text, &pinned, &|_| None).unwrap_or_else(|_| text.to_owned()))
            })
        } else {
            config::show(&self.with_repeated_secrets_hidden(stack.clone()), &deferred::masked)
        };
        if let Some((name, services)) = service.zip(shown["services"].as_object_mut()) {
            services.retain(|other, _| other == name);
        }
        Ok(shown)
    }

    /// What differs between a revision, or the current one, and the files. Values that came from variables and env
    /// files are hidden.
    pub async fn diff(&self, from: Option<u32>) -> Result<Vec<FieldChange>> {
        self.compare(from, false).await
    }

    /// As [`Project::diff`]. With `reveal` no value is hidden but a secret's.
    pub async fn compare(&self, from: Option<u32>, reveal: bool) -> Result<Vec<FieldChange>> {
        let deployment = &self.deployment;
        deployment
            .masked(async {
                let (intent, secrets) = futures::try_join!(deployment.intent(), deployment.open_secrets())?;
                let old =
                    deployment.kept(&intent, from.or(intent.current).ok_or_else(|| deployment.not_started())?).await?;
                let options = ApplyOptions::default();
                let new = self.pin(&self.wish(&intent, &options)?, &secrets, Some(&old), Depth::Look).await?;
                Ok(Comparison { old: &old, new: &new, reveal }.all())
            })
            .await
    }

    /// Builds or pulls the images of `services`, or of all. Gives those that have one to build or pull.
    pub async fn prepare(&self, services: &[String], mode: PrepareMode) -> Result<Vec<String>> {
        let mut work = vec![];
        for (name, service) in self.named(services)? {
            let target = self.deployment.target(service.octocompose.target.as_deref().unwrap_or_default())?;
            let applies = if mode == PrepareMode::Pull {
                service.image.is_some() && service.build.is_none()
            } else {
                service.build.is_some()
            };
            if applies && target.placement.capabilities.images {
                work.push(async move {
                    let (secrets, pinned) = self.read_secrets(&build_secrets(service)).await?;
                    let request = Prepare { name: name.clone(), service: service.clone(), mode, ..Prepare::default() };
                    self.deployment.prepare(target, request, &secrets, &pinned).await.map(|_| name.clone())
                });
            }
        }
        if !work.is_empty() {
            // A built image is named after its project.
            self.deployment.check_origin().await?;
        }
        self.deployment.masked(futures::stream::iter(work).buffered(4).try_collect()).await
    }

    /// Runs the `validate` steps of `services`, or of all, and the health checks of their running instances, once each.
    pub async fn check(&self, services: &[String]) -> Result<Vec<Verdict>> {
        self.deployment.masked(self.verdicts(services)).await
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
            let message =
                result.as_ref().err().map(|error| self.deployment.masker().text(error.message())).unwrap_or_default();
            verdicts.push(Verdict { service: service.to_owned(), health, check, passed: result.is_ok(), message });
        };
        if !validated.is_empty() {
            let runner = self.runner_for(&validated, &Default::default()).await?;
            for (entry, step) in validated
                .iter()
                .map(|name| &runner.revision.entries[name])
                .flat_map(|entry| entry.service.octocompose.validate.iter().map(move |step| (entry, step)))
                .collect::<Vec<_>>()
            {
                let identity = runner.one_off(entry, Role::Run, "validate")?;
                let occasion = Occasion {
                    filling: runner.filling(entry, &identity),
                    instance: None,
                    env: Map::new(),
                    timeout: tool::VALIDATE_TIMEOUT,
                };
                note(&entry.name, false, runner.revision.describe(step), runner.pass(step, &occasion).await.map(drop));
            }
        }
        let ((_, current), snapshot) = futures::try_join!(self.deployment.current(), self.deployment.snapshot())?;
        let runner = self.deployment.runner(current.unwrap_or_default()).await?;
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
                        runner.probe(entry, &check, unit, instance).await
                    };
                    result = result.and(own);
                }
                note(&entry.name, true, check.describe(&runner.revision), result);
            }
        }
        verdicts.sort_by(|a, b| a.service.cmp(&b.service));
        Ok(verdicts)
    }

    /// Runs a disposable instance of a service, once what it depends on is ready, and gives its exit status.
    pub async fn run(&self, options: &ExecOptions, io: Io) -> Result<i32> {
        self.deployment.masked(self.run_once(options, io)).await
    }

    async fn run_once(&self, options: &ExecOptions, io: Io) -> Result<i32> {
        let own = self.stack().service(&options.service)?;
        let dependencies: Vec<String> =
            own.depends_on.keys().filter(|name| self.stack().services.contains_key(*name)).cloned().collect();
        if !options.no_deps && !dependencies.is_empty() {
            self.apply(&ApplyOptions {
                services: dependencies,
                cancel: options.cancel.clone(),
                ..ApplyOptions::default()
            })
            .await?;
        }
        let runner = self.runner_for(std::slice::from_ref(&options.service), &options.cancel).await?;
        let (entry, command) = (runner.revision.entry(&options.service)?, &options.command);
        if command.argv.iter().chain(command.env.values()).any(|text| deferred::has_reserved(text)) {
            return Err(Error::usage("the command holds a Unicode noncharacter"));
        }
        let mut service =
            Service { tty: io.terminal.is_some(), stdin_open: io.stdin.is_some(), ..entry.service.clone() };
        service.command = Some(command.argv.clone()).filter(|argv| !argv.is_empty()).or(service.command);
        service.environment.extend(command.env.iter().map(|(name, value)| (name.clone(), Some(value.clone()))));
        (service.user, service.working_dir) =
            (command.user.clone().or(service.user), command.working_dir.clone().or(service.working_dir));
        let identity = runner.one_off(entry, Role::Run, "run")?;
        let mut spec = runner.filling(entry, &identity).spec(service)?;
        if !runner.target(entry)?.placement.capabilities.images {
            (spec.service.tty, spec.service.stdin_open) = (false, false);
        }
        tokio::select! {
            status = runner.run_unit(entry, &spec, io, command.timeout.map_or(UNLIMITED, |span| span.0)) => status,
            () = options.cancel.cancelled() => runner.target(entry)?.operator.remove(&identity).await.and(Err(cancelled().with_hint("the instance was removed"))),
        }
    }

    /// The files' version of `services`, ready for one-offs. Secrets that this generates are kept.
    async fn runner_for(&self, services: &[String], cancel: &super::Cancel) -> Result<Runner> {
        let deployment = &self.deployment;
        let options = ApplyOptions { services: services.to_vec(), no_deps: true, ..ApplyOptions::default() };
        self.validate_services(self.stack(), Some(&services.iter().cloned().collect()), true)?;
        let change = Change::begin(deployment, "run", cancel).await?;
        let work = async {
            let (intent, secrets) = futures::try_join!(change.load(), deployment.open_secrets())?;
            let revision = self
                .pin(&self.wish(&intent, &options)?, &secrets, self.baseline(&intent).await?.as_deref(), Depth::Ensure)
                .await?;
            deployment.refuse_strays().await?;
            secrets.save(deployment).await?;
            let runner = Runner::new(deployment, Arc::new(revision), Arc::new(secrets));
            for entry in services.iter().filter_map(|name| runner.revision.entries.get(name)) {
                runner.target(entry)?.operator.begin(&[runner.spec(entry, &runner.member(entry, 0)?)?]).await?;
            }
            if deployment.recorded().is_none() {
                deployment.remember(|_| true)?;
            }
            // A one-off may be the first to put data into a volume.
            if intent.revisions.is_empty() {
                change
                    .update(|intent| {
                        intent.origin = Some(Origin { files: BTreeSet::new(), ..self.loaded.origin.clone() })
                    })
                    .await?;
            }
            Ok(runner)
        };
        let result = change.guard(work).await;
        change.end(result).await
    }

    /// The stack's secrets, without their values.
    pub fn secrets(&self) -> Vec<SecretInfo> {
        let used: Vec<_> = self.stack().services.keys().map(|name| (name, self.secret_keys(name))).collect();
        let info = |(name, secret): (&String, &Secret)| SecretInfo {
            name: name.clone(),
            source: match secret {
                Secret { file: Some(path), .. } => format!("file {}", path.display()),
                Secret { environment: Some(variable), .. } => format!("environment {variable}"),
                Secret { tool: Some(tool), .. } => format!("tool {tool}"),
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
        if self.secret_source(name)?.external {
            return Err(Error::usage(format!("the secret `{name}` is external")).with_hint("read it at the backend"));
        }
        let (secrets, pinned) = self.read_secrets(&BTreeSet::from([name.to_owned()])).await?;
        if pinned.contains_key(name) { secrets.bytes(name, &pinned) } else { Err(not_yet(name)) }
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
            return Ok((Secrets::offline(&self.deployment), Map::new()));
        }
        let is_stored = |key: &String| {
            self.stack().secrets.get(key).is_some_and(|secret| secret.generate.is_some() || secret.prompt.is_some())
        };
        let secrets = if keys.iter().any(is_stored) {
            self.deployment.open_secrets().await?
        } else {
            Secrets::offline(&self.deployment)
        };
        let pinning = Pinning {
            project: self,
            stack: self.stack(),
            secrets: &secrets,
            previous: None,
            selected: None,
            forced: &deploy::NONE,
            rotate: &[],
            depth: Depth::Look,
        };
        let tools = pinning.tools(&[]).await?;
        let reading = Reading { project: self, secrets: &secrets, tools: &tools, may_create: false, rotate: &[] };
        let pinned = self.deployment.masked(reading.read(keys)).await?;
        Ok((secrets, pinned))
    }

    /// The services with these names, or all.
    fn named(&self, names: &[String]) -> Result<Vec<(&String, &Service)>> {
        names.iter().try_for_each(|name| self.stack().service(name).map(drop))?;
        Ok(self.stack().services.iter().filter(|(name, _)| names.is_empty() || names.contains(name)).collect())
    }
}

pub(super) fn not_yet(name: &str) -> Error {
    Error::not_found(format!("the secret `{}` has no value yet", name.trim_start_matches('$')))
        .with_hint("it gets one at `octoctl start`")
}

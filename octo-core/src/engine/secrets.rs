//! Gets secrets from their sources.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Project;
use super::pin::{self, read_mounted};
use crate::checks::Flags;
use crate::config::Loaded;
use crate::deferred::{self, Value};
use crate::drive::prompts;
use crate::drive::tool::Answer;
use crate::model::{Generate, Map, Secret};
use crate::operator::Route;
use crate::operator::target::{Target, anonymous_data};
use crate::plugin::{Tool, ToolCall};
use crate::revision::hash::keys_in;
use crate::revision::{FoundTool, VAULT, tool_input};
use crate::state::secrets::{Secrets, as_text};
use crate::{Environment, Error, ErrorKind, Result, text};

const ALPHANUMERIC: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
const STORE_TIMEOUT: Duration = Duration::from_secs(60);

/// One pass over the secrets that a revision needs.
pub(super) struct Reading<'a> {
    pub project: &'a Project,
    pub secrets: &'a Secrets,
    pub tools: &'a Map<FoundTool>,
    /// Whether it may generate and ask. Without, such secrets are left out unless they are known.
    pub may_create: bool,
    pub rotate: &'a [String],
}

impl Reading<'_> {
    /// The fingerprints of `keys`. External secrets have none.
    pub async fn read(&self, keys: &BTreeSet<String>) -> Result<Map<String>> {
        let stack = self.project.stack();
        let source = |key: &String| stack.secrets.get(key);
        let mut all = keys.clone();
        all.extend(keys.iter().filter_map(source).flat_map(|secret| keys_in(&secret.args)));
        // A tool's arguments may hold the other kinds.
        let (by_tool, direct): (Vec<_>, Vec<_>) =
            all.iter().partition(|key| source(key).is_some_and(|secret| secret.tool.is_some()));
        let mut pinned = Map::new();
        let mut answers = Map::new();
        for key in direct.into_iter().chain(by_tool) {
            let read = match (key.strip_prefix('$'), source(key)) {
                (Some(variable), _) => self.prompted(variable).await,
                _ if let Some(value) = self.project.given_secret(key) => Ok(Some(self.add(key, value.to_vec()))),
                (None, Some(secret)) if secret.tool.is_some() => self.by_tool(key, secret, &pinned, &mut answers).await,
                (None, Some(secret)) => self.direct(key, secret).await,
                (None, None) => Err(Error::config(format!("there is no secret `{key}`"))),
            };
            let read = read.map_err(|error| error.at(self.project.loaded.place(&["secrets", key])))?;
            pinned.extend(read.map(|fingerprint| (key.clone(), fingerprint)));
        }
        Ok(pinned)
    }

    fn add(&self, key: &str, value: Vec<u8>) -> String {
        self.secrets.add(&self.in_copy(key, value))
    }

    /// In a copy, the addresses in a value lead to its own ports.
    fn in_copy(&self, key: &str, value: Vec<u8>) -> Vec<u8> {
        let stack = self.project.stack();
        let site = self.project.deployment.site();
        let mut processes = stack.services.iter().filter(|(_, service)| site.runs_as_process(service));
        let is_for_process = stack.copy.is_some()
            && processes.any(|(name, _)| super::pin::secret_keys(self.project, name).contains(key));
        crate::config::copies::secret_in(stack, is_for_process, value)
    }

    async fn prompted(&self, variable: &str) -> Result<Option<String>> {
        let environment = &self.project.loaded.environment;
        if !self.may_create && environment.get(variable).is_none() {
            return Ok(None);
        }
        let prompts = &self.project.stack().octoctl.prompts;
        prompts::answer(self.project.deployment.site(), self.secrets, prompts, variable, environment).await.map(Some)
    }

    async fn direct(&self, name: &str, secret: &Secret) -> Result<Option<String>> {
        if let Some(place) = &secret.kubernetes {
            let read = cluster_of(self.project, name)?.operator.secret(place).await;
            return Ok(Some(self.add(name, read.map_err(|error| error.context(format!("the secret `{name}`")))?)));
        }
        if secret.generate.is_none() && secret.prompt.is_none() {
            return Ok(local(name, secret, &self.project.loaded.environment)?.map(|value| self.add(name, value)));
        }
        let rotates = self.rotate.iter().any(|rotated| rotated == name);
        let kept = self.secrets.original(name).filter(|_| !rotates);
        if kept.is_some() || !self.may_create {
            return Ok(kept);
        }
        let value = match (&secret.generate, &secret.prompt) {
            (Some(Generate { length, alphabet }), _) => {
                if !rotates {
                    self.refuse_if_data_needs(name).await?;
                }
                let alphabet = alphabet.as_deref().filter(|alphabet| !alphabet.is_empty()).unwrap_or(ALPHANUMERIC);
                text::random(length.unwrap_or(32).min(1 << 16) as usize, alphabet)
            }
            (None, question) => {
                let hint = "run the command on a terminal, or give the secret another source";
                prompts::ask(self.project.deployment.site(), question.as_deref().unwrap_or(name), true, hint).await?
            }
        };
        Ok(Some(self.secrets.add_original(name, &self.in_copy(name, value.into_bytes()))))
    }

    /// Refuses to generate a secret for a service whose data was made with one that has been lost.
    async fn refuse_if_data_needs(&self, name: &str) -> Result<()> {
        const DROP_VOLUMES: &str = "; or drop the data with `octoctl down --volumes`";
        let stack = self.project.stack();
        let deployment = &self.project.deployment;
        let older_data = self.secrets.older_data().await;
        let site = deployment.site();
        let is_shared = !site.repository.is_local();
        if older_data.as_ref().is_some_and(BTreeSet::is_empty) && !is_shared {
            return Ok(());
        }
        let mut at_risk = site.existing_data().await?;
        at_risk.retain(|volume| older_data.as_ref().is_none_or(|older| older.contains(volume)));
        let snapshot = site.snapshot().await?;
        if at_risk.is_empty() && !stack.services.keys().any(|user| snapshot.has_own_member(user)) {
            return Ok(());
        }
        let last = site.repository.revision(site.repository.state().await?.last_revision()).await?;
        // A bound folder may hold anything, so only a unit of which the store knows nothing shows a loss there.
        let has_own_unit = |user: &str| {
            let is_unknown = is_shared && last.as_ref().is_none_or(|last| !last.entries.contains_key(user));
            snapshot.has_own_member(user) && (older_data.is_none() || is_unknown)
        };
        // A service that is known to have run without the secret is only now getting it.
        let ran_without = |service: &String| {
            last.as_ref()
                .and_then(|last| last.entries.get(service))
                .is_some_and(|entry| !entry.secrets.contains_key(name))
        };
        for (user, service) in stack.services.iter().filter(|(user, _)| !ran_without(user)) {
            let mut named = service.volumes.iter().filter_map(|mount| mount.named_volume());
            let mut bound = service.volumes.iter().filter(|mount| mount.is_writable_bind() && has_own_unit(user));
            let (data, drop_it) = if let Some(key) = named.find(|key| at_risk.contains(*key)) {
                (format!("the volume `{key}`"), DROP_VOLUMES)
            } else if at_risk.contains(&anonymous_data(user)) {
                (format!("an anonymous volume of {user}"), DROP_VOLUMES)
            } else if let Some(folder) = bound.find_map(|mount| mount.source.as_ref()) {
                (format!("{folder}, to which {user} writes,"), "")
            } else if has_own_unit(user) && is_shared {
                // Another caller's earlier release has made it, and kept it in a state folder.
                (format!("{user}, which was started with it,"), "")
            } else {
                continue;
            };
            if pin::secret_keys(self.project, user).contains(name) {
                // What still runs elsewhere has the secret, and nothing here must replace it.
                self.project.deployment.site().refuse_strays(&Map::new()).await?;
                let lost = Error::state(format!("the generated secret `{name}` is lost, but {data} still exists"));
                return Err(lost.with_hint(format!(
                    "run `octoctl start` with the state folder and `supervisor` that it was made with; or make a new one with \
                     `octoctl secrets rotate --force {name}`{drop_it}"
                )));
            }
        }
        Ok(())
    }

    async fn by_tool(
        &self,
        name: &str,
        secret: &Secret,
        pinned: &Map<String>,
        answers: &mut Map<Answer>,
    ) -> Result<Option<String>> {
        let stack = self.project.stack();
        let tool = secret.tool.as_deref().unwrap_or_default();
        let renamed = !secret.name.is_empty() && secret.name != format!("{}_{name}", stack.name);
        let key = if renamed { &secret.name } else { name };
        let call = format!("{tool} {:?}", secret.args);
        if !answers.get(&call).is_some_and(|answer| answer.secrets.contains_key(key)) {
            let is_installed = tool == VAULT || self.tools.get(tool).is_some_and(|tool| tool.executable.is_some());
            let lacks_secret = keys_in(&secret.args).iter().any(|key| !pinned.contains_key(key));
            if !self.may_create && (!is_installed || lacks_secret) {
                return Ok(None);
            }
            self.ask_for_sources().await?;
            match self.call(tool, key, &secret.args, pinned).await {
                Ok(answer) => answers.insert(call.clone(), answer),
                Err(_) if !self.may_create && self.store_is_down().await => return Ok(None),
                Err(error) => return Err(error.context(format!("can't read the secret `{name}`"))),
            };
        }
        let given = answers.get(&call).map(|answer| &answer.secrets).into_iter().flatten();
        let value = given.clone().find(|(known, _)| *known == key).ok_or_else(|| {
            Error::failed(format!("{tool} gave no secret `{key}`"))
                .with_hint(text::suggest(key, given.map(|(known, _)| known.as_str())))
        })?;
        Ok(Some(self.add(name, value.1.as_bytes().to_vec())))
    }

    /// A source finds every prompted variable in its environment, whether or not a template names it.
    async fn ask_for_sources(&self) -> Result<()> {
        let (Project { deployment, loaded, .. }, prompts) = (self.project, &self.project.stack().octoctl.prompts);
        for prompt in prompts {
            match prompts::answer(deployment.site(), self.secrets, prompts, &prompt.var, &loaded.environment).await {
                // A mere look does without, and the source says if it can't.
                Err(error) if self.may_create || error.kind() == ErrorKind::Cancelled => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether the store is part of the stack, and has yet to be started.
    async fn store_is_down(&self) -> bool {
        let Some(services) = pin::store_services(self.project) else { return false };
        let snapshot = self.project.deployment.site().snapshot().await;
        snapshot.is_ok_and(|snapshot| services.iter().any(|name| snapshot.running(name).is_empty()))
    }

    async fn call(&self, name: &str, key: &str, args: &[String], pinned: &Map<String>) -> Result<Answer> {
        let Project { deployment, loaded, .. } = self.project;
        let tool = match self.tools.get(name).and_then(|tool| tool.executable.clone()) {
            _ if name == VAULT => Tool::Vault,
            Some(path) => Tool::Executable(path),
            None => return Err(Error::config(format!("`{name}` has no executable for this host"))),
        };
        let mut call = ToolCall::new(tool, &loaded.dir, STORE_TIMEOUT);
        call.args = args.iter().map(|text| self.secrets.expand(text, pinned, &|_| None)).collect::<Result<_>>()?;
        // A store's client needs the caller's credentials.
        call.env = loaded.environment.clone();
        self.secrets.answers().iter().for_each(|(variable, answer)| call.env.set(variable, answer));
        call.env.set("OCTO_PROJECT", &loaded.name);
        call.env.set("OCTO_SECRET", key);
        if call.tool == Tool::Vault {
            call.route = self.route_into_stack(&call.args).await?;
        } else {
            call.stdin = tool_input(crate::config::show(self.project.stack(), &deferred::masked));
        }
        let mut output = deployment.site().surroundings.plugins(call.tool.ability())?.run_tool(&call).await?;
        let mut answer = Answer::read(&output);
        answer.secrets.values().for_each(|value| deployment.site().masker.hide(value.as_bytes()));
        if output.status != 0 {
            // Whatever it printed on stdout may be a secret.
            output.stdout.clear();
            answer.log = Answer::read(&output).log;
            return Err(answer.failure(name, &deployment.site().masker));
        }
        Ok(answer)
    }

    /// The way to a store that is a service of the stack, whose host name only its neighbours know.
    async fn route_into_stack(&self, args: &[String]) -> Result<Option<Route>> {
        let address = args.iter().position(|arg| arg.starts_with("--address")).and_then(|at| {
            let flag = &args[at..(at + if args[at].contains('=') { 1 } else { 2 }).min(args.len())];
            url::Url::parse(Flags::parse(flag, &["address"]).ok()?.get("address")?).ok()
        });
        let Some((host, port)) = address.as_ref().and_then(|url| url.host_str().zip(url.port_or_known_default()))
        else {
            return Ok(None);
        };
        match self.project.stack().services.keys().find(|name| *name == host || text::dns_label(name) == host) {
            Some(service) => self.project.deployment.reach(service, Some(port)).await.map(Some),
            None => Ok(None),
        }
    }
}

/// Where the secret `name` is read, whose source is `kubernetes`.
pub(super) fn cluster_of<'a>(project: &'a Project, name: &str) -> Result<&'a Target> {
    let targets = project.deployment.site().targets.iter();
    let mut clusters = targets.filter(|(_, target)| target.placement.capabilities.registry);
    match (clusters.next(), clusters.next()) {
        (Some((_, only)), None) => Ok(only),
        _ => Err(Error::config(format!(
            "the secret `{name}` comes from `kubernetes`, so the stack needs one such target"
        ))
        .with_hint("give it a `file` or another source")),
    }
}

/// The value of a secret that comes from a file or a variable.
pub(super) fn local(name: &str, secret: &Secret, environment: &Environment) -> Result<Option<Vec<u8>>> {
    match (&secret.file, &secret.environment) {
        (Some(path), _) => read_mounted(path).map(Some).map_err(|error| error.context(format!("the secret `{name}`"))),
        (None, Some(variable)) => match environment.get(variable) {
            Some(value) => Ok(Some(value.into())),
            None => Err(Error::config(format!("the secret `{name}` comes from {variable}, which is not set"))
                .with_hint(format!("set {variable} in the environment or in .env"))),
        },
        (None, None) => Ok(None),
    }
}

/// Expands an operator's key. It is needed to reach the store, so only local secrets can stand in it.
pub(super) fn expand_local(text: &str, loaded: &Loaded) -> Result<String> {
    let mut known = std::collections::BTreeMap::new();
    for value in deferred::values(text) {
        let found = match &value {
            Value::Secret(name) => loaded.local_secrets.get(name).map(|secret| (name, secret)),
            _ => None,
        };
        let refusal = || {
            Error::config("an operator's key can only use a secret that comes from a `file` or the `environment`")
                .at(loaded.place(&["octoctl"]))
                .with_hint("the key is stored, so that `status` and `stop` work without the files")
        };
        let (name, secret) = found.ok_or_else(refusal)?;
        let bytes =
            local(name, secret, &loaded.environment).map_err(|error| error.at(loaded.place(&["secrets", name])))?;
        known.insert(value.clone(), as_text(name, bytes.ok_or_else(refusal)?)?);
    }
    deferred::expand(text, &|value| known.get(value).cloned())
}

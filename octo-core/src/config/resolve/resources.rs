//! The networks, volumes, configs and secrets that services use.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;

use super::Resolver;
use crate::config::keys::{CONFIG, ROOT};
use crate::config::normalize::{NAME_RULE, Normalizer};
use crate::config::template::Scope;
use crate::config::tree::Node;
use crate::config::{brief, files};
use crate::model::{Config, Map, Network, Secret, Service, Volume};
use crate::text::{is_name, suggest};
use crate::{Error, Result};

/// For each name that is used, the services that use it.
type Users = Map<Vec<String>>;

impl Resolver<'_, '_> {
    fn users<'s>(&'s self, names: impl Fn(&'s Service) -> Vec<&'s str>) -> Users {
        let mut users = Users::new();
        for (service_name, service) in &self.stack.services {
            for name in names(service) {
                users.entry(name.to_owned()).or_default().push(service_name.clone());
            }
        }
        users
    }

    /// The entry `name` of a section, or an error at the first service that uses it.
    fn declared(&mut self, section: &str, name: &str, users: &[String]) -> Option<Node> {
        let merged = self.context.merged;
        let found = merged.tree.get(section).and_then(|all| all.entry(name)).cloned();
        if found.is_none() && !self.reports.is_full() {
            let user = users.first().map_or("", String::as_str);
            let message = format!("`{user}` uses `{}`, which is not among the top-level `{section}`", brief(name));
            let hint = suggest(name, merged.tree.entries_at(&[section]).map(|(name, _)| name));
            let error = merged.error(&["services", user, section, name], message);
            self.reports.error(error.with_hint(format!("declare it there; {hint}")));
        }
        found
    }

    fn resource<T: DeserializeOwned + Default>(&mut self, section: &str, name: &str) -> T {
        let tree = &self.context.merged.tree;
        self.reader(Scope::default()).typed_at(tree, &ROOT, &[section, name])
    }

    /// Gives a resource Compose's name for it at the backend, unless it has one.
    fn name(&mut self, name: &mut String, section: &str, key: &str, external: bool) {
        if !name.is_empty() {
            return;
        }
        let merged = self.context.merged;
        // The key would name something of another's that the user never meant.
        let paths: [&[&str]; 2] = [&[section, key, "name"], &[section, key, "external", "name"]];
        if let Some(path) = paths.into_iter().find(|path| external && merged.tree.find(path).is_some()) {
            let error = merged.error(path, format!("the name of the external `{key}` is empty"));
            self.reports.error(error.with_hint("set the variable that gives it, or remove `name`"));
        }
        *name = if external { key.to_owned() } else { format!("{}_{key}", self.stack.name) };
    }

    pub(super) fn add_resources(&mut self) {
        for (key, users) in self.users(|service| service.networks.keys().map(String::as_str).collect()) {
            if key == "default" || self.declared("networks", &key, &users).is_some() {
                let mut network: Network = self.resource("networks", &key);
                self.name(&mut network.name, "networks", &key, network.external);
                self.stack.networks.insert(key, network);
            }
        }
        for (key, users) in
            self.users(|service| service.volumes.iter().filter_map(|mount| mount.named_volume()).collect())
        {
            if self.declared("volumes", &key, &users).is_some() {
                let mut volume: Volume = self.resource("volumes", &key);
                self.name(&mut volume.name, "volumes", &key, volume.external);
                self.stack.volumes.insert(key, volume);
            }
        }
        for (key, users) in self.users(|service| service.configs.iter().map(|file| file.source.as_str()).collect()) {
            if let Some(node) = self.declared("configs", &key, &users) {
                self.add_config(key, node, &users);
            }
        }
    }

    fn add_config(&mut self, key: String, mut node: Node, users: &[String]) {
        let (context, files) = (self.context, &self.context.merged.files);
        let errors = self.reports.faults;
        if !is_name(&key) {
            self.reports
                .error(files.error(node.at, format!("`{}` is not a valid name", brief(&key))).with_hint(NAME_RULE));
        }
        Normalizer { files, reports: &mut self.reports }.run(&mut node, &CONFIG, &key);
        let mut config: Config = self.reader(Scope::default()).typed(&node, &CONFIG, &key);
        self.name(&mut config.name, "configs", &key, config.external);
        let sources =
            [config.file.is_some(), node.get("content").is_some(), config.environment.is_some(), config.external];
        if self.reports.faults == errors && sources.iter().filter(|given| **given).count() != 1 {
            let message = format!(
                "the config `{key}` is mounted, so it needs exactly one of `file`, `content`, `environment` and `external`"
            );
            self.reports.error(
                files
                    .error(node.at, message)
                    .with_hint("to replace an earlier file's source, tag the entry `!override`"),
            );
        }
        let mut texts = BTreeSet::new();
        for user in users {
            let scope = context.index_of(user).map(Scope::of).unwrap_or_default();
            let content = self.config_content(&config, &node, scope).map_err(|error| files.locate(node.at, error));
            if let (Some(Some(text)), Some(rendered)) = (self.reports.keep(content), self.stack.rendered.get_mut(user))
            {
                texts.insert(text.clone());
                rendered.configs.insert(key.clone(), text);
            }
        }
        if let Some(content) = node.get("content") {
            let shown =
                if texts.len() == 1 { texts.pop_first() } else { context.text(content, Scope::only_shown()).ok() };
            config.content = shown;
        }
        self.stack.configs.insert(key, config);
    }

    /// What one service gets, unless that is a file as it is.
    fn config_content(&self, config: &Config, node: &Node, scope: Scope) -> Result<Option<String>> {
        let context = self.context;
        let text = match (node.get("content"), &config.environment, &config.file) {
            (Some(content), ..) => context.text(content, scope)?,
            (_, Some(variable), _) => {
                let unset = || Error::config(format!("the config's variable {} is not set", brief(variable)));
                let value = context.merged.files.of(node.at).variables.get(variable)?.ok_or_else(unset)?;
                context.from_variables.borrow_mut().insert(value.clone());
                value
            }
            (_, _, Some(path)) if config.template => {
                let file = self.attachment(path)?.ok_or_else(|| files::missing(path))?;
                context.file_text(&file.name, &file.text, scope)?
            }
            _ => return Ok(None),
        };
        context.budget.spend(1, text.len()).map(|()| Some(text))
    }

    /// This comes last, when it is known which secrets templates name.
    pub(super) fn add_secrets(&mut self) {
        let (context, merged) = (self.context, self.context.merged);
        let users = self.users(|service| {
            let in_build = service.build.iter().flat_map(|build| &build.secrets);
            service.secrets.iter().chain(in_build).map(|file| file.source.as_str()).collect()
        });
        let store = self.stack.octoctl.secrets.clone();
        let mut wanted: Vec<String> = vec![];
        for (key, users) in &users {
            if (store.is_some() && is_name(key)) || self.declared("secrets", key, users).is_some() {
                wanted.push(key.clone());
            }
        }
        // Compose leaves out the secrets that nothing uses. Ours stay, for `secrets get` and operators' keys.
        let is_ours = |node: &Node| !merged.files.of(node.at).plain || merged.tree.get("octoctl").is_some();
        wanted.extend(
            merged.tree.entries_at(&["secrets"]).filter(|(_, node)| is_ours(node)).map(|(key, _)| key.to_owned()),
        );
        wanted.extend(context.secrets.take());
        while let Some(key) = wanted.pop() {
            if self.stack.secrets.contains_key(&key) {
                continue;
            }
            let errors = self.reports.faults;
            let mut secret: Secret = self.resource("secrets", &key);
            wanted.extend(context.secrets.take());
            self.name(&mut secret.name, "secrets", &key, secret.external);
            secret.prompt.take_if(|question| question == "false");
            if secret.prompt.as_deref() == Some("true") {
                secret.prompt = Some(key.clone());
            }
            let Secret { file, environment, generate, prompt, tool, kubernetes, external, .. } = &secret;
            let given = [
                file.is_some(),
                environment.is_some(),
                generate.is_some(),
                prompt.is_some(),
                tool.is_some(),
                kubernetes.is_some(),
                *external,
            ];
            match (given.iter().filter(|given| **given).count(), &store) {
                (0, Some(store)) => {
                    secret.tool = Some(store.tool.clone());
                    secret.args = if secret.args.is_empty() { store.args.clone() } else { secret.args };
                }
                (count, _) if count != 1 && self.reports.faults == errors => {
                    let error =
                        merged.error(&["secrets", &key], format!("the secret `{key}` needs exactly one source"));
                    self.reports.error(error.with_hint(
                        "give it one of file, environment, generate, prompt, tool, kubernetes and external",
                    ));
                }
                _ => {}
            }
            self.stack.secrets.insert(key, secret);
        }
    }
}

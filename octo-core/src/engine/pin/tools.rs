//! Finds the tools that a stack names, before anything changes.

use super::{Depth, Pinning};
use crate::engine::revision::{Entry, FoundTool};
use crate::engine::tool::{RUN, VAULT};
use crate::model::{Map, Service};
use crate::operator::{Prepare, PrepareMode};
use crate::plugin::Install;
use crate::{Error, Place, Result, checks, text};

/// A tool's name, where it is named, and the target on which it may run as an image.
struct Use<'a> {
    tool: &'a str,
    place: Vec<&'a str>,
    target: Option<&'a str>,
}

impl Pinning<'_> {
    pub async fn tools(&self, entries: &[Entry]) -> Result<Map<FoundTool>> {
        let mut found: Map<FoundTool> = Map::new();
        let mut prepared = std::collections::BTreeSet::new();
        for Use { tool, place, target } in self.uses(entries) {
            if [RUN, VAULT].contains(&tool) || checks::NAMES.contains(&tool) {
                continue;
            }
            let place = || self.project.loaded.place(&place);
            let operator = target
                .map(|name| self.project.deployment.target(name))
                .transpose()?
                .filter(|target| target.placement.capabilities.images);
            let image = self.stack.repos.tools.get(tool).and_then(|repo| repo.docker.as_ref());
            let slot = found.entry(tool.to_owned()).or_default();
            if let Some((operator, image)) = operator.zip(image) {
                let service = Service {
                    image: image.reference(),
                    entrypoint: image.entrypoint.clone(),
                    command: image.command.clone(),
                    ..Service::default()
                };
                if self.depth == Depth::Ensure && prepared.insert((tool, target)) {
                    let request = Prepare {
                        name: text::dns_label(tool),
                        service: service.clone(),
                        mode: PrepareMode::Ensure,
                        ..Prepare::default()
                    };
                    operator
                        .operator
                        .prepare(&request, self.project.deployment.reporter())
                        .await
                        .map_err(|error| error.context(tool).at(place()))?;
                }
                slot.image = Some(service);
            } else if slot.executable.is_none() && self.depth != Depth::Offline {
                slot.executable = self.executable(tool, &place).await?;
            }
        }
        Ok(found)
    }

    fn uses<'a>(&'a self, entries: &'a [Entry]) -> Vec<Use<'a>> {
        let mut uses = vec![];
        for entry in entries {
            let own = &entry.service.octocompose;
            let mut add = |tool: &'a str, key: &'a str, target: &'a str| {
                uses.push(Use { tool, place: vec!["services", &entry.name, "octocompose", key], target: Some(target) });
            };
            for (key, steps) in [("validate", &own.validate), ("init", &own.init), ("health", &own.health)] {
                steps.iter().for_each(|step| add(&step.tool, key, entry.target()));
            }
            own.actions
                .values()
                .filter_map(|action| action.tool.as_deref())
                .for_each(|tool| add(tool, "actions", entry.target()));
            for (requirement, steps) in &entry.joined {
                let provider =
                    own.requires.get(requirement).and_then(|bound| self.stack.services.get(bound.from.as_ref()?));
                let target = provider.and_then(|provider| provider.octocompose.target.as_deref()).unwrap_or_default();
                steps.iter().for_each(|step| add(&step.tool, "requires", target));
            }
        }
        let secrets = self
            .stack
            .secrets
            .iter()
            .filter_map(|(name, secret)| Some((secret.tool.as_deref()?, vec!["secrets", name.as_str()])));
        let notified = self
            .stack
            .octoctl
            .notify
            .iter()
            .filter_map(|notify| Some((notify.tool.as_deref()?, vec!["octoctl", "notify"])));
        uses.extend(secrets.chain(notified).map(|(tool, place)| Use { tool, place, target: None }));
        uses
    }

    async fn executable(
        &self,
        tool: &str,
        place: &(dyn Fn() -> Option<Place> + Sync),
    ) -> Result<Option<std::path::PathBuf>> {
        let (engine, source) = (self.project.deployment.engine(), &self.project.source);
        if source.confined {
            return Err(Error::config(format!("the tool `{tool}` has no image"))
                .at(place())
                .with_hint("name one under `repos.tools`"));
        }
        if let Some(program) = self.stack.repos.tools.get(tool).and_then(|repo| repo.baremetal.clone()) {
            let request = Install {
                name: tool.to_owned(),
                program,
                insecure: source.insecure,
                cached_only: self.depth == Depth::Look,
            };
            let installed =
                engine.plugins("install a tool")?.install(&request, self.project.deployment.reporter()).await;
            return Ok(installed.map_err(|error| error.context(tool))?.map(|installed| installed.path));
        }
        let program = if tool.contains('/') { tool.to_owned() } else { format!("octo-tool-{tool}") };
        engine.environment().find_program(&program, &self.stack.dir).map(Some).ok_or_else(|| {
            let known =
                checks::NAMES.into_iter().chain([RUN, VAULT]).chain(self.stack.repos.tools.keys().map(String::as_str));
            let hint = match text::nearest(tool, known) {
                Some(known) if known == tool => {
                    "it has only an image, and here it must run on this host; give it a `baremetal` binary".to_owned()
                }
                Some(known) => format!("did you mean `{known}`?"),
                None if tool.contains('/') => "the path must lead to an executable file".to_owned(),
                None => format!("name it under `repos.tools`, give its path, or put `{program}` on PATH"),
            };
            Error::config(format!("there is no tool `{tool}`")).at(place()).with_hint(hint)
        })
    }
}

//! Finds the tools that a stack names, before anything changes.

use super::{Depth, Pinning};
use crate::model::{Map, Service};
use crate::operator::{Prepare, PrepareMode};
use crate::plugin::{Ability, Install};
use crate::revision::entry::Entry;
use crate::revision::{FoundTool, RUN, VAULT};
use crate::{Error, Place, Result, checks, text};

/// A tool's name, where it is named, and the target on which it may run as an image.
struct Use<'a> {
    tool: &'a str,
    place: Vec<&'a str>,
    target: Option<&'a str>,
}

pub(crate) async fn tools(pinning: &Pinning<'_>, entries: &[Entry]) -> Result<Map<FoundTool>> {
    let mut found: Map<FoundTool> = Map::new();
    let mut prepared = std::collections::BTreeSet::new();
    for Use { tool, place, target } in uses(pinning, entries) {
        if [RUN, VAULT].contains(&tool) || checks::NAMES.contains(&tool) {
            continue;
        }
        let place = || pinning.project.loaded.place(&place);
        let operator = target
            .map(|name| pinning.project.deployment.site().target(name))
            .transpose()?
            .filter(|target| target.placement.capabilities.images);
        let image = pinning.stack.repos.tools.get(tool).and_then(|repo| repo.docker.as_ref());
        let slot = found.entry(tool.to_owned()).or_default();
        if let Some((operator, image)) = operator.zip(image) {
            let service = Service {
                image: image.reference(),
                entrypoint: image.entrypoint.clone(),
                command: image.command.clone(),
                ..Service::default()
            };
            // A backend with a registry pulls it when it is needed.
            let is_due = pinning.depth == Depth::Ensure && !operator.placement.capabilities.registry;
            if is_due && prepared.insert((tool, target)) {
                let request = Prepare {
                    name: text::dns_label(tool),
                    service: service.clone(),
                    mode: PrepareMode::Ensure,
                    ..Prepare::default()
                };
                operator
                    .operator
                    .prepare(&request, &pinning.project.deployment.site().reporter)
                    .await
                    .map_err(|error| error.context(tool).at(place()))?;
            }
            slot.image = Some(service);
        } else if slot.executable.is_none() && !pinning.depth.is_rendering() {
            slot.executable = executable(pinning, tool, &place).await?;
        }
    }
    Ok(found)
}

fn uses<'a>(pinning: &'a Pinning<'_>, entries: &'a [Entry]) -> Vec<Use<'a>> {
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
                own.requires.get(requirement).and_then(|bound| pinning.stack.services.get(bound.from.as_ref()?));
            let target = provider.and_then(|provider| provider.octocompose.target.as_deref()).unwrap_or_default();
            steps.iter().for_each(|step| add(&step.tool, "requires", target));
        }
    }
    let secrets = pinning
        .stack
        .secrets
        .iter()
        .filter(|(name, _)| pinning.project.given_secret(name).is_none())
        .filter_map(|(name, secret)| Some((secret.tool.as_deref()?, vec!["secrets", name.as_str()])));
    let notified = pinning
        .stack
        .octoctl
        .notify
        .iter()
        .filter_map(|notify| Some((notify.tool.as_deref()?, vec!["octoctl", "notify"])));
    uses.extend(secrets.chain(notified).map(|(tool, place)| Use { tool, place, target: None }));
    uses
}

async fn executable(
    pinning: &Pinning<'_>,
    tool: &str,
    place: &(dyn Fn() -> Option<Place> + Sync),
) -> Result<Option<std::path::PathBuf>> {
    let engine = pinning.project.deployment.engine();
    let source = &pinning.project.source;
    if source.confined {
        return Err(Error::config(format!("the tool `{tool}` has no image"))
            .at(place())
            .with_hint("name one under `repos.tools`"));
    }
    if let Some(program) = pinning.stack.repos.tools.get(tool).and_then(|repo| repo.baremetal.clone()) {
        let request = Install {
            name: tool.to_owned(),
            program,
            insecure: source.insecure,
            cached_only: pinning.depth == Depth::Look,
        };
        let plugins = engine.surroundings.plugins(Ability::Download)?;
        let reporter = &pinning.project.deployment.site().reporter;
        let path = ["repos", "tools", tool, "baremetal"];
        let installed = pinning.project.loaded.install(plugins, &path, request, reporter).await;
        return Ok(installed.map_err(|error| error.context(tool))?.map(|installed| installed.path));
    }
    let program = if tool.contains('/') { tool.to_owned() } else { format!("octo-tool-{tool}") };
    engine.environment().find_program(&program, &pinning.stack.dir).map(Some).ok_or_else(|| {
        let known =
            checks::NAMES.into_iter().chain([RUN, VAULT]).chain(pinning.stack.repos.tools.keys().map(String::as_str));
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

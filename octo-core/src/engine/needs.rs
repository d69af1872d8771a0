//! What a stack needs of the engine's plugins. A lack is found when it is loaded, and not half way through a change.

use super::{Project, validate};
use crate::checks::{self, BuiltIn};
use crate::model::{Service, Stack, Step};
use crate::operator::Placement;
use crate::plugin::{Ability, Tool};
use crate::revision::health::native_check;
use crate::revision::{RUN, VAULT};
use crate::{Result, deferred};

/// An ability, and the key that needs it.
type Need<'a> = (Ability, Vec<&'a str>);

pub(super) fn check(project: &Project) -> Result<()> {
    let site = project.deployment.site();
    let stack = project.stack();
    let mut needs = of_stack(stack);
    for (name, service) in &stack.services {
        needs.extend(of_service(stack, name, service, &site.target(service.target_name())?.placement));
    }
    for (ability, key) in needs {
        if let Err(error) = site.surroundings.plugins(ability) {
            if project.source.confined {
                // Its author should hear what no plugin would allow.
                validate::validate_services(project, stack, None, false)?;
            }
            return Err(error.at(project.loaded.place(&key)));
        }
    }
    Ok(())
}

fn of_stack(stack: &Stack) -> Vec<Need<'_>> {
    let secrets = stack.secrets.iter().filter_map(|(name, secret)| {
        Some((of_host_tool(stack, secret.tool.as_ref()?, &[]), vec!["secrets", name.as_str()]))
    });
    let notified = stack.octoctl.notify.iter().map(|to| {
        let ability = to.tool.as_ref().map_or(Ability::PostWebhooks, |tool| of_host_tool(stack, tool, &to.args));
        (ability, vec!["octoctl", "notify"])
    });
    secrets.chain(notified).collect()
}

fn of_service<'a>(stack: &Stack, name: &'a str, service: &Service, placement: &Placement) -> Vec<Need<'a>> {
    let own = &service.octocompose;
    let can = &placement.capabilities;
    let has_image = |tool: &str| stack.repos.tools.get(tool).is_some_and(|repo| repo.docker.is_some());
    let is_probe = |step: &&Step| can.health && native_check(name, step).is_some();

    let steps = own.validate.iter().map(|step| ("validate", step));
    let steps = steps.chain(own.init.iter().map(|step| ("init", step)));
    let steps = steps.chain(own.health.iter().filter(|step| !is_probe(step)).map(|step| ("health", step)));
    let joined = stack.rendered.get(name).into_iter().flat_map(|rendered| rendered.joined.values().flatten());
    let steps = steps.chain(joined.map(|step| ("requires", step)));
    let actions = own.actions.values().filter_map(|action| Some(("actions", action.tool.as_ref()?, &action.args)));
    let tools = steps.map(|(key, step)| (key, &step.tool, &step.args)).chain(actions);
    let mut needs = Vec::from_iter(
        tools
            .filter(|(_, tool, _)| *tool != RUN && !(can.images && has_image(tool)))
            .map(|(key, tool, args)| (of_host_tool(stack, tool, args), vec!["services", name, "octocompose", key])),
    );
    if own.external {
        return needs;
    }
    if !can.images && stack.repos.services.get(name).is_some_and(|repo| repo.baremetal.is_some()) {
        needs.push((Ability::Download, vec!["repos", "services", name]));
    }
    let has_command = service.healthcheck.is_some()
        || own.health.iter().any(|step| step.tool == RUN)
        || !(service.post_start.is_empty() && service.pre_stop.is_empty())
        || own.actions.values().any(|action| action.tool.is_none());
    // Such an operator's commands run beside its instances, as tools do.
    if has_command && !can.exec && placement.layout.is_host() {
        needs.push((Ability::RunTools, vec!["services", name]));
    }
    if !placement.has_own_front(service) && !placement.front_ports(service).is_empty() {
        needs.push((Ability::ServeFront, vec!["services", name]));
    }
    needs
}

/// What it takes to run `tool` on this host.
fn of_host_tool(stack: &Stack, tool: &str, args: &[String]) -> Ability {
    if checks::NAMES.contains(&tool) {
        // Any port will do for one that is known late.
        let filled = args.iter().map(|arg| deferred::expand(arg, &|_| Some("1".to_owned())).unwrap_or_default());
        let check = BuiltIn::parse(tool, &Vec::from_iter(filled)).ok().flatten();
        return check.map_or(Ability::RunTools, |check| Tool::Check(check).ability());
    }
    match stack.repos.tools.get(tool) {
        _ if tool == VAULT => Ability::ReadVault,
        Some(repo) if repo.baremetal.is_some() => Ability::Download,
        _ => Ability::RunTools,
    }
}

//! What a request asks for: which services, and how many replicas of each.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::pin::{Depth, Pinning};
use super::{ApplyOptions, Project, validate};
use crate::config::{Resolved, Scale};
use crate::model::{Map, Stack};
use crate::revision::{Revision, order, text_digest};
use crate::state::DeploymentState;
use crate::state::secrets::Secrets;
use crate::{Error, Result};

/// A request, with the counts of replicas that hold for it worked in.
#[derive(Clone)]
pub(super) struct Desired<'a> {
    pub stack: Cow<'a, Stack>,
    pub from_variables: Cow<'a, BTreeSet<String>>,
    pub scale: Map<Scale>,
    /// `None` is all services.
    pub selected: Option<BTreeSet<String>>,
    pub forced: BTreeSet<String>,
    pub rotate: &'a [String],
    /// See [`Pinning::live_binds`].
    pub live_binds: BTreeSet<String>,
}

/// What can be refused before the backend is contacted.
pub(super) fn check_request(project: &Project, options: &ApplyOptions) -> Result<()> {
    let stack = project.stack();
    options.services.iter().chain(options.scale.keys()).try_for_each(|name| stack.service(name).map(drop))?;
    options.scale.iter().try_for_each(|(name, count)| refuse_counted_by_cluster(project, name, *count))?;
    if options.renew_anonymous_volumes {
        project.covered_by(options).iter().try_for_each(|name| refuse_new_claims(project, name))?;
    }
    options.rotate.iter().try_for_each(|name| project.secret_source(name).map(drop))?;
    validate::validate_services(project, stack, select(stack, options).as_ref(), true)
}

/// A workload's anonymous volumes are claims with fixed names.
fn refuse_new_claims(project: &Project, name: &str) -> Result<()> {
    let target = project.deployment.site().target(project.stack().service(name)?.target_name())?;
    if target.has_workloads() {
        return Err(Error::unsupported(format!("{} can't renew anonymous volumes", target.placement.names[0]))
            .with_hint(format!("`octoctl down --volumes {name}` deletes them, with its other volumes")));
    }
    Ok(())
}

fn refuse_counted_by_cluster(project: &Project, name: &str, count: u32) -> Result<()> {
    let service = project.stack().service(name)?;
    let is_cluster = project.deployment.site().target(service.target_name())?.placement.capabilities.registry;
    if is_cluster && count > 1 && service.is_on_every_node() {
        return Err(Error::usage(format!("{name} runs once on every node"))
            .with_hint("to give it a count, take out `deploy.mode: global` or `kind: DaemonSet`"));
    }
    if is_cluster && service.octocompose.kubernetes.autoscale.is_some() {
        return Err(Error::usage(format!("an autoscaler sets the count of {name}"))
            .with_hint("change `min` and `max` of its `octocompose.kubernetes.autoscale`"));
    }
    Ok(())
}

/// Only the files can say that replicas may share a volume.
fn check_scale(project: &Project, name: &str, count: u32) -> Result<()> {
    let Some(service) = project.stack().services.get(name) else { return Ok(()) };
    let mut volumes = service.single_writer_volumes(&project.stack().volumes);
    let shared = volumes.find(|(_, volume)| !volume.octocompose.per_replica);
    match shared.filter(|_| count > 1 && service.replicas() <= 1) {
        Some((key, _)) => Err(Error::usage(format!(
            "{count} replicas of {name} would all write to the volume `{key}`"
        ))
        .with_hint(format!(
            "run `octoctl scale {name}=1`; or under the volume's `octocompose`, set `access_mode: ReadWriteMany` or \
                 `per_replica: true`"
        ))),
        None => Ok(()),
    }
}

pub(super) fn desired_stack<'a>(
    project: &'a Project,
    state: &DeploymentState,
    options: &'a ApplyOptions,
) -> Result<Desired<'a>> {
    let in_files = |name: &String| project.stack().services.get(name).map(|service| service.replicas());
    let selected = select(project.stack(), options);
    let mut scale = state.scale.clone();
    scale.retain(|name, _| !options.reset_scale || selected.as_ref().is_some_and(|it| !it.contains(name)));
    scale.extend(
        options.scale.iter().map(|(name, count)| (name.clone(), Scale { count: *count, over: in_files(name) })),
    );
    scale.retain(|name, scale| in_files(name).is_none_or(|count| scale.over == Some(count) && scale.count != count));
    let mut covered = scale.iter().filter(|(name, _)| selected.as_ref().is_none_or(|it| it.contains(*name)));
    covered.try_for_each(|(name, scale)| check_scale(project, name, scale.count))?;
    let (stack, from_variables) = if scale.is_empty() {
        (Cow::Borrowed(project.stack()), Cow::Borrowed(&project.resolved.from_variables))
    } else {
        let Resolved { stack, from_variables, .. } =
            project.loaded.resolve(&project.deployment.site().placements(), &scale)?;
        validate::validate_services(project, &stack, select(&stack, options).as_ref(), false)?;
        (Cow::Owned(stack), Cow::Owned(from_variables))
    };
    let named = if options.services.is_empty() {
        stack.services.keys().collect::<Vec<_>>()
    } else {
        options.services.iter().collect()
    };
    let mut forced: BTreeSet<String> =
        named.into_iter().filter(|_| options.force || options.renew_anonymous_volumes).cloned().collect();
    if options.force_dependencies {
        let covered = stack.services.iter().filter(|(name, _)| selected.as_ref().is_none_or(|it| it.contains(*name)));
        let dependencies = covered.flat_map(|(_, service)| service.depends_on.keys());
        forced.extend(dependencies.filter(|name| selected.as_ref().is_some_and(|it| it.contains(*name))).cloned());
    }
    Ok(Desired {
        selected: select(&stack, options),
        stack,
        from_variables,
        scale,
        forced,
        rotate: &options.rotate,
        live_binds: BTreeSet::new(),
    })
}

pub(super) async fn pin(
    project: &Project,
    desired: &Desired<'_>,
    secrets: &Secrets,
    previous: Option<&Revision>,
    depth: Depth,
) -> Result<Revision> {
    let Desired { stack, forced, rotate, live_binds, .. } = desired;
    let pinning = Pinning {
        project,
        stack,
        secrets,
        previous,
        selected: desired.selected.as_ref(),
        forced,
        rotate,
        live_binds,
        depth,
    };
    let mut revision = pinning.pin().await?;
    revision.from_variables.get_or_insert_default().extend(desired.from_variables.iter().map(|text| text_digest(text)));
    Ok(Revision { scale: desired.scale.clone(), origin: Some(project.loaded.origin.clone()), ..revision })
}

pub(super) fn select(stack: &Stack, options: &ApplyOptions) -> Option<BTreeSet<String>> {
    let named = Some(&options.services).filter(|named| !named.is_empty())?;
    let mut selected = if options.no_deps {
        named.iter().cloned().collect()
    } else {
        order::with_dependencies(&stack.services, named)
    };
    // What shares a network is replaced together.
    let owners: Vec<String> =
        selected.iter().filter_map(|name| stack.services.get(name)?.network_owner()).map(str::to_owned).collect();
    selected.extend(owners);
    let sharers = stack
        .services
        .iter()
        .filter(|(_, service)| service.network_owner().is_some_and(|owner| selected.contains(owner)));
    let sharers: Vec<String> = sharers.map(|(name, _)| name.clone()).collect();
    selected.extend(sharers);
    Some(selected)
}

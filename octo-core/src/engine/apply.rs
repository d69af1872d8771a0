//! From a project's files to a plan, or to a change.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::change::{Change, REPAIR};
use super::deploy::{Deploy, NONE};
use super::pin::{Depth, Pinning};
use super::plan::{Mode, Planner};
use super::revision::Revision;
use super::secrets::Secrets;
use super::state::Intent;
use super::{Applied, ApplyOptions, Plan, Project, order};
use crate::config::{self, Resolved, Scale};
use crate::model::{Map, Stack};
use crate::{Error, Result};

/// A request, with the counts of replicas that hold for it worked in.
pub(super) struct Wish<'a> {
    pub stack: Cow<'a, Stack>,
    scale: Map<Scale>,
    /// `None` is all services.
    selected: Option<BTreeSet<String>>,
    forced: BTreeSet<String>,
    rotate: &'a [String],
}

impl Project {
    /// What [`Project::apply`] would do, and why. It writes nothing, here or at the backend.
    pub async fn plan(&self, options: &ApplyOptions) -> Result<Plan> {
        let deployment = &self.deployment;
        self.check_request(options)?;
        let (intent, secrets, snapshot) =
            futures::try_join!(deployment.intent(), deployment.open_secrets(), deployment.snapshot())?;
        let (wish, previous) = (self.wish(&intent, options)?, self.baseline(&intent).await?);
        let revision = self.pin(&wish, &secrets, previous.as_deref(), Depth::Look).await?;
        let (previous, scope) = (previous.as_deref(), wish.selected.as_ref());
        Ok(Planner {
            deployment,
            revision: &revision,
            previous,
            snapshot: &snapshot,
            intent: &intent,
            mode: Mode::Start,
            scope,
            restarts: &NONE,
        }
        .course()
        .plan)
    }

    /// Brings the deployment to what the files say, touching only what differs, and returns when it is ready.
    ///
    /// A failed update is rolled back before its error is returned.
    pub async fn apply(&self, options: &ApplyOptions) -> Result<Applied> {
        let cause = match (options.scale.is_empty(), options.rotate.is_empty()) {
            (false, _) => "scale",
            (_, false) => "rotate",
            _ => "start",
        };
        Ok(self.apply_as(cause, Mode::Start, options).await?.unwrap_or_default())
    }

    /// As [`Project::apply`], for a control loop: it leaves manual stops alone and reruns no finished job.
    ///
    /// It gives `None`, without trying, if these very inputs were the last to fail.
    pub async fn converge(&self, options: &ApplyOptions) -> Result<Option<Applied>> {
        self.apply_as("reconcile", Mode::Converge, options).await
    }

    pub(super) async fn apply_as(&self, cause: &str, mode: Mode, options: &ApplyOptions) -> Result<Option<Applied>> {
        self.check_request(options)?;
        let purpose = if mode == Mode::Converge { format!("{REPAIR} with new input") } else { cause.to_owned() };
        let change = Change::begin(&self.deployment, &purpose, &options.cancel).await?;
        let result = change.guard(self.apply_locked(&change, cause, mode, options)).await;
        change.end(result).await
    }

    async fn apply_locked(
        &self,
        change: &Change,
        cause: &str,
        mode: Mode,
        options: &ApplyOptions,
    ) -> Result<Option<Applied>> {
        let (_, secrets) = futures::try_join!(change.load(), self.deployment.open_secrets())?;
        let secrets = Arc::new(secrets);
        self.refuse_a_namesake(change).await?;
        change.announce(if cause == "scale" { "Scaling" } else { "Starting" });
        self.resolved.cache_files()?;
        let mut changed = vec![];
        if let Some(services) = self.store_services().filter(|_| self.asks_store(options)) {
            let first = ApplyOptions {
                services: services.to_vec(),
                timeout: options.timeout,
                no_rollback: options.no_rollback,
                cancel: options.cancel.clone(),
                ..ApplyOptions::default()
            };
            changed = self
                .deploy(change, &secrets, cause, mode, &first, true)
                .await?
                .map(|applied| applied.changed)
                .unwrap_or_default();
        }
        let Some(mut applied) = self.deploy(change, &secrets, cause, mode, options, false).await? else {
            return Ok(None);
        };
        changed.retain(|name| !applied.changed.contains(name));
        applied.changed.splice(..0, changed);
        if !self.source.confined
            && let Err(error) = config::write_lock(&self.loaded.dir, &self.stack().charts)
        {
            self.deployment.reporter().warn(error);
        }
        Ok(Some(applied))
    }

    /// With `only_if_needed`, a revision that would touch nothing isn't recorded.
    async fn deploy(
        &self,
        change: &Change,
        secrets: &Arc<Secrets>,
        cause: &str,
        mode: Mode,
        options: &ApplyOptions,
        only_if_needed: bool,
    ) -> Result<Option<Applied>> {
        let (deployment, intent) = (&self.deployment, change.intent().await);
        let (wish, good) = (self.wish(&intent, options)?, deployment.revision(intent.good).await?);
        let baseline = if good.is_some() && intent.good == intent.current {
            good.clone()
        } else {
            deployment.revision(intent.current).await?
        };
        let revision = self.pin(&wish, secrets, baseline.as_deref(), Depth::Ensure).await?;
        let scope = wish.selected.as_ref();
        if mode == Mode::Converge && intent.has_rejected(&revision.fingerprint()) {
            return Ok(None);
        }
        if only_if_needed {
            let snapshot = change.observer.now().await?;
            let planner = Planner {
                deployment,
                revision: &revision,
                previous: good.as_deref(),
                snapshot: &snapshot,
                intent: &intent,
                mode,
                scope,
                restarts: &NONE,
            };
            if planner.course().plan.changes().next().is_none() {
                return Ok(None);
            }
        }
        let deploy = Deploy {
            change,
            secrets: secrets.clone(),
            good,
            options,
            mode,
            scope,
            cause: cause.to_owned(),
            scale: Some(wish.scale.clone()),
        };
        deploy.run(revision).await.map(Some)
    }

    /// Whether a service that the request covers gets a secret from a tool.
    fn asks_store(&self, options: &ApplyOptions) -> bool {
        let stack = self.stack();
        let by_tool = |key: &String| stack.secrets.get(key).is_some_and(|secret| secret.tool.is_some());
        let covered = if options.services.is_empty() {
            stack.services.keys().cloned().collect()
        } else {
            order::with_dependencies(&stack.services, &options.services)
        };
        covered.iter().any(|name| self.secret_keys(name).iter().any(by_tool))
    }

    /// What can be refused before the backend is contacted.
    fn check_request(&self, options: &ApplyOptions) -> Result<()> {
        let stack = self.stack();
        options.services.iter().chain(options.scale.keys()).try_for_each(|name| stack.service(name).map(drop))?;
        options.rotate.iter().try_for_each(|name| self.secret_source(name).map(drop))?;
        self.validate_services(stack, select(stack, options).as_ref(), true)
    }

    pub(super) fn wish<'a>(&'a self, intent: &Intent, options: &'a ApplyOptions) -> Result<Wish<'a>> {
        let in_files = |name: &String| self.stack().services.get(name).map(|service| service.replicas());
        let mut scale = intent.scale.clone();
        scale.extend(
            options.scale.iter().map(|(name, count)| (name.clone(), Scale { count: *count, over: in_files(name) })),
        );
        scale
            .retain(|name, scale| in_files(name).is_none_or(|count| scale.over == Some(count) && scale.count != count));
        let stack = if scale.is_empty() {
            Cow::Borrowed(self.stack())
        } else {
            let Resolved { stack, .. } = self.loaded.resolve(&self.deployment.placements(), &scale)?;
            self.validate_services(&stack, select(&stack, options).as_ref(), false)?;
            Cow::Owned(stack)
        };
        let named = if options.services.is_empty() {
            stack.services.keys().collect::<Vec<_>>()
        } else {
            options.services.iter().collect()
        };
        let forced = named.into_iter().filter(|_| options.force).cloned().collect();
        Ok(Wish { selected: select(&stack, options), stack, scale, forced, rotate: &options.rotate })
    }

    pub(super) async fn pin(
        &self,
        wish: &Wish<'_>,
        secrets: &Secrets,
        previous: Option<&Revision>,
        depth: Depth,
    ) -> Result<Revision> {
        let Wish { stack, forced, rotate, .. } = wish;
        let pinning = Pinning {
            project: self,
            stack,
            secrets,
            previous,
            selected: wish.selected.as_ref(),
            forced,
            rotate,
            depth,
        };
        let revision = pinning.pin().await.map_err(|error| secrets.mask_error(error))?;
        Ok(Revision { scale: wish.scale.clone(), ..revision })
    }

    /// The revision that the files are compared with.
    pub(super) async fn baseline(&self, intent: &Intent) -> Result<Option<Arc<Revision>>> {
        self.deployment.revision(intent.current).await
    }

    /// Two folders with one name are more often two projects than one that moved.
    async fn refuse_a_namesake(&self, change: &Change) -> Result<()> {
        let deployment = &self.deployment;
        if let Some(target) = deployment.moved_target() {
            return Err(Error::usage(format!(
                "the target `{target}` now leads to another place than where it was started"
            ))
            .with_hint("give the new place another name, or run `octoctl down` with the old settings first"));
        }
        let other = deployment
            .recorded()
            .map(|record| record.dir)
            .filter(|dir| *dir != self.loaded.dir && self.source.project.is_none());
        match other {
            Some(dir) if change.observer.now().await?.units().any(|seen| !seen.unit.has_ended()) => {
                let name = deployment.project();
                Err(Error::usage(format!("a stack named {name} already runs from {}", dir.display()))
                    .with_hint(format!("choose another name with -p, or replace that one with `-p {name}`")))
            }
            _ => Ok(()),
        }
    }
}

fn select(stack: &Stack, options: &ApplyOptions) -> Option<BTreeSet<String>> {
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

//! From a project's files to a plan, or to a change.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::change::{Change, REPAIR};
use super::deploy::{Deploy, NONE};
use super::origin::Provenance;
use super::pin::{Depth, Pinning};
use super::plan::{Mode, Planner};
use super::revision::{Revision, text_digest};
use super::secrets::Secrets;
use super::state::Intent;
use super::{Applied, ApplyOptions, Plan, Project, order};
use crate::config::{self, Resolved, Scale};
use crate::model::{Map, Stack};
use crate::{Error, Result};

/// A request, with the counts of replicas that hold for it worked in.
pub(super) struct Wish<'a> {
    pub stack: Cow<'a, Stack>,
    from_variables: Cow<'a, BTreeSet<String>>,
    scale: Map<Scale>,
    /// `None` is all services.
    selected: Option<BTreeSet<String>>,
    forced: BTreeSet<String>,
    rotate: &'a [String],
}

impl Project {
    /// What [`Project::apply`] would do, and why. It writes nothing, here or at the backend.
    pub async fn plan(&self, options: &ApplyOptions) -> Result<Plan> {
        self.deployment.masked(self.look_ahead(options)).await
    }

    async fn look_ahead(&self, options: &ApplyOptions) -> Result<Plan> {
        let deployment = &self.deployment;
        self.check_request(options)?;
        let (intent, secrets, snapshot) =
            futures::try_join!(deployment.intent(), deployment.open_secrets(), deployment.snapshot())?;
        deployment.check_origin_in(&Ok(intent.clone())).await?;
        self.check_rotation(&intent, options).await?;
        let mut wish = self.wish(&intent, options)?;
        let previous = self.baseline(&intent).await?;
        let previous = previous.as_deref();
        let mut revision = self.pin(&wish, &secrets, previous, Depth::Look).await?;
        let provenance = Provenance { intent: &intent, revision: previous, snapshot: &snapshot };
        self.settle_orphans(&mut revision, &mut wish.selected, provenance, options).warn(self);
        let planner = Planner {
            deployment,
            revision: &revision,
            previous,
            snapshot: &snapshot,
            intent: &intent,
            mode: Mode::Start,
            scope: wish.selected.as_ref(),
            restarts: &NONE,
        };
        Ok(planner.explained(options.reveal))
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

    /// The services that [`Project::apply`] would bring up for `options`.
    pub fn covered_by(&self, options: &ApplyOptions) -> BTreeSet<String> {
        select(self.stack(), options).unwrap_or_else(|| self.stack().services.keys().cloned().collect())
    }

    /// As [`Project::apply`], for a control loop: it leaves manual stops alone and reruns no finished job.
    ///
    /// It gives `None`, without trying, if these very inputs were the last to fail.
    pub async fn converge(&self, options: &ApplyOptions) -> Result<Option<Applied>> {
        self.apply_as("reconcile", Mode::Converge, options).await
    }

    pub(super) async fn apply_as(&self, cause: &str, mode: Mode, options: &ApplyOptions) -> Result<Option<Applied>> {
        let options = &self.narrowed_to_rotation(options);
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
        let (intent, secrets) = futures::try_join!(change.load(), self.deployment.open_secrets())?;
        self.check_rotation(&intent, options).await?;
        let secrets = Arc::new(secrets);
        self.refuse_moved_target()?;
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
        let mut wish = self.wish(&intent, options)?;
        let good = deployment.revision(intent.good).await?;
        let baseline = if good.is_some() && intent.good == intent.current {
            good.clone()
        } else {
            deployment.revision(intent.current).await?
        };
        let mut revision = self.pin(&wish, secrets, baseline.as_deref(), Depth::Ensure).await?;
        let snapshot = change.observer.now().await?;
        let provenance = Provenance { intent: &intent, revision: baseline.as_deref(), snapshot: &snapshot };
        let claim = self.settle_orphans(&mut revision, &mut wish.selected, provenance, options);
        let scope = wish.selected.as_ref();
        if mode == Mode::Converge && intent.has_rejected(&revision.fingerprint()) {
            return Ok(None);
        }
        if only_if_needed {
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
        } else {
            claim.warn(self);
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
            claim: Some(claim),
        };
        deploy.run(revision, snapshot).await.map(Some)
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

    /// Only the files can say that replicas may share a volume.
    fn check_scale(&self, name: &str, count: u32) -> Result<()> {
        let Some(service) = self.stack().services.get(name) else { return Ok(()) };
        let mut volumes = service.single_writer_volumes(&self.stack().volumes);
        let shared = volumes.find(|(_, volume)| !volume.octocompose.per_replica);
        match shared.filter(|_| count > 1 && service.replicas() <= 1) {
            Some((key, _)) => {
                Err(Error::usage(format!("{count} replicas of {name} would all write to the volume `{key}`"))
                    .with_hint(
                        format!("run `octoctl scale {name}=1`; or under the volume's `octocompose`, set `access_mode: ReadWriteMany` or \
                     `per_replica: true`"),
                    ))
            }
            None => Ok(()),
        }
    }

    pub(super) fn wish<'a>(&'a self, intent: &Intent, options: &'a ApplyOptions) -> Result<Wish<'a>> {
        let in_files = |name: &String| self.stack().services.get(name).map(|service| service.replicas());
        let mut scale = intent.scale.clone();
        scale.extend(
            options.scale.iter().map(|(name, count)| (name.clone(), Scale { count: *count, over: in_files(name) })),
        );
        scale
            .retain(|name, scale| in_files(name).is_none_or(|count| scale.over == Some(count) && scale.count != count));
        let selected = select(self.stack(), options);
        let mut covered = scale.iter().filter(|(name, _)| selected.as_ref().is_none_or(|it| it.contains(*name)));
        covered.try_for_each(|(name, scale)| self.check_scale(name, scale.count))?;
        let (stack, from_variables) = if scale.is_empty() {
            (Cow::Borrowed(self.stack()), Cow::Borrowed(&self.resolved.from_variables))
        } else {
            let Resolved { stack, from_variables, .. } = self.loaded.resolve(&self.deployment.placements(), &scale)?;
            self.validate_services(&stack, select(&stack, options).as_ref(), false)?;
            (Cow::Owned(stack), Cow::Owned(from_variables))
        };
        let named = if options.services.is_empty() {
            stack.services.keys().collect::<Vec<_>>()
        } else {
            options.services.iter().collect()
        };
        let forced = named.into_iter().filter(|_| options.force).cloned().collect();
        Ok(Wish { selected: select(&stack, options), stack, from_variables, scale, forced, rotate: &options.rotate })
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
        let mut revision = pinning.pin().await?;
        revision
            .from_variables
            .get_or_insert_default()
            .extend(wish.from_variables.iter().map(|text| text_digest(text)));
        Ok(Revision { scale: wish.scale.clone(), origin: Some(self.loaded.origin.clone()), ..revision })
    }

    /// The revision that the files are compared with.
    pub(super) async fn baseline(&self, intent: &Intent) -> Result<Option<Arc<Revision>>> {
        self.deployment.revision(intent.current).await
    }

    fn refuse_moved_target(&self) -> Result<()> {
        let Some(target) = self.deployment.moved_target() else { return Ok(()) };
        Err(Error::usage(format!("the target `{target}` now leads to another place than where it was started"))
            .with_hint("give the new place another name, or run `octoctl down` with the old settings first"))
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

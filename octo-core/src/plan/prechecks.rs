//! What runs before a change is stored: `validate` steps and backups. And what it means when a backup can't.

use std::sync::Arc;

use super::preview::Preview;
use super::report::{Operation, OperationKind};
use super::world::World;
use crate::model::{Map, Moment, Step};
use crate::revision::Revision;
use crate::revision::entry::Entry;
use crate::state::history::Outcome;
use crate::state::receipts::Receipts;
use crate::{Error, Result};

/// Something that can refuse a change before anything is touched.
pub(crate) enum Precheck<'a> {
    Validate { entry: &'a Entry, step: &'a Step },
    BeforeUpgrade { revision: &'a Arc<Revision>, entry: &'a Entry, action: &'a String },
}

impl Precheck<'_> {
    pub fn service(&self) -> &str {
        let (Self::Validate { entry, .. } | Self::BeforeUpgrade { entry, .. }) = self;
        &entry.name
    }

    fn operation(&self, wanted: &Revision) -> Operation {
        let (kind, detail) = match self {
            Self::Validate { step, .. } => (OperationKind::Validate, wanted.describe(step)),
            Self::BeforeUpgrade { action, .. } => (OperationKind::BeforeUpgrade, (*action).clone()),
        };
        Operation { kind, replica: None, detail }
    }
}

/// What runs before the goal is stored, so that its failure changes nothing: `validate` steps, then the old
/// versions' `before-upgrade` actions.
pub(crate) fn due<'a>(preview: &Preview, world: &'a World) -> Vec<Precheck<'a>> {
    if !world.has_prechecks() {
        return vec![];
    }
    let starting = preview.starting(world);
    let steps =
        starting.iter().flat_map(|entry| entry.service.octocompose.validate.iter().map(move |step| (*entry, step)));
    let mut checks: Vec<Precheck> = steps.map(|(entry, step)| Precheck::Validate { entry, step }).collect();
    let backups = backups(preview, world).into_iter().filter(Backup::can_run);
    checks.extend(backups.map(|Backup { revision, entry, action, .. }| Precheck::BeforeUpgrade {
        revision,
        entry,
        action,
    }));
    checks
}

/// A `before-upgrade` action of the version that is being replaced.
struct Backup<'a> {
    revision: &'a Arc<Revision>,
    entry: &'a Entry,
    action: &'a String,
    /// Set if it can't run.
    obstacle: Option<Obstacle>,
}

#[derive(Clone, Copy)]
enum Obstacle {
    /// Only the update brings the action.
    NotDeployed,
    Down,
    /// A failed update has left the version that runs.
    Failed,
}

impl Backup<'_> {
    fn can_run(&self) -> bool {
        self.obstacle.is_none()
    }

    fn complaint(&self) -> Option<Error> {
        let Self { entry: Entry { name, .. }, action, .. } = self;
        Some(Error::failed(match self.obstacle? {
            Obstacle::NotDeployed => {
                format!(
                    "{name} gets its `before-upgrade` action {action} only with this update, so that doesn't run before it"
                )
            }
            Obstacle::Down => format!("{name} doesn't run, so its `before-upgrade` action {action} doesn't either"),
            Obstacle::Failed => {
                format!(
                    "{name} is from an update that failed, so --force leaves out its `before-upgrade` action {action}"
                )
            }
        }))
    }

    fn refusal(&self) -> Option<Error> {
        let remedy = match self.obstacle? {
            Obstacle::NotDeployed => "first apply the action with no other edit to the service",
            Obstacle::Down => {
                "start the old version first, from its files, or with `octoctl restart` if it was only stopped"
            }
            Obstacle::Failed => return None,
        };
        let hint =
            format!("the update has an irreversible step: {remedy}; or go without, with `octoctl start --force`");
        Some(self.complaint()?.with_hint(hint))
    }
}

/// The `before-upgrade` actions that are due.
fn backups<'a>(preview: &Preview, world: &'a World) -> Vec<Backup<'a>> {
    let mut backups = vec![];
    let is_irreversible = preview.is_irreversible(world);
    for new in preview.starting(world) {
        let Some((revision, entry)) = world.good_version(&new.name) else { continue };
        // `down` forgets how often it was replaced by force, and that alone is no upgrade.
        let as_before = || Entry { generation: entry.generation, hashes: entry.hashes.clone(), ..new.clone() };
        if entry.hash(0) == new.hash(0) || (world.proven(&new.name).is_none() && as_before() == **entry) {
            continue;
        }
        let members = || world.snapshot.members(&new.name);
        if members().any(|seen| seen.is_of(new)) {
            continue;
        }
        let mut attempts = migrations_since(world, revision.number, &new.name);
        let paused = members().find(|seen| !seen.is_of(entry) && !seen.unit.has_ended());
        let version = match paused {
            None => attempts.next().is_none().then_some((revision, entry)),
            // Another backup may take the place of the good version's. But a version that was left paused may have
            // served for long, so an irreversible step needs one all the same.
            Some(paused) if is_irreversible && attempts.all(Receipts::is_at_rest) => world.owner(paused),
            Some(_) => None,
        };
        let Some((revision, entry)) = version.filter(|(_, entry)| entry.replicas() > 0) else { continue };
        let is_deployed = entry.actions_on(Moment::BeforeUpgrade).next().is_some();
        let owner: &Entry = if is_deployed { entry } else { new };
        for action in owner.actions_on(Moment::BeforeUpgrade) {
            let is_down = world.snapshot.running(&new.name).is_empty();
            let needs_instance = owner.service.octocompose.actions[action].needs_instance();
            // Force leaves out those of a service that is down or has failed, or one that fails for that very
            // reason would bar its mending.
            let obstacle = match () {
                () if !is_deployed => Some(Obstacle::NotDeployed),
                () if is_down && (needs_instance || world.orders.force) => Some(Obstacle::Down),
                () if paused.is_some() && world.orders.force => Some(Obstacle::Failed),
                () => None,
            };
            backups.push(Backup { revision, entry, action, obstacle });
        }
    }
    backups
}

/// A warning for each `before-upgrade` action that can't run. Before an irreversible step that is an error, as is
/// one that would run in the middle of a migration.
pub(crate) fn missed_backups(preview: &Preview, world: &World) -> Result<Vec<Error>> {
    if !world.has_prechecks() {
        return Ok(vec![]);
    }
    let (runnable, missed): (Vec<_>, Vec<_>) = backups(preview, world).into_iter().partition(Backup::can_run);
    if let Some((backup, step)) = runnable.first().zip(world.snapshot.units().find(|seen| seen.is_running_step())) {
        let migrating = &step.unit.identity.service;
        let message = format!(
            "{} can't be backed up while a step of {migrating} from an earlier command runs",
            backup.entry.name
        );
        let hint = format!("run this again when it has ended, or end it with `octoctl stop --force {migrating}`");
        return Err(Error::failed(message).with_hint(hint));
    }
    // A revision lists the services that it changes only once their actions have run, so this one is being resumed.
    let summary = world.state.goal.revision.and_then(|number| world.state.summary(number));
    let lacks_one = |backup: &&Backup| summary.is_none_or(|summary| !summary.changed.contains(&backup.entry.name));
    let refusal = missed.iter().filter(lacks_one).find_map(Backup::refusal);
    match refusal.filter(|_| !world.orders.force && preview.is_irreversible(world)) {
        Some(refusal) => Err(refusal),
        None => Ok(missed.iter().filter_map(Backup::complaint).collect()),
    }
}

/// The receipts of the migrations and jobs that failed attempts to update `name` after `revision` have begun, and that
/// weren't rolled back.
fn migrations_since<'a>(world: &'a World, revision: u32, name: &String) -> impl Iterator<Item = &'a Receipts> {
    world.state.receipts.values().filter(move |receipts| {
        let begun = receipts.versions.last().filter(|version| version.revision > revision);
        let attempt = begun.and_then(|version| world.state.summary(version.revision));
        attempt.is_some_and(|summary| summary.outcome != Outcome::Good && summary.changed.contains(name))
    })
}

/// `checks` by service, as a plan lists them.
pub(crate) fn operations(checks: &[Precheck<'_>], world: &World) -> Map<Vec<Operation>> {
    let mut operations: Map<Vec<Operation>> = Map::new();
    for check in checks {
        let operation = world.wanted().map(|wanted| check.operation(wanted));
        operations.entry(check.service().to_owned()).or_default().extend(operation);
    }
    operations
}

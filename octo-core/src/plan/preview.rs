//! A plan is the planner itself, run on a world in which every step succeeds at once.

use std::sync::Arc;
use std::time::Duration;

use super::agenda::Agenda;
use super::conclude::{self, Weight};
use super::overlap::gap;
use super::reason::Reason;
use super::report::{Action, Operation, OperationKind, PlannedService};
use super::service::plan;
use super::snapshot::Seen;
use super::step::{Decision, Step};
use super::world::{World, later};
use crate::model::{Map, Moment};
use crate::operator::target::Target;
use crate::operator::{Health, Instance, Role, State, Unit};
use crate::revision::Revision;
use crate::revision::diff::Comparison;
use crate::revision::entry::Entry;
use crate::state::history::Outcome;
use crate::state::receipts::Receipts;
use crate::{Error, Result, Timestamp};

/// What a driver would do.
pub(crate) struct Preview {
    /// Every service that it covers, in the order of starting. Those that are dropped are last.
    pub services: Vec<Foreseen>,
    /// Why it would fail even if every step succeeded.
    pub failure: Option<Error>,
}

pub(crate) struct Foreseen {
    pub name: String,
    pub reason: Option<Reason>,
    pub steps: Vec<Step>,
}

impl Preview {
    pub fn of(world: &World, now: Timestamp) -> Self {
        let mut rehearsal = Rehearsal::new(world, now);
        let mut order: Vec<(bool, Option<usize>, String)> = vec![];
        for name in rehearsal.agenda.all().keys() {
            order.push((world.entry(name).is_none(), rehearsal.agenda.position(name), name.clone()));
        }
        order.sort();
        rehearsal.run();
        let is_fatal = |name: &str| conclude::weigh(&rehearsal.world, &rehearsal.agenda, name) == Weight::Fatal;
        let failure = rehearsal.agenda.failures().find(|(name, _)| is_fatal(name)).map(|(_, it)| it.error.clone());
        if rehearsal.world.change().is_some() && rehearsal.agenda.failures().next().is_none() {
            conclude::commit(&mut rehearsal.world, &rehearsal.agenda);
            rehearsal.agenda.reset(&rehearsal.world);
            rehearsal.run();
        }
        let foreseen = |(_, _, name): (_, _, String)| {
            let (reason, steps) = rehearsal.done.remove(&name).unwrap_or_default();
            Foreseen { name, reason, steps }
        };
        Self { services: order.into_iter().map(foreseen).collect(), failure }
    }

    pub fn has_steps(&self) -> bool {
        self.services.iter().any(|service| !service.steps.is_empty())
    }

    /// The services that are touched, and not only tidied.
    pub fn changed(&self) -> Vec<String> {
        self.services.iter().filter(|it| it.reason.is_some()).map(|it| it.name.clone()).collect()
    }

    /// The services of which something is started.
    pub fn starting<'a>(&self, world: &'a World) -> Vec<&'a Entry> {
        let starts = |it: &&Foreseen| it.reason.is_some() && it.steps.iter().any(Step::starts_something);
        self.services.iter().filter(starts).filter_map(|it| world.entry(&it.name).map(AsRef::as_ref)).collect()
    }

    /// What runs before the goal is stored, so that its failure changes nothing: `validate` steps, then the old
    /// versions' `before-upgrade` actions.
    pub fn checks<'a>(&self, world: &'a World) -> Vec<Precheck<'a>> {
        if !world.has_prechecks() {
            return vec![];
        }
        let starting = self.starting(world);
        let steps =
            starting.iter().flat_map(|entry| entry.service.octocompose.validate.iter().map(move |step| (*entry, step)));
        let mut checks: Vec<Precheck> = steps.map(|(entry, step)| Precheck::Validate { entry, step }).collect();
        let backups = self.backups(world).into_iter().filter(|backup| backup.can_run(world));
        checks.extend(backups.map(|Backup { revision, entry, action, .. }| Precheck::BeforeUpgrade {
            revision,
            entry,
            action,
        }));
        checks
    }

    /// Whether any of its steps is irreversible.
    fn is_irreversible(&self, world: &World) -> bool {
        self.services.iter().any(|Foreseen { name, steps, .. }| {
            let init = world.entry(name).map_or(&[][..], |entry| &entry.service.octocompose.init);
            steps.iter().any(|step| matches!(step, Step::Init { index, .. } if init[*index].irreversible))
        })
    }

    /// The `before-upgrade` actions that are due.
    fn backups<'a>(&self, world: &'a World) -> Vec<Backup<'a>> {
        let mut backups = vec![];
        let is_irreversible = self.is_irreversible(world);
        for new in self.starting(world) {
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
                // served for long, so an irreversible step needs one all the same. Force is for when it is broken.
                Some(paused) if is_irreversible && !world.orders.force && attempts.all(Receipts::is_at_rest) => {
                    world.owner(paused)
                }
                Some(_) => None,
            };
            let Some((revision, entry)) = version.filter(|(_, entry)| entry.replicas() > 0) else { continue };
            let is_deployed = entry.actions_on(Moment::BeforeUpgrade).next().is_some();
            let actions = if is_deployed { &**entry } else { new }.actions_on(Moment::BeforeUpgrade);
            backups.extend(actions.map(|action| Backup { revision, entry, action, is_deployed }));
        }
        backups
    }

    /// A warning for each `before-upgrade` action that can't run. Before an irreversible step that is an error, as is
    /// one that would run in the middle of a migration.
    pub fn missed_backups(&self, world: &World) -> Result<Vec<Error>> {
        if !world.has_prechecks() {
            return Ok(vec![]);
        }
        let (runnable, missed): (Vec<_>, Vec<_>) = self.backups(world).into_iter().partition(|it| it.can_run(world));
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
        match missed.iter().find(lacks_one).filter(|_| !world.orders.force && self.is_irreversible(world)) {
            Some(backup) => Err(backup.refusal()),
            None => Ok(missed.iter().map(Backup::complaint).collect()),
        }
    }

    /// The preview for people and programs, with what differs from `baseline`.
    pub fn explain(&self, world: &World, baseline: Option<&Revision>, reveal: bool) -> Vec<PlannedService> {
        let Some(revision) = world.wanted() else { return vec![] };
        let mut operations: Map<Vec<Operation>> = Map::new();
        for check in self.checks(world) {
            operations.entry(check.service().to_owned()).or_default().push(check.operation(revision));
        }
        let explain = |Foreseen { name, reason, steps }: &Foreseen| {
            let entry = revision.entries.get(name);
            let action =
                reason.as_ref().map_or(Action::Keep, |it| it.action(entry.is_some_and(|entry| entry.is_job())));
            let mut planned =
                PlannedService { name: name.clone(), action, reason: reason.clone(), ..Default::default() };
            planned.cause = reason.as_ref().map_or_else(|| why_kept(world, name), Reason::to_string);
            if *reason == Some(Reason::Moved) && entry.is_some_and(|entry| !entry.volumes.is_empty()) {
                planned.cause += ", and its data stays behind";
            }
            planned.operations = operations.remove(name).unwrap_or_default();
            planned.operations.extend(steps.iter().filter_map(|step| step.operation(revision, name)));
            let first = planned.operations.iter().filter(|operation| runs_first(operation.kind));
            planned.steps = first.map(|operation| format!("{} {}", operation.kind, operation.detail)).collect();
            if let Some(old) = baseline.filter(|_| !matches!(action, Action::Keep | Action::Remove)) {
                planned.diff = Comparison { old, new: revision, reveal }.service(name);
            }
            if action == Action::Replace && world.snapshot.has_live_member(name) {
                planned.gap = entry.and_then(|entry| gap(world, entry, world.targets.get(entry.target())?));
            }
            (entry.is_some() || reason.is_some()).then_some(planned)
        };
        self.services.iter().filter_map(explain).collect()
    }
}

/// A `before-upgrade` action of the version that is being replaced.
struct Backup<'a> {
    revision: &'a Arc<Revision>,
    entry: &'a Entry,
    action: &'a String,
    /// Unset if only the update brings the action, so that the old version can't run it.
    is_deployed: bool,
}

impl Backup<'_> {
    /// Force leaves out those of a service that is down, or one that fails for that very reason would bar its mending.
    fn can_run(&self, world: &World) -> bool {
        let needs_instance = || self.entry.service.octocompose.actions[self.action].needs_instance();
        let is_running = !world.snapshot.running(&self.entry.name).is_empty();
        self.is_deployed && (is_running || !(needs_instance() || world.orders.force))
    }

    /// Why it can't run.
    fn complaint(&self) -> Error {
        let Self { entry: Entry { name, .. }, action, .. } = self;
        Error::failed(if self.is_deployed {
            format!("{name} doesn't run, so its `before-upgrade` action {action} doesn't either")
        } else {
            format!(
                "{name} gets its `before-upgrade` action {action} only with this update, so that doesn't run before it"
            )
        })
    }

    fn refusal(&self) -> Error {
        let remedy = if self.is_deployed {
            "start the old version first, from its files, or with `octoctl restart` if it was only stopped"
        } else {
            "first apply the action with no other edit to the service"
        };
        let hint =
            format!("the update has an irreversible step: {remedy}; or go without, with `octoctl start --force`");
        self.complaint().with_hint(hint)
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

fn runs_first(kind: OperationKind) -> bool {
    use OperationKind::{BeforeUpgrade, Init, Join, Rotate, Validate};
    matches!(kind, Validate | BeforeUpgrade | Rotate | Join | Init)
}

fn why_kept(world: &World, name: &str) -> String {
    let Some(entry) = world.entry(name) else { return String::new() };
    match world.state.goal.exposure_of(entry) {
        _ if world.state.goal.is_stopped(name) => "it was stopped by hand".to_owned(),
        Some(exposure) => exposure.to_owned(),
        None => entry.pending.join("; "),
    }
}

/// Something that can refuse a change before anything is touched.
pub(crate) enum Precheck<'a> {
    Validate { entry: &'a Entry, step: &'a crate::model::Step },
    BeforeUpgrade { revision: &'a Arc<Revision>, entry: &'a Entry, action: &'a String },
}

impl Precheck<'_> {
    pub fn service(&self) -> &str {
        let (Self::Validate { entry, .. } | Self::BeforeUpgrade { entry, .. }) = self;
        &entry.name
    }

    pub fn operation(&self, wanted: &Revision) -> Operation {
        let (kind, detail) = match self {
            Self::Validate { step, .. } => (OperationKind::Validate, wanted.describe(step)),
            Self::BeforeUpgrade { action, .. } => (OperationKind::BeforeUpgrade, (*action).clone()),
        };
        Operation { kind, replica: None, detail }
    }
}

/// A driver whose backend is its own snapshot.
struct Rehearsal {
    world: World,
    agenda: Agenda,
    now: Timestamp,
    /// When the last instance started. It is later than any that a backend has told, whatever that one's clock says.
    started: Timestamp,
    done: Map<(Option<Reason>, Vec<Step>)>,
}

impl Rehearsal {
    fn new(world: &World, now: Timestamp) -> Self {
        let mut world = world.clone();
        let World { snapshot, state, revisions, targets, .. } = &mut world;
        let starts = snapshot.units().flat_map(|seen| &seen.unit.instances).filter_map(|instance| instance.started);
        let started = starts.max().unwrap_or(now);
        let wanted = state.goal.revision.and_then(|number| revisions.get(&number));
        for (name, units) in &mut snapshot.services {
            let entry = wanted.and_then(|revision| revision.entries.get(name));
            for seen in units.iter_mut().filter(|seen| !seen.unit.has_ended()) {
                let stays = entry.is_some_and(|it| seen.is_of(it))
                    && !state.goal.service(name).restarts.contains_key(seen.name());
                let is_workload = targets.get(&seen.target).is_some_and(Target::has_workloads);
                if stays || seen.unit.identity.role == Role::Step {
                    come_good(seen, is_workload);
                }
            }
        }
        Self { agenda: Agenda::new(&world), world, now, started, done: Map::new() }
    }

    fn run(&mut self) {
        loop {
            while let Some(name) = self.agenda.next() {
                let decision = plan(&self.world, &self.agenda, &name, self.now);
                self.agenda.accept(&mut self.world, &name, &decision);
                for probe in &decision.probes {
                    self.agenda.probed(probe, Ok(()), self.now);
                }
                if !decision.steps.is_empty() {
                    self.play(&name, decision);
                }
            }
            match self.agenda.next_timer() {
                Some(time) if !self.agenda.is_at_rest() => self.now = time.max(self.now),
                _ => return,
            }
            self.agenda.wake(self.now);
        }
    }

    fn play(&mut self, name: &str, decision: Decision) {
        for step in &decision.steps {
            let _ = self.world.begin(name, step, self.now);
            self.take_effect(name, step);
            self.agenda.finish(&mut self.world, name, step, Ok(()), self.now);
        }
        let (reason, steps) = self.done.entry(name.to_owned()).or_default();
        *reason = reason.take().or(decision.progress.reason);
        steps.extend(decision.steps);
    }

    fn take_effect(&mut self, name: &str, step: &Step) {
        let target = self.world.entry(name).map(|entry| entry.target().to_owned()).unwrap_or_default();
        let is_workload = |target: &str| self.world.targets.get(target).is_some_and(Target::has_workloads);
        let (gone, new) = match step {
            Step::Start(start) => {
                self.started = later(self.started, Duration::from_nanos(1));
                let instance = |index| Instance {
                    started: Some(self.started),
                    ..Instance::new(format!("{index}"), State::Running)
                };
                let mut seen =
                    Seen::new(&target, Unit::new(start.identity.clone(), (0..start.instances).map(instance)));
                seen.unit.desired = is_workload(&target).then_some(start.instances);
                come_good(&mut seen, is_workload(&target));
                (seen.key(), Some(seen))
            }
            Step::Stop(seen) => {
                let mut stopped = seen.clone();
                stopped.unit.stopped = is_workload(&seen.target);
                stopped.unit.instances.iter_mut().for_each(|instance| instance.state = State::Stopped);
                (seen.key(), Some(stopped))
            }
            Step::Remove(seen) | Step::Init { leftover: Some(seen), .. } => (seen.key(), None),
            _ => return,
        };
        let snapshot = &mut self.world.snapshot;
        snapshot.services.entry(name.to_owned()).or_default().retain(|seen| seen.key() != gone);
        new.into_iter().for_each(|seen| snapshot.add(seen));
    }
}

/// Lets a live unit get to where it is going.
fn come_good(seen: &mut Seen, is_workload: bool) {
    let unit = &mut seen.unit;
    let ends = unit.identity.role.ends();
    unit.rolling = false;
    unit.problem = None;
    unit.instances.retain(|instance| !instance.outdated);
    if let Some(desired) = unit.desired.filter(|_| is_workload) {
        unit.instances.resize_with(desired as usize, || Instance::new("", State::Running));
    }
    // A replica that was never started stays so until someone starts it.
    for instance in unit.instances.iter_mut().filter(|instance| is_workload || instance.state != State::Pending) {
        instance.state = if ends { State::Completed } else { State::Running };
        instance.health = Health::Healthy;
        instance.stuck = false;
    }
    seen.health = Health::Healthy;
    seen.exposure = None;
}

//! A plan is the planner itself, run on a world in which every step succeeds at once.

use std::time::Duration;

use super::agenda::Agenda;
use super::conclude::{self, Weight};
use super::gap::gap;
use super::reason::Reason;
use super::report::{Action, Operation, OperationKind, PlannedService};
use super::service::plan;
use super::snapshot::Seen;
use super::step::{Decision, Step};
use super::world::{World, later};
use crate::model::Map;
use crate::operator::target::Target;
use crate::operator::{Health, Instance, Role, State, Unit};
use crate::revision::Revision;
use crate::revision::diff::Comparison;
use crate::revision::entry::Entry;
use crate::state::goal::Run;
use crate::{Error, Timestamp};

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

    /// Whether any of its steps is irreversible.
    pub(super) fn is_irreversible(&self, world: &World) -> bool {
        self.services.iter().any(|Foreseen { name, steps, .. }| {
            let init = world.entry(name).map_or(&[][..], |entry| &entry.service.octocompose.init);
            steps.iter().any(|step| matches!(step, Step::Init { index, .. } if init[*index].irreversible))
        })
    }

    /// The preview for people and programs, with what differs from `baseline`. `operations` come before its own.
    pub fn explain(
        &self,
        world: &World,
        mut operations: Map<Vec<Operation>>,
        baseline: Option<&Revision>,
        reveal: bool,
    ) -> Vec<PlannedService> {
        let Some(revision) = world.wanted() else { return vec![] };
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
                let is_resumed = seen.unit.foreign && state.goal.service(name).run == Run::HandedBack;
                if stays || is_resumed || seen.unit.identity.role == Role::Step {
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
            Step::Create(identity) => {
                let seen = Seen::new(&target, Unit::new(identity.clone(), [Instance::new("0", State::Pending)]));
                (seen.key(), Some(seen))
            }
            Step::Resume(seen) => {
                let mut resumed = seen.clone();
                let state = if self.agenda.node(name).must_complete { State::Completed } else { State::Running };
                resumed.unit.instances = vec![Instance::new("0", state)];
                (seen.key(), Some(resumed))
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

//! Compares a revision with what is observed. Nothing here has an effect.

use std::collections::BTreeSet;

use super::deployment::Target;
use super::diff::Comparison;
use super::observer::{Seen, Snapshot};
use super::revision::{Entry, Revision};
use super::state::Intent;
use super::{Action, Deployment, Plan, PlannedService, order, pin};
use crate::model::{DeployMode, JobPolicy, Map, Moment, Restart, Step, UpdateOrder, Volume, WorkloadKind};
use crate::operator::{State, Unit};

/// Who asks for a change, which decides what it leaves alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// A person: everything runs afterwards.
    Start,
    /// A control loop with new input: manual stops, and what ended by its own policy, stay.
    Converge,
    /// A control loop with no new input: as `Converge`, and no step or job runs.
    Repair,
    /// After a reboot, or back to an earlier revision: manual stops stay, and no `init` step or job runs.
    Restore,
}

impl Mode {
    pub fn runs_steps(self) -> bool {
        matches!(self, Self::Start | Self::Converge)
    }

    /// Going back to an earlier secret must tell the provider too, or the consumer is locked out.
    pub fn runs_joins(self) -> bool {
        self != Self::Repair
    }
}

/// All that a plan depends on.
pub(super) struct Planner<'a> {
    pub deployment: &'a Deployment,
    pub revision: &'a Revision,
    /// The last good revision.
    pub previous: Option<&'a Revision>,
    pub snapshot: &'a Snapshot,
    pub intent: &'a Intent,
    pub mode: Mode,
    /// `None` is every service, and those to remove.
    pub scope: Option<&'a BTreeSet<String>>,
    /// Restarted even if nothing differs.
    pub restarts: &'a BTreeSet<String>,
}

/// A plan, with what only the rollout needs.
#[derive(Default)]
pub(super) struct Course {
    pub plan: Plan,
    /// The services whose `init` steps are due.
    pub initialises: BTreeSet<String>,
    /// For a service that an `init` step stops, the services whose steps it waits for.
    pub held: Map<Vec<String>>,
}

impl Entry {
    /// Whether `seen` is one of its wanted units, in this version.
    pub fn is_current(&self, seen: &Seen) -> bool {
        let identity = &seen.unit.identity;
        seen.target == self.target()
            && !seen.unit.foreign
            && identity.hash == self.hash(identity.replica)
            && identity.replica < self.replicas().max(1)
    }

    /// Why a new replica can't run beside the `olds` that it replaces, if it can't.
    pub fn overlap_obstacle<'a>(&self, target: &Target, olds: impl IntoIterator<Item = &'a Seen>) -> Option<String> {
        let service = &self.service;
        let is_one_replicas = |volume: &Volume| self.replicas() == 1 || volume.octocompose.per_replica;
        if let Some((key, _)) = self.single_writer_volumes().find(|(_, volume)| is_one_replicas(volume)) {
            return Some(format!("only one version at a time may write to the volume `{key}`"));
        }
        if let Some(path) = olds.into_iter().find_map(|old| old.unit.anonymous_volumes.first()) {
            return Some(format!("only one version at a time may write to the volume at {path}"));
        }
        if let Some(lender) = service.volumes_from.iter().find(|from| !from.ends_with(":ro") && self.replicas() == 1) {
            return Some(format!("only one version at a time may write to the volumes from {lender}"));
        }
        if target.has_workloads() {
            return None;
        }
        let fronted = target.placement.front_ports(service);
        let unfronted = |(port, protocol): &(u16, crate::model::Protocol)| {
            *protocol != Default::default() || !fronted.iter().any(|front| front.target == *port)
        };
        let fixed = service
            .ports
            .iter()
            .filter(|port| port.fixed().is_some())
            .map(|port| (port.target, port.protocol.unwrap_or_default()));
        let held: Vec<_> = if target.placement.layout.is_host() { service.container_ports() } else { fixed.collect() };
        if let Some((port, _)) = held.into_iter().find(unfronted) {
            let hint = if target.placement.capabilities.front && fronted.is_empty() {
                "; `order: start-first` avoids that"
            } else {
                ""
            };
            return Some(format!("only one version at a time can hold its port {port}{hint}"));
        }
        let addressed = service
            .networks
            .values()
            .flatten()
            .any(|network| network.ipv4_address.is_some() || network.ipv6_address.is_some());
        addressed.then(|| "only one version at a time can have its address".to_owned())
    }

    /// Whether the backend decides how many instances there are.
    pub fn is_on_every_node(&self, target: &Target) -> bool {
        target.has_workloads()
            && (self.service.deploy.mode == Some(DeployMode::Global)
                || self.service.octocompose.kubernetes.kind == Some(WorkloadKind::DaemonSet))
    }

    /// The `joined` steps that haven't run as they are now, each list with its key in the intent and its provider.
    pub fn due_joins<'a>(&'a self, intent: &Intent) -> Vec<(String, &'a str, &'a [Step])> {
        let join = |(requirement, steps): (&String, &'a Vec<Step>)| {
            let provider = self.service.octocompose.requires.get(requirement)?.from.as_deref()?;
            let key = format!("{}/{requirement}", self.name);
            (intent.joined.get(&key) != Some(&self.join_hash(provider, steps))).then_some((
                key,
                provider,
                steps.as_slice(),
            ))
        };
        self.joined.iter().filter_map(join).collect()
    }

    pub fn join_hash(&self, provider: &str, steps: &[Step]) -> String {
        let secrets: Vec<_> = pin::keys_in(&steps).iter().map(|key| self.secrets.get(key)).collect();
        pin::digest(&(provider, steps, secrets))
    }

    pub fn actions_on(&self, moment: Moment) -> impl Iterator<Item = &String> {
        self.service
            .octocompose
            .actions
            .iter()
            .filter(move |(_, action)| action.on.contains(&moment))
            .map(|(name, _)| name)
    }
}

impl Planner<'_> {
    /// The plan for a person, with what differs from the previous revision.
    pub fn explained(&self, reveal: bool) -> Plan {
        let mut plan = self.course().plan;
        if let Some(old) = self.previous {
            Comparison { old, new: self.revision, reveal }.explain(&mut plan);
        }
        plan
    }

    pub fn course(&self) -> Course {
        // Files say nothing about orphans, or the services of a profile that isn't active.
        let inactive: BTreeSet<&str> = self.revision.stack.inactive.iter().map(String::as_str).collect();
        let is_unnamed = |name: &str| self.mode.runs_steps() && inactive.contains(name);
        let covered = |name: &str| self.scope.is_none_or(|scope| scope.contains(name)) && !is_unnamed(name);
        let mut course = Course::default();
        let mut actions: Map<Action> = Map::new();
        for name in order::start_order(self.revision.entries.iter().map(|(name, entry)| (name, &entry.service))) {
            let entry = &self.revision.entries[name];
            let Some(target) = self.deployment.0.targets.get(entry.target()).filter(|_| covered(name)) else {
                continue;
            };
            let mut planned = self.service(entry, target, &actions);
            if self.init_is_due(entry, planned.action) {
                let done = self
                    .intent
                    .initialised
                    .get(name)
                    .filter(|init| init.hash == entry.hash(0))
                    .map_or(0, |init| init.done);
                planned.steps.extend(
                    entry.service.octocompose.init.iter().skip(done).map(|step| describe_init(self.revision, step)),
                );
                course.initialises.insert(name.to_owned());
            }
            actions.insert(name.to_owned(), planned.action);
            course.plan.services.push(planned);
        }
        self.hold_stopped(&mut course);
        for name in
            self.snapshot.services.keys().filter(|name| covered(name) && !self.revision.entries.contains_key(*name))
        {
            let is_evicted = self.revision.undeclared.evicted.contains(name);
            // An older revision doesn't know of the orphans that have been found since.
            let is_orphan = self.mode == Mode::Repair && self.intent.orphans.contains_key(name);
            if !inactive.contains(name.as_str())
                && !is_orphan
                && self.snapshot.members(name).any(|seen| is_evicted || !seen.unit.foreign)
            {
                let (name, cause) = (name.clone(), "it is not in the stack".to_owned());
                course.plan.services.push(PlannedService {
                    name,
                    action: Action::Remove,
                    cause,
                    ..PlannedService::default()
                });
            }
        }
        (course.plan.project, course.plan.destination) =
            (self.deployment.project().to_owned(), self.deployment.destination().to_owned());
        course
    }

    fn before(&self, entry: &Entry) -> Option<&Entry> {
        self.previous?.entries.get(&entry.name).map(AsRef::as_ref)
    }

    fn service(&self, entry: &Entry, target: &Target, earlier: &Map<Action>) -> PlannedService {
        let (mut action, mut cause) = self.decide(entry, target);
        let runs = self.snapshot.members(&entry.name).any(|seen| !seen.unit.has_ended());
        if self.restarts.contains(&entry.name) && entry.replicas() > 0 && matches!(action, Action::Keep | Action::Start)
        {
            (action, cause) = (if entry.is_job() { Action::Run } else { Action::Restart }, "asked for".to_owned());
        }
        let follows = |name: &&String| {
            entry.service.depends_on[*name].restart
                && matches!(earlier.get(*name), Some(Action::Replace | Action::Restart))
        };
        if let Some(dependency) =
            entry.service.depends_on.keys().find(follows).filter(|_| action == Action::Keep && runs && !entry.is_job())
        {
            (action, cause) = (Action::Restart, format!("it follows {dependency}"));
        }
        let mut planned = PlannedService { name: entry.name.clone(), action, cause, ..PlannedService::default() };
        if action == Action::Keep {
            return planned;
        }
        if action == Action::Replace && runs {
            planned.gap = self.gap(entry, target);
        }
        if self.mode.runs_steps() {
            let old = self
                .before(entry)
                .filter(|before| action == Action::Replace && runs && before.hash(0) != entry.hash(0));
            planned.steps.extend(
                old.into_iter()
                    .flat_map(|old| old.actions_on(Moment::BeforeUpgrade))
                    .map(|name| format!("action {name}")),
            );
        }
        if self.mode.runs_joins() {
            for (_, provider, steps) in entry.due_joins(self.intent) {
                planned
                    .steps
                    .extend(steps.iter().map(|step| format!("join {provider}: {}", self.revision.describe(step))));
            }
        }
        planned
    }

    fn decide(&self, entry: &Entry, target: &Target) -> (Action, String) {
        let keep = |cause: &str| (Action::Keep, cause.to_owned());
        let members: Vec<&Seen> = self.snapshot.members(&entry.name).collect();
        let (current, others): (Vec<&Seen>, Vec<&Seen>) = members.iter().partition(|seen| entry.is_current(seen));
        let wanted = entry.replicas();
        if self.mode != Mode::Start && self.intent.stopped.contains(&entry.name) && !self.restarts.contains(&entry.name)
        {
            return keep("it was stopped by hand");
        }
        if let Some(reason) = self.intent.exposure_of(entry).filter(|_| self.mode != Mode::Start) {
            return keep(reason);
        }
        if entry.is_job() && !self.mode.runs_steps() && !self.restarts.contains(&entry.name) {
            return keep("");
        }
        if wanted == 0 {
            return if members.is_empty() { keep("") } else { (Action::Remove, "it has no replicas".to_owned()) };
        }
        let verb = |action| if entry.is_job() { Action::Run } else { action };
        let is_missing = |replica: u32| !current.iter().any(|seen| seen.unit.identity.replica == replica);
        let outdated = others.iter().find(|seen| {
            seen.unit.identity.replica < wanted && (!seen.unit.has_ended() || is_missing(seen.unit.identity.replica))
        });
        if let Some(old) = outdated {
            return (verb(Action::Replace), self.why_replaced(entry, old));
        }
        if current.is_empty() {
            return (
                verb(Action::Create),
                if self.before(entry).is_some() { "it is missing" } else { "it is new" }.to_owned(),
            );
        }
        if let Some(drift) = current.iter().find_map(|seen| seen.unit.drift.clone()).filter(|_| !entry.is_job()) {
            return (Action::Replace, drift);
        }
        let count = match current[0].unit.desired {
            _ if entry.is_on_every_node(target)
                || (target.has_workloads() && (entry.is_job() || current[0].unit.stopped)) =>
            {
                wanted
            }
            _ if target.placement.capabilities.sidecars && entry.service.network_owner().is_some() => wanted,
            Some(desired) if target.has_workloads() => desired,
            _ => {
                (current.len()
                    + others
                        .iter()
                        .filter(|seen| seen.unit.identity.replica >= wanted && !seen.unit.has_ended())
                        .count()) as u32
            }
        };
        if count != wanted || (!target.has_workloads() && current.len() as u32 != wanted) {
            return (verb(Action::Scale), format!("from {count} to {wanted} replicas"));
        }
        // A workload's instances are the backend's to start. A replica's `apply` was cut short.
        let mut instances = current.iter().flat_map(|seen| &seen.unit.instances);
        if !target.has_workloads() && instances.any(|instance| instance.state == State::Pending) {
            return (verb(Action::Start), "it was created, but never started".to_owned());
        }
        match current
            .iter()
            .filter(|seen| seen.unit.has_ended())
            .find_map(|seen| self.why_started_again(entry, &seen.unit))
        {
            Some(cause) => (verb(Action::Start), cause.to_owned()),
            None if entry.pending.is_empty() => keep(""),
            None => keep(&entry.pending.join("; ")),
        }
    }

    fn why_replaced(&self, entry: &Entry, old: &Seen) -> String {
        match self.before(entry) {
            _ if old.unit.foreign => "another tool started it".to_owned(),
            _ if old.target != entry.target() => "it moves to another target".to_owned(),
            _ if !entry.pending.is_empty() => entry.pending.join("; "),
            Some(before) if before.generation != entry.generation => "asked for".to_owned(),
            Some(before) if before.hashes != entry.hashes => "it changed".to_owned(),
            _ => "another version of it runs".to_owned(),
        }
    }

    fn why_started_again(&self, entry: &Entry, unit: &Unit) -> Option<&'static str> {
        let ended_as = |state| unit.instances.iter().any(|instance| instance.state == state);
        if entry.is_job() {
            let always = self.mode == Mode::Start && entry.service.octocompose.job == Some(JobPolicy::Always);
            return if ended_as(State::Completed) {
                always.then_some("it runs at every start")
            } else {
                Some("it didn't complete")
            };
        }
        if unit.stopped || ended_as(State::Stopped) {
            return Some("it is stopped");
        }
        let killed = unit
            .instances
            .iter()
            .any(|instance| instance.state == State::Failed && instance.exit_code.is_none_or(|status| status > 128));
        let should_run = matches!(entry.service.restart_policy(), Restart::Always | Restart::UnlessStopped);
        let destroyed = killed && entry.service.restart_policy() == Restart::No;
        (matches!(self.mode, Mode::Start | Mode::Restore) || should_run || destroyed).then_some(if killed {
            "it was killed"
        } else {
            "it has ended"
        })
    }

    fn gap(&self, entry: &Entry, target: &Target) -> Option<String> {
        let (config, replicas) = (entry.service.update_config(), entry.replicas());
        let all_at_once = config.parallelism.is_some_and(|count| count == 0 || count >= replicas) || replicas == 1;
        let starts_first = config.order.map_or(target.has_workloads(), |order| order == UpdateOrder::StartFirst);
        let had_front = self.before(entry).is_none_or(|before| {
            target.placement.front_ports(&before.service).is_empty()
                == target.placement.front_ports(&entry.service).is_empty()
        });
        match entry.overlap_obstacle(target, self.snapshot.members(&entry.name)) {
            Some(obstacle) if all_at_once => Some(obstacle),
            _ if !had_front => Some("its port passes between the service and the front".to_owned()),
            None if all_at_once && !starts_first && !entry.service.container_ports().is_empty() => {
                Some("the old version stops first; `order: start-first` avoids that".to_owned())
            }
            _ => None,
        }
    }

    fn init_is_due(&self, entry: &Entry, action: Action) -> bool {
        let steps = entry.service.octocompose.init.len();
        let known = self.intent.initialised.get(&entry.name).filter(|init| init.hash == entry.hash(0));
        let unchanged =
            self.before(entry).is_some_and(|before| before.hash(0) == entry.hash(0) && before.replicas() > 0)
                && !self.intent.removed.contains(&entry.name);
        let starts = !matches!(action, Action::Keep | Action::Remove);
        self.mode.runs_steps() && steps > 0 && starts && known.map_or(!unchanged, |init| init.done < steps)
    }

    /// Makes each service that a due step stops wait for that step, unless the step's own service waits for it.
    fn hold_stopped(&self, course: &mut Course) {
        for migrating in &course.initialises {
            for stopped in self.revision.entries[migrating].service.octocompose.init.iter().flat_map(|step| &step.stops)
            {
                let awaited = |name: &str| {
                    let dependencies =
                        self.revision.entries.get(name).into_iter().flat_map(|entry| entry.service.depends_on.keys());
                    dependencies.chain(course.held.get(name).into_iter().flatten()).cloned().collect::<Vec<_>>()
                };
                let planned = course.plan.services.iter_mut().find(|planned| planned.name == *stopped);
                let Some(planned) = planned.filter(|_| !order::closure([migrating.clone()], awaited).contains(stopped))
                else {
                    continue;
                };
                if planned.action == Action::Keep && self.snapshot.members(stopped).any(|seen| !seen.unit.has_ended()) {
                    (planned.action, planned.cause) =
                        (Action::Start, format!("it stays down while {migrating} is initialised"));
                }
                course.held.entry(stopped.clone()).or_default().push(migrating.clone());
            }
        }
    }
}

fn describe_init(revision: &Revision, step: &Step) -> String {
    let stops = (!step.stops.is_empty()).then(|| format!(" (stops {})", step.stops.join(", ")));
    format!(
        "init {}{}{}",
        revision.describe(step),
        stops.unwrap_or_default(),
        if step.irreversible { " (irreversible)" } else { "" }
    )
}

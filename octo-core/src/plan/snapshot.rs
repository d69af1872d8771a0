//! What was seen at the backends.

use crate::model::Map;
use crate::operator::target::Target;
use crate::operator::{Health, Identity, Instance, InstanceRef, Role, State, Unit};
use crate::revision::entry::Entry;
use crate::{Error, Result};

/// A unit, and the target that it is on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Seen {
    pub target: String,
    pub unit: Unit,
    /// The worst that its running instances' checks say, wherever they run.
    pub health: Health,
    /// Set while it listens more widely than its file allows.
    pub exposure: Option<Error>,
}

impl Seen {
    pub fn new(target: &str, unit: Unit) -> Self {
        Self { target: target.to_owned(), unit, health: Health::None, exposure: None }
    }

    pub fn name(&self) -> &String {
        &self.unit.identity.name
    }

    /// Tells it from a namesake on another target.
    pub fn key(&self) -> (String, String) {
        (self.target.clone(), self.name().clone())
    }

    pub fn has_instance(&self, state: State) -> bool {
        self.unit.instances.iter().any(|instance| instance.state == state)
    }

    /// The one instance of a replica.
    pub fn instance(&self) -> Option<InstanceRef> {
        self.unit.instances.first().map(|instance| self.unit.refer_to(instance))
    }

    /// Whether it runs, or a stop that was cut short has left instances of it.
    pub fn has_processes(&self) -> bool {
        !self.unit.has_ended() || self.unit.instances.iter().any(|instance| !instance.state.has_ended())
    }

    /// Whether it is a replica that exists, and has never been started.
    pub fn is_only_created(&self) -> bool {
        self.unit.desired.is_none() && self.has_instance(State::Pending)
    }

    /// Whether it is a workload in which instances of an earlier version still run.
    pub fn has_outdated(&self) -> bool {
        self.unit.instances.iter().any(|instance| instance.outdated && !instance.state.has_ended())
    }

    /// Whether it was told to end, or ended with its host.
    pub fn was_stopped(&self) -> bool {
        self.unit.stopped || self.has_instance(State::Stopped)
    }

    /// Whether it is a step that is still at work.
    pub fn is_running_step(&self) -> bool {
        let works = |instance: &Instance| {
            matches!(instance.state, State::Starting | State::Running | State::Stopping) && !instance.stuck
        };
        self.unit.identity.role == Role::Step && self.unit.instances.iter().any(works)
    }

    /// If it is the schedule of one of `entry`'s actions, and its last run has failed: the words for that.
    pub fn failed_run(&self, entry: &Entry, target: &Target) -> Option<String> {
        let problem = self.unit.problem.as_ref().filter(|_| self.unit.identity.role == Role::Schedule)?;
        let (action, _) = entry.backend_schedules(target).into_iter().find(|(_, unit)| unit.name == *self.name())?;
        Some(format!("the scheduled action {action} of {} failed: {problem}", entry.name))
    }

    /// The ports of its host that it holds itself.
    pub fn held_ports(&self) -> impl Iterator<Item = u16> {
        let published = self.unit.instances.iter().flat_map(|instance| &instance.ports).map(|it| it.port);
        self.unit.identity.listen.values().copied().chain(published).filter(|_| !self.unit.has_ended())
    }

    /// Whether it is one of `entry`'s wanted units, in that version.
    pub fn is_of(&self, entry: &Entry) -> bool {
        entry.wants(&self.target, &self.unit)
    }
}

/// The units of all targets, by service, in the order of their replicas.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub services: Map<Vec<Seen>>,
    /// The targets that didn't answer. Their units are missing from `services`, which doesn't mean that there are none.
    pub lost: Map<Error>,
}

impl Snapshot {
    /// Every unit of `service`, one-offs included.
    pub fn all_of(&self, service: &str) -> &[Seen] {
        self.services.get(service).map_or(&[], Vec::as_slice)
    }

    /// The units that are replicas or the workload of `service`, of any version.
    pub fn members(&self, service: &str) -> impl Iterator<Item = &Seen> {
        self.all_of(service).iter().filter(|seen| seen.unit.identity.role.is_member())
    }

    pub fn has_members(&self, service: &str) -> bool {
        self.members(service).next().is_some()
    }

    /// Whether `service` has a member that no other tool started.
    pub fn has_own_member(&self, service: &str) -> bool {
        self.members(service).any(|seen| !seen.unit.foreign)
    }

    pub fn find(&self, target: &str, unit: &Identity) -> Option<&Unit> {
        let same = |seen: &&Seen| seen.target == target && seen.unit.identity.name == unit.name;
        self.all_of(&unit.service).iter().find(same).map(|seen| &seen.unit)
    }

    pub fn units(&self) -> impl Iterator<Item = &Seen> {
        self.services.values().flatten()
    }

    /// The running instances of `service` with their targets, those that are being replaced last.
    pub fn running(&self, service: &str) -> Vec<(&str, InstanceRef)> {
        let instances =
            self.members(service).flat_map(|seen| seen.unit.instances.iter().map(move |instance| (seen, instance)));
        let mut running: Vec<_> = instances.filter(|(_, instance)| instance.state == State::Running).collect();
        running.sort_by_key(|(_, instance)| instance.outdated);
        running.into_iter().map(|(seen, instance)| (seen.target.as_str(), seen.unit.refer_to(instance))).collect()
    }

    pub fn add(&mut self, seen: Seen) {
        let units = self.services.entry(seen.unit.identity.service.clone()).or_default();
        let place = units.partition_point(|other| other.unit.identity.replica <= seen.unit.identity.replica);
        units.insert(place, seen);
    }

    pub fn has_live_member(&self, service: &str) -> bool {
        self.members(service).any(|seen| !seen.unit.has_ended())
    }

    /// Fails unless every target has answered.
    pub fn require_all(&self) -> Result<()> {
        Error::all(self.lost.values().cloned())
    }

    /// Whether a backend has something to say about a unit, which may quote a secret.
    pub fn has_reasons(&self) -> bool {
        self.units().any(|seen| seen.unit.problem.is_some() || seen.unit.instances.iter().any(|it| it.reason.is_some()))
    }
}

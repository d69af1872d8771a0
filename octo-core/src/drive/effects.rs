//! Tells steps as what they do to each instance.

use super::site::Site;
use crate::event::{Resource, Verb};
use crate::operator::{Identity, Instance, State};
use crate::plan::preview::Preview;
use crate::plan::progress::Expectation;
use crate::plan::snapshot::Seen;
use crate::plan::step::Step;
use crate::plan::world::World;
use crate::state::goal::Run;

/// What one step does, in order, and to what.
pub(super) struct Effects {
    name: String,
    verbs: Vec<Verb>,
    /// What the driver then waits for.
    wait: Option<Verb>,
}

impl Effects {
    pub fn of(site: &Site, world: &World, step: &Step) -> Option<Self> {
        let (name, verbs) = match step {
            Step::Create(identity) => (name_to_be(site, world, identity), vec![creation(world, identity)]),
            Step::Start(start) => match &start.existing {
                Some(seen) if seen.unit.identity.hash == start.identity.hash => {
                    (name_of(site, seen), vec![Verb::Start])
                }
                _ => (name_to_be(site, world, &start.identity), vec![creation(world, &start.identity), Verb::Start]),
            },
            Step::Resume(seen) => (name_of(site, seen), vec![Verb::Start]),
            Step::Stop(seen) | Step::Remove(seen) if is_replaced(world, seen) => return None,
            Step::Stop(seen)
                if world.state.goal.service(&seen.unit.identity.service).restarts.contains_key(seen.name()) =>
            {
                (name_of(site, seen), vec![Verb::Restart])
            }
            // A workload's instances have their grace period all the same.
            Step::Stop(seen) if world.orders.kill && !is_workload(site, seen) => {
                (name_of(site, seen), vec![Verb::Kill])
            }
            Step::Stop(seen) => (name_of(site, seen), vec![Verb::Stop]),
            Step::Remove(seen) => (name_of(site, seen), vec![Verb::Remove]),
            _ => return None,
        };
        let wait = match step {
            Step::Start(start) if start.expectation != Expectation::Unwatched => Some(awaiting(&start.identity)),
            _ => None,
        };
        Some(Self { name, verbs, wait })
    }

    pub fn begin(&self, site: &Site) {
        site.reporter.tell(Resource::Container, &self.name, self.verbs[0], false);
    }

    pub fn end(&self, site: &Site) {
        // A restart is over only with the start that follows.
        if self.verbs[0] != Verb::Restart {
            site.reporter.tell(Resource::Container, &self.name, self.verbs[0], true);
        }
        self.verbs[1..].iter().for_each(|verb| site.reporter.done(Resource::Container, &self.name, *verb));
        self.wait.inspect(|verb| site.reporter.tell(Resource::Container, &self.name, *verb, false));
    }
}

/// Tells that the wait for a unit is over.
pub(super) fn tell_good(site: &Site, seen: &Seen) {
    site.reporter.tell(Resource::Container, &name_of(site, seen), awaiting(&seen.unit.identity), true);
}

/// Tells of the running units that `preview` leaves as they are.
pub(crate) fn tell_kept(site: &Site, world: &World, preview: &Preview) {
    for service in preview.services.iter().filter(|it| world.is_changing(&it.name)) {
        let is_touched = |seen: &Seen| {
            service.steps.iter().any(|step| match step {
                Step::Stop(it) => it.name() == seen.name(),
                Step::Start(start) => start.identity == seen.unit.identity,
                _ => false,
            })
        };
        for seen in world.snapshot.members(&service.name) {
            if seen.has_instance(State::Running) && !is_touched(seen) && !is_replaced(world, seen) {
                site.reporter.tell(Resource::Container, &name_of(site, seen), Verb::Keep, true);
            }
        }
    }
}

/// Tells all steps of `preview` as if they were done.
pub(crate) fn foretell(site: &Site, world: &World, preview: &Preview) {
    let steps = preview.services.iter().flat_map(|service| &service.steps);
    for effects in steps.filter_map(|step| Effects::of(site, world, step)) {
        let effects = Effects { wait: None, ..effects };
        effects.begin(site);
        effects.end(site);
    }
}

fn awaiting(unit: &Identity) -> Verb {
    if unit.role.ends() { Verb::Complete } else { Verb::Await }
}

fn creation(world: &World, unit: &Identity) -> Verb {
    let has_predecessor = world.snapshot.members(&unit.service).any(|seen| seen.unit.identity.replica == unit.replica);
    if has_predecessor { Verb::Recreate } else { Verb::Create }
}

/// Whether its end is part of the recreation of its replica.
fn is_replaced(world: &World, seen: &Seen) -> bool {
    let Identity { service, replica, role, .. } = &seen.unit.identity;
    let goal = world.state.goal.service(service);
    let has_successor = world.entry(service).is_some_and(|entry| !seen.is_of(entry) && *replica < entry.replicas());
    let is_changed = goal.run == Run::Running || world.orders.no_start;
    role.is_member() && has_successor && is_changed && !goal.dropped
}

fn name_to_be(site: &Site, world: &World, unit: &Identity) -> String {
    let entry = world.entry(&unit.service);
    let target = entry.and_then(|entry| site.targets.get(entry.target()));
    if target.is_some_and(|target| target.has_workloads()) {
        return unit.name.clone();
    }
    let is_container = target.is_some_and(|target| target.placement.capabilities.images);
    let own = entry.filter(|it| is_container && !it.behind_front).and_then(|it| it.service.container_name.clone());
    own.unwrap_or_else(|| replica_name(site, unit))
}

fn name_of(site: &Site, seen: &Seen) -> String {
    match seen.unit.instances.first() {
        Some(instance) if !is_workload(site, seen) => instance_name(site, seen, instance),
        _ => seen.name().clone(),
    }
}

/// What a person calls an instance: by its container's or pod's name, or as Compose would name it.
pub(crate) fn instance_name(site: &Site, seen: &Seen, instance: &Instance) -> String {
    match &instance.name {
        Some(name) => name.clone(),
        None if is_workload(site, seen) => instance.id.clone(),
        None if seen.unit.identity.role.is_member() => replica_name(site, &seen.unit.identity),
        None => format!("{}-{}", site.project, seen.name()),
    }
}

fn is_workload(site: &Site, seen: &Seen) -> bool {
    site.targets.get(&seen.target).is_some_and(|target| target.has_workloads())
}

fn replica_name(site: &Site, unit: &Identity) -> String {
    format!("{}-{}-{}", site.project, unit.service, unit.replica.saturating_add(1))
}

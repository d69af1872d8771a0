//! How the services of one goal bear on each other. It is worked out once, so that each decision is a few look-ups.

use std::collections::{BTreeMap, BTreeSet};

use super::snapshot::Seen;
use super::world::{World, stopped_by};
use crate::model::Service;
use crate::model::{Condition, Map, Port};
use crate::operator::Unit;
use crate::revision::entry::Entry;
use crate::revision::order;
use crate::state::goal::Run;

/// Something that one unit holds at a time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    /// A port of this host, or of the named target's.
    Port(Option<String>, u16),
    Address(String, String),
    ContainerName(String, String),
    Volume(String, String),
}

/// One service's ties. Each list names only services that the driver covers, unless it says otherwise.
#[derive(Debug, Default)]
pub(crate) struct Node {
    /// Its place in the order of starting.
    pub position: usize,
    pub dependencies: Vec<String>,
    /// Some dependant needs it ready, and not only started.
    pub is_awaited: bool,
    /// Some dependant needs it to have completed.
    pub must_complete: bool,
    /// It has a covered dependant, and each, covered or not, has `required: false`.
    pub is_optional: bool,
    /// The dependants that go down too, and first.
    pub stops_after: Vec<String>,
    /// The services, covered or not, with an `init` step that stops it.
    pub stoppers: Vec<String>,
    /// Those of them whose steps it can wait for before it starts, as they don't need it.
    pub migrates_after: Vec<String>,
    /// The services whose old units hold something that it needs.
    pub givers: Vec<String>,
    /// The services that need something that its old units hold.
    pub takers: Vec<String>,
    /// The ports that its front must give up for those.
    pub contested_ports: BTreeSet<u16>,
    /// The services that must be told of a secret before it is replaced.
    pub rotators: Vec<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Graph {
    pub nodes: Map<Node>,
    /// For any service, the covered ones whose plan reads it.
    readers: Map<BTreeSet<String>>,
    /// The services that only another tool's units tell of, with nothing but their dependencies.
    foreign: Map<Service>,
}

impl Graph {
    pub fn new(world: &World) -> Self {
        let mut graph = Self { foreign: foreign_services(world), ..Self::default() };
        graph.order(world);
        graph.add_dependencies(world);
        graph.add_stop_order(world);
        graph.add_migrations(world);
        graph.add_handovers(world);
        graph.add_rotations(world);
        graph
    }

    pub fn readers(&self, name: &str) -> impl Iterator<Item = &String> {
        self.readers.get(name).into_iter().flatten()
    }

    /// Adds `other` to one of the lists of `name`.
    fn tie(&mut self, name: &str, other: &str, list: fn(&mut Node) -> &mut Vec<String>) {
        let Some(list) = self.nodes.get_mut(name).map(list) else { return };
        if list.last().is_none_or(|last| last != other) {
            list.push(other.to_owned());
        }
        self.reads(name, other);
    }

    fn reads(&mut self, name: &str, other: &str) {
        self.readers.entry(other.to_owned()).or_default().insert(name.to_owned());
    }

    fn order(&mut self, world: &World) {
        let wanted = world.wanted().into_iter().flat_map(|revision| revision.entries.keys());
        let known: BTreeSet<&String> = wanted.chain(world.state.goal.services.keys()).collect();
        let entries = known.iter().filter_map(|name| Some((*name, &world.last_entry(name)?.service)));
        let entries = entries.chain(self.foreign.iter().filter(|(name, _)| known.contains(name)));
        let is_unknown = |name: &&&String| world.last_entry(name).is_none() && !self.foreign.contains_key(**name);
        let unknown = known.iter().filter(is_unknown).map(|name| name.as_str());
        let is_covered = |name: &str| world.orders.scope.as_ref().is_none_or(|scope| scope.contains(name));
        for (position, name) in order::start_order(entries).into_iter().chain(unknown).enumerate() {
            if is_covered(name) {
                self.nodes.insert(name.to_owned(), Node { position, ..Node::default() });
            }
        }
    }

    /// Entries of two revisions can form a cycle that neither had. Waiting only for earlier services breaks it.
    fn is_before(&self, one: &str, other: &str) -> bool {
        self.nodes.get(one).zip(self.nodes.get(other)).is_some_and(|(one, other)| one.position < other.position)
    }

    fn add_dependencies(&mut self, world: &World) {
        let mut required = BTreeSet::new();
        let foreign = self.foreign.clone();
        let wanted = world.wanted().into_iter().flat_map(|revision| &revision.entries);
        for (name, service) in wanted.map(|(name, entry)| (name, &entry.service)).chain(&foreign) {
            for (other, dependency) in &service.depends_on {
                if dependency.is_required() {
                    required.insert(other);
                }
                if !self.is_before(other, name) {
                    continue;
                }
                self.tie(name, other, |node| &mut node.dependencies);
                self.await_as(other, dependency.condition.unwrap_or_default());
                self.nodes.entry(other.clone()).and_modify(|node| node.is_optional = true);
            }
        }
        for (name, condition) in &world.orders.awaited {
            self.await_as(name, *condition);
        }
        for name in required {
            self.nodes.entry(name.clone()).and_modify(|node| node.is_optional = false);
        }
    }

    fn await_as(&mut self, name: &str, condition: Condition) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.is_awaited |= condition != Condition::Started;
            node.must_complete |= condition == Condition::Completed;
        }
    }

    fn add_stop_order(&mut self, world: &World) {
        let goes_down = |name: &&String| {
            let goal = world.state.goal.service(name);
            // What is only created, or handed back, comes after its dependencies instead.
            let comes_up = goal.run == Run::HandedBack || (world.orders.no_start && world.is_changing(name));
            (world.state.goal.is_stopped(name) && !comes_up) || goal.dropped
        };
        let going: BTreeSet<String> = self.nodes.keys().filter(goes_down).cloned().collect();
        for name in &going {
            // A dependency that stays up still orders those on both sides of it.
            let beyond = |other: &str| {
                let service = world.last_entry(other).map(|entry| &entry.service).or(self.foreign.get(other));
                let service = service.filter(|_| other == name || !going.contains(other));
                Vec::from_iter(service.into_iter().flat_map(|service| service.depends_on.keys().cloned()))
            };
            for dependency in order::closure([name.clone()], beyond) {
                if going.contains(&dependency) && self.is_before(&dependency, name) {
                    self.tie(&dependency, name, |node| &mut node.stops_after);
                }
            }
        }
    }

    fn add_migrations(&mut self, world: &World) {
        for (name, receipts) in &world.state.receipts {
            for stopped in receipts.running.iter().flat_map(|running| &running.stops) {
                self.tie(stopped, name, |node| &mut node.stoppers);
            }
        }
        let entries = world.wanted().into_iter().flat_map(|revision| revision.entries.values());
        for entry in entries.filter(|entry| world.state.receipts(&entry.name).due_init(entry).is_some()) {
            let stops: BTreeSet<&String> = stopped_by(entry, usize::MAX).filter(|name| **name != entry.name).collect();
            for stopped in stops {
                self.tie(stopped, &entry.name, |node| &mut node.stoppers);
                if self.nodes.contains_key(&entry.name) {
                    self.reads(&entry.name, stopped);
                    if !self.needed_for_init(world, entry).contains(stopped) {
                        self.tie(stopped, &entry.name, |node| &mut node.migrates_after);
                    }
                }
            }
        }
    }

    /// All services that must be up, at some time, before the entry's last `init` step can run.
    fn needed_for_init(&self, world: &World, entry: &Entry) -> BTreeSet<String> {
        let first = world.state.receipts(&entry.name).due_init(entry).unwrap_or_default();
        let waits = |name: &str| {
            let node = self.nodes.get(name);
            node.into_iter().flat_map(|node| node.dependencies.iter().chain(&node.migrates_after)).cloned()
        };
        let dependencies = self.nodes[&entry.name].dependencies.iter();
        let running = dependencies.filter(|name| !stopped_by(entry, first).any(|stopped| stopped == *name)).cloned();
        order::closure(running.chain(entry.joins().map(|(_, provider, _)| provider.to_owned())), waits)
    }

    fn add_handovers(&mut self, world: &World) {
        let mut givers: BTreeMap<Resource, Vec<String>> = BTreeMap::new();
        for name in self.nodes.keys() {
            for resource in given_up_by(world, name) {
                givers.entry(resource).or_default().push(name.clone());
            }
        }
        let takers: Vec<String> = self.nodes.keys().filter(|_| !givers.is_empty()).cloned().collect();
        for taker in &takers {
            for resource in world.entry(taker).into_iter().flat_map(|entry| needed_by(world, entry)) {
                for giver in givers.get(&resource).into_iter().flatten() {
                    self.tie(taker, giver, |node| &mut node.givers);
                    self.tie(giver, taker, |node| &mut node.takers);
                    if let (Resource::Port(None, port), Some(node)) = (&resource, self.nodes.get_mut(giver)) {
                        node.contested_ports.insert(*port);
                    }
                }
            }
        }
    }

    fn add_rotations(&mut self, world: &World) {
        let Some(revision) = world.wanted() else { return };
        for keeper in revision.entries.values() {
            let receipts = world.state.receipts(&keeper.name);
            for rotation in receipts.due_rotations(keeper) {
                for user in revision.entries.values().filter(|user| user.secrets.contains_key(&rotation.secret)) {
                    if user.name != keeper.name && self.nodes.contains_key(&keeper.name) {
                        self.tie(&user.name, &keeper.name, |node| &mut node.rotators);
                    }
                }
            }
        }
    }
}

/// What the service's front and its units of other versions hold, and its wanted version doesn't need.
fn given_up_by(world: &World, name: &str) -> BTreeSet<Resource> {
    let wanted = world.entry(name);
    let front = &world.routing(name).front;
    let resource = |port| front.target().map_or(Some(Resource::Port(None, port)), |home| port_on(world, home, port));
    let mut held: BTreeSet<_> = front.ports.iter().filter_map(|it| resource(it.port)).collect();
    let is_old = |seen: &&Seen| seen.has_processes() && wanted.is_none_or(|entry| !seen.is_of(entry));
    for seen in world.snapshot.members(name).filter(is_old) {
        held.extend(world.owner(seen).into_iter().flat_map(|(_, entry)| needed_by(world, entry)));
        held.extend(seen.held_ports().filter_map(|port| port_on(world, &seen.target, port)));
        held.extend(seen.unit.volumes.iter().map(|volume| Resource::Volume(seen.target.clone(), volume.clone())));
    }
    // Its identity is already the new one, and doesn't tell which version those instances are.
    if world.snapshot.members(name).any(Seen::has_outdated) {
        let versions = world.revisions.values().filter_map(|revision| revision.entries.get(name));
        held.extend(versions.flat_map(|entry| needed_by(world, entry)));
    }
    if let Some(entry) = wanted.filter(|entry| !held.is_empty() && entry.replicas() > 0) {
        held = &held - &needed_by(world, entry);
    }
    held
}

fn needed_by(world: &World, entry: &Entry) -> BTreeSet<Resource> {
    let place = || entry.target().to_owned();
    let Some(target) = world.targets.get(entry.target()) else { return BTreeSet::new() };
    let service = &entry.service;
    let listened = entry.member(target, 0).listen.into_iter();
    let listened =
        listened.filter(|(port, _)| target.placement.picked_from(service, *port).is_none()).map(|(_, port)| port);
    let ports = listened.chain(service.ports.iter().filter_map(Port::fixed));
    let mut needed: BTreeSet<Resource> = ports.filter_map(|port| port_on(world, entry.target(), port)).collect();
    let addresses = service.networks.values().flatten().flat_map(|it| it.ipv4_address.iter().chain(&it.ipv6_address));
    needed.extend(addresses.map(|address| Resource::Address(place(), address.clone())));
    needed.extend(service.container_name.clone().map(|name| Resource::ContainerName(place(), name)));
    needed.extend(entry.single_writer_volumes().map(|volume| Resource::Volume(place(), target.volume_name(volume))));
    needed
}

/// A workload's ports are its own.
fn port_on(world: &World, name: &str, port: u16) -> Option<Resource> {
    let target = world.targets.get(name).filter(|target| !target.has_workloads())?;
    let is_here = target.placement.layout.is_host() || target.placement.capabilities.front;
    Some(Resource::Port((!is_here).then(|| name.to_owned()), port))
}

fn foreign_services(world: &World) -> Map<Service> {
    let units = world.snapshot.units().map(|seen| &seen.unit).filter(|unit| unit.foreign);
    let unknown = units.filter(|unit| world.last_entry(&unit.identity.service).is_none());
    let service = |unit: &Unit| Service { depends_on: unit.depends_on.clone(), ..Service::default() };
    unknown.map(|unit| (unit.identity.service.clone(), service(unit))).collect()
}

//! Whose turn it is. A service is planned again only when it, or something that it reads, has changed.

use std::collections::BTreeSet;

use super::conclude;
use super::graph::{Graph, Node};
use super::progress::{Failure, ServiceProgress, Stage};
use super::step::{Decision, Probe, Step};
use super::world::World;
use crate::model::Map;
use crate::{Result, Timestamp};

#[derive(Debug, Default)]
pub(crate) struct Agenda {
    graph: Graph,
    progress: Map<ServiceProgress>,
    /// In the order of starting, so that a service is planned after what it depends on.
    due: BTreeSet<(usize, String)>,
    timers: BTreeSet<(Timestamp, String)>,
    /// The services whose stage isn't final.
    open: BTreeSet<String>,
    /// The services with a unit that isn't good yet.
    on_trial: BTreeSet<String>,
    in_flight: usize,
    /// In the order in which they failed.
    failed: Vec<String>,
    /// A failure has ended the change, so nothing more is begun for it.
    is_aborted: bool,
}

impl Agenda {
    pub fn new(world: &World) -> Self {
        let graph = Graph::new(world);
        Self {
            progress: graph.nodes.keys().map(|name| (name.clone(), ServiceProgress::default())).collect(),
            due: graph.nodes.iter().map(|(name, node)| (node.position, name.clone())).collect(),
            open: graph.nodes.keys().cloned().collect(),
            graph,
            ..Self::default()
        }
    }

    /// Begins anew for another goal, keeping what spaces out repairs.
    pub fn reset(&mut self, world: &World) {
        for (name, earlier) in std::mem::replace(self, Self::new(world)).progress {
            self.progress.entry(name).and_modify(|progress| progress.repairs = earlier.repairs);
        }
    }

    pub(super) fn node(&self, name: &str) -> &Node {
        &self.graph.nodes[name]
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.graph.nodes.get(name).map(|node| node.position)
    }

    /// Unset for a service that the driver doesn't cover.
    pub fn progress(&self, name: &str) -> Option<&ServiceProgress> {
        self.progress.get(name)
    }

    pub fn all(&self) -> &Map<ServiceProgress> {
        &self.progress
    }

    pub fn failures(&self) -> impl Iterator<Item = (&String, &Failure)> {
        self.failed.iter().filter_map(|name| Some((name, self.progress.get(name)?.failure.as_ref()?)))
    }

    pub fn on_trial(&self) -> &BTreeSet<String> {
        &self.on_trial
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted
    }

    pub fn has_steps_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    /// Whether every service has got as far as it will.
    pub fn is_at_rest(&self) -> bool {
        self.in_flight == 0 && self.due.is_empty() && (self.open.is_empty() || self.is_aborted)
    }

    /// The next service to plan. It stays due until its decision is accepted.
    pub fn next(&self) -> Option<String> {
        self.due.first().map(|(_, name)| name.clone())
    }

    pub fn next_timer(&self) -> Option<Timestamp> {
        self.timers.first().map(|(time, _)| *time)
    }

    /// Makes the services due whose time has come, and gives them.
    pub fn wake(&mut self, now: Timestamp) -> Vec<String> {
        let mut woken = vec![];
        while self.next_timer().is_some_and(|time| time <= now) {
            woken.extend(self.timers.pop_first().map(|(_, name)| name));
        }
        woken.iter().for_each(|name| self.make_due(name));
        woken
    }

    fn make_due(&mut self, name: &str) {
        self.due.extend(self.position(name).map(|position| (position, name.to_owned())));
    }

    /// Something about the service has changed.
    pub fn touch(&mut self, name: &str) {
        self.make_due(name);
        self.touch_readers(name);
    }

    fn touch_readers(&mut self, name: &str) {
        let readers = self.graph.readers(name).map(|reader| (self.graph.nodes[reader].position, reader.clone()));
        self.due.extend(readers);
    }

    pub fn touch_all(&mut self) {
        self.due = self.graph.nodes.iter().map(|(name, node)| (node.position, name.clone())).collect();
    }

    /// Makes a decision hold. The caller then runs its steps and probes.
    pub fn accept(&mut self, world: &mut World, name: &str, decision: &Decision) {
        let mut progress = decision.progress.clone();
        progress.in_flight += decision.steps.len();
        self.in_flight += decision.steps.len();
        self.due.remove(&(self.node(name).position, name.to_owned()));
        let before = self.progress.remove(name).unwrap_or_default();
        if let Some(time) = before.wake_at {
            self.timers.remove(&(time, name.to_owned()));
        }
        self.timers.extend(progress.wake_at.map(|time| (time, name.to_owned())));
        set_member(&mut self.open, name, !progress.stage.is_final());
        set_member(&mut self.on_trial, name, progress.trials.values().any(|trial| !trial.is_good));
        if (before.stage, before.is_migrating) != (progress.stage, progress.is_migrating) {
            self.touch_readers(name);
        }
        let has_failed = progress.stage == Stage::Failed && before.stage != Stage::Failed;
        self.progress.insert(name.to_owned(), progress);
        if has_failed {
            self.failed.retain(|other| other != name);
            self.failed.push(name.to_owned());
            self.is_aborted |= conclude::aborts(world, self, name);
        }
        for record in &decision.records {
            world.record(name, record.clone());
            self.touch(name);
        }
    }

    /// Notes how a step has ended. The service must be observed anew before it is planned again.
    pub fn finish(&mut self, world: &mut World, name: &str, step: &Step, result: Result<()>, now: Timestamp) {
        let Some(progress) = self.progress.get_mut(name) else { return };
        progress.in_flight -= 1;
        self.in_flight -= 1;
        match result {
            Ok(()) => {
                world.finish(name, step);
                progress.finish(step, now);
            }
            Err(error) => {
                world.fail(name, step, &error);
                progress.fail(step, error, now);
            }
        }
        self.touch(name);
    }

    pub fn probed(&mut self, probe: &Probe, result: Result<()>, now: Timestamp) {
        let name = &probe.unit.identity.service;
        self.progress.entry(name.clone()).and_modify(|progress| progress.probed(probe, result, now));
        self.make_due(name);
    }
}

fn set_member(set: &mut BTreeSet<String>, name: &str, is_member: bool) {
    if is_member {
        set.insert(name.to_owned());
    } else {
        set.remove(name);
    }
}

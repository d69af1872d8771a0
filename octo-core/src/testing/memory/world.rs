//! All that a backend in memory holds.

use std::sync::Arc;

use super::process::{Disk, Process};
use super::{Call, Fault};
use crate::model::Map;
use crate::operator::{Capabilities, Granularity, Health, InstanceRef, Role, State, Unit, UnitSpec};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct World {
    pub projects: Map<Project>,
    pub calls: Vec<Call>,
    /// How many more writing calls go well before the fault.
    pub fault: Option<(usize, Fault)>,
    pub fault_reached: bool,
    pub unavailable: bool,
    /// Services whose commands fail, where their spec holds the text.
    pub doomed: Vec<(String, String)>,
}

#[derive(Default)]
pub(super) struct Project {
    pub units: Map<Stored>,
    pub disk: Disk,
    instances_made: u32,
}

pub(super) struct Stored {
    pub spec: Arc<UnitSpec>,
    pub processes: Vec<Process>,
    pub stopped: bool,
    pub drift: Option<String>,
}

pub(super) fn is_doomed(doomed: &[(String, String)], spec: &UnitSpec) -> bool {
    let holds = |text: &str| serde_json::to_string(&spec.service).is_ok_and(|written| written.contains(text));
    doomed.iter().any(|(service, text)| *service == spec.identity.service && holds(text))
}

impl World {
    /// Brings everything to the present, and says whether anything moved.
    pub fn advance(&mut self, can: &Capabilities) -> bool {
        let mut moved = false;
        for Project { units, disk, .. } in self.projects.values_mut() {
            for unit in units.values_mut() {
                for process in &mut unit.processes {
                    moved |= process.advance(disk);
                    if can.health {
                        let health = process.health(disk, is_doomed(&self.doomed, &process.spec));
                        moved |= std::mem::replace(&mut process.instance.health, health) != health;
                    }
                }
                if unit.is_ready() {
                    moved |= unit.end_where(disk, |process| process.instance.outdated);
                }
            }
        }
        moved
    }

    pub fn units(&mut self) -> impl Iterator<Item = &mut Stored> {
        self.projects.values_mut().flat_map(|project| project.units.values_mut())
    }
}

impl Project {
    pub fn apply(&mut self, spec: &UnitSpec, can: &Capabilities) {
        let spec = Arc::new(spec.clone());
        self.disk.volumes.extend(spec.volumes.keys().cloned());
        let fresh = || Stored { spec: spec.clone(), processes: vec![], stopped: false, drift: None };
        let unit = self.units.entry(spec.identity.name.clone()).or_insert_with(fresh);
        (unit.stopped, unit.drift) = (false, None);
        if can.granularity == Granularity::Workload {
            unit.spec = spec;
        }
        let wanted = if unit.spec.identity.role == Role::Schedule { 0 } else { unit.spec.replicas };
        let mut current = 0;
        unit.processes.retain_mut(|process| {
            process.instance.outdated = process.spec.identity.hash != unit.spec.identity.hash;
            if process.instance.outdated {
                return !process.instance.state.has_ended();
            }
            if process.instance.state.has_ended() {
                process.start_again();
            }
            current += 1;
            current <= wanted
        });
        for _ in current..wanted {
            self.instances_made += 1;
            let id = format!("{}#{}", unit.spec.identity.name, self.instances_made);
            unit.processes.push(Process::new(id, unit.spec.clone(), can.restarts));
        }
    }

    pub fn stop(&mut self, name: &str, granularity: Granularity) {
        let Some(unit) = self.units.get_mut(name) else { return };
        unit.processes.iter_mut().for_each(|process| process.stop(&mut self.disk));
        if granularity == Granularity::Workload {
            unit.processes.retain(|process| process.instance.state != State::Stopped);
            unit.stopped = unit.processes.is_empty();
        }
    }

    pub fn process(&mut self, instance: &InstanceRef) -> Result<(&Process, &mut Disk)> {
        let processes = self.units.get(&instance.unit.name).map_or(&[][..], |unit| &unit.processes);
        let found = processes.iter().find(|process| process.instance.id == instance.id);
        Ok((found.ok_or_else(|| Error::not_found(format!("there is no instance {}", instance.id)))?, &mut self.disk))
    }
}

impl Stored {
    /// Whether the instances of its latest spec are all as they should be.
    fn is_ready(&self) -> bool {
        let mut current = self.processes.iter().map(|process| &process.instance).filter(|instance| !instance.outdated);
        current.all(|instance| {
            matches!(instance.state, State::Running | State::Completed) && instance.health != Health::Unhealthy
        })
    }

    fn end_where(&mut self, disk: &mut Disk, chosen: impl Fn(&Process) -> bool) -> bool {
        self.processes.extract_if(.., |process| chosen(process)).map(|mut process| process.stop(disk)).count() > 0
    }

    pub fn observe(&self, granularity: Granularity) -> Unit {
        let mut unit =
            Unit::new(self.spec.identity.clone(), self.processes.iter().map(|process| process.instance.clone()));
        unit.drift.clone_from(&self.drift);
        if granularity == Granularity::Workload {
            (unit.desired, unit.stopped) = (Some(if self.stopped { 0 } else { self.spec.replicas }), self.stopped);
            unit.rolling = unit.instances.iter().any(|instance| instance.outdated);
        }
        unit
    }
}

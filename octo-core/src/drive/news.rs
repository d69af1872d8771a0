//! What a driver has to tell its caller.

use std::collections::BTreeSet;

use crate::Error;
use crate::model::Map;
use crate::plan::progress::ServiceProgress;
use crate::plan::reason::Reason;
use crate::plan::report::Operation;
use crate::plan::step::Decision;
use crate::plan::world::World;

/// What has happened since the caller last took this.
#[derive(Default)]
pub(crate) struct News {
    /// The services that were touched.
    pub changed: BTreeSet<String>,
    pub operations: Map<Vec<Operation>>,
    pub errors: Vec<Error>,
    pub drifted: Map<Reason>,
    pub repaired: Vec<String>,
    pub has_looked: bool,
    pub has_concluded: bool,
    /// A lost backend has left the change unfinished.
    pub(super) is_interrupted: bool,
    /// Another command has replaced the change with its own.
    pub(super) is_superseded: bool,
}

impl News {
    /// Takes in a decision about a service that had got as far as `before`.
    pub(super) fn note(&mut self, world: &World, name: &str, before: &ServiceProgress, decision: &Decision) {
        let after = &decision.progress;
        if after.reason.is_some() && before.reason.is_none() {
            self.changed.insert(name.to_owned());
        }
        if let Some(revision) = world.wanted().filter(|_| !decision.steps.is_empty()) {
            let operations = decision.steps.iter().filter_map(|step| step.operation(revision, name));
            self.operations.entry(name.to_owned()).or_default().extend(operations);
        }
        match (&before.repairs.drift, &after.repairs.drift) {
            (None, Some(drift)) => drop(self.drifted.insert(name.to_owned(), drift.clone())),
            (Some(_), None) if before.reason.is_some() => self.repaired.push(name.to_owned()),
            _ => {}
        }
    }
}

//! A plan, as people and programs get it. The serialised forms are octoctl's JSON output, so keys are only added.

use super::reason::Reason;
use crate::model::{Map, report, words};
use crate::operator::ObjectChange;
use crate::revision::diff::FieldChange;

report! {
    /// What a change would do.
    pub struct Plan {
        /// The project's name.
        project: String,
        /// Where it runs, for a person.
        destination: String,
        /// Every service that it covers, in the order of starting. Those to remove are last.
        services: Vec<PlannedService>,
        /// What would be done to the objects that the stack brings beside its services.
        objects: Vec<ObjectChange>,
        /// Stands for all that it was made from. See [`ApplyOptions::base`](crate::engine::ApplyOptions::base).
        base: String,
    }

    /// What a change would do to one service.
    pub struct PlannedService {
        /// The service's name.
        name: String,
        /// What would be done.
        action: Action,
        /// Why. Unset if it is kept.
        reason: Option<Reason>,
        /// The same for a person, or why it is kept.
        cause: String,
        /// What differs from the last revision. Secrets are masked, and so are values from variables.
        diff: Vec<FieldChange>,
        /// Those of `operations` that would run first and aren't about its units, for a person.
        steps: Vec<String>,
        /// All that would be done to it, in order, if nothing fails.
        operations: Vec<Operation>,
        /// Why the service would be unreachable for a while, if it would.
        gap: Option<String>,
    }

    /// One thing that a change does to a service.
    pub struct Operation {
        /// What it is.
        kind: OperationKind,
        /// The replica, from 0, if it is about one. A workload is 0.
        replica: Option<u32>,
        /// The step, action, secret or ports that it is about, for a person.
        detail: String,
    }

    /// What a change did.
    pub struct Applied {
        /// The revision that now runs.
        revision: u32,
        /// The services that were touched.
        changed: Vec<String>,
        /// All that was done, by service.
        operations: Map<Vec<Operation>>,
        /// What was done to the objects that the stack brings beside its services.
        objects: Vec<ObjectChange>,
        /// What else the user should know, such as which migrations stay applied after a rollback.
        notes: Vec<String>,
    }
}

words! {
    /// What a change does to a service.
    pub enum Action {
        Keep = "keep",
        Create = "create",
        Start = "start",
        Replace = "replace",
        Restart = "restart",
        Scale = "scale",
        Run = "run",
        Remove = "remove",
        Finish = "finish",
        Stop = "stop",
    }

    /// What an [`Operation`] does. `listen` and `admit` are about the front.
    pub enum OperationKind {
        Start = "start",
        Stop = "stop",
        Remove = "remove",
        Resume = "resume",
        Validate = "validate",
        BeforeUpgrade = "action",
        Rotate = "rotate",
        Join = "join",
        Init = "init",
        PostStart = "post_start",
        AfterJoin = "after-join",
        BeforeLeave = "before-leave",
        Listen = "listen",
        Admit = "admit",
        Schedule = "schedule",
        Create = "create",
    }
}

impl Plan {
    /// Whether anything would be touched.
    pub fn has_changes(&self) -> bool {
        self.changes().next().is_some() || !self.objects.is_empty()
    }

    /// The services that would be touched.
    pub fn changes(&self) -> impl Iterator<Item = &PlannedService> {
        self.services.iter().filter(|service| service.action != Action::Keep)
    }
}

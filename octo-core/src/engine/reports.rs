//! What the engine tells. The serialised forms are octoctl's JSON output, so keys are only ever added.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::model::{Chart, Map, words};
use crate::operator::{Health, LogLine, Published, State};

/// Declares structs whose fields are all public and all serialised.
macro_rules! report {
    ($($(#[$meta:meta])* pub struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct $name {$($(#[$field_meta])* pub $field: $kind,)*}
    )*};
}

report! {
    /// What a change would do.
    pub struct Plan {
        /// The project's name.
        project: String,
        /// Where it runs, for a person.
        destination: String,
        /// Every service that it covers, in the order of starting. Those to remove are last.
        services: Vec<PlannedService>,
    }

    /// What a change would do to one service.
    pub struct PlannedService {
        /// The service's name.
        name: String,
        /// What would be done.
        action: Action,
        /// Why, for a person.
        cause: String,
        /// What differs from the last revision. Secrets are masked, and so are values from variables.
        diff: Vec<FieldChange>,
        /// The `init` and `joined` steps and the actions that would run first, for a person.
        steps: Vec<String>,
        /// Why the service would be unreachable for a while, if it would.
        gap: Option<String>,
    }

    /// One value that differs.
    pub struct FieldChange {
        /// Its keys, joined by dots.
        path: String,
        /// Unset if it is new.
        old: Option<String>,
        /// Unset if it goes.
        new: Option<String>,
    }

    /// What a change did.
    pub struct Applied {
        /// The revision that now runs.
        revision: u32,
        /// The services that were touched.
        changed: Vec<String>,
        /// What else the user should know, such as which migrations stay applied after a rollback.
        notes: Vec<String>,
    }

    /// What taking services down did.
    pub struct TakenDown {
        /// The services that were removed.
        removed: Vec<String>,
        /// The services that stay.
        left: Vec<String>,
        /// The volumes that were deleted.
        deleted_volumes: Vec<String>,
        /// If volumes were to be deleted: those that stay, each with the reason.
        kept_volumes: Map<Kept>,
        /// The secrets that were generated or asked for, and have gone with the last volume.
        deleted_secrets: Vec<String>,
    }

    /// A deployment as it is.
    pub struct Status {
        /// The project's name.
        project: String,
        /// Where it runs, for a person.
        destination: String,
        /// The revision that should run; unset if there has been none.
        revision: Option<u32>,
        /// How that revision's change ended.
        outcome: Option<Outcome>,
        /// Its remote includes.
        charts: Vec<Chart>,
        /// Sorted by name.
        services: Vec<ServiceStatus>,
    }

    /// A service as it is.
    pub struct ServiceStatus {
        /// The service's name.
        name: String,
        /// The name of the operator that runs it.
        operator: String,
        /// Its key of `octoctl.targets`, if any.
        target: Option<String>,
        /// The state of its instances, taken together.
        state: State,
        /// The health of its running instances, taken together.
        health: Health,
        /// How many instances are wanted.
        desired: u32,
        /// How many run, and aren't waiting for or failing a check.
        ready: u32,
        /// Its image or program.
        runs: Option<String>,
        /// That image's digest or id, or the SHA-256 of a program from `repos`.
        digest: Option<String>,
        /// Where it is reached from outside.
        ports: Vec<Published>,
        /// The provider of each of its requirements.
        relations: Map<String>,
        /// What is the matter with it, if anything is known.
        reason: Option<String>,
        /// In the order of their replicas.
        instances: Vec<InstanceStatus>,
    }

    /// An instance as it is.
    pub struct InstanceStatus {
        /// Changes when the instance is replaced.
        id: String,
        /// Its main process on this host.
        pid: Option<u32>,
        /// Where it is in its life.
        state: State,
        /// What its checks say.
        health: Health,
        /// How often it was restarted.
        restarts: u32,
        /// Of the last time it ended.
        exit_code: Option<i32>,
        /// When it last started.
        started: Option<Timestamp>,
        /// Where its own ports are published, leaving out the front's.
        ports: Vec<Published>,
    }

    /// A deployment's past.
    pub struct History {
        /// The revision that should run.
        current: Option<u32>,
        /// Oldest first.
        revisions: Vec<RevisionSummary>,
        /// Oldest first.
        actions: Vec<ActionRun>,
    }

    /// One revision in the history.
    pub struct RevisionSummary {
        /// Counted from 1.
        revision: u32,
        /// When its change began.
        time: Timestamp,
        /// How its change ended.
        outcome: Outcome,
        /// What asked for it, such as `start` or `rollback to 3`.
        cause: String,
        /// The services that it changed.
        changed: Vec<String>,
        /// The `init` steps that were begun for it.
        migrations: Vec<Migration>,
        /// The version of each remote include that has one.
        versions: Map<String>,
        /// Why it failed.
        error: Option<String>,
        /// Equal for two revisions exactly when they hold the same.
        fingerprint: String,
    }

    /// An `init` step that was begun.
    pub struct Migration {
        /// Its service.
        service: String,
        /// The tool and its arguments, for a person.
        step: String,
        /// Whether a rollback past it needs force.
        irreversible: bool,
    }

    /// One run of an action.
    pub struct ActionRun {
        /// When it began.
        time: Timestamp,
        /// Its service.
        service: String,
        /// Its name.
        action: String,
        /// What ran it: `user`, `schedule`, or a moment such as `before-upgrade`.
        trigger: String,
        /// Its parameters, with the defaults.
        params: Map<String>,
        /// 0 is success.
        exit_code: i32,
        /// The end of its output, with secrets masked.
        output: String,
    }

    /// The result of one check.
    pub struct Verdict {
        /// Its service.
        service: String,
        /// Whether it is a health check, rather than a `validate` step.
        health: bool,
        /// The tool and its arguments, for a person.
        check: String,
        /// Whether it passed.
        passed: bool,
        /// Why not.
        message: String,
    }

    /// A deployment that this host knows.
    pub struct Listing {
        /// The project's name.
        project: String,
        /// Where it runs, for a person.
        destination: String,
        /// The stack's folder.
        dir: PathBuf,
        /// For [`Engine::reopen`](super::Engine::reopen).
        state_dir: PathBuf,
    }

    /// A secret of the stack, without its value.
    pub struct SecretInfo {
        /// Its key of `secrets`.
        name: String,
        /// Where it comes from, for a person.
        source: String,
        /// The services that get it.
        services: Vec<String>,
    }

    /// A chart, and the newer releases that its range allows.
    pub struct ChartUpdates {
        /// The chart as it is pinned.
        chart: Chart,
        /// Oldest first, without pre-releases.
        newer: Vec<String>,
    }

    /// One step of an upgrade.
    pub struct UpgradeStep {
        /// The version that the step leaves.
        from: Option<String>,
        /// The chart at the version that the step reaches.
        to: Chart,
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
    }

    /// How a revision's change ended. One that is `unfinished` is under way, or was interrupted.
    pub enum Outcome {
        Unfinished = "unfinished",
        Good = "good",
        Failed = "failed",
        RolledBack = "rolled-back",
    }

    /// How a stack's dependencies are drawn.
    pub enum GraphFormat {
        Tree = "tree",
        Mermaid = "mermaid",
        Dot = "dot",
    }
}

/// Why a volume was not deleted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kept {
    /// It is `external`.
    External,
    /// This service, which wasn't taken down, has it too.
    UsedBy(String),
    /// Something that wasn't taken down has it, or binds its folder.
    InUse,
    /// It has the key of a volume of the files, but another name or place.
    Another,
    /// Its operator deletes all volumes or none, and another one stays.
    Inseparable,
    /// The project didn't make it, or another project keeps its data there too.
    Foreign,
    /// It is anonymous, and nothing tells which service had it.
    Ownerless,
    /// The files don't declare it for an active service that was taken down.
    Unnamed,
}

impl Plan {
    /// The services that would be touched.
    pub fn changes(&self) -> impl Iterator<Item = &PlannedService> {
        self.services.iter().filter(|service| service.action != Action::Keep)
    }
}

/// A line of a service's log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceLine {
    /// The service's name.
    pub service: std::sync::Arc<str>,
    /// The service's name, with what tells its instances apart if it has several.
    pub label: std::sync::Arc<str>,
    /// The line.
    pub line: LogLine,
}

//! What the engine tells. The serialised forms are octoctl's JSON output, so keys are only ever added.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::model::{Chart, Map, report, words};
use crate::operator::{Health, LogLine, Published, State};
use crate::state::history::{ActionRun, Outcome, RevisionSummary};

report! {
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

    /// The end of an instance's process.
    pub struct Exit {
        /// The service's name.
        service: String,
        /// The instance's id.
        id: String,
        /// The instance's name, as [`Deployment::containers`](super::Deployment::containers) gives it.
        name: String,
        /// Its exit status; 128 plus the number for a signal.
        status: i32,
        /// Its restart policy starts it again.
        restarts: bool,
        /// It is meant to end.
        is_job: bool,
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
        /// Set while it needs an agent.
        agent: Option<AgentStatus>,
    }

    /// What runs a deployment's checks, schedules and notifications.
    pub struct AgentStatus {
        /// Where it belongs, for a person.
        place: String,
        /// Unset if that can't be told from here.
        running: Option<bool>,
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
        /// That image's digest or id, or the SHA-256 of that program.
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

    /// A copy that this host knows.
    pub struct CopyListing {
        /// As `--copy` takes it.
        name: String,
        /// Its project's name.
        project: String,
        /// Where it runs, for a person.
        destination: String,
        /// The name of its top-level operator.
        operator: String,
        /// The folder that it was started from, by its new name if it has been renamed.
        dir: PathBuf,
        /// That folder as whoever last started it named it, on their own machine.
        started_from: PathBuf,
        /// That folder isn't found, nor is the git checkout that it was in. It may have been moved.
        gone: bool,
        /// It is gone for certain: git has removed its worktree.
        removed: bool,
        /// It was taken down, and may still have volumes.
        down: bool,
        /// The port of the host that it has in place of each that the files fix, as far as this host has chosen them.
        ports: std::collections::BTreeMap<u16, u16>,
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
    /// It stands for a bound folder on another machine.
    Bound,
    /// The files don't declare it for an active service that was taken down.
    Unnamed,
}

/// A line of a service's log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceLine {
    /// The service's name.
    pub service: std::sync::Arc<str>,
    /// The service's name, with what tells its instances apart if it has several.
    pub label: std::sync::Arc<str>,
    /// The instance's name, as [`Deployment::containers`](super::Deployment::containers) gives it. Of one that is gone,
    /// its label.
    pub instance: std::sync::Arc<str>,
    /// The line.
    pub line: LogLine,
}

//! SKELETON: signatures whose bodies are being written. Each moves to a file of its own.
#![allow(unused, missing_docs, clippy::all)]

use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;

use super::observer::Snapshot;
use super::revision::{Entry, Revision};
use super::*;
use crate::config::{Loaded, Source};
use crate::event::{Event, EventKind};
use crate::model::{self, Map, Stack};
use crate::operator::{FrontPort, Health, Identity, Instance, Io, LogOptions, PrepareMode, Route, Unit};

pub(super) fn undouble(value: serde_json::Value) -> serde_json::Value {
    value
}
pub(super) fn expand_local(text: &str, loaded: &Loaded) -> Result<String> {
    unimplemented!()
}

/// A stack's files, resolved for their operators.
pub struct Project {
    pub(super) source: Source,
    pub(super) loaded: Loaded,
    pub(super) deployment: Deployment,
}

// ---- lead ----
impl Engine {
    /// Loads and resolves. Contacts no backend, and sends warnings about the files to the reporter.
    pub async fn load(&self, source: &Source) -> Result<Project> {
        unimplemented!()
    }
}

impl Project {
    pub fn stack(&self) -> &Stack {
        unimplemented!()
    }
    pub fn deployment(&self) -> &Deployment {
        &self.deployment
    }
    /// Offline: whether the operators can run it (`config validate`). Warnings go to the reporter.
    pub fn validate(&self) -> Result<()> {
        unimplemented!()
    }
    /// `config show [S]`.
    pub async fn show(&self, service: Option<&str>, reveal: bool) -> Result<serde_json::Value> {
        unimplemented!()
    }
    /// `render`: one document each.
    pub async fn render(&self, reveal: bool) -> Result<Vec<serde_json::Value>> {
        unimplemented!()
    }
    /// `config diff [A]`: from that revision, or the current one, to the files.
    pub async fn diff(&self, from: Option<u32>) -> Result<Vec<FieldChange>> {
        unimplemented!()
    }
    pub async fn plan(&self, options: &ApplyOptions) -> Result<Plan> {
        unimplemented!()
    }
    /// `start`, `scale` (options.scale, with those services and no_deps) and `secrets rotate` (options.rotate).
    pub async fn apply(&self, options: &ApplyOptions) -> Result<Applied> {
        unimplemented!()
    }
    /// `build [--push]` and `pull`. Gives the services that had something to do.
    pub async fn prepare(&self, services: &[String], mode: PrepareMode) -> Result<Vec<String>> {
        unimplemented!()
    }
    pub async fn check(&self, services: &[String]) -> Result<Vec<Verdict>> {
        unimplemented!()
    }
    pub async fn run(&self, options: &ExecOptions, io: Io) -> Result<i32> {
        unimplemented!()
    }
    pub fn secrets(&self) -> Vec<SecretInfo> {
        unimplemented!()
    }
    pub async fn secret(&self, name: &str) -> Result<Vec<u8>> {
        unimplemented!()
    }
    /// `version --check`.
    pub async fn updates(&self) -> Result<Vec<ChartUpdates>> {
        unimplemented!()
    }
    /// `upgrade [VERSION] --dry-run`.
    pub async fn upgrade_path(&self, version: Option<&str>) -> Result<Vec<UpgradeStep>> {
        unimplemented!()
    }
    /// Applies the steps in order, stopping at the first failure.
    pub async fn upgrade(&self, steps: &[UpgradeStep], options: &ApplyOptions) -> Result<Vec<Applied>> {
        unimplemented!()
    }
    /// As `apply`, for a control loop: it leaves manual stops alone, reruns no finished job, and gives `None`
    /// without trying if these very inputs were the last to fail.
    pub async fn converge(&self, options: &ApplyOptions) -> Result<Option<Applied>> {
        unimplemented!()
    }
}

impl Deployment {
    pub async fn status(&self, services: &[String]) -> Result<Status> {
        unimplemented!()
    }
    /// The status now, and again whenever it differs.
    pub fn watch_status(&self, services: &[String]) -> BoxStream<'static, Result<Status>> {
        unimplemented!()
    }
    /// Gives the services that were running.
    pub async fn stop(&self, options: &StopOptions) -> Result<Vec<String>> {
        unimplemented!()
    }
    pub async fn restart(&self, options: &StopOptions) -> Result<Applied> {
        unimplemented!()
    }
    pub async fn down(&self, volumes: bool) -> Result<()> {
        unimplemented!()
    }
    pub async fn exec(&self, options: &ExecOptions, io: Io) -> Result<i32> {
        unimplemented!()
    }
    /// How this host reaches a container port (unset: the first) of a running instance. `forward` asks for each connection.
    pub async fn reach(&self, service: &str, port: Option<u16>) -> Result<Route> {
        unimplemented!()
    }
    pub async fn history(&self) -> Result<History> {
        unimplemented!()
    }
    /// `config diff A B`.
    pub async fn diff(&self, from: u32, to: u32) -> Result<Vec<FieldChange>> {
        unimplemented!()
    }
    pub async fn plan_rollback(&self, revision: Option<u32>, options: &ApplyOptions) -> Result<Plan> {
        unimplemented!()
    }
    pub async fn rollback(&self, revision: Option<u32>, options: &ApplyOptions) -> Result<Applied> {
        unimplemented!()
    }
    pub async fn actions(&self, service: &str) -> Result<Map<model::Action>> {
        unimplemented!()
    }
    /// Output goes to `io` as it comes. A run that exits non-zero is `Ok`.
    pub async fn run_action(&self, service: &str, action: &str, params: &Map<String>, io: Io) -> Result<ActionRun> {
        unimplemented!()
    }
    /// What differs from the current revision, leaving out manual stops and what ended by its own policy. Writes nothing.
    pub async fn drift(&self) -> Result<Plan> {
        unimplemented!()
    }
    /// Takes the lock, and undoes `drift` (or finishes an interrupted change). `Locked` if another command is at work.
    pub async fn repair(&self, cancel: &Cancel) -> Result<Applied> {
        unimplemented!()
    }

    /// As `drift`, pure.
    pub(super) fn drift_in(&self, intent: &super::state::Intent, revision: &Revision, snapshot: &Snapshot) -> Plan {
        unimplemented!()
    }
    /// Takes the lock, stops one unit (draining it), starts it again and waits until it is ready.
    pub(super) async fn restart_unit(&self, unit: &Identity) -> Result<()> {
        unimplemented!()
    }
    /// A revision with its secrets at hand.
    pub(super) async fn runner(&self, revision: Arc<Revision>) -> Result<Runner> {
        unimplemented!()
    }
    pub(super) fn backend_schedules(&self, entry: &Entry, action: &model::Action) -> bool {
        unimplemented!()
    }
    /// Records a verdict for `status`.
    pub(super) fn record_health(&self, unit: &Unit, instance: &Instance, health: Health, reason: &str) {
        unimplemented!()
    }
    /// The backend's verdict, else the recorded one for this very run of the instance, else `Starting`; `None` without checks.
    pub(super) fn health_of(&self, entry: &Entry, unit: &Unit, instance: &Instance) -> (Health, Option<String>) {
        unimplemented!()
    }
}

/// Runs a revision's checks, tools and actions.
pub(super) struct Runner {
    pub revision: Arc<Revision>,
}

/// One health check, with its timing.
#[derive(Clone, Debug)]
pub(super) struct HealthCheck {
    pub interval: Duration,
    pub start_period: Duration,
    pub passes: u32,
    pub failures: u32,
    /// It is Compose's `healthcheck`, which a container engine runs by itself too.
    pub is_composes: bool,
    pub by_backend: bool,
}

impl Entry {
    pub fn health_checks(&self) -> Vec<HealthCheck> {
        unimplemented!()
    }
}

impl Runner {
    /// One run of one check, ended at its timeout. The error says why it failed.
    pub async fn probe(&self, entry: &Entry, check: &HealthCheck, unit: &Unit, instance: &Instance) -> Result<()> {
        unimplemented!()
    }
    /// Runs and records a scheduled action, with its defaults. It refuses to overlap itself.
    pub async fn run_scheduled(&self, entry: &Entry, action: &str) -> Result<ActionRun> {
        unimplemented!()
    }
    /// Whether the backend keeps this action's schedule, so that the agent must not.
    pub fn backend_schedules(&self, entry: &Entry, action: &model::Action) -> bool {
        unimplemented!()
    }
    /// Sends one event to one of `octoctl.notify` (webhook or tool), once.
    pub async fn notify(&self, to: &model::Notify, event: &Event) -> Result<()> {
        unimplemented!()
    }
}

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::mask::Masker;
use super::open::Record;
use super::origin::Caller;
use super::revision::Revision;
use super::state::{self, Intent};
use super::{Engine, Outcome};
use crate::event::Reporter;
use crate::model::Map;
use crate::operator::{Granularity, Identity, Layout, Operator, Placement};
use crate::store::Store;
use crate::{Error, Result, config};

/// A project at a destination: what runs there, and its history and secrets. Cloning is cheap.
///
/// It needs none of the stack's files.
#[derive(Clone)]
pub struct Deployment(pub(super) Arc<Parts>);

pub(super) struct Parts {
    pub engine: Engine,
    /// What opens it again.
    pub record: Record,
    pub dir: PathBuf,
    /// The top-level operator under `""`, and each target under its name.
    pub targets: Map<Target>,
    pub store: Arc<dyn Store>,
    /// The files that it was opened from. Without any, all of it is meant.
    pub caller: Option<Caller>,
    pub masker: Masker,
    /// The engine's, masked.
    pub reporter: Reporter,
}

/// One of a deployment's operators.
pub(super) struct Target {
    pub operator: Arc<dyn Operator>,
    pub placement: Placement,
    pub state_dir: PathBuf,
}

impl Target {
    pub fn has_workloads(&self) -> bool {
        self.placement.capabilities.granularity == Granularity::Workload
    }

    /// Removes the secrets and configs of a unit that is gone, in case its operator has left them on this host.
    pub fn remove_files(&self, unit: &Identity) -> Result<()> {
        match &self.placement.layout {
            Layout::Host { files, .. } if config::is_name(&unit.name) => crate::files::remove(&files.join(&unit.name)),
            Layout::Host { .. } | Layout::Network { .. } => Ok(()),
        }
    }
}

impl Deployment {
    /// The project's name.
    pub fn project(&self) -> &str {
        &self.0.record.project
    }

    /// Where it runs, for a person.
    pub fn destination(&self) -> &str {
        &self.0.record.destination
    }

    /// Its private folder on this host, which [`Engine::reopen`] takes.
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    /// A private folder for whatever keeps its agent running. On this host it is the operator's own.
    pub fn agent_dir(&self) -> &Path {
        let own = self.0.targets.get("").filter(|top| top.operator.destination().id == "local");
        own.map_or(self.dir(), |top| &top.state_dir)
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(super) fn reporter(&self) -> &Reporter {
        &self.0.reporter
    }

    pub(super) fn target(&self, name: &str) -> Result<&Target> {
        self.0.targets.get(name).ok_or_else(|| {
            Error::state(format!("the target `{name}` is not known on this host"))
                .with_hint("name it under `octoctl.targets` again")
        })
    }

    pub(super) async fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let name = || match self.0.targets.get("").and_then(|top| top.operator.store()) {
            Some(_) => format!("`{key}` of the state stored at {}", self.destination()),
            None => self.dir().join(key).display().to_string(),
        };
        self.0.store.get(key).await?.map(|bytes| state::decode(&name(), &bytes)).transpose()
    }

    pub(super) async fn write(&self, key: &str, data: &(impl Serialize + Sync)) -> Result<()> {
        self.0.store.put(key, &state::encode(data)?).await
    }

    pub(super) async fn intent(&self) -> Result<Intent> {
        Ok(self.read("state").await?.unwrap_or_default())
    }

    /// The stored revision of this number, if `number` is one and it is still there.
    pub(super) async fn revision(&self, number: Option<u32>) -> Result<Option<Arc<Revision>>> {
        let Some(number) = number else { return Ok(None) };
        let stored: Option<Revision> = self.read(&format!("revision-{number}")).await?;
        Ok(stored.map(|revision| Arc::new(Revision { number, ..revision })))
    }

    /// The intent, and the revision that should run.
    pub(super) async fn current(&self) -> Result<(Intent, Option<Arc<Revision>>)> {
        let intent = self.intent().await?;
        let revision = self.revision(intent.current).await?;
        Ok((intent, revision))
    }

    /// The revision that should run or, after `down`, the last that did.
    pub(super) async fn last_revision(&self, intent: &Intent) -> Result<Option<Arc<Revision>>> {
        let last_run = intent.revisions.iter().rfind(|summary| summary.outcome != Outcome::RolledBack);
        self.revision(intent.current.or(last_run.map(|summary| summary.revision))).await
    }

    /// The revisions of the history that can be read, the latest first.
    pub(super) async fn kept_revisions(&self, intent: &Intent) -> Vec<Arc<Revision>> {
        let reads = intent.revisions.iter().rev().map(|summary| self.revision(Some(summary.revision)));
        futures::future::join_all(reads.collect::<Vec<_>>()).await.into_iter().flatten().flatten().collect()
    }

    /// The revision that should run, for a command that can't do without.
    pub(super) async fn started(&self) -> Result<Arc<Revision>> {
        self.current().await?.1.ok_or_else(|| self.not_started())
    }

    pub(super) fn not_started(&self) -> Error {
        Error::not_found(format!("{} has not been started on {}", self.project(), self.destination()))
            .with_hint("run `octoctl start`")
    }
}

//! One project's operator, whose calls can't hang the suite.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::Suite;
use crate::model::{Span, Volume};
use crate::operator::{Capabilities, Context, Layout, Operator, Unit, UnitSpec};
use crate::{Error, ErrorKind, Result, files, locked};

/// A variable that the operator's caller has, and no unit may get.
pub const CALLERS_VARIABLE: &str = "OCTO_CONFORMANCE_CALLER";

pub struct Project {
    pub context: Context,
    pub operator: Arc<dyn Operator>,
    pub can: Capabilities,
    pub layout: Layout,
    patience: Duration,
    /// The last observation, and when it began.
    seen: tokio::sync::Mutex<Option<(Instant, Vec<Unit>)>>,
    /// The engine begins one change at a time.
    beginning: tokio::sync::Mutex<()>,
    /// The keys of the volumes that units were given.
    volumes: Mutex<BTreeSet<String>>,
}

impl Project {
    pub async fn open(suite: &Suite, mut context: Context) -> Result<Self> {
        context.environment.set(CALLERS_VARIABLE, "leaked");
        let operator = within(suite.patience, "`open`", suite.factory.open(&context)).await?;
        Ok(Self {
            can: operator.capabilities(),
            layout: operator.layout().unwrap_or_else(|| Layout::under(&context.state_dir)),
            context,
            operator,
            patience: suite.patience,
            seen: tokio::sync::Mutex::default(),
            beginning: tokio::sync::Mutex::default(),
            volumes: Mutex::default(),
        })
    }

    pub async fn require_unused(&self) -> Result<()> {
        if self.observe().await?.is_empty() && self.call("volumes", self.operator.volumes()).await?.is_empty() {
            return Ok(());
        }
        Err(Error::usage(format!("the project {} is in use", self.context.project)).with_hint("choose another name"))
    }

    /// Awaits a call of the operator's `method`.
    pub async fn call<T>(&self, method: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
        within(self.patience, &format!("`{method}`"), call).await
    }

    /// An observation that began after this call did. Checks that ask together share one.
    pub async fn observe(&self) -> Result<Vec<Unit>> {
        let asked = Instant::now();
        let observe = async {
            let mut seen = self.seen.lock().await;
            if let Some((_, units)) = seen.as_ref().filter(|(began, _)| *began > asked) {
                return Ok(units.clone());
            }
            let began = Instant::now();
            let units = self.operator.observe().await?;
            *seen = Some((began, units.clone()));
            Ok(units)
        };
        self.call("observe", observe).await
    }

    pub async fn begin(&self, unit: &UnitSpec) -> Result<()> {
        let begin = async {
            let _turn = self.beginning.lock().await;
            self.operator.begin(std::slice::from_ref(unit)).await
        };
        self.call("begin", begin).await
    }

    /// Applies a unit, as a change of its own.
    pub async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        self.begin(unit).await?;
        self.call("apply", self.operator.apply(unit)).await
    }

    /// The volume of this key, which [`Project::clear`] deletes unless its folder was there before.
    pub fn volume(&self, key: &str) -> Volume {
        let mut volumes = locked(&self.volumes);
        // A faulty layout may lead to a folder that holds someone's data.
        if !volumes.contains(key) && !self.volume_folder(key).is_some_and(|folder| folder.exists()) {
            volumes.insert(key.to_owned());
        }
        Volume { name: format!("{}_{key}", self.context.project), ..Volume::default() }
    }

    /// On a host layout: the folder of a volume.
    pub fn volume_folder(&self, key: &str) -> Option<PathBuf> {
        match &self.layout {
            Layout::Host { volumes, .. } => Some(volumes.join(key)),
            Layout::Network { .. } => None,
        }
    }

    /// On a host layout: the folder of a unit's files.
    pub fn files_folder(&self, unit: &str) -> Option<PathBuf> {
        match &self.layout {
            Layout::Host { files, .. } => Some(files.join(unit)),
            Layout::Network { .. } => None,
        }
    }

    /// Deletes the volumes, and what units shared. Each step is tried, whatever became of the others.
    pub async fn clear(&self) -> Result<()> {
        let keys = locked(&self.volumes).clone();
        let mut errors = vec![];
        for key in &keys {
            let removal = self.call("remove_volume", self.operator.remove_volume(key, &self.volume(key))).await;
            errors.extend(removal.err().filter(|error| error.kind() != ErrorKind::Unsupported));
        }
        errors.extend(self.call("teardown", self.operator.teardown(true)).await.err());
        errors.extend(keys.iter().filter_map(|key| files::remove(&self.volume_folder(key)?).err()));
        Error::all(errors)
    }
}

/// Awaits `work`, and makes an error of its panic, or of its taking longer than `limit`.
pub async fn within<T>(limit: Duration, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    match tokio::time::timeout(limit, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(result)) => result.map_err(|error| error.context(what)),
        Ok(Err(panic)) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::failed(format!("{what} panicked: {}", text.unwrap_or("?"))))
        }
        Err(_) => Err(Error::failed(format!("{what} didn't return within {}", Span(limit)))),
    }
}

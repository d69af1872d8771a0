//! Checks an operator against the contract of [`Operator`](crate::operator::Operator), on its real backend.
//!
//! ```
//! # use std::sync::Arc;
//! # use octo_core::operator::Context;
//! # use octo_core::testing::{Memory, conformance::Suite};
//! # #[tokio::main]
//! # async fn main() -> octo_core::Result<()> {
//! # let (factory, scratch) = (Arc::new(Memory::default()), tempfile::tempdir().unwrap());
//! let context = Context::new("conformance", scratch.path(), scratch.path().join("state"));
//! Suite::new(factory, context).run().await
//! # }
//! ```
//!
//! | check | what must hold |
//! |---|---|
//! | lifecycle | `apply`, `stop` and `remove` are idempotent; a second operator sees the same unit; a stop is graceful |
//! | isolation | another project neither sees nor touches the unit |
//! | exit codes | jobs end as `completed` or `failed` with their status; `run` gives status and output |
//! | inputs | variables, arguments and files arrive unchanged |
//! | logs | order, `tail`, `since` and `follow` |
//! | volumes | data outlasts its unit and `teardown`, until `remove_volume` or `teardown` is asked to delete it |
//! | each declared capability | it works |
//!
//! Three capabilities are checked only in part: `front` for a route that leaves the port unpublished, `schedules`
//! for a unit that is stored, and `external_secrets` for a reference in what is rendered.

mod bench;
mod capabilities;
mod required;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use self::bench::Bench;
use crate::operator::{Context, Granularity, OperatorFactory};
use crate::{Error, Result};

/// Fails the check with a message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(crate::Error::failed(format!($($message)+)));
        }
    };
}
use ensure;

/// The checks for one operator. Units are `sh -c` commands, with `echo`, `cat`, `test` and `sleep`.
pub struct Suite {
    factory: Arc<dyn OperatorFactory>,
    context: Context,
    image: Option<String>,
    patience: Duration,
    keeps_empty_lines: bool,
}

impl Suite {
    /// A suite for the operators that `factory` makes from `context`, whose folders must be scratch folders.
    ///
    /// It uses the context's project, and one with `-other` after that name. It refuses to run if either has units
    /// or volumes, and at the end removes all that they have.
    pub fn new(factory: Arc<dyn OperatorFactory>, context: Context) -> Self {
        Self { factory, context, image: None, patience: Duration::from_secs(90), keeps_empty_lines: true }
    }

    /// Names an image that has a shell, such as BusyBox. An operator that runs images needs one.
    #[must_use]
    pub fn with_image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets how long the backend may take to reach a state. The default is 90 seconds.
    #[must_use]
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Expects the backend's log to leave out empty lines, as systemd's journal does.
    #[must_use]
    pub fn dropping_empty_lines(mut self) -> Self {
        self.keeps_empty_lines = false;
        self
    }

    /// Runs the checks. The error names the first that failed, and says what was seen.
    pub async fn run(&self) -> Result<()> {
        let mut beside = self.context.clone();
        beside.project.push_str("-other");
        beside.state_dir.push("other");
        let (bench, other) = (Bench::open(self, self.context.clone()).await?, Bench::open(self, beside).await?);
        bench.require_unused().await?;
        other.require_unused().await?;
        let checked = self.check(&bench, &other).await;
        let cleared = [other.clear().await, bench.clear().await];
        Error::all(checked.err().into_iter().chain(cleared.into_iter().filter_map(Result::err)))
    }

    async fn check(&self, bench: &Bench<'_>, other: &Bench<'_>) -> Result<()> {
        let can = &bench.can;
        let checks: [(&str, bool, BoxFuture<'_, Result<()>>); _] = [
            ("lifecycle", true, required::lifecycle(bench).boxed()),
            ("isolation", true, required::isolation(bench, other).boxed()),
            ("exit codes", true, required::exit_codes(bench).boxed()),
            ("inputs", true, required::inputs(bench).boxed()),
            ("logs", true, required::logs(bench).boxed()),
            ("workloads", can.granularity == Granularity::Workload, capabilities::workloads(bench).boxed()),
            ("images", can.images, capabilities::images(bench).boxed()),
            ("restarts", can.restarts, capabilities::restarts(bench).boxed()),
            ("health", can.health, capabilities::health(bench).boxed()),
            ("exec", can.exec, capabilities::exec(bench).boxed()),
            ("watch", can.watch, capabilities::watch(bench).boxed()),
            ("front", can.front, capabilities::front(bench).boxed()),
            ("sidecars", can.sidecars, capabilities::sidecars(bench).boxed()),
            ("external_secrets", can.external_secrets, capabilities::external_secrets(bench).boxed()),
            ("schedules", can.schedules, capabilities::schedules(bench).boxed()),
            ("volumes", true, required::volumes(bench).boxed()),
        ];
        for (name, _, check) in checks.into_iter().filter(|(_, applies, _)| *applies) {
            let both = check.and_then(|()| bench.remove_units());
            let ended = tokio::time::timeout(self.patience * 4, both).await;
            let result = ended.unwrap_or_else(|_| Err(Error::failed("a call never returned")));
            result.map_err(|error| error.context(format!("conformance check `{name}`")))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fault, Memory};

    async fn check(memory: &Memory) -> Result<()> {
        let scratch = tempfile::tempdir().unwrap();
        let context = Context::new("shop", scratch.path(), scratch.path().join("state"));
        let suite = Suite::new(Arc::new(memory.clone()), context);
        suite.with_image("shell").run().await
    }

    #[tokio::test]
    async fn memory_conforms_with_replicas_and_with_workloads() {
        let (replicas, workloads) = (Memory::new(Granularity::Replica), Memory::new(Granularity::Workload));
        tokio::try_join!(check(&replicas), check(&workloads)).unwrap();
        assert_eq!((replicas.units(), workloads.units()), (vec![], vec![]));
    }

    #[tokio::test]
    async fn a_declared_capability_that_is_missing_fails_by_name() {
        let memory = Memory::default().with_capabilities(|can| can.sidecars = true);
        let error = check(&memory).await.unwrap_err();
        assert!(error.message().starts_with("conformance check `sidecars`"), "{error}");
        assert_eq!(memory.units(), []);
    }

    #[tokio::test]
    async fn a_failed_call_fails_the_suite_and_leaves_nothing() {
        let memory = Memory::default();
        memory.fault_after(1, Fault::FailAfter);
        let error = check(&memory).await.unwrap_err();
        assert!(error.message().starts_with("conformance check `lifecycle`: `apply"), "{error}");
        assert_eq!(memory.units(), []);
    }
}

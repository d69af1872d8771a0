//! Checks an operator against the contract of [`Operator`](crate::operator::Operator), on its real backend.
//!
//! ```no_run
//! # use std::sync::Arc;
//! # use octo_core::operator::Context;
//! # use octo_core::testing::{Memory, conformance::Suite};
//! # #[tokio::main]
//! # async fn main() -> octo_core::Result<()> {
//! # let factory = Arc::new(Memory::default());
//! let scratch = tempfile::tempdir().unwrap();
//! let context = Context::new("conformance", scratch.path(), scratch.path().join("state"));
//! Suite::new(factory, context).run().await
//! # }
//! ```
//!
//! Its units are `sh -c` commands, and it judges by what they print, write and answer. Each [`Verdict`] of its
//! [`Report`] says what that check requires.

mod bench;
mod checks;
mod processes;
mod project;
mod report;
mod runner;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;

pub use self::report::{Outcome, Report, Verdict};
use crate::Result;
use crate::engine::Cancel;
use crate::model::Map;
use crate::operator::{Context, OperatorFactory};

/// The checks for one operator.
pub struct Suite {
    factory: Arc<dyn OperatorFactory>,
    context: Context,
    image: Option<String>,
    patience: Duration,
    outage: Option<Outage>,
    /// Empty means all.
    only: Vec<String>,
    /// The reasons, by check.
    skipped: Map<String>,
    cancel: Cancel,
}

struct Outage {
    begin: Hook,
    end: Hook,
}

type Hook = Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send + Sync>;

impl Suite {
    /// A suite for the operators that `factory` makes from `context`, whose folders must be scratch folders.
    ///
    /// It uses the context's project, and a few more whose names begin with that and `-`. It refuses to run if any
    /// of them has units or volumes. The context's reporter is told as each check ends.
    pub fn new(factory: Arc<dyn OperatorFactory>, context: Context) -> Self {
        Self {
            factory,
            context,
            image: None,
            patience: Duration::from_secs(90),
            outage: None,
            only: vec![],
            skipped: Map::new(),
            cancel: Cancel::default(),
        }
    }

    /// Names an image that has BusyBox's commands. An operator that runs images needs one.
    #[must_use]
    pub fn with_image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets how long a call may take, and the backend to reach a state. The default is 90 seconds.
    #[must_use]
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Enables the check `outage`, which runs last and alone. `begin` makes the backend of the context's project
    /// unreachable, and `end` brings it back. Once `begin` has been called, `end` is too.
    #[must_use]
    pub fn with_outage<B, E>(
        mut self,
        begin: impl Fn() -> B + Send + Sync + 'static,
        end: impl Fn() -> E + Send + Sync + 'static,
    ) -> Self
    where
        B: Future<Output = Result<()>> + Send + 'static,
        E: Future<Output = Result<()>> + Send + 'static,
    {
        self.outage = Some(Outage { begin: Box::new(move || begin().boxed()), end: Box::new(move || end().boxed()) });
        self
    }

    /// Runs only the checks of these names, if there are any. The others are reported as skipped, and one
    /// of these that can't run is an error.
    #[must_use]
    pub fn only(mut self, checks: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.only.extend(checks.into_iter().map(Into::into));
        self
    }

    /// Leaves out the check of this name. It is reported as skipped, with `reason`.
    #[must_use]
    pub fn skipping(mut self, check: impl Into<String>, reason: impl Into<String>) -> Self {
        self.skipped.insert(check.into(), reason.into());
        self
    }

    /// Skips `log-blanks`, for a backend whose log leaves out empty lines, as systemd's journal does.
    #[must_use]
    pub fn dropping_empty_lines(self) -> Self {
        self.skipping("log-blanks", "the backend's log leaves out empty lines")
    }

    /// Has the suite end early when `cancel` is cancelled. It still removes what it made, which dropping it doesn't.
    #[must_use]
    pub fn with_cancel(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// Runs the checks, for a test. The error names every check that failed, with what was expected and seen. Those
    /// that were skipped are printed to stderr.
    pub async fn run(&self) -> Result<()> {
        let report = self.report().await?;
        for verdict in report.with_outcome(Outcome::Skipped) {
            eprintln!("conformance check `{}` was skipped: {}", verdict.check, verdict.reasons.join("; "));
        }
        report.to_result()
    }

    /// Runs the checks, several at a time, and removes what they made. It is an error only if they couldn't begin,
    /// or were cancelled.
    pub async fn report(&self) -> Result<Report> {
        runner::run(self).boxed().await
    }
}

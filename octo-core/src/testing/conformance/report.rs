//! What the suite has found.

use crate::model::{report, words};
use crate::{Error, Result};

report! {
    /// A verdict for every check that the suite has, whether it ran or not.
    pub struct Report {
        /// In the same order at each run.
        checks: Vec<Verdict>,
    }

    /// How one check went.
    pub struct Verdict {
        /// Its name, such as `stop-children`.
        check: String,
        /// What must hold.
        requires: String,
        /// Whether that held.
        outcome: Outcome,
        /// Each fault that it found, or why it was skipped.
        reasons: Vec<String>,
    }
}

words! {
    /// Whether a check held. One that was skipped has shown nothing.
    pub enum Outcome {
        Skipped = "skipped",
        Passed = "passed",
        Failed = "failed",
    }
}

impl Report {
    /// The verdicts that have this outcome.
    pub fn with_outcome(&self, outcome: Outcome) -> impl Iterator<Item = &Verdict> {
        self.checks.iter().filter(move |verdict| verdict.outcome == outcome)
    }

    /// An error if any check failed. It names them all, and has each fault in its details.
    pub fn to_result(&self) -> Result<()> {
        let names = Vec::from_iter(self.with_outcome(Outcome::Failed).map(|verdict| format!("`{}`", verdict.check)));
        if names.is_empty() {
            return Ok(());
        }
        let faults = self
            .with_outcome(Outcome::Failed)
            .flat_map(|verdict| verdict.reasons.iter().map(|reason| format!("{}: {reason}", verdict.check)));
        Err(Error::failed(format!("conformance checks failed: {}", names.join(", "))).with_details(faults))
    }
}

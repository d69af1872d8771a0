//! How much input is accepted, so that no file can take unbounded time or memory.

use std::cell::Cell;

use crate::{Error, Result};

pub(super) const FILE_BYTES: usize = 16 << 20;
pub(super) const NESTING: usize = 128;
pub(super) const INCLUDED_FILES: usize = 1_000;
pub(super) const SERVICES: usize = 10_000;
pub(super) const REPLICAS: i64 = 10_000;
/// The replicas of all services together.
pub(crate) const INSTANCES: u64 = 20_000;
pub(super) const TEMPLATE_BYTES: usize = 1 << 20;
/// A compiled pattern of `regexMatch`.
pub(super) const REGEX_BYTES: usize = 64 << 10;
/// Errors and warnings past this many are not reported.
pub(super) const REPORTS: usize = 50;

/// An allowance of work and of text for one stage of a whole stack.
#[derive(Debug)]
pub(super) struct Budget {
    steps: Cell<usize>,
    bytes: Cell<usize>,
    message: &'static str,
    hint: &'static str,
}

impl Budget {
    /// For the values in all files, with aliases, `extends` and variables expanded.
    pub fn for_files() -> Self {
        Self {
            steps: Cell::new(2_000_000),
            bytes: Cell::new(64 << 20),
            message: "the files hold too much once their aliases and variables are expanded",
            hint: "the limits are about a million keys and values, and 64 MiB of text; look for aliases of aliases",
        }
    }

    /// For templates, env files and port ranges.
    pub fn for_rendering() -> Self {
        Self {
            steps: Cell::new(4_000_000),
            bytes: Cell::new(64 << 20),
            message: "the stack's templates, env files and port ranges give too much output or take too many steps",
            hint: "the limits are 64 MiB and four million steps; look for nested ranges, or text that doubles",
        }
    }

    /// Once this has failed it always does.
    pub fn spend(&self, steps: usize, bytes: usize) -> Result<()> {
        self.steps.set(self.steps.get().saturating_sub(steps));
        self.bytes.set(self.bytes.get().saturating_sub(bytes));
        if self.is_spent() { Err(Error::overdraft(self.message).with_hint(self.hint)) } else { Ok(()) }
    }

    pub fn is_spent(&self) -> bool {
        self.steps.get() == 0 || self.bytes.get() == 0
    }
}

/// Errors and warnings, each once.
#[derive(Clone, Debug, Default)]
pub(super) struct Reports {
    pub errors: Vec<Error>,
    pub warnings: Vec<Error>,
    /// How often an error was reported, repeats included.
    pub faults: usize,
}

impl Reports {
    pub fn error(&mut self, error: Error) {
        self.faults += 1;
        add(&mut self.errors, error);
    }

    pub fn warn(&mut self, warning: Error) {
        add(&mut self.warnings, warning);
    }

    /// The value, or `None` with the error noted.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.error(error)).ok()
    }

    pub fn is_full(&self) -> bool {
        self.errors.len() >= REPORTS
    }

    /// Fails with all errors so far.
    pub fn check(&self) -> Result<()> {
        Error::all(self.errors.iter().cloned())
    }
}

fn add(reports: &mut Vec<Error>, report: Error) {
    if reports.len() < REPORTS
        && !reports.contains(&report)
        && !(report.is_overdraft() && reports.iter().any(Error::is_overdraft))
    {
        reports.push(report);
    }
}

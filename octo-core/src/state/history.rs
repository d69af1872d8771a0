//! The record of revisions and of the runs of actions.

use serde::{Deserialize, Serialize};

use crate::model::{Map, report, words};
use crate::{Environment, Timestamp};

report! {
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
        /// Who asked for it. Earlier releases didn't record that.
        author: Option<Author>,
        /// The git commit of its files, with `-dirty` if they differed from it.
        commit: Option<String>,
    }

    /// Who runs a command.
    pub struct Author {
        /// The name of their account.
        user: String,
        /// The name of their machine.
        host: String,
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
}

words! {
    /// How a revision's change ended. One that is `unfinished` is under way, or was interrupted. One that is
    /// `partial` succeeded, but has a version of some other service that has not been seen good.
    pub enum Outcome {
        Unfinished = "unfinished",
        Good = "good",
        Failed = "failed",
        RolledBack = "rolled-back",
        Partial = "partial",
    }
}

impl Author {
    /// Whoever runs this process with these variables.
    pub fn here(environment: &Environment) -> Self {
        let account = || Some(nix::unistd::User::from_uid(nix::unistd::getuid()).ok()??.name);
        let user = environment.non_empty("USER").map(str::to_owned).or_else(account);
        let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        Self { user: user.unwrap_or_else(|| nix::unistd::getuid().to_string()), host }
    }
}

impl std::fmt::Display for Author {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.user, self.host)
    }
}

/// The last runs of actions, under the key `actions`. They are apart because they run without the lock.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ActionLog {
    pub runs: Vec<ActionRun>,
}

/// Tells which of the revisions' migrations going back doesn't undo.
pub(crate) fn stay_applied<'a>(summaries: impl IntoIterator<Item = &'a RevisionSummary>) -> Vec<String> {
    let steps = summaries.into_iter().flat_map(|it| it.migrations.iter().map(|step| (it.revision, step)));
    let note = |(revision, step): (u32, &Migration)| {
        format!("the init step `{}` of {} ran for revision {revision}, and is not undone", step.step, step.service)
    };
    steps.map(note).collect()
}

//! Runs the checks in their projects, and cleans up after each.

use std::sync::Mutex;

use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, stream};

use super::bench::{Bench, describe};
use super::checks::{ALL, Check, Halt, Place};
use super::project::{Project, within};
use super::{Outcome, Report, Suite, Verdict};
use crate::model::Map;
use crate::{Error, ErrorKind, Result, locked, text};

const AT_ONCE: usize = 8;
/// How many times the suite's patience a whole check may take.
const WAITS: u32 = 8;

struct Runner<'a> {
    suite: &'a Suite,
    shared: Project,
    /// The projects of the checks that have their own, by check.
    own: Map<Project>,
    /// What went wrong while cleaning up.
    left: Mutex<Vec<String>>,
}

pub async fn run(suite: &Suite) -> Result<Report> {
    let runner = Runner::open(suite).await?;
    let (last, mut together): (Vec<_>, Vec<_>) = ALL.iter().partition(|check| check.place == Place::Last);
    // Those with a project of their own take longest.
    together.sort_by_key(|check| check.place != Place::Own);
    let together = Vec::from_iter(together.into_iter().map(|check| runner.judge(check).boxed()));
    let mut checks: Vec<_> = stream::iter(together).buffer_unordered(AT_ONCE).collect().await;
    for check in last {
        checks.push(runner.judge(check).await);
    }
    checks.sort_by_key(|verdict| ALL.iter().position(|check| check.name == verdict.check));

    runner.note_left(runner.shared.clear().await);
    let left = std::mem::take(&mut *locked(&runner.left));
    if suite.cancel.is_cancelled() {
        return Err(Error::new(ErrorKind::Cancelled, "interrupted").with_details(left));
    }
    checks.push(Verdict {
        check: "clean-up".into(),
        requires: "the suite's units and volumes can be removed, and leave no process".into(),
        outcome: if left.is_empty() { Outcome::Passed } else { Outcome::Failed },
        reasons: left,
    });
    Ok(Report { checks })
}

impl<'a> Runner<'a> {
    async fn open(suite: &'a Suite) -> Result<Self> {
        let names = || ALL.iter().map(|check| check.name);
        let mut chosen = suite.only.iter().chain(suite.skipped.keys());
        if let Some(unknown) = chosen.find(|name| !names().any(|known| known == *name)) {
            return Err(
                Error::usage(format!("there is no check `{unknown}`")).with_hint(text::suggest(unknown, names()))
            );
        }
        let shared = Project::open(suite, suite.context.clone()).await?;
        if shared.can.images && suite.image.is_none() {
            let error = Error::usage("this operator runs images, and the suite was given none");
            return Err(error.with_hint("name an image that has BusyBox's commands, such as `busybox`"));
        }
        let mut runner = Self { suite, shared, own: Map::new(), left: Mutex::default() };
        for check in ALL.iter().filter(|check| suite.only.iter().any(|name| name == check.name)) {
            if let Some(reason) = runner.reason_to_skip(check) {
                return Err(Error::usage(format!("the check `{}` can't run: {reason}", check.name)));
            }
        }
        for check in ALL {
            if check.place == Place::Own && runner.reason_to_skip(check).is_none() {
                let mut context = suite.context.clone();
                context.project = format!("{}-{}", context.project, check.name);
                context.state_dir = context.dir.join(format!("state-{}", check.name));
                runner.own.insert(check.name.into(), Project::open(suite, context).await?);
            }
        }
        try_join_all(Vec::from_iter(runner.own.values().chain([&runner.shared]).map(Project::require_unused))).await?;
        Ok(runner)
    }

    fn reason_to_skip(&self, check: &Check) -> Option<String> {
        let Suite { only, skipped, .. } = self.suite;
        if !only.is_empty() && !only.iter().any(|name| name == check.name) {
            return Some("it wasn't chosen".into());
        }
        skipped.get(check.name).cloned().or_else(|| (check.lacks)(&self.shared.can))
    }

    async fn judge(&self, check: &Check) -> Verdict {
        let (outcome, reasons) = match self.reason_to_skip(check) {
            Some(reason) => (Outcome::Skipped, vec![reason]),
            None if self.suite.cancel.is_cancelled() => (Outcome::Skipped, vec![]),
            None => self.attempt(check).await,
        };
        Verdict { check: check.name.into(), requires: check.requires.into(), outcome, reasons }
    }

    async fn attempt(&self, check: &Check) -> (Outcome, Vec<String>) {
        let own = self.own.get(check.name);
        let bench = Bench::new(self.suite, check.name, own.unwrap_or(&self.shared), &self.shared);
        let run =
            within(self.suite.patience.saturating_mul(WAITS), "the check", async { Ok((check.run)(&bench).await) });
        let ended = tokio::select! {
            ended = run => ended.unwrap_or_else(|error| Err(Halt::Failed(error))),
            () = self.suite.cancel.cancelled() => Err(Halt::Skipped("it was interrupted".into())),
        };
        let mut faults = bench.take_faults();
        if let Err(Halt::Failed(error)) = &ended {
            faults.push(describe(error));
        }
        let (outcome, reasons) = match ended {
            _ if !faults.is_empty() => (Outcome::Failed, faults),
            Err(Halt::Skipped(reason)) => (Outcome::Skipped, vec![reason]),
            _ => (Outcome::Passed, vec![]),
        };
        self.suite.context.reporter.note(format!("{}: {outcome}", check.name));

        let after = |error: Error| error.context(format!("after `{}`", check.name));
        for error in bench.clean_up(outcome).await {
            self.note_left(Err(after(error)));
        }
        if let Some(own) = own {
            self.note_left(own.clear().await.map_err(after));
        }
        (outcome, reasons)
    }

    fn note_left(&self, cleared: Result<()>) {
        if let Err(error) = cleared {
            locked(&self.left).extend([&error].into_iter().chain(error.others()).map(describe));
        }
    }
}

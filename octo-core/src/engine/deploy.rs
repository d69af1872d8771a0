//! One revision's way from a plan to its outcome: record it, roll it out, and keep it or go back.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::change::Change;
use super::observer::Snapshot;
use super::orphans::Claim;
use super::plan::{Course, Mode, Planner};
use super::revision::Revision;
use super::rollout::{Failure, Rollout};
use super::runner::Runner;
use super::secrets::Secrets;
use super::state::Intent;
use super::{Action, Applied, ApplyOptions, Outcome, RevisionSummary};
use crate::config::Scale;
use crate::event::EventKind;
use crate::model::{FailureAction, Map};
use crate::{Error, ErrorKind, Result, Timestamp};

const HISTORY: u32 = 20;
pub(super) static NONE: BTreeSet<String> = BTreeSet::new();

/// A request to bring a deployment to a revision.
pub(super) struct Deploy<'a> {
    pub change: &'a Change,
    pub secrets: Arc<Secrets>,
    /// The last good revision.
    pub good: Option<Arc<Revision>>,
    pub options: &'a ApplyOptions,
    pub mode: Mode,
    pub scope: Option<&'a BTreeSet<String>>,
    /// For the history.
    pub cause: String,
    /// The counts of replicas that hold once it has succeeded, if they are to change.
    pub scale: Option<Map<Scale>>,
    /// Set if the revision comes from files.
    pub claim: Option<Claim>,
}

impl Deploy<'_> {
    fn runner(&self, revision: Arc<Revision>) -> Runner {
        Runner::new(&self.change.deployment, revision, self.secrets.clone())
    }

    fn course(&self, revision: &Revision, snapshot: &Snapshot, intent: &Intent) -> Course {
        let (deployment, previous) = (&self.change.deployment, self.good.as_deref());
        Planner {
            deployment,
            revision,
            previous,
            snapshot,
            intent,
            mode: self.mode,
            scope: self.scope,
            restarts: &NONE,
        }
        .course()
    }

    /// `snapshot` is a look that was taken under this change's lock.
    pub async fn run(&self, mut revision: Revision, snapshot: Arc<Snapshot>) -> Result<Applied> {
        let (change, deployment) = (self.change, &self.change.deployment);
        let intent = change.intent().await;
        let fingerprint = revision.fingerprint();
        // The same input again goes on with its revision, unless that failed.
        let same = |summary: &&RevisionSummary| {
            summary.fingerprint == fingerprint && matches!(summary.outcome, Outcome::Good | Outcome::Unfinished)
        };
        let resumed = intent.current.and_then(|number| intent.summary(number)).filter(same);
        revision.number =
            resumed.map_or(intent.revisions.last().map_or(0, |last| last.revision) + 1, |summary| summary.revision);
        let is_news = resumed.is_none_or(|summary| summary.outcome != Outcome::Good);

        let course = self.course(&revision, &snapshot, &intent);
        let changed: Vec<String> = course.plan.changes().map(|planned| planned.name.clone()).collect();
        let (runner, previous) = (self.runner(Arc::new(revision)), self.good.clone().map(|good| self.runner(good)));
        let rollout = Rollout::new(change, &runner, previous.as_ref(), &course, self.mode, self.options, snapshot);
        // The logs of what is replaced are kept, masked.
        self.good.iter().filter(|_| !changed.is_empty()).for_each(|good| self.secrets.teach_masker(good));
        deployment.remember_attempt()?;
        rollout.preflight().await?;
        deployment.remember(|_| true)?;
        rollout.retire_rivals().await?;
        let is_lost = resumed.is_some() && self.good.as_ref().is_none_or(|good| good.number != runner.revision.number);
        if resumed.is_none() || is_lost {
            self.record(&runner.revision, resumed.is_none().then_some(fingerprint), &changed).await?;
        } else {
            self.secrets.save(deployment).await?;
            // A value may have moved into a variable, and must be hidden from now on.
            if self.good.as_ref().is_some_and(|good| good.from_variables != runner.revision.from_variables) {
                deployment.write(&format!("revision-{}", runner.revision.number), &*runner.revision).await?;
            }
        }
        let is_started = |name: &String| {
            let is_covered = self.scope.is_none_or(|scope| scope.contains(name));
            self.mode == Mode::Start && is_covered && !runner.revision.stack.inactive.contains(name)
        };
        let take_over = |intent: &mut Intent| {
            self.stake(intent);
            intent.release(is_started);
        };
        change.update(take_over).await?;

        let outcome = rollout.run().await.and_then(|mut ailing| match self.mode {
            // Going back is a change too, and isn't good if it fails.
            Mode::Restore if !ailing.is_empty() => Err(Failure { service: None, error: ailing.remove(0) }),
            _ => Ok(ailing),
        });
        let ailing = match outcome {
            Ok(ailing) => ailing,
            Err(failure) if is_news => return Err(self.recover(&runner, &rollout, &changed, failure, &intent).await),
            Err(Failure { error, .. }) => {
                let _ = deployment.settle_agent(Some(&runner.revision)).await;
                return Err(error);
            }
        };
        let number = runner.revision.number;
        let commit = |intent: &mut Intent| {
            intent.good = Some(number);
            intent.summary_mut(number).into_iter().for_each(|summary| summary.outcome = Outcome::Good);
            intent.scale = self.scale.clone().unwrap_or_else(|| intent.scale.clone());
        };
        change.update(commit).await?;
        if is_news {
            deployment.emit(EventKind::Updated, None, Some(number), format!("revision {number} is ready"));
        }
        rollout.tidy().await?;
        deployment.settle_agent(Some(&runner.revision)).await?;
        Error::all(ailing)?;
        Ok(Applied { revision: number, changed, notes: vec![] })
    }

    fn stake(&self, intent: &mut Intent) {
        if let Some(Claim { origin, foreign, .. }) = self.claim.clone() {
            intent.origin = Some(origin);
            intent.orphans = foreign;
        }
    }

    /// Stores the revision and makes it the current one. Without `fingerprint` it is in the history already.
    async fn record(&self, revision: &Revision, fingerprint: Option<String>, changed: &[String]) -> Result<()> {
        let (deployment, mut intent) = (&self.change.deployment, self.change.intent().await);
        intent.revisions.extend(fingerprint.map(|fingerprint| {
            RevisionSummary {
                revision: revision.number,
                time: Timestamp::now(),
                cause: self.cause.clone(),
                changed: changed.to_vec(),
                versions: revision
                    .stack
                    .charts
                    .iter()
                    .filter_map(|chart| Some((chart.include.clone(), chart.version.clone()?)))
                    .collect(),
                fingerprint,
                ..RevisionSummary::default()
            }
        }));
        intent.current = Some(revision.number);
        self.stake(&mut intent);
        let limit = revision.stack.octoctl.engine.history.unwrap_or(HISTORY).max(1);
        // A rollback must still know of an irreversible step since the last good revision.
        let bars = |summary: &RevisionSummary| {
            Some(summary.revision) > intent.good && summary.migrations.iter().any(|step| step.irreversible)
        };
        let stays = |summary: &RevisionSummary| {
            summary.revision.saturating_add(limit) > revision.number
                || Some(summary.revision) == intent.good
                || bars(summary)
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = intent.revisions.iter().cloned().partition(stays);
        self.secrets.retain(revision, &kept.iter().map(|summary| summary.revision).collect::<Vec<_>>());
        intent.revisions = kept;

        let key = format!("revision-{}", revision.number);
        futures::try_join!(self.secrets.save(deployment), deployment.write(&key, revision))?;
        for summary in dropped {
            deployment.0.store.delete(&format!("revision-{}", summary.revision)).await?;
        }
        self.change.update(|stored| *stored = intent).await
    }

    /// Goes back from a failed revision as far as is allowed, and gives the error that tells of it all.
    ///
    /// `before` is the intent that this change found.
    async fn recover(
        &self,
        failed: &Runner,
        rollout: &Rollout<'_>,
        changed: &[String],
        failure: Failure,
        before: &Intent,
    ) -> Error {
        let (change, number) = (self.change, failed.revision.number);
        let error = change.deployment.masker().error(failure.error);
        if error.kind() == ErrorKind::Unavailable {
            return error.with_hint(format!(
                "revision {number} is unfinished; run `octoctl start` again once the backend answers"
            ));
        }
        change.deployment.emit(EventKind::Failed, failure.service.as_deref(), Some(number), error.message().to_owned());
        let intent = change.intent().await;
        let since_good = intent.revisions.iter().filter(|summary| Some(summary.revision) > intent.good);
        let irreversible = since_good.flat_map(|summary| &summary.migrations).find(|step| step.irreversible);
        let entry = failure.service.as_ref().and_then(|name| failed.revision.entries.get(name));
        let pauses = entry.is_some_and(|entry| {
            entry.service.update_config().failure_action.unwrap_or_default() != FailureAction::Rollback
        });
        let (back_to, mut hint) = match (&self.good, irreversible) {
            (Some(_), Some(step)) => (
                None,
                format!(
                    "nothing was rolled back, as `{}` of {} is irreversible; mend the cause and run `octoctl start`, or use `octoctl rollback --force`",
                    step.step, step.service
                ),
            ),
            (Some(_), None) if self.options.no_rollback || pauses => {
                (None, "the update was left as it is; `octoctl rollback` undoes it".to_owned())
            }
            (Some(good), None) => (Some(good), format!("rolled back to revision {}", good.number)),
            (None, _) => (
                None,
                "what has started keeps running; mend the cause and run `octoctl start`, or run `octoctl down`"
                    .to_owned(),
            ),
        };
        // The intent comes first, so that a control loop never retries the failed revision.
        let give_up = |intent: &mut Intent| {
            if let Some(good) = back_to {
                intent.current = Some(good.number);
                // Files that failed have taken nothing over. An interrupted change may have recorded them already.
                let was_settled = before.current == before.good;
                intent.origin = if was_settled { before.origin.clone() } else { good.origin.clone() };
                intent.orphans.extend(before.orphans.clone());
                intent.orphans.retain(|name, _| before.orphans.contains_key(name) || !good.entries.contains_key(name));
            }
            if let Some(summary) = intent.summary_mut(number) {
                summary.outcome = if back_to.is_some() { Outcome::RolledBack } else { Outcome::Failed };
                summary.error = Some(error.message().to_owned());
            }
        };
        let undo = async {
            change.update(give_up).await?;
            let resumed = !self.options.no_rollback && irreversible.is_none() && rollout.resume_foreign().await?;
            if let Some(good) = back_to {
                self.go_back(good, failed, changed).await?;
            }
            Ok::<_, Error>(resumed)
        };
        match undo.await {
            Ok(true) if back_to.is_none() => hint = "what the other tool ran is running again".to_owned(),
            Ok(_) => {}
            Err(second) => {
                hint = format!("going back failed too ({second}); run `octoctl start` or `octoctl rollback`")
            }
        }
        let _ = change.deployment.settle_agent(Some(back_to.unwrap_or(&failed.revision))).await;
        let applied = intent.summary(number).map(|summary| stay_applied(&[summary])).unwrap_or_default();
        let own_hint = error.hint().map(str::to_owned);
        let hints: Vec<String> =
            own_hint.into_iter().chain([hint]).chain(applied.into_iter().filter(|_| back_to.is_some())).collect();
        error.with_kind(ErrorKind::Failed).with_hint(hints.join("; "))
    }

    async fn go_back(&self, good: &Arc<Revision>, failed: &Runner, changed: &[String]) -> Result<()> {
        let (change, deployment) = (self.change, &self.change.deployment);
        change.announce(&format!("Rolling back to revision {} of", good.number));
        self.secrets.return_to(good);
        self.secrets.save(deployment).await?;
        let stopped = failed
            .revision
            .entries
            .values()
            .flat_map(|entry| &entry.service.octocompose.init)
            .flat_map(|step| &step.stops);
        let scope: BTreeSet<String> = changed.iter().chain(stopped).cloned().collect();
        self.secrets.ask_again(deployment, good, changed).await?;
        let options = ApplyOptions { timeout: None, no_wait: false, ..self.options.clone() };
        let request = Restore {
            change,
            runner: &self.runner(good.clone()),
            other: Some(failed),
            mode: Mode::Restore,
            scope: Some(&scope),
            restarts: &NONE,
            options: &options,
        };
        request.run().await?;
        let message = format!("revision {} failed, and revision {} runs again", failed.revision.number, good.number);
        deployment.emit(EventKind::RolledBack, None, Some(good.number), message);
        Ok(())
    }
}

/// A request to bring units to a stored revision, recording no new one.
pub(super) struct Restore<'a> {
    pub change: &'a Change,
    pub runner: &'a Runner,
    /// The revision that units of another version belong to.
    pub other: Option<&'a Runner>,
    pub mode: Mode,
    pub scope: Option<&'a BTreeSet<String>>,
    pub restarts: &'a BTreeSet<String>,
    pub options: &'a ApplyOptions,
}

impl Restore<'_> {
    pub async fn run(&self) -> Result<Applied> {
        let Self { change, runner, mode, scope, restarts, .. } = *self;
        let (intent, snapshot, revision) = (change.intent().await, change.observer.now().await?, &*runner.revision);
        let planner = Planner {
            deployment: &change.deployment,
            revision,
            previous: Some(revision),
            snapshot: &snapshot,
            intent: &intent,
            mode,
            scope,
            restarts,
        };
        let course = planner.course();
        let changed: Vec<String> = course.plan.changes().map(|planned| planned.name.clone()).collect();
        let starting: Vec<String> = course
            .plan
            .changes()
            .filter(|planned| planned.action != Action::Remove)
            .map(|planned| planned.name.clone())
            .collect();
        let rollout = Rollout::new(change, runner, self.other, &course, mode, self.options, snapshot.clone());
        let work = async {
            runner.secrets.ask_again(&change.deployment, revision, &starting).await?;
            if !starting.is_empty() {
                change.deployment.refuse_strays().await?;
                rollout.refuse_second_writers().await?;
                rollout.retire_rivals().await?;
            }
            // Only now, since a restart that is refused must leave them stopped.
            if !restarts.is_empty() {
                change.update(|intent| intent.release(|name| restarts.contains(name))).await?;
            }
            rollout.begin().await?;
            let ailing = rollout.run().await.map_err(|failure| failure.error)?;
            rollout.tidy().await?;
            Error::all(ailing)
        };
        work.await?;
        Ok(Applied { revision: revision.number, changed, notes: vec![] })
    }
}

/// Tells which of the revisions' migrations going back doesn't undo.
pub(super) fn stay_applied(summaries: &[&RevisionSummary]) -> Vec<String> {
    let steps = summaries.iter().flat_map(|summary| summary.migrations.iter().map(|step| (summary.revision, step)));
    steps
        .map(|(revision, step)| {
            format!("the init step `{}` of {} ran for revision {revision}, and is not undone", step.step, step.service)
        })
        .collect()
}

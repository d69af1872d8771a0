//! The task of one generation of a Stack: applies it, then makes one pass for each wake-up.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use kube::api::ObjectMeta;
use octo_core::engine::{ApplyOptions, History, Outcome, Reason, Repairer, Repairs, RevisionSummary, Status};
use octo_core::model::Map;
use octo_core::{Backoff, Deployment, Error, Project, Result};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::definitions::{Stack, StackStatus};
use super::dispatch::Shared;
use super::resources::Meta;
use super::sources::Sources;
use super::spec::Spec;
use super::status::{self, Standing, Verdict};
use super::tenant::{Home, Tenant};
use super::{LONGEST_RETRY, backoff, removal};
use crate::api::Marks;
use crate::locked;

/// Changes come in bursts, and each pass costs a round of requests.
const QUIET: Duration = Duration::from_millis(200);
/// The same during a change.
const FOLLOWING: Duration = Duration::from_secs(1);
/// A pass without a wake-up. While a pod is starting, time alone changes the verdict on it.
const RESYNC: Duration = Duration::from_secs(300);
const RECHECK: Duration = Duration::from_secs(15);
/// How long a change may keep other stacks from beginning theirs.
const TURN: Duration = Duration::from_secs(15);
const RETRY_HINT: &str = "edit the Stack, or give its annotation octocompose.dev/retry a new value";

/// Returns when there is nothing left to do for this generation.
pub(super) async fn serve(shared: &Shared, meta: &ObjectMeta, home: &Arc<Home>) -> Result<()> {
    let Some(stack) = shared.resources.refresh::<Stack>(meta).await? else { return Ok(()) };
    let mut board = Board { shared, meta: stack.metadata.clone(), written: stack.status.clone().unwrap_or_default() };
    if stack.metadata.is_deleted() {
        return removal::remove(&mut board, &stack).await;
    }
    let tenant = Spec::read(&stack.spec.raw).and_then(|spec| Tenant::new(shared, meta, spec, Some(home)));
    let project = match &tenant {
        Ok(tenant) => tenant.load().map_err(|error| tenant.spec.describe(&error)),
        Err(error) => Err(Spec::default().describe(error)),
    };
    let is_new = board.written.observed_generation != stack.metadata.generation;
    let (deployment, verdict) = match &project {
        Ok(project) => (project.deployment().clone(), Verdict::Applying),
        Err(message) => {
            if is_new {
                shared.news.warn(meta, "Invalid", message);
            }
            let verdict = Verdict::Invalid(message.clone());
            // Without the finalizer nothing was ever started for it.
            if !stack.metadata.has_finalizer() {
                return board.show(&verdict, None, None, |_| {}).await;
            }
            (Tenant::attach(shared, &stack, Some(home)).await?, verdict)
        }
    };
    let retry = stack.metadata.retry().filter(|retry| board.written.observed_retry.as_deref() != Some(retry));
    if let (Ok(tenant), Ok(project)) = (&tenant, &project) {
        if !stack.metadata.has_finalizer() {
            await_takeover(&mut board, tenant, project).await?;
        }
        shared.resources.set_finalizer(&stack.metadata, true).await?;
        if is_new || retry.is_some() {
            board.show(&verdict, None, None, |_| {}).await?;
        }
    }
    let worker = Worker {
        board,
        apply_at: project.is_ok().then(Instant::now),
        sources: Sources::of(shared, &stack, project.as_ref().ok()),
        input: tenant.ok().zip(project.ok()),
        repairer: deployment.repairer(),
        deployment,
        verdict,
        is_retry: retry.is_some(),
        attempts: backoff(2, LONGEST_RETRY),
    };
    worker.run(home).await
}

/// Waits while a change of what runs under the Stack's name would be refused. Until then that isn't the Stack's, so
/// deleting the Stack leaves it alone.
async fn await_takeover(board: &mut Board<'_>, tenant: &Tenant, project: &Project) -> Result<()> {
    let mut waits = backoff(2, LONGEST_RETRY);
    while project.deployment().history().await?.current.is_some() {
        let Err(refusal) = project.plan(&whole_stack()).await else { break };
        board.show(&Verdict::Retrying(tenant.spec.describe(&refusal)), None, None, |_| {}).await?;
        waits.wait().await;
    }
    Ok(())
}

/// A Stack is the whole of its project.
fn whole_stack() -> ApplyOptions {
    let mut options = ApplyOptions::default();
    options.remove_orphans = true;
    options
}

/// Where a Stack's status is shown.
pub(super) struct Board<'a> {
    pub shared: &'a Shared,
    meta: ObjectMeta,
    written: StackStatus,
}

impl Board<'_> {
    /// Writes the status, if it differs from what is there.
    pub async fn show(
        &mut self,
        verdict: &Verdict,
        seen: Option<&Status>,
        drift: Option<&str>,
        complete: impl FnOnce(&mut StackStatus),
    ) -> Result<()> {
        let mut status = Standing { generation: self.meta.generation.unwrap_or_default(), verdict, seen, drift }
            .after(&self.written);
        complete(&mut status);
        if status != self.written {
            self.shared.resources.set_status::<Stack>(&self.meta, None, &status).await?;
            self.written = status;
        }
        Ok(())
    }

    /// Keeps what the status says of the services true until a change has `ended`. A write is never cut short,
    /// since it could arrive after the next one.
    async fn follow(&mut self, deployment: &Deployment, verdict: &Verdict, home: &Home, ended: &CancellationToken) {
        let mut woken = home.wake.subscribe();
        // Before its first change has ended, it says nothing of them.
        while self.written.services.is_some() {
            let news = async {
                let _ = woken.changed().await;
                sleep(FOLLOWING).await;
                woken.mark_unchanged();
                deployment.status(&[]).await
            };
            let Some(seen) = ended.run_until_cancelled(news).await else { return };
            // The next pass tells of any trouble.
            if let Ok(seen) = seen {
                let _ = self.show(verdict, Some(&seen), None, |_| {}).await;
            }
        }
    }
}

struct Worker<'a> {
    board: Board<'a>,
    /// Unset if the spec is invalid. The last good revision is then kept running.
    input: Option<(Tenant, Project)>,
    deployment: Deployment,
    verdict: Verdict,
    apply_at: Option<Instant>,
    /// The spec is to be applied even if it was the last to fail.
    is_retry: bool,
    attempts: Backoff,
    repairer: Repairer,
    sources: Sources,
}

impl Worker<'_> {
    async fn run(mut self, home: &Home) -> ! {
        *locked(&home.sources) = self.sources.names();
        let mut troubles = backoff(1, RECHECK);
        let mut woken = home.wake.subscribe();
        loop {
            woken.mark_unchanged();
            let next = match self.pass(home).await {
                Ok(next) => {
                    troubles.reset();
                    next
                }
                Err(error) => {
                    if troubles.is_fresh() {
                        self.board.shared.news.warn(&self.board.meta, "Trouble", error.message());
                    }
                    Instant::now() + troubles.next_wait()
                }
            };
            let _ = timeout_at(self.apply_at.map_or(next, |at| at.min(next)), woken.changed()).await;
            sleep(QUIET).await;
        }
    }

    /// Gives the time of the next pass, should nothing come before.
    async fn pass(&mut self, home: &Home) -> Result<Instant> {
        let has_new_value = self.sources.look(&self.deployment).await?;
        if has_new_value {
            self.verdict = Verdict::Applying;
            self.apply_at = Some(Instant::now());
            self.board.show(&self.verdict, None, None, |_| {}).await?;
        }
        if self.apply_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.apply(home).await;
        }
        let mut seen = self.look().await?;
        if matches!(self.verdict, Verdict::Applied(number) if seen.revision != Some(number)) {
            // Someone ran `octoctl start`, `rollback` or `down`, but the Stack has the last word.
            self.verdict = Verdict::Applying;
            self.apply_at = Some(Instant::now());
        }
        let mut repairs = Repairs::default();
        if self.verdict != Verdict::Applying && seen.revision.is_some() {
            repairs = in_turn_of(&self.board.shared.looks, self.repairer.pass(), pending()).await?;
            self.tell(&repairs);
        }
        if repairs.is_locked_out {
            // Someone is at work with octoctl, and what they are in the middle of looks like drift.
            return Ok(Instant::now() + Duration::from_secs(1));
        }
        if !repairs.drifted.is_empty() || !repairs.repaired.is_empty() {
            seen = self.look().await?;
        }
        self.show(&seen, describe(&repairs.drift).as_deref()).await?;
        let is_waiting = seen.revision.is_some() && status::unready(&seen).is_some();
        let regular = if is_waiting { RECHECK } else { RESYNC };
        Ok(Instant::now() + repairs.again_in.unwrap_or(regular).min(regular))
    }

    async fn look(&self) -> Result<Status> {
        let _turn = self.board.shared.looks.acquire().await;
        self.deployment.status(&[]).await
    }

    fn tell(&self, repairs: &Repairs) {
        let news = &self.board.shared.news;
        let meta = &self.board.meta;
        if let Some(drift) = describe(&repairs.drifted) {
            news.warn(meta, "Drifted", &drift);
        }
        for error in &repairs.errors {
            news.warn(meta, "RepairFailed", error.message());
        }
        if !repairs.repaired.is_empty() {
            news.tell(meta, "Repaired", &repairs.repaired.join(", "));
        }
    }

    async fn show(&mut self, seen: &Status, drift: Option<&str>) -> Result<()> {
        let warnings = self.input.as_ref().map(|(tenant, _)| tenant.warnings()).unwrap_or_default();
        let retry = self.board.meta.retry().map(str::to_owned).filter(|_| !self.is_retry);
        let complete = |status: &mut StackStatus| {
            status.warnings = Some(warnings);
            status.observed_retry = retry.or(status.observed_retry.take());
        };
        self.board.show(&self.verdict, Some(seen), drift, complete).await
    }

    async fn apply(&mut self, home: &Home) {
        let Some((tenant, project)) = &self.input else { return };
        let change =
            in_turn_of(&self.board.shared.changes, attempt(project, self.is_retry), tenant.under_way.notified());
        let ended = CancellationToken::new();
        let change = async {
            let _ending = ended.drop_guard_ref();
            change.await
        };
        let (result, ()) = tokio::join!(change, self.board.follow(&self.deployment, &self.verdict, home, &ended));
        let (verdict, tries_again) = match result {
            Ok(Attempt::Applied(number)) => (Verdict::Applied(number), false),
            Ok(Attempt::Failed { history, error }) => {
                self.is_retry = false;
                let last = history.revisions.last().cloned().unwrap_or_default();
                let cause = error.map(|error| tenant.spec.describe(&error)).or(last.error).unwrap_or_default();
                let (number, tries_again) = (last.revision, is_harmless_to_repeat(&history));
                let verdict = match (last.outcome, history.current) {
                    (Outcome::RolledBack, Some(good)) => Verdict::RolledBack(format!(
                        "revision {number} failed, and was rolled back to revision {good}; {RETRY_HINT}: {cause}"
                    )),
                    _ if tries_again => Verdict::Failed(format!("the start failed, and will be tried again: {cause}")),
                    _ => Verdict::Failed(format!(
                        "revision {number} failed, and is left as it is; {RETRY_HINT}: {cause}"
                    )),
                };
                (verdict, tries_again)
            }
            Err(error) => {
                let verdict = Verdict::Retrying(tenant.spec.describe(&error));
                if verdict != self.verdict {
                    self.board.shared.news.warn(&self.board.meta, "Retrying", &tenant.spec.describe(&error));
                }
                (verdict, true)
            }
        };
        if matches!(verdict, Verdict::Applied(_)) {
            self.is_retry = false;
            self.attempts.reset();
        }
        self.apply_at = tries_again.then(|| Instant::now() + self.attempts.next_wait());
        self.verdict = verdict;
    }
}

fn describe(drift: &Map<Reason>) -> Option<String> {
    let causes: Vec<String> = drift.iter().map(|(service, reason)| format!("{service}: {reason}")).collect();
    (!causes.is_empty()).then(|| causes.join("; "))
}

enum Attempt {
    Applied(u32),
    /// The spec is the history's last revision, which failed: now, with `error`, or before.
    Failed {
        history: History,
        error: Option<Error>,
    },
}

/// An error means that no revision has failed, so there is no reason not to try again.
async fn attempt(project: &Project, is_retry: bool) -> Result<Attempt> {
    let before = project.deployment().history().await?;
    let options = whole_stack();
    // With no current revision, what failed was an earlier Stack of this name.
    let outcome = if is_retry || before.current.is_none() || is_harmless_to_repeat(&before) {
        project.apply(&options).await.map(Some)
    } else {
        project.converge(&options).await
    };
    let error = match outcome {
        Ok(Some(applied)) => return Ok(Attempt::Applied(applied.revision)),
        Ok(None) => return Ok(Attempt::Failed { history: before, error: None }),
        Err(error) => error,
    };
    let history = project.deployment().history().await?;
    let last = history.revisions.last();
    if last.is_some_and(has_failed) && last != before.revisions.last() {
        return Ok(Attempt::Failed { history, error: Some(error) });
    }
    Err(error)
}

fn has_failed(summary: &RevisionSummary) -> bool {
    matches!(summary.outcome, Outcome::Failed | Outcome::RolledBack)
}

/// Whether a stack has failed without ever having run. What it lacks, such as a Secret or an image, often comes a
/// moment after it, and there is nothing yet to disturb.
fn is_harmless_to_repeat(history: &History) -> bool {
    let is_harmless = |summary: &RevisionSummary| {
        matches!(summary.outcome, Outcome::Failed | Outcome::Unfinished)
            && !summary.migrations.iter().any(|step| step.irreversible)
    };
    let ended_badly = history.revisions.last().is_some_and(|last| last.outcome == Outcome::Failed);
    ended_badly && history.revisions.iter().all(is_harmless)
}

/// Does a change once fewer than the most are under way.
pub(super) async fn in_turn<T>(shared: &Shared, change: impl Future<Output = T>) -> T {
    in_turn_of(&shared.changes, change, pending()).await
}

/// One that takes long, or has come to `waiting`, goes on but no longer counts.
async fn in_turn_of<T>(turns: &Semaphore, change: impl Future<Output = T>, waiting: impl Future<Output = ()>) -> T {
    let turn = turns.acquire().await;
    let mut change = Box::pin(change);
    tokio::select! {
        done = &mut change => return done,
        _ = tokio::time::timeout(TURN, waiting) => drop(turn),
    }
    change.await
}

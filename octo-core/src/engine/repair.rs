//! One pass of a control loop over the stored revision.

use std::sync::Arc;

use super::change::{Change, REPAIR};
use super::deploy::{Deploy, NONE, Restore};
use super::observer::Snapshot;
use super::plan::{Mode, Planner};
use super::revision::Revision;
use super::state::Intent;
use super::{Action, Applied, ApplyOptions, Cancel, Deployment, Outcome, Plan};
use crate::Result;

impl Deployment {
    /// What differs from the current revision, leaving out manual stops and what ended by its own policy.
    /// It writes nothing.
    pub async fn drift(&self) -> Result<Plan> {
        let ((intent, revision), snapshot) = futures::try_join!(self.current(), self.snapshot())?;
        Ok(revision.map(|revision| self.drift_in(&intent, &revision, &snapshot)).unwrap_or_default())
    }

    /// As [`Deployment::drift`], from what is given.
    pub(super) fn drift_in(&self, intent: &Intent, revision: &Revision, snapshot: &Snapshot) -> Plan {
        let planner = Planner {
            deployment: self,
            revision,
            previous: Some(revision),
            snapshot,
            intent,
            mode: Mode::Repair,
            scope: None,
            restarts: &NONE,
        };
        let mut plan = planner.course().plan;
        // A change that failed and was left as it is, is a person's to finish.
        plan.services.retain(|planned| planned.action != Action::Keep && intent.outcome() != Some(Outcome::Failed));
        plan
    }

    /// Undoes [`Deployment::drift`], or finishes an interrupted change.
    ///
    /// While another command is at work, the error is [`Locked`](crate::ErrorKind::Locked) at once.
    pub async fn repair(&self, cancel: &Cancel) -> Result<Applied> {
        self.bring_back(REPAIR, Mode::Repair, cancel).await
    }

    /// Starts every service of the current revision that wasn't stopped by hand, in order, as after a reboot.
    pub async fn restore(&self, cancel: &Cancel) -> Result<Applied> {
        self.bring_back("restore", Mode::Restore, cancel).await
    }

    /// The variables of the current revision's `octoctl.prompts`.
    pub async fn prompted(&self) -> Result<Vec<String>> {
        let revision = self.current().await?.1;
        Ok(revision
            .iter()
            .flat_map(|revision| &revision.stack.octoctl.prompts)
            .map(|prompt| prompt.var.clone())
            .collect())
    }

    async fn bring_back(&self, purpose: &str, mode: Mode, cancel: &Cancel) -> Result<Applied> {
        let change = Change::begin(self, purpose, cancel).await?;
        let options = ApplyOptions { cancel: cancel.clone(), ..ApplyOptions::default() };
        let work = async {
            let intent = change.load().await?;
            let revision = self.revision(intent.current).await?.ok_or_else(|| self.not_started())?;
            if mode == Mode::Restore {
                change.announce("Restoring");
            }
            match intent.summary(revision.number).map(|summary| (summary.outcome, summary.cause.clone())) {
                Some((Outcome::Unfinished, cause)) => {
                    let (secrets, good) = (Arc::new(self.open_secrets().await?), self.revision(intent.good).await?);
                    secrets.ask_again(self, &revision, &revision.entries.keys().cloned().collect::<Vec<_>>()).await?;
                    let mode = if cause.starts_with("rollback") { Mode::Restore } else { Mode::Converge };
                    let deploy = Deploy {
                        change: &change,
                        secrets,
                        good,
                        options: &options,
                        mode,
                        scope: None,
                        cause,
                        scale: Some(revision.scale.clone()),
                        claim: None,
                    };
                    deploy.run(Revision::clone(&revision), change.observer.now().await?).await
                }
                Some((Outcome::Failed, _)) if mode == Mode::Repair => {
                    Ok(Applied { revision: revision.number, ..Applied::default() })
                }
                _ => {
                    let runner = self.runner(revision.clone()).await?;
                    let restored = Restore {
                        change: &change,
                        runner: &runner,
                        other: None,
                        mode,
                        scope: None,
                        restarts: &NONE,
                        options: &options,
                    }
                    .run()
                    .await;
                    self.settle_agent(Some(&revision)).await.and(restored)
                }
            }
        };
        let result = change.guard(work).await;
        change.end(result).await
    }
}

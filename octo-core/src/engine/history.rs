//! Earlier revisions: listing them, comparing them, and going back to one.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::change::Change;
use super::deploy::{Deploy, NONE, stay_applied};
use super::diff::Comparison;
use super::origin::Provenance;
use super::plan::{Mode, Planner};
use super::revision::Revision;
use super::state::{ActionLog, Intent};
use super::{Applied, ApplyOptions, Deployment, FieldChange, History, Outcome, Plan, RevisionSummary};
use crate::event::EventKind;
use crate::{Error, Result};

impl Deployment {
    /// The kept revisions, and the last runs of actions.
    pub async fn history(&self) -> Result<History> {
        let (intent, log) = futures::try_join!(self.intent(), self.read::<ActionLog>("actions"))?;
        Ok(History { current: intent.current, revisions: intent.revisions, actions: log.unwrap_or_default().runs })
    }

    /// What differs between two revisions. Values that came from variables and env files are hidden.
    pub async fn diff(&self, from: u32, to: u32) -> Result<Vec<FieldChange>> {
        self.compare(from, to, false).await
    }

    /// As [`Deployment::diff`]. With `reveal` no value is hidden but a secret's.
    pub async fn compare(&self, from: u32, to: u32, reveal: bool) -> Result<Vec<FieldChange>> {
        let intent = self.intent().await?;
        let (old, new) = futures::try_join!(self.kept(&intent, from), self.kept(&intent, to))?;
        Ok(Comparison { old: &old, new: &new, reveal }.all())
    }

    /// What [`Deployment::rollback`] would do. It writes nothing.
    pub async fn plan_rollback(&self, revision: Option<u32>, options: &ApplyOptions) -> Result<Plan> {
        let ((intent, current), snapshot) = futures::try_join!(self.current(), self.snapshot())?;
        self.check_origin_in(&Ok(intent.clone())).await?;
        let (revision, _) = self.rollback_target(&intent, revision, options.force).await?;
        let provenance = Provenance { intent: &intent, revision: current.as_deref(), snapshot: &snapshot };
        let scope = self.rollback_scope(&revision, provenance)?;
        let planner = Planner {
            deployment: self,
            revision: &revision,
            previous: current.as_deref(),
            snapshot: &snapshot,
            intent: &intent,
            mode: Mode::Restore,
            scope: Some(&scope),
            restarts: &NONE,
        };
        Ok(planner.explained(options.reveal))
    }

    /// The services that going back to `target` may touch. A revision is whole, so it is refused if it has another
    /// version of one that the caller's files don't stand for.
    fn rollback_scope(&self, target: &Revision, provenance: Provenance<'_>) -> Result<BTreeSet<String>> {
        let all: BTreeSet<&String> = target.entries.keys().chain(provenance.snapshot.services.keys()).collect();
        let (scope, others) = self.split_orphans(all.into_iter().cloned().collect(), provenance);
        let version = |revision: &Revision, name: &String| {
            revision.entries.get(name).map(|it| (it.hashes.clone(), it.replicas()))
        };
        let differs =
            |name: &String| version(target, name) != provenance.revision.and_then(|current| version(current, name));
        let touched: Vec<String> = others.into_iter().filter(differs).collect();
        if touched.is_empty() {
            return Ok(scope.into_iter().collect());
        }
        let message = format!(
            "going back to revision {} would change {}, which these files don't declare or enable",
            target.number,
            touched.join(", ")
        );
        Err(Error::usage(message).with_hint("give the files that the stack was started with"))
    }

    /// Goes back to `revision`, or to the last good one before the current, as a new revision.
    ///
    /// It needs no files and no network, and runs no `init` step or job.
    pub async fn rollback(&self, revision: Option<u32>, options: &ApplyOptions) -> Result<Applied> {
        let change = Change::begin(self, "rollback", &options.cancel).await?;
        let work = async {
            let intent = change.load().await?;
            let (revision, notes) = self.rollback_target(&intent, revision, options.force).await?;
            let (current, snapshot) = futures::try_join!(self.revision(intent.current), change.observer.now())?;
            let provenance = Provenance { intent: &intent, revision: current.as_deref(), snapshot: &snapshot };
            let scope = self.rollback_scope(&revision, provenance)?;
            change.announce(&format!("Rolling back to revision {} of", revision.number));
            let secrets = Arc::new(self.open_secrets().await?);
            secrets.ask_again(self, &revision, &revision.entries.keys().cloned().collect::<Vec<_>>()).await?;
            secrets.return_to(&revision);
            let (cause, good) = (format!("rollback to {}", revision.number), self.revision(intent.good).await?);
            let options = ApplyOptions { force: false, ..options.clone() };
            let deploy = Deploy {
                change: &change,
                secrets,
                good,
                options: &options,
                mode: Mode::Restore,
                scope: Some(&scope),
                cause,
                scale: Some(revision.scale.clone()),
                claim: None,
            };
            let applied = deploy.run(Revision::clone(&revision), snapshot).await?;
            self.emit(
                EventKind::RolledBack,
                None,
                Some(applied.revision),
                format!("rolled back to revision {}", revision.number),
            );
            self.settle_agent(Some(&revision)).await?;
            Ok(Applied { notes, ..applied })
        };
        let result = change.guard(work).await;
        change.end(result).await
    }

    /// The revision to go back to, and which migrations that doesn't undo.
    async fn rollback_target(
        &self,
        intent: &Intent,
        asked: Option<u32>,
        force: bool,
    ) -> Result<(Arc<Revision>, Vec<String>)> {
        let current = intent.current.ok_or_else(|| self.not_started())?;
        let now = intent.summary(current).map(|summary| &summary.fingerprint);
        let is_earlier = |summary: &&RevisionSummary| {
            summary.outcome == Outcome::Good && summary.revision < current && Some(&summary.fingerprint) != now
        };
        let none =
            || Error::not_found("there is no earlier good revision").with_hint("`octoctl history` lists the revisions");
        let number =
            asked.or(intent.revisions.iter().rfind(is_earlier).map(|summary| summary.revision)).ok_or_else(none)?;
        let revision = self.kept(intent, number).await?;
        let later: Vec<&RevisionSummary> =
            intent.revisions.iter().filter(|summary| summary.revision > number).collect();
        if let Some(step) =
            later.iter().flat_map(|summary| &summary.migrations).find(|step| step.irreversible && !force)
        {
            return Err(Error::failed(format!(
                "`{}` of {} ran after revision {number}, and is irreversible",
                step.step, step.service
            ))
            .with_hint("restore the data first if the old version can't read it, then add --force"));
        }
        Ok((revision, stay_applied(&later)))
    }

    pub(super) async fn kept(&self, intent: &Intent, number: u32) -> Result<Arc<Revision>> {
        self.revision(intent.summary(number).map(|summary| summary.revision)).await?.ok_or_else(|| {
            let kept: Vec<String> = intent.revisions.iter().map(|summary| summary.revision.to_string()).collect();
            Error::usage(format!("there is no revision {number}")).with_hint(if kept.is_empty() {
                "there are none".to_owned()
            } else {
                format!("there are: {}", kept.join(", "))
            })
        })
    }
}

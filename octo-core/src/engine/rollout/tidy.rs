//! What follows a rollout: removing what was replaced, and handing back what was taken over.

use futures::future::try_join_all;

use super::Rollout;
use crate::engine::observer::Seen;
use crate::engine::revision::Entry;
use crate::engine::{Action, pin};
use crate::event::{EventKind, Phase};
use crate::operator::{Identity, Role, UnitSpec};
use crate::{Result, Timestamp};

/// A user's one-off that ended this long ago has nobody waiting for its status.
const ABANDONED: jiff::SignedDuration = jiff::SignedDuration::from_secs(60);

impl Rollout<'_> {
    /// Removes the units that are no longer wanted, and brings the backend's schedules up to date.
    pub async fn tidy(&self) -> Result<()> {
        let is_quiet = self.course.plan.changes().next().is_none() || self.before.services.is_empty();
        let snapshot = if is_quiet { self.before.clone() } else { self.change.observer.now().await? };
        let stopped = self.change.intent().await.stopped;
        let mut schedules: Vec<(&Entry, UnitSpec)> = vec![];
        for entry in self
            .stages
            .keys()
            .filter(|name| !stopped.contains(*name))
            .filter_map(|name| self.runner.revision.entries.get(name))
        {
            schedules.extend(self.runner.schedules(entry)?.into_iter().map(|spec| (&**entry, spec)));
        }
        let is_scheduled = |unit: &Identity| schedules.iter().any(|(_, spec)| spec.identity.name == unit.name);
        let is_litter = |seen: &&Seen| {
            let (identity, entry) =
                (&seen.unit.identity, self.runner.revision.entries.get(&seen.unit.identity.service));
            let Some((action, _)) = self.stages.get(&identity.service) else {
                return entry.is_none() && identity.role == Role::Schedule;
            };
            let is_old = |instance: &crate::operator::Instance| {
                instance.started.is_none_or(|started| Timestamp::now().duration_since(started) > ABANDONED)
            };
            match (identity.role, entry) {
                (Role::Schedule, _) => !is_scheduled(identity),
                (Role::Step, _) => seen.unit.has_ended() && self.mode.runs_steps(),
                (Role::Run, _) => seen.unit.has_ended() && seen.unit.instances.iter().all(is_old),
                _ if *action == Action::Remove => true,
                // Until its successor exists, it holds anonymous volumes, and shows how a job ended.
                (_, Some(entry)) => {
                    let succeeds = |other: &Seen| {
                        entry.is_current(other)
                            && other.unit.identity.replica == identity.replica.min(entry.replicas().saturating_sub(1))
                    };
                    !entry.is_current(seen)
                        && (seen.unit.has_ended() || entry.is_job())
                        && snapshot.members(&identity.service).any(succeeds)
                }
                (_, None) => false,
            }
        };
        try_join_all(snapshot.units().filter(is_litter).map(|seen| self.change.remove_unit(seen)).collect::<Vec<_>>())
            .await?;
        for planned in self.course.plan.changes().filter(|planned| planned.action == Action::Remove) {
            self.deployment.reporter().phase(&planned.name, Phase::Removed, "");
            self.deployment.emit(
                EventKind::Removed,
                Some(&planned.name),
                Some(self.runner.revision.number),
                format!("{} removed", planned.name),
            );
        }
        for (entry, spec) in &schedules {
            if snapshot
                .find(entry.target(), &spec.identity)
                .is_none_or(|unit| unit.identity.hash != spec.identity.hash || unit.drift.is_some() || unit.stopped)
            {
                self.runner.target(entry)?.operator.apply(spec).await?;
            }
        }
        if self.mode.runs_steps() && self.deployment.0.targets.len() > 1 {
            let revision = &self.runner.revision;
            self.deployment.remember(|name| {
                revision.stack.octoctl.targets.contains_key(name) || snapshot.units().any(|seen| seen.target == name)
            })?;
        }
        Ok(())
    }

    /// Puts back the units of another tool that this rollout took the place of. Says whether there were any.
    pub async fn resume_foreign(&self) -> Result<bool> {
        let taken: Vec<&Seen> = self
            .course
            .plan
            .changes()
            .flat_map(|planned| self.before.members(&planned.name))
            .filter(|seen| seen.unit.foreign)
            .collect();
        if taken.is_empty() {
            return Ok(false);
        }
        let snapshot = self.change.observer.now().await?;
        for seen in &taken {
            let service = &seen.unit.identity.service;
            self.deployment.front_hold(service, &[]).await?;
            try_join_all(
                snapshot
                    .members(service)
                    .filter(|ours| !ours.unit.foreign)
                    .map(|ours| self.change.remove_unit(ours))
                    .collect::<Vec<_>>(),
            )
            .await?;
        }
        for seen in taken.iter().filter(|seen| !seen.unit.has_ended()) {
            self.deployment.target(&seen.target)?.operator.resume(&seen.unit.identity).await?;
        }
        Ok(true)
    }
}

impl crate::engine::runner::Runner {
    /// The units through which the backend keeps the entry's schedules.
    pub fn schedules(&self, entry: &Entry) -> Result<Vec<UnitSpec>> {
        let kept = entry
            .service
            .octocompose
            .actions
            .iter()
            .filter(|(_, action)| self.deployment.backend_schedules(entry, action));
        let unit = |(name, action): (&String, &crate::model::Action)| {
            let hash = pin::digest(&(entry.hash(0), action, &entry.secrets));
            let identity = Identity {
                name: format!("{}-{name}", entry.name),
                role: Role::Schedule,
                hash,
                ..self.member(entry, 0)?
            };
            let params = crate::engine::action::parameters(name, action, &Default::default())?;
            Ok(UnitSpec {
                schedule: action.schedule.clone(),
                ..self.action_unit(entry, action, &identity, &params, &Default::default())?
            })
        };
        kept.map(unit).collect()
    }
}

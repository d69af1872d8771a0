//! Runs actions by their cron rules, where the backend doesn't.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::ActiveRevision;
use crate::Timestamp;
use crate::cron::Rule;
use crate::drive::action;
use crate::drive::site::Site;
use crate::event::EventKind;
use crate::revision::entry::Entry;
use crate::state::DeploymentState;

pub(super) struct Schedules {
    /// Rules have been served up to this time. What fell due while no agent ran is not made up for.
    served: Timestamp,
    runs: JoinSet<()>,
}

impl Default for Schedules {
    fn default() -> Self {
        Self { served: Timestamp::now(), runs: JoinSet::new() }
    }
}

impl Schedules {
    pub fn run_due(&mut self, active: Option<&Arc<ActiveRevision>>, state: &DeploymentState) {
        let now = Timestamp::now();
        // A clock that is set back runs nothing twice.
        if now.as_second() / 60 <= self.served.as_second() / 60 {
            return;
        }
        let since = std::mem::replace(&mut self.served, now);
        while self.runs.try_join_next().is_some() {}
        let Some(active) = active else { return };
        for entry in active.revision.entries.values().filter(|entry| !state.goal.is_stopped(&entry.name)) {
            for (name, rule) in own(active.deployment.site(), entry.as_ref()) {
                if rule.next_after(since).is_some_and(|next| next <= now) {
                    self.runs.spawn(run(active.clone(), entry.clone(), name.clone()));
                }
            }
        }
    }
}

/// The service's scheduled actions that its backend doesn't run.
pub(super) fn own<'a>(site: &Site, entry: &'a Entry) -> impl Iterator<Item = (&'a String, Rule)> + use<'a> {
    let backends = site.target(entry.target()).map(|target| entry.backend_schedules(target)).unwrap_or_default();
    let actions = entry.service.octocompose.actions.iter();
    let own = actions.filter(move |(name, _)| !backends.iter().any(|(kept, _)| kept == name));
    own.filter_map(|(name, action)| Some((name, action.schedule.as_ref()?.parse().ok()?)))
}

/// Nobody is watching, so a failure is an event that can be sent.
async fn run(active: Arc<ActiveRevision>, entry: Arc<Entry>, name: String) {
    let how = match async { action::run_scheduled(active.runner().await?, &entry, &name).await }.await {
        Ok(run) if run.exit_code == 0 => return,
        Ok(run) => format!("failed with status {}", run.exit_code),
        Err(error) => format!("didn't run to its end: {error}"),
    };
    let message = format!("the scheduled action {name} of {} {how}", entry.name);
    active.deployment.site().emit(EventKind::Failed, Some(&entry.name), Some(active.revision.number), message);
}

//! Runs actions by their cron rules, where the backend doesn't.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::Duty;
use crate::Timestamp;
use crate::cron::Rule;
use crate::engine::state::Intent;
use crate::event::EventKind;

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
    pub fn run_due(&mut self, duty: Option<&Arc<Duty>>, intent: &Intent) {
        let now = Timestamp::now();
        // A clock that is set back runs nothing twice.
        if now.as_second() / 60 <= self.served.as_second() / 60 {
            return;
        }
        let since = std::mem::replace(&mut self.served, now);
        while self.runs.try_join_next().is_some() {}
        let Some(duty) = duty else { return };
        for entry in duty.revision.entries.values().filter(|entry| !intent.stopped.contains(&entry.name)) {
            for (name, action) in &entry.service.octocompose.actions {
                let next = action.schedule.as_ref().and_then(|rule| rule.parse::<Rule>().ok()?.next_after(since));
                if next.is_none_or(|next| next > now) || duty.deployment.backend_schedules(entry, action) {
                    continue;
                }
                let (duty, entry, name) = (duty.clone(), entry.clone(), name.clone());
                self.runs.spawn(async move {
                    if let Err(error) = async { duty.runner().await?.run_scheduled(&entry, &name).await }.await {
                        let message = format!("the scheduled action {name} of {} didn't run: {error}", entry.name);
                        duty.deployment.emit(EventKind::Failed, Some(&entry.name), Some(duty.revision.number), message);
                    }
                });
            }
        }
    }
}

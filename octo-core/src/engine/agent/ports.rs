//! Stops a process that begins to listen too widely after its start has ended.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Duty, Task};
use crate::engine::observer::Snapshot;
use crate::{ErrorKind, Timestamp};

/// Most programs open their ports soon, so for this long after a start they are looked at in every tick.
const YOUTH: jiff::SignedDuration = jiff::SignedDuration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Ports {
    looked: Option<Instant>,
    stopping: Option<Task>,
}

impl Ports {
    pub fn guard(&mut self, duty: &Arc<Duty>, snapshot: &Snapshot) {
        let starts = snapshot.units().flat_map(|seen| &seen.unit.instances).filter_map(|instance| instance.started);
        let has_young = starts.max().is_some_and(|started| Timestamp::now().duration_since(started) < YOUTH);
        let is_due = has_young || self.looked.is_none_or(|looked| looked.elapsed() >= PAUSE);
        if !is_due || self.stopping.as_ref().is_some_and(|task| !task.0.is_finished()) {
            return;
        }
        self.looked = Some(Instant::now());
        let all = duty.revision.entries.values().map(AsRef::as_ref);
        let entries: Vec<_> = all.filter(|entry| duty.deployment.has_private_port(entry)).collect();
        if entries.is_empty() || duty.deployment.exposures(&entries, snapshot).is_empty() {
            return;
        }
        let duty = duty.clone();
        self.stopping = Some(Task::spawn(async move {
            match duty.deployment.stop_exposed(&duty.revision).await {
                // A change under way looks for itself, and the next tick tries again.
                Err(error) if error.kind() != ErrorKind::Locked => duty.deployment.reporter().warn(error),
                _ => {}
            }
        }));
    }
}

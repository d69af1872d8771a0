//! Taking one snapshot after another, without listing again what can't have changed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use octo_core::Result;
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;

use crate::api::{Api, Counts, Deeds, Kind, Marks};
use crate::names::{PARTS, Scope};
use crate::snapshot::{ESSENTIAL, Snapshot};

/// For how long a watch's silence is taken to mean that nothing has changed.
const TRUSTED_FOR: Duration = Duration::from_secs(10);
/// The watches miss these: claims aren't watched, and an autoscaler may be anyone's.
const UNWATCHED: [Kind; 2] = [Kind::PersistentVolumeClaim, Kind::HorizontalPodAutoscaler];

/// A watch that has failed tries again within this time, and fails again or catches up.
const DOUBTED_FOR: Duration = Duration::from_secs(90);

/// What someone else's watches have seen of the deployment's objects.
#[derive(Clone, Default)]
pub(crate) struct Watched {
    pub changes: Counts,
    /// When one of them last failed.
    pub failed: Option<Instant>,
}

pub(crate) type Told = watch::Receiver<Watched>;

/// Callers that ask at about the same time share one round of requests.
pub(crate) struct Snapshots {
    last: Mutex<Option<Taken>>,
    told: Option<Told>,
}

struct Taken {
    moment: Moment,
    snapshot: Arc<Snapshot>,
    /// When each kind was last listed.
    listed: BTreeMap<Kind, Instant>,
}

/// What was known when a snapshot was begun.
struct Moment {
    at: Instant,
    deeds: Deeds,
    told: Option<Counts>,
}

impl Taken {
    /// Whether its objects of `kind` are still those that a listing would give.
    fn holds(&self, kind: Kind, now: &Moment) -> bool {
        let then = &self.moment;
        let is_written = then.deeds.writes.get(&kind) != now.deeds.writes.get(&kind);
        // Whoever takes the lock must see all that its last holder has done.
        if is_written || then.deeds.locks != now.deeds.locks || self.snapshot.require(kind).is_err() {
            return false;
        }
        let has = |kind| self.snapshot.kinds().contains(&kind);
        let is_made_by_others = ESSENTIAL.contains(&kind) || (kind == Kind::Job && has(Kind::CronJob));
        // Under the lock, a kind of which there was nothing stays so until this process writes one.
        let is_ours_alone = now.deeds.is_locked && !now.deeds.writes.contains_key(&kind);
        if is_ours_alone && !has(kind) && !is_made_by_others {
            return true;
        }
        let is_silent =
            then.told.as_ref().zip(now.told.as_ref()).is_some_and(|(then, now)| then.get(&kind) == now.get(&kind));
        let is_recent = self.listed.get(&kind).is_some_and(|at| now.at - *at < TRUSTED_FOR);
        is_silent && is_recent && !(has(kind) && UNWATCHED.contains(&kind))
    }
}

impl Snapshots {
    pub fn new(told: Option<Told>) -> Self {
        Self { last: Mutex::default(), told }
    }

    /// The last snapshot that anyone took.
    pub async fn last(&self) -> Option<Arc<Snapshot>> {
        self.last.lock().await.as_ref().map(|taken| taken.snapshot.clone())
    }

    /// A snapshot that was begun after this call.
    pub async fn fresh(&self, api: &Api, scope: &Scope) -> Result<Arc<Snapshot>> {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        if let Some(taken) = last.as_ref().filter(|taken| taken.moment.at > asked) {
            return Ok(taken.snapshot.clone());
        }
        let watched = self.told.as_ref().map(|told| told.borrow().clone());
        let told = watched.filter(|it| it.failed.is_none_or(|at| at.elapsed() > DOUBTED_FOR)).map(|it| it.changes);
        let moment = Moment { at: Instant::now(), deeds: api.deeds(), told };
        let mut snapshot = Snapshot::default();
        let mut listed = last.as_ref().map(|taken| taken.listed.clone()).unwrap_or_default();
        let mut due = vec![];
        for kind in crate::watch::kinds().into_iter().chain([Kind::PersistentVolumeClaim]) {
            // A Job that is newer than its pods would seem to have lost them.
            let lags = kind == Kind::Pod && due.contains(&Kind::Job);
            match last.as_ref().filter(|taken| !lags && taken.holds(kind, &moment)) {
                Some(taken) => snapshot.carry(scope, kind, &taken.snapshot),
                None => due.push(kind),
            }
        }
        listed.extend(due.iter().map(|kind| (*kind, moment.at)));
        snapshot.add(api, scope, &due).await?;
        if snapshot.workloads().any(|workload| workload.annotation(PARTS).contains("RoleBinding/")) {
            snapshot.add(api, scope, &Kind::RIGHTS).await?;
        }
        if let Some(earlier) = last.as_ref() {
            // A server that is starting forbids everything for a moment. That must not make units look deleted.
            earlier.snapshot.kinds().iter().try_for_each(|kind| snapshot.require(*kind))?;
        }
        Ok(last.insert(Taken { moment, snapshot: Arc::new(snapshot), listed }).snapshot.clone())
    }
}

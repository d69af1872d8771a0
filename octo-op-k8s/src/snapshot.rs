//! A deployment's objects, as they were listed at one moment.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use octo_core::operator::Identity;
use octo_core::{Error, Result};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::api::{Api, Kind};
use crate::json::Json;
use crate::names::{Scope, UNIT, UNITS, tag};

/// Without these nothing can be told. An account that may not list another kind can't have made any.
pub(crate) const ESSENTIAL: [Kind; 3] = [Kind::Pod, Kind::Deployment, Kind::Service];

#[derive(Default)]
pub(crate) struct Snapshot {
    objects: BTreeMap<Kind, Vec<Value>>,
    /// The positions of each unit's objects, by its label.
    by_unit: BTreeMap<String, Vec<(Kind, usize)>>,
    forbidden: BTreeMap<Kind, Error>,
}

impl Snapshot {
    pub async fn take(api: &Api, selector: &str, kinds: &[Kind]) -> Result<Self> {
        let mut snapshot = Self::default();
        for (&kind, listed) in kinds.iter().zip(join_all(kinds.iter().map(|kind| api.list(*kind, selector))).await) {
            match listed {
                Ok(objects) => snapshot.add(kind, objects),
                Err(refusal) if refusal.code == 403 && !ESSENTIAL.contains(&kind) => {
                    snapshot.forbidden.insert(kind, refusal.error);
                }
                Err(refusal) => return Err(refusal.error),
            }
        }
        Ok(snapshot)
    }

    pub fn add(&mut self, kind: Kind, objects: Vec<Value>) {
        for (at, object) in objects.iter().enumerate() {
            self.by_unit.entry(object.label(UNIT).to_owned()).or_default().push((kind, at));
        }
        self.objects.insert(kind, objects);
    }

    /// Fails if the account may not list `kind`.
    pub fn require(&self, kind: Kind) -> Result<()> {
        self.forbidden.get(&kind).cloned().map_or(Ok(()), Err)
    }

    pub fn all(&self, kind: Kind) -> &[Value] {
        self.objects.get(&kind).map_or(&[], Vec::as_slice)
    }

    pub fn named(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.all(kind).iter().find(|object| object.name() == name)
    }

    /// The object that exists under the kind and name of `wanted`.
    pub fn live(&self, wanted: &Value) -> Option<&Value> {
        self.named(Kind::of(wanted), wanted.name())
    }

    /// The objects of these kinds that belong to the unit called `unit`.
    pub fn of_unit(&self, unit: &str, kinds: &[Kind]) -> Vec<&Value> {
        let positions = self.by_unit.get(&tag(unit)).into_iter().flatten().filter(|(kind, _)| kinds.contains(kind));
        let objects = positions.map(|(kind, at)| &self.all(*kind)[*at]);
        objects.filter(|object| !is_scheduled_run(object)).collect()
    }

    /// The Jobs that `cron_job` has made, and that the cluster still keeps.
    pub fn runs_of(&self, cron_job: &Value) -> impl Iterator<Item = &Value> {
        self.all(Kind::Job).iter().filter(|job| job.is_owned_by(cron_job.uid()))
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Value> {
        Kind::WORKLOADS.iter().flat_map(|kind| self.all(*kind)).filter(|object| !is_scheduled_run(object))
    }
}

/// A CronJob's Jobs carry its labels, but are no units.
fn is_scheduled_run(object: &Value) -> bool {
    object["kind"] == "Job"
        && object["metadata"]["ownerReferences"].items().iter().any(|owner| owner["kind"] == "CronJob")
}

/// The identities on a workload or a pod: its unit's, then the sidecars'.
pub(crate) fn identities_on(object: &Value) -> Vec<Identity> {
    serde_json::from_str(object.annotation(UNITS)).unwrap_or_default()
}

/// Lets callers that ask at about the same time share one round of requests.
#[derive(Default)]
pub(crate) struct Snapshots(Mutex<Option<(Instant, Arc<Snapshot>)>>);

impl Snapshots {
    /// The last snapshot that anyone took.
    pub async fn last(&self) -> Option<Arc<Snapshot>> {
        self.0.lock().await.as_ref().map(|(_, snapshot)| snapshot.clone())
    }

    /// A snapshot that was begun after this call.
    pub async fn fresh(&self, api: &Api, scope: &Scope) -> Result<Arc<Snapshot>> {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((_, snapshot)) = last.as_ref().filter(|(begun, _)| *begun > asked) {
            return Ok(snapshot.clone());
        }
        let begun = Instant::now();
        let kinds = [&Kind::WORKLOADS[..], &Kind::PARTS, &[Kind::Pod, Kind::PersistentVolumeClaim]].concat();
        let snapshot = Arc::new(Snapshot::take(api, &scope.selector(), &kinds).await?);
        if let Some((_, earlier)) = last.as_ref() {
            // A server that is starting forbids everything for a moment. That must not make units look deleted.
            kinds.iter().filter(|kind| !earlier.all(**kind).is_empty()).try_for_each(|kind| snapshot.require(*kind))?;
        }
        *last = Some((begun, snapshot.clone()));
        Ok(snapshot)
    }
}

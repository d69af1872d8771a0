//! A deployment's objects, as they were listed at one moment.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use k8s_openapi::api::autoscaling::v2::{HorizontalPodAutoscaler, HorizontalPodAutoscalerSpec};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Service};
use kube::api::ObjectMeta;
use octo_core::model::Map;
use octo_core::{Error, Result};

use crate::api::{Api, Kind, Listed, Marks, Reply};
use crate::fields::Required;
use crate::manifest::network::HEADLESS;
use crate::names::{STACK, Scope, UNIT, tag};
use crate::workload::Workload;

/// Without these nothing can be told. An account that may not list another kind can't have made any.
pub(crate) const ESSENTIAL: [Kind; 3] = [Kind::Pod, Kind::Deployment, Kind::Service];

/// Objects by the label of their unit.
struct ByUnit<T>(Map<Vec<T>>);

impl<T> Default for ByUnit<T> {
    fn default() -> Self {
        Self(Map::new())
    }
}

impl<T: Marks> ByUnit<T> {
    fn extend(&mut self, objects: Vec<T>) {
        for object in objects {
            self.0.entry(object.label(UNIT).to_owned()).or_default().push(object);
        }
    }

    fn of(&self, unit: &str) -> &[T] {
        self.0.get(&tag(unit)).map_or(&[], Vec::as_slice)
    }

    fn all(&self) -> impl Iterator<Item = &T> {
        self.0.values().flatten()
    }
}

#[derive(Default)]
pub(crate) struct Snapshot {
    workloads: ByUnit<Workload>,
    pods: ByUnit<Pod>,
    services: ByUnit<Service>,
    claims: Map<PersistentVolumeClaim>,
    /// Those of the whole namespace, since anyone's may have one of our workloads.
    autoscalers: Vec<HorizontalPodAutoscaler>,
    /// The metadata of all that isn't a workload, a pod or a claim, by name.
    parts: BTreeMap<Kind, Map<ObjectMeta>>,
    present: BTreeSet<Kind>,
    forbidden: BTreeMap<Kind, Error>,
}

/// The answer to one listing.
enum Listing {
    Workloads(Vec<Workload>),
    Pods(Vec<Pod>),
    Services(Vec<Service>),
    Claims(Vec<PersistentVolumeClaim>),
    Autoscalers(Vec<HorizontalPodAutoscaler>),
    Parts(Vec<ObjectMeta>),
}

async fn list(api: &Api, selector: &str, kind: Kind) -> Reply<Listing> {
    Ok(match kind {
        Kind::Pod => Listing::Pods(api.list(selector).await?),
        Kind::Service => Listing::Services(api.list(selector).await?),
        Kind::PersistentVolumeClaim => Listing::Claims(api.list(selector).await?),
        Kind::HorizontalPodAutoscaler => Listing::Autoscalers(api.list("").await?),
        _ if Kind::WORKLOADS.contains(&kind) => Listing::Workloads(Workload::list(api, kind, selector).await?),
        _ => Listing::Parts(api.list_metadata(kind, selector).await?),
    })
}

impl Snapshot {
    pub async fn take(api: &Api, scope: &Scope, kinds: &[Kind]) -> Result<Self> {
        let mut snapshot = Self::default();
        snapshot.add(api, scope, kinds).await?;
        Ok(snapshot)
    }

    pub async fn add(&mut self, api: &Api, scope: &Scope, kinds: &[Kind]) -> Result<()> {
        let selector = scope.selector();
        let listings = join_all(kinds.iter().map(|kind| list(api, &selector, *kind)).collect::<Vec<_>>()).await;
        for (&kind, listing) in kinds.iter().zip(listings) {
            match listing {
                Ok(listing) => self.keep(scope, kind, listing),
                Err(refusal) if refusal.code == 403 && !ESSENTIAL.contains(&kind) => {
                    self.forbidden.insert(kind, refusal.error);
                }
                Err(refusal) => return Err(refusal.error),
            }
        }
        Ok(())
    }

    fn keep(&mut self, scope: &Scope, kind: Kind, listing: Listing) {
        let (count, parts) = match listing {
            Listing::Workloads(workloads) => {
                let count = workloads.len();
                self.workloads.extend(workloads);
                (count, vec![])
            }
            Listing::Pods(pods) => {
                let count = pods.len();
                self.pods.extend(pods);
                (count, vec![])
            }
            Listing::Services(services) => {
                let parts = Vec::from_iter(services.iter().map(|service| service.metadata.clone()));
                self.services.extend(services);
                (parts.len(), parts)
            }
            Listing::Claims(claims) => {
                self.claims = claims.into_iter().map(|claim| (claim.name().to_owned(), claim)).collect();
                (self.claims.len(), vec![])
            }
            Listing::Autoscalers(autoscalers) => {
                let ours = autoscalers.iter().filter(|autoscaler| autoscaler.label(STACK) == scope.id);
                let parts = ours.map(|autoscaler| autoscaler.metadata.clone()).collect();
                self.autoscalers = autoscalers;
                (self.autoscalers.len(), parts)
            }
            Listing::Parts(parts) => (parts.len(), parts),
        };
        self.present.extend((count > 0).then_some(kind));
        self.parts.insert(kind, parts.into_iter().map(|meta| (meta.name().to_owned(), meta)).collect());
    }

    /// Takes the objects of `kind` from an `earlier` snapshot.
    pub fn carry(&mut self, scope: &Scope, kind: Kind, earlier: &Self) {
        let listing = match kind {
            Kind::Pod => Listing::Pods(earlier.pods.all().cloned().collect()),
            Kind::Service => Listing::Services(earlier.services.all().cloned().collect()),
            Kind::PersistentVolumeClaim => Listing::Claims(earlier.claims.values().cloned().collect()),
            Kind::HorizontalPodAutoscaler => Listing::Autoscalers(earlier.autoscalers.clone()),
            _ if Kind::WORKLOADS.contains(&kind) => {
                Listing::Workloads(earlier.workloads.all().filter(|it| it.kind() == kind).cloned().collect())
            }
            _ => Listing::Parts(earlier.parts.get(&kind).into_iter().flat_map(Map::values).cloned().collect()),
        };
        self.keep(scope, kind, listing);
    }

    /// The kinds of which it has any object.
    pub fn kinds(&self) -> &BTreeSet<Kind> {
        &self.present
    }

    /// Fails if the account may not list `kind`.
    pub fn require(&self, kind: Kind) -> Result<()> {
        self.forbidden.get(&kind).cloned().map_or(Ok(()), Err)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Workload> {
        self.workloads.all().filter(|workload| !workload.is_scheduled_run())
    }

    pub fn workloads_of(&self, unit: &str) -> Vec<&Workload> {
        self.workloads.of(unit).iter().filter(|workload| !workload.is_scheduled_run()).collect()
    }

    /// The Jobs that `cron_job` has made, and that the cluster still keeps.
    pub fn runs_of<'a>(&'a self, cron_job: &'a Workload) -> impl Iterator<Item = &'a Job> {
        self.workloads.all().filter_map(Workload::as_job).filter(|job| job.is_owned_by(cron_job.uid()))
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.all()
    }

    pub fn pods_of(&self, unit: &str) -> &[Pod] {
        self.pods.of(unit)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.all()
    }

    pub fn services_of(&self, unit: &str) -> &[Service] {
        self.services.of(unit)
    }

    /// Whether there is a Service of this name without an address.
    pub fn is_headless(&self, name: &str) -> bool {
        let found = self.services().find(|service| service.name() == name);
        found.and_then(|service| service.spec.as_ref()?.cluster_ip.as_deref()) == Some(HEADLESS)
    }

    /// Those that aren't being deleted.
    pub fn claims(&self) -> impl Iterator<Item = &PersistentVolumeClaim> {
        self.claims.values().filter(|claim| !claim.is_deleted())
    }

    pub fn claim(&self, name: &str) -> Option<&PersistentVolumeClaim> {
        self.claims.get(name)
    }

    /// The autoscalers that set the count of `workload`, whoever has made them.
    pub fn autoscalers_of<'a>(&'a self, workload: Listed<'a>) -> impl Iterator<Item = &'a HorizontalPodAutoscaler> {
        self.autoscalers.iter().filter(move |autoscaler| {
            let target =
                Required::<HorizontalPodAutoscalerSpec>::given(&autoscaler.spec).map(|spec| &spec.scale_target_ref);
            target.is_some_and(|target| target.kind == workload.kind.as_str() && target.name == workload.name())
        })
    }

    pub fn is_autoscaled(&self, workload: &Workload) -> bool {
        match self.require(Kind::HorizontalPodAutoscaler) {
            Ok(()) => self.autoscalers_of(workload.listed()).next().is_some(),
            Err(_) => crate::drift::was_autoscaled(workload.marks()),
        }
    }

    /// All that isn't a workload, a pod or a claim.
    pub fn parts(&self) -> impl Iterator<Item = Listed<'_>> {
        self.parts.iter().flat_map(|(&kind, named)| named.values().map(move |meta| Listed { kind, meta }))
    }

    pub fn parts_of(&self, unit: &str) -> Vec<Listed<'_>> {
        let label = tag(unit);
        self.parts().filter(|part| part.label(UNIT) == label).collect()
    }

    /// The object of this kind and name, unless it is a pod.
    pub fn find(&self, kind: Kind, name: &str) -> Option<Listed<'_>> {
        let meta = match kind {
            Kind::PersistentVolumeClaim => self.claims.get(name)?.marks(),
            _ if Kind::WORKLOADS.contains(&kind) => {
                self.workloads().find(|workload| workload.kind() == kind && workload.name() == name)?.marks()
            }
            _ => self.parts.get(&kind)?.get(name)?,
        };
        Some(Listed { kind, meta })
    }
}

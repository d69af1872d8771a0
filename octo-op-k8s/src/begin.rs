//! What comes before a change: refusing one that would do harm, and setting up what units share.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::api::ObjectMeta;
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::json;

use crate::api::{Kind, MANAGER, Marks, unless, until};
use crate::manifest::hosts::{Host, after_mentions};
use crate::manifest::{self, Manifest, network};
use crate::names::{HOSTS, RETRIED};
use crate::operator::Cluster;
use crate::snapshot::Snapshot;
use crate::status::{self, Evidence};

impl Cluster {
    pub async fn begin_change(&self, units: &[UnitSpec]) -> Result<()> {
        let snapshot = async {
            // With nothing to write, the look that the plan was made from will do.
            match self.snapshots.last().await.filter(|_| units.is_empty()) {
                Some(last) => Ok(last),
                None => self.snapshot().await,
            }
        };
        let quotas = Snapshot::take(&self.api, &self.scope, &Kind::QUOTAS);
        let (snapshot, quotas, level) = futures::try_join!(snapshot, quotas, self.read_level())?;
        let units = Vec::from_iter(units.iter().filter(|unit| !manifest::is_sidecar(unit)));
        let reviews = join_all(Vec::from_iter(units.iter().map(|unit| self.review(unit, level, &snapshot)))).await;
        Error::all(reviews.into_iter().filter_map(Result::err))?;
        self.refuse_shadowed(&units, &snapshot).await?;

        self.set_quota(&quotas).await?;
        self.put_hosts(&units, &snapshot).await?;
        self.put_subdomain(&snapshot).await?;
        self.try_again(&units, &snapshot).await
    }

    /// Pods are given the addresses of the Services that the cluster's DNS doesn't have, so those come first.
    async fn put_hosts(&self, units: &[&UnitSpec], snapshot: &Snapshot) -> Result<()> {
        let services = units.iter().flat_map(|unit| network::services(&self.scope, unit, manifest::kind_of(unit)));
        let hosts = services.filter(|service| !service.annotation(HOSTS).is_empty());
        let mut wanted = Vec::from_iter(hosts.map(|service| Manifest::of(&service)));
        wanted.iter().filter(|service| service.is_headless()).for_each(|service| self.tell_unresolved(service, units));
        wanted.retain(|service| {
            let live = snapshot.find(Kind::Service, service.name());
            let gains_address = snapshot.is_headless(service.name()) && !service.is_headless();
            gains_address || live.is_none_or(|live| live.annotation(HOSTS) != service.annotation(HOSTS))
        });
        try_join_all(Vec::from_iter(wanted.iter().map(|service| self.refuse_foreign(service.listed(), snapshot))))
            .await?;
        for service in wanted.iter().filter(|service| snapshot.find(Kind::Service, service.name()).is_none()) {
            self.regain_address(service, snapshot).await?;
        }
        self.put_all(wanted.iter().collect(), snapshot).await
    }

    /// Creates a Service that comes back at the address which the pods that have run on still have for it.
    async fn regain_address(&self, service: &Manifest, snapshot: &Snapshot) -> Result<()> {
        let typed = serde_json::from_value(service.json.clone()).ok();
        let Some(host) = typed.as_ref().and_then(Host::of) else { return Ok(()) };
        let pods = snapshot.workloads().filter_map(|workload| workload.pod_spec());
        let mut aliases = pods.flat_map(|pod| pod.host_aliases.iter().flatten());
        let Some(address) = aliases.find_map(|alias| host.address_in(alias)) else { return Ok(()) };
        let mut at_it = service.clone();
        at_it.json["spec"]["clusterIP"] = address.into();
        // If another has taken it meanwhile, those pods count as drifted.
        unless(&[422], self.api.apply(&at_it).await)?;
        Ok(())
    }

    /// Warns if a unit names a Service without an address by a name that only an address could be given.
    fn tell_unresolved(&self, service: &Manifest, units: &[&UnitSpec]) {
        for name in service.annotation(HOSTS).split(' ').skip(1) {
            let names_it = |unit: &&&UnitSpec| {
                let mut texts = unit.service.variables().map(|(_, value)| value.to_owned()).chain(unit.service.argv());
                unit.identity.service != name && texts.any(|text| after_mentions(&text, name).next().is_some())
            };
            if let Some(user) = units.iter().find(names_it) {
                let message =
                    format!("{} names `{name}`, which resolves only if its service has a port", user.identity.service);
                self.reporter.warn(Error::config(message).with_hint("add one to `expose`"));
            }
        }
    }

    async fn set_quota(&self, live: &Snapshot) -> Result<()> {
        let wanted = self.scope.quota.objects(&self.scope);
        if wanted.is_empty() {
            return Ok(self.api.delete_all(Vec::from_iter(live.parts())).await?);
        }
        try_join_all(Vec::from_iter(wanted.iter().map(|object| self.api.apply(object)))).await?;
        // Admission goes by the quota's status.
        let name = &self.scope.own_name("quota");
        until(Duration::from_secs(60), "the quota to take effect", || async move {
            let quota = self.api.get::<ResourceQuota>(name).await?.unwrap_or_default();
            let hard = quota.spec.and_then(|spec| spec.hard).unwrap_or_default();
            let status = quota.status.unwrap_or_default();
            let used = status.used.unwrap_or_default();
            Ok(status.hard.as_ref() == Some(&hard) && hard.keys().any(|resource| used.contains_key(resource)))
        })
        .await
    }

    /// Ends the back-off of units that an earlier attempt left stuck: the cause may have been mended since.
    async fn try_again(&self, units: &[&UnitSpec], snapshot: &Snapshot) -> Result<()> {
        let evidence = Evidence::none(&self.api);
        for seen in Vec::from_iter(status::workloads(snapshot, &evidence).filter(|seen| seen.is_unsettled())) {
            let identities = seen.workload.identities();
            let Some(own) = identities.first().filter(|own| own.role.is_member()) else { continue };
            if units.iter().any(|unit| unit.identity.name == own.name && manifest::identities(unit) != identities) {
                continue;
            }
            let stuck = Vec::from_iter(seen.pods.iter().copied().filter(|pod| status::never_started(pod)));
            if let Some(job) = seen.workload.as_job().filter(|_| !stuck.is_empty()) {
                // A deleted pod would count as a failed attempt, so the Job is made anew.
                self.remove_workload(seen.workload, snapshot).await?;
                self.api.apply(&Manifest::of(&unused_copy(job))).await?;
                continue;
            }
            self.renew_pods(seen.workload, &stuck).await?;
            if seen.is_short() {
                let nudge = json!({"metadata": {"annotations": {RETRIED: self.api.now().to_string()}}});
                unless(&[404], self.api.patch(seen.workload.listed(), MANAGER, &nudge).await)?;
            }
        }
        Ok(())
    }
}

/// A Job as it was applied, without what ties it to its pods.
fn unused_copy(job: &Job) -> Job {
    let ObjectMeta { name, namespace, labels, annotations, owner_references, .. } = job.metadata.clone();
    let metadata = ObjectMeta { name, namespace, labels, annotations, owner_references, ..ObjectMeta::default() };
    let mut spec = job.spec.clone().unwrap_or_default();
    spec.selector = None;
    let labels = spec.template.metadata.iter_mut().flat_map(|meta| &mut meta.labels);
    labels.for_each(|labels| labels.retain(|key, _| !key.ends_with("controller-uid")));
    Job { metadata, spec: Some(spec), status: None }
}

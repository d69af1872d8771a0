//! What a deployment's objects say about its units.

mod instance;
mod trouble;

use k8s_openapi::api::core::v1::{Pod, Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use octo_core::model::Protocol;
use octo_core::operator::{Identity, Instance, Published, Role, State, Unit};

pub(crate) use instance::{is_looping, never_started, pod_name, setup_remarks};
pub(crate) use trouble::Evidence;

use crate::api::{Kind, Marks};
use crate::drift;
use crate::manifest::anonymous::Paths;
use crate::names::{ANONYMOUS_PATHS, RETRIED, STOPPED, UNITS};
use crate::snapshot::Snapshot;
use crate::workload::{PodState, Workload, verdict_of};

/// A workload with its pods.
pub(crate) struct Observed<'a> {
    pub workload: &'a Workload,
    pub pods: Vec<&'a Pod>,
    identities: Vec<Identity>,
    snapshot: &'a Snapshot,
    evidence: &'a Evidence,
}

pub(crate) fn workloads<'a>(snapshot: &'a Snapshot, evidence: &'a Evidence) -> impl Iterator<Item = Observed<'a>> {
    snapshot.workloads().filter_map(|workload| Observed::new(workload, snapshot, evidence))
}

impl<'a> Observed<'a> {
    pub fn new(workload: &'a Workload, snapshot: &'a Snapshot, evidence: &'a Evidence) -> Option<Self> {
        let identities = workload.identities();
        let mut pods = Vec::from_iter(snapshot.pods_of(&identities.first()?.name));
        pods.retain(|pod| match workload.kind() {
            // The cluster replaces a pod that it has ended itself.
            Kind::Job => pod.is_owned_by(workload.uid()) && !(pod.was_disrupted() && identities[0].role != Role::Run),
            Kind::CronJob => false,
            _ => !pod.is_overdue(evidence.now),
        });
        pods.sort_by_key(|pod| (pod.name().len(), pod.name()));
        Some(Self { workload, pods, identities, snapshot, evidence })
    }

    fn kind(&self) -> Kind {
        self.workload.kind()
    }

    pub fn is_stopped(&self) -> bool {
        !self.workload.annotation(STOPPED).is_empty()
    }

    /// Whether `pod` was made from another spec, also one that someone else wrote.
    pub fn is_outdated(&self, pod: &Pod) -> bool {
        let is_of_other_revision = match self.workload {
            workload if workload.is_stale() => false,
            Workload::StatefulSet(set) => {
                let revision = set.status.as_ref().and_then(|status| status.update_revision.as_deref());
                revision != Some(pod.label("controller-revision-hash"))
            }
            Workload::Deployment(_) => {
                self.evidence.newest_set(self.workload).is_some_and(|set| !pod.is_owned_by(set.uid()))
            }
            _ => false,
        };
        // A Deployment that recreates has no ReplicaSet for a retry until the old pods have gone.
        let attempt = self.workload.template().map_or("", |template| template.annotation(RETRIED));
        is_of_other_revision
            || pod.annotation(RETRIED) != attempt
            || pod.annotation(UNITS) != self.workload.annotation(UNITS)
    }

    /// The pods of the latest spec that are meant to stay.
    fn current(&self) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().copied().filter(|pod| pod.is_live() && !pod.is_deleted() && !self.is_outdated(pod))
    }

    /// Whether it has fewer pods than it should.
    pub fn is_short(&self) -> bool {
        let desired = self.workload.desired();
        match self.workload.as_job() {
            _ if self.is_stopped() => false,
            Some(job) => self.pods.is_empty() && desired > 0 && verdict_of(job).is_none(),
            None => self.current().count() < desired,
        }
    }

    /// Whether there is something to explain, which takes [`Evidence`].
    pub fn is_unsettled(&self) -> bool {
        self.is_short() || self.pods.iter().any(|pod| pod.is_live() && !pod.is_deleted() && !pod.holds("Ready"))
    }

    fn is_rolling(&self) -> bool {
        if matches!(self.kind(), Kind::Job | Kind::CronJob) {
            return false;
        }
        let (desired, updated) = (self.workload.desired(), self.workload.updated());
        let live = self.pods.iter().filter(|pod| pod.is_live()).count();
        // The pods were listed apart from the workload, so each must say that no other is left.
        let is_counted = !self.workload.is_stale() && updated >= desired && self.workload.counted() <= updated;
        !(is_counted || self.is_new()) || self.current().count() != desired || live != desired
    }

    /// Whether it is a Deployment that has had no other spec and no earlier pods, so that its pods tell all. The
    /// controller's own count comes seconds later when there are many, as its requests are rationed.
    fn is_new(&self) -> bool {
        let is_first = self.kind() == Kind::Deployment && self.workload.marks().generation == Some(1);
        is_first && self.pods.iter().all(|pod| pod.created() >= self.workload.created())
    }

    /// Set if a CronJob's last run that has ended is a failure, or one can't start, which holds all later ones up.
    fn failed_run(&self) -> Option<String> {
        let runs = || self.snapshot.runs_of(self.workload);
        let pods = self.snapshot.pods_of(&self.identities[0].name);
        let stuck = runs().find(|job| pods.iter().any(|pod| pod.is_owned_by(job.uid()) && never_started(pod)));
        let last = runs().filter_map(|job| Some((job, verdict_of(job)?))).max_by_key(|(job, _)| job.created());
        let failed = last.filter(|(_, verdict)| verdict.type_ == "Failed").map(|(job, _)| job);
        stuck.or(failed).map(|job| format!("see the Job {}", job.name()))
    }

    /// The unit, then its sidecars.
    pub fn units(&self) -> Vec<Unit> {
        let rolling = self.is_rolling();
        let problem = if self.kind() == Kind::CronJob { self.failed_run() } else { self.problem() };
        let anonymous: Paths = serde_json::from_str(self.workload.annotation(ANONYMOUS_PATHS)).unwrap_or_default();
        let units = self.identities.iter().enumerate().map(|(position, identity)| {
            let instances = match self.kind() {
                Kind::Job => self.attempts(identity),
                _ => self
                    .pods
                    .iter()
                    .filter(|pod| pod.is_live())
                    .filter_map(|pod| self.instance(pod, identity))
                    .collect(),
            };
            let mut unit = Unit::new(identity.clone(), instances);
            unit.desired = (self.kind() != Kind::CronJob).then(|| self.workload.desired() as u32);
            unit.stopped = self.is_stopped();
            unit.autoscaled = self.workload.desired() > 0 && self.snapshot.is_autoscaled(self.workload);
            unit.rolling = rolling && !unit.stopped;
            unit.problem.clone_from(&problem);
            unit.anonymous_volumes =
                anonymous.get(&identity.service).into_iter().flat_map(|it| it.values().cloned()).collect();
            // Applying a Job again after its end would run it again.
            let may_be_mended = self.kind() != Kind::Job || (identity.role == Role::Service && !unit.has_ended());
            if position == 0 && may_be_mended {
                unit.drift = drift::of_workload(self.workload, self.snapshot);
            }
            unit
        });
        units.collect()
    }

    /// A Job's instances. Each attempt is a pod, and only the last ones count.
    fn attempts(&self, identity: &Identity) -> Vec<Instance> {
        let Some(job) = self.workload.as_job() else { return vec![] };
        let verdict = verdict_of(job);
        let retries = job.spec.as_ref().and_then(|spec| spec.backoff_limit_per_index.or(spec.backoff_limit));
        let mut replicas = std::collections::BTreeMap::<_, Vec<&Pod>>::new();
        for pod in &self.pods {
            replicas.entry(pod.annotation("batch.kubernetes.io/job-completion-index")).or_default().push(pod);
        }
        let last_attempt = |mut pods: Vec<&Pod>| {
            pods.sort_by_key(|pod| std::cmp::Reverse(pod.created()));
            let attempts = Vec::from_iter(pods.iter().filter_map(|pod| self.instance(pod, identity)));
            let failures = attempts.iter().filter(|attempt| attempt.state == State::Failed).count() as u32;
            let mut last = attempts.into_iter().min_by_key(|attempt| attempt.state == State::Failed)?;
            let has_failed = last.state == State::Failed;
            last.restarts = failures - u32::from(has_failed);
            if has_failed && verdict.is_none() && failures <= retries.unwrap_or_default().unsigned_abs() {
                last.state = if self.is_stopped() { State::Stopped } else { State::Backoff };
            }
            Some(last)
        };
        let mut instances = Vec::from_iter(replicas.into_values().filter_map(last_attempt));
        if instances.is_empty() && self.workload.desired() > 0 {
            let state = match verdict {
                Some(verdict) => State::after(i32::from(verdict.type_ == "Failed")),
                None if self.is_stopped() => State::Stopped,
                None => return instances,
            };
            // Its pods have been cleared away.
            let mut instance = Instance::new(job.name(), state);
            instance.exit_code = (state == State::Completed).then_some(0);
            instance.reason = verdict.filter(|_| state == State::Failed).and_then(|why| why.message.clone());
            instances.push(instance);
        }
        instances
    }

    /// Where the pod's ports are reached from outside the cluster.
    fn published(&self, pod: &Pod) -> Vec<Published> {
        let node = pod.status.as_ref().and_then(|status| status.host_ip.as_ref());
        let outer = |service: &Service, port: &ServicePort| {
            let balancers = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
            let balancer = balancers.and_then(|all| all.first()).and_then(|it| it.ip.as_ref().or(it.hostname.as_ref()));
            let (host, number) = balancer.map(|host| (host, port.port)).or(node.zip(port.node_port))?;
            let Some(IntOrString::Int(target)) = port.target_port else { return None };
            let is_own =
                |known: &&Protocol| port.protocol.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(known.as_str()));
            let mut published = Published::default();
            published.target = target as u16;
            published.protocol = Protocol::ALL.iter().find(is_own).copied().unwrap_or_default();
            published.host.clone_from(host);
            published.port = number as u16;
            Some(published)
        };
        let of_service = |service: &Service| {
            let ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
            Vec::from_iter(ports.filter_map(|port| outer(service, port)))
        };
        self.snapshot.services_of(&self.identities[0].name).iter().flat_map(of_service).collect()
    }
}

//! What a deployment's objects say about its units.

mod instance;
mod trouble;

use jiff::{SignedDuration, Timestamp};
use octo_core::model::Protocol;
use octo_core::operator::{Identity, Instance, Published, State, Unit};
use serde_json::Value;

pub(crate) use instance::{is_live, never_started, pod_name};
pub(crate) use trouble::Evidence;

use crate::api::Kind;
use crate::drift;
use crate::json::Json;
use crate::names::{RETRIED, STOPPED, UNITS};
use crate::snapshot::{Snapshot, identities_on};

/// A pod that should have gone this long ago is on a lost node, and nothing waits for it.
const OVERDUE: SignedDuration = SignedDuration::from_secs(60);

/// A workload with its pods.
pub(crate) struct Workload<'a> {
    pub object: &'a Value,
    pub kind: Kind,
    pub pods: Vec<&'a Value>,
    identities: Vec<Identity>,
    snapshot: &'a Snapshot,
    evidence: &'a Evidence,
}

pub(crate) fn workloads<'a>(snapshot: &'a Snapshot, evidence: &'a Evidence) -> impl Iterator<Item = Workload<'a>> {
    snapshot.workloads().filter_map(|object| Workload::new(object, snapshot, evidence))
}

fn verdict_of(job: &Value) -> Option<&Value> {
    ["Complete", "Failed"].map(|kind| job.condition(kind)).into_iter().find(|found| found["status"] == "True")
}

impl<'a> Workload<'a> {
    pub fn new(object: &'a Value, snapshot: &'a Snapshot, evidence: &'a Evidence) -> Option<Self> {
        let (kind, identities) = (Kind::of(object), identities_on(object));
        let mut pods = snapshot.of_unit(&identities.first()?.name, &[Kind::Pod]);
        pods.retain(|pod| match kind {
            Kind::Job => pod.is_owned_by(object.uid()),
            Kind::CronJob => false,
            _ => !is_overdue(pod, evidence.now),
        });
        pods.sort_by_key(|pod| (pod.name().len(), pod.name()));
        Some(Self { object, kind, pods, identities, snapshot, evidence })
    }

    pub fn is_stopped(&self) -> bool {
        !self.object.annotation(STOPPED).is_empty()
    }

    fn desired(&self) -> usize {
        let (spec, status) = (&self.object["spec"], &self.object["status"]);
        let count = match self.kind {
            Kind::DaemonSet => &status["desiredNumberScheduled"],
            Kind::Job => &spec["parallelism"],
            _ => &spec["replicas"],
        };
        count.count().max(0) as usize
    }

    /// Whether its controller has yet to see the latest spec.
    pub fn is_stale(&self) -> bool {
        let seen = self.object["status"]["observedGeneration"].count();
        !matches!(self.kind, Kind::Job | Kind::CronJob) && seen < self.object["metadata"]["generation"].count()
    }

    /// Whether `pod` was made from another spec, also one that someone else wrote.
    pub fn is_outdated(&self, pod: &Value) -> bool {
        let is_of_other_revision = match self.kind {
            _ if self.is_stale() => false,
            Kind::StatefulSet => pod.label("controller-revision-hash") != self.object["status"]["updateRevision"],
            Kind::Deployment => self.evidence.newest_set(self.object).is_some_and(|set| !pod.is_owned_by(set.uid())),
            _ => false,
        };
        // A Deployment that recreates has no ReplicaSet for a retry until the old pods have gone.
        let is_of_other_attempt = pod.annotation(RETRIED) != self.object["spec"]["template"].annotation(RETRIED);
        is_of_other_revision || is_of_other_attempt || pod.annotation(UNITS) != self.object.annotation(UNITS)
    }

    /// The pods of the latest spec that are meant to stay.
    fn current(&self) -> impl Iterator<Item = &'a Value> {
        self.pods.iter().copied().filter(|pod| is_live(pod) && !pod.is_deleted() && !self.is_outdated(pod))
    }

    /// Whether it has fewer pods than it should.
    pub fn is_short(&self) -> bool {
        match self.kind {
            _ if self.is_stopped() => false,
            Kind::Job => self.pods.is_empty() && self.desired() > 0 && self.verdict().is_none(),
            _ => self.current().count() < self.desired(),
        }
    }

    /// Whether there is something to explain, which takes [`Evidence`].
    pub fn is_unsettled(&self) -> bool {
        let is_waiting = |pod: &&Value| is_live(pod) && !pod.is_deleted() && pod.condition("Ready")["status"] != "True";
        self.is_short() || self.pods.iter().any(is_waiting)
    }

    fn is_rolling(&self) -> bool {
        let (status, desired) = (&self.object["status"], self.desired());
        let updated = match self.kind {
            Kind::Job | Kind::CronJob => return false,
            Kind::DaemonSet => &status["updatedNumberScheduled"],
            _ => &status["updatedReplicas"],
        };
        let live = self.pods.iter().filter(|pod| is_live(pod)).count();
        // The pods were listed apart from the workload, so each must say that no other is left.
        let has_others = self.kind == Kind::Deployment && status["replicas"].count() > updated.count();
        let is_counted = updated.count() >= desired as i64 && !has_others;
        self.is_stale() || !is_counted || self.current().count() != desired || live != desired
    }

    /// How a Job ended, by its controller's word.
    pub fn verdict(&self) -> Option<&'a Value> {
        verdict_of(self.object)
    }

    /// Set if the last run of a CronJob that has ended is a failure.
    fn failed_run(&self) -> Option<String> {
        let ended = self.snapshot.runs_of(self.object).filter_map(|job| Some((job, verdict_of(job)?)));
        let (job, verdict) = ended.max_by_key(|(job, _)| job["metadata"]["creationTimestamp"].time())?;
        (verdict["type"] == "Failed").then(|| format!("see the Job {}", job.name()))
    }

    /// The unit, then its sidecars.
    pub fn units(&self) -> Vec<Unit> {
        let rolling = self.is_rolling();
        let problem = if self.kind == Kind::CronJob { self.failed_run() } else { self.problem() };
        let units = self.identities.iter().enumerate().map(|(position, identity)| {
            let instances = match self.kind {
                Kind::Job => self.attempts(identity),
                _ => {
                    self.pods.iter().filter(|pod| is_live(pod)).filter_map(|pod| self.instance(pod, identity)).collect()
                }
            };
            let mut unit = Unit::new(identity.clone(), instances);
            unit.desired = (self.kind != Kind::CronJob).then(|| self.desired() as u32);
            unit.stopped = self.is_stopped();
            unit.rolling = rolling && !unit.stopped;
            unit.problem.clone_from(&problem);
            // Applying a Job again would run it again.
            if position == 0 && self.kind != Kind::Job {
                unit.drift = drift::of_workload(self.object, self.snapshot);
            }
            unit
        });
        units.collect()
    }

    /// A Job's instances. Each attempt is a pod, and only the last ones count.
    fn attempts(&self, identity: &Identity) -> Vec<Instance> {
        let mut pods = self.pods.clone();
        pods.sort_by_key(|pod| std::cmp::Reverse(pod["metadata"]["creationTimestamp"].text()));
        let mut instances: Vec<Instance> = pods.iter().filter_map(|pod| self.instance(pod, identity)).collect();
        let failures = instances.iter().filter(|instance| instance.state == State::Failed).count() as i64;
        let goes_on = failures <= self.object["spec"]["backoffLimit"].count() && self.verdict().is_none();
        instances.sort_by_key(|instance| instance.state == State::Failed);
        instances.truncate(self.desired());
        for instance in &mut instances {
            let has_failed = instance.state == State::Failed;
            instance.restarts = (failures - i64::from(has_failed)) as u32;
            if has_failed && goes_on {
                instance.state = if self.is_stopped() { State::Stopped } else { State::Backoff };
            }
        }
        if instances.is_empty() && self.desired() > 0 {
            let state = match self.verdict() {
                Some(verdict) => State::after(i32::from(verdict["type"] == "Failed")),
                None if self.is_stopped() => State::Stopped,
                None => return instances,
            };
            // Its pods have been cleared away.
            let mut instance = Instance::new(self.object.name(), state);
            instance.exit_code = (state == State::Completed).then_some(0);
            instance.reason = self.verdict().filter(|_| state == State::Failed).map(|why| why["message"].text().into());
            instances.push(instance);
        }
        instances
    }

    /// Where the pod's ports are reached from outside the cluster.
    fn published(&self, pod: &Value) -> Vec<Published> {
        let mut all = vec![];
        for service in self.snapshot.of_unit(&self.identities[0].name, &[Kind::Service]) {
            let balancer = &service["status"]["loadBalancer"]["ingress"][0];
            let (host, field) = match balancer["ip"].as_str().or(balancer["hostname"].as_str()) {
                Some(host) => (host, "port"),
                None => (pod["status"]["hostIP"].text(), "nodePort"),
            };
            for port in
                service["spec"]["ports"].items().iter().filter(|port| port[field].is_number() && !host.is_empty())
            {
                let protocol =
                    Protocol::ALL.iter().find(|known| port["protocol"].text().eq_ignore_ascii_case(known.as_str()));
                let mut published = Published::default();
                (published.target, published.protocol) =
                    (port["targetPort"].count() as u16, protocol.copied().unwrap_or_default());
                (published.host, published.port) = (host.to_owned(), port[field].count() as u16);
                all.push(published);
            }
        }
        all
    }
}

pub(crate) fn is_overdue(pod: &Value, now: Timestamp) -> bool {
    pod["metadata"]["deletionTimestamp"].time().is_some_and(|due| now.duration_since(due) > OVERDUE)
}

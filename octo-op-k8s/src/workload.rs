//! The kinds of workload as one type, and what is read from them and their pods.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetSpec, Deployment, DeploymentSpec, StatefulSet, StatefulSetSpec};
use k8s_openapi::api::batch::v1::{CronJob, CronJobSpec, Job, JobCondition};
use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, PersistentVolumeClaim, Pod, PodCondition, PodSpec, PodTemplateSpec,
};
use kube::api::ObjectMeta;

use crate::api::{Api, Kind, Listed, Marks, Reply};
use crate::fields::Required;
use crate::names::ROLLED_BY_HAND;

/// A pod that should have gone this long ago is on a lost node, and nothing waits for it.
const OVERDUE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, serde::Serialize)]
#[serde(untagged)]
pub(crate) enum Workload {
    Deployment(Box<Deployment>),
    StatefulSet(Box<StatefulSet>),
    DaemonSet(Box<DaemonSet>),
    Job(Box<Job>),
    CronJob(Box<CronJob>),
}

impl Marks for Workload {
    fn marks(&self) -> &ObjectMeta {
        match self {
            Self::Deployment(it) => &it.metadata,
            Self::StatefulSet(it) => &it.metadata,
            Self::DaemonSet(it) => &it.metadata,
            Self::Job(it) => &it.metadata,
            Self::CronJob(it) => &it.metadata,
        }
    }
}

impl Workload {
    /// Those of `kind` that the label `selector` picks.
    pub async fn list(api: &Api, kind: Kind, selector: &str) -> Reply<Vec<Self>> {
        fn all<K>(objects: Vec<K>, wrap: fn(Box<K>) -> Workload) -> Vec<Workload> {
            objects.into_iter().map(Box::new).map(wrap).collect()
        }
        Ok(match kind {
            Kind::Deployment => all(api.list(selector).await?, Self::Deployment),
            Kind::StatefulSet => all(api.list(selector).await?, Self::StatefulSet),
            Kind::DaemonSet => all(api.list(selector).await?, Self::DaemonSet),
            Kind::CronJob => all(api.list(selector).await?, Self::CronJob),
            _ => all(api.list(selector).await?, Self::Job),
        })
    }

    /// This workload as it is now, unless it has gone.
    pub async fn again(&self, api: &Api) -> Reply<Option<Self>> {
        let name = self.name();
        Ok(match self {
            Self::Deployment(_) => api.get(name).await?.map(Box::new).map(Self::Deployment),
            Self::StatefulSet(_) => api.get(name).await?.map(Box::new).map(Self::StatefulSet),
            Self::DaemonSet(_) => api.get(name).await?.map(Box::new).map(Self::DaemonSet),
            Self::Job(_) => api.get(name).await?.map(Box::new).map(Self::Job),
            Self::CronJob(_) => api.get(name).await?.map(Box::new).map(Self::CronJob),
        })
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Deployment(_) => Kind::Deployment,
            Self::StatefulSet(_) => Kind::StatefulSet,
            Self::DaemonSet(_) => Kind::DaemonSet,
            Self::Job(_) => Kind::Job,
            Self::CronJob(_) => Kind::CronJob,
        }
    }

    pub fn listed(&self) -> Listed<'_> {
        Listed { kind: self.kind(), meta: self.marks() }
    }

    pub fn as_job(&self) -> Option<&Job> {
        if let Self::Job(job) = self { Some(job) } else { None }
    }

    pub fn template(&self) -> Option<&PodTemplateSpec> {
        Some(match self {
            Self::Deployment(it) => &deployment_spec(it)?.template,
            Self::StatefulSet(it) => &set_spec(it)?.template,
            Self::DaemonSet(it) => &Required::<DaemonSetSpec>::given(&it.spec)?.template,
            Self::Job(it) => &it.spec.as_ref()?.template,
            Self::CronJob(it) => &cron_spec(it)?.job_template.spec.as_ref()?.template,
        })
    }

    pub fn pod_spec(&self) -> Option<&PodSpec> {
        self.template()?.spec.as_ref()
    }

    /// How many pods it is set to have.
    pub fn desired(&self) -> usize {
        let count = match self {
            Self::Deployment(it) => deployment_spec(it).and_then(|spec| spec.replicas),
            Self::StatefulSet(it) => set_spec(it).and_then(|spec| spec.replicas),
            Self::DaemonSet(it) => it.status.as_ref().map(|status| status.desired_number_scheduled),
            Self::Job(it) => it.spec.as_ref().and_then(|spec| spec.parallelism),
            Self::CronJob(_) => None,
        };
        count.unwrap_or_default().max(0) as usize
    }

    /// How many pods of the latest spec its controller counts.
    pub fn updated(&self) -> usize {
        let count = match self {
            Self::Deployment(it) => it.status.as_ref().and_then(|status| status.updated_replicas),
            Self::StatefulSet(it) => it.status.as_ref().and_then(|status| status.updated_replicas),
            Self::DaemonSet(it) => it.status.as_ref().and_then(|status| status.updated_number_scheduled),
            Self::Job(_) | Self::CronJob(_) => None,
        };
        count.unwrap_or_default().max(0) as usize
    }

    /// How many pods a Deployment's controller counts, of any spec.
    pub fn counted(&self) -> usize {
        let Self::Deployment(deployment) = self else { return 0 };
        deployment.status.as_ref().and_then(|status| status.replicas).unwrap_or_default().max(0) as usize
    }

    /// Whether its controller has yet to see the latest spec.
    pub fn is_stale(&self) -> bool {
        let seen = match self {
            Self::Deployment(it) => it.status.as_ref().and_then(|status| status.observed_generation),
            Self::StatefulSet(it) => it.status.as_ref().and_then(|status| status.observed_generation),
            Self::DaemonSet(it) => it.status.as_ref().and_then(|status| status.observed_generation),
            Self::Job(_) | Self::CronJob(_) => return false,
        };
        seen.unwrap_or_default() < self.marks().generation.unwrap_or_default()
    }

    /// Whether it ends all its pods before it starts new ones.
    pub fn recreates(&self) -> bool {
        let Self::Deployment(deployment) = self else { return false };
        deployment_spec(deployment).and_then(|spec| spec.strategy.as_ref()?.type_.as_deref()) == Some("Recreate")
    }

    /// Whether it is a StatefulSet that leaves it to us to replace its pods.
    pub fn is_rolled_by_hand(&self) -> bool {
        !self.annotation(ROLLED_BY_HAND).is_empty()
    }

    pub fn claim_templates(&self) -> &[PersistentVolumeClaim] {
        let Self::StatefulSet(set) = self else { return &[] };
        set_spec(set).and_then(|spec| spec.volume_claim_templates.as_deref()).unwrap_or_default()
    }

    /// A CronJob's Jobs carry its labels, but are no units.
    pub fn is_scheduled_run(&self) -> bool {
        self.marks().owner_references.iter().flatten().any(|owner| owner.kind == "CronJob")
    }
}

fn deployment_spec(deployment: &Deployment) -> Option<&DeploymentSpec> {
    deployment.spec.given()
}

pub(crate) fn set_spec(set: &StatefulSet) -> Option<&StatefulSetSpec> {
    set.spec.given()
}

pub(crate) fn cron_spec(job: &CronJob) -> Option<&CronJobSpec> {
    job.spec.given()
}

/// The Job's condition of one of these types, if that holds.
pub(crate) fn job_condition<'a>(job: &'a Job, types: &[&str]) -> Option<&'a JobCondition> {
    let mut conditions = job.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.status == "True" && types.contains(&condition.type_.as_str()))
}

/// How a Job ended, by its controller's word.
pub(crate) fn verdict_of(job: &Job) -> Option<&JobCondition> {
    job_condition(job, &["Complete", "Failed"])
}

/// Reads a pod.
pub(crate) trait PodState {
    fn phase(&self) -> &str;
    fn condition(&self, kind: &str) -> Option<&PodCondition>;
    /// Its containers, then those that start before them.
    fn containers(&self) -> impl Iterator<Item = &Container>;
    fn statuses(&self) -> impl Iterator<Item = &ContainerStatus>;
    fn is_overdue(&self, now: Timestamp) -> bool;

    /// Whether it may have processes, now or later.
    fn is_live(&self) -> bool {
        !matches!(self.phase(), "Succeeded" | "Failed")
    }

    fn holds(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }

    /// Since when it is ready, if it is.
    fn ready_since(&self) -> Option<Timestamp> {
        let ready = self.condition("Ready").filter(|condition| condition.status == "True")?;
        ready.last_transition_time.as_ref().map(|time| time.0)
    }

    /// Whether the cluster has ended it, as a drain or a lost node does.
    fn was_disrupted(&self) -> bool {
        self.holds("DisruptionTarget")
    }
}

impl PodState for Pod {
    fn phase(&self) -> &str {
        self.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
    }

    fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.status.as_ref()?.conditions.iter().flatten().find(|condition| condition.type_ == kind)
    }

    fn containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()))
    }

    fn statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        let lists = self.status.iter().flat_map(|status| [&status.container_statuses, &status.init_container_statuses]);
        lists.flatten().flatten()
    }

    fn is_overdue(&self, now: Timestamp) -> bool {
        self.metadata.deletion_timestamp.as_ref().is_some_and(|due| now.duration_since(due.0) > OVERDUE)
    }
}

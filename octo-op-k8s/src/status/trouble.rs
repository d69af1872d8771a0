//! Why a workload has no pods, or a pod doesn't start. Much of that is told only in events, which outlive their cause.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod, ResourceQuota};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{ListParams, ObjectMeta};
use octo_core::Result;
use octo_core::model::Map;

use super::Observed;
use super::instance::{has_crashed, never_started, words};
use crate::api::{Api, Kind, Marks, unless};
use crate::drift::applied_at;
use crate::names::Scope;
use crate::volumes;
use crate::workload::{PodState, Workload};

/// The seconds that an autoscaler or a provisioner gets to show that it is at work.
const BENEFIT_OF_DOUBT: i64 = 15;
/// The seconds that a refusal must last. Quotas, accounts and defaults reach admission a little after they change.
const LASTING: i64 = 3;
const REVISION: &str = "deployment.kubernetes.io/revision";
/// Words of the scheduler which show that a node or a volume is on its way.
const COMING: [&str; 4] = ["unbound immediate", "node.kubernetes.io/not-ready", "uninitialized", "agent-not-ready"];

/// What the cluster has said of an object.
pub(super) struct Said {
    pub at: Timestamp,
    pub message: String,
    /// The part of the object that it is about.
    field: String,
    reason: String,
    uid: String,
}

impl Said {
    /// The field is `spec.containers{NAME}` or `spec.initContainers{NAME}`.
    pub fn is_about(&self, container: &str) -> bool {
        self.field.ends_with(&format!("{{{container}}}"))
    }

    fn of(event: Event) -> Option<Self> {
        let repeated = event.series.and_then(|series| series.last_observed_time).map(|time| time.0);
        let at = repeated.or(event.last_timestamp.map(|time| time.0)).or(event.event_time.map(|time| time.0))?;
        Some(Self {
            at,
            message: event.message.unwrap_or_default(),
            field: event.involved_object.field_path.unwrap_or_default(),
            reason: event.reason?,
            uid: event.involved_object.uid?,
        })
    }
}

/// What explains a workload's state, beyond the deployment's own objects.
pub(crate) struct Evidence {
    pub now: Timestamp,
    /// When the change under way began. What was said earlier belongs to another attempt.
    began: Option<Timestamp>,
    /// Newest first.
    events: Vec<Said>,
    replica_sets: Vec<ObjectMeta>,
    /// `None` if they aren't known.
    quotas: Option<Vec<ResourceQuota>>,
}

impl Evidence {
    pub fn none(api: &Api) -> Self {
        Self { now: api.now(), began: None, events: vec![], replica_sets: vec![], quotas: None }
    }

    /// An account that may not list these gets fewer explanations.
    pub async fn gather(api: &Api, scope: &Scope, began: Option<Timestamp>) -> Result<Self> {
        // Most events tell of what has gone well.
        let routine = [
            "Scheduled",
            "Pulling",
            "Pulled",
            "Created",
            "Started",
            "Killing",
            "SuccessfulCreate",
            "ScalingReplicaSet",
        ];
        let telling = ListParams::default().fields(&routine.map(|reason| format!("reason!={reason}")).join(","));
        let selector = scope.selector();
        let (events, replica_sets, quotas) = futures::join!(
            api.pages(|client| api.typed::<Event>(client), telling),
            api.list_metadata(Kind::ReplicaSet, &selector),
            api.list::<ResourceQuota>(""),
        );
        let mut events = Vec::from_iter(unless(&[403], events)?.into_iter().flatten().filter_map(Said::of));
        events.sort_by_key(|said| std::cmp::Reverse(said.at));
        let replica_sets = unless(&[403], replica_sets)?.unwrap_or_default();
        Ok(Self { now: api.now(), began, events, replica_sets, quotas: unless(&[403], quotas)? })
    }

    /// The events with this reason about the object `uid`, newest first.
    pub(super) fn events<'a>(&'a self, uid: &'a str, reason: &'a str) -> impl Iterator<Item = &'a Said> {
        self.events.iter().filter(move |said| said.reason == reason && said.uid == uid)
    }

    /// The ReplicaSet of a Deployment's latest spec.
    pub(super) fn newest_set(&self, deployment: &Workload) -> Option<&ObjectMeta> {
        let own = self.replica_sets.iter().filter(|set| set.is_owned_by(deployment.uid()));
        own.max_by_key(|set| set.annotation(REVISION).parse::<u64>().ok())
    }

    /// Whether the figures in "exceeded quota: NAME, requested: …, used: …, limited: …" are still the quota's.
    fn is_still_exceeded(&self, complaint: &str) -> Option<bool> {
        let (name, rest) = complaint.split_once("exceeded quota: ")?.1.split_once(", requested: ")?;
        let (used, limited) = rest.split_once(", used: ")?.1.split_once(", limited: ")?;
        let Some(quota) = self.quotas.as_ref()?.iter().find(|quota| Marks::name(*quota) == name) else {
            return Some(false);
        };
        let holds = |figures: &str, now: Option<&Map<Quantity>>| {
            let mut pairs = figures.split(',').filter_map(|pair| pair.trim().split_once('='));
            pairs.all(|(resource, then)| now.and_then(|now| now.get(resource)).is_some_and(|now| now.0 == then))
        };
        let now_used = quota.status.as_ref().and_then(|status| status.used.as_ref());
        Some(holds(used, now_used) && holds(limited, quota.spec.as_ref().and_then(|spec| spec.hard.as_ref())))
    }
}

impl Observed<'_> {
    /// Pods that are on their way out will free quota, room and volumes.
    fn is_room_coming(&self) -> bool {
        self.snapshot.pods().any(|pod| pod.is_deleted() && !pod.is_overdue(self.evidence.now))
    }

    /// What a Deployment says of the pods that it couldn't create, and when.
    fn replica_failure(&self) -> Option<(Timestamp, &str)> {
        let Workload::Deployment(deployment) = self.workload else { return None };
        let failure = deployment.status.as_ref()?.conditions.iter().flatten().find(|it| {
            crate::fields::Required::<String>::given(&it.type_).is_some_and(|kind| kind == "ReplicaFailure")
        })?;
        Some((failure.last_update_time.as_ref()?.0, failure.message.as_deref()?))
    }

    /// Whether it is new, and nothing has had the time to go wrong that only [`Evidence`] would tell of.
    pub fn is_on_its_way(&self) -> bool {
        let is_young = |created: Option<Timestamp>, limit| {
            created.is_some_and(|at| self.evidence.now.duration_since(at).as_secs() < limit)
        };
        let is_coming = |pod: &&Pod| {
            let is_sound = pod.is_live() && !never_started(pod) && !has_crashed(pod);
            pod.holds("Ready") || (is_sound && is_young(pod.created(), LASTING))
        };
        // Its controller tells of a pod that can't be created, though not always.
        let is_believed = self.replica_failure().is_none() && is_young(self.workload.created(), BENEFIT_OF_DOUBT);
        self.is_new() && is_believed && self.pods.iter().all(is_coming)
    }

    /// Why its controller creates no pod.
    pub(super) fn problem(&self) -> Option<String> {
        if self.workload.is_stale() || self.is_stopped() {
            return None;
        }
        if self.kind() == Kind::DaemonSet && self.workload.desired() == 0 {
            return Some("no node fits it".to_owned());
        }
        if !self.is_short() {
            return None;
        }
        let creator = self.evidence.newest_set(self.workload).unwrap_or(self.workload.marks());
        let newest_pod = self.current().filter_map(Marks::created).max();
        let since = [applied_at(self.workload.marks()), self.evidence.began, newest_pod].into_iter().max()?;

        let events =
            || self.evidence.events(creator.uid(), "FailedCreate").map(|said| (said.at, said.message.as_str()));
        let condition = self.replica_failure();
        let failed = self.pods.iter().filter(|pod| pod.phase() == "Failed" && !self.is_outdated(pod));
        let failed = failed.filter_map(|pod| Some((pod.created()?, pod.status.as_ref()?.message.as_deref()?)));
        let rejected = failed.filter(|(_, message)| message.starts_with("Pod was rejected"));

        let times = events().chain(condition).chain(rejected.clone()).map(|(at, _)| at);
        let first = times.filter(|at| Some(*at) >= since).min().or(since)?;
        if self.evidence.now.duration_since(first).as_secs() < LASTING {
            return None;
        }
        events().take(1).chain(condition).chain(rejected).find_map(|(at, message)| {
            let message = message.split_once("is forbidden: ").map_or(message, |(_, cause)| cause);
            // Times are whole seconds, and the controller tries again, so one of the same second isn't counted.
            // The cluster stops repeating itself, though, and a quota's figures tell by themselves.
            let holds = self.evidence.is_still_exceeded(message).unwrap_or(Some(at) > since);
            let is_relieved = message.contains("exceeded quota") && self.is_room_coming();
            (holds && !will_pass(message) && !is_relieved).then(|| format!("can't create a pod: {message}"))
        })
    }

    /// What keeps `pod` from starting, and whether waiting is in vain.
    pub(super) fn obstacle(&self, pod: &Pod) -> Option<(String, bool)> {
        let evidence = self.evidence;
        let since = pod.created().max(evidence.began)?;
        let has_waited = evidence.now.duration_since(since).as_secs() >= BENEFIT_OF_DOUBT;
        let latest = |uid, reason| evidence.events(uid, reason).next();

        let sources = pod.spec.as_ref()?.volumes.iter().flatten().flat_map(|volume| &volume.persistent_volume_claim);
        let claims = sources.filter_map(|source| self.snapshot.claim(&source.claim_name));
        for claim in claims.filter(|claim| volumes::phase(claim) != "Bound") {
            if let Some(Said { message, .. }) =
                latest(claim.uid(), "ProvisioningFailed").or(latest(claim.uid(), "FailedBinding"))
            {
                let lacks_class = message.contains("storageclass") && message.contains("not found");
                let is_final = lacks_class || (has_waited && message.contains("no storage class"));
                return Some((format!("the claim {} has no volume: {message}", claim.name()), is_final));
            }
        }
        if let Some(scheduled) =
            pod.condition("PodScheduled").filter(|it| it.reason.as_deref() == Some("Unschedulable"))
        {
            let said = words(&scheduled.reason, &scheduled.message)?;
            let is_helped = ["TriggeredScaleUp", "Nominated"].iter().any(|reason| latest(pod.uid(), reason).is_some())
                || pod.status.as_ref().is_some_and(|status| status.nominated_node_name.is_some())
                || self.is_room_coming()
                || COMING.iter().any(|words| said.contains(words));
            return Some((said, has_waited && !is_helped));
        }
        let reasons = ["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"];
        let Said { at, message, .. } = reasons.iter().find_map(|reason| latest(pod.uid(), reason))?;
        let is_lasting = at.duration_since(since).as_secs() >= BENEFIT_OF_DOUBT;
        Some((message.clone(), is_lasting && (message.contains("not found") || message.contains("non-existent"))))
    }
}

/// Whether a pod was refused only for want of what a new namespace or quota gets within moments.
fn will_pass(complaint: &str) -> bool {
    let lacks_our_defaults = complaint.contains("failed quota: octocompose.") && complaint.contains("must specify");
    lacks_our_defaults
        || complaint.contains("serviceaccount \"default\" not found")
        || complaint.contains("status unknown for quota")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::names::UNITS;
    use crate::snapshot::Snapshot;

    /// A pod that has waited for a minute.
    fn pod(status: Value) -> Pod {
        let created = Timestamp::now() - jiff::SignedDuration::from_mins(1);
        serde_json::from_value(json!({"metadata": {"creationTimestamp": created}, "spec": {}, "status": status}))
            .unwrap()
    }

    #[test]
    fn a_node_that_is_booting_is_waited_for() {
        let deployment = json!({"metadata": {"annotations": {UNITS: r#"[{"name": "web"}]"#}}});
        let workload = Workload::Deployment(serde_json::from_value(deployment).unwrap());
        let snapshot = Snapshot::default();
        let evidence =
            Evidence { now: Timestamp::now(), began: None, events: vec![], replica_sets: vec![], quotas: None };
        let is_in_vain = |message: &str| {
            let refusal =
                json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
            let seen = Observed::new(&workload, &snapshot, &evidence).unwrap();
            seen.obstacle(&pod(json!({"conditions": [refusal]}))).unwrap().1
        };
        assert!(is_in_vain("0/1 nodes are available: 1 Insufficient cpu."));
        assert!(!is_in_vain(
            "0/2 nodes are available: 1 node(s) had untolerated taint {node.kubernetes.io/not-ready: }"
        ));
    }

    #[test]
    fn a_registry_that_is_busy_is_waited_for() {
        let is_in_vain = |message: &str| {
            let container =
                json!({"name": "web", "state": {"waiting": {"reason": "ErrImagePull", "message": message}}});
            never_started(&pod(json!({"phase": "Pending", "containerStatuses": [container]})))
        };
        assert!(is_in_vain("failed to resolve reference: not found"));
        assert!(!is_in_vain("unexpected status from HEAD request: 429 Too Many Requests"));
        assert!(!is_in_vain("unexpected status from HEAD request: 503 Service Unavailable"));
    }
}

//! Why a workload has no pods, or a pod doesn't start. Much of that is told only in events, which outlive their cause.

use jiff::Timestamp;
use octo_core::Result;
use serde_json::Value;

use super::Workload;
use super::instance::words;
use crate::api::{Api, Kind, unless};
use crate::drift::applied_at;
use crate::json::Json;
use crate::names::Scope;

/// The seconds that an autoscaler or a provisioner gets to show that it is at work.
const BENEFIT_OF_DOUBT: i64 = 15;
/// The seconds that a refusal must last. Quotas, accounts and defaults reach admission a little after they change.
const LASTING: i64 = 3;
const REVISION: &str = "deployment.kubernetes.io/revision";

/// What explains a workload's state, beyond the deployment's own objects.
pub(crate) struct Evidence {
    pub now: Timestamp,
    /// When the change under way began. What was said earlier belongs to another attempt.
    began: Option<Timestamp>,
    /// Newest first.
    events: Vec<(Timestamp, Value)>,
    replica_sets: Vec<Value>,
    /// `None` if they aren't known.
    quotas: Option<Vec<Value>>,
}

impl Evidence {
    pub fn none(api: &Api) -> Self {
        Self { now: api.now(), began: None, events: vec![], replica_sets: vec![], quotas: None }
    }

    /// An account that may not list these gets fewer explanations.
    pub async fn gather(api: &Api, scope: &Scope, began: Option<Timestamp>) -> Result<Self> {
        let list = async |kind, selector: String| unless(&[403], api.list(kind, &selector).await);
        let (events, replica_sets, quotas) = futures::try_join!(
            list(Kind::Event, String::new()),
            list(Kind::ReplicaSet, scope.selector()),
            list(Kind::ResourceQuota, String::new()),
        )?;
        let timed = |event: Value| {
            let times = [&event["series"]["lastObservedTime"], &event["lastTimestamp"], &event["eventTime"]];
            let at = times.into_iter().find_map(Json::time)?;
            Some((at, event))
        };
        let mut events: Vec<_> = events.into_iter().flatten().filter_map(timed).collect();
        events.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        Ok(Self { now: api.now(), began, events, replica_sets: replica_sets.unwrap_or_default(), quotas })
    }

    /// The events with this reason about the object `uid`, newest first.
    pub(super) fn events<'a>(&'a self, uid: &'a str, reason: &'a str) -> impl Iterator<Item = (Timestamp, &'a Value)> {
        let is_wanted = move |event: &Value| event["reason"] == reason && event["involvedObject"]["uid"] == uid;
        self.events.iter().filter(move |(_, event)| is_wanted(event)).map(|(at, event)| (*at, event))
    }

    /// The ReplicaSet of a Deployment's latest spec.
    pub(super) fn newest_set(&self, deployment: &Value) -> Option<&Value> {
        let own = self.replica_sets.iter().filter(|set| set.is_owned_by(deployment.uid()));
        own.max_by_key(|set| set.annotation(REVISION).parse::<u64>().ok())
    }

    /// Whether the figures in "exceeded quota: NAME, requested: …, used: …, limited: …" are still the quota's.
    fn is_still_exceeded(&self, complaint: &str) -> Option<bool> {
        let (name, rest) = complaint.split_once("exceeded quota: ")?.1.split_once(", requested: ")?;
        let (used, limited) = rest.split_once(", used: ")?.1.split_once(", limited: ")?;
        let Some(quota) = self.quotas.as_ref()?.iter().find(|quota| quota.name() == name) else { return Some(false) };
        let holds = |figures: &str, now: &Value| {
            let mut pairs = figures.split(',').filter_map(|pair| pair.trim().split_once('='));
            pairs.all(|(resource, then)| now[resource] == then)
        };
        Some(holds(used, &quota["status"]["used"]) && holds(limited, &quota["spec"]["hard"]))
    }
}

impl Workload<'_> {
    /// Pods that are on their way out will free quota, room and volumes.
    fn is_room_coming(&self) -> bool {
        let pods = self.snapshot.all(Kind::Pod).iter();
        pods.filter(|pod| !super::is_overdue(pod, self.evidence.now)).any(|pod| pod.is_deleted())
    }

    /// Why its controller can't create a pod.
    pub(super) fn problem(&self) -> Option<String> {
        if !self.is_short() || self.is_stale() {
            return None;
        }
        let creator = match self.kind {
            Kind::Deployment => self.evidence.newest_set(self.object).unwrap_or(self.object),
            _ => self.object,
        };
        let newest_pod = self.current().filter_map(|pod| pod["metadata"]["creationTimestamp"].time()).max();
        let since = [applied_at(self.object), self.evidence.began, newest_pod].into_iter().max()?;

        let events = || self.evidence.events(creator.uid(), "FailedCreate");
        let condition = self.object.condition("ReplicaFailure");
        let condition = condition["lastUpdateTime"].time().map(|at| (at, condition));
        let rejected = self.pods.iter().filter(|pod| pod["status"]["phase"] == "Failed" && !self.is_outdated(pod));
        let rejected = rejected.filter(|pod| pod["status"]["message"].text().starts_with("Pod was rejected"));
        let rejected = rejected.filter_map(|pod| Some((pod["metadata"]["creationTimestamp"].time()?, &pod["status"])));

        let times = events().chain(condition).chain(rejected.clone()).map(|(at, _)| at);
        let first = times.filter(|at| Some(*at) >= since).min().or(since)?;
        if self.evidence.now.duration_since(first).as_secs() < LASTING {
            return None;
        }
        events().take(1).chain(condition).chain(rejected).find_map(|(at, said)| {
            let message = said["message"].text();
            let message = message.split_once("is forbidden: ").map_or(message, |(_, cause)| cause);
            // Times are whole seconds, and the controller tries again, so one of the same second isn't counted.
            // The cluster stops repeating itself, though, and a quota's figures tell by themselves.
            let holds = self.evidence.is_still_exceeded(message).unwrap_or(Some(at) > since);
            let is_relieved = message.contains("exceeded quota") && self.is_room_coming();
            (holds && !will_pass(message) && !is_relieved).then(|| format!("can't create a pod: {message}"))
        })
    }

    /// What keeps `pod` from starting, and whether waiting is in vain.
    pub(super) fn obstacle(&self, pod: &Value) -> Option<(String, bool)> {
        let evidence = self.evidence;
        let since = [pod["metadata"]["creationTimestamp"].time(), evidence.began].into_iter().max()??;
        let has_waited = evidence.now.duration_since(since).as_secs() >= BENEFIT_OF_DOUBT;
        let latest = |uid, reason| evidence.events(uid, reason).next().map(|(at, event)| (at, event["message"].text()));

        let claims =
            pod["spec"]["volumes"].items().iter().map(|volume| volume["persistentVolumeClaim"]["claimName"].text());
        let claims = claims.filter_map(|name| self.snapshot.named(Kind::PersistentVolumeClaim, name));
        for claim in claims.filter(|claim| claim["status"]["phase"] != "Bound") {
            if let Some((_, message)) =
                latest(claim.uid(), "ProvisioningFailed").or(latest(claim.uid(), "FailedBinding"))
            {
                let lacks_class = message.contains("storageclass") && message.contains("not found");
                let is_final = lacks_class || (has_waited && message.contains("no storage class"));
                return Some((format!("the claim {} has no volume: {message}", claim.name()), is_final));
            }
        }
        let scheduled = pod.condition("PodScheduled");
        if scheduled["reason"] == "Unschedulable" {
            let is_helped = ["TriggeredScaleUp", "Nominated"].iter().any(|reason| latest(pod.uid(), reason).is_some());
            let is_helped = is_helped || !pod["status"]["nominatedNodeName"].is_null() || self.is_room_coming();
            let awaits_volume = scheduled["message"].text().contains("unbound immediate");
            return Some((words(scheduled)?, has_waited && !is_helped && !awaits_volume));
        }
        let (at, message) = ["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"]
            .iter()
            .find_map(|reason| latest(pod.uid(), reason))?;
        let is_lasting = at.duration_since(since).as_secs() >= BENEFIT_OF_DOUBT;
        Some((message.to_owned(), is_lasting && (message.contains("not found") || message.contains("non-existent"))))
    }
}

/// Whether a pod was refused only for want of what a new namespace or quota gets within moments.
fn will_pass(complaint: &str) -> bool {
    let lacks_our_defaults = complaint.contains("failed quota: octocompose.") && complaint.contains("must specify");
    lacks_our_defaults
        || complaint.contains("serviceaccount \"default\" not found")
        || complaint.contains("status unknown for quota")
}

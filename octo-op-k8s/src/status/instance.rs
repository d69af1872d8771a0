//! One service's container in one pod, as an instance.

use jiff::Timestamp;
use octo_core::operator::{Health, Identity, Instance, State};
use octo_core::text::dns_label;
use serde_json::Value;

use super::Workload;
use crate::api::Kind;
use crate::json::Json;
use crate::manifest::probes::holder_name;
use crate::names::PATIENCE;

/// The kubelet's reasons for waiting that only a change will end.
const HOPELESS: [&str; 6] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
];
/// Words in such a message which show that it will pass.
const PASSING: [&str; 4] = ["pull QPS exceeded", "timed out waiting", "context deadline exceeded", "is reserved for"];
/// The seconds by which a pod's status may lag behind its probes.
const LAG: i64 = 20;

/// Whether the pod may have processes, now or later.
pub(crate) fn is_live(pod: &Value) -> bool {
    !matches!(pod["status"]["phase"].text(), "Succeeded" | "Failed")
}

/// Whether the pod is stuck before it has run anything, so that replacing it costs nothing.
pub(crate) fn never_started(pod: &Value) -> bool {
    pod["status"]["phase"] == "Pending" && statuses(pod).any(|status| is_hopeless(&status["state"]["waiting"]))
}

/// The pod of the instance `id`.
pub(crate) fn pod_name(id: &str) -> &str {
    id.split('@').next().unwrap_or(id)
}

fn statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    ["containerStatuses", "initContainerStatuses"].into_iter().flat_map(|list| pod["status"][list].items())
}

fn is_hopeless(waiting: &Value) -> bool {
    HOPELESS.contains(&waiting["reason"].text())
        && !PASSING.iter().any(|words| waiting["message"].text().contains(words))
}

/// The `reason` and `message` of a state.
pub(super) fn words(state: &Value) -> Option<String> {
    let parts = [state["reason"].text(), state["message"].text().trim()];
    Some(parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")).filter(|all| !all.is_empty())
}

impl Workload<'_> {
    /// `None` if the pod has no container for this service.
    pub(super) fn instance(&self, pod: &Value, identity: &Identity) -> Option<Instance> {
        let name = dns_label(&identity.service);
        let mut containers = ["containers", "initContainers"].into_iter().flat_map(|list| pod["spec"][list].items());
        containers.find(|container| container["name"] == name)?;
        let status = statuses(pod).find(|status| status["name"] == name).unwrap_or(&Value::Null);
        let (running, ended) = (&status["state"]["running"], &status["state"]["terminated"]);
        let last_end = if ended.is_null() { &status["lastState"]["terminated"] } else { ended };

        // A StatefulSet gives a pod's successor the same name.
        let id = match self.kind {
            Kind::StatefulSet => format!("{}@{}", pod.name(), pod.uid().get(..8).unwrap_or_default()),
            _ => pod.name().to_owned(),
        };
        let state = match () {
            () if pod.is_deleted() && is_live(pod) => State::Stopping,
            () if pod.is_deleted() && self.is_stopped() => State::Stopped,
            () if !ended.is_null() && self.kind == Kind::Job => State::after(ended["exitCode"].count() as i32),
            () if !is_live(pod) => State::Failed,
            () if !running.is_null() => State::Running,
            () if !last_end.is_null() => State::Backoff,
            () if pod["spec"]["nodeName"].is_null() => State::Pending,
            () => State::Starting,
        };
        let mut instance = Instance::new(id, state);
        instance.outdated = self.is_outdated(pod);
        instance.restarts = status["restartCount"].count() as u32;
        instance.exit_code = last_end["exitCode"].as_i64().map(|code| code as i32);
        instance.started = running["startedAt"].time().or(last_end["startedAt"].time());
        instance.ports = self.published(pod);
        let is_telling = !["Completed", "Error"].contains(&last_end["reason"].text());
        let looping =
            (status["state"]["waiting"]["reason"] == "CrashLoopBackOff").then(|| "CrashLoopBackOff".to_owned());
        instance.reason = words(last_end).filter(|_| is_telling).or(words(&pod["status"])).or(looping);
        if state == State::Stopping || state.has_ended() {
            return Some(instance);
        }

        let (health, complaint) = self.health(pod, &name);
        instance.health = health;
        instance.reason = instance.reason.or(complaint);
        let hopeless = statuses(pod).map(|status| &status["state"]["waiting"]).find(|waiting| is_hopeless(waiting));
        let obstacle = match hopeless {
            Some(waiting) => words(waiting).map(|reason| (self.with_pull_error(pod, reason), true)),
            None if state <= State::Starting => self.obstacle(pod),
            None => None,
        };
        if let Some((reason, is_final)) = obstacle {
            instance.stuck = is_final && !self.is_stale() && !instance.outdated;
            instance.reason = Some(reason);
        }
        Some(instance)
    }

    /// Older kubelets say only that they back off, and why in an event.
    fn with_pull_error(&self, pod: &Value, reason: String) -> String {
        let mut failures = self.evidence.events(pod.uid(), "Failed").map(|(_, event)| event["message"].text());
        match failures.find(|message| message.starts_with("Failed to pull")) {
            Some(cause) if !reason.contains("ErrImagePull") => format!("{reason}: {cause}"),
            _ => reason,
        }
    }

    /// The worst verdict of the service's checks, and what a failing one said.
    fn health(&self, pod: &Value, main: &str) -> (Health, Option<String>) {
        let patience: Value = serde_json::from_str(pod.annotation(PATIENCE)).unwrap_or_default();
        let holders = holder_name(main, 0);
        let is_own = |name: &str| name == main || name.starts_with(holders.trim_end_matches('0'));
        let probed = pod["spec"]["containers"]
            .items()
            .iter()
            .filter(|container| is_own(container["name"].text()) && container["readinessProbe"].is_object());
        let verdicts = probed.map(|container| {
            let name = container["name"].text();
            self.verdict_on(pod, name, patience[name].as_i64().unwrap_or(300))
        });
        verdicts
            .max_by_key(|(health, _)| {
                [Health::Healthy, Health::Starting, Health::Unhealthy].iter().position(|h| h == health)
            })
            .unwrap_or((Health::None, None))
    }

    /// Kubernetes says only "not ready", both before a check has had its time and after.
    fn verdict_on(&self, pod: &Value, container: &str, patience: i64) -> (Health, Option<String>) {
        let status = statuses(pod).find(|status| status["name"] == container).unwrap_or(&Value::Null);
        if status["ready"] == true {
            return (Health::Healthy, None);
        }
        let path = format!("spec.containers{{{container}}}");
        let mut failures = self.evidence.events(pod.uid(), "Unhealthy");
        let failure = failures.find(|(_, event)| event["involvedObject"]["fieldPath"] == path);
        let complaint = failure.map(|(_, event)| event["message"].text().trim().trim_end_matches(':').to_owned());
        let Some(started) = status["state"]["running"]["startedAt"].time() else {
            return (Health::Starting, complaint);
        };
        let age = |at: Timestamp| at.duration_since(started).as_secs();
        let has_passed = status["started"] == true;
        // A failure of the startup probe says nothing once that has passed.
        let failure = failure.filter(|(_, event)| !has_passed || !event["message"].text().starts_with("Startup"));
        let was_ready = has_passed && pod.condition("Ready")["lastTransitionTime"].time().is_some_and(|at| age(at) > 1);
        let is_late = failure.is_some_and(|(at, _)| age(at) > patience) || age(self.evidence.now) > patience + LAG;
        (if was_ready || is_late { Health::Unhealthy } else { Health::Starting }, complaint)
    }
}

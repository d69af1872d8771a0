//! One service's container in one pod, as an instance.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, Pod};
use octo_core::model::Map;
use octo_core::operator::{Health, Identity, Instance, State};
use octo_core::text::dns_label;

use super::Observed;
use crate::api::{Kind, Marks};
use crate::manifest::probes::holder_name;
use crate::manifest::setup;
use crate::names::PATIENCE;
use crate::workload::PodState;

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
const PASSING: [&str; 9] = [
    "pull QPS exceeded",
    "timed out waiting",
    "context deadline exceeded",
    "is reserved for",
    "Too Many Requests",
    "toomanyrequests",
    "Service Unavailable",
    "Bad Gateway",
    "TLS handshake timeout",
];
/// The seconds by which a pod's status may lag behind its probes.
const LAG: i64 = 20;

/// Whether the pod is stuck before it has run anything, so that replacing it costs nothing.
pub(crate) fn never_started(pod: &Pod) -> bool {
    pod.phase() == "Pending" && (pod.statuses().filter_map(waiting).any(is_hopeless) || failed_setup(pod).is_some())
}

/// Whether one of its containers has run, and failed.
pub(super) fn has_crashed(pod: &Pod) -> bool {
    pod.statuses().filter_map(last_end).any(|end| end.exit_code != 0)
}

pub(crate) fn is_looping(pod: &Pod) -> bool {
    pod.statuses().any(backs_off)
}

/// The pod of the instance `id`.
pub(crate) fn pod_name(id: &str) -> &str {
    id.split('@').next().unwrap_or(id)
}

fn waiting(status: &ContainerStatus) -> Option<&ContainerStateWaiting> {
    status.state.as_ref()?.waiting.as_ref()
}

fn backs_off(status: &ContainerStatus) -> bool {
    waiting(status).is_some_and(|waiting| waiting.reason.as_deref() == Some("CrashLoopBackOff"))
}

fn ended(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    status.state.as_ref()?.terminated.as_ref()
}

fn last_end(status: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    ended(status).or_else(|| status.last_state.as_ref()?.terminated.as_ref())
}

fn running_since(status: &ContainerStatus) -> Option<Timestamp> {
    Some(status.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)
}

fn is_hopeless(waiting: &ContainerStateWaiting) -> bool {
    let message = waiting.message.as_deref().unwrap_or_default();
    HOPELESS.contains(&waiting.reason.as_deref().unwrap_or_default())
        && !PASSING.iter().any(|words| message.contains(words))
}

/// What a set-up said that has failed for good, or twice.
fn failed_setup(pod: &Pod) -> Option<String> {
    let setups = pod.statuses().filter(|status| status.name.ends_with(setup::SUFFIX));
    let mut ends = setups.filter(|status| status.restart_count > 0 || !pod.is_live()).filter_map(last_end);
    let failure = ends.find(|end| end.exit_code != 0)?;
    let said = failure.message.as_deref().or(failure.reason.as_deref()).unwrap_or_default().trim();
    Some(format!("its files and volumes could not be set up: {said}"))
}

/// What the pod's set-ups have said of the files that they moved aside, each line after its container's name.
pub(crate) fn setup_remarks(pod: &Pod) -> Vec<String> {
    let remarks = |status: &ContainerStatus| {
        let name = status.name.strip_suffix(setup::SUFFIX)?;
        let said = ended(status).filter(|end| end.exit_code == 0)?.message.as_ref()?;
        Some(Vec::from_iter(said.lines().map(|line| format!("{name}: {line}"))))
    };
    pod.statuses().filter_map(remarks).flatten().collect()
}

/// The `reason` and `message` of a state.
pub(super) fn words(reason: &Option<String>, message: &Option<String>) -> Option<String> {
    let parts = [reason, message].into_iter().flatten().map(|part| part.trim()).filter(|part| !part.is_empty());
    Some(Vec::from_iter(parts).join(": ")).filter(|all| !all.is_empty())
}

impl Observed<'_> {
    /// `None` if the pod has no container for this service.
    pub(super) fn instance(&self, pod: &Pod, identity: &Identity) -> Option<Instance> {
        let name = dns_label(&identity.service);
        pod.containers().find(|container| container.name == name)?;
        let unknown = ContainerStatus::default();
        let status = pod.statuses().find(|status| status.name == name).unwrap_or(&unknown);
        let last_end = last_end(status);

        // A StatefulSet gives a pod's successor the same name.
        let id = match self.kind() {
            Kind::StatefulSet => format!("{}@{}", pod.name(), pod.uid().get(..8).unwrap_or_default()),
            _ => pod.name().to_owned(),
        };
        let state = match ended(status) {
            _ if pod.is_deleted() && pod.is_live() => State::Stopping,
            _ if pod.is_deleted() && self.is_stopped() => State::Stopped,
            Some(end) if self.kind() == Kind::Job => State::after(end.exit_code),
            _ if !pod.is_live() => State::Failed,
            _ if running_since(status).is_some() => State::Running,
            _ if last_end.is_some() => State::Backoff,
            _ if pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none()) => State::Pending,
            _ => State::Starting,
        };
        let mut instance = Instance::new(id, state);
        instance.outdated = self.is_outdated(pod);
        instance.restarts = status.restart_count.unsigned_abs();
        instance.exit_code = last_end.map(|end| end.exit_code);
        instance.started = running_since(status).or_else(|| Some(last_end?.started_at.as_ref()?.0));
        instance.ports = self.published(pod);
        let telling = last_end.filter(|end| !matches!(end.reason.as_deref(), Some("Completed" | "Error")));
        instance.reason = (telling.and_then(|end| words(&end.reason, &end.message)))
            .or_else(|| failed_setup(pod))
            .or_else(|| last_end.and_then(|end| self.failed_hook(pod, &name, end)))
            .or_else(|| pod.status.as_ref().and_then(|status| words(&status.reason, &status.message)))
            .or_else(|| backs_off(status).then(|| "CrashLoopBackOff".to_owned()));
        if state == State::Stopping || state.has_ended() {
            return Some(instance);
        }

        let (health, complaint) = self.health(pod, &name);
        instance.health = health;
        instance.reason = instance.reason.or(complaint);
        if is_on_lost_node(pod) && state == State::Running {
            instance.state = State::Pending;
            instance.health = Health::None;
            instance.reason = Some("its node doesn't answer".to_owned());
            return Some(instance);
        }
        let obstacle = match pod.statuses().filter_map(waiting).find(|waiting| is_hopeless(waiting)) {
            Some(waiting) => words(&waiting.reason, &waiting.message).map(|reason| self.with_pull_error(pod, reason)),
            None if state <= State::Starting => {
                failed_setup(pod).map(|reason| (reason, true)).or_else(|| self.obstacle(pod))
            }
            None => None,
        };
        if let Some((reason, is_final)) = obstacle {
            instance.stuck = is_final && !self.workload.is_stale() && !instance.outdated;
            instance.reason = Some(reason);
        }
        Some(instance)
    }

    /// The kubelet kills a container whose hook fails, and says so only in an event.
    fn failed_hook(&self, pod: &Pod, container: &str, end: &ContainerStateTerminated) -> Option<String> {
        let said = self.evidence.events(pod.uid(), "FailedPostStartHook").find(|said| said.is_about(container))?;
        (said.at >= end.started_at.as_ref()?.0).then(|| "its `post_start` failed".to_owned())
    }

    /// Older kubelets say only that they back off, and why in an event. It also tells whether waiting is in vain.
    fn with_pull_error(&self, pod: &Pod, reason: String) -> (String, bool) {
        let mut failures = self.evidence.events(pod.uid(), "Failed").map(|said| said.message.as_str());
        match failures.find(|message| message.starts_with("Failed to pull")) {
            Some(cause) if !reason.contains("ErrImagePull") => {
                (format!("{reason}: {cause}"), !PASSING.iter().any(|words| cause.contains(words)))
            }
            _ => (reason, true),
        }
    }

    /// The worst verdict of the service's checks, and what a failing one said.
    fn health(&self, pod: &Pod, main: &str) -> (Health, Option<String>) {
        let patience: Map<i64> = serde_json::from_str(pod.annotation(PATIENCE)).unwrap_or_default();
        let holders = holder_name(main, 0);
        let is_own = |name: &str| name == main || name.starts_with(holders.trim_end_matches('0'));
        let probed =
            pod.containers().filter(|container| is_own(&container.name) && container.readiness_probe.is_some());
        let verdicts = probed.map(|it| self.verdict_on(pod, &it.name, patience.get(&it.name).copied().unwrap_or(300)));
        let rank =
            |health: &Health| [Health::Healthy, Health::Starting, Health::Unhealthy].iter().position(|it| it == health);
        verdicts.max_by_key(|(health, _)| rank(health)).unwrap_or((Health::None, None))
    }

    /// Kubernetes says only "not ready", both before a check has had its time and after.
    fn verdict_on(&self, pod: &Pod, container: &str, patience: i64) -> (Health, Option<String>) {
        let Some(status) = pod.statuses().find(|status| status.name == container) else {
            return (Health::Starting, None);
        };
        if status.ready {
            return (Health::Healthy, None);
        }
        let failure = self.evidence.events(pod.uid(), "Unhealthy").find(|said| said.is_about(container));
        let complaint = failure.map(|said| said.message.trim().trim_end_matches(':').to_owned());
        let Some(started) = running_since(status) else { return (Health::Starting, complaint) };
        let age = |at: Timestamp| at.duration_since(started).as_secs();
        let has_passed = status.started == Some(true);
        // A failure of the startup probe says nothing once that has passed.
        let failure = failure.filter(|said| !has_passed || !said.message.starts_with("Startup"));
        let turned = pod.condition("Ready").and_then(|ready| ready.last_transition_time.as_ref());
        let was_ready = has_passed && turned.is_some_and(|at| age(at.0) > 1);
        let is_late = failure.is_some_and(|said| age(said.at) > patience) || age(self.evidence.now) > patience + LAG;
        (if was_ready || is_late { Health::Unhealthy } else { Health::Starting }, complaint)
    }
}

/// The cluster marks the pods of a silent node as not ready, and leaves what the node last said of their containers.
fn is_on_lost_node(pod: &Pod) -> bool {
    let has_gates = pod.spec.as_ref().is_some_and(|spec| spec.readiness_gates.is_some());
    pod.holds("ContainersReady") && !pod.holds("Ready") && !has_gates
}

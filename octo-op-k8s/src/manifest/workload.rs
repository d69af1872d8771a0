//! The Deployment, StatefulSet, DaemonSet, Job or CronJob of a unit, and its autoscaler.

use std::time::Duration;

use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, Deployment, DeploymentSpec, DeploymentStrategy,
    RollingUpdateDaemonSet, RollingUpdateDeployment, StatefulSet, StatefulSetSpec,
};
use k8s_openapi::api::autoscaling::v2::{
    CrossVersionObjectReference, HorizontalPodAutoscaler, HorizontalPodAutoscalerSpec, MetricSpec, MetricTarget,
    ResourceMetricSource,
};
use k8s_openapi::api::batch::v1::{
    Job, JobSpec, PodFailurePolicy, PodFailurePolicyOnPodConditionsPattern, PodFailurePolicyRule,
};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use octo_core::deferred::{self, Value as Late};
use octo_core::model::{DeployMode, Map, Restart, Service, UpdateOrder, Volume, WorkloadKind};
use octo_core::operator::{Role, UnitSpec};
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::{
    Count, Manifest, Translation, anonymous, claims, identities, members, network, schedule, seconds, security, setup,
};
use crate::api::{Kind, Marks};
use crate::fields::{any_of, required};
use crate::json::{merge, text};
use crate::names::{ANONYMOUS_PATHS, UNITS, add_users_marks, annotate};
use crate::workload::Workload;

/// How long a new pod without a check must stay up before an old one goes.
const UNCHECKED_MONITOR: Duration = Duration::from_secs(2);
/// How often a rendered step or job is tried again. Without waves it starts before what it needs.
const RENDERED_RETRIES: u32 = 6;

/// The kind of a unit's workload.
pub(crate) fn kind_of(unit: &UnitSpec) -> Kind {
    kind_if_numbered(unit, false)
}

/// The same, if it has further volumes for each replica. Those are no reason to restart what may end.
pub(super) fn kind_if_numbered(unit: &UnitSpec, has_own_volumes: bool) -> Kind {
    match unit.identity.role {
        Role::Schedule => Kind::CronJob,
        role if role.ends() => Kind::Job,
        _ => {
            let numbered = members(unit).any(|member| {
                let mut files = member.files.iter().filter_map(|file| std::str::from_utf8(&file.content).ok());
                needs_numbers(&member.service, &member.volumes) || files.any(names_replica)
            });
            let is_free = unit.service.octocompose.kubernetes.kind.is_none();
            match chosen(&unit.service, numbered) {
                Kind::Deployment if has_own_volumes && is_free => Kind::StatefulSet,
                kind => kind,
            }
        }
    }
}

/// The kind of workload of a service that isn't a job, whose rendered files are `files`.
pub(crate) fn kind_for<'a>(service: &Service, volumes: &Map<Volume>, mut files: impl Iterator<Item = &'a str>) -> Kind {
    chosen(service, needs_numbers(service, volumes) || files.any(names_replica))
}

fn chosen(service: &Service, numbered: bool) -> Kind {
    let options = &service.octocompose.kubernetes;
    match options.kind {
        Some(WorkloadKind::StatefulSet) => Kind::StatefulSet,
        Some(WorkloadKind::DaemonSet) => Kind::DaemonSet,
        Some(_) => Kind::Deployment,
        None if service.deploy.mode == Some(DeployMode::Global) => Kind::DaemonSet,
        None if numbered => Kind::StatefulSet,
        // Only a Job leaves a pod alone that has ended.
        None if service.may_end() && options.autoscale.is_none() => Kind::Job,
        None => Kind::Deployment,
    }
}

fn needs_numbers(service: &Service, volumes: &Map<Volume>) -> bool {
    let mut mounted = service.volumes.iter().filter_map(|mount| volumes.get(mount.named_volume()?));
    mounted.any(|volume| volume.octocompose.per_replica)
        || service.argv().iter().any(|word| names_replica(word))
        || service.variables().any(|(_, value)| names_replica(value))
}

pub(super) fn names_replica(text: &str) -> bool {
    deferred::values(text).contains(&Late::Replica)
}

fn count(number: u32) -> i32 {
    number.min(i32::MAX as u32) as i32
}

impl Translation<'_> {
    pub(super) fn workload(&mut self) -> Result<Workload> {
        let scope = self.scope;
        let unit = self.unit;
        let template = self.pod()?;
        let selector = network::selecting(scope.pod_selector(&unit.identity));
        let name = scope.name(&unit.identity.name);
        let mut metadata = scope.meta(&name, Some(&unit.identity));
        annotate(&mut metadata, UNITS, json!(identities(unit)).to_string());
        let paths = anonymous::paths(unit);
        // Also an empty one tells that its image was read.
        if !paths.is_empty() || unit.prepared.config.is_some() {
            annotate(&mut metadata, ANONYMOUS_PATHS, json!(paths).to_string());
        }
        add_users_marks(&mut metadata, &unit.service.deploy.labels, &Map::new());
        let min_ready_seconds = self.min_ready();
        Ok(match self.kind {
            Kind::Deployment => {
                let spec = DeploymentSpec {
                    replicas: self.replicas(),
                    selector,
                    template,
                    strategy: Some(self.strategy()),
                    min_ready_seconds,
                    progress_deadline_seconds: min_ready_seconds.map(|seconds| seconds + 600),
                    revision_history_limit: Some(1),
                    paused: None,
                };
                Workload::Deployment(Deployment { metadata, spec: required(spec), status: None }.into())
            }
            Kind::StatefulSet => {
                let spec = StatefulSetSpec {
                    replicas: self.replicas(),
                    selector,
                    template,
                    service_name: Some(network::pods_service(&scope.service_name(&unit.identity.name))),
                    // Replicas that need each other to become ready can't start one by one.
                    pod_management_policy: Some("Parallel".to_owned()),
                    min_ready_seconds,
                    volume_claim_templates: any_of(
                        self.inputs.claim_templates.clone().unwrap_or_else(|| claims::templates(scope, unit)),
                    ),
                    ..StatefulSetSpec::default()
                };
                Workload::StatefulSet(StatefulSet { metadata, spec: required(spec), status: None }.into())
            }
            Kind::DaemonSet => {
                let update_strategy = Some(self.daemon_strategy());
                let spec =
                    DaemonSetSpec { selector, template, update_strategy, min_ready_seconds, ..Default::default() };
                Workload::DaemonSet(DaemonSet { metadata, spec: required(spec), status: None }.into())
            }
            Kind::CronJob => Workload::CronJob(schedule::cron_job(metadata, unit, self.job(template)).into()),
            _ => Workload::Job(Job { metadata, spec: Some(self.job(template)), status: None }.into()),
        })
    }

    /// The workload as it is sent: with the service's `patch` over it, which can't move it or take its marks.
    pub(super) fn patched(&self, workload: &Workload) -> Result<Manifest> {
        let unit = self.unit;
        let mut manifest = Manifest { kind: workload.kind(), meta: workload.marks().clone(), json: json!(workload) };
        let Some(patch) = &unit.service.octocompose.kubernetes.patch else { return Ok(manifest) };
        if !patch.is_object() {
            return Err(Error::config("`octocompose.kubernetes.patch` must be a mapping"));
        }
        let around_template = |template: &Value| match self.kind {
            Kind::CronJob => json!({"spec": {"jobTemplate": {"spec": {"template": template}}}}),
            _ => json!({"spec": {"template": template}}),
        };
        let head = ["apiVersion", "kind"].map(|field| (field, manifest.json[field].clone()));
        let mut marks = self.scope.meta(workload.name(), Some(&unit.identity));
        annotate(&mut marks, UNITS, workload.annotation(UNITS));
        let pod_marks = json!({"labels": self.scope.pod_selector(&unit.identity), "annotations": marks.annotations});
        // The rest of the patch is for the service's own kind of workload.
        match patch.pointer("/spec/template") {
            _ if unit.identity.role.is_member() => merge(&mut manifest.json, patch),
            Some(template) => merge(&mut manifest.json, &around_template(template)),
            None => {}
        }
        merge(&mut manifest.json, &Value::from_iter(head));
        merge(&mut manifest.json, &json!({"metadata": marks}));
        merge(&mut manifest.json, &around_template(&json!({"metadata": pod_marks, "spec": {}})));
        if self.inputs.is_restricted || security::is_hardened(unit) {
            let pod =
                if self.kind == Kind::CronJob { "/spec/jobTemplate/spec/template/spec" } else { "/spec/template/spec" };
            manifest.json.pointer_mut(pod).into_iter().for_each(confine_setups);
        }
        Ok(manifest)
    }

    fn replicas(&self) -> Option<i32> {
        let least = self.unit.service.octocompose.kubernetes.autoscale.as_ref().map(|bounds| bounds.min.unwrap_or(1));
        match self.inputs.count {
            Count::Own => Some(count(least.unwrap_or(self.unit.replicas))),
            Count::Kept(kept) => Some(count(kept)),
            Count::Unsaid => None,
        }
    }

    pub(super) fn autoscaler(&self) -> Option<Manifest> {
        let unit = self.unit;
        let is_scalable = matches!(self.kind, Kind::Deployment | Kind::StatefulSet);
        let bounds = unit.service.octocompose.kubernetes.autoscale.as_ref().filter(|_| is_scalable)?;
        let name = self.scope.name(&unit.identity.name);
        let target = MetricTarget {
            type_: "Utilization".to_owned(),
            average_utilization: Some(count(bounds.cpu.unwrap_or(80))),
            ..MetricTarget::default()
        };
        let resource = Some(ResourceMetricSource { name: "cpu".to_owned(), target });
        let spec = HorizontalPodAutoscalerSpec {
            scale_target_ref: CrossVersionObjectReference {
                api_version: Some(self.kind.resource().api_version),
                kind: self.kind.to_string(),
                name: name.clone(),
            },
            min_replicas: Some(count(bounds.min.unwrap_or(1))),
            max_replicas: count(bounds.max?),
            metrics: Some(vec![MetricSpec { type_: "Resource".to_owned(), resource, ..MetricSpec::default() }]),
            behavior: None,
        };
        let metadata = self.scope.meta(&name, Some(&unit.identity));
        Some(Manifest::of(&HorizontalPodAutoscaler { metadata, spec: required(spec), status: None }))
    }

    fn job(&self, template: PodTemplateSpec) -> JobSpec {
        let unit = self.unit;
        let role = unit.identity.role;
        let retries = match unit.service.restart_policy() {
            Restart::OnFailure(limit) => limit.unwrap_or(u32::MAX),
            _ if self.inputs.is_rendered && matches!(role, Role::Job | Role::Step) => RENDERED_RETRIES,
            _ => 0,
        };
        let several = Some(count(unit.replicas)).filter(|count| *count != 1 && role.is_member());
        // One replica of a service that fails doesn't end the others.
        let is_each_alone = several.is_some() && role == Role::Service;
        // A pod that a drain or a lost node has ended is no failure of the job. A user's `run` has lost its input then.
        let disrupted = PodFailurePolicyOnPodConditionsPattern {
            type_: "DisruptionTarget".to_owned(),
            status: required("True".to_owned()),
        };
        let ignore = PodFailurePolicyRule {
            action: "Ignore".to_owned(),
            on_pod_conditions: Some(vec![disrupted]),
            on_exit_codes: None,
        };
        JobSpec {
            template,
            backoff_limit: (!is_each_alone).then(|| count(retries)),
            backoff_limit_per_index: is_each_alone.then(|| count(retries)),
            completions: several,
            parallelism: several,
            completion_mode: several.map(|_| "Indexed".to_owned()),
            pod_failure_policy: (role != Role::Run).then(|| PodFailurePolicy { rules: vec![ignore] }),
            active_deadline_seconds: unit.timeout.map(|span| seconds(span.0).into()),
            ..JobSpec::default()
        }
    }

    /// Whether an old and a new pod can't run side by side.
    pub(super) fn is_exclusive(&self) -> bool {
        self.unit.service.network_mode.as_deref() == Some("host") || claims::has_single_writer(self.unit)
    }

    /// How many further pods an update may start, and how many it may lack.
    fn leeway(&self, stops_first: bool) -> (Option<IntOrString>, Option<IntOrString>) {
        let batch = Some(match self.unit.service.update_config().parallelism.unwrap_or(1) {
            0 => IntOrString::String("100%".to_owned()),
            number => IntOrString::Int(count(number)),
        });
        let none = Some(IntOrString::Int(0));
        if stops_first { (none, batch) } else { (batch, none) }
    }

    fn strategy(&self) -> DeploymentStrategy {
        let update = self.unit.service.update_config();
        let stops_first = update.order == Some(UpdateOrder::StopFirst);
        let all_at_once = update.parallelism == Some(0) || update.parallelism.unwrap_or(1) >= self.unit.replicas;
        if self.is_exclusive() || (stops_first && all_at_once) {
            return DeploymentStrategy { type_: Some("Recreate".to_owned()), rolling_update: None };
        }
        let (max_surge, max_unavailable) = self.leeway(stops_first);
        let rolling_update = Some(RollingUpdateDeployment { max_surge, max_unavailable });
        DeploymentStrategy { type_: Some("RollingUpdate".to_owned()), rolling_update }
    }

    fn daemon_strategy(&self) -> DaemonSetUpdateStrategy {
        let starts_first = self.unit.service.update_config().order == Some(UpdateOrder::StartFirst);
        let (max_surge, max_unavailable) = self.leeway(self.is_exclusive() || !starts_first);
        let rolling_update = Some(RollingUpdateDaemonSet { max_surge, max_unavailable });
        DaemonSetUpdateStrategy { type_: Some("RollingUpdate".to_owned()), rolling_update }
    }

    fn min_ready(&self) -> Option<i32> {
        let update = self.unit.service.update_config();
        let usual = if self.patience.is_empty() { UNCHECKED_MONITOR } else { Duration::ZERO };
        let wait = update.monitor.map_or(usual, |span| span.0) + update.delay.unwrap_or_default().0;
        (!wait.is_zero()).then(|| seconds(wait))
    }
}

/// Gives each set-up of a patched pod the security context that the patch has left its service with.
fn confine_setups(pod: &mut Value) {
    let containers = pod["containers"].as_array().cloned().unwrap_or_default();
    for init in pod.get_mut("initContainers").and_then(Value::as_array_mut).into_iter().flatten() {
        let main = text(&init["name"]).strip_suffix(setup::SUFFIX).map(str::to_owned);
        let own = containers.iter().find(|container| main.as_deref() == container["name"].as_str());
        if let Some(context) = own.and_then(|container| container.get("securityContext")) {
            init["securityContext"] = context.clone();
        }
    }
}

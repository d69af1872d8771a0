//! The Deployment, StatefulSet, DaemonSet, Job or CronJob of a unit.

use std::time::Duration;

use octo_core::deferred::{self, Value as Late};
use octo_core::model::{DeployMode, Map, Restart, Service, UpdateOrder, Volume, WorkloadKind};
use octo_core::operator::{Role, UnitSpec};
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::{Translation, identities, members, network, pod, seconds, storage};
use crate::api::Kind;
use crate::json::{merge, tidy};
use crate::names::{SHORT_NAME, UNITS, fit};

/// How long a new pod without a check must stay up before an old one goes.
const UNCHECKED_MONITOR: Duration = Duration::from_secs(2);

/// The kind of a unit's workload.
pub(crate) fn kind_of(unit: &UnitSpec) -> Kind {
    match unit.identity.role {
        Role::Schedule => Kind::CronJob,
        role if role.ends() => Kind::Job,
        _ => {
            let numbered = members(unit).any(|member| {
                let mut files = member.files.iter().filter_map(|file| std::str::from_utf8(&file.content).ok());
                needs_numbers(&member.service, &member.volumes) || files.any(names_replica)
            });
            chosen(&unit.service, numbered)
        }
    }
}

/// The kind of workload of a service that isn't a job, whose rendered files are `files`.
pub(crate) fn kind_for<'a>(service: &Service, volumes: &Map<Volume>, mut files: impl Iterator<Item = &'a str>) -> Kind {
    chosen(service, needs_numbers(service, volumes) || files.any(names_replica))
}

fn chosen(service: &Service, numbered: bool) -> Kind {
    match service.octocompose.kubernetes.kind {
        Some(WorkloadKind::StatefulSet) => Kind::StatefulSet,
        Some(WorkloadKind::DaemonSet) => Kind::DaemonSet,
        Some(_) => Kind::Deployment,
        None if service.deploy.mode == Some(DeployMode::Global) => Kind::DaemonSet,
        None if numbered => Kind::StatefulSet,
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

impl Translation<'_> {
    pub(super) fn workload(&mut self) -> Result<Value> {
        let (scope, unit, kind) = (self.scope, self.unit, self.kind);
        let mut template = tidy(self.pod()?);
        let selector = json!({"matchLabels": scope.pod_selector(&unit.identity)});
        let mut name = scope.name(&unit.identity.name);
        let spec = match kind {
            Kind::Deployment => json!({
                "replicas": unit.replicas,
                "selector": selector,
                "strategy": self.strategy(),
                "minReadySeconds": self.min_ready(),
                "progressDeadlineSeconds": self.min_ready().map(|seconds| seconds + 600),
                "revisionHistoryLimit": 1,
            }),
            Kind::StatefulSet => json!({
                "replicas": unit.replicas,
                "selector": selector,
                "serviceName": network::pods_service(&name),
                // Replicas that need each other to become ready can't start one by one.
                "podManagementPolicy": "Parallel",
                "minReadySeconds": self.min_ready(),
                "volumeClaimTemplates": storage::claim_templates(scope, unit),
            }),
            Kind::DaemonSet => {
                json!({"selector": selector, "updateStrategy": self.daemon_strategy(), "minReadySeconds": self.min_ready()})
            }
            _ => self.job(),
        };

        let (labels, annotations) = pod::labels_and_annotations(&unit.service.deploy.labels);
        let mut body = tidy(json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}));
        let marks = json!({"annotations": {UNITS: serde_json::to_string(&identities(unit)).map_err(Error::failed)?}});
        let pod_marks = json!({"metadata": marks, "spec": {}});
        merge(&mut template, &pod_marks);
        body["spec"]["template"] = template;
        if let Some(patch) = &unit.service.octocompose.kubernetes.patch {
            if !patch.is_object() {
                return Err(Error::config("`octocompose.kubernetes.patch` must be a mapping"));
            }
            // The rest of the patch is for the service's own kind of workload.
            match patch.pointer("/spec/template") {
                _ if unit.identity.role.is_member() => merge(&mut body, patch),
                Some(template) => merge(&mut body["spec"]["template"], template),
                None => {}
            }
        }
        let labels = json!({"metadata": {"labels": scope.pod_selector(&unit.identity)}});
        for pod_marks in [pod_marks, labels] {
            merge(&mut body, &json!({"metadata": marks, "spec": {"template": pod_marks}}));
        }
        if kind == Kind::CronJob {
            name = fit(&name, SHORT_NAME);
            body["spec"] = json!({
                "schedule": unit.schedule,
                "timeZone": "Etc/UTC",
                "concurrencyPolicy": "Forbid",
                "jobTemplate": {"spec": body["spec"]},
            });
        }
        Ok(scope.object(kind, &name, Some(&unit.identity), body))
    }

    fn job(&self) -> Value {
        let retries = match self.unit.service.restart_policy() {
            Restart::OnFailure(limit) => limit.unwrap_or(u32::MAX).min(i32::MAX as u32),
            _ => 0,
        };
        let count = Some(self.unit.replicas).filter(|count| *count != 1 && self.unit.identity.role == Role::Job);
        json!({
            "backoffLimit": retries,
            "completions": count,
            "parallelism": count,
            "completionMode": count.map(|_| "Indexed"),
        })
    }

    /// Whether an old and a new pod can't run side by side.
    pub(super) fn is_exclusive(&self) -> bool {
        self.unit.service.network_mode.as_deref() == Some("host") || storage::has_single_writer(self.unit)
    }

    /// How many pods are replaced at once.
    fn batch(&self) -> Value {
        match self.unit.service.update_config().parallelism.unwrap_or(1) {
            0 => "100%".into(),
            count => count.into(),
        }
    }

    fn strategy(&self) -> Value {
        let update = self.unit.service.update_config();
        let stops_first = update.order == Some(UpdateOrder::StopFirst);
        let all_at_once = update.parallelism == Some(0) || update.parallelism.unwrap_or(1) >= self.unit.replicas;
        if self.is_exclusive() || (stops_first && all_at_once) {
            return json!({"type": "Recreate"});
        }
        self.rolling(stops_first)
    }

    fn daemon_strategy(&self) -> Value {
        self.rolling(self.is_exclusive() || self.unit.service.update_config().order != Some(UpdateOrder::StartFirst))
    }

    fn rolling(&self, stops_first: bool) -> Value {
        let (surge, unavailable) = if stops_first { (0.into(), self.batch()) } else { (self.batch(), 0.into()) };
        json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}})
    }

    fn min_ready(&self) -> Option<u64> {
        let update = self.unit.service.update_config();
        let usual = if self.patience.is_empty() { UNCHECKED_MONITOR } else { Duration::ZERO };
        let wait = update.monitor.map_or(usual, |span| span.0) + update.delay.unwrap_or_default().0;
        (!wait.is_zero()).then(|| seconds(wait))
    }
}

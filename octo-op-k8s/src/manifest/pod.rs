//! The pod template of a unit.

use std::net::IpAddr;

use octo_core::Result;
use octo_core::model::{Map, Service};
use octo_core::operator::Role;
use octo_core::text::dns_label;
use serde_json::{Value, json};

use super::{Translation, members, network, seconds, security, storage};
use crate::api::Kind;
use crate::json::merge;
use crate::names::{PATIENCE, ROLE, is_label_key, is_label_value};

/// For how many seconds a pod that is being replaced goes on serving, while the nodes learn to avoid it.
pub(super) const DRAIN: u64 = 5;

/// A user's labels: as labels where Kubernetes takes their values, otherwise as annotations.
pub(super) fn labels_and_annotations(labels: &Map<String>) -> (Map<String>, Map<String>) {
    labels.clone().into_iter().filter(|(key, _)| is_label_key(key)).partition(|(_, value)| is_label_value(value))
}

impl Translation<'_> {
    pub(super) fn pod(&mut self) -> Result<Value> {
        let (scope, unit) = (self.scope, self.unit);
        let (service, options) = (&unit.service, &unit.service.octocompose.kubernetes);
        let ends = matches!(self.kind, Kind::Job | Kind::CronJob);
        let (mut containers, mut helpers) = (vec![], vec![]);
        for member in members(unit) {
            let mut own = self.containers(member)?;
            if ends && !containers.is_empty() {
                // Only this kind of sidecar lets a job end.
                own.iter_mut().for_each(|container| container["restartPolicy"] = "Always".into());
                helpers.extend(own);
            } else {
                containers.extend(own);
            }
        }

        let (labels, mut annotations) = labels_and_annotations(&service.labels);
        annotations.extend(service.annotations.clone().into_iter().filter(|(key, _)| is_label_key(key)));
        if !self.patience.is_empty() {
            annotations.insert(PATIENCE.into(), json!(self.patience).to_string());
        }
        let mut labels = json!(labels);
        let (volume_labels, affinity) = storage::affinity(scope, unit);
        for ours in [scope.labels(Some(&unit.identity)), network::labels(unit), volume_labels] {
            merge(&mut labels, &ours);
        }
        labels[ROLE] = unit.identity.role.as_str().into();

        let on_host = |mode: &Option<String>| (mode.as_deref() == Some("host")).then_some(true);
        let host_network = on_host(&service.network_mode);
        let grace = members(unit).map(|member| seconds(member.service.grace_period())).max().unwrap_or_default();
        let pull_secrets = members(unit).flat_map(|member| &member.service.octocompose.kubernetes.pull_secrets);
        let pull_secrets: std::collections::BTreeSet<_> = pull_secrets.collect();
        let (hostname, subdomain) = self.host_name();
        let spec = json!({
            "containers": containers,
            "initContainers": helpers,
            "volumes": self.volumes.values().collect::<Vec<_>>(),
            "restartPolicy": ends.then_some("Never"),
            "terminationGracePeriodSeconds": grace + if self.drains() { DRAIN } else { 0 },
            // Otherwise a service called `redis` gives every pod a REDIS_PORT.
            "enableServiceLinks": false,
            "serviceAccountName": options.service_account,
            "automountServiceAccountToken": options.service_account.is_none().then_some(false),
            "imagePullSecrets": pull_secrets.iter().map(|name| json!({"name": name})).collect::<Vec<_>>(),
            "securityContext": security::of_pod(unit)?,
            "runtimeClassName": service.runtime.as_ref().filter(|runtime| *runtime != "runc"),
            "nodeSelector": {"kubernetes.io/arch": service.platform.as_ref().and_then(|both| both.split('/').nth(1))},
            "affinity": affinity,
            "hostname": hostname,
            "subdomain": subdomain,
            "hostAliases": self.host_aliases(),
            "dnsConfig": self.dns(),
            "dnsPolicy": host_network.map(|_| "ClusterFirstWithHostNet"),
            "hostNetwork": host_network,
            "hostIPC": on_host(&service.ipc),
            "hostPID": on_host(&service.pid),
            "shareProcessNamespace": self.shares_processes().then_some(true),
        });
        Ok(json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}))
    }

    /// Whether a pod is sent requests through a Service while others take over from it.
    pub(super) fn drains(&self) -> bool {
        let has_ports = members(self.unit).any(|member| !member.service.container_ports().is_empty());
        self.unit.identity.role == Role::Service && has_ports && !self.is_exclusive()
    }

    /// The pod's first process then does what `init: true` asks for. A stop signal needs the service to be that one.
    pub(super) fn shares_processes(&self) -> bool {
        let any = |test: fn(&Service) -> bool| members(self.unit).any(|member| test(&member.service));
        let joins = any(|service| service.pid.as_ref().is_some_and(|mode| mode.starts_with("service:")));
        let wants_init = any(|service| service.init == Some(true)) && !any(|service| service.stop_signal.is_some());
        (joins || wants_init) && self.unit.service.pid.as_deref() != Some("host")
    }

    fn host_name(&self) -> (Option<String>, Option<String>) {
        match self.scope.subdomain() {
            _ if self.kind == Kind::StatefulSet => (None, None),
            Some(subdomain) if self.unit.identity.role == Role::Service => {
                (Some(dns_label(&self.unit.identity.service)), Some(subdomain))
            }
            _ => (self.unit.service.hostname.as_deref().map(dns_label), None),
        }
    }

    fn host_aliases(&self) -> Vec<Value> {
        let mut hosts = Map::<Vec<String>>::new();
        for (host, address) in self.unit.service.extra_hosts.iter().filter_map(|entry| entry.split_once('=')) {
            if let Ok(address) = address.trim_matches(['[', ']']).parse::<IpAddr>() {
                hosts.entry(address.to_string()).or_default().push(host.to_lowercase());
            }
        }
        let own = hosts.into_iter().map(|(ip, names)| json!({"ip": ip, "hostnames": names}));
        own.chain(self.inputs.hosts.iter().cloned()).collect()
    }

    fn dns(&self) -> Value {
        let service = &self.unit.service;
        let own = self.scope.subdomain().map(|name| format!("{name}.{}.svc.cluster.local", self.scope.namespace));
        let searches = own.iter().chain(&service.dns_search).filter(|domain| *domain != ".");
        let options = service.dns_opt.iter().map(|option| match option.split_once(':') {
            Some((name, value)) => json!({"name": name, "value": value}),
            None => json!({"name": option}),
        });
        json!({"searches": searches.collect::<Vec<_>>(), "options": options.collect::<Vec<_>>()})
    }
}

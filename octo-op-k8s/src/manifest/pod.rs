//! The pod template of a unit.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{
    Container, LocalObjectReference, PodDNSConfig, PodDNSConfigOption, PodSpec, PodTemplateSpec,
};
use kube::api::ObjectMeta;
use octo_core::Result;
use octo_core::model::{Service, architecture};
use octo_core::operator::{Role, UnitSpec};
use serde_json::json;

use super::{Translation, claims, identities, members, network, seconds, security};
use crate::api::Kind;
use crate::fields::{any_of, unless_empty};
use crate::names::{LAYS, PATIENCE, ROLE, Scope, UNITS, add_users_marks, annotate};

/// For how many seconds a pod that is being replaced goes on serving, while the nodes learn to avoid it.
pub(super) const DRAIN: i64 = 5;

/// The marks that every pod of `unit` has.
pub(super) fn marks(scope: &Scope, unit: &UnitSpec) -> ObjectMeta {
    let mut labels = scope.labels(Some(&unit.identity));
    labels.insert(ROLE.to_owned(), unit.identity.role.to_string());
    let mut metadata = ObjectMeta { labels: Some(labels), ..ObjectMeta::default() };
    annotate(&mut metadata, UNITS, json!(identities(unit)).to_string());
    metadata
}

pub(super) fn pull_secrets(unit: &UnitSpec) -> Option<Vec<LocalObjectReference>> {
    let names =
        BTreeSet::from_iter(members(unit).flat_map(|member| &member.service.octocompose.kubernetes.pull_secrets));
    any_of(names.into_iter().map(|name| LocalObjectReference { name: name.clone() }))
}

/// Only this kind of sidecar lets a job end. A startup probe would hold the job's own container back.
fn as_helper(container: Container) -> Container {
    Container { restart_policy: Some("Always".to_owned()), startup_probe: None, ..container }
}

impl Translation<'_> {
    pub(super) fn pod(&mut self) -> Result<PodTemplateSpec> {
        let scope = self.scope;
        let unit = self.unit;
        let service = &unit.service;
        let options = &service.octocompose.kubernetes;
        let ends = matches!(self.kind, Kind::Job | Kind::CronJob);
        let mut setups = vec![];
        let mut containers = vec![];
        let mut lays = vec![];
        for member in members(unit) {
            let own = self.containers(member)?;
            setups.extend(own.setup);
            containers.extend([own.main].into_iter().chain(own.holders));
            lays.extend(own.lays);
        }
        let helpers = if ends { containers.split_off(1) } else { vec![] };

        let mut metadata = marks(scope, unit);
        let (volume_labels, mut affinity) = claims::affinity(scope, unit, self.kind);
        if self.inputs.is_rendered && self.kind == Kind::StatefulSet && !claims::volumes(unit).is_empty() {
            affinity.get_or_insert_default().pod_anti_affinity = Some(claims::without_deployment(scope, unit));
        }
        metadata.labels.get_or_insert_default().extend(network::labels(unit).into_iter().chain(volume_labels));
        if !self.patience.is_empty() {
            annotate(&mut metadata, PATIENCE, json!(self.patience).to_string());
        }
        if !lays.is_empty() {
            annotate(&mut metadata, LAYS, lays.join(" "));
        }
        add_users_marks(&mut metadata, &service.labels, &service.annotations);

        let on_host = |mode: &Option<String>| (mode.as_deref() == Some("host")).then_some(true);
        let host_network = on_host(&service.network_mode);
        let grace = members(unit).map(|member| seconds(member.service.grace_period())).max().unwrap_or_default();
        let platform = members(unit).find_map(|it| it.service.platform.as_ref().or(it.prepared.platform.as_ref()));
        let arch = platform.and_then(|both| both.split('/').nth(1)).map(architecture);
        let (hostname, subdomain) = self.host_name();
        let spec = PodSpec {
            containers,
            init_containers: any_of(setups.into_iter().chain(helpers.into_iter().map(as_helper))),
            volumes: any_of(self.volumes.values().cloned()),
            restart_policy: ends.then(|| "Never".to_owned()),
            termination_grace_period_seconds: Some(i64::from(grace) + if self.drains() { DRAIN } else { 0 }),
            // Otherwise a service called `redis` gives every pod a REDIS_PORT.
            enable_service_links: Some(false),
            service_account_name: options.service_account.clone(),
            automount_service_account_token: options.service_account.is_none().then_some(false),
            image_pull_secrets: pull_secrets(unit),
            security_context: Some(security::of_pod(unit, self.needs_group)?),
            runtime_class_name: service.runtime.clone().filter(|runtime| runtime != "runc"),
            node_selector: any_of(arch.map(|arch| ("kubernetes.io/arch".to_owned(), arch.to_owned()))),
            affinity,
            hostname,
            subdomain,
            host_aliases: any_of(self.host_aliases()),
            dns_config: unless_empty(self.dns()),
            dns_policy: host_network.map(|_| "ClusterFirstWithHostNet".to_owned()),
            host_network,
            host_ipc: on_host(&service.ipc),
            host_pid: on_host(&service.pid),
            share_process_namespace: self.shares_processes().then_some(true),
            ..PodSpec::default()
        };
        Ok(PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) })
    }

    /// Whether a pod is sent requests through a Service while others take over from it.
    pub(super) fn drains(&self) -> bool {
        let has_ports = !network::all_ports(self.unit).is_empty();
        self.unit.identity.role == Role::Service && self.kind != Kind::Job && has_ports && !self.is_exclusive()
    }

    /// The pod's first process then does what `init: true` asks for. A stop signal needs the service to be that one.
    pub(super) fn shares_processes(&self) -> bool {
        let any = |test: fn(&Service) -> bool| members(self.unit).any(|member| test(&member.service));
        let joins = any(|service| service.pid.as_ref().is_some_and(|mode| mode.starts_with("service:")));
        let wants_init = any(|service| service.init == Some(true)) && !any(|service| service.stop_signal.is_some());
        (joins || wants_init) && self.unit.service.pid.as_deref() != Some("host")
    }

    fn dns(&self) -> PodDNSConfig {
        let service = &self.unit.service;
        let own = self.scope.subdomain().map(|name| format!("{name}.{}.svc.cluster.local", self.scope.namespace));
        let searches = own.iter().chain(&service.dns_search).filter(|domain| *domain != ".");
        let options = service.dns_opt.iter().map(|option| {
            let (name, value) =
                option.split_once(':').map_or((option.as_str(), None), |(name, value)| (name, Some(value)));
            PodDNSConfigOption { name: Some(name.to_owned()), value: value.map(str::to_owned) }
        });
        PodDNSConfig { searches: any_of(searches.cloned()), options: any_of(options), nameservers: None }
    }
}

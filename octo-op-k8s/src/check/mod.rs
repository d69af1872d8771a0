//! What Kubernetes can't run, or runs differently, told before anything is touched.

mod network;
mod storage;
mod workload;

use octo_core::Error;
use octo_core::model::{Service, Stack};
use octo_core::operator::{Finding, KeyLimit};

use crate::api::Kind;
use crate::manifest::kind_for;
use crate::names::Scope;

const PATCH_HINT: &str = "remove it, or set the pod's own field in `octocompose.kubernetes.patch`";

pub(crate) fn limits() -> Vec<KeyLimit> {
    let of_the_node = [
        "blkio_config",
        "cgroup",
        "cgroup_parent",
        "cpu_count",
        "cpu_percent",
        "cpu_rt_period",
        "cpu_rt_runtime",
        "cpu_shares",
        "cpuset",
        "deploy.resources.limits.pids",
        "dns",
        "domainname",
        "external_links",
        "isolation",
        "logging",
        "mac_address",
        "mem_swappiness",
        "memswap_limit",
        "oom_kill_disable",
        "oom_score_adj",
        "pids_limit",
        "storage_opt",
        "ulimits",
        "uts",
    ];
    let elsewhere = "move it under `octocompose.operators.docker-compose`";
    [
        KeyLimit::everywhere(),
        KeyLimit::ignored(&of_the_node, &format!("the cluster decides that; {elsewhere}")),
        KeyLimit::refused(&["volumes_from", "volume_driver"], "mount named volumes in each service that needs them"),
        KeyLimit::refused(
            &["devices", "device_cgroup_rules"],
            &format!("use a device plugin or a hostPath volume in `octocompose.kubernetes.patch`, and {elsewhere}"),
        ),
        KeyLimit::refused(&["credential_spec", "use_api_socket", "userns_mode"], PATCH_HINT),
    ]
    .concat()
}

pub(crate) fn findings(scope: &Scope, stack: &Stack, names: &[&str]) -> Vec<Finding> {
    let services = names.iter().filter_map(|name| Some((*name, stack.services.get(*name)?)));
    let services: Vec<_> = services.filter(|(_, service)| !service.octocompose.external).collect();
    let mut review = Review { scope, stack, findings: vec![] };
    review.names(&services);
    review.volumes(&services);
    review.secrets();
    for (name, service) in &services {
        review.workload(name, service);
        review.mounts(name, service);
        review.networking(name, service);
        review.confinement(name, service);
    }
    review.findings
}

struct Review<'a> {
    scope: &'a Scope,
    stack: &'a Stack,
    findings: Vec<Finding>,
}

/// The path of a service's key, which is written with dots.
fn path<'a>(name: &'a str, key: &'a str) -> Vec<&'a str> {
    ["services", name].into_iter().chain(key.split('.').filter(|part| !part.is_empty())).collect()
}

impl Review<'_> {
    fn secrets(&mut self) {
        for (key, secret) in &self.stack.secrets {
            if let Some(Err(error)) = secret.kubernetes.as_deref().map(crate::secrets::split) {
                let hint = error.hint().unwrap_or_default();
                self.findings.push(Finding::error(&["secrets", key, "kubernetes"], error.message(), hint));
            }
        }
    }

    fn refuse(&mut self, name: &str, key: &str, message: impl Into<String>, hint: impl Into<String>) {
        self.findings.push(Finding::error(&path(name, key), message, hint));
    }

    fn warn(&mut self, name: &str, key: &str, message: impl Into<String>, hint: impl Into<String>) {
        self.findings.push(Finding::warning(&path(name, key), message, hint));
    }

    fn failed(&mut self, name: &str, key: &str, error: &Error) {
        self.refuse(name, key, error.message(), error.hint().unwrap_or_default());
    }

    fn kind(&self, name: &str, service: &Service) -> Kind {
        let files = self.stack.rendered.get(name).into_iter().flat_map(|own| own.configs.values().chain(&own.values));
        match service.octocompose.job {
            Some(_) => Kind::Job,
            None => kind_for(service, &self.stack.volumes, files.map(String::as_str)),
        }
    }
}

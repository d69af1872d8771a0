//! What Kubernetes can't run, or runs differently, told before anything is touched.

use std::collections::BTreeMap;

use octo_core::Error;
use octo_core::model::{MountKind, OnUnhealthy, Service, ServiceType, Stack};
use octo_core::operator::{Finding, KeyLimit};
use octo_core::text::dns_label;

use crate::api::Kind;
use crate::manifest::hosts::after_mentions;
use crate::manifest::security::{self, SecurityOption};
use crate::manifest::{claims, kind_for, network};
use crate::names::{SHORT_NAME, Scope, is_label_key};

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

    fn names(&mut self, services: &[(&str, &Service)]) {
        let mut taken = BTreeMap::new();
        let own = services.iter().map(|(name, _)| (*name, "", dns_label(name)));
        let aliases =
            services.iter().filter(|(_, service)| service.octocompose.job.is_none()).flat_map(|(name, service)| {
                network::aliases(name, service).into_iter().map(|(key, alias)| (*name, key, alias.to_lowercase()))
            });
        let sets = services.iter().filter(|(name, service)| self.kind(name, service) == Kind::StatefulSet);
        let sets: Vec<_> = sets.map(|(name, _)| (*name, "", network::pods_service(&dns_label(name)))).collect();
        for (name, key, host) in own.chain(sets).chain(aliases) {
            if !network::fits_hosts_file(&host) {
                let message = format!("`{host}` can't be a host name on Kubernetes, so it won't resolve");
                self.warn(name, key, message, format!("reach the service as `{}`", dns_label(name)));
            } else if let Some(other) = taken.insert(host.clone(), name).filter(|other| *other != name) {
                let message = format!("`{other}` and `{name}` would both be called `{host}` on Kubernetes");
                self.refuse(name, key, message, "rename one of them");
            }
        }
        // Looking for each service in each other one is worth it only if any names a replica.
        let mut texts = services
            .iter()
            .flat_map(|(_, service)| service.variables().map(|(_, value)| value.to_owned()).chain(service.argv()));
        let names_replicas = texts.any(|text| text.contains(&network::pods_service("")));
        for (name, service) in services {
            let (object, kind) = (self.scope.name(name), self.kind(name, service));
            if kind == Kind::StatefulSet && object.len() > SHORT_NAME {
                let message = format!("`{object}` is longer than the {SHORT_NAME} characters of a StatefulSet's name");
                self.refuse(name, "", message, "shorten the name");
            }
            if kind != Kind::StatefulSet && names_replicas {
                for (user, key) in mentions(services, &format!("{object}-0.{}", network::pods_service(&object))) {
                    let message = format!("this names a replica of `{name}`, and only a StatefulSet's have host names");
                    self.refuse(
                        user,
                        &key,
                        message,
                        format!("set `octocompose.kubernetes.kind: StatefulSet` in `{name}`"),
                    );
                }
            }
        }
    }

    fn volumes(&mut self, services: &[(&str, &Service)]) {
        let mounted =
            services.iter().flat_map(|(_, service)| &service.volumes).filter_map(|mount| mount.named_volume());
        let mounted: BTreeMap<_, _> = mounted.filter_map(|key| self.stack.volumes.get_key_value(key)).collect();
        let mut taken = BTreeMap::new();
        for (key, volume) in mounted {
            let claim = claims::claim_name(self.scope, key, volume);
            let clash = [taken.insert((true, claim.clone()), key), taken.insert((false, dns_label(key)), key)];
            if let Some(other) = clash.into_iter().flatten().next() {
                let message = format!("the volumes `{other}` and `{key}` would both be called `{claim}` on Kubernetes");
                self.findings.push(Finding::error(&["volumes", key], message, "rename one of them"));
            }
            let has_driver = volume.driver.as_ref().is_some_and(|driver| driver != "local");
            let is_placed = volume.octocompose.storage_class.is_some() || volume.external;
            if (has_driver || !volume.driver_opts.is_empty()) && !is_placed {
                let path = ["volumes", key, if has_driver { "driver" } else { "driver_opts" }];
                let hint = "name a class in the volume's `octocompose.storage_class`, or an `external` claim";
                self.findings.push(Finding::error(
                    &path,
                    format!("Kubernetes has no volume drivers, so `{key}` would be kept elsewhere"),
                    hint,
                ));
            }
        }
    }

    fn workload(&mut self, name: &str, service: &Service) {
        let (kind, options) = (self.kind(name, service), &service.octocompose.kubernetes);
        let is_job = service.octocompose.job.is_some();
        if self.scope.owner.is_some() && service.build.is_some() && service.image.is_none() {
            let hint = "hand it what `octoctl render --as stack` prints, which has the image";
            self.refuse(name, "build", format!("the controller can't build the image of `{name}`"), hint);
        } else if service.image.is_none() && service.build.is_none() {
            self.refuse(name, "", format!("`{name}` has no `image`"), "name one, or run it on another target");
        }
        let policy_key = if service.deploy.restart_policy.is_some() { "deploy.restart_policy" } else { "restart" };
        if kind != Kind::Job && service.may_end() {
            let message = format!("`{name}` runs as a {kind}, which restarts it whenever it ends");
            self.warn(name, policy_key, message, "if it is meant to end, set `octocompose.job`");
        }
        if self.scope.owner.is_some() && options.image_config.is_none() {
            let message = "the controller reads no image, so this one's volumes, ports and health check are ignored";
            self.warn(
                name,
                "image",
                message,
                "hand it what `octoctl render --as stack` prints, or write them in the Stack",
            );
        }
        self.autoscale(name, service);
        if let Some(owner) = service.network_owner() {
            if is_job {
                let message = format!("a job can't run in the pod of `{owner}`, where it would be restarted for ever");
                self.refuse(name, "network_mode", message, format!("remove it, and reach `{owner}` by its name"));
            }
            if options.patch.is_some()
                || options.kind.is_some()
                || options.service_account.is_some()
                || options.service_type.is_some()
            {
                let message = format!("`{name}` runs in the pod of `{owner}`, whose keys count");
                self.warn(name, "octocompose.kubernetes", message, format!("move them to `{owner}`"));
            }
        }
        if options.patch.as_ref().is_some_and(|patch| !patch.is_object()) {
            self.refuse(
                name,
                "octocompose.kubernetes.patch",
                "the patch must be a mapping",
                "write it as a part of the workload's manifest",
            );
        }
        if kind == Kind::StatefulSet && service.update_config().parallelism.is_some_and(|count| count != 1) {
            self.warn(
                name,
                "deploy.update_config.parallelism",
                "a StatefulSet replaces one pod at a time",
                "remove it",
            );
        }
        let own_check = service.healthcheck.as_ref().filter(|check| !check.disable);
        let checks = service.octocompose.health.len() + usize::from(own_check.is_some());
        if service.octocompose.on_unhealthy == OnUnhealthy::Restart && checks > 1 {
            let message =
                "only commands, or else the first check, restart a container; the others take it out of service";
            self.warn(name, "octocompose.onUnhealthy", message, "write the checks that should restart it as commands");
        }
        for (key, labels) in [
            ("labels", &service.labels),
            ("annotations", &service.annotations),
            ("deploy.labels", &service.deploy.labels),
        ] {
            if let Some(label) = labels.keys().find(|label| !is_label_key(label)) {
                let hint = "use at most 63 letters, digits, `-`, `_` and `.`, perhaps after `DOMAIN/`";
                self.warn(
                    name,
                    key,
                    format!("Kubernetes takes no key like `{label}`, so such keys are left out"),
                    hint,
                );
            }
        }
    }

    /// A volume that the service's replicas share, and that only one of them may write to.
    fn single_writer_volume<'a>(&self, service: &'a Service) -> Option<&'a str> {
        let mut written =
            service.volumes.iter().filter(|mount| !mount.read_only).filter_map(|mount| mount.named_volume());
        written.find(|key| {
            self.stack.volumes.get(*key).is_some_and(|it| it.is_single_writer() && !it.octocompose.per_replica)
        })
    }

    fn autoscale(&mut self, name: &str, service: &Service) {
        const KEY: &str = "octocompose.kubernetes.autoscale";
        let Some(bounds) = &service.octocompose.kubernetes.autoscale else { return };
        let resources = &service.deploy.resources;
        let cpus =
            [&resources.reservations, &resources.limits].into_iter().flatten().filter_map(|amounts| amounts.cpus);
        let least = bounds.min.unwrap_or(1);
        if !matches!(self.kind(name, service), Kind::Deployment | Kind::StatefulSet) {
            self.refuse(name, KEY, "a job or a global service has no count to scale", "remove it");
        } else if least == 0 || bounds.max.is_none_or(|most| most < least) {
            self.refuse(name, KEY, "it needs a `max`, and a `min` from 1 to that", "write `{min: 2, max: 10}`");
        } else if let Some(volume) = self.single_writer_volume(service).filter(|_| bounds.max > Some(1)) {
            let message = format!("it would start a second writer of the volume `{volume}`");
            self.refuse(
                name,
                KEY,
                message,
                "set the volume's `octocompose.per_replica`, or `access_mode: ReadWriteMany`",
            );
        } else if cpus.chain(service.cpus).next().is_none() && service.cpu_quota.is_none() {
            let message = "it goes by the share of the CPU that the service reserves, and this reserves none";
            self.refuse(name, KEY, message, "set `deploy.resources.reservations.cpus`");
        }
    }

    fn mounts(&mut self, name: &str, service: &Service) {
        let kind = self.kind(name, service);
        let is_chosen = service.octocompose.kubernetes.kind.is_some();
        let is_unnumbered = kind == Kind::Job || (kind == Kind::Deployment && is_chosen);
        for (position, mount) in service.volumes.iter().enumerate() {
            let (key, target) = (format!("volumes.{position}"), &mount.target);
            let volume = mount.named_volume().and_then(|key| self.stack.volumes.get(key));
            match (mount.kind.unwrap_or_default(), mount.bound_path(), volume) {
                (_, Some(source), _) if self.scope.owner.is_some() => {
                    let message = format!("`volumes` binds {source}, but this stack can't read the controller's files");
                    self.refuse(name, &key, message, "use `configs` with `content`, or `octoctl render --as stack`");
                }
                (_, Some(_), _) => {}
                (_, _, Some(volume)) if volume.octocompose.per_replica => {
                    if matches!(kind, Kind::Deployment | Kind::DaemonSet) {
                        let message = format!("a `per_replica` volume needs a StatefulSet, not a {}", kind.as_str());
                        self.refuse(name, &key, message, "set `octocompose.kubernetes.kind: StatefulSet`");
                    }
                }
                (_, _, Some(volume)) => {
                    if volume.is_single_writer() && (service.replicas() > 1 || kind == Kind::DaemonSet) {
                        let hint = "set the volume's `octocompose.per_replica`, or `access_mode: ReadWriteMany`";
                        self.warn(
                            name,
                            &key,
                            format!("the replicas share {target}, which only one node can mount"),
                            hint,
                        );
                    }
                }
                (MountKind::Volume, ..) if kind == Kind::DaemonSet || (is_unnumbered && service.replicas() > 1) => {
                    let message =
                        format!("in a {kind}, the anonymous volume at {target} lasts only as long as its pod");
                    self.warn(name, &key, message, "name the volume to keep its data");
                }
                (MountKind::Volume | MountKind::Tmpfs | MountKind::Image, ..) => {}
                (other, ..) => {
                    self.refuse(name, &key, format!("Kubernetes has no mounts of type {other}"), "use a named volume")
                }
            }
        }
    }

    fn networking(&mut self, name: &str, service: &Service) {
        let options = &service.octocompose.kubernetes;
        if service.network_mode.as_ref().is_some_and(|mode| mode.starts_with("container:")) {
            self.refuse(name, "network_mode", "a pod can't join a container's network", "use `service:NAME`");
        }
        let ports = service.container_ports();
        if ports.is_empty() && options.service_type.is_some_and(|kind| kind != ServiceType::ClusterIp) {
            self.refuse(
                name,
                "octocompose.kubernetes.service_type",
                format!("`{name}` has no port to publish"),
                "add it to `ports`",
            );
        }
        let is_outer = options.service_type.is_some_and(|kind| kind != ServiceType::ClusterIp);
        for port in service.ports.iter().filter(|port| is_outer && !network::is_public(port)) {
            let message = format!(
                "the port {} of `{name}` is published only on {}, so it stays inside the cluster",
                port.target,
                port.host()
            );
            self.warn(name, "ports", message, "reach it with `octoctl forward`, or remove the address to open it");
        }
        let is_served = |wanted: Option<u16>| ports.iter().any(|(port, _)| wanted.is_none_or(|wanted| wanted == *port));
        if options.ingress.as_ref().is_some_and(|ingress| !is_served(ingress.port)) {
            self.refuse(
                name,
                "octocompose.kubernetes.ingress",
                format!("`{name}` doesn't have the Ingress's port"),
                "add it to `ports` or `expose`",
            );
        }
        let is_fixed = |own: &&octo_core::model::Attachment| {
            own.ipv4_address.is_some() || own.ipv6_address.is_some() || own.mac_address.is_some()
        };
        if service.networks.values().flatten().any(|own| is_fixed(&own)) {
            self.warn(
                name,
                "networks",
                "the cluster chooses a pod's addresses",
                format!("reach the service as `{}`", dns_label(name)),
            );
        }
        if let Some((other, alias)) =
            service.links.iter().filter_map(|link| link.split_once(':')).find(|(other, alias)| other != alias)
        {
            self.warn(
                name,
                "links",
                format!("`{alias}` won't resolve on Kubernetes"),
                format!("add it to the network `aliases` of `{other}`"),
            );
        }
        if service.extra_hosts.iter().any(|entry| entry.ends_with("host-gateway")) {
            self.warn(
                name,
                "extra_hosts",
                "a cluster has no `host-gateway`",
                "write the address at which pods reach that host",
            );
        }
        let kind = self.kind(name, service);
        let is_named = self.scope.instance.is_some() && kind != Kind::Job;
        if service
            .hostname
            .as_ref()
            .is_some_and(|host| kind == Kind::StatefulSet || (is_named && *host != dns_label(name)))
        {
            self.warn(
                name,
                "hostname",
                "others reach the service by this name, but its pods have another",
                "remove it",
            );
        }
        if is_named && kind == Kind::StatefulSet && ports.is_empty() {
            self.warn(
                name,
                "",
                format!("in a named instance `{name}` resolves only if it has a port"),
                "add one to `expose`",
            );
        }
    }

    fn confinement(&mut self, name: &str, service: &Service) {
        for entry in &service.security_opt {
            match SecurityOption::parse(entry) {
                Err(error) => self.failed(name, "security_opt", &error),
                Ok(SecurityOption::Ignored) => {
                    self.warn(name, "security_opt", format!("`{entry}` is ignored"), PATCH_HINT)
                }
                Ok(_) => {}
            }
        }
        for setting in service.sysctls.keys().filter(|setting| !security::SAFE_SYSCTLS.contains(&setting.as_str())) {
            self.warn(name, "sysctls", format!("`{setting}` is ignored, since a node must allow it first"), PATCH_HINT);
        }
        for (key, mode) in [("pid", &service.pid), ("ipc", &service.ipc)] {
            let joined = mode.as_deref().filter(|mode| mode.contains(':'));
            if joined.is_some_and(|mode| Some(mode) != service.network_mode.as_deref()) {
                self.refuse(
                    name,
                    key,
                    format!("only containers of one pod can share `{key}`"),
                    "give `network_mode` the same `service:NAME`",
                );
            }
        }
        for (key, hooks) in [("post_start", &service.post_start), ("pre_stop", &service.pre_stop)] {
            if hooks.iter().any(|hook| hook.privileged || (hook.user.is_some() && hook.user != service.user)) {
                self.refuse(
                    name,
                    key,
                    "Kubernetes runs a hook only as the container's own user",
                    "remove `user` and `privileged`, or use an `init` step",
                );
            }
        }
        for (key, files) in [("secrets", &service.secrets), ("configs", &service.configs)] {
            if files.iter().any(|file| file.uid.as_ref().is_some_and(|uid| uid != "0")) {
                self.warn(
                    name,
                    key,
                    "mounted files belong to root on Kubernetes, and others read them through the pod's group",
                    "remove `uid`",
                );
            }
        }
    }
}

/// The services and keys whose values hold `host` as a word of its own.
fn mentions<'a>(services: &[(&'a str, &Service)], host: &str) -> Vec<(&'a str, String)> {
    let holds = |text: &str| after_mentions(text, host).next().is_some();
    let mut found = vec![];
    for (name, service) in services {
        let variables = service.variables().filter(|(_, value)| holds(value));
        found.extend(variables.map(|(variable, _)| (*name, format!("environment.{variable}"))));
        for (key, words) in [("entrypoint", &service.entrypoint), ("command", &service.command)] {
            found.extend(words.iter().flatten().any(|word| holds(word)).then(|| (*name, key.to_owned())));
        }
    }
    found
}

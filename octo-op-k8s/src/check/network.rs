//! Names and ports.

use std::collections::BTreeMap;

use octo_core::model::{Service, ServiceType};
use octo_core::text::dns_label;

use super::Review;
use crate::api::Kind;
use crate::manifest::hosts::after_mentions;
use crate::manifest::network;
use crate::names::SHORT_NAME;

impl Review<'_> {
    pub(super) fn names(&mut self, services: &[(&str, &Service)]) {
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

    pub(super) fn networking(&mut self, name: &str, service: &Service) {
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

//! Services, the Ingress and the NetworkPolicy of a unit.

use std::collections::BTreeSet;

use octo_core::model::{Port, Protocol, Service, ServiceType};
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::dns_label;
use serde_json::{Value, json};

use super::{kind_of, members};
use crate::api::Kind;
use crate::names::{HOSTS, ROLE, STACK, Scope, fit, is_service_name, tag};

const NODE_PORTS: std::ops::RangeInclusive<u16> = 30000..=32767;

/// The headless Service under which each pod of the StatefulSet `name` has a name.
pub(crate) fn pods_service(name: &str) -> String {
    format!("{name}-pods")
}

/// The further names by which Compose lets others reach the service `name`, each with the key that gives it.
pub(crate) fn aliases<'a>(name: &str, service: &'a Service) -> Vec<(&'static str, &'a str)> {
    let on_networks = service.networks.values().flatten().flat_map(|attachment| &attachment.aliases);
    let all = (on_networks.map(|alias| ("networks", alias)))
        .chain(service.container_name.iter().map(|alias| ("container_name", alias)))
        .chain(service.hostname.iter().map(|alias| ("hostname", alias)));
    all.map(|(key, alias)| (key, alias.as_str()))
        .filter(|(_, alias)| *alias != name && *alias != dns_label(name))
        .collect()
}

pub(super) fn subdomain(scope: &Scope) -> Option<Value> {
    let selector = json!({STACK: scope.id, ROLE: Role::Service.as_str()});
    let spec = json!({"clusterIP": "None", "selector": selector});
    Some(scope.object(Kind::Service, &scope.subdomain()?, None, json!({"spec": spec})))
}

/// A pod's labels that say which networks it is on.
pub(super) fn labels(unit: &UnitSpec) -> Value {
    Value::Object(unit.service.networks.keys().map(|key| (network_label(key), "true".into())).collect())
}

fn network_label(key: &str) -> String {
    format!("network.octocompose.dev/{}", tag(key))
}

pub(crate) fn objects(scope: &Scope, unit: &UnitSpec) -> Vec<Value> {
    let mut objects: Vec<Value> = policy(scope, unit).into_iter().collect();
    if unit.identity.role == Role::Service {
        objects.extend(services(scope, unit));
        objects.extend(members(unit).filter_map(|member| ingress(scope, unit, member)));
    }
    objects
}

fn port(port: u16, target: u16, protocol: Protocol) -> Value {
    let name = format!("{protocol}-{port}");
    json!({"name": name, "port": port, "targetPort": target, "protocol": protocol.as_str().to_uppercase()})
}

/// Whether a port may be reached from outside the cluster. One address of some host means none of a cluster's.
pub(crate) fn is_public(port: &Port) -> bool {
    port.host().is_unspecified()
}

fn services(scope: &Scope, unit: &UnitSpec) -> Vec<Value> {
    let name = scope.name(&unit.identity.name);
    let object = |name: &str, mut spec: Value| {
        spec["selector"] = scope.pod_selector(&unit.identity);
        scope.object(Kind::Service, name, Some(&unit.identity), json!({"spec": spec}))
    };
    let all: BTreeSet<_> = members(unit).flat_map(|member| member.service.container_ports()).collect();
    let published: Vec<&Port> = members(unit).flat_map(|member| &member.service.ports).collect();
    let entry = |target, protocol| {
        published.iter().find(|port| port.target == target && port.protocol.unwrap_or_default() == protocol)
    };
    let inner = all.iter().map(|&(target, protocol)| {
        let mut port = port(target, target, protocol);
        port["appProtocol"] = json!(entry(target, protocol).and_then(|entry| entry.app_protocol.as_ref()));
        port
    });
    let inner: Vec<Value> = inner.collect();
    let headless = json!({"clusterIP": "None", "publishNotReadyAddresses": true});
    let inside = if inner.is_empty() { headless.clone() } else { json!({"type": "ClusterIP", "ports": inner}) };

    let mut objects = vec![object(&name, inside.clone())];
    let kind = unit.service.octocompose.kubernetes.service_type.unwrap_or_default();
    let public = |target, protocol| {
        published
            .iter()
            .find(|port| port.target == target && port.protocol.unwrap_or_default() == protocol && is_public(port))
    };
    let chosen: Vec<_> =
        all.iter().filter(|(target, protocol)| published.is_empty() || public(*target, *protocol).is_some()).collect();
    if kind != ServiceType::ClusterIp && !chosen.is_empty() {
        let outer = chosen.into_iter().map(|&(target, protocol)| {
            match public(target, protocol).and_then(|entry| entry.fixed()) {
                Some(fixed) if kind == ServiceType::LoadBalancer => port(fixed, target, protocol),
                fixed => {
                    let mut port = port(target, target, protocol);
                    port["nodePort"] = json!(fixed.filter(|fixed| NODE_PORTS.contains(fixed)));
                    port
                }
            }
        });
        let outer: Vec<Value> = outer.collect();
        // Ports that are only exposed stay inside, and inside every port keeps its number.
        let is_same = outer.len() == all.len() && outer.iter().all(|port| port["port"] == port["targetPort"]);
        let outside = json!({"type": kind.as_str(), "ports": outer});
        if is_same {
            objects[0] = object(&name, outside);
        } else {
            objects.push(object(&fit(&format!("{name}-public"), 63), outside));
        }
    }
    if kind_of(unit) == Kind::StatefulSet {
        objects.push(object(&pods_service(&name), headless));
    }

    let own = dns_label(&unit.identity.service);
    let mut others: BTreeSet<String> =
        unit.sidecars.iter().map(|sidecar| dns_label(&sidecar.identity.service)).collect();
    others.extend(aliases(&unit.identity.service, &unit.service).into_iter().map(|(_, alias)| alias.to_lowercase()));
    others.retain(|alias| is_service_name(alias) && *alias != own);
    if scope.instance.is_some() {
        objects[0]["metadata"]["annotations"][HOSTS] =
            [own].into_iter().chain(others).collect::<Vec<_>>().join(" ").into();
    } else {
        objects.extend(others.iter().map(|alias| object(alias, inside.clone())));
    }
    objects
}

fn ingress_port(service: &Service) -> Option<u16> {
    let tcp = service.container_ports().into_iter().filter(|(_, protocol)| *protocol == Protocol::Tcp);
    let is_private = |target: u16| service.ports.iter().any(|port| port.target == target && !is_public(port));
    let first = tcp.min_by_key(|(target, _)| is_private(*target));
    service.octocompose.kubernetes.ingress.as_ref()?.port.or(first.map(|(port, _)| port))
}

fn ingress(scope: &Scope, unit: &UnitSpec, member: &UnitSpec) -> Option<Value> {
    let ingress = member.service.octocompose.kubernetes.ingress.as_ref()?;
    let service = json!({"name": scope.name(&unit.identity.name), "port": {"number": ingress_port(&member.service)?}});
    let path =
        json!({"path": ingress.path.as_deref().unwrap_or("/"), "pathType": "Prefix", "backend": {"service": service}});
    let body = json!({
        "metadata": {"annotations": ingress.annotations},
        "spec": {
            "ingressClassName": ingress.class,
            "rules": [{"host": ingress.host, "http": {"paths": [path]}}],
            "tls": ingress.tls_secret.as_ref().map(|secret| json!([{"hosts": [ingress.host], "secretName": secret}])),
        },
    });
    Some(scope.object(Kind::Ingress, &scope.name(&member.identity.name), Some(&unit.identity), body))
}

/// Keeps a service on networks of its own from those on others, as Docker does.
fn policy(scope: &Scope, unit: &UnitSpec) -> Option<Value> {
    let service = &unit.service;
    let networks = || service.networks.keys().map(|key| unit.networks.get(key));
    let is_cut_off = service.network_mode.as_deref() == Some("none");
    let is_internal = !service.networks.is_empty() && networks().all(|network| network.is_some_and(|own| own.internal));
    let is_open = service.networks.keys().all(|key| key == "default") || networks().flatten().any(|own| own.external);
    if is_open && !is_internal && !is_cut_off {
        return None;
    }
    let peer = |key: &String| json!({"podSelector": {"matchLabels": {STACK: scope.id, network_label(key): "true"}}});
    let peers: Vec<Value> = service.networks.keys().map(peer).collect();
    let ports = members(unit).flat_map(|member| {
        let published = member
            .service
            .ports
            .iter()
            .filter(|port| is_public(port))
            .map(|port| (port.target, port.protocol.unwrap_or_default()));
        published.chain(ingress_port(&member.service).map(|port| (port, Protocol::Tcp)))
    });
    let rule = |(port, protocol): (u16, Protocol)| json!({"port": port, "protocol": protocol.as_str().to_uppercase()});
    let dns = [(53, Protocol::Udp), (53, Protocol::Tcp)].map(rule);
    let spec = json!({
        "podSelector": {"matchLabels": scope.pod_selector(&unit.identity)},
        "policyTypes": ["Ingress", (is_internal || is_cut_off).then_some("Egress")],
        "ingress": [{"from": peers}, {"ports": ports.map(rule).collect::<Vec<_>>()}],
        "egress": is_internal.then(|| json!([{"to": peers}, {"ports": dns}])),
    });
    Some(scope.object(
        Kind::NetworkPolicy,
        &scope.name(&unit.identity.name),
        Some(&unit.identity),
        json!({"spec": spec}),
    ))
}

//! Services, the Ingress and the NetworkPolicy of a unit.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    HTTPIngressPath, HTTPIngressRuleValue, Ingress, IngressBackend, IngressRule, IngressServiceBackend, IngressSpec,
    IngressTLS, NetworkPolicy, NetworkPolicyEgressRule, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort,
    NetworkPolicySpec, ServiceBackendPort,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use octo_core::model::{self, Map, Port, Protocol, ServiceType, exposed_ports};
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::dns_label;

use super::{Manifest, members};
use crate::api::Kind;
use crate::fields::{any_of, strings};
use crate::names::{HOSTS, ROLE, STACK, Scope, add_users_marks, annotate, fit, is_service_name, tag};

/// The address of a Service whose name leads to its pods themselves.
pub(crate) const HEADLESS: &str = "None";
const NODE_PORTS: std::ops::RangeInclusive<u16> = 30000..=32767;

/// The headless Service under which each pod of the StatefulSet `name` has a name.
pub(crate) fn pods_service(name: &str) -> String {
    format!("{name}-pods")
}

/// The further names by which Compose lets others reach the service `name`, each with the key that gives it.
pub(crate) fn aliases<'a>(name: &str, service: &'a model::Service) -> Vec<(&'static str, &'a str)> {
    let on_networks = service.networks.values().flatten().flat_map(|attachment| &attachment.aliases);
    let all = (on_networks.map(|alias| ("networks", alias)))
        .chain(service.container_name.iter().map(|alias| ("container_name", alias)))
        .chain(service.hostname.iter().map(|alias| ("hostname", alias)));
    all.map(|(key, alias)| (key, alias.as_str()))
        .filter(|(_, alias)| *alias != name && *alias != dns_label(name))
        .collect()
}

/// Whether a line of `/etc/hosts` can hold `name`.
pub(crate) fn fits_hosts_file(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Every name by which the unit's pods are reached.
pub(super) fn host_names(unit: &UnitSpec) -> BTreeSet<String> {
    let own = members(unit).flat_map(|member| [member.identity.service.clone(), dns_label(&member.identity.service)]);
    let further = aliases(&unit.identity.service, &unit.service).into_iter().map(|(_, alias)| alias.to_owned());
    own.chain(further).filter(|name| fits_hosts_file(name)).map(|name| name.to_lowercase()).collect()
}

pub(crate) fn selecting(labels: Map<String>) -> LabelSelector {
    LabelSelector { match_labels: Some(labels), match_expressions: None }
}

/// The headless Service under which a named instance's pods have their services' names.
pub(crate) fn subdomain(scope: &Scope) -> Option<Service> {
    let selector = [(STACK.to_owned(), scope.id.clone()), (ROLE.to_owned(), Role::Service.to_string())].into();
    let spec =
        ServiceSpec { cluster_ip: Some(HEADLESS.to_owned()), selector: Some(selector), ..ServiceSpec::default() };
    Some(Service { metadata: scope.meta(&scope.subdomain()?, None), spec: Some(spec), status: None })
}

/// A pod's labels that say which networks it is on.
pub(super) fn labels(unit: &UnitSpec) -> Map<String> {
    unit.service.networks.keys().map(|key| network_label(key)).collect()
}

fn network_label(key: &str) -> (String, String) {
    (format!("network.octocompose.dev/{}", tag(key)), "true".to_owned())
}

pub(super) fn objects(scope: &Scope, unit: &UnitSpec, kind: Kind) -> Vec<Manifest> {
    let mut objects = Vec::from_iter(policy(scope, unit).as_ref().map(Manifest::of));
    objects.extend(services(scope, unit, kind).iter().map(Manifest::of));
    let routed = members(unit).filter(|_| unit.identity.role == Role::Service);
    objects.extend(routed.filter_map(|member| ingress(scope, unit, member)).map(|ingress| Manifest::of(&ingress)));
    objects
}

/// The ports that the unit's own keys list.
fn listed_ports(unit: &UnitSpec) -> BTreeSet<(u16, Protocol)> {
    members(unit).flat_map(|member| member.service.container_ports()).collect()
}

/// Those, the ports of its images, and those that the stack's text names.
pub(super) fn all_ports(unit: &UnitSpec) -> BTreeSet<(u16, Protocol)> {
    let prepared = || members(unit).map(|member| &member.prepared);
    let of_images = prepared().flat_map(|it| &it.config).flat_map(|image| exposed_ports(&image.expose));
    let named = prepared().flat_map(|it| &it.ports).flatten().map(|port| (*port, Protocol::Tcp));
    listed_ports(unit).into_iter().chain(of_images).chain(named).collect()
}

pub(super) fn spelled(protocol: Protocol) -> Option<String> {
    Some(protocol.as_str().to_uppercase())
}

fn port(port: u16, target: u16, protocol: Protocol) -> ServicePort {
    ServicePort {
        name: Some(format!("{protocol}-{port}")),
        port: port.into(),
        target_port: Some(IntOrString::Int(target.into())),
        protocol: spelled(protocol),
        ..ServicePort::default()
    }
}

/// Whether a port may be reached from outside the cluster. One address of some host means none of a cluster's.
pub(crate) fn is_public(port: &Port) -> bool {
    port.host().is_unspecified()
}

fn published(unit: &UnitSpec, wanted: (u16, Protocol)) -> impl Iterator<Item = &Port> {
    let ports = members(unit).flat_map(|member| &member.service.ports);
    ports.filter(move |port| (port.target, port.protocol.unwrap_or_default()) == wanted)
}

fn headless() -> ServiceSpec {
    ServiceSpec { cluster_ip: Some(HEADLESS.to_owned()), publish_not_ready_addresses: Some(true), ..Default::default() }
}

/// The Service by which other services reach the unit. Only one with ports has an address that outlasts its pods.
fn inside(unit: &UnitSpec) -> ServiceSpec {
    let inner = all_ports(unit).into_iter().map(|(target, protocol)| ServicePort {
        app_protocol: published(unit, (target, protocol)).next().and_then(|entry| entry.app_protocol.clone()),
        ..port(target, target, protocol)
    });
    let with_address =
        |ports| ServiceSpec { type_: Some("ClusterIP".to_owned()), ports: Some(ports), ..Default::default() };
    any_of(inner).map_or_else(headless, with_address)
}

/// The ports at which it is reached from outside the cluster.
fn outer_ports(unit: &UnitSpec, kind: ServiceType) -> Vec<ServicePort> {
    let publishes = members(unit).any(|member| !member.service.ports.is_empty());
    let outer = |(target, protocol)| {
        let entry = published(unit, (target, protocol)).find(|port| is_public(port));
        let made = match entry.and_then(Port::fixed) {
            Some(fixed) if kind == ServiceType::LoadBalancer => port(fixed, target, protocol),
            fixed => {
                let node_port = fixed.filter(|fixed| NODE_PORTS.contains(fixed)).map(i32::from);
                ServicePort { node_port, ..port(target, target, protocol) }
            }
        };
        (kind != ServiceType::ClusterIp && (!publishes || entry.is_some())).then_some(made)
    };
    listed_ports(unit).into_iter().filter_map(outer).collect()
}

pub(crate) fn services(scope: &Scope, unit: &UnitSpec, kind: Kind) -> Vec<Service> {
    if unit.identity.role != Role::Service {
        return vec![];
    }
    let name = scope.service_name(&unit.identity.name);
    let object = |name: &str, spec: ServiceSpec| Service {
        metadata: scope.meta(name, Some(&unit.identity)),
        spec: Some(ServiceSpec { selector: Some(scope.pod_selector(&unit.identity)), ..spec }),
        status: None,
    };
    let options = &unit.service.octocompose.kubernetes;
    let service_type = options.service_type.unwrap_or_default();
    let outer = outer_ports(unit, service_type);
    // Ports that are only exposed stay inside, and inside every port keeps its number.
    let is_same = outer.len() == listed_ports(unit).len()
        && outer.iter().all(|port| port.target_port == Some(IntOrString::Int(port.port)));
    let outside = any_of(outer).map(|ports| ServiceSpec {
        type_: Some(service_type.to_string()),
        ports: Some(ports),
        ..ServiceSpec::default()
    });
    let mut objects = match outside {
        Some(outside) if is_same => vec![object(&name, outside)],
        Some(outside) => vec![object(&name, inside(unit)), object(&fit(&format!("{name}-public"), 63), outside)],
        None => vec![object(&name, inside(unit))],
    };
    objects
        .last_mut()
        .into_iter()
        .for_each(|outer| add_users_marks(&mut outer.metadata, &Map::new(), &options.service_annotations));
    if kind == Kind::StatefulSet {
        objects.push(object(&pods_service(&name), headless()));
    }

    let own = dns_label(&unit.identity.service);
    let (in_dns, mut in_files): (BTreeSet<String>, BTreeSet<String>) =
        host_names(unit).into_iter().partition(|name| scope.instance.is_none() && is_service_name(name));
    objects.extend(in_dns.iter().filter(|alias| **alias != own).map(|alias| object(alias, inside(unit))));
    if !in_files.is_empty() {
        in_files.remove(&own);
        annotate(&mut objects[0].metadata, HOSTS, Vec::from_iter([own].into_iter().chain(in_files)).join(" "));
    }
    objects
}

fn ingress_port(service: &model::Service) -> Option<u16> {
    let tcp = service.container_ports().into_iter().filter(|(_, protocol)| *protocol == Protocol::Tcp);
    let is_private = |target: u16| service.ports.iter().any(|port| port.target == target && !is_public(port));
    let first = tcp.min_by_key(|(target, _)| is_private(*target));
    service.octocompose.kubernetes.ingress.as_ref()?.port.or(first.map(|(port, _)| port))
}

fn ingress(scope: &Scope, unit: &UnitSpec, member: &UnitSpec) -> Option<Ingress> {
    let route = member.service.octocompose.kubernetes.ingress.as_ref()?;
    let port = ServiceBackendPort { number: Some(ingress_port(&member.service)?.into()), name: None };
    let service = IngressServiceBackend { name: scope.service_name(&unit.identity.name), port: Some(port) };
    let path = HTTPIngressPath {
        path: Some(route.path.as_deref().unwrap_or("/").to_owned()),
        path_type: "Prefix".to_owned(),
        backend: IngressBackend { service: Some(service), resource: None },
    };
    let tls =
        |secret: &String| vec![IngressTLS { hosts: any_of(route.host.clone()), secret_name: Some(secret.clone()) }];
    let spec = IngressSpec {
        ingress_class_name: route.class.clone(),
        rules: Some(vec![IngressRule {
            host: route.host.clone(),
            http: Some(HTTPIngressRuleValue { paths: vec![path] }),
        }]),
        tls: route.tls_secret.as_ref().map(tls),
        default_backend: None,
    };
    let mut metadata = scope.meta(&scope.name(&member.identity.name), Some(&unit.identity));
    metadata.annotations = any_of(route.annotations.clone());
    Some(Ingress { metadata, spec: Some(spec), status: None })
}

/// Keeps a service on networks of its own from those on others, as Docker does.
fn policy(scope: &Scope, unit: &UnitSpec) -> Option<NetworkPolicy> {
    let service = &unit.service;
    let networks = || service.networks.keys().map(|key| unit.networks.get(key));
    let is_cut_off = service.network_mode.as_deref() == Some("none");
    let is_internal = !service.networks.is_empty() && networks().all(|network| network.is_some_and(|own| own.internal));
    let is_open = service.networks.keys().all(|key| key == "default") || networks().flatten().any(|own| own.external);
    if is_open && !is_internal && !is_cut_off {
        return None;
    }
    let peer = |key: &String| NetworkPolicyPeer {
        pod_selector: Some(selecting([(STACK.to_owned(), scope.id.clone()), network_label(key)].into())),
        ..NetworkPolicyPeer::default()
    };
    let peers: Option<Vec<_>> = any_of(service.networks.keys().map(peer));
    let rule = |(port, protocol): (u16, Protocol)| NetworkPolicyPort {
        port: Some(IntOrString::Int(port.into())),
        protocol: spelled(protocol),
        end_port: None,
    };
    let open_ports = members(unit).flat_map(|member| {
        let published = member.service.ports.iter().filter(|port| is_public(port));
        let published = published.map(|port| (port.target, port.protocol.unwrap_or_default()));
        published.chain(ingress_port(&member.service).map(|port| (port, Protocol::Tcp)))
    });
    // A rule without peers or ports would allow everything.
    let from_peers = peers.clone().map(|peers| NetworkPolicyIngressRule { from: Some(peers), ports: None });
    let from_outside =
        any_of(open_ports.map(rule)).map(|ports| NetworkPolicyIngressRule { from: None, ports: Some(ports) });
    let to_peers = NetworkPolicyEgressRule { to: peers, ports: None };
    let to_dns =
        NetworkPolicyEgressRule { to: None, ports: any_of([(53, Protocol::Udp), (53, Protocol::Tcp)].map(rule)) };
    let spec = NetworkPolicySpec {
        pod_selector: Some(selecting(scope.pod_selector(&unit.identity))),
        policy_types: Some(strings(["Ingress"].into_iter().chain((is_internal || is_cut_off).then_some("Egress")))),
        ingress: any_of(from_peers.into_iter().chain(from_outside)),
        egress: is_internal.then(|| vec![to_peers, to_dns]),
    };
    Some(NetworkPolicy {
        metadata: scope.meta(&scope.name(&unit.identity.name), Some(&unit.identity)),
        spec: Some(spec),
    })
}

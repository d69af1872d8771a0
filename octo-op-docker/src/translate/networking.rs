//! A container's networks, names and ports.

use std::cmp::Reverse;

use octo_core::model::{Map, Protocol};
use octo_core::operator::UnitSpec;
use serde_json::{Value, json};

use super::{Surroundings, compact, some};
use crate::client::Version;
use crate::project::Project;

/// The networks that a unit joins, by name, with the settings for each. The first is its main one.
pub(crate) fn endpoints(project: &Project, unit: &UnitSpec, around: &Surroundings) -> Vec<(String, Value)> {
    let (service, identity) = (&unit.service, &unit.identity);
    if service.network_mode.is_some() || unit.beside.is_some() {
        return vec![];
    }
    let mut joined: Vec<_> = service.networks.iter().map(|(key, on)| (key, on.clone().unwrap_or_default())).collect();
    joined.sort_by_key(|(_, on)| Reverse(on.priority.unwrap_or_default()));
    let each = joined.into_iter().enumerate().map(|(index, (key, mut on))| {
        let name = project.network_name(key, &unit.networks.get(key).cloned().unwrap_or_default());
        on.driver_opts.extend(on.interface_name.map(|name| ("com.docker.network.endpoint.ifname".into(), name)));
        let links = some(links(project, unit, around));
        let mut endpoint = json!({"Links": links, "DriverOpts": some(on.driver_opts), "GwPriority": on.gw_priority});
        // A one-off must not answer for its service, nor take its addresses. The default bridge has no names.
        if unit.takes_aliases && name != "bridge" {
            endpoint["Aliases"] = json!([&[identity.service.clone()][..], &on.aliases].concat());
        } else if identity.role.is_member() && name != "bridge" {
            let mut aliases = vec![project.name_of(unit)];
            if !unit.behind_front {
                aliases.push(identity.service.clone());
                aliases.extend(on.aliases);
                let replica_name = project.replica_name(&identity.service, identity.replica);
                aliases.extend(service.container_name.is_some().then_some(replica_name));
            }
            endpoint["Aliases"] = json!(aliases);
            endpoint["MacAddress"] = json!(on.mac_address.or(service.mac_address.clone().filter(|_| index == 0)));
            endpoint["IPAMConfig"] = some(compact(json!({"IPv4Address": on.ipv4_address,
                "IPv6Address": on.ipv6_address, "LinkLocalIPs": some(on.link_local_ips)})));
        }
        (name, compact(endpoint))
    });
    each.collect()
}

/// Those of a unit's [`endpoints`] that it is created in. Before API 1.44 that can be only one.
pub(crate) fn at_creation(endpoints: &[(String, Value)], version: Version) -> &[(String, Value)] {
    if version.has(44) { endpoints } else { &endpoints[..endpoints.len().min(1)] }
}

fn links(project: &Project, unit: &UnitSpec, around: &Surroundings) -> Vec<String> {
    let split =
        |link: &'_ String| link.split_once(':').map_or((link.clone(), link.clone()), |(a, b)| (a.into(), b.into()));
    let mut links = vec![];
    for (service, alias) in unit.service.links.iter().map(split) {
        for name in around.linked.get(&service).into_iter().flatten() {
            let short = name.strip_prefix(&format!("{}-", project.name)).unwrap_or(name);
            links.extend([&alias, short, name].map(|alias| format!("{name}:{alias}")));
        }
    }
    links.extend(unit.service.external_links.iter().map(split).map(|(name, alias)| format!("{name}:{alias}")));
    links
}

/// `HOST=ADDRESS` entries as the engine spells them.
pub(crate) fn extra_hosts(entries: &[String]) -> Vec<String> {
    entries.iter().map(|entry| entry.replacen('=', ":", 1).replace(['[', ']'], "")).collect()
}

/// Adds all that concerns networks to the request `body`.
pub(super) fn add(body: &mut Value, unit: &UnitSpec, around: &Surroundings, endpoints: &[(String, Value)]) {
    let service = &unit.service;
    let main = endpoints.first();
    if let Some(beside) = &unit.beside {
        body["HostConfig"]["NetworkMode"] = json!(format!("container:{}", beside.id));
        return;
    }
    let mode = around.namespace(service.network_mode.as_deref()).or(main.map(|main| main.0.clone()));
    let mode = mode.unwrap_or_else(|| "none".into());
    // Newer engines answer for a host name too.
    body["Hostname"] = json!(service.hostname.as_ref().filter(|name| !names_of_front(unit).contains(name)));
    body["Domainname"] = json!(service.domainname);
    if main.is_some() {
        body["NetworkingConfig"]["EndpointsConfig"] = at_creation(endpoints, around.version).iter().cloned().collect();
    }
    if !around.version.has(44) && unit.identity.role.is_member() {
        body["MacAddress"] = main.map_or(json!(service.mac_address), |main| main.1["MacAddress"].clone());
    }
    // Behind another's network `expose` only names ports for templates and checks, and the engine refuses it.
    if !mode.starts_with("container:") {
        let ports = service.container_ports().into_iter();
        let exposed = ports.map(|(port, protocol)| (format!("{port}/{protocol}"), json!({})));
        body["ExposedPorts"] = some(exposed.collect::<Value>());
    }
    let host = &mut body["HostConfig"];
    host["NetworkMode"] = json!(mode);
    host["PortBindings"] = some(port_bindings(unit));
    host["Dns"] = some(&service.dns);
    host["DnsOptions"] = some(&service.dns_opt);
    host["DnsSearch"] = some(&service.dns_search);
    host["ExtraHosts"] = some([extra_hosts(&service.extra_hosts), own_hosts(unit)].concat());
}

fn names_of_front(unit: &UnitSpec) -> Vec<&String> {
    let service = &unit.service;
    let aliases = service.networks.values().flatten().flat_map(|on| &on.aliases);
    let names = [&unit.identity.service].into_iter().chain(aliases).chain(&service.container_name);
    names.filter(|_| unit.behind_front).collect()
}

/// A check that asks for the service by its name means this very replica, and not one that is ready already.
fn own_hosts(unit: &UnitSpec) -> Vec<String> {
    let checks = unit.service.healthcheck.iter().chain(&unit.prepared.healthcheck).flat_map(|check| &check.test);
    let texts = Vec::from_iter(checks.chain(unit.service.octocompose.health.iter().flat_map(|step| &step.args)));
    let is_in_name = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    let is_asked = |name: &&String| texts.iter().any(|text| text.split(|it| !is_in_name(it)).any(|word| word == *name));
    names_of_front(unit).into_iter().filter(is_asked).map(|name| format!("{name}:127.0.0.1")).collect()
}

fn port_bindings(unit: &UnitSpec) -> Map<Vec<Value>> {
    let mut bindings = Map::<Vec<_>>::new();
    for port in &unit.service.ports {
        let is_fronts = unit.behind_front && port.fixed().is_some() && port.protocol != Some(Protocol::Sctp);
        if !(is_fronts || (port.is_tcp() && unit.fronted.contains(&port.target))) {
            let [ip, published] = [&port.host_ip, &port.published].map(|text| text.as_deref().unwrap_or_default());
            let key = format!("{}/{}", port.target, port.protocol.unwrap_or_default());
            bindings.entry(key).or_default().push(json!({"HostIp": ip, "HostPort": published}));
        }
    }
    for port in &unit.fronted {
        bindings.insert(format!("{port}/tcp"), vec![json!({"HostIp": "127.0.0.1", "HostPort": ""})]);
    }
    bindings
}

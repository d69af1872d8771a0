//! The host names that the cluster's DNS doesn't have, such as those with an underscore, and a service's own.
//!
//! A pod's `hostAliases` take no underscore either, so such a pod gets a file of its own as `/etc/hosts`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{HostAlias, Service, VolumeMount};
use octo_core::model::Map;
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::dns_label;

use super::bound::Content;
use super::mounts::private_name;
use super::setup::{Setup, Task};
use super::{Translation, members, network};
use crate::api::Marks;
use crate::names::{HOSTS, is_host_name};

const HOSTS_FILE: &str = "/etc/hosts";
/// A connection to it fails at once, and sends nothing.
const NOWHERE: &str = "255.255.255.255";

/// A Service with names that only a pod's own file can give it.
#[derive(Clone)]
pub(crate) struct Host {
    /// The Service's own name.
    service: String,
    /// Unset while it is only rendered.
    pub address: Option<String>,
    names: Vec<String>,
}

impl Host {
    pub fn of(service: &Service) -> Option<Self> {
        let names = Some(service.annotation(HOSTS)).filter(|names| !names.is_empty())?;
        let address = service.spec.as_ref()?.cluster_ip.clone();
        let names = names.split(' ').map(str::to_owned).collect();
        (address.as_deref() != Some(network::HEADLESS)).then(|| Self {
            service: service.name().to_owned(),
            address,
            names,
        })
    }

    /// Keeps `names` from being looked up in the cluster's DNS. A pod can have only one entry for an address.
    pub fn nowhere(names: Vec<String>) -> Option<Self> {
        Some(Self { service: names.first()?.clone(), address: Some(NOWHERE.to_owned()), names })
    }

    pub fn name(&self) -> &str {
        self.names.first().unwrap_or(&self.service)
    }

    pub fn is_meant_by(&self, alias: &HostAlias) -> bool {
        let is_loopback = alias.ip.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let meant = if alias.ip == NOWHERE { usize::MAX } else { 1 };
        !is_loopback && alias.hostnames.iter().flatten().take(meant).any(|name| name == self.name())
    }

    /// The address that a pod's `alias` has for it.
    pub fn address_in<'a>(&self, alias: &'a HostAlias) -> Option<&'a str> {
        Some(alias.ip.as_str()).filter(|address| self.is_meant_by(alias) && *address != NOWHERE)
    }

    fn alias(&self) -> Option<HostAlias> {
        let names = self.names.iter().filter(|name| is_host_name(name)).cloned().collect();
        Some(HostAlias { ip: self.address.clone()?, hostnames: Some(names) })
    }

    /// Those of its names that `hostAliases` doesn't give a pod.
    fn further_names(&self, is_rendered: bool) -> Vec<&str> {
        let is_lacking = |name: &&String| !is_host_name(name) || (is_rendered && **name != self.service);
        self.names.iter().filter(is_lacking).map(String::as_str).collect()
    }
}

/// The places at which `host` stands in `text` as a word of its own, by the text after it.
pub(crate) fn after_mentions<'a>(text: &'a str, host: &'a str) -> impl Iterator<Item = &'a str> {
    let is_in_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let places = text.match_indices(host).filter(move |(at, _)| !text[..*at].ends_with(is_in_name));
    places.map(move |(at, _)| &text[at + host.len()..]).filter(move |rest| !rest.starts_with(is_in_name))
}

impl Translation<'_> {
    /// The pod's own names by which it reaches itself. Its Service would lead nowhere until it is ready.
    fn own_names(&self) -> BTreeSet<String> {
        let unit = self.unit;
        if unit.identity.role != Role::Service || unit.prepared.config.is_none() {
            return BTreeSet::new();
        }
        let checks = Vec::from_iter(members(unit).flat_map(|member| {
            let steps = member.probes.iter().map(|probe| probe.step.args.join(" "));
            steps.chain([member.prepared.healthcheck_of(&member.service).test.join(" ")])
        }));
        let settings = Vec::from_iter(members(unit).flat_map(|member| self.settings_of(member)));
        // One of several replicas may well mean the others.
        let is_alone = unit.replicas == 1 && unit.service.octocompose.kubernetes.autoscale.is_none();
        let has_port =
            |rest: &str| rest.strip_prefix(':').is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()));
        let is_used = |name: &String| {
            checks.iter().any(|text| after_mentions(text, name).next().is_some())
                || (is_alone && settings.iter().any(|text| after_mentions(text, name).any(has_port)))
        };
        network::host_names(unit).into_iter().filter(is_used).collect()
    }

    fn settings_of(&self, member: &UnitSpec) -> Vec<String> {
        let service = &member.service;
        let sources = service.volumes.iter().filter_map(|mount| self.inputs.content.get(mount.source.as_ref()?));
        let copied =
            sources.filter_map(|content| if let Content::Copied(copied) = content { Some(copied) } else { None });
        let files = copied.flat_map(|copied| &copied.files).map(|file| &file.content);
        let files = files.chain(member.files.iter().map(|file| &file.content));
        let inline = service.octocompose.kubernetes.files.values().flatten().filter_map(|file| file.text.clone());
        let texts = files.filter_map(|content| String::from_utf8(content.clone()).ok()).chain(inline);
        texts.chain(service.argv()).chain(service.variables().map(|(_, value)| value.to_owned())).collect()
    }

    /// The pod's `hostAliases`.
    pub(super) fn host_aliases(&self) -> Vec<HostAlias> {
        let mut own = Map::<Vec<String>>::new();
        for (host, address) in self.unit.service.extra_hosts.iter().filter_map(|entry| entry.split_once('=')) {
            if let Ok(address) = address.trim_matches(['[', ']']).parse::<IpAddr>() {
                own.entry(address.to_string()).or_default().push(host.to_lowercase());
            }
        }
        // Without a set-up nothing can write the pod's own address into the file.
        if members(self.unit).any(|member| member.prepared.config.as_ref().is_some_and(|image| !image.shell)) {
            let checked = self.own_names().into_iter().filter(|name| is_host_name(name) && self.is_checked_at(name));
            checked.for_each(|name| own.entry("127.0.0.1".to_owned()).or_default().push(name));
        }
        let own = own.into_iter().map(|(ip, names)| HostAlias { ip, hostnames: Some(names) });
        own.chain(self.inputs.hosts.iter().filter_map(Host::alias)).collect()
    }

    fn is_checked_at(&self, name: &str) -> bool {
        let check = |member: &UnitSpec| member.prepared.healthcheck_of(&member.service).test.join(" ");
        members(self.unit).any(|member| after_mentions(&check(member), name).next().is_some())
    }

    /// The mount of the container's own `/etc/hosts`, if it needs one.
    pub(super) fn hosts_file(&mut self, member: &UnitSpec, setup: &mut Setup) -> Option<VolumeMount> {
        let is_mounted = member.service.volumes.iter().any(|mount| mount.target == HOSTS_FILE);
        member.prepared.config.as_ref().filter(|_| !is_mounted)?;
        let inputs = self.inputs;
        let further = inputs.hosts.iter().map(|host| (host, host.further_names(inputs.is_rendered).join(" ")));
        let further = Vec::from_iter(further.filter(|(_, names)| !names.is_empty()));
        let mount = if setup.is_possible {
            self.written_by_setup(member, &further, setup)?
        } else {
            self.written_here(&further)?
        };
        Some(VolumeMount { mount_path: HOSTS_FILE.to_owned(), ..mount })
    }

    fn written_by_setup(
        &mut self,
        member: &UnitSpec,
        further: &[(&Host, String)],
        setup: &mut Setup,
    ) -> Option<VolumeMount> {
        let own = Vec::from_iter(self.own_names()).join(" ");
        let mut entries = Vec::from_iter((!own.is_empty()).then(|| ["self".to_owned(), own]));
        for (host, names) in further {
            let place = host.address.as_ref().map_or_else(|| host.service.clone(), |address| format!("@{address}"));
            entries.push([place, names.clone()]);
        }
        if entries.is_empty() {
            return None;
        }
        let room = self.scratch(private_name("hosts", member, HOSTS_FILE), false, None);
        let file = format!("{}/hosts", setup.see(&room));
        setup
            .add(Task::Hosts, &Vec::from_iter([&file].into_iter().chain(entries.iter().flatten()).map(String::as_str)));
        Some(VolumeMount { sub_path: Some("hosts".to_owned()), ..room })
    }

    /// Such a file can't have the pod's own host name, which is only known once it runs.
    fn written_here(&mut self, further: &[(&Host, String)]) -> Option<VolumeMount> {
        let line = |(host, names): &(&Host, String)| Some(format!("{} {names}\n", host.address.as_ref()?));
        let lines = Some(further.iter().filter_map(line).collect::<String>()).filter(|lines| !lines.is_empty())?;
        let checked = self.own_names().into_iter().filter(|name| self.is_checked_at(name));
        let own: String = checked.map(|name| format!(" {name}")).collect();
        let alias = |alias: HostAlias| format!("{} {}\n", alias.ip, alias.hostnames.unwrap_or_default().join(" "));
        let aliases: String = self.host_aliases().into_iter().map(alias).collect();
        let text = format!("127.0.0.1 localhost{own}\n::1 localhost\n{aliases}{lines}");
        Some(self.own_file(false, 0o644, "hosts", text.into_bytes()))
    }

    pub(super) fn host_name(&self) -> (Option<String>, Option<String>) {
        match self.scope.subdomain() {
            _ if self.kind == crate::api::Kind::StatefulSet => (None, None),
            Some(subdomain) if self.unit.identity.role == Role::Service => {
                (Some(dns_label(&self.unit.identity.service)), Some(subdomain))
            }
            _ => (self.unit.service.hostname.as_deref().map(dns_label), None),
        }
    }
}

//! `.service` and `.endpoints`: where a service listens and finds its files, and how others reach it.

use std::rc::Rc;

use super::value::{Object, Value};
use super::{Context, Fault, Outcome, Scope};
use crate::config::keys::{ROOT, SERVICE};
use crate::config::limits::Reports;
use crate::config::typed::Reader;
use crate::deferred::Value as Late;
use crate::model::{FileReference, Map, Mount, MountKind, Service};
use crate::operator::{Layout, Placement};
use crate::text::{address, dns_label};
use crate::{Error, Result};

const LOOPBACK: &str = "127.0.0.1";
const EVERY_ADDRESS: &str = "0.0.0.0";

impl Context<'_> {
    /// The keys of a service that decide its addresses.
    pub(in crate::config) fn shape(&self, index: usize) -> Result<Rc<Service>> {
        let slot = &self.services[index];
        if let Some(shape) = slot.shape.get() {
            return Ok(shape.clone());
        }
        let mut reports = Reports::default();
        let mut reader = Reader::new(self, Scope::of(index), &mut reports);
        let mut shape = Service {
            ports: reader.typed_at(&slot.node, &SERVICE, &["ports"]),
            expose: reader.typed_at(&slot.node, &SERVICE, &["expose"]),
            scale: reader.typed_at(&slot.node, &SERVICE, &["scale"]),
            network_mode: reader.typed_at(&slot.node, &SERVICE, &["network_mode"]),
            ..Service::default()
        };
        shape.deploy.replicas = reader.typed_at(&slot.node, &SERVICE, &["deploy", "replicas"]);
        shape.deploy.update_config = reader.typed_at(&slot.node, &SERVICE, &["deploy", "update_config"]);
        shape.octocompose.external = reader.typed_at(&slot.node, &SERVICE, &["octocompose", "external"]);
        reports.errors.into_iter().next().map_or(Ok(()), Err)?;
        if let Some((copy, placement)) = self.merged.copy.as_ref().zip(slot.placement) {
            copy.move_ports(&mut shape, placement)?;
        }
        Ok(slot.shape.get_or_init(|| Rc::new(shape)).clone())
    }

    fn placement(&self, index: usize) -> Result<&Placement> {
        self.services[index].placement.ok_or_else(|| {
            Error::config("addresses and paths can't be used here: this key is read before the operator is known")
        })
    }

    /// The container ports of a service. Finding them takes time for each, so that is paid for.
    fn container_ports(&self, shape: &Service) -> Result<Vec<u16>> {
        let ports = shape.container_ports();
        self.budget.spend(ports.len() + shape.ports.len() + shape.expose.len(), 0)?;
        Ok(ports.into_iter().map(|(port, _)| port).collect())
    }

    pub(super) fn port_names(&self, index: usize) -> Result<Vec<String>> {
        let shape = self.shape(index)?;
        let named: Map<u16> = shape.ports.iter().filter_map(|port| Some((port.name.clone()?, port.target))).collect();
        let unnamed =
            self.container_ports(&shape)?.into_iter().filter(|port| !named.values().any(|known| known == port));
        let names: std::collections::BTreeSet<String> =
            unnamed.map(|port| port.to_string()).chain(named.keys().cloned()).collect();
        Ok(names.into_iter().collect())
    }

    /// The container port with this name or number, or the first.
    fn find_port(&self, shape: &Service, key: Option<&str>) -> Result<Option<u16>> {
        let named =
            shape.ports.iter().find(|port| key.is_some() && port.name.as_deref() == key).map(|port| port.target);
        let mut ports = self.container_ports(shape)?.into_iter();
        Ok(named.or_else(|| ports.find(|port| key.is_none_or(|key| key.parse() == Ok(*port)))))
    }

    /// Whether each replica listens on a port of its own, which is chosen when it starts.
    fn is_chosen(&self, index: usize, target: u16) -> Result<bool> {
        Ok(self.placement(index)?.picked_from(&*self.shape(index)?, target).is_some()
            || self.is_behind_front(index, target)?)
    }

    fn is_behind_front(&self, index: usize, target: u16) -> Result<bool> {
        let (placement, shape) = (self.placement(index)?, self.shape(index)?);
        let is_job = self.wiring.get().is_some_and(|wiring| wiring.jobs.contains(&index));
        let fronted = || placement.front_ports(&shape).iter().any(|port| port.target == target);
        Ok(placement.layout.is_host() && !is_job && fronted())
    }

    pub(super) fn own(&self, index: usize, key: &str, scope: Scope) -> Outcome<Option<Value>> {
        Ok(Some(match key {
            "name" | "Name" => Value::string(self.services[index].name),
            "replica" => self.replica(scope)?,
            "port" => return self.own_port(index, None, scope),
            "host" => Value::string(self.own_host(index)?),
            "address" => {
                let Some(port) = self.own_port(index, None, scope)? else { return Ok(None) };
                Value::string(address(&self.own_host(index)?, port.text().unwrap_or_default()))
            }
            "ports" => Object::Ports.into(),
            "volumes" => Object::Mounted("volumes").into(),
            "secrets" => Object::Mounted("secrets").into(),
            "configs" => Object::Mounted("configs").into(),
            _ => return Ok(None),
        }))
    }

    /// The address on which a replica must listen: that of its first port.
    fn own_host(&self, index: usize) -> Result<String> {
        if !self.placement(index)?.layout.is_host() {
            return Ok(EVERY_ADDRESS.to_owned());
        }
        let shape = self.shape(index)?;
        let Some(first) = self.find_port(&shape, None)? else { return Ok(LOOPBACK.to_owned()) };
        if self.is_behind_front(index, first)? {
            return Ok(LOOPBACK.to_owned());
        }
        Ok(shape.published_host(first).map_or(LOOPBACK.to_owned(), |host| host.to_string()))
    }

    fn replica(&self, scope: Scope) -> Result<Value> {
        self.require_own("a replica's number", scope)?;
        Ok(scope.replica.map_or_else(|| Value::string(Late::Replica.placeholder()), Value::plain))
    }

    fn require_own(&self, what: &str, scope: Scope) -> Result<()> {
        match scope.service.filter(|service| scope.viewer != Some(*service)) {
            Some(owner) => Err(Error::config(format!(
                "{what} is known only inside `{}`, but this value is read from outside",
                self.services[owner].name
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn own_port(&self, index: usize, key: Option<&str>, scope: Scope) -> Outcome<Option<Value>> {
        let shape = self.shape(index)?;
        let Some(target) = self.find_port(&shape, key)? else { return Ok(None) };
        if self.placement(index)?.picked_from(&shape, target).is_some() {
            self.require_own("a port that is picked from a range", scope)?;
        }
        Ok(Some(match scope.viewer == Some(index) && self.is_chosen(index, target)? {
            true => Value::string(Late::Port(target).placeholder()),
            false => Value::plain(self.placement(index)?.service_port(&shape, target)),
        }))
    }

    /// The paths at which a service finds its `volumes`, `secrets` or `configs`.
    pub(super) fn mounted(&self, index: usize, section: &str, scope: Scope) -> Result<Map<String>> {
        let (node, layout) = (&self.services[index].node, &self.placement(index)?.layout);
        let mut reports = Reports::default();
        let mut reader = Reader::new(self, Scope::of(index), &mut reports);
        let mut paths = Map::new();
        if section == "volumes" {
            for mount in reader.typed_at::<Vec<Mount>>(node, &SERVICE, &[section]) {
                let path = match (layout, mount.named_volume(), &mount.source) {
                    (Layout::Host { volumes, .. }, Some(name), _) => {
                        let path = volumes.join(name).to_string_lossy().into_owned();
                        match reader.typed_at(
                            &self.merged.tree,
                            &ROOT,
                            &["volumes", name, "octocompose", "per_replica"],
                        ) {
                            true => format!("{path}/{}", self.replica(scope)?.text().unwrap_or_default()),
                            false => path,
                        }
                    }
                    (Layout::Host { .. }, None, Some(source)) if mount.kind == Some(MountKind::Bind) => source.clone(),
                    (Layout::Host { .. }, ..) => continue,
                    _ => mount.target.clone(),
                };
                paths.insert(mount.named_volume().unwrap_or(&mount.target).to_owned(), path);
            }
        } else {
            for file in reader.typed_at::<Vec<FileReference>>(node, &SERVICE, &[section]) {
                let path = match (layout.is_host(), file.target.as_deref().unwrap_or(&file.source)) {
                    (true, _) => {
                        self.require_own("the path of a file", scope)?;
                        format!("{}/{section}/{}", Late::Files.placeholder(), file.source)
                    }
                    (false, target) if target.starts_with('/') => target.to_owned(),
                    (false, target) if section == "secrets" => format!("/run/secrets/{target}"),
                    (false, target) => format!("/{target}"),
                };
                paths.entry(file.source).or_insert(path);
            }
        }
        self.budget.spend(paths.len() * 16, 0)?;
        reports.errors.into_iter().next().map_or(Ok(paths), Err)
    }

    pub(super) fn endpoint(
        &self,
        index: usize,
        replica: Option<u32>,
        key: &str,
        scope: Scope,
    ) -> Outcome<Option<Value>> {
        let first = || self.reach(index, replica, None, scope);
        Ok(match key {
            "host" if self.is_near(index, scope)? && self.placement(index)?.layout.is_host() => {
                let first = self.reach(index, None, None, scope)?;
                Some(Value::string(first.map_or(LOOPBACK.to_owned(), |(host, _)| host)))
            }
            "host" if self.is_near(index, scope)? => Some(Value::string(self.near_host(index, replica)?)),
            "host" => first()?.map(|(host, _)| Value::string(host)),
            "port" => first()?.map(|(_, port)| Value::plain(port)),
            "address" => first()?.map(|(host, port)| Value::string(address(&host, port))),
            "ports" => Some(Object::EndpointPorts(index, replica).into()),
            "instances" if replica.is_none() => {
                let count = self.shape(index)?.replicas();
                self.budget.spend(count as usize, 0)?;
                Some(Value::List(Rc::new(
                    (0..count).map(|replica| Object::Endpoint(index, Some(replica)).into()).collect(),
                )))
            }
            _ => None,
        })
    }

    /// Whether the service runs on the same target as the one that reads the template.
    fn is_near(&self, index: usize, scope: Scope) -> Outcome<bool> {
        let slot = &self.services[index];
        if self.shape(index)?.octocompose.external {
            let error = Error::config(format!("`{}` is external, so it has no endpoint", slot.name));
            return Err(error.with_hint("write its address in the `data` that it provides").into());
        }
        match scope.viewer.map_or("", |viewer| &self.services[viewer].target) == slot.target {
            false if scope.only_shown => Err(Fault::PerService),
            near => Ok(near),
        }
    }

    fn near_host(&self, index: usize, replica: Option<u32>) -> Result<String> {
        let shape = self.shape(index)?;
        let Layout::Network { instance_host, dns_labels } = &self.placement(index)?.layout else {
            return Ok(LOOPBACK.to_owned());
        };
        let name = shape.network_owner().unwrap_or(self.services[index].name);
        let name = if *dns_labels { dns_label(name) } else { name.to_owned() };
        Ok(replica.map_or(name.clone(), |replica| {
            let host = instance_host.replace("{service}", &name).replace("{replica}", &replica.to_string());
            host.replace("{number}", &(replica + 1).to_string())
        }))
    }

    /// The host and port at which the viewer reaches a port of the service. `None` if it has no such port.
    pub(super) fn reach(
        &self,
        index: usize,
        replica: Option<u32>,
        key: Option<&str>,
        scope: Scope,
    ) -> Outcome<Option<(String, u16)>> {
        let (name, near) = (self.services[index].name, self.is_near(index, scope)?);
        let (placement, shape) = (self.placement(index)?, self.shape(index)?);
        let Some(target) = self.find_port(&shape, key)? else { return Ok(None) };
        let refuse = |message: String, hint: String| Err(Error::config(message).with_hint(hint).into());
        if placement.picked_from(&shape, target).is_some() {
            let message =
                format!("the port {target} of `{name}` is picked when it starts, so no other service knows it");
            return refuse(message, "publish it on one fixed port".to_owned());
        }
        if replica.is_some() && shape.replicas() > 1 && (!near || self.is_behind_front(index, target)?) {
            let message = format!("from here, the replicas of `{name}` have no ports of their own");
            return refuse(message, format!("use `.endpoints.{name}.address`, which reaches all of them"));
        }
        let published = shape.ports.iter().find(|port| port.target == target && port.fixed().is_some());
        let bound = published.and_then(|port| port.host_ip.as_deref()).filter(|ip| !["0.0.0.0", "::"].contains(ip));
        let viewer = scope.viewer.map_or(self.home, |viewer| self.services[viewer].placement);
        let same_host = placement.capabilities.front && viewer.is_some_and(|viewer| viewer.layout.is_host());
        let port = match published.and_then(|port| port.fixed()) {
            _ if near && !placement.layout.is_host() => return Ok(Some((self.near_host(index, replica)?, target))),
            _ if near || (same_host && placement.layout.is_host()) => placement.service_port(&shape, target),
            Some(port) => port,
            None => {
                let message = format!("`{name}` runs on another target, and doesn't publish its port {target}");
                return refuse(message, format!("add `ports: [\"{target}:{target}\"]` to `{name}`"));
            }
        };
        let loopback_only = bound.and_then(|ip| ip.parse().ok()).is_some_and(|ip: std::net::IpAddr| ip.is_loopback());
        match (bound, &placement.address) {
            _ if near || same_host => Ok(Some((bound.unwrap_or(LOOPBACK).to_owned(), port))),
            _ if loopback_only => {
                let message =
                    format!("`{name}` runs on another target, and publishes port {port} only on its loopback");
                refuse(message, "publish it on an address that the other target can reach".to_owned())
            }
            (_, Some(address)) => Ok(Some((address.trim_matches(['[', ']']).to_owned(), port))),
            (Some(ip), None) => Ok(Some((ip.to_owned(), port))),
            (None, None) => {
                let key = match self.services[index].target.as_str() {
                    "" => "octoctl.engine.address".to_owned(),
                    target => format!("octoctl.targets.{target}.address"),
                };
                let message = format!("`{name}` runs on another target, whose address isn't known");
                refuse(message, format!("set `{key}` to the host at which its published ports are reached"))
            }
        }
    }
}

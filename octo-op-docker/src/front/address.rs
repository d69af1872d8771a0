//! Keeps a service's address when its name passes to or from a front, as a proxy such as nginx looks it up only once.
//!
//! Docker lets a container ask for an address only in a subnet that the user has chosen. Otherwise it gives out the
//! lowest free one, so helpers hold those below for a moment.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use bollard::models::ContainerInspectResponse;
use futures::future::join_all;
use octo_core::model::Map;
use octo_core::operator::front::Task;
use octo_core::{Error, Result, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::channel::Channel;
use crate::client::encoded;
use crate::notes::Topic;
use crate::project::Project;

const MOST_HELPERS: usize = 32;

/// What a service's name leads to.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Holder {
    Front,
    Replica,
}

/// The addresses that a service's name last had.
#[derive(Serialize, Deserialize)]
struct Vacated {
    holder: Holder,
    time: Timestamp,
    /// By the network's id.
    addresses: Map<Ipv4Addr>,
    /// Further replicas had the name too, and only one address can be kept.
    had_others: bool,
}

fn addresses(seen: &ContainerInspectResponse) -> Map<Ipv4Addr> {
    let endpoints = seen.network_settings.iter().flat_map(|settings| &settings.networks).flatten();
    endpoints.filter_map(|(_, on)| Some((on.network_id.clone()?, on.ip_address.as_ref()?.parse().ok()?))).collect()
}

fn address_in(text: &Value) -> Option<Ipv4Addr> {
    text.as_str()?.split('/').next()?.parse().ok()
}

/// How many addresses of `network` the engine gives out before `wanted`. `None` if that is taken.
fn free_below(network: &Value, wanted: Ipv4Addr) -> Option<usize> {
    let members = network["Containers"].as_object().into_iter().flat_map(|members| members.values());
    let mut taken: BTreeSet<Ipv4Addr> = members.filter_map(|member| address_in(&member["IPv4Address"])).collect();
    let pool = network["IPAM"]["Config"].as_array()?.iter().find(|pool| address_in(&pool["Subnet"]).is_some())?;
    let subnet = address_in(&pool["Subnet"])?;
    let first = address_in(&pool["IPRange"]).unwrap_or(subnet);
    let gateway = address_in(&pool["Gateway"]).unwrap_or(Ipv4Addr::from_bits(first.to_bits() | 1));
    let reserved = pool["AuxiliaryAddresses"].as_object().into_iter().flat_map(|reserved| reserved.values());
    taken.extend(reserved.filter_map(address_in).chain([subnet, gateway]));
    (!taken.contains(&wanted)).then(|| (first..wanted).filter(|address| !taken.contains(address)).count())
}

impl Project {
    /// Call it before the container that has the service's name ends.
    pub fn note_addresses(&self, service: &str, seen: &ContainerInspectResponse, holder: Holder) {
        let addresses = addresses(seen);
        let earlier = self.vacated(service).filter(|_| holder == Holder::Replica);
        let is_fronts = earlier.as_ref().is_some_and(|earlier| earlier.holder == Holder::Front);
        let is_another =
            |earlier: Vacated| earlier.addresses.keys().eq(addresses.keys()) && earlier.addresses != addresses;
        let vacated =
            Vacated { holder, time: Timestamp::now(), had_others: earlier.is_some_and(is_another), addresses };
        if self.front.is_some() && !vacated.addresses.is_empty() && !is_fronts {
            self.notes.try_write(Topic::Addresses, service, &vacated);
        }
    }

    fn vacated(&self, service: &str) -> Option<Vacated> {
        serde_json::from_str(&self.notes.get(Topic::Addresses, service)?).ok()
    }

    /// Starts the container that has the service's name from now on.
    pub async fn start_as_heir(&self, service: &str, id: &str, name: &str, heir: Holder) -> Result<()> {
        let vacated =
            self.vacated(service).filter(|it| self.front.is_some() && [it.holder, heir].contains(&Holder::Front));
        let mut known = Map::new();
        let mut helpers = vec![];
        for (network, address) in vacated.iter().flat_map(|vacated| &vacated.addresses) {
            let found = self.client.get(format!("/networks/{}", encoded(network)), "inspect a network").await?;
            let Some(found) = found else { continue };
            if self.has_member_since(&found, vacated.as_ref().map(|vacated| vacated.time)).await? {
                known.insert(network.clone(), *address);
                helpers.extend(self.occupy(service, network, free_below(&found, *address).unwrap_or_default()).await);
            }
        }
        let started = self.start(id, name).await;
        join_all(helpers.iter().map(|(helper, _)| self.delete(helper, false)).collect::<Vec<_>>()).await;
        started?;
        self.notes.forget(Topic::Addresses, service)?;
        if known.is_empty() {
            return Ok(());
        }
        let present = self.inspect(id).await?.as_ref().map(addresses).unwrap_or_default();
        let has_moved = known.iter().any(|(network, address)| present.get(network).is_some_and(|it| it != address));
        if has_moved || vacated.is_some_and(|vacated| vacated.had_others) {
            let warning = Error::failed(format!("the name {service} has lost an address that it had"));
            self.reporter.warn(warning.with_hint("restart the services that look it up only once, as nginx does"));
        }
        Ok(())
    }

    /// Whether a container of the network has run since before `time`, and so may remember an address.
    async fn has_member_since(&self, network: &Value, time: Option<Timestamp>) -> Result<bool> {
        for id in Vec::from_iter(network["Containers"].as_object().into_iter().flat_map(|members| members.keys())) {
            let started = self.start_time(id).await?.and_then(|started| started.parse::<Timestamp>().ok());
            if started.is_some() && started < time {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Starts helpers that hold the lowest `count` free addresses. If that fails, the heir only gets another address.
    async fn occupy(&self, service: &str, network: &str, count: usize) -> Vec<(String, Channel)> {
        if count == 0 || count > MOST_HELPERS {
            return vec![];
        }
        let Ok(image) = self.helper_image(service).await else { return vec![] };
        let helpers: Vec<_> = (0..count).map(|_| self.run_helper(&image, network, &Task::Idle)).collect();
        join_all(helpers).await.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_the_addresses_that_the_engine_gives_out_first() {
        let network = serde_json::json!({
            "IPAM": {"Config": [{"Subnet": "fd00::/64"}, {"Subnet": "172.18.0.0/16", "Gateway": "172.18.0.1"}]},
            "Containers": {"a": {"IPv4Address": "172.18.0.3/16"}},
        });
        let below = |last| free_below(&network, Ipv4Addr::new(172, 18, 0, last));
        assert_eq!([below(2), below(3), below(4), below(6)], [Some(0), None, Some(1), Some(3)]);
    }
}

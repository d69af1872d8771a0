//! The project's networks.

use std::collections::BTreeSet;
use std::net::IpAddr;

use bollard::models::{Network as Existing, NetworkConnectRequest, NetworkCreateRequest};
use bollard::query_parameters::ListNetworksOptions;
use octo_core::event::{Resource, Verb};
use octo_core::model::Network;
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use crate::client::{filters, found, status};
use crate::project::Project;
use crate::translate::{self, Surroundings, compact};
use crate::{labels, subnets};

/// Those that the stack's services have in one network.
type FixedAddresses<'a> = Option<&'a BTreeSet<IpAddr>>;

impl Project {
    pub fn network_name(&self, key: &str, network: &Network) -> String {
        match &self.default_network {
            Some(name) if key == "default" => name.clone(),
            _ if network.name.is_empty() => format!("{}_{key}", self.name),
            _ => network.name.clone(),
        }
    }

    pub fn network_body(&self, key: &str, network: &Network, fixed: FixedAddresses<'_>) -> Value {
        let mut labels = network.labels.clone();
        labels.extend([(labels::PROJECT.into(), self.name.clone()), (labels::NETWORK.into(), key.into())]);
        let ipam = &network.ipam;
        let pools = ipam.config.iter().map(|pool| {
            let fixed = fixed.filter(|_| pool.ip_range.is_none());
            let (range, gateway) = pool.subnet.as_deref().zip(fixed).and_then(|(subnet, fixed)| subnets::free_range(subnet, fixed)).unzip();
            json!({"Subnet": pool.subnet, "IPRange": pool.ip_range.clone().or(range), "Gateway": pool.gateway.clone().or(gateway),
                "AuxiliaryAddresses": pool.aux_addresses})
        });
        let driver = ipam.driver.as_deref().unwrap_or("default");
        let ipam = (*ipam != Default::default())
            .then(|| json!({"Driver": driver, "Config": pools.collect::<Value>(), "Options": ipam.options}));
        compact(json!({
            "Name": self.network_name(key, network),
            "CheckDuplicate": true,
            "Driver": network.driver,
            "Options": network.driver_opts,
            "Internal": network.internal,
            "Attachable": network.attachable,
            "EnableIPv4": network.enable_ipv4,
            "EnableIPv6": network.enable_ipv6,
            "IPAM": ipam,
            "Labels": labels,
        }))
    }

    pub async fn list_networks(&self, filter: (&str, String)) -> Result<Vec<Existing>> {
        let listed = self.client.api()?.list_networks(Some(ListNetworksOptions { filters: filters([filter]) })).await;
        listed.map_err(self.client.fault("list networks"))
    }

    async fn find_network(&self, name: &str) -> Result<Option<Existing>> {
        // The filter is a pattern, and matches parts of names.
        let listed = self.list_networks(("name", name.to_owned())).await?;
        Ok(listed.into_iter().find(|network| network.name.as_deref() == Some(name)))
    }

    /// Creates a network unless it exists.
    pub async fn ensure_network(&self, key: &str, network: &Network, fixed: FixedAddresses<'_>) -> Result<()> {
        let name = self.network_name(key, network);
        if self.find_network(&name).await?.is_some() {
            return Ok(());
        }
        // Docker 20.10 would make two of one name.
        let _turn = self.turn("network", &name).await;
        if self.find_network(&name).await?.is_some() {
            return Ok(());
        }
        if network.external {
            return Err(Error::not_found(format!("the external network {name} does not exist"))
                .with_hint(format!("create it with `docker network create {name}`, or remove `external`")));
        }
        let api = self.client.sending(&self.network_body(key, network, fixed))?;
        let create = async {
            match api.create_network(NetworkCreateRequest::default()).await {
                Err(error) if status(&error) == Some(409) => Ok(()),
                other => other.map(drop).map_err(self.client.fault(format!("create the network {name}"))),
            }
        };
        self.reporter.effect(Resource::Network, &name, Verb::Create, create).await
    }

    /// Before a change: makes the network what the stack says, or refuses where containers are in the way.
    pub async fn admit_network(&self, key: &str, network: &Network, fixed: FixedAddresses<'_>) -> Result<()> {
        let name = self.network_name(key, network);
        let Some(existing) = self.find_network(&name).await? else {
            return self.ensure_network(key, network, fixed).await;
        };
        let ours = existing.labels.as_ref().and_then(|labels| labels.get(labels::PROJECT)) == Some(&self.name);
        // Someone else's network is joined as it is, unless that would open up an internal one.
        let opens = network.internal && existing.internal != Some(true);
        let Some(setting) = difference(network, &existing).filter(|_| !network.external && (ours || opens)) else {
            return Ok(());
        };
        if !ours || self.is_in_use(&name).await? {
            let hint = match ours {
                true => {
                    "a network can't change under its containers: run `octoctl down`, which keeps data, and start again"
                }
                false => "it is not this project's: give ours another `name`",
            };
            return Err(Error::failed(format!("the network {name} exists with another `{setting}`")).with_hint(hint));
        }
        self.remove_network(&existing).await?;
        self.ensure_network(key, network, fixed).await
    }

    /// Whether any container is in the network. A stopped one could not start again without it.
    async fn is_in_use(&self, name: &str) -> Result<bool> {
        Ok(!self.list(vec![("network", name.into())]).await?.is_empty())
    }

    /// Connects a container to those of its networks that it has not `joined`.
    pub async fn join_networks(
        &self,
        id: &str,
        unit: &UnitSpec,
        around: &Surroundings,
        joined: &[String],
    ) -> Result<()> {
        for (name, endpoint) in translate::endpoints(self, unit, around) {
            if !joined.contains(&name) {
                let api = self.client.sending(&json!({"Container": id, "EndpointConfig": endpoint}))?;
                let connected = api.connect_network(&name, NetworkConnectRequest::default()).await;
                connected.map_err(self.client.fault(format!("connect {} to {name}", self.name_of(unit))))?;
            }
        }
        Ok(())
    }

    /// Removes the project's networks, but for those that other projects' containers are in.
    pub async fn remove_networks(&self) -> Result<()> {
        for network in self.list_networks(self.labelled(labels::PROJECT)).await? {
            if !self.is_in_use(network.name.as_deref().unwrap_or_default()).await? {
                self.remove_network(&network).await?;
            }
        }
        Ok(())
    }

    async fn remove_network(&self, network: &Existing) -> Result<()> {
        let name = network.name.as_deref().unwrap_or_default();
        let remove = async {
            let removed = self.client.api()?.remove_network(network.id.as_deref().unwrap_or_default()).await;
            found(removed).map(drop).map_err(self.client.fault(format!("remove the network {name}")))
        };
        self.reporter.effect(Resource::Network, name, Verb::Remove, remove).await
    }
}

/// The first key in which a network differs from what is wanted. What the stack leaves open is the engine's choice.
fn difference(wanted: &Network, existing: &Existing) -> Option<&'static str> {
    let pools: Vec<_> = existing.ipam.iter().flat_map(|ipam| &ipam.config).flatten().collect();
    let fits = |wanted: &Option<String>, found: &Option<String>| {
        wanted.as_ref().is_none_or(|wanted| found.as_ref().is_some_and(|found| same_address(wanted, found)))
    };
    let has_pools =
        wanted.ipam.config.iter().all(|pool| {
            pools.iter().any(|found| fits(&pool.subnet, &found.subnet) && fits(&pool.gateway, &found.gateway))
        });
    let option = |name| existing.options.as_ref().and_then(|options| options.get(name));
    let agreements = [
        ("internal", wanted.internal == existing.internal.unwrap_or_default()),
        ("driver", wanted.driver.is_none() || wanted.driver == existing.driver),
        ("enable_ipv6", wanted.enable_ipv6.is_none_or(|on| on == existing.enable_ipv6.unwrap_or_default())),
        ("ipam", has_pools),
        ("driver_opts", wanted.driver_opts.iter().all(|(name, value)| option(name).is_none_or(|found| found == value))),
    ];
    agreements.into_iter().find(|(_, agrees)| !agrees).map(|(key, _)| key)
}

/// Whether two addresses or subnets are the same, however they are spelt.
fn same_address(one: &str, other: &str) -> bool {
    let parse = |text: &str| {
        let (address, bits) = text.split_once('/').unwrap_or((text, ""));
        (address.parse::<std::net::IpAddr>().ok(), bits.parse::<u8>().ok())
    };
    let (one, other) = (parse(one), parse(other));
    one.0 == other.0 && (one.1.is_none() || one.1 == other.1)
}

//! Finds, creates and removes the containers of fronts.

use std::collections::BTreeSet;

use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as Listed, NetworkConnectRequest};
use octo_core::model::{Map, Restart};
use octo_core::operator::front::{Front, Home, Request, Task};
use octo_core::{Error, Result, text};
use serde_json::{Value, json};

use super::address::Holder;
use super::image::PROGRAM;
use crate::project::Project;
use crate::{labels, locked};

/// Where a front keeps its routes. Any image has that folder's parent, open to all.
pub(super) const STATE_DIR: &str = "/tmp/front";
/// Compose takes the lowest number for `exec`, and removes the highest first.
const NUMBER: u32 = 9999;

#[derive(Clone)]
pub(crate) struct FrontContainer {
    pub id: String,
    pub service: String,
    pub image: String,
    /// What it was created for. Only the outline is still sure to hold.
    pub plan: Front,
    state: Listed,
    networks: BTreeSet<String>,
}

impl FrontContainer {
    fn listed(summary: ContainerSummary) -> Option<Self> {
        let labels = summary.labels?;
        let networks = summary.network_settings.and_then(|settings| settings.networks).unwrap_or_default();
        Some(Self {
            id: summary.id?,
            service: labels.get(labels::SERVICE)?.clone(),
            image: summary.image_id?,
            plan: serde_json::from_str(labels.get(labels::FRONT)?).ok()?,
            state: summary.state?,
            networks: networks.into_keys().collect(),
        })
    }

    pub fn is_running(&self) -> bool {
        self.state == Listed::RUNNING
    }
}

impl Project {
    pub fn front_name(&self, service: &str) -> String {
        format!("{}-{service}-front", self.name)
    }

    pub(super) async fn front_containers(&self) -> Result<Vec<FrontContainer>> {
        let listed = self.list(vec![self.labelled(labels::PROJECT), ("label", labels::FRONT.into())]).await?;
        Ok(listed.into_iter().filter_map(FrontContainer::listed).collect())
    }

    pub(super) async fn front_container(&self, service: &str) -> Result<Option<FrontContainer>> {
        Ok(self.front_containers().await?.into_iter().find(|front| front.service == service))
    }

    /// The networks of a front by name, each with its names there. One with a way out is first.
    fn attachments<'a>(&self, home: &'a Home) -> Vec<(String, &'a [String])> {
        let mut networks = Vec::from_iter(&home.networks);
        networks.sort_by_key(|(_, network)| network.internal);
        let names = |key| home.names.get(key).map_or(&[][..], Vec::as_slice);
        networks.into_iter().map(|(key, network)| (self.network_name(key, network), names(key))).collect()
    }

    fn missing_network(&self, front: &FrontContainer) -> Option<String> {
        let mut wanted = self.attachments(front.plan.home.as_ref()?).into_iter().map(|(name, _)| name);
        wanted.find(|name| !front.networks.contains(name))
    }

    /// Why the engine shows that it can't serve, if it does.
    pub(super) fn fault_of(&self, front: &FrontContainer) -> Option<String> {
        match front.state {
            Listed::RUNNING => self.missing_network(front).map(|name| format!("its front isn't in the network {name}")),
            Listed::PAUSED => Some("its front is paused".to_owned()),
            _ => Some("its front doesn't run".to_owned()),
        }
    }

    pub(super) async fn open_front(&self, service: &str, plan: &Front, restart: Restart) -> Result<()> {
        let _turn = self.turn("front", service).await;
        let name = self.front_name(service);
        let home = plan.home.as_ref().ok_or_else(|| Error::usage("a front's container needs networks"))?;
        let existing = self.front_container(service).await?;
        if let Some(front) =
            existing.as_ref().filter(|it| it.plan.has_outline_of(plan) && self.missing_network(it).is_none())
        {
            // One whose network was made anew in the meantime doesn't start.
            let runs =
                front.is_running() || (front.state == Listed::EXITED && self.start(&front.id, &name).await.is_ok());
            if runs && self.ask_front(front, &Request::Show).await.is_ok() {
                return Ok(());
            }
        }
        // All that takes long or may fail comes before the old one goes.
        let image = self.front_image().await?;
        for (key, network) in &home.networks {
            self.ensure_network(key, network, None).await?;
        }
        let attachments = self.attachments(home);
        let body = self.front_body(service, plan, restart, &image, &attachments).await?;
        if let Some(front) = &existing {
            self.remove_front(front).await?;
        }
        let id = self.create_named(&name, None, &body).await?.ok_or_else(|| {
            Error::failed(format!("the name {name} is taken by another container")).with_hint("remove or rename that")
        })?;
        for (network, names) in attachments.iter().skip(1) {
            let api = self.client.sending(&json!({"Container": id, "EndpointConfig": {"Aliases": names}}))?;
            let connected = api.connect_network(network, NetworkConnectRequest::default()).await;
            connected.map_err(self.client.fault(format!("connect {name} to {network}")))?;
        }
        self.start_as_heir(service, &id, &name, Holder::Front).await
    }

    async fn front_body(
        &self,
        service: &str,
        plan: &Front,
        restart: Restart,
        image: &str,
        attachments: &[(String, &[String])],
    ) -> Result<Value> {
        let (network, names) = attachments.first().ok_or_else(|| Error::usage("a front's container needs networks"))?;
        let mut bindings = Map::new();
        for (port, inner) in plan.inner_ports() {
            let binding = json!([{"HostIp": port.host_ip, "HostPort": port.port.to_string()}]);
            bindings.insert(format!("{inner}/{}", port.protocol), binding);
        }
        let plan_text = json!(plan).to_string();
        // Docker would ask outside servers for the name of a replica that is down. Podman would ask only this one.
        let resolvers = if self.client.version().await?.podman { vec![] } else { vec!["127.0.0.1"] };
        Ok(json!({
            "Image": image,
            "Entrypoint": [PROGRAM],
            "Cmd": Task::Reside(STATE_DIR.into()).arguments()?,
            "User": "0:0",
            // To Compose it is a container of the service, so that its `ps`, `stop` and `down` cover it.
            "Labels": {
                labels::PROJECT: self.name,
                labels::SERVICE: service,
                labels::NUMBER: NUMBER.to_string(),
                labels::ONE_OFF: "False",
                labels::HASH: text::sha256(&plan_text),
                labels::FRONT: plan_text,
            },
            "Healthcheck": {"Test": ["NONE"]},
            "ExposedPorts": bindings.keys().map(|port| (port.clone(), json!({}))).collect::<Value>(),
            "NetworkingConfig": {"EndpointsConfig": {network: {"Aliases": names}}},
            "HostConfig": {
                "NetworkMode": network,
                "PortBindings": bindings,
                "RestartPolicy": {"Name": if restart == Restart::Always { "always" } else { "unless-stopped" }},
                "Dns": resolvers,
                "DnsOptions": ["timeout:1", "attempts:1"],
                "CapDrop": ["ALL"],
                // It opens one raw socket, and then gives up root and these with it.
                "CapAdd": ["NET_RAW", "SETGID", "SETUID"],
                "SecurityOpt": ["no-new-privileges"],
                "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0", "net.ipv4.tcp_tw_reuse": "1"},
            },
        }))
    }

    pub(super) async fn remove_front(&self, front: &FrontContainer) -> Result<()> {
        if let Some(seen) = self.inspect(&front.id).await? {
            self.note_addresses(&front.service, &seen, Holder::Front);
        }
        self.front.iter().for_each(|state| drop(locked(&state.channels).remove(&front.id)));
        self.delete(&front.id, true).await
    }

    /// Removes the fronts that no record tells of any more.
    pub async fn remove_fronts(&self) -> Result<()> {
        for front in self.front_containers().await? {
            self.remove_front(&front).await?;
        }
        Ok(())
    }
}

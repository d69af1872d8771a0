//! What a translation needs to know of the engine and of the project's other containers.

use std::collections::BTreeSet;
use std::path::PathBuf;

use octo_core::model::{Map, Service};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};

use crate::client::Version;
use crate::containers::Container;
use crate::lifecycle::Attached;
use crate::project::Project;

/// The image that a container is made from.
#[derive(Clone, Default)]
pub(crate) struct Image {
    /// Its name, or its id if the name now means another.
    pub reference: String,
    pub id: String,
    pub user: String,
    pub volumes: Vec<String>,
}

#[derive(Clone)]
pub(crate) struct Surroundings {
    pub version: Version,
    pub image: Image,
    /// By service: the id of the container that `service:NAME` and `volumes_from` mean.
    pub peers: Map<String>,
    /// By service: the names of the containers that `links` means.
    pub linked: Map<Vec<String>>,
    /// By path: the predecessor's anonymous volumes.
    pub inherited: Map<String>,
    /// Files to bind: where they are on the engine's host, and in the container.
    pub staged: Vec<(String, PathBuf)>,
    /// By bound source: where the project's file or folder is on the engine's host.
    pub parcels: Map<String>,
    pub attached: Option<Attached>,
    shared: Vec<String>,
}

impl Surroundings {
    /// As for a first start on a new engine.
    pub fn assumed(project: &Project, unit: &UnitSpec) -> Self {
        let service = &unit.service;
        let modes = [&service.network_mode, &service.ipc, &service.pid];
        let shared = modes.into_iter().filter_map(|mode| Some(mode.as_ref()?.strip_prefix("service:")?.to_owned()));
        let shared: Vec<_> = shared.collect();
        let first = |name: &str| project.replica_name(name, 0);
        let peers = shared.iter().map(String::as_str).chain(volume_lenders(service));
        let linked = service.links.iter().filter_map(|link| link.split(':').next());
        Self {
            version: Version::NEWEST,
            image: Image {
                reference: project.image_name(&unit.identity.service, service),
                id: unit.prepared.image_id.clone().unwrap_or_default(),
                ..Image::default()
            },
            peers: peers.map(|name| (name.to_owned(), first(name))).collect(),
            linked: linked.map(|name| (name.to_owned(), vec![first(name)])).collect(),
            inherited: Map::new(),
            staged: vec![],
            parcels: Map::new(),
            attached: None,
            shared,
        }
    }

    /// The ids of the containers whose namespaces the unit shares.
    pub fn shares(&self) -> BTreeSet<String> {
        self.shared.iter().filter_map(|service| self.peers.get(service).cloned()).collect()
    }

    /// A `network_mode`, `ipc` or `pid` as the engine spells it.
    pub fn namespace(&self, mode: Option<&str>) -> Option<String> {
        let peer = mode?.strip_prefix("service:").and_then(|service| self.peers.get(service));
        peer.map(|id| format!("container:{id}")).or(mode.map(str::to_owned))
    }
}

fn volume_lenders(service: &Service) -> impl Iterator<Item = &str> {
    let lenders = service.volumes_from.iter().filter(|entry| !entry.starts_with("container:"));
    lenders.filter_map(|entry| entry.split(':').next())
}

impl Project {
    /// All but the image, the files and what is inherited, which only a new container needs.
    pub async fn surroundings(&self, unit: &UnitSpec) -> Result<Surroundings> {
        let mut around = Surroundings::assumed(self, unit);
        around.version = self.client.version().await?;
        super::require_features(unit, around.version)?;
        if around.peers.is_empty() && around.linked.is_empty() {
            return Ok(around);
        }
        let mut members = self.containers(None).await?;
        members.retain(|container| container.identity().role.is_member());
        members.sort_by_key(|container| (container.is_aside(), container.identity().replica));
        for (service, id) in &mut around.peers {
            let peer = members.iter().find(|container| container.identity().service == *service).ok_or_else(|| {
                Error::failed(format!("{} needs the container of {service}, which has none", unit.identity.service))
                    .with_hint(format!("start {service} too"))
            })?;
            id.clone_from(&peer.id);
        }
        for (service, names) in &mut around.linked {
            let current = members.iter().filter(|other| other.identity().service == *service && !other.is_aside());
            let name = |other: &Container| match other.record.behind_front {
                true => self.front_name(service),
                false => other.name.clone(),
            };
            *names = current.map(name).collect();
            names.dedup();
        }
        Ok(around)
    }
}

//! A service's front: a container that has its name and its published ports, and passes traffic to its replicas.
//!
//! It faces the network, so it can't reach the engine. It is told its routes through an exec, and keeps them in its own
//! file system.

mod address;
mod channel;
mod container;
mod helper;
mod image;
mod relay;

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use async_trait::async_trait;
use octo_core::model::{Map, Protocol, Restart};
use octo_core::operator::InstanceRef;
use octo_core::operator::front::{Condition, Front, FrontPort, Fronts, Program, Reply, Request, Routing, Task};
use octo_core::{Error, Result, ipc};

pub(crate) use self::address::Holder;
use self::channel::Channel;
use self::container::FrontContainer;
pub(crate) use self::image::PROGRAM;
use crate::containers::short;
use crate::project::Project;

/// Where fronts' containers get their program from.
pub(crate) enum Source {
    Program(Program),
    /// The user's image with `octoctl` on its PATH.
    Image(String),
}

/// What an operator that runs fronts keeps.
pub(crate) struct FrontState {
    source: Source,
    /// The name of the program's image, once the engine has had it.
    sent: tokio::sync::Mutex<Option<String>>,
    /// By container id. An exec takes long to start, so each serves many requests.
    channels: Mutex<HashMap<String, Channel>>,
}

impl FrontState {
    pub fn new(source: Source) -> Self {
        Self { source, sent: tokio::sync::Mutex::default(), channels: Mutex::default() }
    }
}

impl Project {
    fn front_state(&self) -> Result<&FrontState> {
        self.front.as_ref().ok_or_else(|| Error::unsupported("this program can't run a front in a container"))
    }

    async fn routing_of(&self, front: &FrontContainer) -> Result<Routing> {
        let closed = |why: String| Routing {
            front: front.plan.clone(),
            condition: Condition::Closed(why),
            ..Routing::default()
        };
        if let Some(why) = self.fault_of(front) {
            return Ok(closed(why));
        }
        Ok(match self.ask_front(front, &Request::Show).await {
            Ok(Reply::Shown(shown)) if shown.contains_key(&front.service) => shown[&front.service].clone(),
            Ok(_) => closed("its front has no routes".to_owned()),
            Err(error) if error.kind() == octo_core::ErrorKind::Unavailable => return Err(error),
            Err(error) => closed(error.message().to_owned()),
        })
    }
}

#[async_trait]
impl Fronts for Project {
    async fn observe(&self) -> Result<Map<Routing>> {
        let fronts = self.front_containers().await?;
        let looks: Vec<_> = fronts.iter().map(|front| self.routing_of(front)).collect();
        let routings = futures::future::try_join_all(looks).await?;
        Ok(fronts.into_iter().map(|front| front.service).zip(routings).collect())
    }

    async fn open(&self, service: &str, front: &Front, restart: Restart) -> Result<()> {
        self.open_front(service, front, restart).await.map_err(|error| error.context(service))
    }

    async fn ask(&self, service: &str, request: &Request) -> Result<Option<Reply>> {
        match self.front_container(service).await?.filter(FrontContainer::is_running) {
            Some(front) => self.ask_front(&front, request).await.map(Some),
            None => Ok(None),
        }
    }

    async fn close(&self, service: &str) -> Result<()> {
        match self.front_container(service).await? {
            Some(front) => self.remove_front(&front).await,
            None => Ok(()),
        }
    }

    fn address_of(&self, port: &FrontPort) -> String {
        match port.host() {
            "0.0.0.0" | "::" => self.client.endpoint.host().to_owned(),
            address => address.to_owned(),
        }
    }

    fn host_of(&self, instance: &InstanceRef) -> String {
        // The engine's DNS knows it for as long as the container exists, whatever that is called and wherever it is.
        short(&instance.id).to_owned()
    }

    async fn ports_of(
        &self,
        instance: &InstanceRef,
        awaited: &BTreeSet<u16>,
    ) -> Result<Option<BTreeSet<(u16, Protocol)>>> {
        let ask = async {
            let mut helper = self.run_beside(instance, &Task::Ports(awaited.clone())).await?;
            ipc::read_line(&mut helper).await.map_err(|cause| Error::failed(format!("can't find its ports: {cause}")))
        };
        let before = self.start_time(&instance.id).await?;
        match ask.await {
            Ok(ports) => Ok(Some(ports)),
            Err(error) if before.is_some() && self.start_time(&instance.id).await? == before => Err(error),
            Err(_) => Ok(None),
        }
    }
}

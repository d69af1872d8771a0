//! Reaches a replica through its front or a helper, on an engine whose networks this host has no route to.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use octo_core::Result;
use octo_core::operator::front::Task;
use octo_core::operator::{InstanceRef, Route};
use tokio::io::AsyncReadExt;

use super::channel::Channel;
use crate::containers::short;
use crate::locked;
use crate::project::Project;

/// How long the connection that was made beforehand stands for the replica's present state.
const FRESH: Duration = Duration::from_secs(1);

struct Dialler {
    project: Arc<Project>,
    instance: InstanceRef,
    ip: IpAddr,
    port: u16,
}

impl Dialler {
    /// Connects from the front, or from a helper while there is none. `None` if the replica refuses.
    async fn dial(&self) -> Result<Option<Channel>> {
        let Self { project, instance, ip, port } = self;
        let front = project.front_container(&instance.unit.service).await?;
        let mut channel = match front.filter(|front| project.fault_of(front).is_none()) {
            Some(front) => project.exec_task(&front.id, &Task::Dial(short(&instance.id).into(), *port)).await?,
            None => project.run_beside(instance, &Task::Dial(ip.to_string(), *port)).await?,
        };
        Ok(channel.read_u8().await.is_ok().then_some(channel))
    }
}

impl Project {
    pub async fn route_from_there(self: Arc<Self>, instance: &InstanceRef, ip: IpAddr, port: u16) -> Result<Route> {
        let dialler = Arc::new(Dialler { project: self, instance: instance.clone(), ip, port });
        // A check takes a relay that stays open for a moment for a yes, and dialling may take longer than that.
        let first = Mutex::new(Some((dialler.dial().await?, Instant::now())));
        let pass = move |mut client| {
            let dialler = dialler.clone();
            let first = locked(&first).take().filter(|(_, made)| made.elapsed() < FRESH);
            async move {
                let mut channel = match first {
                    Some((channel, _)) => channel?,
                    None => dialler.dial().await.ok()??,
                };
                tokio::io::copy_bidirectional(&mut client, &mut channel).await.ok()
            }
        };
        Route::through(pass).await
    }
}

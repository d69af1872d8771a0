//! `forward`: services' ports on this host.

use std::net::IpAddr;
use std::time::Duration;

use octo_core::engine::Status;
use octo_core::model::{Protocol, Service, Stack};
use octo_core::{Deployment, Error, Result};
use tokio::net::{TcpListener, TcpStream};

use super::Session;
use super::change::is_local;
use super::status::started_status;
use crate::args::{Mapping, mapping};
use crate::console::Console;
use crate::console::style::one_line;

/// What leads to a service's port.
#[derive(Clone)]
enum Way {
    Here(Deployment),
    #[cfg(feature = "baremetal")]
    Through(Box<super::server::Server>),
}

/// Services, each with the ports that were named for it.
type Named = Vec<(String, Vec<Mapping>)>;

fn parse(words: &[String]) -> Result<Named> {
    let mut named: Vec<(String, Vec<Mapping>)> = vec![];
    for word in words {
        match (mapping(word), named.last_mut()) {
            (Some(mapping), Some((_, mappings))) => mappings.push(mapping),
            _ if word.contains(':') => {
                return Err(Error::usage(format!("`{word}` is not a port that follows a service"))
                    .with_hint("write `octoctl forward web 8080:80`"));
            }
            _ => named.push((word.clone(), vec![])),
        }
    }
    Ok(named)
}

fn services_of(named: &Named) -> Vec<String> {
    named.iter().map(|(service, _)| service.clone()).collect()
}

impl Session {
    pub(super) async fn forward(&self, words: &[String], address: IpAddr) -> Result<()> {
        let named = parse(words)?;
        let services = services_of(&named);
        let deployment = self.attach(&services).await?;
        let status = started_status(&deployment, &services).await?;
        let is_far = self.is_far_from(&deployment);
        let stack = async || Ok(self.load(&services).await?.stack().clone());
        self.listen(&named, &status, is_far, stack, Way::Here(deployment), address).await
    }

    #[cfg(feature = "baremetal")]
    pub(super) async fn forward_from(
        &self,
        server: super::server::Server,
        words: &[String],
        address: IpAddr,
    ) -> Result<()> {
        // Services trust loopback, and on the server every connection comes from there.
        if !address.is_loopback() {
            return Err(Error::usage("a server's processes are forwarded only to this machine's loopback")
                .with_hint("leave out --address, or publish the port"));
        }
        let named = parse(words)?;
        let services = services_of(&named);
        let asked = ["status", "--json", "--"].into_iter().chain(services.iter().map(String::as_str));
        let status: Status = server.ask(&Vec::from_iter(asked)).await?;
        if status.revision.is_none() {
            return Err(Error::no_revision(&status.project, &status.destination));
        }
        let stack = server.shipment.project.as_ref().map(|project| project.stack().clone());
        let stack = async || Ok(stack.unwrap_or_default());
        self.listen(&named, &status, true, stack, Way::Through(Box::new(server)), address).await
    }

    /// The server's end of one connection of [`Session::forward_from`].
    pub(super) async fn dial(&self, service: &str, port: u16) -> Result<()> {
        let route = self.attach(&[]).await?.reach(service, Some(port)).await?;
        let (mut from, mut to) =
            TcpStream::connect((route.host.as_str(), route.port)).await.map_err(Error::unavailable)?.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut tokio::io::stdin(), &mut to).await });
        tokio::io::copy(&mut from, &mut self.console.output().stdout).await.map(drop).map_err(Error::unavailable)
    }

    async fn listen(
        &self,
        named: &Named,
        status: &Status,
        is_far: bool,
        stack: impl AsyncFnOnce() -> Result<Stack>,
        way: Way,
        address: IpAddr,
    ) -> Result<()> {
        // A port that the user chose must be had; one from the files may give way to a free one.
        let mut forwards: Vec<(String, Mapping, bool)> = vec![];
        for (service, mappings) in named {
            forwards.extend(mappings.iter().map(|mapping| (service.clone(), *mapping, true)));
        }
        if named.is_empty() || named.iter().any(|(_, mappings)| mappings.is_empty()) {
            let stack = stack().await?;
            for running in &status.services {
                let Some(service) = stack.services.get(&running.name) else { continue };
                let asked = named.iter().any(|(name, mappings)| *name == running.name && mappings.is_empty());
                let here = !is_far && running.ports.iter().any(|port| is_local(&port.host));
                if asked || (named.is_empty() && !here && !service.ports.is_empty()) {
                    forwards
                        .extend(ports_of(service).into_iter().map(|mapping| (running.name.clone(), mapping, false)));
                }
            }
        }
        if forwards.is_empty() {
            return Err(Error::usage("there is no port that needs forwarding")
                .with_hint("name one, as in `octoctl forward web 8080:80`"));
        }
        let cancel = self.cancel()?;
        for (service, Mapping { local, target }, chosen) in forwards {
            let listener = match TcpListener::bind((address, local)).await {
                Err(_) if !chosen => TcpListener::bind((address, 0)).await,
                bound => bound,
            };
            let failed = |cause| {
                Error::failed(format!("can't listen on port {local} of {address}: {cause}"))
                    .with_hint(format!("`octoctl forward {service} :{target}` takes any free port"))
            };
            let listener = listener.map_err(failed)?;
            self.console.line(format!(
                "{} -> {}:{target}",
                listener.local_addr().map_err(failed)?,
                one_line(&service)
            ))?;
            tokio::spawn(serve(listener, way.clone(), service, target, self.console.clone()));
        }
        self.console.note("Forwarding until Ctrl-C.");
        cancel.cancelled().await;
        Ok(())
    }
}

/// A service's published TCP ports, or failing that its exposed ones.
fn ports_of(service: &Service) -> Vec<Mapping> {
    let published = service.ports.iter().filter(|port| port.is_tcp());
    let published: Vec<_> =
        published.map(|port| Mapping { local: port.fixed().unwrap_or(0), target: port.target }).collect();
    let exposed = service.container_ports().into_iter().filter(|(_, protocol)| *protocol == Protocol::Tcp);
    if published.is_empty() {
        exposed.map(|(target, _)| Mapping { local: target, target }).collect()
    } else {
        published
    }
}

async fn serve(listener: TcpListener, way: Way, service: String, target: u16, console: Console) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (way, service, console) = (way.clone(), service.clone(), console.clone());
        tokio::spawn(async move {
            let passed = match &way {
                Way::Here(deployment) => pass(client, deployment, &service, target).await,
                #[cfg(feature = "baremetal")]
                Way::Through(server) => server.pass(client, &service, target).await,
            };
            if let Err(error) = passed {
                console.warn(&error.context(format!("a connection to {service}:{target}")));
            }
        });
    }
}

/// The instance is looked up for each connection, so forwarding outlasts updates.
async fn pass(mut client: TcpStream, deployment: &Deployment, service: &str, target: u16) -> Result<()> {
    let route = deployment.reach(service, Some(target)).await?;
    let mut server = route.connect_for(&client).await.map_err(Error::unavailable)?;
    if server.peer_addr().ok() == client.local_addr().ok() {
        return Err(Error::failed("it leads back to the forwarded port").with_hint("choose another local port"));
    }
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    // How a connection ends is between its two ends.
    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    Ok(())
}

//! How this host reaches a container's port.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use bollard::models::{ContainerInspectResponse, EndpointSettings};
use octo_core::model::Protocol;
use octo_core::operator::{InstanceRef, Route};
use octo_core::{Error, Result};

use crate::observe;
use crate::project::Project;

impl Project {
    pub async fn route(&self, instance: &InstanceRef, port: u16) -> Result<Route> {
        let service = &instance.unit.service;
        let gone = || Error::not_found(format!("the container of {service} is gone"));
        let mut seen = self.inspect(&instance.id).await?.ok_or_else(gone)?;
        if let Some(owner) = network_mode(&seen).strip_prefix("container:") {
            seen = self.inspect(owner).await?.ok_or_else(gone)?;
        }
        if seen.state.as_ref().and_then(|state| state.running) != Some(true) {
            return Err(Error::failed(format!("the container of {service} is not running")));
        }
        let engine_host = self.client.endpoint.host();
        if network_mode(&seen) == "host" {
            return Ok(Route::direct(engine_host, port));
        }
        let is_on_its_host = self.client.endpoint.socket().is_some();
        let endpoints = seen.network_settings.iter().flat_map(|settings| &settings.networks).flatten();
        if let Some(address) = endpoints.filter(|_| is_on_its_host).filter_map(|(_, on)| bridged(on)).min() {
            return Ok(Route::direct(address.to_string(), port));
        }
        let loopback = |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let published = observe::published(&seen, engine_host).into_iter().find(|published| {
            (published.target, published.protocol) == (port, Protocol::Tcp)
                && (loopback(engine_host) || !loopback(&published.host))
        });
        // From there, as a firewall may keep this host from a published port.
        if (published.is_none() || !is_on_its_host)
            && let Some(project) = self.shared().filter(|_| self.front.is_some())
            && let Some(ip) = address_of(&seen)
            && (published.is_none() || self.helper_image(service).await.is_ok())
        {
            return project.route_from_there(instance, ip, port).await;
        }
        // The engine's proxy accepts a connection even when nothing listens in the container.
        published.map(|published| Route::relayed(published.host, published.port, ())).ok_or_else(|| {
            Error::unsupported(format!("port {port} of {service} can't be reached from this host"))
                .with_hint("publish it under `ports`, or check it from inside with `healthcheck`")
        })
    }
}

fn address_of(seen: &ContainerInspectResponse) -> Option<IpAddr> {
    let mut endpoints = seen.network_settings.iter().flat_map(|settings| &settings.networks).flatten();
    endpoints.find_map(|(_, on)| on.ip_address.as_ref()?.parse().ok())
}

fn network_mode(seen: &ContainerInspectResponse) -> &str {
    seen.host_config.as_ref().and_then(|host| host.network_mode.as_deref()).unwrap_or_default()
}

/// The container's address, if this host is the gateway of its network. That isn't so where the engine is rootless
/// or in a virtual machine, or for a macvlan.
fn bridged(endpoint: &EndpointSettings) -> Option<Ipv4Addr> {
    let address: Ipv4Addr = endpoint.ip_address.as_ref()?.parse().ok()?;
    // Connecting a UDP socket only looks the route up, and sends nothing.
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
    socket.connect((address, 9)).ok()?;
    let IpAddr::V4(own) = socket.local_addr().ok()?.ip() else { return None };
    let direct = match endpoint.gateway.as_ref().and_then(|gateway| gateway.parse::<Ipv4Addr>().ok()) {
        Some(gateway) => own == gateway,
        // An internal network names no gateway.
        None => i64::from((own.to_bits() ^ address.to_bits()).leading_zeros()) >= endpoint.ip_prefix_len?,
    };
    direct.then_some(address)
}

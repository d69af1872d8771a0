//! Chooses a published port from a range, which Docker does itself and Podman refuses to.

use std::collections::BTreeSet;

use octo_core::{Error, Result};
use serde_json::Value;

use crate::project::Project;

impl Project {
    /// Replaces each range of host ports in `body`, a request that creates a container, by one that no container has.
    pub async fn choose_from_ranges(&self, body: &mut Value, replica: u32) -> Result<()> {
        let Some(ports) = body.pointer_mut("/HostConfig/PortBindings").and_then(Value::as_object_mut) else {
            return Ok(());
        };
        let host_port = |binding: &Value| binding["HostPort"].as_str().unwrap_or_default().to_owned();
        let mut bindings = vec![];
        for (target, list) in ports.iter_mut() {
            let protocol = target.split_once('/').map_or("tcp", |(_, protocol)| protocol);
            bindings.extend(list.as_array_mut().into_iter().flatten().map(|binding| (protocol, binding)));
        }
        let asked: Vec<_> = bindings.iter().map(|(protocol, binding)| (*protocol, host_port(binding))).collect();
        let mut own: BTreeSet<_> = asked.iter().cloned().collect();
        for ((protocol, binding), request) in bindings.into_iter().zip(&asked) {
            let range = binding["HostPort"].as_str().and_then(|range| range.split_once('-'));
            let Some((Ok(first), Ok(last))) = range.map(|(first, last)| (first.parse(), last.parse())) else {
                continue;
            };
            let published = self.list(vec![]).await?.into_iter().flat_map(|container| container.ports).flatten();
            let taken: BTreeSet<u16> = published.filter_map(|port| port.public_port).collect();
            // Replicas are created side by side, so each begins at a place of its own.
            let each = asked.iter().filter(|other| *other == request).count();
            let mut order = (first..=last).skip(replica as usize * each).chain(first..=last);
            let is_free = |port: &u16| !taken.contains(port) && !own.contains(&(protocol, port.to_string()));
            let port: u16 = order.find(is_free).ok_or_else(|| {
                Error::failed(format!("containers have all the ports from {first} to {last}"))
                    .with_hint("publish a wider range")
            })?;
            own.insert((protocol, port.to_string()));
            binding["HostPort"] = port.to_string().into();
        }
        Ok(())
    }
}

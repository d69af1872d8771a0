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
        for binding in ports.values_mut().filter_map(Value::as_array_mut).flatten() {
            let range = binding["HostPort"].as_str().and_then(|range| range.split_once('-'));
            let Some((Ok(first), Ok(last))) = range.map(|(first, last)| (first.parse(), last.parse())) else {
                continue;
            };
            let published = self.list(vec![]).await?.into_iter().flat_map(|container| container.ports).flatten();
            let taken: BTreeSet<u16> = published.filter_map(|port| port.public_port).collect();
            // Replicas are created side by side, so each begins at a place of its own.
            let mut order = (first..=last).skip(replica as usize).chain(first..=last);
            let port: u16 = order.find(|port| !taken.contains(port)).ok_or_else(|| {
                Error::failed(format!("other containers have all the ports from {first} to {last}"))
                    .with_hint("publish a wider range")
            })?;
            binding["HostPort"] = port.to_string().into();
        }
        Ok(())
    }
}

//! The keys that keep a service from its host, which an operator without images must not ignore.

use serde_json::Value as Json;

use crate::model::Stack;
use crate::operator::{Finding, Placement};

/// The keys that isolate a service or say where its data is, and that an operator without images can't honour
/// unless it says so.
const ISOLATING: [&str; 7] =
    ["cap_drop", "read_only", "runtime", "security_opt", "user", "userns_mode", "volumes_from"];
const MOVE_IT: &str = "it needs a container; move it under `octocompose.operators.docker-compose`";

fn honours(key: &str, placement: &Placement) -> bool {
    placement.capabilities.isolates.iter().any(|honoured| honoured == key)
}

/// Whether [`unhonoured`] refuses every use of `key`.
pub(super) fn refuses(key: &str, placement: &Placement) -> bool {
    ISOLATING.contains(&key) && !honours(key, placement)
}

/// What the service, which `json` spells, asks for and an operator without images would ignore.
pub(super) fn unhonoured(stack: &Stack, name: &str, json: &Json, placement: &Placement) -> Vec<Finding> {
    let service = &stack.services[name];
    let operator = &placement.names[0];
    let keys = ISOLATING.into_iter().filter(|key| json.get(key).is_some());
    let mut found: Vec<(&str, String, &str)> =
        keys.map(|key| (key, format!("{operator} can't honour `{key}`"), MOVE_IT)).collect();
    if service.network_mode.as_deref() == Some("none") {
        found.push(("network_mode", "a process can't be cut off from the host's network".to_owned(), MOVE_IT));
    }
    let is_internal = |key: &String| stack.networks.get(key).is_some_and(|network| network.internal);
    if !service.networks.is_empty() && service.networks.keys().all(is_internal) {
        found.push(("networks", "a process can't be confined to an internal network".to_owned(), MOVE_IT));
    }
    for (key, volume) in service.volumes.iter().filter_map(|mount| stack.volumes.get_key_value(mount.named_volume()?)) {
        if !volume.driver_opts.is_empty() || volume.driver.as_ref().is_some_and(|driver| driver != "local") {
            let message = format!("the volume `{key}` needs a driver, and would be a plain local folder here");
            found.push(("volumes", message, "mount the storage on the host, and set `octoctl.volume_path`"));
        }
    }
    for step in &service.octocompose.init {
        if step.image.is_some() || step.privileged || (step.user.is_some() && !honours("user", placement)) {
            found.push((
                "pre_start",
                format!("{operator} can't give a hook its own image, user or privileges"),
                MOVE_IT,
            ));
        }
    }
    let refusals = found.into_iter().filter(|(key, ..)| !honours(key, placement));
    refusals
        .map(|(key, message, hint)| Finding::error(&["services", name, key], format!("{name}: {message}"), hint))
        .collect()
}

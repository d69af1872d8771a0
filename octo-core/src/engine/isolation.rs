//! The keys that keep a service from its host, and those that open the host to it.

use serde_json::Value as Json;

use crate::model::{Service, Stack};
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
    let (service, operator) = (&stack.services[name], &placement.names[0]);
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
    let refusals = found.into_iter().filter(|(key, ..)| !honours(key, placement));
    refusals
        .map(|(key, message, hint)| Finding::error(&["services", name, key], format!("{name}: {message}"), hint))
        .collect()
}

/// The keys through which the container of a confined stack would reach its host, or other projects on it.
pub(super) fn escapes(stack: &Stack, name: &str, service: &Service) -> Vec<Finding> {
    let is_foreign =
        |mode: &Option<String>| mode.as_ref().is_some_and(|mode| mode == "host" || mode.starts_with("container:"));
    let is_own = |given: &str, key: &str| given == format!("{}_{key}", stack.name);
    let mut volumes = service.volumes.iter().filter_map(|mount| stack.volumes.get_key_value(mount.named_volume()?));
    let mut networks = service.networks.keys().filter_map(|key| stack.networks.get_key_value(key));
    let is_privileged = |hooks: &[crate::model::Hook]| hooks.iter().any(|hook| hook.privileged);
    let reserved = service.deploy.resources.reservations.as_ref();
    let keys = [
        ("privileged", service.privileged),
        ("post_start", is_privileged(&service.post_start)),
        ("pre_stop", is_privileged(&service.pre_stop)),
        ("cap_add", !service.cap_add.is_empty()),
        ("security_opt", service.security_opt.iter().any(|option| !option.starts_with("no-new-privileges"))),
        ("devices", !service.devices.is_empty()),
        ("device_cgroup_rules", !service.device_cgroup_rules.is_empty()),
        ("gpus", !service.gpus.is_empty()),
        ("deploy", reserved.is_some_and(|reserved| !reserved.devices.is_empty())),
        ("cgroup_parent", service.cgroup_parent.is_some()),
        ("runtime", service.runtime.is_some()),
        ("volume_driver", service.volume_driver.is_some()),
        (
            "logging",
            service
                .logging
                .as_ref()
                .and_then(|it| it.driver.as_deref())
                .is_some_and(|it| !["json-file", "local", "none"].contains(&it)),
        ),
        ("external_links", !service.external_links.is_empty()),
        (
            "network_mode",
            service.network_mode.as_ref().is_some_and(|mode| mode != "none" && !mode.starts_with("service:")),
        ),
        ("pid", is_foreign(&service.pid)),
        ("ipc", is_foreign(&service.ipc)),
        ("uts", is_foreign(&service.uts)),
        ("cgroup", is_foreign(&service.cgroup)),
        ("userns_mode", is_foreign(&service.userns_mode)),
        ("volumes_from", service.volumes_from.iter().any(|from| from.starts_with("container:"))),
        (
            "volumes",
            volumes.any(|(key, it)| {
                it.external || !is_own(&it.name, key) || it.driver.is_some() || !it.driver_opts.is_empty()
            }),
        ),
        (
            "networks",
            networks.any(|(key, it)| {
                it.external
                    || !is_own(&it.name, key)
                    || it.driver.as_ref().is_some_and(|driver| driver != "bridge")
                    || !it.driver_opts.is_empty()
            }),
        ),
    ];
    let refusal = |(key, _): (&str, bool)| {
        let message =
            format!("{name}: a confined stack can't reach its host, or what else runs there, through `{key}`");
        Finding::error(&["services", name, key], message, "remove it")
    };
    keys.into_iter().filter(|(_, is_used)| *is_used).map(refusal).collect()
}

//! What a stack from an author who isn't trusted with the host may not ask of a container.

use crate::model::{Service, Stack};
use crate::operator::Finding;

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
        ("pre_start", service.octocompose.init.iter().any(|step| step.privileged)),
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

//! Users, capabilities and confinement.

use octo_core::model::Service;
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::members;
use crate::json::merge;

/// The kernel settings that every kubelet allows.
pub(crate) const SAFE_SYSCTLS: [&str; 10] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_syncookies",
];

/// The number of a user or group. Kubernetes can't look a name up in the image.
pub(crate) fn id(name: &str) -> Result<u32> {
    match name {
        "root" => Ok(0),
        "nobody" | "nogroup" => Ok(65534),
        _ => name.parse().map_err(|_| {
            Error::config(format!("Kubernetes takes users and groups by number, not as `{name}`"))
                .with_hint("write the number that it has in the image, as in `user: \"1000:1000\"`")
        }),
    }
}

/// The user and the group of `user`.
pub(crate) fn user(service: &Service) -> Result<(Option<u32>, Option<u32>)> {
    let mut ids = service.user.iter().flat_map(|both| both.splitn(2, ':'));
    let mut next = || ids.next().filter(|name| !name.is_empty()).map(id).transpose();
    Ok((next()?, next()?))
}

/// An entry of `security_opt` as part of a security context, or null for one that only loosens and has no match.
pub(crate) fn option(entry: &str) -> Result<Value> {
    Ok(match entry.split_once([':', '=']).unwrap_or((entry, "true")) {
        ("no-new-privileges", "true") => json!({"allowPrivilegeEscalation": false}),
        ("no-new-privileges", _) => json!({}),
        ("seccomp", "unconfined") => json!({"seccompProfile": {"type": "Unconfined"}}),
        ("apparmor", "unconfined") => json!({"appArmorProfile": {"type": "Unconfined"}}),
        ("apparmor", profile) => json!({"appArmorProfile": {"type": "Localhost", "localhostProfile": profile}}),
        ("label", "disable") | ("systempaths", "unconfined") => Value::Null,
        _ => {
            return Err(Error::config(format!("Kubernetes has no security option `{entry}`"))
                .with_hint("set the container's securityContext in `octocompose.kubernetes.patch`"));
        }
    })
}

pub(super) fn of_container(service: &Service) -> Result<Value> {
    let (user, group) = user(service)?;
    let names = |capabilities: &[String]| -> Vec<String> {
        capabilities.iter().map(|name| name.to_uppercase().trim_start_matches("CAP_").to_owned()).collect()
    };
    let mut context = json!({
        "runAsUser": user,
        "runAsGroup": group,
        "runAsNonRoot": user.filter(|user| *user != 0).map(|_| true),
        "privileged": service.privileged.then_some(true),
        "readOnlyRootFilesystem": service.read_only.then_some(true),
        "capabilities": {"add": names(&service.cap_add), "drop": names(&service.cap_drop)},
    });
    for entry in &service.security_opt {
        if let part @ Value::Object(_) = option(entry)? {
            merge(&mut context, &part);
        }
    }
    Ok(context)
}

pub(super) fn of_pod(unit: &UnitSpec) -> Result<Value> {
    let (user, group) = user(&unit.service)?;
    let files = || members(unit).flat_map(|member| &member.files);
    // Mounted files and new volumes belong to root, so another user reaches them through this group.
    let has_mounts = !unit.service.volumes.is_empty() || files().any(|file| file.mode & 0o004 == 0);
    let named = files().filter(|file| file.mode & 0o004 == 0).find_map(|file| file.gid.or(file.uid));
    let own = user.filter(|user| *user != 0 && has_mounts).map(|user| group.unwrap_or(user));
    let files_group = own.or(named.filter(|id| *id != 0));
    let sysctls = unit.service.sysctls.iter().filter(|(name, _)| SAFE_SYSCTLS.contains(&name.as_str()));
    Ok(json!({
        // Docker confines a container in this way unless it is told not to.
        "seccompProfile": {"type": "RuntimeDefault"},
        "fsGroup": files_group,
        "fsGroupChangePolicy": files_group.map(|_| "OnRootMismatch"),
        "supplementalGroups": unit.service.group_add.iter().map(|name| id(name)).collect::<Result<Vec<_>>>()?,
        "sysctls": sysctls.map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>(),
    }))
}

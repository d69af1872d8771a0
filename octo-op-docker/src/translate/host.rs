//! A container's `HostConfig`: resources, privileges and devices.

use octo_core::model::{BlkioDevice, ByteSize, Device, Map, Restart, Service, Ulimit};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::{Surroundings, some};

/// The names as the engine's own client spells them.
fn capabilities(names: &[String]) -> Vec<String> {
    let spelt = |name: String| if name == "ALL" || name.starts_with("CAP_") { name } else { format!("CAP_{name}") };
    names.iter().map(|name| spelt(name.to_uppercase())).collect()
}

pub(super) fn translate(unit: &UnitSpec, around: &Surroundings) -> Result<Value> {
    let service = &unit.service;
    let tmpfs = service.tmpfs.iter().map(|entry| entry.split_once(':').unwrap_or((entry, "")));
    let unconfined = service.security_opt.iter().any(|option| is_unconfined(option)).then(|| json!([]));
    let lenders = service.volumes_from.iter().map(|entry| match entry.strip_prefix("container:") {
        Some(container) => container.to_owned(),
        None => {
            let (service, mode) = entry.split_at(entry.find(':').unwrap_or(entry.len()));
            format!("{}{mode}", around.peers.get(service).map_or(service, String::as_str))
        }
    });
    // A one-off in another's network can't set that network up.
    let sysctls = service.sysctls.iter().filter(|(name, _)| unit.beside.is_none() || !name.starts_with("net."));
    let mut host = json!({
        "Annotations": some(&service.annotations),
        "CapAdd": some(capabilities(&service.cap_add)),
        "CapDrop": some(capabilities(&service.cap_drop)),
        "CgroupnsMode": service.cgroup,
        "GroupAdd": some(&service.group_add),
        "Init": service.init,
        "IpcMode": around.namespace(service.ipc.as_deref()),
        "Isolation": service.isolation,
        "LogConfig": service.logging.as_ref().map(|log| json!({"Type": log.driver, "Config": log.options})),
        "MaskedPaths": unconfined,
        "OomScoreAdj": service.oom_score_adj,
        "PidMode": around.namespace(service.pid.as_deref()),
        "Privileged": service.privileged,
        "ReadonlyPaths": unconfined,
        "ReadonlyRootfs": service.read_only,
        "RestartPolicy": around.attached.is_none().then(|| restart_policy(service.restart_policy())),
        "Runtime": service.runtime,
        "SecurityOpt": some(security_options(unit)?),
        "ShmSize": bytes(service.shm_size),
        "StorageOpt": some(&service.storage_opt),
        "Sysctls": some(sysctls.map(|(name, value)| (name, value.as_str())).collect::<Value>()),
        "Tmpfs": some(tmpfs.collect::<Value>()),
        "UsernsMode": service.userns_mode,
        "UTSMode": service.uts,
        "VolumeDriver": service.volume_driver,
        "VolumesFrom": some(lenders.collect::<Value>()),
    });
    for part in [resources(service), devices(service)] {
        for (key, value) in part.as_object().into_iter().flatten() {
            host[key] = value.clone();
        }
    }
    Ok(host)
}

fn bytes(size: Option<ByteSize>) -> Option<i64> {
    size.map(|size| size.0)
}

fn restart_policy(restart: Restart) -> Value {
    match restart {
        Restart::OnFailure(limit) => json!({"Name": "on-failure", "MaximumRetryCount": limit}),
        other => json!({"Name": other.to_string()}),
    }
}

fn resources(service: &Service) -> Value {
    let limits = service.deploy.resources.limits.clone().unwrap_or_default();
    let reserved = service.deploy.resources.reservations.as_ref().and_then(|reserved| reserved.memory);
    json!({
        "CgroupParent": service.cgroup_parent,
        "CpuCount": service.cpu_count,
        "CpuPercent": service.cpu_percent.map(|share| (share * 100.0) as i64),
        "CpuPeriod": service.cpu_period,
        "CpuQuota": service.cpu_quota,
        "CpuRealtimePeriod": service.cpu_rt_period,
        "CpuRealtimeRuntime": service.cpu_rt_runtime,
        "CpuShares": service.cpu_shares,
        "CpusetCpus": service.cpuset,
        "NanoCpus": limits.cpus.or(service.cpus).map(|cpus| (cpus * 1e9).round() as i64),
        "Memory": bytes(limits.memory.or(service.mem_limit)),
        "MemoryReservation": bytes(reserved.or(service.mem_reservation)),
        "MemorySwap": bytes(service.memswap_limit),
        "MemorySwappiness": bytes(service.mem_swappiness),
        "OomKillDisable": service.oom_kill_disable.then_some(true),
        "PidsLimit": limits.pids.or(service.pids_limit),
        "Ulimits": some(ulimits(&service.ulimits)),
    })
}

pub(crate) fn ulimits(limits: &Map<Ulimit>) -> Value {
    let each = limits.iter().map(|(name, limit)| (name, limit.limits()));
    each.map(|(name, (soft, hard))| json!({"Name": name, "Soft": soft, "Hard": hard})).collect()
}

fn devices(service: &Service) -> Value {
    // A name of the Container Device Interface, such as `nvidia.com/gpu=all`.
    let by_name = |device: &&Device| !device.source.starts_with('/') && device.source.contains('=');
    let (named, paths): (Vec<_>, Vec<_>) = service.devices.iter().partition(by_name);
    let paths = paths.iter().map(|device| {
        let or = |text: &str, default: &str| if text.is_empty() { default } else { text }.to_owned();
        json!({"PathOnHost": device.source, "PathInContainer": or(&device.target, &device.source),
            "CgroupPermissions": or(&device.permissions, "rwm")})
    });
    let reserved = service.deploy.resources.reservations.iter().flat_map(|reserved| &reserved.devices);
    let requests = reserved.map(|request| (request, None)).chain(service.gpus.iter().map(|gpu| (gpu, Some("gpu"))));
    let requests = requests.map(|(request, implied)| {
        let capabilities: Vec<_> = request.capabilities.iter().map(String::as_str).chain(implied).collect();
        json!({"Driver": request.driver, "Count": request.count.or(request.device_ids.is_empty().then_some(-1)),
            "DeviceIDs": some(&request.device_ids), "Capabilities": [capabilities], "Options": some(&request.options)})
    });
    let named: Vec<_> = named.iter().map(|device| &device.source).collect();
    let named = (!named.is_empty()).then(|| json!({"Driver": "cdi", "DeviceIDs": named}));
    let blkio = service.blkio_config.clone().unwrap_or_default();
    let each = |devices: &[BlkioDevice]| {
        let limit =
            |device: &BlkioDevice| json!({"Path": device.path, "Weight": device.weight, "Rate": bytes(device.rate)});
        some(devices.iter().map(limit).collect::<Value>())
    };
    json!({
        "Devices": some(paths.collect::<Value>()),
        "DeviceRequests": some(requests.chain(named).collect::<Value>()),
        "DeviceCgroupRules": some(&service.device_cgroup_rules),
        "BlkioWeight": blkio.weight,
        "BlkioWeightDevice": each(&blkio.weight_device),
        "BlkioDeviceReadBps": each(&blkio.device_read_bps),
        "BlkioDeviceReadIOps": each(&blkio.device_read_iops),
        "BlkioDeviceWriteBps": each(&blkio.device_write_bps),
        "BlkioDeviceWriteIOps": each(&blkio.device_write_iops),
    })
}

/// The one option that the client carries out, by masking no paths.
fn is_unconfined(option: &str) -> bool {
    option.split_once(['=', ':']) == Some(("systempaths", "unconfined"))
}

/// The engine wants a seccomp profile's content, not its path.
fn security_options(unit: &UnitSpec) -> Result<Vec<String>> {
    let options = unit.service.security_opt.iter().filter(|option| !is_unconfined(option));
    let translated = options.map(|option| match option.split_once(['=', ':']) {
        Some(("seccomp", file)) if !["unconfined", "builtin"].contains(&file) => {
            let path = unit.dir.join(file);
            let bad =
                |cause: String| Error::config(format!("can't read the seccomp profile {}: {cause}", path.display()));
            let content = std::fs::read(&path).map_err(|cause| bad(cause.to_string()))?;
            let profile: Value = serde_json::from_slice(&content).map_err(|cause| bad(cause.to_string()))?;
            Ok(format!("seccomp={profile}"))
        }
        _ => Ok(option.clone()),
    });
    translated.collect()
}

//! The hash by which Docker Compose tells whether a container is what its files say.
//!
//! It is the SHA-256 of a service as Compose prints it in JSON, without the keys that only say how many run and when.
//! A mistake here costs no more than a container that is replaced needlessly.

use serde_json::{Value as Json, json};

use super::compose_file::complete_service;
use super::output::show_service;
use crate::model::{Map, Service};
use crate::text;

const LEFT_OUT: [&str; 6] = ["build", "depends_on", "octocompose", "profiles", "pull_policy", "scale"];

/// By the path of a record, the order of its keys. `*` is any name. Keys that aren't listed are sorted.
const ORDER: &[(&str, &str)] = &[
    (
        "",
        "annotations attach develop blkio_config cap_add cap_drop cgroup_parent cgroup cpu_count cpu_percent \
         cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpus cpuset cpu_shares command configs container_name \
         credential_spec deploy device_cgroup_rules devices dns dns_opt dns_search domainname entrypoint provider \
         environment env_file expose external_links extra_hosts group_add gpus hostname healthcheck image init ipc \
         isolation labels label_file links logging mem_limit mem_reservation memswap_limit mem_swappiness \
         mac_address models network_mode networks oom_kill_disable oom_score_adj pid pids_limit platform ports \
         privileged pull_refresh_after read_only restart runtime secrets security_opt shm_size stdin_open stop_grace_period \
         stop_signal storage_opt sysctls tmpfs tty ulimits use_api_socket user userns_mode uts volume_driver volumes \
         volumes_from working_dir pre_start post_start pre_stop",
    ),
    ("blkio_config", "weight weight_device device_read_bps device_read_iops device_write_bps device_write_iops"),
    ("configs", FILE),
    ("secrets", FILE),
    ("deploy", "mode labels update_config rollback_config resources restart_policy placement endpoint_mode"),
    ("deploy.update_config", UPDATE),
    ("deploy.rollback_config", UPDATE),
    ("deploy.resources.*", "cpus memory pids devices generic_resources"),
    ("deploy.resources.reservations.devices", DEVICES),
    ("deploy.placement", "constraints preferences max_replicas_per_node"),
    ("develop.watch", "path action target exec include ignore initial_sync"),
    ("develop.watch.exec", HOOK),
    ("devices", "source target permissions"),
    ("gpus", DEVICES),
    ("healthcheck", "test timeout interval retries start_period start_interval disable"),
    ("ports", "name mode host_ip target published protocol app_protocol"),
    ("ulimits.*", "soft hard"),
    ("volumes", "type source target read_only consistency bind volume tmpfs image"),
    ("volumes.bind", "selinux propagation create_host_path recursive"),
    ("volumes.tmpfs", "size mode"),
    ("pre_start", HOOK),
    ("post_start", HOOK),
    ("pre_stop", HOOK),
];
const FILE: &str = "source target uid gid mode";
const UPDATE: &str = "parallelism delay failure_action monitor max_failure_ratio order";
const DEVICES: &str = "capabilities driver count device_ids options";
const HOOK: &str = "command image user privileged working_dir environment per_replica";

/// A service, as far as Compose hashes it.
#[derive(Clone, PartialEq, Eq)]
pub struct ComposeService(Json);

crate::model::debug_only!(ComposeService:);

impl ComposeService {
    /// `used_up` is the service's entry in [`Stack::shown`](crate::model::Stack::shown).
    pub(crate) fn new(service: &Service, used_up: Option<&Json>) -> Self {
        let mut shown = show_service(service, used_up);
        complete_service(&mut shown);
        if let Some(keys) = shown.as_object_mut() {
            keys.retain(|key, _| !LEFT_OUT.contains(&key.as_str()));
        }
        if let Some(Json::Object(deploy)) = shown.get_mut("deploy") {
            deploy.remove("replicas");
        }
        Self(shown)
    }

    /// The label `com.docker.compose.config-hash` that Compose would give its container. `peers` has the id of the
    /// first container of each service whose namespaces or volumes it shares.
    pub fn hash(&self, peers: &Map<String>) -> String {
        let mut shown = self.0.clone();
        for key in ["network_mode", "ipc", "pid"] {
            if let Some(id) = shown[key].as_str().and_then(|mode| peers.get(mode.strip_prefix("service:")?)) {
                shown[key] = format!("container:{id}").into();
            }
        }
        for lender in shown.get_mut("volumes_from").and_then(Json::as_array_mut).into_iter().flatten() {
            if let Some(id) = lender.as_str().and_then(|entry| peers.get(entry.split(':').next()?)) {
                *lender = id.as_str().into();
            }
        }
        let mut text = String::new();
        write(&shown, "", &mut text);
        text::sha256(text)
    }
}

/// Writes `value` as Go's encoder does.
fn write(value: &Json, path: &str, out: &mut String) {
    match value {
        Json::Object(fields) => {
            let any = path.rsplit_once('.').map(|(parent, _)| format!("{parent}.*"));
            let listed = ORDER.iter().find(|(own, _)| *own == path || Some(*own) == any.as_deref());
            let rank = |key: &str| listed.and_then(|(_, keys)| keys.split(' ').position(|it| it == key));
            let mut fields = Vec::from_iter(fields);
            fields.sort_by_cached_key(|(key, _)| (rank(key).unwrap_or(usize::MAX), *key));
            out.push('{');
            for (index, (key, value)) in fields.into_iter().enumerate() {
                out.extend((index > 0).then_some(','));
                write(&json!(key), "", out);
                out.push(':');
                write(value, format!("{path}.{key}").trim_start_matches('.'), out);
            }
            out.push('}');
        }
        Json::Array(items) => {
            out.push('[');
            for (index, item) in items.iter().enumerate() {
                out.extend((index > 0).then_some(','));
                write(item, path, out);
            }
            out.push(']');
        }
        _ => {
            for letter in value.to_string().chars() {
                match letter {
                    '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => *out += &format!("\\u{:04x}", u32::from(letter)),
                    _ => out.push(letter),
                }
            }
        }
    }
}

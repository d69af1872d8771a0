//! Translates a unit to the request that creates its container, as Docker Compose would. Nothing here asks the engine.

mod host;
mod mounts;
mod networking;
mod surroundings;

use octo_core::model::{Healthcheck, Map, MountKind, Span};
use octo_core::operator::{Origin, Role, UnitSpec};
use octo_core::{Error, Result};
use serde_json::{Value, json};

pub(crate) use host::ulimits;
pub(crate) use networking::{at_creation, endpoints, extra_hosts};
pub(crate) use surroundings::{Image, Surroundings};

use crate::client::Version;
use crate::labels::{self, Record};
use crate::project::Project;

/// The body of `POST /containers/create`.
pub(crate) fn container(project: &Project, unit: &UnitSpec, around: &Surroundings) -> Result<Value> {
    let service = &unit.service;
    let mounts = mounts::translate(project, unit, around)?;
    let endpoints = endpoints(project, unit, around);
    let record = Record {
        identity: unit.identity.clone(),
        origin: unit.origin.clone(),
        anonymous: mounts.anonymous,
        shares: around.shares(),
        networks: endpoints.iter().map(|(name, _)| name.clone()).collect(),
        fronted: unit.fronted.clone(),
        behind_front: unit.behind_front,
        kept: unit.kept,
        // Compose would take our copies of files for its binds, and never renew them.
        as_composes: unit
            .as_composes
            .as_ref()
            .filter(|_| unit.files.is_empty())
            .map(|service| (service.hash(&around.peers), around.image.id.clone())),
    };
    let mut host = host::translate(unit, around)?;
    host["Binds"] = json!(mounts.binds);
    host["Mounts"] = json!(mounts.mounts);
    host["AutoRemove"] = json!(removes_itself(unit, around.version).then_some(true));

    let proxies = project.config.proxy_variables(&project.client.endpoint.url());
    let mut variables: Map<_> = proxies.into_iter().map(|(name, value)| (name, Some(value))).collect();
    variables.extend(service.environment.clone());
    // A name alone takes the image's value away.
    let variables =
        variables.into_iter().map(|(name, value)| value.map_or(name.clone(), |value| format!("{name}={value}")));

    let attached_stdin = around.attached.is_some_and(|attached| attached.stdin);
    let mut body = json!({
        "Image": around.image.reference,
        "Entrypoint": service.entrypoint,
        "Cmd": service.command,
        "Env": variables.collect::<Value>(),
        "User": service.user,
        "WorkingDir": service.working_dir.as_ref().map(|dir| dir.display().to_string()),
        "Labels": container_labels(project, unit, around, &record),
        "Tty": around.attached.map_or(service.tty, |attached| attached.terminal),
        "OpenStdin": around.attached.map_or(service.stdin_open, |attached| attached.stdin),
        "StdinOnce": attached_stdin,
        "AttachStdin": attached_stdin,
        "AttachStdout": true,
        "AttachStderr": true,
        "StopSignal": service.stop_signal,
        "StopTimeout": service.stop_grace_period.map(|grace| grace.0.as_secs_f64().ceil() as u64),
        "Healthcheck": match unit.identity.role.is_member() {
            true => service.healthcheck.as_ref().map(|check| healthcheck(check, around.version)),
            false => Some(json!({"Test": ["NONE"]})),
        },
        "HostConfig": host,
    });
    networking::add(&mut body, unit, around, &endpoints);
    Ok(compact(body))
}

/// Whether the engine removes the unit when it ends, so also if its caller has been killed.
pub(crate) fn removes_itself(unit: &UnitSpec, version: Version) -> bool {
    // What it has written to a file that was sent is looked for before it goes.
    unit.identity.role == Role::Run && !unit.kept && unit.parcels.is_empty() && !version.podman
}

fn container_labels(project: &Project, unit: &UnitSpec, around: &Surroundings, record: &Record) -> Map<String> {
    let (identity, mut all) = (&unit.identity, unit.service.labels.clone());
    let dependencies = unit.service.depends_on.iter().map(|(name, dependency)| {
        format!("{name}:{}:{}", dependency.condition.unwrap_or_default(), dependency.restart)
    });
    let names = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];
    let is_origin = unit.origin == Some(Origin::new(&unit.dir, &project.compose_files));
    let mut files = if is_origin { project.compose_files.clone() } else { vec![] };
    if files.is_empty() {
        files.extend(names.iter().map(|name| unit.dir.join(name)).find(|file| file.is_file()));
    }
    let ours = [
        (labels::PROJECT, project.name.clone()),
        (labels::SERVICE, identity.service.clone()),
        (labels::NUMBER, (identity.replica + 1).to_string()),
        (labels::ONE_OFF, if identity.role.is_member() { "False" } else { "True" }.into()),
        (labels::HASH, record.as_composes.as_ref().map_or(&identity.hash, |(hash, _)| hash).clone()),
        (labels::UNIT, json!(record).to_string()),
        (labels::IMAGE, around.image.id.clone()),
        (labels::DEPENDS_ON, dependencies.collect::<Vec<_>>().join(",")),
        (labels::WORKING_DIR, unit.dir.display().to_string()),
        (labels::CONFIG_FILES, Vec::from_iter(files.iter().map(|file| file.display().to_string())).join(",")),
    ];
    all.extend(ours.map(|(name, value)| (name.to_owned(), value)));
    all
}

fn healthcheck(check: &Healthcheck, version: Version) -> Value {
    let nanos = |span: Option<Span>| span.map(|span| span.0.as_nanos() as u64);
    json!({
        "Test": if check.disable { json!(["NONE"]) } else { json!(check.test) },
        "Interval": nanos(check.interval),
        "Timeout": nanos(check.timeout),
        "Retries": check.retries,
        "StartPeriod": nanos(check.start_period),
        // Our own probes follow it on any engine.
        "StartInterval": nanos(check.start_interval).filter(|_| version.has(44)),
    })
}

/// Refuses what an older engine would silently leave out.
pub(crate) fn require_features(unit: &UnitSpec, version: Version) -> Result<()> {
    let service = &unit.service;
    let mounts = || service.volumes.iter();
    let attachments = || service.networks.values().flatten();
    let recursion = || mounts().filter_map(|mount| mount.bind.as_ref()?.recursive.as_deref());
    let mut further: Vec<_> = service.networks.values().map(|on| on.clone().unwrap_or_default()).collect();
    further.sort_by_key(|on| std::cmp::Reverse(on.priority.unwrap_or_default()));
    let features = [
        ("annotations", 43, !service.annotations.is_empty()),
        ("bind.recursive: readonly", 44, recursion().any(|recursive| recursive == "readonly")),
        ("mac_address on a second network", 44, further.iter().skip(1).any(|on| on.mac_address.is_some())),
        ("volume.subpath", 45, mounts().flat_map(|mount| &mount.volume).any(|volume| volume.subpath.is_some())),
        ("type: image", 48, mounts().any(|mount| mount.kind == Some(MountKind::Image))),
        ("gw_priority", 48, attachments().any(|on| on.gw_priority.is_some_and(|priority| priority != 0))),
        ("enable_ipv4: false", 48, unit.networks.values().any(|network| network.enable_ipv4 == Some(false))),
        ("interface_name", 49, attachments().any(|on| on.interface_name.is_some())),
    ];
    let lacking = features.into_iter().filter(|(_, minor, used)| *used && !version.has(*minor));
    Error::all(lacking.map(|(key, minor, _)| {
        let service = &unit.identity.service;
        Error::unsupported(format!("{service}: `{key}` needs Docker's API 1.{minor}, and the engine has {version}"))
            .with_hint("upgrade the engine, or remove the key")
    }))
}

/// `value` without the keys that are unset.
pub(crate) fn compact(value: Value) -> Value {
    match value {
        Value::Object(entries) => entries
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, compact(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(compact).collect(),
        other => other,
    }
}

/// A list or map that counts as unset when it is empty.
fn some(items: impl serde::Serialize) -> Value {
    match json!(items) {
        Value::Array(items) if items.is_empty() => Value::Null,
        Value::Object(entries) if entries.is_empty() => Value::Null,
        other => other,
    }
}

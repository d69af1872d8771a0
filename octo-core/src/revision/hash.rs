//! The hash that says whether a unit must be replaced.
//!
//! It is stored on running units. Any change to what it covers restarts every user's services.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value as Json, json};

use super::code::PinnedCode;
use super::content::Content;
use super::entry::Entry;
use super::{Revision, order};
use crate::deferred::{self, Value};
use crate::model::{Extension, Map, Service, is_default};
use crate::operator::Placement;
use crate::operator::target::{Target, find_target};
use crate::{Result, text};

/// 32 hex digits over a sorted form of `value`.
pub(crate) fn digest(value: &impl Serialize) -> String {
    let mut json = serde_json::to_value(value).unwrap_or_default();
    json.sort_all_objects();
    text::sha256(json.to_string())[..32].to_owned()
}

/// Gives every entry its hashes. A service that is as it was in `previous` keeps the hashes that it has there.
pub(crate) fn assign(entries: &mut Map<Entry>, previous: Option<&Revision>, targets: &Map<Target>) -> Result<()> {
    compute(entries, targets)?;
    let earlier = previous.iter().flat_map(|previous| &previous.entries);
    let earlier: Vec<_> = earlier.filter(|(_, entry)| targets.contains_key(entry.target())).collect();
    let may_differ = |entry: &Entry| {
        let own = &entry.service.octocompose;
        let counted = running_form(&entry.service, &targets[entry.target()].placement).octocompose;
        entry.has_earlier_hashes || counted.kubernetes != own.kubernetes || counted.systemd != own.systemd
    };
    let has_options = |entry: &Entry| {
        let own = &entry.service.octocompose;
        entry.has_earlier_hashes || !is_default(&own.kubernetes) || !is_default(&own.systemd)
    };
    if !earlier.iter().any(|(_, entry)| has_options(entry) && may_differ(entry)) {
        return Ok(());
    }
    // The first release hashed every operator's options. Its units must not be replaced for that alone.
    let mut rehashed: Map<Entry> = earlier.iter().map(|(name, entry)| ((*name).clone(), Entry::clone(entry))).collect();
    compute(&mut rehashed, targets)?;
    for (name, before) in earlier {
        let Some(entry) = entries.get_mut(name) else { continue };
        for (hash, (present, stored)) in entry.hashes.iter_mut().zip(rehashed[name].hashes.iter().zip(&before.hashes)) {
            if hash == present && present != stored {
                hash.clone_from(stored);
                entry.has_earlier_hashes = true;
            }
        }
    }
    Ok(())
}

/// The hash of the entry's first replica, without those of the services that it borrows from.
pub(crate) fn version_hash(entry: &Entry, targets: &Map<Target>) -> Result<Option<String>> {
    Ok(hashes(entry, &find_target(targets, entry.target())?.placement)?.into_iter().next())
}

fn compute(entries: &mut Map<Entry>, targets: &Map<Target>) -> Result<()> {
    for entry in entries.values_mut() {
        entry.hashes = hashes(entry, &find_target(targets, entry.target())?.placement)?;
    }
    if entries.values().all(|entry| shared_with(&entry.service).is_empty()) {
        return Ok(());
    }
    let order = order::start_order(entries.iter().map(|(name, entry)| (name, &entry.service)));
    for name in order.into_iter().map(str::to_owned).collect::<Vec<_>>() {
        let entry = &entries[&name];
        let is_sidecar = find_target(targets, entry.target())?.placement.capabilities.sidecars;
        for owner in shared_with(&entry.service) {
            // A sidecar is part of its owner's unit. Elsewhere a unit can't outlive the one it borrows from.
            let (whole, part) = if is_sidecar { (&owner, &name) } else { (&name, &owner) };
            let Some(part) = entries.get(part).map(|part| part.hash(0).to_owned()) else { continue };
            for hash in entries.get_mut(whole).into_iter().flat_map(|whole| &mut whole.hashes) {
                *hash = digest(&[&*hash, &part]);
            }
        }
    }
    Ok(())
}

/// The services whose namespaces or volumes `service` borrows.
fn shared_with(service: &Service) -> Vec<String> {
    let volumes =
        service.volumes_from.iter().filter_map(|from| from.split(':').next()).filter(|from| *from != "container");
    service.namespace_owners().chain(volumes).map(str::to_owned).collect()
}

fn hashes(entry: &Entry, placement: &Placement) -> Result<Vec<String>> {
    let placement = &entry.placed(placement);
    let service = running_form(&entry.service, placement);
    let files: Vec<_> = entry.files.iter().map(|file| (file.section, &file.reference, &file.content)).collect();
    let mut used = if entry.secrets.is_empty() { BTreeSet::new() } else { keys_in(&(&service, &files, &entry.joined)) };
    used.extend(
        entry.files.iter().filter(|file| file.content == Content::Secret).map(|file| file.reference.source.clone()),
    );
    let volumes: Map<_> = entry.volumes.iter().map(|(key, volume)| (key.clone(), volume)).collect();
    let mut form = json!({
        "v": 1,
        "service": service,
        "files": files,
        "secrets": entry.secrets.iter().filter(|(key, _)| used.contains(*key)).collect::<Vec<_>>(),
        "secret_files": entry.files.iter().filter(|file| file.holds_secret).map(|file| &file.reference).collect::<Vec<_>>(),
        "external": entry.external_secrets,
        "volumes": volumes,
        "networks": entry.networks,
        "joined": entry.joined,
        "image": entry.prepared.image_id,
        "ports": entry.prepared.ports,
        "schedules": entry.secret_schedules(placement),
        "program": entry.program.as_ref().map(|program| &program.sha256),
        "inputs": entry.inputs.values().collect::<Vec<_>>(),
        "parcels": entry.parcels,
        "code": entry.code.as_ref().and_then(PinnedCode::hashed),
        "fronted": placement.front_ports(&entry.service).iter().map(|port| port.target).collect::<Vec<_>>(),
        "behind_front": entry.behind_front.then_some(true),
        "generation": (entry.generation > 0).then_some(entry.generation),
    });
    if let Some(fields) = form.as_object_mut() {
        fields.retain(|_, value| !(value.is_null() || *value == json!([]) || *value == json!({})));
    }
    form.sort_all_objects();
    let text = form.to_string();
    let differs = deferred::values(&text).contains(&Value::Replica)
        && placement.capabilities.granularity == crate::operator::Granularity::Replica;
    if !differs {
        return Ok(vec![text::sha256(text)[..32].to_owned()]);
    }
    let of_replica = |replica: u32| {
        let mut form: Json = form.clone();
        deferred::map_json(&mut form, &mut |text| {
            deferred::expand(text, &|value| (*value == Value::Replica).then(|| replica.to_string()))
        })?;
        Ok(digest(&form))
    };
    (0..entry.replicas().max(1)).map(of_replica).collect()
}

/// `service` without the keys that only say how many run, when, and how they are changed or looked after.
fn running_form(service: &Service, placement: &Placement) -> Service {
    let mut form = Service {
        depends_on: Map::new(),
        scale: None,
        profiles: vec![],
        pull_policy: None,
        build: None,
        develop: None,
        attach: None,
        ..service.clone()
    };
    (form.deploy.replicas, form.deploy.update_config, form.deploy.rollback_config) = (None, None, None);
    let own = &service.octocompose;
    *form.octocompose =
        Extension { job: own.job.map(|_| Default::default()), init: own.init.clone(), ..Extension::default() };
    form.octocompose.proxy_protocol = own.proxy_protocol && placement.has_front(service);
    // One file serves several operators, and an edit for one of them must replace nothing on another.
    if placement.capabilities.granularity == crate::operator::Granularity::Workload {
        form.octocompose.kubernetes = own.kubernetes.clone();
    }
    if placement.layout.is_host() {
        form.octocompose.systemd = own.systemd.clone();
    }
    if placement.capabilities.health {
        (form.octocompose.health, form.octocompose.on_unhealthy) = (own.health.clone(), own.on_unhealthy);
    }
    form
}

/// The keys of the secrets and prompts that stand in the text of `value`.
pub(crate) fn keys_in(value: &impl serde::Serialize) -> BTreeSet<String> {
    deferred::values(&serde_json::to_string(value).unwrap_or_default()).iter().filter_map(key_of).collect()
}

/// The key under which an entry keeps the fingerprint of `value`.
pub(crate) fn key_of(value: &Value) -> Option<String> {
    match value {
        Value::Secret(name) => Some(name.clone()),
        Value::Prompt(variable) => Some(format!("${variable}")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operator::{Capabilities, Layout};

    fn hash_of(service: Json) -> String {
        let entry = Entry { service: serde_json::from_value(service).unwrap(), ..Entry::default() };
        let placement = Placement {
            has_fronts: false,
            names: vec![],
            layout: Layout::network("", false),
            capabilities: Capabilities::default(),
            address: None,
        };
        hashes(&entry, &placement).unwrap().remove(0)
    }

    #[test]
    fn the_hash_is_stable_and_leaves_out_count_and_order() {
        let plain = hash_of(json!({"image": "app", "environment": {"A": "1"}}));
        assert_eq!(plain, text::sha256(r#"{"service":{"environment":{"A":"1"},"image":"app"},"v":1}"#)[..32]);
        assert_eq!(
            plain,
            hash_of(json!({"image": "app", "environment": {"A": "1"}, "scale": 3, "depends_on": {"db": {}}}))
        );
        assert_ne!(plain, hash_of(json!({"image": "app", "environment": {"A": "2"}})));
    }
}

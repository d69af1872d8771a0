//! Named volumes as claims.

use k8s_openapi::api::core::v1::{
    Affinity, PersistentVolumeClaim, PersistentVolumeClaimSpec, PodAffinity, PodAffinityTerm, PodAntiAffinity,
    VolumeResourceRequirements, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use octo_core::model::{AccessMode, ByteSize, Map, Volume};
use octo_core::operator::{STANDS_FOR_PATH, UnitSpec};
use octo_core::text::dns_label;

use super::{anonymous, members, quantity, quota};
use crate::api::{Kind, Marks};
use crate::fields::any_of;
use crate::names::{ANONYMOUS, REPLICA, STACK, Scope, VOLUME, add_users_marks, annotate, existing, fit, tag};

/// Where the data is in a claim whose top folder holds our records, or can't be given to a service's user.
pub(crate) const SUBFOLDER: &str = "octocompose-data";
const DEFAULT_SIZE: ByteSize = ByteSize(1 << 30);

/// The name of a volume's claim. A replica's own has the StatefulSet's name and the number after it.
pub(crate) fn claim_name(scope: &Scope, key: &str, volume: &Volume) -> String {
    let is_named = !volume.name.is_empty() && volume.name != format!("{}_{key}", scope.project);
    match () {
        () if volume.octocompose.per_replica => fit(&dns_label(key), 50),
        () if anonymous::owner_of(volume).is_some() => volume.name.clone(),
        () if is_named => existing(&volume.name),
        () if volume.external => existing(key),
        () => scope.name(key),
    }
}

pub(super) fn replica_claim(scope: &Scope, unit: &UnitSpec, key: &str, volume: &Volume, replica: u32) -> String {
    format!("{}-{}-{replica}", claim_name(scope, key, volume), scope.name(&unit.identity.service))
}

pub(crate) fn volumes(unit: &UnitSpec) -> Map<&Volume> {
    members(unit).flat_map(|member| &member.volumes).map(|(key, volume)| (key.clone(), volume)).collect()
}

pub(crate) fn stands_for_path(volume: &Volume) -> bool {
    volume.labels.contains_key(STANDS_FOR_PATH)
}

fn claim(scope: &Scope, name: &str, key: &str, volume: &Volume, replica: Option<u32>) -> PersistentVolumeClaim {
    let options = &volume.octocompose;
    let mut metadata = scope.meta(name, None);
    // It outlives a Stack.
    metadata.owner_references = None;
    annotate(&mut metadata, VOLUME, key);
    replica.into_iter().for_each(|number| annotate(&mut metadata, REPLICA, number.to_string()));
    anonymous::owner_of(volume).into_iter().for_each(|service| annotate(&mut metadata, ANONYMOUS, service));
    add_users_marks(&mut metadata, &volume.labels, &Map::new());
    let size = Quantity(quota::bytes(options.size.unwrap_or(DEFAULT_SIZE).0 as f64));
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec![options.access_mode.unwrap_or_default().as_str().to_owned()]),
        storage_class_name: options.storage_class.clone().or_else(|| scope.storage_class.clone()),
        resources: Some(VolumeResourceRequirements { requests: Some([("storage".into(), size)].into()), limits: None }),
        ..PersistentVolumeClaimSpec::default()
    };
    PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
}

/// The claims that a unit needs. We make a StatefulSet's too, so that they can grow and a one-off can mount them.
pub(crate) fn of(scope: &Scope, unit: &UnitSpec, kind: Kind) -> Vec<PersistentVolumeClaim> {
    let mut claims = vec![];
    let is_mounted = |(_, volume): &(String, &Volume)| !volume.external && unit.command.is_none();
    for (key, volume) in volumes(unit).into_iter().filter(is_mounted) {
        if !volume.octocompose.per_replica {
            claims.push(claim(scope, &claim_name(scope, &key, volume), &key, volume, None));
            continue;
        }
        let own = unit.identity.replica;
        for replica in if kind == Kind::StatefulSet { 0..unit.replicas } else { own..own + 1 } {
            claims.push(claim(scope, &replica_claim(scope, unit, &key, volume, replica), &key, volume, Some(replica)));
        }
    }
    claims
}

/// The names of the claims that a unit expects to find, by the keys of their volumes.
pub(crate) fn external(scope: &Scope, unit: &UnitSpec) -> Map<String> {
    let external = volumes(unit).into_iter().filter(|(_, volume)| volume.external);
    external.map(|(key, volume)| (key.clone(), claim_name(scope, &key, volume))).collect()
}

/// Whether the file gives a size for the volume of this claim.
pub(crate) fn has_size(unit: &UnitSpec, claim: &PersistentVolumeClaim) -> bool {
    volumes(unit).get(claim.annotation(VOLUME)).is_some_and(|volume| volume.octocompose.size.is_some())
}

/// The size that a claim asks for, as it is written.
pub(crate) fn written_size(claim: &PersistentVolumeClaim) -> &str {
    let requests = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref());
    requests.and_then(|requests| requests.get("storage")).map_or("", |size| &size.0)
}

pub(crate) fn size(claim: &PersistentVolumeClaim) -> Option<f64> {
    quantity(written_size(claim))
}

pub(super) fn templates(scope: &Scope, unit: &UnitSpec) -> Vec<PersistentVolumeClaim> {
    let own = volumes(unit).into_iter().filter(|(_, volume)| volume.octocompose.per_replica);
    let template = |(key, volume): (String, &Volume)| {
        let mut claim = claim(scope, &claim_name(scope, &key, volume), &key, volume, Some(0));
        claim.metadata.namespace = None;
        claim
    };
    own.map(template).collect()
}

/// Whether the unit writes to a volume that its replicas share and that has one writer at a time.
pub(crate) fn has_single_writer(unit: &UnitSpec) -> bool {
    members(unit).any(|member| {
        member.service.volumes.iter().any(|mount| {
            let Some(volume) = mount.named_volume().and_then(|key| member.volumes.get(key)) else { return false };
            let one_pod = volume.octocompose.access_mode == Some(AccessMode::ReadWriteOncePod);
            volume.is_single_writer() && !volume.octocompose.per_replica && (one_pod || !mount.read_only)
        })
    })
}

/// The labels and affinity that keep the pods that share a volume of one node on that node.
pub(super) fn affinity(scope: &Scope, unit: &UnitSpec, kind: Kind) -> (Map<String>, Option<Affinity>) {
    let shared = volumes(unit).into_iter().filter(|(_, it)| it.is_single_writer() && !it.octocompose.per_replica);
    let labels =
        Map::from_iter(shared.map(|(key, _)| (format!("volume.octocompose.dev/{}", tag(&key)), "true".to_owned())));
    let term = |label: (String, String)| PodAffinityTerm {
        label_selector: Some(LabelSelector {
            match_labels: Some([(STACK.to_owned(), scope.id.clone()), label].into()),
            match_expressions: None,
        }),
        topology_key: "kubernetes.io/hostname".to_owned(),
        ..PodAffinityTerm::default()
    };
    let terms = Vec::from_iter(labels.clone().into_iter().map(term));
    // The scheduler lets the first such pod go anywhere. It counts only the pods that meet all required terms, so
    // those that share only some volumes are drawn by preference.
    let preferred = terms.iter().map(|term| WeightedPodAffinityTerm { weight: 100, pod_affinity_term: term.clone() });
    let near = PodAffinity {
        preferred_during_scheduling_ignored_during_execution: any_of(preferred),
        required_during_scheduling_ignored_during_execution: any_of(terms.clone()).filter(|_| kind != Kind::DaemonSet),
    };
    (labels, (!terms.is_empty()).then(|| Affinity { pod_affinity: Some(near), ..Affinity::default() }))
}

/// Keeps a StatefulSet's pods from running while its service has any of a Deployment, and those while it has these.
///
/// kubectl leaves the workload of the other kind when a service's kind changes, and both have the same claims.
pub(super) fn without_deployment(scope: &Scope, unit: &UnitSpec) -> PodAntiAffinity {
    let of_deployment =
        LabelSelectorRequirement { key: "pod-template-hash".to_owned(), operator: "Exists".to_owned(), values: None };
    let term = PodAffinityTerm {
        label_selector: Some(LabelSelector {
            match_labels: Some(scope.pod_selector(&unit.identity)),
            match_expressions: Some(vec![of_deployment]),
        }),
        // All nodes that could run it have the same.
        topology_key: "kubernetes.io/os".to_owned(),
        ..PodAffinityTerm::default()
    };
    PodAntiAffinity { required_during_scheduling_ignored_during_execution: Some(vec![term]), ..Default::default() }
}

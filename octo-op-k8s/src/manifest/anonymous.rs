//! Anonymous volumes, and those that an image declares. As on Docker, each replica's last from one version to the next.

use octo_core::model::{Map, Mount, MountKind, Volume};
use octo_core::operator::{Role, UnitSpec};
use octo_core::text::{dns_label, sha256};

use super::members;
use super::workload::kind_if_numbered;
use crate::api::Kind;
use crate::names::{ANONYMOUS, Scope, fit};

/// The hint for one that can't last.
pub(crate) const NAME_OR_TMPFS: &str = "mount a named volume there to keep its data, or a `tmpfs` if that may go";

/// For each of a workload's services, the path of each anonymous volume, by its key.
pub(crate) type Paths = Map<Map<String>>;

/// `unit` with a named volume in the place of each such one.
///
/// One replica has a plain claim, and several need a StatefulSet. The first one's claim has the same name either way.
pub(crate) fn lasting(scope: &Scope, unit: &UnitSpec, running_as: Option<Kind>) -> UnitSpec {
    let mut whole = unit.clone();
    if !unit.identity.role.is_member() || !can_last(unit, running_as) {
        return whole;
    }
    let is_set = kind_with_claims(unit, running_as) == Kind::StatefulSet;
    let owner = scope.name(&unit.identity.service);
    let mut sidecars = std::mem::take(&mut whole.sidecars);
    for member in [&mut whole].into_iter().chain(&mut sidecars) {
        add_volumes_of_image(member);
        for mount in member.service.volumes.iter_mut().filter(|mount| mount.is_anonymous_volume()) {
            let key = key_for(&member.identity.service, &mount.target);
            let mut volume = Volume::default();
            volume.name = format!("{key}-{owner}-0");
            volume.labels.insert(ANONYMOUS.to_owned(), member.identity.service.clone());
            volume.octocompose.per_replica = is_set;
            member.volumes.insert(key.clone(), volume);
            mount.source = Some(key);
        }
    }
    whole.sidecars = sidecars;
    whole
}

fn is_several(unit: &UnitSpec) -> bool {
    unit.replicas > 1 || unit.service.octocompose.kubernetes.autoscale.is_some()
}

fn kind_with_claims(unit: &UnitSpec, running_as: Option<Kind>) -> Kind {
    running_as.unwrap_or_else(|| kind_if_numbered(unit, is_several(unit)))
}

/// Whether each of the unit's pods can have a claim of its own.
pub(crate) fn can_last(unit: &UnitSpec, running_as: Option<Kind>) -> bool {
    let kind = kind_with_claims(unit, running_as);
    kind == Kind::StatefulSet || (kind != Kind::DaemonSet && !is_several(unit))
}

/// The path of one such volume of the unit, though it may not last.
pub(crate) fn first_wanted(unit: &UnitSpec) -> Option<String> {
    members(unit).cloned().find_map(|mut member| {
        add_volumes_of_image(&mut member);
        member.service.volumes.into_iter().find(Mount::is_anonymous_volume).map(|mount| mount.target)
    })
}

/// A job's are left to the container runtime, since few write to them, and nothing runs on with what they hold.
fn add_volumes_of_image(member: &mut UnitSpec) {
    let declared = member.prepared.config.iter().flat_map(|image| &image.volumes);
    for path in declared.filter(|_| member.identity.role == Role::Service).map(|path| path.trim_end_matches('/')) {
        let service = &member.service;
        let in_memory = service.tmpfs.iter().map(|entry| entry.split(':').next().unwrap_or_default());
        let mounted = service.volumes.iter().map(|mount| mount.target.as_str());
        let of_files = service.octocompose.kubernetes.files.keys().map(String::as_str);
        if path.starts_with('/') && !in_memory.chain(mounted).chain(of_files).any(|it| it.trim_end_matches('/') == path)
        {
            let mut mount = Mount::default();
            mount.kind = Some(MountKind::Volume);
            mount.target = path.to_owned();
            member.service.volumes.push(mount);
        }
    }
}

/// It is part of a claim's name, so it must not change.
fn key_for(service: &str, path: &str) -> String {
    let path = path.trim_end_matches('/');
    let last = fit(&dns_label(path.rsplit('/').next().unwrap_or_default()), 20);
    format!("anon-{last}-{}", &sha256(format!("{service}:{path}"))[..6])
}

/// The service whose anonymous volume this is.
pub(super) fn owner_of(volume: &Volume) -> Option<&String> {
    volume.labels.get(ANONYMOUS)
}

pub(crate) fn paths(unit: &UnitSpec) -> Paths {
    let of_member = |member: &UnitSpec| {
        let is_anonymous = |key: &&str| member.volumes.get(*key).and_then(owner_of).is_some();
        let mounts = member.service.volumes.iter();
        let paths =
            mounts.filter_map(|it| Some((it.named_volume().filter(is_anonymous)?.to_owned(), it.target.clone())));
        (member.identity.service.clone(), paths.collect::<Map<String>>())
    };
    members(unit).map(of_member).filter(|(_, paths)| !paths.is_empty()).collect()
}

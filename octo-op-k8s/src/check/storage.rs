//! Volumes and mounts.

use std::collections::BTreeMap;

use octo_core::model::{MountKind, Service};
use octo_core::operator::Finding;
use octo_core::text::dns_label;

use super::Review;
use crate::api::Kind;
use crate::manifest::{anonymous, claims};

impl Review<'_> {
    pub(super) fn volumes(&mut self, services: &[(&str, &Service)]) {
        let mounted =
            services.iter().flat_map(|(_, service)| &service.volumes).filter_map(|mount| mount.named_volume());
        let mounted: BTreeMap<_, _> = mounted.filter_map(|key| self.stack.volumes.get_key_value(key)).collect();
        let mut taken = BTreeMap::new();
        for (key, volume) in mounted {
            let claim = claims::claim_name(self.scope, key, volume);
            let clash = [taken.insert((true, claim.clone()), key), taken.insert((false, dns_label(key)), key)];
            if let Some(other) = clash.into_iter().flatten().next() {
                let message = format!("the volumes `{other}` and `{key}` would both be called `{claim}` on Kubernetes");
                self.findings.push(Finding::error(&["volumes", key], message, "rename one of them"));
            }
            let has_driver = volume.driver.as_ref().is_some_and(|driver| driver != "local");
            let is_placed = volume.octocompose.storage_class.is_some() || volume.external;
            if (has_driver || !volume.driver_opts.is_empty()) && !is_placed {
                let path = ["volumes", key, if has_driver { "driver" } else { "driver_opts" }];
                let hint = "name a class in the volume's `octocompose.storage_class`, or an `external` claim";
                self.findings.push(Finding::error(
                    &path,
                    format!("Kubernetes has no volume drivers, so `{key}` would be kept elsewhere"),
                    hint,
                ));
            }
        }
    }

    pub(super) fn mounts(&mut self, name: &str, service: &Service) {
        let kind = self.kind(name, service);
        let is_chosen = service.octocompose.kubernetes.kind.is_some();
        let is_unnumbered = kind == Kind::Job || (kind == Kind::Deployment && is_chosen);
        for (position, mount) in service.volumes.iter().enumerate() {
            let (key, target) = (format!("volumes.{position}"), &mount.target);
            let volume = mount.named_volume().and_then(|key| self.stack.volumes.get(key));
            match (mount.kind.unwrap_or_default(), mount.bound_path(), volume) {
                (_, Some(source), _) if self.scope.owner.is_some() => {
                    let message = format!("`volumes` binds {source}, but this stack can't read the controller's files");
                    self.refuse(name, &key, message, "use `configs` with `content`, or `octoctl render --as stack`");
                }
                (_, Some(_), _) => {}
                (_, _, Some(volume)) if volume.octocompose.per_replica => {
                    if matches!(kind, Kind::Deployment | Kind::DaemonSet) {
                        let message = format!("a `per_replica` volume needs a StatefulSet, not a {}", kind.as_str());
                        self.refuse(name, &key, message, "set `octocompose.kubernetes.kind: StatefulSet`");
                    }
                }
                (_, _, Some(volume)) => {
                    if volume.is_single_writer() && (service.replicas() > 1 || kind == Kind::DaemonSet) {
                        let hint = "set the volume's `octocompose.per_replica`, or `access_mode: ReadWriteMany`";
                        self.warn(
                            name,
                            &key,
                            format!("the replicas share {target}, which only one node can mount"),
                            hint,
                        );
                    }
                }
                (MountKind::Volume, ..) if kind == Kind::DaemonSet || (is_unnumbered && service.replicas() > 1) => {
                    let message =
                        format!("in a {kind}, the anonymous volume at {target} would last only as long as its pod");
                    self.refuse(name, &key, message, anonymous::NAME_OR_TMPFS);
                }
                (MountKind::Volume | MountKind::Tmpfs | MountKind::Image, ..) => {}
                (other, ..) => {
                    self.refuse(name, &key, format!("Kubernetes has no mounts of type {other}"), "use a named volume")
                }
            }
        }
    }
}

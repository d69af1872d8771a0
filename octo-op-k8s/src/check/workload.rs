//! A service's image, kind and count, and what its pods may do.

use octo_core::model::{OnUnhealthy, Service};

use super::{PATCH_HINT, Review};
use crate::api::Kind;
use crate::manifest::security::{self, SecurityOption};
use crate::names::is_label_key;

impl Review<'_> {
    pub(super) fn workload(&mut self, name: &str, service: &Service) {
        let (kind, options) = (self.kind(name, service), &service.octocompose.kubernetes);
        let is_job = service.octocompose.job.is_some();
        if self.scope.owner.is_some() && service.build.is_some() && service.image.is_none() {
            let hint = "hand it what `octoctl render --as stack` prints, which has the image";
            self.refuse(name, "build", format!("the controller can't build the image of `{name}`"), hint);
        } else if service.image.is_none() && service.build.is_none() {
            self.refuse(name, "", format!("`{name}` has no `image`"), "name one, or run it on another target");
        }
        let policy_key = if service.deploy.restart_policy.is_some() { "deploy.restart_policy" } else { "restart" };
        if kind != Kind::Job && service.may_end() {
            let message = format!("`{name}` runs as a {kind}, which restarts it whenever it ends");
            self.warn(name, policy_key, message, "if it is meant to end, set `octocompose.job`");
        }
        if self.scope.owner.is_some() && options.image_config.is_none() {
            let message = "the controller reads no image, so this one's volumes, ports and health check are ignored";
            self.warn(
                name,
                "image",
                message,
                "hand it what `octoctl render --as stack` prints, or write them in the Stack",
            );
        }
        self.autoscale(name, service);
        if let Some(owner) = service.network_owner() {
            if is_job {
                let message = format!("a job can't run in the pod of `{owner}`, where it would be restarted for ever");
                self.refuse(name, "network_mode", message, format!("remove it, and reach `{owner}` by its name"));
            }
            if options.patch.is_some()
                || options.kind.is_some()
                || options.service_account.is_some()
                || options.service_type.is_some()
            {
                let message = format!("`{name}` runs in the pod of `{owner}`, whose keys count");
                self.warn(name, "octocompose.kubernetes", message, format!("move them to `{owner}`"));
            }
        }
        if options.patch.as_ref().is_some_and(|patch| !patch.is_object()) {
            self.refuse(
                name,
                "octocompose.kubernetes.patch",
                "the patch must be a mapping",
                "write it as a part of the workload's manifest",
            );
        }
        if kind == Kind::StatefulSet && service.update_config().parallelism.is_some_and(|count| count != 1) {
            self.warn(
                name,
                "deploy.update_config.parallelism",
                "a StatefulSet replaces one pod at a time",
                "remove it",
            );
        }
        let own_check = service.healthcheck.as_ref().filter(|check| !check.disable);
        let checks = service.octocompose.health.len() + usize::from(own_check.is_some());
        if service.octocompose.on_unhealthy == OnUnhealthy::Restart && checks > 1 {
            let message =
                "only commands, or else the first check, restart a container; the others take it out of service";
            self.warn(name, "octocompose.onUnhealthy", message, "write the checks that should restart it as commands");
        }
        for (key, labels) in [
            ("labels", &service.labels),
            ("annotations", &service.annotations),
            ("deploy.labels", &service.deploy.labels),
        ] {
            if let Some(label) = labels.keys().find(|label| !is_label_key(label)) {
                let hint = "use at most 63 letters, digits, `-`, `_` and `.`, perhaps after `DOMAIN/`";
                self.warn(
                    name,
                    key,
                    format!("Kubernetes takes no key like `{label}`, so such keys are left out"),
                    hint,
                );
            }
        }
    }

    fn autoscale(&mut self, name: &str, service: &Service) {
        const KEY: &str = "octocompose.kubernetes.autoscale";
        let Some(bounds) = &service.octocompose.kubernetes.autoscale else { return };
        let resources = &service.deploy.resources;
        let cpus =
            [&resources.reservations, &resources.limits].into_iter().flatten().filter_map(|amounts| amounts.cpus);
        let mut written = service.single_writer_volumes(&self.stack.volumes);
        let shared = written.find(|(_, volume)| !volume.octocompose.per_replica);
        let least = bounds.min.unwrap_or(1);
        if !matches!(self.kind(name, service), Kind::Deployment | Kind::StatefulSet) {
            self.refuse(name, KEY, "a job or a global service has no count to scale", "remove it");
        } else if least == 0 || bounds.max.is_none_or(|most| most < least) {
            self.refuse(name, KEY, "it needs a `max`, and a `min` from 1 to that", "write `{min: 2, max: 10}`");
        } else if let Some((volume, _)) = shared.filter(|_| bounds.max > Some(1)) {
            let message = format!("it would start a second writer of the volume `{volume}`");
            self.refuse(
                name,
                KEY,
                message,
                "set the volume's `octocompose.per_replica`, or `access_mode: ReadWriteMany`",
            );
        } else if cpus.chain(service.cpus).next().is_none() && service.cpu_quota.is_none() {
            let message = "it goes by the share of the CPU that the service reserves, and this reserves none";
            self.refuse(name, KEY, message, "set `deploy.resources.reservations.cpus`");
        }
    }

    pub(super) fn confinement(&mut self, name: &str, service: &Service) {
        for entry in &service.security_opt {
            match SecurityOption::parse(entry) {
                Err(error) => self.failed(name, "security_opt", &error),
                Ok(SecurityOption::Ignored) => {
                    self.warn(name, "security_opt", format!("`{entry}` is ignored"), PATCH_HINT)
                }
                Ok(_) => {}
            }
        }
        for setting in service.sysctls.keys().filter(|setting| !security::SAFE_SYSCTLS.contains(&setting.as_str())) {
            self.warn(name, "sysctls", format!("`{setting}` is ignored, since a node must allow it first"), PATCH_HINT);
        }
        for (key, mode) in [("pid", &service.pid), ("ipc", &service.ipc)] {
            let joined = mode.as_deref().filter(|mode| mode.contains(':'));
            if joined.is_some_and(|mode| Some(mode) != service.network_mode.as_deref()) {
                self.refuse(
                    name,
                    key,
                    format!("only containers of one pod can share `{key}`"),
                    "give `network_mode` the same `service:NAME`",
                );
            }
        }
        for (key, hooks) in [("post_start", &service.post_start), ("pre_stop", &service.pre_stop)] {
            if hooks.iter().any(|hook| hook.privileged || (hook.user.is_some() && hook.user != service.user)) {
                self.refuse(
                    name,
                    key,
                    "Kubernetes runs a hook only as the container's own user",
                    "remove `user` and `privileged`, or use an `init` step",
                );
            }
        }
        for (key, files) in [("secrets", &service.secrets), ("configs", &service.configs)] {
            if files.iter().any(|file| file.uid.as_ref().is_some_and(|uid| uid != "0")) {
                self.warn(
                    name,
                    key,
                    "mounted files belong to root on Kubernetes, and others read them through the pod's group",
                    "remove `uid`",
                );
            }
        }
    }
}

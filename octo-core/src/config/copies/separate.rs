//! Gives a copy its own of all that the files name outright, and warns where that leaves it with less.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Copy, SEPARATOR};
use crate::config::limits::Reports;
use crate::config::load::Merged;
use crate::git::Ignored;
use crate::model::{AccessMode, Build, Map, Mount, MountKind, Service, Stack, StackCopy, Volume, default_image_name};
use crate::operator::Placement;
use crate::revision::binds;
use crate::{code, files, text};

/// What is bound from these is the machine's, and no service's data.
const SYSTEM_FOLDERS: [&str; 7] = ["/dev", "/etc", "/proc", "/run", "/sys", "/tmp/.X11-unix", "/var/run"];

pub(in crate::config) struct Separation<'a> {
    pub copy: &'a Copy,
    pub merged: &'a Merged,
    pub placements: &'a Map<Placement>,
    /// The paths that are the project's, wherever it runs.
    pub own_paths: &'a BTreeSet<PathBuf>,
    pub reports: &'a mut Reports,
}

impl Separation<'_> {
    pub fn run(&mut self, stack: &mut Stack) {
        self.volumes(stack);
        self.binds(stack);
        self.networks(stack);
        self.container_names(stack);
        self.images(stack);
        for (name, service) in &mut stack.services {
            let ingress = service.octocompose.kubernetes.ingress.iter_mut();
            ingress.flat_map(|it| &mut it.host).for_each(|host| *host = self.host_name(host));
            self.refuse_shared(name, service);
        }
        self.redirect_addresses(stack);
        stack.services.keys().for_each(|name| self.warn_of_ports(stack, name));
        stack.copy = Some(StackCopy { name: self.copy.name.clone(), ports: self.copy.ports() });
    }

    pub(super) fn warn(&mut self, path: &[&str], message: String, hint: &str) {
        self.reports.warn(self.merged.error(path, message).with_hint(hint));
    }

    pub(super) fn placement(&self, service: &Service) -> Option<&Placement> {
        self.placements.get(service.target_name())
    }

    /// `name` with the copy's at its end.
    fn marked(&self, name: &str) -> String {
        format!("{name}{SEPARATOR}{}", self.copy.name)
    }

    /// `name` under the project's.
    fn own(&self, name: &str) -> String {
        let prefix = format!("{}_", self.copy.project);
        if name.starts_with(&prefix) { name.to_owned() } else { prefix + name }
    }

    fn host_name(&self, host: &str) -> String {
        match host.strip_prefix("*.") {
            Some(domain) => format!("*.{}.{domain}", self.copy.name),
            None => format!("{}.{host}", self.copy.name),
        }
    }

    fn volumes(&mut self, stack: &mut Stack) {
        for (key, volume) in &mut stack.volumes {
            let is_in_memory = volume.driver_opts.get("type").is_some_and(|kind| kind == "tmpfs");
            let device = volume.driver_opts.get("device").filter(|_| !is_in_memory);
            let is_in_own_folder = device.is_some_and(|device| self.is_in_worktree(device.as_ref()));
            // A driver's options may name a share, a disk or a folder.
            let names_place = !volume.driver_opts.is_empty() && !is_in_memory && !is_in_own_folder;
            if volume.external || names_place {
                let message = format!("this copy has an empty volume of its own in place of `{key}`");
                self.warn(
                    &["volumes", key],
                    message,
                    "a copy never mounts another's volume; fill it with `octoctl cp`",
                );
                *volume =
                    Volume { name: volume.name.clone(), octocompose: volume.octocompose.clone(), ..Volume::default() };
            }
            volume.name = self.own(&volume.name);
        }
    }

    fn is_in_worktree(&self, path: &Path) -> bool {
        self.copy.worktree.as_ref().is_some_and(|top| files::real_path(path).starts_with(top))
    }

    /// Whether a writable bind of `source` would reach what another copy, or the stack itself, keeps there.
    fn is_shared_data(&self, source: &Path, placement: &Placement) -> bool {
        let is_systems = SYSTEM_FOLDERS.iter().any(|folder| source.starts_with(folder)) || source.parent().is_none();
        if (is_systems && !self.own_paths.contains(source))
            || source.extension().is_some_and(|extension| extension == "sock")
        {
            return false;
        }
        // Elsewhere a path of the project's already stands for a volume of its own.
        if !placement.binds_this_host() {
            return !self.own_paths.contains(source);
        }
        if self.is_in_worktree(source) {
            return false;
        }
        if source.exists() && !source.is_dir() {
            let is_code = code::is_program_file(source) || binds::is_configuration(source);
            return code::is_data(source)
                || (source.is_file() && !is_code && !self.copy.tracked.contains(&files::real_path(source)));
        }
        let real = files::real_path(source);
        let mut tracked = self.copy.tracked.range(real.clone()..).take_while(|file| file.starts_with(&real));
        let has_code = tracked.any(|file| !is_placeholder(file));
        !has_code || Ignored::in_folder(source).is_some_and(|ignored| ignored.has_all())
    }

    fn binds(&mut self, stack: &mut Stack) {
        // By target and source: the key of the volume that takes its place.
        let mut replaced: Map<Map<String>> = Map::new();
        for (name, service) in &stack.services {
            let Some(placement) = self.placements.get(service.target_name()) else { continue };
            let path = ["services", name, "volumes"];
            for source in service.writable_binds() {
                let shown = source.strip_prefix(&stack.dir).unwrap_or(source).display().to_string();
                if !self.is_shared_data(source, placement) {
                    let is_source_code = self.own_paths.contains(source) && source.is_dir();
                    if is_source_code && placement.binds_this_host() && !self.is_in_worktree(source) {
                        let message = format!("{name}: this copy shares the folder ./{shown}, and may write to it");
                        self.warn(&path, message, "git tracks files in it; keep data in a named volume, or add `:ro`");
                    }
                    continue;
                }
                if source.is_file() || placement.layout.is_host() {
                    let error =
                        self.merged.error(&path, format!("{name}: this copy would write to {shown} as others do"));
                    self.reports.error(error.with_hint("keep that data in a named volume, or bind it with `:ro`"));
                    continue;
                }
                let message = format!("{name}: this copy has a volume of its own in place of the folder {shown}");
                self.warn(&path, message, "it is shared only if it is bound with `:ro`, or git tracks files in it");
                let key = format!("{}-{}", text::dns_label(&shown), &text::sha256(&shown)[..4]);
                let on_target = replaced.entry(service.target_name().to_owned()).or_default();
                on_target.insert(source.display().to_string(), key);
            }
        }
        for service in stack.services.values_mut() {
            let Some(keys) = replaced.get(service.target_name()) else { continue };
            for mount in &mut service.volumes {
                let Some(key) = mount.bound_path().and_then(|source| keys.get(source)) else { continue };
                let mut volume = Volume { name: self.own(key), ..Volume::default() };
                volume.octocompose.access_mode = Some(AccessMode::ReadWriteMany);
                stack.volumes.insert(key.clone(), volume);
                *mount =
                    Mount { kind: Some(MountKind::Volume), source: Some(key.clone()), bind: None, ..mount.clone() };
            }
        }
    }

    fn networks(&mut self, stack: &mut Stack) {
        let shared = &stack.octoctl.engine.shared_networks;
        for (key, network) in stack.networks.iter_mut().filter(|(key, _)| !shared.contains(key)) {
            // There a service's name would lead to this copy as well as to the stack's own.
            if std::mem::take(&mut network.external) {
                let message = format!("this copy has a network of its own in place of the external `{key}`");
                self.warn(&["networks", key], message, "to join that one, list it in `octoctl.engine.shared_networks`");
            }
            if !std::mem::take(&mut network.ipam.config).is_empty() {
                let message =
                    format!("in this copy `{key}` has another subnet, and no service has a fixed address in it");
                self.warn(&["networks", key], message, "reach services by their names");
            }
            network.name = self.own(&network.name);
            network.driver_opts.remove("com.docker.network.bridge.name");
            for attachment in stack.services.values_mut().filter_map(|it| it.networks.get_mut(key)?.as_mut()) {
                attachment.ipv4_address = None;
                attachment.ipv6_address = None;
            }
        }
    }

    fn container_names(&mut self, stack: &mut Stack) {
        let shared = &stack.octoctl.engine.shared_networks;
        let mut renamed = Map::new();
        // In a cluster it is only a further host name.
        let has_containers = |it: &&mut Service| self.placement(it).is_some_and(|at| !at.capabilities.registry);
        for service in stack.services.values_mut().filter(has_containers) {
            let Some(name) = service.container_name.take() else { continue };
            service.container_name = Some(self.marked(&name));
            // Other services may know it by that name.
            for (_, attachment) in service.networks.iter_mut().filter(|(key, _)| !shared.contains(key)) {
                attachment.get_or_insert_default().aliases.push(name.clone());
            }
            renamed.insert(name.clone(), self.marked(&name));
        }
        for service in stack.services.values_mut() {
            let modes = [&mut service.network_mode, &mut service.pid, &mut service.ipc].into_iter().flatten();
            for reference in modes.chain(&mut service.volumes_from) {
                let name = reference.strip_prefix("container:").and_then(|rest| rest.split(':').next());
                if let Some((name, own)) = name.and_then(|name| renamed.get_key_value(name)) {
                    *reference = reference.replacen(&format!(":{name}"), &format!(":{own}"), 1);
                }
            }
        }
    }

    fn refuse_shared(&mut self, name: &str, service: &Service) {
        let is_others = |from: &String| from.starts_with("container:") && !from.contains(&self.marked(""));
        if service.volumes_from.iter().any(is_others) {
            let message = format!("{name}: a copy can't have the volumes of a container that isn't its own");
            let error = self.merged.error(&["services", name, "volumes_from"], message);
            self.reports.error(error.with_hint("name one of the stack's services, or mount a volume"));
        }
        if service.octocompose.systemd.unit.is_some() && self.placement(service).is_some_and(|it| it.layout.is_host()) {
            let error = self
                .merged
                .error(&["services", name, "octocompose"], format!("{name}: a copy can't have the host's unit too"));
            self.reports.error(error.with_hint("give the service a `command` instead"));
        }
        if service.network_mode.as_deref() == Some("host")
            && self.placement(service).is_some_and(|it| !it.layout.is_host())
        {
            let message = format!("{name} listens on the host's own ports, as it does in every other copy");
            self.warn(&["services", name, "network_mode"], message, "publish them under `ports` instead");
        }
    }

    fn images(&mut self, stack: &mut Stack) {
        let base = stack.name.strip_suffix(&self.marked("")).unwrap_or(&stack.name);
        // By the name that it has in the stack itself: the service that builds an image, and this copy's name for it.
        let mut built: Map<(String, String)> = Map::new();
        for (name, service) in &mut stack.services {
            let target = service.target_name().to_owned();
            let Some(build) = &mut service.build else { continue };
            if service.image.is_none() {
                let own = default_image_name(&stack.name, name);
                built.insert(with_tag(&default_image_name(base, name)), (name.clone(), own));
            }
            // No registry has the copy's tag. On a cluster the key is about the nodes, and a build pulls nothing.
            let is_on_cluster = self.placements.get(&target).is_some_and(|it| it.capabilities.registry);
            if service.image.is_some() && !is_on_cluster && Path::new(&build.context).is_dir() {
                service.pull_policy.get_or_insert_with(|| "never".to_owned());
            }
            // One that is named after the project is the copy's already.
            for image in service.image.iter_mut().chain(&mut build.tags).filter(|it| !it.contains(&stack.name)) {
                let original = with_tag(image);
                *image = self.marked(&original);
                built.insert(original, (name.clone(), image.clone()));
            }
        }
        for (name, service) in &mut stack.services {
            let Some(build) = &mut service.build else {
                let own = service.image.as_deref().and_then(|image| built.get(&with_tag(image)));
                service.image = own.map(|(_, image)| image.clone()).or(service.image.take());
                continue;
            };
            for image in images_named_by(build) {
                if let Some((builder, _)) = built.get(&with_tag(&image)).filter(|(builder, _)| builder != name) {
                    build.additional_contexts.entry(image).or_insert(format!("service:{builder}"));
                }
            }
        }
    }
}

/// Whether the file only holds or explains its folder's place, as `.gitkeep` and `README.md` do.
fn is_placeholder(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".", "readme", "license", "placeholder"].iter().any(|start| name.starts_with(start))
}

fn with_tag(image: &str) -> String {
    let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains(':'));
    if has_tag { image.to_owned() } else { format!("{image}:latest") }
}

/// The words after `FROM` and `--from=` in a build's Dockerfile. The build itself reports one that can't be read.
fn images_named_by(build: &Build) -> Vec<String> {
    let path = Path::new(&build.context).join(build.dockerfile.as_deref().unwrap_or_default());
    let text = build.dockerfile_inline.clone().or_else(|| std::fs::read_to_string(path).ok()).unwrap_or_default();
    let of_line = |line: &str| {
        let mut words = line.split_whitespace();
        match words.next()?.eq_ignore_ascii_case("FROM") {
            true => words.find(|word| !word.starts_with("--")),
            false => words.find_map(|word| word.strip_prefix("--from=")),
        }
        .map(str::to_owned)
    };
    text.lines().filter_map(of_line).collect()
}

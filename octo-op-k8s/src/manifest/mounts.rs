//! What a container mounts, and what its set-up must do for that to be as on Docker.

use std::collections::BTreeMap;
use std::path::Path;

use k8s_openapi::api::core::v1::{
    ConfigMapProjection, EmptyDirVolumeSource, HostPathVolumeSource, ImageVolumeSource, KeyToPath,
    PersistentVolumeClaimVolumeSource, ProjectedVolumeSource, SecretProjection, Volume, VolumeMount, VolumeProjection,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use octo_core::model::{self, AccessMode, ByteSize, Map, Mount, MountKind};
use octo_core::operator::UnitSpec;
use octo_core::text::{dns_label, sha256};
use octo_core::{Error, Result};

use super::bound::{BoundFile, Content, Files, KEY_PREFIX};
use super::claims::{self, SUBFOLDER};
use super::setup::{Setup, Task};
use super::text::Variables;
use super::{Translation, quota};
use crate::api::Kind;
use crate::names::fit;

/// A name for what one container mounts at `path`.
pub(super) fn private_name(what: &str, member: &UnitSpec, path: &str) -> String {
    let last = fit(&dns_label(path.rsplit('/').next().unwrap_or_default()), 40);
    format!("{what}-{last}-{}", &sha256(format!("{}:{path}", member.identity.service))[..6])
}

/// One of a container's mounts, before it has its place.
enum Planned {
    Ready(VolumeMount),
    /// Files of the project, which must leave room for what is mounted inside them. They are read-only, since
    /// what a service wrote to its copy would be lost with its pod.
    Bound(Content),
}

impl Translation<'_> {
    /// A container's `volumeMounts`. Of two at one path, the later counts.
    pub(super) fn mounts(&mut self, variables: &mut Variables, setup: &mut Setup) -> Result<Vec<VolumeMount>> {
        let member = variables.member;
        let service = &member.service;
        let mut planned = Map::new();
        for entry in &service.tmpfs {
            let (path, options) = entry.split_once(':').unwrap_or((entry, ""));
            let option = |name: &str| options.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
            let mount = self.in_memory(member, path, option("size").and_then(|size| size.parse().ok()));
            setup.set_folder(&mount, option("mode"), option("uid"), option("gid"));
            planned.insert(path.to_owned(), Planned::Ready(mount));
        }
        if let Some(size) = service.shm_size {
            planned.insert("/dev/shm".to_owned(), Planned::Ready(self.in_memory(member, "/dev/shm", Some(size))));
        }
        for (target, items) in &service.octocompose.kubernetes.files {
            let content = Content::Copied(Files::of(&format!("{}:{target}", member.identity.service), items)?);
            planned.insert(target.clone(), Planned::Bound(content));
        }
        for mount in &service.volumes {
            let inline = match planned.remove(&mount.target) {
                Some(Planned::Bound(content)) => Some(content),
                _ => None,
            };
            planned.insert(mount.target.clone(), self.mount(member, mount, inline, setup)?);
        }
        let is_replaced = |path: &Path| service.octocompose.kubernetes.files.keys().any(|it| path == Path::new(it));
        for file in member.files.iter().filter(|file| !is_replaced(&file.path)) {
            planned.insert(file.path.to_string_lossy().into_owned(), Planned::Ready(self.file(variables, file)?));
        }

        let mut mounts = vec![];
        for (target, one) in &planned {
            let mount = match one {
                Planned::Ready(mount) => mount.clone(),
                Planned::Bound(content) => {
                    let inner = planned.iter().filter_map(|(other, planned)| {
                        let path =
                            Path::new(other).strip_prefix(target).ok()?.to_str().filter(|path| !path.is_empty())?;
                        Some((path.to_owned(), is_file(member, other, planned)))
                    });
                    self.bound(member, target, content, &inner.collect(), setup)?
                }
            };
            mounts.push(VolumeMount { mount_path: target.clone(), ..mount });
        }
        Ok(mounts)
    }

    /// Adds a volume to the pod, and gives the beginning of a mount of it.
    pub(super) fn volume(&mut self, name: String, source: Volume) -> VolumeMount {
        self.volumes.insert(name.clone(), Volume { name: name.clone(), ..source });
        VolumeMount { name, ..VolumeMount::default() }
    }

    /// Adds a folder that ends with the pod.
    pub(super) fn scratch(&mut self, name: String, in_memory: bool, size: Option<ByteSize>) -> VolumeMount {
        let size_limit = size.filter(|size| size.0 > 0).map(|size| Quantity(quota::bytes(size.0 as f64)));
        let medium = in_memory.then(|| "Memory".to_owned());
        let empty_dir = Some(EmptyDirVolumeSource { medium, size_limit, ..EmptyDirVolumeSource::default() });
        self.volume(name, Volume { empty_dir, ..Volume::default() })
    }

    fn in_memory(&mut self, member: &UnitSpec, path: &str, size: Option<ByteSize>) -> VolumeMount {
        self.scratch(private_name("scratch", member, path), true, size)
    }

    /// `inline` is what the stack's own text lays over a volume there.
    fn mount(
        &mut self,
        member: &UnitSpec,
        mount: &Mount,
        inline: Option<Content>,
        setup: &mut Setup,
    ) -> Result<Planned> {
        let target = &mount.target;
        let subpath = mount.volume.as_ref().or(mount.image.as_ref()).and_then(|options| options.subpath.clone());
        let content = mount.source.as_ref().and_then(|source| self.inputs.content.get(source)).cloned().or(inline);
        let made = match (mount.kind.unwrap_or_default(), mount.source.as_deref()) {
            (MountKind::Volume, Some(key)) => {
                let volume =
                    member.volumes.get(key).ok_or_else(|| Error::config(format!("there is no volume `{key}`")))?;
                let whole = self.named_volume(key, volume)?;
                let is_in_subfolder = self.inputs.in_subfolder.contains(key) || claims::stands_for_path(volume);
                let folder = is_in_subfolder.then_some(SUBFOLDER);
                let is_ours = !volume.external && volume.octocompose.access_mode != Some(AccessMode::ReadOnlyMany);
                match content {
                    Some(content) => self.overlay(member, mount, &whole, &content, setup)?,
                    None if is_ours => self.prepare_volume(mount, &whole, folder, setup),
                    // The kubelet gives every file to that group, which only the stack's own `user` may ask for.
                    None => self.needs_group |= member.service.user.is_some(),
                }
                let path = Vec::from_iter(folder.map(str::to_owned).into_iter().chain(subpath));
                VolumeMount { sub_path: (!path.is_empty()).then(|| path.join("/")), ..whole }
            }
            (MountKind::Volume, None) => {
                let whole = self.scratch(private_name("scratch", member, target), false, None);
                self.prepare_volume(mount, &whole, None, setup);
                VolumeMount { sub_path: subpath, ..whole }
            }
            (MountKind::Tmpfs, _) => {
                let options = mount.tmpfs.clone().unwrap_or_default();
                let made = self.in_memory(member, target, options.size);
                setup.set_folder(&made, options.mode.map(|mode| format!("{mode:o}")).as_deref(), None, None);
                made
            }
            (MountKind::Image, Some(image)) => {
                let source = ImageVolumeSource { reference: Some(image.to_owned()), pull_policy: None };
                let volume = Volume { image: Some(source), ..Volume::default() };
                VolumeMount { sub_path: subpath, ..self.volume(private_name("image", member, target), volume) }
            }
            (MountKind::Bind, _) if let Some(content) = content => {
                return Ok(Planned::Bound(content));
            }
            (MountKind::Bind, Some(path)) => {
                let host_path = Some(HostPathVolumeSource { path: path.to_owned(), type_: None });
                self.volume(private_name("node", member, target), Volume { host_path, ..Volume::default() })
            }
            (kind, _) => {
                return Err(Error::config(format!("`volumes` has a mount of type {kind}, which Kubernetes lacks"))
                    .with_hint("use a named volume"));
            }
        };
        Ok(Planned::Ready(VolumeMount { read_only: mount.read_only.then_some(true), ..made }))
    }

    fn named_volume(&mut self, key: &str, volume: &model::Volume) -> Result<VolumeMount> {
        let name = claims::claim_name(self.scope, key, volume);
        let claim_name = match self.fixed_replica() {
            _ if !volume.octocompose.per_replica => name,
            _ if self.kind == Kind::StatefulSet => return Ok(VolumeMount { name, ..VolumeMount::default() }),
            Some(replica) => claims::replica_claim(self.scope, self.unit, key, volume, replica),
            None => {
                return Err(Error::config(format!("the volume `{key}` is `per_replica`, which needs a StatefulSet"))
                    .with_hint("set `octocompose.kubernetes.kind: StatefulSet`"));
            }
        };
        let persistent_volume_claim = Some(PersistentVolumeClaimVolumeSource { claim_name, read_only: None });
        Ok(self.volume(fit(&dns_label(key), 50), Volume { persistent_volume_claim, ..Volume::default() }))
    }

    /// Has a new volume filled from the image, and given to the service's user.
    fn prepare_volume(&mut self, mount: &Mount, whole: &VolumeMount, folder: Option<&str>, setup: &mut Setup) {
        self.needs_group |= !setup.is_root;
        if !setup.is_possible {
            return;
        }
        let options = mount.volume.clone().unwrap_or_default();
        let top = setup.see(whole);
        let data = folder.map_or_else(|| top.clone(), |folder| format!("{top}/{folder}"));
        let source = if options.nocopy || options.subpath.is_some() { "" } else { &mount.target };
        setup.add(Task::Fill, &[source, &data, &mount.target]);
        if !mount.read_only {
            setup.give_to_user(&data, false);
        }
    }

    /// Has a folder's tracked files laid over the volume that stands for it, or a file put into its own, once.
    fn overlay(
        &mut self,
        member: &UnitSpec,
        mount: &Mount,
        whole: &VolumeMount,
        content: &Content,
        setup: &mut Setup,
    ) -> Result<()> {
        self.needs_group |= !setup.is_root;
        let hint = "bind it with `:ro`, and keep what the service writes in a named volume";
        setup.require(&format!("keep what it writes to {} beside your files", mount.target), hint)?;
        let copy = self.unpack(member, &mount.target, content, setup).0;
        let top = setup.see(whole);
        let data = format!("{top}/{SUBFOLDER}");
        match mount.volume.as_ref().and_then(|options| options.subpath.as_ref()) {
            Some(file) => setup.add(Task::Seed, &[&copy, &format!("{data}/{file}")]),
            None => {
                let version = version_of(member, mount);
                setup.add(Task::Lay, &[&copy, &top, &data, &version, &octo_core::code::DATABASES_AND_LOGS.join(" ")]);
                setup.lays.push(version);
            }
        }
        setup.give_to_user(&data, false);
        Ok(())
    }

    /// The mount of the project's files at `target`. `inner` has the mounts in them, each with whether it is a file.
    fn bound(
        &mut self,
        member: &UnitSpec,
        target: &str,
        content: &Content,
        inner: &Map<bool>,
        setup: &mut Setup,
    ) -> Result<VolumeMount> {
        let is_plain = |file: &&BoundFile| !setup.is_possible || file.is_for_all();
        match content {
            Content::Copied(copied) if let Some(file) = copied.single().filter(is_plain) => {
                self.needs_group |= !file.is_for_all();
                if file.external.is_some() {
                    let folder =
                        self.projection(member, target, &[BoundFile { path: "file".to_owned(), ..file.clone() }]);
                    return Ok(VolumeMount { sub_path: Some("file".to_owned()), ..folder });
                }
                return Ok(self.own_file(file.is_private(), file.mode, &file.key, file.content.clone()));
            }
            Content::Copied(copied) if !setup.is_possible => {
                let mut files = copied.with_links_followed();
                // The folder is read-only, so what is mounted inside it needs a place that is there.
                for (path, is_file) in inner {
                    files.retain(|file| !Path::new(&file.path).starts_with(path));
                    let path = if *is_file { path.clone() } else { format!("{path}/.keep") };
                    let key = format!("{KEY_PREFIX}empty");
                    files.push(BoundFile { path, mode: 0o444, key, secret: true, ..BoundFile::default() });
                }
                self.needs_group |= files.iter().any(|file| !file.is_for_all());
                return Ok(self.projection(member, target, &files));
            }
            _ => setup.require(&format!("get more than 1 MB at {target}"), "build those files into the image")?,
        }
        let (copy, mount) = self.unpack(member, target, content, setup);
        for (path, is_file) in inner {
            setup.add(Task::MakeRoom, &[&format!("{copy}/{path}"), if *is_file { "file" } else { "folder" }]);
        }
        Ok(VolumeMount { read_only: Some(true), ..mount })
    }

    /// Has the set-up make real files of `content`. Gives their path there, and a mount of them.
    fn unpack(
        &mut self,
        member: &UnitSpec,
        target: &str,
        content: &Content,
        setup: &mut Setup,
    ) -> (String, VolumeMount) {
        // What is kept as a secret stays off the node's disk, where it is small enough.
        let room = self.scratch(private_name("copy", member, target), matches!(content, Content::Copied(_)), None);
        let copy = format!("{}/copy", setup.see(&room));
        match content {
            Content::Carried { image, path } => {
                setup.image = Some(image.clone());
                setup.add(Task::Unpack, &[path, &copy]);
            }
            Content::Copied(copied) => {
                let single = copied.single().map(|file| BoundFile { path: "file".to_owned(), ..file.clone() });
                let inside = if single.is_some() { "/..data/file" } else { "/..data/." };
                let files = single.map_or_else(|| copied.files.clone(), |file| vec![file]);
                self.needs_group |= !setup.is_root && files.iter().any(|file| !file.is_for_all());
                if !files.is_empty() {
                    let source = setup.see(&self.projection(member, target, &files));
                    setup.add(Task::Unpack, &[&format!("{source}{inside}"), &copy]);
                }
                let empty = copied.folders.iter().map(String::as_str).chain(files.is_empty().then_some("."));
                empty.for_each(|path| setup.add(Task::MakeRoom, &[&format!("{copy}/{path}"), "folder"]));
                copied.links.iter().for_each(|(path, to)| setup.add(Task::Link, &[to, &format!("{copy}/{path}")]));
            }
        }
        setup.give_to_user(&copy, true);
        (copy, VolumeMount { sub_path: Some("copy".to_owned()), ..room })
    }

    /// A folder of `files`, straight from the unit's ConfigMap and Secret.
    fn projection(&mut self, member: &UnitSpec, target: &str, files: &[BoundFile]) -> VolumeMount {
        let mut objects = BTreeMap::<(bool, String), Vec<KeyToPath>>::new();
        for file in files {
            if file.external.is_none() {
                self.content(file.is_private()).insert(file.key.clone(), file.content.clone());
            }
            let name = file.external.clone().unwrap_or_else(|| self.files_name());
            let (key, path) = (file.key.clone(), file.path.clone());
            let item = KeyToPath { key, path, mode: Some(file.mode as i32), ..KeyToPath::default() };
            objects.entry((file.is_private(), name)).or_default().push(item);
        }
        let source = |((is_private, name), items): ((bool, String), _)| {
            let mut source = VolumeProjection::default();
            if is_private {
                source.secret = Some(SecretProjection { name, items: Some(items), ..Default::default() });
            } else {
                source.config_map = Some(ConfigMapProjection { name, items: Some(items), ..Default::default() });
            }
            source
        };
        self.projected(private_name("folder", member, target), objects.into_iter().map(source).collect())
    }

    pub(super) fn projected(&mut self, name: String, sources: Vec<VolumeProjection>) -> VolumeMount {
        let projected = Some(ProjectedVolumeSource { sources: Some(sources), ..ProjectedVolumeSource::default() });
        VolumeMount { read_only: Some(true), ..self.volume(name, Volume { projected, ..Volume::default() }) }
    }
}

/// What tells this version of the files that are laid over `mount` from others.
fn version_of(member: &UnitSpec, mount: &Mount) -> String {
    let inline = || {
        let files = member.service.octocompose.kubernetes.files.get(&mount.target);
        sha256(serde_json::json!(files).to_string())[..32].to_owned()
    };
    mount.source.as_ref().and_then(|key| member.parcels.get(key)).cloned().unwrap_or_else(inline)
}

fn is_file(member: &UnitSpec, target: &str, planned: &Planned) -> bool {
    let is_seeded = |mount: &Mount| {
        let volume = mount.named_volume().and_then(|key| member.volumes.get(key));
        volume.is_some_and(claims::stands_for_path) && mount.volume.as_ref().is_some_and(|it| it.subpath.is_some())
    };
    match planned {
        Planned::Bound(Content::Copied(copied)) => copied.single().is_some(),
        Planned::Bound(Content::Carried { path, .. }) => !path.ends_with("/."),
        Planned::Ready(_) => {
            member.files.iter().any(|file| file.path == Path::new(target))
                || member.service.volumes.iter().any(|mount| mount.target == target && is_seeded(mount))
        }
    }
}

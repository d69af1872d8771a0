//! A container's mounts.
//!
//! The API has two forms. Only a bind, `SOURCE:TARGET:OPTIONS`, creates a missing folder and relabels for SELinux,
//! and only a mount has the other options. Like Compose, we use a bind where it can say everything.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use octo_core::model::{BindOptions, Mount, MountKind};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::{Surroundings, some};
use crate::project::Project;
use crate::{labels, volumes};

const API_SOCKET: &str = "/var/run/docker.sock";

#[derive(Default)]
pub(super) struct Mounts {
    pub binds: Vec<String>,
    pub mounts: Vec<Value>,
    /// The paths of its anonymous volumes, the image's included.
    pub anonymous: BTreeSet<String>,
}

pub(super) fn translate(project: &Project, unit: &UnitSpec, around: &Surroundings) -> Result<Mounts> {
    let (service, mut all) = (&unit.service, Mounts::default());
    for mount in &service.volumes {
        let source = mount.source.as_deref().filter(|source| !source.is_empty());
        match (mount.kind.unwrap_or_default(), source) {
            (MountKind::Volume, Some(key)) => {
                let volume =
                    unit.volumes.get(key).ok_or_else(|| Error::config(format!("there is no volume `{key}`")))?;
                all.add_named(mount, &volumes::name(volume, unit.identity.replica));
            }
            (MountKind::Volume, None) => all.add_anonymous(mount, project, around),
            (MountKind::Bind, Some(source)) if let Some(path) = around.parcels.get(source) => {
                // Nobody else can give a file of ours the label that SELinux asks for.
                let mut bind = BindOptions::default();
                bind.selinux = Some("z".to_owned());
                let mut mount = mount.clone();
                mount.bind = Some(bind);
                all.add_path(&mount, path);
            }
            (MountKind::Bind, Some(path)) => all.add_path(mount, path),
            (MountKind::Tmpfs, _) => {
                let options = mount.tmpfs.as_ref();
                let options =
                    options.map(|tmpfs| json!({"SizeBytes": tmpfs.size.map(|size| size.0), "Mode": tmpfs.mode}));
                all.add(mount, None, "TmpfsOptions", json!(options));
            }
            (MountKind::Image, Some(image)) => {
                let options = mount.image.as_ref().map(|image| json!({"Subpath": image.subpath}));
                all.add(mount, Some(image), "ImageOptions", json!(options));
            }
            (kind, _) => return Err(Error::config(format!("the {kind} mount at {} can't be made", mount.target))),
        }
    }
    // The engine makes a volume for each of the image's that nothing else covers. Those are inherited too.
    let tmpfs = service.tmpfs.iter().filter_map(|entry| entry.split(':').next());
    let covered: Vec<_> = service.volumes.iter().map(|mount| mount.target.as_str()).chain(tmpfs).map(clean).collect();
    for path in around.image.volumes.iter().map(|path| clean(path)) {
        if !covered.contains(&path) && service.volumes_from.is_empty() {
            let inherited = around.inherited.get(&path);
            all.mounts.extend(inherited.map(|name| json!({"Type": "volume", "Source": name, "Target": path})));
            all.anonymous.insert(path);
        }
    }
    for (source, target) in &around.staged {
        let target = target.display().to_string();
        all.mounts.push(json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": true}));
    }
    if service.use_api_socket {
        // The source is a path of the engine's host, which for Docker Desktop is not where we reach it. Only Podman
        // and a rootless engine are known not to listen at the usual place.
        let own =
            project.client.endpoint.socket().filter(|path| around.version.podman || path.starts_with("/run/user"));
        let socket = own.unwrap_or(Path::new(API_SOCKET)).display().to_string();
        all.mounts.push(json!({"Type": "bind", "Source": socket, "Target": API_SOCKET}));
    }
    Ok(all)
}

/// A path as the engine reports it.
fn clean(path: &str) -> String {
    Path::new(path).components().collect::<PathBuf>().display().to_string()
}

impl Mounts {
    fn add(&mut self, mount: &Mount, source: Option<&str>, key: &str, options: Value) {
        self.mounts.push(json!({"Type": mount.kind.unwrap_or_default(), "Source": source, "Target": mount.target,
            "ReadOnly": mount.read_only.then_some(true), "Consistency": mount.consistency, key: options}));
    }

    /// `false` means that a colon in a path rules this form out.
    fn add_bind(&mut self, mount: &Mount, source: &str) -> bool {
        let extra = mount.bind.iter().flat_map(|bind| [&bind.selinux, &bind.propagation]).flatten();
        let mode = if mount.read_only { "ro" } else { "rw" };
        let options: Vec<_> = [mode].into_iter().chain(extra.map(String::as_str)).collect();
        let fits = !source.contains(':') && !mount.target.contains(':');
        self.binds.extend(fits.then(|| format!("{source}:{}:{}", mount.target, options.join(","))));
        fits
    }

    fn add_named(&mut self, mount: &Mount, name: &str) {
        let options = mount.volume.clone().unwrap_or_default();
        if options != Default::default() || !self.add_bind(mount, name) {
            let options = json!({"NoCopy": options.nocopy, "Subpath": options.subpath, "Labels": some(options.labels)});
            self.add(mount, Some(name), "VolumeOptions", options);
        }
    }

    fn add_anonymous(&mut self, mount: &Mount, project: &Project, around: &Surroundings) {
        let (path, mut options) = (clean(&mount.target), mount.volume.clone().unwrap_or_default());
        options.labels.insert(labels::ANONYMOUS.into(), project.name.clone());
        let options = json!({"NoCopy": options.nocopy, "Labels": options.labels});
        self.add(mount, around.inherited.get(&path).map(String::as_str), "VolumeOptions", options);
        self.anonymous.insert(path);
    }

    fn add_path(&mut self, mount: &Mount, path: &str) {
        let bind = mount.bind.clone().unwrap_or_default();
        let recursive = bind.recursive.as_deref().filter(|recursive| *recursive != "enabled");
        if bind.create_host_path == Some(false) || recursive.is_some() || !self.add_bind(mount, path) {
            let is = |word| (recursive == Some(word)).then_some(true);
            let options = json!({"Propagation": bind.propagation, "NonRecursive": is("disabled"),
                "ReadOnlyNonRecursive": is("writable"), "ReadOnlyForceRecursive": is("readonly"),
                "CreateMountpoint": bind.create_host_path.unwrap_or(true).then_some(true)});
            self.add(mount, Some(path), "BindOptions", options);
        }
    }
}

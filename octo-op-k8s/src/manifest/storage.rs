//! Volumes, their claims, and the files that a unit reads.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use octo_core::deferred;
use octo_core::model::{AccessMode, ByteSize, Map, Mount, MountKind, Volume};
use octo_core::operator::{UnitFile, UnitSpec};
use octo_core::text::{dns_label, sha256};
use octo_core::{Error, Result};
use serde_json::{Value, json};

use super::bound::{self, BoundFile};
use super::text::{REPLICA as REPLICA_VARIABLE, Variables, with_replica};
use super::workload::names_replica;
use super::{Inputs, Translation, files_name, identities, kind_of, members, pod, quota};
use crate::api::Kind;
use crate::json::{Json, tidy};
use crate::names::{REPLICA, STACK, Scope, VOLUME, existing, fit, tag};

const DEFAULT_SIZE: ByteSize = ByteSize(1 << 30);

/// A Secret or ConfigMap that the user made, written as `NAME` or `NAME/KEY`.
pub(crate) struct External<'a> {
    pub kind: Kind,
    pub name: String,
    written: &'a str,
}

impl<'a> External<'a> {
    pub fn named(kind: Kind, written: &'a str) -> Self {
        Self { kind, name: existing(written.split('/').next().unwrap_or_default()), written }
    }

    fn of_file(file: &'a UnitFile) -> Option<Self> {
        Some(Self::named(if file.secret { Kind::Secret } else { Kind::ConfigMap }, file.external.as_deref()?))
    }

    pub fn all(unit: &'a UnitSpec) -> impl Iterator<Item = Self> {
        members(unit).flat_map(|member| {
            let secrets = member.external_secrets.values().map(|name| Self::named(Kind::Secret, name));
            secrets.chain(member.files.iter().filter_map(Self::of_file))
        })
    }

    /// The key that was written, else its only one, else its name.
    pub fn key(&self, inputs: &Inputs) -> String {
        let only = inputs.only_keys.get(&self.name).map(String::as_str);
        self.written.split_once('/').map(|(_, key)| key).or(only).unwrap_or(self.written).to_owned()
    }
}

/// The name of a volume's claim. A replica's own has the StatefulSet's name and the number after it.
pub(crate) fn claim_name(scope: &Scope, key: &str, volume: &Volume) -> String {
    let is_named = !volume.name.is_empty() && volume.name != format!("{}_{key}", scope.project);
    match () {
        () if volume.octocompose.per_replica => fit(&dns_label(key), 50),
        () if is_named => existing(&volume.name),
        () if volume.external => existing(key),
        () => scope.name(key),
    }
}

fn replica_claim(scope: &Scope, unit: &UnitSpec, key: &str, volume: &Volume, replica: u32) -> String {
    format!("{}-{}-{replica}", claim_name(scope, key, volume), scope.name(&unit.identity.service))
}

fn volumes(unit: &UnitSpec) -> Map<&Volume> {
    members(unit).flat_map(|member| &member.volumes).map(|(key, volume)| (key.clone(), volume)).collect()
}

fn claim(scope: &Scope, name: &str, key: &str, volume: &Volume, replica: Option<u32>) -> Value {
    let options = &volume.octocompose;
    let (labels, mut annotations) = pod::labels_and_annotations(&volume.labels);
    annotations.insert(VOLUME.into(), key.into());
    annotations.extend(replica.map(|number| (REPLICA.into(), number.to_string())));
    let body = json!({
        "metadata": {"labels": labels, "annotations": annotations},
        "spec": {
            "accessModes": [options.access_mode.unwrap_or_default().as_str()],
            "storageClassName": options.storage_class.as_ref().or(scope.storage_class.as_ref()),
            "resources": {"requests": {"storage": quota::bytes(options.size.unwrap_or(DEFAULT_SIZE).0 as f64)}},
        },
    });
    tidy(scope.object(Kind::PersistentVolumeClaim, name, None, body))
}

/// The claims that a unit needs. We make a StatefulSet's too, so that they can grow and a one-off can mount them.
pub(crate) fn claims(scope: &Scope, unit: &UnitSpec) -> Vec<Value> {
    let mut claims = vec![];
    for (key, volume) in volumes(unit).into_iter().filter(|(_, volume)| !volume.external) {
        if !volume.octocompose.per_replica {
            claims.push(claim(scope, &claim_name(scope, &key, volume), &key, volume, None));
            continue;
        }
        let own = unit.identity.replica;
        for replica in if kind_of(unit) == Kind::StatefulSet { 0..unit.replicas } else { own..own + 1 } {
            claims.push(claim(scope, &replica_claim(scope, unit, &key, volume, replica), &key, volume, Some(replica)));
        }
    }
    claims
}

/// The names of the claims that a unit expects to find.
pub(crate) fn external_claims(scope: &Scope, unit: &UnitSpec) -> Vec<String> {
    let external = volumes(unit).into_iter().filter(|(_, volume)| volume.external);
    external.map(|(key, volume)| claim_name(scope, &key, volume)).collect()
}

/// Whether the file gives a size for the volume of this claim.
pub(crate) fn has_size(unit: &UnitSpec, claim: &Value) -> bool {
    volumes(unit).get(claim.annotation(VOLUME)).is_some_and(|volume| volume.octocompose.size.is_some())
}

pub(super) fn claim_templates(scope: &Scope, unit: &UnitSpec) -> Vec<Value> {
    let own = volumes(unit).into_iter().filter(|(_, volume)| volume.octocompose.per_replica);
    let template = |(key, volume): (String, &Volume)| {
        let mut claim = claim(scope, &claim_name(scope, &key, volume), &key, volume, Some(0));
        claim["metadata"]["namespace"] = Value::Null;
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

/// The labels and affinity that draw the pods that share a volume of one node to that node.
pub(super) fn affinity(scope: &Scope, unit: &UnitSpec) -> (Value, Value) {
    let (mut labels, mut terms) = (json!({}), vec![]);
    for (key, volume) in volumes(unit) {
        if volume.is_single_writer() && !volume.octocompose.per_replica {
            let label = format!("volume.octocompose.dev/{}", tag(&key));
            let selector = json!({"matchLabels": {STACK: scope.id, &label: "true"}});
            let term = json!({"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"});
            terms.push(json!({"weight": 100, "podAffinityTerm": term}));
            labels[label] = "true".into();
        }
    }
    (labels, json!({"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}))
}

impl Translation<'_> {
    /// A container's `volumeMounts`. Of two at one path, the later counts.
    pub(super) fn mounts(&mut self, variables: &mut Variables) -> Result<Vec<Value>> {
        let member = variables.member;
        let service = &member.service;
        let mut mounts = Map::new();
        let memory = service.tmpfs.iter().map(|entry| {
            let (path, options) = entry.split_once(':').unwrap_or((entry, ""));
            (path, options.split(',').find_map(|option| option.strip_prefix("size=")?.parse().ok()))
        });
        for (path, size) in memory.chain(service.shm_size.map(|size| ("/dev/shm", Some(size)))) {
            mounts.insert(path.to_owned(), self.scratch(member, path, Some("Memory"), size));
        }
        for mount in &service.volumes {
            mounts.insert(mount.target.clone(), self.mount(member, mount)?);
        }
        for file in &member.files {
            mounts.insert(file.path.to_string_lossy().into_owned(), self.file(variables, file)?);
        }
        mounts.iter_mut().for_each(|(path, mount)| mount["mountPath"] = path.as_str().into());
        Ok(mounts.into_values().collect())
    }

    /// Adds a volume to the pod, and gives the beginning of a mount of it.
    fn volume(&mut self, name: String, mut source: Value) -> Value {
        source["name"] = name.as_str().into();
        self.volumes.insert(name.clone(), source);
        json!({"name": name})
    }

    fn scratch(&mut self, member: &UnitSpec, path: &str, medium: Option<&str>, size: Option<ByteSize>) -> Value {
        let limit = size.filter(|size| size.0 > 0).map(|size| quota::bytes(size.0 as f64));
        self.volume(private_name("scratch", member, path), json!({"emptyDir": {"medium": medium, "sizeLimit": limit}}))
    }

    fn mount(&mut self, member: &UnitSpec, mount: &Mount) -> Result<Value> {
        let mut made = match (mount.kind.unwrap_or_default(), mount.source.as_deref()) {
            (MountKind::Volume, Some(key)) => {
                let unknown = || Error::config(format!("there is no volume `{key}`"));
                self.named_volume(key, member.volumes.get(key).ok_or_else(unknown)?)?
            }
            (MountKind::Volume, None) => self.scratch(member, &mount.target, None, None),
            (MountKind::Tmpfs, _) => {
                self.scratch(member, &mount.target, Some("Memory"), mount.tmpfs.as_ref().and_then(|tmpfs| tmpfs.size))
            }
            (MountKind::Image, Some(image)) => {
                self.volume(private_name("image", member, &mount.target), json!({"image": {"reference": image}}))
            }
            (MountKind::Bind, Some(source)) => {
                let inputs = self.inputs;
                return Ok(self.bound(member, &mount.target, inputs.bound.get(source).map_or(&[], Vec::as_slice)));
            }
            (kind, _) => {
                return Err(Error::config(format!("`volumes` has a mount of type {kind}, which Kubernetes lacks"))
                    .with_hint("use a named volume"));
            }
        };
        made["subPath"] =
            json!(mount.volume.as_ref().or(mount.image.as_ref()).and_then(|options| options.subpath.as_ref()));
        made["readOnly"] = json!(mount.read_only.then_some(true));
        Ok(made)
    }

    fn named_volume(&mut self, key: &str, volume: &Volume) -> Result<Value> {
        let name = claim_name(self.scope, key, volume);
        let claim = match self.fixed_replica() {
            _ if !volume.octocompose.per_replica => name,
            _ if self.kind == Kind::StatefulSet => return Ok(json!({"name": name})),
            Some(replica) => replica_claim(self.scope, self.unit, key, volume, replica),
            None => {
                return Err(Error::config(format!("the volume `{key}` is `per_replica`, which needs a StatefulSet"))
                    .with_hint("set `octocompose.kubernetes.kind: StatefulSet`"));
            }
        };
        Ok(self.volume(fit(&dns_label(key), 50), json!({"persistentVolumeClaim": {"claimName": claim}})))
    }

    fn bound(&mut self, member: &UnitSpec, target: &str, files: &[BoundFile]) -> Value {
        for file in files {
            self.content(file.is_private()).insert(file.key.clone(), file.content.clone());
        }
        if let [file] = files
            && file.path.is_empty()
        {
            return self.own_file(file.is_private(), file.mode, "subPath", &file.key);
        }
        let name = files_name(self.scope, &identities(self.unit));
        let sources = [("configMap", false), ("secret", true)].map(|(field, private)| {
            let own = files.iter().filter(|file| file.is_private() == private);
            let items: Vec<_> =
                own.map(|file| json!({"key": file.key, "path": file.path, "mode": file.mode})).collect();
            (!items.is_empty()).then(|| json!({field: {"name": name, "items": items}}))
        });
        let mut mount = self.volume(private_name("folder", member, target), json!({"projected": {"sources": sources}}));
        mount["readOnly"] = true.into();
        mount
    }

    fn file(&mut self, variables: &mut Variables, file: &UnitFile) -> Result<Value> {
        let (member, path) = (variables.member, file.path.to_string_lossy());
        let key = private_name("file", member, &path);
        if let Some(external) = External::of_file(file) {
            let items = json!([{"key": external.key(self.inputs), "path": "content"}]);
            let mut mount = self.volume(key, file_source(file.secret, &external.name, file.mode, items));
            mount["subPath"] = "content".into();
            mount["readOnly"] = true.into();
            return Ok(mount);
        }
        let Some(text) = std::str::from_utf8(&file.content).ok().filter(|text| deferred::is_deferred(text)) else {
            self.content(file.secret).insert(key.clone(), file.content.clone());
            return Ok(self.own_file(file.secret, file.mode, "subPath", &key));
        };
        if member
            .external_secrets
            .keys()
            .any(|key| deferred::values(text).contains(&deferred::Value::Secret(key.clone())))
        {
            return Err(Error::config(format!(
                "the file {path} holds an external secret, which OctoCompose never reads"
            ))
            .with_hint("mount the secret as a file of its own, or pass it in a variable"));
        }
        let render = |replica| with_replica(text, replica).map(|text| deferred::masked(&text).into_bytes());
        if self.fixed_replica().is_some() || !names_replica(text) {
            let content = render(self.fixed_replica())?;
            self.content(file.secret).insert(key.clone(), content);
            return Ok(self.own_file(file.secret, file.mode, "subPath", &key));
        }
        self.need_replica(variables)?;
        for replica in 0..self.unit.replicas.max(1) {
            self.content(file.secret).insert(format!("{key}-{replica}"), render(Some(replica))?);
        }
        Ok(self.own_file(file.secret, file.mode, "subPathExpr", &format!("{key}-$({REPLICA_VARIABLE})")))
    }

    fn content(&mut self, secret: bool) -> &mut Map<Vec<u8>> {
        if secret { &mut self.secret } else { &mut self.plain }
    }

    /// A mount of one key of the unit's own ConfigMap or Secret. A sub-path makes it a regular file, not a link.
    fn own_file(&mut self, secret: bool, mode: u32, field: &str, key: &str) -> Value {
        let source = file_source(secret, &files_name(self.scope, &identities(self.unit)), mode, Value::Null);
        let mut mount = self.volume(format!("{}--{mode:o}", if secret { "secrets" } else { "configs" }), source);
        mount[field] = key.into();
        mount["readOnly"] = true.into();
        mount
    }

    /// The unit's ConfigMap and Secret, where they have any content.
    pub(super) fn file_objects(&self) -> Result<Vec<Value>> {
        let name = files_name(self.scope, &identities(self.unit));
        let index = Some(&self.inputs.bound).filter(|bound| !bound.is_empty()).map(|bound| json!(bound).to_string());
        let mut objects = vec![];
        for (kind, content) in [(Kind::ConfigMap, &self.plain), (Kind::Secret, &self.secret)] {
            if content.values().map(Vec::len).sum::<usize>() > bound::MAX_BYTES {
                let service = &self.unit.identity.service;
                return Err(Error::config(format!("the files of `{service}` exceed the 1 MB of a {}", kind.as_str()))
                    .with_hint("put the large ones into the image or a volume"));
            }
            let mut body = json!({"metadata": {"annotations": {bound::INDEX: index}}});
            for (key, bytes) in content {
                match std::str::from_utf8(bytes) {
                    _ if kind == Kind::Secret => body["data"][key] = STANDARD.encode(bytes).into(),
                    Ok(text) if !text.contains('\0') => body["data"][key] = text.into(),
                    _ => body["binaryData"][key] = STANDARD.encode(bytes).into(),
                }
            }
            objects
                .extend((!content.is_empty()).then(|| self.scope.object(kind, &name, Some(&self.unit.identity), body)));
        }
        Ok(objects)
    }
}

fn file_source(secret: bool, name: &str, mode: u32, items: Value) -> Value {
    let (field, name_field) = if secret { ("secret", "secretName") } else { ("configMap", "name") };
    json!({field: {name_field: name, "defaultMode": mode & 0o777, "items": items}})
}

/// A name for what one container mounts at `path`.
fn private_name(what: &str, member: &UnitSpec, path: &str) -> String {
    let last = fit(&dns_label(path.rsplit('/').next().unwrap_or_default()), 40);
    format!("{what}-{last}-{}", &sha256(format!("{}:{path}", member.identity.service))[..6])
}

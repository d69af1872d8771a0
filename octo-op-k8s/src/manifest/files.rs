//! A unit's secrets and configs, and the ConfigMap and Secret that hold its files.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{
    ConfigMap, ConfigMapVolumeSource, KeyToPath, Secret, SecretVolumeSource, Volume, VolumeMount,
};
use octo_core::model::Map;
use octo_core::operator::{UnitFile, UnitSpec};
use octo_core::{Error, Result, deferred};

use super::bound::{self, Content};
use super::mounts::private_name;
use super::text::{REPLICA, Variables, with_replica};
use super::workload::names_replica;
use super::{Inputs, Manifest, Translation, files_name, identities, members};
use crate::api::Kind;
use crate::fields::any_of;
use crate::names::{annotate, existing};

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
            let bound = member.service.octocompose.kubernetes.files.values().flatten().flat_map(|file| &file.secret);
            let secrets = member.external_secrets.values().chain(bound).map(|name| Self::named(Kind::Secret, name));
            secrets.chain(member.files.iter().filter_map(Self::of_file))
        })
    }

    /// The key that was written, else its only one, else its name.
    pub fn key(&self, inputs: &Inputs) -> String {
        let only = inputs.only_keys.get(&self.name).map(String::as_str);
        self.written.split_once('/').map(|(_, key)| key).or(only).unwrap_or(self.written).to_owned()
    }
}

impl Translation<'_> {
    /// The mount of one of a container's secrets or configs, without its path.
    pub(super) fn file(&mut self, variables: &mut Variables, file: &UnitFile) -> Result<VolumeMount> {
        let member = variables.member;
        let path = file.path.to_string_lossy();
        let key = private_name("file", member, &path);
        self.needs_group |= file.mode & 0o004 == 0;
        if let Some(external) = External::of_file(file) {
            let item = KeyToPath { key: external.key(self.inputs), path: "content".to_owned(), ..KeyToPath::default() };
            let mount = self.volume(key, file_source(file.secret, &external.name, file.mode, Some(vec![item])));
            return Ok(VolumeMount { sub_path: Some("content".to_owned()), read_only: Some(true), ..mount });
        }
        let Some(text) = std::str::from_utf8(&file.content).ok().filter(|text| deferred::is_deferred(text)) else {
            return Ok(self.own_file(file.secret, file.mode, &key, file.content.clone()));
        };
        let is_external = |key: &String| deferred::values(text).contains(&deferred::Value::Secret(key.clone()));
        if member.external_secrets.keys().any(is_external) {
            let message = format!("the file {path} holds an external secret, which only pods are given");
            return Err(
                Error::config(message).with_hint("give it the source `kubernetes: NAME/KEY`, or mount it by itself")
            );
        }
        let render = |replica| with_replica(text, replica).map(|text| deferred::masked(&text).into_bytes());
        if self.fixed_replica().is_some() || !names_replica(text) {
            return Ok(self.own_file(file.secret, file.mode, &key, render(self.fixed_replica())?));
        }
        self.need_replica(variables)?;
        let most = self.unit.service.octocompose.kubernetes.autoscale.as_ref().and_then(|bounds| bounds.max);
        for replica in 0..most.unwrap_or(self.unit.replicas).max(1) {
            self.content(file.secret).insert(format!("{key}-{replica}"), render(Some(replica))?);
        }
        let sub_path_expr = Some(format!("{key}-$({REPLICA})"));
        Ok(VolumeMount { sub_path_expr, ..self.own_files(file.secret, file.mode) })
    }

    pub(super) fn content(&mut self, secret: bool) -> &mut Map<Vec<u8>> {
        if secret { &mut self.secret } else { &mut self.plain }
    }

    /// A mount of `content`, as a key of the unit's own ConfigMap or Secret. A sub-path makes it a file, not a link.
    pub(super) fn own_file(&mut self, secret: bool, mode: u32, key: &str, content: Vec<u8>) -> VolumeMount {
        self.content(secret).insert(key.to_owned(), content);
        VolumeMount { sub_path: Some(key.to_owned()), ..self.own_files(secret, mode) }
    }

    fn own_files(&mut self, secret: bool, mode: u32) -> VolumeMount {
        let source = file_source(secret, &self.files_name(), mode, None);
        let mount = self.volume(format!("{}--{mode:o}", if secret { "secrets" } else { "configs" }), source);
        VolumeMount { read_only: Some(true), ..mount }
    }

    pub(super) fn files_name(&self) -> String {
        files_name(self.scope, &identities(self.unit))
    }

    /// The unit's ConfigMap and Secret, where they have any content.
    pub(super) fn file_objects(&self) -> Result<Vec<Manifest>> {
        for (kind, content) in [(Kind::ConfigMap, &self.plain), (Kind::Secret, &self.secret)] {
            if content.values().map(Vec::len).sum::<usize>() > bound::MAX_BYTES {
                let service = &self.unit.identity.service;
                return Err(Error::config(format!("the files of `{service}` exceed the 1 MB of a {kind}")).with_hint(
                    "put the large ones into the image or a volume, or bind them and set `octoctl.registry`",
                ));
            }
        }
        let mut metadata = self.scope.meta(&self.files_name(), Some(&self.unit.identity));
        let copy_of = |source| match self.inputs.content.get(source)? {
            Content::Copied(copied) => Some((source, &copied.files)),
            Content::Carried { .. } => None,
        };
        if let Some(index) = any_of::<_, Vec<_>>(bound::copied_paths(self.unit).filter_map(copy_of)) {
            let index = std::collections::BTreeMap::from_iter(index);
            annotate(&mut metadata, bound::INDEX, serde_json::json!(index).to_string());
        }
        let as_text =
            |bytes: &[u8]| std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).map(str::to_owned);
        let as_bytes = |(key, bytes): (&String, &Vec<u8>)| (key.clone(), ByteString(bytes.clone()));
        let plain = ConfigMap {
            metadata: metadata.clone(),
            data: any_of(self.plain.iter().filter_map(|(key, bytes)| Some((key.clone(), as_text(bytes)?)))),
            binary_data: any_of(self.plain.iter().filter(|(_, bytes)| as_text(bytes).is_none()).map(as_bytes)),
            immutable: None,
        };
        let secret = Secret { metadata, data: any_of(self.secret.iter().map(as_bytes)), ..Secret::default() };
        let plain = (!self.plain.is_empty()).then(|| Manifest::of(&plain));
        Ok(plain.into_iter().chain((!self.secret.is_empty()).then(|| Manifest::of(&secret))).collect())
    }
}

fn file_source(secret: bool, name: &str, mode: u32, items: Option<Vec<KeyToPath>>) -> Volume {
    let name = name.to_owned();
    let default_mode = Some((mode & 0o777) as i32);
    if secret {
        let source = SecretVolumeSource { secret_name: Some(name), default_mode, items, ..Default::default() };
        return Volume { secret: Some(source), ..Volume::default() };
    }
    Volume {
        config_map: Some(ConfigMapVolumeSource { name, default_mode, items, ..Default::default() }),
        ..Volume::default()
    }
}

//! Files and folders of this host that a service binds. The cluster gets copies.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use octo_core::model::{Map, Mount};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::members;
use crate::json::Json;
use crate::names::Scope;

/// Annotation of a unit's ConfigMap and Secret: which of their keys are copies of what.
pub(crate) const INDEX: &str = "octocompose.dev/bound";
/// How those keys begin.
pub(crate) const KEY_PREFIX: &str = "bound-";
/// What fits into a ConfigMap or a Secret, with room to spare.
pub(crate) const MAX_BYTES: usize = 1_000_000;
const MAX_ENTRIES: usize = 500;

/// The copies of each bound path.
pub(crate) type Bound = Map<Vec<BoundFile>>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BoundFile {
    /// Its path in the bound folder; empty if it is bound itself.
    pub path: String,
    pub mode: u32,
    /// Its key in the ConfigMap or Secret.
    pub key: String,
    /// It lies in the Secret, as all new copies do: a folder may hold `.env` or a secret's file.
    #[serde(default)]
    pub secret: bool,
    #[serde(skip)]
    pub content: Vec<u8>,
}

impl BoundFile {
    /// Whether it lies in the Secret. The first release put only what not everyone may read there.
    pub fn is_private(&self) -> bool {
        self.secret || self.mode & 0o004 == 0
    }
}

pub(crate) fn sources(unit: &UnitSpec) -> impl Iterator<Item = &str> {
    members(unit).flat_map(|member| &member.service.volumes).filter_map(Mount::bound_path)
}

pub(crate) fn read_all(scope: &Scope, unit: &UnitSpec) -> Result<Bound> {
    let read = |source: &str| Ok((source.to_owned(), read(scope, source)?));
    sources(unit).map(read).collect::<Result<_>>().map_err(|error| error.context(&unit.identity.service))
}

/// The copies that are in a unit's ConfigMap and Secret, if those are whole.
pub(crate) fn recover(objects: &[Value]) -> Option<Bound> {
    let mut bound: Bound = objects.iter().find_map(|object| serde_json::from_str(object.annotation(INDEX)).ok())?;
    for file in bound.values_mut().flatten() {
        file.content = objects.iter().find_map(|object| {
            let (text, binary) = (object["data"][&file.key].as_str(), object["binaryData"][&file.key].as_str());
            match text {
                Some(text) if object["kind"] == "ConfigMap" => Some(text.into()),
                _ => STANDARD.decode(text.or(binary)?).ok(),
            }
        })?;
    }
    Some(bound)
}

/// The files at `source`, or why they can't be copied.
pub(crate) fn read(scope: &Scope, source: &str) -> Result<Vec<BoundFile>> {
    const ON_NODE: &str = "to mount a path of the node, remove it under `octocompose.operators.kubernetes` and add a \
                           hostPath volume in `octocompose.kubernetes.patch`";
    const AS_VOLUME: &str = "use a named volume for data, and put anything large into the image";
    let refuse = |why: &str, hint: &str| Error::config(format!("`volumes` binds {source}, {why}")).with_hint(hint);
    if scope.owner.is_some() {
        return Err(refuse("but this stack can't read the controller's files", "use `configs` with `content`"));
    }
    let root = Path::new(source);
    let system = ["/proc", "/sys", "/dev", "/run", "/var/run", "/var/lib/docker", "/var/log", "/lib/modules"];
    if root.parent().is_none() || (system.iter().any(|path| root.starts_with(path)) && !root.is_file()) {
        return Err(refuse("which belongs to the machine that a container runs on", ON_NODE));
    }

    let (mut files, mut waiting, mut size, mut entries) = (vec![], vec![PathBuf::new()], 0, 0);
    while let Some(relative) = waiting.pop() {
        let path = if relative.as_os_str().is_empty() { root.to_owned() } else { root.join(&relative) };
        let unreadable = |cause: std::io::Error| match cause.kind() {
            std::io::ErrorKind::NotFound if path == root => {
                refuse("which doesn't exist", "create it; if the service keeps data there, use a named volume")
            }
            _ => refuse(&format!("but {} can't be read: {cause}", path.display()), AS_VOLUME),
        };
        let found = path.metadata().map_err(unreadable)?;
        // In a container such a link leads nowhere. Here it would send the cluster a file that nobody named.
        if path.is_symlink()
            && !path.canonicalize().map_err(unreadable)?.starts_with(root.canonicalize().map_err(unreadable)?)
        {
            let hint = "remove the link; to copy what it leads to, bind that too";
            return Err(refuse(&format!("but {} is a link that leads out of it", path.display()), hint));
        }
        size += if found.is_file() { found.len() } else { 0 };
        entries += 1;
        if size > MAX_BYTES as u64 || entries + waiting.len() > MAX_ENTRIES {
            return Err(refuse("which is more than the 1 MB or 500 files that are copied to a cluster", AS_VOLUME));
        } else if found.is_dir() {
            for entry in path.read_dir().map_err(unreadable)?.take(MAX_ENTRIES) {
                let name = entry.map_err(unreadable)?.file_name();
                waiting.extend((name != ".git").then(|| relative.join(name)));
            }
        } else if found.is_file() {
            let content = std::fs::read(&path).map_err(unreadable)?;
            let key = format!("{KEY_PREFIX}{}", &octo_core::text::sha256(path.as_os_str().as_encoded_bytes())[..12]);
            let (path, mode) = (relative.to_string_lossy().into_owned(), found.permissions().mode() & 0o777);
            files.push(BoundFile { path, mode, key, secret: true, content });
        } else {
            return Err(refuse(&format!("but {} is no regular file", path.display()), ON_NODE));
        }
    }
    if files.is_empty() {
        return Err(refuse("a folder without files, so what is written there would be lost", AS_VOLUME));
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(files)
}

//! The project's files and folders that a service binds. The cluster gets copies.

use std::path::{Component, Path, PathBuf};

use octo_core::model::{InlineFile, Map, Mount};
use octo_core::operator::UnitSpec;
use octo_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{External, Inputs, members};
use crate::api::Kind;

/// Annotation of the ConfigMap and Secret of a version of the first release: which of their keys are copies of what.
pub(crate) const INDEX: &str = "octocompose.dev/bound";
/// How those keys begin.
pub(crate) const KEY_PREFIX: &str = "bound-";
/// What fits into a ConfigMap or a Secret, with room to spare.
pub(crate) const MAX_BYTES: usize = 1_000_000;
pub(crate) const MAX_ENTRIES: usize = 500;

/// What is at one bound source.
#[derive(Clone)]
pub(crate) enum Content {
    /// It travels in the unit's Secret.
    Copied(Files),
    /// It is too large for that, and lies at `path` in an image that is the service's own with a further layer.
    Carried { image: String, path: String },
}

#[derive(Clone, Default)]
pub(crate) struct Files {
    pub files: Vec<BoundFile>,
    /// The folders that hold no file.
    pub folders: Vec<String>,
    /// Each symbolic link, and where it leads.
    pub links: Map<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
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
    /// The existing Secret that has the key, instead of the unit's own.
    #[serde(skip)]
    pub external: Option<String>,
}

impl BoundFile {
    /// Whether it lies in the Secret. The first release put only what not everyone may read there.
    pub fn is_private(&self) -> bool {
        self.secret || !self.is_for_all()
    }

    pub fn is_for_all(&self) -> bool {
        self.mode & 0o004 != 0
    }
}

impl Files {
    /// The `items` that are at `source`.
    pub fn of(source: &str, items: &[InlineFile]) -> Result<Self> {
        let mut found = Self::default();
        for item in items {
            if !Path::new(&item.path).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(Error::config(format!("the file `{}` is not inside {source}", item.path))
                    .with_hint("write its path from there, without `..`"));
            }
            let is_holder =
                |other: &InlineFile| other.path != item.path && Path::new(&other.path).starts_with(&item.path);
            let external = item.secret.as_deref().map(|written| External::named(Kind::Secret, written));
            match (item.content()?.or(external.as_ref().map(|_| vec![])), &item.link) {
                (Some(content), _) => {
                    let mode = item.mode.as_deref().map(|mode| u32::from_str_radix(mode.trim_start_matches("0o"), 8));
                    found.files.push(BoundFile {
                        path: item.path.clone(),
                        mode: mode.and_then(Result::ok).unwrap_or(0o644) & 0o777,
                        key: external
                            .as_ref()
                            .map_or_else(|| key_for(source, &item.path), |it| it.key(&Inputs::default())),
                        secret: true,
                        content,
                        external: external.map(|it| it.name),
                    });
                }
                (None, Some(link)) => drop(found.links.insert(item.path.clone(), link.clone())),
                (None, None) if item.path.is_empty() || items.iter().any(is_holder) => {}
                (None, None) => found.folders.push(item.path.clone()),
            }
        }
        found.files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(found)
    }

    /// The file, if it is one and no folder.
    pub fn single(&self) -> Option<&BoundFile> {
        self.files.first().filter(|file| file.path.is_empty())
    }

    /// Its files, with a copy of what each link leads to in the link's place. One that leads out of it is left out.
    pub fn with_links_followed(&self) -> Vec<BoundFile> {
        let mut files = self.files.clone();
        for (link, to) in &self.links {
            let Some(target) = resolve(&Path::new(link).with_file_name(to)) else { continue };
            let copy = |file: &BoundFile| {
                let inside = Path::new(&file.path).strip_prefix(&target).ok()?;
                let path = PathBuf::from_iter(Path::new(link).iter().chain(inside)).to_string_lossy().into_owned();
                Some(BoundFile { path, ..file.clone() })
            };
            files.extend(self.files.iter().filter_map(copy));
        }
        files
    }
}

/// `path` without `..`, unless it leaves the folder that it begins in.
fn resolve(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut inside, part| match part {
        Component::Normal(name) => Some(inside.join(name)),
        Component::CurDir => Some(inside),
        Component::ParentDir => inside.pop().then_some(inside),
        Component::RootDir | Component::Prefix(_) => None,
    })
}

fn key_for(source: &str, path: &str) -> String {
    let whole = if path.is_empty() { source.to_owned() } else { format!("{source}/{path}") };
    format!("{KEY_PREFIX}{}", &octo_core::text::sha256(whole)[..12])
}

/// The bound paths of the first release's versions, which were all copied. Now one is a parcel or the node's.
pub(crate) fn copied_paths(unit: &UnitSpec) -> impl Iterator<Item = &str> {
    let earlier = members(unit).filter(|member| member.prepared.config.is_none() && member.parcels.is_empty());
    earlier.flat_map(|member| &member.service.volumes).filter_map(Mount::bound_path)
}

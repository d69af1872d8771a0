//! Compose's labels and ours.

use std::collections::{BTreeSet, HashMap};

use bollard::models::ContainerInspectResponse;
use octo_core::model::{Condition, Dependency, Map};
use octo_core::operator::{Identity, Origin};
use serde::{Deserialize, Serialize};

pub(crate) const PROJECT: &str = "com.docker.compose.project";
pub(crate) const SERVICE: &str = "com.docker.compose.service";
pub(crate) const NUMBER: &str = "com.docker.compose.container-number";
pub(crate) const ONE_OFF: &str = "com.docker.compose.oneoff";
pub(crate) const HASH: &str = "com.docker.compose.config-hash";
pub(crate) const IMAGE: &str = "com.docker.compose.image";
pub(crate) const DEPENDS_ON: &str = "com.docker.compose.depends_on";
pub(crate) const WORKING_DIR: &str = "com.docker.compose.project.working_dir";
pub(crate) const CONFIG_FILES: &str = "com.docker.compose.project.config_files";
pub(crate) const NETWORK: &str = "com.docker.compose.network";
pub(crate) const VOLUME: &str = "com.docker.compose.volume";
/// How the names of our own labels begin.
pub(crate) const OWN_PREFIX: &str = "dev.octocompose.";
/// On a container: its [`Record`], as JSON.
pub(crate) const UNIT: &str = "dev.octocompose.unit";
/// On the container of a front: what it was created for, as JSON.
pub(crate) const FRONT: &str = "dev.octocompose.front";
/// On the container of an agent: a hash of its assignment.
pub(crate) const AGENT: &str = "dev.octocompose.agent";
/// On a claim to a deployment's lock: the project, and who claims it, as JSON.
pub(crate) const LOCK: &str = "dev.octocompose.lock";
pub(crate) const HOLDER: &str = "dev.octocompose.holder";
/// On an anonymous volume: the project.
pub(crate) const ANONYMOUS: &str = "dev.octocompose.anonymous";
/// On a volume that holds a unit's files, and on a container that only helps for a moment: the project.
pub(crate) const STAGING: &str = "dev.octocompose.staging";
/// Tells a volume from an earlier one of its name. Older engines give the time of its last change as that of its creation.
pub(crate) const VOLUME_ID: &str = "dev.octocompose.volume-id";
/// On a named volume: its folder under `volume_path`.
pub(crate) const FOLDER: &str = "dev.octocompose.folder";
/// On such a volume: its folder held something before it was made.
pub(crate) const ADOPTED: &str = "dev.octocompose.adopted";

/// What we store with a container. Fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    pub identity: Identity,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// Where its own anonymous volumes are mounted.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub anonymous: BTreeSet<String>,
    /// The ids of other services' containers whose namespaces it shares.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub shares: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub networks: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub fronted: BTreeSet<u16>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub behind_front: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub kept: bool,
    /// Set if [`HASH`] is Compose's own, so that Compose leaves the container alone: that label, then [`IMAGE`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub as_composes: Option<(String, String)>,
}

impl Record {
    /// That of a container with these labels, unless Compose has made it.
    pub fn of(labels: &HashMap<String, String>) -> Option<Self> {
        let record: Self = serde_json::from_str(labels.get(UNIT)?).ok()?;
        // Labels are inherited from an image, so one committed from our container gives Compose's a stale record.
        let is_own = match &record.as_composes {
            Some((hash, image)) => labels.get(HASH) == Some(hash) && labels.get(IMAGE) == Some(image),
            None => labels.get(HASH) == Some(&record.identity.hash),
        };
        is_own.then_some(record)
    }

    pub fn may_hold_secrets(&self) -> bool {
        self.as_composes.is_none()
    }
}

/// What [`DEPENDS_ON`] says. Each entry is `SERVICE:CONDITION:RESTART`.
pub(crate) fn dependencies(labels: &HashMap<String, String>) -> Map<Dependency> {
    let entry = |text: &str| {
        let mut parts = text.split(':');
        let service = parts.next().filter(|service| !service.is_empty())?;
        let mut dependency = Dependency::default();
        dependency.condition =
            parts.next().and_then(|word| Condition::ALL.iter().copied().find(|it| it.as_str() == word));
        dependency.restart = parts.next() == Some("true");
        Some((service.to_owned(), dependency))
    };
    labels.get(DEPENDS_ON).into_iter().flat_map(|list| list.split(',')).filter_map(entry).collect()
}

/// The value of one of a container's labels.
pub(crate) fn of<'a>(container: &'a ContainerInspectResponse, label: &str) -> Option<&'a str> {
    container.config.as_ref()?.labels.as_ref()?.get(label).map(String::as_str)
}

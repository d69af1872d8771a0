//! What the engine has no place for, since labels can't be changed: small files in the state folder.
//!
//! Losing a note is safe: a stopped container shows as failed, an image is built again, a service gets another
//! address, or a volume or some build cache is left behind.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use octo_core::{Result, files, text};
use serde::Serialize;
use serde::de::DeserializeOwned;

const ID_LENGTH: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Topic {
    /// By container id: the time at which it ended because we stopped it; empty while we are stopping it.
    Stopped,
    /// By name: an anonymous volume of a container that we removed, and whose it was.
    Anonymous,
    /// By image name: the sources that its image stands for.
    Built,
    /// By image name: when it was last pulled.
    Pulled,
    /// By image name and platform: the id that a pull or build for that platform gave.
    Platform,
    /// By service: the id of its last build.
    LastBuilt,
    /// By service: its name, if it was built here and has had containers.
    Deployed,
    /// By a random key: a build that has left something in BuildKit's cache.
    Builds,
    /// By service: the addresses that its name had, while nothing has that name.
    Addresses,
}

pub(crate) struct Notes {
    dir: PathBuf,
    deployment_id: OnceLock<String>,
}

impl Notes {
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("docker-v1"), deployment_id: OnceLock::new() }
    }

    /// Tells this deployment from others of the same project on the engine. It is stored, so that it outlasts a new
    /// host name or place, and derived from those, so that it outlasts its note.
    pub fn deployment_id(&self) -> &str {
        self.deployment_id.get_or_init(|| {
            let path = self.dir.join("id");
            let is_id = |id: &String| id.len() == ID_LENGTH && id.bytes().all(|digit| digit.is_ascii_hexdigit());
            std::fs::read_to_string(&path).ok().filter(is_id).unwrap_or_else(|| {
                let host = nix::unistd::gethostname().unwrap_or_default();
                let id = text::sha256(format!("{} {}", host.display(), self.dir.display()))[..ID_LENGTH].to_owned();
                let _ = files::replace(&path, id.as_bytes(), false);
                id
            })
        })
    }

    fn folder(&self, topic: Topic) -> PathBuf {
        self.dir.join(match topic {
            Topic::Stopped => "stopped",
            Topic::Anonymous => "anonymous",
            Topic::Built => "built",
            Topic::Pulled => "pulled",
            Topic::Platform => "platform",
            Topic::LastBuilt => "last-built",
            Topic::Deployed => "deployed",
            Topic::Builds => "builds",
            Topic::Addresses => "addresses",
        })
    }

    fn path(&self, topic: Topic, key: &str) -> PathBuf {
        self.folder(topic).join(text::sha256(key))
    }

    pub fn get(&self, topic: Topic, key: &str) -> Option<String> {
        std::fs::read_to_string(self.path(topic, key)).ok()
    }

    pub fn all(&self, topic: Topic) -> Vec<String> {
        let entries = std::fs::read_dir(self.folder(topic)).into_iter().flatten().flatten();
        entries.filter_map(|entry| std::fs::read_to_string(entry.path()).ok()).collect()
    }

    pub fn set(&self, topic: Topic, key: &str, value: &str) -> Result<()> {
        files::replace(&self.path(topic, key), value.as_bytes(), false)
    }

    /// As `set`, for work that must go on even with a full disk.
    pub fn try_set(&self, topic: Topic, key: &str, value: &str) {
        let _ = self.set(topic, key, value);
    }

    /// As `all`, for notes in JSON.
    pub fn read_all<T: DeserializeOwned>(&self, topic: Topic) -> Vec<T> {
        self.all(topic).iter().flat_map(|text| serde_json::from_str(text)).collect()
    }

    pub fn try_write(&self, topic: Topic, key: &str, value: &impl Serialize) {
        self.try_set(topic, key, &serde_json::json!(value).to_string());
    }

    pub fn forget(&self, topic: Topic, key: &str) -> Result<()> {
        files::remove(&self.path(topic, key))
    }
}

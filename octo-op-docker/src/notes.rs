//! What this caller has pulled and built, and the like: small files in the state folder.
//!
//! Losing a note is safe: an image is built again, a service gets another address, or some build cache is left behind.

use std::path::{Path, PathBuf};

use octo_core::{Result, files, text};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Clone, Copy)]
pub(crate) enum Topic {
    /// What the first release kept here, and is moved to the [ledger](crate::ledger).
    Stopped,
    Anonymous,
    /// By image name: the sources that its image stands for.
    Built,
    /// By image name: when it was last pulled.
    Pulled,
    /// By remote engine and image name: its id on this machine's engine, when it was last sent from there.
    Sent,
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
}

impl Notes {
    pub fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join("docker-v1") }
    }

    /// Names the tags that this caller gave to images while it had a history of its own.
    pub fn earlier_id(&self) -> Option<String> {
        std::fs::read_to_string(self.dir.join("id")).ok()
    }

    pub fn forget_earlier_id(&self) -> Result<()> {
        files::remove(&self.dir.join("id"))
    }

    fn folder(&self, topic: Topic) -> PathBuf {
        self.dir.join(match topic {
            Topic::Stopped => "stopped",
            Topic::Anonymous => "anonymous",
            Topic::Built => "built",
            Topic::Pulled => "pulled",
            Topic::Sent => "sent",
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
        self.by_hash(topic).map(|(_, note)| note).collect()
    }

    /// Each note, with the hash of its key.
    pub fn by_hash(&self, topic: Topic) -> impl Iterator<Item = (String, String)> {
        let entries = std::fs::read_dir(self.folder(topic)).into_iter().flatten().flatten();
        entries.filter_map(|it| Some((it.file_name().into_string().ok()?, std::fs::read_to_string(it.path()).ok()?)))
    }

    pub fn forget_all(&self, topic: Topic) -> Result<()> {
        files::remove(&self.folder(topic))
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

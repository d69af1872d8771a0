//! What the engine has no place for, since labels can't be changed: small files in the state folder.
//!
//! Losing a note is safe: a stopped container shows as failed, an image is built again, or a volume is left behind.

use std::path::{Path, PathBuf};

use octo_core::{Result, files, text};

#[derive(Clone, Copy)]
pub(crate) enum Topic {
    /// By container id: the time at which it ended because we stopped it; empty while we are stopping it.
    Stopped,
    /// By name: an anonymous volume of a container that we removed, and whose it was.
    Anonymous,
    /// By image name: the fingerprint of what it was last built from, and the resulting id.
    Built,
    /// By image name: when it was last pulled.
    Pulled,
}

pub(crate) struct Notes(PathBuf);

impl Notes {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("docker-v1"))
    }

    fn folder(&self, topic: Topic) -> PathBuf {
        self.0.join(match topic {
            Topic::Stopped => "stopped",
            Topic::Anonymous => "anonymous",
            Topic::Built => "built",
            Topic::Pulled => "pulled",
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

    pub fn forget(&self, topic: Topic, key: &str) -> Result<()> {
        files::remove(&self.path(topic, key))
    }
}

//! What the front should do for each service. The holder of the lock writes it, and the agent reads it.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::format::{decode, encode};
use crate::model::Map;
use crate::operator::FrontPort;
use crate::{Result, files, locked};

/// One service's part of the front.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Routing {
    pub ports: Vec<FrontPort>,
    /// The target of each admitted unit, by the unit's name.
    pub admitted: Map<String>,
}

impl Routing {
    fn path(dir: &Path, service: &str) -> PathBuf {
        dir.join("front").join(format!("{service}.json"))
    }

    /// All that the deployment in `dir` has, by service.
    pub fn read_all(dir: &Path) -> Map<Self> {
        let files = std::fs::read_dir(dir.join("front")).into_iter().flatten().flatten();
        let services = files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".json")?.to_owned()));
        services.map(|service| (service.clone(), Self::read(dir, &service))).collect()
    }

    pub fn holds_any_port(dir: &Path) -> bool {
        Self::read_all(dir).values().any(|routing| !routing.ports.is_empty())
    }

    /// A damaged file is an empty one, since the next change gives all of it again.
    pub fn read(dir: &Path, service: &str) -> Self {
        let bytes = files::read(&Self::path(dir, service)).ok().flatten();
        bytes.and_then(|bytes| decode(service, &bytes).ok()).unwrap_or_default()
    }

    /// Gives what was there before.
    pub fn edit(dir: &Path, service: &str, change: impl FnOnce(&mut Self)) -> Result<Self> {
        // A service's replicas change side by side.
        static EDITING: Mutex<()> = Mutex::new(());
        let _editing = locked(&EDITING);
        let before = Self::read(dir, service);
        let mut after = before.clone();
        change(&mut after);
        if after == Self::default() {
            files::remove(&Self::path(dir, service))?;
        } else if after != before {
            files::replace(&Self::path(dir, service), &encode(&after)?, false)?;
        }
        Ok(before)
    }
}

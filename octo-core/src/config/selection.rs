//! What chooses among the deployments that one folder's files can lead to.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Source;
use super::files::clean;
use crate::model::Map;
use crate::{Environment, text};

/// The top-level keys that give the project's name and where it runs.
pub(super) const CHOOSING_KEYS: [&str; 3] = ["name", "projectID", "octoctl"];

/// The arguments and variables that have a say in [`CHOOSING_KEYS`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Selection {
    env: Option<String>,
    env_files: Vec<PathBuf>,
    /// The values of `--set`, by path.
    set: Map<String>,
    /// A digest of each one's value.
    variables: Map<String>,
}

impl Selection {
    /// What `source` gives, with the values that `environment` has for the `variables`.
    pub fn new(source: &Source, environment: &Environment, variables: &BTreeSet<String>) -> Self {
        let chooses = |path: &str| CHOOSING_KEYS.iter().any(|key| path.split('.').next() == Some(key));
        let set = source.set.iter().filter_map(|text| text.split_once('=')).filter(|(path, _)| chooses(path));
        let digest = |name: &String| (name.clone(), text::sha256(environment.get(name).unwrap_or_default()));
        Self {
            env: source.env_name(environment).map(str::to_owned),
            env_files: source.env_files.iter().map(|path| clean(&source.dir.join(path))).collect(),
            set: set.map(|(path, value)| (path.to_owned(), value.to_owned())).collect(),
            variables: variables.iter().map(digest).collect(),
        }
    }

    /// Forgets the variables that have this value. A new token still leads to the same place.
    pub fn ignore_credential(&mut self, value: &str) {
        let credential = text::sha256(value);
        self.variables.retain(|_, digest| *digest != credential);
    }

    /// Whether a caller may mean the deployment that this chose, whose operator has these `keys`.
    ///
    /// All that the caller gives must agree. What they leave out doesn't count, so that a stack stays stoppable.
    pub fn admits(&self, source: &Source, environment: &Environment, keys: &Map<serde_json::Value>) -> bool {
        let given = self.variables.keys().filter(|name| environment.get(name).is_some()).cloned().collect();
        let caller = Self::new(source, environment, &given);
        let was_set = |(path, value): (&String, &String)| {
            let key = path.strip_prefix("octoctl.").and_then(|key| keys.get(key)?.as_str());
            self.set.get(path) == Some(value) || key == Some(value)
        };
        (caller.env.is_none() || caller.env == self.env)
            && (caller.env_files.is_empty() || caller.env_files == self.env_files)
            && caller.set.iter().all(was_set)
            && caller.variables.iter().all(|(name, digest)| self.variables[name] == *digest)
    }
}

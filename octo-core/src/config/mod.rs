//! From files to a [`Stack`]: load and merge, then resolve.
#![allow(unused, clippy::all)] // SKELETON: the bodies below are placeholders for the signatures that the engine calls.

use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::event::Reporter;
use crate::model::{Chart, Map, Program, Secret, Settings, Stack};
use crate::operator::Placement;
use crate::plugin::Plugins;
use crate::{Environment, Error, Place, Result};

/// Which files make a stack, and what is laid over them.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Source {
    /// Where relative paths begin, and where default files are looked for. Absolute.
    pub dir: PathBuf,
    /// Later ones win. Empty means the default files.
    pub files: Vec<StackFile>,
    /// The project's name (`-p`).
    pub project: Option<String>,
    /// Adds `octo.NAME.yaml` and `.env.NAME` (`--env`). Unset means `OCTO_ENV`.
    pub env: Option<String>,
    /// Overrides `octoctl.operator`.
    pub operator: Option<String>,
    /// Assignments such as `a.b=c`, which win over every file.
    pub set: Vec<String>,
    /// Read instead of `.env`.
    pub env_files: Vec<PathBuf>,
    /// The active profiles. Empty means `COMPOSE_PROFILES`.
    pub profiles: Vec<String>,
    /// Services that are active whatever their profiles, with what they depend on.
    pub services: Vec<String>,
    /// Accept remote files that have no signature or checksum.
    pub insecure: bool,
    /// The stack's author is not trusted with this host. Nothing is read from its files, variables or network, and
    /// every key that would do so or run something here is an error. Only [`StackFile::Text`] can be loaded.
    pub confined: bool,
}

impl Source {
    /// The default files of `dir`.
    pub fn in_dir(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), ..Self::default() }
    }

    /// Adds a file.
    #[must_use]
    pub fn with_file(mut self, file: StackFile) -> Self {
        self.files.push(file);
        self
    }
}

/// One file of a stack.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StackFile {
    /// Given with `-c`: its name decides whether it is a plain Compose file.
    Config(PathBuf),
    /// Given with `-f`: a plain Compose file, unless it is named `octo.*`.
    Compose(PathBuf),
    /// Text that is read as if it were the file at this path.
    Text(PathBuf, String),
}

/// The stack's folder and the project's name, as far as they can be told when the files don't load.
pub(crate) fn locate(source: &Source, environment: &Environment) -> (PathBuf, Option<String>) {
    unimplemented!()
}

/// What loading may use besides files.
pub(crate) struct Inputs<'a> {
    pub environment: &'a Environment,
    pub plugins: Option<&'a dyn Plugins>,
    /// For downloads and their warnings. Warnings about the files are returned instead.
    pub reporter: &'a Reporter,
    /// Where `repos.files` get their paths: `CACHE/files/SHA256/NAME`.
    pub cache_dir: PathBuf,
    /// Used instead of what `octo.lock` and the files say, for the includes of these names (`Chart::include`).
    /// An empty `sha256` is not known yet, so the file needs its signature.
    pub pins: &'a [Chart],
}

/// The merged files, with as much resolved as is needed to open the operators.
pub(crate) struct Loaded {
    pub name: String,
    pub dir: PathBuf,
    /// With the operator chosen, and the keys that belong only to other built-in operators left out.
    pub settings: Settings,
    /// `secrets` with a `file` or `environment`, which operators' keys may refer to.
    pub local_secrets: Map<Secret>,
    pub operators: Map<Program>,
    /// The caller's variables over those of the `.env` files.
    pub environment: Environment,
    /// Every local file that was read, or looked for in vain, for `reconcile --watch`.
    pub files: Vec<PathBuf>,
    /// Every `key` that an include names.
    pub keys: Vec<String>,
}

/// A stack, and what is not stored with it.
pub(crate) struct Resolved {
    pub stack: Stack,
    pub warnings: Vec<Error>,
    /// The content of each of `repos.files`, by the path that it must be written to before a change.
    pub repo_files: std::collections::BTreeMap<PathBuf, Vec<u8>>,
}

/// A count of replicas from `scale`, which holds while the files' own count is `over`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Scale {
    pub count: u32,
    /// `None` holds whatever the files say.
    pub over: Option<u32>,
}

pub(crate) async fn load(source: &Source, inputs: &Inputs<'_>) -> Result<Loaded> {
    unimplemented!()
}

/// The `key` URLs that includes name, from the local files and from the remote ones that are already trusted.
pub(crate) async fn publisher_keys(source: &Source, inputs: &Inputs<'_>) -> Result<Vec<String>> {
    unimplemented!()
}

/// Writes `octo.lock` in `dir` if it would differ. No charts and no file means no file.
pub(crate) fn write_lock(dir: &std::path::Path, charts: &[Chart]) -> Result<()> {
    unimplemented!()
}

impl Loaded {
    /// Pure. `placements` has the top-level operator under `""`, and each target under its name.
    /// All errors are reported together.
    pub fn resolve(&self, placements: &Map<Placement>, scale: &Map<Scale>) -> Result<Resolved> {
        unimplemented!()
    }

    /// The place of the key at `path`, or of the nearest one above it.
    pub fn place(&self, path: &[&str]) -> Option<Place> {
        unimplemented!()
    }
}

/// What `config show` prints. `text` turns each string with placeholders into what is shown; `$` is doubled after it.
pub(crate) fn show(stack: &Stack, text: &dyn Fn(&str) -> String) -> serde_json::Value {
    unimplemented!()
}

/// The JSON Schema of a stack file, for editors.
pub fn schema() -> serde_json::Value {
    unimplemented!()
}

/// `value` as a YAML document that YAML 1.1 and 1.2 readers read the same.
pub fn to_yaml(value: &serde_json::Value) -> String {
    unimplemented!()
}

/// An operator's keys as its own type. Where one key is at fault, the message begins with `` `octoctl.KEY` ``.
pub(crate) fn settings_from<T: DeserializeOwned>(keys: &Map<serde_json::Value>) -> Result<T> {
    // SKELETON: must read numbers and booleans from strings.
    serde_json::from_value(serde_json::Value::Object(keys.clone().into_iter().collect())).map_err(Error::config)
}

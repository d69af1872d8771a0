//! From files to a [`Stack`]: load and merge, then resolve.
//!
//! Loading parses each file into a positioned tree, substitutes its variables, checks it against the table of keys
//! and merges it. Resolving renders templates, gives values their types and checks what spans several keys.

mod arguments;
mod compose_file;
mod compose_hash;
mod confine;
pub(crate) mod copies;
pub(crate) mod export;
mod files;
mod folders;
mod keys;
mod limits;
mod load;
mod merge;
mod normalize;
mod output;
mod read;
mod resolve;
mod schema;
mod selection;
mod shapes;
mod short;
mod template;
mod tree;
mod typed;
mod variables;
mod words;

use std::collections::BTreeSet;
use std::path::PathBuf;

#[doc(hidden)]
pub use arguments::{parse_mount, parse_ports, read_env_files, split_words};
pub use compose_file::{ComposeFile, ComposeFileOptions};
#[doc(hidden)]
pub use compose_hash::ComposeService;
#[doc(hidden)]
pub use copies::SEPARATOR as COPY_SEPARATOR;
pub(crate) use files::clean;
pub(crate) use load::{LOCK_FILE, is_project_name, load, locate, publisher_keys, with_tag};
pub(crate) use output::show;
#[doc(hidden)]
pub use output::to_yaml;
pub use schema::schema;
pub(crate) use selection::Selection;
pub use variables::Variable;

use crate::event::Reporter;
use crate::model::{Chart, Map, Program, Secret, Settings, Stack};
use crate::operator::{Origin, Placement};
use crate::plugin::Plugins;
use crate::{Environment, Error, Place, Result};

/// The operators of a stack that names none, by whether its services have images.
pub(crate) const FOR_PROCESSES: &str = "baremetal";
pub(crate) const FOR_IMAGES: &str = "docker-compose";

/// Which files make a stack, and what is laid over them.
#[derive(Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Source {
    /// Where relative paths begin, and where default files are looked for.
    pub dir: PathBuf,
    /// Later ones win. Empty means the default files.
    pub files: Vec<StackFile>,
    /// The project's name (`-p`).
    pub project: Option<String>,
    /// A further copy of the stack (`--copy`). Unset means `OCTO_COPY`, else the one that a git worktree was given.
    pub copy: Option<String>,
    /// The stack's folder, instead of the first file's (`--project-directory`). Default files are looked for there.
    pub project_dir: Option<PathBuf>,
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
    /// every key that would do so or run something here is an error. Only text and data can be loaded.
    pub confined: bool,
    /// A file came from stdin, so nothing tells whether these are the files that an earlier change had.
    pub has_stdin: bool,
    /// Variables in services and their resources stay as they are written, so the stack can only be shown.
    #[serde(skip)]
    pub(crate) keeps_variables: bool,
}

crate::model::debug_only!(Source: dir, files, project, copy, env, operator, profiles, services, confined);

impl Source {
    /// The default files of `dir`. A relative one is taken from the current folder.
    pub fn in_dir(dir: impl Into<PathBuf>) -> Self {
        let dir = dir.into();
        Self { dir: std::path::absolute(&dir).unwrap_or(dir), ..Self::default() }
    }

    /// Adds `text` as an `octo.yaml` of its folder, over the files so far.
    #[must_use]
    pub fn with_text(self, text: impl Into<String>) -> Self {
        let name = self.next_name("yaml");
        self.with_file(StackFile::Text(name, text.into()))
    }

    /// As [`Source::with_text`], for [data](StackFile::Data), whose strings arrive as they are.
    #[must_use]
    pub fn with_data(self, data: serde_json::Value) -> Self {
        let name = self.next_name("json");
        self.with_file(StackFile::Data(name, data))
    }

    fn next_name(&self, extension: &str) -> PathBuf {
        format!("octo.given-{}.{extension}", self.files.len() + 1).into()
    }

    /// Adds a file.
    #[must_use]
    pub fn with_file(mut self, file: StackFile) -> Self {
        self.files.push(file);
        self
    }

    fn env_name<'a>(&'a self, environment: &'a Environment) -> Option<&'a str> {
        self.env.as_deref().or(environment.non_empty("OCTO_ENV"))
    }
}

/// One file of a stack.
#[derive(Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StackFile {
    /// Given with `-c`: its name decides whether it is a plain Compose file.
    Config(PathBuf),
    /// Given with `-f`: a plain Compose file, unless it is named `octo.*`.
    Compose(PathBuf),
    /// Text that is read as if it were the file at this path.
    Text(PathBuf, String),
    /// The content of an `octo.yaml`, in which every string is literal: it has no variables and no templates. The path
    /// names it in errors, and its folder is where relative paths begin.
    Data(PathBuf, serde_json::Value),
}

/// Shows no content, which may be secret.
impl std::fmt::Debug for StackFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Config(path) => f.debug_tuple("Config").field(path).finish(),
            Self::Compose(path) => f.debug_tuple("Compose").field(path).finish(),
            Self::Text(path, _) => f.debug_tuple("Text").field(path).finish_non_exhaustive(),
            Self::Data(path, _) => f.debug_tuple("Data").field(path).finish_non_exhaustive(),
        }
    }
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
    pub operators: OperatorKeys,
}

/// The keys of `octoctl` that operators have said are theirs.
#[derive(Default)]
pub(crate) struct OperatorKeys {
    /// Each operator's names, and its keys.
    pub declared: Vec<(Vec<String>, Vec<String>)>,
    /// Whether a key that is none of them can only be a mistake.
    pub is_complete: bool,
}

/// What gave a project its name. With neither, its folder did.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Naming {
    /// `-p` or `COMPOSE_PROJECT_NAME`.
    pub by_user: bool,
    /// The files' own `name` is the project's.
    pub by_files: bool,
}

/// What can be told of a source whose files don't load.
pub(crate) struct Located {
    /// The stack's folder.
    pub dir: PathBuf,
    /// It has no files if none was named or found.
    pub origin: Origin,
    /// The project's name, from `-p` or `COMPOSE_PROJECT_NAME`.
    pub given_name: Option<String>,
    /// The name that the files or the folder give it.
    pub likely_name: Option<String>,
    /// The copy that is meant. Both names already have it.
    pub copy: Option<String>,
    /// The caller's variables, over those of the `.env` files that can be read.
    pub environment: Environment,
}

/// The merged files, with as much resolved as is needed to open the operators.
pub(crate) struct Loaded {
    pub name: String,
    pub dir: PathBuf,
    pub origin: Origin,
    pub naming: Naming,
    pub selection: Selection,
    /// With the operator chosen, and the keys that belong only to other built-in operators left out.
    /// `secrets` and `notify` may need the operators, so only the resolved stack has them.
    pub settings: Settings,
    /// `secrets` with a `file` or `environment`, which operators' keys may refer to.
    pub local_secrets: Map<Secret>,
    pub operators: Map<Program>,
    /// The caller's variables over those of the `.env` files.
    pub environment: Environment,
    /// Every local file that was read, or looked for in vain, to be watched.
    pub files: Vec<PathBuf>,
    /// The files that were given or found, without the one that `--env` adds.
    pub first_files: Vec<StackFile>,
    /// The env files that loading needs only for the variables that are in `environment`.
    variable_files: Vec<PathBuf>,
    merged: load::Merged,
}

/// A stack, and what is not stored with it.
#[derive(Clone)]
pub(crate) struct Resolved {
    pub stack: Stack,
    pub warnings: Vec<Error>,
    /// The texts in the stack that were made from a variable or an env file.
    pub from_variables: BTreeSet<String>,
    /// The paths in the stack that are the project's, wherever it runs. Any other is one of the backend's host.
    pub relative: BTreeSet<PathBuf>,
    /// The paths in the stack that begin with `~` in the files.
    pub in_home: BTreeSet<PathBuf>,
    /// The content of each of `repos.files`, by its path in the cache.
    repo_files: std::collections::BTreeMap<PathBuf, Vec<u8>>,
}

impl Resolved {
    /// Writes those of `repos.files` that the cache lacks.
    pub fn cache_files(&self) -> Result<()> {
        let mut missing = self.repo_files.iter().filter(|(path, _)| !path.exists());
        // Their folders are owner-only. A container that mounts one may run as any user.
        missing.try_for_each(|(path, content)| crate::files::replace_with_mode(path, content, false, 0o644))
    }
}

/// A count of replicas from `scale`, which holds while the files' own count is `over`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Scale {
    pub count: u32,
    /// `None` holds whatever the files say.
    pub over: Option<u32>,
}

impl Loaded {
    /// `placements` has the top-level operator under `""`, and each target under its name.
    /// All errors are reported together.
    pub fn resolve(&self, placements: &Map<Placement>, scale: &Map<Scale>) -> Result<Resolved> {
        let mut resolved = resolve::resolve(self, placements, scale)?;
        folders::expand(&mut resolved.stack)?;
        // Operators look at what a service mounts. Loading must work without a state folder; a change tries again.
        let _ = resolved.cache_files();
        Ok(resolved)
    }

    pub fn copy(&self) -> Option<&copies::Copy> {
        self.merged.copy.as_ref()
    }

    /// The files without which it wouldn't load, even with its `environment`.
    pub fn stack_files(&self) -> impl Iterator<Item = &PathBuf> {
        let is_needed =
            |path: &&PathBuf| !self.variable_files.contains(path) || self.merged.attachments.contains_key(*path);
        self.files.iter().filter(is_needed).filter(|path| path.is_file())
    }

    /// Also those in no active profile.
    pub fn service_names(&self) -> Vec<String> {
        self.merged.tree.entries_at(&["services"]).map(|(name, _)| name.to_owned()).collect()
    }

    /// The files that were given or found, if all are plain Compose files.
    pub fn compose_files(&self) -> Vec<PathBuf> {
        let plain = |file: &StackFile| match file {
            StackFile::Compose(path) if self.merged.plain => Some(path.clone()),
            _ => None,
        };
        self.first_files.iter().map(plain).collect::<Option<_>>().unwrap_or_default()
    }

    /// Whether the files have no service at all, as when one was saved empty.
    pub fn is_empty(&self) -> bool {
        self.merged.tree.entries_at(&["services"]).next().is_none()
    }

    /// Whether the files have a service of this name, active or not.
    pub fn declares(&self, service: &str) -> bool {
        self.merged.tree.get("services").is_some_and(|services| services.entry(service).is_some())
    }

    /// The files that secrets name outright, also those that no active service has.
    pub(crate) fn secret_files(&self) -> Vec<PathBuf> {
        let named = self.merged.tree.entries_at(&["secrets"]).filter_map(|(_, secret)| secret.get("file")?.text());
        named.map(|file| clean(&self.dir.join(file))).collect()
    }

    /// Whether the files give the key at `path` a value.
    pub fn has_key(&self, path: &[&str]) -> bool {
        self.merged.tree.find(path).is_some()
    }

    /// The names of the services that aren't disabled, whatever the profiles.
    pub(crate) fn enabled_services(&self, placements: &Map<Placement>) -> BTreeSet<String> {
        resolve::enabled_services(self, placements)
    }

    /// The services that are active, each with its dependencies.
    pub(crate) fn active_services(&self, placements: &Map<Placement>) -> Map<Map<crate::model::Dependency>> {
        resolve::active_services(self, placements)
    }

    /// The place of the key at `path`, or of the nearest one above it.
    pub fn place(&self, path: &[&str]) -> Option<Place> {
        self.merged.place(path)
    }
}

/// The user's `text` for a message: masked, and cut short if it is long.
fn brief(text: &str) -> String {
    let text = crate::deferred::masked(text);
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// `a -> b -> c`, without the middle of a long chain.
fn chain(names: &[String]) -> String {
    match names.len() {
        ..=20 => names.join(" -> "),
        length => format!("{} -> … -> {}", names[..15].join(" -> "), names[length - 3..].join(" -> ")),
    }
}

//! From a [`Source`] to one merged tree, with every file that resolving will need already read.

mod charts;
mod discover;
mod extensions;
mod include;
mod layers;
mod lock;
mod settings;
mod stack_resource;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use charts::with_tag;
use discover::Discovery;
pub(crate) use discover::is_project_name;
pub(super) use discover::read_env_files;
use layers::Loader;
pub(crate) use lock::LOCK_FILE;

use super::copies::{self, Copy};
use super::files::{self, Files, Location};
use super::keys::{CONFIG, ROOT, SERVICE};
use super::limits::{Reports, SERVICES};
use super::template::{Context, Scope};
use super::tree::{At, Node};
use super::typed::Reader;
use super::variables::Variables;
use super::{Inputs, Loaded, Located, Selection, Source};
use crate::model::{Chart, Map};
use crate::plugin::{Ability, Fetch};
use crate::{Environment, Error, Result};

/// All that was read, for [`Loaded::resolve`].
pub(super) struct Merged {
    pub source: Source,
    pub dir: PathBuf,
    pub tree: Node,
    /// The user's `x-` keys, which `tree` lacks.
    pub extensions: Node,
    /// With [`Source::keeps_variables`]: those that the files mention.
    pub mentions: Map<super::Variable>,
    pub files: Files,
    pub variables: Arc<Variables>,
    pub warnings: Vec<Error>,
    pub charts: Vec<Chart>,
    downloads: lock::Downloads,
    /// The first file is a plain Compose file.
    pub plain: bool,
    /// The services that the user's own files mention.
    pub mentioned: HashSet<String>,
    /// The entries of `configs` that included files have.
    pub chart_values: HashSet<String>,
    /// The values into which a variable was substituted.
    pub substituted: HashSet<At>,
    /// Env files, label files and config templates. `None` where there is no such file.
    pub attachments: HashMap<PathBuf, Result<Option<Attachment>>>,
    /// The content of each of `repos.files`.
    pub repo_files: Map<Vec<u8>>,
    pub cache_dir: PathBuf,
    pub copy: Option<Copy>,
}

impl Merged {
    /// The place of the key at `path`, or of the nearest one above it. An item of a list is named by its index.
    pub fn place(&self, path: &[&str]) -> Option<crate::Place> {
        let (mut node, mut at) = (&self.tree, None);
        for key in path {
            let item = || node.items().nth(key.parse().ok()?);
            let Some(child) = node.entry(key).or_else(item) else { break };
            (node, at) = (child, Some(child.at));
        }
        at.map(|at| self.files.place(at))
    }

    pub fn error(&self, path: &[&str], message: impl std::fmt::Display) -> Error {
        Error::config(message).at(self.place(path))
    }
}

/// A text file that a key names.
#[derive(Clone)]
pub(super) struct Attachment {
    pub name: String,
    pub text: Arc<str>,
}

/// The stack's folder and the project's name, as far as they can be told when the files don't load.
pub(crate) fn locate(source: &Source, environment: &Environment) -> Located {
    // A broken `.env` or a missing `--env` file must not hide the folder.
    let bare = || {
        let plain = Source { env: None, env_files: vec![], ..source.clone() };
        let kept = environment.iter().filter(|(name, _)| !["OCTO_ENV", "COMPOSE_ENV_FILES"].contains(name));
        let mut found = Discovery::new(&plain, &kept.chain([("COMPOSE_DISABLE_ENV_FILE", "1")]).collect())?;
        source.env_name(environment).into_iter().for_each(|name| found.add_environment(name));
        Ok::<_, Error>(found)
    };
    let given = source.project.clone().or(environment.non_empty("COMPOSE_PROJECT_NAME").map(str::to_owned));
    let (found, whole) = match Discovery::new(source, environment)
        .map(|found| (found, true))
        .or_else(|_| bare().map(|found| (found, false)))
    {
        Ok(found) => found,
        Err(_) => {
            let dir = files::clean(&source.dir);
            let origin = discover::origin(source, &dir, &[], environment);
            // One that is wrong, or can't be told, must match no deployment rather than the stack's own.
            let copy = copies::chosen(source, environment, &dir).unwrap_or_else(|_| Some(String::new()));
            let given_name = given.map(|name| copies::project_name(name, copy.as_deref()));
            return Located { dir, origin, given_name, likely_name: None, copy, environment: environment.clone() };
        }
    };
    let mut loader = Loader::new(source, &found, BTreeSet::new());
    let written = loader.open_given().ok().filter(|name| whole && !name.is_empty() && !loader.may_be_named_elsewhere());
    let given = given.or(found.environment.non_empty("COMPOSE_PROJECT_NAME").map(str::to_owned));
    Located {
        dir: found.dir.clone(),
        origin: found.origin(source, environment),
        given_name: given.map(|name| copies::project_name(name, found.copy.as_deref())),
        copy: found.copy.clone(),
        likely_name: written,
        environment: if whole { found.environment.clone() } else { environment.clone() },
    }
}

/// The `key` URLs that includes name, from the local files and from the remote ones that are already trusted.
pub(crate) async fn publisher_keys(source: &Source, inputs: &Inputs<'_>) -> Result<Vec<String>> {
    let found = Discovery::new(source, inputs.environment)?;
    let mut loader = Loader::new(source, &found, BTreeSet::new());
    loader.keys_only = true;
    loader.run(inputs).await?;
    Ok(loader.keys)
}

pub(crate) async fn load(source: &Source, inputs: &Inputs<'_>) -> Result<Loaded> {
    let found = Discovery::new(source, inputs.environment)?;
    let mut loader = Loader::new(source, &found, BTreeSet::new());
    let mut outcome = loader.run(inputs).await;
    // Any file may say that a variable is asked for, which changes how all of them read it.
    let prompts = loader.tree.find(&["octoctl", "prompts"]).into_iter().flat_map(Node::items);
    let prompted: BTreeSet<String> = prompts.filter_map(|prompt| Some(prompt.get("var")?.text()?.to_owned())).collect();
    if outcome.is_ok() && !prompted.is_empty() {
        loader = Loader::new(source, &found, prompted);
        outcome = loader.run(inputs).await;
    }
    loader.reports.keep(outcome);
    loader.reports.check()?;
    if let Some((_, service)) = loader.tree.entries_at(&["services"]).nth(SERVICES) {
        return Err(loader.files.error(service.at, "a stack can't have more than 10,000 services"));
    }
    let (variables, mut watched) = (loader.variables(), loader.watched);
    let mut merged = Merged {
        source: source.clone(),
        dir: found.dir.clone(),
        plain: loader.files.of(Default::default()).plain,
        tree: loader.tree,
        extensions: loader.extensions,
        mentions: loader.mentions,
        files: loader.files,
        variables,
        warnings: loader.reports.warnings,
        downloads: lock::Downloads::of(loader.lock, &loader.charts),
        charts: loader.charts,
        mentioned: loader.mentioned,
        chart_values: loader.chart_values,
        substituted: loader.substituted,
        attachments: HashMap::new(),
        repo_files: Map::new(),
        cache_dir: inputs.cache_dir.clone(),
        copy: None,
    };
    let early = settings::read(&merged, &found, inputs)?;
    if let Some(name) = &found.copy {
        merged.copy = Some(Copy::load(name, &early.name, &found.dir, inputs.environment).await?);
    }
    let (paths, repo_files) = wanted_files(&merged, &early.name)?;
    for path in paths {
        let name = Location::Local(path.clone()).shown(&merged.dir);
        let attach = |bytes: Vec<u8>| Ok(Attachment { text: files::decode(&name, &bytes)?, name: name.clone() });
        merged.attachments.insert(path.clone(), files::read(&path).and_then(|bytes| bytes.map(attach).transpose()));
        watched.push(path);
    }
    for (name, mut fetch) in repo_files {
        fetch.insecure = source.insecure;
        let is_pinned = fetch.sha256.is_none() && merged.is_from_chart(&["repos", "files", &name, "url"]);
        let known = merged.pinned(&fetch.url).filter(|_| is_pinned);
        fetch.sha256 = fetch.sha256.or(known.clone());
        let content = match fetch_file(&fetch, inputs, &mut watched).await {
            // A checksum stands in for a signature, so what only `--insecure` may have let through gets none.
            Ok(bytes) if is_pinned && !source.insecure => {
                merged.pin(&fetch.url, &crate::text::sha256(&bytes)).map(|()| bytes)
            }
            Err(error) if known.is_some() && error.kind() == crate::ErrorKind::Untrusted => {
                Err(error.with_hint(lock::CHANGED))
            }
            content => content,
        };
        let at = merged.tree.find(&["repos", "files", &name]).map(|file| file.at).unwrap_or_default();
        merged.repo_files.insert(name, content.map_err(|error| merged.files.locate(at, error))?);
    }
    watched.sort();
    watched.dedup();
    Ok(Loaded {
        name: early.name,
        dir: found.dir.clone(),
        origin: found.origin(source, inputs.environment),
        naming: early.naming,
        selection: Selection::new(source, &found.environment, &loader.choosing),
        settings: early.settings,
        local_secrets: early.local_secrets,
        operators: early.operators,
        environment: found.environment.clone(),
        files: watched,
        first_files: found.first_files.clone(),
        variable_files: found.variable_files.clone(),
        merged,
    })
}

/// The attachments that any service may need under any operator, and `repos.files`.
fn wanted_files(merged: &Merged, project: &str) -> Result<(BTreeSet<PathBuf>, Map<Fetch>)> {
    let context = Context::early(merged, project);
    // What is wrong here is reported when it is resolved, and only if it is used.
    let mut ignored = Reports::default();
    let (mut paths, mut mounted) = (BTreeSet::new(), HashSet::new());
    for (index, (_, service)) in merged.tree.entries_at(&["services"]).enumerate() {
        let mut reader = Reader::new(&context, Scope::of(index), &mut ignored);
        let overrides = service.entries_at(&["octocompose", "operators"]).map(|(_, node)| node);
        for node in std::iter::once(service).chain(overrides) {
            let files = ["env_file", "label_file"].map(|key| reader.field(node, &SERVICE, key).unwrap_or_default());
            paths.extend(
                files
                    .iter()
                    .filter_map(|list| list.as_array())
                    .flatten()
                    .filter_map(|file| file["path"].as_str().map(PathBuf::from)),
            );
            let configs = reader.field(node, &SERVICE, "configs").unwrap_or_default();
            mounted.extend(
                configs.as_array().into_iter().flatten().filter_map(|used| used["source"].as_str().map(str::to_owned)),
            );
        }
    }
    let mut reader = Reader::new(&context, Scope::default(), &mut ignored);
    for (_, config) in merged.tree.entries_at(&["configs"]).filter(|(name, _)| mounted.contains(*name)) {
        if reader.field(config, &CONFIG, "template") == Some(true.into()) {
            paths.extend(reader.field(config, &CONFIG, "file").and_then(|path| path.as_str().map(PathBuf::from)));
        }
    }
    let mut reports = Reports::default();
    let mut repo_files = Map::new();
    for (name, file) in merged.tree.entries_at(&["repos", "files"]) {
        let kind = ROOT.at(&["repos", "files", name]);
        let file_json =
            Reader::new(&context, Scope::default(), &mut reports).read(file, kind, name).unwrap_or_default();
        let text = |key: &str| file_json[key].as_str().map(str::to_owned);
        match text("url") {
            Some(url) => drop(repo_files.insert(
                name.to_owned(),
                Fetch { url, signature: text("gpg"), sha256: text("sha256"), ..Fetch::default() },
            )),
            None => reports.error(merged.files.error(file.at, format!("the file `{name}` needs a `url`"))),
        }
    }
    reports.check().map(|()| (paths, repo_files))
}

async fn fetch_file(fetch: &Fetch, inputs: &Inputs<'_>, watched: &mut Vec<PathBuf>) -> Result<Vec<u8>> {
    if !fetch.url.starts_with('/') {
        return Ability::Download.of(inputs.plugins)?.fetch(fetch, inputs.reporter).await;
    }
    let path = PathBuf::from(&fetch.url);
    let bytes = files::read(&path)?.ok_or_else(|| files::missing(&path))?;
    watched.push(path);
    charts::check_sum(&bytes, fetch.sha256.as_deref()).map(|()| bytes)
}

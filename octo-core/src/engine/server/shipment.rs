//! What a command needs of its caller's machine, in order to run on a server.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Downloads;
use crate::code::{self, Parcel};
use crate::config::{self, LOCK_FILE, Source, StackFile};
use crate::engine::pin::parcels::{as_written, is_inside_any, writable_folder};
use crate::engine::{Author, Engine, Errand, Project, open, pin, project};
use crate::event::Reporter;
use crate::model::{Map, Service, Stack};
use crate::revision::hash::keys_in;
use crate::ssh::Address;
use crate::{Error, Result, deferred, files, git};

/// Where the stack's folder lies in a mirror. The folders above it make room for paths that begin with `..`.
pub(super) const STACK: &str = "_/_/_/stack";
/// The caller's variables that go along whatever the files say.
const ALWAYS_SENT: [&str; 4] = ["CLICOLOR_FORCE", "NO_COLOR", "OCTO_ENV", "TERM"];

/// What a command does with the stack's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// It only needs to know which services are meant.
    #[default]
    Select,
    /// It gives services their secret, config and bound files anew.
    Refresh,
    /// It reads programs and secrets too, and changes nothing.
    Examine,
    /// It runs them.
    Deploy,
}

/// All of a [`Shipment`] but the content of its files. It holds secrets. Its paths begin at the mirror's root.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub(super) project: String,
    pub(super) purpose: Purpose,
    pub(super) source: Source,
    pub(super) errand: Errand,
    pub(super) variables: Map<String>,
    /// What the stack is loaded from.
    pub(super) stack: Vec<Parcel>,
    /// The files that the stack would read, and that the caller doesn't have.
    pub(super) absent: Vec<String>,
    /// What its services run from.
    pub(super) content: Vec<Parcel>,
    /// The caller's trusted keys, for programs that the server downloads.
    pub(super) trust: Map<Vec<u8>>,
}

impl Manifest {
    pub(super) fn parcels(&self) -> impl Iterator<Item = &Parcel> {
        self.stack.iter().chain(&self.content)
    }
}

/// A command's files, variables and secrets, on their way to a server.
pub struct Shipment {
    /// What the server is told first.
    pub manifest: Manifest,
    /// The stack as this machine reads it, if its files load.
    pub project: Option<Project>,
    engine: Engine,
    address: Address,
}

impl Shipment {
    /// The content of each file whose hash is among `wanted`.
    pub fn contents<'a>(&'a self, wanted: &'a [String]) -> impl Iterator<Item = Result<Vec<u8>>> + 'a {
        let parcels = self.manifest.parcels();
        let items = parcels.flat_map(|parcel| parcel.items.iter().map(move |item| (parcel, item)));
        let by_hash: BTreeMap<&str, _> = items.filter_map(|found| Some((found.1.hash()?, found))).collect();
        wanted.iter().map(move |hash| {
            let found = by_hash
                .get(hash.as_str())
                .ok_or_else(|| Error::failed("the server asks for a file that wasn't offered"));
            found.and_then(|(parcel, item)| parcel.read(item))
        })
    }

    /// Records where the stack runs, so that this machine finds it without the files. `is_down` takes that back.
    pub fn remember(&self, is_down: bool) -> Result<()> {
        let own = self.project.as_ref().map(|project| &project.deployment.0.record);
        open::remember_server(&self.engine, &self.manifest.project, &self.address, own, is_down)
    }

    /// Whether this machine has started the project there before.
    pub fn is_remembered(&self) -> bool {
        self.manifest.errand.started_from.is_some()
    }

    /// Takes the `octo.lock` that the server has written.
    pub fn update_lock(&self, content: &[u8]) -> Result<()> {
        let Some(path) = self.project.as_ref().map(|project| project.loaded.dir.join(LOCK_FILE)) else { return Ok(()) };
        if files::read(&path)?.as_deref() == Some(content) {
            Ok(())
        } else {
            files::replace_with_mode(&path, content, false, 0o644)
        }
    }
}

/// A shipment for a command about `project`, or about none, that has no files.
pub(in crate::engine) fn pack_nothing(engine: &Engine, source: &Source, address: &Address, project: &str) -> Shipment {
    let errand = Errand { author: Author::here(engine.environment()), ..Errand::to(address) };
    let source = Source {
        dir: STACK.into(),
        project: Some(project.to_owned()).filter(|name| !name.is_empty()),
        operator: Some(open::FOR_PROCESSES.to_owned()),
        set: source.set.iter().filter(|text| !text.starts_with("octoctl.host=")).cloned().collect(),
        ..Source::default()
    };
    let variables = engine.environment().iter().filter(|(name, _)| ALWAYS_SENT.contains(name));
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let manifest = Manifest { project: project.to_owned(), source, errand, variables, ..Manifest::default() };
    Shipment { manifest, project: None, engine: engine.clone(), address: address.clone() }
}

/// `words` are the command's own, which may name variables too.
pub(in crate::engine) async fn pack(
    engine: &Engine,
    source: &Source,
    address: &Address,
    purpose: Purpose,
    words: &[String],
) -> Result<Shipment> {
    // As on the server, so that the stack resolves. That is where its warnings are told.
    let mut reader = engine.clone().with_reporter(Reporter::default());
    reader.surroundings.errand = Some(Arc::default());
    let downloads =
        engine.surroundings.plugins.clone().map(|plugins| Arc::new(Downloads { plugins, answers: Default::default() }));
    reader.surroundings.plugins = downloads.clone().map(|downloads| downloads as _);
    let project = match project::load_pinned(&reader, source, &[]).await {
        Ok(project) if !project.loaded.is_empty() => project,
        loaded => return without_files(engine, source, address, purpose, loaded.err()),
    };
    let mut shipment = pack_nothing(engine, source, address, &project.loaded.name);
    let manifest = &mut shipment.manifest;
    manifest.purpose = purpose;
    manifest.source = mirrored_source(&project)?;
    manifest.errand.caller = Some((project.loaded.origin.clone(), project.loaded.naming));
    manifest.errand.started_from = open::started_on_server(engine, &project.loaded.name, address);
    manifest.errand.downloads = downloads.map(|it| crate::locked(&it.answers).clone()).unwrap_or_default();
    // One that is out of reach has an absolute path, which the server may have too.
    for path in project.loaded.stack_files().filter(|path| place_in_mirror(&project, path).is_some()) {
        manifest.stack.push(Parcel::of(&name_in_mirror(&project, path)?, path, false, &|_| true)?);
    }
    let lock_file = project.loaded.dir.join(LOCK_FILE);
    let mounted = mounted_files(project.stack())
        .filter(|path| project.resolved.relative.contains(*path) && purpose == Purpose::Deploy);
    let absent = project.loaded.files.iter().chain(mounted).chain([&lock_file]).filter(|path| !path.exists());
    manifest.absent = absent.filter_map(|path| name_in_mirror(&project, path).ok()).collect();
    manifest.variables.extend(named_variables(&project, manifest, words)?);
    if purpose != Purpose::Select {
        manifest.content = content(&project, purpose).await?;
    }
    if matches!(purpose, Purpose::Examine | Purpose::Deploy) {
        manifest.errand.scripts = scripts(&project);
        manifest.errand.secrets = secrets_from_tools(&project).await?;
        manifest.errand.commit = git::commit(engine.environment(), &project.loaded.dir).await;
        let keys = engine.state_dir().join("trust").read_dir().into_iter().flatten().flatten();
        manifest.trust = keys
            .filter_map(|key| Some((key.file_name().into_string().ok()?, std::fs::read(key.path()).ok()?)))
            .collect();
    }
    shipment.project = Some(project);
    Ok(shipment)
}

/// A stack must stay stoppable when its files don't load.
fn without_files(
    engine: &Engine,
    source: &Source,
    address: &Address,
    purpose: Purpose,
    error: Option<Error>,
) -> Result<Shipment> {
    let error = error.unwrap_or_else(|| Error::config("the stack has no service"));
    let located = config::locate(source, engine.environment());
    let has_files = !source.files.is_empty() || !located.origin.files.is_empty();
    let name = located.given_name.clone().or_else(|| open::project_on_server(engine, &located.origin.dir, address));
    let Some(name) = name.filter(|_| matches!(purpose, Purpose::Select | Purpose::Refresh) || !has_files) else {
        return Err(error);
    };
    let mut shipment = pack_nothing(engine, source, address, &name);
    if has_files || located.given_name.is_none() {
        shipment.manifest.errand.broken = Some((located.origin, error));
    }
    Ok(shipment)
}

/// Where `path` of this machine lies in the mirror. `None` if that has no room for it.
fn place_in_mirror(project: &Project, path: &Path) -> Option<PathBuf> {
    let mut place = PathBuf::from(STACK);
    for part in files::relative(&config::clean(path), &project.loaded.dir).components() {
        match part {
            Component::ParentDir => place.pop().then_some(())?,
            part => place.push(part),
        }
    }
    Some(place)
}

fn name_in_mirror(project: &Project, path: &Path) -> Result<String> {
    let place = place_in_mirror(project, path).filter(|place| !place.as_os_str().is_empty());
    place.and_then(|place| place.into_os_string().into_string().ok()).ok_or_else(|| {
        Error::config(format!("{} is too far above the stack's folder to be sent to a server", path.display()))
            .with_hint("keep it within four folders of the stack")
    })
}

fn mirrored_source(project: &Project) -> Result<Source> {
    let Project { source, loaded, .. } = project;
    let place = |path: &Path| name_in_mirror(project, &source.dir.join(path)).map(PathBuf::from);
    let mirrored = |file: &StackFile| {
        Ok(match file {
            StackFile::Config(path) => StackFile::Config(place(path)?),
            StackFile::Compose(path) => StackFile::Compose(place(path)?),
            StackFile::Text(path, text) => StackFile::Text(place(path)?, text.clone()),
        })
    };
    let files = loaded.first_files.iter().map(mirrored).collect::<Result<_>>()?;
    // The variables that env files give are sent as such, and only if the stack names them.
    Ok(Source { dir: STACK.into(), files, project: Some(loaded.name.clone()), env_files: vec![], ..source.clone() })
}

/// The caller's variables that the stack or the command may read. The others may be credentials of its own.
fn named_variables(project: &Project, manifest: &Manifest, words: &[String]) -> Result<Map<String>> {
    let mut texts: Vec<Vec<u8>> = manifest.errand.downloads.values().cloned().collect();
    for parcel in &manifest.stack {
        texts.extend(parcel.items.iter().map(|item| parcel.read(item)).collect::<Result<Vec<_>>>()?);
    }
    let given = project
        .source
        .files
        .iter()
        .filter_map(|file| if let StackFile::Text(_, text) = file { Some(text) } else { None });
    texts.extend(given.chain(words).map(|text| text.clone().into_bytes()));
    let named: BTreeSet<&[u8]> =
        texts.iter().flat_map(|text| text.split(|c| !c.is_ascii_alphanumeric() && *c != b'_')).collect();
    let is_servers = |name: &str| {
        ["HOME", "LANG", "PATH", "PWD", "TZ", "USER", "OCTO_STATE_DIR", "COMPOSE_ENV_FILES"].contains(&name)
            || name.starts_with("XDG_")
    };
    let is_read = |name: &str| named.contains(name.as_bytes()) || name.starts_with("COMPOSE_");
    let sent = project.loaded.environment.iter().filter(|(name, _)| is_read(name) && !is_servers(name));
    Ok(sent.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

/// A tool needs the caller's keys and logins. One that asks a store in the stack, or needs what was generated, runs there.
async fn secrets_from_tools(project: &Project) -> Result<Map<Vec<u8>>> {
    let secrets = &project.stack().secrets;
    let is_here = |key: &String| secrets.get(key).is_some_and(|it| it.file.is_some() || it.environment.is_some());
    let by_tool = secrets.iter().filter(|(_, it)| it.tool.is_some() && keys_in(&it.args).iter().all(is_here));
    let keys = by_tool.map(|(key, _)| key.clone()).filter(|_| pin::store_services(project).is_none()).collect();
    let (values, pinned) = project.read_secrets(&keys).await?;
    keys.iter()
        .filter(|key| pinned.contains_key(*key))
        .map(|key| Ok((key.clone(), values.bytes(key, &pinned)?)))
        .collect()
}

/// The files from which secrets and configs are read.
fn mounted_files(stack: &Stack) -> impl Iterator<Item = &PathBuf> {
    stack.secrets.values().flat_map(|it| &it.file).chain(stack.configs.values().flat_map(|it| &it.file))
}

/// The project's files that its services have.
async fn content(project: &Project, purpose: Purpose) -> Result<Vec<Parcel>> {
    let stack = project.stack();
    let environment = project.deployment.engine().environment();
    let is_cached = |path: &Path| path.starts_with(project.deployment.engine().state_dir());
    let is_projects = |path: &&Path| project.resolved.relative.contains(*path) && !is_cached(path);
    let mut parcels: Map<Parcel> = Map::new();
    let mut add = |parcel: Parcel| {
        parcels.entry(parcel.name.clone()).or_insert(parcel);
    };
    let written: BTreeSet<&Path> =
        stack.services.values().flat_map(Service::writable_binds).filter(is_projects).collect();
    let whole = |path: &Path| {
        let data = Vec::from_iter(written.iter().copied().filter(|folder| folder.starts_with(path)));
        Parcel::of(&name_in_mirror(project, path)?, path, false, &|inside| !is_inside_any(&path.join(inside), &data))
    };

    for path in mounted_files(stack).map(PathBuf::as_path).filter(is_projects).filter(|path| path.is_file()) {
        add(whole(path)?);
    }
    for (name, service) in &stack.services {
        let at_place = |error: Error| error.context(name).at(project.loaded.place(&["services", name, "volumes"]));
        for source in
            Vec::from_iter(service.volumes.iter().filter_map(|it| it.bound_path()).map(Path::new).filter(is_projects))
        {
            if source.is_file() || (source.exists() && !written.iter().any(|folder| source.starts_with(folder))) {
                add(whole(source).map_err(at_place)?);
            } else if written.contains(source) && purpose != Purpose::Refresh {
                let shown = as_written(source, &stack.dir);
                let laid = writable_folder(environment, source, &shown, false).await.map_err(at_place)?;
                let name = name_in_mirror(project, source)?;
                add(Parcel {
                    name: name.clone(),
                    is_writable: true,
                    ..laid.unwrap_or_else(|| Parcel::empty_folder(&name))
                });
            }
        }
    }
    if purpose == Purpose::Refresh {
        return Ok(parcels.into_values().collect());
    }
    // This machine's databases, logs and volumes must never take the place of the server's.
    let is_data = |path: &Path| {
        code::is_data(path)
            || code::is_cache(path)
            || is_cached(path)
            || written.contains(path)
            || project.deployment.site().own_folders().any(|own| own == path)
    };
    for path in code_of(project).iter().filter(|path| path.exists() && !written.contains(path.as_path())) {
        let is_code = |inside: &Path| inside.as_os_str().is_empty() || !is_data(&path.join(inside));
        add(Parcel::of(&name_in_mirror(project, path)?, path, false, &is_code)?);
    }
    let workplaces = stack.services.values().flat_map(|it| &it.working_dir);
    for dir in workplaces.filter(|dir| dir.is_relative() && !deferred::is_deferred(&dir.to_string_lossy())) {
        add(Parcel::empty_folder(&name_in_mirror(project, &stack.dir.join(dir))?));
    }
    Ok(parcels.into_values().collect())
}

/// The services' `inputs`, and the project's files that are a word of their commands, steps or actions.
fn code_of(project: &Project) -> BTreeSet<PathBuf> {
    let stack = project.stack();
    let mut paths = BTreeSet::new();
    let joined = stack.rendered.values().flat_map(|rendered| rendered.joined.values()).flatten();
    for service in stack.services.values() {
        let own = &service.octocompose;
        paths.extend(own.inputs.iter().filter(|path| project.resolved.relative.contains(*path)).cloned());
        let steps = || own.validate.iter().chain(&own.init).chain(&own.health).chain(joined.clone());
        let tools = steps().map(|step| &step.tool).chain(own.actions.values().flat_map(|action| &action.tool));
        let notifiers = stack.octoctl.notify.iter().flat_map(|to| &to.tool);
        paths.extend(tools.chain(notifiers).map(PathBuf::from).filter(|path| project.resolved.relative.contains(path)));

        let mut texts = service.argv();
        texts.extend(steps().flat_map(|step| &step.args).cloned());
        texts.extend(own.actions.values().flat_map(|action| action.command.iter().chain(&action.args)).cloned());
        texts.extend(service.healthcheck.iter().flat_map(|check| &check.test).cloned());
        texts.extend(service.post_start.iter().chain(&service.pre_stop).flat_map(|hook| &hook.command).cloned());
        paths.extend(files_named_by(&texts, service, &stack.dir));
    }
    paths
}

/// The project's files of code or configuration that are a word of `texts`, to a process of `service`.
fn files_named_by(texts: &[String], service: &Service, stack_dir: &Path) -> BTreeSet<PathBuf> {
    let dir = service.working_dir.clone().unwrap_or_default();
    let is_separator = |c: char| c.is_whitespace() || ";&|()`'\"=".contains(c);
    let words = texts.iter().flat_map(|text| text.split(is_separator).chain([text.as_str()]));
    let relative = words.filter(|word| dir.is_relative() && !word.starts_with('/') && !deferred::is_deferred(word));
    let paths = relative.map(|word| config::clean(&stack_dir.join(&dir).join(word)));
    paths.filter(|path| code::is_program_file(path)).collect()
}

/// By service: the files that its arguments name, from the stack's folder.
fn scripts(project: &Project) -> Map<Vec<PathBuf>> {
    let stack = project.stack();
    let of = |service: &Service| {
        let is_known = |path: &PathBuf| {
            let bound = service.volumes.iter().filter_map(|mount| mount.bound_path()).map(Path::new);
            bound.chain(service.octocompose.inputs.iter().map(PathBuf::as_path)).any(|known| path.starts_with(known))
        };
        let named = files_named_by(service.argv().get(1..).unwrap_or_default(), service, &stack.dir);
        named.iter().filter(|path| !is_known(path)).map(|path| files::relative(path, &stack.dir)).collect()
    };
    stack.services.iter().map(|(name, service)| (name.clone(), of(service))).collect()
}

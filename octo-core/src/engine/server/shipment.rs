//! What a command needs of its caller's machine, in order to run on a server.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Downloads;
use super::content::{self, mounted_files};
use crate::code::{Access, Parcel};
use crate::config::{self, LOCK_FILE, Source, StackFile};
use crate::engine::{ApplyOptions, Author, Engine, Errand, Project, open, pin, project, rotation};
use crate::event::Reporter;
use crate::model::Map;
use crate::revision::hash::keys_in;
use crate::ssh::Address;
use crate::{Error, Result, files, git};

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
    /// By service that runs, and that the command doesn't update: the parcels that must not change under it.
    pub(super) spared: Map<BTreeSet<String>>,
    /// The caller's trusted keys, for programs that the server downloads.
    pub(super) trust: Map<Vec<u8>>,
}

impl Manifest {
    pub(super) fn parcels(&self) -> impl Iterator<Item = &Parcel> {
        self.stack.iter().chain(&self.content)
    }
}

/// Which services a command is about.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Coverage {
    /// Those that it may need the files of.
    pub needs: ApplyOptions,
    /// Those of them that it leaves running as they are.
    pub leaves: Leaves,
}

/// Which of the services in a [`Coverage`] aren't updated.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Leaves {
    /// All are updated.
    #[default]
    None,
    /// Those that it names, as `run` does.
    Named,
    /// What those depend on, as `scale` does.
    Dependencies,
}

/// A command's files, variables and secrets, on their way to a server.
pub struct Shipment {
    /// What the server is told first.
    pub manifest: Manifest,
    /// The stack as this machine reads it, if its files load.
    pub project: Option<Project>,
    /// By service: the names of the parcels that it reads while it runs.
    used: Map<BTreeSet<String>>,
    /// The names of the parcels that secrets and configs are read from.
    mounted: BTreeSet<String>,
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

    /// The services with files of their own that a command with this scope doesn't update.
    pub fn bystanders(&self, scope: &Coverage) -> BTreeSet<String> {
        let needed = self.needed(scope);
        let is_left = |name: &&String| match scope.leaves {
            _ if !needed.contains(*name) => true,
            Leaves::None => false,
            Leaves::Named => scope.needs.services.contains(name),
            Leaves::Dependencies => !scope.needs.services.contains(name),
        };
        self.used.keys().filter(is_left).cloned().collect()
    }

    fn needed(&self, scope: &Coverage) -> BTreeSet<String> {
        let covered = |project: &Project| project.covered_by(&rotation::narrowed_to_rotation(project, &scope.needs));
        self.project.as_ref().map(covered).unwrap_or_default()
    }

    /// Leaves out the files that only the `running` bystanders have, and has the server refuse to change their others.
    pub fn spare(&mut self, scope: &Coverage, running: &BTreeSet<String>) {
        let needed = self.needed(scope);
        let is_spared = |service: &String| running.contains(service) && !needed.contains(service);
        self.manifest.content.retain(|parcel| {
            let mut users = self.used.iter().filter(|(_, names)| names.contains(&parcel.name)).peekable();
            self.mounted.contains(&parcel.name)
                || users.peek().is_none()
                || !users.all(|(service, _)| is_spared(service))
        });
        // A renewed certificate must reach one of the services that share it without the others.
        if self.manifest.purpose == Purpose::Deploy {
            self.manifest.spared = self.used.clone();
            self.manifest.spared.retain(|service, _| running.contains(service));
        }
    }

    /// Records where the stack runs, so that this machine finds it without the files. `is_down` takes that back.
    pub fn remember(&self, is_down: bool) -> Result<()> {
        let own = self.project.as_ref().map(|project| &project.deployment.0.record);
        open::remember_server(&self.engine, &self.manifest.project, &self.address, own, is_down)
    }

    /// Removes what this machine remembers of a copy that the server has removed.
    pub fn forget_copy(&self) -> Result<()> {
        let project = &self.manifest.project;
        crate::engine::copies::forget(&self.engine, project, &open::server_dir(&self.engine, project, &self.address))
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
        operator: Some(config::FOR_PROCESSES.to_owned()),
        set: source.set.iter().filter(|text| !text.starts_with("octoctl.host=")).cloned().collect(),
        ..Source::default()
    };
    let variables = engine.environment().iter().filter(|(name, _)| ALWAYS_SENT.contains(name));
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let manifest = Manifest { project: project.to_owned(), source, errand, variables, ..Manifest::default() };
    Shipment {
        manifest,
        project: None,
        used: Map::new(),
        mounted: BTreeSet::new(),
        engine: engine.clone(),
        address: address.clone(),
    }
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
        manifest.stack.push(Parcel::of(&name_in_mirror(&project, path)?, path, Access::Read, &|_| true)?);
    }
    let lock_file = project.loaded.dir.join(LOCK_FILE);
    let mounted = mounted_files(project.stack())
        .filter(|path| project.resolved.relative.contains(*path) && purpose == Purpose::Deploy);
    let absent = project.loaded.files.iter().chain(mounted).chain([&lock_file]).filter(|path| !path.exists());
    manifest.absent = absent.filter_map(|path| name_in_mirror(&project, path).ok()).collect();
    manifest.variables.extend(named_variables(&project, manifest, words)?);
    if purpose != Purpose::Select {
        let content = content::pack(&project, purpose).await?;
        manifest.content = content.parcels.into_values().collect();
        (shipment.used, shipment.mounted) = (content.used, content.mounted);
    }
    if matches!(purpose, Purpose::Examine | Purpose::Deploy) {
        manifest.errand.scripts = content::scripts(&project);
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
    let name = located.given_name.clone().or_else(|| open::project_on_server(engine, &located, address));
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

pub(super) fn name_in_mirror(project: &Project, path: &Path) -> Result<String> {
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
            StackFile::Data(path, data) => StackFile::Data(place(path)?, data.clone()),
        })
    };
    let files = loaded.first_files.iter().map(mirrored).collect::<Result<_>>()?;
    // The variables that env files give are sent as such, and only if the stack names them.
    let project_dir = source.project_dir.as_ref().map(|_| STACK.into());
    Ok(Source {
        dir: STACK.into(),
        project_dir,
        files,
        project: Some(loaded.name.clone()),
        copy: loaded.copy().map(|copy| copy.name.clone()),
        env_files: vec![],
        ..source.clone()
    })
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

//! From files, or from what was recorded, to a deployment with its operators.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::deployment::Parts;
use super::origin::Caller;
use super::secrets::expand_local;
use super::whereabouts::Landmarks;
use super::{Deployment, Engine, Listing};
use crate::config::{self, FOR_PROCESSES, Inputs, Loaded, Located, OperatorKeys, Selection, Source};
use crate::drive::site::Site;
use crate::event::Reporter;
use crate::git::{Checkout, CheckoutId};
use crate::model::{Chart, Map, is_default};
use crate::operator::target::Target;
use crate::operator::{Context, Layout, OperatorFactory, Origin, Placement};
use crate::plugin::{Ability, Install};
use crate::ssh::Address;
use crate::state::format::{decode, encode};
use crate::state::mask::Masker;
use crate::state::repository::Repository;
use crate::{Error, Result, deferred, files, text};

const RECORD: &str = "deployment";

/// What opens a deployment without its files. Operators' keys may be secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub project: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy: Option<String>,
    /// The git checkout that a copy is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkout: Option<CheckoutId>,
    /// Those of a copy's folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub landmarks: Option<Landmarks>,
    pub destination: String,
    pub dir: PathBuf,
    /// `dir` as the user named it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub named_dir: Option<PathBuf>,
    /// What led the last change here.
    #[serde(skip_serializing_if = "is_default")]
    pub selection: Selection,
    /// It was taken down. The record stays for the agent's last notifications, and for `down --volumes`.
    pub is_down: bool,
    /// It was found at its destination, and never started from this host. So `dir` is another machine's.
    #[serde(skip_serializing_if = "is_default")]
    pub is_visitors: bool,
    pub targets: Map<Choice>,
}

impl Record {
    pub fn of_visitor(project: &str, top: Choice) -> Self {
        let targets = [(String::new(), top)].into();
        Self { project: project.to_owned(), dir: "/".into(), is_visitors: true, targets, ..Self::default() }
    }

    /// The folder that it was started from, as the caller named that.
    pub fn origin(&self) -> Origin {
        Origin { dir: self.named_dir.as_ref().unwrap_or(&self.dir).clone(), ..Origin::default() }
    }
}

impl Choice {
    pub fn new(operator: String, keys: Map<serde_json::Value>) -> Self {
        Self { operator, keys, ..Self::default() }
    }
}

/// An operator and its keys.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Choice {
    pub operator: String,
    executable: Option<PathBuf>,
    address: Option<String>,
    pub keys: Map<serde_json::Value>,
    /// Its [`Destination::id`](crate::operator::Destination::id).
    destination: String,
    /// The values of its secret keys.
    pub secret: Vec<String>,
}

pub(crate) async fn reopen(engine: &Engine, dir: &Path) -> Result<Deployment> {
    reopen_for(engine, dir, None).await
}

pub(super) async fn open_record(engine: &Engine, record: Record) -> Result<Deployment> {
    open(engine, record, None, None).await
}

/// What opens the deployment beside its backend. It is the same for all callers.
pub(super) fn record_for_station(deployment: &Deployment) -> Record {
    let own = &deployment.0.record;
    let top = own.targets.get("").cloned().unwrap_or_default();
    let mut top = Choice::new(canonical(deployment.engine(), &top.operator).to_owned(), top.keys);
    top.keys.remove("host");
    // Only a relative path needs the folder.
    let has_path = top.keys.get("volume_path").and_then(|path| path.as_str()).is_some_and(|it| !it.starts_with('/'));
    let record = Record { copy: own.copy.clone(), ..Record::of_visitor(&own.project, top) };
    if has_path { Record { dir: own.dir.clone(), ..record } } else { record }
}

pub(super) async fn reopen_for(engine: &Engine, dir: &Path, caller: Option<Caller>) -> Result<Deployment> {
    let record = read_record(dir)?.ok_or_else(|| Error::not_found(format!("{} holds no deployment", dir.display())))?;
    let deployment = open(engine, record.clone(), None, caller).await?;
    if deployment.dir().file_name() != dir.file_name() {
        let now = deployment.destination();
        return Err(Error::usage(format!(
            "{} was started on {}, but that now leads to {now}",
            record.project, record.destination
        ))
        .with_hint("select the same engine or cluster as then"));
    }
    Ok(deployment)
}

pub(crate) fn deployments(engine: &Engine) -> Vec<Listing> {
    let is_on_server = engine.surroundings.errand.is_some();
    let listing = |(state_dir, record): (PathBuf, Record)| Listing {
        project: record.project,
        destination: record.destination,
        dir: record.named_dir.filter(|_| is_on_server).unwrap_or(record.dir),
        state_dir,
    };
    records(engine).into_iter().filter(|(_, record)| !record.is_down).map(listing).collect()
}

pub(crate) async fn publisher_keys(engine: &Engine, source: &Source) -> Result<Vec<String>> {
    config::publisher_keys(source, &inputs(engine, &[], &engine.surroundings.reporter)).await
}

pub(super) fn records(engine: &Engine) -> Vec<(PathBuf, Record)> {
    let children = |dir: PathBuf| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let dirs = children(engine.surroundings.state_dir.join("projects")).flat_map(children).flat_map(children);
    let mut records: Vec<_> = dirs.filter_map(|dir| Some((dir.clone(), read_record(&dir).ok()??))).collect();
    records.sort_by(|a, b| a.0.cmp(&b.0));
    records
}

fn inputs<'a>(engine: &'a Engine, pins: &'a [Chart], reporter: &'a Reporter) -> Inputs<'a> {
    let environment = &*engine.surroundings.environment;
    let plugins = engine.surroundings.plugins.as_deref();
    Inputs { environment, plugins, reporter, cache_dir: cache_dir(engine), pins, operators: operator_keys(engine) }
}

pub(super) fn cache_dir(engine: &Engine) -> PathBuf {
    engine.surroundings.state_dir.join("cache")
}

pub(crate) async fn load_files(
    engine: &Engine,
    source: &Source,
    pins: &[Chart],
    reporter: &Reporter,
) -> Result<Loaded> {
    let mut loaded = config::load(source, &inputs(engine, pins, reporter)).await?;
    if let Some(caller) = engine.surroundings.errand.as_ref().and_then(|errand| errand.caller.clone()) {
        (loaded.origin, loaded.naming) = caller;
    }
    Ok(loaded)
}

pub(crate) async fn deployment_of(engine: &Engine, loaded: &Arc<Loaded>, source: &Source) -> Result<Deployment> {
    let settings = &loaded.settings;
    let top = (String::new(), &settings.operator, &settings.engine.address, &settings.keys);
    let others =
        settings.targets.iter().map(|(name, target)| (name.clone(), &target.operator, &target.address, &target.keys));
    let dir = engine.surroundings.in_place(loaded.dir.clone());
    let mut record = Record { project: loaded.name.clone(), dir, ..Record::default() };
    record.selection = loaded.selection.clone();
    record.copy = loaded.copy().map(|copy| copy.name.clone());
    record.checkout = loaded.copy().and_then(|_| Some(Checkout::around(&loaded.dir)?.id));
    record.landmarks = loaded.copy().map(|_| Landmarks::of(&record.dir));
    record.named_dir = Some(loaded.origin.dir.clone()).filter(|named| *named != loaded.dir);
    for (target, operator, address, keys) in [top].into_iter().chain(others) {
        let place = || {
            if target.is_empty() {
                loaded.place(&["octoctl", "operator"])
            } else {
                loaded.place(&["octoctl", "targets", &target])
            }
        };
        let executable = find_executable(engine, operator, loaded, source).await.map_err(|error| error.at(place()))?;
        let mut choice = Choice {
            operator: operator.clone(),
            executable,
            address: address.clone(),
            keys: keys.clone(),
            ..Choice::default()
        };
        for value in choice.keys.values_mut() {
            deferred::map_json(value, &mut |text| {
                let value = expand_local(text, loaded)?;
                choice.secret.push(value.clone());
                Ok(value)
            })?;
        }
        record.targets.insert(target, choice);
    }
    let deployment = open(engine, record, Some(loaded), Some(Caller::of(loaded))).await?;
    let on_this_host = |target: &&Target| !target.placement.capabilities.images || target.placement.layout.is_host();
    match deployment.site().targets.values().find(on_this_host).filter(|_| source.confined) {
        Some(target) => Err(Error::config(format!(
            "a confined stack can't run on {}, whose services are programs of this host",
            target.placement.names[0]
        ))
        .with_hint("give each service an `image`, and choose an operator that runs images")),
        None => Ok(deployment),
    }
}

fn factory<'a>(engine: &'a Engine, name: &str) -> Option<&'a Arc<dyn OperatorFactory>> {
    engine.factories.iter().find(|factory| factory.name() == name || factory.aliases().contains(&name))
}

pub(super) fn canonical<'a>(engine: &'a Engine, name: &'a str) -> &'a str {
    factory(engine, name).map_or(name, |factory| factory.name())
}

/// The executable that is the operator `name`, unless that is compiled in.
async fn find_executable(engine: &Engine, name: &str, loaded: &Loaded, source: &Source) -> Result<Option<PathBuf>> {
    if factory(engine, name).is_some() {
        return Ok(None);
    }
    if let Some(program) = loaded.operators.get(name) {
        let request =
            Install { name: name.to_owned(), program: program.clone(), insecure: source.insecure, cached_only: false };
        let plugins = engine.surroundings.plugins(Ability::Download)?;
        let path = ["repos", "operators", name];
        let installed = loaded.install(plugins, &path, request, &engine.surroundings.reporter).await?;
        return Ok(installed.map(|installed| installed.path));
    }
    let on_path = engine.surroundings.environment.find_program(&format!("octo-operator-{name}"), Path::new("/"));
    on_path
        .filter(|_| !name.contains('/'))
        .map(Some)
        .ok_or_else(|| unknown_operator(engine, name, loaded.operators.keys()))
}

fn unknown_operator<'a>(engine: &Engine, name: &str, from_repos: impl Iterator<Item = &'a String>) -> Error {
    if let Some((_, hint)) = engine.left_out.iter().find(|(left_out, _)| left_out == name) {
        return Error::config(format!("this program was built without the operator `{name}`")).with_hint(hint);
    }
    let folders = std::env::split_paths(engine.surroundings.environment.get("PATH").unwrap_or_default());
    let programs = folders.flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
    let on_path =
        programs.filter_map(|file| Some(file.file_name().to_str()?.strip_prefix("octo-operator-")?.to_owned()));
    let compiled = engine.factories.iter().map(|factory| factory.name().to_owned());
    let known: std::collections::BTreeSet<String> = compiled.chain(from_repos.cloned()).chain(on_path).collect();
    let known = Vec::from_iter(known).join(", ");
    Error::config(format!("there is no operator `{name}`")).with_hint(format!(
        "there are: {known}. Others come from `repos.operators`, or are `octo-operator-{name}` on PATH"
    ))
}

async fn open(
    engine: &Engine,
    mut record: Record,
    loaded: Option<&Loaded>,
    caller: Option<Caller>,
) -> Result<Deployment> {
    let mut targets = Map::new();
    let mut choices = std::mem::take(&mut record.targets);
    for (name, choice) in &mut choices {
        let opened = open_target(engine, &record, loaded, name, choice).await;
        targets.insert(name.clone(), opened.map_err(|error| locate_key(error, name, loaded))?);
    }
    record.targets = choices;
    let top = targets.get("").ok_or_else(|| Error::state("the recorded deployment names no operator"))?;
    let destination = top.operator.destination();
    let dir = top.state_dir.join(folder_for(&destination.id));
    let server = engine.surroundings.errand.as_ref().map(|errand| errand.address.as_str());
    let label = Vec::from_iter(server.into_iter().chain([destination.label.as_str()]).filter(|it| !it.is_empty()));
    record.destination = match label.join(", ").as_str() {
        "" => top.placement.names[0].clone(),
        label => format!("{} ({label})", top.placement.names[0]),
    };
    let repository = match top.operator.store() {
        Some(store) => Repository::at_backend(store, &record.destination, &dir),
        None => Repository::in_folder(&dir),
    };
    // A target that has left the files may still hold units.
    for (name, mut choice) in read_record(&dir).ok().flatten().filter(|old| !old.is_down).unwrap_or_default().targets {
        if let std::collections::btree_map::Entry::Vacant(slot) = targets.entry(name.clone()) {
            let opened = open_target(engine, &record, None, &name, &mut choice).await;
            // One that can't even be opened, as when its kubeconfig is gone, is lost like any other.
            slot.insert(
                opened.unwrap_or_else(|error| Target::unreachable(&choice.operator, &choice.destination, error)),
            );
            record.targets.insert(name, choice);
        }
    }
    let mut places = Map::new();
    for (name, target) in &targets {
        let place = format!("{} {}", target.placement.names[0], target.operator.destination().id);
        if let Some(other) = places.insert(place, name) {
            let other =
                if other.is_empty() { "the top-level operator".to_owned() } else { format!("the target `{other}`") };
            return Err(Error::config(format!("the target `{name}` is the same place as {other}"))
                .at(loaded.and_then(|loaded| loaded.place(&["octoctl", "targets", name])))
                .with_hint("use one of them for all those services; to rename a target, run `octoctl down` first"));
        }
    }
    let masker = Masker::default();
    for value in record.targets.values().flat_map(|choice| &choice.secret) {
        masker.hide(value.as_bytes());
        record.selection.ignore_credential(value);
    }
    let reporter = masker.reporter(engine.surroundings.reporter.clone());
    let site = Arc::new(Site {
        project: record.project.clone(),
        destination: record.destination.clone(),
        dir,
        targets: Arc::new(targets),
        repository,
        surroundings: engine.surroundings.clone(),
        masker,
        reporter,
        silent: Mutex::default(),
        verdicts: Default::default(),
        untold: Mutex::default(),
        terminals: Mutex::default(),
        fetching: Arc::default(),
    });
    Ok(Deployment(Arc::new(Parts { engine: engine.clone(), record, caller, site })))
}

async fn open_target(
    engine: &Engine,
    record: &Record,
    loaded: Option<&Loaded>,
    name: &str,
    choice: &mut Choice,
) -> Result<Target> {
    let factory = match (factory(engine, &choice.operator), &choice.executable) {
        (Some(factory), _) => factory.clone(),
        (None, Some(path)) => {
            engine.surroundings.plugins(Ability::RunTools)?.executable_operator(&choice.operator, path.clone())
        }
        (None, None) => return Err(unknown_operator(engine, &choice.operator, [].iter())),
    };
    let state_dir =
        engine.surroundings.state_dir.join("projects").join(&record.project).join(text::dns_label(factory.name()));
    let mut context = Context::new(&record.project, &record.dir, &state_dir);
    context.copy.clone_from(&record.copy);
    context.environment = (*engine.surroundings.environment).clone();
    context.cache_dir = Some(cache_dir(engine));
    context.compose_files = loaded.map(Loaded::compose_files).unwrap_or_default();
    context.services = loaded.map(Loaded::service_names).unwrap_or_default();
    context.reporter = engine.surroundings.reporter.clone();
    let mut others = engine.factories.iter().filter(|other| other.name() != factory.name());
    context.images = others.find_map(|other| other.image_engine(&context));
    context.operator = choice.operator.clone();
    context.keys = choice.keys.clone();
    // This is the server that the key names.
    if name.is_empty() && engine.surroundings.errand.is_some() {
        choice.keys.remove("host");
        context.keys.remove("host");
    }
    let secret = factory.secret_keys().iter().filter_map(|key| Some(choice.keys.get(*key)?.as_str()?.to_owned()));
    choice.secret.extend(secret);
    choice.secret.sort();
    choice.secret.dedup();
    let opened = factory.open(&context).await;
    let of_target = |error: Error| match error.server() {
        Some(server) => Error::config(format!("the target `{name}` can't run processes on {server}"))
            .about_key("host")
            .with_hint("make that server the stack's own `octoctl.host`, or give its services a stack of their own"),
        None => error.context(format!("target `{name}`")),
    };
    let operator = if name.is_empty() { opened? } else { opened.map_err(of_target)? };
    choice.destination = operator.destination().id;
    let names = [factory.name()].into_iter().chain(factory.aliases().iter().copied()).map(str::to_owned).collect();
    let layout = operator.layout().unwrap_or_else(|| Layout::under(&state_dir));
    let placement = Placement {
        names,
        layout,
        capabilities: operator.capabilities(),
        address: choice.address.clone(),
        has_fronts: operator.fronts().is_some(),
    };
    Ok(Target { operator, placement, state_dir })
}

/// Gives an operator's complaint about one of its keys the place of that key.
fn locate_key(error: Error, target: &str, loaded: Option<&Loaded>) -> Error {
    let key = error.key().map(str::to_owned);
    let section: &[&str] = if target.is_empty() { &["octoctl"] } else { &["octoctl", "targets", target] };
    let place = key.zip(loaded).and_then(|(key, loaded)| loaded.place(&[section, &[key.as_str()]].concat()));
    error.at(place)
}

fn read_record(dir: &Path) -> Result<Option<Record>> {
    let path = dir.join(RECORD);
    files::read(&path)?.map(|bytes| decode(&path.display().to_string(), &bytes)).transpose()
}

/// What this host recorded at the last change. A damaged record is none, since the files give a new one.
pub(crate) fn recorded(deployment: &Deployment) -> Option<Record> {
    read_record(deployment.dir()).ok().flatten().filter(|record| !record.is_down)
}

/// The folder from which this host last changed it, even if it is down by now.
pub(crate) fn started_from(deployment: &Deployment) -> Option<Origin> {
    if let Some(errand) = &deployment.site().surroundings.errand {
        return errand.started_from.clone();
    }
    let record = read_record(deployment.dir()).ok().flatten().filter(|record| !record.is_visitors)?;
    Some(record.origin())
}

/// The name of a deployment's folder in that of its operator.
fn folder_for(destination: &str) -> String {
    format!("at-{}", &text::sha256(destination)[..12])
}

/// Where a caller keeps its record of a project's processes on a server.
pub(super) fn server_dir(engine: &Engine, project: &str, server: &Address) -> PathBuf {
    let operator = engine.surroundings.state_dir.join("projects").join(project).join(FOR_PROCESSES);
    operator.join(folder_for(&server.to_string()))
}

/// As [`started_from`], for processes on a server.
pub(super) fn started_on_server(engine: &Engine, project: &str, server: &Address) -> Option<Origin> {
    let record = read_record(&server_dir(engine, project, server)).ok().flatten()?;
    Some(record.origin())
}

/// The project that this host has started on `server` from the folder that is `located`.
pub(super) fn project_on_server(engine: &Engine, located: &Located, server: &Address) -> Option<String> {
    let is_it = |(at, record): &(PathBuf, Record)| {
        *at == server_dir(engine, &record.project, server)
            && record.origin().dir == located.origin.dir
            && record.copy == located.copy
    };
    records(engine).into_iter().find(is_it).map(|(_, record)| record.project)
}

/// Records that the project's processes run on `server`, or are down. Opening that record leads there.
pub(super) fn remember_server(
    engine: &Engine,
    project: &str,
    server: &Address,
    own: Option<&Record>,
    is_down: bool,
) -> Result<()> {
    let dir = server_dir(engine, project, server);
    let Some(record) = own.cloned().filter(|_| !is_down).or(read_record(&dir)?) else { return Ok(()) };
    let top = Choice::new(FOR_PROCESSES.to_owned(), [("host".to_owned(), server.to_string().into())].into());
    let destination = format!("{FOR_PROCESSES} ({server})");
    let record = Record { destination, is_down, targets: [(String::new(), top)].into(), ..record };
    files::replace(&dir.join(RECORD), &encode(&record)?, true)
}

/// Whether it is a copy that was started from the caller's worktree, wherever git had that then.
pub(super) fn is_of_this_worktree(deployment: &Deployment) -> bool {
    let own = &deployment.0.record;
    let Some(top) = own.checkout.as_ref().and_then(CheckoutId::top) else { return false };
    let is_here = |record: &Record| files::real_path(&record.dir).starts_with(&top);
    is_here(own) && recorded(deployment).is_some_and(|earlier| earlier.checkout == own.checkout && !is_here(&earlier))
}

/// Its record, if it was started from the caller's stack in another worktree of the caller's repository.
pub(super) fn in_other_worktree(deployment: &Deployment) -> Option<Record> {
    let own = &deployment.0.record;
    let checkout = Checkout::around(&own.dir)?;
    let dir = files::real_path(&own.dir);
    let inside = dir.strip_prefix(&checkout.top).ok()?;
    let earlier = read_record(deployment.dir()).ok()??;
    let theirs = earlier.checkout.as_ref().filter(|it| **it != checkout.id)?;
    (checkout.id.has_repository_of(theirs) && earlier.dir.ends_with(inside)).then_some(earlier)
}

/// A target whose keys now lead elsewhere than where its units were started.
pub(crate) fn moved_target(deployment: &Deployment) -> Option<String> {
    let moved = |(name, old): &(String, Choice)| {
        deployment.0.record.targets.get(name).is_some_and(|new| new.destination != old.destination)
    };
    recorded(deployment)?.targets.into_iter().find(moved).map(|(name, _)| name)
}

/// Records how to open it again, with only the targets that `keep` accepts.
pub(crate) fn remember(deployment: &Deployment, keep: impl Fn(&str) -> bool) -> Result<()> {
    let mut record = Record { is_down: false, ..deployment.0.record.clone() };
    record.targets.retain(|name, _| name.is_empty() || keep(name));
    write_record(deployment, &record)
}

/// As [`Deployment::remember`], for work that may yet be refused: what led the last change here stays.
pub(crate) fn remember_attempt(deployment: &Deployment) -> Result<()> {
    let own = &deployment.0.record;
    let selection = recorded(deployment).map_or_else(|| own.selection.clone(), |last| last.selection);
    write_record(deployment, &Record { is_down: false, selection, ..own.clone() })
}

fn write_record(deployment: &Deployment, record: &Record) -> Result<()> {
    let path = deployment.dir().join(RECORD);
    let content = encode(record)?;
    if files::read(&path)?.is_some_and(|stored| stored == content) {
        Ok(())
    } else {
        files::replace(&path, &content, true)
    }
}

pub(crate) fn forget(deployment: &Deployment) -> Result<()> {
    recorded(deployment).map_or(Ok(()), |record| write_record(deployment, &Record { is_down: true, ..record }))
}

fn operator_keys(engine: &Engine) -> OperatorKeys {
    let owned = |words: &[&str]| words.iter().map(|word| (*word).to_owned()).collect::<Vec<_>>();
    let declared = engine
        .factories
        .iter()
        .filter_map(|factory| Some((owned(&[&[factory.name()], factory.aliases()].concat()), owned(factory.keys()?))));
    OperatorKeys { declared: declared.collect(), is_complete: engine.has_all_operators && engine.left_out.is_empty() }
}

/// The deployment opened anew, if a change has recorded other keys for its operators since.
pub(super) async fn reopened(deployment: &Deployment) -> Result<Option<Deployment>> {
    let keys = |record: &Record| serde_json::to_value(&record.targets).ok();
    let own = keys(&deployment.0.record);
    if recorded(deployment).is_none_or(|record| keys(&record) == own) {
        return Ok(None);
    }
    let reopened = deployment.engine().reopen(deployment.dir()).await?;
    Ok((keys(&reopened.0.record) != own).then_some(reopened))
}

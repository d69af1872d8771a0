//! From files, or from what was recorded, to a deployment with its operators.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::deployment::{Parts, Target};
use super::mask::Masker;
use super::origin::{Caller, Files};
use super::{Deployment, Engine, Listing, state};
use crate::config::{self, Inputs, Loaded, Located, Naming, Selection, Source};
use crate::event::Reporter;
use crate::model::{Chart, Map, is_default};
use crate::operator::{Context, Layout, OperatorFactory, Origin, Placement};
use crate::plugin::Install;
use crate::store::FileStore;
use crate::{Error, Result, deferred, files, text};

const RECORD: &str = "deployment";

/// What opens a deployment without its files. Operators' keys may be secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub project: String,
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
    pub targets: Map<Choice>,
}

/// An operator and its keys.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Choice {
    operator: String,
    executable: Option<PathBuf>,
    address: Option<String>,
    keys: Map<serde_json::Value>,
    /// Its [`Destination::id`](crate::operator::Destination::id).
    destination: String,
    /// The values of its secret keys.
    pub secret: Vec<String>,
}

impl Engine {
    /// The deployment that `source` means. If its files no longer load, the one last changed from them.
    pub async fn attach(&self, source: &Source) -> Result<Deployment> {
        let error = match self.load_files(source, &[], &Reporter::default()).await {
            // They would lead to the default operator, where nothing runs.
            Ok(loaded) if loaded.is_empty() => Error::config("the stack has no service"),
            Ok(loaded) => match self.deployment_of(&Arc::new(loaded), source).await {
                Ok(deployment) => return Ok(deployment),
                Err(error) => error,
            },
            Err(error) => error,
        };
        let Located { dir, origin, given_name, likely_name: guess, environment } =
            config::locate(source, &self.environment);
        let operator = source.operator.as_deref().map(|name| self.canonical(name));
        let mut records = self.records();
        records.retain(|(_, record)| {
            let top = record.targets.get("").map(|top| self.canonical(&top.operator));
            let named = given_name.as_ref().map_or_else(
                || record.dir == dir || record.named_dir.as_ref() == Some(&origin.dir),
                |project| *project == record.project,
            );
            named && (operator.is_none() || operator == top)
        });
        let describe = |(_, record): &(PathBuf, Record)| format!("{} on {}", record.project, record.destination);
        let candidates: Vec<String> = records.iter().filter(|(_, record)| !record.is_down).map(describe).collect();
        // One folder's files may lead to several deployments, and a guess among them could stop the wrong one.
        records.retain(|(_, record)| {
            let is_meant = |top: &Choice| record.selection.admits(source, &environment, &top.keys);
            guess.as_ref().is_none_or(|name| *name == record.project) && record.targets.get("").is_some_and(is_meant)
        });
        if records.iter().any(|(_, record)| !record.is_down) {
            records.retain(|(_, record)| !record.is_down);
        }
        match records.as_slice() {
            [] if candidates.is_empty() => Err(error),
            [] => Err(error.with_details(candidates).with_hint(
                "mend the files. What is recorded was started with another name, --env, --env-file, --set or \
                 variable; if you mean it, give its -p, and leave those out or unset them",
            )),
            [(dir, _)] => {
                let has_no_files = source.files.is_empty() && origin.files.is_empty();
                if given_name.is_some() && has_no_files {
                    return self.reopen(dir).await;
                }
                self.reporter
                    .warn(Error::config(format!("using the recorded deployment, as the files don't load: {error}")));
                // It was found by this folder, which is as good as a `name`.
                let naming = Naming { by_user: given_name.is_some(), by_files: given_name.is_none() };
                let files = Files::Broken { error, are_default: source.files.is_empty() };
                self.reopen_for(dir, Some(Caller { origin, naming, files })).await
            }
            several => Err(error.with_details(several.iter().map(describe)).with_hint(
                "mend the files, or choose a deployment with -p, --operator, --env or --set octoctl.KEY=VALUE",
            )),
        }
    }

    /// The deployment whose [`Deployment::dir`] this is.
    pub async fn reopen(&self, dir: &Path) -> Result<Deployment> {
        self.reopen_for(dir, None).await
    }

    async fn reopen_for(&self, dir: &Path, caller: Option<Caller>) -> Result<Deployment> {
        let record =
            read_record(dir)?.ok_or_else(|| Error::not_found(format!("{} holds no deployment", dir.display())))?;
        let deployment = self.open(record.clone(), None, caller).await?;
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

    /// The deployments that were changed from this host and not taken down, by project.
    pub fn deployments(&self) -> Vec<Listing> {
        let listing = |(state_dir, record): (PathBuf, Record)| Listing {
            project: record.project,
            destination: record.destination,
            dir: record.dir,
            state_dir,
        };
        self.records().into_iter().filter(|(_, record)| !record.is_down).map(listing).collect()
    }

    /// The URLs of the public keys that `source`'s includes name.
    pub async fn publisher_keys(&self, source: &Source) -> Result<Vec<String>> {
        config::publisher_keys(source, &self.inputs(&[], &self.reporter)).await
    }

    fn records(&self) -> Vec<(PathBuf, Record)> {
        let children = |dir: PathBuf| std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let dirs = children(self.state_dir.join("projects")).flat_map(children).flat_map(children);
        let mut records: Vec<_> = dirs.filter_map(|dir| Some((dir.clone(), read_record(&dir).ok()??))).collect();
        records.sort_by(|a, b| a.0.cmp(&b.0));
        records
    }

    fn inputs<'a>(&'a self, pins: &'a [Chart], reporter: &'a Reporter) -> Inputs<'a> {
        let (environment, plugins) = (&*self.environment, self.plugins.as_deref());
        Inputs { environment, plugins, reporter, cache_dir: self.cache_dir(), pins }
    }

    fn cache_dir(&self) -> PathBuf {
        self.state_dir.join("cache")
    }

    pub(super) async fn load_files(&self, source: &Source, pins: &[Chart], reporter: &Reporter) -> Result<Loaded> {
        config::load(source, &self.inputs(pins, reporter)).await
    }

    pub(super) async fn deployment_of(&self, loaded: &Arc<Loaded>, source: &Source) -> Result<Deployment> {
        let settings = &loaded.settings;
        let top = (String::new(), &settings.operator, &settings.engine.address, &settings.keys);
        let others = settings
            .targets
            .iter()
            .map(|(name, target)| (name.clone(), &target.operator, &target.address, &target.keys));
        let mut record = Record { project: loaded.name.clone(), dir: loaded.dir.clone(), ..Record::default() };
        record.selection = loaded.selection.clone();
        record.named_dir = Some(loaded.origin.dir.clone()).filter(|named| *named != loaded.dir);
        for (target, operator, address, keys) in [top].into_iter().chain(others) {
            let place = || {
                if target.is_empty() {
                    loaded.place(&["octoctl", "operator"])
                } else {
                    loaded.place(&["octoctl", "targets", &target])
                }
            };
            let executable = self.find_executable(operator, loaded, source).await.map_err(|error| error.at(place()))?;
            let mut choice = Choice {
                operator: operator.clone(),
                executable,
                address: address.clone(),
                keys: keys.clone(),
                ..Choice::default()
            };
            for value in choice.keys.values_mut() {
                deferred::map_json(value, &mut |text| {
                    let value = super::secrets::expand_local(text, loaded)?;
                    choice.secret.push(value.clone());
                    Ok(value)
                })?;
            }
            record.targets.insert(target, choice);
        }
        let deployment = self.open(record, Some(loaded), Some(Caller::of(loaded))).await?;
        let on_this_host =
            |target: &&Target| !target.placement.capabilities.images || target.placement.layout.is_host();
        match deployment.0.targets.values().find(on_this_host).filter(|_| source.confined) {
            Some(target) => Err(Error::config(format!(
                "a confined stack can't run on {}, whose services are programs of this host",
                target.placement.names[0]
            ))
            .with_hint("give each service an `image`, and choose an operator that runs images")),
            None => Ok(deployment),
        }
    }

    fn factory(&self, name: &str) -> Option<&Arc<dyn OperatorFactory>> {
        self.factories.iter().find(|factory| factory.name() == name || factory.aliases().contains(&name))
    }

    fn canonical<'a>(&'a self, name: &'a str) -> &'a str {
        self.factory(name).map_or(name, |factory| factory.name())
    }

    /// The executable that is the operator `name`, unless that is compiled in.
    async fn find_executable(&self, name: &str, loaded: &Loaded, source: &Source) -> Result<Option<PathBuf>> {
        if self.factory(name).is_some() {
            return Ok(None);
        }
        if let Some(program) = loaded.operators.get(name) {
            let request = Install {
                name: name.to_owned(),
                program: program.clone(),
                insecure: source.insecure,
                cached_only: false,
            };
            let installed = self.plugins("install an operator")?.install(&request, &self.reporter).await?;
            return Ok(installed.map(|installed| installed.path));
        }
        let on_path = self.environment.find_program(&format!("octo-operator-{name}"), Path::new("/"));
        on_path
            .filter(|_| !name.contains('/'))
            .map(Some)
            .ok_or_else(|| self.unknown_operator(name, loaded.operators.keys()))
    }

    fn unknown_operator<'a>(&self, name: &str, from_repos: impl Iterator<Item = &'a String>) -> Error {
        if let Some((_, hint)) = self.left_out.iter().find(|(left_out, _)| left_out == name) {
            return Error::config(format!("this program was built without the operator `{name}`")).with_hint(hint);
        }
        let folders = std::env::split_paths(self.environment.get("PATH").unwrap_or_default());
        let programs = folders.flat_map(|folder| std::fs::read_dir(folder).into_iter().flatten().flatten());
        let on_path =
            programs.filter_map(|file| Some(file.file_name().to_str()?.strip_prefix("octo-operator-")?.to_owned()));
        let compiled = self.factories.iter().map(|factory| factory.name().to_owned());
        let known: std::collections::BTreeSet<String> = compiled.chain(from_repos.cloned()).chain(on_path).collect();
        let known = Vec::from_iter(known).join(", ");
        Error::config(format!("there is no operator `{name}`")).with_hint(format!(
            "there are: {known}. Others come from `repos.operators`, or are `octo-operator-{name}` on PATH"
        ))
    }

    async fn open(&self, mut record: Record, loaded: Option<&Loaded>, caller: Option<Caller>) -> Result<Deployment> {
        let mut targets = Map::new();
        for (name, choice) in &mut record.targets {
            let opened = self.open_target(&record.project, &record.dir, name, choice).await;
            targets.insert(name.clone(), opened.map_err(|error| locate_key(error, name, loaded))?);
        }
        let top = targets.get("").ok_or_else(|| Error::state("the recorded deployment names no operator"))?;
        let destination = top.operator.destination();
        let dir = top.state_dir.join(format!("at-{}", &text::sha256(&destination.id)[..12]));
        record.destination = match destination.label.as_str() {
            "" => top.placement.names[0].clone(),
            label => format!("{} ({label})", top.placement.names[0]),
        };
        let store = top.operator.store().unwrap_or_else(|| Arc::new(FileStore(dir.clone())));
        // A target that has left the files may still hold units.
        for (name, mut choice) in
            read_record(&dir).ok().flatten().filter(|old| !old.is_down).unwrap_or_default().targets
        {
            if let std::collections::btree_map::Entry::Vacant(slot) = targets.entry(name.clone()) {
                slot.insert(self.open_target(&record.project, &record.dir, &name, &mut choice).await?);
                record.targets.insert(name, choice);
            }
        }
        let mut places = Map::new();
        for (name, target) in &targets {
            let place = format!("{} {}", target.placement.names[0], target.operator.destination().id);
            if let Some(other) = places.insert(place, name) {
                let other = if other.is_empty() {
                    "the top-level operator".to_owned()
                } else {
                    format!("the target `{other}`")
                };
                return Err(Error::config(format!("the target `{name}` is the same place as {other}"))
                    .at(loaded.and_then(|loaded| loaded.place(&["octoctl", "targets", name])))
                    .with_hint(
                        "use one of them for all those services; to rename a target, run `octoctl down` first",
                    ));
            }
        }
        let masker = Masker::default();
        for value in record.targets.values().flat_map(|choice| &choice.secret) {
            masker.hide(value.as_bytes());
            record.selection.ignore_credential(value);
        }
        let reporter = masker.reporter(self.reporter.clone());
        Ok(Deployment(Arc::new(Parts { engine: self.clone(), record, dir, targets, store, caller, masker, reporter })))
    }

    async fn open_target(&self, project: &str, dir: &Path, name: &str, choice: &mut Choice) -> Result<Target> {
        let factory = match (self.factory(&choice.operator), &choice.executable) {
            (Some(factory), _) => factory.clone(),
            (None, Some(path)) => {
                self.plugins("run an executable operator")?.executable_operator(&choice.operator, path.clone())
            }
            (None, None) => return Err(self.unknown_operator(&choice.operator, [].iter())),
        };
        let state_dir = self.state_dir.join("projects").join(project).join(text::dns_label(factory.name()));
        let mut context = Context::new(project, dir, &state_dir);
        (context.operator, context.keys) = (choice.operator.clone(), choice.keys.clone());
        (context.environment, context.cache_dir) = ((*self.environment).clone(), Some(self.cache_dir()));
        let secret = factory.secret_keys().iter().filter_map(|key| Some(choice.keys.get(*key)?.as_str()?.to_owned()));
        choice.secret.extend(secret);
        choice.secret.sort();
        choice.secret.dedup();
        let opened = factory.open(&context).await;
        let operator = if name.is_empty() {
            opened?
        } else {
            opened.map_err(|error| error.context(format!("target `{name}`")))?
        };
        choice.destination = operator.destination().id;
        let names = [factory.name()].into_iter().chain(factory.aliases().iter().copied()).map(str::to_owned).collect();
        let layout = operator.layout().unwrap_or_else(|| Layout::under(&state_dir));
        let placement =
            Placement { names, layout, capabilities: operator.capabilities(), address: choice.address.clone() };
        Ok(Target { operator, placement, state_dir })
    }
}

/// Gives an operator's complaint about `` `octoctl.KEY` `` the place of that key.
fn locate_key(error: Error, target: &str, loaded: Option<&Loaded>) -> Error {
    let key =
        error.message().split_once("`octoctl.").and_then(|(_, rest)| rest.split(['`', '.']).next()).map(str::to_owned);
    let section: &[&str] = if target.is_empty() { &["octoctl"] } else { &["octoctl", "targets", target] };
    let place = key.zip(loaded).and_then(|(key, loaded)| loaded.place(&[section, &[key.as_str()]].concat()));
    error.at(place)
}

fn read_record(dir: &Path) -> Result<Option<Record>> {
    let path = dir.join(RECORD);
    files::read(&path)?.map(|bytes| state::decode(&path.display().to_string(), &bytes)).transpose()
}

impl Deployment {
    /// What this host recorded at the last change. A damaged record is none, since the files give a new one.
    pub(super) fn recorded(&self) -> Option<Record> {
        read_record(self.dir()).ok().flatten().filter(|record| !record.is_down)
    }

    /// The folder from which this host last changed it, even if it is down by now.
    pub(super) fn started_from(&self) -> Option<Origin> {
        let record = read_record(self.dir()).ok().flatten()?;
        Some(Origin { dir: record.named_dir.unwrap_or(record.dir), ..Origin::default() })
    }

    /// A target whose keys now lead elsewhere than where its units were started.
    pub(super) fn moved_target(&self) -> Option<String> {
        let moved = |(name, old): &(String, Choice)| {
            self.0.record.targets.get(name).is_some_and(|new| new.destination != old.destination)
        };
        self.recorded()?.targets.into_iter().find(moved).map(|(name, _)| name)
    }

    /// Records how to open it again, with only the targets that `keep` accepts.
    pub(super) fn remember(&self, keep: impl Fn(&str) -> bool) -> Result<()> {
        let mut record = Record { is_down: false, ..self.0.record.clone() };
        record.targets.retain(|name, _| name.is_empty() || keep(name));
        self.write_record(&record)
    }

    /// As [`Deployment::remember`], for work that may yet be refused: what led the last change here stays.
    pub(super) fn remember_attempt(&self) -> Result<()> {
        let own = &self.0.record;
        let selection = self.recorded().map_or_else(|| own.selection.clone(), |last| last.selection);
        self.write_record(&Record { is_down: false, selection, ..own.clone() })
    }

    fn write_record(&self, record: &Record) -> Result<()> {
        let (path, content) = (self.dir().join(RECORD), state::encode(record)?);
        if files::read(&path)?.is_some_and(|stored| stored == content) {
            Ok(())
        } else {
            files::replace(&path, &content, true)
        }
    }

    pub(super) fn forget(&self) -> Result<()> {
        self.recorded().map_or(Ok(()), |record| self.write_record(&Record { is_down: true, ..record }))
    }
}

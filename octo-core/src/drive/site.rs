//! One deployment's operators, store and surroundings: all that effects need.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::errand::Errand;
use super::verdicts::Verdicts;
use crate::code::CodeStore;
use crate::event::{Event, Progress, Reporter};
use crate::model::{EventKind, Map, Span};
use crate::operator::target::{Target, anonymous_data, find_target};
use crate::operator::{Layout, Placement};
use crate::plan::snapshot::{Seen, Snapshot};
use crate::plugin::{Ability, Plugins, Prompter};
use crate::revision::Revision;
use crate::state::history::Author;
use crate::state::journal;
use crate::state::lock::Holder;
use crate::state::mask::Masker;
use crate::state::repository::Repository;
use crate::state::secrets::Secrets;
use crate::store::Lock;
use crate::{Environment, Error, ErrorKind, Result, Timestamp, locked};

/// How long one of several targets may keep the others waiting, and how long it is then not asked.
const PATIENCE: Duration = Duration::from_secs(10);
const SHUNNED: Duration = Duration::from_secs(30);
const MOST_UNTOLD: usize = 10_000;

/// What the program that embeds the engine has given it.
#[derive(Clone)]
pub(crate) struct Surroundings {
    pub environment: Arc<Environment>,
    pub state_dir: PathBuf,
    pub plugins: Option<Arc<dyn Plugins>>,
    pub prompter: Option<Arc<dyn Prompter>>,
    pub reporter: Reporter,
    /// This process is the agent at a backend, or beside it.
    pub is_stationed: bool,
    /// Set on a server, for a command that was given on another machine.
    pub errand: Option<Arc<Errand>>,
    /// Changes are only told.
    pub is_dry_run: bool,
    /// Bounds how many units and images are worked on at once.
    pub turns: Option<Arc<tokio::sync::Semaphore>>,
    /// How long any command waits for another's lock, unless its options say.
    pub lock_patience: Option<Duration>,
}

impl Surroundings {
    /// Waits until one more unit or image may be worked on.
    pub async fn turn(&self) -> Option<tokio::sync::OwnedSemaphorePermit> {
        self.turns.clone()?.acquire_owned().await.ok()
    }

    /// `value`, with the paths that a server's draft of the files will have once it is deployed.
    pub fn in_place<T: Clone + serde::Serialize + serde::de::DeserializeOwned>(&self, value: T) -> T {
        match self.errand.as_ref().and_then(|errand| errand.draft.as_ref()) {
            Some((draft, place)) => crate::revision::relocated(&value, draft, place),
            None => value,
        }
    }

    pub fn plugins(&self, ability: Ability) -> Result<&dyn Plugins> {
        ability.of(self.plugins.as_deref())
    }
}

pub(crate) struct Site {
    pub project: String,
    /// Where it runs, for a person.
    pub destination: String,
    /// Its private folder on this host.
    pub dir: PathBuf,
    /// The top-level operator under `""`, and each target under its name.
    pub targets: Arc<Map<Target>>,
    pub repository: Repository,
    pub surroundings: Surroundings,
    pub masker: Masker,
    /// The surroundings' reporter, masked.
    pub reporter: Reporter,
    /// When each target last kept silent.
    pub silent: Mutex<Map<Instant>>,
    pub verdicts: Verdicts,
    /// The events of commands that an agent at the backend has yet to be told.
    pub untold: Mutex<Vec<Event>>,
    /// The services whose processes get a terminal when they are started from here. That is no part of a revision, so
    /// other commands find nothing to change.
    pub terminals: Mutex<BTreeSet<String>>,
    /// Has a clone for as long as a change only builds or pulls images.
    pub fetching: Arc<()>,
}

impl Site {
    /// What a person calls the target `key`. The top-level one goes by its operator.
    pub fn target_label(&self, key: &str) -> String {
        match self.targets.get(key).filter(|_| key.is_empty()) {
            Some(top) => top.placement.names[0].clone(),
            None => format!("the target `{key}`"),
        }
    }

    pub fn target(&self, name: &str) -> Result<&Target> {
        find_target(&self.targets, name)
    }

    pub fn author(&self) -> Author {
        let given = self.surroundings.errand.as_ref().map(|errand| errand.author.clone());
        given.unwrap_or_else(|| Author::here(&self.surroundings.environment))
    }

    /// Takes the deployment's lock, and waits for it as long as was `asked`.
    pub async fn lock(&self, holder: &Holder, asked: Option<Duration>) -> Result<Box<dyn Lock>> {
        let asked = asked.or(self.surroundings.lock_patience);
        holder.lock(&*self.repository.store, &self.author(), &self.reporter, asked).await
    }

    pub fn placements(&self) -> Map<Placement> {
        self.targets.iter().map(|(name, target)| (name.clone(), target.placement.clone())).collect()
    }

    /// A private folder for whatever keeps its agent running. On this host it is the operator's own.
    pub fn agent_dir(&self) -> &Path {
        let own = self.targets.get("").filter(|top| top.operator.destination().id == "local");
        own.map_or(&self.dir, |top| &top.state_dir)
    }

    /// The folders of this host in which the engine keeps state and volumes. One may lie in the stack's.
    pub fn own_folders(&self) -> impl Iterator<Item = &Path> {
        let volumes = self.targets.values().filter_map(|target| match &target.placement.layout {
            Layout::Host { volumes, .. } => Some(volumes.as_path()),
            Layout::Network { .. } => None,
        });
        let state = self.surroundings.state_dir.as_path();
        volumes.filter(move |volumes| !volumes.starts_with(state)).chain([state])
    }

    pub fn code_store(&self) -> CodeStore {
        CodeStore::new(self.dir.join("code"))
    }

    /// Holds what `dev` has ever synced to each service.
    pub fn synced_dir(&self) -> PathBuf {
        self.dir.join("synced")
    }

    pub fn not_started(&self) -> Error {
        Error::no_revision(&self.project, &self.destination)
    }

    /// The revision that should run, for a command that can't do without.
    pub async fn started(&self) -> Result<Arc<Revision>> {
        self.repository.current().await?.1.ok_or_else(|| self.not_started())
    }

    /// One look at every target. Those that don't answer are in [`Snapshot::lost`].
    pub async fn look(&self) -> Snapshot {
        let looks: Vec<_> =
            self.targets.iter().map(|(name, target)| self.patiently(name, target.operator.observe())).collect();
        let mut snapshot = Snapshot::default();
        for (target, look) in self.targets.keys().zip(join_all(looks).await) {
            match look {
                Ok(units) => units.into_iter().for_each(|unit| snapshot.add(Seen::new(target, unit))),
                Err(error) if target.is_empty() => drop(snapshot.lost.insert(target.clone(), error)),
                Err(error) => {
                    let hint = format!("if it is gone for good, run `octoctl forget {target}`");
                    snapshot.lost.insert(target.clone(), error.context(format!("target `{target}`")).and_hint(hint));
                }
            }
        }
        snapshot
    }

    /// The result of a `look` at the target `name`, which may not keep the others waiting.
    pub async fn patiently<T>(&self, name: &str, look: impl Future<Output = Result<T>>) -> Result<T> {
        if name.is_empty() {
            return look.await;
        }
        let silent = || Error::unavailable(format!("no answer within {}", Span(PATIENCE)));
        if locked(&self.silent).get(name).is_some_and(|since| since.elapsed() < SHUNNED) {
            return Err(silent());
        }
        tokio::time::timeout(PATIENCE, look).await.unwrap_or_else(|_| {
            locked(&self.silent).insert(name.to_owned(), Instant::now());
            Err(silent())
        })
    }

    /// As [`Site::look`], for work that can do without some targets. It is an error if none answers.
    pub async fn partial_snapshot(&self) -> Result<Snapshot> {
        let snapshot = self.look().await;
        if snapshot.lost.len() == self.targets.len() {
            snapshot.require_all()?;
        }
        Ok(snapshot)
    }

    /// As [`Site::look`], for work that needs every target.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let snapshot = self.look().await;
        snapshot.require_all().map(|()| snapshot)
    }

    /// The keys of the named volumes that hold something, and a word for each service that has anonymous ones.
    pub async fn existing_data(&self) -> Result<BTreeSet<String>> {
        let mut existing = BTreeSet::new();
        for target in self.targets.values() {
            existing.extend(target.volume_keys().await?);
            let detached = target.operator.anonymous_volumes().await?.into_iter();
            existing.extend(detached.map(|volume| anonymous_data(&volume.service.unwrap_or_default())));
            if target.placement.capabilities.images {
                let units = target.operator.observe().await?.into_iter();
                let holders = units.filter(|unit| !unit.anonymous_volumes.is_empty());
                existing.extend(holders.map(|unit| anonymous_data(&unit.identity.service)));
            }
        }
        Ok(existing)
    }

    /// Refuses to go on while processes of the project run that none of its operators has a record of.
    /// The targets that are `lost` aren't asked, as nothing is started there.
    pub async fn refuse_strays(&self, lost: &Map<Error>) -> Result<()> {
        let mut errors = vec![];
        for (name, target) in self.targets.iter() {
            if lost.contains_key(name) {
                continue;
            }
            let siblings = self.targets.values().filter(|other| other.placement.names == target.placement.names);
            let ours: Vec<String> = siblings.map(|sibling| sibling.operator.destination().id).collect();
            let strays = target.operator.strays().await?.into_iter();
            let strays = strays.filter(|stray| stray.destination.as_ref().is_none_or(|id| !ours.contains(id)));
            errors.extend(strays.map(|stray| Error::failed(stray.description).with_hint(stray.hint)));
        }
        Error::all(errors)
    }

    pub fn runs_as_process(&self, service: &crate::model::Service) -> bool {
        self.target(service.target_name()).is_ok_and(|target| target.placement.layout.is_host())
    }

    pub async fn open_secrets(&self) -> Result<Secrets> {
        Secrets::open(&self.repository, &self.masker).await
    }

    pub async fn save_secrets(&self, secrets: &Secrets) -> Result<()> {
        secrets.save(&self.repository, self.existing_data()).await
    }

    /// Teaches the masker the stored secrets, and what `revision` computes from them, for a reader that builds no unit.
    ///
    /// If they can't be read, [`Masker::reason`] withholds what might hold them.
    pub async fn learn_secrets(&self, revision: &Revision) {
        let _ = self.try_learn_secrets(revision).await;
    }

    /// As [`Site::learn_secrets`], for a reader that can't withhold anything.
    pub async fn try_learn_secrets(&self, revision: &Revision) -> Result<()> {
        if revision.entries.values().any(|entry| !entry.secrets.is_empty()) {
            self.open_secrets().await?.teach_masker(revision);
        }
        Ok(())
    }

    /// The result of a public method's `work`, as its caller may see it.
    pub async fn masked<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        Box::pin(work).await.map_err(|error| self.masker.error(error))
    }

    /// Turns a failure of the stored state into a warning, for work that a full disk or damage must not prevent.
    pub fn despite_state<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::State => {
                self.reporter.warn(error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Names the deployment, before anything is touched.
    pub fn announce(&self, verb: &str) {
        self.reporter.send(Progress::Heading(format!("{verb} {} on {}", self.project, self.destination)));
    }

    /// Records an event and tells the reporter. Never fails.
    pub fn emit(&self, kind: EventKind, service: Option<&str>, revision: Option<u32>, message: String) {
        let event = self.event(kind, service, revision, message);
        // A full disk must not fail a change.
        let _ = journal::append(&self.dir, event.clone(), None);
        let mut untold = locked(&self.untold);
        // Most deployments have no such agent, and nothing else would ever empty this.
        if untold.len() == MOST_UNTOLD {
            untold.drain(..MOST_UNTOLD / 2);
        }
        untold.push(event.clone());
        drop(untold);
        self.reporter.send(Progress::Event(event));
    }

    pub fn event(&self, kind: EventKind, service: Option<&str>, revision: Option<u32>, message: String) -> Event {
        let message = self.masker.text(&message);
        Event {
            time: Timestamp::now(),
            project: self.project.clone(),
            kind,
            service: service.map(str::to_owned),
            revision,
            message,
        }
    }
}

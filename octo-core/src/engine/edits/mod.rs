//! The edits that `dev` and `reconcile --watch` apply: which files they follow, and when an edit is complete.

mod echoes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use self::echoes::{Echoes, SETTLE, Verdict};
use super::{Deployment, Project};
use crate::code::{self, Selector};
use crate::git::{self, Checkout};
use crate::model::Service;
use crate::revision::binds::{self, Usage};
use crate::watcher::{Filter, Root, Watcher};
use crate::{Error, Result, files};

/// Files that don't load may name one that isn't watched yet, so they are tried again unchanged.
const RETRY: Duration = Duration::from_secs(5);

/// What an edit is to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    /// What the stack is loaded from.
    Stack,
    /// The inputs, program or bound files of this service.
    Service(String),
    /// The files of a service's rule in `develop.watch`, by its number.
    Rule(String, usize),
    /// The same, for one that copies them. They are told at once, since they have no echo.
    Synced(String, usize),
    /// The Dockerfile of this service.
    Dockerfile(String),
}

pub(super) struct Edits {
    deployment: Deployment,
    watcher: Watcher<Subject>,
    /// What the watcher has told, and is yet to be judged.
    unjudged: Vec<(Subject, PathBuf)>,
    /// When each is due.
    waiting: BTreeMap<(Subject, PathBuf), Instant>,
    echoes: BTreeMap<Subject, Echoes>,
    /// Those of whose output the user has been told.
    noisy: BTreeSet<Subject>,
    /// Set while the stack doesn't load.
    retry_at: Option<Instant>,
}

impl Edits {
    pub fn new(deployment: &Deployment, roots: Vec<Root<Subject>>) -> Result<Self> {
        let mut watcher = Watcher::new(deployment.site().reporter.clone())?;
        watcher.set(roots);
        Ok(Self {
            deployment: deployment.clone(),
            watcher,
            unjudged: vec![],
            waiting: BTreeMap::new(),
            echoes: BTreeMap::new(),
            noisy: BTreeSet::new(),
            retry_at: None,
        })
    }

    pub fn follow(&mut self, roots: Vec<Root<Subject>>) {
        self.watcher.set(roots);
    }

    /// The next edits. Call [`Edits::applied`] when they have been. Safe to cancel.
    pub async fn next(&mut self) -> Vec<(Subject, PathBuf)> {
        loop {
            let synced = Vec::from_iter(self.unjudged.extract_if(.., |(it, _)| matches!(it, Subject::Synced(..))));
            if !synced.is_empty() {
                return synced;
            }
            while let Some((subject, path)) = self.unjudged.last().cloned() {
                self.judge(subject, path).await;
                self.unjudged.pop();
            }
            self.unjudged = match self.waiting.values().copied().chain(self.retry_at).min() {
                None => self.watcher.next().await,
                Some(due) => match timeout_at(due, self.watcher.next()).await {
                    Ok(edits) => edits,
                    Err(_) => return self.take_due(),
                },
            };
        }
    }

    async fn judge(&mut self, subject: Subject, path: PathBuf) {
        let echoes = self.echoes.entry(subject.clone()).or_default();
        let is_tracked = echoes.is_suspicious() && git::tracks(self.deployment.engine().environment(), &path).await;
        let now = Instant::now();
        let is_building = Arc::strong_count(&self.deployment.site().fetching) > 1;
        match echoes.judge(&path, now, is_building, is_tracked) {
            Verdict::Edit(wait) => drop(self.waiting.insert((subject, path), now + wait)),
            Verdict::Output if self.noisy.insert(subject) => {
                let message = format!(
                    "{} changes whenever an edit is applied, so it is taken for a service's output",
                    path.display()
                );
                let hint = "such files set nothing off. Leave them out with .gitignore, a `!` pattern in `inputs`, or `ignore`";
                self.deployment.site().reporter.warn(Error::failed(message).with_hint(hint));
            }
            Verdict::Output => {}
        }
    }

    /// Those that are due, with those that came just after them.
    fn take_due(&mut self) -> Vec<(Subject, PathBuf)> {
        let now = Instant::now();
        let due = self.waiting.extract_if(.., |_, due| *due <= now + SETTLE);
        let mut due = Vec::from_iter(due.map(|(edit, _)| edit));
        for group in due.chunk_by(|(one, _), (other, _)| one == other) {
            self.echoes.entry(group[0].0.clone()).or_default().begin(group.iter().map(|(_, path)| path));
        }
        due.extend(self.retry_at.take_if(|at| *at <= now).map(|_| (Subject::Stack, PathBuf::new())));
        due
    }

    pub fn applied(&mut self) {
        self.echoes.values_mut().for_each(|echoes| echoes.end(Instant::now()));
    }

    /// The project that `first` was loaded from, as its files are now.
    pub async fn reload(&mut self, first: &Project) -> Result<Project> {
        self.retry_at = Some(Instant::now() + RETRY);
        let project = self.deployment.engine().load(&first.source).await?;
        let now = project.deployment();
        if now.dir() != self.deployment.dir() {
            let message = format!("the files now mean another deployment, {} on {}", now.project(), now.destination());
            return Err(Error::config(message).with_hint("run this command anew to go there"));
        }
        self.retry_at = None;
        Ok(project)
    }
}

/// What the stack is loaded from, with the files of its secrets and configs, and git's rules for its `inputs`.
pub(super) fn stack_roots(project: &Project) -> Vec<Root<Subject>> {
    let stack = project.stack();
    let configs = stack.configs.values().filter_map(|config| config.file.as_ref());
    let secrets = stack.secrets.values().filter_map(|secret| secret.file.as_ref());
    let named = project.loaded.files.iter().chain(configs).chain(secrets).map(|path| stack.dir.join(path));
    let tops = Checkout::around(&stack.dir).into_iter().flat_map(|checkout| [checkout.top, stack.dir.clone()]);
    // A Python environment is often a folder named `.env`.
    let is_environment = |path: &PathBuf| path.is_dir() && project.loaded.files.contains(path);
    let paths = named.chain(tops.map(|folder| folder.join(".gitignore"))).filter(|path| !is_environment(path));
    let filter: Filter = Arc::new(|inside, _| !code::is_editors(inside));
    BTreeSet::from_iter(paths)
        .into_iter()
        .map(|path| Root { tag: Subject::Stack, path, filter: filter.clone() })
        .collect()
}

/// A service's `inputs`, its program and scripts, and those of its bound files that `is_followed` accepts.
pub(super) fn service_roots(
    project: &Project,
    (name, service): (&String, &Service),
    inputs: &[PathBuf],
    is_followed: impl Fn(&Path) -> bool,
) -> Vec<Root<Subject>> {
    let stack = project.stack();
    let target = project.deployment.site().target(service.target_name());
    let is_process = target.is_ok_and(|target| !target.placement.capabilities.images);
    let argv = if is_process { service.argv() } else { vec![] };
    let dir = stack.dir.join(service.working_dir.clone().unwrap_or_default());
    let program = argv.first().filter(|word| word.contains('/')).map(|word| dir.join(word));
    let scripts = code::scripts_in(&argv, &dir).into_iter().filter(|it| it.path.exists() && !it.is_ignored_output());
    let scripts = scripts.map(|it| it.path);
    let program = program.into_iter().chain(scripts);
    let bound = binds::in_project(stack, service).filter(|(path, usage)| *usage == Usage::Read && is_followed(path));
    let whole = bound.map(|(path, _)| path.to_owned()).chain(program).map(|path| (path, code::Selection::default()));
    let root = |(path, selection): (PathBuf, code::Selection)| {
        let selector = Selector::new(&path, &selection);
        let is_source = sources_in(project, &path);
        let filter =
            move |inside: &Path, is_folder| is_source(inside, is_folder) && selector.may_hold(inside, is_folder);
        Root { tag: Subject::Service(name.clone()), path, filter: Arc::new(filter) }
    };
    code::inputs(inputs).into_iter().map(|input| (input.path, input.selection)).chain(whole).map(root).collect()
}

/// Leaves out of `root` what no person edits: git's folder, editors' own files, caches, databases, logs and our state.
pub(super) fn sources_in(project: &Project, root: &Path) -> Filter {
    let root = files::real_path(root);
    let own = project.deployment.site().own_folders().map(files::real_path);
    let own = Vec::from_iter(own.filter_map(|folder| Some(folder.strip_prefix(&root).ok()?.to_owned())));
    Arc::new(move |inside, is_folder| {
        let is_by_product =
            if is_folder { code::is_cache(inside) } else { code::is_data(inside) || code::is_editors(inside) };
        !is_by_product && !inside.ends_with(".git") && own.iter().all(|folder| folder != inside)
    })
}

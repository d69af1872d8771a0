//! The leader's work: one set of watches for all stacks, and a task for each Stack and StackAction.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use octo_core::event::Reporter;
use octo_core::{Error, Timestamp};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::follow::{Change, follow};
use super::news::News;
use super::resources::{ACTIONS, Collection, Meta, Resources, STACKS};
use super::tenant::Home;
use super::{Controller, LONGEST_RETRY, action, worker};
use crate::api::{Api, Kind};
use crate::names::STACK;

/// How many stacks may begin a change at once, and how many may be looked at. Each makes a dozen requests at a time.
const CHANGES: usize = 8;
const LOOKS: usize = 4;

/// What all tasks of a term use.
pub(super) struct Shared {
    pub controller: Controller,
    pub resources: Resources,
    pub client: kube::Client,
    pub state_dir: PathBuf,
    pub reporter: Reporter,
    pub news: News,
    pub changes: Semaphore,
    pub looks: Semaphore,
}

#[derive(Clone, Copy)]
enum Subject {
    Stack,
    Action,
    /// An object that a stack consists of.
    Part,
}

/// Returns only when the credentials fail or expire. The next term makes new ones.
pub(super) async fn lead(controller: Controller, api: Api, state_dir: PathBuf, reporter: Reporter) {
    let client = match api.client().await {
        Ok(client) => client,
        Err(refusal) => return reporter.warn(refusal.error),
    };
    let validity = client.valid_until().map(|end| end.duration_since(Timestamp::now()).try_into().unwrap_or_default());
    let (news, outbox) = News::new(&reporter);
    let (changes, looks) = (Semaphore::new(CHANGES), Semaphore::new(LOOKS));
    let shared = Shared { controller, resources: Resources(api), client, state_dir, reporter, news, changes, looks };
    let shared = Arc::new(shared);

    let (mut background, (sender, mut changes)) = (JoinSet::new(), mpsc::unbounded_channel());
    background.spawn(outbox.deliver(shared.clone()));
    for (subject, collection) in collections(&shared.controller) {
        let sender = sender.clone();
        background.spawn(follow(shared.clone(), collection, move |change| drop(sender.send((subject, change)))));
    }
    let mut dispatcher = Dispatcher { shared, stacks: BTreeMap::new(), actions: BTreeMap::new() };
    let dispatch = async {
        while let Some((subject, change)) = changes.recv().await {
            dispatcher.take(subject, change);
        }
    };
    tokio::select! {
        () = dispatch => {}
        _ = background.join_next() => {}
        () = sleep(validity.unwrap_or_default()), if validity.is_some() => {}
    }
}

fn collections(controller: &Controller) -> Vec<(Subject, Collection)> {
    let named: BTreeSet<_> = controller.watched.iter().map(|namespace| Some(namespace.as_str())).collect();
    let mut collections = vec![];
    for namespace in if named.is_empty() { BTreeSet::from([None]) } else { named } {
        for (subject, custom) in [(Subject::Stack, STACKS), (Subject::Action, ACTIONS)] {
            collections.push((subject, Collection::custom(custom, namespace, &controller.selector)));
        }
        let parts = Kind::WORKLOADS.into_iter().chain(Kind::PARTS).chain([Kind::Pod]);
        collections.extend(parts.map(|kind| (Subject::Part, Collection::built_in(kind, namespace, STACK))));
    }
    collections
}

/// A namespace, and a name in it.
type Key = (String, String);

fn key(meta: &Meta) -> Key {
    (meta.namespace.clone(), meta.name.clone())
}

struct Served {
    /// As it was when the task began.
    meta: Meta,
    home: Arc<Home>,
    task: AbortOnDropHandle<()>,
}

struct Dispatcher {
    shared: Arc<Shared>,
    stacks: BTreeMap<Key, Served>,
    /// With each resource's uid.
    actions: BTreeMap<Key, (String, AbortOnDropHandle<()>)>,
}

impl Dispatcher {
    fn take(&mut self, subject: Subject, change: Change) {
        match (subject, change) {
            (Subject::Stack, Change::Written(meta)) => self.serve_stack(meta),
            (Subject::Stack, Change::Deleted(meta)) => drop(self.stacks.remove(&key(&meta))),
            (Subject::Stack, Change::Listed(namespace, all)) => {
                keep_listed(&mut self.stacks, namespace.as_deref(), &all);
                all.into_iter().for_each(|meta| self.serve_stack(meta));
            }
            (Subject::Action, Change::Written(meta)) => self.serve_action(meta),
            (Subject::Action, Change::Deleted(meta)) => drop(self.actions.remove(&key(&meta))),
            (Subject::Action, Change::Listed(namespace, all)) => {
                keep_listed(&mut self.actions, namespace.as_deref(), &all);
                all.into_iter().for_each(|meta| self.serve_action(meta));
            }
            (Subject::Part, Change::Written(meta) | Change::Deleted(meta)) => {
                if let Some(served) = meta.labels.stack.and_then(|name| self.stacks.get(&(meta.namespace, name))) {
                    served.home.wake.notify_one();
                }
            }
            (Subject::Part, Change::Listed(namespace, _)) => {
                let covered = |served: &&Served| namespace.as_ref().is_none_or(|own| *own == served.meta.namespace);
                self.stacks.values().filter(covered).for_each(|served| served.home.wake.notify_one());
            }
        }
    }

    /// Gives the Stack a new task if something else is now wanted of it. The engine may be dropped at any point, so
    /// an edit or a deletion doesn't wait for a change that is stuck.
    fn serve_stack(&mut self, meta: Meta) {
        let wish = |meta: &Meta| (meta.uid.clone(), meta.generation, meta.is_deleted(), meta.annotations.retry.clone());
        if self.stacks.get(&key(&meta)).is_some_and(|served| wish(&served.meta) == wish(&meta)) {
            return;
        }
        let old = self.stacks.remove(&key(&meta));
        let home = old.as_ref().filter(|old| old.meta.uid == meta.uid).map(|old| old.home.clone());
        let home = home.unwrap_or_else(|| Arc::new(Home::new(&self.shared, &meta)));
        let (shared, own_meta, own_home) = (self.shared.clone(), meta.clone(), home.clone());
        let task = tokio::spawn(async move {
            if let Some(old) = old {
                // Until it has ended, it holds the lock.
                old.task.abort();
                let _ = old.task.await;
            }
            persist(&shared, &own_meta, || worker::serve(&shared, &own_meta, &own_home)).await;
        });
        let task = AbortOnDropHandle::new(task);
        self.stacks.insert(key(&meta), Served { meta, home, task });
    }

    fn serve_action(&mut self, meta: Meta) {
        if self.actions.get(&key(&meta)).is_none_or(|(uid, _)| *uid != meta.uid) {
            let (shared, key, uid) = (self.shared.clone(), key(&meta), meta.uid.clone());
            let task = tokio::spawn(async move { persist(&shared, &meta, || action::serve(&shared, &meta)).await });
            let task = AbortOnDropHandle::new(task);
            self.actions.insert(key, (uid, task));
        }
    }
}

/// Drops the tasks of the resources that a listing of `namespace` lacks.
fn keep_listed<T>(tasks: &mut BTreeMap<Key, T>, namespace: Option<&str>, listed: &[Meta]) {
    let listed: BTreeSet<Key> = listed.iter().map(key).collect();
    tasks.retain(|key, _| listed.contains(key) || namespace.is_some_and(|own| own != key.0));
}

/// Does one resource's work until it succeeds. Not even a panic in it concerns another.
async fn persist<F>(shared: &Shared, meta: &Meta, work: impl Fn() -> F)
where
    F: Future<Output = octo_core::Result<()>>,
{
    let mut backoff = super::backoff(1, LONGEST_RETRY);
    loop {
        let error = match AssertUnwindSafe(work()).catch_unwind().await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error,
            Err(_) => Error::failed("its task panicked"),
        };
        shared.reporter.warn(error.context(format!("{}/{}", meta.namespace, meta.name)));
        backoff.wait().await;
    }
}

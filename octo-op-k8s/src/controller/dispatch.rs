//! The leader's work: one set of watches for all stacks, and a task for each Stack and StackAction.
//!
//! kube-runtime's `Controller` lets a pass run to its end, and an edit must not wait for an update that is stuck.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use kube::Client;
use kube::api::{ApiResource, ObjectMeta};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use octo_core::event::Reporter;
use octo_core::{Error, Timestamp};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::definitions::{Stack, StackAction};
use super::news::News;
use super::resources::{Meta, Resources};
use super::sparse::Sparse;
use super::tenant::Home;
use super::{Controller, LONGEST_RETRY, action, worker};
use crate::api::{Api, Kind, Marks};
use crate::locked;
use crate::names::{PART_OF, STACK, STORE};

/// How many stacks may begin a change at once, and how many may be looked at. Each makes a dozen requests at a time.
const CHANGES: usize = 8;
const LOOKS: usize = 4;

/// What all tasks of a term use.
pub(super) struct Shared {
    pub controller: Controller,
    pub resources: Resources,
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
    Part(Kind),
    /// A Secret of no stack, which any of its namespace may read.
    Source,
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
    let shared = Shared { controller, resources: Resources(api), state_dir, reporter, news, changes, looks };
    let shared = Arc::new(shared);

    let mut changes = stream::select_all(watches(&shared, &client));
    let mut dispatcher = Dispatcher { shared: shared.clone(), stacks: BTreeMap::new(), actions: BTreeMap::new() };
    let dispatch = async {
        while let Some((subject, change)) = changes.next().await {
            dispatcher.take(subject, change);
        }
    };
    tokio::select! {
        () = dispatch => {}
        () = outbox.deliver(&shared) => {}
        () = sleep(validity.unwrap_or_default()), if validity.is_some() => {}
    }
}

enum Change {
    /// A listing has ended, in this namespace or in all. For Stacks and StackActions it has all that exist.
    Listed(Option<String>, Vec<ObjectMeta>),
    Written(ObjectMeta),
    Deleted(ObjectMeta),
    /// Changes are missed for now.
    Failed,
}

fn watches(shared: &Shared, client: &Client) -> Vec<BoxStream<'static, (Subject, Change)>> {
    let controller = &shared.controller;
    let parts = format!("{STACK},!{STORE}");
    let others = format!("!{STACK}");
    let mut watched = vec![
        (Subject::Stack, ApiResource::erase::<Stack>(&()), &controller.selector),
        (Subject::Action, ApiResource::erase::<StackAction>(&()), &controller.selector),
        (Subject::Source, Kind::Secret.resource(), &others),
    ];
    watched.extend(crate::watch::kinds().into_iter().map(|kind| (Subject::Part(kind), kind.resource(), &parts)));
    let named: BTreeSet<_> = controller.watched.iter().cloned().map(Some).collect();
    let mut streams = vec![];
    for namespace in if named.is_empty() { BTreeSet::from([None]) } else { named } {
        for &(subject, ref resource, selector) in &watched {
            let changes =
                follow(client.clone(), subject, resource, namespace.clone(), selector, shared.reporter.clone());
            streams.push(changes.map(move |change| (subject, change)).boxed());
        }
    }
    streams
}

/// The changes of a collection's metadata. A failure is reported once, and the watcher tries again.
fn follow(
    client: Client,
    subject: Subject,
    resource: &ApiResource,
    namespace: Option<String>,
    selector: &str,
    reporter: Reporter,
) -> BoxStream<'static, Change> {
    let objects = Sparse::<true>::api(client, resource, namespace.as_deref());
    let path = objects.resource_url().to_owned();
    let mut listed = vec![];
    let mut has_failed = false;
    let change = move |event: watcher::Result<Event<Sparse<true>>>| {
        let was_failing = std::mem::replace(&mut has_failed, event.is_err());
        let failure = event.is_err().then_some(Change::Failed);
        match event {
            Ok(Event::Apply(object)) => return Some(Change::Written(object.metadata)),
            Ok(Event::Delete(object)) => return Some(Change::Deleted(object.metadata)),
            Ok(Event::InitDone) => return Some(Change::Listed(namespace.clone(), std::mem::take(&mut listed))),
            Ok(Event::InitApply(_)) if matches!(subject, Subject::Part(_) | Subject::Source) => {}
            Ok(Event::InitApply(object)) => listed.push(object.metadata),
            Ok(Event::Init) => {
                listed.clear();
                has_failed = was_failing;
            }
            // The server no longer has the changes since the last listing.
            Err(watcher::Error::WatchError(_)) => {}
            Err(_) if was_failing => {}
            Err(cause) => reporter.warn(Error::unavailable(cause).context(format!("can't watch {path}"))),
        }
        failure
    };
    let events = watcher::watcher(objects, watcher::Config::default().labels(selector)).default_backoff();
    events.map(change).filter_map(std::future::ready).boxed()
}

/// A namespace, and a name in it.
type Key = (String, String);

fn key(meta: &ObjectMeta) -> Key {
    (meta.home().to_owned(), meta.name().to_owned())
}

struct Served {
    /// As it was when the task began.
    meta: ObjectMeta,
    home: Arc<Home>,
    task: AbortOnDropHandle<()>,
}

struct Dispatcher {
    shared: Arc<Shared>,
    stacks: BTreeMap<Key, Served>,
    /// With each resource's uid.
    actions: BTreeMap<Key, (Option<String>, AbortOnDropHandle<()>)>,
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
            (Subject::Part(kind), Change::Written(meta) | Change::Deleted(meta)) => {
                if let Some(served) = self.stacks.get(&(meta.home().to_owned(), meta.label(PART_OF).to_owned())) {
                    served.home.tell(kind);
                }
            }
            (Subject::Part(_), Change::Failed) => self.stacks.values().for_each(|served| served.home.doubt()),
            (Subject::Stack | Subject::Action | Subject::Source, Change::Failed) => {}
            (Subject::Part(kind), Change::Listed(namespace, _)) => self.tell_all(namespace.as_deref(), kind),
            (Subject::Source, Change::Listed(namespace, _)) => self.tell_all(namespace.as_deref(), Kind::Secret),
            (Subject::Source, Change::Written(meta) | Change::Deleted(meta)) => {
                let neighbours = self.stacks.values().filter(|served| served.meta.home() == meta.home());
                let readers = neighbours.filter(|served| locked(&served.home.sources).contains(meta.name()));
                readers.for_each(|served| served.home.tell(Kind::Secret));
            }
        }
    }

    /// Wakes the Stacks of `namespace`, or all.
    fn tell_all(&self, namespace: Option<&str>, kind: Kind) {
        let covered = |served: &&Served| namespace.is_none_or(|own| own == served.meta.home());
        self.stacks.values().filter(covered).for_each(|served| served.home.tell(kind));
    }

    /// Gives the Stack a new task if something else is now wanted of it. The engine may be dropped at any point, so
    /// an edit or a deletion doesn't wait for a change that is stuck.
    fn serve_stack(&mut self, meta: ObjectMeta) {
        let wish =
            |meta: &ObjectMeta| (meta.uid.clone(), meta.generation, meta.is_deleted(), meta.retry().map(str::to_owned));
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

    fn serve_action(&mut self, meta: ObjectMeta) {
        if self.actions.get(&key(&meta)).is_none_or(|(uid, _)| *uid != meta.uid) {
            let (shared, key, uid) = (self.shared.clone(), key(&meta), meta.uid.clone());
            let task = tokio::spawn(async move { persist(&shared, &meta, || action::serve(&shared, &meta)).await });
            let task = AbortOnDropHandle::new(task);
            self.actions.insert(key, (uid, task));
        }
    }
}

/// Drops the tasks of the resources that a listing of `namespace` lacks.
fn keep_listed<T>(tasks: &mut BTreeMap<Key, T>, namespace: Option<&str>, listed: &[ObjectMeta]) {
    let listed: BTreeSet<Key> = listed.iter().map(key).collect();
    tasks.retain(|key, _| listed.contains(key) || namespace.is_some_and(|own| own != key.0));
}

/// Does one resource's work until it succeeds. Not even a panic in it concerns another.
async fn persist<F>(shared: &Shared, meta: &ObjectMeta, work: impl Fn() -> F)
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
        shared.reporter.warn(error.context(meta.path()));
        backoff.wait().await;
    }
}

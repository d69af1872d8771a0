//! The controller: keeps every `Stack` resource of a cluster running, and carries out `StackAction`s.
//!
//! The leader watches those resources and the objects that stacks consist of. Each change wakes the task of one
//! Stack, which has the engine make one pass. All state is in the cluster, so any replica can take over.

mod action;
mod definitions;
mod dispatch;
mod manifests;
mod news;
mod policy;
mod removal;
mod resources;
mod sources;
mod sparse;
mod spec;
mod status;
mod tenant;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use octo_core::engine::Cancel;
use octo_core::event::Reporter;
use octo_core::operator::Context;
use octo_core::store::{Lock, Store};
use octo_core::text::{dns_label, random_id};
use octo_core::{Backoff, Environment, Error, ErrorKind, Result};
use tokio::time::sleep;

pub(crate) use policy::Policy;

use self::definitions::Stack;
use self::sparse::Sparse;
use crate::api::{Api, FOREIGN};
use crate::connect::Access;
use crate::names::Scope;
use crate::settings::Settings;
use crate::store::NamespaceStore;

const LONGEST_RETRY: Duration = Duration::from_secs(300);

const CAMPAIGN_PAUSE: Duration = Duration::from_secs(1);
/// Loading recurses as deep as a stack's author nests, and an overflow would end every stack's task.
const THREAD_STACK: usize = 16 << 20;
const THREADS: usize = 4;

/// One installation of the controller.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Controller {
    /// Its own namespace, which holds its pods and the leader's Lease. It runs no Stack there.
    pub namespace: String,
    /// The namespaces whose Stacks it runs. Empty means all.
    pub watched: Vec<String>,
    /// A label selector that Stacks and StackActions must match. Empty matches all.
    pub selector: String,
    /// The service accounts that Stacks may use, each as `NAMESPACE/NAME`.
    pub service_accounts: Vec<String>,
}

impl Controller {
    /// A controller in `namespace` for all other namespaces.
    pub fn new(namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), watched: vec![], selector: String::new(), service_accounts: vec![] }
    }

    /// What installs it, in the order of applying: the definitions, its namespace, RBAC, and a Deployment of `image`.
    pub fn manifests(&self, image: &str) -> Result<Vec<serde_json::Value>> {
        self.validate()?;
        Ok([definitions::all(), manifests::installation(self, image)].concat())
    }

    /// Runs until it is cancelled, working only while it is the leader. Stacks go on running afterwards.
    ///
    /// The cluster is found through `environment`, of which Stacks see nothing. Trouble goes to `reporter`; it is
    /// an error only if, at the start, the cluster can't be reached or doesn't know Stacks.
    pub async fn run(&self, environment: &Environment, reporter: &Reporter, cancel: &Cancel) -> Result<()> {
        self.validate()?;
        let nowhere = || Error::usage("there is no place for state").with_hint("set OCTO_STATE_DIR or HOME");
        let state_dir = environment.state_dir().ok_or_else(nowhere)?.join("controller");
        let scope = Scope::new("controller", &Settings::default(), Some(&self.namespace))?;
        let store = NamespaceStore { api: Arc::new(self.connect(environment)), scope: Arc::new(scope) };
        self.check_cluster(environment).await?;
        let name = environment.non_empty("HOSTNAME").unwrap_or("a controller");
        loop {
            let lease = tokio::select! {
                lease = campaign(&store, name, reporter) => lease,
                () = cancel.cancelled() => return Ok(()),
            };
            reporter.note("leading");
            let term = Term::begin(self, self.connect(environment), state_dir.join(random_id()), reporter)?;
            let goes_on = tokio::select! {
                () = lease.lost() => true,
                () = term.ended.cancelled() => true,
                () = cancel.cancelled() => false,
            };
            term.end().await;
            lease.release().await;
            reporter.note("no longer leading");
            if !goes_on {
                return Ok(());
            }
            sleep(CAMPAIGN_PAUSE).await;
        }
    }

    fn validate(&self) -> Result<()> {
        if let Some(name) = self.watched.iter().chain([&self.namespace]).find(|name| dns_label(name) != **name) {
            return Err(Error::usage(format!("`{name}` can't be a namespace"))
                .with_hint("use lower-case letters, digits and `-`"));
        }
        if self.watched.contains(&self.namespace) {
            return Err(Error::usage(format!("the controller can't watch its own namespace, {}", self.namespace))
                .with_hint("give it a namespace in which nobody else runs anything"));
        }
        let is_whole = |(namespace, name): (&str, &str)| dns_label(namespace) == namespace && !name.is_empty();
        match self.service_accounts.iter().find(|account| !account.split_once('/').is_some_and(is_whole)) {
            Some(account) => {
                Err(Error::usage(format!("`{account}` names no service account")).with_hint("write NAMESPACE/NAME"))
            }
            None => Ok(()),
        }
    }

    fn connect(&self, environment: &Environment) -> Api {
        let mut context = Context::default();
        context.environment = environment.clone();
        Api::new(Arc::new(Access::find(&Settings::default(), &context)), &self.namespace)
    }

    async fn check_cluster(&self, environment: &Environment) -> Result<()> {
        let namespace = self.watched.first().map(String::as_str);
        let one = &kube::api::ListParams::default().labels(&self.selector).limit(1);
        let stacks = &kube::api::ApiResource::erase::<Stack>(&());
        let list = |client| async move { Sparse::<true>::api(client, stacks, namespace).list(one).await };
        match self.connect(environment).call_once(list).await {
            Err(refusal) if [404, FOREIGN].contains(&refusal.code) => {
                Err(Error::not_found("the cluster doesn't know Stack resources")
                    .with_hint("apply what `octoctl controller manifests` prints"))
            }
            // One namespace that has gone must not keep the others waiting.
            Err(refusal) if refusal.code != 403 => Err(refusal.error),
            _ => Ok(()),
        }
    }
}

async fn campaign(store: &NamespaceStore, name: &str, reporter: &Reporter) -> Box<dyn Lock> {
    let mut last = None;
    loop {
        match store.lock(name).await {
            Ok(lease) => return lease,
            Err(error) if last.replace(error.kind()) == Some(error.kind()) => {}
            Err(error) if error.kind() == ErrorKind::Locked => reporter.note("standing by, as another replica leads"),
            Err(error) => reporter.warn(error.context("can't become the leader")),
        }
        sleep(CAMPAIGN_PAUSE).await;
    }
}

/// The time for which this replica leads. Its work has threads and connections of its own, so that none of it
/// delays the renewal of the Lease, or outlives it.
struct Term {
    runtime: Option<tokio::runtime::Runtime>,
    dispatcher: tokio::task::AbortHandle,
    ended: Cancel,
    state_dir: PathBuf,
}

impl Term {
    fn begin(controller: &Controller, api: Api, state_dir: PathBuf, reporter: &Reporter) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(THREADS).thread_stack_size(THREAD_STACK).enable_all().build();
        let runtime = runtime.map_err(|cause| Error::failed(format!("can't start a thread: {cause}")))?;
        let work = runtime.spawn(dispatch::lead(controller.clone(), api, state_dir.clone(), reporter.clone()));
        let (dispatcher, ended) = (work.abort_handle(), Cancel::default());
        let end = ended.clone();
        runtime.spawn(async move {
            let _ = work.await;
            end.cancel();
        });
        Ok(Self { runtime: Some(runtime), dispatcher, ended, state_dir })
    }

    /// Drops all work, and gives it a moment to free the stacks' locks, which would otherwise have to run out.
    async fn end(self) {
        self.dispatcher.abort();
        let has_tasks = || self.runtime.as_ref().is_some_and(|runtime| runtime.metrics().num_alive_tasks() > 0);
        for _ in 0..20 {
            if has_tasks() {
                sleep(Duration::from_millis(25)).await;
            }
        }
    }
}

impl Drop for Term {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
        let _ = octo_core::files::remove(&self.state_dir);
    }
}

/// Waits for one of many tasks that retry at one API server.
const fn backoff(first_seconds: u64, longest: Duration) -> Backoff {
    Backoff::new(Duration::from_secs(first_seconds), longest).with_jitter()
}

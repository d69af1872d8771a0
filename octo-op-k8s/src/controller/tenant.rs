//! An engine for one Stack, with nothing of the controller's in it.
//!
//! It has no variables, and no plugins, so it can run no tool and contact nothing but the cluster. Its only
//! operator is tied to the Stack's namespace and to the [`Policy`].

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use kube::api::{ObjectMeta, PartialObjectMetaExt};
use octo_core::engine::AgentHost;
use octo_core::event::{Progress, Reporter};
use octo_core::model::Map;
use octo_core::operator::{Context, Operator, OperatorFactory};
use octo_core::{Deployment, Engine, Environment, Error, Project, Result};
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Policy;
use super::definitions::Stack;
use super::dispatch::Shared;
use super::resources::Meta;
use super::spec::Spec;
use super::status::shorten;
use crate::api::{Kind, Marks};
use crate::snapshots::Watched;
use crate::{Confined, Kubernetes, locked};

const KEPT_WARNINGS: usize = 20;
const WARNING_LIMIT: usize = 500;

/// What a Stack has in the leader for as long as it exists, through all its edits.
pub(super) struct Home {
    pub wake: watch::Sender<Watched>,
    /// The names of the Secrets that its secrets are read from.
    pub sources: Mutex<BTreeSet<String>>,
    agent: Mutex<Option<AbortOnDropHandle<()>>>,
    state_dir: PathBuf,
}

impl Home {
    pub fn new(shared: &Shared, stack: &ObjectMeta) -> Self {
        Self {
            wake: watch::Sender::default(),
            sources: Mutex::default(),
            agent: Mutex::default(),
            state_dir: state_dir(shared, stack),
        }
    }

    /// Tells that an object of this kind may have changed.
    pub fn tell(&self, kind: Kind) {
        self.wake.send_modify(|watched| *watched.changes.entry(kind).or_default() += 1);
    }

    /// Tells that a watch has failed, which wakes nobody.
    pub fn doubt(&self) {
        self.wake.send_if_modified(|watched| {
            watched.failed = Some(Instant::now());
            false
        });
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let _ = octo_core::files::remove(&self.state_dir);
    }
}

fn state_dir(shared: &Shared, stack: &ObjectMeta) -> PathBuf {
    shared.state_dir.join(stack.uid())
}

pub(super) struct Tenant {
    engine: Engine,
    name: String,
    pub spec: Arc<Spec>,
    /// Told when a change gets to a service. From then on it mostly waits.
    pub under_way: Arc<Notify>,
    warnings: Arc<Mutex<BTreeSet<String>>>,
}

impl Tenant {
    /// With `home`, the stack's agent is run there when a change finds that it needs one.
    pub fn new(shared: &Shared, stack: &ObjectMeta, spec: Spec, home: Option<&Arc<Home>>) -> Result<Self> {
        if stack.home() == shared.controller.namespace {
            return Err(
                Error::config("no Stack runs in the controller's own namespace").with_hint("create it in another one")
            );
        }
        let owner = stack.clone().into_response_partial::<Stack>().controller_owner_ref(&());
        let confined = Confined {
            access: shared.resources.0.access.clone(),
            namespace: stack.home().to_owned(),
            // Blocking its owner's deletion takes a further permission.
            owner: owner.map(|it| OwnerReference { block_owner_deletion: None, ..it }).unwrap_or_default(),
            policy: Arc::new(Policy::new(stack.home(), &shared.controller.service_accounts)),
            told: home.map(|home| home.wake.subscribe()),
        };
        let operator = WithKeys { factory: Kubernetes { confined: Some(confined) }, keys: spec.operator_keys.clone() };
        let (spec, warnings) = (Arc::new(spec), Arc::<Mutex<BTreeSet<String>>>::default());
        let (news, meta, source, noted) = (shared.news.clone(), stack.clone(), spec.clone(), warnings.clone());
        let under_way = Arc::new(Notify::new());
        let waiting = under_way.clone();
        let reporter = Reporter::new(move |progress| match progress {
            Progress::Service { .. } => waiting.notify_waiters(),
            Progress::Event(event) => news.relay(&meta, &event),
            Progress::Warning(warning) if locked(&noted).len() < KEPT_WARNINGS => {
                locked(&noted).insert(shorten(&source.describe(&warning), WARNING_LIMIT));
            }
            _ => {}
        });
        let environment = Environment::from_iter([("OCTO_STATE_DIR", state_dir(shared, stack).to_string_lossy())]);
        let mut engine =
            Engine::new(environment)?.with_runtime(Handle::current()).with_operator(operator).with_reporter(reporter);
        if let Some(home) = home {
            engine = engine.with_agent_host(InHome(Arc::downgrade(home)));
        }
        Ok(Self { engine, name: stack.name().to_owned(), spec, under_way, warnings })
    }

    /// What runs for a Stack, whatever is wrong with its spec.
    pub async fn attach(shared: &Shared, stack: &Stack, home: Option<&Arc<Home>>) -> Result<Deployment> {
        let tenant = Self::new(shared, &stack.metadata, Spec::bare(&stack.spec.raw), home)?;
        tenant.engine.attach(&tenant.spec.source(&tenant.name)).await
    }

    /// The project, unless the engine, the operator or the policy refuses it. The cluster is not contacted.
    pub fn load(&self) -> Result<Project> {
        let load = async {
            let project = self.engine.load(&self.spec.source(&self.name)).await?;
            project.check_units().await.map(|()| project)
        };
        // A large spec takes its time, and never yields.
        tokio::task::block_in_place(|| Handle::current().block_on(load))
    }

    pub fn warnings(&self) -> Vec<String> {
        locked(&self.warnings).iter().cloned().collect()
    }
}

/// Gives the operator the keys that the spec may set.
struct WithKeys {
    factory: Kubernetes,
    keys: Map<Value>,
}

#[async_trait]
impl OperatorFactory for WithKeys {
    fn name(&self) -> &str {
        self.factory.name()
    }

    fn keys(&self) -> Option<&[&str]> {
        self.factory.keys()
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        let mut context = context.clone();
        context.keys.clone_from(&self.keys);
        self.factory.open(&context).await
    }
}

/// Runs the agent as a task. On Kubernetes it is needed only for schedules that no CronJob can keep.
struct InHome(Weak<Home>);

#[async_trait]
impl AgentHost for InHome {
    async fn ensure(&self, deployment: &Deployment) -> Result<()> {
        let home = self.0.upgrade().ok_or_else(|| Error::not_found("the Stack has gone"))?;
        let (mut agent, deployment) = (locked(&home.agent), deployment.clone());
        if agent.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            // Whoever asked for it finds that it doesn't answer, and tells of that.
            let task = tokio::spawn(async move { drop(deployment.run_agent().await) });
            *agent = Some(AbortOnDropHandle::new(task));
        }
        Ok(())
    }
}

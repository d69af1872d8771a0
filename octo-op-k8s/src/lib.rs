//! Runs OctoCompose stacks on Kubernetes.
//!
//! [`Kubernetes`] makes the operator. Each service becomes a workload with its Service, files and claims, written
//! by server-side apply. History, generated secrets and the lock live in the namespace.
//!
//! The program that links this crate chooses a version feature of `k8s-openapi`, such as `latest`.

mod api;
mod apply;
mod begin;
mod check;
mod connect;
pub mod controller;
mod drift;
mod exec;
mod forward;
mod json;
mod logs;
mod manifest;
mod names;
mod operator;
mod remove;
mod settings;
mod snapshot;
mod status;
mod store;
mod watch;

use std::sync::Arc;

use async_trait::async_trait;
use octo_core::Result;
use octo_core::operator::{Context, Operator, OperatorFactory};

use crate::api::Api;
use crate::connect::Access;
use crate::controller::Policy;
use crate::names::Scope;
use crate::operator::Cluster;
use crate::settings::Settings;

/// The factory of the `kubernetes` operator.
///
/// Its keys of `octoctl` are `name`, `namespace`, `api`, `token`, `ca`, `kubeconfig`, `context`, `quota` and
/// `storage_class`. Credentials are looked for through [`Context::environment`].
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Kubernetes {
    confined: Option<Confined>,
}

/// What a controller fixes for a stack that someone else wrote.
#[derive(Clone)]
struct Confined {
    client: kube::Client,
    namespace: String,
    owner: serde_json::Value,
    policy: Arc<Policy>,
}

impl Kubernetes {
    /// The factory.
    pub fn new() -> Self {
        Self::default()
    }

    /// A factory whose operators use `client`, stay in `namespace` and read no file of this host. The owner
    /// reference `owner` goes on everything but volume claims and the store's Secrets.
    pub(crate) fn confined(client: kube::Client, namespace: &str, owner: serde_json::Value, policy: Policy) -> Self {
        Self { confined: Some(Confined { client, namespace: namespace.to_owned(), owner, policy: Arc::new(policy) }) }
    }
}

impl std::fmt::Debug for Kubernetes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Kubernetes")
    }
}

#[async_trait]
impl OperatorFactory for Kubernetes {
    fn name(&self) -> &str {
        "kubernetes"
    }

    fn keys(&self) -> Option<&[&str]> {
        Some(&["name", "namespace", "api", "token", "ca", "kubeconfig", "context", "quota", "storage_class"])
    }

    fn secret_keys(&self) -> &[&str] {
        &["token"]
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        let settings: Settings = context.settings()?;
        settings.validate()?;
        let access = match &self.confined {
            Some(confined) => {
                settings.refuse_leaving(&confined.namespace)?;
                Access::through(confined.client.clone(), &confined.namespace)
            }
            None => Access::find(&settings, context),
        };
        let mut scope = Scope::new(&context.project, &settings, access.namespace.as_deref())?;
        scope.owner = self.confined.as_ref().map(|confined| confined.owner.clone());
        scope.policy = self.confined.as_ref().map(|confined| confined.policy.clone());
        let api = Api::new(access, &scope.namespace);
        Ok(Arc::new(Cluster::new(api, scope)))
    }
}

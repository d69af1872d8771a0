//! Runs OctoCompose stacks on Kubernetes.
//!
//! [`Kubernetes`] makes the operator. Each service becomes a workload with its Service, files and claims, written
//! by server-side apply. History, generated secrets and the lock live in the namespace.
//!
//! The program that links this crate chooses a version feature of `k8s-openapi`, such as `latest`.

mod admission;
mod api;
mod apply;
mod begin;
mod check;
mod connect;
pub mod controller;
mod drift;
mod exec;
mod fields;
mod forward;
mod image;
mod inputs;
mod instance;
mod inventory;
mod json;
mod logs;
mod manifest;
mod names;
mod operator;
mod remove;
mod render;
mod roll;
mod run;
mod secrets;
mod settings;
mod shadowed;
mod shelf;
mod snapshot;
mod snapshots;
mod spool;
mod status;
mod store;
mod volumes;
mod watch;
mod workload;

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use octo_core::Result;
use octo_core::config::COPY_SEPARATOR;
use octo_core::operator::{Context, Operator, OperatorFactory};

use crate::api::Api;
use crate::connect::Access;
use crate::controller::Policy;
use crate::names::Scope;
use crate::operator::Cluster;
use crate::settings::Settings;

/// The factory of the `kubernetes` operator.
///
/// Its keys of `octoctl` are `name`, `namespace`, `api`, `token`, `ca`, `kubeconfig`, `context`, `quota`,
/// `storage_class`, `registry`, `kubectl_image` and `manifests`. Credentials are looked for through [`Context::environment`].
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Kubernetes {
    confined: Option<Confined>,
}

/// What a controller fixes for a stack that someone else wrote.
#[derive(Clone)]
struct Confined {
    access: Arc<Access>,
    namespace: String,
    /// It goes on everything but volume claims and the store's Secrets.
    owner: OwnerReference,
    policy: Arc<Policy>,
    told: Option<snapshots::Told>,
}

impl Kubernetes {
    /// The factory.
    pub fn new() -> Self {
        Self::default()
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
        Some(&[
            "name",
            "namespace",
            "api",
            "token",
            "ca",
            "kubeconfig",
            "context",
            "quota",
            "storage_class",
            "registry",
            "kubectl_image",
            "manifests",
            "stack_file",
        ])
    }

    fn secret_keys(&self) -> &[&str] {
        &["token"]
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        let mut settings: Settings = context.settings()?;
        settings.validate()?;
        let Some(confined) = &self.confined else {
            let access = Access::find(&settings, context);
            if let Some(copy) =
                context.copy.as_ref().filter(|_| settings.namespace.is_some() || access.namespace.is_some())
            {
                settings.make_room_for(copy);
            }
            let mut scope = Scope::new(&context.project, &settings, access.namespace.as_deref())?;
            let original = |copy| context.project.strip_suffix(&format!("{COPY_SEPARATOR}{copy}"));
            scope.original = context.copy.as_ref().and_then(original).map(str::to_owned);
            scope.declared.clone_from(&context.services);
            let api = Api::new(Arc::new(access), &scope.namespace);
            return Ok(Arc::new(Cluster::new(api, scope, &settings, context, None)));
        };
        settings.refuse_leaving(&confined.namespace)?;
        let mut scope = Scope::new(&context.project, &settings, Some(&confined.namespace))?;
        scope.owner = Some(confined.owner.clone());
        scope.policy = Some(confined.policy.clone());
        let api = Api::new(confined.access.clone(), &scope.namespace);
        Ok(Arc::new(Cluster::new(api, scope, &settings, context, confined.told.clone())))
    }
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

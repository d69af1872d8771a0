//! Requests for the custom resources.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{ApiResource, ObjectMeta, Patch, PatchParams};
use kube::{Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::definitions::Stack;
use super::sparse::{Sparse, reread};
use crate::api::{Api, MANAGER, Marks, Reply, unless};

const FINALIZER: &str = "octocompose.dev/down";

/// One of our kinds of resource.
pub(super) trait Custom:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl Custom for Stack {}
impl Custom for super::definitions::StackAction {}

/// Reads the metadata of one.
pub(super) trait Meta: Marks {
    fn home(&self) -> &str {
        self.marks().namespace.as_deref().unwrap_or_default()
    }

    /// How the log names it.
    fn path(&self) -> String {
        format!("{}/{}", self.home(), self.name())
    }

    /// A new value asks for another attempt at the same spec.
    fn retry(&self) -> Option<&str> {
        Some(self.annotation("octocompose.dev/retry")).filter(|value| !value.is_empty())
    }

    fn has_finalizer(&self) -> bool {
        self.marks().finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER)
    }
}

impl Meta for ObjectMeta {}

pub(super) struct Resources(pub Api);

fn patching() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() }
}

fn beside<K: Custom>(meta: &ObjectMeta, client: Client) -> kube::Api<Sparse<false>> {
    Sparse::api(client, &ApiResource::erase::<K>(&()), Some(meta.home()))
}

impl Resources {
    /// The resource `name` in the namespace of `neighbour`.
    pub async fn get<K: Custom>(&self, neighbour: &ObjectMeta, name: &str) -> Reply<Option<K>> {
        // kube puts a name into the path as it is.
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c)) || name.starts_with('.') {
            return Ok(None);
        }
        let get = |client| async move {
            reread(&beside::<K>(neighbour, client).get(name).await?).map_err(kube::Error::SerdeError)
        };
        unless(&[404], self.0.call_once(get).await)
    }

    /// The resource as it is now, unless it has gone or another has taken its name.
    pub async fn refresh<K: Custom>(&self, meta: &ObjectMeta) -> Reply<Option<K>> {
        Ok(self.get::<K>(meta, meta.name()).await?.filter(|found| found.meta().uid == meta.uid))
    }

    /// Replaces the resource's status. With `version`, it is a conflict if the resource has changed since.
    pub async fn set_status<K: Custom>(
        &self,
        meta: &ObjectMeta,
        version: Option<&str>,
        status: &(impl Serialize + Sync),
    ) -> Reply<()> {
        let mut patch = json!({"metadata": {"uid": meta.uid}, "status": status});
        if let Some(version) = version {
            patch["metadata"]["resourceVersion"] = version.into();
        }
        let patch = &Patch::Merge(patch);
        let send =
            |client| async move { beside::<K>(meta, client).patch_status(meta.name(), &patching(), patch).await };
        self.0.call_once(send).await.map(drop)
    }

    /// Adds our finalizer to the Stack, whose metadata was `last` read, or takes it away.
    pub async fn set_finalizer(&self, last: &ObjectMeta, wanted: bool) -> Reply<()> {
        let mut now = last.clone();
        while now.has_finalizer() != wanted {
            let mut finalizers = now.finalizers.clone().unwrap_or_default();
            finalizers.retain(|finalizer| finalizer != FINALIZER);
            finalizers.extend(wanted.then(|| FINALIZER.to_owned()));
            let patch =
                &Patch::Merge(json!({"metadata": {"resourceVersion": now.resource_version, "finalizers": finalizers}}));
            let send =
                |client| async move { beside::<Stack>(last, client).patch(last.name(), &patching(), patch).await };
            if unless(&[404, 409], self.0.call_once(send).await)?.is_some() {
                break;
            }
            let Some(stack) = self.refresh::<Stack>(last).await? else { break };
            now = stack.metadata;
        }
        Ok(())
    }
}

//! Requests for the custom resources, and for objects across namespaces.
//!
//! Answers are never parsed whole: only the fields named here are, and a spec stays text. So a resource that is
//! nested too deeply for the parser spoils no listing.

use futures::AsyncBufRead;
use http::Method;
use octo_core::Error;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::api::{Api, Kind, MANAGER, Refusal, Reply, encode, unless};

pub(super) const GROUP: &str = "octocompose.dev";
pub(super) const VERSION: &str = "v1alpha1";
pub(super) const STACKS: Custom = Custom { kind: "Stack", plural: "stacks" };
pub(super) const ACTIONS: Custom = Custom { kind: "StackAction", plural: "stackactions" };
const FINALIZER: &str = "octocompose.dev/down";

const JSON: &str = "application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";

/// One of our kinds of resource.
#[derive(Clone, Copy)]
pub(super) struct Custom {
    pub kind: &'static str,
    pub plural: &'static str,
}

impl Custom {
    /// How an owner reference or an event names the resource.
    pub fn reference(self, meta: &Meta) -> Value {
        json!({"apiVersion": format!("{GROUP}/{VERSION}"), "kind": self.kind, "name": meta.name, "uid": meta.uid})
    }

    fn path(self, namespace: &str, name: &str) -> String {
        format!("{}/{}", Collection::custom(self, Some(namespace), "").path, encode(name))
    }
}

/// The objects of one kind that a label selector picks, in one namespace or in all.
pub(super) struct Collection {
    pub path: String,
    pub namespace: Option<String>,
    selector: String,
}

impl Collection {
    pub fn custom(custom: Custom, namespace: Option<&str>, selector: &str) -> Self {
        Self::new(&format!("{GROUP}/{VERSION}"), custom.plural, namespace, selector)
    }

    pub fn built_in(kind: Kind, namespace: Option<&str>, selector: &str) -> Self {
        Self::new(kind.version(), kind.plural(), namespace, selector)
    }

    fn new(version: &str, plural: &str, namespace: Option<&str>, selector: &str) -> Self {
        let root = if version.contains('/') { "apis" } else { "api" };
        let within = namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
        let path = format!("/{root}/{version}{within}/{plural}");
        Self { path, namespace: namespace.map(str::to_owned), selector: encode(selector) }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Meta {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub resource_version: String,
    pub deletion_timestamp: Option<String>,
    pub finalizers: Vec<String>,
    pub owner_references: Vec<Owner>,
    pub labels: Labels,
    pub annotations: Annotations,
}

#[derive(Clone, Deserialize)]
pub(super) struct Owner {
    pub uid: String,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct Labels {
    /// The Stack that an object is part of.
    #[serde(rename = "app.kubernetes.io/part-of")]
    pub stack: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
pub(super) struct Annotations {
    /// A new value asks for another attempt at the same spec.
    #[serde(rename = "octocompose.dev/retry")]
    pub retry: Option<String>,
}

impl Meta {
    pub fn is_deleted(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn has_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }
}

/// An object of which only the metadata is read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Brief {
    pub metadata: Meta,
}

#[derive(Deserialize)]
pub(super) struct Listing {
    pub metadata: Meta,
    pub items: Option<Vec<Brief>>,
}

/// A custom resource.
#[derive(Deserialize)]
pub(super) struct Resource {
    pub metadata: Meta,
    pub spec: Box<RawValue>,
    #[serde(default)]
    pub status: Value,
}

pub(super) struct Resources(pub Api);

impl Resources {
    pub async fn get(&self, custom: Custom, namespace: &str, name: &str) -> Reply<Option<Resource>> {
        let found = self.call(Method::GET, custom.path(namespace, name), JSON, None).await;
        unless(&[404], found)
    }

    /// The resource as it is now, unless it has gone or another has taken its name.
    pub async fn refresh(&self, custom: Custom, meta: &Meta) -> Reply<Option<Resource>> {
        Ok(self.get(custom, &meta.namespace, &meta.name).await?.filter(|found| found.metadata.uid == meta.uid))
    }

    pub async fn list(&self, collection: &Collection) -> Reply<Listing> {
        let path = format!("{}?labelSelector={}", collection.path, collection.selector);
        self.call(Method::GET, path, METADATA_LIST, None).await
    }

    /// The body of a watch from `version` on, which the server ends after `seconds`.
    pub async fn watch(
        &self,
        collection: &Collection,
        version: &str,
        seconds: u64,
    ) -> Reply<impl AsyncBufRead + use<>> {
        let (Collection { path, selector, .. }, version) = (collection, encode(version));
        let query = format!("watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}");
        let request = request(Method::GET, format!("{path}?{query}&labelSelector={selector}"), METADATA, None)?;
        let client = self.0.client().await?;
        self.0.within_deadline(async move { client.request_stream(request).await }).await
    }

    /// Lays `status` over the resource's. With `version`, it is a conflict if the resource has changed since.
    pub async fn set_status(&self, custom: Custom, meta: &Meta, version: Option<&str>, status: &Value) -> Reply<()> {
        let mut patch = json!({"metadata": {"uid": meta.uid}, "status": status});
        if let Some(version) = version {
            patch["metadata"]["resourceVersion"] = version.into();
        }
        self.patch(format!("{}/status", custom.path(&meta.namespace, &meta.name)), &patch).await
    }

    /// Adds our finalizer to a Stack, or takes it away.
    pub async fn set_finalizer(&self, meta: &Meta, wanted: bool) -> Reply<()> {
        while let Some(Resource { metadata: mut now, .. }) = self.refresh(STACKS, meta).await? {
            if now.has_finalizer() == wanted {
                break;
            }
            now.finalizers.retain(|finalizer| finalizer != FINALIZER);
            now.finalizers.extend(wanted.then(|| FINALIZER.to_owned()));
            let patch = json!({"metadata": {"resourceVersion": now.resource_version, "finalizers": now.finalizers}});
            if unless(&[404, 409], self.patch(STACKS.path(&meta.namespace, &meta.name), &patch).await)?.is_some() {
                break;
            }
        }
        Ok(())
    }

    pub async fn create_event(&self, namespace: &str, event: &Value) -> Reply<()> {
        let path = Collection::built_in(Kind::Event, Some(namespace), "").path;
        self.call::<IgnoredAny>(Method::POST, path, JSON, Some(event)).await.map(drop)
    }

    async fn patch(&self, path: String, patch: &Value) -> Reply<()> {
        let path = format!("{path}?fieldManager={MANAGER}");
        self.call::<IgnoredAny>(Method::PATCH, path, JSON, Some(patch)).await.map(drop)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: String,
        accept: &str,
        body: Option<&Value>,
    ) -> Reply<T> {
        let (request, client) = (request(method, path, accept, body)?, self.0.client().await?);
        let answer = self.0.within_deadline(client.request_text(request)).await?;
        serde_json::from_str(&answer).map_err(|cause| self.0.lost(&cause))
    }
}

fn request(method: Method, path: String, accept: &str, body: Option<&Value>) -> Reply<http::Request<Vec<u8>>> {
    let format = if method == Method::PATCH { "application/merge-patch+json" } else { JSON };
    let head = http::Request::builder().method(method).uri(path).header("accept", accept);
    let built = head.header("user-agent", MANAGER).header("content-type", format);
    let built = built.body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default());
    built.map_err(|cause| Refusal { code: 400, error: Error::failed(cause) })
}

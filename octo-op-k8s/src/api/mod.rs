//! Requests to the API server, through `kube::Api`, with deadlines and retries.

mod kind;
mod refusal;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::AsyncBufRead;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Pod, Secret};
use kube::Client;
use kube::api::{
    DeleteParams, DynamicObject, ListParams, LogParams, ObjectList, ObjectMeta, PartialObjectMeta, Patch, PatchParams,
    PostParams, Preconditions, ValidationDirective,
};
use octo_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

pub(crate) use kind::{Kind, Listed, Marks, Object};
pub(crate) use refusal::{FOREIGN, Refusal, Reply, unless};

use crate::connect::Access;
use crate::locked;
use crate::manifest::Manifest;

/// The field manager of everything we apply.
pub(crate) const MANAGER: &str = "octocompose";

const DEADLINE: Duration = Duration::from_secs(30);
const CONCURRENCY: usize = 16;
const ATTEMPTS: u32 = 6;
const PAGE: u32 = 500;

/// One namespace of one cluster.
pub(crate) struct Api {
    pub access: Arc<Access>,
    pub namespace: String,
    slots: Semaphore,
    has_namespace: AtomicBool,
    deeds: Mutex<Deeds>,
}

/// What this process has done to the deployment.
#[derive(Clone, Default)]
pub(crate) struct Deeds {
    /// How often it has taken the lock.
    pub locks: u64,
    pub is_locked: bool,
    /// How often it has begun or ended a write since it last did.
    pub writes: Counts,
}

/// A number for each kind. It is 0 unless it is there.
pub(crate) type Counts = BTreeMap<Kind, u64>;

impl Api {
    pub fn new(access: Arc<Access>, namespace: &str) -> Self {
        Self {
            access,
            namespace: namespace.to_owned(),
            slots: Semaphore::new(CONCURRENCY),
            has_namespace: AtomicBool::new(false),
            deeds: Mutex::default(),
        }
    }

    /// The time by the server's clock, to about a second.
    pub fn now(&self) -> Timestamp {
        self.access.now()
    }

    pub fn typed<K: Object>(&self, client: Client) -> kube::Api<K> {
        kube::Api::namespaced(client, &self.namespace)
    }

    fn untyped(&self, client: Client, kind: Kind) -> kube::Api<DynamicObject> {
        kube::Api::namespaced_with(client, &self.namespace, &kind.resource())
    }

    /// The objects of `kind`, of which only the metadata is asked for.
    pub fn briefly(&self, client: Client, kind: Kind) -> kube::Api<PartialObjectMeta<DynamicObject>> {
        kube::Api::namespaced_with(client, &self.namespace, &kind.resource())
    }

    pub async fn get<K: Object>(&self, name: &str) -> Reply<Option<K>> {
        unless(&[404], self.call(|client| async move { self.typed(client).get(name).await }).await)
    }

    pub async fn metadata(&self, kind: Kind, name: &str) -> Reply<Option<ObjectMeta>> {
        let found = self.call(|client| async move { self.briefly(client, kind).get(name).await }).await;
        unless(&[404], found.map(|found| found.metadata))
    }

    /// The objects that the label `selector` picks.
    pub async fn list<K: Object>(&self, selector: &str) -> Reply<Vec<K>> {
        self.pages(|client| self.typed(client), ListParams::default().labels(selector)).await
    }

    pub async fn list_metadata(&self, kind: Kind, selector: &str) -> Reply<Vec<ObjectMeta>> {
        let listed = self.pages(|client| self.briefly(client, kind), ListParams::default().labels(selector)).await?;
        Ok(listed.into_iter().map(|object| object.metadata).collect())
    }

    /// The same in all namespaces, or in this one for an account that may look no further.
    pub async fn list_everywhere(&self, kind: Kind, selector: &str) -> Reply<Vec<ObjectMeta>> {
        let all = |client| kube::Api::<PartialObjectMeta<DynamicObject>>::all_with(client, &kind.resource());
        match unless(&[403], self.pages(all, ListParams::default().labels(selector)).await)? {
            Some(listed) => Ok(listed.into_iter().map(|object| object.metadata).collect()),
            None => self.list_metadata(kind, selector).await,
        }
    }

    pub async fn pages<K>(&self, of: impl Fn(Client) -> kube::Api<K> + Sync, wanted: ListParams) -> Reply<Vec<K>>
    where
        K: kube::Resource + Clone + Debug + DeserializeOwned,
    {
        let mut page = wanted.limit(PAGE);
        let mut objects = vec![];
        loop {
            let (of, asked) = (&of, &page);
            let listed: ObjectList<K> = self.call(|client| async move { of(client).list(asked).await }).await?;
            objects.extend(listed.items);
            match listed.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => page = page.continue_token(&token),
                None => return Ok(objects),
            }
        }
    }

    /// Server-side apply, taking over any field that someone else has set.
    pub async fn apply(&self, object: &Manifest) -> Reply<()> {
        let patch = Patch::Apply(as_yaml_too(&object.json));
        self.send_patch(object.kind, object.name(), &applying(), &patch).await
    }

    /// The same for a Secret of the store, which is in no listing of the deployment's objects.
    pub async fn apply_stored(&self, secret: &Secret) -> Reply<()> {
        let (patch, options) = (&Patch::Apply(as_yaml_too(&serde_json::json!(secret))), &applying());
        let send =
            |client| async move { self.briefly(client, Kind::Secret).patch(secret.name(), options, patch).await };
        self.call(send).await.map(drop)
    }

    /// A merge patch.
    pub async fn patch(&self, object: Listed<'_>, manager: &str, patch: &serde_json::Value) -> Reply<()> {
        let options = PatchParams { field_manager: Some(manager.to_owned()), ..PatchParams::default() };
        self.send_patch(object.kind, object.name(), &options, &Patch::Merge(patch)).await
    }

    async fn send_patch<P>(&self, kind: Kind, name: &str, options: &PatchParams, patch: &Patch<P>) -> Reply<()>
    where
        P: Serialize + Debug + Sync,
    {
        self.write(kind, |client| async move { self.briefly(client, kind).patch(name, options, patch).await })
            .await
            .map(drop)
    }

    pub async fn create<K: Object>(&self, object: &K) -> Reply<K> {
        self.write(K::KIND, |client| async move { self.typed(client).create(&creating(), object).await }).await
    }

    /// What admission would say of `object`, were it created. It is no matter here whether it would be refused.
    pub async fn warnings_about(&self, object: &Manifest) -> Reply<Vec<String>> {
        let mut trial = object.json.clone();
        trial["metadata"]["name"] = format!("trial-{}", octo_core::text::random_id()).into();
        let body = &trial.to_string();
        let send = |client: Client| async move {
            let collection = kube::core::Request::new(self.untyped(client.clone(), object.kind).resource_url());
            let request = collection.create(&PostParams { dry_run: true, ..creating() }, body.clone().into_bytes());
            client.send(request.map_err(kube::Error::BuildRequest)?.map(Into::into)).await
        };
        let answer = self.call(send).await?;
        let texts = answer.headers().get_all(http::header::WARNING).iter().filter_map(|value| value.to_str().ok());
        // Each is a code, an agent, and a quoted text.
        Ok(texts.filter_map(|text| serde_json::from_str(&text[text.find('"')?..]).ok()).collect())
    }

    /// Deletes an object that was listed, unless another has taken its name since.
    pub async fn delete(&self, object: Listed<'_>) -> Reply<()> {
        self.delete_with(object, DeleteParams::background()).await
    }

    /// Leaves a pod one second. With none it would be forgotten while it may still be writing.
    pub async fn hurry(&self, pod: Listed<'_>) -> Reply<()> {
        self.delete_with(pod, DeleteParams::background().grace_period(1)).await
    }

    async fn delete_with(&self, object: Listed<'_>, options: DeleteParams) -> Reply<()> {
        let same = Preconditions { uid: object.meta.uid.clone(), resource_version: None };
        let options = &options.preconditions(same);
        let delete = |client| async move { self.untyped(client, object.kind).delete(object.name(), options).await };
        unless(&[404, 409], self.write(object.kind, delete).await).map(drop)
    }

    pub async fn delete_all(&self, objects: impl IntoIterator<Item = Listed<'_>>) -> Reply<()> {
        let deletions = Vec::from_iter(objects.into_iter().map(|object| self.delete(object)));
        futures::future::try_join_all(deletions).await.map(drop)
    }

    /// Creates the namespace if it is missing.
    pub async fn ensure_namespace(&self) -> Result<()> {
        if self.has_namespace.load(Ordering::Relaxed) { Ok(()) } else { self.open_namespace().await.map(drop) }
    }

    pub async fn find_namespace(&self) -> Reply<Option<Namespace>> {
        let get = |client| async move { kube::Api::<Namespace>::all(client).get(&self.namespace).await };
        unless(&[404], self.call(get).await)
    }

    /// The namespace, which is created if it is missing. An account that may not look is taken to be confined to it.
    pub async fn open_namespace(&self) -> Result<Option<Namespace>> {
        let found = match unless(&[403], self.find_namespace().await)? {
            None => None,
            Some(None) => {
                let new = &namespace(&self.namespace);
                let create = |client| async move { kube::Api::all(client).create(&creating(), new).await };
                unless(&[409], self.call(create).await)?
            }
            Some(Some(found)) if found.metadata.is_deleted() => {
                return Err(Error::unavailable(format!("the namespace {} is being deleted", self.namespace))
                    .about_key("namespace")
                    .with_hint("run the command again when it has gone"));
            }
            Some(found) => found,
        };
        self.has_namespace.store(true, Ordering::Relaxed);
        Ok(found)
    }

    /// The body of a container's log.
    pub async fn log(&self, pod: &str, options: &LogParams) -> Reply<impl AsyncBufRead + use<>> {
        let client = self.client().await?;
        let collection = kube::core::Request::new(self.typed::<Pod>(client.clone()).resource_url());
        let request = collection.logs(pod, options).map_err(|cause| self.refusal(kube::Error::BuildRequest(cause)))?;
        self.within_deadline(async move { client.request_stream(request).await }).await
    }

    /// Tells that this process has taken the deployment's lock, or has let go of it.
    pub fn set_locked(&self, is_locked: bool) {
        let mut deeds = locked(&self.deeds);
        deeds.is_locked = is_locked;
        if is_locked {
            deeds.locks += 1;
            deeds.writes.clear();
        }
    }

    pub fn deeds(&self) -> Deeds {
        locked(&self.deeds).clone()
    }

    /// A write counts twice, since a listing that is made meanwhile may lack it, and it may be cut short.
    async fn write<T, F>(&self, kind: Kind, request: impl Fn(Client) -> F) -> Reply<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let count = || *locked(&self.deeds).writes.entry(kind).or_default() += 1;
        count();
        let reply = self.call(request).await;
        count();
        reply
    }

    /// Every call of ours may be repeated, so a dropped connection or a busy server is tried again for a while.
    pub async fn call<T, F>(&self, request: impl Fn(Client) -> F) -> Reply<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let started = tokio::time::Instant::now();
        let mut attempt = 1;
        loop {
            let slot = self.slots.acquire().await;
            let reply = self.call_once(&request).await;
            drop(slot);
            match reply {
                Err(refusal) if refusal.may_pass() && attempt < ATTEMPTS && started.elapsed() < DEADLINE => {
                    sleep(refusal.pause.max(Duration::from_millis(50 << attempt))).await;
                    attempt += 1;
                }
                reply => return reply,
            }
        }
    }

    /// One attempt, which waits behind no other request. Credentials that are refused are renewed, if they can be.
    pub async fn call_once<T, F>(&self, request: impl Fn(Client) -> F) -> Reply<T>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let refusal = match self.within_deadline(request(self.client().await?)).await {
            Err(refusal) if refusal.code == 401 => refusal,
            reply => return reply,
        };
        if !self.access.renew().await {
            return Err(refusal);
        }
        self.within_deadline(request(self.client().await?)).await
    }

    /// Awaits a call of `kube` within the deadline.
    pub async fn within_deadline<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Reply<T> {
        match timeout(DEADLINE, call).await {
            Ok(answer) => answer.map_err(|cause| self.refusal(cause)),
            Err(_) => Err(Refusal::new(&self.access.server, 0, &format!("no answer in {} s", DEADLINE.as_secs()))),
        }
    }

    pub async fn client(&self) -> Reply<Client> {
        self.access.client().await.map_err(|error| Refusal { code: 401, error, pause: Duration::ZERO })
    }

    pub fn refusal(&self, cause: kube::Error) -> Refusal {
        Refusal::of(&self.access.server, cause)
    }

    /// The error for a connection that failed or broke.
    pub fn lost(&self, cause: &(dyn std::error::Error + 'static)) -> Refusal {
        Refusal::lost(&self.access.server, cause)
    }
}

pub(crate) fn applying() -> PatchParams {
    PatchParams::apply(MANAGER).force().validation(ValidationDirective::Strict)
}

pub(crate) fn creating() -> PostParams {
    PostParams { field_manager: Some(MANAGER.to_owned()), dry_run: false }
}

/// JSON that is also YAML, as which the server reads an apply: that refuses or folds some characters unescaped.
pub(crate) fn as_yaml_too(json: &serde_json::Value) -> Box<RawValue> {
    RawValue::from_string(octo_core::text::json_as_yaml(json.to_string())).expect("escaping leaves JSON valid")
}

pub(crate) const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

pub(crate) fn namespace(name: &str) -> Namespace {
    let labels = [(MANAGED_BY.to_owned(), MANAGER.to_owned())].into();
    let metadata = ObjectMeta { name: Some(name.to_owned()), labels: Some(labels), ..ObjectMeta::default() };
    Namespace { metadata, ..Namespace::default() }
}

/// Calls `done` until it says yes, or fails with `what` after `limit`.
pub(crate) async fn until<F>(limit: Duration, what: &str, mut done: impl FnMut() -> F) -> Result<()>
where
    F: Future<Output = Result<bool>>,
{
    let (started, mut pause) = (tokio::time::Instant::now(), Duration::from_millis(25));
    while !done().await? {
        if started.elapsed() > limit {
            return Err(Error::failed(format!("gave up after {} s of waiting for {what}", limit.as_secs()))
                .with_hint("look at the cluster's nodes and events, then run the command again"));
        }
        sleep(pause).await;
        pause = (pause * 3 / 2).min(Duration::from_millis(300));
    }
    Ok(())
}

//! Requests to the API server: deadlines, retries, paging, and errors that a user can act on.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use futures::AsyncBufRead;
use http::Method;
use jiff::{SignedDuration, Timestamp};
use octo_core::{Error, Result};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::connect::Access;
use crate::json::Json;

/// The field manager of everything we apply.
pub(crate) const MANAGER: &str = "octocompose";

const DEADLINE: Duration = Duration::from_secs(30);
const CONCURRENCY: usize = 16;
const ATTEMPTS: u32 = 6;
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
/// The events that this leaves out are many, and tell nothing that we show.
const NOT_ROUTINE: &str = "reason!=Scheduled,reason!=Pulling,reason!=Pulled,reason!=Created,reason!=Started,\
                           reason!=Killing,reason!=SuccessfulCreate,reason!=SuccessfulDelete,reason!=ScalingReplicaSet";

macro_rules! kinds {
    ($($kind:ident: $version:literal $plural:literal,)*) => {
        /// The kinds of object that we use.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Kind { $($kind,)* }

        impl Kind {
            pub fn named(name: &str) -> Option<Self> {
                [$(Self::$kind),*].into_iter().find(|kind| kind.as_str() == name)
            }

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$kind => stringify!($kind),)* }
            }

            pub fn version(self) -> &'static str {
                match self { $(Self::$kind => $version,)* }
            }

            pub fn plural(self) -> &'static str {
                match self { $(Self::$kind => $plural,)* }
            }
        }
    };
}

kinds! {
    Namespace: "v1" "namespaces",
    ResourceQuota: "v1" "resourcequotas",
    LimitRange: "v1" "limitranges",
    PersistentVolumeClaim: "v1" "persistentvolumeclaims",
    ConfigMap: "v1" "configmaps",
    Secret: "v1" "secrets",
    Service: "v1" "services",
    Pod: "v1" "pods",
    Event: "v1" "events",
    Ingress: "networking.k8s.io/v1" "ingresses",
    NetworkPolicy: "networking.k8s.io/v1" "networkpolicies",
    Deployment: "apps/v1" "deployments",
    StatefulSet: "apps/v1" "statefulsets",
    DaemonSet: "apps/v1" "daemonsets",
    ReplicaSet: "apps/v1" "replicasets",
    Job: "batch/v1" "jobs",
    CronJob: "batch/v1" "cronjobs",
    Lease: "coordination.k8s.io/v1" "leases",
}

impl Kind {
    pub const WORKLOADS: [Self; 5] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::Job, Self::CronJob];
    /// What a workload needs beside it, and what goes with it.
    pub const PARTS: [Self; 5] = [Self::Service, Self::ConfigMap, Self::Secret, Self::Ingress, Self::NetworkPolicy];

    /// The kind of an object that we built or listed.
    pub fn of(object: &Value) -> Self {
        Self::named(object["kind"].text()).unwrap_or(Self::Pod)
    }

    /// Whether listings leave its content out.
    pub fn is_listed_briefly(self) -> bool {
        matches!(self, Self::ConfigMap | Self::Secret | Self::ReplicaSet)
    }
}

/// A request that failed, with its HTTP status, or 0 if it had no answer.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub code: u16,
    pub error: Error,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

pub(crate) type Reply<T> = std::result::Result<T, Refusal>;

/// Turns a refusal with one of `codes` into `None`.
pub(crate) fn unless<T>(codes: &[u16], reply: Reply<T>) -> Reply<Option<T>> {
    match reply {
        Err(refusal) if codes.contains(&refusal.code) => Ok(None),
        other => other.map(Some),
    }
}

/// One namespace of one cluster.
pub(crate) struct Api {
    pub access: Access,
    pub namespace: String,
    slots: Semaphore,
    /// How many milliseconds the server's clock is ahead of ours.
    skew: AtomicI64,
    has_namespace: AtomicBool,
}

struct Call<'a> {
    method: Method,
    path: String,
    accept: &'a str,
    body: Option<(&'a str, &'a Value)>,
}

impl Api {
    pub fn new(access: Access, namespace: &str) -> Self {
        let (slots, namespace) = (Semaphore::new(CONCURRENCY), namespace.to_owned());
        Self { access, namespace, slots, skew: AtomicI64::new(0), has_namespace: AtomicBool::new(false) }
    }

    /// The time by the server's clock, to about a second.
    pub fn now(&self) -> Timestamp {
        Timestamp::now() + SignedDuration::from_millis(self.skew.load(Ordering::Relaxed))
    }

    fn path(&self, kind: Kind, name: &str) -> String {
        let root = if kind.version().contains('/') { "apis" } else { "api" };
        let within = if kind == Kind::Namespace { String::new() } else { format!("/namespaces/{}", self.namespace) };
        let slash = if name.is_empty() { "" } else { "/" };
        format!("/{root}/{}{within}/{}{slash}{}", kind.version(), kind.plural(), encode(name))
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Reply<Option<Value>> {
        unless(&[404], self.read(self.path(kind, name), "application/json").await)
    }

    pub async fn metadata(&self, kind: Kind, name: &str) -> Reply<Option<Value>> {
        unless(&[404], self.read(self.path(kind, name), METADATA).await)
    }

    /// The objects that the label `selector` picks.
    pub async fn list(&self, kind: Kind, selector: &str) -> Reply<Vec<Value>> {
        let accept = if kind.is_listed_briefly() { METADATA_LIST } else { "application/json" };
        let fields = if kind == Kind::Event { NOT_ROUTINE } else { "" };
        let query = format!("labelSelector={}&fieldSelector={}&limit=500", encode(selector), encode(fields));
        let (mut objects, mut next) = (vec![], String::new());
        loop {
            let mut page = self.read(format!("{}?{query}&continue={next}", self.path(kind, "")), accept).await?;
            next = encode(page["metadata"]["continue"].text());
            if let Some(Value::Array(items)) = page.get_mut("items").map(Value::take) {
                objects.extend(items.into_iter().filter(Value::is_object));
            }
            if next.is_empty() {
                objects.iter_mut().for_each(|object| object["kind"] = kind.as_str().into());
                return Ok(objects);
            }
        }
    }

    /// Server-side apply, taking over any field that someone else has set.
    pub async fn apply(&self, object: &Value) -> Reply<Value> {
        let path = self.path(Kind::of(object), object.name());
        let path = format!("{path}?fieldManager={MANAGER}&force=true&fieldValidation=Strict");
        self.write(Method::PATCH, path, "application/apply-patch+yaml", object).await
    }

    /// A merge patch, or a JSON patch if it is a list.
    pub async fn patch(&self, kind: Kind, name: &str, manager: &str, patch: &Value) -> Reply<Value> {
        let format = if patch.is_array() { "application/json-patch+json" } else { "application/merge-patch+json" };
        self.write(Method::PATCH, format!("{}?fieldManager={manager}", self.path(kind, name)), format, patch).await
    }

    pub async fn create(&self, object: &Value) -> Reply<Value> {
        let path = format!("{}?fieldManager={MANAGER}", self.path(Kind::of(object), ""));
        self.write(Method::POST, path, "application/json", object).await
    }

    /// Deletes an object that was listed, unless another has taken its name since.
    pub async fn delete(&self, object: &Value) -> Reply<()> {
        let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": object["metadata"]["uid"]}});
        let path = self.path(Kind::of(object), object.name());
        unless(&[404, 409], self.write(Method::DELETE, path, "application/json", &options).await).map(drop)
    }

    /// Creates the namespace if it is missing. An account that may not look is taken to be confined to it.
    pub async fn ensure_namespace(&self) -> Result<()> {
        if self.has_namespace.load(Ordering::Relaxed) {
            return Ok(());
        }
        match unless(&[403], self.get(Kind::Namespace, &self.namespace).await)? {
            Some(None) => drop(unless(&[409], self.create(&namespace(&self.namespace)).await)?),
            Some(Some(found)) if found.is_deleted() => {
                return Err(Error::unavailable(format!("the namespace {} is being deleted", self.namespace))
                    .about_key("namespace")
                    .with_hint("run the command again when it has gone"));
            }
            _ => {}
        }
        self.has_namespace.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// The body of a watch on the objects that `selector` picks. It begins with those that exist.
    pub async fn watch(&self, kind: Kind, selector: &str, seconds: u64) -> Reply<impl AsyncBufRead + use<>> {
        let query = format!("watch=true&resourceVersion=0&timeoutSeconds={seconds}&labelSelector={}", encode(selector));
        self.stream(format!("{}?{query}", self.path(kind, "")), METADATA).await
    }

    /// The body of a container's log. `query` holds further parameters, each after a `&`.
    pub async fn log(&self, pod: &str, container: &str, query: &str) -> Reply<impl AsyncBufRead + use<>> {
        self.stream(format!("{}/log?container={}{query}", self.path(Kind::Pod, pod), encode(container)), "*/*").await
    }

    /// Awaits a call that `kube` makes for us, such as `exec`, within the deadline.
    pub async fn within_deadline<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Reply<T> {
        match timeout(DEADLINE, call).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(self.refusal(status.code, &status.message)),
            Ok(Err(cause)) => Err(self.lost(&cause)),
            Err(_) => Err(self.refusal(0, &format!("no answer in {} s", DEADLINE.as_secs()))),
        }
    }

    pub async fn client(&self) -> Reply<kube::Client> {
        self.access.client().await.map_err(|error| Refusal { code: 401, error })
    }

    async fn stream(&self, path: String, accept: &str) -> Reply<impl AsyncBufRead + use<>> {
        let (client, call) = (self.client().await?, Call { method: Method::GET, path, accept, body: None });
        let request = call.request()?;
        self.within_deadline(async move { client.request_stream(request).await }).await
    }

    async fn read(&self, path: String, accept: &str) -> Reply<Value> {
        self.call(Call { method: Method::GET, path, accept, body: None }).await
    }

    async fn write(&self, method: Method, path: String, format: &str, body: &Value) -> Reply<Value> {
        self.call(Call { method, path, accept: "application/json", body: Some((format, body)) }).await
    }

    /// Every call of ours may be repeated, so a dropped connection or a busy server is tried again for a while.
    async fn call(&self, call: Call<'_>) -> Reply<Value> {
        let client = self.client().await?;
        let (started, mut attempt) = (tokio::time::Instant::now(), 1);
        loop {
            // The lock must be renewed however many other requests are waiting.
            let slot = if call.path.contains("/leases") { None } else { self.slots.acquire().await.ok() };
            let request = call.request()?;
            let answer = self.within_deadline(async {
                let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
                Ok((head, body.collect_bytes().await?))
            });
            let mut pause = Duration::from_millis(50 << attempt);
            let reply = answer.await.and_then(|(head, body)| {
                let header = |name| head.headers.get(name).and_then(|value: &http::HeaderValue| value.to_str().ok());
                self.set_clock(header(http::header::DATE));
                let wait = header(http::header::RETRY_AFTER).and_then(|seconds| seconds.parse::<u64>().ok());
                pause = pause.max(Duration::from_secs(wait.unwrap_or(0).min(10)));
                self.interpret(head.status, &body)
            });
            drop(slot);
            let may_pass = matches!(&reply, Err(Refusal { code: 0 | 429 | 500 | 502..=504, .. }));
            if !may_pass || attempt == ATTEMPTS || started.elapsed() >= DEADLINE {
                return reply;
            }
            attempt += 1;
            sleep(pause).await;
        }
    }

    fn interpret(&self, status: http::StatusCode, body: &[u8]) -> Reply<Value> {
        let answer = serde_json::from_slice::<Value>(body).ok().filter(Value::is_object);
        match answer {
            Some(answer) if status.is_success() => Ok(answer),
            Some(answer) if answer["kind"] == "Status" => Err(self.refusal(status.as_u16(), answer["message"].text())),
            _ if status == 401 || status.is_server_error() => Err(self.refusal(status.as_u16(), &status.to_string())),
            // A proxy's "not found" must not pass for a missing object.
            _ => Err(Refusal { code: 421, ..self.refusal(0, &format!("its answer ({status}) is not Kubernetes'")) }),
        }
    }

    fn set_clock(&self, date: Option<&str>) {
        let Some(date) = date.and_then(|date| jiff::fmt::rfc2822::parse(date).ok()) else { return };
        // The header is cut to whole seconds, so a clock that is about right is better left alone.
        let skew = date.timestamp().duration_since(Timestamp::now()).as_millis() as i64;
        self.skew.store(if (-2000..=0).contains(&skew) { 0 } else { skew }, Ordering::Relaxed);
    }

    /// The error for a connection that failed or broke.
    pub fn lost(&self, cause: &(dyn std::error::Error + 'static)) -> Refusal {
        let root = std::iter::successors(Some(cause), |cause| cause.source()).last().unwrap_or(cause);
        self.refusal(0, &root.to_string())
    }

    fn refusal(&self, code: u16, message: &str) -> Refusal {
        let (server, code) = (&self.access.server, meant(code, message));
        let error = match code {
            0 if message.contains("certificate") => Error::unavailable(format!("can't trust {server}: {message}"))
                .with_hint("give the cluster's certificate authority in `octoctl.ca` or the kubeconfig"),
            0 | 502 => Error::unavailable(format!("can't reach Kubernetes at {server}: {message}"))
                .with_hint("check the address and the network, then run the command again"),
            429 | 503 | 504 => Error::unavailable(format!("Kubernetes at {server} can't serve now: {message}"))
                .with_hint("run the command again in a moment"),
            400 | 422 if message.contains(UNFIT) || message.contains("strict decoding") => Error::failed(format!(
                "Kubernetes refused: {message}"
            ))
            .with_hint("check `octocompose.kubernetes.patch`; `octoctl render` shows the manifests that it gives"),
            401 => Error::failed(format!("{server} did not accept the credentials"))
                .with_hint("renew `octoctl.token`, or log in to the cluster again"),
            403 if message.contains("exceeded quota") => Error::failed(message).with_hint(QUOTA_HINT),
            403 if message.contains(" cannot ") => Error::failed(format!("a permission is missing: {message}"))
                .with_hint("have it granted to this account; docs/kubernetes.md has a Role with all that is needed"),
            404 => Error::not_found(message),
            _ => Error::failed(format!("Kubernetes refused: {message}")),
        };
        Refusal { code, error }
    }
}

const QUOTA_HINT: &str = "raise `octoctl.quota`, or ask for less";
const UNFIT: &str = "failed to create typed patch object";

/// The status that tells whether to try again. The server's own doesn't in these cases.
fn meant(code: u16, message: &str) -> u16 {
    let has = |words: &[&str]| words.iter().any(|word| message.contains(word));
    match code {
        // A new quota has not been counted yet, or the server has only just started.
        403 if has(&["status unknown for quota", "not yet ready to handle request"]) => 503,
        // Charging an object to a quota raced with another write to that quota.
        409 if has(&["cannot be fulfilled on resourcequotas"]) => 503,
        500 if has(&[UNFIT]) => 400,
        500 if has(&["etcdserver:", "rpc error:", "context deadline exceeded", "shutting down"]) => 503,
        _ => code,
    }
}

impl Call<'_> {
    fn request(&self) -> Reply<http::Request<Vec<u8>>> {
        let request = http::Request::builder().method(self.method.clone()).uri(&self.path);
        let request = request.header("accept", self.accept).header("user-agent", MANAGER);
        let built = match self.body {
            Some((format, body)) => request.header("content-type", format).body(encode_body(body)),
            None => request.body(vec![]),
        };
        built.map_err(|cause| Refusal { code: 400, error: Error::failed(cause) })
    }
}

/// JSON that is also YAML, as which the server reads an apply: that refuses or folds some characters unescaped.
pub(crate) fn encode_body(body: &Value) -> Vec<u8> {
    let mut text = String::new();
    for c in body.to_string().chars() {
        match c {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                text.push_str(&format!("\\u{:04x}", u32::from(c)));
            }
            _ => text.push(c),
        }
    }
    text.into_bytes()
}

pub(crate) fn namespace(name: &str) -> Value {
    let labels = json!({"app.kubernetes.io/managed-by": MANAGER});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

pub(crate) fn encode(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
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

#[cfg(test)]
mod tests {
    use super::meant;

    #[test]
    fn a_refusal_that_will_pass_is_told_from_one_that_will_not() {
        assert_eq!(meant(403, r#"secrets "a" is forbidden: status unknown for quota: q, resources: secrets"#), 503);
        assert_eq!(meant(403, r#"secrets "a" is forbidden: exceeded quota: q, requested: secrets=1"#), 403);
        assert_eq!(meant(409, r#"Operation cannot be fulfilled on resourcequotas "q": it has been modified"#), 503);
        assert_eq!(meant(409, r#"Operation cannot be fulfilled on leases.coordination.k8s.io "lock""#), 409);
        assert_eq!(meant(500, "etcdserver: leader changed"), 503);
    }
}

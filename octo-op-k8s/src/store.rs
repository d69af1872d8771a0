//! History and secrets as Secrets of the namespace, and the lock as a Lease.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use octo_core::store::{Lock, Store};
use octo_core::{Error, Result};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use crate::api::{Api, Kind, MANAGER, Reply, unless};
use crate::json::{Json, tidy};
use crate::names::{STORE, Scope};

/// How long a lease holds without being renewed.
const TERM: Duration = Duration::from_secs(10);
const RENEWAL: Duration = Duration::from_millis(500);
/// A holder gives up this long before others may take over.
const MARGIN: Duration = Duration::from_secs(1);
const MAX_STORED: usize = 1_000_000;
const MAX_UNPACKED: u64 = 256 << 20;
const HOLDER: &str = "octocompose.dev/holder";

pub(crate) struct NamespaceStore {
    pub api: Arc<Api>,
    pub scope: Arc<Scope>,
}

#[async_trait]
impl Store for NamespaceStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let name = self.scope.own_name(key);
        let Some(secret) = self.api.get(Kind::Secret, &name).await? else { return Ok(None) };
        let damaged = || Error::state(format!("the Secret {name} in the namespace {} is damaged", self.api.namespace));
        let packed = STANDARD.decode(secret["data"]["content.gz"].text()).map_err(|_| damaged())?;
        let mut content = vec![];
        GzDecoder::new(packed.as_slice()).take(MAX_UNPACKED).read_to_end(&mut content).map_err(|_| damaged())?;
        Ok(Some(content))
    }

    async fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        let mut packer = GzEncoder::new(vec![], Compression::default());
        let packed = packer.write_all(content).and_then(|()| packer.finish()).map_err(Error::state)?;
        if packed.len() > MAX_STORED {
            return Err(Error::state(format!("`{key}` is too big for a Secret: {} bytes compressed", packed.len()))
                .with_hint("move large files into an image or a volume, or split the stack"));
        }
        let body = json!({
            "metadata": {"labels": {STORE: "true"}},
            "type": "octocompose.dev/store.v1",
            "data": {"content.gz": STANDARD.encode(packed)},
        });
        let mut secret = self.scope.object(Kind::Secret, &self.scope.own_name(key), None, body);
        // Generated secrets last as long as the volumes, which outlive an owner.
        secret["metadata"]["ownerReferences"] = Value::Null;
        self.api.ensure_namespace().await?;
        self.api.apply(&tidy(secret)).await?;
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        Ok(self.api.delete(&json!({"kind": "Secret", "metadata": {"name": self.scope.own_name(key)}})).await?)
    }

    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>> {
        let lease =
            Lease { api: self.api.clone(), name: self.scope.own_name("lock"), id: octo_core::text::random_id() };
        let mut first_seen: Option<(Value, Instant)> = None;
        loop {
            let asked = Instant::now();
            let found = self.api.get(Kind::Lease, &lease.name).await?;
            if let Some(found) = found.as_ref().filter(|found| lease.is_anothers(found)) {
                // Only a renewal shows that a holder lives. One that has just taken over may be gone in a moment.
                first_seen.take_if(|(spec, _)| spec["holderIdentity"] != found["spec"]["holderIdentity"]);
                let (spec, since) = first_seen.get_or_insert_with(|| (found["spec"].clone(), Instant::now()));
                if *spec != found["spec"] {
                    return Err(Error::locked(found.annotation(HOLDER)));
                }
                // Holders write the server's time, give or take the seconds that the second margin allows for.
                let is_long_dead = spec["renewTime"].time().is_some_and(|at| at + TERM + 4 * MARGIN < self.api.now());
                if !is_long_dead && asked.saturating_duration_since(*since) < TERM {
                    sleep(RENEWAL / 4).await;
                    continue;
                }
            }
            let asked = Instant::now();
            if unless(&[409], self.claim(&lease, holder, found.as_ref()).await?)?.is_some() {
                return Ok(Box::new(HeldLease::renew(lease, asked)));
            }
        }
    }
}

impl NamespaceStore {
    /// Writes our name into the lease. The reply is a conflict if it is no longer as it was `found`.
    async fn claim(&self, lease: &Lease, holder: &str, found: Option<&Value>) -> Result<Reply<Value>> {
        let body = json!({
            "metadata": {
                "labels": {STORE: "true"},
                "annotations": {HOLDER: holder},
                "resourceVersion": found.map(|found| &found["metadata"]["resourceVersion"]),
            },
            "spec": {"holderIdentity": lease.id, "leaseDurationSeconds": TERM.as_secs(), "renewTime": lease.now()},
        });
        let object = tidy(self.scope.object(Kind::Lease, &lease.name, None, body));
        if found.is_some() {
            return Ok(self.api.patch(Kind::Lease, &lease.name, MANAGER, &object).await);
        }
        self.api.ensure_namespace().await?;
        Ok(self.api.create(&object).await)
    }
}

#[derive(Clone)]
struct Lease {
    api: Arc<Api>,
    name: String,
    /// Tells this holder from all others.
    id: String,
}

impl Lease {
    fn now(&self) -> String {
        format!("{:.6}", self.api.now())
    }

    fn is_anothers(&self, found: &Value) -> bool {
        !["", self.id.as_str()].contains(&found["spec"]["holderIdentity"].text())
    }

    /// Sets a field of the lease, if it is still ours.
    async fn set(&self, field: &str, value: &str) -> Reply<Value> {
        let patch = json!([
            {"op": "test", "path": "/spec/holderIdentity", "value": self.id},
            {"op": "replace", "path": format!("/spec/{field}"), "value": value},
        ]);
        self.api.patch(Kind::Lease, &self.name, MANAGER, &patch).await
    }

    /// Returns when the lease has been taken, or is about to run out.
    async fn keep(&self, mut renewed: Instant) {
        loop {
            sleep(RENEWAL).await;
            let asked = Instant::now();
            match timeout_at(renewed + TERM - MARGIN, self.set("renewTime", &self.now())).await {
                Ok(Ok(_)) => renewed = asked,
                Ok(Err(refusal)) if ![404, 422].contains(&refusal.code) && renewed.elapsed() < TERM - MARGIN => {}
                _ => return,
            }
        }
    }

    async fn free(self) {
        // If this fails, the lease runs out.
        let _ = tokio::time::timeout(TERM / 2, self.set("holderIdentity", "")).await;
    }
}

struct HeldLease {
    /// Taken when it is freed.
    lease: Option<Lease>,
    renewer: tokio::task::AbortHandle,
    /// Closed when the renewer ends.
    held: watch::Receiver<()>,
}

impl HeldLease {
    fn renew(lease: Lease, since: Instant) -> Self {
        let ((alive, held), kept) = (watch::channel(()), lease.clone());
        let renewer = tokio::spawn(async move {
            kept.keep(since).await;
            drop(alive);
        });
        Self { lease: Some(lease), renewer: renewer.abort_handle(), held }
    }
}

#[async_trait]
impl Lock for HeldLease {
    async fn release(mut self: Box<Self>) {
        self.renewer.abort();
        if let Some(lease) = self.lease.take() {
            lease.free().await;
        }
    }

    async fn lost(&self) {
        let _ = self.held.clone().changed().await;
    }
}

impl Drop for HeldLease {
    fn drop(&mut self) {
        self.renewer.abort();
        if let (Some(lease), Ok(runtime)) = (self.lease.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(lease.free());
        }
    }
}

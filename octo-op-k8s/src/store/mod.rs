//! History and secrets as Secrets of the namespace, and the lock as a Lease.

mod lease;

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::sync::Arc;

use async_trait::async_trait;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::ObjectMeta;
use octo_core::store::{Lock, Store};
use octo_core::text::dns_label;
use octo_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{Api, Kind, Listed, MANAGED_BY, MANAGER, Marks, unless};
use crate::names::{PART_OF, PROJECT, STACK, STORE, Scope, UNIT, annotate};
use crate::settings::Settings;

const MAX_STORED: usize = 1_000_000;
const MAX_UNPACKED: u64 = 256 << 20;
const CONTENT: &str = "content.gz";

#[derive(Clone)]
pub(crate) struct NamespaceStore {
    pub api: Arc<Api>,
    pub scope: Arc<Scope>,
}

#[async_trait]
impl Store for NamespaceStore {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let Some(secret) = self.api.get::<Secret>(&self.scope.own_name(key)).await? else { return Ok(None) };
        let packed = secret.data.as_ref().and_then(|data| data.get(CONTENT)).ok_or_else(|| self.damaged(key))?;
        let mut content = vec![];
        let unpacked = GzDecoder::new(packed.0.as_slice()).take(MAX_UNPACKED).read_to_end(&mut content);
        unpacked.map(|_| Some(content)).map_err(|_| self.damaged(key))
    }

    async fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        let mut packer = GzEncoder::new(vec![], Compression::default());
        let packed = packer.write_all(content).and_then(|()| packer.finish()).map_err(Error::state)?;
        if packed.len() > MAX_STORED {
            return Err(Error::state(format!("`{key}` is too big for a Secret: {} bytes compressed", packed.len()))
                .with_hint("move large files into an image or a volume, or split the stack"));
        }
        let secret = Secret {
            // Generated secrets last as long as the volumes, which outlive an owner.
            metadata: ObjectMeta { owner_references: None, ..self.meta(key) },
            type_: Some("octocompose.dev/store.v1".to_owned()),
            data: Some([(CONTENT.to_owned(), ByteString(packed))].into()),
            ..Secret::default()
        };
        self.api.ensure_namespace().await?;
        Ok(self.api.apply_stored(&secret).await?)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        Ok(self.api.delete(Listed { kind: Kind::Secret, meta: &self.meta(key) }).await?)
    }

    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>> {
        lease::acquire(self, holder).await
    }
}

impl NamespaceStore {
    fn meta(&self, key: &str) -> ObjectMeta {
        let mut meta = self.scope.meta(&self.scope.own_name(key), None);
        meta.labels.get_or_insert_default().insert(STORE.to_owned(), "true".to_owned());
        annotate(&mut meta, PROJECT, &self.scope.project);
        meta
    }

    fn damaged(&self, key: &str) -> Error {
        let name = self.scope.own_name(key);
        Error::state(format!("the Secret {name} in the namespace {} is damaged", self.api.namespace))
    }

    /// A document of the operator's own.
    pub async fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.get(key).await?.map(|bytes| serde_json::from_slice(&bytes).map_err(|_| self.damaged(key))).transpose()
    }

    pub async fn write(&self, key: &str, document: &(impl Serialize + Sync)) -> Result<()> {
        self.put(key, &serde_json::to_vec(document).map_err(Error::state)?).await
    }

    /// The projects with units that the same keys of `octoctl` lead to, were they named.
    pub async fn neighbours(&self) -> Result<Vec<String>> {
        let list = |kind, selector| self.api.list_everywhere(kind, selector);
        let (stored, services, jobs) =
            futures::try_join!(list(Kind::Secret, STORE), list(Kind::Service, UNIT), list(Kind::Job, UNIT))?;
        let place = |meta: &ObjectMeta| (meta.namespace.clone().unwrap_or_default(), meta.label(STACK).to_owned());
        let with_units = BTreeSet::from_iter(services.iter().chain(&jobs).map(place));
        let own = &self.scope;
        let settings = Settings { name: own.instance.clone(), ..Settings::default() };
        let shared = Some(own.namespace.as_str()).filter(|namespace| *namespace != dns_label(&own.project));
        let reached = |meta: &ObjectMeta| {
            let project = Some(meta.annotation(PROJECT)).filter(|name| !name.is_empty()).unwrap_or(meta.label(PART_OF));
            let scope = Scope::new(project, &settings, shared).ok()?;
            with_units.contains(&(scope.namespace, scope.id)).then(|| project.to_owned())
        };
        Ok(BTreeSet::from_iter(stored.iter().filter_map(reached)).into_iter().collect())
    }

    /// Deletes every document, the lock, and a namespace that was made for this deployment alone.
    pub async fn erase(&self) -> Result<()> {
        for key in self.keys_after("").await? {
            self.delete(&key).await?;
        }
        self.api.delete(Listed { kind: Kind::Lease, meta: &self.meta(lease::KEY) }).await?;
        let is_own = |found: &Namespace| found.metadata.label(MANAGED_BY) == MANAGER;
        let may_be_own = self.scope.namespace == dns_label(&self.scope.project);
        let found = if may_be_own { unless(&[403], self.api.find_namespace().await)?.flatten() } else { None };
        if found.as_ref().is_some_and(is_own) && !self.has_neighbours().await? {
            let delete = |client| async move {
                kube::Api::<Namespace>::all(client).delete(&self.scope.namespace, &Default::default()).await
            };
            unless(&[404], self.api.call(delete).await)?;
        }
        Ok(())
    }

    /// Whether the namespace has another's workloads, claims or history.
    async fn has_neighbours(&self) -> Result<bool> {
        let others = format!("{STACK}!={}", self.scope.id);
        let stores = format!("{STORE},{others}");
        for (kind, selector) in [(Kind::Secret, &stores), (Kind::Pod, &others), (Kind::PersistentVolumeClaim, &others)]
        {
            if !self.api.list_metadata(kind, selector).await?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What follows `prefix` in each key that begins with it.
    pub async fn keys_after(&self, prefix: &str) -> Result<Vec<String>> {
        let secrets = self.api.list_metadata(Kind::Secret, &format!("{STACK}={},{STORE}", self.scope.id)).await?;
        let prefix = self.scope.own_name(prefix);
        Ok(secrets.iter().filter_map(|secret| Some(secret.name().strip_prefix(&prefix)?.to_owned())).collect())
    }
}

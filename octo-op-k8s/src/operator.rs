//! The operator: one deployment in one namespace.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures::stream::BoxStream;
use jiff::Timestamp;
use octo_core::deferred::MASK;
use octo_core::event::Reporter;
use octo_core::model::{Stack, Volume};
use octo_core::operator::{
    Capabilities, Command, Destination, Finding, Granularity, Identity, InstanceRef, Io, Layout, LogOptions, LogStream,
    Operator, Prepare, PrepareMode, Prepared, Removal, Route, Unit, UnitSpec,
};
use octo_core::store::Store;
use octo_core::{Error, Result};
use serde_json::Value;

use crate::api::{self, Api, Kind};
use crate::json::Json;
use crate::manifest::{self, Inputs, bound, network};
use crate::names::{Scope, VOLUME};
use crate::snapshot::{Snapshot, Snapshots};
use crate::status::{self, Evidence};
use crate::store::NamespaceStore;
use crate::watch::Alarm;
use crate::{check, forward, logs};

pub(crate) struct Cluster {
    pub api: Arc<Api>,
    pub scope: Arc<Scope>,
    pub snapshots: Snapshots,
    /// When the latest change began.
    began: tokio::sync::Mutex<Option<Timestamp>>,
    alarm: Alarm,
}

impl Cluster {
    pub fn new(api: Api, scope: Scope) -> Self {
        let (api, scope) = (Arc::new(api), Arc::new(scope));
        Self { api, scope, snapshots: Snapshots::default(), began: Default::default(), alarm: Alarm::default() }
    }

    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        self.snapshots.fresh(&self.api, &self.scope).await
    }

    /// All that these units become, each object once.
    fn objects(&self, units: &[UnitSpec]) -> Result<Vec<Value>> {
        let mut objects = vec![api::namespace(&self.scope.namespace)];
        objects.extend(manifest::shared(&self.scope));
        for unit in units.iter().filter(|unit| !manifest::is_sidecar(unit)) {
            let inputs = Inputs { bound: bound::read_all(&self.scope, unit)?, ..Inputs::default() };
            let made = manifest::translate(&self.scope, unit, &inputs)?;
            objects.extend(made.claims.into_iter().chain(made.parts).chain([made.workload]));
        }
        let mut seen = BTreeSet::new();
        objects.retain(|object| seen.insert(manifest::reference(object)));
        Ok(objects)
    }
}

/// A Secret with masks in it would apply, and its pods would run with those as their passwords.
fn is_withheld(object: &Value, units: &[UnitSpec]) -> bool {
    Kind::of(object) == Kind::Secret && units.iter().any(|unit| unit.masked)
}

/// A Secret's name and keys, each with the secrets that it is made from.
fn describe_secret(secret: &Value) -> String {
    let describe = |(key, content): (&String, &Value)| {
        let text = STANDARD.decode(content.text()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let masks = text.iter().flat_map(|text| text.split(MASK).skip(1));
        let names: Vec<&str> = masks.filter_map(|rest| Some(rest.strip_prefix('[')?.split_once(']')?.0)).collect();
        match names.as_slice() {
            [] if key.starts_with(bound::KEY_PREFIX) => format!("{key} (a bound file)"),
            [] => key.clone(),
            names => format!("{key} (made from {})", names.join(", ")),
        }
    };
    let keys: Vec<String> = secret["data"].as_object().into_iter().flatten().map(describe).collect();
    format!("{} with the keys {}", manifest::reference(secret), keys.join(", "))
}

#[async_trait]
impl Operator for Cluster {
    fn capabilities(&self) -> Capabilities {
        let mut can = Capabilities::default();
        can.granularity = Granularity::Workload;
        (can.images, can.restarts, can.health, can.exec, can.watch) = (true, true, true, true, true);
        (can.sidecars, can.external_secrets, can.schedules) = (true, true, true);
        can.limits = check::limits();
        can
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        let (snapshot, mut evidence) = (self.snapshot().await?, Evidence::none(&self.api));
        if status::workloads(&snapshot, &evidence).any(|workload| workload.is_unsettled()) {
            let began = *self.began.lock().await;
            evidence = Evidence::gather(&self.api, &self.scope, began).await?;
            self.alarm.set();
        }
        let mut units: Vec<Unit> =
            status::workloads(&snapshot, &evidence).flat_map(|workload| workload.units()).collect();
        units.sort_by(|a, b| a.identity.name.cmp(&b.identity.name));
        // A service that is becoming a sidecar, or ceasing to be one, is in two workloads for a moment.
        units.dedup_by(|a, b| a.identity.name == b.identity.name);
        Ok(units)
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        self.apply_unit(unit).await
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        self.stop_unit(&unit.name, &*self.snapshot().await?).await
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        self.remove_unit(&unit.name, &*self.snapshot().await?).await
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        logs::read(&self.api, instance, options).await
    }

    fn destination(&self) -> Destination {
        let (server, namespace) = (&self.api.access.server, &self.scope.namespace);
        let instance = self.scope.instance.as_deref();
        let parts = [
            Some(server.clone()),
            Some(format!("namespace {namespace}")),
            instance.map(|name| format!("instance {name}")),
        ];
        let label: Vec<String> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
        Destination::new(format!("{server} {namespace} {}", instance.unwrap_or_default()).trim_end(), label.join(", "))
    }

    fn layout(&self) -> Option<Layout> {
        let workload = format!("{}{{service}}", self.scope.prefix());
        Some(Layout::network(format!("{workload}-{{replica}}.{}", network::pods_service(&workload)), true))
    }

    fn check(&self, stack: &Stack, services: &[&str]) -> Vec<Finding> {
        check::findings(&self.scope, stack, services)
    }

    async fn prepare(&self, request: &Prepare, _: &Reporter) -> Result<Prepared> {
        if request.service.build.is_some() && matches!(request.mode, PrepareMode::Build | PrepareMode::BuildAndPush) {
            return Err(Error::unsupported(format!("Kubernetes can't build the image of `{}`", request.name))
                .with_hint(check::BUILD_HINT));
        }
        Ok(Prepared::default())
    }

    async fn begin(&self, units: &[UnitSpec]) -> Result<()> {
        self.begin_change(units).await?;
        *self.began.lock().await = Some(self.api.now());
        Ok(())
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        let claims = Snapshot::take(&self.api, &self.scope.selector(), &[Kind::PersistentVolumeClaim]).await?;
        let claims = claims.all(Kind::PersistentVolumeClaim).iter().filter(|claim| !claim.is_deleted());
        Ok(claims.map(|claim| claim.annotation(VOLUME).to_owned()).collect::<BTreeSet<_>>().into_iter().collect())
    }

    async fn lacks_volume(&self, key: &str, volume: &Volume) -> Result<bool> {
        // Replicas' claims have other names, and one that was made by hand has no label.
        let is_listed = self.volumes().await?.iter().any(|listed| listed == key);
        let name = manifest::storage::claim_name(&self.scope, key, volume);
        Ok(!is_listed && self.api.get(Kind::PersistentVolumeClaim, &name).await?.is_none_or(|claim| claim.is_deleted()))
    }

    fn volume_name(&self, key: &str, volume: &Volume) -> String {
        let name = manifest::storage::claim_name(&self.scope, key, volume);
        if volume.octocompose.per_replica { format!("{name}-*") } else { name }
    }

    async fn remove_volume(&self, key: &str, volume: &Volume) -> Result<Removal> {
        Ok(if self.remove_claims(key, volume).await? { Removal::Deleted } else { Removal::Absent })
    }

    async fn teardown(&self, _volumes: bool) -> Result<()> {
        self.remove_rest().await
    }

    async fn exec(&self, instance: &InstanceRef, command: &Command, io: Io) -> Result<i32> {
        self.exec_in(instance, command, io).await
    }

    async fn run(&self, unit: &UnitSpec, io: Io) -> Result<i32> {
        self.run_attached(unit, io).await
    }

    async fn reach(&self, instance: &InstanceRef, port: u16) -> Result<Route> {
        forward::open(self.api.clone(), status::pod_name(&instance.id), port).await
    }

    fn render(&self, units: &[UnitSpec]) -> Result<Vec<Value>> {
        let mut objects = self.objects(units)?;
        objects.retain(|object| !is_withheld(object, units));
        Ok(objects)
    }

    fn withheld(&self, units: &[UnitSpec]) -> Result<Vec<String>> {
        // The controller renders a Stack only to check it.
        let objects = if self.scope.owner.is_some() { vec![] } else { self.objects(units)? };
        Ok(objects.iter().filter(|object| is_withheld(object, units)).map(describe_secret).collect())
    }

    async fn watch(&self) -> Result<BoxStream<'static, ()>> {
        crate::watch::changes(&self.api, &self.scope, &self.alarm).await
    }

    fn store(&self) -> Option<Arc<dyn Store>> {
        Some(Arc::new(NamespaceStore { api: self.api.clone(), scope: self.scope.clone() }))
    }
}

//! Stands between the engine and its backends and store: kills it, fails its writes, and judges each of its calls.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use futures::stream::BoxStream;
use tokio::sync::Notify;

use crate::model::Map;
use crate::operator::{
    Capabilities, Command, Context, Granularity, Identity, InstanceRef, Io, Layout, LogOptions, LogStream, Operator,
    OperatorFactory, Role, Unit, UnitSpec,
};
use crate::store::{Lock, Store};
use crate::testing::Memory;
use crate::{Error, Result, locked};

/// What goes wrong in one command, after so many effects.
#[derive(Clone, Copy, Debug, Default)]
pub enum Mishap {
    #[default]
    None,
    Kill(usize),
    /// The store refuses all further writes.
    FullDisk(usize),
    FailedCall(usize),
}

#[derive(Default)]
pub struct Books {
    pub mishap: Mishap,
    pub has_struck: bool,
    pub violations: Vec<String>,
    pub stopped_by_hand: BTreeSet<String>,
    /// The lines of the migrations' log that a restore of the data has undone.
    pub undone_migrations: BTreeSet<usize>,
    /// The units whose hook has run since they were last started.
    pub hooked: BTreeSet<String>,
    /// After so many more reads of the store, one gets no answer.
    pub reads_before_outage: Option<usize>,
    documents: Map<Vec<u8>>,
    is_locked: bool,
}

#[derive(Clone)]
pub struct Referee {
    pub near: Memory,
    pub far: Memory,
    pub killed: Arc<Notify>,
    books: Arc<Mutex<Books>>,
}

impl Referee {
    pub fn new(granularity: Granularity) -> Self {
        let backend = |name: &str| {
            let memory = Memory::new(granularity).named(name).with_layout(Layout::network("{service}", false));
            memory.with_capabilities(|can| can.images = true)
        };
        Self { near: backend("near"), far: backend("far"), killed: Arc::default(), books: Arc::default() }
    }

    pub fn books(&self) -> MutexGuard<'_, Books> {
        locked(&self.books)
    }

    pub fn factory(&self, backend: &Memory) -> impl OperatorFactory + use<> {
        Factory { referee: self.clone(), backend: backend.clone() }
    }

    pub fn running(&self, service: &str) -> Vec<UnitSpec> {
        let mut running = self.near.running(service);
        running.extend(self.far.running(service));
        running.retain(|unit| unit.identity.role.is_member());
        running
    }

    /// The versions of `api` whose migration has run, in order.
    pub fn migrations(&self) -> Vec<String> {
        self.near.file("migrated").unwrap_or_default().lines().map(str::to_owned).collect()
    }

    /// A point at which the process may die, or a call fail.
    async fn point(&self, is_write: bool) -> Result<()> {
        let mishap = {
            let books = &mut *self.books();
            match &mut books.mishap {
                Mishap::Kill(left @ 1..) | Mishap::FullDisk(left @ 1..) | Mishap::FailedCall(left @ 1..) => {
                    *left -= 1;
                    return Ok(());
                }
                Mishap::None => return Ok(()),
                Mishap::FullDisk(_) if !is_write => return Ok(()),
                Mishap::FailedCall(_) if is_write || books.has_struck => return Ok(()),
                _ => books.has_struck = true,
            }
            books.mishap
        };
        match mishap {
            Mishap::FullDisk(_) => Err(Error::state("the disk is full")),
            Mishap::FailedCall(_) => Err(Error::failed("the call has failed")),
            Mishap::Kill(_) | Mishap::None => {
                self.killed.notify_one();
                std::future::pending().await
            }
        }
    }

    async fn effect<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.point(false).await?;
        let result = call.await;
        self.point(false).await.and(result)
    }

    /// The other units that may hold a port or a volume. A workload's backend keeps its own two versions apart.
    fn rivals(&self, unit: &UnitSpec) -> Vec<UnitSpec> {
        let others = ["db", "worker", "mailer"].into_iter().flat_map(|other| self.running(other));
        others.filter(|other| other.identity.name != unit.identity.name).collect()
    }

    fn judge_start(&self, unit: &UnitSpec) {
        let service = &unit.identity.service;
        let version = version_of(unit);
        let mut faults = vec![];
        let is_step_running = || self.near.running("api").iter().any(|other| other.identity.role == Role::Step);
        if unit.identity.role == Role::Step {
            let stops_edge = unit.service.environment["STOPS"].as_ref().is_some_and(|stops| stops.contains("edge"));
            let is_beside = !self.running("worker").is_empty() || (stops_edge && !self.running("edge").is_empty());
            faults.extend(is_beside.then_some("a migration began beside what it stops"));
        } else {
            let undone = self.books().undone_migrations.clone();
            let is_migrated =
                || self.migrations().iter().enumerate().any(|(at, it)| *it == version && !undone.contains(&at));
            faults.extend((service == "api" && !is_migrated()).then_some("it started without its migration"));
            faults.extend((service == "worker" && is_step_running()).then_some("it started during a migration"));
            faults.extend(self.books().stopped_by_hand.contains(service).then_some("it was stopped by hand"));
        }
        for other in self.rivals(unit) {
            let shares_volume = unit.volumes.keys().any(|key| other.volumes.contains_key(key));
            faults.extend(shares_volume.then_some("a volume got a second writer"));
        }
        self.books().violations.extend(faults.into_iter().map(|fault| format!("{service} {version}: {fault}")));
    }
}

pub fn version_of(unit: &UnitSpec) -> String {
    unit.service.environment.get("V").cloned().flatten().unwrap_or_default()
}

struct Factory {
    referee: Referee,
    backend: Memory,
}

#[async_trait]
impl OperatorFactory for Factory {
    fn name(&self) -> &str {
        self.backend.name()
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        Ok(Arc::new(Watched { referee: self.referee.clone(), inner: self.backend.open(context).await? }))
    }
}

struct Watched {
    referee: Referee,
    inner: Arc<dyn Operator>,
}

#[async_trait]
impl Operator for Watched {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn layout(&self) -> Option<Layout> {
        self.inner.layout()
    }

    fn store(&self) -> Option<Arc<dyn Store>> {
        Some(Arc::new(self.referee.clone()))
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        self.inner.observe().await
    }

    /// Replicas narrow their looks and workloads don't, so that both ways are simulated.
    async fn observe_services(&self, services: &[String]) -> Result<Option<Vec<Unit>>> {
        if self.capabilities().granularity == Granularity::Workload {
            return Ok(None);
        }
        let mut units = self.observe().await?;
        units.retain(|unit| services.contains(&unit.identity.service));
        Ok(Some(units))
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        let judged = async {
            let has_port = unit.identity.name != unit.identity.service && !unit.service.ports.is_empty();
            if has_port && self.referee.rivals(unit).iter().any(|other| other.service.ports == unit.service.ports) {
                return Err(Error::failed("its port is taken"));
            }
            self.referee.judge_start(unit);
            self.referee.books().hooked.remove(&unit.identity.name);
            self.inner.apply(unit).await
        };
        self.referee.effect(judged).await
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        self.referee.effect(self.inner.stop(unit)).await
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        self.referee.effect(self.inner.remove(unit)).await
    }

    async fn exec(&self, instance: &InstanceRef, command: &Command, io: Io) -> Result<i32> {
        match command.argv[0].as_str() {
            "true" | "false" => self.inner.exec(instance, command, io).await,
            // The action's own status says whether it took effect, so only a kill can come after it.
            "sh" => {
                self.referee.point(false).await?;
                let status = self.inner.exec(instance, command, io).await;
                let _ = self.referee.point(true).await;
                status
            }
            _ => {
                let hook = async { Ok(self.referee.books().hooked.insert(instance.unit.name.clone())) };
                self.referee.effect(hook).await.map(|_| 0)
            }
        }
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        self.inner.logs(instance, options).await
    }

    async fn watch(&self) -> Result<BoxStream<'static, ()>> {
        self.inner.watch().await
    }
}

#[async_trait]
impl Store for Referee {
    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let books = &mut *self.books();
        let is_lost = books.reads_before_outage == Some(0);
        books.reads_before_outage = books.reads_before_outage.and_then(|left| left.checked_sub(1));
        if is_lost {
            Err(Error::unavailable("the store doesn't answer"))
        } else {
            Ok(books.documents.get(key).cloned())
        }
    }

    async fn put(&self, key: &str, content: &[u8]) -> Result<()> {
        self.point(true).await?;
        self.books().documents.insert(key.to_owned(), content.to_vec());
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.point(true).await?;
        self.books().documents.remove(key);
        Ok(())
    }

    async fn lock(&self, holder: &str) -> Result<Box<dyn Lock>> {
        if std::mem::replace(&mut self.books().is_locked, true) {
            return Err(Error::locked(holder));
        }
        Ok(Box::new(Held(self.clone())))
    }
}

struct Held(Referee);

#[async_trait]
impl Lock for Held {
    async fn release(self: Box<Self>) {}
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.books().is_locked = false;
    }
}

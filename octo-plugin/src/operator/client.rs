//! The engine's side: an [`Operator`] that asks a program.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use octo_core::event::Reporter;
use octo_core::model::{Stack, Volume};
use octo_core::operator::{
    AnonymousVolume, Capabilities, Command, Context, Destination, Finding, Identity, InstanceRef, Io, Layout,
    LogOptions, LogStream, Operator, OperatorFactory, Prepare, Prepared, Removal, Retained, Route, Stray, Unit,
    UnitSpec,
};
use octo_core::store::Store;
use octo_core::{Error, Result, async_trait};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::connection::{Call, Connection};
use super::host::Host;
use super::wire::{Event, Open, Opened, Page, Request, VERSION};
use super::{stdio, store};
use crate::locked;

/// The pause after a page of a followed log that had no lines.
const LOG_POLL: Duration = Duration::from_millis(200);

pub(crate) struct Executable {
    name: String,
    path: PathBuf,
    /// Known once the program has been opened.
    secret_keys: OnceLock<Vec<&'static str>>,
}

impl Executable {
    pub fn new(name: &str, path: PathBuf) -> Self {
        Self { name: name.to_owned(), path, secret_keys: OnceLock::new() }
    }
}

#[async_trait]
impl OperatorFactory for Executable {
    fn name(&self) -> &str {
        &self.name
    }

    fn secret_keys(&self) -> &[&str] {
        self.secret_keys.get().map_or(&[], Vec::as_slice)
    }

    async fn open(&self, context: &Context) -> Result<Arc<dyn Operator>> {
        let open = Open {
            protocol: VERSION,
            project: context.project.clone(),
            operator: if context.operator.is_empty() { &self.name } else { &context.operator }.clone(),
            dir: context.dir.clone(),
            state_dir: context.state_dir.clone(),
            environment: context.environment.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            keys: context.keys.clone(),
        };
        let (connection, opened) = handshake(&self.path, &open).await?;
        self.secret_keys.get_or_init(|| opened.secret_keys.iter().map(|key| &*key.clone().leak()).collect());
        let host = Host::new(context, &opened).map_err(|error| malformed_opening(error, &open))?;
        let (path, connection, restarting) = (self.path.clone(), Mutex::new(connection), tokio::sync::Mutex::new(()));
        Ok(Arc::new(Remote { program: Arc::new(Program { path, open, connection, restarting }), opened, host }))
    }
}

async fn handshake(path: &std::path::Path, open: &Open) -> Result<(Arc<Connection>, Opened)> {
    let connection = Connection::start(path, open).await?;
    let answer: Value = connection.call(&Request::Open(open.clone())).await?;
    let name = &open.operator;
    if answer["protocol"] != VERSION {
        let message =
            format!("the operator `{name}` speaks protocol {}, and this program {VERSION}", answer["protocol"]);
        return Err(Error::unsupported(message).with_hint("upgrade the older of the two"));
    }
    Ok((connection, super::wire::decode(answer).map_err(|error| malformed_opening(error, open))?))
}

fn malformed_opening(error: Error, open: &Open) -> Error {
    error.context(format!("the operator `{}` gave a malformed answer to `open`", open.operator))
}

/// The operator's program. One that has failed is started again by the next call.
pub(super) struct Program {
    path: PathBuf,
    open: Open,
    connection: Mutex<Arc<Connection>>,
    restarting: tokio::sync::Mutex<()>,
}

impl Program {
    pub async fn send(&self, request: &Request) -> Result<Call> {
        let _alone = self.restarting.lock().await;
        if locked(&self.connection).is_broken() {
            let (connection, _) = handshake(&self.path, &self.open).await?;
            *locked(&self.connection) = connection;
        }
        locked(&self.connection).send(request)
    }

    pub async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        self.send(&request).await?.answer().await
    }

    /// A call whose result doesn't matter.
    pub async fn order(&self, request: Request) -> Result<()> {
        self.call::<IgnoredAny>(request).await.map(drop)
    }

    /// A call for which the operator keeps something until the [`Call`] is dropped.
    pub async fn hold<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Call)> {
        let mut call = self.send(&request).await?;
        call.holds = true;
        Ok((call.answer().await?, call))
    }

    fn call_blocking<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let connection = locked(&self.connection).clone();
        connection.send(&request)?.answer_blocking()
    }

    async fn attached(&self, request: Request, io: Io) -> Result<i32> {
        let mut call = self.send(&request).await?;
        if let Some(events) = call.events.take() {
            stdio::attach(call.id, &call.connection.outbox, events, io).await;
        }
        call.answer().await
    }
}

struct Remote {
    program: Arc<Program>,
    opened: Opened,
    host: Option<Host>,
}

impl Remote {
    /// The trait's own default, if the program doesn't have `method`.
    fn fallback(&self, method: &str) -> Option<Defaults<'_>> {
        (!self.opened.methods.iter().any(|known| known == method)).then_some(Defaults(self))
    }

    async fn prepare_host(&self, unit: &UnitSpec) -> Result<()> {
        match &self.host {
            Some(host) => host.prepare(unit).await,
            None => Ok(()),
        }
    }
}

#[async_trait]
impl Operator for Remote {
    fn capabilities(&self) -> Capabilities {
        self.opened.capabilities.clone()
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        self.program.call(Request::Observe {}).await
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        self.prepare_host(unit).await?;
        self.program.order(Request::Apply { unit: Box::new(unit.clone()) }).await
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        self.program.order(Request::Stop { unit: unit.clone() }).await
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        if let Some(host) = &self.host {
            // The unit goes last: as long as it is observed, the engine knows that there is more to remove.
            self.stop(unit).await?;
            host.clear(unit)?;
        }
        self.program.order(Request::Remove { unit: unit.clone() }).await
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        if let Some(output) = self.host.as_ref().and_then(|host| host.output(&instance.unit)) {
            return output.read(options);
        }
        let (instance, options) = (instance.clone(), options.clone());
        let request = move |cursor| Request::Logs { instance: instance.clone(), options: options.clone(), cursor };
        let (Page { lines, cursor }, first) = self.program.hold(request(None)).await?;
        let rest = stream::try_unfold((cursor, first), move |(cursor, first)| {
            let next = cursor.map(|cursor| request(Some(cursor)));
            async move {
                let Some(next) = next else { return Ok::<_, Error>(None) };
                let Page { lines, cursor } = first.connection.call(&next).await?;
                if lines.is_empty() && cursor.is_some() {
                    tokio::time::sleep(LOG_POLL).await;
                }
                Ok(Some((stream::iter(lines).map(Ok), (cursor, first))))
            }
        });
        Ok(stream::iter(lines).map(Ok).chain(rest.try_flatten()).boxed())
    }

    fn destination(&self) -> Destination {
        self.opened.destination.clone().unwrap_or_else(|| Defaults(self).destination())
    }

    fn layout(&self) -> Option<Layout> {
        self.opened.layout.clone()
    }

    fn check(&self, stack: &Stack, services: &[&str]) -> Vec<Finding> {
        if let Some(default) = self.fallback("check") {
            return default.check(stack, services);
        }
        let services = services.iter().map(|name| (*name).to_owned()).collect();
        self.program.call_blocking(Request::Check { stack: Box::new(stack.clone()), services }).unwrap_or_else(
            |error| {
                let hint =
                    error.details().iter().map(String::as_str).chain(error.hint()).collect::<Vec<_>>().join("\n");
                vec![Finding::error(&["octoctl", "operator"], error.message(), hint)]
            },
        )
    }

    async fn prepare(&self, request: &Prepare, reporter: &Reporter) -> Result<Prepared> {
        if let Some(default) = self.fallback("prepare") {
            return default.prepare(request, reporter).await;
        }
        let mut call = self.program.send(&Request::Prepare { request: Box::new(request.clone()) }).await?;
        let events = call.events.take();
        let report = async {
            let Some(mut events) = events else { return };
            while let Some(event) = events.recv().await {
                match event {
                    Event::Note { text } => reporter.note(text),
                    Event::Warning { warning } => reporter.warn(warning),
                    Event::Transfer { subject, done, total } => reporter.transfer(&subject, done, total),
                    _ => {}
                }
            }
        };
        futures::future::join(call.answer(), report).await.0
    }

    async fn build_bases(&self, stack: &Stack, service: &str) -> Result<Vec<String>> {
        match self.fallback("build_bases") {
            Some(default) => default.build_bases(stack, service).await,
            None => {
                self.program.call(Request::BuildBases { stack: Box::new(stack.clone()), service: service.into() }).await
            }
        }
    }

    async fn retain(&self, kept: &[Retained]) -> Result<()> {
        match self.fallback("retain") {
            Some(default) => default.retain(kept).await,
            None => self.program.order(Request::Retain { kept: kept.to_vec() }).await,
        }
    }

    async fn begin(&self, units: &[UnitSpec]) -> Result<()> {
        match self.fallback("begin") {
            Some(default) => default.begin(units).await,
            None => self.program.order(Request::Begin { units: units.to_vec() }).await,
        }
    }

    async fn create(&self, unit: &UnitSpec) -> Result<()> {
        match self.fallback("create") {
            Some(default) => default.create(unit).await,
            None => {
                self.prepare_host(unit).await?;
                self.program.order(Request::Create { unit: Box::new(unit.clone()) }).await
            }
        }
    }

    async fn signal(&self, instance: &InstanceRef, signal: i32) -> Result<()> {
        match self.fallback("signal") {
            Some(default) => default.signal(instance, signal).await,
            None => self.program.order(Request::Signal { instance: instance.clone(), signal }).await,
        }
    }

    async fn set_paused(&self, instance: &InstanceRef, paused: bool) -> Result<()> {
        match self.fallback("set_paused") {
            Some(default) => default.set_paused(instance, paused).await,
            None => self.program.order(Request::SetPaused { instance: instance.clone(), paused }).await,
        }
    }

    async fn usage(&self, instance: &InstanceRef) -> Result<octo_core::operator::Usage> {
        match self.fallback("usage") {
            Some(default) => default.usage(instance).await,
            None => self.program.call(Request::Usage { instance: instance.clone() }).await,
        }
    }

    async fn resume(&self, unit: &Identity) -> Result<()> {
        match self.fallback("resume") {
            Some(default) => default.resume(unit).await,
            None => self.program.order(Request::Resume { unit: unit.clone() }).await,
        }
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        match self.fallback("volumes") {
            Some(default) => default.volumes().await,
            None => self.program.call(Request::Volumes {}).await,
        }
    }

    async fn lacks_volume(&self, key: &str, volume: &Volume) -> Result<bool> {
        match self.fallback("lacks_volume") {
            Some(default) => default.lacks_volume(key, volume).await,
            None => {
                self.program.call(Request::LacksVolume { key: key.to_owned(), volume: Box::new(volume.clone()) }).await
            }
        }
    }

    async fn remove_volume(&self, key: &str, volume: &Volume) -> Result<Removal> {
        match self.fallback("remove_volume") {
            Some(default) => default.remove_volume(key, volume).await,
            None => {
                self.program.call(Request::RemoveVolume { key: key.to_owned(), volume: Box::new(volume.clone()) }).await
            }
        }
    }

    async fn anonymous_volumes(&self) -> Result<Vec<AnonymousVolume>> {
        match self.fallback("anonymous_volumes") {
            Some(default) => default.anonymous_volumes().await,
            None => self.program.call(Request::AnonymousVolumes {}).await,
        }
    }

    async fn remove_anonymous_volume(&self, name: &str) -> Result<bool> {
        match self.fallback("remove_anonymous_volume") {
            Some(default) => default.remove_anonymous_volume(name).await,
            None => self.program.call(Request::RemoveAnonymousVolume { name: name.to_owned() }).await,
        }
    }

    async fn strays(&self) -> Result<Vec<Stray>> {
        match self.fallback("strays") {
            Some(default) => default.strays().await,
            None => self.program.call(Request::Strays {}).await,
        }
    }

    fn withheld(&self, units: &[UnitSpec]) -> Result<Vec<String>> {
        match self.fallback("withheld") {
            Some(default) => default.withheld(units),
            None => self.program.call_blocking(Request::Withheld { units: units.to_vec() }),
        }
    }

    async fn teardown(&self, volumes: bool) -> Result<()> {
        match self.fallback("teardown") {
            Some(default) => default.teardown(volumes).await,
            None => self.program.order(Request::Teardown { volumes }).await,
        }
    }

    async fn exec(&self, instance: &InstanceRef, command: &Command, io: Io) -> Result<i32> {
        if !self.opened.capabilities.exec {
            return Defaults(self).exec(instance, command, io).await;
        }
        let request = Request::Exec { instance: instance.clone(), command: command.clone(), io: stdio::streams(&io) };
        self.program.attached(request, io).await
    }

    async fn run(&self, unit: &UnitSpec, io: Io) -> Result<i32> {
        match self.fallback("run") {
            Some(default) => default.run(unit, io).await,
            None => {
                self.prepare_host(unit).await.map_err(Error::without_process)?;
                self.program.attached(Request::Run { unit: Box::new(unit.clone()), io: stdio::streams(&io) }, io).await
            }
        }
    }

    async fn reach(&self, instance: &InstanceRef, port: u16) -> Result<Route> {
        if let Some(default) = self.fallback("reach") {
            return default.reach(instance, port).await;
        }
        let (route, call): (Route, _) = self.program.hold(Request::Reach { instance: instance.clone(), port }).await?;
        let mut held = Route::relayed(route.host, route.port, call);
        held.relayed = route.relayed;
        Ok(held)
    }

    fn render(&self, units: &[UnitSpec]) -> Result<Vec<Value>> {
        match self.fallback("render") {
            Some(default) => default.render(units),
            None => self.program.call_blocking(Request::Render { units: units.to_vec() }),
        }
    }

    async fn watch(&self) -> Result<BoxStream<'static, ()>> {
        if !self.opened.capabilities.watch {
            return Defaults(self).watch().await;
        }
        let (IgnoredAny, watch) = self.program.hold(Request::Watch {}).await?;
        let changes = stream::unfold(watch, |watch| async move {
            let changed = watch.connection.call(&Request::Changed { watch: watch.id }).await;
            (changed == Ok(true)).then_some(((), watch))
        });
        Ok(changes.boxed())
    }

    fn store(&self) -> Option<Arc<dyn Store>> {
        self.opened.store.then(|| Arc::new(store::RemoteStore(self.program.clone())) as _)
    }
}

/// An operator with only the required methods of another.
struct Defaults<'a>(&'a Remote);

#[async_trait]
impl Operator for Defaults<'_> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    async fn observe(&self) -> Result<Vec<Unit>> {
        self.0.observe().await
    }

    async fn apply(&self, unit: &UnitSpec) -> Result<()> {
        self.0.apply(unit).await
    }

    async fn stop(&self, unit: &Identity) -> Result<()> {
        self.0.stop(unit).await
    }

    async fn remove(&self, unit: &Identity) -> Result<()> {
        self.0.remove(unit).await
    }

    async fn logs(&self, instance: &InstanceRef, options: &LogOptions) -> Result<LogStream> {
        self.0.logs(instance, options).await
    }
}

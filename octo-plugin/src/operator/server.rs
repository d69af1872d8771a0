//! The operator's side: answers the protocol from a Rust [`Operator`].

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Write};
use std::os::fd::AsFd;
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use octo_core::event::{Progress, Reporter};
use octo_core::operator::{Context, LogStream, Operator, OperatorFactory, Route};
use octo_core::store::{Lock, Store};
use octo_core::{Error, Result};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use super::stdio::{self, alongside};
use super::wire::{self, Bytes, Event, Message, OPTIONAL, Open, Opened, Outbox, Page, Request, VERSION, encode};
use crate::locked;

/// How often a long call says that it is still in hand, and the longest wait for a log's next line.
const HEARTBEAT: Duration = Duration::from_secs(1);
const PAGE_BYTES: usize = 256 << 10;

/// Runs `factory`'s operator as an executable one, until the engine closes stdin. It is a whole `main`:
///
/// ```no_run
/// # fn factory() -> impl octo_core::operator::OperatorFactory { struct F;
/// # #[octo_core::async_trait] impl octo_core::operator::OperatorFactory for F { fn name(&self) -> &str { "f" }
/// # async fn open(&self, _: &octo_core::operator::Context)
/// # -> octo_core::Result<std::sync::Arc<dyn octo_core::operator::Operator>> { unreachable!() } } F }
/// fn main() -> std::process::ExitCode {
///     octo_plugin::operator::serve(factory())
/// }
/// ```
///
/// It starts its own runtime and takes over stdin and stdout: what the operator or its children print goes to
/// stderr. The program's process group is killed when the engine is done, so units must run outside it.
pub fn serve(factory: impl OperatorFactory + 'static) -> ExitCode {
    let name = factory.name().to_owned();
    octo_core::wording::keep_commands();
    let (status, complaint) = if io::stdin().is_terminal() {
        (2, format!("this is an operator for octoctl: put it on PATH, and set `octoctl.operator: {name}`"))
    } else {
        match run(Box::new(factory)) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(cause) => (1, cause.to_string()),
        }
    };
    let _ = writeln!(io::stderr(), "octo-operator-{name}: {complaint}");
    ExitCode::from(status)
}

fn run(factory: Box<dyn OperatorFactory>) -> Result<(), Box<dyn std::error::Error>> {
    let mut input = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let outbox = Outbox::new(File::from(io::stdout().as_fd().try_clone_to_owned()?));
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let server = Arc::new(Server { factory, outbox, opened: OnceLock::new(), calls: Mutex::default() });
    let entered = runtime.enter();
    let ended = std::iter::from_fn(|| wire::read(&mut input).transpose())
        .try_for_each(|read| read.map(|message| server.receive(message)));
    drop(server);
    drop(entered);
    runtime.shutdown_timeout(Duration::from_secs(1));
    Ok(ended?)
}

type Backend = (Arc<dyn Operator>, Option<Arc<dyn Store>>);

struct Server {
    factory: Box<dyn OperatorFactory>,
    outbox: Outbox,
    opened: OnceLock<Backend>,
    /// Those that run, and those that hold something.
    calls: Mutex<HashMap<u64, Call>>,
}

struct Call {
    task: tokio::task::AbortHandle,
    events: mpsc::UnboundedSender<Event>,
    held: Option<Held>,
}

/// What lives on after a call's answer, until the call is cancelled.
#[derive(Clone)]
enum Held {
    Log(Arc<tokio::sync::Mutex<std::pin::Pin<Box<futures::stream::Peekable<LogStream>>>>>),
    Watch(Arc<tokio::sync::Mutex<BoxStream<'static, ()>>>),
    Route {
        _route: Route,
    },
    /// Sending asks for the lock's release. The sender is closed once the lock is released or lost.
    Lock(watch::Sender<()>),
}

impl Server {
    fn receive(self: &Arc<Self>, message: Message) {
        let (id, mut calls) = (message.id, locked(&self.calls));
        match (message.method, message.event) {
            (Some(method), _) => {
                let (events, received) = mpsc::unbounded_channel();
                let request = json!({"method": method, "params": message.params.unwrap_or_else(|| json!({}))});
                let task = tokio::spawn(self.clone().answer(id, request, received)).abort_handle();
                calls.insert(id, Call { task, events, held: None });
            }
            (None, Some(Event::Cancel)) => calls.remove(&id).into_iter().for_each(|call| call.task.abort()),
            (None, Some(event)) => drop(calls.get(&id).map(|call| call.events.send(event))),
            (None, None) => {}
        }
    }

    async fn answer(self: Arc<Self>, id: u64, request: Value, events: mpsc::UnboundedReceiver<Event>) {
        let work = async {
            let unknown = |error: Error| Error::unsupported(format!("the operator can't read the request: {error}"));
            let request: Request = wire::decode(request).map_err(unknown)?;
            let is_work = request.is_work();
            let heartbeat = async {
                loop {
                    tokio::time::sleep(HEARTBEAT).await;
                    if !is_work {
                        break;
                    }
                    self.outbox.event(id, Event::Working);
                }
            };
            alongside(self.dispatch(id, request, events), heartbeat).await
        };
        let outcome = AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::failed(format!("the operator `{}` panicked: {}", self.factory.name(), text.unwrap_or("?"))))
        });
        let mut calls = locked(&self.calls);
        if calls.get(&id).is_some_and(|call| call.held.is_none()) {
            calls.remove(&id);
        }
        let (error, result) = (outcome.as_ref().err().cloned(), outcome.ok());
        self.outbox.send(Message { id, result, error, ..Message::default() });
    }

    async fn dispatch(&self, id: u64, request: Request, events: mpsc::UnboundedReceiver<Event>) -> Result<Value> {
        if let Request::Open(open) = request {
            return encode(self.open(open).await?);
        }
        let (operator, store) = self.opened.get().ok_or_else(|| Error::usage("the first call must be `open`"))?;
        let store = || store.as_ref().ok_or_else(|| Error::unsupported("this operator has no store"));
        let gone = || Error::usage("the call that this one refers to holds no such thing");
        match request {
            Request::Open(_) => Err(Error::usage("the operator is open already")),
            Request::Observe {} => encode(operator.observe().await?),
            Request::Apply { unit } => encode(operator.apply(&unit).await?),
            Request::Stop { unit } => encode(operator.stop(&unit).await?),
            Request::Remove { unit } => encode(operator.remove(&unit).await?),
            Request::Logs { instance, options, cursor: None } => {
                let lines = operator.logs(&instance, &options).await?;
                self.hold(id, Held::Log(Arc::new(Box::pin(lines.fuse().boxed().peekable()).into())));
                encode(Page { lines: vec![], cursor: Some(id.into()) })
            }
            Request::Logs { cursor: Some(cursor), .. } => match cursor.as_u64().and_then(|first| self.held(first)) {
                Some(Held::Log(log)) => encode(next_page(log.lock().await.as_mut(), cursor).await?),
                _ => Err(gone()),
            },
            Request::Check { stack, services } => {
                encode(operator.check(&stack, &services.iter().map(String::as_str).collect::<Vec<_>>()))
            }
            Request::Render { units } => encode(operator.render(&units)?),
            Request::Prepare { request } => encode(operator.prepare(&request, &self.reporter(id)).await?),
            Request::BuildBases { stack, service } => encode(operator.build_bases(&stack, &service).await?),
            Request::Retain { kept } => encode(operator.retain(&kept).await?),
            Request::Begin { units } => encode(operator.begin(&units).await?),
            Request::Resume { unit } => encode(operator.resume(&unit).await?),
            Request::Create { unit } => encode(operator.create(&unit).await?),
            Request::Signal { instance, signal } => encode(operator.signal(&instance, signal).await?),
            Request::SetPaused { instance, paused } => encode(operator.set_paused(&instance, paused).await?),
            Request::Usage { instance } => encode(operator.usage(&instance).await?),
            Request::Volumes {} => encode(operator.volumes().await?),
            Request::LacksVolume { key, volume } => encode(operator.lacks_volume(&key, &volume).await?),
            Request::RemoveVolume { key, volume } => encode(operator.remove_volume(&key, &volume).await?),
            Request::AnonymousVolumes {} => encode(operator.anonymous_volumes().await?),
            Request::RemoveAnonymousVolume { name } => encode(operator.remove_anonymous_volume(&name).await?),
            Request::Strays {} => encode(operator.strays().await?),
            Request::Withheld { units } => encode(operator.withheld(&units)?),
            Request::Teardown { volumes } => encode(operator.teardown(volumes).await?),
            Request::Exec { instance, command, io } => {
                encode(stdio::provide(id, &self.outbox, events, io, |io| operator.exec(&instance, &command, io)).await?)
            }
            Request::Run { unit, io } => {
                encode(stdio::provide(id, &self.outbox, events, io, |io| operator.run(&unit, io)).await?)
            }
            Request::Reach { instance, port } => {
                let route = operator.reach(&instance, port).await?;
                self.hold(id, Held::Route { _route: route.clone() });
                encode(route)
            }
            Request::Watch {} => Ok(self.hold(id, Held::Watch(Arc::new(operator.watch().await?.into())))),
            Request::Changed { watch } => match self.held(watch) {
                Some(Held::Watch(changes)) => encode(changes.lock().await.next().await.is_some()),
                _ => Err(gone()),
            },
            Request::Get { key } => encode(store()?.get(&key).await?.map(Bytes)),
            Request::Put { key, content } => encode(store()?.put(&key, &content.0).await?),
            Request::Delete { key } => encode(store()?.delete(&key).await?),
            Request::Lock { holder } => Ok(self.hold(id, Held::Lock(keep_lock(store()?.lock(&holder).await?)))),
            Request::Lost { lock } | Request::Unlock { lock } => {
                let Some(Held::Lock(lock)) = self.held(lock) else { return Err(gone()) };
                if matches!(request, Request::Unlock { .. }) {
                    lock.send_replace(());
                }
                lock.closed().await;
                Ok(Value::Null)
            }
        }
    }

    async fn open(&self, open: Open) -> Result<Opened> {
        let mut context = Context::new(open.project, open.dir, open.state_dir);
        (context.operator, context.keys) = (open.operator, open.keys);
        context.environment = open.environment.into_iter().collect();
        let operator = self.factory.open(&context).await?;
        let (operator, store) = self.opened.get_or_init(|| (operator.clone(), operator.store()));
        Ok(Opened {
            protocol: VERSION,
            capabilities: operator.capabilities(),
            destination: Some(operator.destination()),
            layout: operator.layout(),
            methods: OPTIONAL.map(String::from).into(),
            store: store.is_some(),
            secret_keys: self.factory.secret_keys().iter().map(|key| (*key).to_owned()).collect(),
            ..Opened::default()
        })
    }

    /// Keeps `held` for the call `id`, and gives the empty answer.
    fn hold(&self, id: u64, held: Held) -> Value {
        if let Some(call) = locked(&self.calls).get_mut(&id) {
            call.held = Some(held);
        }
        Value::Null
    }

    fn held(&self, id: u64) -> Option<Held> {
        locked(&self.calls).get(&id)?.held.clone()
    }

    fn reporter(&self, id: u64) -> Reporter {
        let outbox = self.outbox.clone();
        Reporter::new(move |progress| match progress {
            Progress::Note(text) => outbox.event(id, Event::Note { text }),
            Progress::Warning(warning) => outbox.event(id, Event::Warning { warning }),
            Progress::Transfer { subject, done, total, .. } => {
                outbox.event(id, Event::Transfer { subject, done, total })
            }
            _ => {}
        })
    }
}

/// Waits a moment for a line, and adds those that are ready. An error is left for a page of its own.
async fn next_page(mut log: std::pin::Pin<&mut futures::stream::Peekable<LogStream>>, cursor: Value) -> Result<Page> {
    let mut lines = match tokio::time::timeout(HEARTBEAT, log.next()).await {
        Ok(Some(line)) => vec![line?],
        Ok(None) => return Ok(Page::default()),
        Err(_) => vec![],
    };
    let mut size = 0;
    while size < PAGE_BYTES
        && let Some(Some(Ok(line))) = log.as_mut().next_if(Result::is_ok).now_or_never()
    {
        size += line.bytes.len() + 64;
        lines.push(line);
    }
    Ok(Page { lines, cursor: Some(cursor) })
}

/// Keeps `lock` in a task, as [`Held::Lock`] describes.
fn keep_lock(lock: Box<dyn Lock>) -> watch::Sender<()> {
    let (sender, mut asked) = watch::channel(());
    tokio::spawn(async move {
        tokio::select! {
            _ = asked.changed() => {}
            () = lock.lost() => {}
        }
        lock.release().await;
        drop(asked);
    });
    sender
}

//! One running operator program, and the calls that wait for it.
//!
//! Threads do the reading and writing, so that methods which aren't `async` can wait for an answer on any runtime.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use octo_core::model::Span;
use octo_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::wire::{self, Event, Message, Open, Outbox, Request};
use crate::locked;
use crate::process::{self, Group};

/// How many events of one call may wait to be handled.
const BACKLOG: usize = 1024;
const STDERR_KEPT: usize = 16 << 10;
/// How long the last output of a program that has ended is waited for.
const LAST_WORDS: Duration = Duration::from_secs(2);

pub(super) struct Connection {
    name: String,
    pid: u32,
    group: Group,
    pub outbox: Outbox,
    patience: Duration,
    calls: Mutex<Calls>,
    stderr: Arc<Mutex<VecDeque<u8>>>,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    waiting: BTreeMap<u64, Waiting>,
    /// Why the program is of no more use.
    broken: Option<Error>,
}

struct Waiting {
    method: String,
    /// When it was last known to be in hand. `None` if it may take any time.
    heard: Option<Instant>,
    events: mpsc::Sender<Event>,
    answer: oneshot::Sender<Result<Value>>,
    /// Dropped with the answer, to wake a thread that waits.
    _done: std::sync::mpsc::Sender<()>,
}

/// A call that was sent. Dropping it cancels the call, or frees what its answer holds at the operator.
pub(super) struct Call {
    pub id: u64,
    pub connection: Arc<Connection>,
    pub events: Option<mpsc::Receiver<Event>>,
    method: String,
    answer: oneshot::Receiver<Result<Value>>,
    done: Mutex<std::sync::mpsc::Receiver<()>>,
    /// The operator keeps something for this call after it has answered.
    pub holds: bool,
}

impl Connection {
    pub async fn start(path: &Path, open: &Open) -> Result<Arc<Self>> {
        let patience = open.environment.get("OCTO_OPERATOR_TIMEOUT").map(|text| text.parse::<Span>()).transpose();
        let patience = Span::or_seconds(patience.map_err(|error| error.context("OCTO_OPERATOR_TIMEOUT"))?, 60);
        let group = Group::new();
        let mut command = Command::new(path);
        command.env_clear().envs(&open.environment).process_group(group.id());
        command.current_dir(if open.dir.is_dir() { &open.dir } else { Path::new("/") });
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = process::spawn(path, || command.spawn()).await?;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Error::failed(format!("{} has no pipes", path.display())));
        };
        let (name, pid, outbox) = (open.operator.clone(), child.id(), Outbox::new(stdin));
        let connection =
            Arc::new(Self { name, pid, group, outbox, patience, calls: Mutex::default(), stderr: Arc::default() });
        // Each reader holds a sender until its pipe ends.
        let (reading, read) = std::sync::mpsc::channel::<()>();
        let (weak, kept, also_reading) = (Arc::downgrade(&connection), connection.stderr.clone(), reading.clone());
        std::thread::spawn(move || (Self::read_messages(&weak, stdout), drop(reading)));
        std::thread::spawn(move || (keep_tail(stderr, &kept), drop(also_reading)));
        let weak = Arc::downgrade(&connection);
        std::thread::spawn(move || Self::await_exit(&weak, child, &read));
        Ok(connection)
    }

    fn read_messages(this: &Weak<Self>, stdout: impl Read) {
        let mut stdout = BufReader::new(stdout);
        while let Some(message) = wire::read(&mut stdout).transpose() {
            let Some(this) = this.upgrade() else { return };
            if let Err(fault) = message.and_then(|message| this.receive(message)) {
                let fault = fault.context(format!("the operator `{}` broke the protocol", this.name));
                return this
                    .fail(fault.with_hint("an operator writes only messages to stdout, and all else to stderr"));
            }
        }
    }

    fn await_exit(this: &Weak<Self>, mut child: Child, read: &std::sync::mpsc::Receiver<()>) {
        let status = child.wait().map_or(-1, process::status_code);
        this.upgrade().inspect(|this| this.group.kill(this.pid));
        let _ = read.recv_timeout(LAST_WORDS);
        if let Some(this) = this.upgrade() {
            this.fail(Error::failed(format!("the operator `{}` exited with status {status}", this.name)));
        }
    }

    fn receive(&self, message: Message) -> Result<()> {
        let mut calls = locked(&self.calls);
        if message.id == 0 || message.id > calls.last_id {
            return Err(Error::failed(format!("there is no call {}", message.id)));
        }
        let answer = message.error.map(Err).or(message.result.map(Ok));
        if !calls.waiting.contains_key(&message.id) {
            return Ok(());
        }
        // An operator that works on one call at a time hasn't forgotten the later ones.
        if answer.is_some()
            || matches!(message.event, Some(Event::Working | Event::Note { .. } | Event::Transfer { .. }))
        {
            let later = calls.waiting.range_mut(message.id..).filter_map(|(_, call)| call.heard.as_mut());
            later.for_each(|heard| *heard = Instant::now());
        }
        match (answer, message.event) {
            (Some(answer), _) => drop(calls.waiting.remove(&message.id).map(|call| call.answer.send(answer))),
            (None, Some(Event::Stdout { data } | Event::Stderr { data })) if data.0.len() > super::stdio::CHUNK => {
                return Err(Error::failed("a chunk of output is larger than 64 KiB"));
            }
            (None, Some(event)) => {
                let sent = calls.waiting[&message.id].events.try_send(event);
                if let Err(mpsc::error::TrySendError::Full(Event::Stdout { .. } | Event::Stderr { .. })) = sent {
                    return Err(Error::failed("it sends output without waiting for `ack`"));
                }
            }
            (None, None) => return Err(Error::failed("a message has no `result`, `error` or well-formed `event`")),
        }
        Ok(())
    }

    /// Ends the program, and every call with `error`.
    fn fail(&self, error: Error) {
        let stderr: Vec<u8> = locked(&self.stderr).iter().copied().collect();
        let mut calls = locked(&self.calls);
        let error = error.with_details(process::last_lines(&String::from_utf8_lossy(&stderr)));
        let error = calls.broken.get_or_insert(error).clone();
        for call in std::mem::take(&mut calls.waiting).into_values() {
            let _ = call.answer.send(Err(error.clone()));
        }
        self.group.kill(self.pid);
    }

    pub fn is_broken(&self) -> bool {
        locked(&self.calls).broken.is_some()
    }

    /// How much longer the call `id` may be silent. At zero the program is ended.
    fn time_left(&self, id: u64) -> Duration {
        let call = locked(&self.calls).waiting.get(&id).and_then(|call| Some((call.method.clone(), call.heard?)));
        let Some((method, heard)) = call else { return Duration::from_secs(3600) };
        let left = self.patience.saturating_sub(heard.elapsed());
        if left.is_zero() {
            let message =
                format!("the operator `{}` didn't answer `{method}` within {}", self.name, Span(self.patience));
            self.fail(Error::failed(message).with_hint("if it is only slow, raise OCTO_OPERATOR_TIMEOUT"));
        }
        left
    }

    pub fn send(self: &Arc<Self>, request: &Request) -> Result<Call> {
        let mut encoded = wire::encode(request)?;
        let method = encoded["method"].as_str().unwrap_or_default().to_owned();
        let ((events, heard_events), (answer, answered)) = (mpsc::channel(BACKLOG), oneshot::channel());
        let (_done, done) = std::sync::mpsc::channel();
        let mut calls = locked(&self.calls);
        if let Some(error) = &calls.broken {
            return Err(error.clone());
        }
        calls.last_id += 1;
        let (id, heard) = (calls.last_id, (!request.is_open_ended()).then(Instant::now));
        calls.waiting.insert(id, Waiting { method: method.clone(), heard, events, answer, _done });
        let params = Some(encoded["params"].take());
        self.outbox.send(Message { id, method: Some(method.clone()), params, ..Message::default() });
        let (connection, events, done) = (self.clone(), Some(heard_events), Mutex::new(done));
        Ok(Call { id, connection, events, method, answer: answered, done, holds: false })
    }

    pub async fn call<T: DeserializeOwned>(self: &Arc<Self>, request: &Request) -> Result<T> {
        self.send(request)?.answer().await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.is_broken() {
            self.group.kill(self.pid);
        }
    }
}

impl Call {
    pub async fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Ok(answer) = tokio::time::timeout(self.connection.time_left(self.id), &mut self.answer).await {
                return self.typed(answer.ok());
            }
        }
    }

    pub fn answer_blocking<T: DeserializeOwned>(&mut self) -> Result<T> {
        let late = Err(std::sync::mpsc::RecvTimeoutError::Timeout);
        while locked(&self.done).recv_timeout(self.connection.time_left(self.id)) == late {}
        let answer = self.answer.try_recv().ok();
        self.typed(answer)
    }

    fn typed<T: DeserializeOwned>(&self, answer: Option<Result<Value>>) -> Result<T> {
        let about = format!("the operator `{}` gave a malformed answer to `{}`", self.connection.name, self.method);
        wire::decode(answer.ok_or_else(|| Error::failed(&about))??).map_err(|error| error.context(about))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if locked(&self.connection.calls).waiting.remove(&self.id).is_some() || self.holds {
            self.connection.outbox.event(self.id, Event::Cancel);
        }
    }
}

fn keep_tail(mut pipe: impl Read, kept: &Mutex<VecDeque<u8>>) {
    let mut buffer = [0; 4096];
    while let Ok(count @ 1..) = pipe.read(&mut buffer) {
        let mut kept = locked(kept);
        kept.extend(&buffer[..count]);
        let excess = kept.len().saturating_sub(STDERR_KEPT);
        kept.drain(..excess);
    }
}

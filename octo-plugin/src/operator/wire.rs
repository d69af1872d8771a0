//! The protocol's messages.

use std::io::{BufRead, Read, Write};
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use octo_core::model::{Map, Stack, Volume};
use octo_core::operator::{
    Capabilities, Command, Destination, Identity, InstanceRef, Layout, LogLine, LogOptions, Prepare, Retained, UnitSpec,
};
use octo_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use tokio::sync::mpsc;

pub(super) const VERSION: u32 = 1;
const MAX_LINE: u64 = 64 << 20;

/// The methods that an operator may leave out.
pub(super) const OPTIONAL: [&str; 21] = [
    "check",
    "render",
    "withheld",
    "prepare",
    "build_bases",
    "retain",
    "begin",
    "resume",
    "create",
    "signal",
    "set_paused",
    "usage",
    "volumes",
    "lacks_volume",
    "remove_volume",
    "anonymous_volumes",
    "remove_anonymous_volume",
    "strays",
    "teardown",
    "run",
    "reach",
];

/// One line, in either direction. It is about the call `id`.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Message {
    pub id: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub params: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "even_null")]
    pub result: Option<Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    #[serde(flatten, default, skip_serializing_if = "Option::is_none")]
    pub event: Option<Event>,
}

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

/// What is said during a call.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum Event {
    Cancel,
    Working,
    Note {
        text: String,
    },
    Warning {
        warning: Error,
    },
    Transfer {
        subject: String,
        done: u64,
        total: Option<u64>,
    },
    Stdin {
        data: Bytes,
    },
    Eof,
    Resize {
        size: (u16, u16),
    },
    Stdout {
        data: Bytes,
    },
    Stderr {
        data: Bytes,
    },
    Ack,
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "method", content = "params", rename_all = "snake_case")]
pub(super) enum Request {
    Open(Open),
    Observe {},
    Apply { unit: Box<UnitSpec> },
    Stop { unit: Identity },
    Remove { unit: Identity },
    Logs { instance: InstanceRef, options: LogOptions, cursor: Option<Value> },
    Check { stack: Box<Stack>, services: Vec<String> },
    Render { units: Vec<UnitSpec> },
    Withheld { units: Vec<UnitSpec> },
    Prepare { request: Box<Prepare> },
    BuildBases { stack: Box<Stack>, service: String },
    Retain { kept: Vec<Retained> },
    Begin { units: Vec<UnitSpec> },
    Resume { unit: Identity },
    Create { unit: Box<UnitSpec> },
    Signal { instance: InstanceRef, signal: i32 },
    SetPaused { instance: InstanceRef, paused: bool },
    Usage { instance: InstanceRef },
    Volumes {},
    LacksVolume { key: String, volume: Box<Volume> },
    RemoveVolume { key: String, volume: Box<Volume> },
    AnonymousVolumes {},
    RemoveAnonymousVolume { name: String },
    Strays {},
    Teardown { volumes: bool },
    Exec { instance: InstanceRef, command: Command, io: Streams },
    Run { unit: Box<UnitSpec>, io: Streams },
    Reach { instance: InstanceRef, port: u16 },
    Watch {},
    Changed { watch: u64 },
    Get { key: String },
    Put { key: String, content: Bytes },
    Delete { key: String },
    Lock { holder: String },
    Lost { lock: u64 },
    Unlock { lock: u64 },
}

impl Request {
    /// Whether an answer may take any time, without a sign of life.
    pub fn is_open_ended(&self) -> bool {
        matches!(self, Self::Exec { .. } | Self::Run { .. } | Self::Changed { .. } | Self::Lost { .. })
    }

    /// Whether it changes something at the backend, and so may rightly take long.
    pub fn is_work(&self) -> bool {
        use Request::{
            Apply, Begin, Create, Lock, Prepare, Remove, RemoveAnonymousVolume, RemoveVolume, Resume, Retain, Stop,
            Teardown,
        };
        matches!(
            self,
            Apply { .. }
                | Stop { .. }
                | Remove { .. }
                | Prepare { .. }
                | Retain { .. }
                | Begin { .. }
                | Resume { .. }
                | Create { .. }
                | RemoveVolume { .. }
                | RemoveAnonymousVolume { .. }
                | Teardown { .. }
                | Lock { .. }
        )
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Open {
    pub protocol: u32,
    pub project: String,
    pub operator: String,
    pub dir: PathBuf,
    pub state_dir: PathBuf,
    pub environment: Map<String>,
    pub keys: Map<Value>,
}

/// The answer to `open`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Opened {
    pub protocol: u32,
    pub capabilities: Capabilities,
    pub destination: Option<Destination>,
    pub layout: Option<Layout>,
    /// Which of [`OPTIONAL`] it has.
    pub methods: Vec<String>,
    pub store: bool,
    pub secret_keys: Vec<String>,
    /// The engine is to write and remove its units' files.
    pub write_files: bool,
    /// The file to which each unit's output is appended, from which the engine reads logs.
    pub output: Option<String>,
}

/// The answer to `logs`. With a cursor there is more.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Page {
    pub lines: Vec<LogLine>,
    pub cursor: Option<Value>,
}

/// What is attached to a command.
#[derive(Serialize, Deserialize)]
pub(super) struct Streams {
    pub stdin: bool,
    pub terminal: Option<(u16, u16)>,
}

/// Bytes, as base64 text.
pub(super) struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}

pub(super) fn encode(value: impl Serialize) -> Result<Value> {
    serde_json::to_value(value).map_err(|cause| Error::failed(format!("a message can't be written as JSON: {cause}")))
}

pub(super) fn decode<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(Error::failed)
}

/// The next message, or `None` at the end of the input. Empty lines are skipped.
pub(super) fn read(input: &mut impl BufRead) -> Result<Option<Message>> {
    let mut line = vec![];
    while line.trim_ascii().is_empty() {
        line.clear();
        if input.take(MAX_LINE).read_until(b'\n', &mut line).unwrap_or(0) == 0 {
            return Ok(None);
        }
    }
    if line.len() as u64 == MAX_LINE {
        return Err(Error::failed(format!("a line is longer than {} MiB", MAX_LINE >> 20)));
    }
    let quoted = || {
        // A broken message may hold secrets.
        let text = String::from_utf8_lossy(line.trim_ascii());
        (!text.starts_with('{') && text.len() <= 200).then(|| format!("it wrote: {text}"))
    };
    let malformed = |cause| Error::failed(format!("a line is not a message ({cause})")).with_details(quoted());
    serde_json::from_slice(&line).map(Some).map_err(malformed)
}

/// Sends messages without ever waiting. Clones share the output.
#[derive(Clone)]
pub(super) struct Outbox(mpsc::UnboundedSender<Message>);

impl Outbox {
    /// Writes to `output` from a thread of its own, until the last clone is dropped.
    pub fn new(mut output: impl Write + Send + 'static) -> Self {
        let (sender, mut queue) = mpsc::unbounded_channel::<Message>();
        std::thread::spawn(move || {
            while let Some(message) = queue.blocking_recv() {
                let Ok(mut line) = serde_json::to_vec(&message) else { continue };
                line.push(b'\n');
                if output.write_all(&line).is_err() {
                    break;
                }
            }
        });
        Self(sender)
    }

    pub fn send(&self, message: Message) {
        // The reading side finds out that the peer is gone.
        let _ = self.0.send(message);
    }

    pub fn event(&self, id: u64, event: Event) {
        self.send(Message { id, event: Some(event), ..Message::default() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_line_is_an_error_or_a_message_and_never_a_panic() {
        let lines = [r#"{"id":1,"result":null}"#, r#"{"id":2,"event":"stdout","data":"aGk="}"#];
        assert!(read(&mut lines[0].as_bytes()).unwrap().unwrap().result.is_some());
        assert!(matches!(read(&mut lines[1].as_bytes()).unwrap().unwrap().event, Some(Event::Stdout { .. })));
        for line in lines.map(str::as_bytes) {
            for at in 1..line.len() {
                assert!(read(&mut &line[..at]).is_err());
                for byte in 0..=u8::MAX {
                    let _ = read(&mut [&line[..at], &[byte], &line[at + 1..]].concat().as_slice());
                }
            }
        }
        assert!(read(&mut "[".repeat(100_000).as_bytes()).is_err());
    }
}

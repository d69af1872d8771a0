//! The messages between a caller and its attendant: a byte for the kind, four for the length, and the payload.

use std::io;

use octo_core::engine::Manifest;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Order, Outcome};

const JSON: u8 = 0;
const CONTENT: u8 = 1;
const INPUT: u8 = 2;
const OUTPUT: u8 = 3;
const ERRORS: u8 = 4;
const LOCK_FILE: u8 = 5;

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// The caller's first. `size` is that of its terminal, if the command is to have one.
    Begin {
        order: Order,
        manifest: Box<Manifest>,
        size: Option<(u16, u16)>,
    },
    /// The hashes of the files to send, each as [`Message::Content`].
    Lacking(Vec<String>),
    Resize(u16, u16),
    Interrupt,
    /// The caller is still there.
    Heartbeat,
    /// The command has taken this much input, so that more may be sent. It need not read, and heartbeats must still pass.
    Taken,
    Note(String),
    Warning(octo_core::Error),
    /// The attendant's last: the command's exit status.
    End(octo_core::Result<(u8, Outcome)>),
    #[serde(skip)]
    Content(Vec<u8>),
    /// Empty at its end.
    #[serde(skip)]
    Input(Vec<u8>),
    #[serde(skip)]
    Output(Vec<u8>),
    #[serde(skip)]
    Errors(Vec<u8>),
    #[serde(skip)]
    LockFile(Vec<u8>),
}

impl Message {
    pub async fn write(self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let (kind, payload) = match self {
            Self::Content(bytes) => (CONTENT, bytes),
            Self::Input(bytes) => (INPUT, bytes),
            Self::Output(bytes) => (OUTPUT, bytes),
            Self::Errors(bytes) => (ERRORS, bytes),
            Self::LockFile(bytes) => (LOCK_FILE, bytes),
            other => (JSON, serde_json::to_vec(&other)?),
        };
        let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
        to.write_all(&[&[kind][..], &length.to_be_bytes(), &payload].concat()).await?;
        to.flush().await
    }

    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let kind = from.read_u8().await?;
        let mut payload = vec![0; from.read_u32().await? as usize];
        from.read_exact(&mut payload).await?;
        Ok(match kind {
            CONTENT => Self::Content(payload),
            INPUT => Self::Input(payload),
            OUTPUT => Self::Output(payload),
            ERRORS => Self::Errors(payload),
            LOCK_FILE => Self::LockFile(payload),
            _ => serde_json::from_slice(&payload)?,
        })
    }
}

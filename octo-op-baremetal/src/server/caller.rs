//! The caller's end of a command that runs on a server.

use std::time::Duration;

use octo_core::engine::{Cancel, Shipment};
use octo_core::event::Reporter;
use octo_core::operator::Io;
use octo_core::ssh::Address;
use octo_core::{Aftermath, Environment, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};

use super::login::Session;
use super::wire::Message;

pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);
/// How many pieces of input may be on their way.
const WINDOW: usize = 32;
const PIECE: usize = 64 << 10;

/// A command for a server.
#[derive(Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Order {
    /// Its arguments, without the program.
    pub words: Vec<String>,
    /// What others are told that find it at work. It is empty for one that changes nothing.
    pub name: String,
    /// How long it waits for those of another.
    pub wait_lock: Option<Duration>,
    /// It goes on for long, so others may change the files meanwhile.
    pub is_long: bool,
}

/// What a command has come to, as far as its files go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// Services may run from them.
    #[default]
    InUse,
    /// It was refused or rolled back, so the earlier ones come back.
    Undone,
    /// No service is left.
    Down,
    /// Nor any volume that was to go, so all that was ever sent is removed.
    Erased,
}

impl Outcome {
    /// That of a command which has failed with `error`.
    pub fn of(error: &Error) -> Self {
        let is_refusal =
            matches!(error.kind(), ErrorKind::Config | ErrorKind::Usage | ErrorKind::Locked | ErrorKind::Untrusted);
        match error.aftermath() {
            Some(Aftermath::Untouched | Aftermath::RolledBack) => Self::Undone,
            None if is_refusal => Self::Undone,
            _ => Self::InUse,
        }
    }
}

/// Runs `order` on the server with `io`, and gives its exit status. `cancel` interrupts it there.
pub async fn send(
    address: &Address,
    environment: &Environment,
    (order, shipment): (Order, &Shipment),
    io: Io,
    reporter: &Reporter,
    cancel: &Cancel,
) -> Result<(u8, Outcome)> {
    let is_change = !order.name.is_empty() && !order.is_long;
    let Io { stdin, mut stdout, mut stderr, terminal, .. } = io;
    let size = terminal.as_ref().map(|size| *size.borrow());
    let begin = async {
        let mut session = Session::open(address, environment, reporter).await?;
        let begun = Message::Begin { order, manifest: Box::new(shipment.manifest.clone()), size };
        let asked = async { begun.write(&mut session.input).await.and(Message::read(&mut session.output).await) };
        let lacking = match asked.await {
            Ok(Message::Lacking(hashes)) => hashes,
            Ok(Message::End(Err(error))) => return Err(error),
            _ => return Err(session.ssh.explain().await),
        };
        for content in shipment.contents(&lacking) {
            // If the attendant has given up, its reason is read next.
            if Message::Content(content?).write(&mut session.input).await.is_err() {
                break;
            }
        }
        Ok(session)
    };
    let Session { mut input, mut output, mut ssh } = tokio::select! {
        session = begin => session?,
        () = cancel.cancelled() => return Err(Error::new(ErrorKind::Cancelled, "interrupted")),
    };

    let (sender, mut queue) = mpsc::unbounded_channel();
    let window = Semaphore::new(WINDOW);
    let pass_input = async {
        let Some(mut stdin) = stdin else { return drop(sender.send(Message::Input(vec![]))) };
        let mut piece = vec![0; PIECE];
        while let Ok(permit) = window.acquire().await {
            permit.forget();
            let length = stdin.read(&mut piece).await.unwrap_or_default();
            if sender.send(Message::Input(piece[..length].to_owned())).is_err() || length == 0 {
                break;
            }
        }
    };
    let pass_sizes = async {
        let Some(mut sizes) = terminal else { return };
        while sizes.changed().await.is_ok() {
            let (columns, rows) = *sizes.borrow();
            let _ = sender.send(Message::Resize(columns, rows));
        }
    };
    let pass_interrupt = async {
        cancel.cancelled().await;
        let _ = sender.send(Message::Interrupt);
    };
    // A task of its own, since a pager may hold up this one for as long as it likes.
    let writer = tokio::spawn(async move {
        loop {
            let next = tokio::time::timeout(HEARTBEAT, queue.recv()).await;
            let Some(message) = next.unwrap_or(Some(Message::Heartbeat)) else { return };
            if message.write(&mut input).await.is_err() {
                return;
            }
        }
    });
    let talk = async {
        tokio::join!(pass_input, pass_sizes, pass_interrupt);
        std::future::pending().await
    };
    let listen = async {
        loop {
            let written = match Message::read(&mut output).await {
                Ok(Message::Output(bytes)) => stdout.write_all(&bytes).await,
                Ok(Message::Errors(bytes)) => stderr.write_all(&bytes).await,
                Ok(Message::End(status)) => return status,
                Ok(other) => {
                    match other {
                        Message::Taken => window.add_permits(1),
                        Message::Note(note) => reporter.note(note),
                        Message::Warning(warning) => reporter.warn(warning),
                        Message::LockFile(content) => {
                            shipment.update_lock(&content).unwrap_or_else(|it| reporter.warn(it))
                        }
                        _ => {}
                    }
                    Ok(())
                }
                Err(_) => return Err(ssh.explain().await),
            };
            match written {
                // A change goes on without a reader, as it does here.
                Err(_) if is_change => {}
                // As with `logs | head`.
                Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => return Ok((0, Outcome::InUse)),
                written => written.map_err(|cause| Error::failed(format!("can't write the output: {cause}")))?,
            }
        }
    };
    let status = tokio::select! {
        status = listen => status,
        never = talk => never,
    };
    writer.abort();
    status
}

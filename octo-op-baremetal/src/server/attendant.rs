//! The server's end of a command: it lays out the caller's files, and runs this program again as the command.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use octo_core::engine::{Delivery, Mirror};
use octo_core::event::{Progress, Reporter};
use octo_core::operator::Io;
use octo_core::{Environment, Error, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, duplex};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::caller::HEARTBEAT;
use super::login::GREETING;
use super::wire::Message;
use super::{Order, Outcome};
use crate::sys::fd;

/// The path at which the command finds its [`Delivery`].
const DELIVERY_VARIABLE: &str = "OCTO_DELIVERY";
/// A connection can be cut without either end being told, and the command's lock must not outlive its caller.
const SILENCE: Duration = HEARTBEAT.saturating_mul(15);
/// How long a command whose caller is gone has to end by itself.
const LAST_WORK: Duration = Duration::from_secs(30);
const BUFFER: usize = 64 << 10;

/// In a command that an attendant runs: what that has for it, and the variables that it is to have.
pub fn delivery(environment: &Environment) -> Result<Option<(Delivery, Environment)>> {
    let Some(path) = environment.non_empty(DELIVERY_VARIABLE) else { return Ok(None) };
    let unreadable = |cause: io::Error| Error::failed(format!("can't read what the caller has sent: {cause}"));
    let delivery: Delivery =
        std::fs::read(path).and_then(|json| Ok(serde_json::from_slice(&json)?)).map_err(unreadable)?;
    let own = environment.iter().filter(|(name, _)| *name != DELIVERY_VARIABLE);
    let environment =
        own.chain(delivery.variables.iter().map(|(name, value)| (name.as_str(), value.as_str()))).collect();
    Ok(Some((delivery, environment)))
}

/// In a command that an attendant runs: tells that what has become of it, in place of the delivery.
pub fn tell_outcome(outcome: Outcome) {
    if let Some(path) = std::env::var_os(DELIVERY_VARIABLE) {
        // Without this the files stay, which is the safe side.
        let _ = std::fs::write(path, serde_json::json!(outcome).to_string());
    }
}

/// Serves one caller on the standard streams.
pub async fn attend(environment: &Environment) -> io::Result<()> {
    let mut output = tokio::io::stdout();
    output.write_all(GREETING.as_bytes()).await.and(output.flush().await)?;
    let (sender, mut queue) = mpsc::channel(16);
    let serve = async move {
        let status = serve(environment, &mut BufReader::new(tokio::io::stdin()), &sender).await;
        let _ = timeout(SILENCE, sender.send(Message::End(status))).await;
    };
    let write = async move {
        while let Some(message) = queue.recv().await {
            let is_last = matches!(message, Message::End(_));
            if Message::write(message, &mut output).await.is_err() || is_last {
                break;
            }
        }
    };
    let writer = tokio::spawn(write);
    serve.await;
    // A pager at the other end may take its time, but not for ever.
    timeout(Duration::from_secs(3600), writer).await?.map_err(io::Error::other)
}

fn lost(_: impl Sized) -> Error {
    Error::unavailable("the caller is gone")
}

async fn serve(
    environment: &Environment,
    input: &mut (impl AsyncRead + Unpin),
    to: &mpsc::Sender<Message>,
) -> Result<(u8, Outcome)> {
    let Message::Begin { order, manifest, size } = Message::read(input).await.map_err(lost)? else {
        return Err(lost(()));
    };
    let state_dir = environment.state_dir().ok_or_else(|| Error::usage("the login on the server has no HOME"))?;
    let mut mirror = Mirror::new(&state_dir, *manifest)?;
    let lacking = mirror.lacking();
    let count = lacking.len();
    to.send(Message::Lacking(lacking)).await.map_err(lost)?;
    for _ in 0..count {
        let Message::Content(content) = Message::read(input).await.map_err(lost)? else { return Err(lost(())) };
        mirror.receive(&content)?;
    }
    let reporter = reporter(to.clone());
    let (pieces, unread) = mpsc::unbounded_channel();
    let (resize, sizes) = watch::channel(size.unwrap_or_default());
    let (ask, mut asked) = watch::channel(None);
    let listen = async {
        while let Ok(Ok(message)) = timeout(SILENCE, Message::read(input)).await {
            match message {
                Message::Input(piece) => drop(pieces.send(piece)),
                Message::Resize(columns, rows) => drop(resize.send((columns, rows))),
                Message::Interrupt => drop(ask.send(Some(Signal::SIGINT))),
                _ => {}
            }
        }
        let _ = ask.send(Some(Signal::SIGTERM));
        tokio::time::sleep(LAST_WORK).await;
    };
    let work = async {
        let delivery = tokio::select! {
            delivery = mirror.deliver(&order.name, order.wait_lock, &reporter) => delivery?,
            _ = asked.changed() => return Err(Error::new(octo_core::ErrorKind::Cancelled, "interrupted")),
        };
        if order.is_long {
            mirror.let_go();
        }
        let (status, outcome) = tokio::select! {
            ended = run(&order, &delivery, (unread, size.map(|_| sizes)), asked, to) => ended?,
            never = mirror.stand_by(&reporter) => match never {},
        };
        let lock_file = mirror.written_lock_file()?;
        match outcome {
            Outcome::Undone => mirror.take_back(&reporter).await?,
            Outcome::Erased => mirror.erase(&reporter).await?,
            Outcome::InUse if status == 0 => mirror.confirm(&reporter)?,
            Outcome::InUse | Outcome::Down => {}
        }
        if let Some(content) = lock_file {
            to.send(Message::LockFile(content)).await.map_err(lost)?;
        }
        Ok((status, outcome))
    };
    tokio::select! {
        status = work => status,
        () = listen => Err(lost(())),
    }
}

fn reporter(to: mpsc::Sender<Message>) -> Reporter {
    Reporter::new(move |progress| match progress {
        Progress::Note(note) => drop(to.try_send(Message::Note(note))),
        Progress::Warning(warning) => drop(to.try_send(Message::Warning(warning))),
        _ => {}
    })
}

type Input = (mpsc::UnboundedReceiver<Vec<u8>>, Option<watch::Receiver<(u16, u16)>>);

/// Runs the command, sends it the signals that are `asked` for, and gives its exit status.
async fn run(
    order: &Order,
    delivery: &Delivery,
    (mut pieces, sizes): Input,
    mut asked: watch::Receiver<Option<Signal>>,
    to: &mpsc::Sender<Message>,
) -> Result<(u8, Outcome)> {
    let failed = |cause: io::Error| Error::failed(format!("can't run the command on the server: {cause}"));
    // It holds secrets and answers to prompts, so it is in no file and no variable.
    let mut memory = fd::in_memory().map_err(failed)?;
    memory.write_all(&serde_json::to_vec(delivery).map_err(Error::failed)?).map_err(failed)?;
    let ((mut feed, stdin), (stdout, output), (stderr, errors)) = (duplex(BUFFER), duplex(BUFFER), duplex(BUFFER));
    let mut io = Io::new(stdout, stderr).with_stdin(stdin);
    let has_terminal = sizes.is_some();
    io.terminal = sizes;
    let path = format!("/proc/{}/fd/{}", std::process::id(), memory.as_raw_fd());
    let command = async |[stdin, stdout, stderr]: [OwnedFd; 3]| {
        let mut command = tokio::process::Command::new(std::env::current_exe().map_err(failed)?);
        command.args(&order.words).current_dir("/").stdin(stdin).stdout(stdout).stderr(stderr).kill_on_drop(true);
        command.env(DELIVERY_VARIABLE, &path);
        fd::lead_session(&mut command, has_terminal);
        let mut child = command.spawn().map_err(failed)?;
        drop(command);
        loop {
            tokio::select! {
                status = child.wait() => {
                    let status = status.map_err(failed)?;
                    return Ok(status.code().unwrap_or(128 + status.signal().unwrap_or_default()));
                }
                Ok(()) = asked.changed() => {
                    let signal = *asked.borrow();
                    let _ = child.id().map(|pid| kill(Pid::from_raw(pid.cast_signed()), signal));
                }
            }
        }
    };
    let pass_input = async move {
        while let Some(piece) = pieces.recv().await.filter(|piece| !piece.is_empty()) {
            if feed.write_all(&piece).await.is_err() || to.send(Message::Taken).await.is_err() {
                break;
            }
        }
        drop(feed);
        std::future::pending().await
    };
    let work = async {
        let attached = crate::attach::with_streams(io, command);
        tokio::join!(attached, pass(output, Message::Output, to), pass(errors, Message::Errors, to)).0
    };
    let status = tokio::select! {
        status = work => status?,
        never = pass_input => never,
    };
    let outcome = std::fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
    Ok((status.try_into().unwrap_or(u8::MAX), outcome.unwrap_or_default()))
}

async fn pass(mut from: impl AsyncRead + Unpin, wrap: fn(Vec<u8>) -> Message, to: &mpsc::Sender<Message>) {
    let mut piece = vec![0; BUFFER];
    while let Ok(length @ 1..) = from.read(&mut piece).await {
        // With no caller left, the command must still get rid of its output, and end.
        let _ = to.send(wrap(piece[..length].to_owned())).await;
    }
}

//! Carries a command's input and output in events. Each chunk is acknowledged, so a slow reader holds up only its
//! own command.

use octo_core::operator::Io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc, watch};

use super::wire::{Bytes, Event, Outbox, Streams};

pub(super) const CHUNK: usize = 64 << 10;
/// How many chunks may be on their way.
const WINDOW: usize = 16;

/// One side's view of a call.
struct Channel<'a> {
    id: u64,
    outbox: &'a Outbox,
    window: Semaphore,
}

impl<'a> Channel<'a> {
    fn new(id: u64, outbox: &'a Outbox) -> Self {
        Self { id, outbox, window: Semaphore::new(WINDOW) }
    }

    async fn send(&self, mut from: impl AsyncRead + Unpin, event: fn(Bytes) -> Event) {
        let mut buffer = vec![0; CHUNK];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            self.window.acquire().await.map(|permit| permit.forget()).unwrap_or_default();
            self.outbox.event(self.id, event(Bytes(buffer[..count].to_vec())));
        }
    }

    async fn deliver(&self, to: &mut (impl AsyncWrite + Unpin), data: Bytes) {
        // A reader that has gone away doesn't end the command.
        let _ = to.write_all(&data.0).await;
        let _ = to.flush().await;
        self.outbox.event(self.id, Event::Ack);
    }
}

pub(super) fn streams(io: &Io) -> Streams {
    Streams { stdin: io.stdin.is_some(), terminal: io.terminal.as_ref().map(|size| *size.borrow()) }
}

/// The engine's side. It returns when `events` ends, which is when the call is answered.
pub(super) async fn attach(id: u64, outbox: &Outbox, mut events: mpsc::Receiver<Event>, io: Io) {
    let (channel, Io { stdin, mut stdout, mut stderr, terminal, .. }) = (Channel::new(id, outbox), io);
    let input = async {
        if let Some(stdin) = stdin {
            channel.send(stdin, |data| Event::Stdin { data }).await;
            outbox.event(id, Event::Eof);
        }
    };
    let sizes = async {
        let Some(mut sizes) = terminal else { return };
        while sizes.changed().await.is_ok() {
            outbox.event(id, Event::Resize { size: *sizes.borrow() });
        }
    };
    let output = async {
        while let Some(event) = events.recv().await {
            match event {
                Event::Stdout { data } => channel.deliver(&mut stdout, data).await,
                Event::Stderr { data } => channel.deliver(&mut stderr, data).await,
                Event::Ack => channel.window.add_permits(1),
                _ => {}
            }
        }
    };
    alongside(output, futures::future::join(input, sizes)).await;
}

/// The operator's side: runs `command` with streams that lead to the engine.
pub(super) async fn provide<F: Future>(
    id: u64,
    outbox: &Outbox,
    mut events: mpsc::UnboundedReceiver<Event>,
    streams: Streams,
    command: impl FnOnce(Io) -> F,
) -> F::Output {
    let channel = Channel::new(id, outbox);
    let [(stdin, mut to_stdin), (stdout, from_stdout), (stderr, from_stderr)] =
        [(); 3].map(|()| tokio::io::duplex(CHUNK));
    let (resize, sizes) = watch::channel(streams.terminal.unwrap_or_default());
    let mut io = Io::new(stdout, stderr);
    io.terminal = streams.terminal.map(|_| sizes);
    let io = if streams.stdin { io.with_stdin(stdin) } else { io };
    // Input waits in a queue of its own, or a command that doesn't read it would keep acknowledgements back.
    let (input, mut queued) = mpsc::unbounded_channel();
    let sort = async {
        let mut input = Some(input);
        while let Some(event) = events.recv().await {
            match (event, &input) {
                (Event::Stdin { data }, Some(input)) => drop(input.send(data)),
                (Event::Eof, _) => input = None,
                (Event::Resize { size }, _) => drop(resize.send(size)),
                (Event::Ack, _) => channel.window.add_permits(1),
                _ => {}
            }
        }
    };
    let feed = async {
        while let Some(data) = queued.recv().await {
            channel.deliver(&mut to_stdin, data).await;
        }
        let _ = to_stdin.shutdown().await;
    };
    let output = futures::future::join(
        channel.send(from_stdout, |data| Event::Stdout { data }),
        channel.send(from_stderr, |data| Event::Stderr { data }),
    );
    alongside(futures::future::join(command(io), output), futures::future::join(sort, feed)).await.0
}

/// Runs `main` to its end, and `side` for at most that long.
pub(super) async fn alongside<F: Future>(main: F, side: impl Future) -> F::Output {
    let side = async {
        side.await;
        std::future::pending().await
    };
    tokio::select! {
        output = main => output,
        never = side => never,
    }
}

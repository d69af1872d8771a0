//! The agent's socket. A connection carries one request and its answer.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::Result;
use crate::ipc::{Claim, Socket, read_line, write_line};

/// An agent outlives upgrades. Raise this when one of an earlier release must not go on.
pub(crate) const GENERATION: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub(crate) enum Request {
    /// Tell your generation. It is answered at once.
    Generation,
    /// A change has ended: read everything again.
    Settle,
    /// Run the front, as nothing else can.
    RunFront,
}

/// A request that waits for its answer.
pub(crate) struct Call {
    pub request: Request,
    stream: UnixStream,
}

impl Call {
    pub fn answer(self, result: Result<()>) {
        tokio::spawn(self.send(result));
    }

    async fn send(mut self, result: Result<()>) {
        let _ = write_line(&mut self.stream, &result).await;
    }
}

/// The right to be a deployment's only agent.
pub(crate) struct Control {
    claim: Claim,
    calls: mpsc::UnboundedReceiver<Call>,
    _listener: AbortOnDropHandle<()>,
}

impl Control {
    /// `None` if another agent has it.
    pub async fn claim(dir: &Path) -> Result<Option<Self>> {
        let Some((claim, listener)) = socket(dir).claim().await? else { return Ok(None) };
        let (sender, calls) = mpsc::unbounded_channel();
        Ok(Some(Self { claim, calls, _listener: AbortOnDropHandle::new(tokio::spawn(accept(listener, sender))) }))
    }

    /// False once the deployment's folder has been removed.
    pub fn is_held(&self) -> bool {
        self.claim.is_held()
    }

    /// All calls that wait, at least one. Safe to cancel.
    pub async fn calls(&mut self) -> Vec<Call> {
        let mut calls = vec![];
        self.calls.recv_many(&mut calls, usize::MAX).await;
        calls
    }

    /// Makes way for another agent, and then answers.
    pub async fn close(self, last: Vec<Call>) {
        drop(self);
        for call in last {
            call.send(Ok(())).await;
        }
    }
}

async fn accept(listener: UnixListener, calls: mpsc::UnboundedSender<Call>) {
    let mut readers = JoinSet::new();
    loop {
        while readers.try_join_next().is_some() {}
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let calls = calls.clone();
        readers.spawn(async move {
            match read_line(&mut BufReader::new(&mut stream)).await {
                Ok(Request::Generation) => drop(write_line(&mut stream, &GENERATION).await),
                Ok(request) => drop(calls.send(Call { request, stream })),
                Err(_) => {}
            }
        });
    }
}

fn socket(dir: &Path) -> Socket {
    Socket::new(dir, "agent")
}

pub(crate) async fn is_running(dir: &Path) -> bool {
    socket(dir).is_open().await
}

/// Whether an agent runs that is of an earlier generation. The first one hangs up when it is asked.
pub(crate) async fn is_outdated(dir: &Path) -> bool {
    match socket(dir).ask::<u32>(&Request::Generation).await {
        Some(generation) => generation < GENERATION,
        None => is_running(dir).await,
    }
}

/// The agent's answer. `None` if none runs, or it ended without one.
pub(crate) async fn ask(dir: &Path, request: Request) -> Option<Result<()>> {
    socket(dir).ask(&request).await
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[tokio::test]
    async fn only_an_agent_that_hangs_up_at_the_question_is_outdated() {
        let dir = tempfile::tempdir().unwrap();
        assert!(!is_outdated(dir.path()).await);
        let control = Control::claim(dir.path()).await.unwrap();
        assert!(!is_outdated(dir.path()).await);
        drop(control);

        let first_release = UnixListener::bind(socket(dir.path()).path()).unwrap();
        let hang_up = async { drop(first_release.accept().await) };
        assert!(tokio::join!(is_outdated(dir.path()), hang_up).0);
    }

    #[tokio::test]
    async fn one_agent_answers_even_under_a_long_path() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("long".repeat(40));
        let mut control = Control::claim(&dir).await.unwrap().unwrap();
        assert!(Control::claim(&dir).await.unwrap().is_none());
        assert_eq!(socket(&dir).path().metadata().unwrap().mode() & 0o777, 0o600);
        let serve = async {
            let calls = control.calls().await;
            control.close(calls).await;
        };
        assert_eq!(tokio::join!(ask(&dir, Request::Settle), serve).0, Some(Ok(())));
        assert_eq!(ask(&dir, Request::Settle).await, None);
        assert!(Control::claim(&dir).await.unwrap().is_some());
    }
}

//! The right to change a deployment, and who has it.

use std::time::Duration;

use tokio::time::Instant;

use crate::event::Reporter;
use crate::store::{Lock, Store};
use crate::{ErrorKind, Result};

const RETRY: Duration = Duration::from_millis(50);
const WAIT_FOR_COMMAND: Duration = Duration::from_secs(2);
/// A background driver lets go as soon as its steps have ended, so it is waited for.
const WAIT_FOR_BACKGROUND: Duration = Duration::from_secs(120);
const BACKGROUND: &str = "a repair";

/// Who asks for the lock. A store keeps it as the words that others are told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    /// A command, such as `start`, that someone waits for.
    Command(String),
    /// The agent, `reconcile` or the controller.
    Background,
}

impl Holder {
    pub fn command(name: &str) -> Self {
        Self::Command(name.to_owned())
    }

    fn encode(&self) -> String {
        let name = match self {
            Self::Command(name) => name,
            Self::Background => BACKGROUND,
        };
        format!("{name} (process {})", std::process::id())
    }

    fn decode(stored: &str) -> Self {
        match stored.rsplit_once(" (").map_or(stored, |(name, _)| name) {
            BACKGROUND => Self::Background,
            name => Self::command(name),
        }
    }

    /// Takes the lock. A command waits a while for it, and the background never does.
    pub async fn lock(&self, store: &dyn Store, reporter: &Reporter) -> Result<Box<dyn Lock>> {
        let began = Instant::now();
        let mut has_told = false;
        loop {
            let error = match store.lock(&self.encode()).await {
                Err(error) if error.kind() == ErrorKind::Locked && *self != Self::Background => error,
                result => return result,
            };
            let patience = match error.holder().map(Self::decode) {
                Some(Self::Background) => WAIT_FOR_BACKGROUND,
                Some(Self::Command(_)) | None => WAIT_FOR_COMMAND,
            };
            if began.elapsed() > patience {
                return Err(error);
            }
            if began.elapsed() > WAIT_FOR_COMMAND && !std::mem::replace(&mut has_told, true) {
                reporter.note(format!("waiting for {} to end its step", error.holder().unwrap_or(BACKGROUND)));
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

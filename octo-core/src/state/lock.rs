//! The right to change a deployment, and who has it.

use std::time::Duration;

use tokio::time::Instant;

use super::history::Author;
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

    fn encode(&self, author: &Author) -> String {
        let name = match self {
            Self::Command(name) => name,
            Self::Background => BACKGROUND,
        };
        format!("{name} ({author}, process {})", std::process::id())
    }

    fn decode(stored: &str) -> Self {
        match stored.rsplit_once(" (").map_or(stored, |(name, _)| name) {
            BACKGROUND => Self::Background,
            name => Self::command(name),
        }
    }

    /// Takes the lock. A command waits a while for it, or as long as it was `asked` to. The background never does.
    pub async fn lock(
        &self,
        store: &dyn Store,
        author: &Author,
        reporter: &Reporter,
        asked: Option<Duration>,
    ) -> Result<Box<dyn Lock>> {
        let began = Instant::now();
        let mut told = None;
        loop {
            let error = match store.lock(&self.encode(author)).await {
                Err(error) if error.kind() == ErrorKind::Locked && *self != Self::Background => error,
                result => return result,
            };
            let patience = match error.holder().map(Self::decode) {
                Some(Self::Background) => WAIT_FOR_BACKGROUND,
                Some(Self::Command(_)) | None => WAIT_FOR_COMMAND,
            };
            if began.elapsed() > patience.max(asked.unwrap_or_default()) {
                return Err(error);
            }
            let holder = error.holder().unwrap_or(BACKGROUND).to_owned();
            if began.elapsed() > WAIT_FOR_COMMAND && told.replace(holder.clone()).as_ref() != Some(&holder) {
                reporter.note(format!("waiting for {holder} to end"));
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

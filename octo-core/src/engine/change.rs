//! The lock, and the stored intent that only its holder writes.

use std::time::{Duration, Instant};

use super::archive::Archive;
use super::observer::{Observer, Seen};
use super::state::Intent;
use super::{Cancel, Deployment};
use crate::event::Progress;
use crate::store::Lock;
use crate::{Error, ErrorKind, Result};

/// How a control loop names itself as the lock's holder. Its passes are short, so people wait for them.
pub(super) const REPAIR: &str = "a repair";
const WAIT_FOR_PERSON: Duration = Duration::from_secs(2);
const WAIT_FOR_REPAIR: Duration = Duration::from_secs(120);

/// The right to change a deployment.
pub(super) struct Change {
    pub deployment: Deployment,
    pub observer: Observer,
    pub archive: Archive,
    lock: Box<dyn Lock>,
    /// An error if the stored one can't be read, so that it is never overwritten.
    intent: tokio::sync::Mutex<Result<Intent>>,
    cancel: Cancel,
}

impl Change {
    /// Takes the lock for `purpose`, such as `start`, if the caller may change this deployment.
    pub async fn begin(deployment: &Deployment, purpose: &str, cancel: &Cancel) -> Result<Self> {
        let (holder, began) = (format!("{purpose} (process {})", std::process::id()), Instant::now());
        let acquire = async {
            loop {
                match deployment.0.store.lock(&holder).await {
                    Err(error) if error.kind() == ErrorKind::Locked && purpose != REPAIR => {
                        if began.elapsed()
                            > if error.message().contains(REPAIR) { WAIT_FOR_REPAIR } else { WAIT_FOR_PERSON }
                        {
                            return Err(error);
                        }
                        tokio::time::sleep(Duration::from_millis(50)).await;
                    }
                    result => return result,
                }
            }
        };
        let lock = tokio::select! {
            lock = acquire => lock?,
            () = cancel.cancelled() => return Err(cancelled()),
        };
        let admit = async {
            let intent = deployment.intent().await;
            deployment.check_origin_in(&intent).await.map(|()| intent)
        };
        let admitted = tokio::select! {
            admitted = admit => admitted,
            () = cancel.cancelled() => Err(cancelled()),
        };
        let intent = match admitted {
            Ok(intent) => intent,
            Err(error) => {
                lock.release().await;
                return Err(error);
            }
        };
        Ok(Self {
            deployment: deployment.clone(),
            observer: Observer::start(deployment),
            archive: Archive::new(deployment),
            lock,
            intent: intent.into(),
            cancel: cancel.clone(),
        })
    }

    /// The intent, or why it can't be read.
    pub async fn load(&self) -> Result<Intent> {
        self.intent.lock().await.clone()
    }

    /// Names the deployment, before anything is touched.
    pub fn announce(&self, verb: &str) {
        let deployment = &self.deployment;
        deployment.reporter().send(Progress::Heading(format!(
            "{verb} {} on {}",
            deployment.project(),
            deployment.destination()
        )));
    }

    /// Does `work` until it ends, is cancelled or the lock is lost.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            result = self.deployment.masked(work) => result,
            () = self.cancel.cancelled() => Err(cancelled()),
            () = self.lock.lost() => Err(Error::unavailable("the lock could not be kept, so the change was left unfinished")
                .with_hint("run the command again once the backend answers")),
        }
    }

    /// Frees the lock, and passes `result` on.
    pub async fn end<T>(self, result: Result<T>) -> Result<T> {
        drop(self.observer);
        self.archive.finish().await;
        self.lock.release().await;
        result
    }

    /// Removes a unit, and keeps the end of its log.
    pub async fn remove_unit(&self, seen: &Seen) -> Result<()> {
        let (deployment, identity) = (&self.deployment, &seen.unit.identity);
        let target = deployment.target(&seen.target)?;
        deployment.front_drain(identity, Duration::ZERO).await?;
        self.archive.keep(seen).await;
        target.operator.remove(identity).await.map_err(|error| error.context(&identity.service))?;
        deployment.forget_health(identity);
        target.remove_files(identity)
    }

    pub async fn intent(&self) -> Intent {
        self.intent.lock().await.clone().unwrap_or_default()
    }

    /// Edits the intent, and stores it if that changed it.
    pub async fn update(&self, edit: impl FnOnce(&mut Intent)) -> Result<()> {
        let mut stored = self.intent.lock().await;
        let intent = stored.as_mut().map_err(|error| error.clone())?;
        let mut edited = intent.clone();
        edit(&mut edited);
        if edited != *intent {
            self.deployment.write("state", &edited).await?;
            *intent = edited;
        }
        Ok(())
    }
}

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "cancelled")
        .with_hint("`octoctl start` finishes the change, and `octoctl rollback` undoes it")
}

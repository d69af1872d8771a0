//! Ctrl-C, SIGTERM and SIGHUP.

use nix::libc;
use octo_core::engine::Cancel;
use octo_core::{Error, ErrorKind, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::console::{Console, terminal};

/// The exit status of an interrupted command, as shells give it.
pub const INTERRUPTED: u8 = 130;

pub fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|cause| Error::failed(format!("can't listen for signals: {cause}")))
}

/// SIGINT and SIGTERM, which no longer end the process once this exists.
pub struct Endings([Signal; 2]);

impl Endings {
    pub fn listen() -> Result<Self> {
        Ok(Self([listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

/// Cancelled by the first signal. The second ends the process at once.
pub fn cancel(console: &Console) -> Result<Cancel> {
    let (mut endings, cancel) = (Endings::listen()?, Cancel::default());
    let (console, cancelling) = (console.clone(), cancel.clone());
    tokio::spawn(async move {
        endings.next().await;
        cancelling.cancel();
        endings.next().await;
        terminal::restore();
        console.try_finish();
        std::process::exit(INTERRUPTED.into());
    });
    Ok(cancel)
}

/// Has a terminal or login that closes cancel too, unless that is ignored, as under `nohup`.
pub fn cancel_on_hangup(cancel: &Cancel) -> Result<()> {
    // SAFETY: without a new action this only reads the present one, for which all zeroes are a valid value.
    let is_ignored = unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    };
    if !is_ignored {
        let (mut hangups, cancel) = (listen(SignalKind::hangup())?, cancel.clone());
        tokio::spawn(async move { hangups.recv().await.map(|()| cancel.cancel()) });
    }
    Ok(())
}

/// Drops `work` when `cancel` is cancelled, so that it ends what it started.
pub async fn until<T>(cancel: &Cancel, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        result = work => result,
        () = cancel.cancelled() => Err(Error::new(ErrorKind::Cancelled, "interrupted")),
    }
}

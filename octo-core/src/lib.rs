//! OctoCompose's configuration model, operator contract, planner and engine.
//!
//! | to | begin at |
//! |---|---|
//! | run stacks from a program | [`Engine`], [`Source`] |
//! | have a stack for as long as a test runs | [`scope!`] |
//! | write an operator | [`operator::Operator`] |
//!
//! What these pages don't show is for OctoCompose's own crates, and may change in any release.

mod backoff;
pub mod checks;
pub mod code;
pub mod config;
#[doc(hidden)]
pub mod cron;
pub mod deferred;
#[doc(hidden)]
pub mod dockerignore;
mod drive;
pub mod engine;
mod environment;
mod error;
pub mod event;
pub mod files;
mod git;
#[doc(hidden)]
pub mod ipc;
pub mod model;
pub mod operator;
mod plan;
pub mod plugin;
mod revision;
mod runtime;
#[doc(hidden)]
pub mod sockets;
#[doc(hidden)]
pub mod ssh;
mod state;
pub mod store;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
mod watcher;
#[doc(hidden)]
pub mod wording;

pub use async_trait::async_trait;
#[doc(hidden)]
pub use backoff::Backoff;
pub use config::{Source, StackFile};
pub use engine::{Deployment, Engine, Project};
pub use environment::Environment;
pub use error::{Aftermath, Error, ErrorKind, Place, Result};
pub use jiff::Timestamp;

/// Locks a mutex whose data stays valid even if a holder panicked.
pub(crate) fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

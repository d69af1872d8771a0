//! Operators that are programs of their own, spoken to in JSON lines on stdio.
//!
//! [`serve`] is the operator's side, and [`Standard`](crate::Standard) gives the engine the other.
//! `docs/operator-protocol.md` describes the protocol for other languages.

mod client;
mod connection;
mod host;
mod server;
mod stdio;
mod store;
mod wire;

pub(crate) use client::Executable;
pub use server::serve;

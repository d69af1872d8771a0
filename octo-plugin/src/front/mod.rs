//! The proxy that stands in front of a service's replicas. [`octo_core::operator::front`] is its contract.
//!
//! `server` takes the edits, and `service` turns them into listeners and pools. Each client then goes through
//! `connection`, which tells the protocol, to `http1`, `http2` or a plain copy of bytes. `udp` does the same for datagrams.

mod budget;
mod connection;
mod datagrams;
mod forward;
mod http1;
mod http2;
mod late_ports;
mod listen;
mod names;
mod pool;
mod program;
mod replica;
mod request_line;
mod server;
mod service;
mod sniff;
mod stream;
mod tasks;
#[cfg(test)]
mod tests;
mod udp;

use std::path::Path;

use octo_core::Result;

pub use program::hook;

/// Is the front of the deployment in `dir`, until that has no service left. It returns at once if another is.
pub(crate) async fn serve(dir: &Path) -> Result<()> {
    server::run(dir, server::Mode::Shared).await
}

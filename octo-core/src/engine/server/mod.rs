//! Plain processes on a server. The engine must run on the machine of its processes, so the whole command goes there.
//!
//! The caller loads the stack to learn what it needs, and makes a [`Shipment`] of that. On the server a [`Mirror`] lays
//! the files out as they were, and an engine with the caller's [`Errand`](super::Errand) loads them again.

mod content;
mod downloads;
mod mirror;
mod shipment;

pub use mirror::{Delivery, Mirror};
pub use shipment::{Coverage, Leaves, Manifest, Purpose, Shipment};

pub(super) use downloads::Downloads;
pub(super) use shipment::{pack, pack_nothing};

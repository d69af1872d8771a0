//! For tests of operators, and of programs that embed the engine. Needs the feature `testing`.
//!
//! [`conformance`] checks an operator against the contract. [`Memory`] is a backend that starts no process, and
//! whose faults a test chooses.

pub mod conformance;
mod memory;

pub use memory::{Call, Fault, Memory, Verb};

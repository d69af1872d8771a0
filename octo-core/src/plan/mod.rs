//! Decides what happens next, from a goal, receipts and what is observed. Nothing here has an effect or reads a clock.
//!
//! [`edit`] is how commands change the goal. [`service::plan`] gives one service's next steps, and an
//! [`Agenda`](agenda::Agenda) says whose turn it is. [`conclude`] ends a change, and [`preview`] plays one through.

pub(crate) mod agenda;
pub(crate) mod as_is;
pub(crate) mod conclude;
mod creation;
pub(crate) mod downgrade;
pub(crate) mod edit;
mod foreign;
mod gap;
mod gates;
mod graph;
pub(crate) mod overlap;
mod planner;
pub(crate) mod prechecks;
pub(crate) mod preview;
pub(crate) mod progress;
pub(crate) mod provenance;
pub(crate) mod readiness;
pub(crate) mod reason;
mod replicas;
pub(crate) mod report;
pub(crate) mod rotations;
mod routes;
pub(crate) mod service;
pub(crate) mod snapshot;
pub(crate) mod step;
mod teardown;
#[cfg(test)]
mod tests;
mod units;
mod workload;
pub(crate) mod world;
pub(crate) mod writers;

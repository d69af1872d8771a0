//! Every end-to-end suite, in one binary so that it is linked once.
//!
//! A test that needs a backend has `docker`, `kubernetes` or `systemd` in its path, and no other test has:
//! `tests/run` leaves suites out by those words.

mod agent;
mod baremetal;
mod cli;
mod config;
mod controller;
mod dev;
mod docker;
mod docker_compose;
mod embedding;
mod everywhere;
mod https;
mod kubernetes;
mod parity;
mod plugin;
mod revisions;
mod safety;
mod servers;
mod traffic;

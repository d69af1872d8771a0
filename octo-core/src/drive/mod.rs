//! Does what the planner decides. Nothing else changes a unit.
//!
//! [`driver::Driver`] is the loop. The rest is what it looks with, and what its steps run.

pub(crate) mod action;
pub(crate) mod admission;
pub(crate) mod archive;
pub(crate) mod caveats;
mod clock;
pub(crate) mod code;
pub(crate) mod control;
pub(crate) mod driver;
pub(crate) mod effects;
mod ending;
pub(crate) mod errand;
pub(crate) mod exec;
mod execute;
pub(crate) mod exposure;
pub(crate) mod front;
pub(crate) mod health;
pub(crate) mod helpers;
pub(crate) mod listening;
mod looks;
mod narrate;
pub(crate) mod news;
pub(crate) mod observer;
pub(crate) mod overlays;
pub(crate) mod ports;
pub(crate) mod preflight;
pub(crate) mod prompts;
mod relocate;
pub(crate) mod runner;
pub(crate) mod site;
pub(crate) mod steps;
pub(crate) mod streams;
pub(crate) mod tool;
pub(crate) mod transaction;
pub(crate) mod verdicts;

//! SKELETON: the `agent` helper replaces this file with real ones.
#![allow(unused, missing_docs, clippy::all)]

use std::time::Duration;

use futures::stream::BoxStream;

use super::revision::Revision;
use super::*;
use crate::event::{Event, EventKind};
use crate::operator::{FrontPort, Identity, LogOptions};

impl Project {
    pub fn graph(&self, format: GraphFormat) -> String {
        String::new()
    }
    pub async fn reconcile(&self, options: &ReconcileOptions) -> Result<()> {
        Ok(())
    }
}

impl Deployment {
    pub async fn logs(
        &self,
        services: &[String],
        options: &LogOptions,
    ) -> Result<BoxStream<'static, Result<ServiceLine>>> {
        unimplemented!()
    }
    pub fn events(&self, options: &EventOptions) -> BoxStream<'static, Result<Event>> {
        unimplemented!()
    }
    /// Probes, restarts what is unhealthy, keeps schedules, notifies and holds the front, until nothing is left to do.
    pub async fn run_agent(&self) -> Result<()> {
        Ok(())
    }

    /// Records an event (already free of secrets) and tells the reporter. Never fails, never waits.
    pub(super) fn emit(&self, kind: EventKind, service: Option<&str>, revision: Option<u32>, message: String) {}
    /// Called with the lock still held at the end of every change (also failed ones, `stop` and `down`), after the
    /// intent is stored: starts the agent if `revision` needs one or notifications wait, and has a running one reread the state.
    pub(super) async fn settle_agent(&self, revision: Option<&Revision>) -> Result<()> {
        Ok(())
    }
    /// Has the front hold exactly these ports for `service`; none frees them. Starts the agent if need be, and returns once
    /// they are bound or freed. Cheap when nothing differs.
    pub(super) async fn front_hold(&self, service: &str, ports: &[FrontPort]) -> Result<()> {
        Ok(())
    }
    /// Returns once the front passes connections to this ready unit. It may come before `front_hold`.
    pub(super) async fn front_admit(&self, target: &str, unit: &Identity) -> Result<()> {
        Ok(())
    }
    /// Stops passing connections to the unit, and waits for its open ones to end, at most `limit`. Cheap if it isn't admitted.
    pub(super) async fn front_drain(&self, unit: &Identity, limit: Duration) -> Result<()> {
        Ok(())
    }
}
